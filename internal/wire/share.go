package wire

// Limits on the GPU memory that one side of a connection shares with the other.
const (
	// MaxShares is the number of slots, each of which holds one shared allocation.
	MaxShares = 256

	// MaxToken is the largest payload of an IPCShare frame.
	MaxToken = 256
)

// SegmentFile is B of the IPCShare frame that adds a passed file to the token in a slot.
const SegmentFile = 1 << 63

// These are B of an IPCCopied frame.
const (
	CopiedAll  = 0
	WantData   = 1 // The sender is to send the rest as Data.
	WantBounce = 2 // The sender is to offer the rest from bounce buffers.
)

// Before it shares its first allocation, a side shares one page of host memory, by passing a file and sending
// an IPCShare frame for PageSlot. The page holds the guard word, and from the next cache line on the
// receipts.
const (
	PageSlot = MaxShares
	PageSize = 64 << 10

	// GuardOffset is the place of a word that holds the id of the put whose source the
	// peer may read, or else 0.
	GuardOffset = 0

	// Receipts is the number of words for receipts.
	Receipts     = (PageSize - firstReceipt) / 8
	firstReceipt = 64
)

// ShareWord packs A of an allocation's IPCShare frame. The serial is the number of its receipt.
func ShareWord(slot int, serial uint64) uint64 { return uint64(slot) | serial<<16 }

// SplitShare is the inverse of ShareWord.
func SplitShare(w uint64) (slot int, serial uint64) { return int(uint16(w)), w >> 16 }

// ReceiptOffset returns the offset of a receipt's word in the page. The side that shares an allocation stores
// the serial there, and the peer clears it when it has closed its mapping.
func ReceiptOffset(serial uint64) int { return firstReceipt + 8*int(serial%Receipts) }

// The payload of an IPCOffer frame is a list of spans, whose offsets have a slot in their top bits.
const slotShift = 48

// SharedSpan names n bytes at offset in the allocation of a slot.
func SharedSpan(slot, offset, n int) Span {
	return Span{Offset: uint64(slot)<<slotShift | uint64(offset), Len: uint64(n)}
}

// Shared is the inverse of SharedSpan, for its slot and offset.
func (s Span) Shared() (slot, offset int) {
	return int(s.Offset >> slotShift), int(s.Offset & (1<<slotShift - 1))
}

// MaxRound is the most bytes that one RoundCTS asks for. A message moves through a mover in rounds, and all
// but the last have this size.
const MaxRound = 32 << 20

// Round packs B of a RoundCTS: the round's size, and the epoch by which the two movers pair its ends.
func Round(size int, epoch uint32) uint64 { return uint64(size) | uint64(epoch)<<32 }

// SplitRound is the inverse of Round.
func SplitRound(w uint64) (size int, epoch uint32) { return int(uint32(w)), uint32(w >> 32) }
