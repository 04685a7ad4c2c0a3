package packet

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// receiver is the receiving state of a Link. Its counts are of packets, and wrap.
type receiver struct {
	consumed  uint32 // Packets whose frames have all been delivered.
	reported  uint32 // Packets that have been acknowledged to the peer.
	mustAck   bool   // An acknowledgement is due at once.
	finCame   bool   // The peer waits for the acknowledgement of its last packet.
	malformed bool   // The peer has sent a malformed packet.

	arrived []receivedPacket // Indexed by the packet's number, modulo the length, which is a power of two.
	packets []Packet         // Scratch space for Rail.Poll.
	peeked  int              // The size in bytes of the frame that Peek returned.

	// A frame that continues in the next packet has this header, lacks missing bytes, and has partial so far.
	header  wire.Header
	missing int
	partial []byte
}

type receivedPacket struct {
	body []byte     // The part that is not yet delivered, or nil if the packet has not come.
	on   *railState // The rail whose buffer holds body, or nil if body is a copy.
	id   int        // The ID of that buffer.
	asks bool       // It asks for an acknowledgement.
}

func (l *Link) arrival(seq uint32) *receivedPacket { return &l.arrived[seq&uint32(len(l.arrived)-1)] }

// ready reports whether the next packet in order has arrived.
func (l *Link) ready() bool { return l.arrival(l.consumed).body != nil && !l.malformed }

// failMalformed ends a link whose peer has broken the packet protocol.
func (l *Link) failMalformed() { l.malformed, l.fault = true, errors.New("it sent a malformed packet") }

// parse decodes a packet's header. ahead is its number less that of the next to be consumed.
func (l *Link) parse(p []byte) (ahead int, asks bool, count uint32) {
	first := binary.LittleEndian.Uint32(p)
	return int(int32(first-l.consumed<<1) >> 1), first&1 != 0, binary.LittleEndian.Uint32(p[4:])
}

// receive stores a packet until its turn comes. If m is nil, the packet came over the side channel, and its
// bytes are valid only during the call.
func (l *Link) receive(m *railState, p Packet) {
	if !l.store(m, p) && m != nil {
		m.Repost(p.ID)
	}
}

// store reports whether it has kept the packet.
func (l *Link) store(m *railState, p Packet) bool {
	if len(p.Bytes) < headerSize { // It is a test.
		return false
	}
	ahead, asks, count := l.parse(p.Bytes)
	l.acknowledge(count)
	switch {
	case len(p.Bytes) == headerSize:
	case ahead >= MaxWindow:
		l.failMalformed()
	case ahead < 0: // It is a duplicate, sent again after a failure.
	default:
		a := l.placeFor(ahead)
		if a.body != nil { // So is this.
			break
		}
		*a = receivedPacket{p.Bytes[headerSize:], m, p.ID, asks}
		if m == nil {
			a.body = slices.Clone(a.body)
		}
		return true
	}
	return false
}

// placeFor returns the place of the packet that is so far ahead of the next.
func (l *Link) placeFor(ahead int) *receivedPacket {
	for ahead >= len(l.arrived) {
		old := l.arrived
		l.arrived = make([]receivedPacket, 2*len(old))
		for i := range uint32(len(old)) {
			*l.arrival(l.consumed + i) = old[(l.consumed+i)&uint32(len(old)-1)]
		}
	}
	return l.arrival(l.consumed + uint32(ahead))
}

// copyOut copies the undelivered packets out of the buffers of a Rail that is about to close.
func (l *Link) copyOut(m *railState) {
	for i := range l.arrived {
		if a := &l.arrived[i]; a.on == m {
			a.body, a.on = slices.Clone(a.body), nil
			m.Repost(a.id)
		}
	}
}

// deliver passes the frames of the next packets in order to s, until s asks to stop.
func (l *Link) deliver(s transport.Sink) {
	sys.RaceSync()
	for more := true; more && l.ready(); {
		a := l.arrival(l.consumed)
		if l.missing == 0 {
			if len(a.body) < wire.HeaderSize {
				l.failMalformed()
				return
			}
			l.header, l.missing = wire.ParseHeader(a.body)
			if l.missing > wire.MaxEager {
				l.failMalformed()
				return
			}
			a.body, l.partial = a.body[wire.HeaderSize:], l.partial[:0]
		}
		n := min(l.missing, len(a.body))
		payload := a.body[:n]
		a.body, l.missing = a.body[n:], l.missing-n
		if l.missing > 0 || len(l.partial) > 0 {
			l.partial = append(l.partial, payload...)
			payload = l.partial
		}
		if l.missing == 0 {
			l.finCame = l.finCame || l.header.Kind == wire.Fin
			more = s.Frame(l.header, payload)
		}
		if len(a.body) == 0 {
			l.consume(a)
		}
	}
}

func (l *Link) consume(a *receivedPacket) {
	if a.on != nil {
		a.on.Repost(a.id)
	}
	l.mustAck = l.mustAck || a.asks || l.finCame
	*a = receivedPacket{}
	l.consumed++
}

// peekPolls is how often Peek polls the rails when it waits. That takes about a microsecond.
const peekPolls = 8

// Peek implements transport.Peeker, for a frame that lies in one packet.
func (l *Link) Peek(wait bool) (wire.Header, []byte) {
	for i := 0; wait && i < peekPolls && !l.ready() && !l.moverHasCompletions(); i++ {
		l.pollRails()
	}
	body := l.arrival(l.consumed).body
	if len(body) < wire.HeaderSize || l.missing > 0 || l.malformed {
		return wire.Header{}, nil
	}
	h, n := wire.ParseHeader(body)
	if n > len(body)-wire.HeaderSize {
		return wire.Header{}, nil
	}
	sys.RaceSync()
	l.peeked = wire.HeaderSize + n
	return h, body[wire.HeaderSize:l.peeked]
}

func (l *Link) moverHasCompletions() bool { return l.Mover != nil && l.Mover.HasCompletions() }

// Skip implements transport.Peeker.
func (l *Link) Skip() {
	a := l.arrival(l.consumed)
	a.body = a.body[l.peeked:]
	if len(a.body) == 0 {
		l.consume(a)
		if l.unsent() {
			l.transmit()
		}
	}
}

// PrefetchReply implements transport.Peeker. There is nothing to prepare.
func (*Link) PrefetchReply() {}

// Slots implements transport.Peeker. Packets have none.
func (*Link) Slots() ([]mem.Slot, uint32) { return nil, 0 }

// SkipSlots implements transport.Peeker.
func (*Link) SkipSlots(int) {}
