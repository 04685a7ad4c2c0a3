package proto

import (
	"context"
	"fmt"
	"net"
	"slices"
	"strconv"
	"time"

	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is the simulation's nodes and connections: how they begin and end.

// host is a node.
type host struct {
	name   string
	engine Engine
	sides  []*side
	areas  []*area

	calls, open []*call
	spare       []*Op // as a node does, it uses an Op again

	stopped, draining, dead, closed bool
	reserve                         int64 // what its engine began with

	handlers [handlerIDs]handlerQueue
}

func (h *host) String() string { return h.name }

// side is one end of a connection.
type side struct {
	name  string
	host  *host
	peer  *side
	conn  *Conn
	guard *testGuard
	link  *sim.Link
	mover *fakeMover // if the link has them

	hot    bool // the driver polls it
	gone   bool // its link is closed
	goneAt int  // the clock at that time
	closed bool // by Close or Abort
	cut    bool // by Abort or death

	// A connection is tainted once either side has sent garbage. It then owes only
	// guarantees 2 and 10, and no harm to the others.
	tainted, lawless bool

	counts Counts // as the link has seen them

	tagTraffic
	accessTraffic
	activeTraffic
	streamTraffic
}

func (s *side) String() string { return s.name }

// healthy reports whether nothing has begun to end the connection.
func (s *side) healthy() bool { return !s.closed && !s.peer.closed && !s.tainted }

// frameNames has the kinds of frame that the runs must send.
var frameNames = [wire.LastKind + 1]string{
	wire.Eager: "Eager", wire.EagerSync: "EagerSync", wire.RTS: "RTS", wire.CTS: "CTS", wire.Data: "Data",
	wire.Withdraw: "Withdraw", wire.Decline: "Decline", wire.Credit: "Credit", wire.DeferredEager: "DeferredEager",
	wire.Flush: "Flush", wire.FlushAck: "FlushAck", wire.Closing: "Closing", wire.Fin: "Fin",
	wire.Attach: "Attach", wire.Attached: "Attached", wire.Detach: "Detach", wire.Revoke: "Revoke",
	wire.Put: "Put", wire.Spans: "Spans", wire.Write: "Write", wire.Read: "Read",
	wire.Atomic: "Atomic", wire.AtomicReply: "AtomicReply", wire.AccessRefused: "AccessRefused",
	wire.Active: "Active", wire.ActiveRTS: "ActiveRTS", wire.ActiveCredit: "ActiveCredit", wire.Unhandled: "Unhandled",
	wire.StreamCredit: "StreamCredit", wire.StreamEnd: "StreamEnd", wire.Confirm: "Confirm",
	wire.MoverControl: "MoverControl", wire.RoundCTS: "RoundCTS", wire.RoundReceived: "RoundReceived",
	wire.WakeUp: "WakeUp", wire.WantWakeUp: "WantWakeUp",
	wire.StatusRequest: "StatusRequest", wire.StatusReply: "StatusReply",
	wire.ReceiveAck: "ReceiveAck", wire.Restart: "Restart", wire.RestartAck: "RestartAck",
	wire.CallCancel: "CallCancel", wire.CallFailed: "CallFailed", wire.Draining: "Draining",
	wire.CallCheck: "CallCheck", wire.CallCheckAck: "CallCheckAck",
}

func (r *run) build() {
	for range 3 + r.rng.IntN(3) {
		r.start()
	}
	for i, h := range r.hosts[1:] {
		r.connect(h, pick(r, r.hosts[0], r.hosts[i]))
	}
	for range r.rng.IntN(3) {
		r.connect(pick(r, r.hosts...), pick(r, r.hosts...))
	}
	r.settle()
}

func (r *run) start() *host {
	h := &host{name: string(rune('A' + len(r.hosts)))}
	h.engine.Limit = wire.Credits{Messages: pick[int64](r, 1, 4, 20, 1000), Bytes: pick[int64](r, 1, 60, 300, 300, 1<<20)}
	h.engine.Clock, h.engine.Allocate = (*runClock)(r), r.allocate
	h.engine.UnixZero = pick(r, 0, time.Hour, time.Hour, time.Hour+70*time.Millisecond, 2*time.Hour)
	h.reserve = pick[int64](r, 0, maxMessage, MaxReserved)
	h.engine.Reserve.Store(h.reserve)
	r.hosts = append(r.hosts, h)
	r.note(h, "node", "starts")
	r.openArea(h, wire.AllRights)
	r.openArea(h, pick(r, wire.AllRights, wire.AllRights, wire.CanRead))
	for id := range handlerIDs {
		r.setHandler(h, id)
	}
	return h
}

// checkingSink is a Sink that has the test look after each frame.
type checkingSink struct {
	transport.Sink
	look func()
}

func (s checkingSink) Frame(h wire.Header, payload []byte) bool {
	more := s.Sink.Frame(h, payload)
	s.look()
	return more
}

func (r *run) connect(a, b *host) {
	kind := pick(r, "plain", "socket", "socket", "in memory", "in memory", "with movers", "with movers", "with stripes")
	cfg := sim.Config{
		Seed: r.rng.Uint64(), MaxDelay: pick(r, 0, 0, 3, 12), Room: pick(r, 1, 1, 3, 3, 8, 8, 64, 64, 400),
		MaxEager: pick(r, 40, 200), MaxData: pick(r, 64, 500, 2000),
		Socket: kind == "socket" || kind != "in memory" && r.oneIn(4),
	}
	near, far := &side{host: a}, &side{host: b}
	near.peer, far.peer = far, near
	near.link, far.link = sim.Pair(cfg)
	if a == b {
		r.note(a, "link", "to itself")
	} else if slices.ContainsFunc(a.sides, func(s *side) bool { return s.peer.host == b && !s.gone }) {
		r.note(a, "link", "beside another")
	}
	if kind == "with movers" || kind == "with stripes" {
		r.addMovers(near, far, kind == "with stripes")
	}
	for _, s := range [...]*side{near, far} {
		var link transport.Link = s.link
		if s.mover != nil {
			link = moverLink{s.link, s.mover}
		} else if kind == "in memory" {
			link = sim.InMemory{Link: s.link}
		}
		s.name = s.host.name + strconv.Itoa(len(r.sides))
		s.conn, s.hot = s.host.engine.newConn(link, s.peer.host.engine.Window()), true
		s.conn.Owner, s.conn.sink = s, checkingSink{s.conn.sink, func() { r.checkWriteOrder(s.peer) }}
		s.guard = s.conn.guard.(*testGuard)
		s.guard.hot = s.awake
		s.link.OnPost = func(h wire.Header, payload []byte) { r.onPost(s, h, payload) }
		s.host.sides, r.sides = append(s.host.sides, s), append(r.sides, s)
		r.note(s, "link", kind)
	}
	if r.tracing {
		r.trace = append(r.trace, fmt.Sprintf("%v with %+v joins %v with %+v over %+v",
			near, a.engine.Limit, far, b.engine.Limit, cfg))
	}
	for _, s := range [...]*side{near, far} {
		r.narrowChannels(s)
		r.narrowStream(s)
	}
	for _, s := range [...]*side{near, far} {
		r.attachTo(s, s.peer.host.areas[0])
		r.attach(s)
		r.observe(s.host)
	}
}

func (r *run) onPost(s *side, h wire.Header, payload []byte) {
	r.tally.frames[h.Kind]++
	if r.tracing {
		r.trace = append(r.trace, fmt.Sprintf("    %v to %v: %s %#x %#x with %d bytes",
			s, s.peer, frameNames[h.Kind], h.A, h.B, len(payload)))
	}
	if access := map[uint64]string{wire.WriteIDs: "put", wire.ReadIDs: "get"}[h.A&wire.IDKind]; access != "" {
		r.tally.events[event{access + " frame", frameNames[h.Kind]}]++
	}
	switch h.Kind {
	case wire.Eager, wire.EagerSync, wire.RTS:
		r.onMessagePosted(s, h)
	case wire.Active, wire.ActiveRTS:
		s.counts.Active++
	case wire.Data:
		if op := s.conn.sender.outgoing.get(h.A); op != nil && int(h.B)+len(payload) > op.Len {
			r.fail(10, "%v sends more of a message than it has", s)
		}
	default:
	}
}

func (r *run) stop(s *side) {
	s.host.stopped = true
	r.note(s.host, "node", "stops")
}

func (r *run) closeSide(s *side) {
	if !s.closed {
		r.note(s, "side", "closes")
		s.closed = true
		s.conn.Close()
	}
}

func (r *run) abort(s *side) {
	r.note(s, "side", "aborts")
	s.closed, s.cut = true, true
	s.conn.Abort(context.Canceled)
}

func (r *run) closeEngine(h *host) {
	h.closed = true
	h.engine.Close(net.ErrClosed)
	for _, a := range h.areas {
		r.closeArea(a)
	}
	for id := range h.handlers {
		h.handlers[id].lackedUntil = forEver
	}
}

func (r *run) closeHost(s *side) {
	h := s.host
	if h.closed {
		return
	}
	r.note(h, "node", "closes")
	r.closeEngine(h)
	r.observe(h)
	for _, s := range h.sides {
		// A node closes its listeners first, and frames arrive meanwhile.
		for range r.rng.IntN(4) {
			r.poll(s)
			r.observe(h)
		}
		r.closeSide(s)
	}
	r.restart(h)
}

// kill ends a process. Its engine is then shut, which its peers cannot see, to check that nothing is left.
func (r *run) kill(s *side) {
	h, restarts := s.host, !s.host.closed
	r.note(h, "node", "dies")
	h.dead = true
	for _, s := range h.sides {
		s.closed, s.cut = true, true
		if !s.gone {
			s.link.Crash()
		}
		s.conn.Abort(context.Canceled)
	}
	r.closeEngine(h)
	if restarts {
		r.restart(h)
	}
}

// restart has a new node dial the peers of one that has ended. They still have the old one's keys.
func (r *run) restart(old *host) {
	r.observe(old)
	if len(r.hosts) >= 8 {
		return
	}
	h := r.start()
	r.note(h, "node", "restarts")
	for _, s := range old.sides {
		if peer := s.peer.host; !peer.closed && !peer.stopped && len(h.sides) < 2 {
			r.connect(h, peer)
			r.attachTo(peer.sides[len(peer.sides)-1], old.areas[0])
			r.observe(peer)
		}
	}
}

func (r *run) dial(s *side) {
	peer := pick(r, s.peer.host, pick(r, r.hosts...))
	if !s.host.closed && !peer.closed && !peer.stopped && len(r.sides) < 24 {
		r.connect(s.host, peer)
	}
}

// finish ends every connection in good order, half the time after all has been received.
func (r *run) finish() {
	for _, h := range r.hosts {
		h.stopped = false
	}
	r.rest(nil)
	if r.oneIn(2) {
		r.drain()
	}
	for _, s := range r.sides {
		if s.tainted {
			r.abort(s)
		} else if r.oneIn(2) {
			r.closeSide(s)
		}
		r.observe(s.host)
	}
	r.drain()
	for _, h := range r.hosts {
		r.closeEngine(h)
		for _, s := range h.sides {
			r.closeSide(s)
		}
		r.observe(h)
	}
	r.drain()
	for _, h := range r.hosts {
		r.checkNothingLeft(h)
	}
	for _, s := range r.sides {
		r.checkCounts(s)
		r.checkMessages(s)
	}
	for _, a := range r.areas {
		r.checkArea(a)
	}
}

// drain takes everything that waits for a receive, a handler or a reader.
func (r *run) drain() {
	for busy := true; busy; {
		r.settle()
		busy = false
		for _, s := range r.sides {
			for len(s.held) > 0 {
				r.continueHeld(s)
				r.observe(s.host)
				busy = true
			}
			for len(s.claims) > 0 {
				r.endClaim(s)
				r.observe(s.host)
				busy = true
			}
			for !s.conn.matcher.unexpected.order.Empty() {
				r.receive(s, s, 0, ^uint64(0), maxMessage)
				r.observe(s.host)
				busy = true
			}
			for s.conn.Stream.held > 0 {
				r.read(s)
				r.observe(s.host)
				busy = true
			}
		}
		for _, h := range r.hosts {
			for id := range handlerIDs {
				for r.dispatch(h, id) {
					r.observe(h)
					busy = true
				}
			}
		}
	}
	r.rest(nil)
}
