package packet

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// end is one side of a test. Frame n has a size and bytes that follow from n.
type end struct {
	*Link
	t             *testing.T
	random        *rand.Rand
	device        *fakeDevice
	fakes         []*fakeRail
	posted, taken uint64
}

var noise = func() []byte {
	p := make([]byte, 2*wire.MaxEager)
	_, _ = rand.NewChaCha8([32]byte{}).Read(p)
	return p
}()

func frame(n uint64) (wire.Kind, []byte) {
	sizes := []int{
		0, 8, 8, 8, 100, maxData - 1, maxData, maxData, maxData, maxData + 1, 2*maxBody - wire.HeaderSize, wire.MaxEager,
	}
	p := noise[n*977%wire.MaxEager:][:sizes[(n*n*2654435761>>7)%uint64(len(sizes))]]
	if len(p) == maxData {
		return wire.Data, p
	}
	return wire.Eager, p
}

func (e *end) Frame(h wire.Header, payload []byte) bool {
	if kind, want := frame(e.taken); h.Kind != kind || h.A != e.taken || !bytes.Equal(payload, want) {
		e.t.Fatalf("frame %d came with %d bytes, in the place of frame %d", h.A, len(payload), e.taken)
	}
	e.taken++
	return e.random.IntN(4) != 0
}

func (*end) Room(uint64, uint64, int) [][]byte { return nil }
func (*end) Filled(uint64, int) bool           { return true }

// newPort returns a port with one device, and checks in the end that all its memory is freed.
func newPort(t *testing.T) (*Port, *fakeDevice) {
	port, device := new(Port), new(fakeDevice)
	if _, err := port.Attach(device); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		port.Close()
		if device.registered != 0 || len(port.memory.all) != 0 {
			t.Errorf("%d blocks and %d registrations are left", len(port.memory.all), device.registered)
		}
	})
	return port, device
}

func newEnds(t *testing.T, seed uint64, rails int, tcp bool) (ends [2]*end) {
	t.Helper()
	random := rand.New(rand.NewPCG(seed, 0))
	near, far := sim.Pair(sim.Config{Seed: seed, MaxDelay: 3, Room: 5})
	for i, side := range []*sim.Link{near, far} {
		if err := side.AddBell(); err != nil {
			t.Fatal(err)
		}
		port, device := newPort(t)
		l, err := port.newWithSide(side, transport.Setup{MayUseTCP: tcp, Dialled: i == 0})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() {
			if l.own != nil {
				l.Close()
			}
		})
		// The counts start just short of wrapping.
		const start = 1<<32 - 100
		l.freed, l.acked, l.sent, l.sealed, l.asked = start, start, start, start, start
		l.consumed, l.reported, l.expected = start, start, start
		ends[i] = &end{Link: l, t: t, random: random, device: device}
	}
	for range rails {
		a, b := &fakeRail{t: t, random: random}, &fakeRail{t: t, random: random}
		a.peer, b.peer = b, a
		ends[0].fakes, ends[1].fakes = append(ends[0].fakes, a), append(ends[1].fakes, b)
		if err := errors.Join(ends[0].Add(a), ends[1].Add(b)); err != nil {
			t.Fatal(err)
		}
	}
	return ends
}

// exchange sends count frames each way, and calls between at each step.
func exchange(ends [2]*end, count uint64, between func(step int)) error {
	for step := 0; min(ends[0].taken, ends[1].taken) < count; step++ {
		if step == 1e6 {
			return fmt.Errorf("stuck after %d and %d frames", ends[0].taken, ends[1].taken)
		}
		between(step)
		switch e := ends[ends[0].random.IntN(2)]; e.random.IntN(6) {
		case 0, 1:
			for n := e.random.IntN(20); n > 0 && e.posted < count; n-- {
				if kind, p := frame(e.posted); e.Post(wire.Header{Kind: kind, A: e.posted}, p) != transport.NoRoom {
					e.posted++
				}
			}
		case 2:
			e.Push()
			e.Arm(false)
		case 3:
			if h, p := e.Peek(step%2 == 0); h.Kind != 0 {
				e.Frame(h, p)
				e.Skip()
			}
		default:
			if _, err := e.Poll(e); err != nil {
				return err
			}
		}
	}
	return nil
}

func TestNothingIsLostDoubledOrReorderedAsRailsFail(t *testing.T) {
	for seed := range uint64(300) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			rails := 1 + int(seed%3)
			ends, failures := newEnds(t, seed, rails, true), int(seed/3)%(rails+1)
			ends[0].polled, ends[1].polled = seed%2 == 0, seed%2 == 0 // else as if they had descriptors
			order, failed := ends[0].random.Perm(rails), 0
			err := exchange(ends, 400, func(int) {
				if e := ends[ends[0].random.IntN(2)]; failed < failures && e.random.IntN(60) == 0 {
					e.fakes[order[failed]].broken = true
					failed++
				}
			})
			if err != nil {
				t.Fatal(err)
			}
			for _, r := range ends[0].fakes {
				if failures == 0 && r.packets < 50 {
					t.Fatalf("a rail carried only %d packets", r.packets)
				}
			}
		})
	}
}

func TestLastRailsFailureIsAnErrorUnlessTCPMayStandIn(t *testing.T) {
	for _, tcp := range []bool{false, true} {
		ends := newEnds(t, 1, 2, tcp)
		err := exchange(ends, 400, func(step int) {
			if step == 50 {
				ends[0].fakes[0].broken, ends[0].fakes[1].broken = true, true
			}
		})
		unplugged := transport.Rail{Name: "fake", Reason: "on the peer, unplugged"}
		failedOver := err == nil && slices.Equal(ends[1].Rails(), []transport.Rail{unplugged, unplugged, {Name: "tcp"}})
		if tcp && !failedOver || !tcp && !strings.Contains(fmt.Sprint(err), "TCP may not stand in (fake: ") {
			t.Fatalf("with TCP %v: the error is %v, and the rails are %v", tcp, err, ends[1].Rails())
		}
	}
}

func TestFailedPostIsSentAgainWithNoFurtherCall(t *testing.T) {
	ends := newEnds(t, 1, 2, false)
	from, to := ends[0], ends[1]
	from.fakes[0].failsPosts, from.polled = true, false
	kind, p := frame(0)
	for from.Post(wire.Header{Kind: kind}, p); from.sent != from.sealed || from.lostSlots > 0; {
		from.Push() // a rail has had no room
	}
	for range 100 {
		if _, err := to.Poll(to); err != nil {
			t.Fatal(err)
		}
	}
	if to.taken != 1 {
		t.Fatal("the frame has not arrived")
	}
}

func TestRailThatLosesPacketsWithoutAWordIsGivenUp(t *testing.T) {
	const timeout = 20 * time.Millisecond
	for seed := range uint64(20) {
		ends := newEnds(t, seed, 1, true)
		from, to := ends[0], ends[1]
		from.Timeout, to.Timeout = timeout, timeout
		from.fakes[0].losesAll = seed%2 == 0
		kind, p := frame(0)
		from.Post(wire.Header{Kind: kind}, p)
		began := time.Now()
		for (to.taken == 0 || len(from.live) > 0) && time.Since(began) < 30*time.Second {
			from.fakes[0].neverCompletes = to.taken > 0
			for _, e := range ends {
				if _, err := e.Poll(e); err != nil {
					t.Fatal(err)
				}
				e.Arm(false)
			}
		}
		rails := fmt.Sprint(from.Rails())
		explained := strings.Contains(rails, "has not come within 20ms") && strings.Contains(rails, "MTU")
		if to.taken != 1 || time.Since(began) < timeout || !explained {
			t.Fatalf("after %v, %d frames have come, and the rails are %s", time.Since(began), to.taken, rails)
		}
	}
}

func TestStoppedSenderIsNotTakenForALosingRail(t *testing.T) {
	to := newEnds(t, 1, 1, false)[0]
	to.Timeout = time.Millisecond
	(*sideSink)(to.Link).Frame(wire.Header{Kind: wakeUp, A: uint64(to.consumed + 1)}, nil)
	for range 50 {
		if _, err := to.Poll(to); err != nil {
			t.Fatal(err)
		}
		to.Arm(false)
		time.Sleep(to.Timeout)
	}
}

// Otherwise the caller would not learn that the link has drained, and would wait for that.
func TestLinkThatDrainsAsItIsArmedDoesNotSleep(t *testing.T) {
	for seed := range uint64(50) {
		ends := newEnds(t, seed, 1, false)
		from := ends[0]
		from.Post(wire.Header{Kind: wire.Eager}, nil)
		from.rails[0].Rail = completesWhenPolled{from.fakes[0]}
		if held := !from.Push().Drained; from.Arm(false) != 0 && held && from.drained() {
			t.Fatal("it sleeps")
		}
	}
}

type completesWhenPolled struct{ *fakeRail }

func (r completesWhenPolled) Poll(into []Packet) ([]Packet, error) {
	r.flying = nil
	return into, nil
}

// tightSide has room again from the next Push on.
type tightSide struct {
	transport.Link
	full bool
}

func (s *tightSide) Post(h wire.Header, payload []byte) transport.PostResult {
	if s.full {
		return transport.NoRoom
	}
	return s.Link.Post(h, payload)
}

func (s *tightSide) Push() transport.PushResult {
	s.full = false
	return s.Link.Push()
}

func TestLinkOverTCPDoesNotSleepOnPacketsThatHaveRoom(t *testing.T) {
	l := newEnds(t, 1, 0, true)[0]
	side := &tightSide{l.side, true}
	l.side = side
	l.Post(wire.Header{Kind: wire.Eager}, nil)
	side.full = true
	if l.Arm(false) != 0 || l.sent == l.sealed {
		t.Fatalf("it sleeps, or has sent the packet: %+v", l.sender)
	}
}

func TestClosedLinkStillNamesItsRails(t *testing.T) {
	l := newEnds(t, 1, 1, true)[0]
	l.Close()
	if !slices.Equal(l.Rails(), []transport.Rail{{Name: "fake"}}) {
		t.Fatal(l.Rails())
	}
}

type anySink struct{ end }

func (*anySink) Frame(wire.Header, []byte) bool { return true }

// FuzzPackets reads its input as packets: a number, a count, a frame's length, and a size.
func FuzzPackets(f *testing.F) {
	f.Add([]byte{0, 0, 0, 1, 2, 0, 9, 1, 1, 0, 9, 9, 0, 1, 0, 0, 40, 0, 0, 1})
	f.Fuzz(func(t *testing.T, input []byte) {
		e := newEnds(t, 0, 1, true)[0]
		for start := e.consumed; len(input) >= 4; input = input[4:] {
			p := binary.LittleEndian.AppendUint32(nil, start<<1+uint32(input[0])*5)
			p = binary.LittleEndian.AppendUint32(p, start-uint32(int8(input[1])))
			p = append(wire.AppendHeader(p, wire.Header{Kind: wire.Eager}, int(input[2])<<9), noise[:PacketSize]...)
			e.receive(nil, Packet{Bytes: p[:int(input[3])*32]})
			if h, _ := e.Peek(false); h.Kind != 0 && input[3]%2 == 0 {
				e.Skip()
			}
			_, _ = e.Poll(new(anySink))
			if len(e.partial) > wire.MaxEager {
				t.Fatalf("a frame has grown to %d bytes", len(e.partial))
			}
		}
	})
}
