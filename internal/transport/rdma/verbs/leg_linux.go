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
	// legDepth requests can be under way, and each has a place in the bounce buffer.
	legDepth   = 64
	bounceSize = 4 << 10

	maxReads = 16

	// legCompletions bounds what a rail's legs leave in its completion queue, those of
	// earlier epochs included.
	legCompletions = 8 * legDepth

	// The id of a leg's request has this bit, a bit for the opener's end, its lane's purpose,
	// its leg's serial, and its own number.
	legID                                  = 1 << 62
	openerShift, purposeShift, serialShift = 61, 59, 32
)

// leg is a lane's queue pair on one rail.
type leg struct {
	lane *lane
	rail *qpRail
	id   uint64
	qp   ibverbs.QP

	end, theirs legEnd
	landing     block // the peer reads it to push its writes ahead

	// These are nil at an end that posts nothing.
	*legRequests
	mapping []byte
	bounce  block
	flights *[legDepth]flight

	completed, flushed, posted uint32
}

// legEnd is what the peer is told of a leg.
type legEnd struct {
	Rail       int    `json:"rail"`
	QP         uint32 `json:"qp"`
	PSN        uint32 `json:"psn"`
	MaxMessage int    `json:"max_message"`
	Reads      uint8  `json:"reads"`

	Landing    uint64 `json:"landing,omitempty"`
	LandingKey uint32 `json:"landing_key,omitempty"`
}

// legRequests are what the library reads, outside Go's memory. A receive is the start of a send.
type legRequests struct {
	requests [legDepth]ibverbs.SendWR
	pieces   [legDepth]ibverbs.SGE
}

// flight is a request that has been posted.
type flight struct {
	job  *job
	size int
	pin  *mrcache.Ref
	into []byte // where the bounce buffer's bytes belong
}

func (l *lane) addLeg(r *qpRail) (err error) {
	d := r.device
	r.legSerial++
	g := &leg{lane: l, rail: r, id: legID | uint64(l.purpose)<<purposeShift | uint64(r.legSerial)<<serialShift}
	l.legs, l.card.hasNews = append(l.legs, g), true
	shape := ibverbs.Shape{CQ: r.cq, Port: r.at.Port, Sends: 1}
	posts, bounce := l.opener || l.purpose == forMessages, 0
	switch {
	case l.purpose == forMessages && l.opener:
		shape.Receives = legDepth
	case l.purpose == forMessages:
		shape.Sends = legDepth
	case l.opener:
		shape.Sends, bounce = legDepth, legDepth*l.bounceSize()
	case l.purpose == forAtomics:
		shape.Access = ibverbs.RemoteAtomic
	default:
		shape.Access = ibverbs.RemoteRead | ibverbs.RemoteWrite
		g.landing, err = d.newBlock(1, ibverbs.RemoteRead)
	}
	if l.opener {
		g.id |= 1 << openerShift
	}
	if bounce > 0 {
		g.bounce, err = d.newBlock(bounce, ibverbs.LocalWrite)
	}
	if err == nil && posts {
		g.mapping, err = headroom.MapPrivate(ffi.Size[legRequests]())
		if err == nil {
			g.legRequests, g.flights = ffi.Place[legRequests](g.mapping), new([legDepth]flight)
		}
	}
	if err == nil {
		g.qp, err = d.newQP(shape)
	}
	g.end = legEnd{
		Rail: r.index, QP: g.qp.Number, PSN: rand.Uint32N(1 << 24), MaxMessage: r.at.maxMessage, Reads: uint8(min(d.Reads, maxReads)),
		Landing: uint64(g.landing.address()), LandingKey: g.landing.RemoteKey,
	}
	return ibverbs.Explain(err, "a queue pair", max(bounce, bounceSize))
}

func (l *lane) bounceSize() int {
	if l.purpose == forAtomics {
		return 8
	}
	return bounceSize
}

func (g *leg) connect(theirs legEnd) error {
	route := g.rail.route
	route.Number, route.SendPSN, route.RecvPSN = theirs.QP, g.end.PSN, theirs.PSN
	route.ReadsIn = min(g.end.Reads, theirs.Reads)
	route.ReadsOut = route.ReadsIn
	g.theirs = theirs
	if route.ReadsIn == 0 && g.lane.purpose != forMessages {
		return errors.New("a device cannot read another's memory")
	}
	return g.qp.Connect(route)
}

func (g *leg) room() int { return legDepth - int(g.posted-g.completed) }

// bounced returns the next request's place in the bounce buffer.
func (g *leg) bounced() []byte { return g.bounceAt(g.posted) }

func (g *leg) bounceAt(number uint32) []byte {
	size := g.lane.bounceSize()
	return g.bounce.bytes[int(number%legDepth)*size:][:size]
}

// queue adds a request for f.size bytes at the device's address, which the caller completes.
func (g *leg) queue(f flight, opcode int32, address uint64, key uint32) *ibverbs.SendWR {
	const signalEvery = legDepth / 4
	i := g.posted % legDepth
	wr, piece := &g.requests[i], &g.pieces[i]
	piece.Address, piece.Len, piece.Key = uintptr(address), uint32(f.size), key
	wr.ID, wr.Next, wr.Pieces, wr.Count, wr.Opcode, wr.Flags = g.id|uint64(g.posted), 0, ffi.Address(piece), int32(min(f.size, 1)), opcode, 0
	if i%signalEvery == 0 || f.size >= minStripe {
		wr.Flags = ibverbs.Signalled
	}
	if g.posted != g.flushed {
		g.requests[(g.posted-1)%legDepth].Next = ffi.Address(wr)
	}
	g.flights[i] = f
	g.posted++
	g.lane.flying += f.size
	f.job.pending++
	return wr
}

// queueBounced is queue for the next place in the bounce buffer.
func (g *leg) queueBounced(f flight, opcode int32) *ibverbs.SendWR {
	return g.queue(f, opcode, uint64(mem.AddressOf(g.bounced())), g.bounce.Key)
}

// signal has the latest request complete by itself, if it has yet to be flushed.
func (g *leg) signal() {
	if g.posted != g.flushed {
		g.requests[(g.posted-1)%legDepth].Flags = ibverbs.Signalled
	}
}

func (g *leg) receives() bool { return g.lane.purpose == forMessages && g.lane.opener }

func (g *leg) flush() error {
	if g.posted == g.flushed {
		return nil
	}
	g.signal()
	first := &g.requests[g.flushed%legDepth]
	g.flushed = g.posted
	if g.receives() {
		return g.rail.call.ReceiveOn(g.qp, ffi.At[ibverbs.RecvWR](ffi.Address(first)))
	}
	return g.rail.call.Send(g.qp, first)
}

var errNotGiven = errors.New("the peer sent frames: its buffer is a Vector, or its own Stats say why")

// complete takes a completion of one of a rail's legs, which may have closed.
func (c *card) complete(r *qpRail, done *ibverbs.Completion) {
	l := &c.accepted[done.ID>>purposeShift&3]
	if done.ID>>openerShift&1 != 0 {
		l = &c.opened[l.purpose]
	}
	g, number := l.legOn(r), uint32(done.ID)
	if g == nil || g.id|uint64(number) != done.ID || l.broken != nil {
		return
	}
	c.stirred = true
	if done.Status != 0 {
		l.broken, l.refused = errors.New(done.Status.String()), done.Status == ibverbs.AccessRefused && number == g.completed
		return
	}
	for ; g.completed != number+1; g.completed++ {
		f := &g.flights[g.completed%legDepth]
		switch j := f.job; {
		case j.Opcode == transport.OpAtomic:
			j.old = binary.NativeEndian.Uint64(g.bounceAt(g.completed))
		case j.Opcode == transport.OpRecv && int(done.Len) != f.size:
			j.err = errNotGiven
		case f.into != nil:
			mem.Copy(f.into, g.bounceAt(g.completed)[:f.size])
		}
		f.pin.Release()
		l.flying -= f.size
		f.job.pending--
		if f.job.pending == 0 && f.job.allPosted {
			l.end(f.job)
		}
		*f = flight{}
	}
}

func (g *leg) close() {
	g.qp.Close()
	for ; g.completed != g.posted; g.completed++ {
		g.flights[g.completed%legDepth].pin.Release()
	}
	g.bounce.free()
	g.landing.free()
	if g.mapping != nil {
		headroom.Unmap(g.mapping)
	}
}
