package proto

import (
	"cmp"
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
	return newVictimWithMover(t, false)
}

func newVictimWithMover(t *testing.T, plain bool) (*victim, *fakeMover) {
	t.Helper()
	x := new(victim)
	mover := &fakeMover{plain: plain, onStart: func(transport.Opcode) {}, up: [3]bool{true}}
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

func early(id uint64) frame { return frame{kind: wire.Confirm, a: id, b: wire.Early} }

func TestReceiveNeedsNoRoundTripAfterItsLastRound(t *testing.T) {
	x, mover := newMoverVictim(t)
	mover.end(mover.wrs[0], nil)
	x.feed()
	x.feed(frame{kind: wire.Confirm, a: 1})
	x.feed(early(1))
	if x.ops[0].Done() {
		t.Fatal("the receive is over before its last round has come")
	}
	mover.end(mover.wrs[0], nil)
	x.feed()
	if !x.ops[0].Done() || x.ops[0].Err != nil {
		t.Fatalf("the receive waits, or has failed with %v", x.ops[0].Err)
	}
	x.finish(t)
}

func TestCancelledSendIsInDoubtOnlyOnceItsLastRoundHasLeft(t *testing.T) {
	for _, left := range []bool{false, true} {
		x, mover := newMoverVictim(t)
		round := frame{kind: wire.RoundCTS, a: 1, b: wire.Round(fakeRound, 1)}
		x.feed(round)
		mover.end(mover.wrs[1], nil)
		x.feed(frame{kind: wire.RoundReceived, a: 1})
		x.feed(round)
		if left {
			mover.end(mover.wrs[1], nil)
			x.feed()
		}
		waits := x.ops[2].Grace(false).Limit > 0
		x.conn.Cancel(&x.ops[2], errFake)
		if err := x.ops[2].Err; waits != left || errors.Is(err, ErrMayHaveTakenEffect) != left {
			t.Errorf("left: %v, waits: %v, error: %v", left, waits, err)
		}
		x.finish(t)
	}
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
		{"nothing that was offered", []frame{early(2)}},
		{"not asked for", []frame{early(1), early(1)}},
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

// newStripedVictim has a plain mover, and has attached a region and had its own attached.
func newStripedVictim(t *testing.T) (*victim, *Remote, *fakeMover) {
	t.Helper()
	x, mover := newVictimWithMover(t, true)
	remote, err := x.conn.Attach(&x.ops[1], wire.Key{})
	if err != nil {
		t.Fatal(err)
	}
	x.feed(frame{kind: wire.Attach, a: 1, size: len(wire.Key{})}, frame{kind: wire.Attached, a: 1,
		b: wire.Grant{Result: wire.Registered, Rights: wire.AllRights, Size: fakeRound}.Word()})
	return x, remote, mover
}

func TestFenceAfterACancelledPutInRoundsWaitsForThePeer(t *testing.T) {
	x, remote, _ := newStripedVictim(t)
	put, fence := &x.ops[1], &x.ops[3]
	err := x.conn.Access(put, Put, &Access{Remote: remote}, mem.Bytes(make([]byte, fakeRound)))
	x.feed(frame{kind: wire.RoundCTS, a: wire.WriteIDs | 1, b: wire.Round(fakeRound, 1)})
	x.conn.Cancel(put, errFake)
	err = errors.Join(err, x.conn.Fence(fence))
	x.feed()
	if err != nil || fence.Done() {
		t.Fatalf("the fence is over while the stripes may still bring the put's bytes, or %v", err)
	}
	x.feed(frame{kind: wire.FlushAck, a: 1})
	if !fence.Done() || fence.Err != nil {
		t.Fatalf("after the peer's answer the fence is not over, or has %v", fence.Err)
	}
	x.finish(t)
}

func TestPeerThatGivesUpWritesAndReadsNothingPilesUpNoAnswers(t *testing.T) {
	x, _, mover := newStripedVictim(t)
	mover.failsAll = true
	for id := range uint64(100) {
		x.conn.sink.Frame(wire.Header{Kind: wire.Write, A: 1, B: wire.InRounds}, wire.AppendSpan(nil, wire.Span{Len: 9}))
		x.conn.sink.Frame(wire.Header{Kind: wire.Withdraw, A: wire.WriteIDs | (id + 1)}, nil)
	}
	if queued := x.conn.control.Len(); queued != 1 || x.conn.fault != nil {
		t.Fatalf("%d frames are queued, and the fault is %v", queued, x.conn.fault)
	}
	x.finish(t)
}

func TestPeerThatGetsInRoundsAndReadsNothingIsLost(t *testing.T) {
	x, _, _ := newStripedVictim(t)
	const staleEpoch = 9 // The mover then has nothing to do, and the round is confirmed at once.
	for n := uint64(1); n <= 3*wire.MaxReads; n++ {
		x.conn.sink.Frame(wire.Header{Kind: wire.Read, A: 1, B: wire.InRounds}, wire.AppendSpan(nil, wire.Span{Len: 1}))
		x.conn.sink.Frame(wire.Header{Kind: wire.RoundCTS, A: wire.ReadIDs | n, B: wire.Round(1, staleEpoch)}, nil)
		x.conn.sink.Frame(wire.Header{Kind: wire.RoundReceived, A: wire.ReadIDs | n, B: 1}, nil)
	}
	if err := x.conn.fault; err == nil || !strings.Contains(err.Error(), tooManyReads) {
		t.Fatalf("%d frames are queued, and the fault is %v", x.conn.control.Len(), err)
	}
	x.finish(t)
}

func TestPeerThatBreaksARuleOfAccessInRoundsIsLost(t *testing.T) {
	const put, get = wire.WriteIDs | 1, wire.ReadIDs | 1
	read := frame{kind: wire.Read, a: 1, size: wire.SpanSize, words: [4]uint64{0, 500}}
	inRounds := read
	inRounds.b = wire.InRounds
	for _, c := range []struct {
		rule   string
		frames []frame
	}{
		{"were not offered", []frame{{kind: wire.CTS, a: put, b: 9}}},
		{"were not offered", []frame{{kind: wire.CTS, a: put + 1, b: fakeRound}}},
		{"were not offered", []frame{{kind: wire.CTS, a: wire.StreamID}}},
		{"were not offered", []frame{{kind: wire.CTS, a: put, b: fakeRound}, {kind: wire.CTS, a: put, b: fakeRound}}},
		{"were not offered", []frame{read, {kind: wire.RoundCTS, a: get, b: wire.Round(500, 1)}}},
		{"were not offered", []frame{inRounds, {kind: wire.RoundCTS, a: get, b: wire.Round(501, 1)}}},
		{"malformed request for a round", []frame{{kind: wire.RoundCTS, a: get, b: wire.Round(500, 1)}}},
		{"were not sent", []frame{inRounds, {kind: wire.RoundReceived, a: get, b: 1}}},
		{"were not sent", []frame{
			inRounds, {kind: wire.RoundCTS, a: get, b: wire.Round(1, 1)}, {kind: wire.RoundReceived, a: get, b: 1},
		}},
	} {
		x, remote, _ := newStripedVictim(t)
		err := x.conn.Access(&x.ops[1], Put, &Access{Remote: remote}, mem.Bytes(make([]byte, fakeRound)))
		x.feed(c.frames...)
		if err = cmp.Or(err, x.ops[4].Err); !errors.Is(err, ErrPeerLost) || !strings.Contains(err.Error(), c.rule) {
			t.Errorf("%v gave %v, want %q", c.frames, err, c.rule)
		}
		x.finish(t)
	}
}

// FuzzAccessInRounds is FuzzRDMA for a plain mover, with a put and a get under way.
func FuzzAccessInRounds(f *testing.F) {
	f.Add([]byte{
		38, 65, 7, 0, 39, 65, 1, 0, 46, 2, 0, 0, 20, 1, 0, 5, 6, 65, 0, 0,
		21, 1, 0, 5, 38, 129, 5, 0, 47, 1, 0, 0,
	})
	f.Fuzz(func(t *testing.T, input []byte) {
		x, remote, mover := newStripedVictim(t)
		own := func() mem.Buffer { return mem.Bytes(make([]byte, fakeRound)) }
		err := errors.Join(x.conn.Access(&x.ops[3], Get, &Access{Remote: remote}, own()),
			x.conn.Access(&x.ops[1], Put, &Access{Remote: remote}, own()))
		if err != nil {
			t.Fatal(err)
		}
		feedMoverInput(t, x, mover, input)
	})
}

// FuzzRDMA reads its input as frames of four bytes, completions, and cancels.
func FuzzRDMA(f *testing.F) {
	f.Add([]byte{
		38, 1, 7, 0, 39, 1, 0, 0, 41, 1, 0, 0, 41, 0, 0, 0, 36, 1, 0, 0,
		4, 1, 14, 0, 14, 1, 0, 24, 25, 1, 0, 0, 42, 0, 0, 0,
	})
	f.Fuzz(func(t *testing.T, input []byte) {
		x, mover := newMoverVictim(t)
		feedMoverInput(t, x, mover, input)
	})
}

func feedMoverInput(t *testing.T, x *victim, mover *fakeMover, input []byte) {
	t.Helper()
	for ; len(input) >= 4; input = input[4:] {
		id := uint64(input[1]>>6)<<62 | uint64(input[1]&3)
		switch kind := wire.Kind(input[0]) % (wire.LastKind + 3); {
		case kind == wire.LastKind+1 && len(mover.wrs) > 0:
			mover.end(mover.wrs[int(input[1])%len(mover.wrs)], []error{nil, errFake}[input[2]%2])
			x.feed()
		case kind == wire.LastKind+2:
			x.engine.cancel(&x.ops[input[1]%4], errFake)
		case kind == wire.Write || kind == wire.Read:
			x.feed(frame{
				kind: kind, a: 1, b: wire.InRounds, size: wire.SpanSize, words: [4]uint64{0, uint64(input[3]) * 100},
			})
		case kind == wire.RoundReceived:
			x.feed(frame{kind: kind, a: id, b: uint64(input[2] % 2)})
		case kind == wire.RoundCTS:
			x.feed(frame{kind: kind, a: id, b: wire.Round(int(input[2])*100, uint32(input[3]^1))})
		default:
			x.feed(frame{kind: kind, a: id, b: uint64(input[2]) * 100, size: int(input[3])})
		}
	}
	x.finish(t)
	for _, j := range mover.wrs {
		if j.Local.Len() > 0 {
			t.Fatal("the mover still has a buffer")
		}
	}
}
