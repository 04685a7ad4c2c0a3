package sys

import (
	"time"

	"golang.org/x/sys/unix"
)

// epoch anchors Now. time.Since reads one clock where time.Now reads two.
var epoch = time.Now()

// Now reads a monotonic clock. It is positive, except in a bubble of testing/synctest, where it follows the
// bubble's clock and only the difference between two readings has a meaning.
func Now() time.Duration { return time.Since(epoch) + 1 }

// Epoch returns the time from which Now counts.
func Epoch() time.Time { return epoch }

// Nap sleeps on the calling thread, since time.Sleep can round up to a millisecond.
func Nap(d time.Duration) {
	t := unix.NsecToTimeval(int64(d))
	_, _ = unix.Select(0, nil, nil, nil, &t) // A signal only makes the sleep shorter.
}
