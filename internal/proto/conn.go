package proto

import (
	"fmt"
	"time"

	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// Conn is the protocol state of one endpoint.
type Conn struct {
	Link transport.Link
	Caps transport.Caps

	// Owner and Slot are for the layers above to find their own state.
	Owner fmt.Stringer
	Slot  int

	Counts Counts
	Mapped mapped.Moved // needs no lock

	// Named is set, at the latest, when a handler, or a receive or probe for any
	// peer, meets one of this connection's messages, and so makes it known to the
	// program.
	Named bool

	engine  *Engine
	sink    transport.Sink
	peeker  transport.Peeker // nil unless Link is one
	changed bool             // in engine.Changed
	copying bool             // a GPU has work of this connection's
	heard   bool             // the last poll of the link found frames
	paused  bool             // no frame is taken until a write has reached the GPU
	waits   bool             // the step in hand has stopped for a GPU, or for the peer's

	// Sending.
	sendErr   error        // why no more sends are taken
	credit    wire.Credits // what this side may still send
	backlog   bool         // pump has something to do
	full      bool         // the link refused the last frame
	holding   bool         // the link has Held or Lent frames
	posts     uint64       // frames that the link has taken
	control   fifo[wire.Header]
	queue     list[Op] // sends that wait for room or credit
	throttled list[Op] // small sends that were announced, and wait for byte credit
	streams   list[Op] // sends that have Data to post
	turn      int      // bytes that the first stream has posted in its turn
	loans     fifo[*Op]
	step      step // whose turn it is to fill the link

	outgoing    byID
	synchronous int // those of outgoing that went whole
	lastSentID  uint64

	// Receiving.
	recvErr    error        // why no more messages will come
	granted    wire.Credits // what the peer may still send
	owed       wire.Credits // consumed, and not yet granted anew
	batch      wire.Credits
	receives   postings
	probes     postings
	unmatched  arrivals
	stored     int                 // their bytes
	waiting    map[uint64]*message // unmatched, with an id
	incoming   byID                // receives and stand-ins that wait for bytes
	matched    int                 // receives that have a message and not yet its bytes
	arriving   list[message]       // the messages of incoming, by serial
	lastSeenID uint64
	seen       uint64 // counts what the peer's sent does
	fault      error  // the peer broke the protocol

	gatherer transport.Gatherer // nil unless Link is one
	mapper   transport.Mapper   // the same

	inquiry
	ending
	flushing
	initiator
	target
	active
	carded
	stream stream
	gpu    *connGPU // nil until it is needed
}

// sent counts what the peer is to have: messages, writes and the stream's bytes.
func (c *Conn) sent() uint64 {
	n := &c.Counts
	return n.Eager + n.Rendezvous + n.Throttled + n.Active + c.writesSent + c.stream.sent
}

// Progress takes in what has arrived and sends what it can, and reports
// whether anything moved. It does a bounded amount of each.
func (c *Conn) Progress() bool {
	if c.ended {
		return false
	}
	copied := c.copying && c.pollPipes()
	if c.copying && c.congested() {
		c.heard = false
		return c.backlog && c.pump() || copied
	}
	moved, err := c.Link.Poll(c.sink)
	c.heard = moved
	if c.fault != nil {
		err = c.fault
	}
	if err != nil {
		c.Fail(err)
		return true
	}
	if c.cardStirred() {
		c.pollCard()
		moved = true
	}
	return c.backlog && c.pump() || moved || copied
}

// catchUp is Progress for a link that may be asleep, which it wakes.
func (c *Conn) catchUp() {
	c.engine.Serving = c
	c.Progress()
	c.engine.Serving = nil
	c.announceChange()
}

// Arm readies the link for sleep. It returns 0 if there is work instead.
func (c *Conn) Arm() transport.Interest {
	if c.ended || c.backlog && (c.pump() || c.ended) || c.copying {
		return 0
	}
	want := c.Link.Arm(c.backlog && c.full)
	if c.cardStirred() {
		return 0
	}
	return want
}

// Sweep passes the call to the link, and withdraws the shares that are of no more use.
func (c *Conn) Sweep(now time.Duration) (again bool) {
	if c.ended {
		return false
	}
	again, err := c.Link.Sweep(now)
	if err != nil {
		c.Fail(err)
	}
	again = c.card != nil && c.card.Sweep(now) || again
	return c.gpu != nil && c.sweepShares(now) || again
}

// announceChange asks the engine's caller to look at c.
func (c *Conn) announceChange() {
	if !c.changed {
		c.changed, c.engine.Attention = true, true
		c.engine.Changed = append(c.engine.Changed, c)
	}
}

// The rules that more than one kind of frame can break.
const (
	beyondCredit = "a message beyond its credit"
	overSize     = "a message over the size limit"
	tooManyAsks  = "more requests than it may have open"
	outOfBounds  = "an access outside its region"
)

// violation records the first rule that the peer broke, and stops the poll.
func (c *Conn) violation(rule string, h wire.Header) bool {
	if c.fault == nil {
		c.fault = fmt.Errorf("it broke the protocol with %s (frame of kind %d with %d and %d)", rule, h.Kind, h.A, h.B)
	}
	return false
}
