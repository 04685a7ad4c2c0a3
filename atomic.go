package weft

import (
	"context"
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/proto"
)

// AtomicOp is what an atomic operation does to its word.
type AtomicOp uint8

// The operations.
const (
	AtomicAdd         AtomicOp = iota + 1 // adds Value, and wraps
	AtomicSwap                            // stores Value
	AtomicCompareSwap                     // stores Value if the word equals Compare
	AtomicAnd                             // clears the bits that Value lacks
	AtomicOr                              // sets the bits of Value
	AtomicXor                             // flips the bits of Value
)

// Atomic is an operation on one word of a region, in the owner's byte order. It
// is atomic with every other of the same size on that word, from any peer over
// any path, and with the owner's use of sync/atomic. On a GPU, it is atomic with
// the atomic functions of that GPU's kernels.
type Atomic struct {
	Op   AtomicOp
	Size int // 4 or 8 bytes, and the word is aligned to that; 0 means 8

	// For 4 bytes, each of these is a uint32 or an int32, converted.
	Value, Compare uint64
}

// Atomic performs a on the word at offset, and completes as Put does: it does
// not wait for the result.
func (m *Remote) Atomic(ctx context.Context, offset int, a Atomic) error {
	if m.enterIfSimple(ctx, offset, a) {
		_, err := m.apply(offset, a.change(), false)
		return failed(proto.Atomic, m.ep.conn, err)
	}
	_, err := m.atomic(ctx, nil, proto.Atomic, offset, a, nil)
	return err
}

// FetchAtomic performs a on the word at offset, and returns what that held before.
func (m *Remote) FetchAtomic(ctx context.Context, offset int, a Atomic) (old uint64, err error) {
	if m.enterIfSimple(ctx, offset, a) {
		old, err = m.apply(offset, a.change(), true)
		return old, failed(proto.FetchAtomic, m.ep.conn, err)
	}
	return m.atomic(ctx, nil, proto.FetchAtomic, offset, a, nil)
}

// enterIfSimple enters the mapping if a is the common case, a valid operation on 8 bytes, and reports
// whether it did.
func (m *Remote) enterIfSimple(ctx context.Context, offset int, a Atomic) bool {
	return a.Size&^8 == 0 && a.Op >= AtomicAdd && a.Op <= AtomicXor && offset&7 == 0 &&
		m.allows(CanAtomic, offset, 8) && ctx.Err() == nil && m.view != nil && m.view.Enter()
}

// StartAtomic begins FetchAtomic on r, as Endpoint.StartSend does, and *old has
// the result once r has succeeded. If old is nil, it begins Atomic.
func (m *Remote) StartAtomic(r *Request, offset int, a Atomic, old *uint64) error {
	kind := proto.FetchAtomic
	if old == nil {
		kind = proto.Atomic
	}
	_, err := m.atomic(context.Background(), r.must(), kind, offset, a, old)
	return err
}

func (m *Remote) atomic(
	ctx context.Context, r *Request, kind proto.Kind, offset int, a Atomic, result *uint64,
) (old uint64, err error) {
	change, size := a.change(), wordSize(a.Size)
	err = a.check()
	if err == nil && offset&(size-1) != 0 {
		err = misaligned(offset, size)
	}
	if err == nil {
		err = m.admit(ctx, r, CanAtomic, offset, size)
	}
	if err != nil {
		return 0, failure(kind, m.ep.conn, err)
	}
	if !m.enterMapping() {
		access := proto.Access{Word: m.remote, WordOffset: offset, Atomic: change, Result: result}
		return m.serveAtomic(ctx, r, kind, &access)
	}
	old, err = m.apply(offset, change, kind == proto.FetchAtomic)
	if err == nil && result != nil {
		*result = old
	}
	return old, r.record(kind, m.ep, size, err)
}

func (m *Remote) serveAtomic(ctx context.Context, r *Request, kind proto.Kind, a *proto.Access) (uint64, error) {
	c := m.ep.conn
	m.ep.member.Lock()
	if r != nil || kind == proto.Atomic {
		return 0, m.accessAndUnlock(ctx, r, kind, a, mem.Buffer{})
	}
	defer m.ep.unlockOnPanic()
	op := m.ep.getOp()
	return m.ep.waitWordAndUnlock(ctx, op, kind, c.Access(op, kind, a, mem.Buffer{}))
}

var errFetchOutlived = errors.New("the region closed during the operation, and was freed before this process went on")

// apply does an atomic operation through the mapping, which the caller has entered, and leaves the
// mapping. An operation that has begun counts as having come before the region's close.
func (m *Remote) apply(offset int, change mem.Atomic, fetches bool) (old uint64, err error) {
	end := offset + int(change.Size)
	err = m.revoked()
	if err != nil {
		return 0, m.leaveMapping(offset, end, err)
	}
	old = change.Apply(m.view.Data[offset:])
	if fetches && m.view.Wiped() {
		err = errFetchOutlived
	}
	err = m.leaveMapping(offset, end, err)
	if err != nil {
		return 0, proto.InDoubt(err)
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

func wordSize(size int) int {
	if size == 0 {
		return 8
	}
	return size
}

func (a Atomic) change() mem.Atomic {
	return mem.Atomic{Op: mem.AtomicOp(a.Op), Size: uint8(wordSize(a.Size)), Value: a.Value, Compare: a.Compare}
}

func (a Atomic) check() error {
	fits := func(v uint64) bool { return v>>32 == 0 || int64(v) == int64(int32(v)) }
	switch {
	case a.Op < AtomicAdd || a.Op > AtomicXor:
		return fmt.Errorf("the operation is %d, which is none of AtomicAdd, AtomicSwap and the others", uint8(a.Op))
	case wordSize(a.Size) == 8:
	case a.Size != 4:
		return badSize(a.Size)
	case !fits(a.Value):
		return tooWide(a.Value)
	case !fits(a.Compare):
		return tooWide(a.Compare)
	}
	return nil
}

func badSize(size int) error {
	return fmt.Errorf("the word's size is %d bytes, and must be 4 or 8", size)
}

func tooWide(v uint64) error { return fmt.Errorf("the value %#x does not fit in a word of 4 bytes", v) }
