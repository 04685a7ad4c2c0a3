package mrcache

import (
	"maps"
	"slices"
)

// This file ends registrations. That takes time in proportion to their size, so it never happens under a
// Cache's lock, which all the endpoints on a device need.

const (
	// QuickSize is the most host memory that is registered or deregistered under an endpoint's lock. That takes
	// about as long as the copies of one poll.
	QuickSize = 1 << 20

	// With maxClosing registrations on their way out, a new one waits for them.
	maxClosing = 64

	// At most maxClosers goroutines end those at once, since each call of the driver holds a thread.
	maxClosers = 4
)

// small reports whether r may be registered or deregistered under an endpoint's lock.
func (r Range) small() bool { return r.GPU == nil && r.Size <= QuickSize }

// Release drops one reference. After the last, the memory is deregistered, and unless it is small, on another
// goroutine. p may be nil.
func (p *Ref) Release() {
	switch {
	case p == nil || !p.releaseLast():
	case p.small():
		p.Close()
	default:
		p.cache.mu.Lock()
		defer p.cache.mu.Unlock()
		p.cache.beginClose(p)
	}
}

// releaseLast drops one reference, and reports whether the caller must end the registration.
func (p *Ref) releaseLast() bool { return p.refs.Add(-1) == 0 && p.err == nil }

// beginClose has p deregistered on another goroutine. The caller holds c.mu.
func (c *Cache) beginClose(p *Ref) {
	c.closing[p] = true
	go func() {
		c.closers <- struct{}{}
		c.finishClose(p)
		<-c.closers
	}()
}

// finishClose returns when p has been deregistered, by this call or by another.
func (c *Cache) finishClose(p *Ref) {
	p.closed.Do(func() {
		p.Close()
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.closing, p)
	})
}

// awaitClosed returns when the chosen ones of the registrations that are on their way out have ended. It ends
// them itself, so that it waits for no others.
func (c *Cache) awaitClosed(chosen func(*Ref) bool) {
	c.mu.Lock()
	closing := slices.Collect(maps.Keys(c.closing))
	c.mu.Unlock()
	for _, p := range closing {
		if chosen(p) {
			c.finishClose(p)
		}
	}
}

// behindWithClosing reports whether a new registration must wait for others to end.
func (c *Cache) behindWithClosing() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.closing) >= maxClosing
}

func everyRef(*Ref) bool { return true }
