package gpu

import (
	"bytes"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestGPUBufferReachesAMappedRegion(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		d := r.Duo(weft.Config{})
		region, err := d.Y.Allocate(rig.Large+8, weft.CanRead|weft.CanWrite|weft.CanAtomic)
		_, remote := r.Attached(region, err, d.A)
		for id, size := range []int{8, rig.Large} {
			out, back, want := r.Block("device", size), r.Block("device", size), rig.Payload(id, size)
			r.OK(remote.PutSignal(r.Ctx, 8, out.Set(want), weft.Signal{Value: 1, Add: true}))
			_, err := region.WaitUntil(r.Ctx, 0, weft.Condition{Is: weft.Equal, Value: uint64(id + 1)})
			r.OK(err)
			if !bytes.Equal(region.Bytes()[8:][:size], want) {
				r.Fatalf("a put of %d bytes has not landed at its signal", size)
			}
			r.OK(remote.GetBatch(r.Ctx, []weft.Block{{Offset: 8, Buffer: back.Buffer}}))
			back.Holds(want, "get")
		}
	})
}

func TestGPUEndpointSaysWhichWayAndWhy(t *testing.T) {
	staged := func(why string) weft.GPUStats { return weft.GPUStats{Staged: 1, NotDirect: why} }
	for _, c := range []struct {
		path, from, to   string
		size             int
		stage            bool
		sender, receiver weft.GPUStats
	}{
		{"shm", "device", "device", rig.Large, false, weft.GPUStats{Direct: 1}, weft.GPUStats{Direct: 1}},
		{"shm", "device", "foreign-pinned", rig.Large, false, weft.GPUStats{Direct: 1}, weft.GPUStats{Direct: 1}},
		{"shm", "foreign", "device", rig.Large, false, weft.GPUStats{Direct: 1}, weft.GPUStats{Direct: 1}},
		{"shm", "pinned", "managed", rig.Large, false, weft.GPUStats{Direct: 1}, weft.GPUStats{Direct: 1}},
		{"shm", "device", "device", rig.Eager, false, weft.GPUStats{Small: 1}, weft.GPUStats{Small: 1}},
		{"shm", "pinned", "pinned", rig.Large, false, weft.GPUStats{}, weft.GPUStats{}},
		{"shm", "device", "plain", rig.Large, false, staged("plain slice"), weft.GPUStats{}},
		{"shm", "managed", "device", rig.Large, false, staged("managed"), staged("")},
		{"shm", "pooled", "device", rig.Large, false, weft.GPUStats{Direct: 1}, weft.GPUStats{Direct: 1}},
		{"shm", "device", "device", rig.Large, true, staged("StageGPU"), staged("")},
		{"tcp", "device", "device", rig.Large, false, staged("not share memory"), staged("not share memory")},
	} {
		rig.OnPaths(t, []string{c.path}, rig.WithGPU(func(r *rig.GPU) {
			d := r.Duo(weft.Config{StageGPU: c.stage})
			r.Carry(d, r.Block(c.from, c.size).Buffer, r.Block(c.to, c.size).Buffer)
			for ep, want := range map[*weft.Endpoint]weft.GPUStats{d.A: c.sender, d.B: c.receiver} {
				got := ep.Stats().GPU
				if want.NotDirect != "" && strings.Contains(got.NotDirect, want.NotDirect) {
					want.NotDirect = got.NotDirect
				}
				if got != want {
					r.Errorf("%s to %s: got %+v, want %+v", c.from, c.to, got, want)
				}
			}
		}))
	}
}

func TestGPUBadInputNamesItsCause(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		node, m := r.Open(weft.Config{}), r.Alloc(cuda.OnDevice, 4096)
		second := func(_ *cuda.Memory, err error) error { return err }
		_, total, err := r.Device.Capacity()
		r.OK(err)
		r.Is(second(r.Device.Alloc(cuda.OnDevice, 2*total)), nil, "out of memory")
		r.Is(second(r.Device.Alloc(cuda.Pinned, 1<<50)), nil, "this machine has")
		r.Is(second(r.Device.Alloc(cuda.OnDevice, 0)), nil, "1 or more")
		r.Is(second(r.Device.Alloc(9, 1)), nil, "the kinds are")
		r.Is(second(cuda.Wrap(4096, 8)), nil, "does not know the address")
		r.Is(second(cuda.Wrap(m.Pointer()+4000, 97)), nil, "ends after 96")
		r.Is(second(cuda.Wrap(r.Foreign.Virtual(), 2*gputest.Granule+1)), nil, "not mapped")
		_, err = cuda.Open(99)
		r.Is(err, nil, "no GPU 99")
		r.Is(cuda.Copy(m.Slice(0, 3), m.Slice(8, 12)), nil, "4 bytes", "has 3")
		_, err = r.Device.LoadKernel(r.Ctx, "nonsense", "k")
		r.Is(err, nil, "cuModuleLoadData")
		_, err = r.Device.LoadKernel(r.Ctx, gputest.SlowAdd, "other")
		r.Is(err, nil, `"other"`)

		_, err = node.Register(m.Slice(4, 20), weft.CanAtomic)
		r.Is(err, weft.ErrAccess, "aligned to 8 bytes")
		region, err := node.Register(m.Buffer(), weft.CanWrite)
		r.OK(err)
		_, err = region.WaitUntil(r.Ctx, 4096, weft.Condition{Is: weft.Equal})
		r.Is(err, weft.ErrAccess, "out of bounds")
		if region.Bytes() != nil || m.Bytes() != nil {
			r.Fatal("GPU memory is a slice")
		}
	})
}
