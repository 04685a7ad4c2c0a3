package weft

import (
	"context"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/proto"
)

// Reply is the answer to a call. Its memory is the caller's.
type Reply struct {
	Header []byte

	// Payload is nil unless Weft has allocated it.
	Payload []byte

	// Len is the length of the payload that was sent, even if the call's buffer held less.
	Len int
}

// Call is SendActive that waits for the handler's reply, and receives its payload into reply as
// Recv would. It returns the payload's length. If the handler fails, the error is a *CallError.
//
// The context's deadline and its cancellation reach the handler. If the context ends first,
// a call that still waits when the peer learns of it is not started, and a reply is dropped. Any error
// matches ErrMayHaveTakenEffect if the handler may have run, or may still run. If it does
// not, the call is safe to repeat.
func (ep *Endpoint) Call(ctx context.Context, id int, header []byte, payload, reply Buffer) (int, error) {
	c := ep.conn
	spec, err := specify(ctx, id, header, proto.IntoBuffer)
	if err != nil {
		return 0, failure(proto.Call, c, err)
	}
	ep.member.Lock()
	defer ep.unlock()
	op := ep.getOp()
	defer ep.putOp(op)
	if err := c.Active.Call(op, id, header, payload.mem(), reply.mem(), &spec); err != nil {
		return 0, failure(proto.Call, c, err)
	}
	err = failed(proto.Call, c, ep.await(ctx, op))
	if !op.Described {
		return 0, err
	}
	return op.Len, err
}

// CallAlloc is Call for a reply of unknown size. Weft allocates its memory, up to 1 GiB. A
// larger reply is dropped, and the error is ErrLimit.
func (ep *Endpoint) CallAlloc(ctx context.Context, id int, header []byte, payload Buffer) (Reply, error) {
	var large []byte
	reply, err := ep.callAndHold(ctx, id, header, payload, proto.HeldIfLarge, func(size int) (_ Buffer, err error) {
		large, err = allocate(size)
		return Bytes(large), err
	})
	if err == nil && large != nil {
		reply.Payload = large
	}
	return reply, err
}

// CallFunc is Call that gets the reply's buffer from alloc, once the size is known. If alloc
// fails, the reply is dropped.
func (ep *Endpoint) CallFunc(
	ctx context.Context, id int, header []byte, payload Buffer, alloc Allocator,
) (Reply, error) {
	return ep.callAndHold(ctx, id, header, payload, proto.Held, alloc)
}

func (ep *Endpoint) callAndHold(
	ctx context.Context, id int, header []byte, payload Buffer, memory proto.ReplyMemory, alloc Allocator,
) (Reply, error) {
	c := ep.conn
	spec, err := specify(ctx, id, header, memory)
	if err != nil {
		return Reply{}, failure(proto.Call, c, err)
	}
	ep.member.Lock()
	defer ep.unlock()
	op := ep.getOp()
	defer ep.putOp(op)
	if err := c.Active.Call(op, id, header, payload.mem(), mem.Buffer{}, &spec); err != nil {
		return Reply{}, failure(proto.Call, c, err)
	}
	err = ep.await(ctx, op)
	if op.HoldsReply() {
		ep.fetchReply(op, alloc)
		err = ep.await(ctx, op)
	}
	reply := replyOf(op)
	op.Reply = proto.ReplyParts{}
	return reply, failed(proto.Call, c, err)
}

// fetchReply releases the lock while alloc runs, and has the call go on with what that returns.
func (ep *Endpoint) fetchReply(op *proto.Op, alloc Allocator) {
	var buf Buffer
	err := errUnwound
	defer func() {
		ep.member.Lock()
		if err != nil {
			ep.conn.Active.DropReply(op, err)
		} else {
			ep.conn.Active.FetchReply(op, buf.mem())
		}
	}()
	size := op.Len
	ep.member.Unlock()
	buf, err = alloc(size)
}

// StartCall begins Call on r, as StartSend does. The context is that of the whole call, so
// its end cancels r. Status.Len is the length of the reply, and Request.Reply has its header.
func (ep *Endpoint) StartCall(ctx context.Context, r *Request, id int, header []byte, payload, reply Buffer) error {
	return ep.startCall(ctx, r, id, header, payload, reply, proto.IntoBuffer)
}

// StartCallAlloc begins CallAlloc on r, as StartCall does. Request.Reply has the reply.
func (ep *Endpoint) StartCallAlloc(ctx context.Context, r *Request, id int, header []byte, payload Buffer) error {
	return ep.startCall(ctx, r, id, header, payload, Buffer{}, proto.Allocated)
}

func (ep *Endpoint) startCall(
	ctx context.Context, r *Request, id int, header []byte, payload, reply Buffer, memory proto.ReplyMemory,
) error {
	c, op := ep.conn, &r.op
	spec, err := specify(ctx, id, header, memory)
	if err == nil {
		err = r.reserve(ep)
	}
	if err != nil {
		return failure(proto.Call, c, err)
	}
	cancellable := ctx.Done() != nil
	ep.member.Lock()
	defer ep.unlock()
	if err := c.Active.Call(op, id, header, payload.mem(), reply.mem(), &spec); err != nil {
		return failure(proto.Call, c, err)
	}
	if cancellable && op.Pending() {
		ep.cancelWith(ctx, op)
	}
	return nil
}

// cancelWith has a pending call cancelled when the context ends.
func (ep *Endpoint) cancelWith(ctx context.Context, op *proto.Op) {
	mark := op.Mark()
	op.OnEnd(context.AfterFunc(ctx, func() {
		cause := errs.Context(ctx)
		ep.withLock(func() {
			if op.Mark() == mark {
				ep.conn.Cancel(op, ep.explain(cause, op))
			}
		})
	}))
}

// Reply returns the reply to a call that has completed. It is zero for any other request, and if no reply came.
func (r *Request) Reply() Reply {
	if r.op.Running() || r.op.Kind != proto.Call {
		return Reply{}
	}
	return replyOf(&r.op)
}

func replyOf(op *proto.Op) Reply {
	if !op.Described {
		return Reply{}
	}
	return Reply{Header: op.Reply.Header, Payload: op.Reply.Payload, Len: op.Len}
}

// specify checks the arguments of a call.
func specify(ctx context.Context, id int, header []byte, memory proto.ReplyMemory) (proto.CallSpec, error) {
	spec := proto.CallSpec{Memory: memory}
	if deadline, ok := ctx.Deadline(); ok {
		spec.Deadline = deadline
	}
	if err := checkActive(id, header); err != nil {
		return spec, err
	}
	return spec, errs.Context(ctx)
}
