// Package packet makes an ordered transport.Link from one or more rails: devices that carry packets in any order.
//
// It packs frames into numbered packets, and keeps each packet until the peer has consumed it. The numbers
// restore the order. The peer's count of consumed packets acknowledges them, is the credit for its receive
// buffers, and says what to send again when a rail fails. The handshake's TCP connection stays open as a side
// channel. It finds a dead peer, reports a failed rail, and can carry the packets when no rail is left.
//
// rail.go has the interface that a device implements, and link_linux.go manages the rails. send_linux.go and
// receive_linux.go move the packets, side_linux.go has the side channel, and sleep_linux.go arms the link.
package packet

import (
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// PacketSize is the largest packet.
	PacketSize = 8 << 10

	// A packet starts with its number, and the count of the peer's packets that its sender has consumed.
	// Frames follow. A packet with no frames is a bare acknowledgement, which takes no number and no credit.
	headerSize = 8
	maxBody    = PacketSize - headerSize

	// window is how many packets may be unconsumed. A bare acknowledgement is sent once ackEvery packets are
	// unacknowledged, so few of those can be in flight, and ackSlots is enough for them.
	window   = 32
	ackEvery = window / 4
	ackSlots = 8

	// Slots is how many packets may be in flight over one Rail, in each direction.
	Slots = window + ackSlots

	// After a rail fails, the peer may be sent a whole window of packets that it has already. Until it has
	// dropped those duplicates, the window is narrowWindow: what the largest frame needs, beside the packets
	// whose acknowledgement is not yet due.
	narrowWindow = (wire.HeaderSize+wire.MaxEager+maxBody-1)/maxBody + ackEvery - 1

	// Buffers is how many receive buffers a Rail posts. One is for the test packet that the peer sends during
	// set-up, which is shorter than a header.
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

	// Send queues a packet that lies in Link.Memory, and returns false if there is no room. With again set,
	// the peer may have the packet already, so its acknowledgement does not show that the device has read it.
	Send(slot int, packet []byte, again bool) bool

	// Busy reports whether the device may still read a slot's memory. The link reuses that memory when the peer
	// has consumed the packet and the slot is not busy.
	Busy(slot int) bool

	// Repost queues the buffer of the Packet with this ID to be posted as a receive again.
	Repost(id int)

	// Flush posts what Send has queued to the device, and if buffers is set, what Repost has queued too.
	Flush(buffers bool)

	// Poll appends the packets that have arrived. An error is final.
	Poll(into []Packet) ([]Packet, error)

	// Fault returns the error that Poll would, if one is known. The link asks after it has sent, since a call
	// that fails may wake no sleeper.
	Fault() error

	// Fds returns descriptors that become readable, after Arm, when a later Poll would find something. A Rail
	// with none cannot wake a sleeper, and moves data only while both sides poll it.
	Fds() []int
	Arm()

	// Sending reports whether a Rail without Fds has sends that need more polls.
	Sending() bool

	// Close frees the Rail, and the buffers of Packets that have not been reposted.
	Close()
}

// Packet is a packet that has arrived. Its bytes are valid until its ID is passed to Repost.
type Packet struct {
	Bytes []byte
	ID    int
}
