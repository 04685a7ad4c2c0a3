package verbs

import (
	"errors"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/localbuf"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// minStripe is the fewest bytes that a rail is given before the next has its turn.
	minStripe = 32 << 10

	// maxInFlight bounds the bytes of a set's outstanding work requests. So it bounds the memory that is
	// registered for them alone, and how long one call can take.
	maxInFlight = 2 * wire.MaxRound

	// Fewer than minLookup bytes are copied faster than their registration is found.
	minLookup = 1 << 10
)

// operation is a transport.MoverOp that has been started.
type operation struct {
	transport.MoverOp
	slot int
	set  *qpSet     // It is nil once the operation has ended.
	next *operation // The next in an opQueue.

	// These say how far the queueing of work requests has got.
	cursor        localbuf.Cursor
	qp, onQP      int   // The index of the current queue pair, and the bytes that it has had in this turn.
	needFlushRead uint8 // A bit for each queue pair whose writes no read has followed yet.
	allQueued     bool
	lastWritten   [packet.MaxRails]uint64 // For each queue pair, the remote offset of the last byte written.

	roundMRs   [packet.MaxRails]*mrcache.Ref // For each queue pair, the registration of an OpRecv or an OpSend.
	bounceRest bool                          // A registration of host memory failed, so the rest is bounced.
	pending    int                           // Work requests that have not completed.

	registrations localbuf.Registrations

	old uint64
	err error
}

// opQueue is a first-in, first-out list of operations.
type opQueue struct{ first, last *operation }

func (q *opQueue) push(op *operation) {
	op.next = nil
	if q.first == nil {
		q.first = op
	} else {
		q.last.next = op
	}
	q.last = op
}

func (q *opQueue) pop() *operation {
	op := q.first
	if op != nil {
		q.first = op.next
	}
	return op
}

func (m *mover) newOp(spec *transport.MoverOp) *operation {
	if len(m.freeSlots) == 0 {
		m.freeSlots = append(m.freeSlots, len(m.ops))
		m.ops = append(m.ops, &operation{slot: len(m.ops)})
	}
	op := m.ops[m.freeSlots[len(m.freeSlots)-1]]
	m.freeSlots, op.MoverOp = m.freeSlots[:len(m.freeSlots)-1], *spec
	return op
}

func (m *mover) freeOp(op *operation) {
	*op = operation{slot: op.slot}
	m.freeSlots = append(m.freeSlots, op.slot)
}

func (set *qpSet) add(op *operation) {
	op.set, set.ops = set, append(set.ops, op)
	set.waiting.push(op)
}

// end takes an operation out of the set, and queues it for NextCompletion.
func (set *qpSet) end(op *operation) {
	i := slices.Index(set.ops, op)
	set.ops, op.set, op.MoverOp = slices.Delete(set.ops, i, i+1), nil, transport.MoverOp{}
	op.releaseMRs()
	set.mover.ended.push(op)
}

// flushOrEnd follows the completion of all of an operation's work requests so far.
func (set *qpSet) flushOrEnd(op *operation) {
	if op.needFlushRead != 0 {
		op.allQueued = false
		set.flushing.push(op)
	} else {
		set.end(op)
	}
}

// queueFlushes queues the reads of the writes that have completed.
func (set *qpSet) queueFlushes() {
	for set.fault == nil && set.flushing.first != nil && set.queueFlushReads(set.flushing.first) {
		set.flushing.pop().allQueued = true
	}
}

// advance posts as many work requests as there is room for, in one call for each rail.
func (set *qpSet) advance() {
	set.queueFlushes()
	for set.fault == nil && set.waiting.first != nil && set.queueRequests(set.waiting.first) {
		op := set.waiting.pop()
		for _, q := range set.qps {
			q.signalLast()
		}
		op.allQueued = true
		if op.pending == 0 {
			set.flushOrEnd(op)
		}
	}
	set.queueFlushes() // An operation that has failed midway may have just joined them.
	for _, q := range set.qps {
		if set.fault == nil {
			set.fault = q.post()
		}
	}
	if set.fault != nil {
		set.close(set.fault)
	}
}

// queueRequests queues an operation's next work requests, and reports whether those were its last.
func (set *qpSet) queueRequests(op *operation) bool {
	switch op.Opcode {
	case transport.OpRecv, transport.OpSend:
		return set.queueRound(op)
	case transport.OpAtomic:
		return set.queueAtomic(op)
	default:
		return set.queueAccess(op)
	}
}

// stripe returns the size of the work requests into which n contiguous bytes are cut.
func (set *qpSet) stripe(n int) int {
	const page = 4096
	return min(max((n+len(set.qps)*page-1)/(len(set.qps)*page)*page, minStripe), set.maxRequest)
}

var errNothingToSend = errors.New("there is nothing to send")

// registerRound registers the buffer of an OpRecv or an OpSend with every rail of the set, or with none, since
// the two sides' work requests must pair off. After localbuf.ErrRegistering, the next call goes on with the same rail.
func (op *operation) registerRound() (err error) {
	if op.Local.Len() == 0 {
		return errNothingToSend
	}
	if op.Opcode == transport.OpRecv && op.Local.OnDevice() {
		if err := ibverbs.CheckGPUReceives(); err != nil {
			return err
		}
	}
	for i, q := range op.set.qps {
		if op.roundMRs[i] == nil && err == nil {
			op.roundMRs[i], err = op.acquire(q, op.Local)
		}
	}
	if err != nil && !errors.Is(err, localbuf.ErrRegistering) {
		op.releaseMRs()
	}
	return err
}

// hasRoomForRound reports whether an OpRecv of any size can be posted whole, before the peer is told of it.
func (set *qpSet) hasRoomForRound() bool {
	tooFull := func(q *queuePair) bool { return q.room() <= wire.MaxRound/set.maxRequest }
	return set.inFlight < maxInFlight && !slices.ContainsFunc(set.qps, tooFull)
}

// queueRound queues an OpRecv or an OpSend. Both sides cut a round in the same way, so that each send meets a
// receive of its size. An OpSend that has failed sends empty messages, and such an OpRecv queues nothing.
func (set *qpSet) queueRound(op *operation) bool {
	if op.cursor.Offset == 0 {
		err := op.registerRound()
		if errors.Is(err, localbuf.ErrRegistering) {
			return false
		}
		op.err = err
		if err != nil && op.Opcode == transport.OpRecv {
			return true
		}
	}
	for stripe := set.stripe(op.Len); op.cursor.Offset < op.Len; op.qp = (op.qp + 1) % len(set.qps) {
		switch q, p := set.qps[op.qp], op.roundMRs[op.qp]; {
		case q.room() == 0:
			return false
		case p == nil:
			q.enqueue(workRequest{op: op}, ibverbs.OpSend, 0, 0)
		default:
			request := workRequest{op: op, size: min(stripe, op.Len-op.cursor.Offset)}
			q.enqueue(request, ibverbs.OpSend, p.At(op.Local)+uint64(op.cursor.Offset), p.LKey)
		}
		op.cursor.Advance(stripe)
	}
	return true
}

func (set *qpSet) queueAtomic(op *operation) bool {
	q := set.qps[0]
	if q.room() == 0 {
		return false
	}
	base, rkey := rkeyOn(op.Keys, q.rail)
	wr := q.enqueueBounced(workRequest{op: op, size: 8}, 0)
	wr.Remote = base + uint64(op.Offset)
	if op.Atomic.Op == mem.Add {
		wr.SetAdd(rkey, op.Atomic.Value)
	} else {
		wr.SetCompareSwap(rkey, op.Atomic.Compare, op.Atomic.Value)
	}
	return true
}

// queueAccess queues an OpRead or an OpWrite. Host memory that is not worth registering, or cannot be
// registered, goes through the bounce buffer.
func (set *qpSet) queueAccess(op *operation) bool {
	opcode := int32(ibverbs.OpRead)
	if op.Opcode == transport.OpWrite {
		opcode = ibverbs.OpWrite
	}
	for stripe := set.stripe(op.Local.Len()); op.cursor.Offset < op.Local.Len() && op.err == nil; {
		if op.onQP >= minStripe {
			op.qp, op.onQP = (op.qp+1)%len(set.qps), 0
		}
		q := set.qps[op.qp]
		if q.room() == 0 || set.inFlight >= maxInFlight {
			return false
		}
		local, remote := op.cursor.Piece(&op.MoverOp, stripe)
		wr, n, err := op.queuePiece(q, local, opcode)
		if errors.Is(err, localbuf.ErrRegistering) {
			return false
		}
		if err != nil {
			op.err = err
			break
		}
		base, rkey := rkeyOn(op.Keys, q.rail)
		wr.Remote = base + remote
		wr.SetRKey(rkey)
		if op.Opcode == transport.OpWrite {
			op.needFlushRead, op.lastWritten[op.qp] = op.needFlushRead|1<<op.qp, remote+uint64(n)-1
		}
		op.cursor.Advance(n)
		op.onQP += n
	}
	return true
}

// queuePiece queues a work request for the first n bytes of local.
func (op *operation) queuePiece(q *queuePair, local mem.Buffer, opcode int32) (wr *ibverbs.SendWR, n int, err error) {
	n = local.Len()
	if n == 0 {
		return nil, 0, localbuf.ErrShortened
	}
	if local.OnDevice() || n >= minLookup && !op.bounceRest {
		p, err := op.acquire(q, local)
		if err == nil {
			return q.enqueue(workRequest{op: op, size: n, mr: p}, opcode, p.At(local), p.LKey), n, nil
		}
		if local.OnDevice() || errors.Is(err, localbuf.ErrRegistering) {
			return nil, 0, err
		}
		op.bounceRest = !errors.Is(err, mrcache.ErrSmall)
	}
	if err := q.leaseBounce(); err != nil {
		return nil, 0, err
	}
	request := workRequest{op: op, size: min(n, bounceSize)}
	if host := local.Host()[:request.size]; op.Opcode == transport.OpWrite {
		mem.Copy(q.nextBounce(), host)
	} else {
		request.into = host
	}
	return q.enqueueBounced(request, opcode), request.size, nil
}

// queueFlushReads follows the writes on each queue pair with a read-after-write flush. The acknowledgement of
// a write says only that the peer's device has the bytes. A read cannot pass them on the peer's bus, even
// with relaxed ordering, as long as it goes to the same place: the host's memory, or the GPU's. But with
// adaptive routing it might pass them on the network, so it is posted only when they have completed.
func (set *qpSet) queueFlushReads(op *operation) bool {
	for i, q := range set.qps {
		if op.needFlushRead&(1<<i) == 0 {
			continue
		}
		if q.room() == 0 {
			return false
		}
		address, rkey := q.remote.FlushAddress, q.remote.FlushRKey
		if len(op.Keys) > 0 && op.Keys[0]&onGPU != 0 {
			address, rkey = rkeyOn(op.Keys, q.rail)
			address += op.lastWritten[i]
		}
		sink := q.rail.queues.flushSink
		wr := q.enqueue(workRequest{op: op, size: 1}, ibverbs.OpRead, uint64(sink.address()), sink.LKey)
		q.signalLast()
		wr.Remote, op.needFlushRead = address, op.needFlushRead&^(1<<i)
		wr.SetRKey(rkey)
	}
	return true
}
