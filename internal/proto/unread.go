package proto

// This file says what a connection that has ended still holds for the program.

// HasUnread reports whether c holds stream bytes, or a tagged message that has arrived whole.
func (c *Conn) HasUnread() bool {
	for n := c.matcher.unexpected.order.Head; n != nil; n = n.Next {
		if !n.Item.message.announced {
			return true
		}
	}
	return c.Stream.held > 0
}

// HasUnhandled reports whether any of c's active messages waits for its handler.
func (c *Conn) HasUnhandled() bool {
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	for _, in := range c.Active.inboxes {
		for i := range in.queue.Len() {
			if in.queue.At(i).Conn == c {
				return true
			}
		}
	}
	return false
}
