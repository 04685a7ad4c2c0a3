package weft

import (
	"context"
	"errors"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/proto"
)

// Put copies buf to the region at offset, and returns when buf may be reused.
// That does not mean that the bytes have landed; see Flush. A put of 4 or 8
// bytes to a word that is aligned for them lands in one piece.
func (m *Remote) Put(ctx context.Context, offset int, buf Buffer) error {
	return m.put(ctx, nil, offset, buf.mem())
}

// Get fills buf from the region at offset. If it fails, buf holds nothing of use.
func (m *Remote) Get(ctx context.Context, offset int, buf Buffer) error {
	return m.get(ctx, nil, offset, buf.mem())
}

// StartPut begins Put on r, as Endpoint.StartSend does.
func (m *Remote) StartPut(r *Request, offset int, buf Buffer) error {
	return m.put(context.Background(), r.must(), offset, buf.mem())
}

// StartGet begins Get on r, as Endpoint.StartSend does.
func (m *Remote) StartGet(r *Request, offset int, buf Buffer) error {
	return m.get(context.Background(), r.must(), offset, buf.mem())
}

func (m *Remote) put(ctx context.Context, r *Request, offset int, buf mem.Buffer) error {
	if err := m.admit(ctx, r, CanWrite, offset, buf.Len()); err != nil {
		return failure(proto.Put, m.ep.conn, err)
	}
	safe := buf.Touch() || faultIsFatal()
	if m.enterMappingFor(buf) {
		return r.record(proto.Put, m.ep, buf.Len(), m.write(ctx, offset, buf, safe))
	}
	m.ep.member.Lock()
	if !safe || !m.remote.TryPut(offset, buf) {
		return m.accessAndUnlock(ctx, r, proto.Put, &proto.Access{Remote: m.remote, Offset: offset}, buf)
	}
	if r != nil {
		r.op.Record(proto.Put, m.ep.conn, buf.Len(), nil)
	}
	m.ep.member.Unlock()
	return nil
}

// write does a put through the mapping, which the caller has entered, and leaves the mapping. With safe
// set, the copy cannot end in a recovered fault.
func (m *Remote) write(ctx context.Context, offset int, buf mem.Buffer, safe bool) error {
	end := offset + buf.Len()
	err := m.revoked()
	switch block := m.view.Data[offset:end]; {
	case err != nil:
	case safe && !buf.IsCUDA():
		err = m.view.Put(ctx, block, buf)
	default:
		err = m.copyGuarded(ctx, m.view.Put, block, buf)
	}
	return m.leaveMapping(offset, end, err)
}

func (m *Remote) get(ctx context.Context, r *Request, offset int, buf mem.Buffer) error {
	if err := m.admit(ctx, r, CanRead, offset, buf.Len()); err != nil {
		return failure(proto.Get, m.ep.conn, err)
	}
	if !m.enterMappingFor(buf) {
		m.ep.member.Lock()
		return m.accessAndUnlock(ctx, r, proto.Get, &proto.Access{Remote: m.remote, Offset: offset}, buf)
	}
	var err error
	switch block := m.view.Data[offset : offset+buf.Len()]; {
	case m.view.Revoked():
	case !buf.IsCUDA() && faultIsFatal():
		err = m.view.Get(ctx, block, buf)
	default:
		err = m.copyGuarded(ctx, m.view.Get, block, buf)
	}
	if m.view.Revoked() {
		err = proto.ErrRevoked
	}
	return r.record(proto.Get, m.ep, buf.Len(), m.leaveMapping(0, 0, err))
}

// mappedCopy is a mapped.View's Put or Get.
type mappedCopy func(ctx context.Context, block []byte, buf mem.Buffer) error

// copyGuarded makes a copy through the mapping that could fault and be recovered, or whose
// buffer is from package cuda and may have been taken back.
func (m *Remote) copyGuarded(ctx context.Context, move mappedCopy, block []byte, buf mem.Buffer) error {
	defer m.leaveOnPanic()
	if buf.IsCUDA() {
		return buf.Allocation().Use(func() error { return move(ctx, block, buf) })
	}
	return move(ctx, block, buf)
}

// Signal is a change to an aligned 8-byte word that follows a put.
type Signal struct {
	// In is the region of the word, on the same endpoint. Nil means the put's own.
	// It needs CanAtomic.
	In *Remote

	Offset int
	Value  uint64
	Add    bool // add Value to the word, and do not replace it
}

// PutSignal is Put, and then the signal: whoever sees that sees all of buf. It
// is not ordered with other operations, and the signal adds no round trip. If the
// put is cancelled or dropped, there is no signal.
func (m *Remote) PutSignal(ctx context.Context, offset int, buf Buffer, s Signal) error {
	return m.putSignal(ctx, nil, offset, buf.mem(), s)
}

// StartPutSignal begins PutSignal on r, as Endpoint.StartSend does.
func (m *Remote) StartPutSignal(r *Request, offset int, buf Buffer, s Signal) error {
	return m.putSignal(context.Background(), r.must(), offset, buf.mem(), s)
}

var errOtherEndpoint = errors.New("the signal's region is attached to another endpoint")

func (m *Remote) putSignal(ctx context.Context, r *Request, offset int, buf mem.Buffer, s Signal) error {
	in, change := s.In, mem.Atomic{Op: mem.Swap, Size: 8, Value: s.Value}
	if in == nil {
		in = m
	}
	if s.Add {
		change.Op = mem.Add
	}
	err := errOtherEndpoint
	if in.ep == m.ep {
		err = in.checkWord(s.Offset, 8)
	}
	if err == nil {
		err = m.admit(ctx, r, CanWrite, offset, buf.Len())
	}
	if err != nil {
		return failure(proto.Put, m.ep.conn, err)
	}
	a := proto.Access{Remote: m.remote, Offset: offset, Word: in.remote, WordOffset: s.Offset, Atomic: change}
	if m.enterMappingFor(buf) {
		err = m.write(ctx, offset, buf, faultIsFatal())
		if err != nil {
			return r.record(proto.Put, m.ep, buf.Len(), err)
		}
		if in.enterMapping() {
			_, err = in.apply(s.Offset, change, false)
			return r.record(proto.Put, m.ep, buf.Len(), proto.InDoubt(err))
		}
		a.Remote, a.Written = nil, true
	}
	m.ep.member.Lock()
	return m.accessAndUnlock(ctx, r, proto.Put, &a, buf)
}
