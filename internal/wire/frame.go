// Package wire defines what Weft's peers say to each other: frames on a link,
// and records in the handshake. docs/dev/protocol.md describes both.
package wire

import "encoding/binary"

// Kind says what a frame means. Zero is no frame.
type Kind uint8

// The frames of this protocol version. Frames that others refer to are numbered in
// the order sent, and that number is the "id" below.
const (
	Eager         Kind = iota + 1 // A: tag. The payload is the message.
	EagerSync                     // Eager, whose sender waits for Accept.
	RTS                           // A: tag, B: size, with Receipt for a synchronous send. The sender waits for Accept.
	CTS                           // A: id, B: bytes wanted, perhaps with Receipt. A receive has matched.
	Data                          // A: id, B: offset. The payload is part of a transfer.
	Withdraw                      // A: id. The sender gave the message or Write up.
	Decline                       // A: id of a payload, a Read or a fetch that is not wanted. B: a Refusal.
	Credit                        // A: messages, B: eager bytes that may be sent anew.
	Flush                         // A: serial.
	FlushAck                      // A: serial. Everything before that Flush has arrived.
	Closing                       // The sender receives no more. A: messages, writes and stream bytes seen, B: messages not in full.
	Fin                           // The sender's last frame.
	DeferredEager                 // A: id. The payload is a small message that was announced for want of credit.

	Attach        // A: handle, which the sender picks. The payload is a key.
	Attached      // A: handle, B: a Grant. A payload is what the Card may do, and its keys or else the reason.
	Detach        // A: handle.
	Revoke        // A: handle, whose region has closed. B: 1 if a write was dropped.
	Put           // A: handle, B: offset. The payload is the bytes.
	Spans         // A: handle, B: spans so far. The payload is more of them, for Write or Read.
	Write         // As Spans, for the last of them. Data follows.
	Read          // As Spans, for the last of them. It asks for Data.
	Atomic        // A: handle, B: offset. The payload is an Operation.
	AtomicReply   // A: id, B: what the word held.
	AccessRefused // A: id of a Read or an Atomic whose region has closed. B: 1 if it answers Decline instead.
	WakeUp        // The sender has written watched bytes through its mapping, or with a handle in A by its Card.

	Active       // A: lane and header size, B: call. The payload is header and message.
	ActiveRTS    // As Active. The payload is the header and the message's size.
	ActiveCredit // A: lane, B: messages and bytes that may be sent anew.
	Unhandled    // A: lane, which has no handler. B: call.

	StreamCredit // A: bytes that may be written anew.
	StreamEnd    // The sender writes no more.

	IPCShare   // A: slot, B: size. The payload opens a GPU allocation; with none, its file was passed.
	IPCUnshare // A: slot.
	IPCOffer   // A: id, B: offset. In place of Data: the payload lists where in the shares the bytes are.
	IPCCopied  // A: id. Answers Refer. B: 1 if they are to come as Data after all.
	Confirm    // A: id. Answers Copied or Taken: the bytes had not changed.

	RDMAControl     // The payload is for the peer's Card.
	RDMAClearToSend // A: id, B: a Round. In place of Accept: the receiver's Card awaits the message's next bytes.
	RDMAReceived    // A: id, B: 1 if no more are wanted, perhaps with Receipt. They have come, and Confirm answers.
	WantWakeUp      // A: handle. The sender sleeps on that region, and wants a Nudge for writes by the Card.

	StatusRequest // Asks for Report.
	StatusReply   // The payload is a Standing.

	ReceiveAck // A: id. A receive that asked with Receipt has the whole message.
	Restart    // A: id. In place of Received: the receive was cancelled, and the message counts as only announced.
	RestartAck // A: id. Answers Return. No bytes follow until the next Accept.

	// LastKind is the highest kind.
	LastKind = RestartAck
)

// WantAck is a flag in B. It says that the send completes only on a Received frame.
const WantAck = 1 << 63

// Refusal is why a Decline frame turns a payload down.
type Refusal uint8

// The refusals. The send fails for all but the first.
const (
	Unwanted  Refusal = iota // The handler has returned, or the call has been given up.
	NoHandler                // The id has no handler.
	TooLarge                 // The handler asked Weft to hold the payload, which is over MaxHeld.
	Stalled                  // The handler waited for the payload, and its bytes stopped coming.
	NoMemory                 // The handler asked Weft to hold the payload, and its process cannot map so much.

	// LastRefusal is the highest.
	LastRefusal = NoMemory
)

// MaxHeld is the largest payload of an active message that Weft holds for its handler.
const MaxHeld = 1 << 30

// An id's top bits say what it numbers. Each kind counts from 1.
const (
	MessageIDs = iota << 62 // EagerSync, Announce and ActiveRTS frames
	WriteIDs                // Write frames
	ReadIDs                 // Read frames, and Atomic frames that fetch
	StreamID                // the byte stream's one id

	// IDKind masks those bits.
	IDKind = 3 << 62
)

const (
	// HeaderSize is the size of an encoded Header.
	HeaderSize = 24

	// MaxPayload is the most that a header's length field holds.
	MaxPayload = 1<<24 - 1

	// MaxEager is the largest payload of any frame but Data.
	MaxEager = 64 << 10

	// MaxMessage is the largest message.
	MaxMessage = 1 << 40

	// MaxCredit keeps a peer's grants from overflowing.
	MaxCredit = 1 << 50
)

// Header is a frame without its payload. Four fields keep it in registers.
type Header struct {
	Kind Kind
	Seq  uint32 // set by the link: the frame's place in the order of posting
	A, B uint64
}

// Word packs a frame's first eight bytes.
func Word(k Kind, seq uint32, length int) uint64 {
	return uint64(k) | uint64(length)<<8 | uint64(seq)<<32
}

// SplitWord is the inverse of Word.
func SplitWord(w uint64) (k Kind, seq uint32, length int) {
	return Kind(w), uint32(w >> 32), int(w >> 8 & MaxPayload)
}

// AppendHeader encodes the header of a frame with length bytes of payload.
func AppendHeader(dst []byte, h Header, length int) []byte {
	dst = binary.LittleEndian.AppendUint64(dst, Word(h.Kind, h.Seq, length))
	dst = binary.LittleEndian.AppendUint64(dst, h.A)
	return binary.LittleEndian.AppendUint64(dst, h.B)
}

// ParseHeader decodes the first HeaderSize bytes of p. Any bits make a header;
// the link judges the length and the protocol judges the rest.
func ParseHeader(p []byte) (h Header, length int) {
	_ = p[HeaderSize-1]
	h.Kind, h.Seq, length = SplitWord(binary.LittleEndian.Uint64(p))
	h.A = binary.LittleEndian.Uint64(p[8:])
	h.B = binary.LittleEndian.Uint64(p[16:])
	return h, length
}
