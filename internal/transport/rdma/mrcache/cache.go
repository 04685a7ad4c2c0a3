package mrcache

import (
	"errors"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"weak"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// maxCached is how many registrations for local use a Cache keeps, beside those of Extents from Keep.
const maxCached = 1024

// Access is what a registration allows, beside reads by its own device.
type Access struct {
	Write   bool
	Relaxed bool        // The device's writes may pass one another.
	Remote  wire.Rights // The rights of a peer's device that has the rkey.
}

// MR is a memory region: what a device returns for a registration.
type MR struct {
	Base       uint64  // The device's address for the first byte.
	LKey, RKey uint32  // These are for verbs.
	Descriptor uintptr // This and Key are for libfabric.
	Key        uint64
	Close      func() // It deregisters the memory.
}

// Ref is a reference-counted registration.
type Ref struct {
	Range
	Access
	MR

	cache  *Cache
	closed sync.Once    // See finishClose.
	refs   atomic.Int32 // A Cache that holds the Ref counts as one reference.
	err    error        // If it is set, the Ref only records that the registration failed.

	// A cached Ref has one of object, within and id, which shows whether its addresses still have the same pages.
	object  weak.Pointer[byte]
	cleanup runtime.Cleanup
	within  *Extent
	id      uint64
	driver  GPU // The driver that gave the id.

	cached      bool
	used, swept uint64 // The value of Cache.uses at the latest use, and that of used at the last sweep.
	idleSince   time.Duration
}

// At returns the device's address for a buffer that p covers.
func (p *Ref) At(buf mem.Buffer) uint64 { return p.Base + uint64(rangeOf(buf).Address-p.Address) }

func (p *Ref) kept() bool { return p.within != nil && p.within.kept }

// current reports whether p's addresses still have its pages, given the id of the
// allocation that is there now.
func (p *Ref) current(id uint64) bool {
	switch {
	case p.id != id:
		return false
	case p.within != nil:
		return !p.within.ended.Load()
	}
	return id != 0 || p.object.Value() != nil
}

// Cache holds the registrations of one device. It is safe for concurrent use.
type Cache struct {
	register func(Range, Access) (MR, error)
	closers  chan struct{} // This is a semaphore of maxClosers.

	mu       sync.Mutex
	local    index[*Ref] // The registrations for this side's device alone.
	kept     int         // This many of those are of Extents from Keep.
	byExtent map[*Extent][]*Ref
	closing  map[*Ref]bool // These are on their way out.
	opening  []*opening
	uses     uint64 // A clock that ticks at each use, to find the least recently used.

	onGPU     atomic.Int32 // The number of entries in local that have a GPU allocation's id.
	nextSweep time.Duration
}

// NewCache returns a Cache that makes its registrations with register, which it calls with no lock held.
func NewCache(register func(Range, Access) (MR, error)) *Cache {
	c := &Cache{
		register: register, closers: make(chan struct{}, maxClosers),
		byExtent: map[*Extent][]*Ref{}, closing: map[*Ref]bool{},
	}
	process.Lock()
	defer process.Unlock()
	process.caches = append(process.caches, c)
	return c
}

// Close ends every registration. The caller must have released every Ref.
func (c *Cache) Close() {
	c.dropIf(everyRef)
	process.Lock()
	defer process.Unlock()
	process.caches = slices.DeleteFunc(process.caches, func(other *Cache) bool { return other == c })
}

// open registers p. At the limit on locked memory it tries once more after EvictIdle, unless it must be quick.
func (c *Cache) open(p *Ref, quick bool) (err error) {
	if p.Write && p.GPU != nil && !p.GPU.Ordered() {
		if err := p.GPU.Settle(); err != nil {
			return err
		}
	}
	p.MR, err = c.register(p.Range, p.Access)
	if errors.Is(err, syscall.ENOMEM) && !quick {
		EvictIdle()
		p.MR, err = c.register(p.Range, p.Access)
	}
	p.refs.Store(1)
	return err
}

// find returns a cached registration that covers r and allows access, with a new reference. It may also
// return a cached failure, or nil.
func (c *Cache) find(r Range, access Access, id uint64) *Ref {
	c.mu.Lock()
	defer c.mu.Unlock()
	p, found := c.local.find(r, func(p *Ref) bool {
		return (p.Access == access || !access.Write && p.err == nil) && p.current(id)
	})
	if found && p.err == nil { // A cached failure is left to grow idle, so that it is tried again.
		c.uses++
		p.used = c.uses
		p.refs.Add(1)
	}
	return p
}

// insert adds p to the cache, unless its Extent has ended or its allocation, which may be nil, has been freed.
func (c *Cache) insert(p *Ref, of *mem.Allocation) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if of != nil && of.IsFreed() {
		return false
	}
	if p.within != nil {
		if p.within.ended.Load() {
			return false
		}
		c.byExtent[p.within] = append(c.byExtent[p.within], p)
	}
	c.uses++
	p.cached, p.used = true, c.uses
	if p.Remote != 0 {
		return true // The Cache has the only reference, so a drop ends the registration.
	}
	if p.kept() {
		c.kept++
	} else if len(c.local)-c.kept == maxCached {
		c.dropLocked(c.leastRecentlyUsed())
	}
	p.refs.Add(1)
	if p.id != 0 {
		c.onGPU.Add(1)
	}
	c.local.add(p)
	return true
}

// leastRecentlyUsed returns the registration that is to give way in a full cache.
func (c *Cache) leastRecentlyUsed() (oldest *Ref) {
	for _, p := range c.local {
		if !p.kept() && (oldest == nil || p.used < oldest.used) {
			oldest = p
		}
	}
	return oldest
}

// Expose registers e for peers' devices until it ends, or the Cache closes. If no peer is to have the rkey
// after all, undo ends a registration that this call has made.
func (c *Cache) Expose(e *Extent, access Access) (k MR, undo func(), err error) {
	if e.ended.Load() {
		return MR{}, nil, net.ErrClosed
	}
	p := &Ref{Range: e.Range, Access: access, cache: c, within: e}
	if e.buf.IsCUDA() {
		export, _, err := gpuOf(e.buf).Locate(e.buf.Allocation())
		p.id = export.ID
		if err != nil {
			return MR{}, nil, err
		}
	}
	c.mu.Lock()
	for _, old := range c.byExtent[e] {
		if old.Access == access && old.id == p.id {
			c.mu.Unlock()
			return old.MR, func() {}, nil
		}
	}
	c.mu.Unlock()
	if err := c.open(p, false); err != nil {
		return MR{}, nil, err
	}
	if !c.insert(p, nil) {
		p.Close()
		return MR{}, nil, net.ErrClosed
	}
	return p.MR, func() { c.drop(p) }, nil
}

// drop takes p out of the cache. It does not wait for the end of the registration.
func (c *Cache) drop(p *Ref) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dropLocked(p)
}

func (c *Cache) dropLocked(p *Ref) {
	if !p.cached {
		return
	}
	p.cached = false
	if p.Remote == 0 {
		c.local.remove(p)
		if p.kept() {
			c.kept--
		}
		if p.id != 0 {
			c.onGPU.Add(-1)
		}
	}
	if e := p.within; e != nil {
		c.byExtent[e] = slices.DeleteFunc(c.byExtent[e], func(other *Ref) bool { return other == p })
		if len(c.byExtent[e]) == 0 {
			delete(c.byExtent, e)
		}
	}
	p.cleanup.Stop()
	if p.releaseLast() {
		c.beginClose(p)
	}
}

// dropExtent drops e's registrations, and waits for the end of those that no operation holds.
func (c *Cache) dropExtent(e *Extent) {
	c.mu.Lock()
	for len(c.byExtent[e]) > 0 {
		c.dropLocked(c.byExtent[e][0])
	}
	c.mu.Unlock()
	c.awaitClosed(func(p *Ref) bool { return p.within == e })
}

// dropIf drops the unwanted registrations, and waits for the end of those that no operation holds.
func (c *Cache) dropIf(unwanted func(*Ref) bool) {
	c.mu.Lock()
	all := slices.Clone(c.local)
	for _, refs := range c.byExtent {
		all = append(all, refs...)
	}
	for _, p := range all {
		if p.cached && unwanted(p) {
			c.dropLocked(p)
		}
	}
	c.mu.Unlock()
	c.awaitClosed(unwanted)
}
