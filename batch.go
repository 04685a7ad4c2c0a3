package weft

import (
	"cmp"
	"context"
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/wire"
)

// Block is one part of a batch: local memory, and where it belongs in a region.
type Block struct {
	Offset int // in the region
	Buffer Buffer
}

// PutBatch is Put for each of up to 262,144 blocks, in no set order, at about the
// speed of one put of their total size. If any block is out of bounds, none is
// put. The list is free again when the call returns, as it is for the Start form.
// The blocks may be of any kinds of memory, but of at most one GPU.
func (m *Remote) PutBatch(ctx context.Context, blocks []Block) error {
	return m.batch(ctx, nil, proto.Put, blocks)
}

// GetBatch is Get for each block, as PutBatch is Put.
func (m *Remote) GetBatch(ctx context.Context, blocks []Block) error {
	return m.batch(ctx, nil, proto.Get, blocks)
}

// StartPutBatch begins PutBatch on r, as Endpoint.StartSend does.
func (m *Remote) StartPutBatch(r *Request, blocks []Block) error {
	return m.batch(context.Background(), r.must(), proto.Put, blocks)
}

// StartGetBatch begins GetBatch on r, as Endpoint.StartSend does.
func (m *Remote) StartGetBatch(r *Request, blocks []Block) error {
	return m.batch(context.Background(), r.must(), proto.Get, blocks)
}

func (m *Remote) batch(ctx context.Context, r *Request, kind proto.Kind, blocks []Block) error {
	right := CanWrite
	if kind == proto.Get {
		right = CanRead
	}
	total, onDevice := 0, false
	err := m.admit(ctx, r, right, 0, 0)
	if err == nil {
		total, onDevice, err = m.measure(blocks)
	}
	if err != nil {
		return failure(kind, m.ep.conn, err)
	}
	if !onDevice && m.enterMapping() {
		return r.record(kind, m.ep, total, m.moveBlocks(ctx, blocks, total, kind == proto.Get))
	}
	b := proto.NewBatch()
	for _, block := range blocks {
		b.Add(block.Offset, block.Buffer.mem())
	}
	m.ep.member.Lock()
	return m.accessAndUnlock(ctx, r, kind, &proto.Access{Remote: m.remote, Batch: b}, mem.Buffer{})
}

// measure checks the blocks, and returns their total size and whether any is on a GPU.
func (m *Remote) measure(blocks []Block) (total int, onDevice bool, err error) {
	if len(blocks) > wire.MaxSpans {
		return 0, false, fmt.Errorf("%w: the batch has %d blocks, and the most is %d", ErrLimit, len(blocks), wire.MaxSpans)
	}
	var last *mem.Allocation
	var gpu mem.Device
	for i, b := range blocks {
		buf := b.Buffer.mem()
		if !within(b.Offset, buf.Len(), m.size) {
			return 0, false, fmt.Errorf("block %d: %w", i, outside(b.Offset, buf.Len(), m.size))
		}
		total += buf.Len()
		if !buf.IsCUDA() || buf.Allocation() == last {
			continue
		}
		last = buf.Allocation()
		if buf.OnDevice() {
			if onDevice && last.Device != gpu {
				return 0, false, fmt.Errorf("block %d is of another GPU than those before it", i)
			}
			gpu, onDevice = last.Device, true
		}
		err = last.Verify()
		if err != nil {
			return 0, false, fmt.Errorf("block %d: %w", i, err)
		}
	}
	if total > wire.MaxMessage {
		return 0, false, fmt.Errorf("%w: the batch has %d bytes, and the most is %d", ErrLimit, total, wire.MaxMessage)
	}
	return total, onDevice, nil
}

// moveBlocks copies a batch through the mapping, which the caller has entered, and leaves the mapping.
func (m *Remote) moveBlocks(ctx context.Context, blocks []Block, total int, get bool) (err error) {
	defer m.leaveOnPanic()
	v, copier := m.view, mapped.NewCopier(ctx, total)
	for err = m.revoked(); err == nil && len(blocks) > 0; {
		b := blocks[0]
		err = copier.Move(v.Data[b.Offset:b.Offset+b.Buffer.Len()], b.Buffer.mem(), get)
		blocks = blocks[1:]
		if err == nil && len(blocks) > 0 {
			err = m.revoked()
			if !get {
				err = proto.InDoubt(err) // The blocks so far have been written.
			}
		}
	}
	copier.Finish(v)
	if get {
		return m.leaveMapping(0, 0, cmp.Or(m.revoked(), err))
	}
	return m.leaveMapping(0, m.size, err)
}
