package weft_test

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
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold that a receive which ends by its context consumes nothing and fails no send.

// unreserved is more than a node sets aside for cancelled receives, so its transfer must begin again.
const unreserved = 65 << 20

// impatientReceive is one try at a receive, which is given up after the limit.
type impatientReceive func(r *rig, n *weft.Node, ep *weft.Endpoint, buf []byte, limit time.Duration) (weft.Status, error)

var impatientReceives = map[string]impatientReceive{
	"deadline": func(r *rig, _ *weft.Node, ep *weft.Endpoint, buf []byte, limit time.Duration) (weft.Status, error) {
		ctx, cancel := context.WithTimeout(r.ctx, limit)
		defer cancel()
		return ep.Recv(ctx, 1, weft.Bytes(buf))
	},
	"any peer": func(r *rig, n *weft.Node, _ *weft.Endpoint, buf []byte, limit time.Duration) (weft.Status, error) {
		ctx, cancel := context.WithCancel(r.ctx)
		defer time.AfterFunc(limit, cancel).Stop()
		defer cancel()
		return n.Recv(ctx, anyTag, weft.Vector(buf[:1000], buf[1000:]))
	},
	"request": func(r *rig, _ *weft.Node, ep *weft.Endpoint, buf []byte, limit time.Duration) (weft.Status, error) {
		var req weft.Request
		r.ok(ep.StartRecv(&req, weft.Match{Tag: 1}, weft.Bytes(buf)))
		ctx, cancel := context.WithTimeout(r.ctx, limit)
		defer cancel()
		_, _ = req.Wait(ctx) // The second Wait has the outcome.
		req.Cancel()
		return req.Wait(r.ctx)
	},
}

func gaveUp(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
}

// spoilSome overwrites a buffer that a receive has given back, as its owner may.
func spoilSome(buf []byte) {
	for i := 0; i < len(buf); i += 4099 {
		buf[i] = poison
	}
}

// insist repeats a receive until it ends for another reason than its context.
func (r *rig) insist(buf []byte, try func(limit time.Duration) (weft.Status, error)) (weft.Status, error) {
	r.Helper()
	for tries := 1; ; tries++ {
		st, err := try(time.Duration(1+tries%7) * 50 * time.Microsecond)
		if !gaveUp(err) || r.ctx.Err() != nil {
			return st, err
		}
		if st != (weft.Status{}) || errors.Is(err, weft.ErrInterrupted) {
			r.Fatalf("a receive that consumed nothing gave %+v and %v", st, err)
		}
		spoilSome(buf[:min(len(buf), large)])
	}
}

// Guarantee 2.
func TestImpatientReceiverGetsEveryMessageOnceAndInOrder(t *testing.T) {
	sizes := []int{1 << 20, 8, large, eager + 1, eager, 1 << 20, 300_000, 1 << 20}
	for name, receive := range impatientReceives {
		t.Run(name, func(t *testing.T) {
			onEveryPath(t, func(r *rig) {
				node := r.open(weft.Config{MaxUnmatchedBytes: 100_000})
				a, b := r.join(r.open(weft.Config{}), node)
				const count = 24
				sent := async(func() error {
					for id := range count {
						send := [...]func(context.Context, weft.Tag, weft.Buffer) error{a.Send, a.Send, a.SendSync}[id%3]
						if err := send(r.ctx, 1, weft.Bytes(payload(id, sizes[id%len(sizes)]))); err != nil {
							return err
						}
					}
					return a.Close()
				})
				buf := make([]byte, large)
				try := func(limit time.Duration) (weft.Status, error) { return receive(r, node, b, buf, limit) }
				for id := range count {
					st, err := r.insist(buf, try)
					r.ok(err)
					r.holds(st, buf, id, sizes[id%len(sizes)])
				}
				r.ok(<-sent)
				_, err := b.RecvMatch(r.ctx, anyTag, weft.Bytes(buf))
				r.is(err, io.EOF)
			})
		})
	}
}

// Guarantees 2 and 7: the message takes far longer than any one receive lasts, and is too large to keep.
func TestMessageFarLongerThanItsReceivesGetsThrough(t *testing.T) {
	want, buf := payload(1, unreserved), make([]byte, unreserved)
	onPaths(t, realPaths(), func(r *rig) {
		node := r.open(weft.Config{})
		a, b := r.join(r.open(weft.Config{}), node)
		for _, name := range []string{"deadline", "request"} {
			sent := async(func() error { return a.Send(r.ctx, 1, weft.Bytes(want)) })
			allocated := allocatedBytes()
			_, err := r.insist(buf, func(limit time.Duration) (weft.Status, error) {
				return impatientReceives[name](r, node, b, buf, limit)
			})
			r.ok(errors.Join(err, <-sent))
			if grown := allocatedBytes() - allocated; grown > unreserved/2 && !r.encrypted {
				r.Fatalf("%s: %d bytes were allocated", name, grown)
			}
			r.same(name, buf, want)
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
var stallerRole = func() string {
	roles["staller"] = func(args []string) error {
		play := func(ctx context.Context, _ *weft.Node, ep *weft.Endpoint) error {
			var sends []*weft.Request
			for id, arg := range args[1:] {
				var size int
				if _, err := fmt.Sscan(arg, &size); err != nil {
					return err
				}
				sends = append(sends, new(weft.Request))
				if err := ep.StartSend(sends[id], 1, weft.Bytes(payload(id, size))); err != nil {
					return err
				}
			}
			if err := ep.Send(ctx, 2, weft.Buffer{}); err != nil {
				return err
			}
			fmt.Println(weft.WaitAll(ctx, sends...))
			return ep.Close()
		}
		return dialAndPlay(args[0], play)
	}
	return "staller"
}()

// Guarantees 1, 2 and 4.
func TestStoppedSenderHoldsNoReceiveAndLosesNothing(t *testing.T) {
	sizes := []int{unreserved, large, 200_000}
	bufs := [][]byte{make([]byte, unreserved), make([]byte, unreserved), make([]byte, unreserved)}
	onPaths(t, realPaths(), func(r *rig) {
		spec := testproc.Spec{Role: stallerRole}
		for _, size := range sizes {
			spec.Args = append(spec.Args, fmt.Sprint(size))
		}
		ep, child := r.spawnOn(r.open(weft.Config{}), spec)
		r.recv(ep, 2, 0, 0)
		child.Stop()

		// Each try returns, or the test runs out of time. They leave nothing to pile up.
		for range 200 {
			_, err := impatientReceives["deadline"](r, nil, ep, bufs[0], 100*time.Microsecond)
			r.is(err, context.DeadlineExceeded)
		}

		// The receives behind one that is cancelled move up, as if it had never been posted.
		var receives [3]weft.Request
		for i := range receives {
			r.ok(ep.StartRecv(&receives[i], weft.Match{Tag: 1}, weft.Bytes(bufs[i])))
		}
		receives[0].Cancel()
		r.fails(&receives[0], context.Canceled)
		child.Signal(syscall.SIGCONT)
		for id := range 2 {
			st, err := receives[id+1].Wait(r.ctx)
			r.ok(err)
			r.holds(st, bufs[id+1], id, sizes[id])
		}
		r.recv(ep, 1, 2, sizes[2])
		if line := child.Line(); line != "<nil>" {
			r.Fatalf("the sends ended with %s", line)
		}
	})
}

// Guarantees 1 and 2: a receive whose message has been passed by a later one does not give it back.
func TestCancelDoesNotPutAMessageBehindALaterOne(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		// The receive does give up if its sender has no processor for 1.6 s, so there are a few tries.
		for try := 1; ; try++ {
			sends := []*weft.Request{r.startSend(a, 1, 0, 4*large), r.startSend(a, 1, 1, 8)}
			r.send(a, 2, 0, 0)
			r.recv(b, 2, 0, 0)
			first, second := r.startRecv(b, weft.Match{Tag: 1}, 4*large), r.startRecv(b, weft.Match{Tag: 1}, 8)
			first.Cancel()
			r.got(second, 1, 8)
			if _, err := first.Wait(r.ctx); err == nil || try == 3 {
				r.got(first, 0, 4*large)
				return
			}
			r.recv(b, 1, 0, 4*large)
			r.wait(sends...)
		}
	})
}

// Guarantee 2.
func TestImpatientGoroutinesShareOutEveryMessage(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		const count, size = 60, 400_000
		var sends []*weft.Request
		for id := range count {
			sends = append(sends, r.startSend(a, 1, id, size+id))
		}
		closed := async(a.Close)
		got := make(chan int, 2*count)
		var receivers sync.WaitGroup
		for range 4 {
			receivers.Go(func() {
				buf := make([]byte, size+count)
				for r.ctx.Err() == nil {
					st, err := impatientReceives["deadline"](r, nil, b, buf, 100*time.Microsecond)
					switch {
					case err == nil && string(buf[:st.Len]) == string(payload(st.Len-size, st.Len)):
						got <- st.Len - size
					case errors.Is(err, io.EOF):
						return
					case !gaveUp(err):
						r.Errorf("a receive of %d bytes has other contents, or failed: %v", st.Len, err)
						return
					}
				}
			})
		}
		receivers.Wait()
		r.ok(<-closed)
		r.wait(sends...)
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
	served(t, func(x *access) {
		fetched := make(chan []byte, 1)
		x.ok(x.owner.Handle(0, func(_ context.Context, m weft.Message) {
			buf := make([]byte, m.Len())
			for x.ctx.Err() == nil {
				ctx, cancel := context.WithTimeout(x.ctx, 50*time.Microsecond)
				err := m.Fetch(ctx, weft.Bytes(buf))
				cancel()
				if !gaveUp(err) {
					break
				}
				spoilSome(buf)
			}
			fetched <- buf
		}))
		for id := range 4 {
			x.ok(x.a.SendActive(x.ctx, 0, nil, weft.Bytes(payload(id, large))))
			x.same("the payload", <-fetched, payload(id, large))
		}

		// This handler gives up for good, which is as if it had never fetched.
		x.ok(x.owner.Handle(1, func(_ context.Context, m weft.Message) {
			var req weft.Request
			if m.StartFetch(&req, weft.Bytes(make([]byte, m.Len()))) == nil {
				req.Cancel()
			}
		}))
		x.ok(x.a.SendActive(x.ctx, 1, nil, weft.Bytes(payload(0, huge))))
	})
}

// Guarantee 2.
func TestCallThatIsGivenUpFailsNoReply(t *testing.T) {
	served(t, func(x *access) {
		ctx, giveUp := context.WithCancel(x.ctx)
		replied := make(chan error, 1)
		x.ok(x.owner.Handle(0, func(_ context.Context, m weft.Message) {
			replied <- m.Reply(x.ctx, weft.Bytes(make([]byte, huge)))
		}))
		called := async(func() error {
			_, err := x.a.Call(ctx, 0, nil, weft.Buffer{}, weft.Bytes(make([]byte, huge)))
			return err
		})
		x.eventually("the reply is announced", func() bool { return x.a.Stats().Received > 0 })
		giveUp()
		if err := <-called; err != nil {
			x.is(err, context.Canceled)
			x.is(err, weft.ErrMayHaveTakenEffect)
		}
		x.ok(<-replied)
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
	onEveryPath(t, func(r *rig) {
		node := r.open(weft.Config{MaxUnmatchedBytes: 60_000, MaxUnmatched: 16})
		a, b := r.join(r.open(weft.Config{}), node)
		var all sync.WaitGroup
		for first := range senders {
			all.Go(func() {
				for id := first; id < count; id += senders {
					send := a.Send
					if id%5 == 0 {
						send = a.SendSync
					}
					err := send(r.ctx, weft.Tag(id%2), weft.Bytes(payload(id, size(id))))
					if err != nil {
						r.Error(err)
					}
				}
			})
		}
		var seen [count]atomic.Bool
		var total atomic.Int32
		receive := func(from receiver, m weft.Match) {
			buf := make([]byte, 500_000)
			for total.Load() < count && r.ctx.Err() == nil {
				st, err := cancelledReceive(from, m, buf)
				if gaveUp(err) {
					continue
				}
				id := ids[st.Len]
				if err != nil || seen[id].Swap(true) || string(buf[:st.Len]) != string(payload(id, st.Len)) {
					r.Errorf("message %d came twice, or with other contents, or with the error %v", id, err)
				}
				total.Add(1)
			}
		}
		all.Go(func() { receive(b, weft.Match{Tag: 0}) })
		all.Go(func() { receive(b, weft.Match{Tag: 1}) })
		all.Go(func() { receive(node, anyTag) })
		all.Go(func() { receive(node, anyTag) })
		all.Wait()
		if total.Load() != count {
			r.Fatalf("%d of %d messages came", total.Load(), count)
		}
	})
}

// cancelledReceive is a receive that two goroutines cancel, each after a random time.
func cancelledReceive(from receiver, m weft.Match, buf []byte) (weft.Status, error) {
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
