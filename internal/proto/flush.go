package proto

import "github.com/weftcomm/weft/internal/wire"

// A flush takes its turn in the queue, waits for the rendezvous sends ahead of
// it to post their last bytes, and then asks the peer for a reply. Serials are
// cumulative, so at most one question and one reply ever wait for room.

// Flush begins op, which completes when the peer has every earlier message.
func (c *Conn) Flush(op *Op) error {
	if !c.engine.begin(op, Flush, c) {
		return c.engine.refusal(op)
	}
	if c.closingHeard && !c.closing {
		c.engine.finish(op, c.closeErr)
	} else {
		c.enqueue(op)
	}
	return nil
}

// holdFlush takes a flush whose turn has come. Until it has a serial, its id
// is that of the last send ahead of it.
func (c *Conn) holdFlush(op *Op) {
	op.state, op.id, op.want = flushing, c.lastSentID, c.announced
	c.flushes.push(&op.place)
	if op.want == 0 {
		c.askFlush(op)
	}
}

// passFlushes notes that the rendezvous send with this id is over.
func (c *Conn) passFlushes(id uint64) {
	for n := c.flushes.head; n != nil; n = n.next {
		if op := n.item; op.want > 0 && id <= op.id {
			if op.want--; op.want == 0 {
				c.askFlush(op)
			}
		}
	}
}

func (c *Conn) askFlush(op *Op) {
	c.flushAsked = c.flushPosted + 1
	op.id = c.flushAsked
	c.backlog = true
}

func (c *Conn) fillFlushes() bool {
	if c.flushReplied < c.flushHeard {
		if !c.post(wire.Header{Kind: wire.Flushed, A: c.flushHeard}, nil) {
			return false
		}
		c.flushReplied = c.flushHeard
	}
	if c.flushPosted < c.flushAsked {
		if !c.post(wire.Header{Kind: wire.Flush, A: c.flushAsked}, nil) {
			return false
		}
		c.flushPosted = c.flushAsked
	}
	return true
}

func (c *Conn) onFlush(h wire.Header) bool {
	c.flushHeard = max(c.flushHeard, h.A)
	c.backlog = true
	return true
}

func (c *Conn) onFlushed(h wire.Header) bool {
	if h.A > c.flushPosted {
		return c.violation("a reply to a flush that was not sent", h)
	}
	for op := c.flushes.first(); op != nil && op.want == 0 && op.id <= h.A; op = c.flushes.first() {
		c.flushes.remove(&op.place)
		c.engine.finish(op, nil)
	}
	return c.engine.goOn()
}
