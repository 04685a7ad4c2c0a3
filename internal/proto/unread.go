package proto

// This file says what a connection that has ended still holds for the program.

// HasUnread reports whether c holds stream bytes, or a tagged message that has arrived whole or is claimed.
func (c *Conn) HasUnread() bool {
	for n := c.matcher.unexpected.order.Head; n != nil; n = n.Next {
		if !n.Item.message.announced {
			return true
		}
	}
	return c.Stream.held > 0 || c.matcher.countClaimed() > 0
}

// HasUnhandled reports whether a handler has any of c's active messages, or is yet to get one.
func (c *Conn) HasUnhandled() bool { return c.Active.unhandled > 0 }
