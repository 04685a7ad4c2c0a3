package mapped

import "sync/atomic"

// slowUnmap is the size from which munmap can take a millisecond. The goroutine that closes a view may be
// polling for other peers, so another does that.
const slowUnmap = 8 << 20

// lastUnmap points to a channel that closes when the latest view of unmapLater, and each before it, is unmapped.
var lastUnmap atomic.Pointer[chan struct{}]

// unmapLater releases a view on another goroutine. The view counts against its quota until then.
func unmapLater(v *View) {
	done := make(chan struct{})
	previous := lastUnmap.Swap(&done)
	go func() {
		defer close(done)
		if previous != nil {
			<-*previous
		}
		v.release()
	}()
}

// AwaitUnmaps returns when every view that has closed, and that its users have left, is unmapped.
func AwaitUnmaps() {
	if done := lastUnmap.Load(); done != nil {
		<-*done
	}
}
