package proto

// Fallback is a slower way that a transfer has taken.
type Fallback uint8

// The fallbacks.
const (
	NotStriped  Fallback = iota // It went over the link, and not over the stripes.
	NotZeroCopy                 // It went in frames, and not through the RDMA mover.
	NotDirect                   // It was staged, and not copied straight between two processes' GPU memory.
	NoWindow                    // It was staged, and a window could not be made, mapped or pinned for it.
)

// reportFallback calls OnFallback, if this is the connection's first of its kind.
func (c *Conn) reportFallback(kind Fallback, why error) {
	if c.reported&(1<<kind) == 0 && c.OnFallback != nil {
		c.reported |= 1 << kind
		c.OnFallback(kind, why)
	}
}
