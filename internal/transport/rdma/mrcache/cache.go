package mrcache

import (
	"errors"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// maxKept is how many registrations a Cache keeps for speed.
	maxKept = 1024

	// minOwn is the smallest piece of host memory that is worth a registration of its own.
	minOwn = 32 << 10
)

// Access is what a registration allows, beside reads by its own device.
type Access struct {
	Write   bool
	Relaxed bool        // the device's writes may pass one another
	Remote  wire.Rights // of a peer's device that has the keys
}

// MR name registered memory to a device.
type MR struct {
	Base       uint64 // the device's address for the first byte
	LKey, RKey uint32
	Close      func()
}

// Ref is a registration.
type Ref struct {
	Range
	Access
	MR

	holders atomic.Int32 // a Cache that keeps it is one
	refusal error        // it is a record that there can be none

	// A Pin that is kept has one of these to say that it is current.
	object  weak.Pointer[byte]
	cleanup runtime.Cleanup
	within  *Extent
	id      uint64
	driver  GPU // which gave the id

	kept        bool
	used, swept uint64
	idleSince   time.Duration
}

// At returns the device's address for a buffer that p covers.
func (p *Ref) At(buf mem.Buffer) uint64 { return p.Base + uint64(rangeOf(buf).Address-p.Address) }

// Release ends a holder's use. p may be nil.
func (p *Ref) Release() {
	if p != nil && p.holders.Add(-1) == 0 && p.refusal == nil {
		p.Close()
	}
}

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

// Cache is the registrations of one device. It is safe for concurrent use.
type Cache struct {
	register func(Range, Access) (MR, error)

	mu       sync.Mutex
	local    index[*Ref] // which no peer can name
	byExtent map[*Extent][]*Ref
	uses     uint64

	onGPU     atomic.Int32 // those of local that have an id
	nextSweep time.Duration
}

// NewCache returns one that calls register, with no lock held.
func NewCache(register func(Range, Access) (MR, error)) *Cache {
	c := &Cache{register: register, byExtent: map[*Extent][]*Ref{}}
	process.Lock()
	defer process.Unlock()
	process.caches = append(process.caches, c)
	return c
}

// Close ends every registration. None is held.
func (c *Cache) Close() {
	c.dropIf(func(*Ref) bool { return true })
	process.Lock()
	defer process.Unlock()
	process.caches = slices.DeleteFunc(process.caches, func(other *Cache) bool { return other == c })
}

// ErrSmall says that host memory is quicker to copy than to register.
var ErrSmall = errors.New("the piece is too small to register")

// Acquire returns a registration, for this side's device alone, of a buffer that is one slice
// or is from Allocation.Slice. The caller keeps the buffer alive until Release.
func (c *Cache) Acquire(buf mem.Buffer, access Access) (*Ref, error) {
	access.Relaxed = access.Relaxed && access.Write
	r, whole, keep := rangeOf(buf), Range{}, false
	var e mem.Export
	var err error
	if buf.IsCUDA() {
		e, keep, err = gpuOf(buf).Locate(buf.Allocation())
		if err != nil {
			return nil, err
		}
		whole = (Range{e.Base, e.Size, r.GPU})
		if !keep || !whole.covers(r) {
			whole, keep = r, false
		}
	}
	if p := c.find(r, access, e.ID); p != nil {
		return p.unlessRefused()
	}
	p := &Ref{Range: r, Access: access, id: e.ID}
	switch {
	case buf.IsCUDA():
		p.Range, p.driver = whole, gpuOf(buf)
	case p.enterExtent():
		keep = true
	case r.Size < minOwn:
		return nil, ErrSmall
	default:
		// The runtime lists an object's weak pointers until it dies, so few of its bytes may have one.
		keep = c.watchHeap(p, &buf.Flat()[-r.Address%minOwn])
	}
	// A GPU that refuses once would refuse each time, and is slow to.
	p.refusal = c.open(p)
	if keep && (p.refusal == nil || r.GPU != nil) {
		c.keep(p)
	} else {
		p.cleanup.Stop()
	}
	return p.unlessRefused()
}

func (p *Ref) unlessRefused() (*Ref, error) {
	if p.refusal != nil {
		return nil, p.refusal
	}
	return p, nil
}

func (p *Ref) enterExtent() bool {
	p.within = extentAround(p.Range)
	if p.within != nil {
		p.Range = p.within.Range
	}
	return p.within != nil
}

// watchHeap reports whether a byte of p's is in Go's heap, and then has p end with its object.
func (c *Cache) watchHeap(p *Ref, anchor *byte) (inHeap bool) {
	defer func() { _ = recover() }() // AddCleanup's way to say that it is not
	p.cleanup = runtime.AddCleanup(anchor, c.drop, p)
	if p.cleanup == (runtime.Cleanup{}) {
		return false // it is a global variable, which may be read-only
	}
	p.object = weak.Make(anchor)
	return true
}

func (c *Cache) open(p *Ref) (err error) {
	if p.Write && p.GPU != nil && !p.GPU.Ordered() {
		if err := p.GPU.Settle(); err != nil {
			return err
		}
	}
	p.MR, err = c.register(p.Range, p.Access)
	p.holders.Store(1)
	return err
}

func (c *Cache) find(r Range, access Access, id uint64) *Ref {
	c.mu.Lock()
	defer c.mu.Unlock()
	p, found := c.local.find(r, func(p *Ref) bool {
		return (p.Access == access || !access.Write && p.refusal == nil) && p.current(id)
	})
	if found && p.refusal == nil { // a refusal grows idle, and so is tried again
		c.uses++
		p.used = c.uses
		p.holders.Add(1)
	}
	return p
}

// keep adds p, unless its Extent has ended.
func (c *Cache) keep(p *Ref) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if p.within != nil {
		if p.within.ended.Load() {
			return false
		}
		c.byExtent[p.within] = append(c.byExtent[p.within], p)
	}
	c.uses++
	p.kept, p.used = true, c.uses
	if p.Remote != 0 {
		return true // the Cache is its one holder, so that a drop ends it at once
	}
	if len(c.local) == maxKept {
		c.dropLocked(slices.MinFunc(c.local, func(a, b *Ref) int { return int(a.used - b.used) }))
	}
	p.holders.Add(1)
	if p.id != 0 {
		c.onGPU.Add(1)
	}
	c.local.add(p)
	return true
}

// Expose registers e for peers' devices until it ends, or the Cache does. If no peer is to
// have the keys after all, undo ends a registration that this call has made.
func (c *Cache) Expose(e *Extent, access Access) (k MR, undo func(), err error) {
	p := &Ref{Range: e.Range, Access: access, within: e}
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
	if err := c.open(p); err != nil {
		return MR{}, nil, err
	}
	if !c.keep(p) {
		p.Release()
		return MR{}, nil, net.ErrClosed
	}
	return p.MR, func() { c.drop(p) }, nil
}

func (c *Cache) drop(p *Ref) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dropLocked(p)
}

// dropLocked deregisters with the lock held, so that whoever drops p second waits for that.
func (c *Cache) dropLocked(p *Ref) {
	if !p.kept {
		return
	}
	p.kept = false
	if p.Remote == 0 {
		c.local.remove(p)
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
	p.Release()
}

func (c *Cache) dropExtent(e *Extent) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.byExtent[e]) > 0 {
		c.dropLocked(c.byExtent[e][0])
	}
}

func (c *Cache) dropIf(unwanted func(*Ref) bool) (dropped bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	all := slices.Clone(c.local)
	for _, pins := range c.byExtent {
		all = append(all, pins...)
	}
	for _, p := range all {
		if p.kept && unwanted(p) {
			c.dropLocked(p)
			dropped = true
		}
	}
	return dropped
}
