package perftest

import (
	"math"
	"os"
	"time"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// follow makes a server's settings those of its client's offer, and reports whether the run can go on. It changes
// nothing if not. The client's flags cannot change the test or the queue pairs, or take more than --max-memory.
func (t *agreement) follow(s *Settings, theirs offer, bidirectional bool) bool {
	mine := s.offer()
	mine.MiB, mine.NoReorder = theirs.MiB, theirs.NoReorder // These change nothing at this end.
	differences := mine.differences(theirs)
	if bidirectional != s.Bidirectional {
		differences = append(differences, differs("-b", onOff(s.Bidirectional), onOff(bidirectional)))
	}
	if differences == nil {
		return true
	}
	largest := max(s.Size, os.Getpagesize())
	if s.Service == ibverbs.UD {
		largest = min(largest, mtuBytes(t.mtu))
	}
	if !theirs.inRange(largest) {
		return false
	}
	followed := s.given.with(theirs, bidirectional)
	if followed.Resolve() != nil {
		return false
	}
	if followed.listedBytes() > max(s.listedBytes(), int64(s.MaxMemory)) {
		return false
	}
	if s.Validate && followed.validationBytes() > max(s.validationBytes(), s.MaxMemory) {
		return false
	}
	followed.Size = int(theirs.Size) // With -a, the path may have lowered it.
	mine = followed.offer()
	mine.MiB, mine.NoReorder = theirs.MiB, theirs.NoReorder
	if mine.differences(theirs) != nil {
		return false
	}
	*s, t.followed = followed, differences
	return true
}

// listedBytes returns the size of the samples that -H and -U keep.
func (s *Settings) listedBytes() int64 { return 8 * s.Iterations * int64(bit(s.Sorted || s.Unsorted)) }

// inRange reports whether the offer has a size up to largest, and a length that the flags could have given.
func (o offer) inRange(largest int) bool {
	length := o.Iterations >= MinIterations && o.Iterations <= MaxIterations
	if o.Timed != 0 {
		length = o.Seconds >= 1 && o.Seconds <= math.MaxInt32
	}
	return length && o.Size >= 1 && o.Size <= uint64(largest)
}

// with returns settings that have yet to be resolved, with the flags that an offer stands for.
func (s *Settings) with(o offer, bidirectional bool) Settings {
	f := *s
	f.All, f.Infinite, f.Size, f.Bidirectional = o.Method == 1, o.Method == 2, int(o.Size), bidirectional
	f.CompareSwap = f.Verb == Atomic && o.FetchAdd == 0
	f.Iterations, f.Duration = int64(o.Iterations), 0
	if o.Timed != 0 {
		f.Iterations, f.Duration = 0, time.Duration(o.Seconds)*time.Second
	}
	if f.timed() && !f.Infinite && 2*f.Margin >= f.Duration {
		f.Note("The margin (-f) has no effect, since it would leave nothing of the client's -D.")
		f.Margin = Unset
	}
	if !f.sends() {
		if s.sends() && (f.PostList > 1 || f.Moderation > 0) {
			f.Note("-l and -Q have no effect, since this end does not send without -b.")
		}
		f.PostList, f.Moderation = 1, 0 // They might not divide the client's iterations.
	}
	return f
}
