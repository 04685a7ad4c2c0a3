package packet

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// fabric makes the successors of fake rails. While it is faulty, each step of their set-up may fail.
type fabric struct {
	rails  []*mendable
	faulty bool
}

// mendable is a fakeRail that is a Reopener and a Candidate.
type mendable struct {
	*fakeRail
	fabric *fabric
	id     int
	tested bool
}

func (f *fabric) wrap(r *fakeRail) *mendable {
	f.rails = append(f.rails, &mendable{fakeRail: r, fabric: f, id: len(f.rails)})
	return f.rails[len(f.rails)-1]
}

func (m *mendable) fails() bool { return m.fabric.faulty && m.random.IntN(5) == 0 }

func (m *mendable) Reopen() (Candidate, error) {
	if m.fails() {
		return nil, errors.New("the port is down")
	}
	return m.fabric.wrap(&fakeRail{t: m.t, random: m.random}), nil
}

func (m *mendable) Token() []byte { return strconv.AppendInt(nil, int64(m.id), 10) }

func (m *mendable) Connect(token []byte) error {
	id, err := strconv.Atoi(string(token))
	if err != nil || m.fails() {
		return errors.New("no route")
	}
	m.peer = m.fabric.rails[id].fakeRail
	return nil
}

func (m *mendable) Test(packet []byte, _ Key) {
	if len(packet) != PacketSize || m.peer.peer != m.fakeRail {
		m.t.Fatal("a test is short, or comes before the peer is connected")
	}
	m.broken = m.broken || m.fails()
	m.tested = !m.broken
}

func (m *mendable) Tested() bool { return m.tested }

func (m *mendable) Adopt() {
	if !m.tested {
		m.t.Fatal("a rail is used without a test")
	}
}

func newMendableEnds(t *testing.T, seed uint64, rails int) ([2]*end, *fabric) {
	ends, f := newEnds(t, seed, rails, true), new(fabric)
	for _, e := range ends {
		e.polled = false
		for i, m := range e.rails {
			m.Rail = f.wrap(e.fakes[i])
		}
	}
	return ends, f
}

func TestNothingIsLostDoubledOrReorderedAsRailsFailAndComeBack(t *testing.T) {
	for seed := range uint64(60) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			rails, now := 1+int(seed%3), time.Duration(0)
			ends, f := newMendableEnds(t, seed, rails)
			random := ends[0].random
			sweep := func() {
				now += 2 * maxRevivalPause
				for _, m := range ends[1].rails {
					m.offeredAt = 0
				}
				if _, err := ends[0].Sweep(now); err != nil {
					t.Fatal(err)
				}
			}
			f.faulty = true
			err := exchange(ends, 300, func(int) {
				switch n := random.IntN(60); {
				case n == 0:
					f.rails[max(len(f.rails)-1-random.IntN(4*rails), 0)].broken = true
				case n < 10:
					sweep()
				}
			})
			f.faulty = false
			for range 20 {
				sweep()
				settle(ends)
			}
			if err != nil || len(ends[0].live) != rails || len(ends[1].live) != rails {
				t.Fatalf("the rails are %v and %v: %v", ends[0].Rails(), ends[1].Rails(), err)
			}
		})
	}
}

func TestRailThatIsBackCarriesPacketsAndIsReported(t *testing.T) {
	ends, f := newMendableEnds(t, 1, 1)
	var changes []transport.Rail
	ends[1].OnChange(func(r transport.Rail) { changes = append(changes, r) })
	ends[1].fakes[0].broken = true
	settle(ends)
	for i, wantLive := range []int{0, 0, 1} {
		again, err := ends[0].Sweep(time.Hour + time.Duration(i)*minRevivalPause*2/3)
		settle(ends)
		if !again || err != nil || len(ends[0].live) != wantLive {
			t.Fatalf("sweep %d returns %v and %v, and the rails are %v", i, again, err, ends[0].Rails())
		}
	}
	err := exchange(ends, 100, func(int) {})
	want := []transport.Rail{{Name: "fake", Reason: "unplugged"}, {Name: "fake"}}
	if err != nil || f.rails[2].packets < 100 || !slices.Equal(changes, want) || ends[1].Failures() != 1 {
		t.Fatalf("the new rail has had %d packets, and the changes are %v: %v", f.rails[2].packets, changes, err)
	}
}

func TestPeerThatSpeaksOfRailsOutOfTurnIsLost(t *testing.T) {
	for _, h := range []wire.Header{
		{Kind: railOffer, B: 1}, {Kind: railAnswer}, {Kind: railReady}, {Kind: railReady + 1}, {Kind: railReady, A: 1},
	} {
		ends, _ := newMendableEnds(t, 1, 1)
		(*sideSink)(ends[1].Link).Frame(h, nil)
		if _, err := ends[1].Poll(ends[1]); err == nil {
			t.Errorf("%+v is taken", h)
		}
	}
}

func TestFloodOfOffersSetsUpOneRail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ends, f := newMendableEnds(t, 1, 1)
		listener := (*sideSink)(ends[1].Link)
		listener.Frame(wire.Header{Kind: railFailed}, nil)
		for epoch := range uint64(1000) {
			listener.Frame(wire.Header{Kind: railOffer, B: epoch + 1}, []byte("0"))
		}
		if made := len(f.rails) - 2; made != 1 {
			t.Errorf("%d rails have been set up", made)
		}
	})
}
