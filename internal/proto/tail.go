package proto

import (
	"net"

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
	// TailOnPath means that the link has them all, but a frame from the peer could cut them off.
	TailOnPath
	// TailHere means that some of them have found no room, or that the frame which ends the
	// stream has not left. That frame follows the endpoint's sends.
	TailHere
)

const (
	// streamCreditBatch is how much a reader takes before it returns credit.
	streamCreditBatch = wire.StreamWindow / 8

	// unansweredOnRails is how much a link over RDMA surely carries before its peer answers.
	unansweredOnRails = 32 << 10
)

// Tail returns the state of the stream's last bytes. It is called after Close.
func (s *Stream) Tail() Tail {
	c := s.conn
	uncredited := wire.StreamWindow - s.credit
	_, onRails := c.Link.(transport.MultiRail)
	socket, isSocket := c.Link.(transport.Orphanable)
	switch {
	case s.sent == 0:
		return TailSafe
	case !c.finPosted || c.holding && !c.handedOver: // Over RDMA, holding lasts until the peer has consumed Fin.
		return TailHere
	case c.mapper != nil: // The ring outlives its writer.
		return TailSafe
	case uncredited >= streamCreditBatch, onRails && uncredited >= unansweredOnRails, isSocket && !socket.Delivered():
		return TailOnPath
	}
	return TailSafe
}

// Cut reports whether the stream's last write was cancelled.
func (s *Stream) Cut() bool { return s.cutAt == s.sent }

// Departed changes while the stream's bytes move towards the peer.
func (s *Stream) Departed() uint64 {
	c := s.conn
	if s.sent == 0 {
		return 0
	}
	departed := uint64(min(s.credit, wire.StreamWindow)) + c.flusher.parts
	if socket, ok := c.Link.(transport.Orphanable); ok {
		departed += socket.Acknowledged()
	}
	return departed
}

// Orphan leaves the socket to the kernel, if that can finish the close without this process. Nothing more
// is received from the peer, and the connection ends as soon as the link has passed everything on.
func (c *Conn) Orphan() {
	socket, ok := c.Link.(transport.Orphanable)
	if ok && !c.orphaned && c.sendsOver() && socket.Orphan() {
		c.orphaned = true
		c.flusher.fail(net.ErrClosed)
		c.pump()
	}
}
