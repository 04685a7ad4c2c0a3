// Package sys holds the system calls that differ between platforms or sit on
// the fast path. The build tag "portable" selects on Linux the code that other
// systems get, so that it can be tested there.
package sys

import "time"

// epoch anchors Now. time.Since reads one clock where time.Now reads two.
var epoch = time.Now()

// Now reads a monotonic clock. It is always positive.
func Now() time.Duration { return time.Since(epoch) + 1 }
