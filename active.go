package weft

import (
	"context"
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/wire"
)

// SendActive sends a message to the peer's handler for id, and returns when
// header and payload may be reused. The header is at most 4 KiB. If the two
// exceed Path.EagerLimit, it waits until the handler has fetched the payload or
// returned. Any message waits while the handler is 1,024 messages or 1 MiB behind.
//
// Messages for one id are handled in the order sent, and are not ordered with
// any others. If the peer has no such handler, the message is dropped: a large
// one fails with ErrNoHandler, and for a small one the next Flush does.
//
// If the context ends first, the handler may still get the header of a large message,
// and the error then matches ErrMayHaveTakenEffect. Its Fetch fails unless every byte had left.
func (ep *Endpoint) SendActive(ctx context.Context, id int, header []byte, payload Buffer) error {
	if uint(id) >= wire.MaxHandlers || len(header) > wire.MaxHeader {
		return failure(proto.Active, ep.conn, checkActive(id, header))
	}
	return ep.sendActive(ctx, proto.Active, id, 0, header, payload)
}

// StartSendActive begins SendActive on r, as StartSend does.
func (ep *Endpoint) StartSendActive(r *Request, id int, header []byte, payload Buffer) error {
	c := ep.conn
	err := checkActive(id, header)
	if err == nil {
		err = r.must().claim(ep)
	}
	if err != nil {
		return failure(proto.Active, c, err)
	}
	ep.member.Lock()
	defer ep.unlock()
	if c.TryActive(id, 0, header, payload.mem()) {
		r.op.Record(proto.Active, c, payload.Len(), nil)
		return nil
	}
	return failed(proto.Active, c, c.Active.Send(&r.op, id, 0, header, payload.mem()))
}

// Call is SendActive that waits for the handler's Message.Reply, and receives
// that into reply as Recv would. It returns the reply's length. If the context
// ends first, the reply is dropped. Any error matches ErrMayHaveTakenEffect
// if the handler may have run, or may still run.
func (ep *Endpoint) Call(ctx context.Context, id int, header []byte, payload, reply Buffer) (int, error) {
	c := ep.conn
	err := checkActive(id, header)
	if err == nil {
		err = errs.Context(ctx)
	}
	if err != nil {
		return 0, failure(proto.Call, c, err)
	}
	ep.member.Lock()
	defer ep.unlock()
	answer := ep.getOp()
	defer ep.putOp(answer)
	call, err := c.Active.ExpectReply(answer, reply.mem())
	if err == nil && !answer.Pending() {
		err = answer.Err
	}
	if err == nil && !c.TryActive(id, call, header, payload.mem()) {
		err = ep.sendCall(ctx, answer, id, call, header, payload)
	}
	if err != nil {
		return 0, failure(proto.Call, c, err)
	}
	err = ep.await(ctx, answer)
	if err != nil && !errors.Is(err, ErrNoHandler) {
		err = proto.InDoubt(err)
	}
	if !answer.Described {
		return 0, failed(proto.Call, c, err)
	}
	return answer.Len, failed(proto.Call, c, err)
}

// sendCall is the slow path of a call's request. If it returns an error, answer has completed.
func (ep *Endpoint) sendCall(
	ctx context.Context, answer *proto.Op, id int, call uint64, header []byte, payload Buffer,
) error {
	request := ep.getOp()
	err := ep.conn.Active.Send(request, id, call, header, payload.mem())
	if err == nil {
		err = ep.await(ctx, request)
	}
	ep.putOp(request)
	if err == nil {
		return nil
	}
	ep.conn.Cancel(answer, err)
	// A handler may reply without fetching. But if it wanted the payload and did not get it, its reply is worthless.
	if answer.Err == nil && !errors.Is(err, ErrLimit) && !errors.Is(err, ErrInterrupted) {
		return nil
	}
	return err
}

func (ep *Endpoint) sendActive(
	ctx context.Context, kind proto.Kind, id int, call uint64, header []byte, payload Buffer,
) error {
	c := ep.conn
	if ctx.Err() != nil {
		return failure(kind, c, errs.Context(ctx))
	}
	safe := len(header) == 0 && payload.mem().Touch() || faultIsFatal()
	ep.member.Lock()
	if safe && c.TryActive(id, call, header, payload.mem()) {
		ep.member.Unlock()
		return nil
	}
	return ep.sendActiveAndUnlock(ctx, kind, id, call, header, payload)
}

// sendActiveAndUnlock is the slow path of sendActive.
// It releases the endpoint's lock, which the caller has taken.
func (ep *Endpoint) sendActiveAndUnlock(
	ctx context.Context, kind proto.Kind, id int, call uint64, header []byte, payload Buffer,
) error {
	c := ep.conn
	defer ep.unlockOnPanic()
	op := ep.getOp()
	_, err := ep.waitAndUnlock(ctx, op, kind, c.Active.Send(op, id, call, header, payload.mem()))
	return err
}

func checkActive(id int, header []byte) error {
	switch {
	case uint(id) >= wire.MaxHandlers:
		return badID(id)
	case len(header) > wire.MaxHeader:
		return longHeader(len(header))
	}
	return nil
}

func badID(id int) error {
	return fmt.Errorf("%w: the handler's id is %d, and must be from 0 to %d", ErrLimit, id, wire.MaxHandlers-1)
}

func longHeader(size int) error {
	return fmt.Errorf("%w: the header has %d bytes, and the most is %d", ErrLimit, size, wire.MaxHeader)
}
