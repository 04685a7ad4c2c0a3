package ofi

import (
	"testing"

	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

func deviceWithRail() (*device, *rail) {
	d := &device{rails: map[uint64]*rail{}, mapping: make([]byte, receiveBuffers*packet.PacketSize)}
	r := &rail{device: d, link: new(packet.Link)}
	d.add(r)
	return d, r
}

func TestMessageForNoRailIsDropped(t *testing.T) {
	d, r := deviceWithRail()
	d.received(libfabric.Completion{ID: 3, Size: 100, Tag: r.id ^ 1<<40})
	if len(r.mail) != 0 || len(d.unposted) != 1 || r.Fault() != nil {
		t.Fatalf("the rail has %d packets and the fault %v, and %d buffers are free", len(r.mail), r.Fault(), len(d.unposted))
	}
}

func TestRailThatConsumesNothingTakesHalfTheBuffersAndBoundedMemory(t *testing.T) {
	d, r := deviceWithRail()
	for i := range maxMail {
		d.received(libfabric.Completion{ID: min(i, maxLent), Size: 100, Tag: r.id})
	}
	if d.lent != receiveBuffers/2 || len(r.mail) != maxMail || r.Fault() != nil {
		t.Fatalf("the rail has %d packets, %d buffers and the fault %v", len(r.mail), d.lent, r.Fault())
	}
	d.received(libfabric.Completion{ID: maxLent, Size: 100, Tag: r.id})
	if len(r.mail) != maxMail || r.Fault() == nil {
		t.Fatalf("the rail has %d packets, and the fault %v", len(r.mail), r.Fault())
	}
}

// Set-up goes on to test a rail whose peer has given a bad address.
func TestRailThatCouldNotConnectSendsNothing(t *testing.T) {
	_, r := deviceWithRail()
	r.setFault(r.connect(end{}))
	if _, taken := r.Send([]byte{0}, 0, false); taken || r.Fault() == nil {
		t.Fatalf("a packet is taken, or the fault is %v", r.Fault())
	}
}
