package packet

import (
	"encoding/binary"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// postBatch full packets are handed to the devices in one call each.
const postBatch = 4

// sender is the packets that this side has made. Counts wrap, and those below are in order.
type sender struct {
	acked  uint32 // consumed by the peer
	sent   uint32 // given to a Rail, unless lost
	sealed uint32 // complete
	filled int    // bytes in the next, or 0 if it has not been begun

	slots   [Slots]slot
	lost    int // slots that are
	queued  int // packets that wait for Flush
	turn    int // of the Rails, at full packets
	ackSlot int
	final   bool // the last frame has been posted

	narrow      bool // the window is, until so many packets are consumed
	narrowUntil uint32
}

type slot struct {
	on   *member // nil unless a Rail has had it
	size int
	lost bool // with its Rail
}

func (l *Link) packet(seq uint32) []byte { return l.Memory[seq%window*PacketSize:][:PacketSize] }

func (l *Link) busy(i int) bool {
	on := l.slots[i].on
	return on != nil && on.failed == nil && on.Busy(i)
}

// hasRoom reports whether n more packets can be begun.
func (l *Link) hasRoom(n int) bool {
	l.narrow = l.narrow && int32(l.acked-l.narrowUntil) < 0
	if int(l.sealed-l.acked)+n > window || l.narrow && int(l.sealed-l.acked)+n > narrowWindow {
		return false
	}
	for i := range uint32(n) {
		if l.busy(int((l.sealed + i) % window)) {
			return false
		}
	}
	return true
}

// Post implements transport.Link. While much is unconsumed, small frames share a packet.
func (l *Link) Post(h wire.Header, payload []byte) transport.PostResult {
	sys.RaceSync()
	size := wire.HeaderSize + len(payload)
	if size < maxBody && h.Kind != wire.Fin && l.unhindered() {
		return l.postAlone(h, payload)
	}
	if l.filled+size > PacketSize {
		l.seal()
	}
	if l.filled == 0 {
		l.needs = (size + maxBody - 1) / maxBody
		if l.sealed-l.acked >= window/2 || !l.hasRoom(l.needs) {
			l.gather()
			if !l.hasRoom(l.needs) { // whoever only sends has not seen the peer's count
				l.transmit()
				return transport.NoRoom
			}
		}
		l.filled = headerSize
	}
	p := l.packet(l.sealed)
	wire.AppendHeader(p[:l.filled], h, len(payload))
	for l.filled += wire.HeaderSize; ; p, l.filled = l.packet(l.sealed), headerSize {
		n := min(len(payload), PacketSize-l.filled)
		mem.Copy(p[l.filled:], payload[:n])
		l.filled, payload = l.filled+n, payload[n:]
		if len(payload) == 0 {
			break
		}
		l.seal()
	}
	l.final = l.final || h.Kind == wire.Fin
	switch streaming := h.Kind == wire.Data && l.filled == PacketSize; {
	case streaming && l.sealed-l.sent < postBatch-1:
		l.seal()
	case streaming || l.sealed-l.acked < window/2 || l.final:
		l.seal()
		l.transmit()
	}
	if l.drained() {
		return transport.Sent
	}
	return transport.Buffered
}

// unhindered reports whether a packet can go at once. While no Rail has failed, no slot is
// busy or lost, and one with Fds needs neither polls nor bells.
func (l *Link) unhindered() bool {
	whole := len(l.live) > 0 && len(l.live) == len(l.rails) && !l.polled && l.fault == nil
	return whole && l.filled == 0 && l.sent == l.sealed && l.sealed-l.acked < window/2 && !l.final
}

// postAlone is the short way of Post.
func (l *Link) postAlone(h wire.Header, payload []byte) transport.PostResult {
	i, m := int(l.sealed%window), l.live[0]
	p := l.packet(l.sealed)[:headerSize+wire.HeaderSize+len(payload)]
	wire.AppendHeader(p[:headerSize], h, len(payload))
	mem.Copy(p[headerSize+wire.HeaderSize:], payload)
	l.slots[i] = slot{size: len(p)}
	l.sealed++
	if l.emit(i, l.sent, p, false) {
		l.sent, l.queued = l.sent+1, 0
		m.Flush(false)
		if m.Fault() == nil {
			return transport.Sent
		}
	}
	l.transmit()
	return transport.Buffered
}

func (l *Link) seal() {
	if l.filled != 0 {
		l.slots[l.sealed%window] = slot{size: l.filled}
		l.sealed, l.filled = l.sealed+1, 0
	}
}

// drained reports whether the link's owner need do no more. A device drops what it has
// when the link closes, so after the last frame that is when the peer has all.
func (l *Link) drained() bool {
	return l.filled == 0 && l.sent == l.sealed && l.lost == 0 && l.fault == nil && (!l.final || l.acked == l.sealed) && !l.sideHeld && (!l.polled || !l.sending())
}

func (l *Link) sending() bool {
	for _, m := range l.live {
		if m.Sending() {
			return true
		}
	}
	return false
}

// Push implements transport.Link.
func (l *Link) Push() transport.PushResult {
	before := l.sent
	l.seal()
	l.transmit()
	return transport.PushResult{Moved: l.sent != before, Drained: l.drained()}
}

// Reclaim implements transport.Link. Nothing is ever lent.
func (*Link) Reclaim() {}

func (l *Link) unsent() bool { return l.lost > 0 || l.ackDue() || l.sideHeld || len(l.notices) > 0 }

func (l *Link) ackDue() bool { return l.consumed-l.reported >= ackEvery || l.mustAck }

// transmit gives the Rails all that they take.
func (l *Link) transmit() {
	before := l.sent
	for seq := l.acked; l.lost > 0 && seq != l.sent; seq++ {
		if s := &l.slots[seq%window]; s.lost && l.emit(int(seq%window), seq, l.packet(seq)[:s.size], true) {
			s.lost = false
			l.lost--
		}
	}
	for l.sent != l.sealed && l.emit(int(l.sent%window), l.sent, l.packet(l.sent)[:l.slots[l.sent%window].size], false) {
		l.sent++
	}
	if i := window + l.ackSlot; l.ackDue() && !l.busy(i) {
		l.repost()
		if l.emit(i, 0, l.Memory[window*PacketSize+l.ackSlot*headerSize:][:headerSize], true) {
			l.ackSlot = (l.ackSlot + 1) % ackSlots
		}
	}
	if l.queued > 0 {
		for _, m := range l.live {
			m.Flush(false)
		}
		l.queued = 0
	}
	for _, m := range l.live {
		if err := m.Fault(); err != nil {
			l.fail(m, err)
			l.transmit()
			break
		}
	}
	if l.peerAsleep && l.sent != before {
		l.ring()
	}
	if l.sideHeld || len(l.notices) > 0 {
		l.pushSide()
	}
}

// emit gives a packet to a Rail. Full ones take turns, and the rest keep to the first.
func (l *Link) emit(i int, seq uint32, p []byte, again bool) bool {
	binary.LittleEndian.PutUint64(p, (uint64(seq)|uint64(l.reposted)<<32)^l.Mask)
	var m *member
	switch {
	case len(l.live) > 0:
		m = l.live[0]
		if len(p) == PacketSize {
			l.turn++
			m = l.live[l.turn/postBatch%len(l.live)]
		}
		if !m.Send(i, p, again) {
			return false
		}
		l.queued++
	case !l.mayUseTCP || !l.postSide(wire.Header{Kind: sidePacket}, p):
		return false
	}
	l.slots[i].on, l.reported = m, l.reposted
	l.mustAck = l.mustAck && l.reposted != l.consumed
	return true
}

// lose marks what a failed Rail has had, and has the count sent again too.
func (l *Link) lose(m *member) {
	for seq := l.acked; seq != l.sent; seq++ {
		if s := &l.slots[seq%window]; s.on == m && !s.lost {
			s.lost = true
			l.lost++
		}
	}
	l.mustAck, l.narrow, l.narrowUntil = true, true, l.sealed+window
}

// acknowledge takes the peer's count, which may be an old one.
func (l *Link) acknowledge(count uint32) {
	if int32(count-l.acked) > int32(l.sent-l.acked) {
		l.refuse()
		return
	}
	for ; int32(count-l.acked) > 0; l.acked++ {
		if s := &l.slots[l.acked%window]; s.lost {
			s.lost = false
			l.lost--
		}
	}
}
