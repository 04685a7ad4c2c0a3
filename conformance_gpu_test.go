package weft_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
)

// gpuSizes rise, and lie on both sides of each size at which the way changes.
var gpuSizes = []int{0, 1, 2, 7, 8, 4097, 32<<10 + 1, eager - 1, eager, eager + 1, 256<<10 + 1, 1<<20 + 17}

// everyPair runs test from each main kind to each, and between each foreign kind and the GPU.
func everyPair(t *testing.T, test func(r *gpuRig, d duo, from, to string)) {
	t.Helper()
	onEveryPath(t, withGPU(func(r *gpuRig) {
		d := r.duo(weft.Config{})
		for _, from := range mainKinds {
			for _, to := range mainKinds {
				if !testing.Short() || from == "device" || to == "device" {
					test(r, d, from, to)
				}
			}
		}
		for _, kind := range foreignKinds {
			if r.path == "shm" && (kind != "virtual" || gputest.Real()) {
				test(r, d, kind, "device")
				test(r, d, "device", kind)
			}
		}
	}))
}

func TestGPUTaggedMessagesGoBetweenAllKinds(t *testing.T) {
	everyPair(t, func(r *gpuRig, d duo, from, to string) {
		most := gpuSizes[len(gpuSizes)-1]
		out, in := r.block(from, most), r.block(to, most)
		for id, size := range gpuSizes {
			want := payload(id, size)
			if st := r.carry(d, out.set(want), in.Buffer); st.Len != size {
				r.Fatalf("%s to %s: got %d bytes of %d", from, to, st.Len, size)
			}
			in.holds(want, from+" to "+to)
		}
	})
}

func TestGPUActiveMessagesGoBetweenAllKinds(t *testing.T) {
	id := 0
	everyPair(t, func(r *gpuRig, d duo, from, to string) {
		id++
		const most = 300 << 10
		out, kept, back := r.block(from, most), r.block(to, most), r.block(from, most)
		r.ok(d.y.Handle(id, func(ctx context.Context, m weft.Message) {
			if err := m.Fetch(ctx, kept.Buffer); err != nil || string(m.Header()) != "head" {
				r.Errorf("header %q, error %v", m.Header(), err)
			}
			if err := m.Reply(ctx, kept.slice(0, m.Len())); err != nil {
				r.Error(err)
			}
		}))
		for i, size := range []int{0, 9, eager - 4, eager - 3, most} {
			want := payload(i, size)
			n, err := d.a.Call(r.ctx, id, []byte("head"), out.set(want), back.Buffer)
			r.ok(err)
			if n != size {
				r.Fatalf("the reply has %d bytes, want %d", n, size)
			}
			kept.holds(want, from+" to "+to)
			back.holds(want, to+" back to "+from)
		}
		r.ok(d.a.Flush(r.ctx))
	})
}

func TestGPUPutAndGetGoBetweenAllKinds(t *testing.T) {
	everyPair(t, func(r *gpuRig, d duo, from, to string) {
		most := gpuSizes[len(gpuSizes)-1]
		out, target, back := r.block(from, most), r.block(to, most), r.block(from, most)
		_, remote := r.expose(d.y, target.Buffer, d.a)
		for id, size := range gpuSizes {
			want := payload(id, size)
			r.ok(remote.Put(r.ctx, 0, out.set(want)))
			r.ok(remote.Flush(r.ctx))
			target.holds(want, "put from "+from+" to "+to)
			r.ok(remote.Get(r.ctx, 0, back.slice(0, size)))
			back.holds(want, "get from "+to+" to "+from)
		}
	})
}

func TestGPUBufferReachesAMappedRegion(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		d := r.duo(weft.Config{})
		region, err := d.y.Allocate(large+8, weft.CanRead|weft.CanWrite|weft.CanAtomic)
		_, remote := r.attached(region, err, d.a)
		for id, size := range []int{8, large} {
			out, back, want := r.block("device", size), r.block("device", size), payload(id, size)
			r.ok(remote.PutSignal(r.ctx, 8, out.set(want), weft.Signal{Value: 1, Add: true}))
			_, err := region.WaitUntil(r.ctx, 0, weft.Condition{Is: weft.Equal, Value: uint64(id + 1)})
			r.ok(err)
			if !bytes.Equal(region.Bytes()[8:][:size], want) {
				r.Fatalf("a put of %d bytes has not landed at its signal", size)
			}
			r.ok(remote.GetBatch(r.ctx, []weft.Block{{Offset: 8, Buffer: back.Buffer}}))
			back.holds(want, "get")
		}
	})
}

func TestGPUBatchesMixKinds(t *testing.T) {
	onEveryPath(t, withGPU(func(r *gpuRig) {
		d, random := r.duo(weft.Config{}), rand.New(rand.NewPCG(1, 2))
		for _, c := range []struct {
			local       []string
			target      string
			count, most int
		}{
			{[]string{"device"}, "device", 5000, 512},
			{[]string{"device", "device", "pinned"}, "foreign", 300, 9000},
			{[]string{"device", "plain", "managed", "pinned"}, "device", 300, 9000},
			{[]string{"device"}, "pinned", 20, 150 << 10},
			{[]string{"pinned", "plain"}, "device", 40, 9000},
			{[]string{"device", "plain"}, "plain", 3, 10},
		} {
			size := c.count * c.most
			target, source := r.block(c.target, size), payload(c.count, size)
			_, remote := r.expose(d.y, target.Buffer, d.a)
			var outs, ins []*block
			var wantBack [][]byte
			for _, kind := range c.local {
				outs, ins = append(outs, r.block(kind, size)), append(ins, r.block(kind, size))
				outs[len(outs)-1].set(source)
				wantBack = append(wantBack, bytes.Repeat([]byte{poison}, size))
			}
			var puts, gets []weft.Block
			want := bytes.Repeat([]byte{poison}, size)
			for i, place := range random.Perm(c.count) {
				k, at, n := i%len(outs), i*c.most, random.IntN(c.most+1)
				puts = append(puts, weft.Block{Offset: place * c.most, Buffer: outs[k].slice(at, at+n)})
				gets = append(gets, weft.Block{Offset: place * c.most, Buffer: ins[k].slice(at, at+n)})
				copy(want[place*c.most:], source[at:at+n])
				copy(wantBack[k][at:], source[at:at+n])
			}
			r.ok(remote.PutBatch(r.ctx, puts))
			r.ok(remote.Flush(r.ctx))
			target.holds(want, fmt.Sprint("put of ", c))
			r.ok(remote.GetBatch(r.ctx, gets))
			for k, in := range ins {
				in.holds(wantBack[k], fmt.Sprint("get of ", c))
			}
		}
	}))
}

func TestGPUOrderHoldsAcrossKindsAndSizes(t *testing.T) {
	onEveryPath(t, withGPU(func(r *gpuRig) {
		// So little credit has some messages throttled.
		d, random := r.duo(weft.Config{MaxUnmatchedBytes: 100 << 10}), rand.New(rand.NewPCG(3, 4))
		const count = 60
		for _, receivesFirst := range []bool{false, true} {
			var sends, recvs [count]weft.Request
			var outs, ins [count]*block
			for i := range count {
				size := gpuSizes[random.IntN(len(gpuSizes)-1)]
				outs[i], ins[i] = r.block(mainKinds[random.IntN(3)], size), r.block(mainKinds[random.IntN(3)], size)
				outs[i].set(payload(i, size))
			}
			for _, receive := range []bool{receivesFirst, !receivesFirst} {
				for i := range count {
					if receive {
						r.ok(d.b.StartRecv(&recvs[i], anyTag, ins[i].Buffer))
					} else {
						r.ok(d.a.StartSend(&sends[i], weft.Tag(i), outs[i].Buffer))
					}
				}
				time.Sleep(moment)
			}
			for i, in := range ins {
				r.wait(&sends[i], &recvs[i])
				in.holds(payload(i, in.Len()), fmt.Sprint("message ", i))
			}
		}
		if d.a.Stats().Throttled == 0 {
			r.Fatal("no message was throttled")
		}
	}))
}

func TestGPUTruncationIsLocal(t *testing.T) {
	onEveryPath(t, withGPU(func(r *gpuRig) {
		d, out := r.duo(weft.Config{}), r.block("device", large)
		for id, c := range [][2]int{{100, 7}, {large, 9}, {large, 1 << 20}} {
			var send weft.Request
			in, want := r.block("device", c[1]), payload(id, c[0])
			r.ok(d.a.StartSend(&send, 1, out.set(want)))
			_, err := d.b.Recv(r.ctx, 1, in.Buffer)
			r.is(err, weft.ErrTruncated)
			r.wait(&send)
			in.holds(want[:c[1]], "the start of the message")
		}
	}))
}

func TestGPUCancelAtAnyMomentLetsGoOfBothBuffers(t *testing.T) {
	onEveryPath(t, withGPU(func(r *gpuRig) {
		d, random := r.duo(weft.Config{}), rand.New(rand.NewPCG(5, 6))
		out, in, scribble := r.block("device", large), r.block("device", large), bytes.Repeat([]byte{poison}, large)
		for id := 0; id < 18 || id < 60 && !testing.Short(); id++ {
			var send, recv weft.Request
			want := payload(id, []int{100, 300 << 10, large}[id%3])
			r.ok(d.b.StartRecv(&recv, weft.Match{Tag: weft.Tag(id)}, in.Buffer))
			r.ok(d.a.StartSend(&send, weft.Tag(id), out.set(want)))
			for range random.IntN(1 << random.IntN(12)) {
				send.Done()
				recv.Done()
			}
			if id%2 == 0 {
				send.Cancel()
				out.set(scribble[:len(want)])
				r.ok(d.a.Flush(r.ctx))
				recv.Cancel()
			} else {
				recv.Cancel()
				send.Cancel()
			}
			if _, err := recv.Wait(r.ctx); err == nil && !bytes.Equal(in.bytes()[:len(want)], want) {
				r.Fatalf("round %d: the receive succeeded with other bytes", id)
			}
			in.set(scribble)
			r.ok(d.a.Flush(r.ctx))
			in.holds(scribble, "after the cancel")
		}
		r.carry(d, out.set(payload(0, large)), in.Buffer)
		in.holds(payload(0, large), "the next message")
	}))
}

func TestGPUCancelledReceiveLeavesItsMessageForTheNext(t *testing.T) {
	onEveryPath(t, withGPU(func(r *gpuRig) {
		const size = 600 << 10
		d, random := r.duo(weft.Config{}), rand.New(rand.NewPCG(9, 10))
		out, ins := r.block("device", size), []*block{r.block("device", size), r.block("pinned", size)}
		for id := range 24 {
			var send, recv weft.Request
			want, in := payload(id, size), ins[id%2]
			r.ok(d.a.StartSend(&send, 1, out.set(want)))
			r.ok(d.b.StartRecv(&recv, anyTag, in.Buffer))
			for range random.IntN(1 << random.IntN(10)) {
				send.Done()
				recv.Done()
			}
			recv.Cancel()
			_, err := recv.Wait(r.ctx)
			if gaveUp(err) {
				in = ins[1-id%2]
				_, err = d.b.RecvMatch(r.ctx, anyTag, in.Buffer)
			}
			r.ok(err)
			r.wait(&send)
			in.holds(want, "the message")
		}
	}))
}

func TestGPUDataIsThereAtItsSignalFlushOrMessage(t *testing.T) {
	onEveryPath(t, withGPU(func(r *gpuRig) {
		d := r.duo(weft.Config{})
		const most = 600 << 10
		target := r.block("device", most)
		_, remote := r.expose(d.y, target.Buffer, d.a)
		flag, flags := r.words(d.y, d.a)
		outs := []*block{r.block("plain", most), r.block("device", most)}
		for id := range 60 {
			want := payload(id, []int{8, 20 << 10, 100 << 10, most, 3}[id%5])
			switch out := outs[id%2].set(want); id % 3 {
			case 0:
				r.ok(remote.PutSignal(r.ctx, 0, out, weft.Signal{In: flags, Value: uint64(id + 1)}))
				_, err := flag.WaitUntil(r.ctx, 0, weft.Condition{Is: weft.Equal, Value: uint64(id + 1)})
				r.ok(err)
			case 1:
				r.ok(remote.Put(r.ctx, 0, out))
				r.ok(remote.Flush(r.ctx))
			default:
				r.ok(remote.Put(r.ctx, 0, out))
				r.ok(d.a.Fence(r.ctx))
				r.carry(d, weft.Buffer{}, weft.Buffer{})
			}
			// The end comes last, so it is read first.
			end := make([]byte, min(len(want), 8))
			r.ok(cuda.Copy(weft.Bytes(end), target.slice(len(want)-len(end), len(want))))
			if !bytes.HasSuffix(want, end) {
				r.Fatalf("round %d: %d bytes had not reached the GPU", id, len(want))
			}
		}
	}))
}

func TestGPUNothingLandsAfterARegionCloses(t *testing.T) {
	onEveryPath(t, withGPU(func(r *gpuRig) {
		d := r.duo(weft.Config{})
		out, target, clean := r.block("device", large), r.block("device", large), bytes.Repeat([]byte{poison}, large)
		out.set(payload(1, large))
		for round := range 12 {
			region, remote := r.expose(d.y, target.Buffer, d.a)
			ended := async(func() (err error) {
				for err == nil {
					err = remote.Put(r.ctx, 0, out.slice(0, []int{100, large}[round%2]))
					if err == nil && round%3 == 0 {
						err = remote.Get(r.ctx, 0, out.Buffer)
					}
				}
				return err
			})
			time.Sleep(time.Duration(round) * 300 * time.Microsecond)
			r.ok(region.Close())
			target.set(clean)
			r.is(<-ended, weft.ErrKeyRefused)
			_ = d.a.Flush(r.ctx) // it may report a dropped write
			target.holds(clean, "after Close")
		}
	}))
}

func TestGPUCloseDelivers(t *testing.T) {
	onEveryPath(t, withGPU(func(r *gpuRig) {
		d := r.duo(weft.Config{})
		var sends [2]weft.Request
		for id, size := range []int{large, 100} {
			r.ok(d.a.StartSend(&sends[id], weft.Tag(id), r.block("device", size).set(payload(id, size))))
		}
		closed, in, small := async(d.a.Close), r.block("device", large), r.block("device", 100)
		_, err := d.b.Recv(r.ctx, 0, in.Buffer)
		r.ok(errors.Join(err, <-closed))
		in.holds(payload(0, large), "the large message")
		time.Sleep(moment) // so that the connection is gone
		_, err = d.b.Recv(r.ctx, 1, small.Buffer)
		r.ok(err)
		small.holds(payload(1, 100), "the small message")
	}))
}

func TestGPUEndpointSaysWhichWayAndWhy(t *testing.T) {
	for _, c := range []struct {
		path, from, to   string
		size             int
		stage            bool
		sender, receiver weft.GPUStats
	}{
		{"shm", "device", "device", large, false, weft.GPUStats{Direct: 1}, weft.GPUStats{Direct: 1}},
		{"shm", "device", "foreign-pinned", large, false, weft.GPUStats{Direct: 1}, weft.GPUStats{Direct: 1}},
		{"shm", "foreign", "device", large, false, weft.GPUStats{Staged: 1, NotDirect: "the peer"}, weft.GPUStats{Staged: 1, NotDirect: "in this process"}},
		{"shm", "pinned", "managed", large, false, weft.GPUStats{Direct: 1}, weft.GPUStats{Direct: 1}},
		{"shm", "device", "device", eager, false, weft.GPUStats{Small: 1}, weft.GPUStats{Small: 1}},
		{"shm", "pinned", "pinned", large, false, weft.GPUStats{}, weft.GPUStats{}},
		{"shm", "device", "plain", large, false, weft.GPUStats{Staged: 1, NotDirect: "plain slice"}, weft.GPUStats{}},
		{"shm", "managed", "device", large, false, weft.GPUStats{Staged: 1, NotDirect: "managed"}, weft.GPUStats{Staged: 1}},
		{"shm", "pooled", "device", large, false, weft.GPUStats{Staged: 1, NotDirect: "pool"}, weft.GPUStats{Staged: 1}},
		{"shm", "device", "device", large, true, weft.GPUStats{Staged: 1, NotDirect: "StageGPU"}, weft.GPUStats{Staged: 1}},
		{"tcp", "device", "device", large, false, weft.GPUStats{Staged: 1, NotDirect: "not share memory"}, weft.GPUStats{Staged: 1, NotDirect: "not share memory"}},
	} {
		onPaths(t, []string{c.path}, withGPU(func(r *gpuRig) {
			d := r.duo(weft.Config{StageGPU: c.stage})
			r.carry(d, r.block(c.from, c.size).Buffer, r.block(c.to, c.size).Buffer)
			for ep, want := range map[*weft.Endpoint]weft.GPUStats{d.a: c.sender, d.b: c.receiver} {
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

func TestGPUFreedMemoryFailsOnlyItsOwnOperation(t *testing.T) {
	onEveryPath(t, withGPU(func(r *gpuRig) {
		d := r.duo(weft.Config{})
		for _, size := range []int{100, large} {
			for _, kind := range []string{"device", "pinned"} {
				gone, good, target := r.block(kind, size), r.block("device", size), r.block("device", size)
				_, remote := r.expose(d.y, target.Buffer, d.a)
				_, again := r.expose(d.y, target.Buffer, d.a)
				r.ok(gone.memory.Free())
				r.is(gone.memory.Free(), nil, "freed")

				var other weft.Request
				r.ok(d.b.StartRecv(&other, anyTag, good.Buffer))
				r.is(d.a.Send(r.ctx, 1, gone.Buffer), nil, "freed")
				other.Cancel()
				r.ok(d.a.StartSend(new(weft.Request), 2, good.Buffer))
				_, err := d.b.Recv(r.ctx, 2, gone.Buffer)
				r.is(err, nil, "freed")
				r.is(remote.Put(r.ctx, 0, gone.Buffer), nil, "freed")
				r.is(remote.Get(r.ctx, 0, gone.Buffer), nil, "freed")
				r.is(cuda.Copy(gone.Buffer, good.Buffer), nil, "freed")

				r.ok(d.a.Flush(r.ctx))
				r.ok(target.memory.Free())
				r.is(again.Get(r.ctx, 0, good.Buffer), weft.ErrKeyRefused)
				r.is(errors.Join(remote.Put(r.ctx, 0, good.Buffer), d.a.Flush(r.ctx)), weft.ErrKeyRefused)
			}
		}
		in := r.block("device", large)
		r.carry(d, r.block("device", large).set(payload(1, large)), in.Buffer)
		in.holds(payload(1, large), "the next message")
	}))
}

func TestGPUBadInputNamesItsCause(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		node, m := r.open(weft.Config{}), r.alloc(cuda.OnDevice, 4096)
		second := func(_ *cuda.Memory, err error) error { return err }
		_, total, err := r.gpu.Capacity()
		r.ok(err)
		r.is(second(r.gpu.Alloc(cuda.OnDevice, 2*total)), nil, "out of memory")
		r.is(second(r.gpu.Alloc(cuda.Pinned, 1<<50)), nil, "this machine has")
		r.is(second(r.gpu.Alloc(cuda.OnDevice, 0)), nil, "1 or more")
		r.is(second(r.gpu.Alloc(9, 1)), nil, "the kinds are")
		r.is(second(cuda.Wrap(4096, 8)), nil, "does not know the address")
		r.is(second(cuda.Wrap(m.Pointer()+4000, 97)), nil, "ends after 96")
		if gputest.Real() {
			r.is(second(cuda.Wrap(r.foreign.Virtual(), 2*gputest.Granule+1)), nil, "not mapped")
		}
		_, err = cuda.Open(99)
		r.is(err, nil, "no GPU 99")
		r.is(cuda.Copy(m.Slice(0, 3), m.Slice(8, 12)), nil, "4 bytes", "has 3")
		_, err = r.gpu.LoadKernel(r.ctx, "nonsense", "k")
		r.is(err, nil, "cuModuleLoadData")
		_, err = r.gpu.LoadKernel(r.ctx, gputest.SlowAdd, "other")
		r.is(err, nil, `"other"`)

		_, err = node.Register(m.Buffer(), weft.CanAtomic)
		r.is(err, errors.ErrUnsupported, "host memory")
		region, err := node.Register(m.Buffer(), weft.CanWrite)
		r.ok(err)
		_, err = region.WaitUntil(r.ctx, 0, weft.Condition{Is: weft.Equal})
		r.is(err, errors.ErrUnsupported, "host memory")
		if region.Bytes() != nil || m.Bytes() != nil {
			r.Fatal("GPU memory is a slice")
		}
	})
}
