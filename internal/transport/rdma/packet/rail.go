// Package packet makes a link of one or more devices that carry packets, in any order.
//
// It numbers the packets and keeps each until the peer has consumed it. That one
// count restores the order, is the credit for the peer's buffers, and says what to
// send again when a device fails. The handshake's TCP connection stays open. It finds a
// dead peer, tells of a failed device, and can carry the packets when none is left.
package packet

import (
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// PacketSize is the largest packet.
	PacketSize = 8 << 10

	// A packet starts with its number, and the count of the peer's that its sender has
	// consumed. Frames follow. One with none takes no number and no credit.
	headerSize = 8
	maxBody    = PacketSize - headerSize

	// window is how many packets may be unconsumed. The count is sent by itself once
	// ackEvery are owed, so few of those packets can be on their way.
	window   = 32
	ackEvery = window / 4
	ackSlots = 8

	// Slots is how many packets may be on their way over one Rail, each way.
	Slots = window + ackSlots

	// After a failure the peer may be sent a window that it has already. Until it has
	// thrown those copies away, the window is only what the largest frame needs, beside
	// the packets whose count is not yet due.
	narrowWindow = (wire.HeaderSize+wire.MaxEager+maxBody-1)/maxBody + ackEvery - 1

	// Buffers is how many a Rail has posted. One is for the peer's greeting, a packet
	// that is shorter than a header.
	Buffers = Slots + narrowWindow + 1

	// MaxRails is the most Rails of a link.
	MaxRails = 8

	memorySize = window*PacketSize + ackSlots*headerSize
	maxData    = maxBody - wire.HeaderSize
)

// Rail is one reliable path for packets. No method blocks, and they are called one at a time.
type Rail interface {
	// Name names the device, and how it is set up.
	Name() string

	// Send queues a packet that lies in the link's memory, unless there is no room.
	// The slot's memory is used again when the peer has consumed the packet and the
	// slot is not Busy. With again set, the peer may have it already.
	Send(slot int, packet []byte, again bool) bool
	Busy(slot int) bool

	// Repost queues a Packet's buffer for the next.
	Repost(id int)

	// Flush hands the device what Send has queued, and with buffers set what Repost has.
	Flush(buffers bool)

	// Poll appends the packets that have arrived. An error is final.
	Poll(into []Packet) ([]Packet, error)

	// Fault returns that error, if one is known. A call that fails may wake nobody.
	Fault() error

	// Fds become readable, after Arm, when a later Poll would find something. A Rail
	// with none cannot wake a sleeper, and moves data only while both sides poll it.
	Fds() []int
	Arm()

	// Sending reports whether a Rail without Fds has sends that need more polls.
	Sending() bool

	// Close frees the Rail, and the buffers of Packets that have not been reposted.
	Close()
}

// Packet is one that has arrived. Its bytes stay until Repost.
type Packet struct {
	Bytes []byte
	ID    int
}
