package proto

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/wire"
)

// A publisher writes data and then a flag, again and again, over a link that
// lets writes pass one another. It is the target's watch too: after every frame
// that lands, it checks that no flag is ahead of its data.
type publisher struct {
	*testing.T
	rng          *rand.Rand
	near, far    Engine
	from, to     *Conn
	region       Region
	remote       *Remote
	sizes        []int // of the rounds so far
	flagWasEarly bool
}

const (
	rounds    = 12
	roundSize = 2000 // a round's flag, and then room for its data
)

func newPublisher(t *testing.T, seed uint64) *publisher {
	p := &publisher{T: t, rng: rand.New(rand.NewPCG(seed, 2))}
	a, b := sim.Pair(sim.Config{
		Seed: seed, Relaxed: seed%4 != 0, MaxReorder: 1 + p.rng.IntN(40), MaxDelay: 1 + p.rng.IntN(20),
		MaxEager: 200, MaxData: 300,
	})
	p.from, p.to = p.near.newConn(a, wire.Credits{}), p.far.newConn(b, wire.Credits{})
	p.to.sink = checkingSink{p.to.sink, p.look}
	p.region = Region{Data: make([]byte, rounds*roundSize), Rights: wire.AllRights}
	p.ok(p.far.Open(&p.region))
	var op Op
	var err error
	p.remote, err = p.from.Attach(&op, p.region.Key)
	p.ok(err)
	p.wait(&op)
	return p
}

func (p *publisher) ok(err error) {
	if err != nil {
		p.Fatal(err)
	}
}

func (p *publisher) wait(op *Op) {
	for i := 0; op.Pending(); i++ {
		[...]*Conn{p.from, p.to}[p.rng.IntN(2)].Progress()
		if i == 100_000 {
			p.Fatal("an operation hangs")
		}
	}
	p.ok(op.Err)
}

func (p *publisher) look() {
	for round, size := range p.sizes {
		if place := p.region.Data[round*roundSize:]; place[0] != 0 && !bytes.Equal(place[8:8+size], body(round+1, size)) {
			p.flagWasEarly = true
		}
	}
}

func (p *publisher) put(a Access, data []byte) {
	op := new(Op)
	a.Remote = p.remote
	p.ok(p.from.Access(op, Put, &a, mem.Bytes(data)))
	if p.rng.IntN(2) == 0 {
		p.wait(op)
	}
}

// run publishes in one of three ways, and reports whether a flag came early.
func (p *publisher) run(fence, signal bool) bool {
	for round := range rounds {
		at, size := round*roundSize, 1+p.rng.IntN([]int{8, 200, roundSize - 8}[p.rng.IntN(3)])
		p.sizes = append(p.sizes, size)
		data, a := body(round+1, size), Access{Offset: at + 8}
		if p.rng.IntN(4) == 0 {
			a.Batch = NewBatch()
			a.Batch.Add(at+8+size/2, mem.Bytes(data[size/2:]))
			a.Batch.Add(at+8, mem.Bytes(data[:size/2]))
		}
		if signal {
			a.Word, a.WordOffset, a.Atomic = p.remote, at, mem.Atomic{Op: mem.Swap, Size: 8, Value: 1}
		}
		p.put(a, data)
		if fence {
			var op Op
			p.ok(p.from.Fence(&op))
			p.wait(&op)
		}
		if !signal {
			p.put(Access{Offset: at}, binary.LittleEndian.AppendUint64(nil, 1))
		}
	}
	var op Op
	p.ok(p.from.Flush(&op, nil))
	p.wait(&op)
	for round, size := range p.sizes {
		if place := p.region.Data[round*roundSize:]; place[0] != 1 || !bytes.Equal(place[8:8+size], body(round+1, size)) {
			p.Fatalf("round %d had not landed after a flush", round)
		}
	}
	return p.flagWasEarly
}

func TestRelaxedOrderingExposesAFlagOnlyWithoutAFence(t *testing.T) {
	caught := 0
	for seed := *firstSeed; seed < *firstSeed+uint64(*seeds); seed++ {
		if newPublisher(t, seed).run(true, false) {
			t.Fatalf("seed %d: put, fence, put exposed a flag before its data", seed)
		}
		if newPublisher(t, seed).run(false, true) {
			t.Fatalf("seed %d: a signal came before its data", seed)
		}
		if newPublisher(t, seed).run(false, false) {
			caught++
		}
	}
	t.Logf("with no fence, %d of %d seeds expose a flag early", caught, *seeds)
	if caught < *seeds*9/10 {
		t.Fatal("the simulator reorders too little for this test to mean anything")
	}
}
