package ofi

import (
	"encoding/json"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

const (
	window   = 64
	maxSends = window + 8

	// copied is the ID of a packet that lies in none of the device's buffers.
	copied = -1

	// A test packet is sent again each testEvery. maxTestWait bounds the wait for a route that may not exist.
	testEvery   = 250 * time.Millisecond
	maxTestWait = 2 * time.Second

	// railDescriptors is what a provider over TCP may open for a peer.
	railDescriptors = 2
)

// rail is a packet.Rail on the node's endpoint for a device. It is also a packet.Candidate.
type rail struct {
	node    *node
	device  *device
	link    *packet.Link
	standby *standby // It is the link's, and is nil during set-up.
	slot    int
	mover   *mover // It is nil if the link has none.
	index   int    // This is the rail's index in the link.

	id, peerID uint64
	peer       *peer // It is nil until the rail is connected.

	last  packet.Ticket
	freed []int // These are receive buffers that the device has yet to be given.

	testSize         int           // It is 0 unless a test is under way.
	testBegan, dueAt time.Duration // The next test packet is to be sent at dueAt.
	hasAnswered      bool          // This side has answered a test of the peer's.

	// The device sets these.
	tickets  [maxSends]atomic.Uint64 // Each has the ticket of a send that has not completed, or 0.
	sends    atomic.Int32
	asked    atomic.Bool // A test packet waits for its answer.
	answered atomic.Bool // The peer has answered a test.
	hasMail  atomic.Bool
	fault    atomic.Pointer[error]

	// The device's lock guards these.
	mail          []packet.Packet
	closed        bool
	releaseMemory func()
}

// newRail makes a rail on the device that use returns, and takes that use over.
func (n *node) newRail(link *packet.Link, use func() (*device, error)) (*rail, error) {
	if err := headroom.Descriptors(railDescriptors); err != nil {
		return nil, err
	}
	d, err := use()
	if err != nil {
		return nil, err
	}
	r := &rail{node: n, device: d, link: link, slot: d.attachment.Slot}
	d.add(r)
	return r, nil
}

// end is one side of a rail.
type end struct {
	Address []byte `json:"address"`
	ID      uint64 `json:"id"`
}

func (r *rail) end() end { return end{r.device.endpoint.Name, r.id} }

var (
	errOutOfStep = errors.New("a send to this peer has failed, so the provider's endpoint can no longer reach it")
	errRetired   = fmt.Errorf("%w, and is being replaced", errOutOfStep)
)

func (r *rail) connect(theirs end) (err error) {
	if len(theirs.Address) == 0 || len(theirs.Address) > libfabric.MaxName {
		return errMalformedToken
	}
	r.peerID = theirs.ID &^ kindMask
	r.peer, err = r.device.peers.use(theirs.Address)
	if err != nil || !r.peer.outOfStep.Load() {
		return err
	}
	if r.node.retire(r.device) {
		return errRetired
	}
	return errOutOfStep
}

func (r *rail) Name() string { return r.device.option.String() }

func (r *rail) Slot() int { return r.slot }

func (r *rail) Rate() int { return r.device.option.Rate }

func (r *rail) Send(data []byte, key packet.Key, _ bool) (_ packet.Ticket, taken bool) {
	return r.send(kindPacket, data, libfabric.Descriptor(key))
}

func (r *rail) send(kind uint64, data []byte, descriptor libfabric.Descriptor) (_ packet.Ticket, taken bool) {
	if r.peer != nil && r.peer.outOfStep.Load() { // The send that failed may have been another link's.
		r.setFault(errOutOfStep)
	}
	next := r.last + 1
	if r.tickets[next%maxSends].Load() != 0 || r.Fault() != nil {
		return 0, false
	}
	taken = r.device.post(r, next, &libfabric.Request{
		Opcode: libfabric.Send, Peer: r.peer.address, Tag: r.peerID | kind,
		Local: mem.AddressOf(data), Size: len(data), Descriptor: descriptor,
	})
	if taken {
		r.last = next
	}
	return next, taken
}

// sendZeros sends a message that is no packet.
func (r *rail) sendZeros(kind uint64, size int) (taken bool) {
	_, taken = r.send(kind, r.device.buffer(receiveBuffers)[:size], r.device.mr.Descriptor)
	return taken
}

func (r *rail) Busy(t packet.Ticket) bool { return r.tickets[t%maxSends].Load() == uint64(t) }

func (r *rail) Sending() bool { return r.sends.Load() > 0 }

func (*rail) Flush() {}

func (*rail) Polled() bool { return true }

func (r *rail) Repost(id int) {
	if id != copied {
		r.freed = append(r.freed, id)
	}
}

func (r *rail) Rest() {
	if r.mover != nil {
		r.mover.poll(r.index, true)
	}
	if d := r.device; len(r.freed) > 0 {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.takeBack(&r.freed)
		d.replenish()
	}
}

func (r *rail) Poll(into []packet.Packet) ([]packet.Packet, error) {
	if r.mover != nil {
		r.mover.poll(r.index, false)
	}
	into = r.collect(into)
	if r.asked.Load() && r.peer != nil && r.sendZeros(kindAnswer, 1) {
		r.asked.Store(false)
		r.hasAnswered = true
	}
	if r.testSize > 0 {
		r.continueTest()
	}
	return into, r.Fault()
}

// collect polls the device and appends the rail's packets, unless it would have to wait just to poll.
func (r *rail) collect(into []packet.Packet) []packet.Packet {
	d := r.device
	if !d.mu.TryLock() {
		if !r.hasMail.Load() {
			return into
		}
		d.mu.Lock()
	}
	defer d.mu.Unlock()
	d.takeBack(&r.freed)
	d.poll()
	if r.hasMail.Load() {
		r.hasMail.Store(false)
		into = append(into, r.mail...)
		clear(r.mail)
		r.mail = r.mail[:0]
	}
	return into
}

func (r *rail) notify() {
	r.hasMail.Store(true)
	r.link.Waker.Wake()
}

func (r *rail) setFault(err error) {
	if err != nil {
		r.fault.CompareAndSwap(nil, new(err))
		r.link.Waker.Wake()
	}
}

func (r *rail) Fault() error {
	if err := r.fault.Load(); err != nil {
		return *err
	}
	return nil
}

// ReadEvents implements packet.EventReader.
func (r *rail) ReadEvents() {
	r.device.mu.Lock()
	defer r.device.mu.Unlock()
	r.device.poll()
}

// Explain implements packet.Explainer.
func (r *rail) Explain(err error) error {
	d := r.device
	d.mu.Lock()
	defer d.mu.Unlock()
	d.readEvents()
	if d.lastEvent == nil {
		return err
	}
	return fmt.Errorf("%w; the device's last error was: %v", err, d.lastEvent) //nolint:errorlint // It may be no cause.
}

func (r *rail) Close() {
	if r.mover != nil {
		r.mover.dropRail(r)
	}
	r.device.remove(r)
	if r.standby != nil {
		r.standby.hold(r.device)
	} else {
		r.node.releaseDevice(r.device)
	}
}

// letGo follows Close, when the provider has finished with the rail's sends.
func (r *rail) letGo() {
	r.peer.release()
	if r.releaseMemory != nil {
		r.releaseMemory()
	}
}

// beginTest has Poll send messages of that size until the peer answers, or else fail.
func (r *rail) beginTest(size int) { r.testSize, r.testBegan = size, sys.Now() }

func (r *rail) continueTest() {
	switch now := sys.Now(); {
	case r.Tested():
		r.testSize = 0
	case now-r.testBegan > maxTestWait:
		r.setFault(r.Explain(fmt.Errorf(
			"no packet crossed within %v; a firewall or a security group may be in the way", maxTestWait)))
	case now >= r.dueAt && r.sendZeros(kindTest, r.testSize):
		r.dueAt = now + testEvery
	}
}

func (r *rail) Tested() bool { return r.answered.Load() }

// candidate is a rail that is to take the place of one that has failed.
type candidate struct {
	*rail
	joins *mover
}

// Reopen implements packet.Reopener.
func (r *rail) Reopen() (packet.Candidate, error) {
	if r.peer.outOfStep.Load() {
		r.node.retire(r.device) // An attempt on that endpoint would be wasted.
	}
	next, err := r.node.newRail(r.link, func() (*device, error) { return r.standby.use(r.device.option) })
	if err != nil {
		return nil, err
	}
	next.index, next.standby = r.index, r.standby
	return &candidate{next, r.mover}, nil
}

func (c *candidate) Token() []byte {
	text, _ := json.Marshal(c.end()) // This type always marshals.
	return text
}

func (c *candidate) Connect(token []byte) error {
	var theirs end
	if json.Unmarshal(token, &theirs) != nil {
		return errMalformedToken
	}
	return c.connect(theirs)
}

func (c *candidate) Test(data []byte, _ packet.Key) { c.beginTest(len(data)) }

func (c *candidate) Adopt() {
	c.standby.drop(c.device.option)
	if c.joins != nil {
		c.joins.addRail(c.rail)
	}
}
