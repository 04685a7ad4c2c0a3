package weft_test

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
)

func TestSyncSendWaitsForTheMatch(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		for id, size := range []int{0, 8, eager, large} {
			var tx weft.Request
			r.ok(a.StartSendSync(&tx, 1, weft.Bytes(payload(id, size))))
			_, err := b.Probe(r.ctx, anyTag)
			r.ok(err)
			r.stillPending(&tx)
			r.recv(b, 1, id, size)
			r.wait(&tx)

			rx := r.startRecv(b, anyTag, size)
			r.ok(a.SendSync(r.ctx, 1, weft.Bytes(payload(id, size))))
			r.got(rx, id, size)
		}

		// More than a ring holds, acknowledged in bulk and out of order.
		const count = 2000
		sends := make([]weft.Request, count)
		for i := range sends {
			r.ok(a.StartSendSync(&sends[i], weft.Tag(i/(count/2)), weft.Bytes(payload(i, 8))))
		}
		for i := range count {
			id := (i + count/2) % count
			r.recv(b, weft.Tag(id/(count/2)), id, 8)
			if i == count/2-1 {
				r.wait(&sends[count-1])
				r.stillPending(&sends[0])
			}
		}
		for i := range sends {
			r.wait(&sends[i])
		}
		echoed := async(func() error {
			for range count {
				if _, err := b.Recv(r.ctx, 5, weft.Buffer{}); err != nil {
					return err
				}
			}
			return nil
		})
		for range count {
			r.ok(a.SendSync(r.ctx, 5, weft.Buffer{}))
		}
		r.ok(<-echoed)
	})
}

// Guarantee 2.
func TestCancelledReceiveLosesNothing(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		for id, size := range []int{8, large} {
			timedOut := make([]byte, size)
			_, err := b.Recv(r.soon(), 1, weft.Bytes(timedOut))
			r.is(err, context.DeadlineExceeded, "receive from", b.String())
			cancelled := r.startRecv(b, anyTag, size)
			cancelled.Cancel()
			r.fails(&cancelled.Request, context.Canceled)

			tx := r.startSend(a, 1, id, size)
			r.recv(b, 1, id, size)
			r.wait(tx)
			if zeros := make([]byte, size); !bytes.Equal(timedOut, zeros) || !bytes.Equal(cancelled.buf, zeros) {
				r.Fatal("a cancelled receive's buffer was written")
			}
		}
	})
}

// Guarantee 2.
func TestCancelledSendIsWithdrawn(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		r.is(a.Send(r.soon(), 1, weft.Bytes(payload(0, large))), context.DeadlineExceeded)
		r.is(a.SendSync(r.soon(), 1, weft.Bytes(payload(1, 8))), context.DeadlineExceeded)
		ended, cancel := context.WithCancel(r.ctx)
		cancel()
		r.is(a.Send(ended, 1, weft.Bytes(payload(2, 8))), context.Canceled)
		r.send(a, 1, 3, 8)
		r.ok(a.Flush(r.ctx))
		r.recv(b, 1, 3, 8)
	})
}

// Guarantee 2: whenever either side cancels, the receive has the true message
// or an error, and neither buffer is touched afterwards. A cancelled receive
// leaves the message for the next.
func TestCancelAtAnyMomentOfALargeTransfer(t *testing.T) {
	const size = 12 << 20
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		rng := rand.New(rand.NewPCG(5, 6))
		message, zeros := payload(1, size), make([]byte, size)
		out, in := make([]byte, size), make([]byte, size)
		interrupted := 0
		for round := 0; round < 16 || interrupted < 4; round++ {
			copy(out, message)
			var tx, rx weft.Request
			r.ok(a.StartSend(&tx, 1, weft.Bytes(out)))
			_, err := b.Probe(r.ctx, anyTag)
			r.ok(err)
			r.ok(b.StartRecv(&rx, anyTag, weft.Bytes(in)))
			for range rng.IntN(12) {
				_, _ = tx.Done(), rx.Done()
			}
			if round%2 == 0 {
				tx.Cancel()
				clear(out)
			} else {
				rx.Cancel()
			}
			_, recvErr := rx.Wait(r.ctx)
			if recvErr == nil && !bytes.Equal(in, message) {
				r.Fatalf("round %d: the receive accepted bytes that were not the message", round)
			}
			clear(in)
			if recvErr != nil && round%2 == 1 {
				r.is(recvErr, context.Canceled)
				r.recv(b, 1, 1, size)
			}
			_, sendErr := tx.Wait(r.ctx)
			switch {
			case recvErr != nil && round%2 == 0:
				r.is(recvErr, weft.ErrInterrupted)
				r.is(sendErr, context.Canceled)
			case sendErr != nil:
				r.Fatalf("round %d: the message arrived, yet its send failed: %v", round, sendErr)
			}
			if recvErr != nil {
				interrupted++
			}
			r.send(a, 2, round, 8)
			r.recv(b, 2, round, 8)
			if !bytes.Equal(in, zeros) {
				r.Fatalf("round %d: the buffer was written after its receive completed", round)
			}
		}
	})
}

// Guarantee 3.
func TestCompletedSendFreesItsBufferAndFlushDelivers(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		sizes := []int{8, 8, 8, 8, 8, 5000, eager, eager, eager, 8}
		for id, size := range sizes {
			buf := payload(id, size)
			r.ok(a.Send(r.ctx, weft.Tag(id), weft.Bytes(buf)))
			clear(buf)
		}
		tx := r.startSend(a, 99, 99, large)
		r.is(a.Flush(r.soon()), context.DeadlineExceeded)
		rx := r.startRecv(b, weft.Match{Tag: 99}, large)
		r.ok(a.Flush(r.ctx))

		// With the sender gone, only what the flush delivered can be received.
		a.Abort()
		r.wait(tx)
		r.got(rx, 99, large)
		for id, size := range sizes {
			r.recv(b, weft.Tag(id), id, size)
		}
	})
}

// Guarantee 7.
func TestSlowReceiverSlowsItsSender(t *testing.T) {
	const limit = 32
	onEveryPath(t, func(r *rig) {
		a, b := r.pairWith(weft.Config{MaxUnmatched: limit})
		sent := 0
		for ; sent < limit; sent++ {
			r.send(a, 1, sent, 8)
		}
		for a.Send(r.soon(), 1, weft.Bytes(payload(sent, 8))) == nil {
			sent++
			if sent > limit+limit/16+1 {
				r.Fatalf("%d messages went unmatched, with a limit of %d", sent, limit)
			}
		}
		// Control frames and the other direction still flow.
		r.ok(a.Flush(r.ctx))
		rx := r.startRecv(a, anyTag, large)
		r.send(b, 2, 0, large)
		r.got(rx, 0, large)

		var late []*weft.Request
		for i := range 3 * limit {
			late = append(late, r.startSend(a, 1, sent+i, 8))
		}
		for id := range sent + len(late) {
			r.recv(b, 1, id, 8)
		}
		r.wait(late...)
	})
}

// Guarantee 7.
func TestUnmatchedMessagesDoNotStarveAReceive(t *testing.T) {
	const limit, size = 64, 10_000
	onEveryPath(t, func(r *rig) {
		a, b := r.pairWith(weft.Config{MaxUnmatched: limit, MaxUnmatchedBytes: 4 * size})
		// Credit that is consumed and not yet returned must not count against the limit.
		for id := range 3 {
			r.send(a, 3, id, 1)
			r.recv(b, 3, id, 1)
		}
		var sends []*weft.Request
		for id := range limit - 1 {
			sends = append(sends, r.startSend(a, 1, id, size))
		}
		wanted := r.startSend(a, 2, 100, size)
		r.recv(b, 2, 100, size)
		r.wait(wanted)
		if got, want := a.Stats(), (weft.Stats{Eager: 3 + 4, Throttled: limit - 4, BytesSent: a.Stats().BytesSent}); got != want {
			r.Fatalf("stats are %+v, want %+v", got, want)
		}
		for id := range sends {
			r.recv(b, 1, id, size)
		}
		r.wait(sends...)
	})
}

// Guarantee 7: a shortage that has passed leaves no send waiting for its receive.
func TestThrottledSendCompletesWhenThereIsRoom(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pairWith(weft.Config{MaxUnmatchedBytes: 1000})
		r.send(a, 1, 1, 1000)
		tx := r.startSend(a, 2, 2, 500)
		r.stillPending(tx)
		r.recv(b, 1, 1, 1000)
		r.wait(tx)
		r.ok(a.Close())
		r.recv(b, 2, 2, 500)
	})
}

// Guarantee 8: each side in turn starts its part and calls nothing more.
func TestProgressNeedsNoCalls(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		tx := r.startSend(a, 1, 1, large)
		r.recv(b, 1, 1, large)
		r.wait(tx)

		rx := r.startRecv(b, anyTag, huge)
		r.send(a, 1, 2, huge)
		r.got(rx, 2, huge)

		// A burst that a link coalesces leaves though its sender goes quiet.
		buf := payload(3, 8)
		for range 50 {
			r.ok(a.Send(r.ctx, 1, weft.Bytes(buf)))
		}
		for range 50 {
			r.recv(b, 1, 3, 8)
		}
	})
}

// Guarantee 8.
func TestManyGoroutinesShareAnEndpoint(t *testing.T) {
	const workers, rounds = 24, 60
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		sizes := []int{0, 8, 300, 20_000, eager + 1}
		var wg sync.WaitGroup
		for w := range workers {
			tag := weft.Tag(w)
			wg.Go(func() {
				buf := make([]byte, eager+1)
				for range rounds {
					st, err := b.Recv(r.ctx, tag, weft.Bytes(buf))
					if err = errors.Join(err, b.Send(r.ctx, tag, weft.Bytes(buf[:st.Len]))); err != nil {
						r.Error(err)
						return
					}
				}
			})
			wg.Go(func() {
				for i := range rounds {
					out := payload(w*rounds+i, sizes[(w+i)%len(sizes)])
					in := make([]byte, len(out))
					err := a.Send(r.ctx, tag, weft.Bytes(out))
					if _, recvErr := a.Recv(r.ctx, tag, weft.Bytes(in)); err != nil || recvErr != nil || !bytes.Equal(in, out) {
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
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		requests := []*weft.Request{nil, new(weft.Request)}
		for tag := range weft.Tag(3) {
			requests = append(requests, &r.startRecv(b, weft.Match{Tag: tag}, 8).Request)
		}
		_, err := weft.WaitAny(r.soon(), requests...)
		r.is(err, context.DeadlineExceeded)
		r.is(weft.WaitAll(r.soon(), requests...), context.DeadlineExceeded)
		for _, tag := range []int{1, 2, 0} {
			sent := async(func() error {
				time.Sleep(time.Duration(tag) * moment / 4)
				return a.Send(r.ctx, weft.Tag(tag), weft.Buffer{})
			})
			i, err := weft.WaitAny(r.ctx, requests...)
			r.ok(errors.Join(err, <-sent))
			if i != tag+2 {
				r.Fatalf("WaitAny gave %d, want %d", i, tag+2)
			}
			requests[i] = nil
		}
		_, err = weft.WaitAny(r.ctx, requests...)
		r.is(err, nil, "no request")
		_, err = weft.WaitAny(r.ctx, &r.startRecv(a, anyTag, 0).Request, &r.startRecv(b, anyTag, 0).Request)
		r.is(err, nil, "different nodes")
	})
}

// The two waits use the same record of the node's in turn.
func TestWaitAnyAfterAStreamRead(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		_, b := r.pair()
		r.ok(b.Conn().SetReadDeadline(time.Now().Add(moment)))
		_, err := b.Conn().Read(make([]byte, 1))
		r.is(err, os.ErrDeadlineExceeded)
		_, err = weft.WaitAny(r.soon(), &r.startRecv(b, anyTag, 0).Request)
		r.is(err, context.DeadlineExceeded)
	})
}

func TestRequestLifeCycle(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		var fresh weft.Request
		fresh.Cancel()
		r.fails(&fresh, nil, "never started")

		rx := r.startRecv(b, anyTag, 8)
		r.is(b.StartRecv(&rx.Request, anyTag, weft.Buffer{}), nil, "still in use")
		r.is(b.StartSend(&rx.Request, 1, weft.Buffer{}), nil, "still in use")
		r.is(a.StartSend(&rx.Request, 1, weft.Buffer{}), nil, "another node")

		// Several goroutines may wait for one request.
		var waits []<-chan error
		for range 3 {
			waits = append(waits, async(func() error {
				if st, err := rx.Wait(r.ctx); err != nil || st.Tag != 6 {
					return fmt.Errorf("status %+v: %w", st, err)
				}
				return nil
			}))
		}
		r.stillPending(&rx.Request)
		r.send(a, 6, 1, 8)
		for _, w := range waits {
			r.ok(<-w)
		}
		rx.Cancel()
		r.got(rx, 1, 8)

		// WaitAll reports a failure only when the rest have completed.
		r.ok(b.StartRecv(&rx.Request, anyTag, weft.Buffer{}))
		next := r.startRecv(b, anyTag, large)
		r.send(a, 1, 2, 8)
		tx := r.startSend(a, 1, 3, large)
		r.is(weft.WaitAll(r.ctx, &rx.Request, &next.Request, tx), weft.ErrTruncated)
		if !next.Done() || !tx.Done() {
			r.Fatal("WaitAll returned early")
		}
		r.ok(b.StartSend(&rx.Request, 1, weft.Buffer{}))
		r.wait(&rx.Request)
	})
}
