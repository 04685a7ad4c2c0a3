// Package transport is the seam between Weft's protocols and whatever moves
// the bytes. A transport carries frames reliably and knows nothing of tags.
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

// Link is one end of a reliable path for frames. No method blocks. The caller
// runs one method at a time, and none but Reclaim from inside a Sink.
type Link interface {
	// Caps never changes.
	Caps() Caps

	// Post offers a frame. The link sets h.Seq. The payload is at most
	// Caps.MaxEager bytes, or Caps.MaxData for a Data frame.
	Post(h wire.Header, payload []byte) PostResult

	// Push moves Held and Lent frames on. It reports whether it moved any
	// bytes, and how many frames still need the link's owner.
	Push() PushResult

	// Reclaim ends every loan at once. The frames still arrive, with the bytes
	// that their payloads hold now.
	Reclaim()

	// Poll hands a bounded number of arrived frames to s, and reports whether
	// it found any. An error is final, and comes after every frame that
	// arrived before the fault.
	Poll(s Sink) (found bool, err error)

	// Arm prepares to sleep until a frame or a fault arrives, Push can move
	// something, or, with room set, a refused Post is worth another try. It
	// returns what to wait for on Fd, or 0 if there is work already.
	Arm(room bool) Interest

	// Fd is the descriptor that Arm speaks of.
	Fd() int

	// Sweep is called a few times a second while the node is in use, and after
	// that for as long as it asks. It gives up idle memory and looks for a
	// silent peer.
	Sweep(now time.Duration) (again bool, err error)

	// Close frees the link. Frames that were Sent, or that Push reported
	// drained, still arrive, and then the peer's Poll fails.
	Close()
}

// Peeker is an ordered Link whose frames arrive in memory, where a look costs
// next to nothing.
type Peeker interface {
	// Peek returns the next frame and leaves it there. With wait set it spins
	// for up to a microsecond or so. The Kind is 0 if there is no frame, or if
	// Poll has a fault to report. The payload is as in Sink.Frame.
	Peek(wait bool) (wire.Header, []byte)

	// Skip consumes the frame that Peek has just returned.
	Skip()

	// PrefetchReply hints that the frame just skipped is about to be answered.
	PrefetchReply()

	// Slots returns the memory where the next few frames land, and the Seq of
	// the first. A frame is there once Head is its wire.Word, and its payload
	// is in Rest if it fits.
	Slots() (lines []mem.Slot, seq uint32)

	// SkipSlots consumes n of those frames, whose payloads were all in Rest.
	SkipSlots(n int)
}

// Gatherer is a Link that takes a payload in pieces without copying them together.
type Gatherer interface {
	// PostList is Post for a Data frame of up to MaxPieces pieces, none of them
	// empty. The list itself is free again on return.
	PostList(h wire.Header, pieces [][]byte) PostResult
}

// MaxPieces bounds the lists of PostList and Sink.Room.
const MaxPieces = sys.MaxPieces

// Mapper is a Link whose two ends can map each other's memory.
type Mapper interface {
	// Offer passes the File of a mapped.Memory to the peer, ahead of any frame
	// that is posted later.
	Offer(file int) error

	// Map takes the oldest offer, whether or not it succeeds.
	Map(size int, writable bool) (*mapped.View, error)
}

// MultiRail is a Link that runs over devices of its choice.
type MultiRail interface {
	// Rails lists them, in use or not.
	Rails() []Rail

	// Failures counts those that were in use and have failed.
	Failures() int
}

// Orphanable is a Link whose kernel can deliver what it has taken after the process has gone.
type Orphanable interface {
	// Acknowledged counts the bytes that the peer's host has taken.
	Acknowledged() uint64

	// Delivered reports whether those are all that the kernel has been given.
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

// The signs.
const (
	PeerUnknown    PeerState = iota
	PeerStopped              // its process is
	Unacknowledged           // data has been sent again, and its host still has not answered
	ZeroWindow               // its host takes no more data
	Acknowledged             // its host has all that was sent
)

// Rail names a device, and says why it is not in use, if it is not.
type Rail struct{ Name, Reason string }

// Caps is what a link can do.
type Caps struct {
	// MaxReorder is the most frames by which one may arrive ahead of its turn.
	// It is 0 on an ordered link.
	MaxReorder int

	// MaxEager and MaxData bound the payload of a frame.
	MaxEager, MaxData int

	// PollCost is the time of an empty Poll, in units of one on shared memory.
	PollCost int

	// Mover is nil unless the link has one. Such a link is ordered. MaxRound bounds
	// a Take or a Give.
	Mover    RDMAMover
	MaxRound int
}

// PostResult is the fate of a Post.
type PostResult uint8

const (
	// NoRoom means that there is no room, and nothing was taken.
	NoRoom PostResult = iota
	// Sent means that the frame needs nothing more from this side.
	Sent
	// Buffered means that the link has a copy, which waits for Push.
	Buffered
	// ZeroCopy means that the link reads the payload until Push counts it out or
	// Reclaim is called. Only Data frames are lent, and loans end in order.
	ZeroCopy
)

// PushResult is the state of a link's output after Push.
type PushResult struct {
	Moved           bool
	Drained         bool // nothing is Held or Lent
	ZeroCopyPending int  // Lent payloads that the link still reads
}

// Interest is a set of conditions on a descriptor.
type Interest uint8

// The conditions.
const (
	Readable Interest = 1 << iota
	Writable
)

// Sink takes what arrives on a link.
type Sink interface {
	// Frame takes a frame, and reports whether Poll should go on. The payload
	// is valid only during the call, and the peer may be changing it. A link
	// may pass just the start of a Data frame here, and the rest through
	// Room and Filled.
	Frame(h wire.Header, payload []byte) bool

	// Room returns where up to most bytes of transfer id belong, from offset on.
	// No piece is empty, and they are valid until the next call of the Sink.
	// If there are none, the bytes are to be dropped.
	Room(id, offset uint64, most int) [][]byte

	// Filled reports n bytes written to Room, and whether Poll should go on.
	Filled(id uint64, n int) bool
}
