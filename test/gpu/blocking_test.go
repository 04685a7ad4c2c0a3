package gpu

import (
	"bytes"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// These tests use a buffer as soon as a blocking call of the driver has returned, as programs
// for CUDA-aware MPI do.

// blockingRig makes such calls behind a slow kernel, so that one which does not wait is sure to be late.
type blockingRig struct {
	*rig.GPU
	kernel  libcuda.Kernel
	scratch *rig.Block
	round   int
}

func newBlockingRig(g *rig.GPU) *blockingRig {
	r := &blockingRig{GPU: g, scratch: g.Block("device", 1)}
	r.Foreign.Do(func() (err error) {
		r.kernel, err = libcuda.LoadKernel(gputest.SlowAdd, "slow_add")
		return err
	})
	return r
}

const legacyStream libcuda.Stream = 0

func (r *blockingRig) delayLegacyStream() {
	at := r.scratch.Pointer()
	r.Foreign.Do(func() error { return legacyStream.Launch(r.kernel, 1, 1, at, at, 1, 0, uint64(5*time.Millisecond)) })
}

// newContents returns bytes that differ from those of each recent call.
func (r *blockingRig) newContents(size int) []byte {
	r.round++
	return bytes.Repeat([]byte{byte(r.round)}, size)
}

var blockingCalls = []string{"cuMemcpyDtoD_v2", "cuMemcpyHtoD_v2", "cuMemsetD8_v2"}

// write gives b new contents by a blocking call, which may copy them from spare.
func (r *blockingRig) write(call string, b, spare *rig.Block) []byte {
	want := r.newContents(b.Len())
	spare.Set(want)
	r.delayLegacyStream()
	switch call {
	case "cuMemcpyDtoD_v2":
		r.Foreign.Call(call, uintptr(b.Pointer()), uintptr(spare.Pointer()), uintptr(len(want)))
	case "cuMemcpyHtoD_v2":
		r.Foreign.Upload(uintptr(b.Pointer()), want)
	default:
		r.Foreign.Call(call, uintptr(b.Pointer()), uintptr(want[0]), uintptr(len(want)))
	}
	return want
}

// expect waits for the legacy stream, and then requires that b holds want.
func (r *blockingRig) expect(b *rig.Block, want []byte, what string) {
	r.Helper()
	r.Foreign.Do(legacyStream.Synchronize)
	if !bytes.Equal(b.Bytes(), want) {
		r.Errorf("%s: %d bytes are old", what, len(want))
	}
}

// everyAllocator runs test for each kind of memory that the driver knows, with a small and a large size.
func everyAllocator(t *testing.T, test func(r *blockingRig, d rig.Duo, kind string, size int)) {
	t.Helper()
	rig.OnPaths(t, []string{"shm", "tcp"}, rig.WithGPU(func(g *rig.GPU) {
		r, d := newBlockingRig(g), g.Duo(weft.Config{})
		kinds := []string{"device", "foreign", "pooled", "managed", "pinned", "foreign-pinned", "virtual", "segments"}
		if !gputest.Real() && r.Path == "tcp" {
			kinds = kinds[:1]
		}
		for _, kind := range kinds {
			test(r, d, kind, 100)
			test(r, d, kind, 100<<10)
		}
	}))
}

// spareFor returns the other side of a copy within the GPU. It is of a pool, which cannot
// make the copy wait by an attribute of its own.
func (r *blockingRig) spareFor(size int) *rig.Block { return r.Block("pooled", size) }

func TestGPUSourceHoldsWhatABlockingCallWrote(t *testing.T) {
	everyAllocator(t, func(r *blockingRig, d rig.Duo, kind string, size int) {
		out, in, spare := r.Block(kind, size), r.Block("device", size), r.spareFor(size)
		_, toIn := r.Expose(d.Y, in.Buffer, d.A)
		_, fromOut := r.Expose(d.X, out.Buffer, d.B)
		for _, call := range blockingCalls {
			want := r.write(call, out, spare)
			r.Carry(d, out.Buffer, in.Buffer)
			r.expect(in, want, fmt.Sprintf("a send from %s memory after %s", kind, call))

			want = r.write(call, out, spare)
			r.OK(errors.Join(toIn.Put(r.Ctx, 0, out.Buffer), toIn.Flush(r.Ctx)))
			r.expect(in, want, fmt.Sprintf("a put from %s memory after %s", kind, call))

			want = r.write(call, out, spare)
			r.OK(fromOut.Get(r.Ctx, 0, in.Buffer))
			r.expect(in, want, fmt.Sprintf("a get from %s memory after %s", kind, call))
		}
	})
}

func TestGPUReceiveFollowsABlockingCall(t *testing.T) {
	everyAllocator(t, func(r *blockingRig, d rig.Duo, kind string, size int) {
		out, in, spare := r.Block("device", size), r.Block(kind, size), r.spareFor(size)
		var want []byte
		for _, call := range blockingCalls {
			want = r.newContents(size)
			out.Set(want)
			r.write(call, in, spare)
			r.Carry(d, out.Buffer, in.Buffer)
			r.expect(in, want, fmt.Sprintf("a receive into %s memory after %s", kind, call))
		}

		// A copy out of the buffer must not see the next message.
		out.Set(r.newContents(size))
		r.delayLegacyStream()
		r.Foreign.Call("cuMemcpyDtoD_v2", uintptr(spare.Pointer()), uintptr(in.Pointer()), uintptr(size))
		r.Carry(d, out.Buffer, in.Buffer)
		r.expect(spare, want, fmt.Sprintf("a copy out of %s memory before a receive", kind))
	})
}

func TestGPUWrapWaitsForAnEarlierCopy(t *testing.T) {
	rig.OnGPU(t, func(g *rig.GPU) {
		const size = 100 << 10
		r, d := newBlockingRig(g), g.Duo(weft.Config{})
		in := r.Block("device", size)
		for _, alloc := range []func(int) uintptr{r.Foreign.Alloc, r.Foreign.Pooled} {
			address, want := alloc(size), r.newContents(size)
			r.Foreign.Call("cuCtxSetFlags", 0) // It is as if Weft had not opened the GPU yet.
			r.delayLegacyStream()
			r.Foreign.Call("cuMemsetD8_v2", address, uintptr(want[0]), size)
			r.Carry(d, r.Wrap(address, size, cuda.OnDevice).Buffer(), in.Buffer)
			r.expect(in, want, "a send of memory that was written before Wrap")
			r.Foreign.Free(address)
		}
	})
}

func TestGPUWrapRefusesMemoryOfAnotherContext(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		r.Foreign.InSecondContext(100, func(address uintptr) {
			_, err := cuda.Wrap(address, 100)
			r.Is(err, nil, "primary context")
		})
	})
}

func TestGPUTransfersPassAParkedLegacyStream(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		const size = 100 << 10
		d, in, address := r.Duo(weft.Config{}), r.Block("device", size), r.Foreign.Pooled(size)
		defer r.Foreign.Free(address)
		r.Foreign.Upload(address, rig.Payload(1, size))
		s, err := r.Device.WrapStream(0)
		r.OK(err)
		r.OK(s.Enqueue(r.Ctx, cuda.Recv(d.B, rig.AnyTag, in.Buffer, nil)))
		r.OK(d.A.Send(r.Ctx, 1, r.Wrap(address, size, cuda.OnDevice).Buffer()))
		r.OK(errors.Join(s.Sync(r.Ctx), s.Close()))
		in.Holds(rig.Payload(1, size), "the message")
	})
}
