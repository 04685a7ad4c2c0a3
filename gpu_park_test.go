package weft_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/testing/gputest"
)

// These tests deadlock a parked stream in the ways that Weft cannot prevent.

func onParkedStreams(t *testing.T, test func(*streamRig)) {
	t.Helper()
	gputest.Need(t)
	device, err := gpu.Open(0)
	if err != nil {
		t.Fatal(err)
	}
	defer device.SetStallLimit(device.SetStallLimit(time.Second))
	onStreams(t, everySort[2:], test)
}

// freeElsewhere has another library wait for the whole GPU.
func (r *streamRig) freeElsewhere(address uintptr) <-chan error {
	freed := async(func() error { r.foreign.Free(address); return nil })
	time.Sleep(5 * moment)
	return freed
}

func TestGPUWeftsOwnCallsKeepClearOfAParkedStream(t *testing.T) {
	onParkedStreams(t, func(r *streamRig) {
		d, s, in, ours := r.duo(weft.Config{}), r.stream(), r.block("device", 100), r.alloc(cuda.OnDevice, giverSize)
		before := r.free()
		r.ok(errors.Join(s.Enqueue(r.ctx, cuda.Recv(d.b, anyTag, in.Buffer, nil)), ours.Free()))
		_, err := r.gpu.LoadKernel(r.soon(), gputest.SlowAdd, "slow_add")
		r.is(err, context.DeadlineExceeded, "parked")
		for range 50 {
			r.foreign.Stream() // as that many connections would
		}
		time.Sleep(1500 * time.Millisecond) // a long wait for a peer is no stall
		r.send(d.a, 1, 0, 100)
		r.ok(s.Sync(r.ctx))
		r.eventually("the memory is freed", func() bool { return r.free() > before+giverSize/2 })
	})
}

func TestGPUDeadlockWithAFreeEnds(t *testing.T) {
	onParkedStreams(t, func(r *streamRig) {
		// This node goes on making calls, to see whether what it shares is freed.
		r.carry(r.duo(weft.Config{}), r.block("device", large).Buffer, r.block("device", large).Buffer)

		d, s, other, in := r.duo(weft.Config{}), r.stream(), r.stream(), r.block("device", 100)
		recv, theirs := cuda.Recv(d.b, anyTag, in.Buffer, nil), [2]uintptr{r.foreign.Alloc(8), r.foreign.Alloc(8)}
		r.ok(s.Enqueue(r.ctx, recv))
		freed := r.freeElsewhere(theirs[0])
		r.send(d.a, 1, 0, 100)
		r.ok(<-freed)
		r.is(s.Sync(r.ctx), gpu.ErrStalled)

		r.ok(s.Enqueue(r.ctx, recv))
		r.send(d.a, 1, 1, 100)
		r.ok(s.Sync(r.ctx))
		in.holds(payload(1, 100), "the next message")

		// Now it is another stream that cannot be given its work.
		r.ok(s.Enqueue(r.ctx, recv))
		freed = r.freeElsewhere(theirs[1])
		r.ok(errors.Join(other.Enqueue(r.ctx, cuda.Send(d.b, 1, in.Buffer)), <-freed))
		r.is(s.Close(), gpu.ErrStalled)
	})
}

func TestGPUStreamThatIsReleasedEarlySendsNoLaterContents(t *testing.T) {
	onParkedStreams(t, func(r *streamRig) {
		const size = 100 << 10
		for _, kind := range []string{"pinned", "device"} {
			d, s, out, small := r.duo(weft.Config{}), r.stream(), r.block(kind, size), r.block("device", 8)
			theirs := r.foreign.Alloc(8)
			r.ok(errors.Join(s.Enqueue(r.ctx, cuda.Send(d.a, 1, out.set(payload(1, size)))), s.add(out, out, 1, 0)))
			_, err := d.b.Probe(r.ctx, anyTag)
			r.ok(errors.Join(err, d.a.StartRecv(new(weft.Request), anyTag, small.Buffer)))
			freed := r.freeElsewhere(theirs)
			r.send(d.b, 2, 0, 8) // its upload is stuck, with the sender's node locked
			time.Sleep(moment)
			rx := r.startRecv(d.b, anyTag, size)
			r.ok(<-freed)
			r.is(s.Sync(r.ctx), gpu.ErrStalled)
			r.fails(&rx.Request, weft.ErrInterrupted)
		}
	})
}

func TestGPUDeadlockWithStreamsOpenedLaterEnds(t *testing.T) {
	onParkedStreams(t, func(r *streamRig) {
		d, parked, b := r.duo(weft.Config{}), r.stream(), r.block("device", 8)
		r.ok(parked.Enqueue(r.ctx, cuda.Recv(d.a, anyTag, b.Buffer, nil)))
		r.sort = "own"
		streams := make([]*stream, 32)
		for i := range streams {
			streams[i] = r.stream()
		}
		for _, s := range streams {
			r.ok(s.add(b, b, 0, 20*time.Millisecond))
		}
		for _, s := range streams {
			r.ok(s.Sync(r.ctx))
		}
		r.send(d.b, 1, 0, 8)
		if err := parked.Sync(r.ctx); err == nil && gputest.Real() {
			r.Skip("the driver put no stream behind the parked one")
		} else {
			r.is(err, gpu.ErrStalled, "hardware queue")
		}
	})
}

func TestGPUStallFailsAllThatWasEnqueued(t *testing.T) {
	onParkedStreams(t, func(r *streamRig) {
		d, s, in, pinned := r.duo(weft.Config{}), r.stream(), r.block("device", 100), r.block("pinned", 100)
		region, err := d.y.Allocate(4096, weft.CanWrite|weft.CanAtomic)
		_, mapped := r.attached(region, err, d.a)
		theirs := r.foreign.Alloc(8)
		r.ok(s.Enqueue(r.ctx, cuda.Recv(d.a, anyTag, in.Buffer, nil)))
		first := async(func() error { return s.Sync(r.ctx) })
		time.Sleep(5 * moment)
		r.ok(errors.Join(s.Enqueue(r.ctx, cuda.PutSignal(mapped, 8, pinned.Buffer, weft.Signal{Value: 1})), s.add(pinned, pinned, 1, 0)))
		freed := r.freeElsewhere(theirs)
		r.send(d.b, 1, 0, 100)
		r.ok(<-freed)
		r.is(<-first, gpu.ErrStalled)
		r.is(s.Sync(r.ctx), gpu.ErrStalled)
		if region.Bytes()[0] != 0 {
			r.Fatal("the put was made after the stream had gone on")
		}
	})
}
