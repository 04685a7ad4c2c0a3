package proto

import (
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file says what would become of a closing stream's last bytes if the process exited.
//
// A kernel goes on sending for a process that has gone, but only until something arrives for it.
// It then resets the connection, and drops the rest. A socket's reader sends nothing, but a
// stream's reader returns credit as it reads.

// Tail is the state of the last bytes of a stream that this side has closed.
type Tail uint8

// The states.
const (
	// TailSafe means that they need this process no more.
	TailSafe Tail = iota
	// TailShort means that the link has them all, and that they are too few for the reader to return credit.
	TailShort
	// TailLong means that the link has them all, and that the reader will return credit before it has the last.
	TailLong
	// TailHere means that some of them, or the frames that end the stream, have found no room.
	TailHere
	// TailShared means that the endpoint has messages or puts to hand over too, and must go on hearing its peer.
	TailShared
)

const (
	// streamCreditBatch is how much a reader takes before it returns credit.
	streamCreditBatch = wire.StreamWindow / 8

	// unansweredOnRails is how much a link over RDMA surely carries before its peer answers.
	unansweredOnRails = 32 << 10
)

// Tail is called after Close.
func (c *Conn) Tail() Tail {
	uncredited := wire.StreamWindow - c.stream.credit
	_, onRails := c.Link.(transport.Railed)
	socket, isSocket := c.Link.(transport.Orphanable)
	switch {
	case c.stream.sent == 0:
		return TailSafe
	case !c.sendsOver():
		return TailShared
	case !c.finPosted || c.holding:
		return TailHere
	case c.mapper != nil: // The ring outlives its writer.
		return TailSafe
	case uncredited >= streamCreditBatch, onRails && uncredited >= unansweredOnRails:
		return TailLong
	case isSocket && !socket.Delivered():
		return TailShort
	}
	return TailSafe
}

// StreamCut reports whether the stream's last write was cancelled.
func (c *Conn) StreamCut() bool { return c.stream.cutAt == c.stream.sent }

// Departed changes while the stream's bytes move towards the peer.
func (c *Conn) Departed() uint64 {
	if c.stream.sent == 0 {
		return 0
	}
	departed := uint64(min(c.stream.credit, wire.StreamWindow)) + c.parts
	if socket, ok := c.Link.(transport.Orphanable); ok {
		departed += socket.Acknowledged()
	}
	return departed
}

// Orphan leaves the rest of a close to the link, if that can do without this process. Nothing more
// is heard of the peer, and the connection ends as soon as the link has passed everything on.
func (c *Conn) Orphan() {
	socket, ok := c.Link.(transport.Orphanable)
	if ok && !c.deaf && c.sendsOver() && socket.Orphan() {
		c.deaf = true
		c.pump()
	}
}
