package gpu_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestMain(m *testing.M) { rig.Main(m, gputest.Install) }

// These tests deadlock a parked stream in the ways that Weft cannot prevent.

func onParkedStreams(t *testing.T, test func(*rig.Streams)) {
	t.Helper()
	gputest.Need(t)
	device, err := gpu.Open(0)
	if err != nil {
		t.Fatal(err)
	}
	defer device.SetStallLimit(device.SetStallLimit(time.Second))
	rig.OnStreams(t, rig.StreamSorts[2:], test)
}

// freeElsewhere has another library wait for the whole GPU.
func freeElsewhere(r *rig.Streams, address uintptr) <-chan error {
	freed := rig.Async(func() error { r.Foreign.Free(address); return nil })
	time.Sleep(5 * rig.Moment)
	return freed
}

func TestGPUWeftsOwnCallsKeepClearOfAParkedStream(t *testing.T) {
	onParkedStreams(t, func(r *rig.Streams) {
		const size = 64 << 20 // That is enough to show in a GPU's free memory.
		d, s, in, ours := r.Duo(weft.Config{}), r.Stream(), r.Block("device", 100), r.Alloc(cuda.OnDevice, size)
		before := r.FreeMemory()
		r.OK(errors.Join(s.Enqueue(r.Ctx, cuda.Recv(d.B, rig.AnyTag, in.Buffer, nil)), ours.Free()))
		_, err := r.Device.LoadKernel(r.Soon(), gputest.SlowAdd, "slow_add")
		r.Is(err, context.DeadlineExceeded, "parked")
		for range 50 {
			r.Foreign.Stream() // as another library might
		}
		time.Sleep(1500 * time.Millisecond) // a long wait for a peer is no stall
		r.Send(d.A, 1, 0, 100)
		r.OK(s.Sync(r.Ctx))
		r.Eventually("the memory is freed", func() bool { return r.FreeMemory() > before+size/2 })
	})
}

func TestGPUDeadlockWithAFreeEnds(t *testing.T) {
	onParkedStreams(t, func(r *rig.Streams) {
		// This node goes on making calls, to see whether what it shares is freed.
		r.Carry(r.Duo(weft.Config{}), r.Block("device", rig.Large).Buffer, r.Block("device", rig.Large).Buffer)

		d, s, other, in := r.Duo(weft.Config{}), r.Stream(), r.Stream(), r.Block("device", 100)
		recv, theirs := cuda.Recv(d.B, rig.AnyTag, in.Buffer, nil), [2]uintptr{r.Foreign.Alloc(8), r.Foreign.Alloc(8)}
		r.OK(s.Enqueue(r.Ctx, recv))
		freed := freeElsewhere(r, theirs[0])
		r.Send(d.A, 1, 0, 100)
		r.OK(<-freed)
		r.Is(s.Sync(r.Ctx), gpu.ErrStalled)

		r.OK(s.Enqueue(r.Ctx, recv))
		r.Send(d.A, 1, 1, 100)
		r.OK(s.Sync(r.Ctx))
		in.Holds(rig.Payload(1, 100), "the next message")

		// Now it is another stream that cannot be given its work.
		r.OK(s.Enqueue(r.Ctx, recv))
		freed = freeElsewhere(r, theirs[1])
		r.OK(errors.Join(other.Enqueue(r.Ctx, cuda.Send(d.B, 1, in.Buffer)), <-freed))
		r.Is(s.Close(), gpu.ErrStalled)
	})
}

func TestGPUStreamThatIsReleasedEarlySendsNoLaterContents(t *testing.T) {
	onParkedStreams(t, func(r *rig.Streams) {
		const size = 100 << 10
		for _, kind := range []string{"pinned", "device"} {
			d, s, out, small := r.Duo(weft.Config{}), r.Stream(), r.Block(kind, size), r.Block("device", 8)
			theirs := r.Foreign.Alloc(8)
			r.OK(errors.Join(s.Enqueue(r.Ctx, cuda.Send(d.A, 1, out.Set(rig.Payload(1, size)))), s.Add(out, out, 1, 0)))
			_, err := d.B.Probe(r.Ctx, rig.AnyTag)
			r.OK(errors.Join(err, d.A.StartRecv(new(weft.Request), rig.AnyTag, small.Buffer)))
			freed := freeElsewhere(r, theirs)
			r.Send(d.B, 2, 0, 8) // its upload is stuck, with the sender's endpoint locked
			time.Sleep(rig.Moment)
			rx := r.StartRecv(d.B, rig.AnyTag, size)
			r.OK(<-freed)
			r.Is(s.Sync(r.Ctx), gpu.ErrStalled)
			r.Fails(&rx.Request, weft.ErrInterrupted)
		}
	})
}

func TestGPUDeadlockWithStreamsOpenedLaterEnds(t *testing.T) {
	onParkedStreams(t, func(r *rig.Streams) {
		d, parked, b := r.Duo(weft.Config{}), r.Stream(), r.Block("device", 8)
		r.OK(parked.Enqueue(r.Ctx, cuda.Recv(d.A, rig.AnyTag, b.Buffer, nil)))
		r.Sort = "own"
		streams := make([]*rig.Stream, 32)
		for i := range streams {
			streams[i] = r.Stream()
		}
		for _, s := range streams {
			r.OK(s.Add(b, b, 0, 20*time.Millisecond))
		}
		for _, s := range streams {
			r.OK(s.Sync(r.Ctx))
		}
		r.Send(d.B, 1, 0, 8)
		if err := parked.Sync(r.Ctx); err == nil && gputest.Real() {
			r.Skip("the driver put no stream behind the parked one")
		} else {
			r.Is(err, gpu.ErrStalled, "hardware queue")
		}
	})
}

func TestGPUStallFailsAllThatWasEnqueued(t *testing.T) {
	onParkedStreams(t, func(r *rig.Streams) {
		d, s, in, pinned := r.Duo(weft.Config{}), r.Stream(), r.Block("device", 100), r.Block("pinned", 100)
		region, err := d.Y.Allocate(4096, weft.CanWrite|weft.CanAtomic)
		_, mapped := r.Attached(region, err, d.A)
		theirs := r.Foreign.Alloc(8)
		r.OK(s.Enqueue(r.Ctx, cuda.Recv(d.A, rig.AnyTag, in.Buffer, nil)))
		first := rig.Async(func() error { return s.Sync(r.Ctx) })
		time.Sleep(5 * rig.Moment)
		r.OK(s.Enqueue(r.Ctx, cuda.PutSignal(mapped, 8, pinned.Buffer, weft.Signal{Value: 1})))
		r.OK(s.Add(pinned, pinned, 1, 0))
		freed := freeElsewhere(r, theirs)
		r.Send(d.B, 1, 0, 100)
		r.OK(<-freed)
		r.Is(<-first, gpu.ErrStalled)
		r.Is(s.Sync(r.Ctx), gpu.ErrStalled)
		if region.Bytes()[0] != 0 {
			r.Fatal("the put was made after the stream had gone on")
		}
	})
}

func TestGPUStreamThatIsReleasedEarlyPutsNoLaterContentsThroughAMapping(t *testing.T) {
	onParkedStreams(t, func(r *rig.Streams) {
		d, s, small, out := r.Duo(weft.Config{}), r.Stream(), r.Block("device", 8), r.Block("pinned", 100)
		region, err := d.Y.Allocate(4096, weft.CanWrite|weft.CanAtomic)
		_, mapped := r.Attached(region, err, d.A)
		theirs := r.Foreign.Alloc(8)
		r.OK(d.A.StartRecv(new(weft.Request), rig.AnyTag, small.Buffer))
		r.OK(s.Add(out, out, 0, 20*rig.Moment)) // The put begins when its endpoint's lock is stuck.
		r.OK(s.Enqueue(r.Ctx, cuda.PutSignal(mapped, 8, out.Buffer, weft.Signal{Value: 1})))
		r.OK(s.Add(out, out, 1, 0))
		freed := freeElsewhere(r, theirs)
		r.Send(d.B, 1, 0, 8) // Its upload holds that lock until the stream is released.
		r.OK(<-freed)
		err = s.Sync(r.Ctx)
		signal, first := region.Bytes()[0], region.Bytes()[8]
		if first == rig.Poison+1 || signal != 0 && first != rig.Poison {
			r.Fatalf("the region has the signal %d and the byte %#x, and the stream the error %v", signal, first, err)
		}
	})
}

func TestGPUDeadlockOnAnotherGPUEnds(t *testing.T) {
	if gputest.Real() {
		t.Skip("only the simulated driver has a peer matrix")
	}
	gputest.InOwnProcess(t, "WEFT_TEST_PEERS=ww,ww", func() {
		onParkedStreams(t, func(r *rig.Streams) {
			other, err := cuda.Open(1)
			r.OK(err)
			out := (&rig.GPU{Rig: r.Rig, Device: other}).Block("device", 100)
			d, s, in, theirs := r.Duo(weft.Config{}), r.Stream(), r.Block("pinned", 100), r.Foreign.Alloc(8)
			r.OK(s.Enqueue(r.Ctx, cuda.Recv(d.B, rig.AnyTag, in.Buffer, nil)))
			freed := freeElsewhere(r, theirs)
			r.OK(errors.Join(d.A.Send(r.Ctx, 1, out.Buffer), <-freed))
			r.Is(s.Sync(r.Ctx), gpu.ErrStalled)
		})
	})
}
