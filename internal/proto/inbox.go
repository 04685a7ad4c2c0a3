package proto

import (
	"fmt"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// Inbox holds the active messages for one handler, from every peer. One goroutine takes them, with Next and
// Listen, which it calls with no lock. A message leaves the queue only under its connection's lock.
type Inbox struct {
	// Current is the message that the handler has, if its Conn is not nil. The handler's goroutine may
	// read it with no lock. It changes under that connection's lock.
	Current Delivery

	// Owner is for the layer above to find its own state.
	Owner any

	// Fetched is the serial of the latest announced message that Fetch was called for. It needs no lock.
	Fetched atomic.Uint64

	Counts *HandlerCounts

	engine  *Engine
	id      int
	serial  uint64
	scratch []byte // This holds a message that came by the fast path.

	// These describe Current to other goroutines.
	working mem.Flag             // It is 1 while there is a Current message.
	last    atomic.Pointer[Conn] // The latest message came from here.
	since   atomic.Int64         // That message was handed to the handler at this time.

	// These change under the engine's lock.
	closed   atomic.Bool
	waiting  atomic.Int32 // This is the length of queue.
	queue    container.FIFO[Delivery]
	listener container.List[Op]
}

// Delivery is an active message that has arrived.
type Delivery struct {
	Conn   *Conn
	Call   uint64 // It is 0 if the sender waits for no reply.
	Serial uint64 // This is its place among its Inbox's messages.
	Len    int    // This is the length of the payload.

	Incoming *IncomingCall // It is nil unless the message is a call.

	arrived    time.Duration // A call came at this time.
	sent       wire.Stamp
	check      uint64 // This is the number of the check that a late call waits for, or is 0.
	frame      []byte
	headerSize int
	id         uint64   // It is 0 unless the payload is still with the sender.
	store      *message // This holds frame, unless the Inbox's scratch does.
	held       []byte   // This is an announced payload that has been fetched for the handler.
}

// Header returns the message's header.
func (d *Delivery) Header() []byte { return d.frame[:d.headerSize:d.headerSize] }

// Announced reports whether the payload did not come with the header.
func (d *Delivery) Announced() bool { return d.id != 0 }

// Payload returns the payload of a message that was not Announced.
func (d *Delivery) Payload() []byte { return d.frame[d.headerSize:len(d.frame):len(d.frame)] }

// OpenInbox starts to keep the messages for a handler id.
func (e *Engine) OpenInbox(id int) (*Inbox, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	h, err := e.vacantHandler(id)
	if err != nil {
		return nil, err
	}
	h.inbox = &Inbox{Counts: &h.counts, engine: e, id: id, scratch: make([]byte, fastFrame)}
	over := func(in *Inbox) bool { return in.spent() && !in.atWork() }
	e.inboxes = append(slices.DeleteFunc(e.inboxes, over), h.inbox)
	return h.inbox, nil
}

// fastFrame is the largest message that takes an Inbox's fast path.
const fastFrame = 4 << 10

func (in *Inbox) close() {
	in.closed.Store(true)
	in.endListen(net.ErrClosed)
}

func (in *Inbox) atWork() bool { return in.working.Load() != 0 }

// Next ends the Current message, which gives its credit back. It reports whether there was another, which
// is then Current. It may wait a moment for one from the same connection. If that is Late, StartLate is next.
func (in *Inbox) Next() (found bool) {
	c := in.Current.Conn
	if c == nil {
		c = in.firstSender()
	}
	for c != nil && !found {
		c.guard.Lock()
		if in.Current.Conn != nil {
			in.endCurrent()
		}
		if in.waiting.Load() == 0 && c.control.Len() == 0 {
			found = c.guard.MayUseFastPath() && in.tryNext(c)
			c.guard.Unlock()
			return found
		}
		found, c = in.takeAndUnlock(c)
	}
	return found
}

// firstSender returns the connection of the first message in the queue, or nil.
func (in *Inbox) firstSender() *Conn {
	in.engine.mu.Lock()
	defer in.engine.mu.Unlock()
	if in.queue.Len() == 0 {
		return nil
	}
	return in.queue.Peek().Conn
}

// takeAndUnlock is the slow path of Next. If the next message is another connection's, it returns that
// connection. It releases c's lock, which the caller has taken.
func (in *Inbox) takeAndUnlock(c *Conn) (found bool, other *Conn) {
	defer c.unlockAndRepair()
	c.Active.lookForCancels()
	for d := &in.Current; ; in.endCurrent() {
		if c.control.Len() > 0 {
			c.pumpSoon()
		}
		if sender := in.popFrom(c); sender != c {
			return false, sender
		}
		if d.Late() || c.Active.mayStart(d, in.Counts) {
			in.present(c.Active.channel(in.id))
			return true, nil
		}
	}
}

// popFrom makes the first message of the queue Current if it is c's. It returns that message's connection.
func (in *Inbox) popFrom(c *Conn) (sender *Conn) {
	in.engine.mu.Lock()
	defer in.engine.mu.Unlock()
	if in.queue.Len() == 0 {
		return nil
	}
	sender = in.queue.Peek().Conn
	if sender == c {
		in.Current = in.queue.Pop()
		in.waiting.Add(-1)
		in.working.Set(1) // The message must not seem to be gone to Engine.Handlers.
		if c.closing {
			in.engine.leftoverBytes -= in.Current.cost()
		}
	}
	return sender
}

func (in *Inbox) endCurrent() {
	d := &in.Current
	c, ch := d.Conn, d.Conn.Active.channel(in.id)
	c.Active.skip(d)
	c.Active.refund(ch, len(d.frame))
	ch.serving = nil
	in.working.Set(0)
	c.Active.unhandled--
	if d.Incoming != nil {
		c.Active.readyCall()
	}
	d.Conn, d.Serial, d.held, d.Incoming, d.check = nil, 0, nil, nil, 0
	if d.store != nil {
		d.store.free()
	}
}

// pruneInboxes drops c's messages from the handlers' queues, as this side closes. With keep set, those that have
// arrived whole stay, since their sender counts them as delivered. Past maxLeftover the rest are lost,
// unless no more connections can come.
func (am *ActiveMessages) pruneInboxes(keep bool) {
	c := am.conn
	e, lost := c.engine, 0
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, in := range am.inboxes {
		for range in.queue.Len() {
			switch d := in.queue.Pop(); {
			case d.Conn != c:
				in.queue.Push(d)
			case keep && d.id == 0 && lost == 0 && e.keepLeftover(&d):
				in.queue.Push(d)
			default:
				in.waiting.Add(-1)
				in.Counts.NotStarted.Add(1)
				am.unhandled--
				d.store.free()
				if d.id == 0 {
					lost++
				}
			}
		}
	}
	am.inboxes = nil
	lost += am.pruneServices(keep)
	if keep && lost > 0 {
		c.flusher.noteDropped(fmt.Errorf("%w: %d of the peer's active messages were dropped, "+
			"since %d MiB from closed endpoints wait for their handlers",
			ErrLimit, lost, maxLeftover>>20), 0)
	}
}

// present hands Current, which came on ch, to the handler.
func (in *Inbox) present(ch *channel) {
	in.noteSender(in.Current.Conn)
	in.serial++
	in.Current.Serial, ch.serving = in.serial, in
	in.working.Set(1)
}

// noteSender sets last and since. They seldom change, so it saves the atomic stores.
func (in *Inbox) noteSender(c *Conn) {
	if now := int64(in.engine.date()); in.since.Load() != now {
		in.since.Store(now)
	}
	if in.last.Load() != c {
		in.last.Store(c)
	}
}

// Listen begins op, after a Next that found nothing. It completes when Next is worth
// another call, or fails if there will be no more messages.
func (in *Inbox) Listen(op *Op) {
	e := in.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	_ = e.begin(op, Listen, nil) // The caller has one Op for its Inbox, and no limit holds for a Listen.
	switch {
	case in.queue.Len() > 0:
		e.finish(op, nil)
	case in.closed.Load():
		e.finish(op, net.ErrClosed)
	default:
		op.join(&in.listener, waiting)
	}
}

func (in *Inbox) endListen(err error) {
	if op := in.listener.First(); op != nil {
		op.leave()
		in.engine.finish(op, err)
	}
}

// tryNext makes c's next frame the Current message, if it is a whole one for this Inbox. It waits a moment
// for the frame.
func (in *Inbox) tryNext(c *Conn) bool {
	if c.peeker == nil || c.backlog || c.recvErr != nil {
		return false
	}
	// As much as possible is done before the frame comes, to keep it out of the latency.
	ch, d := c.Active.channel(in.id), &in.Current
	room := int(min(ch.granted.Bytes, int64(len(in.scratch))))
	if ch.granted.Messages < 1 {
		return false
	}
	d.id, d.store, d.frame, d.headerSize, d.Serial = 0, nil, in.scratch, 0, in.serial+1
	in.noteSender(c)
	h, frame := c.peeker.Peek(true)
	id, headerSize, left := wire.SplitActiveWord(h.A)
	n := len(frame)
	if h.Kind != wire.Active || id != in.id || headerSize > min(n, wire.MaxHeader) || n > room {
		return false
	}
	if in.closed.Load() { // The frame may have been sent after the handler was removed.
		return false
	}
	d.Call, d.sent = wire.SplitCallWord(h.B)
	if d.Call != 0 && !c.Active.tryOpenCall(d, id, left) {
		return false
	}
	if mem.IsWords(n) {
		mem.CopyWords(&d.frame[0], &frame[0], n)
	} else {
		mem.Copy(d.frame, frame)
	}
	c.peeker.Skip()
	c.chargeChannel(ch, n)
	c.Active.unhandled++
	in.serial++
	d.Conn, d.Len, d.headerSize, d.frame = c, n-headerSize, headerSize, d.frame[:n]
	ch.serving = in
	in.working.Set(1)
	c.peeker.PrefetchReply()
	return true
}

// queueDelivery gives in a message that has come on ch. The caller holds the engine's lock.
func (am *ActiveMessages) queueDelivery(in *Inbox, ch *channel, d *Delivery) {
	in.queue.Push(*d)
	in.waiting.Add(1)
	if ch.inbox != in {
		ch.inbox, am.inboxes = in, append(slices.DeleteFunc(am.inboxes, (*Inbox).spent), in)
	}
	in.endListen(nil)
}

func (in *Inbox) spent() bool { return in.closed.Load() && in.queue.Len() == 0 }
