package transport

import (
	"errors"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// GPUMover is the mover for a connection's buffers of CUDA memory. Like a Mover, it works while no endpoint is
// locked, may hand a direct transfer back undone, and frees a buffer in a bounded time. It differs in two
// ways: only the receiving side acts, and frames cannot reach a GPU by themselves, so it also stages their bytes.
//
// Its methods, and those of its transfers, are called under the same rules as its Link's. Nothing wakes a
// sleeper when a copy ends, so the caller polls for as long as it is Busy.
type GPUMover interface {
	GPUWindows

	// Begin returns the state for one operation's use of buf. It does not use the GPU yet.
	Begin(buf mem.Buffer) GPUTransfer

	// Poll reports whether any copies have ended, and calls GPUConn.CopiesOver for the transfers that await
	// them. If more is set, further Pulls may be about to come, and can share the last one's kernel.
	Poll(more bool) (moved bool)

	// Busy reports whether any copy is under way. Congested reports whether the link must wait for a GPU.
	Busy() bool
	Congested() bool

	// HandleControl takes an IPCShare or IPCUnshare frame. An error means that the peer has broken the protocol.
	HandleControl(h wire.Header, payload []byte) error

	// Sweep is called as Link.Sweep is, and frees what is no longer of use.
	Sweep(now time.Duration) (again bool)

	// Close waits for the copies, and calls CopiesOver for the transfers that await them. All others have ended.
	Close()
}

// GPUTransfer is one operation's use of a GPUMover. Offsets are within the operation's buffer.
type GPUTransfer interface {
	GPUSource
	GPUSink
	GPUSlots

	// End returns when no GPU of this process uses the buffer, the buffer holds nothing that the peer has not
	// confirmed, and no later contents of it can reach the peer's region. It is the last call.
	End()
}

// GPUSource is the sending half of a GPUTransfer.
type GPUSource interface {
	// Read returns some bytes from offset on, and has the GPU bring more, up to limit. It returns nil while there
	// are none yet. A reader, which is a small number, serves one transfer at a time, until EndRead or End.
	Read(reader, offset, limit int) ([]byte, error)
	EndRead()

	// Offer returns the payload of an IPCOffer frame, which describes n of the bytes from offset up to limit.
	// If n is 0, other frames must go first, or else the error says why the bytes must go in frames.
	// The guard is the id of a put, or 0: the peer then writes nothing that it has read after End.
	// After ErrOfferLater, it is worth calling again when a copy or another transfer's offer has ended.
	Offer(offset, limit int, guard uint64) (list []byte, n int, err error)

	// EndOffer follows the peer's answer to an Offer, and an Offer that has failed for good.
	EndOffer()

	// Prepare begins any copy that an Offer with these arguments would wait for. It reports whether there may be
	// room to prepare a later transfer too.
	Prepare(offset, limit int) (more bool)

	// UseBounce has later Offers describe a copy in bounce buffers. It reports false if that changes nothing.
	UseBounce() bool
}

// GPUSink is the receiving half of a GPUTransfer.
type GPUSink interface {
	// Room returns where up to most bytes go that belong at offset, or nil if the transfer has failed.
	// Filled then says how many have been written there.
	Room(offset, most int) []byte
	Filled(n int)

	// Pull begins to copy what the peer's Offer describes to offset, and returns its size. That may be up to
	// most. The guard is as in Offer. An error other than ErrOutsideShare says why the bytes must come in frames,
	// but a transfer may once fail with ErrWantBounce.
	Pull(list []byte, offset, most int, guard uint64) (n int, err error)

	// Confirm keeps the bytes of the last Pull. Erase, and End, clear them if they have not been confirmed.
	Confirm()
	Erase()

	// Apply begins a on the buffer, which is one aligned word. It counts as a copy. If fetch is set, Fetched must
	// follow once that is over, and returns the word's old value. A mover has one such operation at a time.
	// Unless Apply reports that it has begun, the word is unchanged.
	Apply(a mem.Atomic, fetch bool) (begun bool)
	Fetched() uint64

	// Await reports whether the copies so far are over. If not, GPUConn.CopiesOver follows with the owner.
	// Wait returns when they are over. After either, Err says whether the buffer has all its bytes.
	Await(owner any) (over bool)
	Wait()
	Err() error
}

// FileTaker is a Mapper that also passes the files with which CUDA shares a GPU's memory.
type FileTaker interface {
	// TakeFile is like Map, but returns the file itself, which the caller closes.
	TakeFile() (int, error)
}

// GPUConn is a connection, as its GPUMover sees it.
type GPUConn interface {
	// Mapper returns the link's Mapper. Only a link that has one makes direct transfers.
	Mapper() Mapper

	// MaxPayload is the most that one frame may carry.
	MaxPayload() int

	// Post posts a frame now, and reports whether the link had room. QueueControl has one with no payload
	// posted later. While ControlQueued is true, nothing may be posted.
	Post(h wire.Header, payload []byte) bool
	QueueControl(h wire.Header)
	ControlQueued() bool

	// RequestFlush returns a serial, for which Flushed is true once the peer has taken all the frames so far.
	RequestFlush() (serial uint64)
	Flushed(serial uint64) bool

	// ReadsInPlace reports whether the link may still read what a Read has returned. Reclaim makes it stop.
	ReadsInPlace() bool
	Reclaim()

	// CopiesOver follows GPUSink.Await.
	CopiesOver(owner any)
}

var (
	// ErrOutsideShare is the error of a Pull whose list breaks the protocol.
	ErrOutsideShare = errors.New("a span outside its share")

	// ErrOfferLater is the error of an Offer that waits for bounce buffers.
	ErrOfferLater = errors.New("the bytes are not in bounce buffers yet")

	// ErrWantBounce is the error of a Pull that could succeed if the peer offered its bytes from bounce buffers.
	ErrWantBounce = errors.New("the bytes must come from bounce buffers")

	// ErrBothHost is the error of a Pull that no GPU has a part in.
	ErrBothHost = errors.New("both buffers are in host memory")
)
