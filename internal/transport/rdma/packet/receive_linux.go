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

// receiver is the packets that have come. The counts wrap.
type receiver struct {
	consumed uint32
	reposted uint32 // whose buffers the devices have again, so that the peer may be told
	reported uint32 // as the peer has been told
	mustAck  bool
	garbled  bool

	arrived [window]arrival // by number
	packets []Packet
	peeked  int // bytes

	// The frame that goes on in the next packet has this header, and these bytes so far.
	header  wire.Header
	missing int
	partial []byte
}

type arrival struct {
	body []byte  // what is left of it; nil if it has not come
	on   *member // nil if body is a copy
	id   int
}

func (l *Link) ready() bool { return l.arrived[l.consumed%window].body != nil && !l.garbled }

// refuse ends a link whose peer has sent nonsense.
func (l *Link) refuse() { l.garbled, l.fault = true, errors.New("it sent a malformed packet") }

// parse reads a packet's header, unless it is a greeting or a stranger's.
func (l *Link) parse(p []byte) (seq, count uint32, ours bool) {
	if len(p) < headerSize {
		return 0, 0, false
	}
	header := binary.LittleEndian.Uint64(p) ^ l.Mask
	seq, count = uint32(header), uint32(header>>32)
	const oldest = 1 << 24 // a packet that is held up has an old count
	next, bare := seq-l.consumed+2*window <= 4*window, seq == 0 && len(p) == headerSize
	return seq, count, l.Mask == 0 || l.sent-count <= oldest && (next || bare)
}

// arrive files a packet. With no Rail, its bytes last only for the call.
func (l *Link) arrive(m *member, p Packet) {
	seq, count, ours := l.parse(p.Bytes)
	if ours {
		l.acknowledge(count)
	}
	if ours && len(p.Bytes) > headerSize {
		switch a, ahead := &l.arrived[seq%window], int32(seq-l.consumed); {
		case ahead >= window:
			l.refuse()
		case ahead < 0 || a.body != nil: // it was sent again after a failure
		case m == nil:
			*a = arrival{body: slices.Clone(p.Bytes[headerSize:])}
			return
		default:
			*a = arrival{p.Bytes[headerSize:], m, p.ID}
			return
		}
	}
	if m != nil { // no count will follow, so its buffer goes back at once
		m.Repost(p.ID)
		m.Flush(true)
	}
}

// copyOut keeps the packets of a Rail that is about to close.
func (l *Link) copyOut(m *member) {
	for i := range l.arrived {
		if a := &l.arrived[i]; a.on == m {
			*a = arrival{body: slices.Clone(a.body)}
		}
	}
}

// deliver passes on the frames of the packets that are next, until the sink has had enough.
func (l *Link) deliver(s transport.Sink) {
	sys.RaceSync()
	for more := true; more && l.ready(); {
		a := &l.arrived[l.consumed%window]
		if l.missing == 0 {
			if len(a.body) < wire.HeaderSize {
				l.refuse()
				return
			}
			l.header, l.missing = wire.ParseHeader(a.body)
			if l.missing > wire.MaxEager {
				l.refuse()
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
			l.mustAck = l.mustAck || l.header.Kind == wire.Fin
			more = s.Frame(l.header, payload)
		}
		if len(a.body) == 0 {
			l.consume(a)
		}
	}
	l.repostIfDue()
}

func (l *Link) consume(a *arrival) {
	if a.on != nil {
		a.on.Repost(a.id)
	}
	*a = arrival{}
	l.consumed++
}

func (l *Link) repostIfDue() {
	if l.consumed-l.reposted >= ackEvery/2 {
		l.repost()
	}
}

// peekPolls take about a microsecond.
const peekPolls = 8

// Peek implements transport.Peeker, for a frame that lies in one packet.
func (l *Link) Peek(wait bool) (wire.Header, []byte) {
	for i := 0; wait && i < peekPolls && !l.ready() && !l.cardStirred(); i++ {
		l.gather()
	}
	body := l.arrived[l.consumed%window].body
	if len(body) < wire.HeaderSize || l.missing > 0 || l.garbled {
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

func (l *Link) cardStirred() bool { return l.Mover != nil && l.Mover.HasCompletions() }

// Skip implements transport.Peeker.
func (l *Link) Skip() {
	a := &l.arrived[l.consumed%window]
	a.body = a.body[l.peeked:]
	if len(a.body) == 0 {
		l.consume(a)
		l.repostIfDue()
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

// repost gives the devices their buffers back, several in one call.
func (l *Link) repost() {
	if l.reposted != l.consumed {
		for _, m := range l.live {
			m.Flush(true)
		}
		l.reposted = l.consumed
	}
}
