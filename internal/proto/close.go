package proto

import (
	"cmp"
	"fmt"
	"io"
	"net"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/wire"
)

// This file ends a connection.
//
// The side that closes sends Closing at once, and Fin when its sends are done.
// The other side answers Fin with its own. Each side frees the link when it has both sent and received a
// Fin, so nothing is in flight when a socket closes.

var errPeerClosed = fmt.Errorf("the peer has closed the endpoint: %w", io.EOF)

// Ended reports whether the link is no longer used, and may be closed.
func (c *Conn) Ended() bool { return c.ended }

// Closed reports whether this side has closed or aborted.
func (c *Conn) Closed() bool { return c.closing }

// SendErr says why the connection takes nothing more to send, if it does not.
func (c *Conn) SendErr() error { return c.sendErr }

// Lost says why the peer was lost, if that was before this side closed.
func (c *Conn) Lost() error { return c.lost }

// End returns an Op that completes when the connection has ended.
func (c *Conn) End() *Op { return &c.closed }

// Undelivered says why the peer of an ended connection may not have every
// message and write that began. It is nil if the peer has.
func (c *Conn) Undelivered() error { return cmp.Or(c.closeErr, c.flusher.dropped.err) }

// Close begins to hand over what was sent, unless this side has closed already.
func (c *Conn) Close() (begun bool) {
	if c.closing {
		return false
	}
	partial := c.receiver.incoming.count + len(c.Active.unfetched) + c.discarded + c.matcher.countAnnounced()
	c.closed.since = c.engine.date()
	c.Active.pruneInboxes(true)
	closing := wire.Header{Kind: wire.Closing, A: c.seen, B: uint64(partial)}
	if c.Active.open.Len() == 0 {
		closing.B |= wire.NoOpenCalls
	}
	c.stopReceiving()
	c.sendErr = net.ErrClosed
	c.queueControl(closing)
	c.pumpSoon()
	return true
}

// Abort ends the connection at once. A Close that is under way fails with cause.
func (c *Conn) Abort(cause error) {
	c.Active.pruneInboxes(false)
	c.stopReceiving()
	c.sendErr = net.ErrClosed
	if !c.ended {
		c.closeErr = cause
		c.failSends(net.ErrClosed)
		c.end()
	}
}

// Fail ends the connection because of the link or the peer. Eager messages
// that have arrived can still be received.
func (c *Conn) Fail(cause error) {
	if !c.ended {
		c.fail(fmt.Errorf("%w: %w", ErrPeerLost, cause))
	}
}

func (c *Conn) fail(lost error) {
	if !c.finReceived {
		if !c.closingReceived && (c.sent() > 0 || c.hasSends()) {
			c.closeErr = lost
		}
		if !c.closing {
			c.sendErr, c.lost = lost, lost
			c.failReceives(lost)
			c.Active.abandonCalls(lost)
			c.matcher.hideAnnounced()
		}
	}
	c.flusher.fail(lost)
	c.stopAccess(lost)
	c.failSends(lost)
	c.end()
}

// stopReceiving fails this side's receives and drops its unexpected messages.
func (c *Conn) stopReceiving() {
	c.closing = true
	c.failReceives(net.ErrClosed)
	c.stopAccess(net.ErrClosed)
	c.Stream.discard()
	c.matcher.dropAll()
	c.Active.dropPayloads()
	c.Active.endCalls(net.ErrClosed)
}

func (c *Conn) failReceives(err error) {
	if c.recvErr == nil && c.OnOver != nil {
		c.OnOver(err)
	}
	c.recvErr = err
	c.receiver.fail()
	c.matcher.fail(err)
	c.Stream.failReads(err)
	c.Active.failCalls(c.noMore())
	c.target.failWatches(c.noMore())
}

// noMore returns the error for a call or a watch, once nothing more can come from the peer.
func (c *Conn) noMore() error {
	if c.finReceived && !c.closing {
		return errPeerClosed
	}
	return c.recvErr
}

// failSends completes every send and flush with err, which is nil only if
// there are no sends.
func (c *Conn) failSends(err error) {
	c.flusher.fail(err)
	// These fail even if the link has all their bytes, since it may drop them.
	if !c.broken {
		c.Link.Reclaim()
	}
	for c.inPlaceSends.Len() > 0 {
		c.inPlaceSends.Pop().inPlaceFrames = 0
	}
	for op := c.unfinished.First(); op != nil; op = c.unfinished.First() {
		c.retire(op, err)
	}
	for _, op := range c.sender.outgoing.all() {
		c.retire(op, err)
	}
}

func (c *Conn) end() {
	c.ended, c.backlog = true, false
	c.engine.conns.Add(-1)
	c.target.dropGrants()
	c.gpu.close()
	c.control, c.sender.outgoing, c.receiver.incoming = container.FIFO[wire.Header]{}, byID{}, byID{}
	c.scratch, c.Active.errorTexts = scratch{}, container.FIFO[[]byte]{}
	c.closed.complete(nil)
	c.announceChange()
	if c.OnEnded != nil {
		c.OnEnded()
	}
}

func (c *Conn) onClosing(h wire.Header) bool {
	if !c.closing {
		c.sendErr = errPeerClosed
	}
	// The peer may have received an in-place send that the link has not yet reported as complete.
	c.reclaim()
	if h.A != c.sent() || h.B&^wire.NoOpenCalls != 0 || c.hasSends() {
		c.closeErr = errPeerClosed
	}
	c.Active.abandonCalls(errPeerClosed)
	if h.B&wire.NoOpenCalls != 0 {
		c.Active.onNoneOpen()
	}
	// A peer that closes as soon as it has its last message never sees the flush behind that message.
	c.closingReceived = true
	c.stopAccess(errPeerClosed)
	c.failSends(c.closeErr)
	c.backlog = true
	return c.keepPolling()
}

func (c *Conn) onFin(h wire.Header) bool {
	if c.sendErr == nil || !c.sendsOver() {
		return c.violation("an end that neither side asked for", h)
	}
	c.finReceived, c.backlog = true, true
	c.failSends(errPeerClosed) // Only flushes can be left.
	if !c.closing {
		c.failReceives(io.EOF)
	}
	return c.keepPolling()
}

// hasSends reports whether a message or a write is pending.
func (c *Conn) hasSends() bool {
	for n := c.unfinished.Head; n != nil; n = n.Next {
		if !n.Item.Kind.needsReply() {
			return true
		}
	}
	return c.sender.outgoing.count > 0
}

func (c *Conn) sendsOver() bool { return c.unfinished.Empty() && c.sender.outgoing.count == 0 }

func (c *Conn) fillFin() bool {
	if c.discarded > 0 && !c.closing {
		return true // Closing has to tell the peer of those first.
	}
	// The sends are over, so a flush or fence that is still in these queues waits for cancelled atomics.
	if !c.closing && !c.finReceived || !c.sendsOver() || !c.flusher.idle() {
		return true
	}
	c.finPosted = c.post(wire.Header{Kind: wire.Fin}, nil)
	return c.finPosted
}

// stopAccess ends what needs both sides to go on: the mappings, and the gets and
// fetches in both directions. Writes that have begun are left to be handed over.
func (c *Conn) stopAccess(err error) {
	c.initiator.unmapAll()
	for n := c.unfinished.Head; n != nil; {
		op := n.Item
		n = n.Next
		if op.Kind.needsReply() {
			c.flusher.failBehind(op, err)
			c.retire(op, err)
		}
	}
	c.target.stopServing(nil)
}
