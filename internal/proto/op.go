package proto

import (
	"time"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
)

// Kind says what an Op does.
type Kind uint8

// The kinds of Op.
const (
	Send Kind = iota + 1
	SendSync
	Recv
	Claim // A Claim sets a message aside; see claim.go.
	Probe
	Flush
	Fence
	Attach
	Put
	Get
	Atomic
	FetchAtomic
	Watch
	Active
	Call // A Call is the wait for a reply.
	Reply
	Fetch  // A Fetch receives an active message's payload.
	Listen // A Listen waits for an Inbox's next message.
	StreamRead
	StreamWrite

	// These are the engine's own.
	serve   // A serve sends the bytes that a peer's Read frame asked for.
	landing // A landing receives the bytes of a peer's Write frame.
	standIn // A stand-in goes on for a receive that was cancelled; see giveback.go.
	discard // A discard is a receive that drops a claimed message.

	closure // A closure is the Op of Conn.End.
)

// state says where an Op is kept, which is what Cancel needs to know.
type state uint8

const (
	idle            state = iota
	done                  // Every later state is pending.
	posted                // A receive is in a postedQueue.
	probing               // A probe is in a postedQueue.
	receiving             // It is in receiver.incoming, and waits for bytes.
	behindStandIn         // A receive waits for its message's stand-in.
	suspended             // A stand-in is in receiver.incoming, and waits for a receive.
	awaitingRestart       // A stand-in is in receiver.incoming, and waits for RestartAck.
	queued                // It is in its queue, and has posted nothing.
	awaitingCTS           // A send is in sender.outgoing, and waits for a CTS.
	sendingData           // It is in its queue, and has Data frames to post.
	inPlacePending        // All is posted, but the link still reads the buffer in place.
	awaitingAck           // All is posted, and it waits for ReceiveAck.
	awaitingReply         // An attach, a get or a fetching atomic waits for the peer's reply.
	offloaded             // The mover has it, and it is in no queue.
	waiting               // It is in its queue, and a cancel has nothing to undo.
	watching              // It is in Region.watches.
	calling               // It is in ActiveMessages.calls.
	allocating            // A call is in ActiveMessages.calls, and its reply waits for Engine.Allocate.
	settling              // A call has its outcome in Err, and its request is pending.
	copying               // A receive has its whole message, which has yet to reach the GPU.
	awaitingEnd           // It is the Op of Conn.End.
)

// Op is one operation. Its memory is the caller's, and it may be used again
// once it is Done.
type Op struct {
	Kind  Kind
	state state

	// These fields are the result. Described is set for a send, and for a receive or probe that has
	// matched; then Tag, Len and Conn are the message's.
	Described bool
	Tag       uint64
	Len       int
	Conn      *Conn
	Err       error

	// Value is the word that ended a Watch or a FetchAtomic.
	Value uint64

	status  mem.Flag      // See phase.
	since   time.Duration // The operation began at this time.
	buf     mem.Buffer
	ignore  uint64
	id      uint64 // This is a transfer's id, a call's number, or a flush's serial.
	place   container.Node[Op]
	waiters []Waiter

	// firstWaiter is the first backing array of waiters, which spares a wake-up a cache miss.
	firstWaiter [1]Waiter

	// adopter is the connection that has adopted one of the engine's own operations, or that has
	// ended it. It is set under the engine's lock.
	adopter *Conn

	// bucket is a second place: among posted receives with the same tag and
	// mask, in Conn.unfinished, or among the watches of a Conn or an Engine.
	bucket  container.Node[Op]
	indexed bool

	cursor        mem.Cursor
	moved         int // This many bytes have been posted or received.
	want          int // The receiver takes this many bytes.
	inPlaceFrames int // The link still reads this many frames from buf.

	rendezvous       bool // A send has posted an RTS, and not its bytes.
	transfer         bool // It counts in Engine.Transfers.
	anyPeer          bool // It is one of the engine's own operations.
	inCall           bool // It is a call or a call's request, which call.go finishes.
	undelivered      bool // The peer's handler wanted a request's payload, and did not get it.
	wantsAck         bool // A send completes only on ReceiveAck.
	inRounds         bool // A put or a serve waits for the peer to ask for its bytes.
	restartAckQueued bool // A send's RestartAck waits in Conn.control.

	turn    turn     // This is a receive's place in the order of posting.
	message *message // A receive or a stand-in waits for the bytes of this message.
	claimed *Claimed // A claim sets its message aside here.

	queue     *container.List[Op] // This list holds place, unless a postedQueue does.
	ticket    uint64              // This is its sequence number in Conn.unfinished, or 0.
	watermark watermark           // A flush waits for all that is below this.

	access    Access
	region    *Region // A Watch waits for condition in this region.
	condition Condition
	inBucket  container.Node[Op] // This is a Watch's place in Region.watchesByBucket.
	header    []byte             // An active message has a header, a channel and perhaps a call.
	channel   *channel
	call      uint64 // This is the call's number. For a serve, it is the region's handle.

	copy opCopy
	gpu  opGPU
	task *moverTask // It is nil unless the operation uses the mover.

	// Reply is part of a call's result.
	Reply   ReplyParts
	calling opCall
}

func (op *Op) join(q *container.List[Op], s state) {
	op.state, op.queue = s, q
	q.Push(&op.place)
}

func (op *Op) leave() {
	if op.queue != nil {
		op.queue.Remove(&op.place)
		op.queue = nil
	}
}

func (op *Op) matches(tag uint64) bool { return (op.Tag^tag)&^op.ignore == 0 }

func (op *Op) describe(c *Conn, tag uint64, size int) {
	op.Described, op.Conn, op.Tag, op.Len = true, c, tag, size
}
