package gpu

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// These tests have several GPUs in one process.

// onSimulatedGPUs gives a test a rig for each GPU of a peer matrix, which libcuda.c explains.
func onSimulatedGPUs(t *testing.T, matrix string, test func(gpus []*rig.GPU)) {
	t.Helper()
	if gputest.Real() {
		t.Skip("only the simulated driver has a peer matrix")
	}
	gputest.InOwnProcess(t, "WEFT_TEST_PEERS="+matrix, func() {
		rig.OnGPU(t, func(r *rig.GPU) { test(everyGPU(r)) })
	})
}

func everyGPU(r *rig.GPU) (gpus []*rig.GPU) {
	all, err := libcuda.List()
	r.OK(err)
	for ordinal := range all {
		device, err := cuda.Open(ordinal)
		r.OK(err)
		gpus = append(gpus, &rig.GPU{Rig: r.Rig, Device: device, Foreign: gputest.ForeignOn(r.T, ordinal)})
	}
	return gpus
}

// awaitPeerTest returns when to has tested its access to from, and returns the way that a message then takes.
func awaitPeerTest(from, to *rig.GPU) (stats weft.GPUStats) {
	from.Helper()
	out, in := from.Block("device", pairSize), to.Block("device", pairSize)
	from.Eventually("the test of peer access is over", func() bool {
		d := from.Duo(weft.Config{})
		from.Carry(d, out.Set(rig.Payload(1, pairSize)), in.Buffer)
		in.Holds(rig.Payload(1, pairSize), "the message")
		stats = d.B.Stats().GPU
		return !strings.Contains(stats.NotDirect, "is not over")
	})
	return stats
}

// deviceKinds has memory of each allocator that a peer's GPU can copy from.
var deviceKinds = []string{"device", "foreign", "pooled", "virtual", "segments"}

// moveEveryWay sends, puts, gets and copies out to in. It returns the sender's counts.
func moveEveryWay(r *rig.GPU, out, in *rig.Block, what string) weft.GPUStats {
	r.Helper()
	d := r.Duo(weft.Config{})
	_, toIn := r.Expose(d.Y, in.Buffer, d.A)
	_, fromOut := r.Expose(d.X, out.Buffer, d.B)
	for id, move := range []func() error{
		func() error { r.Carry(d, out.Buffer, in.Buffer); return nil },
		func() error { return errors.Join(toIn.Put(r.Ctx, 0, out.Buffer), toIn.Flush(r.Ctx)) },
		func() error { return fromOut.Get(r.Ctx, 0, in.Buffer) },
		func() error { return cuda.Copy(in.Buffer, out.Buffer) },
	} {
		want := rig.Payload(id, out.Len())
		out.Set(want)
		r.OK(move())
		in.Holds(want, fmt.Sprintf("%s, way %d", what, id))
	}
	return d.A.Stats().GPU
}

func TestGPUsOfOneProcessCopyDirectly(t *testing.T) {
	onSimulatedGPUs(t, "ww,ww", func(gpus []*rig.GPU) {
		r := gpus[0]
		wantWay(r, awaitPeerTest(gpus[0], gpus[1]), "")
		for _, kind := range deviceKinds {
			out, in := gpus[0].Block(kind, pairSize), gpus[1].Block(kind, pairSize)
			if got := moveEveryWay(r, out, in, kind); got != (weft.GPUStats{Direct: 3}) {
				r.Errorf("%s memory went as %+v", kind, got)
			}
			before := r.Foreign.Simulated("peer_bytes")
			r.OK(cuda.Copy(in.Buffer, out.Buffer))
			if got := r.Foreign.Simulated("peer_bytes") - before; got != pairSize {
				r.Errorf("Copy read %d bytes of %s memory by peer access, want %d", got, kind, pairSize)
			}
		}
	})
}

func TestGPUsOfOneProcessAreTestedBeforeTheyAreTrusted(t *testing.T) {
	onSimulatedGPUs(t, "wwww,awww,ewww,kwww", func(gpus []*rig.GPU) {
		r := gpus[0]
		reasons := []string{"cannot be reached", "the copy engine read a test pattern", "a kernel read a test pattern"}
		for i, reason := range reasons {
			from := gpus[i+1]
			wantWay(r, awaitPeerTest(from, r), reason)
			for _, kind := range []string{"device", "pooled", "segments"} {
				if got := moveEveryWay(r, from.Block(kind, pairSize), r.Block("device", pairSize), kind); got.Direct != 0 {
					r.Errorf("%s memory of GPU %d went as %+v", kind, i+1, got)
				}
			}
			if r.Foreign.Simulated("peer_access", 0, uintptr(i+1)) != 0 {
				r.Errorf("broken access to GPU %d stays enabled for other libraries", i+1)
			}
		}
	})
}

func TestGPUsOfThisHostExchangeRightBytesInOneProcess(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		gpus := everyGPU(r)
		for i, from := range gpus {
			for j, to := range gpus {
				r.Logf("from GPU %d to GPU %d: %+v", i, j, awaitPeerTest(from, to))
				for _, kind := range deviceKinds {
					moveEveryWay(r, from.Block(kind, pairSize), to.Block(kind, pairSize), kind)
				}
			}
		}
	})
}

func TestGPUsOfOneProcessEachOpenAPeersAllocation(t *testing.T) {
	onSimulatedGPUs(t, "waw,www,www", func(gpus []*rig.GPU) {
		r := gpus[0]
		ep, _ := r.Spawn(repeaterRole)
		direct := func(to *rig.GPU) bool {
			in, before := to.Block("device", pairSize), ep.Stats().GPU.Direct
			r.OK(ep.Send(r.Ctx, 1, weft.Buffer{}))
			_, err := ep.Recv(r.Ctx, 1, in.Buffer)
			r.OK(err)
			in.Holds(rig.Payload(1, pairSize), "the message")
			return ep.Stats().GPU.Direct > before
		}
		r.Eventually("GPU 1 finds that it has no peer access", func() bool {
			return !direct(gpus[1]) && strings.Contains(ep.Stats().GPU.NotDirect, "cannot be reached")
		})
		if !direct(gpus[0]) {
			r.Fatalf("only GPU 1 lacks peer access, and the counts are %+v", ep.Stats().GPU)
		}
		r.Eventually("a second GPU maps the allocation", func() bool { return direct(gpus[2]) })
	})
}

func TestGPUCopiesFromAnotherGPUByItsCopyEngine(t *testing.T) {
	onSimulatedGPUs(t, "ww,ww", func(gpus []*rig.GPU) {
		r := gpus[0]
		awaitPeerTest(gpus[0], gpus[1])
		d, source := r.Duo(weft.Config{}), r.Block("device", pairSize)
		_, remote := r.Expose(d.X, source.Buffer, d.B)
		for ordinal, wantKernels := range []int{1, 0} {
			in, before := gpus[ordinal].Block("device", pairSize), r.Foreign.Simulated("gathers")
			const half = pairSize / 2
			blocks := []weft.Block{{Offset: half, Buffer: in.Slice(0, half)}, {Buffer: in.Slice(half, pairSize)}}
			r.OK(remote.GetBatch(r.Ctx, blocks))
			if got := r.Foreign.Simulated("gathers") - before; got != wantKernels {
				r.Errorf("GPU %d ran %d kernels for two copies from GPU 0, want %d", ordinal, got, wantKernels)
			}
		}
	})
}

func TestGPUBatchTakesPinnedMemoryOfAnyGPU(t *testing.T) {
	onSimulatedGPUs(t, "wa,aw", func(gpus []*rig.GPU) {
		r, want := gpus[0], rig.Payload(1, 2*pairSize)
		d, target := r.Duo(weft.Config{}), r.Block("plain", len(want))
		_, remote := r.Expose(d.Y, target.Buffer, d.A)
		batch := func(secondKind string) []weft.Block {
			return []weft.Block{
				{Buffer: gpus[0].Block("device", pairSize).Set(want[:pairSize])},
				{Offset: pairSize, Buffer: gpus[1].Block(secondKind, pairSize).Set(want[pairSize:])},
			}
		}
		r.OK(errors.Join(remote.PutBatch(r.Ctx, batch("pinned")), remote.Flush(r.Ctx)))
		target.Holds(want, "the batch")
		r.Is(remote.PutBatch(r.Ctx, batch("device")), nil, "block 1 is of another GPU")
	})
}

func TestGPUMapsNoSegmentOfAnotherWhileAStreamIsParked(t *testing.T) {
	onSimulatedGPUs(t, "ww,ww", func(gpus []*rig.GPU) {
		r, want := gpus[0], rig.Payload(1, pairSize)
		awaitPeerTest(gpus[1], r)
		d, out, in := r.Duo(weft.Config{}), gpus[1].Block("segments", pairSize).Set(want), r.Block("device", pairSize)
		s, err := r.Device.WrapStream(uintptr(r.Foreign.Stream()))
		r.OK(err)
		r.OK(s.Enqueue(r.Ctx, cuda.Recv(d.B, rig.AnyTag, in.Buffer, nil)))
		r.OK(errors.Join(d.A.Send(r.Ctx, 1, out), s.Sync(r.Ctx), s.Close()))
		in.Holds(want, "the message")
		wantWay(r, d.B.Stats().GPU, "")
	})
}

func TestGPUFreeKeepsClearOfAStreamThatIsParkedOnAnother(t *testing.T) {
	onSimulatedGPUs(t, "ww,ww", func(gpus []*rig.GPU) {
		r := gpus[0]
		d, in, pinned := r.Duo(weft.Config{}), r.Block("device", 100), gpus[1].Alloc(cuda.Pinned, 100)
		s, err := r.Device.WrapStream(uintptr(r.Foreign.Stream()))
		r.OK(err)
		r.OK(s.Enqueue(r.Ctx, cuda.Recv(d.B, rig.AnyTag, in.Buffer, nil)))
		r.OK(pinned.Free())
		r.Send(d.A, 1, 1, 100)
		r.OK(errors.Join(s.Sync(r.Ctx), s.Close()))
		in.Holds(rig.Payload(1, 100), "the message")
	})
}

func TestGPUTakesNoSegmentOfAnotherForItsOwn(t *testing.T) {
	onSimulatedGPUs(t, "wa,aw", func(gpus []*rig.GPU) {
		r, address := gpus[0], gpus[0].Foreign.Reserve(2*gputest.Granule)
		defer r.Foreign.Map(address, gputest.Granule, true)()
		defer gpus[1].Foreign.Map(address+gputest.Granule, gputest.Granule, true)()
		_, err := cuda.Wrap(address, 2*gputest.Granule)
		r.Is(err, nil, "is of GPU 1")

		device, err := gpu.Open(0)
		r.OK(err)
		_, err = device.FindSegment(address + gputest.Granule)
		r.Is(err, mem.ErrNeedsBounce)
	})
}

func TestGPUsAreTestedAgainAfterALackOfMemory(t *testing.T) {
	onSimulatedGPUs(t, "ww,ww", func(gpus []*rig.GPU) {
		r := gpus[0]
		d, out, in := r.Duo(weft.Config{}), gpus[1].Block("device", pairSize), r.Block("device", pairSize)
		r.Foreign.Simulated("lack_memory_for_peer_access", 1)
		r.Eventually("the test fails", func() bool {
			r.Carry(d, out.Buffer, in.Buffer)
			return strings.Contains(d.B.Stats().GPU.NotDirect, "out of memory")
		})
		r.Foreign.Simulated("lack_memory_for_peer_access", 0)
		r.Eventually("the same memory goes directly", func() bool {
			r.Carry(d, out.Buffer, in.Buffer)
			return d.B.Stats().GPU.Direct > 0
		})
	})
}
