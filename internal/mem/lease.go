package mem

import (
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"
)

// Lease is the period in which a parked CUDA stream leaves some buffers to its operations. It ends if the stream
// must be released early. Ending it takes no node's lock, since that lock may be what holds the operations up.
type Lease struct {
	ended atomic.Bool

	mu     sync.RWMutex     // It is read-locked while the CPU copies a leased buffer.
	guards []*atomic.Uint64 // End clears these.
}

// End makes the lease's buffers fail. When it returns, their owner may change them.
func (l *Lease) End() {
	l.ended.Store(true)
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, word := range l.guards {
		word.Store(0)
	}
}

// Alias returns a copy of b, a buffer from Slice, that fails once the lease has ended.
func (b Buffer) Alias(lease *Lease) Buffer {
	a := b.Allocation()
	alias := &Allocation{
		Device: a.Device, Address: a.Address, Size: a.Size, Host: a.Host, ID: a.ID, of: a, lease: lease,
	}
	b.base = unsafe.Pointer(alias)
	return b
}

// IsLeased reports whether the buffer is from Alias. Its owner may then change it at any moment, without telling
// the connection.
func (b Buffer) IsLeased() bool { return b.IsCUDA() && b.Allocation().lease != nil }

// IsStaged reports whether a link must be given a copy of the buffer's bytes, and not the buffer.
func (b Buffer) IsStaged() bool { return b.OnDevice() || b.IsLeased() }

// Use runs f, which copies to or from the memory with the CPU, unless Verify fails. The lease cannot end while f
// runs, so f must not block.
func (a *Allocation) Use(f func() error) error {
	err := a.Verify()
	if err != nil {
		return err
	}
	if a.lease == nil {
		return f()
	}
	a.lease.mu.RLock()
	defer a.lease.mu.RUnlock()
	if a.lease.ended.Load() {
		return ErrLeaseEnded
	}
	return f()
}

// SetGuard stores value in the word of a Guard for this memory. The word is cleared
// by ClearGuard, or earlier by the end of the lease.
func (a *Allocation) SetGuard(word *atomic.Uint64, value uint64) {
	l := a.lease
	if l == nil {
		word.Store(value)
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.ended.Load() {
		word.Store(value)
		l.guards = append(l.guards, word)
	}
}

// ClearGuard undoes SetGuard.
func (a *Allocation) ClearGuard(word *atomic.Uint64) {
	word.Store(0)
	l := a.lease
	if l == nil {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.guards = slices.DeleteFunc(l.guards, func(w *atomic.Uint64) bool { return w == word })
}
