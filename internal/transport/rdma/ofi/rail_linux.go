package ofi

import (
	"time"

	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

const (
	pollBatch      = 32
	window         = 32
	maxSends       = window + 8
	receiveBuffers = maxSends + 1
)

// shared is what the provider reads and writes, outside Go's memory.
type shared struct {
	buffers     [receiveBuffers][packet.PacketSize]byte
	contexts    [receiveBuffers + maxSends]libfabric.Context // Those of the receives, and then of the sends.
	completions [pollBatch]libfabric.Completion
}

// endpointRail is a packet.Rail on an endpoint of its own. It asks for no wait object,
// since EFA and others have none, and so works with manual progress too.
type endpointRail struct {
	*shared
	mapping    []byte
	endpoint   *libfabric.Endpoint
	name       string
	link       *packet.Link
	attachment *packet.Attachment

	in      libfabric.Descriptor    // The registration of the receive buffers.
	free    []int                   // Receive buffers that are to be posted.
	tickets [maxSends]packet.Ticket // Each context has the send with this ticket, or 0.
	last    packet.Ticket
	sends   int // Sends that have not completed.
	fault   error
}

func newRail(offer libfabric.Offer, port *packet.Port, link *packet.Link) (r *endpointRail, err error) {
	r = &endpointRail{name: offer.Provider + ", " + offer.Domain, free: make([]int, 0, receiveBuffers)}
	r.mapping, err = headroom.MapPrivate(ffi.Size[shared]())
	if err != nil {
		return nil, err
	}
	r.shared, r.link = ffi.Place[shared](r.mapping), link
	r.endpoint, err = offer.Open(2 * len(r.contexts))
	if err == nil {
		r.in, err = r.endpoint.Register(r.mapping)
	}
	if err == nil {
		r.attachment, err = port.Attach(device{r.endpoint})
	}
	if err != nil {
		r.Close()
		return nil, err
	}
	for id := range receiveBuffers {
		r.Repost(id)
	}
	return r, nil
}

func (r *endpointRail) Name() string { return r.name }

func (r *endpointRail) Slot() int { return r.attachment.Slot }

func (*endpointRail) Rate() int { return 0 }

func (r *endpointRail) Send(data []byte, key packet.Key, _ bool) (_ packet.Ticket, taken bool) {
	next := r.last + 1
	if i := next % maxSends; r.fault == nil && r.tickets[i] == 0 {
		taken, r.fault = r.endpoint.Send(data, libfabric.Descriptor(key), &r.contexts[receiveBuffers+i])
		if taken {
			r.tickets[i], r.last = next, next
			r.sends++
		}
	}
	return next, taken
}

// device is an endpoint as a packet.Device. Its one rail polls it, and its registrations end with it.
type device struct{ endpoint *libfabric.Endpoint }

func (d device) Register(memory []byte) (packet.Key, func(), error) {
	descriptor, err := d.endpoint.Register(memory)
	return packet.Key(descriptor), func() {}, err
}

func (device) Poll()            {}
func (device) Active() bool     { return false }
func (device) Fd() int          { return -1 }
func (device) Arm()             {}
func (device) TakeEvents() bool { return false }

func (r *endpointRail) Busy(t packet.Ticket) bool { return r.tickets[t%maxSends] == t }

func (r *endpointRail) Sending() bool { return r.sends > 0 }

func (r *endpointRail) Repost(id int) {
	r.free = append(r.free, id)
	r.Rest()
}

func (*endpointRail) Flush() {}

func (r *endpointRail) Rest() {
	for taken := true; taken && len(r.free) > 0 && r.fault == nil; {
		id := r.free[len(r.free)-1]
		taken, r.fault = r.endpoint.Receive(r.buffers[id][:], r.in, &r.contexts[id])
		if taken {
			r.free = r.free[:len(r.free)-1]
		}
	}
}

func (r *endpointRail) Poll(into []packet.Packet) ([]packet.Packet, error) {
	for more := true; more && r.fault == nil; {
		var completions []libfabric.Completion
		completions, r.fault = r.endpoint.Read(r.completions[:])
		for _, c := range completions {
			id := int((c.Context - ffi.Address(&r.contexts[0])) / uintptr(ffi.Size[libfabric.Context]()))
			if id < receiveBuffers {
				into = append(into, packet.Packet{Bytes: r.buffers[id][:c.Len], ID: id})
			} else {
				r.tickets[id-receiveBuffers] = 0
				r.sends--
			}
		}
		more = len(completions) == pollBatch
	}
	r.Rest() // The provider may have had no room for these buffers before.
	return into, r.fault
}

func (r *endpointRail) Fault() error { return r.fault }

func (*endpointRail) Polled() bool { return true }

// closeWait bounds how long Close holds its node up. EFA's provider waits for its sends,
// also for those to a host that has gone silent.
const closeWait = 100 * time.Millisecond

func (r *endpointRail) Close() {
	closed, release := make(chan struct{}), r.link.KeepMemory()
	go func() {
		defer close(closed)
		if r.endpoint != nil {
			r.endpoint.Close()
		}
		headroom.Unmap(r.mapping)
		release()
	}()
	select {
	case <-closed:
	case <-time.After(closeWait):
	}
}
