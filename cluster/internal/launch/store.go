package launch

import (
	"fmt"
	"time"
)

const (
	maxValue     = 1024            // The longest value that a Store shares, in bytes.
	closeTimeout = 3 * time.Second // Bounds a Store's Close.
)

func checkValue(value []byte) error {
	if len(value) > maxValue {
		return fmt.Errorf("a value of %d bytes is more than the limit of %d", len(value), maxValue)
	}
	return nil
}

func checkPlace(rank, size int) error {
	if rank < 0 || rank >= size || size > maxSize {
		const format = "the launcher calls this rank %d of %d; it must be below the size, and that at most %d"
		return fmt.Errorf(format, rank, size, maxSize)
	}
	return nil
}
