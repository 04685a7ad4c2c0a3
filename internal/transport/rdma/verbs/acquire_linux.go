package verbs

import (
	"errors"
	"sync/atomic"
	"syscall"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
)

// This file gets an operation the registrations of its buffer. One that the cache lacks can take seconds, if the
// buffer lies in a large region. So it is made with no lock, and the operation waits at the head of its set.

// errRegistering says that the operation must be tried again when the mover next has completions.
var errRegistering = errors.New("the buffer is being registered")

// registrar makes a mover's slow registrations, one at a time for each set.
type registrar struct {
	offload func(work func())
	busy    [2][purposes]atomic.Bool // These are for the accepted sets and the opened ones. They outlast an epoch.
	ended   atomic.Bool              // A registration has ended since the mover last advanced its sets.
}

// pendingMR is a registration that the registrar makes for an operation.
type pendingMR struct {
	ref *mrcache.Ref
	err error

	// The registrar sets this when it has stored the result, and so does an operation that ends without it.
	// Whichever comes second releases the registration.
	left atomic.Bool
}

func (m *mover) UseOffload(offload func(work func())) { m.registrar.offload = offload }

// begin starts a registration with d. It returns nil if the set has one under way for an operation that has ended.
func (r *registrar) begin(set *qpSet, d *device, miss mrcache.Miss) *pendingMR {
	busy := &r.busy[0][set.purpose]
	if set.opener {
		busy = &r.busy[1][set.purpose]
	}
	if busy.Swap(true) {
		return nil
	}
	p := new(pendingMR)
	d.retain()
	r.offload(func() {
		defer d.release()
		p.ref, p.err = miss.Register()
		p.leave()
		busy.Store(false)
		r.ended.Store(true)
	})
	return p
}

func (p *pendingMR) leave() {
	if p.left.Swap(true) {
		p.ref.Release()
	}
}

// acquire returns a registration of buf with the device of a queue pair. After errRegistering, the next call
// must have the same arguments.
func (op *operation) acquire(q *queuePair, buf mem.Buffer) (ref *mrcache.Ref, err error) {
	writes := op.Opcode == transport.OpRead || op.Opcode == transport.OpRecv
	switch p := op.pendingMR; {
	case p == nil:
		ref, err = op.lookUp(q.rail.device, buf, mrcache.Access{Write: writes, Relaxed: q.rail.queues.relaxed})
	case p.left.Load():
		ref, err, op.pendingMR = p.ref, p.err, nil
	default:
		err = errRegistering
	}
	if err == nil && writes && ref.GPU != nil && !ref.GPU.Ordered() {
		op.unsettled = ref.GPU
	}
	return ref, err
}

func (op *operation) lookUp(d *device, buf mem.Buffer, access mrcache.Access) (*mrcache.Ref, error) {
	ref, miss, err := d.mrCache.Lookup(buf, access)
	if ref != nil || err != nil {
		return ref, err
	}
	// The count keeps the many pieces of a batch from adding up to a long time.
	if miss.Quick && op.registeredInTurn < mrcache.QuickSize {
		op.registeredInTurn += miss.Size
		ref, err = miss.Register()
		if !errors.Is(err, syscall.ENOMEM) {
			return ref, err
		}
	}
	miss.Quick = false
	op.registeredInTurn = 0
	op.pendingMR = op.set.mover.registrar.begin(op.set, d, miss)
	return nil, errRegistering
}

// releaseMRs lets go of the registrations that none of op's work requests holds.
func (op *operation) releaseMRs() {
	for i, p := range &op.roundMRs {
		p.Release()
		op.roundMRs[i] = nil
	}
	if op.pendingMR != nil {
		op.pendingMR.leave()
		op.pendingMR = nil
	}
}
