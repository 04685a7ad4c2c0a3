package rdma

import (
	"context"
	"errors"
	"os"
	"runtime"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// These tests need testdata/card.c, which gives soft-RoCE the features of a hardware device.

func onCard(t *testing.T, features string) *rig.Rig {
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
		{"auto", "relaxed", "relaxed"}, {"on", "relaxed", "relaxed"},
		{"off", "relaxed", "strict"}, {"auto", "none", "strict"},
	} {
		t.Run(c.mode+" with "+c.features, func(t *testing.T) {
			r := onCard(t, c.features)
			library, err := ffi.Open(os.Getenv("WEFT_TEST_LIBIBVERBS"))
			r.OK(err)
			before := library.Find("card_relaxed").Call()
			owner := r.Open(weft.Config{RelaxedOrdering: c.mode})
			a, b := r.Join(r.Open(weft.Config{RelaxedOrdering: "off"}), owner)
			r.Is(errors.New(b.Path().String()), nil, c.want+" ordering")
			region := r.Region(owner, true, 8+rig.Large, rig.AllRights)
			sent := rig.Async(func() error {
				return r.Attach(a, region.Key()).PutSignal(r.Ctx, 8, weft.Bytes(rig.Payload(1, rig.Large)), weft.Signal{Value: 1})
			})
			_, err = region.WaitUntil(r.Ctx, 0, weft.Condition{Is: weft.NotEqual})
			r.Same("the data at its signal", region.Bytes()[8:], rig.Payload(1, rig.Large))
			r.OK(errors.Join(err, <-sent))
			requireCounts(r, a, 0, 1)
			if (library.Find("card_relaxed").Call() != before) != (c.want == "relaxed") {
				r.Fatal("the region was not registered as ", c.want)
			}
		})
	}
	r := onCard(t, "none")
	_, err := r.Open(weft.Config{RelaxedOrdering: "on"}).Dial(r.Ctx, r.Listen(r.Open(weft.Config{})).Addr().String())
	r.Is(err, errors.ErrUnsupported, "relaxed ordering is required, and the device refuses it")
}

func TestCardDoesTheAtomicsThatItSharesWithTheProcessor(t *testing.T) {
	x := rig.NewAccess(onCard(t, "global-atomics"), true)
	_, remote := x.Share(8, weft.CanAtomic)
	x.OK(remote.Atomic(x.Ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1}))
	requireCounts(x.Rig, x.A, 0, 1)
}

func TestCardNeverRepeatsAnAtomicWhoseOutcomeIsUnknown(t *testing.T) {
	r := onCard(t, "global-atomics")
	a, old, err := losesAnAtomic(r, weft.Config{})
	r.OK(err)
	if old != 1 {
		r.Fatalf("the word is %d after one addition and one that cannot have arrived", old)
	}
	requireCounts(r, a, 0, 2)
}

func TestCardReachesAGPUOrSaysWhatIsMissing(t *testing.T) {
	const size = 5 * rig.Eager
	missing := []string{"neither by dma-buf (the device or its driver takes none", "nvidia-peermem is not loaded"}
	for _, c := range []struct {
		features, kind string
		stage          bool
		reason         []string
	}{
		{"dma-buf", "device", false, nil}, {"dma-buf", "foreign", false, nil}, {"dma-buf", "pooled", false, nil},
		{"peer-memory", "device", false, nil},
		{"none", "device", false, missing}, {"dma-buf", "managed", false, []string{"managed memory"}},
		{"dma-buf", "device", true, []string{"StageGPU"}},
	} {
		t.Run(c.features+" for "+c.kind, func(t *testing.T) {
			rig.WithGPU(func(r *rig.GPU) {
				d := r.Duo(weft.Config{StageGPU: c.stage})
				out, in, target := r.Block(c.kind, size), r.Block(c.kind, size), r.Block(c.kind, size)
				r.Carry(d, out.Set(rig.Payload(1, size)), in.Buffer)
				in.Holds(rig.Payload(1, size), "a message")
				_, remote := r.Expose(d.Y, target.Buffer, d.A)
				r.OK(remote.Put(r.Ctx, 0, out.Set(rig.Payload(2, size))))
				r.OK(d.A.Flush(r.Ctx))
				r.OK(remote.Get(r.Ctx, 0, in.Buffer))
				target.Holds(rig.Payload(2, size), "a put")
				in.Holds(rig.Payload(2, size), "a get")
				stats := d.A.Stats().GPU
				if c.reason == nil && stats != (weft.GPUStats{Direct: 3}) || c.reason != nil && stats.Staged != 3 {
					r.Fatalf("the stats are %+v", stats)
				}
				r.Is(errors.New(d.A.Stats().GPU.NotDirect), nil, c.reason...)
				r.Is(errors.New(d.B.Stats().GPU.NotDirect), nil, c.reason...)
			})(onCard(t, c.features))
		})
	}
}

func TestCardStagesAReceiveThatItsLibraryMightCopy(t *testing.T) {
	rig.WithGPU(func(r *rig.GPU) {
		d, in := r.Duo(weft.Config{}), r.Block("device", 2*rig.Eager)
		t.Setenv("MLX5_SCATTER_TO_CQE", "1")
		r.Carry(d, weft.Bytes(rig.Payload(1, 2*rig.Eager)), in.Buffer)
		in.Holds(rig.Payload(1, 2*rig.Eager), "the message")
		r.Is(errors.New(d.B.Stats().GPU.NotDirect), nil, "only with MLX5_SCATTER_TO_CQE=0")
	})(onCard(t, "dma-buf"))
}

func TestCardLetsGoOfGPUMemoryThatIsFreed(t *testing.T) {
	const size = 1 << 20
	rig.WithGPU(func(r *rig.GPU) {
		d, got := r.Duo(weft.Config{}), make([]byte, size)
		r.Carry(d, weft.Bytes(got), weft.Bytes(got))
		base := pinnedBytes(r.Rig)
		sends := func(id int, m *cuda.Memory) {
			r.OK(cuda.Copy(m.Buffer(), weft.Bytes(rig.Payload(id, size))))
			r.Carry(d, m.Buffer(), weft.Bytes(got))
			r.Same("the message", got, rig.Payload(id, size))
		}
		own := r.Alloc(cuda.OnDevice, size)
		sends(0, own)
		r.OK(own.Free())
		if pinnedBytes(r.Rig) != base {
			r.Fatalf("%d bytes are still registered", pinnedBytes(r.Rig)-base)
		}
		for id, seen := 1, map[uintptr]bool{}; len(seen) == id-1; id++ { // until an address comes again
			address := r.Foreign.Alloc(size)
			seen[address] = true
			sends(id, r.Wrap(address, size, cuda.OnDevice))
			r.Foreign.Free(address)
		}
		r.Eventually("the other library's memory is unregistered", func() bool { return pinnedBytes(r.Rig) == base })
		if stats := d.A.Stats().GPU; stats.Staged != 0 {
			r.Fatalf("the stats are %+v", stats)
		}
		runtime.KeepAlive(got)
	})(onCard(t, "dma-buf"))
}

// holdRegistrations keeps the registrations of large buffers from returning until release, as a huge region would.
func holdRegistrations(r *rig.Rig) (awaitOne, release func()) {
	library, err := ffi.Open(os.Getenv("WEFT_TEST_LIBIBVERBS"))
	r.OK(err)
	library.Find("card_hold").Call(rig.Large / 2)
	release = func() { library.Find("card_hold").Call(0) }
	r.Cleanup(release)
	awaitOne = func() {
		r.Eventually("a registration begins", func() bool { return library.Find("card_held").Call() > 0 })
	}
	return awaitOne, release
}

func TestCardRegistersABufferWhileItsEndpointWorks(t *testing.T) {
	for _, slow := range []string{"send", "receive", "put", "get"} {
		for _, outcome := range []string{"completes", "is cancelled"} {
			t.Run(slow+" "+outcome, func(t *testing.T) {
				r := onCard(t, "none")
				_, owner, a, b := r.Nodes(weft.Config{})
				region := r.Region(owner, true, rig.Large, rig.AllRights)
				remote, known := r.Attach(a, region.Key()), make([]byte, rig.Large)
				r.Pass(a, b, weft.Bytes(known), weft.Bytes(known)) // Now only the fresh buffer lacks a registration.
				fresh := rig.Payload(1, rig.Large)
				copy(known, rig.Payload(2, rig.Large))
				copy(region.Bytes(), known)
				awaitRegistration, release := holdRegistrations(r)

				var req, peers weft.Request
				other := known
				switch slow {
				case "send":
					r.OK(errors.Join(a.StartSend(&req, 1, weft.Bytes(fresh)),
						b.StartRecv(&peers, weft.Match{Tag: 1}, weft.Bytes(known))))
				case "receive":
					r.OK(errors.Join(a.StartRecv(&req, weft.Match{Tag: 1}, weft.Bytes(fresh)),
						b.StartSend(&peers, 1, weft.Bytes(known))))
				case "put":
					other = region.Bytes()
					r.OK(remote.StartPut(&req, 0, weft.Bytes(fresh)))
				case "get":
					other = region.Bytes()
					r.OK(remote.StartGet(&req, 0, weft.Bytes(fresh)))
				}
				awaitRegistration()
				r.Send(a, 2, 2, 8)
				r.Recv(b, 2, 2, 8)
				r.StillPending(&req)

				if outcome == "is cancelled" {
					req.Cancel()
					r.Fails(&req, context.Canceled)
					a.Abort()
					release()
					return
				}
				release()
				r.Wait(&req)
				if slow == "send" || slow == "receive" {
					r.Wait(&peers)
				}
				r.Same("the two buffers", fresh, other)
				if why := a.Stats().RDMA.Copied; why != "" {
					r.Fatal("it went in frames: ", why)
				}
			})
		}
	}
}
