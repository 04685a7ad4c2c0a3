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
	Call // the wait for a reply
	Reply
	Fetch  // of an active message's payload
	Listen // for an Inbox's next message
	StreamRead
	StreamWrite

	// These are the engine's own.
	serve   // a peer's Read
	landing // a peer's Write
	standIn // for a receive that was cancelled; see giveback.go

	closure // Conn.End
)

// state says where an Op is kept, which is what Cancel needs to know.
type state uint8

const (
	idle        state = iota
	done              // every later state is pending
	posted            // a receive in postings
	probing           // a probe in postings
	receiving         // in Conn.incoming
	claiming          // a receive that waits for its message's stand-in
	parked            // a stand-in in Conn.incoming, waiting for a receive
	returning         // a stand-in in Conn.incoming, waiting for Returned
	queued            // in its queue, nothing on the wire
	offered           // in Conn.outgoing, waiting for Accept
	streaming         // in its queue, with Data to post
	lending           // all posted, and the link still reads its buffer
	unconfirmed       // all posted, and waiting for Received
	asking            // waiting for the peer's answer
	carried           // by the Card, and in no queue
	waiting           // in its queue, and nothing is to be undone
	watching          // in Region.watches
	calling           // in Conn.calls
	copying           // it has its whole message, and the GPU does not yet
	following         // in other Ops' followers
)

// Op is one operation. Its memory is the caller's, and it may be used again
// once it is Done.
type Op struct {
	Kind  Kind
	state state

	// The result. Described is set for a send, and for a receive or probe that
	// has matched; then Tag, Len and Conn are the message's.
	Described bool
	Tag       uint64
	Len       int
	Conn      *Conn
	Err       error

	// Value is the word that ended a Watch or a FetchAtomic.
	Value uint64

	// Wake, if set, is called when a follower completes.
	Wake func()

	settled   mem.Flag
	since     time.Duration // when it began
	buf       mem.Buffer
	ignore    uint64
	id        uint64 // a receive's turn, then a transfer's id; a flush's serial
	place     node[Op]
	followers []*Op

	// bucket is a second place: among posted receives with the same tag and
	// mask, in Conn.unfinished, or among the watches of a Conn or an Engine.
	bucket node[Op]
	filed  bool

	cursor mem.Cursor
	moved  int // bytes posted or received
	want   int // bytes that the receiver takes
	loans  int // frames that the link still reads from buf

	rendezvous bool // an outgoing send was announced, not sent whole
	transfer   bool // it counts in Engine.Transfers
	anyPeer    bool // a receive named no connection
	receipt    bool // a send completes only on Received
	restarting bool // a send's Returned frame waits in Conn.control

	turn    uint64   // a receive's place among the node's, once it has matched
	message *message // that a receive or a stand-in waits for the bytes of

	queue  *list[Op] // where place is, unless that is among postings
	ticket uint64    // its turn in Conn.unfinished, or 0
	behind horizon   // of a flush

	access    Access
	region    *Region // of a Watch
	condition Condition
	header    []byte // of an active message
	lane      *lane
	call      uint64 // its number; for a serve, the region's handle

	gpu  opGPU
	task *task // nil unless a Card has had it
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

// Settled reports whether the operation has succeeded with a message. It alone
// needs no lock, and then nor does reading the result.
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
