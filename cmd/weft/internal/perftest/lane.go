package perftest

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// batch is the most completions that one poll takes.
const batch = 16

// A request's ID holds its queue's place in the lane. Above that, it holds how many sends
// its completion stands for, which is 0 for a receive.
const coverShift = 32

// desk is what a lane's calls point to, outside Go's memory.
type desk struct {
	scratch     [2]uintptr
	completions [batch]ibverbs.Completion
	receives    [batch]struct {
		ibverbs.RecvWR
		piece ibverbs.SGE
	}
}

type sendRequest struct {
	ibverbs.SendWR
	piece ibverbs.SGE
}

// queue is a QP and its part of a run.
type queue struct {
	ibverbs.QP
	source, target uintptr
	mine, peer     record
	ah             ibverbs.AH // for UD
	queueKey       uint32

	sends        []sendRequest // whole lists
	offset       int           // of the next message, in the source and at the peer
	landing      int           // of the next receive, in the target
	posted, done int64
	uncovered    int // sends since the last that asked for a completion
}

// lane is one thread's queues. They share a completion queue.
type lane struct {
	*Settings
	queues []*queue
	cq     ibverbs.CQ
	srq    ibverbs.SRQ
	call   ibverbs.Caller
	desk   *desk
	pages  []byte // hold desk and the queues' sends
	armed  bool

	size    int // of a message
	out, in tour
	each    int64 // sends for each queue

	tally
	_      mem.Slot
	shared struct{ done, received atomic.Int64 } // tally, for another thread
	_      mem.Slot
}

// tour spreads small messages over a buffer, so that a device does not wait on one line.
type tour struct{ stride, last int }

func (t terms) tour(size int) tour {
	if size > t.cycle/2 {
		return tour{}
	}
	stride := roundUp(size, t.line)
	return tour{stride, t.cycle - stride}
}

func (t tour) after(offset int) int {
	offset += t.stride
	if offset > t.last {
		return 0
	}
	return offset
}

// tally counts a lane's messages in one run.
type tally struct {
	posted, done, received int64

	firstArrival          moment // counts those that were found together
	lastDone, lastArrival time.Duration
}

// open makes what the queues share. The caller calls close, whatever the outcome.
func (l *lane) open(d *ibverbs.Device, key uint32) (err error) {
	// A call from Go costs as much as a post, so several posts share one.
	held := l.PostList * max(1, min(32, 1024/len(l.queues), l.TxDepth)/l.PostList)
	const deskSize = 4096
	l.pages, err = sys.MapPrivate(deskSize + len(l.queues)*held*ffi.Size[sendRequest]())
	if err != nil {
		return err
	}
	l.desk = ffi.Place[desk](l.pages[:deskSize])
	l.call = d.Caller(&l.desk.scratch)
	sends := ffi.PlaceAll[sendRequest](l.pages[deskSize:])
	for _, q := range l.queues {
		q.sends, sends = sends[:held], sends[held:]
		for i := range q.sends {
			q.sends[i].piece.Key = key
		}
	}
	for i := range l.desk.receives {
		r := &l.desk.receives[i]
		r.Pieces, r.Count, r.piece.Key = ffi.Address(&r.piece), 1, key
		if i > 0 {
			l.desk.receives[i-1].Next = ffi.Address(r)
		}
	}
	// A queue that fails completes every request, asked or not.
	entries := len(l.queues)*l.TxDepth + l.receiveDepth()
	l.cq, err = d.NewCQ(entries)
	if err != nil {
		return fmt.Errorf("making a queue for %d completions (-q, -t, -r): %w", entries, ibverbs.Explain(err, "it", 64*entries))
	}
	if l.SRQ && l.receives() {
		l.srq, err = d.NewSRQ(l.RxDepth)
		if err != nil {
			return fmt.Errorf("making a shared queue for %d receives (--use-srq, -r): %w", l.RxDepth, err)
		}
	}
	return nil
}

// receiveDepth is how many receives the lane keeps posted.
func (l *lane) receiveDepth() int {
	switch {
	case !l.receives():
		return 0
	case l.SRQ:
		return l.RxDepth
	}
	return len(l.queues) * l.RxDepth
}

func (l *lane) shape(port int) ibverbs.Shape {
	s := ibverbs.Shape{Service: l.Service, CQ: l.cq, SRQ: l.srq, Port: port, Sends: l.TxDepth, Inline: l.wantInline(), Access: l.access(), QueueKey: queueKey}
	if l.receives() && !l.SRQ {
		s.Receives = l.RxDepth
	}
	return s
}

// close follows that of the QPs.
func (l *lane) close() {
	for _, q := range l.queues {
		q.ah.Close()
	}
	l.srq.Close()
	l.cq.Close()
	if l.pages != nil {
		sys.Unmap(l.pages)
	}
}

// stock fills the receive queues. They stay full from then on, and each receive fits the
// run's largest message.
func (l *lane) stock(t terms) error {
	if !l.Latency {
		l.in = t.tour(l.Size + l.headroom())
	}
	for i := range l.receiveDepth() {
		if err := l.postReceives(i%len(l.queues), 1); err != nil {
			return err
		}
	}
	return nil
}

func (l *lane) postReceives(place, n int) error {
	q := l.queues[place]
	for i := batch - n; i < batch; i++ {
		r := &l.desk.receives[i]
		r.ID, r.piece.Address, r.piece.Len = uint64(place), q.target+uintptr(q.landing), uint32(max(l.Size, helloSize*int(flag(l.saysHello())))+l.headroom())
		q.landing = l.in.after(q.landing)
	}
	first := &l.desk.receives[batch-n].RecvWR
	if l.SRQ {
		return l.call.Receive(l.srq, first)
	}
	return l.call.ReceiveOn(q.QP, first)
}

// prepare readies the lane for messages of a size.
func (l *lane) prepare(size int, t terms, inline int) {
	l.size, l.each, l.tally = size, l.Iterations, tally{}
	l.shared.done.Store(0)
	l.shared.received.Store(0)
	if !l.Latency {
		l.out = t.tour(size)
	}
	if l.timed() {
		l.each = math.MaxInt64
	}
	for _, q := range l.queues {
		q.posted, q.done, q.uncovered, q.offset = 0, 0, 0, 0
		for i := range q.sends {
			r := &q.sends[i]
			l.describe(r, q)
			if size <= inline {
				r.Flags = ibverbs.Inline
			}
			if i%l.PostList > 0 {
				q.sends[i-1].Next = ffi.Address(r)
			}
		}
	}
}

func (l *lane) describe(r *sendRequest, q *queue) {
	r.SendWR = ibverbs.SendWR{Pieces: ffi.Address(&r.piece), Count: 1, Opcode: ibverbs.OpSend}
	r.piece.Len = uint32(l.size)
	switch {
	case l.Service == ibverbs.UD:
		r.SetDestination(q.ah, q.peer.QP, q.queueKey)
	case l.CompareSwap:
		r.SetCompareSwap(q.peer.Key, 0, 0)
	case l.Verb == Atomic:
		r.SetAdd(q.peer.Key, 1)
	case l.Verb == Read:
		r.Opcode = ibverbs.OpRead
	case l.Immediate:
		r.Opcode = ibverbs.OpWriteImmediate
	case l.Verb == Write:
		r.Opcode = ibverbs.OpWrite
	}
	if l.Verb == Read || l.Verb == Write {
		r.SetKey(q.peer.Key)
	}
}

// room returns how many lists q can take in one post.
func (l *lane) room(q *queue) int {
	n := int(min(l.each-q.posted, int64(l.TxDepth)-(q.posted-q.done), int64(len(q.sends))))
	if l.PostList > 1 {
		n /= l.PostList
	}
	return n
}

// post gives the device some lists, one after another.
func (l *lane) post(place, lists int) error {
	q := l.queues[place]
	sends := q.sends[:lists*l.PostList]
	offset, uncovered, tour, moderation, remote := q.offset, q.uncovered, l.out, l.Moderation, l.Verb != Send
	q.posted, l.posted = q.posted+int64(len(sends)), l.posted+int64(len(sends))
	for i := range sends {
		r := &sends[i]
		r.piece.Address = q.source + uintptr(offset)
		if remote {
			r.Remote = q.peer.Address + uint64(offset)
		}
		offset, uncovered = tour.after(offset), uncovered+1
		r.ID, r.Flags = uint64(uncovered)<<coverShift|uint64(place), r.Flags&^ibverbs.Signalled
		if uncovered == moderation || i == len(sends)-1 && q.posted == l.each {
			r.Flags, uncovered = r.Flags|ibverbs.Signalled, 0
		}
	}
	q.offset, q.uncovered = offset, uncovered
	return l.call.SendEach(q.QP, &sends[0].SendWR, uintptr(ffi.Size[sendRequest]()*l.PostList), lists)
}

// helloSize is that of the datagram of saysHello.
const helloSize = 4

func (l *lane) postHello() error {
	q := l.queues[0]
	r := &q.sends[0]
	l.size = helloSize
	l.describe(r, q)
	r.Opcode, r.Flags, r.piece.Address = ibverbs.OpSendImmediate, ibverbs.Signalled, q.source
	binary.BigEndian.PutUint32(r.Immediate[:], q.Number)
	return l.call.Send(q.QP, &r.SendWR)
}

// reap takes what has completed, and reports whether there was any.
func (l *lane) reap() (bool, error) {
	completions, err := l.call.Poll(l.cq, l.desk.completions[:])
	run := 0 // of receives on one queue, which are posted again together
	for i := range completions {
		c := &completions[i]
		if c.Status != 0 {
			return true, l.explain(c)
		}
		place, covered := int(uint32(c.ID)), int64(c.ID>>coverShift)
		if covered > 0 {
			l.queues[place].done += covered
			l.done += covered
			continue
		}
		if got := int(c.Len) - l.headroom(); got != l.size {
			return true, otherSize(l.size, got)
		}
		l.received++
		run++
		if i+1 == len(completions) || completions[i+1].ID != c.ID {
			if err := l.postReceives(place, run); err != nil {
				return true, err
			}
			run = 0
		}
	}
	return len(completions) > 0, err
}

// errFailed is wrapped by a failed completion's error.
var errFailed = errors.New("a request failed")

func (l *lane) explain(c *ibverbs.Completion) error {
	hint := ""
	switch c.Status {
	case ibverbs.TooLong:
		hint = "; the peer's size (-s, -a) is larger"
	case ibverbs.Invalid, ibverbs.AccessRefused:
		hint = "; the peer may run another program, or a smaller size (-s, -a)"
	case ibverbs.Unanswered:
		hint = "; check that the peer still runs, and both ends' -d, -i and -x"
	}
	return fmt.Errorf("%w on queue pair %#x with status %d, vendor code %#x: %v%s",
		errFailed, l.queues[uint32(c.ID)].Number, int(c.Status), c.Vendor, c.Status, hint)
}

// doze follows a reap that found nothing. Every other call sleeps, until a completion or
// for at most that long; the one before asks for the event, and must be followed by a reap.
func (l *lane) doze(most time.Duration) error {
	if !l.armed {
		l.armed = true
		return l.call.Notify(l.cq)
	}
	fds := [...]unix.PollFd{{Fd: int32(l.cq.Fd), Events: unix.POLLIN}}
	if n, _ := unix.Poll(fds[:], int(most.Milliseconds())); n > 0 && l.call.TakeNotice(&l.cq) {
		l.armed = false
	}
	return nil
}
