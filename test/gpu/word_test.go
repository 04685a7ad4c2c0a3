package gpu

import (
	"context"
	"errors"
	"net"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// A kernel needs a queue that no parked stream blocks, and so does the wait that is to release the stream.
func TestGPUStreamWaitsForASignalOnTheGPU(t *testing.T) {
	rig.OnStreams(t, []string{"own", "wrapped"}, func(r *rig.Streams) {
		d, m, s := r.Duo(weft.Config{}), r.Alloc(cuda.OnDevice, 8), r.Stream()
		r.OK(cuda.Copy(m.Buffer(), rig.Word(0)))
		region, err := d.Y.Register(m.Buffer(), weft.CanAtomic)
		_, remote := r.Attached(region, err, d.A)
		for count := range uint64(20) {
			r.OK(s.Enqueue(r.Ctx, cuda.WaitUntil(region, 0, weft.Condition{Is: weft.Greater, Value: count, From: d.B})))
			r.OK(remote.Atomic(r.Ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1}))
			r.OK(s.Sync(r.Ctx))
			got := make([]byte, 8)
			r.OK(cuda.Copy(weft.Bytes(got), m.Buffer()))
			if uint64(got[0]) != count+1 {
				r.Fatalf("the stream went on when the word was %v, and not %d", got, count+1)
			}
		}
	})
}

func TestGPUWithNoCompilerStoresWordsAndRefusesAtomics(t *testing.T) {
	gputest.InOwnProcess(t, "CUDA_DISABLE_PTX_JIT=1", func() {
		rig.OnGPU(t, func(r *rig.GPU) {
			d := r.Duo(weft.Config{})
			for _, kind := range []cuda.Kind{cuda.OnDevice, cuda.Managed} {
				m := r.Alloc(kind, 8)
				r.OK(cuda.Copy(m.Buffer(), rig.Word(0)))
				_, err := d.Y.Register(m.Buffer(), weft.CanAtomic)
				r.Is(err, errors.ErrUnsupported, "cannot compile")
				region, remote := r.Expose(d.Y, m.Buffer(), d.A)
				_, err = region.Atomic(0, weft.Atomic{Op: weft.AtomicAdd})
				r.Is(err, errors.ErrUnsupported, "cannot compile")
				r.OK(remote.Put(r.Ctx, 0, rig.Word(1<<40+1)))
				_, err = region.WaitUntil(r.Ctx, 0, weft.Condition{Is: weft.Equal, Value: 1<<40 + 1})
				r.OK(err)
			}
		})
	})
}

func TestGPUWaitThatMeetsACloseSeesWhatHadLanded(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		for _, closesNode := range []bool{false, true} {
			node, m := r.Open(weft.Config{}), r.Alloc(cuda.OnDevice, 8)
			r.OK(cuda.Copy(m.Buffer(), rig.Word(0)))
			region, err := node.Register(m.Buffer(), weft.CanAtomic)
			r.OK(err)
			met := r.Await(region, 0, weft.Condition{Is: weft.Equal, Value: 1})
			unmet := r.Await(region, 0, weft.Condition{Is: weft.Equal, Value: 2})
			awaitWatches(r, node, 2)
			r.OK(cuda.Copy(m.Buffer(), rig.Word(1))) // This wakes nobody, so the close comes before the next read.
			if closesNode {
				r.OK(node.Close())
			} else {
				r.OK(region.Close())
			}
			r.OK(cuda.Copy(m.Buffer(), rig.Word(2))) // The memory is the program's again.
			r.OK(<-met)
			r.Is(<-unmet, net.ErrClosed)
		}
	})
}

// awaitWatches returns when n calls of WaitUntil have begun on the node.
func awaitWatches(r *rig.GPU, node *weft.Node, n int) {
	for begun := 0; begun < n; time.Sleep(rig.Moment) {
		snapshot, err := node.Snapshot(r.Ctx)
		r.OK(errors.Join(err, r.Ctx.Err()))
		begun = len(snapshot.Pending)
	}
}

// stallKernels fills the simulated GPU's queues for kernels until release, as kernels that leave no room would.
func stallKernels(r *rig.GPU) (release func()) {
	flag, word := r.Alloc(cuda.Pinned, 8), r.Alloc(cuda.OnDevice, 8)
	r.OK(cuda.Copy(flag.Buffer(), rig.Word(0)))
	var streams [8]libcuda.Stream
	for i := range streams {
		streams[i] = r.Foreign.Stream()
	}
	for _, s := range streams {
		r.Foreign.Do(func() error { return errors.Join(s.Zero(word.Pointer(), 8), s.WaitAtLeast(flag.Pointer(), 1)) })
	}
	return func() { r.OK(cuda.Copy(flag.Buffer(), rig.Word(1))) }
}

func TestGPUWaitBehindAKernelHeedsItsContextAndAClose(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		if gputest.Real() {
			r.Skip("it counts on the simulated driver's queues")
		}
		node := r.Open(weft.Config{})
		register := func() *weft.Region {
			m := r.Alloc(cuda.OnDevice, 8)
			r.OK(cuda.Copy(m.Buffer(), rig.Word(0)))
			region, err := node.Register(m.Buffer(), weft.CanAtomic)
			r.OK(err)
			return region
		}
		watched, busy := register(), []*weft.Region{register(), register(), register(), register()}
		// A kernel comes to wait on each of Weft's four streams.
		release := stallKernels(r)
		var adds []<-chan error
		for _, region := range busy {
			adds = append(adds, rig.Async(func() error {
				_, err := region.Atomic(0, weft.Atomic{Op: weft.AtomicAdd, Value: 1})
				return err
			}))
			time.Sleep(rig.Moment)
		}
		defer func() {
			release()
			for _, add := range adds {
				r.OK(<-add)
			}
		}()
		within := func(ended <-chan error) error {
			select {
			case err := <-ended:
				return err
			case <-time.After(10 * time.Second):
				return errors.New("the call is stuck behind the kernels")
			}
		}

		never := weft.Condition{Is: weft.Equal, Value: 1}
		closed := r.Await(watched, 0, never)
		ctx, cancel := context.WithTimeout(r.Ctx, rig.Moment)
		defer cancel()
		timedOut := rig.Async(func() error { _, err := watched.WaitUntil(ctx, 0, never); return err })
		r.Is(within(timedOut), context.DeadlineExceeded)
		r.OK(within(rig.Async(watched.Close)))
		r.Is(within(closed), net.ErrClosed)
	})
}
