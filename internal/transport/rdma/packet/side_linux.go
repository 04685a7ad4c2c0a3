package packet

import (
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// The kinds of frame on the side channel.
const (
	sidePacket wire.Kind = iota + 1 // The payload is a packet.
	railFailed                      // The rail with index A has failed in epoch B. The payload says why.
	asleep                          // The sender has consumed A packets, and wants a wakeUp for the next.
	wakeUp                          // The sender has sealed A packets. The first that is unconsumed takes its rail B.

	// These have A and B as railFailed has. The payload of the first two is a Candidate's token.
	railOffer
	railAnswer
	railReady
)

// maxReason bounds the text of a railFailed frame.
const maxReason = 300

// sideFrame is a frame that waits for room on the side channel. At most one of each kind waits, or of those
// about rails, one for each Rail.
type sideFrame struct {
	wire.Header
	text []byte
}

// queueSide sends a frame on the side channel when there is room. It replaces one like it that waits.
func (l *Link) queueSide(h wire.Header, text []byte) {
	for i, n := range l.sideQueue {
		if n.Kind == h.Kind && (h.Kind == asleep || h.Kind == wakeUp || h.A == n.A) {
			l.sideQueue[i] = sideFrame{h, text}
			return
		}
	}
	l.sideQueue = append(l.sideQueue, sideFrame{h, text})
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
	l.sideDue.Store(false)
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
			if e, ok := m.Rail.(EventReader); ok {
				e.ReadEvents()
			}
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
	case (h.Kind == railFailed || h.Kind >= railOffer) && h.A < uint64(len(l.rails)) && len(payload) <= MaxToken:
		l.onRailFrame(l.rails[h.A], h, payload)
	case h.Kind == asleep:
		l.acknowledge(uint32(h.A))
		l.peerAsleep, l.stall.peerAlive = true, true
		if uint32(h.A) != l.sealed {
			l.wakePeer()
		}
	case h.Kind == wakeUp:
		l.expected, l.sleepAnnounced, l.stall.peerAlive = uint32(h.A), false, true
		l.stall.suspect = h.B
	default:
		l.failMalformed()
	}
	return true
}

func (*sideSink) Room(uint64, uint64, int) [][]byte { return nil }

func (*sideSink) Filled(uint64, int) bool { return true }
