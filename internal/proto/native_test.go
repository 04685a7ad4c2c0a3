package proto

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// These are orders of events that the random runs do not reach.

type cardSide struct {
	*testing.T
	engine Engine
	conn   *Conn
	mover  *fakeMover
	region Region
}

// cardPair returns two sides, and the second's region as the first has attached it.
func cardPair(t *testing.T, room int, alone bool) (a, b *cardSide, r *Remote) {
	t.Helper()
	a, b = &cardSide{T: t}, &cardSide{T: t}
	near, far := sim.Pair(sim.Config{Room: room, MaxEager: 200, MaxData: 64})
	for s, link := range map[*cardSide]*sim.Link{a: near, b: far} {
		s.engine.Limit = wire.Credits{Messages: 100, Bytes: 1 << 20}
		s.region = Region{Data: make([]byte, 4096), Rights: wire.AllRights}
		s.region.Extent = mrcache.Declare(mem.Bytes(s.region.Data))
		s.ok(s.engine.Open(&s.region))
		s.mover = &fakeMover{rng: rand.New(rand.NewPCG(1, 1)), region: &s.region, alone: alone}
		s.mover.onStart = func(transport.Opcode) {}
		s.conn = s.engine.newConn(moverLink{link, s.mover}, s.engine.Window())
	}
	a.mover.peer, b.mover.peer = b.mover, a.mover
	r, err := a.conn.Attach(new(Op), b.region.Key)
	a.ok(err)
	settle(a, b)
	return a, b, r
}

func (s *cardSide) ok(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

func (s *cardSide) access(kind Kind, a Access, p []byte) *Op {
	op := new(Op)
	s.ok(s.conn.Access(op, kind, &a, mem.Bytes(p)))
	return op
}

func settle(sides ...*cardSide) {
	for range 500 {
		for _, s := range sides {
			s.mover.tick()
			s.conn.finishOffloadedAndProgress()
		}
	}
}

var addOne = mem.Atomic{Op: mem.Add, Size: 8, Value: 1}

func TestReceiveOutlivesQueuePairsThatCloseBeforeTheirControlMessage(t *testing.T) {
	a, b, _ := cardPair(t, 2, false)
	var recv Op
	a.ok(a.conn.Send(new(Op), Send, 1, mem.Bytes(make([]byte, 1000))))
	settle(a, b)
	for range 3 { // The control frame then has to wait.
		b.ok(b.conn.Send(new(Op), Send, 9, mem.Bytes([]byte{1})))
	}
	b.ok(b.engine.recv(&recv, b.conn, 1, 0, mem.Bytes(make([]byte, 1000))))
	b.mover.close(messageQP, false, errFake)
	settle(b, a)
	if !recv.Done() || recv.Err != nil {
		t.Fatalf("the receive waits, or has the error %v", recv.Err)
	}
}

func TestCardDoesNotPassACancelledFetchAheadOfAFence(t *testing.T) {
	a, b, r := cardPair(t, 64, false)
	r.Native &^= wire.CanAtomic
	zeros := make([]byte, 1000)
	a.access(Put, Access{Remote: r}, zeros) // which opens the channel
	settle(a, b)
	a.engine.cancel(a.access(FetchAtomic, Access{Word: r, Atomic: addOne}, nil), context.Canceled)
	a.ok(a.conn.Fence(new(Op)))
	a.access(Put, Access{Remote: r}, zeros)
	settle(a)
	settle(a, b)
	if b.region.Data[0] != 0 {
		t.Fatal("the addition came after the put")
	}
}

func TestCardDoesNotPassAPutThatHadBegunAtAnEarlierFence(t *testing.T) {
	a, b, r := cardPair(t, 4, false)
	got := make([]byte, 1600)
	a.access(Get, Access{Remote: r, Offset: 3000}, got[:8])
	a.ok(errors.Join(a.conn.Fence(new(Op)), a.conn.Flush(new(Op), nil)))
	batch := NewBatch() // of small blocks, so it goes in frames
	for i := range got {
		batch.Add(i, mem.Bytes([]byte{7}))
	}
	put := a.access(Put, Access{Remote: r, Batch: batch}, nil)
	for i := 0; !put.Done() && i < 2000; i++ {
		b.conn.finishOffloadedAndProgress()
		if put.state == sendingData {
			a.mover.tick()
		}
		a.conn.finishOffloadedAndProgress()
		a.conn.reclaim() // RDMA links make no in-place sends of frames.
	}
	a.ok(a.conn.Fence(new(Op)))
	a.access(Get, Access{Remote: r}, got)
	settle(a)
	settle(a, b)
	if bytes.Count(got, []byte{7}) != len(got) {
		t.Fatalf("the get saw %d of the put's bytes", bytes.Count(got, []byte{7}))
	}
}

func TestFramesNeverStandInForAtomicsThatDoNotExcludeThem(t *testing.T) {
	a, b, r := cardPair(t, 64, true)
	a.mover.flaky = true
	var added, refused byte
	for range 200 {
		op := a.access(FetchAtomic, Access{Word: r, Atomic: addOne}, nil)
		if added%2 == 1 {
			a.mover.close(atomicQP, false, errFake) // as when another operation's region has closed
		}
		settle(a, b)
		switch {
		case !op.Done() || op.Err == nil && op.Value != uint64(added):
			t.Fatalf("addition %d waits, or found %d", added, op.Value)
		case errors.Is(op.Err, errFake):
			refused++
		}
		added = b.region.Data[0]
	}
	if a.conn.Counts.Served != 0 || refused == 0 || added < 100 || !a.conn.native.ops.Empty() {
		t.Fatalf("%d were done and %d refused, with the counts %+v", added, refused, a.conn.Counts)
	}
}

func TestAtomicThatTheCardAlwaysRefusesFails(t *testing.T) {
	a, b, r := cardPair(t, 64, true)
	b.mover.region = &Region{closed: true} // as if it had closed, but no Revoke comes
	op := a.access(FetchAtomic, Access{Word: r, Atomic: addOne}, nil)
	settle(a, b)
	if !errors.Is(op.Err, ErrInterrupted) || !errors.Is(op.Err, errFake) {
		t.Fatal(op.Done(), op.Err)
	}
}

func TestFlushBehindACancelledAtomicOutlastsClose(t *testing.T) {
	a, b, r := cardPair(t, 64, true)
	add := func() *Op { return a.access(FetchAtomic, Access{Word: r, Atomic: addOne}, nil) }
	add() // which opens the channel
	settle(a, b)
	a.engine.cancel(add(), context.Canceled)
	var flush Op
	a.ok(a.conn.Flush(&flush, nil))
	a.conn.Close()
	if a.conn.native.cancelledAtomics != 1 {
		t.Fatal("the mover is not at work on the addition")
	}
	for range 100 { // the RDMA mover does nothing meanwhile
		a.conn.finishOffloadedAndProgress()
		b.conn.finishOffloadedAndProgress()
	}
	settle(a, b)
	if !flush.Done() || flush.Err != nil || !a.conn.Ended() {
		t.Fatal(flush.Done(), flush.Err, a.conn.Ended())
	}
}
