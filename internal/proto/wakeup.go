package proto

import "github.com/weftcomm/weft/internal/wire"

// This file wakes the owner of a region that a peer has written with no frame.
//
// The owner's node does not see a device's writes, so before it sleeps on a region it sends WantWakeUp.
// The peer replies with one WakeUp, as soon as it has written since its last WakeUp.

// WakePeer tells the peer of a write through r's View, to a word on which it sleeps.
func (r *Remote) WakePeer() {
	c := r.Conn
	switch {
	case r.closed: // The peer may no longer know its handle.
		c.initiator.queueWakeUp()
	case !r.wakeUpQueued:
		r.wakeUpQueued = true
		c.queueControl(wire.Header{Kind: wire.WakeUp, A: r.handle, B: wire.WroteMarked})
	}
	c.pumpSoon()
}

// queueWakeUp queues a WakeUp that names no region.
func (in *initiator) queueWakeUp() {
	if !in.wakeUpQueued {
		in.wakeUpQueued = true
		in.conn.queueControl(wire.Header{Kind: wire.WakeUp})
	}
}

func (in *initiator) wakeUpPosted(h wire.Header) {
	if h.A == 0 {
		in.wakeUpQueued = false
	} else if r := in.remotes[h.A]; r != nil && h.B == wire.WroteMarked {
		r.wakeUpQueued = false
	}
}

// wrote follows a write of the mover's to r. The place is as in B of a WakeUp.
func (in *initiator) wrote(r *Remote, place uint64) {
	if r.written && r.writtenAt != place {
		place = wire.WroteAnywhere
	}
	r.written, r.writtenAt = true, place
	in.wakeIfWanted(r)
}

func (in *initiator) wakeIfWanted(r *Remote) {
	if r.written && r.wantsWakeUp {
		r.written, r.wantsWakeUp = false, false
		in.conn.queueControl(wire.Header{Kind: wire.WakeUp, A: r.handle, B: r.writtenAt})
	}
}

func (in *initiator) onWantWakeUp(h wire.Header) bool {
	if r := in.remotes[h.A]; r != nil {
		r.wantsWakeUp = true
		in.wakeIfWanted(r)
	}
	return true
}

// wakeUpState is how far a grant's WantWakeUp frame has got.
type wakeUpState uint8

const (
	wakeUpNotWanted wakeUpState = iota
	wantWakeUpQueued
	wantWakeUpSent
)

// noteWriter records that the peer's RDMA device may write to g's region.
func (g *grant) noteWriter() {
	r := g.region
	r.engine.mu.Lock()
	defer r.engine.mu.Unlock()
	g.writes = true
	r.writers++
	if r.armed {
		g.requestWakeUp()
	}
}

// requestWakeUps has the connections of r's writers send WantWakeUp. The caller holds the engine's lock.
func (r *Region) requestWakeUps() {
	for n := r.grants.Head; n != nil && r.writers > 0; n = n.Next {
		n.Item.requestWakeUp()
	}
}

// requestWakeUp leaves the frame for queueWakeUpRequests, since the caller may not have the connection's lock.
func (g *grant) requestWakeUp() {
	if c := g.conn; g.writes && g.wakeUp == wakeUpNotWanted {
		g.wakeUp = wantWakeUpQueued
		c.target.wakeUpRequests = append(c.target.wakeUpRequests, g.handle)
		c.target.wakeUpRequested.Store(true)
		c.guard.Poke()
	}
}

func (t *target) queueWakeUpRequests() {
	if t.wakeUpRequested.Load() {
		t.takeWakeUpRequests()
	}
}

func (t *target) takeWakeUpRequests() {
	c := t.conn
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	for _, handle := range t.wakeUpRequests {
		c.queueControl(wire.Header{Kind: wire.WantWakeUp, A: handle})
	}
	t.wakeUpRequests = t.wakeUpRequests[:0]
	t.wakeUpRequested.Store(false)
}

func (t *target) wantWakeUpPosted(h wire.Header) {
	g := t.grants[h.A]
	if g == nil {
		return
	}
	t.conn.engine.mu.Lock()
	defer t.conn.engine.mu.Unlock()
	g.wakeUp = wantWakeUpSent
}

func (t *target) onWakeUp(h wire.Header) bool {
	c := t.conn
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	g := t.grants[h.A]
	if g != nil && g.wakeUp == wantWakeUpSent && h.B != wire.WroteMarked {
		g.wakeUp = wakeUpNotWanted
	}
	if g == nil {
		c.engine.rearmWatches()
	} else if g.region != nil {
		g.region.wakeUp(h.B)
	}
	return c.keepPolling()
}
