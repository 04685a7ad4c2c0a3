package weft

import (
	"context"
	"fmt"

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
// If the context ends first, the payload is not delivered. The handler may still
// get the header of a large message, whose Fetch then fails.
func (ep *Endpoint) SendActive(ctx context.Context, id int, header []byte, payload Buffer) error {
	if uint(id) >= wire.MaxHandlers || len(header) > wire.MaxHeader {
		return failure(proto.Active, ep.conn, checkActive(id, header))
	}
	return ep.sendActive(ctx, proto.Active, id, 0, header, payload)
}

// StartSendActive begins SendActive on r, as StartSend does.
func (ep *Endpoint) StartSendActive(r *Request, id int, header []byte, payload Buffer) error {
	n, c := ep.node, ep.conn
	err := checkActive(id, header)
	if err == nil {
		err = r.must().claim(n)
	}
	if err == nil {
		if n.driver.Enter(); c.TryActive(id, 0, header, payload.mem()) {
			r.op.Record(proto.Active, c, payload.Len(), nil)
		} else {
			err = c.SendActive(&r.op, id, 0, header, payload.mem())
		}
		n.driver.Leave()
	}
	if err != nil {
		return failure(proto.Active, c, err)
	}
	return nil
}

// Call is SendActive that waits for the handler's Message.Reply, and receives
// that into reply as Recv would. It returns the reply's length. If the context
// ends first, the handler may still run, and its reply is dropped.
func (ep *Endpoint) Call(ctx context.Context, id int, header []byte, payload, reply Buffer) (int, error) {
	n, c := ep.node, ep.conn
	err := checkActive(id, header)
	if err == nil {
		err = ctx.Err()
	}
	if err != nil {
		return 0, failure(proto.Call, c, err)
	}
	n.driver.Enter()
	answer := n.borrow()
	call, err := c.Expect(answer, reply.mem())
	if err == nil && answer.Pending() && !c.TryActive(id, call, header, payload.mem()) {
		request := n.borrow()
		failed := c.SendActive(request, id, call, header, payload.mem())
		if failed == nil {
			failed = n.await(ctx, request)
		}
		if n.giveBack(request); failed != nil {
			n.driver.Cancel(answer, failed)
		}
	}
	st, err := n.complete(ctx, answer, proto.Call, c, err)
	return st.Len, err
}

func (ep *Endpoint) sendActive(ctx context.Context, kind proto.Kind, lane int, call uint64, header []byte, payload Buffer) error {
	n, c := ep.node, ep.conn
	if err := ctx.Err(); err != nil {
		return failure(kind, c, err)
	}
	if n.driver.Enter(); c.TryActive(lane, call, header, payload.mem()) {
		n.driver.Leave()
		return nil
	}
	op := n.borrow()
	_, err := n.complete(ctx, op, kind, c, c.SendActive(op, lane, call, header, payload.mem()))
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
