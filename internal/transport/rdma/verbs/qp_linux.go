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
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

const (
	// qpDepth is how many work requests can be outstanding on a queue pair. Each has bounceSize bytes of the
	// bounce buffer.
	qpDepth    = 64
	bounceSize = packet.SlabSize / qpDepth

	// maxReads bounds the RDMA reads and atomic operations that a device has outstanding on a queue pair.
	maxReads = 16

	// The id of one of the mover's work requests has the bit moverID, a bit for the opener's end, the set's
	// purpose, the queue pair's serial, and in the low 32 bits the request's own number.
	moverID                                = 1 << 62
	openerShift, purposeShift, serialShift = 61, 59, 32
)

// queuePair is a set's queue pair on one rail. It shares that rail's mailbox.
type queuePair struct {
	set  *qpSet
	rail *qpRail
	id   uint64 // The high bits of its work requests' ids.
	qp   sharedQP

	local, remote qpInfo

	// These are nil at an end that posts nothing.
	*qpRequests
	mapping     []byte
	outstanding *[qpDepth]workRequest

	// The bounce buffer is the results block in a set for atomic operations, and else a slab, from its first use on.
	bounce    []byte
	bounceKey uint32
	results   block
	slab      *packet.Block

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

	// These name the flushTarget of the rail's queues.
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
	shape := ibverbs.QPConfig{Port: r.at.Port, Sends: 1}
	posts := set.opener || set.purpose == forMessages
	switch {
	case set.purpose == forMessages && set.opener:
		shape.Receives = qpDepth
	case set.purpose == forMessages:
		shape.Sends = qpDepth
	case set.opener:
		shape.Sends = qpDepth
	case set.purpose == forAtomics:
		shape.Access = ibverbs.RemoteAtomic
	default:
		shape.Access = ibverbs.RemoteRead | ibverbs.RemoteWrite
	}
	if set.opener {
		q.id |= 1 << openerShift
	}
	if set.opener && set.purpose == forAtomics {
		q.results, err = d.newBlock(qpDepth*set.bounceSize(), ibverbs.LocalWrite)
		q.bounce, q.bounceKey = q.results.bytes, q.results.LKey
	}
	if err == nil && posts {
		q.mapping, err = headroom.MapPrivate(ffi.Size[qpRequests]())
		if err == nil {
			q.qpRequests, q.outstanding = ffi.Place[qpRequests](q.mapping), new([qpDepth]workRequest)
		}
	}
	if err == nil {
		q.qp, err = r.queues.newQP(shape, &r.mailbox)
	}
	q.local = qpInfo{
		Rail: r.index, QP: q.qp.Number, PSN: rand.Uint32N(1 << 24),
		MaxMessage: r.at.maxMessage, Reads: uint8(min(d.Reads, maxReads)),
		FlushAddress: uint64(r.queues.flushTarget.address()), FlushRKey: r.queues.flushTarget.RKey,
	}
	return ibverbs.Explain(err, "a queue pair", 64<<10)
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

// leaseBounce gives the queue pair a bounce buffer, unless it has one.
func (q *queuePair) leaseBounce() (err error) {
	if q.bounce != nil {
		return nil
	}
	slot := q.rail.Slot()
	if q.slab, err = q.rail.node.port.Lease(slot); err == nil {
		q.bounce, q.bounceKey = q.slab.Bytes, uint32(q.slab.Key(slot))
	}
	return err
}

// nextBounce returns the next work request's part of the bounce buffer.
func (q *queuePair) nextBounce() []byte { return q.bounceAt(q.queued) }

func (q *queuePair) bounceAt(number uint32) []byte {
	size := q.set.bounceSize()
	return q.bounce[int(number%qpDepth)*size:][:size]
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
	return q.enqueue(request, opcode, uint64(mem.AddressOf(q.nextBounce())), q.bounceKey)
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
		return q.rail.call.PostRecv(q.qp.QP, ffi.At[ibverbs.RecvWR](ffi.Address(first)))
	}
	return q.rail.call.PostSend(q.qp.QP, first)
}

var errNotSent = errors.New("the peer sent frames: its buffer is a Vector, or its own Stats say why")

// complete handles a completion of one of the mover's queue pairs, which may have closed since. It also
// completes the unsignalled work requests before that one.
func (m *mover) complete(r *qpRail, done *completion) {
	set := &m.accepted[done.id>>purposeShift&3]
	if done.id>>openerShift&1 != 0 {
		set = &m.opened[set.purpose]
	}
	q, number := set.qpOn(r), uint32(done.id)
	if q == nil || q.id|uint64(number) != done.id || set.fault != nil {
		return
	}
	m.needsAdvance = true
	if done.status != 0 {
		set.fault = errors.New(done.status.String())
		set.accessRefused = done.status == ibverbs.AccessRefused && number == q.completed
		return
	}
	for ; q.completed != number+1; q.completed++ {
		request := &q.outstanding[q.completed%qpDepth]
		switch op := request.op; {
		case op.Opcode == transport.OpAtomic:
			op.old = binary.NativeEndian.Uint64(q.bounceAt(q.completed))
		case op.Opcode == transport.OpRecv && int(done.size) != request.size:
			op.err = errNotSent
		case request.into != nil:
			mem.Copy(request.into, q.bounceAt(q.completed)[:request.size])
		}
		request.mr.Release()
		set.inFlight -= request.size
		request.op.pending--
		if request.op.pending == 0 && request.op.allQueued {
			set.flushOrEnd(request.op)
		}
		*request = workRequest{}
	}
}

func (q *queuePair) close() {
	if q.qp.Handle != 0 {
		q.rail.queues.closeQP(q.qp)
	}
	for ; q.completed != q.queued; q.completed++ {
		q.outstanding[q.completed%qpDepth].mr.Release()
	}
	q.results.free()
	if q.slab != nil {
		q.slab.Release()
	}
	if q.mapping != nil {
		headroom.Unmap(q.mapping)
	}
}
