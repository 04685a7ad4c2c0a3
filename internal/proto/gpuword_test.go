package proto

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

func (q *fakeQueue) Atomic(word uintptr, a mem.Atomic, old uintptr) error {
	q.work = append(q.work, func() {
		was := a.Apply(q.gpu.reach(word, int(a.Size), true))
		if old != 0 {
			mem.Word(q.gpu.reach(old, 8, true)).Store(was)
		}
	})
	return nil
}

func (*fakeGPU) NoAtomics() error { return nil }

func (g *fakeGPU) pinWindow(host []byte) (*mem.Allocation, error) {
	if g.pinErr != nil {
		return nil, g.pinErr
	}
	g.imports++
	return &g.alloc(host).Allocation, nil
}

// wordOnGPU opens a region of one word, on a GPU of its own so that no queue orders it with the target.
func (r *gpuRun) wordOnGPU() (*fakeMemory, *Region, *Remote) {
	word := (&fakeGPU{fakeHost: r.fakeHost}).alloc(make([]byte, 8))
	region := &Region{CUDA: word.buffer(), Rights: wire.AllRights, Key: wire.Key{2}}
	r.ok(r.conns[1].engine.Open(region))
	remote, err := r.conns[0].Attach(new(Op), region.Key)
	r.ok(err)
	r.settle()
	return word, region, remote
}

func TestSignalOnAGPUPassesNeitherItsDataNorItsWatch(t *testing.T) {
	for seed := range uint64(60) {
		r := newGPURun(t, seed)
		word, region, remote := r.wordOnGPU()
		want := gpuNoise[1+seed:][:[]int{8, 900, 90 << 10, slotRoom}[seed%4]]
		put, out := r.job(0, want)
		var watch Op
		r.ok(region.engine.Watch(&watch, region, Condition{Size: 8, Is: Equal, Value: 1}, nil))
		a := &Access{Remote: r.remote, Word: remote, Atomic: mem.Atomic{Op: mem.Add, Size: 8, Value: 1}}
		r.ok(put.conn.Access(&put.Op, Put, a, out))
		for steps := 0; !watch.Done() && steps < 1e5; steps++ {
			r.advance()
			if word.bytes[0] != 0 && !bytes.HasPrefix(r.target.bytes, want) {
				t.Fatalf("seed %d: the signal has passed its data", seed)
			}
		}
		if !watch.Done() || word.bytes[0] != 1 {
			t.Fatalf("seed %d: the watch has completed: %v, and the word is %v", seed, watch.Done(), word.bytes)
		}
	}
}

func TestFetchOnAGPUThatMeetsTheRegionsCloseSaysWhatItDid(t *testing.T) {
	outcomes := map[bool]int{}
	for seed := range uint64(120) {
		r := newGPURun(t, seed)
		word, region, remote := r.wordOnGPU()
		word.bytes[0] = 7
		var fetch Op
		a := &Access{Word: remote, Atomic: mem.Atomic{Op: mem.Add, Size: 8, Value: 1}}
		r.ok(r.conns[0].Access(&fetch, FetchAtomic, a, mem.Buffer{}))
		for range seed % 6 {
			r.advance()
		}
		region.Close()
		word.inUse = false
		r.settle()
		applied := word.bytes[0] == 8
		outcomes[applied]++
		fetched, refused := fetch.Done() && fetch.Err == nil && fetch.Value == 7, errors.Is(fetch.Err, ErrRevoked)
		if applied && !fetched || !applied && !refused {
			t.Fatalf("seed %d: the word is %v, and the fetch gave %d and %v", seed, word.bytes, fetch.Value, fetch.Err)
		}
		r.conns[1].Abort(context.Canceled)
		if chunks := word.Device.(*fakeGPU).chunks; chunks != 0 {
			t.Fatalf("seed %d: %d chunks are left", seed, chunks)
		}
	}
	if len(outcomes) != 2 {
		t.Fatalf("the close always came at the same side of the fetch: %v", outcomes)
	}
}

func TestAtomicOutsideAGPUsRegionLosesThePeer(t *testing.T) {
	x := newGPUVictim(t, 1<<10)
	x.region.Rights = wire.AllRights
	x.feed(frame{kind: wire.Atomic, a: 1, b: bigSize, size: 32, words: [4]uint64{uint64(mem.Add) | 8<<8}})
	if err := x.ops[4].Err; !errors.Is(err, ErrPeerLost) || !strings.Contains(err.Error(), outOfBounds) {
		t.Errorf("the error is %v", err)
	}
	x.finish(t)
}
