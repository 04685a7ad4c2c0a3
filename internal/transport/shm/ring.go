package shm

import (
	"fmt"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// A segment is a control block, and for each direction a ring of slots and a payload area. A frame takes one
// slot. A payload that does not fit in the slot follows the previous one in the area, or restarts at the
// area's beginning if the slot says so. Both sides compute where that is, so no offset comes from the peer.
//
// Every size is a multiple of the largest page, so that an area's pages can be freed by themselves.
const (
	pageSize    = 64 << 10
	slotCount   = 512
	ringSize    = slotCount * mem.LineSize
	areaSize    = 4 << 20
	segmentSize = pageSize + 2*ringSize + 2*areaSize

	// The writer prefetches slots this far ahead. So it leaves that many free before the reader's position,
	// or the reader would pull their cache lines back.
	writeAhead  = 24
	usableSlots = slotCount - writeAhead - 4

	maxInline = len(mem.Slot{}.Rest)
	maxFrame  = wire.MaxEager

	// A link whose reader sleeps between messages is most likely one of many. It restarts after this much
	// of its area, so that all of them together fit in the caches.
	restingSet = 1 << 10

	// The reader reports its position after this much, and before it sleeps. A writer can be out of room only
	// when far more than this is unread.
	reportSlots = slotCount / 4
	reportBytes = 64 << 10
)

// ring is one direction of a segment.
//
// Ordering rests on sync/atomic alone, which is sequentially consistent on
// every architecture: a slot's Head is stored after its payload and loaded
// before it, and read is stored after the payload was used and loaded before
// the memory is written again.
type ring struct {
	slots *[slotCount]mem.Slot
	area  []byte
	read  *atomic.Uint64 // The position that the reader last reported.
}

// position counts the slots and the bytes of the payload area that have passed in a ring. Both counts wrap.
type position struct{ slots, bytes uint32 }

func (p position) word() uint64 { return uint64(p.slots) | uint64(p.bytes)<<32 }

// claim returns the offset of the next n bytes in the area, and the count of bytes after them. With restart
// set, the offset is 0. A payload never wraps, and starts on a cache line.
func (p position) claim(n int, restart bool) (offset int, end uint32) {
	start := p.bytes
	if left := -start % areaSize; restart || uint32(n) > left {
		start += left
	}
	return int(start % areaSize), start + uint32(n+mem.LineSize-1)&^(mem.LineSize-1)
}

// side returns the ring that side i writes, and the word in which that side says what it sleeps for. Words
// that different cores write lie two cache lines apart, because lines are prefetched in pairs.
func side(segment []byte, i int) (r ring, asleep *atomic.Uint64) {
	control := mem.Slots(segment[:pageSize])
	area := segment[pageSize+2*ringSize+i*areaSize:]
	return ring{
		slots: (*[slotCount]mem.Slot)(mem.Slots(segment[pageSize+i*ringSize:])),
		area:  area[:areaSize:areaSize],
		read:  &control[4*i].Head,
	}, &control[4*i+2].Head
}

// writer is the producing end of a ring.
type writer struct {
	ring
	at   position
	seen uint64 // The last value loaded from read.
	bulk storeTuner

	readerAsleep *atomic.Uint64
}

// reserve returns the memory for a payload of n bytes, if there is room for its frame. A false report from
// the reader can only make the writer wait, or overwrite what that reader has not read.
func (w *writer) reserve(slot *mem.Slot, n int) (place []byte, ok bool) {
	offset, end := 0, w.at.bytes
	if n > maxInline {
		reach := w.at.bytes%areaSize + uint32(n)
		offset, end = w.at.claim(n, reach > w.bulk.workingSet.bytes() || reach > restingSet && w.rewind())
	}
	if !w.fits(end) {
		w.seen = w.read.Load()
		if !w.fits(end) {
			return nil, false
		}
	}
	w.at.bytes = end
	if n <= maxInline {
		return slot.Rest[:n], true
	}
	return w.area[offset : offset+n], true
}

// rewind reports whether the reader sleeps and has read everything, so that a payload may restart at the
// area's beginning. If so, it counts the rest of the area as read.
func (w *writer) rewind() bool {
	if w.readerAsleep.Load() == 0 || w.read.Load() != w.at.word() {
		return false
	}
	w.seen = position{w.at.slots, w.at.bytes + -w.at.bytes%areaSize}.word()
	return true
}

// markRestart tells the reader whether place, which has been filled, is at the beginning of the area. If the
// slot were written sooner, a reader that spins on it would take its cache line back.
func (w *writer) markRestart(slot *mem.Slot, place []byte) {
	if len(place) > maxInline {
		slot.Rest[0] = 0
		if &place[0] == &w.area[0] {
			slot.Rest[0] = 1
		}
	}
}

func (w *writer) store(slot *mem.Slot, payload []byte) bool {
	place, ok := w.reserve(slot, len(payload))
	switch {
	case !ok:
	case len(payload) < bulkFrom:
		mem.Copy(place, payload)
	default:
		w.bulk.copy(place, [][]byte{payload})
	}
	w.markRestart(slot, place)
	return ok
}

func (w *writer) fits(end uint32) bool {
	return w.at.slots-uint32(w.seen) < usableSlots && end-uint32(w.seen>>32) <= areaSize
}

// reader is the consuming end of a ring.
type reader struct {
	ring
	at       position
	reported position
	end      uint32 // The value of at.bytes after the frame that Peek returned.
}

// hasFrame reports whether the next slot has been written since the previous pass around the ring. Peek
// checks whether it holds a valid frame.
func (r *reader) hasFrame() bool {
	w := r.slots[r.at.slots%slotCount].Head.Load()
	return w != 0 && uint32(w>>32) != r.at.slots-slotCount
}

// holds reports whether the frame that lies ahead slots after the next one has arrived.
func (r *reader) holds(ahead uint32) bool {
	seq := r.at.slots + ahead
	return uint32(r.slots[seq%slotCount].Head.Load()>>32) == seq
}

func (r *reader) owesReport() bool {
	return r.at.slots-r.reported.slots >= reportSlots || r.at.bytes-r.reported.bytes >= reportBytes
}

func (r *reader) corrupt() error {
	_, seq, n := wire.SplitWord(r.slots[r.at.slots%slotCount].Head.Load())
	return fmt.Errorf("the shared ring is corrupt: frame %d is numbered %d and has %d bytes", r.at.slots, seq, n)
}
