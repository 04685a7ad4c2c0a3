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
	// TailSafe means that they need this process no more, or that the program has given them up.
	TailSafe Tail = iota
	// TailOnPath means that the link has them all, but the peer's answers could cut them off.
	TailOnPath
	// TailHere means that some of them, or the frames that end the stream, have found no room.
	TailHere
)

const (
	// streamCreditBatch is how much a reader takes before it returns credit.
	streamCreditBatch = wire.StreamWindow / 8

	// unansweredOnRails is how much a link over RDMA surely carries before its peer answers.
	unansweredOnRails = 32 << 10
)

// Tail is called after Close.
func (c *Conn) Tail() Tail {
	s := &c.stream
	uncredited := wire.StreamWindow - s.credit
	_, onRails := c.Link.(transport.Railed)
	switch {
	case s.sent == 0, s.cutAt == s.sent:
		return TailSafe
	case !c.finPosted || c.holding:
		return TailHere
	case c.mapper != nil: // The ring outlives its writer.
		return TailSafe
	case uncredited >= streamCreditBatch, onRails && uncredited >= unansweredOnRails:
		return TailOnPath
	}
	return TailSafe
}

// Departed changes while the stream's bytes move towards the peer.
func (c *Conn) Departed() uint64 {
	departed := c.stream.sent + uint64(c.stream.credit) + c.parts
	if link, ok := c.Link.(transport.Orphanable); ok && c.stream.sent > 0 {
		departed += link.Acknowledged()
	}
	return departed
}

// Orphan ends a connection in the state TailOnPath, if its link can deliver the rest by itself.
func (c *Conn) Orphan() {
	if link, ok := c.Link.(transport.Orphanable); ok && link.Orphan() {
		c.Abort(c.closeErr)
	}
}
