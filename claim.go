package weft

import (
	"context"
	"errors"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/proto"
)

// Claim is a message that has been set aside, so that no other receive, claim or probe
// can get it. End it with Recv, StartRecv, Discard or Release. It must not be copied.
//
// Until then the message counts against Config.MaxUnmatched and MaxUnmatchedBytes, snapshots
// list it, and a send that waits for its receive goes on waiting. Its sender can still
// withdraw it, and closing its endpoint drops it.
type Claim struct {
	Status

	claimed proto.Claimed
}

var errNoClaim = errors.New("weft: receive: the Claim holds no message; get one from Endpoint.Claim or Node.Claim")

// Claim waits for a message that m selects, and sets it aside without receiving it. It takes
// its turn among receives, and fails as RecvMatch does. After an error it has claimed nothing.
func (ep *Endpoint) Claim(ctx context.Context, m Match) (*Claim, error) { return newClaim(ctx, ep, m) }

// Claim is Endpoint.Claim for a message from any peer, which the Claim's Peer names.
func (n *Node) Claim(ctx context.Context, m Match) (*Claim, error) { return newClaim(ctx, n, m) }

// claimer is an Endpoint or a Node.
type claimer interface {
	// claim fills in c. Its errors name the operation as one of that kind.
	claim(ctx context.Context, m Match, kind proto.Kind, c *Claim) error
}

func newClaim(ctx context.Context, from claimer, m Match) (*Claim, error) {
	c, returned := new(Claim), false
	defer func() {
		if !returned { // A poll can panic for another buffer's fault, after it has answered the claim.
			c.Release()
		}
	}()
	if err := from.claim(ctx, m, proto.Claim, c); err != nil {
		return nil, err
	}
	returned = true
	return c, nil
}

func (ep *Endpoint) claim(ctx context.Context, m Match, kind proto.Kind, c *Claim) (err error) {
	if ctx.Err() != nil {
		return failure(kind, ep.conn, errs.Context(ctx))
	}
	ep.member.Lock()
	defer ep.unlockOnPanic()
	op := ep.getOp()
	c.Status, err = ep.waitAndUnlock(ctx, op, kind, ep.conn.Claim(op, uint64(m.Tag), uint64(m.Ignore), &c.claimed))
	return err
}

func (n *Node) claim(ctx context.Context, m Match, kind proto.Kind, c *Claim) (err error) {
	if ctx.Err() != nil {
		return failure(kind, nil, errs.Context(ctx))
	}
	op := getNodeOp()
	c.Status, err = n.waitAndPut(ctx, op, kind, n.engine.Claim(op, uint64(m.Tag), uint64(m.Ignore), &c.claimed))
	return err
}

// Recv receives the message into buf, as Endpoint.Recv does. If the context ends first,
// the message stays claimed. Any other outcome of the receive ends the claim.
//
// It fails with ErrInterrupted if the sender has withdrawn the message, with ErrPeerLost if
// the peer was lost before all of it had come, and with net.ErrClosed if this side has closed
// the endpoint. It is an error to call it while another receive has the message, or after one.
func (c *Claim) Recv(ctx context.Context, buf Buffer) (Status, error) {
	ep := c.endpoint()
	if ep == nil {
		return Status{}, errNoClaim
	}
	if ctx.Err() != nil {
		return Status{}, failure(proto.Recv, ep.conn, errs.Context(ctx))
	}
	return c.recv(ctx, ep, buf)
}

// recv is Recv that begins even if the context has ended.
func (c *Claim) recv(ctx context.Context, ep *Endpoint, buf Buffer) (Status, error) {
	ep.member.Lock()
	defer ep.unlockOnPanic()
	op := ep.getOp()
	return ep.waitAndUnlock(ctx, op, proto.Recv, ep.conn.RecvClaimed(op, &c.claimed, buf.mem()))
}

// StartRecv begins Recv on r, as Endpoint.StartSend does. If r is cancelled, the message stays claimed.
func (c *Claim) StartRecv(r *Request, buf Buffer) error {
	ep := c.endpoint()
	if ep == nil {
		return errNoClaim
	}
	if err := r.moveTo(ep); err != nil {
		return failure(proto.Recv, ep.conn, err)
	}
	ep.member.Lock()
	defer ep.unlock()
	return failed(proto.Recv, ep.conn, ep.conn.RecvClaimed(&r.op, &c.claimed, buf.mem()))
}

// Discard drops the message, and does not wait. As with truncation, the sender sees no
// error. It does nothing while a receive has the message, or once the claim has ended.
func (c *Claim) Discard() {
	if ep := c.endpoint(); ep != nil {
		op := new(proto.Op) // It may outlast this call.
		ep.withLock(func() { ep.conn.Discard(op, &c.claimed) })
	}
}

// Release gives the message back for any receive to take, at its old place among those that
// wait. A later message may have been received meanwhile. Like Discard, it does nothing while
// a receive has the message or once the claim has ended, so either can be deferred.
func (c *Claim) Release() {
	if ep := c.endpoint(); ep != nil {
		ep.withLock(func() { ep.conn.Release(&c.claimed) })
	}
}

// endpoint returns the endpoint whose lock guards c. It is nil if c is nil or has met no message.
func (c *Claim) endpoint() *Endpoint {
	if c == nil || c.claimed.Conn == nil {
		return nil
	}
	return endpointOf(c.claimed.Conn)
}
