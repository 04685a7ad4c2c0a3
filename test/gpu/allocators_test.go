package gpu

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/wire"
)

// These tests send memory that CUDA IPC cannot export.

// The repeater answers each message with one payload, from one allocation on GPU 0.
var repeaterRole = rig.PeerRole("gpu-repeater", func(ctx context.Context, ep *weft.Endpoint) error {
	m, err := allocOnGPU(pairSize)
	if err == nil {
		err = cuda.Copy(m.Buffer(), weft.Bytes(rig.Payload(1, pairSize)))
	}
	for err == nil {
		_, err = ep.RecvMatch(ctx, rig.AnyTag, weft.Buffer{})
		if err == nil {
			err = ep.Send(ctx, 1, m.Buffer())
		}
	}
	return endOfRole(err)
})

// The mirror receives each message of up to mirrorSize bytes into its GPU, and sends it back from there.
var mirrorRole = rig.PeerRole("gpu-mirror", func(ctx context.Context, ep *weft.Endpoint) error {
	m, err := allocOnGPU(mirrorSize)
	for err == nil {
		var st weft.Status
		st, err = ep.RecvMatch(ctx, rig.AnyTag, m.Buffer())
		if err == nil {
			err = ep.Send(ctx, st.Tag, m.Slice(0, st.Len))
		}
	}
	return endOfRole(err)
})

// mirrorSize is more than a connection's bounce buffers hold.
const mirrorSize = 9*mem.BounceSize + 1001

func allocOnGPU(size int) (*cuda.Memory, error) {
	device, err := cuda.Open(0)
	if err != nil {
		return nil, err
	}
	return device.Alloc(cuda.OnDevice, size)
}

// endOfRole drops the error with which tests end a role.
func endOfRole(err error) error {
	if errors.Is(err, weft.ErrPeerLost) {
		return nil
	}
	return err
}

// mirrors requires that out, which is given new contents, comes back from a mirror.
func mirrors(r *rig.GPU, ep *weft.Endpoint, out weft.Buffer, id int) {
	r.Helper()
	want, got := rig.Payload(id, out.Len()), make([]byte, out.Len())
	r.OK(errors.Join(cuda.Copy(out, weft.Bytes(want)), ep.Send(r.Ctx, 1, out)))
	_, err := ep.Recv(r.Ctx, 1, weft.Bytes(got))
	r.OK(err)
	if !bytes.Equal(got, want) {
		r.Fatalf("message %d, of %d bytes, has come back with others", id, len(want))
	}
}

// withNoBounceBuffers waits until those of earlier tests have been freed, and returns the GPU.
func withNoBounceBuffers(r *rig.GPU) *gpu.Device {
	r.Helper()
	device, err := gpu.Open(0)
	r.OK(err)
	r.Eventually("the bounce buffers are freed", func() bool { return device.BounceBytes() == 0 })
	return device
}

// steadyFreeMemory returns the GPU's free memory, once all that earlier tests have freed is in it.
func steadyFreeMemory(r *rig.GPU) int {
	r.Helper()
	device := withNoBounceBuffers(r)
	r.Eventually("the driver has all memory that was freed", func() bool { return !device.Freeing() })
	return r.FreeMemory()
}

func TestGPUEveryAllocatorReachesAnotherProcessDirectly(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		for kind, wantBounce := range map[string]int{"pooled": mem.BounceSize, "virtual": mem.BounceSize, "segments": 0} {
			device := withNoBounceBuffers(r)
			ep, _ := r.Spawn(mirrorRole)
			out := r.Block(kind, rig.Large)
			mirrors(r, ep, out.Buffer, 1)
			mirrors(r, ep, out.Slice(7, rig.Eager+8), 2)
			if got := ep.Stats().GPU; got != (weft.GPUStats{Direct: 2}) || device.BounceBytes() != wantBounce {
				r.Errorf("%s memory went as %+v, with %d bytes of bounce buffers", kind, got, device.BounceBytes())
			}
			ep.Abort()
		}
		withNoBounceBuffers(r)
	})
}

func TestGPUMessageLongerThanAllBounceBuffers(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		if !gputest.Real() {
			r.Skip("it takes the simulated driver long, and the protocol's simulation has small bounce buffers")
		}
		device := withNoBounceBuffers(r)
		ep, _ := r.Spawn(mirrorRole)
		address := r.Foreign.Pooled(mirrorSize)
		defer r.Foreign.Free(address)
		mirrors(r, ep, r.Wrap(address, mirrorSize, cuda.OnDevice).Buffer(), 1)
		if got := ep.Stats().GPU; got != (weft.GPUStats{Direct: 1}) || device.BounceBytes() >= mirrorSize {
			r.Errorf("it went as %+v, with %d bytes of bounce buffers", got, device.BounceBytes())
		}
	})
}

func TestGPUMessagesShareABounceBuffer(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		const count, size = 40, rig.Eager + 13
		d, want := r.Duo(weft.Config{}), rig.Payload(1, count*size)
		out, in := r.Block("pooled", len(want)), r.Block("device", len(want))
		out.Set(want)
		var requests []*weft.Request
		for at := 0; at < len(want); at += size {
			send, recv := new(weft.Request), new(weft.Request)
			r.OK(d.B.StartRecv(recv, rig.AnyTag, in.Slice(at, at+size)))
			r.OK(d.A.StartSend(send, 1, out.Slice(at, at+size)))
			requests = append(requests, send, recv)
		}
		r.Wait(requests...)
		in.Holds(want, "the messages")
		if got := d.A.Stats().GPU; got != (weft.GPUStats{Direct: count}) {
			r.Errorf("they went as %+v", got)
		}
	})
}

func TestGPUBatchMixesAllocators(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		for last, want := range map[string]weft.GPUStats{"device": {Direct: 1}, "plain": {Direct: 1, Staged: 1}} {
			kinds := []string{"device", "segments", "pooled", "pinned", "virtual", last}
			contents := rig.Payload(1, len(kinds)*pairSize)
			d, target := r.Duo(weft.Config{}), r.Block("device", len(contents))
			_, remote := r.Expose(d.Y, target.Buffer, d.A)
			var blocks []weft.Block
			for i, kind := range kinds {
				buf := r.Block(kind, pairSize).Set(contents[i*pairSize:][:pairSize])
				blocks = append(blocks, weft.Block{Offset: i * pairSize, Buffer: buf})
			}
			r.OK(errors.Join(remote.PutBatch(r.Ctx, blocks), remote.Flush(r.Ctx)))
			target.Holds(contents, "the batch")
			if got := d.A.Stats().GPU; got.Direct != want.Direct || got.Staged != want.Staged {
				r.Errorf("a batch that ends in %s memory went as %+v", last, got)
			}
		}
	})
}

func TestGPUIsStagedWhenOthersHoldAllBounceBuffers(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		device := withNoBounceBuffers(r)
		for device.BounceBytes() < 1<<30 {
			_, free, err := device.NewBounceBuffer(false)
			r.OK(err)
			defer free()
		}
		got := moveEveryWay(r, r.Block("pooled", pairSize), r.Block("device", pairSize), "a pool's memory")
		wantWay(r, got, "other endpoints hold all 1024 MiB")
	})
}

// A caching allocator unmaps a segment, and later maps other memory at its address.
func TestGPUSegmentThatIsMappedAnewIsSharedAnew(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		device := withNoBounceBuffers(r)
		ep, _ := r.Spawn(mirrorRole)
		address := r.Foreign.Reserve(2 * gputest.Granule)
		defer r.Foreign.Map(address, gputest.Granule, true)()
		for round := range 4 {
			unmap := r.Foreign.Map(address+gputest.Granule, gputest.Granule, true)
			mirrors(r, ep, r.Wrap(address+gputest.Granule-1000, pairSize, cuda.OnDevice).Buffer(), round)
			unmap()
		}
		if got := ep.Stats().GPU; got != (weft.GPUStats{Direct: 4}) || device.BounceBytes() != 0 {
			r.Errorf("they went as %+v, with %d bytes of bounce buffers", got, device.BounceBytes())
		}
	})
}

func TestGPUSegmentComesBackWhenItsOwnerUnmapsIt(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		if !gputest.Real() {
			r.Skip("the simulated driver does not count physical memory")
		}
		ep, _ := r.Spawn(mirrorRole)
		mirrors(r, ep, r.Block("device", pairSize).Buffer, 0)
		baseline, address := steadyFreeMemory(r), r.Foreign.Reserve(giverSize)
		unmap := r.Foreign.Map(address, giverSize, true)
		mirrors(r, ep, r.Wrap(address, pairSize, cuda.OnDevice).Buffer(), 1)
		unmap()
		r.Eventually("the memory comes back", func() bool { return r.FreeMemory() > baseline-giverSize/2 })
	})
}

func TestGPUMoreSegmentsThanSlots(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		const count = wire.MaxShares + 10
		ep, _ := r.Spawn(mirrorRole)
		size := count * gputest.Granule
		m := r.Wrap(r.Foreign.Segments(size, gputest.Granule, true), size, cuda.OnDevice)
		for i := range count {
			mirrors(r, ep, m.Slice(i*gputest.Granule, i*gputest.Granule+rig.Eager+1), i)
		}
		if got := ep.Stats().GPU; got != (weft.GPUStats{Direct: count}) {
			r.Errorf("they went as %+v", got)
		}
	})
}

// Only when it is offered does a message turn out to have no slot, and by then others have been prepared.
func TestGPULaterMessagesLeaveBounceBuffersForAnEarlierOne(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		const small, large = rig.Eager + 1, mem.BounceSize / 2
		for device := withNoBounceBuffers(r); device.BounceBytes() < 512<<20; { // Now an endpoint gets only one.
			_, free, err := device.NewBounceBuffer(false)
			r.OK(err)
			defer free()
		}
		d, in := r.Duo(weft.Config{}), r.Alloc(cuda.OnDevice, large)
		pooled := r.Foreign.Pooled(large)
		defer r.Foreign.Free(pooled)
		out := r.Wrap(pooled, large, cuda.OnDevice).Buffer()
		r.Carry(d, out, in.Buffer())

		const size = wire.MaxShares * gputest.Granule
		segments := r.Wrap(r.Foreign.Segments(size, gputest.Granule, true), size, cuda.OnDevice)
		for at := 0; at < size; at += gputest.Granule {
			r.Carry(d, segments.Slice(at, at+small), in.Buffer())
		}
		unshared := r.Block("segments", small).Buffer
		var requests []*weft.Request
		for _, buf := range []weft.Buffer{out, unshared, out} {
			send, recv := new(weft.Request), new(weft.Request)
			r.OK(errors.Join(d.B.StartRecv(recv, rig.AnyTag, in.Buffer()), d.A.StartSend(send, 1, buf)))
			requests = append(requests, send, recv)
		}
		r.Wait(requests...)
		if got := d.A.Stats().GPU; got.Staged != 0 {
			r.Errorf("they went as %+v", got)
		}
	})
}

func TestGPUSegmentThatIsUnmappedAfterWrapFailsItsOperations(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		const size = 3 * gputest.Granule
		for _, shareable := range []bool{false, true} {
			address := r.Foreign.Reserve(size)
			r.Cleanup(r.Foreign.Map(address, gputest.Granule, shareable))
			r.Cleanup(r.Foreign.Map(address+2*gputest.Granule, gputest.Granule, shareable))
			unmap := r.Foreign.Map(address+gputest.Granule, gputest.Granule, shareable)
			holed, whole := r.Wrap(address, size, cuda.OnDevice), r.Block("device", size)
			unmap()
			r.Is(cuda.Copy(whole.Buffer, holed.Buffer()), mem.ErrFreed)
			r.Is(cuda.Copy(holed.Buffer(), whole.Buffer), mem.ErrFreed)
			for _, cfg := range []weft.Config{{}, {StageGPU: true}} {
				d, recv := r.Duo(cfg), new(weft.Request)
				r.OK(d.B.StartRecv(recv, rig.AnyTag, whole.Buffer))
				r.Is(d.A.Send(r.Ctx, 1, holed.Buffer()), mem.ErrFreed)

				d, send := r.Duo(cfg), new(weft.Request)
				r.OK(d.A.StartSend(send, 1, whole.Buffer))
				_, err := d.B.Recv(r.Ctx, 1, holed.Buffer())
				r.Is(err, mem.ErrFreed)

				want := rig.Payload(1, pairSize)
				r.Carry(d, whole.Set(want), holed.Slice(0, pairSize))
				in := r.Block("device", pairSize)
				r.Carry(d, holed.Slice(0, pairSize), in.Buffer)
				in.Holds(want, "a message from before the hole")
			}
		}
	})
}

func TestGPUWordInASegmentThatIsUnmappedFailsItsOperations(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		const hole = gputest.Granule
		address := r.Foreign.Reserve(2 * hole)
		r.Cleanup(r.Foreign.Map(address, hole, false))
		unmap := r.Foreign.Map(address+hole, hole, false)
		region, err := r.Open(weft.Config{}).Register(r.Wrap(address, 2*hole, cuda.OnDevice).Buffer(), rig.AllRights)
		r.OK(err)
		defer region.Close()
		unmap()
		add := weft.Atomic{Op: weft.AtomicAdd, Value: 1}
		_, err = region.Atomic(hole, add)
		r.Is(err, mem.ErrFreed)
		_, err = region.WaitUntil(r.Ctx, hole, weft.Condition{Is: weft.NotEqual})
		r.Is(err, mem.ErrFreed)
		_, err = region.Atomic(0, add)
		r.OK(err)
	})
}

func TestGPUStreamsReceiveFromEveryAllocatorDirectly(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts, func(r *rig.Streams) {
		s := r.Stream()
		for id, kind := range deviceKinds {
			d, want := r.Duo(weft.Config{}), rig.Payload(id, pairSize)
			out, in := r.Block(kind, pairSize), r.Block("device", pairSize)
			r.OK(s.Enqueue(r.Ctx, cuda.Recv(d.B, rig.AnyTag, in.Buffer, nil), cuda.Send(d.A, 1, out.Set(want))))
			r.OK(s.Sync(r.Ctx))
			in.Holds(want, fmt.Sprint("a message from ", kind, " memory"))
			if got := d.B.Stats().GPU; got != (weft.GPUStats{Direct: 1}) {
				r.Errorf("%s memory went as %+v", kind, got)
			}
		}
	})
}
