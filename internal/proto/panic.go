package proto

import (
	"cmp"
	"fmt"
	"net"
)

// Repair follows a panic in any method of the engine or of its connections, such as a fault in a
// program's buffer. The frame that was being copied is lost, so the connection that was being
// served ends. That is c, unless the call had gone on to serve another. c may be nil.
func (e *Engine) Repair(c *Conn, panicked any) {
	err := fmt.Errorf("%w: this side aborted the endpoint after a panic while it moved data: %v", net.ErrClosed, panicked)
	c = cmp.Or(e.Serving, c)
	op := e.inCopy
	e.Serving, e.inCopy, e.Want = nil, nil, nil
	if op != nil {
		e.finish(op, err)
	}
	if c != nil && !c.ended {
		c.dropCompletedReceives()
		c.broken = true
		c.fail(err)
	}
}

// dropCompletedReceives finishes the work of a receiveSlots that was cut short.
func (c *Conn) dropCompletedReceives() {
	order := &c.receives.order
	if order.empty() || order.first().Pending() {
		return
	}
	first, pending := order.tail, 1
	for first.prev != nil && first.prev.item.Pending() {
		first, pending = first.prev, pending+1
	}
	completed := order.len - pending
	order.cutBefore(first, completed)
	c.receives.unindexed = first
	c.engine.pending -= completed
}
