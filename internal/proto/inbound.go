package proto

import "github.com/weftcomm/weft/internal/wire"

// inbound is a Conn as its link's Sink. It takes frames in order, and trusts
// nothing in them.
type inbound Conn

// goOn reports whether a poll should take another frame.
func (e *Engine) goOn() bool { return e.Want == nil || e.Want.state != done }

func (in *inbound) Frame(h wire.Header, payload []byte) bool {
	c := (*Conn)(in)
	if c.finHeard || c.fault != nil {
		return c.violation("a frame after its last", h)
	}
	switch h.Kind {
	case wire.Eager:
		return c.onEager(h, payload, 0)
	case wire.EagerSync:
		c.lastSeenID++
		return c.onEager(h, payload, c.lastSeenID)
	case wire.Announce:
		return c.onAnnounce(h)
	case wire.Supply:
		return c.onSupply(h, payload)
	case wire.Accept:
		return c.onAccept(h)
	case wire.Data:
		return c.onData(h, payload)
	case wire.Withdraw:
		return c.onWithdraw(h)
	case wire.Decline:
		return c.onDecline(h)
	case wire.Received:
		return c.onReceived(h)
	case wire.Return:
		return c.onReturn(h)
	case wire.Returned:
		return c.onReturned(h)
	case wire.Credit:
		return c.onCredit(h)
	case wire.Flush:
		return c.onFlush(h)
	case wire.Flushed:
		return c.onFlushed(h)
	case wire.Closing:
		return c.onClosing(h)
	case wire.Fin:
		return c.onFin(h)
	case wire.Attach:
		return c.onAttach(h, payload)
	case wire.Attached:
		return c.onAttached(h, payload)
	case wire.Detach:
		return c.onDetach(h)
	case wire.Revoke:
		return c.onRevoke(h)
	case wire.Put:
		return c.onPut(h, payload)
	case wire.Spans, wire.Write, wire.Read:
		return c.onSpans(h, payload)
	case wire.Atomic:
		return c.onAtomic(h, payload)
	case wire.Fetched, wire.Refuse:
		return c.onAnswer(h)
	case wire.Nudge:
		return c.onNudge(h)
	case wire.Watched:
		return c.onWatched(h)
	case wire.Active, wire.ActiveAnnounce:
		return c.onActive(h, payload)
	case wire.ActiveCredit:
		return c.onActiveCredit(h)
	case wire.Unhandled:
		return c.onUnhandled(h)
	case wire.StreamCredit:
		return c.onStreamCredit(h)
	case wire.StreamEnd:
		return c.onStreamEnd()
	case wire.Share, wire.Unshare:
		return c.onShare(h, payload)
	case wire.Refer:
		return c.onRefer(h, payload)
	case wire.Copied:
		return c.onCopied(h)
	case wire.Confirm:
		return c.onConfirm(h)
	case wire.News:
		return c.onNews(h, payload)
	case wire.Invite:
		return c.onInvite(h)
	case wire.Taken:
		return c.onTaken(h)
	case wire.Inquire:
		return c.onInquire()
	case wire.Report:
		return c.onReport(h, payload)
	}
	return c.violation("an unknown kind of frame", h)
}

func (c *Conn) onEager(h wire.Header, payload []byte, id uint64) bool {
	if len(payload) > wire.MaxEager || !c.charge(len(payload)) {
		return c.violation(beyondCredit, h)
	}
	if c.closing {
		return true
	}
	if op := c.claim(h.A); op != nil {
		c.deliver(op, h.A, payload, id)
	} else {
		c.keep(c.arrival(h.A, len(payload), payload, id))
	}
	return c.engine.goOn()
}

func (c *Conn) onAnnounce(h wire.Header) bool {
	size := h.B &^ wire.Receipt
	if size > wire.MaxMessage {
		return c.violation(overSize, h)
	}
	if !c.charge(0) {
		return c.violation(beyondCredit, h)
	}
	if c.closing {
		c.lastSeenID++
		return true
	}
	m := c.announced(h.A, int(size))
	m.synchronous = h.B&wire.Receipt != 0
	if op := c.claim(h.A); op != nil {
		c.refund(0)
		c.match(op, m)
	} else {
		c.keep(m)
	}
	return c.engine.goOn()
}

func (c *Conn) onWithdraw(h wire.Header) bool {
	if h.A&wire.IDKind == wire.WriteIDs && h.A&^wire.IDKind <= c.writesSeen {
		if c.landing.id == h.A {
			c.endLanding()
		}
		return c.engine.goOn()
	}
	if h.A > c.lastSeenID {
		return c.violation("a withdrawal of nothing that was offered", h)
	}
	if op := c.incoming.get(h.A); op != nil {
		c.breakOff(op, withdrawn)
	}
	if m := c.waiting[h.A]; m != nil {
		c.forget(m)
		c.refund(len(m.data))
		c.release(m)
	} else if m := c.unfetched[h.A]; m != nil {
		c.release(m)
	}
	return c.engine.goOn()
}
