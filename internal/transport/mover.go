package transport

import (
	"errors"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// Mover moves large messages directly between the two programs' own memory, while no endpoint is locked. The
// devices of a verbs link are one, and the stripes of a TCP link are another.
//
// Any operation may complete with an error, and the caller then falls back to frames. So a closed region, a
// failed device and the cancellation of another operation are all handled in the same way.
//
// Its methods are called under the same rules as its Link's. The caller checks HasCompletions and HasControl
// after the Link's Poll and Arm. A mover whose work those do not cover must have the connection polled.
type Mover interface {
	// MinSize is the size of the smallest transfer that is worth moving, which is over Caps.MaxEager. The receiver
	// chooses, and asks with OpRecv, except for a put. That asks with OpSend, and must pay for two round
	// trips, since the puts behind it wait meanwhile.
	MinSize(Opcode) int

	// Arrived counts the bytes that have come, as far as the mover sees them before their operations complete.
	Arrived() uint64

	// Ready reports whether Start would accept an operation with this opcode now. If not, it is worth another
	// try after HandleControl or NextCompletion, unless there is an error. An OpSend needs no call of Ready.
	Ready(Opcode) (bool, error)

	// Start begins an operation. It returns a small number, the slot, which names the operation until
	// NextCompletion has returned it. For an OpRecv it sets op.Epoch, which the peer's OpSend must be given.
	// The peer starts one OpSend for each OpRecv, in the same order.
	Start(op *MoverOp) (slot int, err error)

	// Cancel ends an operation's use of its memory at once, which may make other operations fail too. It does
	// nothing to an atomic operation, which runs to its end.
	Cancel(slot int)

	// HasCompletions reports whether NextCompletion has work to do, or Ready may have a new answer.
	HasCompletions() bool

	// NextCompletion advances the operations, and returns one that has ended or Started, if there is one.
	NextCompletion() (r Completion, ok bool)

	// The movers at the two ends set up and tear down their connections by control messages. Whenever HasControl
	// is true, the caller must send the result of TakeControl ahead of any later frame, and the peer must pass it
	// to HandleControl. That order also keeps the rest of a failed write from landing after later frames.
	HasControl() bool
	TakeControl() []byte
	HandleControl(message []byte) error
}

// RDMAMover is a Mover that also does one-sided operations, and can reach GPU memory. Any other Mover is given
// only OpRecv and OpSend, and only buffers that are one slice.
type RDMAMover interface {
	Mover

	// UseOffload is called first. The function runs slow work with no lock, and then has the connection polled.
	UseOffload(offload func(work func()))

	// Expose prepares to register memory for access by the peer's devices until the Extent ends. The caller must
	// run the Registration, once.
	Expose(e *mrcache.Extent, rights wire.Rights) Registration

	// Sweep is called as Link.Sweep is, and drops memory registrations that are stale or idle.
	Sweep(now time.Duration) (again bool)
}

// Registration registers memory, which takes time in proportion to its size. It needs no lock, and may outlast
// the link. It grants as many of the rights as the devices can safely have. If that is none, the error says why.
type Registration func() (RemoteAccess, error)

// RemoteAccess describes memory that Expose has registered. Keys holds its rkeys and addresses, in a format
// of the mover's own. They reach the other mover from the peer, so it must tolerate any bytes there.
type RemoteAccess struct {
	Rights wire.Rights
	Keys   []byte

	// DeviceOnlyAtomics says that the devices' atomic operations are not atomic with respect to the
	// processor's, so an Atomic frame cannot be used in their place.
	DeviceOnlyAtomics bool
}

// Opcode says what a MoverOp does.
type Opcode uint8

// The opcodes. An OpWrite completes only when its bytes are in the peer's memory, so nothing that follows can
// pass them, however the bus there orders writes.
const (
	OpRead   Opcode = iota + 1 // An RDMA read.
	OpWrite                    // An RDMA write.
	OpAtomic                   // A fetch-and-add or a compare-and-swap, of 8 bytes.
	OpRecv                     // Receives what the peer's OpSend sends, and exposes no memory to the peer.
	OpSend                     // Sends to the peer's OpRecv.
)

// MoverOp describes one operation. The mover uses Local, Keys and Spans until it completes or is cancelled.
type MoverOp struct {
	Opcode Opcode

	// Local is this side's buffer. It must be contiguous for an OpRecv or an OpSend. An OpSend with an empty
	// one makes the matching OpRecv fail.
	Local mem.Buffer

	// Len is the size in bytes of an OpRecv or an OpSend, and Epoch is how the two movers pair them.
	Len   int
	Epoch uint32

	// Start sets Deferred for an OpRecv that cannot take its bytes yet. The peer must not be told of it before
	// a Completion with Started, and Ready refuses the next OpRecv until then.
	Deferred bool

	// The other opcodes act on the peer's memory that Keys, from a RemoteAccess, names: on Spans of it, or if
	// Spans is nil, on the bytes at Offset.
	Keys   []byte
	Offset int
	Spans  []wire.Span
	Atomic mem.Atomic
}

// Completion is the outcome of a MoverOp.
type Completion struct {
	Slot int    // The slot that Start returned.
	Old  uint64 // The value that the word held before an atomic operation.

	// Started says that a deferred OpRecv is ready for its bytes. The operation goes on, and keeps its slot.
	Started bool

	// Err says why the operation was not done, or was done only in part. An atomic operation that failed has
	// had no effect, unless the error is ErrUnknown.
	Err error
}

// ErrUnknown is the error of an atomic operation that must not be tried again.
var ErrUnknown = errors.New("it is not known whether the operation has taken effect")

// ErrNoDeviceWrite is the only reason for which a RemoteAccess has other rights and is denied CanWrite.
var ErrNoDeviceWrite = errors.New("the owner's device cannot write the region: an EFA device must have RDMA writes, " +
	"and a GPU's region must have CanRead too, on a GPU that orders such writes")
