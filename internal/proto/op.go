package proto

import (
	"slices"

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
)

// state says where an Op is kept, which is what Cancel needs to know.
type state uint8

const (
	idle      state = iota
	done            // every later state is pending
	posted          // a receive in postings
	probing         // a probe in postings
	receiving       // in Conn.incoming
	queued          // in Conn.queue, nothing on the wire
	offered         // in Conn.outgoing, waiting for Accept
	streaming       // in Conn.outgoing, and in Conn.streams until all is posted
	flushing        // in Conn.flushes
	following       // in other Ops' followers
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

	// Wake, if set, is called when a follower completes.
	Wake func()

	settled   mem.Flag
	buf       mem.Buffer
	ignore    uint64
	id        uint64 // a receive's turn, then a transfer's id; a flush's serial
	place     node[Op]
	followers []*Op

	bucket node[Op] // among posted receives with the same tag and mask
	filed  bool

	cursor mem.Cursor
	moved  int // bytes posted or received
	want   int // bytes that the receiver takes; for a flush, transfers ahead of it
	loans  int // frames that the link still reads from buf

	rendezvous bool // an outgoing send was announced, not sent whole
	throttled  bool // it is in Conn.throttled
	anyPeer    bool // a receive named no connection
}

// Done reports whether the operation has completed.
func (op *Op) Done() bool { return op.state == done }

// Settled reports whether the operation has succeeded with a message. It alone
// needs no lock, and then nor does reading the result.
func (op *Op) Settled() bool { return op.settled.Load() != 0 }

// Pending reports whether the operation has begun and not completed.
func (op *Op) Pending() bool { return op.state > done }

// Follow makes op complete when leader, which is pending, does. An Op may
// follow several, and must Unfollow each of them before its next use.
func (op *Op) Follow(leader *Op) {
	op.state = following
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
