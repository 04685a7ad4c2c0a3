package weft

import (
	"context"
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/wire"
)

var (
	errNotCall  = errors.New("the message is not a call, so nothing waits for a reply")
	errAnswered = errors.New("the call has been answered already")
	errNilError = errors.New("the error is nil")
)

// IsCall reports whether the message came from a call, which waits for a reply.
func (m Message) IsCall() bool { return m.call != nil }

// Reply answers a call, and returns when buf may be reused. Any goroutine may
// reply, also after the handler has returned. A second answer is dropped. If the
// deadline has passed, or the caller is known to have given up, closed or been lost,
// the error is ErrAbandoned.
func (m Message) Reply(ctx context.Context, buf Buffer) error {
	return m.Peer.reply(ctx, m.call, nil, nil, buf)
}

// ReplyWith is Reply with a header, of at most 4 KiB.
func (m Message) ReplyWith(ctx context.Context, header []byte, buf Buffer) error {
	return m.Peer.reply(ctx, m.call, nil, header, buf)
}

// ReplyError is Reply that fails the call, whose caller gets err as a *CallError. It never waits.
func (m Message) ReplyError(err error) error {
	ep := m.Peer
	switch {
	case m.call == nil:
		return failure(proto.Reply, ep.conn, errNotCall)
	case err == nil:
		return failure(proto.Reply, ep.conn, errNilError)
	}
	code, text := flatten(err)
	ep.member.Lock()
	defer ep.unlock()
	if !m.call.Open() {
		return failed(proto.Reply, ep.conn, whyClosed(m.call))
	}
	m.inbox.Counts.Failed.Add(1)
	ep.conn.Active.Fail(m.call, code, text)
	return nil
}

// whyClosed returns the outcome of an answer to a call that is not open.
func whyClosed(call *proto.IncomingCall) error {
	switch {
	case !call.Answered():
		return call.Ended()
	case call.Concurrent:
		return errAnswered
	}
	return nil
}

// reply answers a call, which is nil if the message was none. The job is nil for a Handler's.
func (ep *Endpoint) reply(
	ctx context.Context, call *proto.IncomingCall, job *proto.Job, header []byte, buf Buffer,
) error {
	switch {
	case call == nil:
		return failure(proto.Reply, ep.conn, errNotCall)
	case len(header) > wire.MaxHeader:
		return failure(proto.Reply, ep.conn, longHeader(len(header)))
	}
	// For the handler's own context, Open and the deadline say whether the caller waits, in less time than Err.
	// Each nanosecond here counts several times, because the peer takes back the cache line of the reply.
	own, _ := ctx.(*callContext)
	live := own.call() == call && call.Watch.Load() == nil || ctx.Err() == nil
	safe := live && !call.Expired() && (len(header) == 0 && buf.mem().Touch() || faultIsFatal())
	ep.member.Lock()
	if safe && call.Open() && ep.conn.TryActive(wire.ReplyChannel, call.Number, header, buf.mem()) {
		ep.member.Unlock()
		return nil
	}
	return ep.replyAndUnlock(ctx, call, job, header, buf)
}

// replyAndUnlock is the slow path of reply.
// It releases the endpoint's lock, which the caller has taken.
func (ep *Endpoint) replyAndUnlock(
	ctx context.Context, call *proto.IncomingCall, job *proto.Job, header []byte, buf Buffer,
) error {
	defer ep.unlock()
	c := ep.conn
	if !call.Open() {
		return failed(proto.Reply, c, whyClosed(call))
	}
	if call.Expired() {
		c.Active.Fail(call, 0, "") // The call would otherwise stay open for as long as its caller is stopped.
		return failure(proto.Reply, c, proto.ErrCallExpired)
	}
	err := errs.Context(ctx)
	if err == nil {
		op := ep.getOp()
		defer ep.putOp(op)
		err = c.Active.Send(op, wire.ReplyChannel, call.Number, header, buf.mem())
		if err == nil {
			err = ep.awaitFor(ctx, op, job)
		}
	}
	gone := errors.Is(call.Ended(), ErrAbandoned) || errors.Is(err, ErrPeerLost) || call.Expired()
	if err != nil && gone && !errors.Is(err, ErrAbandoned) {
		err = fmt.Errorf("%w: %w", ErrAbandoned, err)
	}
	return failed(proto.Reply, c, err)
}
