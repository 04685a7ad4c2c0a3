package transport

// GPUWindows is the part of a GPUMover that holds the two sides' windows. A window is staging memory that a
// sender shares with its peer, in slots of wire.SlotSize bytes. Only a link that has a Mapper has windows.
type GPUWindows interface {
	// OpenWindow makes this side's window, and offers its file to the peer. CloseWindow unmaps it, and the peer's
	// mapping keeps its contents.
	OpenWindow() error
	CloseWindow()

	// MapPeerWindow maps the next file that the peer has offered, as its window.
	MapPeerWindow() error
	UnmapPeerWindow()

	// PeerSlot returns a slot of the peer's window. PeerSlotIdle reports whether no GPU reads it any more.
	PeerSlot(slot int) []byte
	PeerSlotIdle(slot int) bool
}

// GPUSlots is the part of a GPUTransfer that moves its bytes through a window.
type GPUSlots interface {
	// FillSlot begins to copy n bytes from offset to a slot of this side's window, and SlotFilled reports
	// whether that is over. After an error from either, the bytes must go in frames.
	FillSlot(slot, offset, n int) error
	SlotFilled(slot int) (bool, error)

	// EmptySlot has the GPU begin to copy n bytes from a slot of the peer's window to offset. After an error
	// they must be given to Room.
	EmptySlot(slot, offset, n int) error
}
