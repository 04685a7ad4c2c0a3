package proto

import (
	"errors"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file has the mover take a large message from one program's buffer to the other's, in rounds. The
// receiver has its mover post a receive for a round, and sends RoundCTS. The sender's mover sends
// the round, and the receiver replies with RoundReceived. Neither side can reach the other's memory. As
// with CUDA IPC, the bytes count only once the sender has sent Confirm, so either side can cancel by
// itself. In place of any RoundCTS or RoundReceived, a CTS asks for the rest as Data.
//
// The last round of a message is confirmed early, as soon as the sender's mover has let go of it. That saves the
// receive a round trip. The send still waits for RoundReceived, since a CTS may come instead.
//
// rounds_access.go does the same for puts and gets.

// moverRounds moves a connection's large transfers through its mover.
type moverRounds struct {
	waiting container.List[Op] // These wait for the mover to be ready to receive. Each is listed by its task.
	conn    *Conn
}

var (
	errNotContiguous = errors.New("the buffer is a Vector or a batch")
	errCUDAMemory    = errors.New("the buffer is CUDA memory")
)

// checkMovable says why the mover cannot use a message's buffer, or returns nil if it can.
func (r *moverRounds) checkMovable(op *Op) error {
	c := r.conn
	switch {
	case !op.buf.IsFlat() && !op.buf.IsCUDA():
		return errNotContiguous
	case op.buf.IsCUDA() && c.rdma == nil:
		return errCUDAMemory
	case op.buf.OnDevice() && c.engine.StageAll:
		return errStageAll
	case op.message == nil && op.buf.IsLeased():
		return errParked
	case op.message != nil && op.message.restarts > 0: // Frames show that bytes are coming, and a round does not.
		return errGivenBack
	}
	return nil
}

// request asks for op's bytes, through the mover if it can take them and else as Data.
func (r *moverRounds) request(op *Op) {
	if err := r.checkMovable(op); err != nil {
		r.fallBackToData(op, err)
	} else {
		r.begin(op)
	}
}

// begin has the mover bring the next round of op's bytes, as soon as it is ready.
func (r *moverRounds) begin(op *Op) {
	t := r.conn.tasks.of(op, transport.OpRecv)
	t.place.Item, t.waiting = op, true
	r.waiting.Push(&t.place)
	r.post()
}

// forget takes a task out of those that wait, if it is one.
func (r *moverRounds) forget(t *moverTask) {
	if t.waiting {
		t.waiting = false
		r.waiting.Remove(&t.place)
	}
}

// post starts the next round of each receive that waits for the mover.
func (r *moverRounds) post() {
	c := r.conn
	for op := r.waiting.First(); op != nil; op = r.waiting.First() {
		ready, err := c.tasks.ready(transport.OpRecv)
		if !ready && err == nil {
			return
		}
		r.forget(op.task)
		n := min(op.want-op.moved, c.Caps.MaxRound)
		if err == nil {
			work := transport.MoverOp{Opcode: transport.OpRecv, Local: op.buf.Cut(op.moved, n), Len: n}
			err = c.tasks.start(op.task, work)
		}
		if err != nil {
			r.fallBackToData(op, err)
			continue
		}
		op.task.round = n
		if !op.task.deferred {
			r.ask(op)
		}
	}
}

// ask asks the peer for the round that the mover is ready to receive.
func (r *moverRounds) ask(op *Op) {
	op.task.deferred = false
	r.conn.reply(op, wire.Header{Kind: wire.RoundCTS, A: op.id, B: wire.Round(op.task.round, op.task.epoch)})
}

// fallBackToData sends a CTS, so that the rest of op's bytes come in Data frames.
func (r *moverRounds) fallBackToData(op *Op, why error) {
	c := r.conn
	c.tasks.noteFallback(op, why)
	if op.task != nil {
		c.tasks.leave(op)
	}
	c.reply(op, op.cts())
}

func (r *moverRounds) onRoundCTS(h wire.Header) bool {
	c := r.conn
	op, over := r.sourceOf(h.A)
	n, epoch := wire.SplitRound(h.B)
	switch {
	case c.mover == nil || n == 0 || n > c.Caps.MaxRound || op == nil && !over:
		return c.violation("a malformed request for a round", h)
	case op == nil: // It crossed a Withdraw.
	case n > r.offered(op) || op.task != nil && op.task.round != 0:
		return c.violation("a round of bytes that were not offered", h)
	case c.unusable(op):
		op = nil
	}
	var t *moverTask
	work := transport.MoverOp{Opcode: transport.OpSend, Len: n, Epoch: epoch}
	if op != nil {
		if err := r.checkMovable(op); err != nil {
			c.tasks.noteFallback(op, err)
		} else {
			t, work.Local = c.tasks.of(op, transport.OpSend), op.buf.Cut(op.moved, n)
			t.round = n
		}
	}
	_ = c.tasks.start(t, work) // If this fails, so does the peer's receive, and a CTS comes.
	return c.keepPolling()
}

// offered returns how many of op's bytes the peer may ask for in rounds now.
func (r *moverRounds) offered(op *Op) int {
	switch {
	case op.inRounds:
		return op.want - op.moved
	case op.state == awaitingCTS && op.rendezvous && !op.restartAckQueued && op.Len > r.conn.Caps.MaxEager:
		return op.Len - op.moved
	}
	return 0
}

func (r *moverRounds) received(op *Op, err error) {
	if err != nil {
		r.fallBackToData(op, err)
		return
	}
	h := wire.Header{Kind: wire.RoundReceived, A: op.id}
	op.task.received = true
	if op.moved+op.task.round == op.want {
		h.B = 1 | op.ackFlag()
	}
	r.conn.reply(op, h)
	if op.task.confirmed {
		r.countRound(op)
	}
}

func (r *moverRounds) onRoundReceived(h wire.Header) bool {
	c := r.conn
	op, over := r.sourceOf(h.A)
	// The frame may have crossed a Withdraw.
	if over {
		return true
	}
	if op == nil || op.task == nil || op.task.round == 0 || op.task.received ||
		h.B == 0 && op.task.round != c.Caps.MaxRound || op.inRounds && (h.B != 0) != (op.moved+op.task.round == op.want) {
		return c.violation("an answer about bytes that were not sent", h)
	}
	op.task.received, op.task.last, op.wantsAck = true, h.B != 0, !op.inRounds && h.B&wire.WantAck != 0
	r.sent(op, nil)
	return c.keepPolling()
}

// sent follows each of the two things that end a round: the peer has it, and the mover has let go of it.
func (r *moverRounds) sent(op *Op, err error) {
	c := r.conn
	t := op.task
	if err != nil && !t.received {
		c.tasks.noteFallback(op, err)
		return
	}
	endsMessage := !op.inRounds && op.moved+t.round == op.Len
	if t.busy || !t.received && !endsMessage || !t.confirmed && c.unusable(op) {
		return
	}
	if !t.received {
		t.confirmed = true
		c.queueConfirm(op, wire.Early)
		return
	}
	if !t.confirmed {
		c.queueConfirm(op, 0)
	}
	c.Counts.BytesSent += uint64(t.round)
	op.moved += t.round
	t.round, t.received, t.confirmed = 0, false, false
	if !t.last {
		return
	}
	r.countMoved(op)
	if op.inRounds {
		r.accessSent(op)
	} else {
		c.sentAll(op)
	}
}

// confirmedEarly reports whether op is a send that the peer can receive with no more word from this side.
func (op *Op) confirmedEarly() bool {
	return op.task != nil && op.task.opcode == transport.OpSend && op.task.confirmed
}

func (r *moverRounds) onConfirm(op *Op, h wire.Header) bool {
	c := r.conn
	if !op.task.received {
		return c.violation("a confirmation of bytes that were not taken", h)
	}
	r.countRound(op)
	return c.keepPolling() && !c.gpu.paused
}

func (r *moverRounds) onEarlyConfirm(h wire.Header) bool {
	c := r.conn
	op := c.receiver.incoming.get(h.A)
	switch {
	case h.A > c.receiver.lastID:
		return c.violation("a confirmation of nothing that was offered", h)
	case op == nil || op.task == nil: // It crossed a CTS, a Restart or a Decline.
	case op.task.round == 0 || op.task.deferred || op.task.confirmed:
		return c.violation("a confirmation of bytes that were not asked for", h)
	case op.task.received:
		return r.onConfirm(op, h)
	default:
		op.task.confirmed = true
	}
	return c.keepPolling()
}

// countRound counts a round that has arrived and has been confirmed.
func (r *moverRounds) countRound(op *Op) {
	c := r.conn
	t := op.task
	n := t.round
	t.round, t.received, t.confirmed = 0, false, false
	if op.moved+n == op.want {
		r.countMoved(op)
		c.advance(op, n)
		return
	}
	c.Counts.arrived(0, n)
	op.moved += n
	r.begin(op)
}

func (r *moverRounds) countMoved(op *Op) {
	c := r.conn
	c.Counts.Mover.Transfers++
	if op.buf.OnDevice() {
		c.Counts.GPU.Direct++
	}
}
