package perftest

import (
	"cmp"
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

// defaultPollBatch is the most completions that one poll takes, without --cqe_poll.
const defaultPollBatch = 32

// A work request's ID holds the index of its QP in the group. The bits from sendCountShift up hold the number
// of sends that its completion acknowledges, which is 0 for a receive.
const sendCountShift = 32

// callBuffers holds the structures that a group passes to libibverbs. They lie outside Go's heap.
type callBuffers struct {
	completions []ibverbs.Completion
	receives    []recvRequest // They form one list, of which each post takes the end.
}

type recvRequest struct {
	ibverbs.RecvWR
	sge ibverbs.SGE
}

type sendRequest struct {
	ibverbs.SendWR
	sge ibverbs.SGE
}

// queuePair is a QP with its buffers and its state in a run.
type queuePair struct {
	ibverbs.QP
	source, target uintptr
	region         ibverbs.MR // The region that holds both.
	mine, peer     qpInfo
	ah             ibverbs.AH // The address handle of the peer, for UD and SRD.
	queueKey       uint32
	inbound        *queuePair // With XRC both ways, it is the QP at which the peer's requests arrive.
	validator      *validator // It is set with --data_validation.

	sends        []sendRequest  // Prebuilt work requests, a whole number of post lists (-l).
	calls        []ibverbs.Call // These are a post for each of those lists, and then a poll.
	offset       int            // The offset of the next message, in the source and in the peer's target.
	recvOffset   int            // The offset of the next receive in the target.
	posted, done int64
	received     int64 // The count over all sizes.
	unsignaled   int   // Sends that have been posted since the last signaled one.
	consumed     int   // With --recv_post_list, receives that have completed and wait for a whole list.
}

// qpGroup is the QPs that one thread drives. They share a completion queue, and with --use-srq a receive queue.
type qpGroup struct {
	*Settings
	qps       []*queuePair
	cq        ibverbs.CQ
	srq       ibverbs.SRQ
	xrc       ibverbs.XRCDomain
	srqNumber uint32               // With XRC, the peer's requests name srq by this.
	thread    ibverbs.ThreadDomain // It is set with --no_lock.
	call      ibverbs.Caller
	buffers   callBuffers
	pages     []byte // The mapping that holds buffers and the QPs' send work requests.
	armed     bool   // A completion event has been requested, and has not yet been taken.

	size       int // The size of a message.
	out, in    offsetCycle
	sendsPerQP int64 // The number of sends to post on each QP.

	counters
	_ mem.Slot
	// published is a copy of the counters for the first thread to read. The padding gives it its own cache line.
	published struct{ done, received atomic.Int64 }
	_         mem.Slot
}

// offsetCycle steps small messages through a buffer, so that the device does not always wait on the same cache
// line. The zero value stays at offset 0.
type offsetCycle struct{ stride, last int }

func (t agreement) offsetCycle(size int) offsetCycle {
	if size > t.cycle/2 {
		return offsetCycle{}
	}
	stride := roundUp(size, t.line)
	return offsetCycle{stride, t.cycle - stride}
}

func (t offsetCycle) after(offset int) int {
	offset += t.stride
	if offset > t.last {
		return 0
	}
	return offset
}

// counters counts a group's messages in one run.
type counters struct {
	posted, done, received int64

	firstArrival          moment // Its count is the number of receives that the first poll found.
	lastDone, lastArrival time.Duration
	sparse                bool // The clock need not be read at each completion. See sparsePolls.
}

// open creates what the group's QPs share. The caller must call close, even if it fails.
func (g *qpGroup) open(d *ibverbs.Device) (err error) {
	// A call from Go into C costs as much as a post, so one call makes several posts.
	held := g.PostList * max(1, min(32*g.PostList, 1024/len(g.qps), g.TxDepth)/g.PostList)
	sends, err := g.mapBuffers(d, len(g.qps)*held)
	if err != nil {
		return err
	}
	for _, q := range g.qps {
		q.sends, sends = sends[:held], sends[held:]
		for i := range q.sends {
			q.sends[i].sge.Key = q.region.LKey
		}
	}
	for i := range g.buffers.receives {
		r := &g.buffers.receives[i]
		r.Pieces, r.Count = ffi.Address(&r.sge), 1
		if i > 0 {
			g.buffers.receives[i-1].Next = ffi.Address(r)
		}
	}
	if g.NoLock {
		if g.thread, err = d.NewThreadDomain(); err != nil {
			return fmt.Errorf("%s cannot do without locks (--no_lock): %w", d.Name, err)
		}
	}
	// A QP in the error state completes every work request, signaled or not.
	entries := len(g.qps)*g.TxDepth + g.receiveDepth()
	g.cq, err = d.NewCQWith(ibverbs.CQConfig{Size: entries, Events: g.Events, Vector: g.Vector, SingleThreaded: g.NoLock})
	if err != nil {
		err = ibverbs.Explain(err, "it", 64*entries)
		return fmt.Errorf("making a queue for %d completions (-q, -t, -r, -X): %w", entries, err)
	}
	if g.Service == ibverbs.XRC {
		return g.openXRC(d)
	}
	if g.SRQ && g.receives() {
		g.srq, err = d.NewSRQ(g.RxDepth)
		if err != nil {
			return fmt.Errorf("making a shared queue for %d receives (--use-srq, -r): %w", g.RxDepth, err)
		}
	}
	return nil
}

// mapBuffers maps the structures that the group passes to libibverbs, and returns that many send work requests.
func (g *qpGroup) mapBuffers(d *ibverbs.Device, sends int) (_ []sendRequest, err error) {
	const cacheLine = 64
	batch := cmp.Or(g.PollBatch, defaultPollBatch)
	completionsAt := cacheLine
	receivesAt := roundUp(completionsAt+batch*ffi.Size[ibverbs.Completion](), cacheLine)
	lists := max(batch, g.RecvList)
	sendsAt := roundUp(receivesAt+lists*ffi.Size[recvRequest](), cacheLine)
	if g.pages, err = sys.MapPrivate(sendsAt + sends*ffi.Size[sendRequest]()); err != nil {
		return nil, err
	}
	g.call = d.Caller(ffi.Place[[2]uintptr](g.pages))
	g.buffers.completions = ffi.PlaceAll[ibverbs.Completion](g.pages[completionsAt:])[:batch]
	g.buffers.receives = ffi.PlaceAll[recvRequest](g.pages[receivesAt:])[:lists]
	return ffi.PlaceAll[sendRequest](g.pages[sendsAt:]), nil
}

// receiveDepth returns the number of receives that the group keeps posted.
func (g *qpGroup) receiveDepth() int {
	switch {
	case !g.receives():
		return 0
	case g.SRQ:
		return g.RxDepth
	}
	return len(g.qps) * g.RxDepth
}

func (g *qpGroup) qpShape(port, inline int) ibverbs.QPConfig {
	s := ibverbs.QPConfig{
		Service: g.Service, CQ: g.cq, SRQ: g.srq, Port: port, Thread: g.thread, XRC: g.xrc,
		Sends: g.TxDepth, Inline: inline, Access: g.access(), QueueKey: queueKey,
	}
	if g.receives() && !g.SRQ {
		s.Receives = g.RxDepth
	}
	return s
}

// close frees what open has created. The QPs must have been destroyed first.
func (g *qpGroup) close() {
	for _, q := range g.qps {
		q.ah.Close()
	}
	g.srq.Close()
	g.xrc.Close()
	g.cq.Close()
	g.thread.Close()
	if g.pages != nil {
		sys.Unmap(g.pages)
	}
}

// fillReceiveQueues posts the first receives. Each fits the run's largest message, and pollCQ posts it again
// when it completes, so the queues stay full.
func (g *qpGroup) fillReceiveQueues(t agreement) error {
	if !g.Latency {
		g.in = t.offsetCycle(g.Size + g.headroom())
	}
	for i := range g.receiveDepth() {
		if err := g.postReceives(i%len(g.qps), 1); err != nil {
			return err
		}
	}
	return nil
}

func (g *qpGroup) postReceives(index, n int) error {
	q, list := g.qps[index], g.buffers.receives[len(g.buffers.receives)-n:]
	for i := range list {
		r := &list[i]
		r.ID, r.sge.Address, r.sge.Key = uint64(index), q.target+uintptr(q.recvOffset), q.region.LKey
		r.sge.Len = uint32(max(g.Size, helloSize*int(bit(g.sendsHello()))) + g.headroom())
		q.recvOffset = g.in.after(q.recvOffset)
	}
	first := &list[0].RecvWR
	if g.SRQ {
		return g.call.PostSRQRecv(g.srq, first)
	}
	return g.call.PostRecv(q.QP, first)
}

// replaceReceives posts again n receives that have completed: at once, or with --recv_post_list in whole lists.
// It first validates their messages, since a new receive lets the peer overwrite one.
func (g *qpGroup) replaceReceives(index, n int) error {
	q := g.qps[index]
	if q.validator != nil {
		if err := g.validate(q); err != nil {
			return err
		}
	}
	if g.RecvList == 0 {
		return g.postReceives(index, n)
	}
	for q.consumed += n; q.consumed >= g.RecvList; q.consumed -= g.RecvList {
		if err := g.postReceives(index, g.RecvList); err != nil {
			return err
		}
	}
	return nil
}

// prepare resets the counters, and builds the send work requests for messages of the given size.
func (g *qpGroup) prepare(size int, t agreement, inline int) {
	g.size, g.sendsPerQP, g.counters = size, g.Iterations, counters{}
	g.published.done.Store(0)
	g.published.received.Store(0)
	if !g.Latency {
		g.out = t.offsetCycle(size)
	}
	if g.timed() {
		g.sendsPerQP = math.MaxInt64
	}
	for index, q := range g.qps {
		q.posted, q.done, q.unsignaled, q.offset, q.calls = 0, 0, 0, 0, q.calls[:0]
		for i := range q.sends {
			r := &q.sends[i]
			g.buildSend(r, q)
			if size <= inline {
				r.Flags = ibverbs.Inline
			}
			if i%g.PostList > 0 {
				q.sends[i-1].Next = ffi.Address(r)
			} else {
				q.calls = append(q.calls, g.call.PreparePost(q.QP, &r.SendWR))
			}
		}
		q.calls = append(q.calls, g.call.PreparePoll(g.cq, g.buffers.completions))
		if g.PostList > 1 {
			g.address(index, q.sends)
		}
	}
}

func (g *qpGroup) buildSend(r *sendRequest, q *queuePair) {
	r.SendWR = ibverbs.SendWR{Pieces: ffi.Address(&r.sge), Count: 1, Opcode: g.opcode(), RemoteSRQ: q.peer.SRQ}
	r.sge.Len = uint32(g.size)
	switch {
	case g.connectionless() && g.Verb == Send:
		r.SetDestination(q.ah, q.peer.QP, q.queueKey)
	case g.CompareSwap:
		r.SetCompareSwap(q.peer.Key, 0, 0)
	case g.Verb == Atomic:
		r.SetAdd(q.peer.Key, 1)
	}
	if g.Verb == Read || g.Verb == Write {
		r.SetRKey(q.peer.Key)
	}
}

// room returns the number of post lists that q can take in one call of post.
func (g *qpGroup) room(q *queuePair) int {
	n := int(min(g.sendsPerQP-q.posted, int64(g.TxDepth)-(q.posted-q.done), int64(len(q.sends))))
	if g.PostList > 1 {
		n /= g.PostList
	}
	return n
}

// hasMoreRoom reports whether q's send queue would take another post list after that many.
func (g *qpGroup) hasMoreRoom(q *queuePair, lists int) bool {
	return q.posted-q.done+int64((lists+1)*g.PostList) <= int64(g.TxDepth)
}

// nextPosts counts that many post lists as posted to the QP at index, and returns their calls, followed by a poll.
// As in perftest, the work requests of a list of several keep their addresses. They keep their flags too, since the
// moderation divides the list.
func (g *qpGroup) nextPosts(index, lists int) []ibverbs.Call {
	q, n := g.qps[index], lists*g.PostList
	q.posted, g.posted = q.posted+int64(n), g.posted+int64(n)
	if g.PostList == 1 {
		g.address(index, q.sends[len(q.sends)-n:])
	}
	return q.calls[len(q.calls)-1-lists:]
}

// post posts that many post lists to the QP at index, with one call into C.
func (g *qpGroup) post(index, lists int) error {
	if g.usesBuilder() {
		return g.postByBuilder(index, lists)
	}
	return ibverbs.PostEach(g.nextPosts(index, lists)[:lists])
}

// postAndPoll is post and pollCQ, with one call into C.
func (g *qpGroup) postAndPoll(index, lists int) (bool, error) {
	return g.count(ibverbs.PostAndPoll(g.nextPosts(index, lists), g.buffers.completions))
}

// address gives the next work requests of the QP at index their addresses. It signals every Moderation-th (-Q),
// and the last of the run.
func (g *qpGroup) address(index int, sends []sendRequest) {
	q := g.qps[index]
	offset, unsignaled, cycle, moderation, remote := q.offset, q.unsignaled, g.out, g.Moderation, g.Verb != Send
	for i := range sends {
		r := &sends[i]
		r.sge.Address = q.source + uintptr(offset)
		if remote {
			r.Remote = q.peer.Address + uint64(offset)
		}
		offset, unsignaled = cycle.after(offset), unsignaled+1
		r.ID, r.Flags = uint64(unsignaled)<<sendCountShift|uint64(index), r.Flags&^ibverbs.Signalled
		if unsignaled == moderation || i == len(sends)-1 && q.posted == g.sendsPerQP {
			r.Flags, unsignaled = r.Flags|ibverbs.Signalled, 0
		}
	}
	q.offset, q.unsignaled = offset, unsignaled
	if q.validator != nil {
		g.addressForValidation(q, sends)
	}
}

// helloSize is the size of the client's first datagram; see sendsHello.
const helloSize = 4

func (g *qpGroup) postHello() error {
	q := g.qps[0]
	r := &q.sends[0]
	g.size = helloSize
	g.buildSend(r, q)
	r.Opcode, r.Flags, r.sge.Address = ibverbs.OpSendImmediate, ibverbs.Signalled, q.source
	binary.BigEndian.PutUint32(r.Immediate[:], q.Number)
	return g.call.PostSend(q.QP, &r.SendWR)
}

// pollCQ polls the completion queue once, counts the completions, and replaces the receives that they have
// used. It reports whether there were any.
func (g *qpGroup) pollCQ() (bool, error) {
	return g.count(g.call.PollCQ(g.cq, g.buffers.completions))
}

// count does the work of pollCQ for the result of a poll.
func (g *qpGroup) count(completions []ibverbs.Completion, err error) (bool, error) {
	run := 0 // Consecutive receives of one QP are posted again together.
	for i := range completions {
		c := &completions[i]
		if c.Status != 0 {
			return true, g.explain(c)
		}
		index, acked := int(uint32(c.ID)), int64(c.ID>>sendCountShift)
		if acked > 0 {
			q := g.qps[index]
			q.done += acked
			g.done += acked
			if q.validator != nil {
				if err := g.validate(q); err != nil {
					return true, err
				}
			}
			continue
		}
		if got := int(c.Len) - g.headroom(); got != g.size && !g.takeSize(got) {
			return true, otherSize(g.size, got)
		}
		g.received++
		g.qps[index].received++
		run++
		if i+1 == len(completions) || completions[i+1].ID != c.ID {
			if err := g.replaceReceives(index, run); err != nil {
				return true, err
			}
			run = 0
		}
	}
	return len(completions) > 0, err
}

// takeSize makes the size of the peer's first message the group's, if the group only receives, and only one size.
func (g *qpGroup) takeSize(size int) bool {
	if g.sends() || g.All || g.Infinite || g.Validate || g.received > 0 {
		return false
	}
	g.size = size
	return true
}

// errFailed is wrapped by the error for a work completion whose status is not success.
var errFailed = errors.New("a request failed")

func (g *qpGroup) explain(c *ibverbs.Completion) error {
	hint := ""
	switch c.Status {
	case ibverbs.TooLong:
		hint = "; the peer's size (-s, -a) is larger"
	case ibverbs.Invalid, ibverbs.AccessRefused:
		hint = "; the peer may run another program, or a smaller size (-s, -a)"
	case ibverbs.Unanswered:
		hint = "; check that the peer still runs, and both ends' -d, -i and -x"
	default:
	}
	return fmt.Errorf("%w on queue pair %#x with status %d, vendor code %#x: %v%s",
		errFailed, g.qps[uint32(c.ID)].Number, int(c.Status), c.Vendor, c.Status, hint)
}

// waitForEvent is called after a pollCQ that found nothing. If the completion queue is not armed, it arms it
// and returns, and the caller must poll again. Otherwise it sleeps until a completion event, or for the given
// time at most.
func (g *qpGroup) waitForEvent(most time.Duration) error {
	if !g.armed {
		g.armed = true
		return g.call.ReqNotifyCQ(g.cq)
	}
	fds := [...]unix.PollFd{{Fd: int32(g.cq.Fd), Events: unix.POLLIN}}
	if n, _ := unix.Poll(fds[:], int(most.Milliseconds())); n > 0 && g.call.TakeEvent(g.cq.Channel) {
		g.armed = false
	}
	return nil
}
