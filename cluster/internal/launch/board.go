package launch

import (
	"context"
	"fmt"
	"time"
)

const (
	maxValue  = 1024            // bytes
	leaveTime = 3 * time.Second // bounds a Board's Close
)

func checkValue(value []byte) error {
	if len(value) > maxValue {
		return fmt.Errorf("a value of %d bytes is more than the limit of %d", len(value), maxValue)
	}
	return nil
}

func checkPlace(rank, size int) error {
	if rank < 0 || rank >= size || size > maxSize {
		return fmt.Errorf("the launcher calls this rank %d of %d; it must be below the size, and that at most %d", rank, size, maxSize)
	}
	return nil
}

// sleep returns early if the context ends.
func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
