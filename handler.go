package weft

import (
	"context"
	"fmt"

	"github.com/weftcomm/weft/internal/diag/latency"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/wire"
)

// Handler takes an active message. It may block, and may call anything of
// Weft's. If it calls runtime.Goexit, as testing.T.Fatal does, that counts as its return.
//
// The context ends when the node closes. That of a call has the caller's deadline, and also
// ends if the caller gives up, or the endpoint ends, before the call has been answered.
type Handler func(ctx context.Context, m Message)

// Message is an active message that has arrived. Once its handler has returned,
// only Peer, IsCall and the methods that reply may be used.
type Message struct {
	// Peer is the endpoint that carried the message.
	Peer *Endpoint

	// A Message is kept to four words, so that it is passed in registers. That saves a fifth of the latency.
	inbox  *proto.Inbox
	serial uint64
	call   *proto.IncomingCall
}

// Header returns the header, which is valid until the handler returns.
func (m Message) Header() []byte { return m.delivery().Header() }

// Len returns the size of the payload.
func (m Message) Len() int { return m.delivery().Len }

func (m Message) delivery() *proto.Delivery {
	d := &m.inbox.Current
	if d.Serial != m.serial {
		panic("weft: a Message was read after its handler had returned")
	}
	return d
}

// Handle has h take the active messages for id, which is from 0 to 1023. Set
// handlers before peers can send to them: a message that finds none is dropped.
//
// Each handler has a goroutine of its own, and takes the messages of all peers
// one at a time. While it is slow, their sends to its id wait, and all else goes
// on. For handlers that block, or that call other nodes, use Serve.
//
// A nil h removes the handler, which first takes the messages that wait;
// the next handler for that id starts after it.
func (n *Node) Handle(id int, h Handler) error {
	if h == nil {
		return n.setHandler("handle", id, nil)
	}
	return n.setHandler("handle", id, func() (func(done chan<- struct{}), error) {
		in, err := n.engine.OpenInbox(id)
		if err != nil {
			return nil, err
		}
		in.Owner = new(heldPayload)
		return func(done chan<- struct{}) { n.dispatch(id, in, h, done) }, nil
	})
}

// setHandler removes the handler for id if open is nil. Otherwise open makes the handler's queue, and returns
// a function that runs the handler and closes done at its end.
func (n *Node) setHandler(verb string, id int, open func() (run func(done chan<- struct{}), err error)) error {
	if uint(id) >= wire.MaxHandlers {
		return fmt.Errorf("weft: %s: %w", verb, badID(id))
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	if open == nil {
		n.engine.CloseHandler(id)
		return nil
	}
	run, err := open()
	if err != nil {
		return fmt.Errorf("weft: %s id %d: %w", verb, id, err)
	}
	previous, done := n.dispatchers[id], make(chan struct{})
	n.dispatchers[id] = done
	go func() {
		if previous != nil {
			<-previous
		}
		run(done)
	}()
	return nil
}

// dispatch runs a handler until it is removed, and then closes done. It waits as a user's
// goroutine does, so a message reaches a handler that is idle with no switch of goroutines.
func (n *Node) dispatch(id int, in *proto.Inbox, h Handler, done chan<- struct{}) {
	removed := false
	defer func() {
		if removed {
			close(done)
		} else {
			go n.dispatch(id, in, h, done) // The handler has ended this goroutine.
		}
	}()
	var listen proto.Op
	sampler := latency.Sampler{Into: &in.Counts.Latency}
	for m := &in.Current; ; {
		if m.Announced() {
			releasePayload(in, n.logger(), id)
		}
		for !in.Next() {
			sampler.Pause()
			removed = !n.awaitMessage(in, &listen)
			if removed {
				return
			}
		}
		if m.Late() && !endpointOf(m.Conn).startLate(in) {
			continue
		}
		ctx, message := n.life, Message{Peer: endpointOf(m.Conn), inbox: in, serial: m.Serial, call: m.Incoming}
		if message.IsCall() {
			ctx = (*callContext)(m.Incoming)
		}
		if sampler.Skip() {
			h(ctx, message)
			continue
		}
		began := n.clock.Now()
		h(ctx, message)
		sampler.Add(began, n.clock.Now())
	}
}

// startLate reports whether the handler is to get in's current message, which is a late call.
func (ep *Endpoint) startLate(in *proto.Inbox) bool {
	ep.awaitCheck(ep.node.life, &in.Current)
	ep.member.Lock()
	defer ep.unlock()
	return ep.conn.Active.StartLate(in)
}

// awaitMessage waits until the Inbox has a message, and reports false if it will have no more.
func (n *Node) awaitMessage(in *proto.Inbox, op *proto.Op) bool {
	in.Listen(op)
	_ = n.driver.Wait(context.Background(), op) // The context does not end.
	return op.Err == nil
}

func (m Message) ticket() proto.Ticket { return proto.Ticket{Inbox: m.inbox, Serial: m.serial} }

// Fetch receives the payload into buf, as Recv would. A large payload moves
// straight there from the sender, and only once, but a Fetch that ends by its context
// leaves it for the next. Fetch must begin before the handler returns, or the payload
// is dropped.
func (m Message) Fetch(ctx context.Context, buf Buffer) error {
	return m.Peer.fetch(ctx, m.ticket(), m.call, buf.mem())
}

// StartFetch begins Fetch on r, as Endpoint.StartRecv does. The handler may
// return while the payload moves.
func (m Message) StartFetch(r *Request, buf Buffer) error {
	ep := m.Peer
	if err := r.must().reserve(ep); err != nil {
		return failure(proto.Fetch, m.Peer.conn, err)
	}
	ep.member.Lock()
	defer ep.unlock()
	return failed(proto.Fetch, m.Peer.conn, ep.conn.Active.Fetch(&r.op, m.ticket(), buf.mem()))
}
