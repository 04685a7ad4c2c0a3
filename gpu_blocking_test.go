package weft_test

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
)

// These tests use a buffer as soon as a blocking call of the driver has returned, as programs
// for CUDA-aware MPI do.

// blockingRig makes such calls behind a slow kernel, so that one which does not wait is sure to be late.
type blockingRig struct {
	*gpuRig
	kernel  libcuda.Kernel
	scratch *block
	round   int
}

func newBlockingRig(g *gpuRig) *blockingRig {
	r := &blockingRig{gpuRig: g, scratch: g.block("device", 1)}
	r.foreign.Do(func() (err error) {
		r.kernel, err = libcuda.LoadKernel(gputest.SlowAdd, "slow_add")
		return err
	})
	return r
}

const legacyStream libcuda.Stream = 0

func (r *blockingRig) delayLegacyStream() {
	at := r.scratch.pointer()
	r.foreign.Do(func() error { return legacyStream.Launch(r.kernel, 1, 1, at, at, 1, 0, uint64(5*time.Millisecond)) })
}

// newContents returns bytes that differ from those of each recent call.
func (r *blockingRig) newContents(size int) []byte {
	r.round++
	return bytes.Repeat([]byte{byte(r.round)}, size)
}

var blockingCalls = []string{"cuMemcpyDtoD_v2", "cuMemcpyHtoD_v2", "cuMemsetD8_v2"}

// write gives b new contents by a blocking call, which may copy them from spare.
func (r *blockingRig) write(call string, b, spare *block) []byte {
	want := r.newContents(b.Len())
	spare.set(want)
	r.delayLegacyStream()
	switch call {
	case "cuMemcpyDtoD_v2":
		r.foreign.Call(call, uintptr(b.pointer()), uintptr(spare.pointer()), uintptr(len(want)))
	case "cuMemcpyHtoD_v2":
		r.foreign.Upload(uintptr(b.pointer()), want)
	default:
		r.foreign.Call(call, uintptr(b.pointer()), uintptr(want[0]), uintptr(len(want)))
	}
	return want
}

// expect waits for the legacy stream, and then requires that b holds want.
func (r *blockingRig) expect(b *block, want []byte, what string) {
	r.Helper()
	r.foreign.Do(legacyStream.Synchronize)
	if !bytes.Equal(b.bytes(), want) {
		r.Errorf("%s: %d bytes are old", what, len(want))
	}
}

// everyAllocator runs test for each kind of memory that the driver knows, with a small and a large size.
func everyAllocator(t *testing.T, test func(r *blockingRig, d duo, kind string, size int)) {
	t.Helper()
	onPaths(t, []string{"shm", "tcp"}, withGPU(func(g *gpuRig) {
		r, d := newBlockingRig(g), g.duo(weft.Config{})
		kinds := []string{"device", "foreign", "pooled", "managed", "pinned", "foreign-pinned"}
		if gputest.Real() {
			kinds = append(kinds, "virtual")
		} else if r.path == "tcp" {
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
func (r *blockingRig) spareFor(size int) *block { return r.block("pooled", size) }

func TestGPUSourceHoldsWhatABlockingCallWrote(t *testing.T) {
	everyAllocator(t, func(r *blockingRig, d duo, kind string, size int) {
		out, in, spare := r.block(kind, size), r.block("device", size), r.spareFor(size)
		_, toIn := r.expose(d.y, in.Buffer, d.a)
		_, fromOut := r.expose(d.x, out.Buffer, d.b)
		for _, call := range blockingCalls {
			want := r.write(call, out, spare)
			r.carry(d, out.Buffer, in.Buffer)
			r.expect(in, want, fmt.Sprintf("a send from %s memory after %s", kind, call))

			want = r.write(call, out, spare)
			r.ok(errors.Join(toIn.Put(r.ctx, 0, out.Buffer), toIn.Flush(r.ctx)))
			r.expect(in, want, fmt.Sprintf("a put from %s memory after %s", kind, call))

			want = r.write(call, out, spare)
			r.ok(fromOut.Get(r.ctx, 0, in.Buffer))
			r.expect(in, want, fmt.Sprintf("a get from %s memory after %s", kind, call))
		}
	})
}

func TestGPUReceiveFollowsABlockingCall(t *testing.T) {
	everyAllocator(t, func(r *blockingRig, d duo, kind string, size int) {
		out, in, spare := r.block("device", size), r.block(kind, size), r.spareFor(size)
		var want []byte
		for _, call := range blockingCalls {
			want = r.newContents(size)
			out.set(want)
			r.write(call, in, spare)
			r.carry(d, out.Buffer, in.Buffer)
			r.expect(in, want, fmt.Sprintf("a receive into %s memory after %s", kind, call))
		}

		// A copy out of the buffer must not see the next message.
		out.set(r.newContents(size))
		r.delayLegacyStream()
		r.foreign.Call("cuMemcpyDtoD_v2", uintptr(spare.pointer()), uintptr(in.pointer()), uintptr(size))
		r.carry(d, out.Buffer, in.Buffer)
		r.expect(spare, want, fmt.Sprintf("a copy out of %s memory before a receive", kind))
	})
}

func TestGPUWrapWaitsForAnEarlierCopy(t *testing.T) {
	onGPU(t, func(g *gpuRig) {
		const size = 100 << 10
		r, d := newBlockingRig(g), g.duo(weft.Config{})
		in := r.block("device", size)
		for _, alloc := range []func(int) uintptr{r.foreign.Alloc, r.foreign.Pooled} {
			address, want := alloc(size), r.newContents(size)
			r.foreign.Call("cuCtxSetFlags", 0) // It is as if Weft had not opened the GPU yet.
			r.delayLegacyStream()
			r.foreign.Call("cuMemsetD8_v2", address, uintptr(want[0]), size)
			r.carry(d, r.wrap(address, size, cuda.OnDevice).Buffer(), in.Buffer)
			r.expect(in, want, "a send of memory that was written before Wrap")
			r.foreign.Free(address)
		}
	})
}

func TestGPUWrapRefusesMemoryOfAnotherContext(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		r.foreign.InSecondContext(100, func(address uintptr) {
			_, err := cuda.Wrap(address, 100)
			r.is(err, nil, "primary context")
		})
	})
}

func TestGPUTransfersPassAParkedLegacyStream(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		const size = 100 << 10
		d, in, address := r.duo(weft.Config{}), r.block("device", size), r.foreign.Pooled(size)
		defer r.foreign.Free(address)
		r.foreign.Upload(address, payload(1, size))
		s, err := r.gpu.WrapStream(0)
		r.ok(err)
		r.ok(s.Enqueue(r.ctx, cuda.Recv(d.b, anyTag, in.Buffer, nil)))
		r.ok(d.a.Send(r.ctx, 1, r.wrap(address, size, cuda.OnDevice).Buffer()))
		r.ok(errors.Join(s.Sync(r.ctx), s.Close()))
		in.holds(payload(1, size), "the message")
	})
}
