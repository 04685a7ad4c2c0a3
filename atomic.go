package weft

import (
	"context"
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/proto"
)

// AtomicOp is what an atomic operation does to its word.
type AtomicOp uint8

// The operations.
const (
	AtomicAdd         = AtomicOp(mem.Add)         // adds Value, and wraps
	AtomicSwap        = AtomicOp(mem.Swap)        // stores Value
	AtomicCompareSwap = AtomicOp(mem.CompareSwap) // stores Value if the word equals Compare
	AtomicAnd         = AtomicOp(mem.And)
	AtomicOr          = AtomicOp(mem.Or)
	AtomicXor         = AtomicOp(mem.Xor)
)

// Atomic is an operation on one word of a region, in the owner's byte order. It
// is atomic with every other of the same size on that word, from any peer over
// any path, and with the owner's use of sync/atomic.
type Atomic struct {
	Op     AtomicOp
	Offset int // a multiple of Size
	Size   int // 4 or 8 bytes; 0 means 8

	// For 4 bytes, each of these is a uint32 or an int32, converted.
	Value, Compare uint64
}

// Atomic performs a, and completes as Put does: it does not wait for the result.
func (m *Remote) Atomic(ctx context.Context, a Atomic) error {
	_, err := m.atomic(ctx, nil, proto.Atomic, &a, nil)
	return err
}

// FetchAtomic performs a, and returns what the word held before.
func (m *Remote) FetchAtomic(ctx context.Context, a Atomic) (old uint64, err error) {
	return m.atomic(ctx, nil, proto.FetchAtomic, &a, nil)
}

// StartAtomic begins FetchAtomic on r, as Endpoint.StartSend does, and *old has
// the result once r has succeeded. If old is nil, it begins Atomic.
func (m *Remote) StartAtomic(r *Request, a Atomic, old *uint64) error {
	kind := proto.FetchAtomic
	if old == nil {
		kind = proto.Atomic
	}
	_, err := m.atomic(context.Background(), r.must(), kind, &a, old)
	return err
}

func (m *Remote) atomic(ctx context.Context, r *Request, kind proto.Kind, a *Atomic, result *uint64) (old uint64, err error) {
	change, err := a.check()
	size := int(change.Size)
	if err == nil && a.Offset&(size-1) != 0 {
		err = misaligned(a.Offset, size)
	}
	if err == nil {
		err = m.admit(ctx, r, CanAtomic, a.Offset, size)
	}
	if err != nil {
		return 0, failure(kind, m.ep.conn, err)
	}
	if m.enter() {
		if old, err = m.apply(a.Offset, change); err == nil && result != nil {
			*result = old
		}
		return old, r.settle(kind, m.ep, size, err)
	}
	access := proto.Access{Word: m.remote, WordOffset: a.Offset, Atomic: change, Result: result}
	n, c := m.ep.node, m.ep.conn
	if n.driver.Enter(); r != nil || kind == proto.Atomic {
		return 0, m.serve(ctx, r, kind, &access, mem.Buffer{})
	}
	op := n.borrow()
	return n.completeWord(ctx, op, kind, c, c.Access(op, kind, &access, mem.Buffer{}))
}

// apply is an atomic operation through the mapping, which has been entered.
func (m *Remote) apply(offset int, change mem.Atomic) (uint64, error) {
	var old uint64
	if !m.view.Revoked() {
		old = change.Apply(m.view.Data[offset:])
	}
	if err := m.leave(offset, offset+int(change.Size), nil); err != nil {
		return 0, err
	}
	return old, nil
}

func (m *Remote) checkWord(offset, size int) error {
	switch {
	case !m.allows(CanAtomic, offset, size):
		return m.refusal(CanAtomic, offset, size)
	case offset&(size-1) != 0:
		return misaligned(offset, size)
	}
	return nil
}

func (a *Atomic) check() (mem.Atomic, error) {
	change := mem.Atomic{Op: mem.AtomicOp(a.Op), Size: 8, Value: a.Value, Compare: a.Compare}
	switch {
	case a.Op < AtomicAdd || a.Op > AtomicXor:
		return change, fmt.Errorf("the operation is %d, which is none of AtomicAdd, AtomicSwap and the others", a.Op)
	case a.Size == 0 || a.Size == 8:
		return change, nil
	case a.Size != 4:
		return change, badSize(a.Size)
	}
	change.Size = 4
	for _, v := range [...]uint64{a.Value, a.Compare} {
		if v>>32 != 0 && int64(v) != int64(int32(v)) {
			return change, tooWide(v)
		}
	}
	return change, nil
}

func badSize(size int) error {
	return fmt.Errorf("the word's size is %d bytes, and must be 4 or 8", size)
}

func tooWide(v uint64) error { return fmt.Errorf("the value %#x does not fit in a word of 4 bytes", v) }
