package proto

import "slices"

// This file polls the simulation's connections as package progress would, and no more often.

// makeHot does what the driver does when a link wakes, or its connection sets Changed.
func (r *run) makeHot(h *host) {
	for _, s := range h.sides {
		if !s.conn.takeChanged() {
			continue
		}
		s.hot = !s.conn.Ended()
		if !s.hot && !s.gone {
			s.gone, s.goneAt = true, r.clock
			if s.mover != nil {
				s.mover.state.Accepted = [3]fakeQP{}
			}
			if !h.dead {
				s.link.Close()
			}
			r.checkEnd(s)
		}
	}
}

func (s *side) awake() bool {
	s.hot = !s.gone && (s.hot || s.link.Woken() || s.mover != nil && s.mover.HasCompletions())
	return s.hot
}

// poll is one turn of the driver. A side that has armed gets none until it is woken,
// so a wake-up that is lost shows as a hang.
func (r *run) poll(s *side) {
	if s.mover != nil {
		s.mover.tick()
		s.peer.mover.tick()
		r.checkWriteOrder(s)
		r.checkWriteOrder(s.peer)
	}
	if len(s.guard.offloaded) > 0 && r.oneIn(4) {
		r.finishOffloaded(s)
	}
	if !s.awake() {
		return
	}
	if r.oneIn(2) && s.conn.Arm() != 0 {
		s.hot = false
	} else {
		s.conn.Progress()
	}
}

// finishOffloaded ends one piece of the work that the side does outside its lock.
func (r *run) finishOffloaded(s *side) {
	r.note(s, "mover", "registered a region")
	s.guard.runOffloaded(r.rng.IntN(len(s.guard.offloaded)))
	r.makeHot(s.host)
}

// wait is a moment of a goroutine's wait for an operation.
func (r *run) wait(s *side) {
	if c := r.openCall(s); c != nil {
		r.waitFor(s, c)
	}
}

func (r *run) waitFor(s *side, c *call) {
	if c.op.Conn != nil {
		s = c.op.Conn.Owner.(*side)
	}
	if s.awake() && !c.op.anyPeer {
		s.conn.TryComplete(c.op)
		if c.op.Done() {
			r.note(s, "fast path", "complete")
			return
		}
	}
	s.hot = !s.gone
	if s.hot {
		s.conn.Want = c.op
		s.conn.Progress()
		s.conn.Want = nil
	}
}

// exchange is a few small transfers between two programs that keep up with each other,
// which is when the engine takes its fast paths.
func (r *run) exchange(s *side) {
	from, kind := s.peer, r.rng.IntN(4)
	if !s.healthy() || from.host.stopped {
		return
	}
	do := func(s *side, f func(*side)) {
		s.hot = !s.gone
		f(s)
		r.observe(s.host)
	}
	receive := func(s *side) { r.receive(s, s, 0, ^uint64(0), pick(r, 8, 50, 50, 300)) }
	for i := 0; i < 40 && (i < 4 || s.awake() || from.awake()); i++ {
		do([...]*side{s, from}[i%2], r.poll)
		if !s.conn.matcher.unexpected.order.Empty() && kind < 2 {
			do(s, receive)
		} else if s.conn.Stream.held > 0 && kind == 2 {
			do(s, r.read)
		}
	}
	count := 1 + r.rng.IntN(4)
	for i := 0; i < count && kind == 0; i++ {
		do(s, receive)
	}
	for range count {
		switch kind {
		case 0:
			do(from, r.sendSmall)
		case 1:
			do(from, r.sendSmall)
			do(s, receive)
		case 2:
			do(from, r.write)
			do(from, r.poll)
			do(s, r.read)
		default:
			do(from, r.active)
			do(s, r.handle)
			do(s, r.handle)
		}
	}
	for _, s := range [...]*side{s, from} {
		if i := slices.IndexFunc(s.host.open, func(c *call) bool { return c.side == s && c.kind <= Recv }); i >= 0 {
			do(s, func(s *side) { r.waitFor(s, s.host.open[i]) })
		}
	}
}

// settle drives the nodes that run until all of them may sleep.
func (r *run) settle() {
	for range 100_000 {
		busy := false
		for _, s := range r.sides {
			if s.mover != nil && s.mover.tick() {
				busy = true
			}
			for len(s.guard.offloaded) > 0 && !s.host.stopped {
				r.finishOffloaded(s)
			}
			if s.host.stopped || !s.awake() {
				continue
			}
			s.hot, busy = s.conn.Arm() == 0, true
			if s.hot {
				s.conn.Progress()
			}
			r.observe(s.host)
		}
		if !busy {
			return
		}
	}
	r.fail(8, "the nodes never come to rest")
}
