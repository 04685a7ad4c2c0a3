package packet

import (
	"errors"
	"testing"
)

func TestBuffersOfAFailedRailWaitForThePeerToCloseItsEnd(t *testing.T) {
	ends := newEnds(t, 1, 2, false)
	e, peer := ends[0], ends[1]
	e.fakes[1].neverCompletes = true
	e.fill()
	before := e.freed
	e.fail(e.rails[1], errors.New("overdue"))
	for range 200 { // The peer consumes every packet, and does not yet read the side channel.
		e.Push()
		peer.pollRails()
		peer.deliver(new(anySink))
		peer.mustAck = true
		peer.transmit()
		e.pollRails()
	}
	if e.acked != e.sealed || e.freed != before {
		t.Fatalf("%d packets are unconsumed, and %d buffers are free again", e.sealed-e.acked, e.freed-before)
	}
	peer.sideDue.Store(true)
	for range 4 {
		settle(ends)
	}
	e.reclaim()
	if !peer.fakes[1].closed || e.freed != e.sealed {
		t.Fatalf("%d buffers are still kept", e.sealed-e.freed)
	}
}
