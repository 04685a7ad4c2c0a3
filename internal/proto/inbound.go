package proto

import "github.com/weftcomm/weft/internal/wire"

// inbound is a Conn as its link's Sink. It takes frames in order, and trusts
// nothing in them.
type inbound Conn

// keepPolling reports whether a poll should take another frame.
func (c *Conn) keepPolling() bool { return c.Want == nil || c.Want.Running() }

func (in *inbound) Frame(h wire.Header, payload []byte) bool {
	c := (*Conn)(in)
	if c.finReceived || c.fault != nil {
		return c.violation("a frame after its last", h)
	}
	switch h.Kind {
	case wire.Eager:
		return c.onEager(h, payload, 0)
	case wire.EagerSync:
		return c.onEager(h, payload, c.receiver.takeID())
	case wire.RTS:
		return c.receiver.onRTS(h)
	case wire.DeferredEager:
		return c.receiver.onDeferredEager(h, payload)
	case wire.CTS:
		if h.A&wire.IDKind != wire.MessageIDs {
			return c.rounds.onAccessCTS(h)
		}
		return c.sender.onCTS(h)
	case wire.Data:
		return c.onData(h, payload)
	case wire.Withdraw:
		return c.receiver.onWithdraw(h)
	case wire.Decline:
		return c.sender.onDecline(h)
	case wire.ReceiveAck:
		return c.sender.onReceiveAck(h)
	case wire.Restart:
		return c.sender.onRestart(h)
	case wire.RestartAck:
		return c.receiver.onRestartAck(h)
	case wire.Credit:
		return c.credit.onCredit(h)
	case wire.Flush:
		return c.flusher.onFlush(h)
	case wire.FlushAck:
		return c.flusher.onFlushAck(h)
	case wire.Closing:
		return c.onClosing(h)
	case wire.Fin:
		return c.onFin(h)
	case wire.Attach:
		return c.target.onAttach(h, payload)
	case wire.Attached:
		return c.initiator.onAttached(h, payload)
	case wire.Detach:
		return c.target.onDetach(h)
	case wire.Revoke:
		return c.initiator.onRevoke(h)
	case wire.Put:
		return c.target.onPut(h, payload)
	case wire.Spans, wire.Write, wire.Read:
		return c.target.onSpans(h, payload)
	case wire.Atomic:
		return c.target.onAtomic(h, payload)
	case wire.AtomicReply, wire.AccessRefused:
		return c.initiator.onReply(h)
	case wire.WakeUp:
		return c.target.onWakeUp(h)
	case wire.WantWakeUp:
		return c.initiator.onWantWakeUp(h)
	case wire.Active, wire.ActiveRTS:
		return c.Active.onActive(h, payload)
	case wire.ActiveCredit:
		return c.Active.onCredit(h)
	case wire.Unhandled:
		return c.Active.onUnhandled(h)
	case wire.CallCancel:
		return c.Active.onCallCancel(h)
	case wire.CallFailed:
		return c.Active.onCallFailed(h, payload)
	case wire.CallCheck:
		return c.Active.onCallCheck(h)
	case wire.CallCheckAck:
		return c.Active.onCallCheckAck(h)
	case wire.Draining:
		return c.Active.onDraining()
	case wire.StreamCredit:
		return c.Stream.onCredit(h)
	case wire.StreamEnd:
		return c.Stream.onEnd()
	case wire.IPCShare, wire.IPCUnshare:
		return c.gpu.onShare(h, payload)
	case wire.IPCOffer:
		return c.gpu.onOffer(h, payload)
	case wire.IPCCopied:
		return c.gpu.onCopied(h)
	case wire.WindowShare, wire.WindowData, wire.WindowAck, wire.WindowWanted:
		return c.gpu.onWindow(h, payload)
	case wire.Confirm:
		return c.onConfirm(h)
	case wire.MoverControl:
		return c.tasks.onControl(h, payload)
	case wire.RoundCTS:
		return c.rounds.onRoundCTS(h)
	case wire.RoundReceived:
		return c.rounds.onRoundReceived(h)
	case wire.StatusRequest:
		return c.Status.onRequest()
	case wire.StatusReply:
		return c.Status.onReply(h, payload)
	}
	return c.violation("an unknown kind of frame", h)
}
