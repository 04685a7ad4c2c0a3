package ofi

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

const (
	// A device has receiveBuffers. While rails hold maxLent of them, further packets are copied, so that links that
	// are slow to consume theirs hold up no other.
	receiveBuffers = 4 * window
	maxLent        = receiveBuffers / 2

	// packetDepth bounds a device's sends, as does its provider. Once half of them are taken, a rail may have only
	// fewSends, so that a few peers that are stopped cannot take them all.
	packetDepth = 1024
	fewSends    = 2

	// maxMail bounds the packets that wait for a rail. A peer that keeps to its window comes nowhere near it.
	maxMail = 8 * window

	// eventsEvery is the number of polls after which the event queue is read.
	eventsEvery = 256
)

// The tag of a message is the id of the rail that it is for, plus one of these kinds. An endpoint takes messages
// from anyone, so an id is random, and a message with an unknown one is dropped.
const (
	kindPacket = iota
	kindTest
	kindAnswer
	kindMask = 3
)

func randomTag() uint64 {
	var random [8]byte
	_, _ = rand.Read(random[:]) // never fails
	return binary.LittleEndian.Uint64(random[:]) & libfabric.TagMask
}

// device is the endpoint that carries the packets of a node's rails on one device. It is a packet.Device.
// Whoever polls sorts the completions to their rails.
type device struct {
	option     option
	domain     *libfabric.Domain
	endpoint   *libfabric.Endpoint
	attachment *packet.Attachment
	peers      peerTable
	depth      int // This many sends may be under way.

	// mapping has the receive buffers, and then a packet of zeros for tests.
	mapping []byte
	mr      libfabric.MR

	users   int          // The node's lock guards this count of rails.
	refs    atomic.Int32 // The endpoint and each registration keep the domain open.
	wornOut atomic.Bool  // New rails are not to use it.

	mu        sync.Mutex // It guards the rest, and the calls of the endpoint.
	fault     error
	lastEvent error
	polls     int
	rails     map[uint64]*rail // They are found by their ids.

	unposted []int // These receive buffers are free.
	lent     int

	sends     [packetDepth]send // A send's id is its index plus receiveBuffers.
	freeSends []int
	orphans   int // This many sends are of rails that have closed.

	completions []libfabric.Completion
}

// send is a send that has not completed.
type send struct {
	rail   *rail
	ticket packet.Ticket
}

func openDevice(o option, port *packet.Port) (*device, error) {
	if err := checkHeadroom(); err != nil {
		return nil, err
	}
	domain, err := o.Open()
	if err != nil {
		return nil, err
	}
	d := &device{option: o, domain: domain, depth: cmp.Or(o.SendDepth(), packetDepth), rails: map[uint64]*rail{}}
	d.refs.Store(1)
	if err := d.open(port); err != nil {
		d.free()
		return nil, err
	}
	return d, nil
}

func (d *device) open(port *packet.Port) (err error) {
	if d.mapping, err = headroom.MapPrivate((receiveBuffers + 1) * packet.PacketSize); err != nil {
		return err
	}
	if d.endpoint, err = d.domain.NewEndpoint(receiveBuffers + packetDepth); err != nil {
		return err
	}
	d.peers.endpoint, d.peers.calls = d.endpoint, &d.mu
	d.peers.replace = func() { d.wornOut.Store(true) }
	if d.mr, err = d.register(d.mapping); err != nil {
		return err
	}
	for i := range receiveBuffers {
		d.unposted = append(d.unposted, i)
	}
	for i := range d.depth {
		d.freeSends = append(d.freeSends, i)
	}
	d.replenish()
	if d.fault != nil {
		return d.fault
	}
	d.attachment, err = port.Attach(d)
	return err
}

func (d *device) buffer(i int) []byte { return d.mapping[i*packet.PacketSize:][:packet.PacketSize] }

func (d *device) register(memory []byte) (libfabric.MR, error) {
	where := libfabric.Memory{Address: mem.AddressOf(memory), Size: len(memory)}
	mr, err := d.domain.Register(where, libfabric.AccessSend|libfabric.AccessRecv)
	if err != nil {
		return libfabric.MR{}, err
	}
	if err := d.endpoint.Bind(mr); err != nil {
		mr.Close()
		return libfabric.MR{}, err
	}
	return mr, nil
}

// Register implements packet.Device.
func (d *device) Register(memory []byte) (packet.Key, func(), error) {
	mr, err := d.register(memory)
	if err != nil {
		return 0, nil, err
	}
	d.refs.Add(1)
	return packet.Key(mr.Descriptor), func() {
		mr.Close()
		d.releaseDomain()
	}, nil
}

func (d *device) releaseDomain() {
	if d.refs.Add(-1) == 0 {
		d.domain.Close()
	}
}

// The rest of packet.Device has nothing to do, since the device has no descriptor, and its rails poll it.

func (*device) Poll()            {}
func (*device) Active() bool     { return false }
func (*device) Fd() int          { return -1 }
func (*device) Arm()             {}
func (*device) TakeEvents() bool { return false }

// add gives a rail its id.
func (d *device) add(r *rail) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for r.id == 0 || d.rails[r.id] != nil {
		r.id = randomTag() &^ kindMask
	}
	d.rails[r.id] = r
}

// carriesPackets reports whether some rail has passed its test.
func (d *device) carriesPackets() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, r := range d.rails {
		if r.answered.Load() {
			return true
		}
	}
	return false
}

// poll takes in the completions so far. That ends, since nothing is posted meanwhile. The caller holds the lock.
func (d *device) poll() {
	for more := true; more && d.fault == nil; {
		var err error
		d.completions, more, err = d.endpoint.Poll(d.completions[:0])
		for _, c := range d.completions {
			switch {
			case c.ID < 0:
				d.lastEvent = c.Err
			case c.ID < receiveBuffers:
				d.received(c)
			default:
				d.sent(c.ID-receiveBuffers, c.Err)
			}
		}
		d.setFault(err)
	}
	d.replenish()
	d.polls++
	if d.polls%eventsEvery == 0 {
		d.readEvents()
	}
}

// readEvents notes the errors that belong to no operation. They may be about any peer, or a stranger, so they fail
// no rail. One that has lost a packet by them finds that out by itself.
func (d *device) readEvents() {
	if err := d.endpoint.ReadEvents(); err != nil {
		d.lastEvent = err
	}
}

var errOverrun = errors.New("the peer has sent far more packets than its window allows")

func (d *device) received(c libfabric.Completion) {
	r, bytes := d.rails[c.Tag&^kindMask], d.buffer(c.ID)[:min(c.Size, packet.PacketSize)]
	switch {
	case c.Err != nil:
		d.lastEvent, r = c.Err, nil
	case r == nil:
	case c.Tag&kindMask == kindTest:
		r.asked.Store(true)
	case c.Tag&kindMask == kindAnswer:
		r.answered.Store(true)
	case len(r.mail) == maxMail:
		r.setFault(errOverrun)
	case d.lent == maxLent:
		r.mail = append(r.mail, packet.Packet{Bytes: slices.Clone(bytes), ID: copied})
	default:
		r.mail = append(r.mail, packet.Packet{Bytes: bytes, ID: c.ID})
		d.lent++
		r.notify()
		return
	}
	d.unposted = append(d.unposted, c.ID)
	if r != nil {
		r.notify()
	}
}

func (d *device) sent(i int, err error) {
	s := d.sends[i]
	r := s.rail
	d.sends[i], d.freeSends = send{}, append(d.freeSends, i)
	r.tickets[s.ticket%maxSends].Store(0)
	if err != nil && d.endpoint.NumbersMessages() {
		r.peer.outOfStep.Store(true)
	}
	left := r.sends.Add(-1)
	switch {
	case r.closed:
		d.orphans--
		if left == 0 {
			r.letGo()
		}
	case err != nil:
		r.setFault(err)
	case left == 0:
		r.link.Waker.Wake()
	}
}

func (d *device) replenish() {
	for len(d.unposted) > 0 && d.fault == nil {
		i := d.unposted[len(d.unposted)-1]
		taken, err := d.endpoint.Post(i, &libfabric.Request{
			Opcode: libfabric.Recv, AnyTag: true,
			Local: mem.AddressOf(d.buffer(i)), Size: packet.PacketSize, Descriptor: d.mr.Descriptor,
		})
		d.setFault(err)
		if !taken {
			return
		}
		d.unposted = d.unposted[:len(d.unposted)-1]
	}
}

// post sends a message of a rail's, and reports whether there was room.
func (d *device) post(r *rail, ticket packet.Ticket, request *libfabric.Request) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	free := len(d.freeSends)
	if d.fault != nil || free == 0 || free < d.depth/2 && r.sends.Load() >= fewSends {
		return false
	}
	i := d.freeSends[free-1]
	taken, err := d.endpoint.Post(receiveBuffers+i, request)
	r.setFault(err)
	if taken {
		d.sends[i], d.freeSends = send{r, ticket}, d.freeSends[:free-1]
		r.tickets[ticket%maxSends].Store(uint64(ticket))
		r.sends.Add(1)
	}
	return taken
}

// takeBack empties freed, a list of the buffers that a rail has held. The caller holds the lock.
func (d *device) takeBack(freed *[]int) {
	d.unposted, d.lent = append(d.unposted, *freed...), d.lent-len(*freed)
	*freed = (*freed)[:0]
}

// setFault fails every rail, if err is not nil.
func (d *device) setFault(err error) {
	if err == nil || d.fault != nil {
		return
	}
	d.fault = err
	d.wornOut.Store(true)
	for _, r := range d.rails {
		r.setFault(err)
	}
}

// remove takes out a rail that closes. The memory of its sends is kept until they have completed.
func (d *device) remove(r *rail) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.rails, r.id)
	for _, p := range r.mail {
		r.Repost(p.ID)
	}
	r.mail = nil
	d.takeBack(&r.freed)
	d.poll()
	r.closed = true
	if r.sends.Load() == 0 {
		r.letGo()
		return
	}
	r.releaseMemory = r.link.KeepMemory()
	// A provider may never complete the sends to a peer that has gone.
	if d.orphans += int(r.sends.Load()); d.orphans >= d.depth/4 {
		d.wornOut.Store(true)
	}
}

// closeWait bounds how long close holds its node up. EFA's provider waits for its sends,
// also for those to a host that has gone silent.
const closeWait = 100 * time.Millisecond

// close follows the end of the last rail.
func (d *device) close() {
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		d.free()
	}()
	select {
	case <-closed:
	case <-time.After(closeWait):
	}
}

// free works from any state.
func (d *device) free() {
	if d.option.BindsBuffers() {
		d.deregister()
	}
	if d.endpoint != nil {
		d.endpoint.Close()
	}
	d.deregister()
	for i, s := range &d.sends {
		if s.rail != nil {
			d.sent(i, nil)
		}
	}
	if d.mapping != nil {
		headroom.Unmap(d.mapping)
	}
	d.releaseDomain()
}

func (d *device) deregister() {
	if d.attachment != nil {
		d.attachment.Detach()
	}
	d.mr.Close()
	d.attachment, d.mr = nil, libfabric.MR{}
}
