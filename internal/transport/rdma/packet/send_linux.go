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

// sender is the sending state of a Link. Its counts are of packets, and wrap: freed <= acked <= sent <= sealed.
type sender struct {
	freed  uint32 // Packets whose buffers are free again.
	acked  uint32 // Packets that the peer has consumed.
	sent   uint32 // Packets that have been given to a Rail at least once.
	sealed uint32 // Packets that are complete.
	asked  uint32 // The latest packet that asks for an acknowledgement is the last of this many.
	filled int    // Bytes in the packet that is being built, or 0 if none has been begun.

	slots     []slot // Indexed by the packet's number, modulo the length, which is a power of two.
	lostSlots int    // Packets that must be sent again after a rail failed.
	queued    int    // Packets that wait for Rail.Flush.
	turn      int    // Counts full packets, to stripe them over the rails.
	final     bool   // Fin has been posted.

	// rest is the end of the last frame, if the window had no room for it. It lies in restSpace.
	rest, restSpace []byte

	acks    [ackSlots]slot // These are for bare acknowledgements.
	nextAck int
}

// slot describes a packet.
type slot struct {
	buffer
	size   int
	on     *railState // The rail that was last given the packet, or nil.
	ticket Ticket
	asks   bool // The packet asks for an acknowledgement.
	lost   bool // Its rail has failed, so it must be sent again.
}

func (l *Link) slot(seq uint32) *slot { return &l.slots[seq&uint32(len(l.slots)-1)] }

func (s *slot) busy() bool { return s.ticket != 0 && s.on.failed == nil && s.on.Busy(s.ticket) }

// Post implements transport.Link.
func (l *Link) Post(h wire.Header, payload []byte) transport.PostResult {
	sys.RaceSync()
	size := wire.HeaderSize + len(payload)
	if size < l.bodySize && h.Kind != wire.Fin && l.canSendAtOnce() {
		return l.postAlone(h, payload)
	}
	if l.filled+size > len(l.slot(l.sealed).bytes) {
		l.seal()
	}
	if l.filled == 0 {
		if !l.makeRoom(size) {
			l.needs = size
			l.transmit()
			return transport.NoRoom
		}
		l.begin()
	}
	wire.AppendHeader(l.slot(l.sealed).bytes[:l.filled], h, len(payload))
	l.filled += wire.HeaderSize
	if rest := l.pack(payload); len(rest) > 0 {
		l.restSpace = append(l.restSpace[:0], rest...)
		l.rest = l.restSpace
	}
	l.final = l.final || h.Kind == wire.Fin
	switch streaming := h.Kind == wire.Data && l.filled == PacketSize; {
	case streaming && l.sealed-l.sent < postBatch-1:
		l.seal()
	case streaming || l.sealed-l.acked < l.shareFrom || l.final || len(l.rest) > 0:
		l.seal()
		l.transmit()
	}
	if l.drained() {
		return transport.Sent
	}
	return transport.Buffered
}

// makeRoom reports whether a frame of that size can be begun. It looks for acknowledgements and slabs as needed.
func (l *Link) makeRoom(size int) bool {
	if l.sealed-l.acked >= l.shareFrom || !l.hasRoom(size) {
		l.pollRails()
		l.packRest()
	}
	outgrown := len(l.slabs) == 0 && (size > l.bodySize || l.asksOften || l.sealed-l.acked >= l.shareFrom)
	if outgrown || !l.hasRoom(size) {
		l.widen()
	}
	return l.hasRoom(size)
}

// begin starts a packet, for which there is room.
func (l *Link) begin() {
	if int(l.sealed-l.freed) == len(l.slots) {
		old := l.slots
		l.slots = make([]slot, 2*len(old))
		for seq := l.freed; seq != l.sealed; seq++ {
			*l.slot(seq) = old[seq&uint32(len(old)-1)]
		}
	}
	last := len(l.free) - 1
	*l.slot(l.sealed) = slot{buffer: l.free[last]}
	l.free, l.filled = l.free[:last], headerSize
}

// pack adds bytes to the packet that is being built, and to further ones. It returns those that found no room.
func (l *Link) pack(p []byte) (rest []byte) {
	for {
		space := l.slot(l.sealed).bytes[l.filled:]
		n := min(len(p), len(space))
		mem.Copy(space, p[:n])
		l.filled, p = l.filled+n, p[n:]
		if len(p) == 0 {
			return nil
		}
		l.seal()
		if l.room() == 0 {
			return p
		}
		l.begin()
	}
}

// packRest goes on with a frame that had too little room.
func (l *Link) packRest() {
	if len(l.rest) > 0 && l.room() > 0 {
		l.begin()
		l.rest = l.pack(l.rest)
		l.seal()
	}
}

// canSendAtOnce reports whether postAlone may be used. A rail that is not Polled needs no wake-ups.
func (l *Link) canSendAtOnce() bool {
	whole := len(l.live) > 0 && l.lostSlots == 0 && !l.polled && l.fault == nil && !l.final && !l.asksOften
	return whole && l.filled == 0 && l.sent == l.sealed && l.sealed-l.freed < l.shareFrom && len(l.rest) == 0
}

// postAlone is the fast path of Post. It sends one frame in a packet of its own, on the first rail.
func (l *Link) postAlone(h wire.Header, payload []byte) transport.PostResult {
	l.begin()
	s, m := l.slot(l.sealed), l.live[0]
	wire.AppendHeader(s.bytes[:headerSize], h, len(payload))
	mem.Copy(s.bytes[headerSize+wire.HeaderSize:], payload)
	l.filled += wire.HeaderSize + len(payload)
	l.seal()
	if l.emit(s, l.sent, false) {
		l.sent, l.queued = l.sent+1, 0
		m.Flush()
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
		s := l.slot(l.sealed)
		s.size, s.asks = l.filled, l.asksNext()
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
	return l.filled == 0 && l.sent == l.sealed && len(l.rest) == 0 && l.lostSlots == 0 && l.fault == nil &&
		!l.sideBuffered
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
	return l.lostSlots > 0 || l.mustAck || l.sideBuffered || len(l.sideQueue) > 0
}

// transmit gives the rails all that they will take: lost packets, then new ones, then an acknowledgement.
func (l *Link) transmit() {
	before := l.sent
	l.packRest()
	for seq := l.acked; l.lostSlots > 0 && seq != l.sent; seq++ {
		if s := l.slot(seq); s.lost && l.emit(s, seq, true) {
			s.lost = false
			l.lostSlots--
		}
	}
	for l.sent != l.sealed && l.emit(l.slot(l.sent), l.sent, false) {
		l.sent++
	}
	if s := &l.acks[l.nextAck]; l.mustAck && !s.busy() && l.emit(s, 0, true) {
		l.nextAck = (l.nextAck + 1) % ackSlots
	}
	if l.queued > 0 {
		for _, m := range l.live {
			m.Flush()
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

// emit gives a packet to a Rail, or to the side channel if none is left. Full packets are striped over the
// rails, and all others use the first.
func (l *Link) emit(s *slot, seq uint32, again bool) bool {
	p, header := s.bytes[:s.size], uint64(seq<<1)|uint64(l.consumed)<<32
	if s.asks {
		header |= 1
	}
	binary.LittleEndian.PutUint64(p, header)
	switch {
	case len(l.live) > 0:
		m := l.live[0]
		if len(p) == PacketSize {
			m = l.live[l.turn/postBatch%len(l.live)]
		}
		ticket, taken := m.Send(p, s.block.Key(m.slot), again)
		if !taken {
			return false
		}
		s.on, s.ticket = m, ticket
		m.unfenced = m.unfenced || s.block != l.own
		l.queued++
		l.turn += len(p) / PacketSize
	case l.mayUseTCP && l.postSide(wire.Header{Kind: sidePacket}, p):
		s.on, s.ticket = nil, 0
	default:
		return false
	}
	l.reported, l.mustAck = l.consumed, false
	return true
}

// markLost marks the unacknowledged packets of a failed Rail to be sent again, with a new acknowledgement.
func (l *Link) markLost(m *railState) {
	for seq := l.acked; seq != l.sent; seq++ {
		if s := l.slot(seq); s.on == m && !s.lost {
			s.lost = true
			l.lostSlots++
		}
	}
	l.mustAck = true
}

// acknowledge handles the peer's count of consumed packets, which may be out of date.
func (l *Link) acknowledge(count uint32) {
	if int32(count-l.acked) > int32(l.sent-l.acked) {
		l.failMalformed()
		return
	}
	for ; int32(count-l.acked) > 0; l.acked++ {
		if s := l.slot(l.acked); s.lost {
			s.lost = false
			l.lostSlots--
		}
	}
	l.reclaim()
	l.timeRoundTrip()
}
