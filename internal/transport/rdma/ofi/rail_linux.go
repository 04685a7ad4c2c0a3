package ofi

import (
	"time"

	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

const pollBatch = 32

// shared is what the provider reads and writes, outside Go's memory.
type shared struct {
	buffers     [packet.Buffers][packet.PacketSize]byte
	contexts    [packet.Buffers + packet.Slots]libfabric.Context // Those of the receives, and then of the sends.
	completions [pollBatch]libfabric.Completion
}

// endpointRail is a packet.Rail on an endpoint of its own. It asks for no wait object,
// since EFA and others have none, and so works with manual progress too.
type endpointRail struct {
	*shared
	mapping  []byte
	endpoint *libfabric.Endpoint
	name     string
	release  func() // It releases the link's packet memory.

	in, out libfabric.Descriptor // The registrations of the receive buffers and of the link's memory.
	free    []int                // Receive buffers that are to be posted.
	busy    [packet.Slots]bool
	sends   int // Sends that have not completed.
	fault   error
}

func newRail(offer libfabric.Offer, link *packet.Link) (r *endpointRail, err error) {
	r = &endpointRail{name: offer.Provider + ", " + offer.Domain, free: make([]int, 0, packet.Buffers)}
	r.mapping, err = headroom.MapPrivate(ffi.Size[shared]())
	if err != nil {
		return nil, err
	}
	r.shared, r.release = ffi.Place[shared](r.mapping), link.KeepMemory()
	r.endpoint, err = offer.Open(2 * len(r.contexts))
	if err == nil {
		r.in, err = r.endpoint.Register(r.mapping)
	}
	if err == nil {
		r.out, err = r.endpoint.Register(link.Memory)
	}
	if err != nil {
		r.Close()
		return nil, err
	}
	for id := range packet.Buffers {
		r.Repost(id)
	}
	r.Flush(true)
	return r, nil
}

func (r *endpointRail) Name() string { return r.name }

func (r *endpointRail) Send(slot int, data []byte, _ bool) (taken bool) {
	if r.fault == nil && !r.busy[slot] {
		taken, r.fault = r.endpoint.Send(data, r.out, &r.contexts[packet.Buffers+slot])
		if taken {
			r.busy[slot] = true
			r.sends++
		}
	}
	return taken
}

func (r *endpointRail) Busy(slot int) bool { return r.busy[slot] }

func (r *endpointRail) Sending() bool { return r.sends > 0 }

func (r *endpointRail) Repost(id int) { r.free = append(r.free, id) }

func (r *endpointRail) Flush(buffers bool) {
	for taken := buffers; taken && len(r.free) > 0 && r.fault == nil; {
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
			if id < packet.Buffers {
				into = append(into, packet.Packet{Bytes: r.buffers[id][:c.Len], ID: id})
			} else {
				r.busy[id-packet.Buffers] = false
				r.sends--
			}
		}
		more = len(completions) == pollBatch
	}
	r.Flush(true) // The provider may have had no room for these buffers before.
	return into, r.fault
}

func (r *endpointRail) Fault() error { return r.fault }

func (*endpointRail) Fds() []int { return nil }

func (*endpointRail) Arm() {}

// closeWait bounds how long Close holds its node up. EFA's provider waits for its sends,
// also for those to a host that has gone silent.
const closeWait = 100 * time.Millisecond

func (r *endpointRail) Close() {
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		if r.endpoint != nil {
			r.endpoint.Close()
		}
		headroom.Unmap(r.mapping)
		r.release()
	}()
	select {
	case <-closed:
	case <-time.After(closeWait):
	}
}
