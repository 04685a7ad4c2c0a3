package weft_test

import (
	"errors"
	"os"
	"runtime"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/sys/ffi"
)

// These tests need soft-RoCE with testdata/card.c laid over it.

func onCard(t *testing.T, features string) *rig {
	t.Helper()
	r := inVM(t)
	if os.Getenv("WEFT_TEST_LIBIBVERBS") == "" {
		t.Skip("it runs in scripts/test-rdma.sh")
	}
	t.Setenv("WEFT_TEST_CARD", features)
	return r
}

func TestCardRelaxesItsOrderingAsItIsTold(t *testing.T) {
	for _, c := range []struct{ mode, features, want string }{
		{"auto", "relaxed", "relaxed"}, {"on", "relaxed", "relaxed"}, {"off", "relaxed", "strict"}, {"auto", "none", "strict"},
	} {
		t.Run(c.mode+" with "+c.features, func(t *testing.T) {
			r := onCard(t, c.features)
			library, err := ffi.Open(os.Getenv("WEFT_TEST_LIBIBVERBS"))
			r.ok(err)
			before := library.Find("card_relaxed").Call()
			owner := r.open(weft.Config{RelaxedOrdering: c.mode})
			a, b := r.join(r.open(weft.Config{RelaxedOrdering: "off"}), owner)
			r.is(errors.New(b.Path().String()), nil, c.want+" ordering")
			region := r.region(owner, true, 8+large, allRights)
			sent := async(func() error {
				return r.attach(a, region.Key()).PutSignal(r.ctx, 8, weft.Bytes(payload(1, large)), weft.Signal{Value: 1})
			})
			_, err = region.WaitUntil(r.ctx, 0, weft.Condition{Is: weft.NotEqual})
			r.same("the data at its signal", region.Bytes()[8:], payload(1, large))
			r.ok(errors.Join(err, <-sent))
			r.counted(a, 0, 1)
			if (library.Find("card_relaxed").Call() != before) != (c.want == "relaxed") {
				r.Fatal("the region was not registered as ", c.want)
			}
		})
	}
	r := onCard(t, "none")
	_, err := r.open(weft.Config{RelaxedOrdering: "on"}).Dial(r.ctx, r.listen(r.open(weft.Config{})).Addr().String())
	r.is(err, errors.ErrUnsupported, "relaxed ordering is required, and the device refuses it")
}

func TestCardDoesTheAtomicsThatItSharesWithTheProcessor(t *testing.T) {
	x := newAccess(onCard(t, "global-atomics"), true)
	_, remote := x.share(8, weft.CanAtomic)
	x.ok(remote.Atomic(x.ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1}))
	x.counted(x.a, 0, 1)
}

func TestCardNeverRepeatsAnAtomicWhoseOutcomeIsUnknown(t *testing.T) {
	r := onCard(t, "global-atomics")
	a, old, err := r.losesAnAtomic(weft.Config{})
	r.ok(err)
	if old != 1 {
		r.Fatalf("the word is %d after one addition and one that cannot have arrived", old)
	}
	r.counted(a, 0, 2)
}

func TestCardReachesAGPUOrSaysWhatIsMissing(t *testing.T) {
	const size = 5 * eager
	missing := []string{"neither by dma-buf (the device or its driver takes none", "nvidia-peermem is not loaded"}
	for _, c := range []struct {
		features, kind string
		stage          bool
		reason         []string
	}{
		{"dma-buf", "device", false, nil}, {"dma-buf", "foreign", false, nil}, {"dma-buf", "pooled", false, nil}, {"peer-memory", "device", false, nil},
		{"none", "device", false, missing}, {"dma-buf", "managed", false, []string{"managed memory"}}, {"dma-buf", "device", true, []string{"StageGPU"}},
	} {
		t.Run(c.features+" for "+c.kind, func(t *testing.T) {
			withGPU(func(r *gpuRig) {
				d := r.duo(weft.Config{StageGPU: c.stage})
				out, in, target := r.block(c.kind, size), r.block(c.kind, size), r.block(c.kind, size)
				r.carry(d, out.set(payload(1, size)), in.Buffer)
				in.holds(payload(1, size), "a message")
				_, remote := r.expose(d.y, target.Buffer, d.a)
				r.ok(errors.Join(remote.Put(r.ctx, 0, out.set(payload(2, size))), d.a.Flush(r.ctx), remote.Get(r.ctx, 0, in.Buffer)))
				target.holds(payload(2, size), "a put")
				in.holds(payload(2, size), "a get")
				if stats := d.a.Stats().GPU; c.reason == nil && stats != (weft.GPUStats{Direct: 3}) || c.reason != nil && stats.Staged != 3 {
					r.Fatalf("the stats are %+v", stats)
				}
				r.is(errors.New(d.a.Stats().GPU.NotDirect), nil, c.reason...)
				r.is(errors.New(d.b.Stats().GPU.NotDirect), nil, c.reason...)
			})(onCard(t, c.features))
		})
	}
}

func TestCardStagesAReceiveThatItsLibraryMightCopy(t *testing.T) {
	withGPU(func(r *gpuRig) {
		d, in := r.duo(weft.Config{}), r.block("device", 2*eager)
		t.Setenv("MLX5_SCATTER_TO_CQE", "1")
		r.carry(d, weft.Bytes(payload(1, 2*eager)), in.Buffer)
		in.holds(payload(1, 2*eager), "the message")
		r.is(errors.New(d.b.Stats().GPU.NotDirect), nil, "only with MLX5_SCATTER_TO_CQE=0")
	})(onCard(t, "dma-buf"))
}

func TestCardLetsGoOfGPUMemoryThatIsFreed(t *testing.T) {
	const size = 1 << 20
	withGPU(func(r *gpuRig) {
		d, got := r.duo(weft.Config{}), make([]byte, size)
		r.carry(d, weft.Bytes(got), weft.Bytes(got))
		base := r.pinned()
		sends := func(id int, m *cuda.Memory) {
			r.ok(cuda.Copy(m.Buffer(), weft.Bytes(payload(id, size))))
			r.carry(d, m.Buffer(), weft.Bytes(got))
			r.same("the message", got, payload(id, size))
		}
		own := r.alloc(cuda.OnDevice, size)
		sends(0, own)
		r.ok(own.Free())
		if r.pinned() != base {
			r.Fatalf("%d bytes are still registered", r.pinned()-base)
		}
		for id, seen := 1, map[uintptr]bool{}; len(seen) == id-1; id++ { // until an address comes again
			address := r.foreign.Alloc(size)
			seen[address] = true
			sends(id, r.wrap(address, size, cuda.OnDevice))
			r.foreign.Free(address)
		}
		r.eventually("the other library's memory is unregistered", func() bool { return r.pinned() == base })
		if stats := d.a.Stats().GPU; stats.Staged != 0 {
			r.Fatalf("the stats are %+v", stats)
		}
		runtime.KeepAlive(got)
	})(onCard(t, "dma-buf"))
}
