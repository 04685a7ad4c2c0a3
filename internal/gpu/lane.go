package gpu

import (
	"sync/atomic"

	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// All of a GPU's Queues share a few CUDA streams, called lanes. With a stream for each connection, the driver
// would run out of hardware queues, and put a copy behind the parked stream that waits for it (see park.go).

const (
	// maxLanes is the number of the driver's hardware queues for copies. With MaxStreams it also fills those for
	// kernels.
	maxLanes = 4

	// guardStateSize is the room for the word that the thread blocks of guarded.cu share, which is a cache line.
	guardStateSize = 128
)

// lane is a CUDA stream that Queues share.
type lane struct {
	stream     libcuda.Stream
	guardState uintptr               // The kernel of guarded.cu keeps its state at this address.
	latest     atomic.Pointer[Queue] // This Queue was the last to take the lane, or is nil.
}

// lanes holds a GPU's lanes.
type lanes struct {
	all     [maxLanes]lane
	parkers atomic.Int32  // This counts the open Streams that may park.
	turn    atomic.Uint32 // This spreads the Queues while no lane is idle.
}

// open creates the lanes. The GPU's context must be current.
func (ls *lanes) open() error {
	states, err := libcuda.Alloc(maxLanes * guardStateSize)
	if err != nil {
		return err
	}
	for i := range ls.all {
		l := &ls.all[i]
		l.guardState = states + uintptr(i*guardStateSize)
		l.stream, err = libcuda.NewStream()
		if err != nil {
			return err
		}
		err = l.stream.Zero(l.guardState, guardStateSize)
		if err != nil {
			return err
		}
	}
	return nil
}

// usable returns the lanes that may get work. Each stream that may park takes one away, since the copies behind
// it can block a hardware queue.
func (ls *lanes) usable() []lane { return ls.all[:maxLanes-min(ls.parkers.Load(), MaxParked)] }

// choose returns the lane for the next copies of q, which is idle. It prefers the lane that q had, and then one
// that seems idle, so that a long copy holds up no other connection while there are lanes enough.
func (ls *lanes) choose(q *Queue) *lane {
	usable := ls.usable()
	var chosen *lane
	for i := range usable {
		l := &usable[i]
		latest := l.latest.Load()
		if latest == q {
			return l
		}
		if chosen == nil && (latest == nil || latest.idle()) {
			chosen = l
		}
	}
	if chosen == nil {
		chosen = &usable[ls.turn.Add(1)%uint32(len(usable))]
	}
	chosen.latest.Store(q)
	return chosen
}
