package packet

import (
	"encoding/binary"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// postBatch is how many full packets are posted to a device in one call.
const postBatch = 4

// sender is the sending state of a Link. Its counts are of packets, and wrap: acked <= sent <= sealed.
type sender struct {
	acked  uint32 // Packets that the peer has consumed.
	sent   uint32 // Packets that have been given to a Rail at least once.
	sealed uint32 // Packets that are complete.
	filled int    // Bytes in the packet that is being built, or 0 if none has been begun.

	slots     [Slots]slot
	lostSlots int  // Packets that must be sent again after a rail failed.
	queued    int  // Packets that wait for Rail.Flush.
	turn      int  // Counts full packets, to stripe them over the rails.
	ackSlot   int  // The slot for the next bare acknowledgement, counted from window.
	final     bool // Fin has been posted.

	narrow      bool // The window is narrowWindow, until acked reaches narrowUntil.
	narrowUntil uint32
}

// slot describes the packet in one part of Link.Memory.
type slot struct {
	on   *railState // The rail that was last given the packet, or nil.
	size int
	lost bool // That rail has failed, so the packet must be sent again.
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

// Post implements transport.Link. While half of the window or more is unconsumed, small frames share a packet.
func (l *Link) Post(h wire.Header, payload []byte) transport.PostResult {
	sys.RaceSync()
	size := wire.HeaderSize + len(payload)
	if size < maxBody && h.Kind != wire.Fin && l.canSendAtOnce() {
		return l.postAlone(h, payload)
	}
	if l.filled+size > PacketSize {
		l.seal()
	}
	if l.filled == 0 {
		l.needs = (size + maxBody - 1) / maxBody
		if l.sealed-l.acked >= window/2 || !l.hasRoom(l.needs) {
			l.pollRails()
			if !l.hasRoom(l.needs) { // The poll has brought no acknowledgement that makes room.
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

// canSendAtOnce reports whether postAlone may be used. While no Rail has failed, no slot is busy or lost, and
// a Rail with Fds needs neither polls nor wake-ups.
func (l *Link) canSendAtOnce() bool {
	whole := len(l.live) > 0 && len(l.live) == len(l.rails) && !l.polled && l.fault == nil
	return whole && l.filled == 0 && l.sent == l.sealed && l.sealed-l.acked < window/2 && !l.final
}

// postAlone is the fast path of Post. It sends one frame in a packet of its own, on the first rail.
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

// seal completes the packet that is being built, if there is one.
func (l *Link) seal() {
	if l.filled != 0 {
		l.slots[l.sealed%window] = slot{size: l.filled}
		l.sealed, l.filled = l.sealed+1, 0
	}
}

// drained reports whether the posted frames need no more calls of Push. A device drops its queued sends when
// the link closes, so after Fin that is only when the peer has consumed every packet.
func (l *Link) drained() bool {
	return l.handedOver() && (!l.final || l.acked == l.sealed) && (!l.polled || !l.sending())
}

// handedOver reports whether every posted frame has been given to a rail.
func (l *Link) handedOver() bool {
	return l.filled == 0 && l.sent == l.sealed && l.lostSlots == 0 && l.fault == nil && !l.sideBuffered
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
	return transport.PushResult{Moved: l.sent != before, Drained: l.drained(), HandedOver: l.handedOver()}
}

// Reclaim implements transport.Link. It has nothing to do, since Post always copies the payload.
func (*Link) Reclaim() {}

func (l *Link) unsent() bool {
	return l.lostSlots > 0 || l.ackDue() || l.sideBuffered || len(l.sideQueue) > 0
}

func (l *Link) ackDue() bool { return l.consumed-l.reported >= ackEvery || l.mustAck }

// transmit gives the rails all that they will take: lost packets, then new ones, then an acknowledgement.
func (l *Link) transmit() {
	before := l.sent
	for seq := l.acked; l.lostSlots > 0 && seq != l.sent; seq++ {
		if s := &l.slots[seq%window]; s.lost && l.emit(int(seq%window), seq, l.packet(seq)[:s.size], true) {
			s.lost = false
			l.lostSlots--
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
		l.wakePeer()
	}
	if l.sideBuffered || len(l.sideQueue) > 0 {
		l.pushSide()
	}
}

// emit gives the packet in slot i to a Rail, or to the side channel if none is left. Full packets are striped
// over the rails, and all others use the first.
func (l *Link) emit(i int, seq uint32, p []byte, again bool) bool {
	binary.LittleEndian.PutUint64(p, (uint64(seq)|uint64(l.reposted)<<32)^l.Mask)
	var m *railState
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

// markLost marks the unacknowledged packets of a failed Rail to be sent again, with a new acknowledgement.
func (l *Link) markLost(m *railState) {
	for seq := l.acked; seq != l.sent; seq++ {
		if s := &l.slots[seq%window]; s.on == m && !s.lost {
			s.lost = true
			l.lostSlots++
		}
	}
	l.mustAck, l.narrow, l.narrowUntil = true, true, l.sealed+window
}

// acknowledge handles the peer's count of consumed packets, which may be out of date.
func (l *Link) acknowledge(count uint32) {
	if int32(count-l.acked) > int32(l.sent-l.acked) {
		l.failMalformed()
		return
	}
	for ; int32(count-l.acked) > 0; l.acked++ {
		if s := &l.slots[l.acked%window]; s.lost {
			s.lost = false
			l.lostSlots--
		}
	}
}
