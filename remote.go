package weft

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/wire"
)

// Remote is a peer's region, as an endpoint reaches it.
//
// An operation that exceeds its bounds or rights fails at once with ErrAccess.
// One on a region that has closed fails with ErrKeyRefused, except that a write
// which was on its way at the time is reported by Flush. A mapped write that has
// begun counts as having landed before the close.
//
// Operations are not ordered with each other, or with messages, except by
// Endpoint.Fence, Flush and PutSignal. If one fails after it may have taken effect, in
// part or in full, the error matches ErrMayHaveTakenEffect.
type Remote struct {
	_ [0]func() // This makes it not comparable, so that it may gain fields of any type.

	ep     *Endpoint
	remote *proto.Remote
	view   *mapped.View // It is nil unless the region is mapped.
	size   int
	rights Rights
}

// Attach returns the peer's region that has this key. It takes a round trip, so
// keep the Remote for as long as it is of use.
func (ep *Endpoint) Attach(ctx context.Context, key []byte) (*Remote, error) {
	switch {
	case ctx.Err() != nil:
		return nil, failure(proto.Attach, ep.conn, errs.Context(ctx))
	case len(key) != len(wire.Key{}) || key[0] != wire.KeyFormat:
		err := fmt.Errorf("%w: these %d bytes are not a region's key", ErrKeyRefused, len(key))
		return nil, failure(proto.Attach, ep.conn, err)
	}
	ep.member.Lock()
	defer ep.unlockOnPanic()
	op := ep.getOp()
	r, err := ep.conn.Attach(op, wire.Key(key))
	if _, err := ep.waitAndUnlock(ctx, op, proto.Attach, err); err != nil {
		return nil, err
	}
	return &Remote{ep: ep, remote: r, view: r.View, size: r.Size, rights: Rights(r.Rights)}, nil
}

// Len returns the region's size in bytes.
func (m *Remote) Len() int { return m.size }

// Rights returns what the region's owner allows.
func (m *Remote) Rights() Rights { return m.rights }

// Mapped reports whether the region is mapped into this process, or else why
// not. The calling goroutine then carries out each operation by itself, even
// one that a Start method begins. Otherwise the peer's node does, as it does
// for a buffer in GPU memory.
func (m *Remote) Mapped() (mapped bool, reason string) {
	if m.view == nil {
		return false, m.remote.Unmapped.Error()
	}
	return true, ""
}

// Native returns what the two sides' devices do to the region over RDMA, with no work
// for the owner's node, and if that is nothing, why. A put of up to 8,160 bytes is never
// native, and of the atomic operations only addition and compare-and-swap of 8 bytes are.
func (m *Remote) Native() (rights Rights, reason string) {
	if err := m.remote.NotNative; err != nil {
		return 0, err.Error()
	}
	return Rights(m.remote.Native), ""
}

// Flush is Endpoint.Flush, but fails for a dropped write only if that was to
// this region, and then every time.
func (m *Remote) Flush(ctx context.Context) error { return m.ep.flush(ctx, m.remote) }

// Close gives the region up. Operations whose calls have returned go on, and
// later ones fail with net.ErrClosed. The end of the endpoint frees a Remote too.
func (m *Remote) Close() error {
	m.ep.member.Lock()
	defer m.ep.member.Unlock()
	if !m.remote.Close() {
		return fmt.Errorf("weft: close a region of %s: %w", m.ep, net.ErrClosed)
	}
	return nil
}

func (m *Remote) allows(right Rights, offset, n int) bool {
	return m.rights&right != 0 && within(offset, n, m.size)
}

// refusal says why the region does not allow an access.
func (m *Remote) refusal(right Rights, offset, n int) error {
	if m.rights&right == 0 {
		return fmt.Errorf("%w: it needs the %v right, and the region has %v", ErrAccess, right, m.rights)
	}
	return outside(offset, n, m.size)
}

// admit checks what every operation needs. r is nil for a blocking one.
func (m *Remote) admit(ctx context.Context, r *Request, right Rights, offset, n int) error {
	switch {
	case !m.allows(right, offset, n):
		return m.refusal(right, offset, n)
	case r != nil:
		return r.reserve(m.ep)
	}
	return errs.Context(ctx)
}

// enterMapping reports whether the operation can go through the mapping. If so, the memory stays mapped
// until the caller calls leaveMapping.
func (m *Remote) enterMapping() bool { return m.view != nil && m.view.Enter() }

// enterMappingFor is enterMapping for a put or get. It returns false for GPU memory, which the processor
// cannot copy.
func (m *Remote) enterMappingFor(buf mem.Buffer) bool { return !buf.OnDevice() && m.enterMapping() }

// revoked fails if the owner has closed the mapped region. An operation asks before it begins. One
// that reads asks again afterwards, since what it read may have been freed. One that only writes
// does not: the owner may have closed because it saw that very write.
func (m *Remote) revoked() error {
	if m.view.Revoked() {
		return proto.ErrRevoked
	}
	return nil
}

// leaveMapping ends an operation through the mapping, and returns its final error. The operation has
// written the bytes from lo up to hi, if any, followed by a memory barrier. The owner is woken if it
// sleeps on them.
func (m *Remote) leaveMapping(lo, hi int, err error) error {
	v := m.view
	if uint(hi-lo-1) < 8 {
		m.ep.lastWord.Note(v.Data[lo:])
	}
	wakes := lo < hi && v.Wakes(lo, hi)
	open := v.Leave()
	if wakes || !open {
		m.ep.member.Lock()
		if wakes {
			m.remote.WakePeer()
		}
		// The connection may have ended before the write, so the peer may have missed it. An orderly close
		// by the peer does not count, since that may be its response to this very write.
		if ended := m.ep.conn.SendErr(); err == nil && !errors.Is(ended, io.EOF) {
			err = ended
		}
		m.ep.member.Unlock()
	}
	// A write gets the bare ErrRevoked only from the check before it began, and then it had no effect.
	if err != nil && lo < hi && err != proto.ErrRevoked { //nolint:errorlint // see above
		return proto.InDoubt(err)
	}
	return err
}

// accessAndUnlock gives the engine an operation that cannot go through a mapping, and waits for it if r is
// nil. It releases the endpoint's lock, which the caller has taken.
func (m *Remote) accessAndUnlock(
	ctx context.Context, r *Request, kind proto.Kind, a *proto.Access, buf mem.Buffer,
) error {
	c := m.ep.conn
	defer m.ep.unlockOnPanic()
	if r == nil {
		op := m.ep.getOp()
		_, err := m.ep.waitAndUnlock(ctx, op, kind, c.Access(op, kind, a, buf))
		return err
	}
	err := c.Access(&r.op, kind, a, buf)
	m.ep.member.Unlock()
	if err != nil {
		return failure(kind, c, err)
	}
	return nil
}
