package packet

import (
	"cmp"
	"time"

	"github.com/weftcomm/weft/internal/sys"
)

// A link's window is the buffers that it sends from. An idle link has only its own block, which holds a few
// small ones. A busy link leases slabs from its node, until they cover its rails' speed and its round trip.

const (
	// The own block starts with the bare acknowledgements, and has ownBuffers after those.
	ackSlots   = 8
	ownBuffers = 4
	ownBuffer  = (OwnSize - ackSlots*headerSize) / ownBuffers

	slabBuffers = SlabSize / PacketSize

	// A packet asks for an acknowledgement if it is the last of this many without one, or of fewer in a small window.
	maxAskEvery = 8

	// Small frames share a packet once this many are unconsumed, or half of a small window.
	maxShareFrom = 16

	// assumedRate is in Gb/s, for a rail that does not know its own.
	assumedRate = 100

	// A link asks often if it does so twice within oftenTime.
	oftenTime = time.Millisecond

	// idleTime is how long a link keeps slabs that it does not use.
	idleTime = time.Second
)

// buffer is the memory for one packet.
type buffer struct {
	bytes []byte
	block *Block
}

type window struct {
	own   *Block
	slabs []*Block
	free  []buffer // These are the own block's while there are no slabs, and else the slabs'.

	bodySize  int    // A packet in one of those holds this many bytes of frames.
	capacity  int    // This many packets may be unconsumed.
	askEvery  uint32 // See maxAskEvery.
	shareFrom uint32 // See maxShareFrom.

	// The round trip is the least time from asking for an acknowledgement to getting it. It is 0 if not known.
	roundTrip time.Duration
	timedAt   time.Duration // It is 0 unless the acknowledgement of timed packets is being waited for.
	timed     uint32

	// A narrow window costs an acknowledgement for every other packet, so a link that asks often leases a slab.
	asksOften   bool
	lastTimedAt time.Duration

	sealedAtSweep uint32
	usedAt        time.Duration
}

// useOwnBlock makes the own block the window. No packet is in flight.
func (l *Link) useOwnBlock() {
	l.free = make([]buffer, 0, ownBuffers)
	l.addBuffers(l.own, l.own.Bytes[ackSlots*headerSize:], ownBuffer)
	l.setCapacity(ownBuffers)
	l.slots, l.restSpace, l.roundTrip = make([]slot, 2*ownBuffers), nil, 0
}

func (l *Link) addBuffers(b *Block, bytes []byte, size int) {
	for ; len(bytes) >= size; bytes = bytes[size:] {
		l.free = append(l.free, buffer{bytes[:size:size], b})
	}
	l.bodySize = size - headerSize
}

func (l *Link) setCapacity(buffers int) {
	l.capacity = min(buffers, l.peerWindow)
	l.askEvery = uint32(min(max(l.capacity/4, 2), maxAskEvery))
	l.shareFrom = uint32(min(l.capacity/2, maxShareFrom))
}

// LimitWindow keeps the link to so many unconsumed packets, for a peer that has few receive buffers. It is
// called during set-up.
func (l *Link) LimitWindow(packets int) {
	l.peerWindow = max(min(l.peerWindow, packets), MinWindow)
	l.setCapacity(ownBuffers)
}

// packetsFor returns the window for a path, which is twice what that holds. The rate is in Gb/s.
func packetsFor(rate int, roundTrip time.Duration) int {
	return int(min(2*int64(rate)*min(roundTrip, time.Second).Nanoseconds()/8/PacketSize, MaxWindow))
}

// widen leases one more slab, if the window is narrower than the path and the node has one.
func (l *Link) widen() {
	l.asksOften = false
	rate, slots := 0, make([]int, 0, MaxRails)
	for _, m := range l.live {
		rate += cmp.Or(m.Rate(), assumedRate)
		slots = append(slots, m.slot)
	}
	if len(l.slabs) > 0 && l.capacity >= min(packetsFor(rate, l.roundTrip), l.peerWindow) {
		return
	}
	for _, m := range l.rails {
		if m.revival != nil {
			slots = append(slots, m.revival.next.slot)
		}
	}
	b, err := l.port.Lease(slots...)
	if err != nil {
		return // The link goes on with what it has.
	}
	if len(l.slabs) == 0 {
		l.free, l.usedAt = l.free[:0], sys.Now()
	}
	l.slabs = append(l.slabs, b)
	l.addBuffers(b, b.Bytes, PacketSize)
	l.setCapacity(len(l.slabs) * slabBuffers)
}

// reclaim frees the buffers of the packets that the peer has consumed, and that no device still reads.
func (l *Link) reclaim() {
	for ; l.freed != l.acked && l.lingering == 0; l.freed++ {
		s := l.slot(l.freed)
		if s.busy() {
			return
		}
		if s.block != l.own || len(l.slabs) == 0 {
			l.free = append(l.free, s.buffer)
		}
	}
}

// room returns how many more packets can be begun.
func (l *Link) room() int {
	l.reclaim()
	return min(len(l.free), l.peerWindow-int(l.sealed-l.acked))
}

// hasRoom reports whether a frame of that size is to be begun now. It waits only for room that is bound to
// come: the last few packets may never be acknowledged. What then does not fit goes to Link.rest.
func (l *Link) hasRoom(size int) bool {
	packets := (size + l.bodySize - 1) / l.bodySize
	return len(l.rest) == 0 && l.room() >= max(min(packets, l.capacity-int(l.askEvery)+1), 1)
}

// asksNext reports whether the packet that is being sealed is to ask for an acknowledgement.
func (l *Link) asksNext() bool {
	count := l.sealed + 1
	if min(count-l.asked, count-l.acked) < l.askEvery {
		return false
	}
	l.asked = count
	if l.timedAt == 0 {
		l.timed, l.timedAt = count, sys.Now()
		l.asksOften = len(l.slabs) == 0 && l.timedAt-l.lastTimedAt < oftenTime
		l.lastTimedAt = l.timedAt
	}
	return true
}

// timeRoundTrip follows an acknowledgement.
func (l *Link) timeRoundTrip() {
	if l.timedAt != 0 && int32(l.acked-l.timed) >= 0 {
		sample := sys.Now() - l.timedAt
		l.roundTrip, l.timedAt = min(cmp.Or(l.roundTrip, sample), sample), 0
	}
}

// sweepWindow gives the slabs back if the link is idle, and reports whether it still has any.
func (l *Link) sweepWindow(now time.Duration) bool {
	if len(l.slabs) == 0 {
		return false
	}
	if l.sealed != l.sealedAtSweep {
		l.sealedAtSweep, l.usedAt = l.sealed, now
	}
	l.reclaim()
	if now-l.usedAt < idleTime || l.freed != l.sealed || l.filled != 0 || len(l.rest) > 0 || !l.fenced() {
		return true
	}
	l.releaseSlabs()
	l.useOwnBlock()
	return false
}

// fenced reports whether no device will read the slabs again. It sends the fences that are to show that.
func (l *Link) fenced() bool {
	done := true
	for _, m := range l.live {
		f, ok := m.Rail.(Fencer)
		if ok && m.unfenced {
			var taken bool
			m.fence, taken = f.Fence(l.own.Bytes[:1], l.own.Key(m.slot))
			m.unfenced = !taken
		}
		done = done && (!ok || !m.unfenced && !m.Busy(m.fence))
	}
	return done
}

func (l *Link) releaseSlabs() {
	for _, b := range l.slabs {
		b.Release()
	}
	l.slabs = nil
}

func (l *Link) blocks() []*Block { return append([]*Block{l.own}, l.slabs...) }

// KeepMemory keeps the memory of the packets so far mapped, and from other links, until release is called. That
// may be on any goroutine.
func (l *Link) KeepMemory() (release func()) {
	blocks := l.blocks()
	for _, b := range blocks {
		b.refs.Add(1)
	}
	return func() {
		for _, b := range blocks {
			b.Release()
		}
	}
}

// TestPacket returns a packet of PacketSize that a Rail may send before it is added, with its key. The peer's Rail
// must drop it.
func (l *Link) TestPacket(r Rail) ([]byte, Key, error) {
	err := l.own.Register(r.Slot())
	return l.own.Bytes[:PacketSize], l.own.Key(r.Slot()), err
}
