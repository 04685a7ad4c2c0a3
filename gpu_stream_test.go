package weft_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// streamRig tests one sort of stream.
type streamRig struct {
	*gpuRig
	sort   string
	kernel *cuda.Kernel
	raw    libcuda.Kernel // the same, as another library has it
}

func onStreams(t *testing.T, sorts []string, test func(*streamRig)) {
	t.Helper()
	for _, sort := range sorts {
		t.Run(sort, func(t *testing.T) {
			onGPU(t, func(g *gpuRig) {
				r := &streamRig{gpuRig: g, sort: sort}
				var err error
				r.kernel, err = r.gpu.LoadKernel(r.ctx, gputest.SlowAdd, "slow_add")
				r.ok(err)
				r.foreign.Do(func() (err error) { r.raw, err = libcuda.LoadKernel(gputest.SlowAdd, "slow_add"); return err })
				test(r)
			})
		})
	}
}

var everySort = []string{"own", "adopted", "wrapped"}

type stream struct {
	*cuda.Stream
	r      *streamRig
	handle libcuda.Stream // of the caller's
}

func (r *streamRig) stream() *stream {
	r.Helper()
	s := &stream{r: r}
	var err error
	switch r.sort {
	case "own":
		s.Stream, err = r.gpu.NewStream()
	case "adopted":
		s.handle = r.foreign.Stream()
		s.Stream, err = r.gpu.AdoptStream(uintptr(s.handle))
	default:
		s.handle = r.foreign.Stream()
		s.Stream, err = r.gpu.WrapStream(uintptr(s.handle))
	}
	r.ok(err)
	r.Cleanup(func() { _ = s.Close() })
	return s
}

// add launches slow_add as the sort of stream is meant to be given work.
func (s *stream) add(dst, src *block, n byte, delay time.Duration) (err error) {
	r, args := s.r, []uint64{dst.pointer(), src.pointer(), uint64(dst.Len()), uint64(n), uint64(delay)}
	switch r.sort {
	case "own":
		return s.Launch(r.ctx, r.kernel, 1, 256, args...)
	case "adopted":
		return s.Do(r.ctx, func(handle uintptr) error { return libcuda.Stream(handle).Launch(r.raw, 1, 256, args...) })
	}
	r.foreign.Do(func() error { return s.handle.Launch(r.raw, 1, 256, args...) })
	return nil
}

func plus(p []byte, n byte) []byte {
	p = bytes.Clone(p)
	for i := range p {
		p[i] += n
	}
	return p
}

func TestGPUStreamOrdersEachOperationWithItsKernels(t *testing.T) {
	onStreams(t, everySort, func(r *streamRig) {
		d, giver, taker := r.duo(weft.Config{}), r.stream(), r.stream()
		flag, flags := r.words(d.y, d.a)
		signals := uint64(0)
		for id, size := range []int{8, 5001, 300 << 10} {
			source, out, in, result := r.block("device", size), r.block("device", size), r.block("device", size), r.block("device", size)
			_, intoIn := r.expose(d.y, in.Buffer, d.a)
			_, fromOut := r.expose(d.x, out.Buffer, d.b)
			source.set(payload(id, size))
			signal := func(buf weft.Buffer) cuda.Op {
				return cuda.PutSignal(intoIn, 0, buf, weft.Signal{In: flags, Value: 1, Add: true})
			}
			signalled := func() cuda.Op {
				signals++
				return cuda.WaitUntil(flag, 0, weft.Condition{Is: weft.GreaterOrEqual, Value: signals, From: d.b})
			}
			var st weft.Status
			for i, way := range [][2][]cuda.Op{
				{{cuda.Send(d.a, 7, out.Buffer)}, {cuda.Recv(d.b, anyTag, in.Buffer, &st)}},
				{{signal(out.Buffer)}, {signalled()}},
				{{cuda.Put(intoIn, 0, out.Buffer), signal(weft.Buffer{})}, {signalled()}},
				{{signal(weft.Buffer{})}, {signalled(), cuda.Get(fromOut, 0, in.Buffer)}},
			} {
				// The taker goes first, so none of its calls can have waited for the data.
				for _, op := range way[1] {
					r.ok(taker.Enqueue(r.ctx, op))
				}
				r.ok(taker.add(result, in, 100, 0))
				r.ok(giver.add(out, source, byte(i+1), 5*time.Millisecond))
				for _, op := range way[0] {
					r.ok(giver.Enqueue(r.ctx, op))
				}
				if i < 3 { // a send or put has taken its bytes before later work changes them
					r.ok(giver.add(out, source, 0, 0))
				}
				r.ok(errors.Join(giver.Sync(r.ctx), taker.Sync(r.ctx)))
				result.holds(plus(payload(id, size), byte(i+101)), fmt.Sprint("way ", i))
			}
			if st.Tag != 7 || st.Len != size {
				r.Fatalf("the status is %+v", st)
			}
		}
	})
}

func TestGPUMessageOrderIsDecidedWhenASendFires(t *testing.T) {
	onStreams(t, everySort, func(r *streamRig) {
		d, late, early, b := r.duo(weft.Config{}), r.stream(), r.stream(), r.block("device", 8)
		r.ok(late.Enqueue(r.ctx, cuda.Recv(d.a, anyTag, weft.Buffer{}, nil)))
		r.ok(late.Enqueue(r.ctx, cuda.Send(d.a, 1, b.Buffer)))
		r.ok(early.Enqueue(r.ctx, cuda.Send(d.a, 2, b.Buffer)))
		for _, want := range []weft.Tag{2, 1} {
			st, err := d.b.RecvMatch(r.ctx, anyTag, weft.Bytes(make([]byte, 8)))
			r.ok(err)
			if st.Tag != want {
				r.Fatalf("got tag %d, want %d", st.Tag, want)
			}
			r.send(d.b, 0, 0, 0)
		}
	})
}

func TestGPUBothSidesExchangeLargeMessagesInOneCall(t *testing.T) {
	onStreams(t, everySort, func(r *streamRig) {
		d := r.duo(weft.Config{})
		streams, ins := []*stream{r.stream(), r.stream()}, []*block{r.block("device", large), r.block("device", large)}
		outs := []weft.Buffer{r.block("device", large).set(payload(0, large)), r.block("device", large).set(payload(1, large))}
		for i, ep := range []*weft.Endpoint{d.a, d.b} {
			r.ok(streams[i].Enqueue(r.ctx, cuda.Send(ep, 1, outs[i]), cuda.Recv(ep, anyTag, ins[i].Buffer, nil)))
		}
		for i, s := range streams {
			r.ok(s.Sync(r.ctx))
			ins[i].holds(payload(1-i, large), "the exchange")
		}
	})
}

const (
	manyStreams  = 64
	streamRounds = 5
)

// The shuffler waits for a message from each stream, and only then returns them in
// random order. So one stream that is stuck behind another stops them all.
var shufflerRole = peerRole("gpu-shuffler", func(ctx context.Context, ep *weft.Endpoint) error {
	device, err := cuda.Open(0)
	if err != nil {
		return err
	}
	const most = 200 << 10
	m, err := device.Alloc(cuda.OnDevice, manyStreams*most)
	for range streamRounds {
		var got [manyStreams]weft.Status
		for i := 0; i < manyStreams && err == nil; i++ {
			got[i], err = ep.RecvMatch(ctx, anyTag, m.Slice(i*most, (i+1)*most))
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
	onStreams(t, everySort, func(r *streamRig) {
		for _, path := range realPaths() {
			r.use(path)
			ep, _ := r.spawn(shufflerRole)
			var results []<-chan error
			var streams []*stream
			var values, replies []*block
			for id := range manyStreams {
				size := []int{8, 1, 5001, 200 << 10}[id%4]
				streams, values, replies = append(streams, r.stream()), append(values, r.block("device", size)), append(replies, r.block("device", size))
				values[id].set(payload(id, size))
			}
			for id, s := range streams {
				results = append(results, async(func() (err error) {
					value, reply, tag := values[id], replies[id], weft.Tag(id)
					for i := 0; i < streamRounds && err == nil; i++ {
						err = errors.Join(
							s.add(value, value, 1, rand.N(2*time.Millisecond)),
							s.Enqueue(r.ctx, cuda.Send(ep, tag, value.Buffer)),
							s.Enqueue(r.ctx, cuda.Recv(ep, weft.Match{Tag: tag}, reply.Buffer, nil)),
							s.add(value, reply, 2, rand.N(time.Millisecond)))
					}
					return errors.Join(err, s.Sync(r.ctx))
				}))
			}
			for id, result := range results {
				r.ok(<-result)
				values[id].holds(plus(payload(id, values[id].Len()), 3*streamRounds), fmt.Sprint("stream ", id))
			}
		}
	})
}

// One goroutine could not do this if a call waited.
func TestGPUStreamsThatDoNotParkNeverBlockTheirCaller(t *testing.T) {
	onStreams(t, everySort[:2], func(r *streamRig) {
		d := r.duo(weft.Config{})
		var streams []*stream
		var ins []*block
		for id := range manyStreams {
			s, in := r.stream(), r.block("device", 100)
			r.ok(errors.Join(s.Enqueue(r.ctx, cuda.Recv(d.b, weft.Match{Tag: weft.Tag(id)}, in.Buffer, nil)), s.add(in, in, 1, 0)))
			streams, ins = append(streams, s), append(ins, in)
		}
		r.ok(r.alloc(cuda.OnDevice, 8).Free()) // which waits for all of the GPU's work
		for _, id := range rand.Perm(manyStreams) {
			r.send(d.a, weft.Tag(id), id, 100)
			r.ok(streams[id].Sync(r.ctx))
			ins[id].holds(plus(payload(id, 100), 1), fmt.Sprint("stream ", id))
		}
	})
}

func TestGPUParkedStreamsLeaveRoomForWeftsCopies(t *testing.T) {
	onStreams(t, everySort[2:], func(r *streamRig) {
		d := r.duo(weft.Config{})
		const size = 1 << 20
		host, spare := r.block("pinned", size), r.alloc(cuda.OnDevice, size)
		streams, ins := make([]*stream, gpu.MaxParked+1), make([]*block, gpu.MaxParked+1)
		for i := range streams {
			streams[i], ins[i] = r.stream(), r.block("device", size)
		}
		out := r.block("device", size)
		for round := range 12 {
			for i, s := range streams[:gpu.MaxParked] {
				r.ok(s.Enqueue(r.ctx, cuda.Recv(d.b, weft.Match{Tag: weft.Tag(i)}, ins[i].Buffer, nil)))
				// These block queues of the copy engines too.
				r.foreign.Do(func() error {
					return errors.Join(s.handle.Copy(uintptr(host.pointer()), uintptr(ins[i].pointer()), size), s.handle.Copy(spare.Pointer(), uintptr(host.pointer()), size))
				})
				r.ok(s.add(ins[i], ins[i], 0, 0))
			}
			if last := streams[gpu.MaxParked]; round == 0 {
				r.is(last.Enqueue(r.soon(), cuda.Recv(d.b, weft.Match{Tag: 99}, weft.Buffer{}, nil)), context.DeadlineExceeded, "may not park")
				r.is(last.Sync(r.ctx), context.DeadlineExceeded)
			}
			for i, s := range streams[:gpu.MaxParked] {
				want := payload(round, []int{1, 8, eager, size}[round%4])
				if round%3 == 0 {
					r.ok(d.a.Send(r.ctx, weft.Tag(i), weft.Bytes(want)))
				} else {
					r.ok(d.a.Send(r.ctx, weft.Tag(i), out.set(want)))
				}
				r.ok(s.Sync(r.ctx))
				if !bytes.HasPrefix(ins[i].bytes(), want) {
					r.Fatalf("round %d: stream %d has other bytes", round, i)
				}
			}
		}
	})
}

func TestGPUNoStreamWaitsForEver(t *testing.T) {
	onStreams(t, everySort, func(r *streamRig) {
		for _, c := range []struct {
			name string
			want error
		}{
			{"killed", weft.ErrPeerLost}, {"deadline", context.DeadlineExceeded}, {"endpoint", net.ErrClosed},
			{"node", net.ErrClosed}, {"stream", net.ErrClosed},
		} {
			node := r.open(weft.Config{CloseTimeout: moment})
			ep, child := r.spawnOn(node, testproc.Spec{Role: echoRole})
			flag, err := node.Allocate(8, weft.CanAtomic)
			r.ok(err)
			b, ctx := r.block("device", large), r.ctx
			streams := []*stream{r.stream(), r.stream(), r.stream()}
			child.Stop()
			if c.name == "deadline" {
				var cancel context.CancelFunc
				ctx, cancel = context.WithTimeout(ctx, 300*time.Millisecond)
				defer cancel()
			}
			for i, ops := range [][]cuda.Op{
				{cuda.Recv(ep, anyTag, b.Buffer, nil), cuda.WaitUntil(flag, 0, weft.Condition{Is: weft.NotEqual})},
				{cuda.Send(ep, 1, b.Buffer)},
				{cuda.WaitUntil(flag, 0, weft.Condition{Is: weft.NotEqual, From: ep})},
			} {
				s := streams[i]
				r.ok(errors.Join(s.Enqueue(ctx, ops...), s.add(b, b, 0, 0), s.Enqueue(r.ctx, cuda.Recv(ep, anyTag, b.Buffer, nil))))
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
					err = s.Sync(r.ctx)
					r.ok(errors.Join(s.add(b, b, 0, 0), s.Sync(r.ctx), s.Close())) // the error is told once
				}
				if !errors.Is(err, c.want) {
					r.Fatalf("%s: stream %d has the error %v, want %v", c.name, i, err, c.want)
				}
				if s.handle != 0 {
					r.foreign.Do(s.handle.Synchronize)
				}
			}
			ep.Abort()
			r.ok(flag.Close())
		}
	})
}

func TestGPUFailedStreamSendsNothingMore(t *testing.T) {
	onStreams(t, everySort, func(r *streamRig) {
		d, s, b := r.duo(weft.Config{}), r.stream(), r.block("device", 8)
		r.ok(errors.Join(s.Enqueue(r.ctx, cuda.Recv(d.b, anyTag, b.Buffer, nil)), s.Enqueue(r.ctx, cuda.Send(d.b, 1, b.Buffer))))
		r.is(s.Sync(r.soon()), context.DeadlineExceeded)
		r.send(d.a, 1, 0, 9)
		r.eventually("the stream refuses work", func() bool {
			return errors.Is(s.Do(r.ctx, func(uintptr) error { return nil }), weft.ErrTruncated)
		})
		r.is(s.Sync(r.ctx), weft.ErrTruncated)
		r.ok(errors.Join(s.Enqueue(r.ctx, cuda.Send(d.b, 2, b.Buffer)), s.Sync(r.ctx)))
		if st, err := d.a.Probe(r.ctx, anyTag); err != nil || st.Tag != 2 {
			r.Fatalf("the first message has tag %d, with error %v", st.Tag, err)
		}
		r.is(s.Enqueue(r.ctx, cuda.Op{}), nil, "is zero")
		r.is(s.Launch(r.ctx, r.kernel, 1, 1, 0), nil, "takes 5 arguments")
		r.is(s.Enqueue(r.ctx, make([]cuda.Op, 1025)...), weft.ErrLimit)
		r.ok(s.Close())
		r.is(s.Enqueue(r.ctx, cuda.Send(d.b, 2, b.Buffer)), net.ErrClosed)
	})
}

func TestGPUStreamThatHasDrainedHasSent(t *testing.T) {
	onStreams(t, everySort[2:], func(r *streamRig) {
		d, s, b := r.duo(weft.Config{}), r.stream(), r.block("device", 8)
		for id := range 20 {
			r.ok(s.Enqueue(r.ctx, cuda.Send(d.a, 1, b.set(payload(id, 8)))))
			r.foreign.Do(s.handle.Synchronize)
			r.send(d.a, 1, 99, 8)
			r.recv(d.b, 1, id, 8)
			r.recv(d.b, 1, 99, 8)
		}
	})
}

func TestGPUSyncLeavesNothingBehind(t *testing.T) {
	onStreams(t, everySort, func(r *streamRig) {
		d, s := r.duo(weft.Config{}), r.stream()
		r.ok(s.Enqueue(r.ctx, cuda.Recv(d.b, anyTag, weft.Buffer{}, nil)))
		for range 100 {
			ctx, cancel := context.WithTimeout(r.ctx, 200*time.Microsecond)
			r.is(s.Sync(ctx), context.DeadlineExceeded)
			cancel()
		}
		r.ok(s.Enqueue(r.ctx, cuda.Send(d.b, 1, weft.Buffer{})))
		r.send(d.a, 1, 0, 0)
		for range 1000 {
			given := false
			r.ok(errors.Join(s.Sync(r.ctx), s.Do(r.ctx, func(uintptr) error { given = true; return nil })))
			if !given {
				r.Fatal("Do after Sync did not run at once")
			}
		}
	})
}

func TestGPUWorkGoesOnBesideACapture(t *testing.T) {
	onStreams(t, everySort[2:], func(r *streamRig) {
		d, captured, other := r.duo(weft.Config{}), r.stream(), r.stream()
		var in *block
		r.foreign.Capture(captured.handle, func() {
			in = r.block("device", large)
			r.is(captured.Enqueue(r.ctx, cuda.Send(d.a, 1, in.Buffer)), nil, "captured in a graph")
			// So long a kernel has the GPU's health checked.
			r.ok(errors.Join(other.add(in, in, 0, 100*time.Millisecond), other.Sync(r.ctx)))
			r.carry(d, r.block("device", large).set(payload(1, large)), in.Buffer)
		})
		in.holds(payload(1, large), "the message")
	})
}
