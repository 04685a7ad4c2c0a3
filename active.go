package weft

import (
	"context"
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
// one fails with ErrNoHandler, and for a small one the next Flush does. Once
// the peer is known to be shutting down, the error is ErrShutdown.
//
// If the context ends first, the handler may still get the header of a large message,
// and the error then matches ErrMayHaveTakenEffect. Its Fetch fails unless every byte had left.
func (ep *Endpoint) SendActive(ctx context.Context, id int, header []byte, payload Buffer) error {
	if uint(id) >= wire.MaxHandlers || len(header) > wire.MaxHeader {
		return failure(proto.Active, ep.conn, checkActive(id, header))
	}
	if ctx.Err() != nil {
		return failure(proto.Active, ep.conn, errs.Context(ctx))
	}
	safe := len(header) == 0 && payload.mem().Touch() || faultIsFatal()
	ep.member.Lock()
	if safe && ep.conn.TryActive(id, 0, header, payload.mem()) {
		ep.member.Unlock()
		return nil
	}
	return ep.sendActiveAndUnlock(ctx, id, header, payload)
}

// StartSendActive begins SendActive on r, as StartSend does.
func (ep *Endpoint) StartSendActive(r *Request, id int, header []byte, payload Buffer) error {
	c := ep.conn
	err := checkActive(id, header)
	if err == nil {
		err = r.must().reserve(ep)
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

// sendActiveAndUnlock is the slow path of SendActive.
// It releases the endpoint's lock, which the caller has taken.
func (ep *Endpoint) sendActiveAndUnlock(ctx context.Context, id int, header []byte, payload Buffer) error {
	defer ep.unlockOnPanic()
	op := ep.getOp()
	_, err := ep.waitAndUnlock(ctx, op, proto.Active, ep.conn.Active.Send(op, id, 0, header, payload.mem()))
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
