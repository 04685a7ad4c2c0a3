// Package retry paces the attempts at something that another process has yet to make possible.
package retry

import (
	"context"
	"iter"
	"time"
)

// Attempts yields at once, and then after each pause, until ctx ends. It yields the time since
// the first attempt began. The pauses double from first up to longest.
func Attempts(ctx context.Context, first, longest time.Duration) iter.Seq[time.Duration] {
	return func(yield func(time.Duration) bool) {
		began := time.Now()
		for pause := first; ctx.Err() == nil; pause = min(2*pause, longest) {
			if !yield(time.Since(began)) {
				return
			}
			select {
			case <-ctx.Done():
			case <-time.After(pause):
			}
		}
	}
}
