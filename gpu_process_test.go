package weft_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"runtime"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/wire"
)

// giverSize is large enough to show in a GPU's free memory.
const giverSize = 64 << 20

// The giver answers each message of a tag and a size with that payload, from a new
// allocation. It frees the last one first, so that its address is used again,
// unless the tag is odd. A size of 0 only frees.
var giverRole = peerRole("gpu-giver", func(ctx context.Context, ep *weft.Endpoint) error {
	var free func() error
	for text := make([]byte, 20); ; {
		st, err := ep.RecvMatch(ctx, anyTag, weft.Bytes(text))
		if err != nil {
			testproc.AwaitCue() // it keeps its memory
			return err
		}
		if free != nil && st.Tag%2 == 0 {
			err, free = free(), nil
			if err != nil {
				return err
			}
		}
		var buf weft.Buffer
		if size, _ := strconv.Atoi(string(text[:st.Len])); size > 0 {
			var m *cuda.Memory
			m, free, err = allocFor(st.Tag, size)
			if err != nil {
				return err
			}
			fmt.Println(m.Pointer())
			buf = m.Buffer()
			err = cuda.Copy(buf, weft.Bytes(payload(int(st.Tag), size)))
		}
		if err := errors.Join(err, ep.Send(ctx, st.Tag, buf)); err != nil && !errors.Is(err, weft.ErrInterrupted) {
			return err
		}
	}
})

// From these tags on, the giver's memory is pinned, or inside an allocation that
// is freed without Weft's knowledge.
const (
	pinnedTags  = 1 << 32
	foreignTags = 2 << 32
)

func allocFor(tag weft.Tag, size int) (m *cuda.Memory, free func() error, err error) {
	device, err := cuda.Open(0)
	if err != nil {
		return nil, nil, err
	}
	if tag < foreignTags {
		m, err = device.Alloc([]cuda.Kind{cuda.OnDevice, cuda.Pinned}[tag/pinnedTags], size)
		return m, m.Free, err
	}
	var base uintptr
	other, _ := gpu.Open(0) // it is open already
	if err = other.Do(func() (err error) { base, err = libcuda.Alloc(size + 1001); return err }); err == nil {
		m, err = cuda.Wrap(base+1001, size)
	}
	return m, func() error { return other.Do(func() error { return libcuda.Free(base) }) }, err
}

// ask has the giver send, and returns the address that it sent from.
func (r *gpuRig) ask(child *testproc.Child, ep *weft.Endpoint, tag int, in *block) string {
	r.Helper()
	r.ok(ep.Send(r.ctx, weft.Tag(tag), weft.Bytes([]byte(strconv.Itoa(in.Len())))))
	_, err := ep.Recv(r.ctx, weft.Tag(tag), in.Buffer)
	r.ok(err)
	in.holds(payload(tag, in.Len()), fmt.Sprint("message ", tag))
	return child.Line()
}

func (r *gpuRig) free() int {
	r.Helper()
	free, _, err := r.gpu.Capacity()
	r.ok(err)
	return free
}

func TestGPUMappingOfAReusedAddressIsNotReused(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		ep, child := r.spawn(giverRole)
		in := r.block("device", 4<<20)
		const rounds = 6
		for _, first := range []int{0, foreignTags, pinnedTags} {
			addresses := map[string]bool{}
			for i := range rounds {
				addresses[r.ask(child, ep, first+2*i, in)] = true
			}
			if len(addresses) == rounds && first == foreignTags {
				r.Fatal("the test shows nothing, since no address was used again")
			}
		}
		if stats := ep.Stats().GPU; stats.Direct != 3*rounds {
			r.Fatalf("not all were direct: %+v", stats)
		}
	})
}

// A sender that has cancelled may free its memory before the receiver reads its frames.
func TestGPUSenderFreesRightAfterACancel(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		d, in := r.duo(weft.Config{}), r.block("device", 1<<20)
		for round := range 100 {
			var send, recv weft.Request
			out := r.block([]string{"device", "pinned"}[round%2], in.Len())
			want := payload(round, in.Len())
			r.carry(d, out.set(want), in.Buffer)
			r.ok(errors.Join(d.b.StartRecv(&recv, anyTag, in.Buffer), d.a.StartSend(&send, 1, out.Buffer)))
			for range round % 5 {
				recv.Done()
				send.Done()
			}
			send.Cancel()
			r.ok(errors.Join(out.memory.Free(), d.a.Flush(r.ctx)))
			recv.Cancel()
			if _, err := recv.Wait(r.ctx); err == nil {
				in.holds(want, "a message that was not cancelled")
			}
		}
	})
}

func TestGPUMoreAllocationsThanSlots(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		ep, child := r.spawn(giverRole)
		in := r.block("device", eager+1)
		for i := range wire.MaxShares + 20 {
			r.ask(child, ep, 2*i+1, in)
		}
		if stats := ep.Stats().GPU; stats.Direct != wire.MaxShares+20 {
			r.Fatalf("not all were direct: %+v", stats)
		}

		const each = 1024
		d, blocks := r.duo(weft.Config{}), make([]weft.Block, 2*wire.MaxShares+1)
		want, target := payload(1, each*len(blocks)), r.block("device", each*len(blocks))
		for i := range blocks {
			blocks[i] = weft.Block{Offset: i * each, Buffer: r.block("device", eager).set(want[i*each:][:each])}
		}
		_, remote := r.expose(d.y, target.Buffer, d.a)
		r.ok(errors.Join(remote.PutBatch(r.ctx, blocks), remote.Flush(r.ctx)))
		target.holds(want, "the batch")
		if d.a.Stats().GPU != (weft.GPUStats{Direct: 1}) {
			r.Fatalf("the batch was not direct: %+v", d.a.Stats().GPU)
		}
	})
}

func TestGPUMappingGoesWhenItsMemoryIsFreedOrItsPeerLeaves(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		in := r.block("device", giverSize)
		alone := r.free()
		returns := func(what string, baseline int) {
			r.Helper()
			r.eventually(what, func() bool { return r.free() > baseline-giverSize/2 })
		}
		ep, child := r.spawn(giverRole)
		r.ask(child, ep, 0, r.block("device", eager+1))
		baseline := r.free()
		r.ask(child, ep, 2, in)
		if r.free() > baseline-giverSize/2 {
			r.Fatal("the test cannot see the giver's memory")
		}
		r.ok(ep.Send(r.ctx, 4, weft.Bytes([]byte("0"))))
		returns("memory that was freed comes back", baseline)

		r.ask(child, ep, 6, in)
		child.Signal(syscall.SIGKILL)
		_, err := ep.Recv(r.ctx, 99, in.Buffer)
		r.is(err, weft.ErrPeerLost)
		returns("a dead peer's memory comes back", alone)
	})
}

// A stopped sender cannot confirm the copy, so the receive must not succeed, and
// can still be given up.
func TestGPUStoppedPeerHoldsNoBuffer(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		ep, child := r.spawn(giverRole)
		in := r.block("device", large)
		r.ok(ep.Send(r.ctx, 0, weft.Bytes([]byte(strconv.Itoa(large)))))
		_, err := ep.Probe(r.ctx, anyTag)
		r.ok(err)
		child.Stop()
		_, err = ep.Recv(r.soon(), 0, in.Buffer)
		r.is(err, context.DeadlineExceeded)
		child.Signal(syscall.SIGCONT)
		time.Sleep(moment)
		in.holds(bytes.Repeat([]byte{poison}, large), "after the deadline")
	})
}

func TestGPUAnyGoroutineMayCallAndItsThreadKeepsItsContext(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		d := r.duo(weft.Config{})
		var results []<-chan error
		for id := range 16 {
			results = append(results, async(func() error {
				runtime.LockOSThread() // and the thread ends with the goroutine
				size := gpuSizes[1+id%(len(gpuSizes)-1)]
				m, err := r.gpu.Alloc(cuda.OnDevice, 2*size)
				if err != nil {
					return err
				}
				var send weft.Request
				got, tag := make([]byte, size), weft.Tag(id)
				err = errors.Join(cuda.Copy(m.Slice(0, size), weft.Bytes(payload(id, size))), d.a.StartSend(&send, tag, m.Slice(0, size)))
				_, recvErr := d.b.Recv(r.ctx, tag, m.Slice(size, 2*size))
				err = errors.Join(err, recvErr, weft.WaitAll(r.ctx, &send), cuda.Copy(weft.Bytes(got), m.Slice(size, 2*size)), m.Free())
				if err == nil && (!bytes.Equal(got, payload(id, size)) || r.foreign.Current() != 0) {
					err = fmt.Errorf("goroutine %d has other bytes, or the context %#x", id, r.foreign.Current())
				}
				return err
			}))
		}
		for _, result := range results {
			r.ok(<-result)
		}
	})
}

var driverlessRole = peerRole("gpu-driverless", func(ctx context.Context, ep *weft.Endpoint) error {
	_, err := cuda.Open(0)
	_, wrapErr := cuda.Wrap(4096, 8)
	fmt.Println(errors.Is(err, errors.ErrUnsupported) && errors.Is(wrapErr, errors.ErrUnsupported), err)
	return echo(ctx, ep)
})

func TestGPUPeerNeedsNoDriver(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		ep, child := r.spawn(driverlessRole, "WEFT_LIBCUDA=no-such-file")
		r.is(errors.New(child.Line()), nil, "true cuda: open GPU 0: libcuda", "no-such-file")
		for id, kind := range []string{"device", "pinned"} {
			in := r.block("device", large)
			r.ok(ep.Send(r.ctx, 1, r.block(kind, large).set(payload(id, large))))
			_, err := ep.Recv(r.ctx, 1, in.Buffer)
			r.ok(err)
			in.holds(payload(id, large), "the echo")
		}
	})
}

// It launches a kernel that faults, and prints what becomes of a send behind that
// and of one that is on no stream. Then it goes on with host memory.
var faultingRole = peerRole("gpu-faulting", func(ctx context.Context, ep *weft.Endpoint) error {
	device, err := cuda.Open(0)
	if err != nil {
		return err
	}
	kernel, kernelErr := device.LoadKernel(ctx, gputest.SlowAdd, "slow_add")
	stream, streamErr := device.NewStream()
	m, err := device.Alloc(cuda.OnDevice, 100)
	if err = errors.Join(err, kernelErr, streamErr); err == nil {
		err = errors.Join(stream.Launch(ctx, kernel, 1, 1, 8, 8, 1, 0, 1e6), stream.Enqueue(ctx, cuda.Send(ep, 1, m.Buffer())))
	}
	if err != nil {
		return err
	}
	fmt.Println(stream.Sync(ctx))
	fmt.Println(ep.Send(ctx, 1, m.Buffer()))
	return echo(ctx, ep)
})

func TestGPUFaultFailsItsOperationsAndNoOthers(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		if gputest.Real() {
			r.Skip("a fault on purpose is logged as one of the card's")
		}
		ep, child := r.spawn(faultingRole)
		for range 2 {
			r.is(errors.New(child.Line()), nil, "illegal memory access")
		}
		r.send(ep, 1, 5, 100)
		r.recv(ep, 1, 5, 100)
	})
}
