package wire

import (
	"encoding/binary"

	"github.com/weftcomm/weft/internal/mem"
)

// Limits of one-sided access, for each direction of a connection.
const (
	// MaxHandles is how many regions may be attached at once.
	MaxHandles = 1 << 16

	// MaxReads is how many frames may wait for their answers: Attach, Read, and
	// Atomic if it fetches.
	MaxReads = 256

	// MaxSpans bounds the spans of one Write, and of all unanswered Reads together.
	MaxSpans = 1 << 18
)

// Key names a region. Its first byte is KeyFormat, and the rest is random.
type Key [24]byte

// KeyFormat is the format of the keys that this build makes.
const KeyFormat = 1

// Rights is what peers may do to a region.
type Rights uint8

// The rights.
const (
	CanRead Rights = 1 << iota
	CanWrite
	CanAtomic

	AllRights = CanRead | CanWrite | CanAtomic
)

// AttachResult is the outcome of an Attach.
type AttachResult uint8

// The results of an Attach. All but UnknownKey mean that the region is attached.
const (
	UnknownKey AttachResult = iota // No open region has the key.
	Offered                        // The region's file has been passed, so the peer can map it.
	Registered                     // The region is the program's own memory, which it has registered.
	Unshared                       // The region has no file, or the link cannot pass one.
)

// Grant is the answer to an Attach, which travels in B of an Attached frame.
type Grant struct {
	Result AttachResult
	Rights Rights
	Size   int
}

// Word packs g into 64 bits.
func (g Grant) Word() uint64 { return uint64(g.Size) | uint64(g.Rights)<<48 | uint64(g.Result)<<56 }

// ParseGrant is the inverse of Word.
func ParseGrant(w uint64) Grant {
	return Grant{Result: AttachResult(w >> 56), Rights: Rights(w >> 48), Size: int(w & (1<<48 - 1))}
}

// Span is a range of a region.
type Span struct{ Offset, Len uint64 }

// SpanSize is the size of an encoded Span.
const SpanSize = 16

// AppendSpan encodes s.
func AppendSpan(dst []byte, s Span) []byte {
	return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(dst, s.Offset), s.Len)
}

// ParseSpan decodes the first SpanSize bytes of p.
func ParseSpan(p []byte) Span {
	return Span{binary.LittleEndian.Uint64(p), binary.LittleEndian.Uint64(p[8:])}
}

// Operation is the payload of an Atomic frame.
type Operation struct {
	mem.Atomic
	Fetch bool

	// Guard, for a signal, is the handle that its data went to. If that region
	// has closed, the signal is dropped too.
	Guard uint64
}

// OperationSize is the size of an encoded Operation.
const OperationSize = 32

// AppendOperation encodes o.
func AppendOperation(dst []byte, o Operation) []byte {
	head := uint64(o.Op) | uint64(o.Size)<<8
	if o.Fetch {
		head |= 1 << 16
	}
	for _, w := range [...]uint64{head, o.Value, o.Compare, o.Guard} {
		dst = binary.LittleEndian.AppendUint64(dst, w)
	}
	return dst
}

// ParseOperation decodes p, and reports whether it is an Operation.
func ParseOperation(p []byte) (o Operation, ok bool) {
	if len(p) != OperationSize {
		return o, false
	}
	head := binary.LittleEndian.Uint64(p)
	o.Op, o.Size, o.Fetch = mem.AtomicOp(head), uint8(head>>8), head>>16 != 0
	o.Value, o.Compare = binary.LittleEndian.Uint64(p[8:]), binary.LittleEndian.Uint64(p[16:])
	o.Guard = binary.LittleEndian.Uint64(p[24:])
	return o, o.Op >= mem.Add && o.Op <= mem.Xor && (o.Size == 4 || o.Size == 8) && head>>17 == 0
}

// The values of B in a WakeUp.
const (
	WroteAnywhere = iota // The sender's device may have written any of the region.
	WroteMarked          // The sender has written through its mapping, and marked the words in the region's header.
	WroteWord            // The sender's device has written only the word whose offset is added to this.
)
