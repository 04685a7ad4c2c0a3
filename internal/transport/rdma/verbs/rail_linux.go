package verbs

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

const (
	// Signalling is selective. The peer's acknowledgement frees a packet's memory, so a completion is needed
	// only to free entries of the send queue. One work request in signalEvery asks for one. With this depth and
	// inline size, the send queue of an mlx5 device locks 32 KiB.
	sendDepth   = 96
	signalEvery = 24
	wantInline  = 124
	sendBatch   = 16

	// On a device with no shared receive queue, a rail has buffers for the least window and two acknowledgements.
	ownBuffers = packet.MinWindow + 2

	// The id of a receive's work request is that of its buffer, with ownID set if that is the rail's own. The id
	// of a send is its number with sendID set. The mover's work requests have moverID instead.
	sendID = 1 << 63
	ownID  = 1 << 32

	// copyID is set in the ID of a Packet that is a copy.
	copyID = 1 << 33

	// A queue pair that has been stopped gives back the pool's buffers, and then has an event. These bound the wait
	// for that, on a device that has never had the event, and on one that has.
	shortDrain = 2 * time.Millisecond
	longDrain  = 200 * time.Millisecond
)

// requests holds the structs that libibverbs reads and writes, outside Go's memory.
type requests struct {
	sends    [sendBatch]ibverbs.SendWR
	sendSGEs [sendBatch]ibverbs.SGE
	recv     ibverbs.RecvWR
	recvSGE  ibverbs.SGE
	scratch  [2]uintptr
}

// qpRail is a packet.Rail on one queue pair.
type qpRail struct {
	*requests
	call    ibverbs.Caller
	mapping []byte

	node    *node
	device  *device
	queues  *queues
	at      address
	qp      sharedQP
	psn     uint32
	route   ibverbs.Route
	buffers block // It is empty unless the device has no shared receive queue.

	mailbox mailbox
	mail    []completion // Scratch space for poll.
	freed   []int        // Buffers that go back to the pool at the next poll.
	copies  copyTable

	mover    *mover // It is nil until the link is up.
	index    int    // The rail's index in the link.
	qpSerial uint16 // It counts the mover's queue pairs on this rail.

	queuedSends       int    // Work requests that wait for Flush.
	posted, completed uint64 // These count sends.
	expectsTest       bool   // The next packet is the peer's Candidate.Test.
	fault             error

	// These come from the device's events, on any goroutine.
	event       atomic.Pointer[error]
	lastReceive atomic.Bool
}

// newRail returns a rail that is ready to connect.
func (n *node) newRail(at address, waker *packet.Waker) (*qpRail, error) {
	d, err := openDevice(at.Device)
	if err != nil {
		return nil, err
	}
	defer d.release()
	return n.newRailOn(d, at, waker)
}

func (n *node) newRailOn(d *device, at address, waker *packet.Waker) (r *qpRail, err error) {
	r = &qpRail{node: n, device: d, at: at, psn: rand.Uint32N(1 << 24)}
	r.mailbox.waker = waker
	if r.queues, err = n.useQueues(d); err != nil {
		return nil, err
	}
	if err := r.open(); err != nil {
		r.Close()
		return nil, ibverbs.Explain(err, "a rail's queue pair", 64<<10)
	}
	return r, nil
}

func (r *qpRail) open() (err error) {
	d, pool := r.device, r.queues.pool
	if r.mapping, err = headroom.MapPrivate(ffi.Size[requests]()); err != nil {
		return err
	}
	r.requests = ffi.Place[requests](r.mapping)
	r.call = d.Caller(&r.scratch)
	shape := ibverbs.QPConfig{Port: r.at.Port, Sends: sendDepth, Inline: wantInline}
	if pool != nil {
		shape.SRQ = pool.srq
	} else {
		shape.Receives = ownBuffers
		if r.buffers, err = d.newBlock(ownBuffers*packet.PacketSize, ibverbs.LocalWrite); err != nil {
			return err
		}
	}
	if r.qp, err = r.queues.newQP(shape, &r.mailbox); err != nil {
		return err
	}
	for i := range shape.Receives {
		r.Repost(ownID | i)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.rails[r] = struct{}{}
	return r.fault
}

// end describes the rail to the peer.
func (r *qpRail) end() end {
	e := end{Address: r.at, QP: r.qp.Number, PSN: r.psn}
	if r.queues.pool == nil {
		e.Window = packet.MinWindow
	}
	return e
}

func (r *qpRail) Name() string {
	ordering := "strict ordering"
	if r.queues.relaxed {
		ordering = "relaxed ordering if it has that"
	}
	name := fmt.Sprintf("%v, inline up to %d bytes, %s", r.at, r.qp.MaxInline, ordering)
	if r.queues.pool == nil {
		name += ", no shared receive queue"
	}
	return name
}

func (r *qpRail) Slot() int { return r.queues.attachment.Slot }

func (r *qpRail) Rate() int { return r.at.Rate }

func (r *qpRail) Send(data []byte, key packet.Key, again bool) (ticket packet.Ticket, taken bool) {
	if r.posted-r.completed == sendDepth {
		return 0, false
	}
	if r.queuedSends == sendBatch {
		r.Flush()
	}
	r.posted++
	wr, sge := &r.sends[r.queuedSends], &r.sendSGEs[r.queuedSends]
	sge.Address, sge.Len, sge.Key = ffi.Address(&data[0]), uint32(len(data)), uint32(key)
	wr.ID, wr.Next, wr.Opcode, wr.Flags = sendID|r.posted, 0, ibverbs.OpSend, 0
	wr.Pieces, wr.Count = ffi.Address(sge), 1
	if len(data) <= r.qp.MaxInline {
		wr.Flags = ibverbs.Inline
	} else if again {
		wr.Flags, ticket = ibverbs.Signalled, packet.Ticket(r.posted)
	}
	if r.posted%signalEvery == 1 { // This includes the first send, which is the test packet.
		wr.Flags |= ibverbs.Signalled
	}
	if r.queuedSends > 0 {
		r.sends[r.queuedSends-1].Next = ffi.Address(wr)
	}
	r.queuedSends++
	return ticket, true
}

// Fence implements packet.Fencer.
func (r *qpRail) Fence(test []byte, key packet.Key) (packet.Ticket, bool) {
	if _, taken := r.Send(test, key, false); !taken {
		return 0, false
	}
	r.sends[r.queuedSends-1].Flags |= ibverbs.Signalled
	r.Flush()
	if r.fault != nil {
		r.mailbox.waker.Wake()
	}
	return packet.Ticket(r.posted), true
}

func (r *qpRail) Busy(t packet.Ticket) bool { return uint64(t) > r.completed }

func (r *qpRail) Flush() {
	if r.queuedSends > 0 {
		r.queuedSends = 0
		r.setFault(r.call.PostSend(r.qp.QP, &r.sends[0]))
	}
}

func (r *qpRail) ownBuffer(id int) []byte {
	return r.buffers.bytes[id&^ownID*packet.PacketSize:][:packet.PacketSize]
}

func (r *qpRail) Repost(id int) {
	switch {
	case id&ownID != 0:
		setReceive(&r.recv, &r.recvSGE, uint64(id), r.ownBuffer(id), r.buffers.LKey)
		r.setFault(r.call.PostRecv(r.qp.QP, &r.recv))
	case id&copyID != 0:
		r.copies.remove(id)
	default:
		r.freed = append(r.freed, id)
	}
}

func (r *qpRail) Rest() {
	if len(r.freed) > 0 {
		r.queues.giveBack(&r.freed)
	}
}

func (r *qpRail) setFault(err error) {
	if err != nil && r.fault == nil {
		r.fault = err
	}
}

func (r *qpRail) Poll(into []packet.Packet) ([]packet.Packet, error) {
	var err error
	r.mail, err = r.queues.collect(&r.mailbox, r.mail[:0], &r.freed)
	r.setFault(err)
	for i := range r.mail {
		c := &r.mail[i]
		if c.copied {
			c.id = uint64(r.copies.add(c.bytes))
		}
		switch {
		case c.id&moverID != 0:
			r.mover.complete(r, c)
		case c.status != 0:
			if c.status == ibverbs.Inconsistent && r.fault == nil {
				r.awaitEvent()
			}
			r.setFault(r.failure(c.status))
		case c.id&sendID != 0:
			r.completed = c.id &^ sendID
		case r.expectsTest:
			r.expectsTest = c.size == 1 // In a handshake, a packet of one byte goes ahead of the full one.
			r.Repost(int(c.id))
		case c.id&ownID != 0:
			into = append(into, packet.Packet{Bytes: r.ownBuffer(int(c.id))[:c.size], ID: int(c.id)})
		default:
			into = append(into, packet.Packet{Bytes: c.bytes, ID: int(c.id)})
			c.bytes = nil
		}
	}
	return into, r.Fault()
}

func (r *qpRail) Fault() error {
	if r.fault != nil {
		r.device.takeEvents() // An event may say more than the work request that it made fail.
	}
	if err := r.event.Load(); err != nil {
		return *err
	}
	return r.fault
}

// awaitEvent holds up whoever polls, so all the rails of a device share one wait of eventLag in each awaitEvery.
const (
	eventLag   = 200 * time.Millisecond
	awaitEvery = 2 * time.Second
)

// awaitEvent waits a moment for an event that explains a failure. When a link goes down, soft-RoCE fails the
// sends that have lost their route before it reports the port.
func (r *qpRail) awaitEvent() {
	d := r.device
	if last := d.awaitsUntil.Load(); last == 0 || sys.Now()-time.Duration(last) >= awaitEvery {
		d.awaitsUntil.CompareAndSwap(last, int64(sys.Now()+eventLag))
	}
	for d.takeEvents() && r.event.Load() == nil && sys.Now() < time.Duration(d.awaitsUntil.Load()) {
		sys.Nap(time.Millisecond)
	}
}

// ReadEvents implements packet.EventReader.
func (r *qpRail) ReadEvents() {
	r.device.takeEvents()
	r.queues.pollNow()
}

func (*qpRail) Polled() bool { return false }

func (*qpRail) Sending() bool { return false }

// handleEvent handles an asynchronous event of the device. The caller holds the device's lock.
func (r *qpRail) handleEvent(e ibverbs.Event) {
	var mine bool
	switch e.Kind {
	case ibverbs.DeviceFatal:
		mine = true
	case ibverbs.PortDown:
		mine = e.Port == r.at.Port
	case ibverbs.CQError, ibverbs.SRQError:
		mine = r.queues.owns(e.Object)
		if mine {
			r.queues.broken.Store(true)
		}
	default:
		mine = e.Object == r.qp.Handle
	}
	if text := e.Kind.Failure(); mine && text != "" {
		r.event.CompareAndSwap(nil, new(errors.New(text)))
		r.mailbox.waker.Wake()
	} else if mine && e.Kind == ibverbs.LastReceive {
		r.lastReceive.Store(true)
	}
}

// Close works from any state, and frees each object before those that it refers to.
func (r *qpRail) Close() {
	if r.mover != nil {
		r.discard() // An atomic operation may have its answer.
		r.mover.dropRail(r)
	}
	if r.qp.Handle != 0 {
		r.drain()
		r.device.mu.Lock()
		delete(r.device.rails, r)
		r.device.mu.Unlock()
		r.queues.closeQP(r.qp)
		r.discard()
		r.Rest()
	}
	r.buffers.free()
	if r.mapping != nil {
		headroom.Unmap(r.mapping)
	}
	r.node.releaseQueues(r.queues)
}

// discard takes in every completion so far, and drops the packets.
func (r *qpRail) discard() {
	r.queues.pollNow()
	packets, _ := r.Poll(nil) // The rail is closing.
	for _, p := range packets {
		if p.ID&ownID == 0 {
			r.Repost(p.ID)
		}
	}
}

// drain stops the queue pair, and waits until the buffers that it has taken from the pool have completed.
func (r *qpRail) drain() {
	d, began, failed := r.device, sys.Now(), r.Fault() != nil
	r.queuedSends, r.expectsTest = 0, false
	waits := r.qp.Stop() == nil && r.queues.pool != nil
	for waits && d.takeEvents() && !r.lastReceive.Load() {
		sys.Nap(shortDrain / 20)
		waited := sys.Now() - began
		waits = waited < shortDrain || waited < longDrain && d.hasLastReceive.Load()
	}
	r.queues.pollNow() // Some devices drop a queue pair's completions as they destroy it.
	if r.queues.pool != nil && !r.lastReceive.Load() && (failed || r.mailbox.filled.Load()) {
		r.queues.doubtBuffer() // A packet may have been half received.
	}
}

// failure returns the error for a failed completion. Once the small packet that begins a test has passed, the
// path may be one that drops only large packets.
func (r *qpRail) failure(status ibverbs.Status) error {
	if status == ibverbs.Unanswered && r.completed > 0 {
		return fmt.Errorf("%v, or the path drops large packets because its MTU is below the port's", status)
	}
	return errors.New(status.String())
}
