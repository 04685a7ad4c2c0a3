package transport

import (
	"errors"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/wire"
)

// ErrGone is a link's error when the peer's end of it has been closed.
var ErrGone = errors.New("its process ended or aborted the endpoint")

// Link is one end of a reliable, ordered path for frames. No method blocks. The caller runs one method at a time, and
// a Sink may call none of them except Reclaim.
type Link interface {
	// Caps returns the link's capabilities, which never change.
	Caps() Caps

	// Post offers a frame for sending. The link sets h.Seq. The payload has at most Caps.MaxEager bytes, or
	// Caps.MaxData in a Data frame. The caller may reuse it on return, unless the result is InPlace.
	Post(h wire.Header, payload []byte) PostResult

	// Push sends what it can of the frames for which Post returned Buffered or InPlace.
	Push() PushResult

	// Reclaim makes the link stop reading every InPlace payload at once. Those frames still arrive, with the
	// bytes that their payloads hold now.
	Reclaim()

	// Poll passes a bounded number of received frames to s, and reports whether it found any. An error is
	// final, and is returned only after every frame that arrived before the fault.
	Poll(s Sink) (found bool, err error)

	// Arm prepares for the caller to sleep until a frame or a fault arrives, Push can make progress, or, if
	// room is set, a Post that returned NoRoom is worth another try. It returns the conditions to wait for on
	// Fd, or 0 if there is work already and the caller must not sleep. A PortLink is reported by its Port.
	Arm(room bool) Interest

	// Fd returns the descriptor on which the caller sleeps after Arm.
	Fd() int

	// Sweep does periodic housekeeping: it frees idle memory, and fails if the peer has gone silent. It is
	// called a few times a second while the node is in use, and after that for as long as it returns again.
	Sweep(now time.Duration) (again bool, err error)

	// Close frees the link. A frame still arrives if Post returned Sent for it, or if Push has since reported
	// Drained. After those frames, the peer's Poll fails.
	Close()
}

// Peeker is a Link whose frames arrive in memory, so that checking for one costs almost nothing. The
// fast path of a receive uses it in place of Poll.
type Peeker interface {
	// Peek returns the next frame without consuming it. If wait is set, it spins for up to about a
	// microsecond. The Kind is 0 if there is no frame, or if Poll has a fault to report. The payload is valid
	// until Skip, and the peer may be changing it.
	Peek(wait bool) (wire.Header, []byte)

	// Skip consumes the frame that Peek has just returned.
	Skip()

	// PrefetchReply hints that the frame just skipped is about to be answered.
	PrefetchReply()

	// Slots returns the ring slots in which the next few frames will arrive, and the Seq of the first. A frame
	// has arrived once the slot's Head holds its wire.Word. Its payload is in the slot's Rest if it fits.
	// A link that has no ring returns no slots.
	Slots() (slots []mem.Slot, seq uint32)

	// SkipSlots consumes the first n frames of Slots. The payload of each must have fitted in its slot.
	SkipSlots(n int)
}

// Gatherer is a Link that can send a payload from a gather list, without first copying the pieces together.
type Gatherer interface {
	// PostList is Post for a Data frame of up to MaxPieces pieces, none of them empty. The caller may reuse
	// the list itself on return.
	PostList(h wire.Header, pieces [][]byte) PostResult
}

// MaxPieces bounds the lists of PostList and Sink.Room.
const MaxPieces = sys.MaxPieces

// Mapper is a Link whose two ends can map each other's memory. Frames that it has taken must reach the peer
// even if this process exits. A node makes its regions mappable only if it may use the transport "shm".
type Mapper interface {
	// Offer passes the File of a mapped.Memory to the peer, ahead of any frame
	// that is posted later.
	Offer(file int) error

	// Map maps the oldest file that the peer has offered. It consumes that offer even if it fails.
	Map(size int, writable bool) (*mapped.View, error)
}

// MultiRail is a Link that runs over one or more RDMA devices, which it chooses itself. Closing a
// stream takes its frames to need this process until the peer has answered.
type MultiRail interface {
	// Rails lists the devices, including those that are not in use.
	Rails() []Rail

	// Failures counts the times that a rail in use has failed.
	Failures() int

	// OnChange has f called for each rail that fails from now on, and with no Reason for each that is taken up
	// again. f runs within a call of the Link's.
	OnChange(f func(Rail))
}

// Orphanable is a Link whose kernel can go on delivering queued data after the process has exited.
type Orphanable interface {
	// Acknowledged counts the bytes that the peer's host has acknowledged.
	Acknowledged() uint64

	// Delivered reports whether the peer's host has acknowledged all that the kernel has been given.
	Delivered() bool

	// Orphan makes sure that nothing the peer sends can cut the delivery short, and reports
	// whether it could. If so, no more frames arrive.
	Orphan() bool
}

// Inspector is a Link that can ask the system why its peer may be slow.
type Inspector interface {
	Inspect() PeerState
}

// PeerState is what the system knows of a peer.
type PeerState uint8

// The states of a peer.
const (
	PeerUnknown    PeerState = iota // The system knows nothing of use.
	PeerStopped                     // The peer's process is stopped, by a signal or a debugger.
	Unacknowledged                  // Data has been retransmitted, and the peer's host still has not answered.
	ZeroWindow                      // The peer's host takes no more data.
	Acknowledged                    // The peer's host has all that was sent.
)

// Rail names a device. Reason says why it is not in use, and is empty if it is.
type Rail struct{ Name, Reason string }

// Caps describes the capabilities of a link.
type Caps struct {
	// MaxData is the largest payload of a Data frame, and MaxEager that of any other. MaxEager is also the
	// largest eager message. The manual and the conformance suite expect it to be wire.MaxEager.
	MaxEager, MaxData int

	// PollCost is the time that an empty Poll takes, as a multiple of that on shared memory.
	PollCost int

	// Mover is the link's own mover, or nil. MaxRound is the most bytes of one OpRecv or OpSend, with any mover.
	Mover    Mover
	MaxRound int
}

// PostResult says what a link has done with a posted frame.
type PostResult uint8

const (
	// NoRoom means that there is no room, and nothing was taken.
	NoRoom PostResult = iota
	// Sent means that the frame needs nothing more from this side.
	Sent
	// Buffered means that the link has a copy, which waits for Push.
	Buffered
	// InPlace means that the link goes on reading the caller's payload, until PushResult.InPlacePending no
	// longer counts it or Reclaim is called. Only Data frames get this result, and the link releases their
	// payloads in the order of posting.
	InPlace
)

// PushResult is the state of a link's output after Push.
type PushResult struct {
	Moved          bool // Push has sent some bytes.
	Drained        bool // No Buffered or InPlace frame is left.
	InPlacePending int  // The number of InPlace payloads that the link still reads.

	// HandedOver says that an RDMA device has been given every frame, even if the link is not yet Drained.
	HandedOver bool
}

// Interest is a set of conditions on a descriptor.
type Interest uint8

// The conditions.
const (
	Readable Interest = 1 << iota
	Writable
)

// Sink receives the frames that Link.Poll finds. The protocol implements it.
type Sink interface {
	// Frame handles a frame, and reports whether Poll should go on. The payload is valid only during the
	// call, and the peer may be changing it. A link may pass just the start of a Data frame's payload here,
	// and read the rest straight to its destination through Room and Filled.
	Frame(h wire.Header, payload []byte) bool

	// Room returns the destination of up to most bytes of transfer id, from offset on. No piece is empty, and
	// the pieces are valid until the next call of the Sink. If there are none, the link must drop the bytes.
	Room(id, offset uint64, most int) [][]byte

	// Filled tells the Sink that n bytes have been written to the result of Room, and reports whether Poll
	// should go on.
	Filled(id uint64, n int) bool
}
