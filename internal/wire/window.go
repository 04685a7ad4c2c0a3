package wire

// A window is staging memory that a sender shares with a peer on the same host. It is a ring of slots, and
// each WindowData frame names the next.
const (
	SlotSize    = 512 << 10
	WindowSlots = 4
	WindowSize  = WindowSlots * SlotSize
)

// These values of B in a WindowAck answer a WindowShare.
const (
	WindowMapped = 1 + iota
	WindowRefused
)
