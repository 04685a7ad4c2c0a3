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

// post offers the link a frame whose payload it must copy, and reports whether the link took it.
func (c *Conn) post(h wire.Header, payload []byte) bool {
	return c.notePost(c.Link.Post(h, payload))
}

// notePost records the fate of a frame, and reports whether the link took it.
func (c *Conn) notePost(r transport.PostResult) bool {
	if r == transport.NoRoom {
		c.full = true
		return false
	}
	c.posts++
	if r != transport.Sent && !c.holding {
		c.holding, c.backlog, c.Held = true, true, true
		c.announceChange()
	}
	return true
}

// queueControl queues a control frame. Credit bounds how many there can be.
func (c *Conn) queueControl(h wire.Header) {
	if !c.ended {
		c.control.Push(h)
		c.backlog = true
	}
}

// Holding reports whether the link has frames that wait for Progress.
func (c *Conn) Holding() bool { return c.holding }

// pumpSoon sends what it can now, and asks the caller to poll for the rest.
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

// pump calls fill, and also pushes out what the link has buffered. It reports whether anything moved.
func (c *Conn) pump() bool {
	moved := c.holding && c.push()
	if c.fill() {
		moved = true
		if c.holding {
			c.push()
		}
	}
	if c.finPosted && (c.finReceived || c.orphaned) && !c.holding {
		c.end()
		return true
	}
	return moved
}

func (c *Conn) push() bool {
	p := c.Link.Push()
	moved := p.Moved || p.Drained || c.inPlaceSends.Len() > p.InPlacePending
	c.holding, c.handedOver = !p.Drained, p.HandedOver
	c.completeInPlace(p.InPlacePending)
	return moved
}

// fill offers the link what is waiting, control frames first. It reports
// whether anything moved.
func (c *Conn) fill() bool {
	before := c.posts
	c.full = false
	over := c.finPosted || c.fillControl() && c.fillSteps() && c.control.Len() == 0 && c.flusher.fill() && c.fillFin()
	c.backlog = !over || c.holding || c.gpu.paused || c.finPosted && c.finReceived
	return c.posts != before || !over && !c.full
}

// Each of the fill functions reports whether it has posted all that it can for now.

func (c *Conn) fillControl() bool {
	for ; c.control.Len() > 0; c.control.Pop() {
		h := c.control.Peek()
		if !c.post(h, c.controlPayload(h)) {
			return false
		}
		c.controlPosted(h)
	}
	if c.gpu.windows != nil && !c.gpu.windows.in.fill() {
		return false
	}
	return (!c.credit.due() || c.credit.post()) && c.flusher.fill()
}

func (c *Conn) controlPayload(h wire.Header) []byte {
	switch h.Kind {
	case wire.MoverControl:
		return c.mover.TakeControl()
	case wire.StatusReply:
		return c.Status.payload()
	case wire.Attached:
		return c.target.attachedPayload(h.A)
	case wire.CallFailed:
		return c.Active.failurePayload(h)
	default:
		return nil
	}
}

// controlPosted tells the protocol that queued a control frame that the link has taken it.
func (c *Conn) controlPosted(h wire.Header) {
	switch h.Kind {
	case wire.Attached, wire.AtomicReply, wire.AccessRefused:
		c.target.answerPosted()
	case wire.Confirm:
		c.target.countConfirm(h.A, -1)
	case wire.ActiveCredit:
		c.Active.creditPosted(h)
	case wire.CallFailed:
		c.Active.failurePosted(h)
	case wire.CallCheckAck:
		c.Active.checks.answerQueued = false
	case wire.StreamCredit:
		c.Stream.creditPosted(h)
	case wire.WakeUp:
		c.initiator.wakeUpPosted(h)
	case wire.MoverControl:
		c.tasks.controlPosted()
	case wire.RestartAck:
		c.sender.restartAckPosted(h)
	case wire.StatusRequest:
		c.Status.requestPosted()
	case wire.StatusReply:
		c.Status.replyPosted()
	case wire.WantWakeUp:
		c.target.wantWakeUpPosted(h)
	default:
	}
}

// A step is one kind of traffic. The steps take turns at a link that is full,
// so that none can shut another out.
type step uint8

const (
	tagStep step = iota
	activeStep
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
			over = c.sender.idle() || c.sender.fillThrottled() && c.sender.fillQueue()
		case activeStep:
			over = c.Active.busy.Len() == 0 || c.Active.fill()
		case accessStep:
			over = c.initiator.queue.Empty() || c.initiator.fill()
		case streamStep:
			over = c.Stream.writes.Empty() && !c.Stream.endDue || c.Stream.fill()
		default:
			over = c.bulk.ops.Empty() || c.bulk.fill()
		}
		if c.stepBlocked {
			over, c.stepBlocked = true, false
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
