package packet

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

func TestEveryFrameCrossesTheNarrowestWindows(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			ends, limited := newEnds(t, seed, 2, true), seed%3 != 0
			for _, e := range ends {
				e.polled = seed%2 == 0
				e.device.refuses = seed%3 != 1 // It gets no slab.
				if limited {
					e.LimitWindow(MinWindow)
				}
			}
			err := exchange(ends, 100, func(step int) {
				if e := ends[0]; e.sealed-e.acked > MinWindow {
					t.Fatalf("%d packets are unconsumed", e.sealed-e.acked)
				}
				ends[1].fakes[0].broken = step > int(seed)*20
			})
			if err != nil {
				t.Fatal(err)
			}
		})
	}
}

// settle polls both ends until nothing is on its way.
func settle(ends [2]*end) {
	for range 200 {
		for _, e := range ends {
			e.Push()
			e.Drain()
			if _, err := e.Poll(new(anySink)); err != nil {
				e.t.Fatal(err)
			}
		}
	}
}

// fill posts full packets until the window has no room, and returns how many.
func (e *end) fill() (n int) {
	for e.Post(wire.Header{Kind: wire.Data}, noise[:maxData]) != transport.NoRoom {
		n++
	}
	return n
}

func TestWindowFollowsTheRateAndTheRoundTrip(t *testing.T) {
	for _, c := range []struct {
		rails, rate int
		roundTrip   time.Duration
		want        int
	}{
		{1, 25, 10 * time.Microsecond, 32},
		{1, 400, 10 * time.Microsecond, 128},
		{2, 400, 10 * time.Microsecond, 256},
		{1, 25, 100 * time.Microsecond, 96},
		{1, 100, 10 * time.Millisecond, MaxWindow},
	} {
		synctest.Test(t, func(t *testing.T) {
			ends := newEnds(t, 1, c.rails, false)
			for _, r := range ends[0].fakes {
				r.rate = c.rate
			}
			first := ends[0].fill()
			time.Sleep(c.roundTrip)
			settle(ends)
			if second := ends[0].fill(); first != slabBuffers || second != c.want {
				t.Errorf("%+v: the window is %d packets, and then %d", c, first, second)
			}
		})
	}
}

func TestIdleLinkKeepsOnlyItsOwnBlock(t *testing.T) {
	ends := newEnds(t, 1, 1, false)
	from := ends[0]
	from.Post(wire.Header{Kind: wire.Data}, noise[:maxData]) // This asks for no acknowledgement.
	for i, want := range []int{1, 1, 0} {
		settle(ends)
		for _, e := range ends {
			again, err := e.Sweep(sys.Now() + time.Duration(i)*idleTime*2/3)
			if err != nil || e == from && (len(e.slabs) != want || again != (want > 0)) {
				t.Fatalf("sweep %d leaves %d slabs, and returns %v and %v", i, len(e.slabs), again, err)
			}
		}
	}
	if err := exchange(ends, 100, func(int) {}); err != nil {
		t.Fatal(err)
	}
}

func TestLinkGoesOnWhenItsNodeHasNoSlabLeft(t *testing.T) {
	ends := newEnds(t, 1, 1, false)
	var leased int
	for ; ; leased++ {
		b, err := ends[0].port.Lease(0)
		if err != nil {
			break
		}
		defer b.Release()
	}
	err := exchange(ends, 100, func(int) {})
	if leased != maxSlabs || len(ends[0].slabs) != 0 || err != nil {
		t.Fatalf("after %d leases the link has %d slabs: %v", leased, len(ends[0].slabs), err)
	}
}

func TestKeptMemoryGoesToNoOtherLink(t *testing.T) {
	e := newEnds(t, 1, 1, false)[0]
	e.fill()
	kept, release := e.slabs[0], e.KeepMemory()
	defer release()
	e.Close()
	b, err := e.port.Lease()
	if err != nil || b == kept {
		t.Fatalf("the next lease gets the same slab, or %v", err)
	}
	b.Release()
}

// fenceRail is a rail on which sends stay queued until the test says otherwise.
type fenceRail struct {
	*fakeRail
	stuck bool
}

const fenceTicket = 1 << 40

func (*fenceRail) Fence([]byte, Key) (Ticket, bool) { return fenceTicket, true }
func (r *fenceRail) Busy(t Ticket) bool             { return r.stuck && t == fenceTicket }

func TestPeersWordAloneGivesNoSlabToAnotherLink(t *testing.T) {
	e := newEnds(t, 1, 1, false)[0]
	rail := &fenceRail{e.fakes[0], true}
	e.rails[0].Rail = rail
	for e.fill(); e.sent != e.sealed; {
		e.Push()
	}
	e.acknowledge(e.sent)
	for i := range 4 {
		rail.stuck = i < 3
		if again, _ := e.Sweep(sys.Now() + time.Duration(i)*idleTime); again != rail.stuck {
			t.Fatalf("after sweep %d the link has %d slabs", i, len(e.slabs))
		}
	}
}
