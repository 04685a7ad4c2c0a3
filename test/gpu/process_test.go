package gpu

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
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/wire"
)

// giverSize is large enough to show in a GPU's free memory.
const giverSize = 64 << 20

// The giver answers each message of a tag and a size with that payload, from a new
// allocation. It frees the last one first, so that its address is used again,
// unless the tag is odd. A size of 0 only frees.
var giverRole = rig.PeerRole("gpu-giver", func(ctx context.Context, ep *weft.Endpoint) error {
	var free func() error
	for text := make([]byte, 20); ; {
		st, err := ep.RecvMatch(ctx, rig.AnyTag, weft.Bytes(text))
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
			err = cuda.Copy(buf, weft.Bytes(rig.Payload(int(st.Tag), size)))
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
func ask(r *rig.GPU, child *testproc.Child, ep *weft.Endpoint, tag int, in *rig.Block) string {
	r.Helper()
	r.OK(ep.Send(r.Ctx, weft.Tag(tag), weft.Bytes([]byte(strconv.Itoa(in.Len())))))
	_, err := ep.Recv(r.Ctx, weft.Tag(tag), in.Buffer)
	r.OK(err)
	in.Holds(rig.Payload(tag, in.Len()), fmt.Sprint("message ", tag))
	return child.Line()
}

func TestGPUMappingOfAReusedAddressIsNotReused(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		ep, child := r.Spawn(giverRole)
		in := r.Block("device", 4<<20)
		const rounds = 6
		for _, first := range []int{0, foreignTags, pinnedTags} {
			addresses := map[string]bool{}
			for i := range rounds {
				addresses[ask(r, child, ep, first+2*i, in)] = true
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
	rig.OnGPU(t, func(r *rig.GPU) {
		d, in := r.Duo(weft.Config{}), r.Block("device", 1<<20)
		for round := range 100 {
			var send, recv weft.Request
			out := r.Block([]string{"device", "pinned"}[round%2], in.Len())
			want := rig.Payload(round, in.Len())
			r.Carry(d, out.Set(want), in.Buffer)
			r.OK(errors.Join(d.B.StartRecv(&recv, rig.AnyTag, in.Buffer), d.A.StartSend(&send, 1, out.Buffer)))
			for range round % 5 {
				recv.Done()
				send.Done()
			}
			send.Cancel()
			r.OK(errors.Join(out.Memory.Free(), d.A.Flush(r.Ctx)))
			recv.Cancel()
			if _, err := recv.Wait(r.Ctx); err == nil {
				in.Holds(want, "a message that was not cancelled")
			}
		}
	})
}

func TestGPUMoreAllocationsThanSlots(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		ep, child := r.Spawn(giverRole)
		in := r.Block("device", rig.Eager+1)
		for i := range wire.MaxShares + 20 {
			ask(r, child, ep, 2*i+1, in)
		}
		if stats := ep.Stats().GPU; stats.Direct != wire.MaxShares+20 {
			r.Fatalf("not all were direct: %+v", stats)
		}

		const each = 1024
		d, blocks := r.Duo(weft.Config{}), make([]weft.Block, 2*wire.MaxShares+1)
		want, target := rig.Payload(1, each*len(blocks)), r.Block("device", each*len(blocks))
		for i := range blocks {
			blocks[i] = weft.Block{Offset: i * each, Buffer: r.Block("device", rig.Eager).Set(want[i*each:][:each])}
		}
		_, remote := r.Expose(d.Y, target.Buffer, d.A)
		r.OK(errors.Join(remote.PutBatch(r.Ctx, blocks), remote.Flush(r.Ctx)))
		target.Holds(want, "the batch")
		if d.A.Stats().GPU != (weft.GPUStats{Direct: 1}) {
			r.Fatalf("the batch was not direct: %+v", d.A.Stats().GPU)
		}
	})
}

func TestGPUMappingGoesWhenItsMemoryIsFreedOrItsPeerLeaves(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		in := r.Block("device", giverSize)
		alone := steadyFreeMemory(r)
		returns := func(what string, baseline int) {
			r.Helper()
			r.Eventually(what, func() bool { return r.FreeMemory() > baseline-giverSize/2 })
		}
		ep, child := r.Spawn(giverRole)
		ask(r, child, ep, 0, r.Block("device", rig.Eager+1))
		baseline := r.FreeMemory()
		ask(r, child, ep, 2, in)
		if r.FreeMemory() > baseline-giverSize/2 {
			r.Fatal("the test cannot see the giver's memory")
		}
		r.OK(ep.Send(r.Ctx, 4, weft.Bytes([]byte("0"))))
		returns("memory that was freed comes back", baseline)

		ask(r, child, ep, 6, in)
		child.Signal(syscall.SIGKILL)
		_, err := ep.Recv(r.Ctx, 99, in.Buffer)
		r.Is(err, weft.ErrPeerLost)
		returns("a dead peer's memory comes back", alone)
	})
}

// A stopped sender cannot confirm the copy, so the receive must not succeed, and
// can still be given up.
func TestGPUStoppedPeerHoldsNoBuffer(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		ep, child := r.Spawn(giverRole)
		in := r.Block("device", rig.Large)
		r.OK(ep.Send(r.Ctx, 0, weft.Bytes([]byte(strconv.Itoa(rig.Large)))))
		_, err := ep.Probe(r.Ctx, rig.AnyTag)
		r.OK(err)
		child.Stop()
		_, err = ep.Recv(r.Soon(), 0, in.Buffer)
		r.Is(err, context.DeadlineExceeded)
		child.Signal(syscall.SIGCONT)
		time.Sleep(rig.Moment)
		in.Holds(bytes.Repeat([]byte{rig.Poison}, rig.Large), "after the deadline")
	})
}

func TestGPUAnyGoroutineMayCallAndItsThreadKeepsItsContext(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		d := r.Duo(weft.Config{})
		var results []<-chan error
		for id := range 16 {
			results = append(results, rig.Async(func() error {
				runtime.LockOSThread() // and the thread ends with the goroutine
				size := rig.GPUSizes[1+id%(len(rig.GPUSizes)-1)]
				m, err := r.Device.Alloc(cuda.OnDevice, 2*size)
				if err != nil {
					return err
				}
				var send weft.Request
				got, tag := make([]byte, size), weft.Tag(id)
				data := weft.Bytes(rig.Payload(id, size))
				err = errors.Join(cuda.Copy(m.Slice(0, size), data), d.A.StartSend(&send, tag, m.Slice(0, size)))
				_, recvErr := d.B.Recv(r.Ctx, tag, m.Slice(size, 2*size))
				err = errors.Join(err, recvErr, weft.WaitAll(r.Ctx, &send))
				err = errors.Join(err, cuda.Copy(weft.Bytes(got), m.Slice(size, 2*size)), m.Free())
				if err == nil && (!bytes.Equal(got, rig.Payload(id, size)) || r.Foreign.Current() != 0) {
					err = fmt.Errorf("goroutine %d has other bytes, or the context %#x", id, r.Foreign.Current())
				}
				return err
			}))
		}
		for _, result := range results {
			r.OK(<-result)
		}
	})
}

var driverlessRole = rig.PeerRole("gpu-driverless", func(ctx context.Context, ep *weft.Endpoint) error {
	_, err := cuda.Open(0)
	_, wrapErr := cuda.Wrap(4096, 8)
	fmt.Println(errors.Is(err, errors.ErrUnsupported) && errors.Is(wrapErr, errors.ErrUnsupported), err)
	return rig.Echo(ctx, ep)
})

func TestGPUPeerNeedsNoDriver(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		ep, child := r.Spawn(driverlessRole, "WEFT_LIBCUDA=no-such-file")
		r.Is(errors.New(child.Line()), nil, "true cuda: open GPU 0: libcuda", "no-such-file")
		for id, kind := range []string{"device", "pinned"} {
			in := r.Block("device", rig.Large)
			r.OK(ep.Send(r.Ctx, 1, r.Block(kind, rig.Large).Set(rig.Payload(id, rig.Large))))
			_, err := ep.Recv(r.Ctx, 1, in.Buffer)
			r.OK(err)
			in.Holds(rig.Payload(id, rig.Large), "the echo")
		}
	})
}

// It launches a kernel that faults, and prints what becomes of a send behind that
// and of one that is on no stream. Then it goes on with host memory.
var faultingRole = rig.PeerRole("gpu-faulting", func(ctx context.Context, ep *weft.Endpoint) error {
	device, err := cuda.Open(0)
	if err != nil {
		return err
	}
	kernel, kernelErr := device.LoadKernel(ctx, gputest.SlowAdd, "slow_add")
	stream, streamErr := device.NewStream()
	m, err := device.Alloc(cuda.OnDevice, 100)
	if err = errors.Join(err, kernelErr, streamErr); err == nil {
		err = stream.Launch(ctx, kernel, 1, 1, 8, 8, 1, 0, 1e6)
		err = errors.Join(err, stream.Enqueue(ctx, cuda.Send(ep, 1, m.Buffer())))
	}
	if err != nil {
		return err
	}
	fmt.Println(stream.Sync(ctx))
	fmt.Println(ep.Send(ctx, 1, m.Buffer()))
	return rig.Echo(ctx, ep)
})

func TestGPUFaultFailsItsOperationsAndNoOthers(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		if gputest.Real() {
			r.Skip("a fault on purpose is logged as one of the card's")
		}
		ep, child := r.Spawn(faultingRole)
		for range 2 {
			r.Is(errors.New(child.Line()), nil, "illegal memory access")
		}
		r.Send(ep, 1, 5, 100)
		r.Recv(ep, 1, 5, 100)
	})
}

// While a stream is parked, the old mapping of an address cannot be closed before the new one is opened.
func TestGPUAddressIsReusedWhileAStreamIsParked(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts[2:], func(r *rig.Streams) {
		ep, child := r.Spawn(giverRole)
		d, s, in := r.Duo(weft.Config{}), r.Stream(), r.Block("device", 4<<20)
		r.OK(s.Enqueue(r.Ctx, cuda.Recv(d.B, rig.AnyTag, weft.Buffer{}, nil)))
		for i := range 6 {
			ask(r.GPU, child, ep, foreignTags+2*i, in)
		}
		r.Send(d.A, 1, 0, 0)
		r.OK(s.Sync(r.Ctx))
		r.Logf("while the stream was parked: %+v", ep.Stats().GPU)
		tag := foreignTags + 100
		r.Eventually("transfers are direct again", func() bool {
			before := ep.Stats().GPU.Direct
			tag += 2
			ask(r.GPU, child, ep, tag, in)
			return ep.Stats().GPU.Direct > before
		})
	})
}
