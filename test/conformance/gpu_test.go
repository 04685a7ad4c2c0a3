package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// everyPair runs test from each main kind to each, and between each foreign kind and the GPU.
func everyPair(t *testing.T, test func(r *rig.GPU, d rig.Duo, from, to string)) {
	t.Helper()
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		d := r.Duo(weft.Config{})
		for _, from := range rig.MainKinds {
			for _, to := range rig.MainKinds {
				if !testing.Short() || from == "device" || to == "device" {
					test(r, d, from, to)
				}
			}
		}
		for _, kind := range rig.ForeignKinds {
			if r.Path == "shm" {
				test(r, d, kind, "device")
				test(r, d, "device", kind)
			}
		}
	}))
}

func TestGPUTaggedMessagesGoBetweenAllKinds(t *testing.T) {
	everyPair(t, func(r *rig.GPU, d rig.Duo, from, to string) {
		most := rig.GPUSizes[len(rig.GPUSizes)-1]
		out, in := r.Block(from, most), r.Block(to, most)
		for id, size := range rig.GPUSizes {
			want := rig.Payload(id, size)
			if st := r.Carry(d, out.Set(want), in.Buffer); st.Len != size {
				r.Fatalf("%s to %s: got %d bytes of %d", from, to, st.Len, size)
			}
			in.Holds(want, from+" to "+to)
		}
	})
}

func TestGPUActiveMessagesGoBetweenAllKinds(t *testing.T) {
	id := 0
	everyPair(t, func(r *rig.GPU, d rig.Duo, from, to string) {
		id++
		const most = 300 << 10
		out, kept, back := r.Block(from, most), r.Block(to, most), r.Block(from, most)
		r.OK(d.Y.Handle(id, func(ctx context.Context, m weft.Message) {
			if err := m.Fetch(ctx, kept.Buffer); err != nil || string(m.Header()) != "head" {
				r.Errorf("header %q, error %v", m.Header(), err)
			}
			if err := m.Reply(ctx, kept.Slice(0, m.Len())); err != nil {
				r.Error(err)
			}
		}))
		for i, size := range []int{0, 9, rig.Eager - 4, rig.Eager - 3, most} {
			want := rig.Payload(i, size)
			n, err := d.A.Call(r.Ctx, id, []byte("head"), out.Set(want), back.Buffer)
			r.OK(err)
			if n != size {
				r.Fatalf("the reply has %d bytes, want %d", n, size)
			}
			kept.Holds(want, from+" to "+to)
			back.Holds(want, to+" back to "+from)
		}
		r.OK(d.A.Flush(r.Ctx))
	})
}

func TestGPUMemoryTakesWhatHasAnUnknownSize(t *testing.T) {
	id := 0
	everyPair(t, func(r *rig.GPU, d rig.Duo, from, to string) {
		id++
		const most = 300 << 10
		out, kept, back := r.Block(from, most), r.Block(to, most), r.Block(from, most)
		r.OK(d.Y.Serve(id, 1, func(ctx context.Context, in *weft.Incoming) error {
			part := kept.Buffer.Slice(0, in.Len())
			return errors.Join(in.Fetch(ctx, part), in.ReplyWith(ctx, in.Header, part))
		}))
		within := func(b *rig.Block) weft.Allocator {
			return func(size int) (weft.Buffer, error) { return b.Buffer.Slice(0, size), nil }
		}
		for i, size := range []int{9, most} {
			want := rig.Payload(i, size)
			reply, err := d.A.CallFunc(r.Ctx, id, []byte("head"), out.Set(want), within(back))
			r.OK(err)
			r.Same("the reply's header", reply.Header, []byte("head"))
			back.Holds(want, "a reply from "+to+" to "+from)

			want = rig.Payload(i+2, size)
			var send weft.Request
			r.OK(d.A.StartSend(&send, 1, out.Set(want)))
			_, err = d.B.RecvFunc(r.Ctx, weft.Match{Tag: 1}, within(kept))
			r.OK(err)
			r.Wait(&send)
			kept.Holds(want, "a message from "+from+" to "+to)
		}
	})
}

func TestGPUPutAndGetGoBetweenAllKinds(t *testing.T) {
	everyPair(t, func(r *rig.GPU, d rig.Duo, from, to string) {
		most := rig.GPUSizes[len(rig.GPUSizes)-1]
		out, target, back := r.Block(from, most), r.Block(to, most), r.Block(from, most)
		_, remote := r.Expose(d.Y, target.Buffer, d.A)
		for id, size := range rig.GPUSizes {
			want := rig.Payload(id, size)
			r.OK(remote.Put(r.Ctx, 0, out.Set(want)))
			r.OK(remote.Flush(r.Ctx))
			target.Holds(want, "put from "+from+" to "+to)
			r.OK(remote.Get(r.Ctx, 0, back.Slice(0, size)))
			back.Holds(want, "get from "+to+" to "+from)
		}
	})
}

func TestGPUBatchesMixKinds(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		d, random := r.Duo(weft.Config{}), rand.New(rand.NewPCG(1, 2))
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
			target, source := r.Block(c.target, size), rig.Payload(c.count, size)
			_, remote := r.Expose(d.Y, target.Buffer, d.A)
			var outs, ins []*rig.Block
			var wantBack [][]byte
			for _, kind := range c.local {
				outs, ins = append(outs, r.Block(kind, size)), append(ins, r.Block(kind, size))
				outs[len(outs)-1].Set(source)
				wantBack = append(wantBack, bytes.Repeat([]byte{rig.Poison}, size))
			}
			var puts, gets []weft.Block
			want := bytes.Repeat([]byte{rig.Poison}, size)
			for i, place := range random.Perm(c.count) {
				k, at, n := i%len(outs), i*c.most, random.IntN(c.most+1)
				puts = append(puts, weft.Block{Offset: place * c.most, Buffer: outs[k].Slice(at, at+n)})
				gets = append(gets, weft.Block{Offset: place * c.most, Buffer: ins[k].Slice(at, at+n)})
				copy(want[place*c.most:], source[at:at+n])
				copy(wantBack[k][at:], source[at:at+n])
			}
			r.OK(remote.PutBatch(r.Ctx, puts))
			r.OK(remote.Flush(r.Ctx))
			target.Holds(want, fmt.Sprint("put of ", c))
			r.OK(remote.GetBatch(r.Ctx, gets))
			for k, in := range ins {
				in.Holds(wantBack[k], fmt.Sprint("get of ", c))
			}
		}
	}))
}

func TestGPUOrderHoldsAcrossKindsAndSizes(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		// So little credit has some messages throttled.
		d, random := r.Duo(weft.Config{MaxUnmatchedBytes: 100 << 10}), rand.New(rand.NewPCG(3, 4))
		const count = 60
		for _, receivesFirst := range []bool{false, true} {
			var sends, recvs [count]weft.Request
			var outs, ins [count]*rig.Block
			for i := range count {
				size := rig.GPUSizes[random.IntN(len(rig.GPUSizes)-1)]
				outs[i], ins[i] = r.Block(rig.MainKinds[random.IntN(3)], size), r.Block(rig.MainKinds[random.IntN(3)], size)
				outs[i].Set(rig.Payload(i, size))
			}
			for _, receive := range []bool{receivesFirst, !receivesFirst} {
				for i := range count {
					if receive {
						r.OK(d.B.StartRecv(&recvs[i], rig.AnyTag, ins[i].Buffer))
					} else {
						r.OK(d.A.StartSend(&sends[i], weft.Tag(i), outs[i].Buffer))
					}
				}
				time.Sleep(rig.Moment)
			}
			for i, in := range ins {
				r.Wait(&sends[i], &recvs[i])
				in.Holds(rig.Payload(i, in.Len()), fmt.Sprint("message ", i))
			}
		}
		if d.A.Stats().Throttled == 0 {
			r.Fatal("no message was throttled")
		}
	}))
}

func TestGPUTruncationIsLocal(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		d, out := r.Duo(weft.Config{}), r.Block("device", rig.Large)
		for id, c := range [][2]int{{100, 7}, {rig.Large, 9}, {rig.Large, 1 << 20}} {
			var send weft.Request
			in, want := r.Block("device", c[1]), rig.Payload(id, c[0])
			r.OK(d.A.StartSend(&send, 1, out.Set(want)))
			_, err := d.B.Recv(r.Ctx, 1, in.Buffer)
			r.Is(err, weft.ErrTruncated)
			r.Wait(&send)
			in.Holds(want[:c[1]], "the start of the message")
		}
	}))
}

func TestGPUCancelAtAnyMomentLetsGoOfBothBuffers(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		d, random := r.Duo(weft.Config{}), rand.New(rand.NewPCG(5, 6))
		out, in := r.Block("device", rig.Large), r.Block("device", rig.Large)
		scribble := bytes.Repeat([]byte{rig.Poison}, rig.Large)
		for id := 0; id < 18 || id < 60 && !testing.Short(); id++ {
			var send, recv weft.Request
			want := rig.Payload(id, []int{100, 300 << 10, rig.Large}[id%3])
			r.OK(d.B.StartRecv(&recv, weft.Match{Tag: weft.Tag(id)}, in.Buffer))
			r.OK(d.A.StartSend(&send, weft.Tag(id), out.Set(want)))
			for range random.IntN(1 << random.IntN(12)) {
				send.Done()
				recv.Done()
			}
			if id%2 == 0 {
				send.Cancel()
				out.Set(scribble[:len(want)])
				r.OK(d.A.Flush(r.Ctx))
				recv.Cancel()
			} else {
				recv.Cancel()
				send.Cancel()
			}
			if _, err := recv.Wait(r.Ctx); err == nil && !bytes.Equal(in.Bytes()[:len(want)], want) {
				r.Fatalf("round %d: the receive succeeded with other bytes", id)
			}
			in.Set(scribble)
			r.OK(d.A.Flush(r.Ctx))
			in.Holds(scribble, "after the cancel")
		}
		r.Carry(d, out.Set(rig.Payload(0, rig.Large)), in.Buffer)
		in.Holds(rig.Payload(0, rig.Large), "the next message")
	}))
}

func TestGPUCancelledReceiveLeavesItsMessageForTheNext(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		const size = 600 << 10
		d, random := r.Duo(weft.Config{}), rand.New(rand.NewPCG(9, 10))
		out, ins := r.Block("device", size), []*rig.Block{r.Block("device", size), r.Block("pinned", size)}
		for id := range 24 {
			var send, recv weft.Request
			want, in := rig.Payload(id, size), ins[id%2]
			r.OK(d.A.StartSend(&send, 1, out.Set(want)))
			r.OK(d.B.StartRecv(&recv, rig.AnyTag, in.Buffer))
			for range random.IntN(1 << random.IntN(10)) {
				send.Done()
				recv.Done()
			}
			recv.Cancel()
			_, err := recv.Wait(r.Ctx)
			if rig.GaveUp(err) {
				in = ins[1-id%2]
				_, err = d.B.RecvMatch(r.Ctx, rig.AnyTag, in.Buffer)
			}
			r.OK(err)
			r.Wait(&send)
			in.Holds(want, "the message")
		}
	}))
}

func TestGPUDataIsThereAtItsSignalFlushOrMessage(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		d := r.Duo(weft.Config{})
		const most = 600 << 10
		target := r.Block("device", most)
		_, remote := r.Expose(d.Y, target.Buffer, d.A)
		flag, flags := r.Words(d.Y, d.A)
		outs := []*rig.Block{r.Block("plain", most), r.Block("device", most)}
		for id := range 60 {
			want := rig.Payload(id, []int{8, 20 << 10, 100 << 10, most, 3}[id%5])
			switch out := outs[id%2].Set(want); id % 3 {
			case 0:
				r.OK(remote.PutSignal(r.Ctx, 0, out, weft.Signal{In: flags, Value: uint64(id + 1)}))
				_, err := flag.WaitUntil(r.Ctx, 0, weft.Condition{Is: weft.Equal, Value: uint64(id + 1)})
				r.OK(err)
			case 1:
				r.OK(remote.Put(r.Ctx, 0, out))
				r.OK(remote.Flush(r.Ctx))
			default:
				r.OK(remote.Put(r.Ctx, 0, out))
				r.OK(d.A.Fence(r.Ctx))
				r.Carry(d, weft.Buffer{}, weft.Buffer{})
			}
			// The end comes last, so it is read first.
			end := make([]byte, min(len(want), 8))
			r.OK(cuda.Copy(weft.Bytes(end), target.Slice(len(want)-len(end), len(want))))
			if !bytes.HasSuffix(want, end) {
				r.Fatalf("round %d: %d bytes had not reached the GPU", id, len(want))
			}
		}
	}))
}

func TestGPUNothingLandsAfterARegionCloses(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		d := r.Duo(weft.Config{})
		out, target := r.Block("device", rig.Large), r.Block("device", rig.Large)
		clean := bytes.Repeat([]byte{rig.Poison}, rig.Large)
		out.Set(rig.Payload(1, rig.Large))
		for round := range 12 {
			region, remote := r.Expose(d.Y, target.Buffer, d.A)
			ended := rig.Async(func() (err error) {
				for err == nil {
					err = remote.Put(r.Ctx, 0, out.Slice(0, []int{100, rig.Large}[round%2]))
					if err == nil && round%3 == 0 {
						err = remote.Get(r.Ctx, 0, out.Buffer)
					}
				}
				return err
			})
			time.Sleep(time.Duration(round) * 300 * time.Microsecond)
			r.OK(region.Close())
			target.Set(clean)
			r.Is(<-ended, weft.ErrKeyRefused)
			_ = d.A.Flush(r.Ctx) // it may report a dropped write
			target.Holds(clean, "after Close")
		}
	}))
}

func TestGPUCloseDelivers(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		d := r.Duo(weft.Config{})
		var sends [2]weft.Request
		for id, size := range []int{rig.Large, 100} {
			r.OK(d.A.StartSend(&sends[id], weft.Tag(id), r.Block("device", size).Set(rig.Payload(id, size))))
		}
		closed, in, small := rig.Async(d.A.Close), r.Block("device", rig.Large), r.Block("device", 100)
		_, err := d.B.Recv(r.Ctx, 0, in.Buffer)
		r.OK(errors.Join(err, <-closed))
		in.Holds(rig.Payload(0, rig.Large), "the large message")
		time.Sleep(rig.Moment) // so that the connection is gone
		_, err = d.B.Recv(r.Ctx, 1, small.Buffer)
		r.OK(err)
		small.Holds(rig.Payload(1, 100), "the small message")
	}))
}

func TestGPUFreedMemoryFailsOnlyItsOwnOperation(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		d := r.Duo(weft.Config{})
		for _, size := range []int{100, rig.Large} {
			for _, kind := range []string{"device", "pinned"} {
				gone, good, target := r.Block(kind, size), r.Block("device", size), r.Block("device", size)
				_, remote := r.Expose(d.Y, target.Buffer, d.A)
				_, again := r.Expose(d.Y, target.Buffer, d.A)
				r.OK(gone.Memory.Free())
				r.Is(gone.Memory.Free(), nil, "freed")

				var other weft.Request
				r.OK(d.B.StartRecv(&other, rig.AnyTag, good.Buffer))
				r.Is(d.A.Send(r.Ctx, 1, gone.Buffer), nil, "freed")
				other.Cancel()
				r.OK(d.A.StartSend(new(weft.Request), 2, good.Buffer))
				_, err := d.B.Recv(r.Ctx, 2, gone.Buffer)
				r.Is(err, nil, "freed")
				r.Is(remote.Put(r.Ctx, 0, gone.Buffer), nil, "freed")
				r.Is(remote.Get(r.Ctx, 0, gone.Buffer), nil, "freed")
				r.Is(cuda.Copy(gone.Buffer, good.Buffer), nil, "freed")

				r.OK(d.A.Flush(r.Ctx))
				r.OK(target.Memory.Free())
				r.Is(again.Get(r.Ctx, 0, good.Buffer), weft.ErrKeyRefused)
				r.Is(errors.Join(remote.Put(r.Ctx, 0, good.Buffer), d.A.Flush(r.Ctx)), weft.ErrKeyRefused)
			}
		}
		in := r.Block("device", rig.Large)
		r.Carry(d, r.Block("device", rig.Large).Set(rig.Payload(1, rig.Large)), in.Buffer)
		in.Holds(rig.Payload(1, rig.Large), "the next message")
	}))
}
