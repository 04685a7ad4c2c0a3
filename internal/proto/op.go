package proto

import (
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/mem"
)

// Kind says what an Op does.
type Kind uint8

// The kinds of Op.
const (
	Send Kind = iota + 1
	SendSync
	Recv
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

	closure // A closure is the Op of Conn.End.
)

// state says where an Op is kept, which is what Cancel needs to know.
type state uint8

const (
	idle            state = iota
	done                  // Every later state is pending.
	posted                // A receive is in a postedQueue.
	probing               // A probe is in a postedQueue.
	receiving             // It is in Conn.incoming, and waits for bytes.
	claiming              // A receive waits for its message's stand-in.
	suspended             // A stand-in is in Conn.incoming, and waits for a receive.
	awaitingRestart       // A stand-in is in Conn.incoming, and waits for RestartAck.
	queued                // It is in its queue, and has posted nothing.
	awaitingCTS           // A send is in Conn.outgoing, and waits for a CTS.
	sendingData           // It is in its queue, and has Data frames to post.
	inPlacePending        // All is posted, but the link still reads the buffer in place.
	awaitingAck           // All is posted, and it waits for ReceiveAck.
	awaitingReply         // An attach, a get or a fetching atomic waits for the peer's reply.
	offloaded             // The RDMA mover has it, and it is in no queue.
	waiting               // It is in its queue, and a cancel has nothing to undo.
	watching              // It is in Region.watches.
	calling               // It is in Conn.calls.
	copying               // A receive has its whole message, which has yet to reach the GPU.
	following             // It is among the followers of other Ops.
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

	// Wake, if set, is called when this Op completes as a follower.
	Wake func()

	settled   mem.Flag
	since     time.Duration // The operation began at this time.
	buf       mem.Buffer
	ignore    uint64
	id        uint64 // This is the posting order of a posted receive, a transfer's id, or a flush's serial.
	place     node[Op]
	followers []*Op

	// bucket is a second place: among posted receives with the same tag and
	// mask, in Conn.unfinished, or among the watches of a Conn or an Engine.
	bucket  node[Op]
	indexed bool

	cursor        mem.Cursor
	moved         int // This many bytes have been posted or received.
	want          int // The receiver takes this many bytes.
	inPlaceFrames int // The link still reads this many frames from buf.

	rendezvous       bool // A send has posted an RTS, and not its bytes.
	transfer         bool // It counts in Engine.Transfers.
	anyPeer          bool // A receive named no connection.
	wantsAck         bool // A send completes only on ReceiveAck.
	restartAckQueued bool // A send's RestartAck waits in Conn.control.

	turn    uint64   // This keeps a receive's posting order once it has matched, and id is the transfer's.
	message *message // A receive or a stand-in waits for the bytes of this message.

	queue     *list[Op] // This list holds place, unless a postedQueue does.
	ticket    uint64    // This is its sequence number in Conn.unfinished, or 0.
	watermark watermark // A flush waits for all that is below this.

	access    Access
	region    *Region // A Watch waits for condition in this region.
	condition Condition
	header    []byte // An active message has a header, a channel and perhaps a call.
	channel   *channel
	call      uint64 // This is the call's number. For a serve, it is the region's handle.

	gpu  opGPU
	task *rdmaTask // It is nil unless the operation uses the RDMA mover.
}

func (op *Op) join(q *list[Op], s state) {
	op.state, op.queue = s, q
	q.push(&op.place)
}

func (op *Op) leave() {
	if op.queue != nil {
		op.queue.remove(&op.place)
		op.queue = nil
	}
}

// Done reports whether the operation has completed.
func (op *Op) Done() bool { return op.state == done }

// Settled reports whether the operation has succeeded with a message. It is the only method that needs no
// lock, and once it returns true, the result may be read without one.
func (op *Op) Settled() bool { return op.settled.Load() != 0 }

// Pending reports whether the operation has begun and not completed.
func (op *Op) Pending() bool { return op.state > done }

// Follow makes op complete when leader, which is pending, does. An Op may
// follow several, and must Unfollow each of them before its next use. It has no
// Kind or Conn meanwhile, whatever it was used for before.
func (op *Op) Follow(leader *Op) {
	op.Kind, op.Conn, op.state = 0, nil, following
	leader.followers = append(leader.followers, op)
}

// Unfollow undoes Follow, whether or not leader has completed.
func (op *Op) Unfollow(leader *Op) {
	op.state = idle
	if i := slices.Index(leader.followers, op); i >= 0 {
		leader.followers = slices.Delete(leader.followers, i, i+1)
	}
}

// release lets go of the buffer and completes the followers.
func (op *Op) release() {
	op.buf = mem.Buffer{}
	if len(op.followers) > 0 {
		op.releaseFollowers()
	}
}

func (op *Op) releaseFollowers() {
	for _, f := range op.followers {
		if f.state == following {
			f.state = done
			f.release()
			if f.Wake != nil {
				f.Wake()
			}
		}
	}
	clear(op.followers)
	op.followers = op.followers[:0]
}

func (op *Op) matches(tag uint64) bool { return (op.Tag^tag)&^op.ignore == 0 }

func (op *Op) describe(c *Conn, tag uint64, size int) {
	op.Described, op.Conn, op.Tag, op.Len = true, c, tag, size
}
