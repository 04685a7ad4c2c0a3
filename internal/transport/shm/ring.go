// Package shm carries frames between two processes of one user through a
// shared mapping. A Unix socket passes the mapping, wakes a sleeper, and
// reports the peer's death.
package shm

import (
	"fmt"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// A segment is a control block, two rings of slots, and two areas. A frame
// takes one slot. A payload that does not fit in the slot follows the previous
// one in the area, or begins it again if the slot says so. Both sides compute
// where that is, so no offset comes from the peer.
//
// Every size is a multiple of the largest page, so that an area can be given
// back by itself.
const (
	pageSize    = 64 << 10
	slotCount   = 512
	ringSize    = slotCount * mem.LineSize
	areaSize    = 4 << 20
	segmentSize = pageSize + 2*ringSize + 2*areaSize

	// The writer claims lines this far ahead, and so stays that far behind the
	// reader, who must not pull them back.
	writeAhead  = 24
	usableSlots = slotCount - writeAhead - 4

	maxInline = len(mem.Slot{}.Rest)
	maxFrame  = wire.MaxEager

	// The reader reports its place after this much, and before it sleeps. A
	// writer can be out of room only when far more than this is unread.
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
	read  *atomic.Uint64 // the reader's last reported place
}

// place is a position in a ring. Both counts wrap.
type place struct{ slots, bytes uint32 }

func (p place) word() uint64 { return uint64(p.slots) | uint64(p.bytes)<<32 }

// claim returns where the next n bytes lie in the area, and the count of bytes
// after them. A payload never wraps, and starts on a line.
func (p place) claim(n int, again bool) (offset int, end uint32) {
	start := p.bytes
	if left := -start % areaSize; again || uint32(n) > left {
		start += left
	}
	return int(start % areaSize), start + uint32(n+mem.LineSize-1)&^(mem.LineSize-1)
}

// side returns the ring that one side writes, and the word in which that side
// says what it sleeps for. Words that different cores write lie two lines
// apart, because lines are prefetched in pairs.
func side(segment []byte, i int) (r ring, asleep *atomic.Uint64) {
	control := mem.Slots(segment[:pageSize])
	area := segment[pageSize+2*ringSize+i*areaSize:]
	return ring{
		slots: (*[slotCount]mem.Slot)(mem.Slots(segment[pageSize+i*ringSize:])),
		area:  area[:areaSize:areaSize],
		read:  &control[4*i].Head,
	}, &control[4*i+2].Head
}

type writer struct {
	ring
	at   place
	seen uint64 // the last value loaded from read
	bulk stores
}

// reserve returns the place of a payload of n bytes, if there is room for its
// frame. A false report from the reader can only make the writer wait, or
// overwrite what that reader has not read.
func (w *writer) reserve(slot *mem.Slot, n int) (place []byte, ok bool) {
	offset, end := 0, w.at.bytes
	if n > maxInline {
		offset, end = w.at.claim(n, w.at.bytes%areaSize+uint32(n) > w.bulk.reach.bytes())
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

// locate tells the reader whether place, which has been filled, begins the
// area. Were the slot written sooner, a reader that spins would take it back.
func (w *writer) locate(slot *mem.Slot, place []byte) {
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
	w.locate(slot, place)
	return ok
}

func (w *writer) fits(end uint32) bool {
	return w.at.slots-uint32(w.seen) < usableSlots && end-uint32(w.seen>>32) <= areaSize
}

type reader struct {
	ring
	at       place
	reported place
	end      uint32 // at.bytes after the frame that was peeked at
}

// stirred reports whether the next slot holds anything but the last lap's frame.
func (r *reader) stirred() bool {
	w := r.slots[r.at.slots%slotCount].Head.Load()
	return w != 0 && uint32(w>>32) != r.at.slots-slotCount
}

// holds reports whether the frame that is ahead slots on has arrived.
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
