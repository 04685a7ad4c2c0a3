package proto

import (
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// One pump posts at most this much, so that other work gets its turn.
	pumpMessages = 256
	pumpBytes    = 256 << 10
)

// post offers the link a frame that it cannot borrow.
func (c *Conn) post(h wire.Header, payload []byte) bool {
	return c.note(c.Link.Post(h, payload))
}

// note records the fate of a frame, and reports whether the link took it.
func (c *Conn) note(r transport.PostResult) bool {
	if r == transport.NoRoom {
		c.full = true
		return false
	}
	c.posts++
	if r != transport.Sent && !c.holding {
		c.holding, c.backlog, c.engine.Held = true, true, true
		c.announceChange()
	}
	return true
}

// reply queues a control frame. Credit bounds how many there can be.
func (c *Conn) reply(h wire.Header) {
	if !c.ended {
		c.control.push(h)
		c.backlog = true
	}
}

// Holding reports whether the link has frames that wait for Progress.
func (c *Conn) Holding() bool { return c.holding }

// pumpSoon sends what it can now, and has the rest looked after.
func (c *Conn) pumpSoon() {
	if c.ended {
		return
	}
	c.backlog = true
	c.fill()
	if c.backlog {
		c.announceChange()
	}
}

// pump is fill, and also pushes out what the link holds.
func (c *Conn) pump() bool {
	moved := c.holding && c.push()
	if c.fill() {
		moved = true
		if c.holding {
			c.push()
		}
	}
	if c.finPosted && (c.finHeard || c.deaf) && !c.holding {
		c.end()
		return true
	}
	return moved
}

func (c *Conn) push() bool {
	p := c.Link.Push()
	moved := p.Moved || p.Drained || c.loans.len() > p.ZeroCopyPending
	c.holding = !p.Drained
	c.settleLoans(p.ZeroCopyPending)
	return moved
}

// fill offers the link what is waiting, control frames first. It reports
// whether anything moved.
func (c *Conn) fill() bool {
	before := c.posts
	c.full = false
	over := c.finPosted || c.fillControl() && c.fillSteps() && c.control.len() == 0 && c.fillFlushes() && c.fillFin()
	c.backlog = !over || c.holding || c.paused || c.finPosted && c.finHeard
	return c.posts != before || !over && !c.full
}

// The parts of fill report whether they have nothing left that they could do.

func (c *Conn) fillControl() bool {
	for ; c.control.len() > 0; c.control.pop() {
		h := c.control.peek()
		if !c.post(h, c.controlPayload(h)) {
			return false
		}
		c.controlPosted(h)
	}
	return (!c.creditDue() || c.postCredit()) && c.fillFlushes()
}

func (c *Conn) controlPayload(h wire.Header) []byte {
	switch {
	case h.Kind == wire.RDMAControl:
		return c.card.TakeControl()
	case h.Kind == wire.StatusReply:
		return c.report()
	case h.Kind == wire.Attached && c.grants[h.A] != nil:
		return c.grants[h.A].window
	}
	return nil
}

func (c *Conn) controlPosted(h wire.Header) {
	switch h.Kind {
	case wire.Attached, wire.AtomicReply, wire.AccessRefused:
		c.answers--
	case wire.ActiveCredit:
		c.grantLane(h)
	case wire.StreamCredit:
		c.stream.granted += int(h.A)
	case wire.WakeUp:
		c.nudging = c.nudging && h.A != 0
	case wire.RDMAControl:
		c.telling = false
		c.tell() // a device may have failed during the post
	case wire.RestartAck:
		if op := c.outgoing.get(h.A); op != nil {
			op.restarting = false
		}
	case wire.StatusRequest:
		c.askedID = c.lastSentID
	case wire.StatusReply:
		c.reporting = false
	case wire.WantWakeUp:
		if g := c.grants[h.A]; g != nil {
			g.watch = watchSent
		}
	default:
	}
}

// A step is one kind of traffic. The steps take turns at a link that is full,
// so that none can shut another out.
type step uint8

const (
	tagStep step = iota
	laneStep
	accessStep
	streamStep
	dataStep
	steps
)

func (c *Conn) fillSteps() bool {
	for range steps {
		before := c.posts
		var over bool
		switch c.step {
		case tagStep:
			over = c.throttled.empty() && c.queue.empty() || c.fillThrottled() && c.fillQueue()
		case laneStep:
			over = c.busyLanes.len() == 0 || c.fillLanes()
		case accessStep:
			over = c.accesses.empty() || c.fillAccesses()
		case streamStep:
			over = c.stream.writes.empty() && !c.stream.endDue || c.fillStream()
		default:
			over = c.streams.empty() || c.fillData()
		}
		if c.waits {
			over, c.waits = true, false
		}
		if over || c.posts != before {
			c.step = (c.step + 1) % steps
		}
		if !over {
			return false
		}
	}
	return true
}

func (c *Conn) fillQueue() bool {
	bytes := 0
	for range pumpMessages {
		op := c.queue.first()
		switch {
		case op == nil || c.credit.Messages <= 0:
			return true
		case bytes >= pumpBytes || !c.postSend(op):
			return false
		case op.Len <= c.Caps.MaxEager:
			bytes += op.Len
		}
	}
	return false
}
