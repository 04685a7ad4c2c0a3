package proto

import (
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// One pump posts at most this much, so that other work gets its turn.
	pumpMessages = 256
	pumpBytes    = 256 << 10

	// Large sends go in order, so that the first completes first. After each
	// turnBytes, one steps back if a much shorter one is among the next few.
	turnBytes = 4 << 20
	turnDepth = 64

	// minPiece is the smallest piece of a list that is worth its own frame.
	minPiece = 16 << 10
)

// post offers the link a frame that it cannot borrow.
func (c *Conn) post(h wire.Header, payload []byte) bool {
	return c.note(c.Link.Post(h, payload))
}

// note records the fate of a frame, and reports whether the link took it.
func (c *Conn) note(r transport.Posted) bool {
	if r == transport.Refused {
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

// pumpSoon sends what it can now, and has the rest looked after.
func (c *Conn) pumpSoon() {
	if c.ended {
		return
	}
	c.backlog = true
	if c.fill(); c.backlog {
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
	if c.finPosted && c.finHeard && !c.holding {
		c.end()
		return true
	}
	return moved
}

func (c *Conn) push() bool {
	p := c.Link.Push()
	moved := p.Moved || p.Drained || c.loans.len() > p.Loans
	c.holding = !p.Drained
	c.settleLoans(p.Loans)
	return moved
}

// fill offers the link what is waiting: control frames, then new messages,
// then the bytes of large ones. It reports whether anything moved.
func (c *Conn) fill() bool {
	before := c.posts
	c.full = false
	over := c.finPosted || c.fillControl() && c.fillThrottled() && c.fillQueue() && c.fillData() && c.fillFlushes() && c.fillFin()
	c.backlog = !over || c.holding || c.finPosted && c.finHeard
	return c.posts != before || !over && !c.full
}

// The steps of fill report whether they have nothing left that they could do.

func (c *Conn) fillControl() bool {
	for ; c.control.len() > 0; c.control.pop() {
		if !c.post(c.control.peek(), nil) {
			return false
		}
	}
	return (!c.creditDue() || c.postCredit()) && c.fillFlushes()
}

func (c *Conn) fillQueue() bool {
	bytes := 0
	for range pumpMessages {
		op := c.queue.first()
		switch {
		case op == nil:
			return true
		case op.Kind == Flush:
			c.queue.remove(&op.place)
			c.holdFlush(op)
		case c.credit.Messages <= 0:
			return true
		case bytes >= pumpBytes || !c.postSend(op):
			return false
		case op.Len <= c.Caps.MaxEager:
			bytes += op.Len
		}
	}
	return false
}

func (c *Conn) fillData() bool {
	for bytes := 0; !c.streams.empty(); {
		op := c.streams.first()
		if bytes >= pumpBytes {
			return false
		}
		most := min(op.want-op.moved, c.Caps.MaxData)
		p, copied := c.engine.gather(op, op.moved, min(most, minPiece), most)
		r := c.Link.Post(wire.Header{Kind: wire.Data, A: op.id, B: uint64(op.moved)}, p)
		if !c.note(r) {
			return false
		}
		op.moved += len(p)
		bytes += len(p)
		c.turn += len(p)
		if op.moved == op.want {
			c.turn = 0
			c.streams.remove(&op.place)
		} else if c.turn >= turnBytes {
			c.endTurn(op)
		}
		if r == transport.Lent {
			op.loans++
			if c.loans.push(op); copied {
				c.reclaim()
			}
		} else if op.moved == op.want && op.loans == 0 {
			c.finishSend(op, nil)
		}
	}
	return true
}

func (c *Conn) endTurn(op *Op) {
	c.turn = 0
	for i, n := 0, op.place.next; i < turnDepth && n != nil; i, n = i+1, n.next {
		if n.item.want-n.item.moved < (op.want-op.moved)/4 {
			c.streams.remove(&op.place)
			c.streams.push(&op.place)
			return
		}
	}
}

func (c *Conn) reclaim() {
	c.Link.Reclaim()
	c.settleLoans(0)
}

// settleLoans ends the oldest loans until left remain.
func (c *Conn) settleLoans(left int) {
	for c.loans.len() > left {
		op := c.loans.pop()
		if op.loans--; op.loans == 0 && op.moved == op.want {
			c.finishSend(op, nil)
		}
	}
}

// Holding reports whether the link has frames that wait for Progress.
func (c *Conn) Holding() bool { return c.holding }
