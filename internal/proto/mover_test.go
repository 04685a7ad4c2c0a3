package proto

import (
	"errors"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// newMoverVictim has a large send and a large receive under way, and its RDMA mover ready for both.
func newMoverVictim(t *testing.T) (*victim, *fakeMover) {
	t.Helper()
	x := new(victim)
	mover := &fakeMover{onStart: func(transport.Opcode) {}, up: [3]bool{true}}
	mover.state.Opened[messageQP], mover.state.Accepted[messageQP] = fakeQP{1, true}, fakeQP{1, true}
	near, far := sim.Pair(sim.Config{Room: 1 << 10, MaxEager: 300})
	x.engine.Limit = wire.Credits{Messages: 8, Bytes: 160}
	x.conn, x.wire = x.engine.newConn(moverLink{near, mover}, x.engine.Window()), far
	own := func() mem.Buffer { return mem.Bytes(make([]byte, 2*fakeRound)) }
	x.region = Region{Data: own().Flat(), Rights: wire.AllRights}
	x.region.Extent = mrcache.Declare(mem.Bytes(x.region.Data))
	err := errors.Join(x.engine.Open(&x.region), x.engine.recv(&x.ops[0], x.conn, 1, 0, own()),
		x.conn.Send(&x.ops[2], Send, 1, own()), x.engine.probe(&x.ops[4], x.conn, 3, 0))
	if err != nil {
		t.Fatal(err)
	}
	x.feed(frame{kind: wire.RTS, a: 1, b: 2 * fakeRound})
	return x, mover
}

func TestPeerThatBreaksARuleOfRDMAIsLost(t *testing.T) {
	clearToSend := func(id uint64, n int) frame { return frame{kind: wire.RoundCTS, a: id, b: wire.Round(n, 1)} }
	received := frame{kind: wire.RoundReceived, a: 1}
	for _, c := range []struct {
		rule   string
		frames []frame
	}{
		{"malformed request for a round", []frame{clearToSend(1, 0)}},
		{"malformed request for a round", []frame{clearToSend(1, fakeRound+1)}},
		{"malformed request for a round", []frame{clearToSend(2, 1)}},
		{"were not offered", []frame{clearToSend(1, 9), clearToSend(1, 9)}},
		{"were not offered", []frame{{kind: wire.CTS, a: 1, b: 2 * fakeRound}, clearToSend(1, 9)}},
		{"were not sent", []frame{received}},
		{"were not sent", []frame{clearToSend(1, 9), received}},
		{"were not sent", []frame{clearToSend(1, fakeRound), received, received}},
		{"were not taken", []frame{{kind: wire.Confirm, a: 1}}},
		{"not asked for", []frame{{kind: wire.Data, a: 1, size: 1}}},
		{"invalid character", []frame{{kind: wire.MoverControl, size: 3}}},
	} {
		x, _ := newMoverVictim(t)
		x.feed(c.frames...)
		if err := x.ops[4].Err; !errors.Is(err, ErrPeerLost) || !strings.Contains(err.Error(), c.rule) {
			t.Errorf("%v gave %v, want %q", c.frames, err, c.rule)
		}
		x.finish(t)
	}
}

func TestReceiveIsMovingWhileItsMoverGetsReady(t *testing.T) {
	x, mover := newMoverVictim(t)
	mover.defersAll = true
	mover.end(mover.wrs[0], nil)
	x.feed()
	x.feed(frame{kind: wire.Confirm, a: 1})
	grace := x.ops[0].WhileBytesCome(maxGrace)
	if !grace.Moved() {
		t.Fatal("a slow registration would be taken for a peer that has stopped")
	}
	mover.step(mover.wrs[0])
	x.feed()
	if grace.Moved() {
		t.Fatal("a peer that does not send would hold the receive for ever")
	}
	x.finish(t)
}

// FuzzRDMA reads its input as frames of four bytes, completions, and cancels.
func FuzzRDMA(f *testing.F) {
	f.Add([]byte{
		38, 1, 7, 0, 39, 1, 0, 0, 41, 1, 0, 0, 41, 0, 0, 0, 36, 1, 0, 0,
		4, 1, 14, 0, 14, 1, 0, 24, 25, 1, 0, 0, 42, 0, 0, 0,
	})
	f.Fuzz(func(t *testing.T, input []byte) {
		x, mover := newMoverVictim(t)
		for ; len(input) >= 4; input = input[4:] {
			switch kind := wire.Kind(input[0]) % (wire.LastKind + 3); {
			case kind == wire.LastKind+1 && len(mover.wrs) > 0:
				mover.end(mover.wrs[int(input[1])%len(mover.wrs)], []error{nil, errFake}[input[2]%2])
				x.feed()
			case kind == wire.LastKind+2:
				x.engine.cancel(&x.ops[input[1]%3], errFake)
			case kind == wire.RoundCTS:
				x.feed(frame{kind: kind, a: uint64(input[1] & 3), b: wire.Round(int(input[2])*100, uint32(input[3]^1))})
			default:
				x.feed(frame{kind: kind, a: uint64(input[1]>>6)<<62 | uint64(input[1]&3),
					b: uint64(input[2]) * 100, size: int(input[3])})
			}
		}
		x.finish(t)
		for _, j := range mover.wrs {
			if j.Local.Len() > 0 {
				t.Fatal("the mover still has a buffer")
			}
		}
	})
}
