package gpumover

import (
	"cmp"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
)

// transfer implements transport.GPUTransfer.
type transfer struct {
	mover  *mover
	buf    mem.Buffer
	cursor mem.Cursor
	owner  any // This was the argument of Await.

	pipe   *pipe  // It is nil until the first copy.
	ticket uint64 // This is the pipe's ticket for the last copy into the buffer, or to a bounce buffer.
	fault  error

	guarded *mem.Allocation // The guard is set for this source of a put.

	bounces     bool     // The source passes through bounce buffers.
	examined    bool     // Prepare has found out whether it must.
	bounce      *bounced // It is nil until it is needed.
	askedBounce bool     // The peer has been asked to use its bounce buffers.

	// The unconfirmed bytes at pulledAt in the buffer have been copied from the peer, but no Confirm has
	// come. They may be what the source held after its owner took it back.
	unconfirmed int
	pulledAt    int
}

// open gives t the pipe of its buffer's GPU, and reports whether t can use it. If not, t has a fault.
func (t *transfer) open() bool {
	if t.pipe == nil && t.fault == nil {
		t.fault = t.buf.Allocation().Verify()
		if t.fault == nil {
			t.pipe, t.fault = t.mover.pipeOn(t.buf.Allocation().Device)
		}
	}
	return t.fault == nil
}

// over reports whether the copies into the buffer were over at the pipe's last poll.
func (t *transfer) over() bool {
	done, _ := t.pipe.Done(t.ticket)
	return done
}

func (t *transfer) Await(owner any) bool {
	p := t.pipe
	if p == nil {
		return true
	}
	t.flush()
	if t.over() {
		return true
	}
	i := len(p.waiters)
	for i > 0 && p.waiters[i-1].ticket > t.ticket {
		i--
	}
	t.owner, p.waiters = owner, slices.Insert(p.waiters, i, t)
	return false
}

func (t *transfer) Wait() {
	if t.pipe != nil {
		t.flush()
		t.pipe.Wait(t.ticket)
	}
}

func (t *transfer) Err() error {
	if t.pipe == nil {
		return t.fault
	}
	_, err := t.pipe.Done(t.ticket)
	return cmp.Or(t.fault, err)
}

func (t *transfer) End() {
	m := t.mover
	if t.guarded != nil {
		t.guarded.ClearGuard(m.exporter.Guard())
	}
	t.Erase()
	t.EndOffer()
	if t.pipe != nil {
		t.leavePipe()
	}
	*t = transfer{bounce: t.bounce}
	m.spare.Put(t, keptTransfers)
}

// leavePipe returns when the pipe has no copy to or from the buffer, and does not know of t.
func (t *transfer) leavePipe() {
	p := t.pipe
	t.EndRead()
	if p.writing == t {
		p.writer.Discard(&p.Pipe)
		p.writing = nil
	}
	if i := slices.Index(p.waiters, t); i >= 0 {
		p.waiters = slices.Delete(p.waiters, i, i+1)
	}
	if !t.over() {
		p.Wait(t.ticket)
	}
	t.mover.freeSpent(p)
}
