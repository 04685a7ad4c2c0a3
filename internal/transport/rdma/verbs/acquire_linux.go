package verbs

import (
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
)

// registry is a device in its role as a localbuf.Device.
type registry struct{ device *device }

func (r registry) Cache() *mrcache.Cache { return r.device.mrCache }
func (r registry) Retain()               { r.device.retain() }
func (r registry) Release()              { r.device.release() }

func (m *mover) UseOffload(offload func(work func())) { m.registrar.Offload = offload }

// acquire returns a registration of buf with the device of a queue pair. After localbuf.ErrRegistering, the next
// call must have the same arguments.
func (op *operation) acquire(q *queuePair, buf mem.Buffer) (*mrcache.Ref, error) {
	m := op.set.mover
	turn := &m.turns[0][op.set.purpose]
	if op.set.opener {
		turn = &m.turns[1][op.set.purpose]
	}
	writes := op.Opcode == transport.OpRead || op.Opcode == transport.OpRecv
	access := mrcache.Access{Write: writes, Relaxed: q.rail.queues.relaxed}
	return op.registrations.Acquire(&m.registrar, turn, registry{q.rail.device}, buf, access)
}

// releaseMRs lets go of the registrations that none of op's work requests holds.
func (op *operation) releaseMRs() {
	for i, p := range &op.roundMRs {
		p.Release()
		op.roundMRs[i] = nil
	}
	op.registrations.Abandon()
}
