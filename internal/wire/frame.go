// Package wire defines the formats that Weft's peers exchange: frames on a link (frame.go), and records in
// the handshake (record.go). The other files hold the payloads and limits of each kind of traffic.
// docs/dev/protocol.md describes the protocol.
package wire

import "encoding/binary"

// Kind says what a frame means. Zero is no frame.
type Kind uint8

// The kinds of frame in this protocol version. Each comment says what the header's words A and B hold. Frames
// that others refer to are numbered in the order sent, and that number is the "id" below; see MessageIDs.
const (
	// Tagged messages, flow control and closing.

	// Eager carries a whole message as its payload. A is the tag.
	Eager Kind = iota + 1
	// EagerSync is an Eager whose send completes only when a CTS answers it.
	EagerSync
	// RTS (request to send) announces a message, whose bytes wait for a CTS. A is the tag, and B is the size,
	// with WantAck for a synchronous send.
	RTS
	// CTS (clear to send) says that a receive has matched message id A. B is the number of bytes wanted, perhaps
	// with WantAck.
	CTS
	// Data carries the bytes at offset B of transfer id A, which may be the byte stream.
	Data
	// Withdraw says that the sender has given up the message or Write with id A.
	Withdraw
	// Decline says that id A is not wanted: an active message's payload, or the answer to a Read or to a fetching
	// Atomic. B is a Refusal.
	Decline
	// Credit lets the peer send A more messages, and B more bytes of eager payload.
	Credit
	// Flush asks for a FlushAck. A is a serial number.
	Flush
	// FlushAck says that everything sent before the Flush with serial A has arrived.
	FlushAck
	// Closing says that the sender receives no more, except writes to its regions. A counts the messages, writes
	// and stream bytes that it has seen, and B the messages that it has not received in full, perhaps with
	// NoOpenCalls.
	Closing
	// Fin is the sender's last frame.
	Fin
	// DeferredEager carries the whole of message id A: a small one that was announced for lack of byte credit.
	DeferredEager

	// One-sided access. A handle is the number by which the initiator names a region that it has attached.

	// Attach asks for the region whose Key is the payload. A is the handle, which the sender picks.
	Attach
	// Attached answers the Attach of handle A. B is a Grant. A payload, if there is one, holds the rights and
	// keys for access by RDMA, or the reason why there is no such access or no file to map.
	Attached
	// Detach says that handle A is no longer used.
	Detach
	// Revoke says that the region of handle A has closed. B is 1 if a write to it was dropped.
	Revoke
	// Put writes its payload at offset B in the region of handle A.
	Put
	// Spans carries part of the list of spans for a later Write or Read. A is the handle, and B counts the spans
	// so far.
	Spans
	// Write is like Spans, and ends the list. Data frames with the bytes for all the spans follow.
	Write
	// Read is like Spans, and ends the list. It asks for the bytes of all the spans, in Data frames.
	Read
	// Atomic applies the Operation in its payload at offset B in the region of handle A.
	Atomic
	// AtomicReply answers the fetching Atomic with id A. B is the value that the word held before.
	AtomicReply
	// AccessRefused answers the Read or Atomic with id A, whose region has closed. B is 0, RefusedOnDecline or
	// RefusedInDoubt.
	AccessRefused
	// WakeUp says that the sender has written memory on which the receiver may be waiting. A is the region's
	// handle, and B says where: see WroteAnywhere. If A is 0, the write may be anywhere in any region.
	WakeUp

	// Active messages.

	// Active carries a header and a message as its payload. A is an ActiveWord, and B is the number of the call, or 0.
	Active
	// ActiveRTS is like Active, but its payload is the header and the message's size. The bytes wait for a CTS.
	ActiveRTS
	// ActiveCredit lets the peer send more in channel A. B is the Pair of the messages and the bytes.
	ActiveCredit
	// Unhandled says that channel A has no handler. B is the number of the call, or 0.
	Unhandled

	// The byte stream, whose bytes travel in Data frames.

	// StreamCredit lets the peer write A more bytes.
	StreamCredit
	// StreamEnd says that the sender writes no more.
	StreamEnd

	// Direct transfers of GPU memory within a host, by CUDA IPC.

	// IPCShare puts a GPU allocation of B bytes in a slot. A is a ShareWord. The payload is the token that opens
	// the allocation. If there is none, the allocation's file has been passed.
	IPCShare
	// IPCUnshare empties slot A.
	IPCUnshare
	// IPCOffer takes the place of Data for transfer id A, from offset B on. The payload lists the spans of shared
	// allocations from which the receiver is to copy the bytes.
	IPCOffer
	// IPCCopied answers the IPCOffer for id A. B is 1 if the bytes are to be sent as Data after all.
	IPCCopied
	// Confirm answers the IPCCopied or RoundReceived for id A: the source did not change while it was read. Only
	// with it do the bytes count as arrived. B is 0, or Early.
	Confirm

	// Transfers by a mover.

	// MoverControl carries a control message for the peer's mover as its payload.
	MoverControl
	// RoundCTS takes the place of CTS for message id A: the receiver has given its mover a receive for the
	// message's next bytes. B is a Round.
	RoundCTS
	// RoundReceived says that a round of message id A has arrived, and Confirm answers it. B is 1 if no more bytes
	// are wanted, perhaps with WantAck.
	RoundReceived
	// WantWakeUp says that the sender sleeps on the region of handle A, and wants a WakeUp after an RDMA write.
	WantWakeUp

	// Diagnostics.

	// StatusRequest asks for a StatusReply.
	StatusRequest
	// StatusReply carries a PeerStatus as its payload.
	StatusReply

	// The end of a rendezvous that has WantAck.

	// ReceiveAck says that a receive has the whole of message id A.
	ReceiveAck
	// Restart takes the place of ReceiveAck if the receive was cancelled. Message id A then counts as only
	// announced, and another receive may match it.
	Restart
	// RestartAck answers the Restart of id A. No more of the message's bytes follow until the next CTS.
	RestartAck

	// Calls.

	// CallCancel says that the sender has given up its call with number B. A is 1 if the deadline has passed.
	CallCancel
	// CallFailed answers the call with number B in place of a reply. A is the Pair of a CallFailure and the
	// handler's code, and the payload is the handler's text.
	CallFailed
	// Draining says that the sender refuses new calls, and closes when it has answered the others.
	Draining
	// CallCheck asks for a CallCheckAck. One is open at a time.
	CallCheck
	// CallCheckAck follows the CallCancel of each call that the sender has given up. A is a Stamp.
	CallCheckAck

	// Staging through a window.

	// WindowShare follows the file of the sender's window if A is 1, and withdraws the window if A is 0.
	WindowShare
	// WindowData is Data whose bytes lie in the window's next slot. Its payload is their number.
	WindowData
	// WindowAck says that A slots in all have been emptied. If B is not 0, it also answers a WindowShare.
	WindowAck
	// WindowWanted says that the bytes of transfer id A go to a GPU.
	WindowWanted

	// LastKind is the highest kind.
	LastKind = WindowWanted
)

// WantAck is a flag in B. It says that the send completes only on a ReceiveAck.
const WantAck = 1 << 63

// Early is the B of a Confirm for a message's last round, which does not wait for the RoundReceived.
const Early = 1

// NoOpenCalls is a flag in B of Closing. It says that no call that still lacks an answer is ever started.
const NoOpenCalls = 1 << 63

// InRounds is a flag in B of a Write or a Read. It says that the side with the source waits for a RoundCTS or a CTS.
const InRounds = 1 << 63

// Refusal is why a Decline frame turns a payload down.
type Refusal uint8

// The refusals. The send fails for all but the first.
const (
	Unwanted  Refusal = iota // The handler has returned, or was not started.
	NoHandler                // The id has no handler.
	TooLarge                 // The handler asked Weft to hold the payload, which is over MaxHeld.
	Stalled                  // The handler waited for the payload, and its bytes stopped coming.
	NoMemory                 // The handler asked Weft to hold the payload, and its process cannot map so much.
	Abandoned                // The payload is a reply, and its call has been given up.

	// LastRefusal is the highest.
	LastRefusal = Abandoned
)

// MaxHeld is the largest payload of an active message that Weft holds for its handler.
const MaxHeld = 1 << 30

// The top two bits of an id say which frames it numbers. Each of those sequences counts from 1.
const (
	MessageIDs = iota << 62 // EagerSync, RTS and ActiveRTS frames.
	WriteIDs                // Write frames.
	ReadIDs                 // Read frames, and Atomic frames that fetch.
	StreamID                // The byte stream, which has this one id.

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

// Header is a frame without its payload. It has only four fields, so that the compiler keeps it in registers.
type Header struct {
	Kind Kind
	Seq  uint32 // The frame's place in the order of posting. The link sets it.
	A, B uint64 // Their meaning depends on Kind.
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

// ParseHeader decodes the first HeaderSize bytes of p, and returns the header and the payload's length. It
// accepts any bits: the link checks the length, and the protocol checks the rest.
func ParseHeader(p []byte) (h Header, length int) {
	_ = p[HeaderSize-1]
	h.Kind, h.Seq, length = SplitWord(binary.LittleEndian.Uint64(p))
	h.A = binary.LittleEndian.Uint64(p[8:])
	h.B = binary.LittleEndian.Uint64(p[16:])
	return h, length
}

// These are values of B in an AccessRefused frame.
const (
	RefusedOnDecline = 1 // The frame answers a Decline of its id, and no region need have closed.
	RefusedInDoubt   = 2 // The region's GPU has failed after it was given the atomic operation.
)
