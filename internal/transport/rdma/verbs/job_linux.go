package verbs

import (
	"errors"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// minStripe is the least that a rail is given before the next has its turn.
	minStripe = 32 << 10

	// maxFlying bounds the memory that a lane has registered for its requests alone, and so
	// how long one call can take.
	maxFlying = 2 * wire.MaxRound

	// Less than minLookup bytes are copied sooner than their registration is found.
	minLookup = 1 << 10
)

// job is a transport.Job that has begun.
type job struct {
	transport.RDMAOp
	slot int
	lane *lane // nil once it has ended
	next *job

	// Where posting has got to.
	offset, span, inSpan int
	cursor               mem.Cursor
	leg, onLeg           int
	unproven             uint8 // legs whose writes no read has followed
	allPosted            bool
	lastWritten          [packet.MaxRails]uint64 // an offset, for each leg

	round     [packet.MaxRails]*mrcache.Ref // of a Take or a Give, for each leg
	noPins    bool                          // host memory has been refused, so the rest is copied
	pending   int                           // requests
	unsettled mrcache.GPU

	old uint64
	err error
}

type queue struct{ first, last *job }

func (q *queue) push(j *job) {
	j.next = nil
	if q.first == nil {
		q.first = j
	} else {
		q.last.next = j
	}
	q.last = j
}

func (q *queue) pop() *job {
	j := q.first
	if j != nil {
		q.first = j.next
	}
	return j
}

func (c *card) newJob(order *transport.RDMAOp) *job {
	if len(c.vacant) == 0 {
		c.vacant, c.jobs = append(c.vacant, len(c.jobs)), append(c.jobs, &job{slot: len(c.jobs)})
	}
	j := c.jobs[c.vacant[len(c.vacant)-1]]
	c.vacant, j.RDMAOp = c.vacant[:len(c.vacant)-1], *order
	return j
}

func (c *card) freeJob(j *job) {
	*j = job{slot: j.slot}
	c.vacant = append(c.vacant, j.slot)
}

func (l *lane) add(j *job) {
	j.lane, l.jobs = l, append(l.jobs, j)
	l.waiting.push(j)
}

func (l *lane) end(j *job) {
	i := slices.Index(l.jobs, j)
	l.jobs, j.lane, j.RDMAOp = slices.Delete(l.jobs, i, i+1), nil, transport.RDMAOp{}
	j.releaseRound()
	l.card.ended.push(j)
}

// advance posts what there is room for, in one call for each rail.
func (l *lane) advance() {
	for l.broken == nil && l.waiting.first != nil && l.post(l.waiting.first) {
		j := l.waiting.pop()
		for _, g := range l.legs {
			g.signal()
		}
		j.allPosted = true
		if j.pending == 0 {
			l.end(j)
		}
	}
	for _, g := range l.legs {
		if l.broken == nil {
			l.broken = g.flush()
		}
	}
	if l.broken != nil {
		l.close(l.broken)
	}
}

// post queues j's next requests, and reports whether those were its last.
func (l *lane) post(j *job) bool {
	switch j.Opcode {
	case transport.OpRecv, transport.OpSend:
		return l.postRound(j)
	case transport.OpAtomic:
		return l.postAtomic(j)
	default:
		return l.postAccess(j) && l.prove(j)
	}
}

// stripe is the size of the requests for n contiguous bytes.
func (l *lane) stripe(n int) int {
	const page = 4096
	return min(max((n+len(l.legs)*page-1)/(len(l.legs)*page)*page, minStripe), l.part)
}

func (j *job) hold(g *leg, buf mem.Buffer) (*mrcache.Ref, error) {
	writes := j.Opcode == transport.OpRead || j.Opcode == transport.OpRecv
	p, err := g.rail.device.pins.Acquire(buf, mrcache.Access{Write: writes, Relaxed: g.rail.relaxed})
	if err == nil && writes && p.GPU != nil && !p.GPU.Ordered() {
		j.unsettled = p.GPU
	}
	return p, err
}

var errNothingToGive = errors.New("there is nothing to send")

func (j *job) holdRound(l *lane) (err error) {
	if j.Local.Len() == 0 {
		return errNothingToGive
	}
	if j.Opcode == transport.OpRecv && j.Local.OnDevice() {
		if err := ibverbs.CheckGPUReceives(); err != nil {
			return err
		}
	}
	for i, g := range l.legs {
		j.round[i], err = j.hold(g, j.Local)
		if err != nil {
			j.releaseRound()
			return err
		}
	}
	return nil
}

func (j *job) releaseRound() {
	for i, p := range &j.round {
		p.Release()
		j.round[i] = nil
	}
}

// hasRoomForRound reports whether any Take can be posted whole, before the peer hears of it.
func (l *lane) hasRoomForRound() bool {
	return l.flying < maxFlying && !slices.ContainsFunc(l.legs, func(g *leg) bool { return g.room() <= wire.MaxRound/l.part })
}

// postRound cuts a round as the peer does. A Give that has failed sends empty messages.
func (l *lane) postRound(j *job) bool {
	for stripe := l.stripe(j.Len); j.offset < j.Len; j.offset, j.leg = j.offset+stripe, (j.leg+1)%len(l.legs) {
		switch g, p := l.legs[j.leg], j.round[j.leg]; {
		case g.room() == 0:
			return false
		case p == nil:
			g.queue(flight{job: j}, ibverbs.OpSend, 0, 0)
		default:
			g.queue(flight{job: j, size: min(stripe, j.Len-j.offset)}, ibverbs.OpSend, p.At(j.Local)+uint64(j.offset), p.LKey)
		}
	}
	return true
}

func (l *lane) postAtomic(j *job) bool {
	g := l.legs[0]
	if g.room() == 0 {
		return false
	}
	base, key := keyOn(j.Keys, g.rail)
	wr := g.queueBounced(flight{job: j, size: 8}, 0)
	wr.Remote = base + uint64(j.Offset)
	if j.Atomic.Op == mem.Add {
		wr.SetAdd(key, j.Atomic.Value)
	} else {
		wr.SetCompareSwap(key, j.Atomic.Compare, j.Atomic.Value)
	}
	return true
}

var errShortened = errors.New("the buffer's list has been shortened")

// piece returns the next bytes that are contiguous on both sides, and their place at the peer.
func (j *job) piece(most int) (local mem.Buffer, remote uint64) {
	span := wire.Span{Offset: uint64(j.Offset), Len: uint64(j.Local.Len())}
	if j.Spans != nil {
		if j.inSpan == int(j.Spans[j.span].Len) {
			j.span, j.inSpan = j.span+1, 0
		}
		span = j.Spans[j.span]
	}
	most = min(most, int(span.Len)-j.inSpan)
	if j.Local.IsCUDA() {
		local = j.Local.Part(&j.cursor, j.offset, most)
	} else {
		p := j.Local.At(&j.cursor, j.offset)
		local = mem.Bytes(p[:min(len(p), most)])
	}
	return local, span.Offset + uint64(j.inSpan)
}

// postAccess queues a Read or a Write. Host memory that is not worth registering, or
// cannot be, goes through the bounce buffer.
func (l *lane) postAccess(j *job) bool {
	opcode := int32(ibverbs.OpRead)
	if j.Opcode == transport.OpWrite {
		opcode = ibverbs.OpWrite
	}
	for stripe := l.stripe(j.Local.Len()); j.offset < j.Local.Len() && j.err == nil; {
		if j.onLeg >= minStripe {
			j.leg, j.onLeg = (j.leg+1)%len(l.legs), 0
		}
		g := l.legs[j.leg]
		if g.room() == 0 || l.flying >= maxFlying {
			return false
		}
		local, remote := j.piece(stripe)
		wr, n := j.queuePiece(g, local, opcode)
		if wr == nil {
			break
		}
		base, key := keyOn(j.Keys, g.rail)
		wr.Remote = base + remote
		wr.SetKey(key)
		if j.Opcode == transport.OpWrite {
			j.unproven, j.lastWritten[j.leg] = j.unproven|1<<j.leg, remote+uint64(n)-1
		}
		j.offset, j.inSpan, j.onLeg = j.offset+n, j.inSpan+n, j.onLeg+n
	}
	return true
}

// queuePiece queues the first n bytes of local, or else sets j.err.
func (j *job) queuePiece(g *leg, local mem.Buffer, opcode int32) (wr *ibverbs.SendWR, n int) {
	n = local.Len()
	if n == 0 {
		j.err = errShortened
		return nil, 0
	}
	if local.OnDevice() || n >= minLookup && !j.noPins {
		p, err := j.hold(g, local)
		if err == nil {
			return g.queue(flight{job: j, size: n, pin: p}, opcode, p.At(local), p.LKey), n
		}
		if local.OnDevice() {
			j.err = err
			return nil, 0
		}
		j.noPins = !errors.Is(err, mrcache.ErrSmall)
	}
	f := flight{job: j, size: min(n, bounceSize)}
	if host := local.Host()[:f.size]; j.Opcode == transport.OpWrite {
		mem.Copy(g.bounced(), host)
	} else {
		f.into = host
	}
	return g.queueBounced(f, opcode), f.size
}

// prove follows the writes on each leg with a read. An acknowledgement says only that the
// peer's device has the bytes. A read cannot pass them on its bus, relaxed or not, as long
// as it goes to the same place: the host, or the GPU.
func (l *lane) prove(j *job) bool {
	for i, g := range l.legs {
		if j.unproven&(1<<i) == 0 {
			continue
		}
		if g.room() == 0 {
			return false
		}
		address, key := g.theirs.Landing, g.theirs.LandingKey
		if len(j.Keys) > 0 && j.Keys[0]&onGPU != 0 {
			address, key = keyOn(j.Keys, g.rail)
			address += j.lastWritten[i]
		}
		wr := g.queueBounced(flight{job: j, size: 1}, ibverbs.OpRead)
		wr.Remote, j.unproven = address, j.unproven&^(1<<i)
		wr.SetKey(key)
	}
	return true
}
