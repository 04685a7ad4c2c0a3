package proto

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// A publisher writes data and then a flag, again and again. Large puts go by an RDMA mover, as they do
// over verbs, and frames can pass those. It is the target's watch too: after every frame and every
// step of the movers, it checks that no flag is ahead of its data.
type publisher struct {
	*testing.T
	rng          *rand.Rand
	near, far    Engine
	from, to     *Conn
	movers       [2]*fakeMover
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
	a, b := sim.Pair(sim.Config{Seed: seed, MaxDelay: p.rng.IntN(4), MaxEager: 200, MaxData: 300})
	p.region = Region{Data: make([]byte, rounds*roundSize), Rights: wire.AllRights}
	p.region.Extent = mrcache.Declare(mem.Bytes(p.region.Data))
	for i := range p.movers {
		p.movers[i] = &fakeMover{rng: p.rng, region: &p.region, onStart: func(transport.Opcode) {}}
	}
	p.movers[0].peer, p.movers[1].peer = p.movers[1], p.movers[0]
	p.from = p.near.newConn(moverLink{a, p.movers[0]}, wire.Credits{})
	p.to = p.far.newConn(moverLink{b, p.movers[1]}, wire.Credits{})
	p.to.sink = checkingSink{p.to.sink, p.look}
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
		if who := p.rng.IntN(5); who < 4 {
			[...]*Conn{p.from, p.to}[who%2].finishOffloadedAndProgress()
		} else {
			p.movers[0].tick()
			p.look()
		}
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
		at, size := round*roundSize, 1+p.rng.IntN([]int{8, 200, roundSize - 8, roundSize - 8, roundSize - 8}[p.rng.IntN(5)])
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
	defer p.region.Close()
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

func TestFlagPassesANativePutOnlyWithoutAFence(t *testing.T) {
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
		t.Fatal("frames pass the native puts too seldom for this test to mean anything")
	}
}
