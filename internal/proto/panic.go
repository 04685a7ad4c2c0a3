package proto

import (
	"fmt"
	"net"
)

// Repair follows a panic in any of c's methods, such as a fault in a program's buffer. The frame that was
// being copied is lost, so the connection ends.
func (c *Conn) Repair(panicked any) {
	err := fmt.Errorf("%w: this side aborted the endpoint after a panic while it moved data: %v", net.ErrClosed, panicked)
	op := c.inCopy
	c.inCopy, c.Want = nil, nil
	if op != nil {
		c.finish(op, err)
	}
	if !c.ended {
		c.matcher.dropCompletedReceives()
		c.broken = true
		c.fail(err)
	}
}

// unlockAndRepair is deferred where the engine has locked c. It calls Repair if there is a panic.
func (c *Conn) unlockAndRepair() {
	defer c.guard.Unlock()
	if p := recover(); p != nil {
		c.Repair(p)
		panic(p)
	}
}

// dropCompletedReceives finishes the work of a receiveSlots that was cut short.
func (mt *matcher) dropCompletedReceives() {
	order := &mt.receives.order
	if order.Empty() || order.First().Pending() {
		return
	}
	first, pending := order.Tail, 1
	for first.Prev != nil && first.Prev.Item.Pending() {
		first, pending = first.Prev, pending+1
	}
	completed := order.Len - pending
	order.CutBefore(first, completed)
	mt.receives.unindexed = first
	mt.conn.pending -= completed
}
