package packet

import (
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// The kinds of frame on the side channel.
const (
	sidePacket wire.Kind = iota + 1 // The payload is a packet.
	railFailed                      // The rail with index A has failed. The payload says why.
	asleep                          // The sender has consumed A packets, and wants a wakeUp for the next.
	wakeUp                          // The sender has sealed A packets.
)

// maxReason bounds the text of a railFailed frame.
const maxReason = 300

// sideFrame is a frame that waits for room on the side channel. At most one railFailed waits for each Rail,
// and one each of asleep and wakeUp.
type sideFrame struct {
	wire.Header
	text []byte
}

// queueSide sends a frame on the side channel when there is room. An asleep or a wakeUp replaces one that waits.
func (l *Link) queueSide(h wire.Header, text []byte) {
	for i, n := range l.sideQueue {
		if n.Kind == h.Kind && h.Kind != railFailed {
			l.sideQueue[i].Header = h
			return
		}
	}
	l.sideQueue = append(l.sideQueue, sideFrame{h, text[:min(len(text), maxReason)]})
	l.pushSide()
}

func (l *Link) postSide(h wire.Header, payload []byte) bool {
	r := l.side.Post(h, payload)
	l.sideBuffered = l.sideBuffered || r != transport.Sent
	return r != transport.NoRoom
}

func (l *Link) pushSide() {
	if l.sideBuffered {
		l.sideBuffered = !l.side.Push().Drained
	}
	for len(l.sideQueue) > 0 && l.postSide(l.sideQueue[0].Header, l.sideQueue[0].text) {
		l.sideQueue = l.sideQueue[:copy(l.sideQueue, l.sideQueue[1:])]
	}
	if l.sideBuffered {
		l.sideBuffered = !l.side.Push().Drained
	}
}

func (l *Link) pollSide() bool {
	l.sinceSide = 0
	if l.sideFault != nil {
		return false
	}
	found, err := l.side.Poll((*sideSink)(l))
	l.sideFault = err
	if found {
		l.sinceSide = sideEvery // There may be more, so poll it again next time.
	}
	if err != nil {
		for _, m := range l.live {
			m.Arm() // Arm reads the device's events, which may say why the peer has left.
		}
	}
	return found
}

// sideSink is a Link in its role as the Sink of its side channel.
type sideSink Link

func (s *sideSink) Frame(h wire.Header, payload []byte) bool {
	switch l := (*Link)(s); {
	case h.Kind == sidePacket && l.mayUseTCP && len(payload) <= PacketSize:
		l.receive(nil, Packet{Bytes: payload})
	case h.Kind == railFailed && h.A < uint64(len(l.rails)):
		l.pollRails() // Keep the packets that the rail has already received.
		l.fail(l.rails[h.A], wire.OnPeer(string(payload[:min(len(payload), maxReason)])))
	case h.Kind == asleep:
		l.acknowledge(uint32(h.A))
		l.peerAsleep, l.stall.peerAlive = true, true
		if uint32(h.A) != l.sealed {
			l.wakePeer()
		}
	case h.Kind == wakeUp:
		l.expected, l.sleepAnnounced, l.stall.peerAlive = uint32(h.A), false, true
	default:
		l.failMalformed()
	}
	return true
}

func (*sideSink) Room(uint64, uint64, int) [][]byte { return nil }

func (*sideSink) Filled(uint64, int) bool { return true }
