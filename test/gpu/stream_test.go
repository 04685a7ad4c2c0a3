package gpu

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func plus(p []byte, n byte) []byte {
	p = bytes.Clone(p)
	for i := range p {
		p[i] += n
	}
	return p
}

func TestGPUStreamOrdersEachOperationWithItsKernels(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts, func(r *rig.Streams) {
		d, giver, taker := r.Duo(weft.Config{}), r.Stream(), r.Stream()
		flag, flags := r.Words(d.Y, d.A)
		signals := uint64(0)
		for id, size := range []int{8, 5001, 300 << 10} {
			source, out := r.Block("device", size), r.Block("device", size)
			in, result := r.Block("device", size), r.Block("device", size)
			_, intoIn := r.Expose(d.Y, in.Buffer, d.A)
			_, fromOut := r.Expose(d.X, out.Buffer, d.B)
			source.Set(rig.Payload(id, size))
			signal := func(buf weft.Buffer) cuda.Op {
				return cuda.PutSignal(intoIn, 0, buf, weft.Signal{In: flags, Value: 1, Add: true})
			}
			signalled := func() cuda.Op {
				signals++
				return cuda.WaitUntil(flag, 0, weft.Condition{Is: weft.GreaterOrEqual, Value: signals, From: d.B})
			}
			var st weft.Status
			for i, way := range [][2][]cuda.Op{
				{{cuda.Send(d.A, 7, out.Buffer)}, {cuda.Recv(d.B, rig.AnyTag, in.Buffer, &st)}},
				{{signal(out.Buffer)}, {signalled()}},
				{{cuda.Put(intoIn, 0, out.Buffer), signal(weft.Buffer{})}, {signalled()}},
				{{signal(weft.Buffer{})}, {signalled(), cuda.Get(fromOut, 0, in.Buffer)}},
			} {
				// The taker goes first, so none of its calls can have waited for the data.
				for _, op := range way[1] {
					r.OK(taker.Enqueue(r.Ctx, op))
				}
				r.OK(taker.Add(result, in, 100, 0))
				r.OK(giver.Add(out, source, byte(i+1), 5*time.Millisecond))
				for _, op := range way[0] {
					r.OK(giver.Enqueue(r.Ctx, op))
				}
				if i < 3 { // a send or put has taken its bytes before later work changes them
					r.OK(giver.Add(out, source, 0, 0))
				}
				r.OK(errors.Join(giver.Sync(r.Ctx), taker.Sync(r.Ctx)))
				result.Holds(plus(rig.Payload(id, size), byte(i+101)), fmt.Sprint("way ", i))
			}
			if st.Tag != 7 || st.Len != size {
				r.Fatalf("the status is %+v", st)
			}
		}
	})
}

func TestGPUMessageOrderIsDecidedWhenASendFires(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts, func(r *rig.Streams) {
		d, late, early, b := r.Duo(weft.Config{}), r.Stream(), r.Stream(), r.Block("device", 8)
		r.OK(late.Enqueue(r.Ctx, cuda.Recv(d.A, rig.AnyTag, weft.Buffer{}, nil)))
		r.OK(late.Enqueue(r.Ctx, cuda.Send(d.A, 1, b.Buffer)))
		r.OK(early.Enqueue(r.Ctx, cuda.Send(d.A, 2, b.Buffer)))
		for _, want := range []weft.Tag{2, 1} {
			st, err := d.B.RecvMatch(r.Ctx, rig.AnyTag, weft.Bytes(make([]byte, 8)))
			r.OK(err)
			if st.Tag != want {
				r.Fatalf("got tag %d, want %d", st.Tag, want)
			}
			r.Send(d.B, 0, 0, 0)
		}
	})
}

func TestGPUBothSidesExchangeLargeMessagesInOneCall(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts, func(r *rig.Streams) {
		d := r.Duo(weft.Config{})
		streams := []*rig.Stream{r.Stream(), r.Stream()}
		ins := []*rig.Block{r.Block("device", rig.Large), r.Block("device", rig.Large)}
		outs := []weft.Buffer{
			r.Block("device", rig.Large).Set(rig.Payload(0, rig.Large)),
			r.Block("device", rig.Large).Set(rig.Payload(1, rig.Large)),
		}
		for i, ep := range []*weft.Endpoint{d.A, d.B} {
			r.OK(streams[i].Enqueue(r.Ctx, cuda.Send(ep, 1, outs[i]), cuda.Recv(ep, rig.AnyTag, ins[i].Buffer, nil)))
		}
		for i, s := range streams {
			r.OK(s.Sync(r.Ctx))
			ins[i].Holds(rig.Payload(1-i, rig.Large), "the exchange")
		}
	})
}

const (
	manyStreams  = 64
	streamRounds = 5
)

// The shuffler waits for a message from each stream, and only then returns them in
// random order. So one stream that is stuck behind another stops them all.
var shufflerRole = rig.PeerRole("gpu-shuffler", func(ctx context.Context, ep *weft.Endpoint) error {
	device, err := cuda.Open(0)
	if err != nil {
		return err
	}
	const most = 200 << 10
	m, err := device.Alloc(cuda.OnDevice, manyStreams*most)
	for range streamRounds {
		var got [manyStreams]weft.Status
		for i := 0; i < manyStreams && err == nil; i++ {
			got[i], err = ep.RecvMatch(ctx, rig.AnyTag, m.Slice(i*most, (i+1)*most))
		}
		for _, i := range rand.Perm(manyStreams) {
			if err == nil {
				err = ep.Send(ctx, got[i].Tag, m.Slice(i*most, i*most+got[i].Len))
			}
		}
	}
	return errors.Join(err, ep.Close())
})

func TestGPUManyStreamsShareAnEndpoint(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts, func(r *rig.Streams) {
		for _, path := range rig.RealPaths() {
			r.Use(path)
			ep, _ := r.Spawn(shufflerRole)
			var results []<-chan error
			var streams []*rig.Stream
			var values, replies []*rig.Block
			for id := range manyStreams {
				size := []int{8, 1, 5001, 200 << 10}[id%4]
				streams = append(streams, r.Stream())
				values, replies = append(values, r.Block("device", size)), append(replies, r.Block("device", size))
				values[id].Set(rig.Payload(id, size))
			}
			for id, s := range streams {
				results = append(results, rig.Async(func() (err error) {
					value, reply, tag := values[id], replies[id], weft.Tag(id)
					for i := 0; i < streamRounds && err == nil; i++ {
						err = errors.Join(
							s.Add(value, value, 1, rand.N(2*time.Millisecond)),
							s.Enqueue(r.Ctx, cuda.Send(ep, tag, value.Buffer)),
							s.Enqueue(r.Ctx, cuda.Recv(ep, weft.Match{Tag: tag}, reply.Buffer, nil)),
							s.Add(value, reply, 2, rand.N(time.Millisecond)))
					}
					return errors.Join(err, s.Sync(r.Ctx))
				}))
			}
			for id, result := range results {
				r.OK(<-result)
				values[id].Holds(plus(rig.Payload(id, values[id].Len()), 3*streamRounds), fmt.Sprint("stream ", id))
			}
		}
	})
}

// One goroutine could not do this if a call waited.
func TestGPUStreamsThatDoNotParkNeverBlockTheirCaller(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts[:2], func(r *rig.Streams) {
		d := r.Duo(weft.Config{})
		var streams []*rig.Stream
		var ins []*rig.Block
		for id := range manyStreams {
			s, in := r.Stream(), r.Block("device", 100)
			r.OK(s.Enqueue(r.Ctx, cuda.Recv(d.B, weft.Match{Tag: weft.Tag(id)}, in.Buffer, nil)))
			r.OK(s.Add(in, in, 1, 0))
			streams, ins = append(streams, s), append(ins, in)
		}
		r.OK(r.Alloc(cuda.OnDevice, 8).Free()) // which waits for all of the GPU's work
		for _, id := range rand.Perm(manyStreams) {
			r.Send(d.A, weft.Tag(id), id, 100)
			r.OK(streams[id].Sync(r.Ctx))
			ins[id].Holds(plus(rig.Payload(id, 100), 1), fmt.Sprint("stream ", id))
		}
	})
}

func TestGPUParkedStreamsLeaveRoomForWeftsCopies(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts[2:], func(r *rig.Streams) {
		d := r.Duo(weft.Config{})
		const size = 1 << 20
		host, spare := r.Block("pinned", size), r.Alloc(cuda.OnDevice, size)
		streams, ins := make([]*rig.Stream, gpu.MaxParked+1), make([]*rig.Block, gpu.MaxParked+1)
		for i := range streams {
			streams[i], ins[i] = r.Stream(), r.Block("device", size)
		}
		out := r.Block("device", size)
		for round := range 12 {
			for i, s := range streams[:gpu.MaxParked] {
				r.OK(s.Enqueue(r.Ctx, cuda.Recv(d.B, weft.Match{Tag: weft.Tag(i)}, ins[i].Buffer, nil)))
				// These block queues of the copy engines too.
				r.Foreign.Do(func() error {
					err := s.Handle.Copy(uintptr(host.Pointer()), uintptr(ins[i].Pointer()), size)
					return errors.Join(err, s.Handle.Copy(spare.Pointer(), uintptr(host.Pointer()), size))
				})
				r.OK(s.Add(ins[i], ins[i], 0, 0))
			}
			if last := streams[gpu.MaxParked]; round == 0 {
				extra := cuda.Recv(d.B, weft.Match{Tag: 99}, weft.Buffer{}, nil)
				r.Is(last.Enqueue(r.Soon(), extra), context.DeadlineExceeded, "may not park")
				r.Is(last.Sync(r.Ctx), context.DeadlineExceeded)
			}
			for i, s := range streams[:gpu.MaxParked] {
				want := rig.Payload(round, []int{1, 8, rig.Eager, size}[round%4])
				if round%3 == 0 {
					r.OK(d.A.Send(r.Ctx, weft.Tag(i), weft.Bytes(want)))
				} else {
					r.OK(d.A.Send(r.Ctx, weft.Tag(i), out.Set(want)))
				}
				r.OK(s.Sync(r.Ctx))
				if !bytes.HasPrefix(ins[i].Bytes(), want) {
					r.Fatalf("round %d: stream %d has other bytes", round, i)
				}
			}
		}
	})
}

func TestGPUNoStreamWaitsForEver(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts, func(r *rig.Streams) {
		for _, c := range []struct {
			name string
			want error
		}{
			{"killed", weft.ErrPeerLost}, {"deadline", context.DeadlineExceeded}, {"endpoint", net.ErrClosed},
			{"node", net.ErrClosed}, {"stream", net.ErrClosed},
		} {
			node := r.Open(weft.Config{CloseTimeout: rig.Moment})
			ep, child := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole})
			flag, err := node.Allocate(8, weft.CanAtomic)
			r.OK(err)
			b, ctx := r.Block("device", rig.Large), r.Ctx
			streams := []*rig.Stream{r.Stream(), r.Stream(), r.Stream()}
			child.Stop()
			if c.name == "deadline" {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, 300*time.Millisecond)
				defer cancel()
			}
			for i, ops := range [][]cuda.Op{
				{cuda.Recv(ep, rig.AnyTag, b.Buffer, nil), cuda.WaitUntil(flag, 0, weft.Condition{Is: weft.NotEqual})},
				{cuda.Send(ep, 1, b.Buffer)},
				{cuda.WaitUntil(flag, 0, weft.Condition{Is: weft.NotEqual, From: ep})},
			} {
				s := streams[i]
				r.OK(s.Enqueue(ctx, ops...))
				r.OK(s.Add(b, b, 0, 0))
				r.OK(s.Enqueue(r.Ctx, cuda.Recv(ep, rig.AnyTag, b.Buffer, nil)))
			}
			switch c.name {
			case "killed":
				child.Signal(syscall.SIGKILL)
			case "endpoint":
				_ = ep.Close() // the peer cannot answer
			case "node":
				_ = node.Close()
			}
			for i, s := range streams {
				if c.name == "stream" {
					err = s.Close()
				} else {
					err = s.Sync(r.Ctx)
					r.OK(errors.Join(s.Add(b, b, 0, 0), s.Sync(r.Ctx), s.Close())) // the error is told once
				}
				if !errors.Is(err, c.want) {
					r.Fatalf("%s: stream %d has the error %v, want %v", c.name, i, err, c.want)
				}
				if s.Handle != 0 {
					r.Foreign.Do(s.Handle.Synchronize)
				}
			}
			ep.Abort()
			r.OK(flag.Close())
		}
	})
}

func TestGPUFailedStreamSendsNothingMore(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts, func(r *rig.Streams) {
		d, s, b := r.Duo(weft.Config{}), r.Stream(), r.Block("device", 8)
		r.OK(s.Enqueue(r.Ctx, cuda.Recv(d.B, rig.AnyTag, b.Buffer, nil)))
		r.OK(s.Enqueue(r.Ctx, cuda.Send(d.B, 1, b.Buffer)))
		r.Is(s.Sync(r.Soon()), context.DeadlineExceeded)
		r.Send(d.A, 1, 0, 9)
		r.Eventually("the stream refuses work", func() bool {
			return errors.Is(s.Do(r.Ctx, func(uintptr) error { return nil }), weft.ErrTruncated)
		})
		r.Is(s.Sync(r.Ctx), weft.ErrTruncated)
		r.OK(errors.Join(s.Enqueue(r.Ctx, cuda.Send(d.B, 2, b.Buffer)), s.Sync(r.Ctx)))
		if st, err := d.A.Probe(r.Ctx, rig.AnyTag); err != nil || st.Tag != 2 {
			r.Fatalf("the first message has tag %d, with error %v", st.Tag, err)
		}
		r.Is(s.Enqueue(r.Ctx, cuda.Op{}), nil, "is zero")
		r.Is(s.Launch(r.Ctx, r.Kernel, 1, 1, 0), nil, "takes 5 arguments")
		r.Is(s.Enqueue(r.Ctx, make([]cuda.Op, 1025)...), weft.ErrLimit)
		r.OK(s.Close())
		r.Is(s.Enqueue(r.Ctx, cuda.Send(d.B, 2, b.Buffer)), net.ErrClosed)
	})
}

func TestGPUStreamThatHasDrainedHasSent(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts[2:], func(r *rig.Streams) {
		d, s, b := r.Duo(weft.Config{}), r.Stream(), r.Block("device", 8)
		for id := range 20 {
			r.OK(s.Enqueue(r.Ctx, cuda.Send(d.A, 1, b.Set(rig.Payload(id, 8)))))
			r.Foreign.Do(s.Handle.Synchronize)
			r.Send(d.A, 1, 99, 8)
			r.Recv(d.B, 1, id, 8)
			r.Recv(d.B, 1, 99, 8)
		}
	})
}

func TestGPUSyncLeavesNothingBehind(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts, func(r *rig.Streams) {
		d, s := r.Duo(weft.Config{}), r.Stream()
		r.OK(s.Enqueue(r.Ctx, cuda.Recv(d.B, rig.AnyTag, weft.Buffer{}, nil)))
		for range 100 {
			ctx, cancel := context.WithTimeout(r.Ctx, 200*time.Microsecond)
			r.Is(s.Sync(ctx), context.DeadlineExceeded)
			cancel()
		}
		r.OK(s.Enqueue(r.Ctx, cuda.Send(d.B, 1, weft.Buffer{})))
		r.Send(d.A, 1, 0, 0)
		for range 1000 {
			given := false
			r.OK(errors.Join(s.Sync(r.Ctx), s.Do(r.Ctx, func(uintptr) error { given = true; return nil })))
			if !given {
				r.Fatal("Do after Sync did not run at once")
			}
		}
	})
}

func TestGPUWorkGoesOnBesideACapture(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts[2:], func(r *rig.Streams) {
		d, captured, other := r.Duo(weft.Config{}), r.Stream(), r.Stream()
		var in *rig.Block
		r.Foreign.Capture(captured.Handle, func() {
			in = r.Block("device", rig.Large)
			r.Is(captured.Enqueue(r.Ctx, cuda.Send(d.A, 1, in.Buffer)), nil, "captured in a graph")
			// So long a kernel has the GPU's health checked.
			r.OK(errors.Join(other.Add(in, in, 0, 100*time.Millisecond), other.Sync(r.Ctx)))
			r.Carry(d, r.Block("device", rig.Large).Set(rig.Payload(1, rig.Large)), in.Buffer)
		})
		in.Holds(rig.Payload(1, rig.Large), "the message")
	})
}

func TestGPUSnapshotExplainsAParkedStream(t *testing.T) {
	rig.OnStreams(t, rig.StreamSorts, func(r *rig.Streams) {
		d, s, in := r.Duo(weft.Config{}), r.Stream(), r.Block("device", 100)
		recv := cuda.Recv(d.B, weft.Match{Tag: 7}, in.Buffer, nil)
		r.OK(errors.Join(s.Add(in, in, 0, time.Second), s.Enqueue(r.Ctx, recv)))
		r.Says(d.Y, "GPU stream 0x", "its earlier work on the GPU has not finished, which holds back its receive for tag 7")
		r.Send(d.A, 8, 0, 100)
		o := r.Says(d.Y, "GPU stream 0x", "its later work is held behind its receive for tag 7")
		if strings.HasPrefix(o.What, "parked") != (r.Sort == "wrapped") {
			r.Fatal(o)
		}
		r.Says(d.Y, "receive for tag 7 has waited", "1 unmatched message carries tag 8")
		r.Send(d.A, 7, 0, 100)
		r.OK(s.Sync(r.Ctx))
		if len(r.Snapshot(d.Y).Pending) != 0 {
			r.Fatal(r.Snapshot(d.Y))
		}
	})
}
