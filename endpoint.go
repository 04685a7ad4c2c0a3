package weft

import (
	"context"
	"crypto/x509"
	"fmt"
	"net"
	"slices"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/progress"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/transport"
)

// Endpoint is one side of a connection between two nodes.
type Endpoint struct {
	node          *Node
	conn          *proto.Conn
	member        progress.Member // This is the lock of conn, and of the fields that say so.
	path          Path
	local, remote net.Addr
	certificate   *x509.Certificate

	// lastWord is where this side last wrote a word through a mapping. In a ping-pong it will write there
	// next, while the peer spins on it. WaitUntil prefetches that cache line, since taking it from the
	// peer lasts about as long as the code between the end of a wait and the next put.
	lastWord mem.Hint

	stream Conn

	spare container.FreeList[proto.Op] // These are for blocking calls. The lock guards them, and final.

	totals int    // This is the index of its transport in Node.closedTotals.
	final  *Stats // It is set when the node forgets the endpoint.
	name   atomic.Pointer[string]

	done chan struct{}
	err  error // It is set once, before done is closed.
}

// Send sends buf as one message, and returns when buf may be reused. That does
// not mean that the peer has it; see Flush. A message over Path.EagerLimit
// waits for the peer to post its receive, and any message waits while the peer
// is at its Config.MaxUnmatched or MaxUnmatchedBytes.
//
// If the context ends first, the message is not delivered, unless the error matches
// ErrMayHaveTakenEffect. A receive that it had already met fails with ErrInterrupted.
func (ep *Endpoint) Send(ctx context.Context, tag Tag, buf Buffer) error {
	return ep.send(ctx, proto.Send, tag, buf)
}

// SendSync is Send that also waits until a receive has taken the message. If the
// context ends first, the message is withdrawn. One that had left whole may be received
// before the withdrawal arrives, and the error then matches ErrMayHaveTakenEffect.
func (ep *Endpoint) SendSync(ctx context.Context, tag Tag, buf Buffer) error {
	return ep.send(ctx, proto.SendSync, tag, buf)
}

// Recv receives the oldest message with this tag into buf, which may be longer
// than the message. If it is shorter, the error is ErrTruncated.
//
// A receive that ends by its context consumes nothing, and fails no send: a message that
// was arriving is left for the next receive, and buf then holds nothing of use. Where that
// would repeat the transfer or break the order of messages, Recv stays past its context for
// as long as bytes keep coming. A peer that has stopped holds it for at most 1.6 s, and its
// message may then be received after a later one that another receive has already taken.
func (ep *Endpoint) Recv(ctx context.Context, tag Tag, buf Buffer) (Status, error) {
	return ep.recv(ctx, Match{Tag: tag}, buf)
}

// RecvMatch is Recv for the oldest message that m selects.
func (ep *Endpoint) RecvMatch(ctx context.Context, m Match, buf Buffer) (Status, error) {
	return ep.recv(ctx, m, buf)
}

// StartSend begins Send on r and does not wait. Messages are ordered by the
// calls that start them. An error means that r is unchanged and nothing was
// sent; every other outcome comes from r.Wait.
func (ep *Endpoint) StartSend(r *Request, tag Tag, buf Buffer) error {
	return ep.startSend(r, proto.Send, tag, buf)
}

// StartSendSync begins SendSync on r, as StartSend does.
func (ep *Endpoint) StartSendSync(r *Request, tag Tag, buf Buffer) error {
	return ep.startSend(r, proto.SendSync, tag, buf)
}

// StartRecv begins RecvMatch on r, as StartSend does. Receives are ordered by
// the calls that start them.
func (ep *Endpoint) StartRecv(r *Request, m Match, buf Buffer) error {
	return ep.startRecv(r, m, buf)
}

// Probe waits for a message that m selects and no receive has matched, and
// describes it without receiving it. The next receive for that Status's tag
// gets it, unless the sender withdraws it first.
func (ep *Endpoint) Probe(ctx context.Context, m Match) (Status, error) {
	return ep.probe(ctx, m)
}

// TryProbe is Probe that does not wait.
func (ep *Endpoint) TryProbe(m Match) (st Status, found bool, err error) {
	return ep.tryProbe(m)
}

// Flush returns when the peer's node has every message whose send began before
// the call, and every put, get and atomic operation whose call had returned has
// taken effect. A message over Path.EagerLimit is there only once it is received.
// Flush does not report what the peer then does with a message, such as
// truncating it.
//
// It fails with ErrKeyRefused or ErrNoHandler if the peer has dropped a write
// or an active message since the last flush that said so.
func (ep *Endpoint) Flush(ctx context.Context) error { return ep.flush(ctx, nil) }

func (ep *Endpoint) flush(ctx context.Context, only *proto.Remote) error {
	if ctx.Err() != nil {
		return failure(proto.Flush, ep.conn, errs.Context(ctx))
	}
	ep.member.Lock()
	defer ep.unlockOnPanic()
	op := ep.getOp()
	_, err := ep.waitAndUnlock(ctx, op, proto.Flush, ep.conn.Flush(op, only))
	return err
}

// Fence makes every put, get and atomic operation on the endpoint whose call has
// returned take effect before anything that begins on the endpoint after Fence
// returns, messages included. Without a fence they are not ordered, even at one
// address. To order them with another endpoint's operations, use Flush.
//
// It costs less than Flush. It waits for gets to complete and for puts to
// leave, and for the peer only where a later operation could pass them on the way.
func (ep *Endpoint) Fence(ctx context.Context) error {
	if !ep.conn.Unfenced() {
		return nil
	}
	ep.member.Lock()
	defer ep.unlockOnPanic()
	op := ep.getOp()
	_, err := ep.waitAndUnlock(ctx, op, proto.Fence, ep.conn.Fence(op))
	return err
}

// Close hands over every message and put that has begun, and frees the endpoint.
// Receives and gets fail at once with net.ErrClosed, and unmatched messages are
// dropped, but active messages that have arrived whole are still handled. The
// peer can receive what was sent, and then gets io.EOF.
//
// Close waits for at most Config.CloseTimeout, and then aborts. An error means
// that the peer may not have everything: it was lost, closed first, or was slow.
// It is ErrLimit if closed endpoints already have 64 MiB of memory waiting for
// handlers, so that this one's last active messages were dropped.
// A second Close waits for the first, and returns net.ErrClosed.
func (ep *Endpoint) Close() error {
	defer ep.stream.stopDeadlines()
	ctx, cancel := context.WithTimeout(context.Background(), ep.node.config.CloseTimeout)
	defer cancel()
	ep.member.Lock()
	defer ep.unlock()
	if !ep.conn.Close() {
		// The first close may be going on in the background, and this caller may be the one that exits.
		_ = ep.member.Wait(ctx, ep.conn.End()) // Its outcome is the first caller's.
		return ep.closeFailure(net.ErrClosed)
	}
	return ep.closeFailure(ep.finishClose(ctx))
}

// finishClose waits, under the lock, for a close that has begun, and frees the link.
func (ep *Endpoint) finishClose(ctx context.Context) error {
	err := ep.awaitEnd(ctx, false)
	ep.member.FreeLink()
	return err
}

// awaitEnd is finishClose that leaves the link for the driver to free. With early set, the context
// may end before Config.CloseTimeout has passed.
func (ep *Endpoint) awaitEnd(ctx context.Context, early bool) error {
	if err := ep.member.Wait(ctx, ep.conn.End()); err != nil {
		limit := fmt.Sprintf("within %v (Config.CloseTimeout)", ep.node.config.CloseTimeout)
		if early {
			limit += ", or before the end of the context if that came first"
		}
		ep.conn.Abort(fmt.Errorf("the peer did not take what was sent %s: %w", limit, ep.explain(err, ep.conn.End())))
	}
	ep.member.Retire() // Node.Close may stop the driver as soon as the node has forgotten ep.
	ep.node.forget(ep)
	return ep.conn.Undelivered()
}

func (ep *Endpoint) closeFailure(err error) error {
	if err != nil {
		reportLoss(ep, err)
		return errs.Wrap("weft: close "+ep.String(), err)
	}
	return nil
}

// Abort frees the endpoint at once. Its operations fail with net.ErrClosed,
// messages on their way may be dropped, and the peer gets ErrPeerLost. It may
// be called at any time, and cuts a Close short.
func (ep *Endpoint) Abort() {
	defer ep.stream.stopDeadlines()
	ep.member.Lock()
	defer ep.member.Unlock()
	ep.abort()
}

func (ep *Endpoint) abortUnlessNamed() {
	ep.member.Lock()
	defer ep.member.Unlock()
	if !ep.conn.Named {
		ep.abort()
	}
}

func (ep *Endpoint) abort() {
	ep.conn.Abort(net.ErrClosed)
	ep.member.FreeLink()
	ep.node.forget(ep)
}

// Path says which path the endpoint uses, and why not a better one.
func (ep *Endpoint) Path() Path {
	if _, changes := ep.conn.Link.(transport.MultiRail); changes {
		ep.member.Lock()
		defer ep.member.Unlock()
	}
	return ep.currentPath()
}

// currentPath is Path for a caller that holds the lock, if the link has rails.
func (ep *Endpoint) currentPath() Path {
	p := ep.path
	p.PassedOver = slices.Clone(p.PassedOver)
	if link, ok := ep.conn.Link.(transport.MultiRail); ok {
		for _, r := range link.Rails() {
			p.Rails = append(p.Rails, Transport(r))
		}
	}
	return p
}

// LocalAddr returns this side's address in the handshake.
func (ep *Endpoint) LocalAddr() net.Addr { return ep.local }

// RemoteAddr returns the peer's address in the handshake. The caller of a Unix socket has none,
// and so is named as in "caller 3 of unix:/run/app.sock".
func (ep *Endpoint) RemoteAddr() net.Addr { return ep.remote }

// SetName has errors and snapshots call the peer by a name, such as "rank 3", as well as
// by its address. The peer does not learn of it. An empty name removes it.
func (ep *Endpoint) SetName(name string) { ep.name.Store(&name) }

// String names the peer and the path, as errors do.
func (ep *Endpoint) String() string {
	s := ep.remote.String() + " over " + ep.path.Transport
	if name := ep.name.Load(); name != nil && *name != "" {
		return *name + " at " + s
	}
	return s
}
