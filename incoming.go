package weft

import (
	"context"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/proto"
)

// Incoming is an active message or a call that a ConcurrentHandler has been given. The handler owns
// it, and may keep and change the header and the payload. A fetch or a reply must begin before the
// handler returns.
type Incoming struct {
	// Peer is the endpoint that carried the message, and ID is the id that it was sent to.
	Peer *Endpoint
	ID   int

	// Header may be replaced, as by middleware that takes its own part off the front.
	Header []byte

	job *proto.Job

	mu   sync.Mutex // It is taken before the endpoint's lock.
	held []byte     // Payload has fetched this.
}

// Len returns the size of the payload.
func (in *Incoming) Len() int { return in.job.Len }

// IsCall reports whether the message came from a call, which waits for a reply.
func (in *Incoming) IsCall() bool { return in.job.Incoming != nil }

// Payload returns the payload. One that was too large to come with its header is fetched by the first
// call, into memory that Weft allocates. Over 1 GiB, the error is ErrLimit. To set a lower limit, look at
// Len first; to pick the memory, use Fetch instead.
func (in *Incoming) Payload(ctx context.Context) ([]byte, error) {
	if !in.job.Announced() {
		return in.job.Payload(), nil
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.held != nil {
		return in.held, nil
	}
	ep := in.Peer
	payload, err := allocate(in.Len())
	if err != nil {
		return nil, failure(proto.Fetch, ep.conn, err)
	}
	if err := in.Fetch(ctx, Bytes(payload)); err != nil {
		return nil, err
	}
	ep.withLock(func() { ep.conn.Active.Hold(proto.Ticket{Job: in.job}, payload) })
	in.held = payload
	return payload, nil
}

// Fetch receives the payload into buf, as Message.Fetch does.
func (in *Incoming) Fetch(ctx context.Context, buf Buffer) error {
	return in.Peer.fetch(ctx, proto.Ticket{Job: in.job}, &in.job.Context, buf.mem())
}

// Reply answers a call, and returns when buf may be reused. If the deadline has passed, or the
// caller is known to have given up, closed or been lost, the error is ErrAbandoned.
// A second reply is an error.
func (in *Incoming) Reply(ctx context.Context, buf Buffer) error {
	return in.Peer.reply(ctx, in.job.Incoming, in.job, nil, buf)
}

// ReplyWith is Reply with a header, of at most 4 KiB.
func (in *Incoming) ReplyWith(ctx context.Context, header []byte, buf Buffer) error {
	return in.Peer.reply(ctx, in.job.Incoming, in.job, header, buf)
}

// fetch receives the payload of a handler's message. The call is nil if the handler has the node's context.
func (ep *Endpoint) fetch(ctx context.Context, t proto.Ticket, call *proto.IncomingCall, buf mem.Buffer) error {
	c := ep.conn
	ended := errs.Context(ctx)
	ep.member.Lock()
	defer ep.unlock()
	// What is here already needs no wait, and can be had while the node closes. And if the call has ended,
	// the fetch says better than the context what has become of the payload.
	if ended != nil && !c.Active.HasPayload(t) && (call == nil || call.Ended() == nil) {
		return failure(proto.Fetch, c, ended)
	}
	op := ep.getOp()
	defer ep.putOp(op)
	err := c.Active.Fetch(op, t, buf)
	if err == nil {
		err = ep.awaitFor(ctx, op, t.Job)
	}
	return failed(proto.Fetch, c, err)
}

// stallTime is how long a ConcurrentHandler waits for a peer that moves no bytes before it makes way for others.
const stallTime = 100 * time.Millisecond

// awaitFor is await on behalf of a job, which may be nil.
func (ep *Endpoint) awaitFor(ctx context.Context, op *proto.Op, job *proto.Job) error {
	defer ep.abandonIfPending(op)
	for job != nil && op.Pending() && ctx.Err() == nil {
		before := ep.conn.Traffic()
		limited, stop := context.WithTimeout(ctx, stallTime)
		_ = ep.member.Wait(limited, op) // The loop looks at op.
		stop()
		if op.Pending() && ep.conn.Traffic() == before {
			job.SetStalled(true)
			defer job.SetStalled(false)
			break
		}
	}
	return ep.await(ctx, op)
}
