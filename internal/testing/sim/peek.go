package sim

import (
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// InMemory is a Link that is also a transport.Peeker and a transport.Gatherer, as
// shared memory is. Its Config must not have Socket.
type InMemory struct{ *Link }

// Peek implements transport.Peeker.
func (l InMemory) Peek(wait bool) (wire.Header, []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if wait {
		l.clock += l.MaxDelay
	}
	if len(l.inbox) == 0 || !l.isDue(l.inbox[0]) {
		return wire.Header{}, nil
	}
	return l.inbox[0].header, l.inbox[0].payload
}

// Skip implements transport.Peeker.
func (l InMemory) Skip() { l.SkipSlots(1) }

// PrefetchReply implements transport.Peeker.
func (InMemory) PrefetchReply() {}

// Slots implements transport.Peeker.
func (l InMemory) Slots() (slots []mem.Slot, seq uint32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	slots = make([]mem.Slot, 3)
	for i, f := range l.inbox[:min(len(l.inbox), len(slots))] {
		if slot := &slots[i]; l.isDue(f) {
			slot.Head.Store(wire.Word(f.header.Kind, f.header.Seq, len(f.payload)))
			slot.A, slot.B, seq = f.header.A, f.header.B, l.inbox[0].header.Seq
			copy(slot.Rest[:], f.payload)
		}
	}
	return slots, seq
}

// SkipSlots implements transport.Peeker.
func (l InMemory) SkipSlots(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.remove(0, n)
}

// PostList implements transport.Gatherer.
func (l InMemory) PostList(h wire.Header, pieces [][]byte) transport.PostResult {
	return l.Post(h, slices.Concat(pieces...))
}
