package mrcache

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/mem"
)

// Extent is memory that stays in place until End.
type Extent struct {
	Range
	buf   mem.Buffer
	kept  bool // It is from Keep.
	ended atomic.Bool
}

// minListed is the smallest Extent from Declare that is looked up by the buffers inside it.
const minListed = 64 << 10

// process lists this process's extents and caches.
var process struct {
	sync.Mutex // It is never held together with a Cache's lock.
	extents    index[*Extent]
	caches     []*Cache
}

// Declare makes an Extent of a buffer that is one slice or is from Allocation.Slice.
func Declare(buf mem.Buffer) *Extent { return declare(buf, false) }

// Keep is Declare for one slice that the program has asked to have registered. It is looked up however small it
// is, and its registrations neither count towards maxCached nor give way to others there.
func Keep(buf mem.Buffer) *Extent { return declare(buf, true) }

func declare(buf mem.Buffer, kept bool) *Extent {
	e := &Extent{Range: rangeOf(buf), buf: buf, kept: kept}
	if e.listed() {
		process.Lock()
		defer process.Unlock()
		process.extents.add(e)
	}
	return e
}

func (e *Extent) listed() bool { return e.kept || e.Size >= minListed && !e.buf.IsCUDA() }

// End drops the Extent's registrations, and returns when no peer's device can reach the memory. e may be nil.
func (e *Extent) End() {
	if e == nil || e.ended.Swap(true) {
		return
	}
	if e.listed() {
		process.Lock()
		process.extents.remove(e)
		process.Unlock()
	}
	for _, c := range caches() {
		c.dropExtent(e)
	}
}

func extentAround(r Range) *Extent {
	process.Lock()
	defer process.Unlock()
	e, _ := process.extents.find(r, func(*Extent) bool { return true })
	return e
}

func caches() []*Cache {
	process.Lock()
	defer process.Unlock()
	return slices.Clone(process.caches)
}
