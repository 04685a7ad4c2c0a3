package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestSyncSendWaitsForTheMatch(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		for id, size := range []int{0, 8, rig.Eager, rig.Large} {
			var tx weft.Request
			r.OK(a.StartSendSync(&tx, 1, weft.Bytes(rig.Payload(id, size))))
			_, err := b.Probe(r.Ctx, rig.AnyTag)
			r.OK(err)
			r.StillPending(&tx)
			r.Recv(b, 1, id, size)
			r.Wait(&tx)

			rx := r.StartRecv(b, rig.AnyTag, size)
			r.OK(a.SendSync(r.Ctx, 1, weft.Bytes(rig.Payload(id, size))))
			r.Got(rx, id, size)
		}

		// More than a ring holds, acknowledged in bulk and out of order.
		const count = 2000
		sends := make([]weft.Request, count)
		for i := range sends {
			r.OK(a.StartSendSync(&sends[i], weft.Tag(i/(count/2)), weft.Bytes(rig.Payload(i, 8))))
		}
		for i := range count {
			id := (i + count/2) % count
			r.Recv(b, weft.Tag(id/(count/2)), id, 8)
			if i == count/2-1 {
				r.Wait(&sends[count-1])
				r.StillPending(&sends[0])
			}
		}
		for i := range sends {
			r.Wait(&sends[i])
		}
		echoed := rig.Async(func() error {
			for range count {
				if _, err := b.Recv(r.Ctx, 5, weft.Buffer{}); err != nil {
					return err
				}
			}
			return nil
		})
		for range count {
			r.OK(a.SendSync(r.Ctx, 5, weft.Buffer{}))
		}
		r.OK(<-echoed)
	})
}

// Guarantee 2.
func TestCancelledReceiveLosesNothing(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		for id, size := range []int{8, rig.Large} {
			timedOut := make([]byte, size)
			_, err := b.Recv(r.Soon(), 1, weft.Bytes(timedOut))
			r.Is(err, context.DeadlineExceeded, "receive from", b.String())
			cancelled := r.StartRecv(b, rig.AnyTag, size)
			cancelled.Cancel()
			r.Fails(&cancelled.Request, context.Canceled)

			tx := r.StartSend(a, 1, id, size)
			r.Recv(b, 1, id, size)
			r.Wait(tx)
			if zeros := make([]byte, size); !bytes.Equal(timedOut, zeros) || !bytes.Equal(cancelled.Buf, zeros) {
				r.Fatal("a cancelled receive's buffer was written")
			}
		}
	})
}

// Guarantee 2.
func TestCancelledSendIsWithdrawn(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		r.Is(a.Send(r.Soon(), 1, weft.Bytes(rig.Payload(0, rig.Large))), context.DeadlineExceeded)
		r.Is(a.SendSync(r.Soon(), 1, weft.Bytes(rig.Payload(1, 8))), context.DeadlineExceeded)
		ended, cancel := context.WithCancel(r.Ctx)
		cancel()
		r.Is(a.Send(ended, 1, weft.Bytes(rig.Payload(2, 8))), context.Canceled)
		r.Send(a, 1, 3, 8)
		r.OK(a.Flush(r.Ctx))
		r.Recv(b, 1, 3, 8)
	})
}

// Guarantee 2: whenever either side cancels, the receive has the true message
// or an error, and neither buffer is touched afterwards. A cancelled receive
// leaves the message for the next.
func TestCancelAtAnyMomentOfALargeTransfer(t *testing.T) {
	const size = 12 << 20
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		rng := rand.New(rand.NewPCG(5, 6))
		message, zeros := rig.Payload(1, size), make([]byte, size)
		out, in := make([]byte, size), make([]byte, size)
		interrupted := 0
		for round := 0; round < 16 || interrupted < 4; round++ {
			copy(out, message)
			var tx, rx weft.Request
			r.OK(a.StartSend(&tx, 1, weft.Bytes(out)))
			_, err := b.Probe(r.Ctx, rig.AnyTag)
			r.OK(err)
			r.OK(b.StartRecv(&rx, rig.AnyTag, weft.Bytes(in)))
			for range rng.IntN(12) {
				_, _ = tx.Done(), rx.Done()
			}
			if round%2 == 0 {
				tx.Cancel()
				clear(out)
			} else {
				rx.Cancel()
			}
			_, recvErr := rx.Wait(r.Ctx)
			if recvErr == nil && !bytes.Equal(in, message) {
				r.Fatalf("round %d: the receive accepted bytes that were not the message", round)
			}
			clear(in)
			if recvErr != nil && round%2 == 1 {
				r.Is(recvErr, context.Canceled)
				r.Recv(b, 1, 1, size)
			}
			_, sendErr := tx.Wait(r.Ctx)
			switch {
			case recvErr != nil && round%2 == 0:
				r.Is(recvErr, weft.ErrInterrupted)
				r.Is(sendErr, context.Canceled)
			case sendErr != nil:
				r.Fatalf("round %d: the message arrived, yet its send failed: %v", round, sendErr)
			}
			if recvErr != nil {
				interrupted++
			}
			r.Send(a, 2, round, 8)
			r.Recv(b, 2, round, 8)
			if !bytes.Equal(in, zeros) {
				r.Fatalf("round %d: the buffer was written after its receive completed", round)
			}
		}
	})
}

// Guarantee 3.
func TestCompletedSendFreesItsBufferAndFlushDelivers(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		sizes := []int{8, 8, 8, 8, 8, 5000, rig.Eager, rig.Eager, rig.Eager, 8}
		for id, size := range sizes {
			buf := rig.Payload(id, size)
			r.OK(a.Send(r.Ctx, weft.Tag(id), weft.Bytes(buf)))
			clear(buf)
		}
		tx := r.StartSend(a, 99, 99, rig.Large)
		r.Is(a.Flush(r.Soon()), context.DeadlineExceeded)
		rx := r.StartRecv(b, weft.Match{Tag: 99}, rig.Large)
		r.OK(a.Flush(r.Ctx))

		// With the sender gone, only what the flush delivered can be received.
		a.Abort()
		r.Wait(tx)
		r.Got(rx, 99, rig.Large)
		for id, size := range sizes {
			r.Recv(b, weft.Tag(id), id, size)
		}
	})
}

// Guarantee 7.
func TestSlowReceiverSlowsItsSender(t *testing.T) {
	const limit = 32
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.PairWith(weft.Config{MaxUnmatched: limit})
		sent := 0
		for ; sent < limit; sent++ {
			r.Send(a, 1, sent, 8)
		}
		for a.Send(r.Soon(), 1, weft.Bytes(rig.Payload(sent, 8))) == nil {
			sent++
			if sent > limit+limit/16+1 {
				r.Fatalf("%d messages went unmatched, with a limit of %d", sent, limit)
			}
		}
		// Control frames and the other direction still flow.
		r.OK(a.Flush(r.Ctx))
		rx := r.StartRecv(a, rig.AnyTag, rig.Large)
		r.Send(b, 2, 0, rig.Large)
		r.Got(rx, 0, rig.Large)

		var late []*weft.Request
		for i := range 3 * limit {
			late = append(late, r.StartSend(a, 1, sent+i, 8))
		}
		for id := range sent + len(late) {
			r.Recv(b, 1, id, 8)
		}
		r.Wait(late...)
	})
}

// Guarantee 7.
func TestUnmatchedMessagesDoNotStarveAReceive(t *testing.T) {
	const limit, size = 64, 10_000
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.PairWith(weft.Config{MaxUnmatched: limit, MaxUnmatchedBytes: 4 * size})
		// Credit that is consumed and not yet returned must not count against the limit.
		for id := range 3 {
			r.Send(a, 3, id, 1)
			r.Recv(b, 3, id, 1)
		}
		var sends []*weft.Request
		for id := range limit - 1 {
			sends = append(sends, r.StartSend(a, 1, id, size))
		}
		wanted := r.StartSend(a, 2, 100, size)
		r.Recv(b, 2, 100, size)
		r.Wait(wanted)
		got := a.Stats()
		want := weft.Stats{Eager: 3 + 4, Throttled: limit - 4, BytesSent: got.BytesSent}
		if got != want {
			r.Fatalf("stats are %+v, want %+v", got, want)
		}
		for id := range sends {
			r.Recv(b, 1, id, size)
		}
		r.Wait(sends...)
	})
}

// Guarantee 7: a shortage that has passed leaves no send waiting for its receive.
func TestThrottledSendCompletesWhenThereIsRoom(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.PairWith(weft.Config{MaxUnmatchedBytes: 1000})
		r.Send(a, 1, 1, 1000)
		tx := r.StartSend(a, 2, 2, 500)
		r.StillPending(tx)
		r.Recv(b, 1, 1, 1000)
		r.Wait(tx)
		r.OK(a.Close())
		r.Recv(b, 2, 2, 500)
	})
}

// Guarantee 8: each side in turn starts its part and calls nothing more.
func TestProgressNeedsNoCalls(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		tx := r.StartSend(a, 1, 1, rig.Large)
		r.Recv(b, 1, 1, rig.Large)
		r.Wait(tx)

		rx := r.StartRecv(b, rig.AnyTag, rig.Huge)
		r.Send(a, 1, 2, rig.Huge)
		r.Got(rx, 2, rig.Huge)

		// A burst that a link coalesces leaves though its sender goes quiet.
		buf := rig.Payload(3, 8)
		for range 50 {
			r.OK(a.Send(r.Ctx, 1, weft.Bytes(buf)))
		}
		for range 50 {
			r.Recv(b, 1, 3, 8)
		}
	})
}

// Guarantee 8.
func TestManyGoroutinesShareAnEndpoint(t *testing.T) {
	const workers, rounds = 24, 60
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		sizes := []int{0, 8, 300, 20_000, rig.Eager + 1}
		var wg sync.WaitGroup
		for w := range workers {
			tag := weft.Tag(w)
			wg.Go(func() {
				buf := make([]byte, rig.Eager+1)
				for range rounds {
					st, err := b.Recv(r.Ctx, tag, weft.Bytes(buf))
					if err = errors.Join(err, b.Send(r.Ctx, tag, weft.Bytes(buf[:st.Len]))); err != nil {
						r.Error(err)
						return
					}
				}
			})
			wg.Go(func() {
				for i := range rounds {
					out := rig.Payload(w*rounds+i, sizes[(w+i)%len(sizes)])
					in := make([]byte, len(out))
					err := a.Send(r.Ctx, tag, weft.Bytes(out))
					if _, recvErr := a.Recv(r.Ctx, tag, weft.Bytes(in)); err != nil || recvErr != nil || !bytes.Equal(in, out) {
						r.Errorf("worker %d, round %d: wrong echo: %v, %v", w, i, err, recvErr)
						return
					}
					if i%16 == w%16 {
						time.Sleep(time.Duration(w) * 100 * time.Microsecond)
					}
				}
			})
		}
		wg.Wait()
	})
}

func TestWaitAny(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		requests := []*weft.Request{nil, new(weft.Request)}
		for tag := range weft.Tag(3) {
			requests = append(requests, &r.StartRecv(b, weft.Match{Tag: tag}, 8).Request)
		}
		_, err := weft.WaitAny(r.Soon(), requests...)
		r.Is(err, context.DeadlineExceeded)
		r.Is(weft.WaitAll(r.Soon(), requests...), context.DeadlineExceeded)
		for _, tag := range []int{1, 2, 0} {
			sent := rig.Async(func() error {
				time.Sleep(time.Duration(tag) * rig.Moment / 4)
				return a.Send(r.Ctx, weft.Tag(tag), weft.Buffer{})
			})
			i, err := weft.WaitAny(r.Ctx, requests...)
			r.OK(errors.Join(err, <-sent))
			if i != tag+2 {
				r.Fatalf("WaitAny gave %d, want %d", i, tag+2)
			}
			requests[i] = nil
		}
		_, err = weft.WaitAny(r.Ctx, requests...)
		r.Is(err, nil, "no request")
		_, err = weft.WaitAny(r.Ctx, &r.StartRecv(a, rig.AnyTag, 0).Request, &r.StartRecv(b, rig.AnyTag, 0).Request)
		r.Is(err, nil, "different nodes")
	})
}

// The two waits use the same record of the node's in turn.
func TestWaitAnyAfterAStreamRead(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		_, b := r.Pair()
		r.OK(b.Conn().SetReadDeadline(time.Now().Add(rig.Moment)))
		_, err := b.Conn().Read(make([]byte, 1))
		r.Is(err, os.ErrDeadlineExceeded)
		_, err = weft.WaitAny(r.Soon(), &r.StartRecv(b, rig.AnyTag, 0).Request)
		r.Is(err, context.DeadlineExceeded)
	})
}

func TestRequestLifeCycle(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		var fresh weft.Request
		fresh.Cancel()
		r.Fails(&fresh, nil, "never started")

		rx := r.StartRecv(b, rig.AnyTag, 8)
		r.Is(b.StartRecv(&rx.Request, rig.AnyTag, weft.Buffer{}), nil, "still in use")
		r.Is(b.StartSend(&rx.Request, 1, weft.Buffer{}), nil, "still in use")
		r.Is(a.StartSend(&rx.Request, 1, weft.Buffer{}), nil, "another node")

		// Several goroutines may wait for one request.
		var waits []<-chan error
		for range 3 {
			waits = append(waits, rig.Async(func() error {
				if st, err := rx.Wait(r.Ctx); err != nil || st.Tag != 6 {
					return fmt.Errorf("status %+v: %w", st, err)
				}
				return nil
			}))
		}
		r.StillPending(&rx.Request)
		r.Send(a, 6, 1, 8)
		for _, w := range waits {
			r.OK(<-w)
		}
		rx.Cancel()
		r.Got(rx, 1, 8)

		// WaitAll reports a failure only when the rest have completed.
		r.OK(b.StartRecv(&rx.Request, rig.AnyTag, weft.Buffer{}))
		next := r.StartRecv(b, rig.AnyTag, rig.Large)
		r.Send(a, 1, 2, 8)
		tx := r.StartSend(a, 1, 3, rig.Large)
		r.Is(weft.WaitAll(r.Ctx, &rx.Request, &next.Request, tx), weft.ErrTruncated)
		if !next.Done() || !tx.Done() {
			r.Fatal("WaitAll returned early")
		}
		r.OK(b.StartSend(&rx.Request, 1, weft.Buffer{}))
		r.Wait(&rx.Request)
	})
}
