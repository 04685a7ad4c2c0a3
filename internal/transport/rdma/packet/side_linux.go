package packet

import (
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// The frames of the TCP connection.
const (
	sidePacket wire.Kind = iota + 1 // The payload is a packet.
	railFailed                      // A: a Rail's index. The payload says why.
	asleep                          // A: packets consumed. The sender wants a bell for the next.
	bell                            // A: packets made.
)

const maxReason = 300

// notice is one of those that waits for room. There is at most one for each Rail, and
// one each of asleep and bell.
type notice struct {
	wire.Header
	text []byte
}

func (l *Link) notify(h wire.Header, text []byte) {
	for i, n := range l.notices {
		if n.Kind == h.Kind && h.Kind != railFailed {
			l.notices[i].Header = h
			return
		}
	}
	l.notices = append(l.notices, notice{h, text[:min(len(text), maxReason)]})
	l.pushSide()
}

func (l *Link) postSide(h wire.Header, payload []byte) bool {
	r := l.side.Post(h, payload)
	l.sideHeld = l.sideHeld || r != transport.Sent
	return r != transport.NoRoom
}

func (l *Link) pushSide() {
	if l.sideHeld {
		l.sideHeld = !l.side.Push().Drained
	}
	for len(l.notices) > 0 && l.postSide(l.notices[0].Header, l.notices[0].text) {
		l.notices = l.notices[:copy(l.notices, l.notices[1:])]
	}
	if l.sideHeld {
		l.sideHeld = !l.side.Push().Drained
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
		l.sinceSide = sideEvery // there may be more
	}
	if err != nil {
		for _, m := range l.live {
			m.Arm() // the peer may have left because of something that a device can tell
		}
	}
	return found
}

// sideSink is a Link as the Sink of its TCP connection.
type sideSink Link

func (s *sideSink) Frame(h wire.Header, payload []byte) bool {
	switch l := (*Link)(s); {
	case h.Kind == sidePacket && l.mayUseTCP && len(payload) <= PacketSize:
		l.arrive(nil, Packet{Bytes: payload})
	case h.Kind == railFailed && h.A < uint64(len(l.rails)):
		l.gather() // what has come is not lost with it
		l.fail(l.rails[h.A], wire.OnPeer(string(payload[:min(len(payload), maxReason)])))
	case h.Kind == asleep:
		l.acknowledge(uint32(h.A))
		l.peerAsleep, l.stall.peerRuns = true, true
		if uint32(h.A) != l.sealed {
			l.ring()
		}
	case h.Kind == bell:
		l.expected, l.told, l.stall.peerRuns = uint32(h.A), false, true
	default:
		l.refuse()
	}
	return true
}

func (*sideSink) Room(uint64, uint64, int) [][]byte { return nil }

func (*sideSink) Filled(uint64, int) bool { return true }
