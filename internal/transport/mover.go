package transport

import (
	"errors"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// RDMAMover is a link's devices, as they move bytes between the two programs' own memory.
//
// It promises little: any job may come back undone, and its owner then uses frames. So
// a closed region, a failed device and another job's cancellation are all one case.
//
// Its methods are called as its Link's are. The Link's Poll and Arm cover its events,
// after which Stirred is to be asked.
type RDMAMover interface {
	// Ready reports whether Start would take such a job now. If not, it is worth another
	// try after Hear or Next. With an error, there is no use in waiting. A Give needs no Ready.
	Ready(Opcode) (bool, error)

	// Start begins a job, and returns a small number that is its own until Next has
	// returned it. A Take sets j.Epoch, for the peer's Give. Gives are started in the
	// order of their Takes, one for each.
	Start(j *RDMAOp) (slot int, err error)

	// Cancel ends a job's use of its memory at once. An atomic operation goes on. For
	// any other, jobs beside it may come back undone.
	Cancel(slot int)

	// HasCompletions reports whether Next has anything to do, or Ready may have another answer.
	HasCompletions() bool

	// NextCompletion moves the jobs on, and returns one that has ended.
	NextCompletion() (r Completion, ok bool)

	// The two sides' Cards keep each other informed. Whenever HasControl is true, the
	// peer's is to Hear the News ahead of any later frame. That is also what keeps the
	// rest of a write that came back undone from landing late.
	HasControl() bool
	TakeControl() []byte
	HandleControl(news []byte) error

	// Expose lets the peer's devices reach memory, with as many of rights as they may
	// safely have, until the Extent ends. With none, the error says why.
	Expose(e *mrcache.Extent, rights wire.Rights) (RemoteAccess, error)

	// Sweep is as the Link's.
	Sweep(now time.Duration) (again bool)
}

// RemoteAccess is exposed memory. The peer's Card must bear any Keys.
type RemoteAccess struct {
	Rights wire.Rights
	Keys   []byte

	// DeviceOnlyAtomics says that the devices' atomic operations do not exclude the processor's, so
	// frames cannot stand in for them.
	DeviceOnlyAtomics bool
}

// Opcode is what a Job does.
type Opcode uint8

// The verbs. A Write has ended only when its bytes are in the peer's memory, so nothing
// that follows can pass them, however the bus there orders writes.
const (
	OpRead Opcode = iota + 1
	OpWrite
	OpAtomic // an addition or a compare-and-swap, of 8 bytes
	OpRecv   // receives what a Give sends, and exposes nothing
	OpSend
)

// RDMAOp is a transfer. It keeps Local, Keys and Spans until it ends or is stopped.
type RDMAOp struct {
	Opcode Opcode

	// Local is contiguous for a Take or a Give. A Give with none makes its Take fail.
	Local mem.Buffer

	// A Take or a Give has Len bytes.
	Len   int
	Epoch uint32

	// The others are of Spans in a Window, or with none of the bytes at Offset.
	Keys   []byte
	Offset int
	Spans  []wire.Span
	Atomic mem.Atomic
}

// Completion is the end of a Job.
type Completion struct {
	Slot int
	Old  uint64 // what the word of an atomic operation held

	// Err says why it is undone, or done in part. An atomic operation has had no effect,
	// unless the error is ErrUnknown.
	Err error
}

// ErrUnknown is the error of an atomic operation that must not be tried again.
var ErrUnknown = errors.New("it is not known whether the operation has taken effect")

// ErrGPUWrite is the one reason for a Window that lacks CanWrite and has other rights.
var ErrGPUWrite = errors.New("a device can write a GPU's region only if that has CanRead too, and the GPU orders such writes")
