package mrcache

import (
	"time"

	"github.com/weftcomm/weft/internal/mem"
)

const (
	// gpuIdle is how long a GPU's memory stays registered after its last use. Meanwhile Sweep must check it,
	// since the registration would keep the memory allocated after another library has freed it.
	gpuIdle = time.Minute

	// sweepGap keeps the links that share a Cache from each asking the driver.
	sweepGap = 200 * time.Millisecond
)

// Sweep ends the registrations of memory from a GPU's driver that has been freed or lies
// idle. It reports whether any are left.
func (c *Cache) Sweep(now time.Duration) (again bool) {
	if c.onGPU.Load() == 0 {
		return false
	}
	for _, p := range c.sweepIdle(now) {
		if !p.driver.Identifies(p.Address, p.id) {
			c.drop(p)
		}
	}
	return c.onGPU.Load() > 0
}

// sweepIdle drops the idle registrations of memory from a GPU's driver, and returns the others.
func (c *Cache) sweepIdle(now time.Duration) (left []*Ref) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now < c.nextSweep {
		return nil
	}
	c.nextSweep = now + sweepGap
	for i := len(c.local) - 1; i >= 0; i-- {
		p := c.local[i]
		if p.swept != p.used {
			p.swept, p.idleSince = p.used, now
		}
		if p.id != 0 && now-p.idleSince >= gpuIdle {
			c.dropLocked(p)
		} else if p.id != 0 {
			left = append(left, p)
		}
	}
	return left
}

// Forget ends every registration of an allocation that is about to be freed.
func Forget(a *mem.Allocation) {
	r := rangeOf(a.Slice(0, a.Size))
	// A Miss registers the driver's whole allocation, which is larger than a if its size was rounded up.
	ofAllocation := func(p *Ref) bool { return p.id != 0 && (r.covers(p.Range) || p.within == nil && p.covers(r)) }
	for _, c := range caches() {
		c.dropIf(ofAllocation)
	}
}

// EvictIdle ends the registrations that are kept only for speed, and waits for all that are on their way out.
func EvictIdle() {
	for _, c := range caches() {
		c.dropIf(func(p *Ref) bool { return p.Remote == 0 && p.err == nil && p.refs.Load() == 1 })
		c.awaitClosed(everyRef)
	}
}
