package verbs

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
)

const (
	// qpDepth is how many work requests can be outstanding on a queue pair. Each has bounceSize bytes of the
	// bounce buffer.
	qpDepth    = 64
	bounceSize = 4 << 10

	// maxReads bounds the RDMA reads and atomic operations that a device has outstanding on a queue pair.
	maxReads = 16

	// moverCompletions bounds the entries that the mover's queue pairs leave in a rail's completion queue,
	// including those of earlier epochs.
	moverCompletions = 8 * qpDepth

	// The id of one of the mover's work requests has the bit moverID, a bit for the opener's end, the set's
	// purpose, the queue pair's serial, and in the low 32 bits the request's own number.
	moverID                                = 1 << 62
	openerShift, purposeShift, serialShift = 61, 59, 32
)

// queuePair is a set's queue pair on one rail. It shares that rail's completion queue.
type queuePair struct {
	set  *qpSet
	rail *qpRail
	id   uint64 // The high bits of its work requests' ids.
	qp   ibverbs.QP

	local, remote qpInfo
	flushTarget   block // The peer reads this byte to flush its writes to host memory.

	// These are nil at an end that posts nothing.
	*qpRequests
	mapping     []byte
	bounce      block
	outstanding *[qpDepth]workRequest

	// These count work requests, and wrap: completed <= posted <= queued.
	completed, posted, queued uint32
}

// qpInfo is what the peer is told of a queue pair.
type qpInfo struct {
	Rail       int    `json:"rail"`
	QP         uint32 `json:"qp"`
	PSN        uint32 `json:"psn"`
	MaxMessage int    `json:"max_message"`
	Reads      uint8  `json:"reads"`

	// These name the queue pair's flushTarget.
	FlushAddress uint64 `json:"landing,omitempty"`
	FlushRKey    uint32 `json:"landing_key,omitempty"`
}

// qpRequests holds the structs that libibverbs reads, outside Go's memory. A RecvWR has the layout of the
// start of a SendWR, so the one array serves for both.
type qpRequests struct {
	requests [qpDepth]ibverbs.SendWR
	sges     [qpDepth]ibverbs.SGE
}

// workRequest is what must be remembered of a work request until it completes.
type workRequest struct {
	op   *operation
	size int
	mr   *mrcache.Ref // A registration to release then, or nil.
	into []byte       // The destination of a read that goes through the bounce buffer.
}

// addQP creates the set's queue pair on a rail, with the queues and rights that its purpose needs.
func (set *qpSet) addQP(r *qpRail) (err error) {
	d := r.device
	r.qpSerial++
	q := &queuePair{set: set, rail: r, id: moverID | uint64(set.purpose)<<purposeShift | uint64(r.qpSerial)<<serialShift}
	set.qps, set.mover.controlDue = append(set.qps, q), true
	shape := ibverbs.QPConfig{CQ: r.cq, Port: r.at.Port, Sends: 1}
	posts, bounce := set.opener || set.purpose == forMessages, 0
	switch {
	case set.purpose == forMessages && set.opener:
		shape.Receives = qpDepth
	case set.purpose == forMessages:
		shape.Sends = qpDepth
	case set.opener:
		shape.Sends, bounce = qpDepth, qpDepth*set.bounceSize()
	case set.purpose == forAtomics:
		shape.Access = ibverbs.RemoteAtomic
	default:
		shape.Access = ibverbs.RemoteRead | ibverbs.RemoteWrite
		q.flushTarget, err = d.newBlock(1, ibverbs.RemoteRead)
	}
	if set.opener {
		q.id |= 1 << openerShift
	}
	if bounce > 0 {
		q.bounce, err = d.newBlock(bounce, ibverbs.LocalWrite)
	}
	if err == nil && posts {
		q.mapping, err = headroom.MapPrivate(ffi.Size[qpRequests]())
		if err == nil {
			q.qpRequests, q.outstanding = ffi.Place[qpRequests](q.mapping), new([qpDepth]workRequest)
		}
	}
	if err == nil {
		q.qp, err = d.newQP(shape)
	}
	q.local = qpInfo{
		Rail: r.index, QP: q.qp.Number, PSN: rand.Uint32N(1 << 24),
		MaxMessage: r.at.maxMessage, Reads: uint8(min(d.Reads, maxReads)),
		FlushAddress: uint64(q.flushTarget.address()), FlushRKey: q.flushTarget.RKey,
	}
	return ibverbs.Explain(err, "a queue pair", max(bounce, bounceSize))
}

func (set *qpSet) bounceSize() int {
	if set.purpose == forAtomics {
		return 8
	}
	return bounceSize
}

func (q *queuePair) connect(theirs qpInfo) error {
	route := q.rail.route
	route.Number, route.SendPSN, route.RecvPSN = theirs.QP, q.local.PSN, theirs.PSN
	route.ReadsIn = min(q.local.Reads, theirs.Reads)
	route.ReadsOut = route.ReadsIn
	q.remote = theirs
	if route.ReadsIn == 0 && q.set.purpose != forMessages {
		return errors.New("a device cannot read another's memory")
	}
	return q.qp.Connect(route)
}

func (q *queuePair) room() int { return qpDepth - int(q.queued-q.completed) }

// nextBounce returns the next work request's part of the bounce buffer.
func (q *queuePair) nextBounce() []byte { return q.bounceAt(q.queued) }

func (q *queuePair) bounceAt(number uint32) []byte {
	size := q.set.bounceSize()
	return q.bounce.bytes[int(number%qpDepth)*size:][:size]
}

// enqueue adds a work request for request.size bytes of local memory, for post to hand to the device. The
// caller fills in any remote address and rkey. Signalling is selective: a completion is asked for only now
// and then, and for large requests.
func (q *queuePair) enqueue(request workRequest, opcode int32, address uint64, lkey uint32) *ibverbs.SendWR {
	const signalEvery = qpDepth / 4
	i := q.queued % qpDepth
	wr, sge := &q.requests[i], &q.sges[i]
	sge.Address, sge.Len, sge.Key = uintptr(address), uint32(request.size), lkey
	wr.ID, wr.Next, wr.Opcode, wr.Flags = q.id|uint64(q.queued), 0, opcode, 0
	wr.Pieces, wr.Count = ffi.Address(sge), int32(min(request.size, 1))
	if i%signalEvery == 0 || request.size >= minStripe {
		wr.Flags = ibverbs.Signalled
	}
	if q.queued != q.posted {
		q.requests[(q.queued-1)%qpDepth].Next = ffi.Address(wr)
	}
	q.outstanding[i] = request
	q.queued++
	q.set.inFlight += request.size
	request.op.pending++
	return wr
}

// enqueueBounced is enqueue with the next part of the bounce buffer as the local memory.
func (q *queuePair) enqueueBounced(request workRequest, opcode int32) *ibverbs.SendWR {
	return q.enqueue(request, opcode, uint64(mem.AddressOf(q.nextBounce())), q.bounce.LKey)
}

// signalLast asks for a completion of the latest work request, if it has not been posted yet.
func (q *queuePair) signalLast() {
	if q.queued != q.posted {
		q.requests[(q.queued-1)%qpDepth].Flags = ibverbs.Signalled
	}
}

func (q *queuePair) receives() bool { return q.set.purpose == forMessages && q.set.opener }

// post hands the queued work requests to the device, as one chain.
func (q *queuePair) post() error {
	if q.queued == q.posted {
		return nil
	}
	q.signalLast()
	first := &q.requests[q.posted%qpDepth]
	q.posted = q.queued
	if q.receives() {
		return q.rail.call.PostRecv(q.qp, ffi.At[ibverbs.RecvWR](ffi.Address(first)))
	}
	return q.rail.call.PostSend(q.qp, first)
}

var errNotSent = errors.New("the peer sent frames: its buffer is a Vector, or its own Stats say why")

// complete handles a completion of one of the mover's queue pairs, which may have closed since. It also
// completes the unsignalled work requests before that one.
func (m *mover) complete(r *qpRail, done *ibverbs.Completion) {
	set := &m.accepted[done.ID>>purposeShift&3]
	if done.ID>>openerShift&1 != 0 {
		set = &m.opened[set.purpose]
	}
	q, number := set.qpOn(r), uint32(done.ID)
	if q == nil || q.id|uint64(number) != done.ID || set.fault != nil {
		return
	}
	m.needsAdvance = true
	if done.Status != 0 {
		set.fault = errors.New(done.Status.String())
		set.accessRefused = done.Status == ibverbs.AccessRefused && number == q.completed
		return
	}
	for ; q.completed != number+1; q.completed++ {
		request := &q.outstanding[q.completed%qpDepth]
		switch op := request.op; {
		case op.Opcode == transport.OpAtomic:
			op.old = binary.NativeEndian.Uint64(q.bounceAt(q.completed))
		case op.Opcode == transport.OpRecv && int(done.Len) != request.size:
			op.err = errNotSent
		case request.into != nil:
			mem.Copy(request.into, q.bounceAt(q.completed)[:request.size])
		}
		request.mr.Release()
		set.inFlight -= request.size
		request.op.pending--
		if request.op.pending == 0 && request.op.allQueued {
			set.end(request.op)
		}
		*request = workRequest{}
	}
}

func (q *queuePair) close() {
	q.qp.Close()
	for ; q.completed != q.queued; q.completed++ {
		q.outstanding[q.completed%qpDepth].mr.Release()
	}
	q.bounce.free()
	q.flushTarget.free()
	if q.mapping != nil {
		headroom.Unmap(q.mapping)
	}
}
