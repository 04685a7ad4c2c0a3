package localbuf

import (
	"errors"
	"sync/atomic"
	"syscall"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
)

// This file gets an operation the registrations of its buffer. One that the cache lacks can take seconds, if the
// buffer lies in a large region. So it is made with no lock, and the operation waits at the head of its queue.

// ErrRegistering says that the operation must be tried again after its Registrar's Ended has been set.
var ErrRegistering = errors.New("the buffer is being registered")

// Device is what memory is registered with. It stays open from Retain to Release.
type Device interface {
	Cache() *mrcache.Cache
	Retain()
	Release()
}

// Registrar makes a mover's slow registrations.
type Registrar struct {
	Offload func(work func()) // See transport.RDMAMover.
	Ended   atomic.Bool       // A registration has ended since the mover last cleared this.
}

// Turn lets the operations of one queue have one slow registration at a time, even if they end before it does.
type Turn struct{ taken atomic.Bool }

// Taken reports whether a registration is under way.
func (t *Turn) Taken() bool { return t.taken.Load() }

// pendingMR is a registration that a Registrar makes for an operation.
type pendingMR struct {
	ref *mrcache.Ref
	err error

	// The Registrar sets this when it has stored the result, and so does an operation that ends without it.
	// Whichever comes second releases the registration.
	left atomic.Bool
}

// begin starts a registration with d. It returns nil if the turn is taken, for an operation that has ended.
func (r *Registrar) begin(turn *Turn, d Device, miss mrcache.Miss) *pendingMR {
	if turn.taken.Swap(true) {
		return nil
	}
	p := new(pendingMR)
	d.Retain()
	r.Offload(func() {
		defer d.Release()
		p.ref, p.err = miss.Register()
		p.leave()
		turn.taken.Store(false)
		r.Ended.Store(true)
	})
	return p
}

func (p *pendingMR) leave() {
	if p.left.Swap(true) {
		p.ref.Release()
	}
}

// Registrations is the state with which one operation gets its registrations. The zero value is ready for use.
type Registrations struct {
	pending   *pendingMR  // The operation waits for this registration, if it is set.
	underLock int         // It has registered this many bytes under the lock since it last waited.
	unsettled mrcache.GPU // A GPU that needs Settle before its kernels see the bytes.
}

// Acquire returns a registration of buf with d. After ErrRegistering, the next call must have the same arguments.
func (s *Registrations) Acquire(
	r *Registrar, turn *Turn, d Device, buf mem.Buffer, access mrcache.Access,
) (ref *mrcache.Ref, err error) {
	switch p := s.pending; {
	case p == nil:
		ref, err = s.lookUp(r, turn, d, buf, access)
	case p.left.Load():
		ref, err, s.pending = p.ref, p.err, nil
	default:
		err = ErrRegistering
	}
	if err == nil && access.Write && ref.GPU != nil && !ref.GPU.Ordered() {
		s.unsettled = ref.GPU
	}
	return ref, err
}

func (s *Registrations) lookUp(
	r *Registrar, turn *Turn, d Device, buf mem.Buffer, access mrcache.Access,
) (*mrcache.Ref, error) {
	ref, miss, err := d.Cache().Lookup(buf, access)
	if ref != nil || err != nil {
		return ref, err
	}
	// The count keeps the many pieces of a batch from adding up to a long time.
	if miss.Quick && s.underLock < mrcache.QuickSize {
		s.underLock += miss.Size
		ref, err = miss.Register()
		if !errors.Is(err, syscall.ENOMEM) {
			return ref, err
		}
	}
	miss.Quick = false
	s.underLock = 0
	s.pending = r.begin(turn, d, miss)
	return nil, ErrRegistering
}

// Abandon lets go of a registration that the operation waits for.
func (s *Registrations) Abandon() {
	if s.pending != nil {
		s.pending.leave()
		s.pending = nil
	}
}

// Settle follows an operation that has succeeded, and makes what it wrote visible to a GPU's kernels.
func (s *Registrations) Settle() error {
	if s.unsettled == nil {
		return nil
	}
	return s.unsettled.Settle()
}
