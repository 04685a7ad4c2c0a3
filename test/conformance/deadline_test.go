package conformance

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold that a receive which ends by its context consumes nothing and fails no send.

// unreserved is more than a node sets aside for cancelled receives, so its transfer must begin again.
const unreserved = 65 << 20

// Guarantee 2.
func TestImpatientReceiverGetsEveryMessageOnceAndInOrder(t *testing.T) {
	sizes := []int{1 << 20, 8, rig.Large, rig.Eager + 1, rig.Eager, 1 << 20, 300_000, 1 << 20}
	for name, receive := range rig.ImpatientReceives {
		t.Run(name, func(t *testing.T) {
			rig.OnEveryPath(t, func(r *rig.Rig) {
				node := r.Open(weft.Config{MaxUnmatchedBytes: 100_000})
				a, b := r.Join(r.Open(weft.Config{}), node)
				const count = 24
				sent := rig.Async(func() error {
					for id := range count {
						send := [...]func(context.Context, weft.Tag, weft.Buffer) error{a.Send, a.Send, a.SendSync}[id%3]
						if err := send(r.Ctx, 1, weft.Bytes(rig.Payload(id, sizes[id%len(sizes)]))); err != nil {
							return err
						}
					}
					return a.Close()
				})
				buf := make([]byte, rig.Large)
				try := func(limit time.Duration) (weft.Status, error) { return receive(r, node, b, buf, limit) }
				for id := range count {
					st, err := r.Insist(buf, try)
					r.OK(err)
					r.Holds(st, buf, id, sizes[id%len(sizes)])
				}
				r.OK(<-sent)
				_, err := b.RecvMatch(r.Ctx, rig.AnyTag, weft.Bytes(buf))
				r.Is(err, io.EOF)
			})
		})
	}
}

// Guarantees 2 and 7: the message takes far longer than any one receive lasts, and is too large to keep.
func TestMessageFarLongerThanItsReceivesGetsThrough(t *testing.T) {
	want, buf := rig.Payload(1, unreserved), make([]byte, unreserved)
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		node := r.Open(weft.Config{})
		a, b := r.Join(r.Open(weft.Config{}), node)
		for _, name := range []string{"deadline", "request"} {
			sent := rig.Async(func() error { return a.Send(r.Ctx, 1, weft.Bytes(want)) })
			allocated := allocatedBytes()
			_, err := r.Insist(buf, func(limit time.Duration) (weft.Status, error) {
				return rig.ImpatientReceives[name](r, node, b, buf, limit)
			})
			r.OK(errors.Join(err, <-sent))
			if grown := allocatedBytes() - allocated; grown > unreserved/2 && !r.Encrypted {
				r.Fatalf("%s: %d bytes were allocated", name, grown)
			}
			r.Same(name, buf, want)
			clear(buf)
		}
	})
}

func allocatedBytes() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.TotalAlloc
}

// stallerRole announces a message of each size in its arguments, stops itself, and then says how the sends ended.
var stallerRole = rig.Role("staller", func(args []string) error {
	play := func(ctx context.Context, _ *weft.Node, ep *weft.Endpoint) error {
		var sends []*weft.Request
		for id, arg := range args[1:] {
			var size int
			if _, err := fmt.Sscan(arg, &size); err != nil {
				return err
			}
			sends = append(sends, new(weft.Request))
			if err := ep.StartSend(sends[id], 1, weft.Bytes(rig.Payload(id, size))); err != nil {
				return err
			}
		}
		if err := ep.Send(ctx, 2, weft.Buffer{}); err != nil {
			return err
		}
		fmt.Println(weft.WaitAll(ctx, sends...))
		return ep.Close()
	}
	return rig.DialAndPlay(args[0], play)
})

// Guarantees 1, 2 and 4.
func TestStoppedSenderHoldsNoReceiveAndLosesNothing(t *testing.T) {
	sizes := []int{unreserved, rig.Large, 200_000}
	bufs := [][]byte{make([]byte, unreserved), make([]byte, unreserved), make([]byte, unreserved)}
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		spec := testproc.Spec{Role: stallerRole}
		for _, size := range sizes {
			spec.Args = append(spec.Args, fmt.Sprint(size))
		}
		ep, child := r.SpawnOn(r.Open(weft.Config{}), spec)
		r.Recv(ep, 2, 0, 0)
		child.Stop()

		// Each try returns, or the test runs out of time. They leave nothing to pile up.
		for range 200 {
			_, err := rig.ImpatientReceives["deadline"](r, nil, ep, bufs[0], 100*time.Microsecond)
			r.Is(err, context.DeadlineExceeded)
		}

		// The receives behind one that is cancelled move up, as if it had never been posted.
		var receives [3]weft.Request
		for i := range receives {
			r.OK(ep.StartRecv(&receives[i], weft.Match{Tag: 1}, weft.Bytes(bufs[i])))
		}
		receives[0].Cancel()
		r.Fails(&receives[0], context.Canceled)
		child.Signal(syscall.SIGCONT)
		for id := range 2 {
			st, err := receives[id+1].Wait(r.Ctx)
			r.OK(err)
			r.Holds(st, bufs[id+1], id, sizes[id])
		}
		r.Recv(ep, 1, 2, sizes[2])
		if line := child.Line(); line != "<nil>" {
			r.Fatalf("the sends ended with %s", line)
		}
	})
}

// Guarantees 1 and 2: a receive whose message has been passed by a later one does not give it back.
func TestCancelDoesNotPutAMessageBehindALaterOne(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		// The receive does give up if its sender has no processor for 1.6 s, so there are a few tries.
		for try := 1; ; try++ {
			sends := []*weft.Request{r.StartSend(a, 1, 0, 4*rig.Large), r.StartSend(a, 1, 1, 8)}
			r.Send(a, 2, 0, 0)
			r.Recv(b, 2, 0, 0)
			first, second := r.StartRecv(b, weft.Match{Tag: 1}, 4*rig.Large), r.StartRecv(b, weft.Match{Tag: 1}, 8)
			first.Cancel()
			r.Got(second, 1, 8)
			if _, err := first.Wait(r.Ctx); err == nil || try == 3 {
				r.Got(first, 0, 4*rig.Large)
				return
			}
			r.Recv(b, 1, 0, 4*rig.Large)
			r.Wait(sends...)
		}
	})
}

// Guarantee 2.
func TestImpatientGoroutinesShareOutEveryMessage(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		const count, size = 60, 400_000
		var sends []*weft.Request
		for id := range count {
			sends = append(sends, r.StartSend(a, 1, id, size+id))
		}
		closed := rig.Async(a.Close)
		got := make(chan int, 2*count)
		var receivers sync.WaitGroup
		for range 4 {
			receivers.Go(func() {
				buf := make([]byte, size+count)
				for r.Ctx.Err() == nil {
					st, err := rig.ImpatientReceives["deadline"](r, nil, b, buf, 100*time.Microsecond)
					switch {
					case err == nil && string(buf[:st.Len]) == string(rig.Payload(st.Len-size, st.Len)):
						got <- st.Len - size
					case errors.Is(err, io.EOF):
						return
					case !rig.GaveUp(err):
						r.Errorf("a receive of %d bytes has other contents, or failed: %v", st.Len, err)
						return
					}
				}
			})
		}
		receivers.Wait()
		r.OK(<-closed)
		r.Wait(sends...)
		seen := map[int]bool{}
		for range len(got) {
			id := <-got
			if seen[id] {
				r.Fatalf("message %d came twice", id)
			}
			seen[id] = true
		}
		if len(seen) != count {
			r.Fatalf("%d of %d messages came", len(seen), count)
		}
	})
}

// Guarantee 2.
func TestImpatientFetchGetsItsPayloadAndFailsNoSend(t *testing.T) {
	served(t, func(x *rig.Access) {
		fetched := make(chan []byte, 1)
		x.OK(x.Owner.Handle(0, func(_ context.Context, m weft.Message) {
			buf := make([]byte, m.Len())
			for x.Ctx.Err() == nil {
				ctx, cancel := context.WithTimeout(x.Ctx, 50*time.Microsecond)
				err := m.Fetch(ctx, weft.Bytes(buf))
				cancel()
				if !rig.GaveUp(err) {
					break
				}
				rig.SpoilSome(buf)
			}
			fetched <- buf
		}))
		for id := range 4 {
			x.OK(x.A.SendActive(x.Ctx, 0, nil, weft.Bytes(rig.Payload(id, rig.Large))))
			x.Same("the payload", <-fetched, rig.Payload(id, rig.Large))
		}

		// This handler gives up for good, which is as if it had never fetched.
		x.OK(x.Owner.Handle(1, func(_ context.Context, m weft.Message) {
			var req weft.Request
			if m.StartFetch(&req, weft.Bytes(make([]byte, m.Len()))) == nil {
				req.Cancel()
			}
		}))
		x.OK(x.A.SendActive(x.Ctx, 1, nil, weft.Bytes(rig.Payload(0, rig.Huge))))
	})
}

// Guarantee 2.
func TestCallThatIsGivenUpEndsTheReplyOnItsWay(t *testing.T) {
	served(t, func(x *rig.Access) {
		ctx, giveUp := context.WithCancel(x.Ctx)
		replied := make(chan error, 1)
		x.OK(x.Owner.Handle(0, func(_ context.Context, m weft.Message) {
			replied <- m.Reply(x.Ctx, weft.Bytes(make([]byte, rig.Huge)))
		}))
		called := rig.Async(func() error {
			_, err := x.A.Call(ctx, 0, nil, weft.Buffer{}, weft.Bytes(make([]byte, rig.Huge)))
			return err
		})
		x.Eventually("the reply is announced", func() bool { return x.A.Stats().Received > 0 })
		giveUp()
		if err := <-called; err != nil {
			x.Is(err, context.Canceled)
			x.Is(err, weft.ErrMayHaveTakenEffect)
		}
		if err := <-replied; err != nil { // It succeeds if its last byte had left.
			x.Is(err, weft.ErrAbandoned)
		}
	})
}

// Guarantee 2, with little credit, two goroutines that cancel each receive, and receives that overlap.
func TestReceivesThatAreCancelledFromAllSidesGetEachMessageOnce(t *testing.T) {
	const count, senders = 150, 3
	size := func(id int) int { return []int{1000, 50_000, 70_000, 400_000}[id%4] + id }
	ids := map[int]int{}
	for id := range count {
		ids[size(id)] = id
	}
	rig.OnEveryPath(t, func(r *rig.Rig) {
		node := r.Open(weft.Config{MaxUnmatchedBytes: 60_000, MaxUnmatched: 16})
		a, b := r.Join(r.Open(weft.Config{}), node)
		var all sync.WaitGroup
		for first := range senders {
			all.Go(func() {
				for id := first; id < count; id += senders {
					send := a.Send
					if id%5 == 0 {
						send = a.SendSync
					}
					err := send(r.Ctx, weft.Tag(id%2), weft.Bytes(rig.Payload(id, size(id))))
					if err != nil {
						r.Error(err)
					}
				}
			})
		}
		var seen [count]atomic.Bool
		var total atomic.Int32
		receive := func(from rig.Receiver, m weft.Match) {
			buf := make([]byte, 500_000)
			for total.Load() < count && r.Ctx.Err() == nil {
				st, err := cancelledReceive(from, m, buf)
				if rig.GaveUp(err) {
					continue
				}
				id := ids[st.Len]
				if err != nil || seen[id].Swap(true) || string(buf[:st.Len]) != string(rig.Payload(id, st.Len)) {
					r.Errorf("message %d came twice, or with other contents, or with the error %v", id, err)
				}
				total.Add(1)
			}
		}
		all.Go(func() { receive(b, weft.Match{Tag: 0}) })
		all.Go(func() { receive(b, weft.Match{Tag: 1}) })
		all.Go(func() { receive(node, rig.AnyTag) })
		all.Go(func() { receive(node, rig.AnyTag) })
		all.Wait()
		if total.Load() != count {
			r.Fatalf("%d of %d messages came", total.Load(), count)
		}
	})
}

// cancelledReceive is a receive that two goroutines cancel, each after a random time.
func cancelledReceive(from rig.Receiver, m weft.Match, buf []byte) (weft.Status, error) {
	var req weft.Request
	err := from.StartRecv(&req, m, weft.Bytes(buf))
	if err != nil {
		return weft.Status{}, err
	}
	var cancellers sync.WaitGroup
	defer cancellers.Wait()
	for range 2 {
		cancellers.Go(func() {
			time.Sleep(rand.N(100 * time.Microsecond))
			req.Cancel()
		})
	}
	return req.Wait(context.Background())
}
