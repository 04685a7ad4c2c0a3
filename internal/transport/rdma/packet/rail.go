// Package packet makes an ordered transport.Link from one or more rails: devices that carry packets in any order.
//
// It packs frames into numbered packets, and keeps each packet until the peer has consumed it. The numbers
// restore the order. The peer's count of consumed packets acknowledges them, and says what to send again when
// a rail fails. The handshake's TCP connection stays open as a side channel. It finds a dead peer, reports a
// failed rail, sets one up again, and can carry the packets when no rail is left.
//
// rail.go has the interfaces that a transport implements. port_linux.go and block_linux.go have what the links of
// a node share: its devices, and the memory that packets are sent from. link_linux.go manages a link's rails, and
// revive_linux.go takes failed ones up again. send_linux.go and receive_linux.go move the packets, window_linux.go
// says how many may be on their way, side_linux.go has the side channel, and sleep_linux.go arms the link.
package packet

import (
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// PacketSize is the largest packet.
	PacketSize = 8 << 10

	// A packet starts with two words. The first is twice its number, plus 1 if it asks for an acknowledgement. The
	// second counts the peer's packets that its sender has consumed. Frames follow. A packet with no frames is
	// a bare acknowledgement, which takes no number. One that is shorter still is a test, and is dropped.
	headerSize = 8
	maxBody    = PacketSize - headerSize
	maxData    = maxBody - wire.HeaderSize

	// MaxWindow is the most packets of a link that are unconsumed.
	MaxWindow = 512

	// MinWindow is the least that Link.LimitWindow leaves.
	MinWindow = 4

	// MaxRails is the most Rails of a link, and MaxDevices the most Devices of a Port.
	MaxRails   = 8
	MaxDevices = 40
)

// Device is what the rails of one node share on one device. It is safe for concurrent use, and its methods may
// still be called just after it has been detached.
type Device interface {
	// Register lets the device read and write memory, until release is called. That can be just after Detach.
	Register(memory []byte) (key Key, release func(), err error)

	// Poll hands the device's completions to their rails, and calls the Wakers of those. It may do nothing
	// while another goroutine is doing so.
	Poll()

	// Active reports whether there have been completions since its last call.
	Active() bool

	// Fd returns a descriptor that becomes readable at the first completion after Arm, or -1. Arm also polls, and
	// leaves no earlier completion behind. TakeEvents reports whether Fd was readable, and makes it cease to be.
	Fd() int
	Arm()
	TakeEvents() bool
}

// Key is what a Device needs to be told of registered memory, such as an lkey.
type Key uintptr

// Ticket names a send for Rail.Busy. The zero value is never busy.
type Ticket uint64

// Rail is one reliable path for packets. No method blocks, and they are called one at a time.
type Rail interface {
	// Name names the device, and how it is set up.
	Name() string

	// Slot is the Attachment.Slot of the rail's Device.
	Slot() int

	// Rate is the rail's speed in Gb/s, or 0 if that is not known.
	Rate() int

	// Send queues a packet that lies in memory with that key, and returns false if there is no room. With again set,
	// the peer may have the packet already, so its acknowledgement does not show that the device has read it.
	Send(packet []byte, key Key, again bool) (Ticket, bool)

	// Busy reports whether the device may still read a packet. The link reuses its memory when the peer has
	// consumed it and it is not busy.
	Busy(Ticket) bool

	// Flush posts what Send has queued to the device.
	Flush()

	// Poll appends the packets that have arrived. An error is final.
	Poll(into []Packet) ([]Packet, error)

	// Repost gives back the buffer of the Packet with this ID. The link does so for each before Close.
	Repost(id int)

	// Rest follows the last Repost before the link sleeps, so that the rail keeps no buffers that others need.
	Rest()

	// Fault returns the error that Poll would, if one is known. The link asks after it has sent, since a call
	// that fails may wake no sleeper.
	Fault() error

	// Polled reports whether the rail's Device has no descriptor. It then cannot wake a sleeper, and moves data only
	// while both sides poll it. Sending reports whether such a rail has sends that need more polls.
	Polled() bool
	Sending() bool

	// Close frees the Rail. If the device may go on reading packets, it calls Link.KeepMemory first.
	Close()
}

// Packet is a packet that has arrived. Its bytes are valid until its ID is passed to Repost.
type Packet struct {
	Bytes []byte
	ID    int
}

// Fencer is a Rail whose Send can give a zero Ticket for a packet that the device has yet to read. Only the
// peer's word then says that it has, and that is not enough to give the memory to another link.
type Fencer interface {
	// Fence is Send and Flush for a test packet, whose Ticket is busy until the device has read all before it.
	Fence(test []byte, key Key) (Ticket, bool)
}

// EventReader is a Rail whose device has events, which may say why the peer has left.
type EventReader interface {
	// ReadEvents has the next Poll know of every event and every packet so far.
	ReadEvents()
}

// Reopener is a Rail that can be taken up again after it has failed.
type Reopener interface {
	// Reopen follows Close, and returns the rail's successor. It may be called many times.
	Reopen() (Candidate, error)
}

// Candidate is a Rail that is being set up on a link that is in use.
type Candidate interface {
	Rail

	// Token describes this end to the peer, whose Connect takes it. It has at most MaxToken bytes.
	Token() []byte
	Connect(token []byte) error

	// Test sends a packet of PacketSize, which the peer's Poll does not return. Tested reports whether a Poll has
	// found that it has arrived. If it cannot arrive, Poll fails in the end.
	Test(packet []byte, key Key)
	Tested() bool

	// Adopt says that the link begins to use the rail.
	Adopt()
}

// MaxToken is the largest token of a Candidate.
const MaxToken = 1 << 10
