package conformance

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/anishathalye/porcupine"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// applied is what a does to a word, worked out apart from the library.
func applied(word uint64, a weft.Atomic) uint64 {
	mask := ^uint64(0)
	if a.Size == 4 {
		mask >>= 32
	}
	swapped := word
	if word == a.Compare&mask {
		swapped = a.Value
	}
	return mask & map[weft.AtomicOp]uint64{
		weft.AtomicAdd: word + a.Value, weft.AtomicSwap: a.Value, weft.AtomicCompareSwap: swapped,
		weft.AtomicAnd: word & a.Value, weft.AtomicOr: word | a.Value, weft.AtomicXor: word ^ a.Value,
	}[a.Op]
}

func TestEveryAtomicOperationInEveryForm(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, remote := x.Share(32, weft.CanAtomic)
		rng := rand.New(rand.NewPCG(1, 2))
		for i := range 2 * 6 * 5 * 4 {
			a := weft.Atomic{Size: 4 + i%2*4, Op: weft.AtomicAdd + weft.AtomicOp(i/2%6)}
			shift, at := 64-8*a.Size, 2*a.Size
			before := rng.Uint64() >> shift
			a.Value, a.Compare = uint64(int64(rng.Uint64())>>shift), before^uint64(i/60%2)
			place := func(word uint64) []byte {
				p := rig.Payload(i, 32)
				copy(p[at:at+a.Size], binary.LittleEndian.AppendUint64(nil, word))
				return p
			}
			copy(region.Bytes(), place(before))

			var req weft.Request
			var err error
			old := ^before
			switch i / 12 % 5 {
			case 0:
				old, err = remote.FetchAtomic(x.Ctx, at, a)
			case 1:
				old, err = before, remote.Atomic(x.Ctx, at, a)
			case 2:
				err = remote.StartAtomic(&req, at, a, &old)
			case 3:
				old, err = before, remote.StartAtomic(&req, at, a, nil)
			default:
				old, err = region.Atomic(at, a)
			}
			x.OK(errors.Join(err, weft.WaitAll(x.Ctx, &req), x.A.Flush(x.Ctx)))
			x.Same(fmt.Sprintf("the region after %+v", a), region.Bytes(), place(applied(before, a)))
			if old != before {
				x.Fatalf("%+v fetched %#x, not %#x", a, old, before)
			}
		}
	})
}

func TestBadAtomicsAreErrors(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, remote := x.Share(64, rig.AllRights)
		for _, c := range []struct {
			at     int
			a      weft.Atomic
			target error
			word   string
		}{
			{4, weft.Atomic{Op: weft.AtomicAdd, Value: 1}, weft.ErrAccess, "not aligned"},
			{2, weft.Atomic{Op: weft.AtomicAdd, Value: 1, Size: 4}, weft.ErrAccess, "not aligned"},
			{64, weft.Atomic{Op: weft.AtomicAdd, Value: 1, Size: 4}, weft.ErrAccess, "out of bounds"},
			{0, weft.Atomic{Op: weft.AtomicAdd, Value: 1, Size: 2}, nil, "4 or 8"},
			{0, weft.Atomic{Op: weft.AtomicAdd, Value: 1, Size: 264}, nil, "4 or 8"},
			{0, weft.Atomic{Op: weft.AtomicSwap, Value: 1<<32 + 1, Size: 4}, nil, "does not fit"},
			{0, weft.Atomic{Op: weft.AtomicCompareSwap, Value: 1, Compare: 1 << 32, Size: 4}, nil, "does not fit"},
			{0, weft.Atomic{Value: 1}, nil, "AtomicAdd"},
		} {
			_, remotely := remote.FetchAtomic(x.Ctx, c.at, c.a)
			_, locally := region.Atomic(c.at, c.a)
			for _, err := range []error{remotely, locally, remote.Atomic(x.Ctx, c.at, c.a)} {
				x.Is(err, c.target, c.word)
			}
		}
		unaligned := weft.Signal{Offset: 12, Value: 1}
		x.Is(remote.PutSignal(x.Ctx, 0, weft.Bytes([]byte{1}), unaligned), weft.ErrAccess, "not aligned")
		x.OK(x.A.Flush(x.Ctx))
		x.Same("the region", region.Bytes(), make([]byte, 64))
	})
}

// wordModel is one word that changes atomically. An output of nil was not fetched.
var wordModel = porcupine.Model{
	Init: func() any { return uint64(0) },
	Step: func(state, input, output any) (bool, any) {
		return output == nil || output == state, applied(state.(uint64), input.(weft.Atomic))
	},
}

// history has one client for each path, and the owner, work on a word at once.
func history(r *rig.Rig, allocated bool, size int) []porcupine.Operation {
	owner := r.Open(weft.Config{Secret: rig.Secret})
	region := r.Region(owner, allocated, 8, weft.CanAtomic)
	local := func(a weft.Atomic, _ bool) (any, error) { return region.Atomic(0, a) }
	clients := []func(weft.Atomic, bool) (any, error){local}
	for _, path := range append(rig.RealPaths(), rig.RealPaths()[0], "sim") {
		over := rig.New(r.T, path)
		ep, _ := over.Join(over.Open(weft.Config{Secret: rig.Secret}), owner)
		remote := over.Attach(ep, region.Key())
		if mapped, _ := remote.Mapped(); mapped != (allocated && path == "shm") {
			r.Fatalf("over %s, mapped is %v", path, mapped)
		}
		clients = append(clients, func(a weft.Atomic, fetch bool) (any, error) {
			if fetch {
				return remote.FetchAtomic(r.Ctx, 0, a)
			}
			return nil, errors.Join(remote.Atomic(r.Ctx, 0, a), ep.Flush(r.Ctx))
		})
	}

	// The fast clients go on for as long as the slow ones, so that all overlap.
	const each, most = 300, 5000
	var clock, finished atomic.Int64
	var mu sync.Mutex
	var all []porcupine.Operation
	var wg sync.WaitGroup
	for id, client := range clients {
		wg.Go(func() {
			last := uint64(0)
			for i := 0; i < most && (i < each || finished.Load() < int64(len(clients))); i++ {
				kind := weft.AtomicAdd + rand.N[weft.AtomicOp](6)
				a := weft.Atomic{Op: kind, Size: size, Value: rand.Uint64() >> (64 - 8*size), Compare: last}
				began := clock.Add(1)
				old, err := client(a, i%8 != 0)
				op := porcupine.Operation{ClientId: id, Input: a, Output: old, Call: began, Return: clock.Add(1)}
				if err != nil {
					r.Error(err)
				} else if word, fetched := old.(uint64); fetched {
					last = applied(word, a)
				}
				if i == each-1 {
					finished.Add(1)
				}
				mu.Lock()
				all = append(all, op)
				mu.Unlock()
			}
		})
	}
	wg.Wait()
	return all
}

func TestAtomicsAreLinearizableAcrossPaths(t *testing.T) {
	for _, allocated := range []bool{true, false} {
		for _, size := range []int{4, 8} {
			ops := history(rig.New(t, ""), allocated, size)
			if !porcupine.CheckOperations(wordModel, ops) {
				t.Fatalf("allocated %v, %d bytes: %d operations have no atomic order", allocated, size, len(ops))
			}
			// The check can fail: with one wrong result, no order explains the history.
			wrong := slices.IndexFunc(ops, func(op porcupine.Operation) bool { return op.Output != nil && op.Call > 100 })
			ops[wrong].Output = ops[wrong].Output.(uint64) ^ 0x5a5a5a5a
			if porcupine.CheckOperations(wordModel, ops) {
				t.Fatal("the model accepts a wrong result")
			}
		}
	}
}
