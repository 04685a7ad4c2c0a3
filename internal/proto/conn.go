package proto

import (
	"fmt"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// Guard is a connection's lock, and its way to whoever polls it.
type Guard interface {
	sync.Locker

	// MayUseFastPath reports whether the lock's holder may wait a moment for the link's next frame.
	MayUseFastPath() bool

	// Poke has Conn.Progress called soon. It needs no lock, and does not block.
	Poke()

	// Offload runs slow work with no lock, and then runs finish under this one.
	Offload(work, finish func())
}

// Conn is the protocol state of one endpoint. It has the link, the control queue, the scheduler and the close,
// and a field for each protocol. The caller of any of its methods, or of a protocol's, holds its Guard.
type Conn struct {
	// Attention is set whenever Changed or Held is, or Transfers changes, so that the caller's fast path has
	// only one thing to test. The caller clears all three flags.
	Attention bool

	// Changed is set when the connection has output to push, or has ended.
	Changed bool

	// Held is set when the link begins to keep frames back.
	Held bool

	// Transfers counts the operations that take more than one step, and so
	// need polling whether or not anyone waits.
	Transfers int

	// Want makes a poll stop when that operation completes. The frames behind
	// it stay in the link, where the next receive takes them with one copy.
	Want *Op

	Link transport.Link
	Caps transport.Caps

	// Owner is for the layer above to find its own state.
	Owner fmt.Stringer

	// OnOver is called once, when nothing more can come from the peer, and OnEnded when the link is no longer
	// used. Either may be nil. They run under the lock, in the middle of a change, so they may not use the Conn.
	OnOver  func(why error)
	OnEnded func()

	Counts Counts
	Mapped mapped.Moved // It needs no lock.

	// Named is set, at the latest, when a handler, or a receive or probe for any
	// peer, meets one of this connection's messages, and so makes it known to the
	// program.
	Named bool

	engine *Engine
	guard  Guard
	sink   transport.Sink
	peeker transport.Peeker // It is nil unless Link implements it.
	mover  transport.Mover  // It is nil unless the connection has one.

	pending int // This many operations have begun and not completed.
	inCopy  *Op // This is in no queue while its buffer is copied, which Repair needs to know.

	sendErr error  // This says why no more sends are taken.
	recvErr error  // This says why no more messages will come.
	fault   error  // It is set once the peer has broken the protocol.
	seen    uint64 // This counts on arrival what the peer's Conn.sent counts.

	// These fields are the scheduler's; see pump.go.
	control      container.FIFO[wire.Header] // These control frames wait for room.
	inPlaceSends container.FIFO[*Op]         // This has an entry for each frame that the link still reads in place.
	posts        uint64                      // This counts the frames that the link has taken.
	backlog      bool                        // There is work for pump.
	full         bool                        // The link had no room for the last frame.
	holding      bool                        // The link has buffered or in-place frames that it has yet to send.
	handedOver   bool                        // The last Push found that an RDMA device has every frame.
	gotFrames    bool                        // The last poll of the link found frames.
	step         step                        // This kind of traffic is next to fill the link.
	stepBlocked  bool                        // The current step waits for a GPU, the mover or the peer, and not for room.

	// These flags say how far the close has got; see close.go.
	closing         bool // This side has closed or aborted.
	closingReceived bool
	finPosted       bool
	finReceived     bool
	ended           bool
	broken          bool // A panic has left the link unusable, perhaps through the buffer of an in-place send.
	orphaned        bool // The socket has been left to the kernel; see Orphan.

	// These are the protocols. Those of a small message come first, to be near the fields above.
	gpu       gpuState
	credit    credit
	sender    sender
	receiver  receiver
	matcher   matcher
	Active    ActiveMessages
	Stream    Stream
	bulk      bulkQueue
	flusher   flusher
	initiator initiator
	target    target
	tasks     moverTasks
	rounds    moverRounds
	native    native
	Status    StatusQuery

	unfinished container.List[Op] // These outgoing operations have more to post, and are in ticket order.
	tickets    uint64             // This is the latest ticket; see outbound.go.
	scratch    scratch

	gatherer transport.Gatherer  // It is nil unless Link implements it.
	mapper   transport.Mapper    // It is nil unless Link implements it.
	rdma     transport.RDMAMover // This is mover, or nil if that is of another kind.

	// These fields are the outcome of the close.
	discarded int   // This many active messages came between the node's close and this connection's.
	closeErr  error // This says why the peer may not have every message.
	lost      error // It is set if the connection failed while it was open.
	closed    Op    // It completes when the connection ends.

	// OnFallback is called for the first Fallback of each kind, on the same terms as OnOver.
	OnFallback func(kind Fallback, why error)
	reported   uint8 // It has a bit for each kind that OnFallback has had.

	anyPeerFailed Failures // These are of the engine's operations that named or met c. The engine's lock guards them.
}

// NewConn starts the protocol on a link. theirs is the credit that the peer granted in the handshake.
func (e *Engine) NewConn(link transport.Link, theirs wire.Credits, guard Guard) *Conn {
	c := &Conn{Link: link, Caps: link.Caps(), engine: e, guard: guard}
	c.gpu.conn = c
	c.credit = credit{conn: c, left: theirs, granted: e.Window(), batch: creditBatch(e.Limit)}
	c.sender.conn = c
	c.receiver.conn = c
	c.matcher = matcher{conn: c, engine: e}
	c.Active.conn = c
	c.Stream = Stream{conn: c, credit: wire.StreamWindow, granted: wire.StreamWindow}
	c.bulk.conn = c
	c.flusher.conn = c
	c.initiator.conn = c
	c.target.conn = c
	c.tasks.conn = c
	c.rounds.conn = c
	c.native.conn = c
	c.Status.conn = c

	e.conns.Add(1)
	c.closed.start(closure, c)
	c.closed.state = awaitingEnd
	c.sink = (*inbound)(c)
	c.peeker, _ = link.(transport.Peeker)
	c.gatherer, _ = link.(transport.Gatherer)
	c.mapper, _ = link.(transport.Mapper)
	c.UseMover(c.Caps.Mover)
	return c
}

// sent counts what the peer is to have: messages, writes and the stream's bytes.
func (c *Conn) sent() uint64 {
	n := &c.Counts
	return n.Eager + n.Rendezvous + n.Throttled + n.Active + c.initiator.writesSent + c.Stream.sent
}

// Progress takes in what has arrived and sends what it can, and reports
// whether anything moved. It does a bounded amount of each.
func (c *Conn) Progress() bool {
	if c.ended {
		return false
	}
	c.target.queueWakeUpRequests()
	copied := c.gpu.copying && c.gpu.poll()
	if c.gpu.copying && c.gpu.congested() {
		c.gotFrames = false
		return c.backlog && c.pump() || copied
	}
	moved, err := c.Link.Poll(c.sink)
	c.gotFrames = moved
	if c.fault != nil {
		err = c.fault
	}
	if err != nil {
		c.Fail(err)
		return true
	}
	if c.moverHasWork() {
		c.tasks.poll()
		moved = true
	}
	return c.backlog && c.pump() || moved || copied
}

// catchUp calls Progress on a link that may be armed, and has the caller make it hot.
func (c *Conn) catchUp() {
	c.Progress()
	c.announceChange()
}

// Arm readies the link for sleep. It returns 0 if there is work instead.
func (c *Conn) Arm() transport.Interest {
	c.target.queueWakeUpRequests()
	if c.ended || c.backlog && (c.pump() || c.ended) || c.gpu.copying {
		return 0
	}
	want := c.Link.Arm(c.backlog && c.full)
	if c.moverHasWork() {
		return 0
	}
	return want
}

// Sweep passes the call to the link, frees scratch memory, and withdraws the shares that are of no more use.
func (c *Conn) Sweep(now time.Duration) (again bool) {
	if c.ended {
		return false
	}
	keepsScratch := c.scratch.sweep()
	again, err := c.Link.Sweep(now)
	if err != nil {
		c.Fail(err)
	}
	again = c.rdma != nil && c.rdma.Sweep(now) || again
	if c.moverHasWork() {
		c.guard.Poke()
	}
	return c.gpu.sweep(now) || again || keepsScratch
}

// announceChange asks the caller to look at c.
func (c *Conn) announceChange() { c.Changed, c.Attention = true, true }

// The rules that more than one kind of frame can break.
const (
	beyondCredit = "a message beyond its credit"
	overSize     = "a message over the size limit"
	tooManyReads = "more requests than it may have open"
	outOfBounds  = "an access outside its region"
)

// violation records the first rule that the peer broke, and stops the poll.
func (c *Conn) violation(rule string, h wire.Header) bool {
	if c.fault == nil {
		c.fault = fmt.Errorf("it broke the protocol with %s (frame of kind %d with %d and %d)", rule, h.Kind, h.A, h.B)
	}
	return false
}
