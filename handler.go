package weft

import (
	"context"
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/wire"
)

// Handler takes an active message. It may block, and may call anything of
// Weft's. The context ends when the node closes. If it calls runtime.Goexit, as
// testing.T.Fatal does, that counts as its return.
type Handler func(ctx context.Context, m Message)

// Message is an active message that has arrived. Once its handler has returned,
// only Peer, IsCall and Reply may be used.
type Message struct {
	// Peer is the endpoint that carried the message.
	Peer *Endpoint

	// A Message is kept to four words, so that it is passed in registers. That saves a fifth of the latency.
	inbox        *proto.Inbox
	serial, call uint64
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
// on. A nil h removes the handler, which first takes the messages that wait;
// the next handler for that id starts after it.
func (n *Node) Handle(id int, h Handler) error {
	if uint(id) >= wire.MaxHandlers {
		return fmt.Errorf("weft: handle: %w", badID(id))
	}
	n.driver.Lock()
	defer n.driver.Unlock()
	if h == nil {
		n.driver.CloseInbox(id)
		return nil
	}
	in, err := n.driver.OpenInbox(id)
	if err != nil {
		return fmt.Errorf("weft: handle id %d: %w", id, err)
	}
	in.Owner = new(heldPayload)
	previous, done := n.dispatchers[id], make(chan struct{})
	n.dispatchers[id] = done
	go func() {
		if previous != nil {
			<-previous
		}
		n.dispatch(id, in, h, done)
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
	for m := &in.Current; ; {
		if m.Announced() {
			releasePayload(in, n.config.Logger, id)
		}
		n.driver.Lock()
		if !in.Next() && (in.Last == nil || !n.driver.MayUseFastPath(in.Last) || !in.TryNext()) {
			in.Listen(&listen)
			removed = n.await(context.Background(), &listen) != nil
		}
		n.driver.Unlock()
		if removed {
			return
		}
		h(n.life, Message{Peer: m.Conn.Owner.(*Endpoint), inbox: in, serial: m.Serial, call: m.Call})
	}
}

// Fetch receives the payload into buf, as Recv would. A large payload moves
// straight there from the sender, and only once, but a Fetch that ends by its context
// leaves it for the next. Fetch must begin before the handler returns, or the payload
// is dropped.
func (m Message) Fetch(ctx context.Context, buf Buffer) error {
	n, c := m.Peer.node, m.Peer.conn
	n.driver.Lock()
	defer n.unlockOnPanic(c)
	// What is here already needs no wait, and can be had while the node closes.
	if err := ctx.Err(); err != nil && !m.inbox.HasPayload(m.serial) {
		n.driver.Unlock()
		return failure(proto.Fetch, c, err)
	}
	op := n.getOp()
	_, err := n.waitAndUnlock(ctx, op, proto.Fetch, c, m.inbox.Fetch(op, m.serial, buf.mem()))
	return err
}

// StartFetch begins Fetch on r, as Endpoint.StartRecv does. The handler may
// return while the payload moves.
func (m Message) StartFetch(r *Request, buf Buffer) error {
	n := m.Peer.node
	if err := r.must().claim(n); err != nil {
		return failure(proto.Fetch, m.Peer.conn, err)
	}
	n.driver.Lock()
	defer n.unlock(m.Peer.conn)
	return failed(proto.Fetch, m.Peer.conn, m.inbox.Fetch(&r.op, m.serial, buf.mem()))
}

// IsCall reports whether the message came from Endpoint.Call, which waits for Reply.
func (m Message) IsCall() bool { return m.call != 0 }

var errNotCall = errors.New("the message is not a call, so nothing waits for a reply")

// Reply answers a call, and returns when buf may be reused. Any goroutine may
// reply, also after the handler has returned. A second reply is dropped.
func (m Message) Reply(ctx context.Context, buf Buffer) error {
	if !m.IsCall() {
		return failure(proto.Reply, m.Peer.conn, errNotCall)
	}
	return m.Peer.sendActive(ctx, proto.Reply, wire.ReplyChannel, m.call, nil, buf)
}
