package wefttest_test

import (
	"context"
	"io"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/wefttest"
)

func TestEveryWaitEndsExactlyAtItsDeadline(t *testing.T) {
	inBubble(t, func(f *fixture) {
		l := f.listen(f.server, ":0")
		region := f.Region(f.server, true, 8, rig.AllRights)
		buf := weft.Bytes(make([]byte, rig.Large))
		f.OK(f.server.Handle(2, func(context.Context, weft.Message) {}))
		failure := func(_ any, err error) error { return err }
		for name, wait := range map[string]func(context.Context) error{
			"Recv":      func(ctx context.Context) error { return failure(f.a.Recv(ctx, 1, buf)) },
			"Node.Recv": func(ctx context.Context) error { return failure(f.client.Recv(ctx, rig.AnyTag, buf)) },
			"Probe":     func(ctx context.Context) error { return failure(f.a.Probe(ctx, rig.AnyTag)) },
			"Send":      func(ctx context.Context) error { return f.a.Send(ctx, 1, buf) },
			"Call":      func(ctx context.Context) error { return failure(f.a.Call(ctx, 2, nil, weft.Buffer{}, buf)) },
			"Accept":    func(ctx context.Context) error { return failure(l.Accept(ctx)) },
			"WaitAny": func(ctx context.Context) error {
				return failure(weft.WaitAny(ctx, &f.StartRecv(f.a, weft.Match{Tag: 9}, 0).Request))
			},
			"WaitUntil": func(ctx context.Context) error {
				return failure(region.WaitUntil(ctx, 0, weft.Condition{Is: weft.Equal, Value: 1}))
			},
		} {
			f.takes(time.Hour, name, func() { f.Is(wait(f.within(time.Hour)), context.DeadlineExceeded) })
		}
	})
}

func TestStreamDeadlinesAreExact(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.SetDelay(delay)
		c := f.a.Conn()
		f.takes(time.Minute, "a read", func() {
			f.OK(c.SetReadDeadline(time.Now().Add(time.Minute)))
			_, err := c.Read(make([]byte, 1))
			f.Is(err, os.ErrDeadlineExceeded)
		})
		var written int
		f.takes(time.Minute, "a write", func() {
			f.OK(c.SetWriteDeadline(time.Now().Add(time.Minute)))
			var err error
			written, err = c.Write(make([]byte, 8<<20))
			f.Is(err, os.ErrDeadlineExceeded)
		})
		f.OK(c.Close())
		read, err := io.Copy(io.Discard, f.b.Conn())
		f.OK(err)
		if read != int64(written) {
			f.Fatalf("%d bytes were written, and %d read", written, read)
		}
	})
}

func TestOperationsTakeTheirNumberOfDelays(t *testing.T) {
	inBubble(t, func(f *fixture) {
		region := f.Region(f.server, true, 8, rig.AllRights)
		remote := f.Attach(f.a, region.Key())
		f.SetDelay(delay)
		for size, delays := range map[int]time.Duration{0: 1, rig.Eager: 1, rig.Eager + 1: 3, 8 << 20: 3, 20 << 20: 4} {
			f.takes(delays*delay, "a message", func() {
				tx := f.StartSend(f.a, 1, size, size)
				f.Recv(f.b, 1, size, size)
				f.Wait(tx)
			})
		}
		f.takes(2*delay, "a call", func() { f.OK(f.call(f.Ctx, f.a, 100)) })
		f.takes(6*delay, "a large call", func() { f.OK(f.call(f.Ctx, f.a, rig.Large)) })
		f.takes(delay, "a put", func() {
			f.OK(remote.Put(f.Ctx, 0, rig.Word(5)))
			f.OK(<-f.Await(region, 0, weft.Condition{Is: weft.Equal, Value: 5}))
		})
		f.takes(2*delay, "a flush", func() { f.OK(f.a.Flush(f.Ctx)) })
		f.takes(2*delay, "a get", func() { f.OK(remote.Get(f.Ctx, 0, rig.Word(0))) })
		f.takes(2*delay, "a dial", func() { f.Connect(f.client, f.server) })
		f.takes(2*delay, "a close", func() { f.OK(f.a.Close()) })
	})
}

func TestDelayChangesAndKeepsOrder(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.SetDelay(time.Second)
		f.Send(f.a, 1, 1, 8)
		f.SetDelay(delay)
		f.Send(f.a, 2, 2, 8)
		f.takes(time.Second, "a message behind a slow one", func() { f.Recv(f.b, 2, 2, 8) })

		other, _ := f.Connect(f.open(), f.server)
		f.SetDelayFrom(f.server, f.client, time.Minute)
		f.takes(delay+time.Minute, "a call on the slow route", func() { f.OK(f.call(f.Ctx, f.a, 8)) })
		f.takes(2*delay, "a call on another", func() { f.OK(f.call(f.Ctx, other, 8)) })
		f.SetDelay(0)
		f.takes(0, "a call with no delay", func() { f.OK(f.call(f.Ctx, f.a, 8)) })
	})
}

func TestWaitReturnsWhenAllHasBeenDelivered(t *testing.T) {
	inBubble(t, func(f *fixture) {
		rx := f.StartRecv(f.b, rig.AnyTag, rig.Huge)
		f.StartSend(f.a, 1, 1, rig.Huge)
		synctest.Wait()
		if got := f.b.Stats().BytesReceived; got != rig.Huge {
			f.Fatalf("%d bytes have arrived", got)
		}
		f.Got(rx, 1, rig.Huge)
	})
}

// A node that kept a timer going would need years of real time for these centuries.
func TestIdleNodeSetsNoTimer(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.Talks(f.a, f.b)
		f.StartRecv(f.a, weft.Match{Tag: 9}, 8)
		time.Sleep(200 * 365 * 24 * time.Hour)
		f.Talks(f.a, f.b)
	})
}

func TestGraceAndAgesFollowTheBubblesClock(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.StartRecv(f.b, weft.Match{Tag: 9}, 8)
		time.Sleep(time.Hour)
		if age := f.Says(f.server, "tag 9").Age; age < time.Hour || age > time.Hour+time.Second {
			f.Fatalf("the receive's age is %v", age)
		}

		// The send has left whole when its deadline passes, so it waits 100 ms for an acknowledgement.
		f.StartRecv(f.b, weft.Match{Tag: 1}, rig.Large)
		f.SetDelay(time.Second)
		f.takes(2600*time.Millisecond, "a send in doubt", func() {
			err := f.a.SendSync(f.within(2500*time.Millisecond), 1, weft.Bytes(make([]byte, rig.Large)))
			f.Is(err, weft.ErrMayHaveTakenEffect)
		})
	})
}

func TestBubblesRunBesideRealNodesAndRealTime(t *testing.T) {
	converse := func(r *rig.Rig, a, b *weft.Endpoint) {
		var wg sync.WaitGroup
		for tag := range weft.Tag(8) {
			wg.Go(func() {
				for range 50 {
					if _, err := b.Recv(r.Ctx, tag, weft.Buffer{}); err != nil {
						r.Error(err)
					}
				}
			})
			wg.Go(func() {
				for range 50 {
					if err := a.SendSync(r.Ctx, tag, weft.Buffer{}); err != nil {
						r.Error(err)
					}
				}
			})
		}
		wg.Wait()
	}
	for range 4 {
		t.Run("bubble", func(t *testing.T) {
			inBubble(t, func(f *fixture) {
				f.SetDelay(delay)
				f.takes(100*delay, "50 round trips", func() { converse(f.Rig, f.a, f.b) })
			})
		})
		t.Run("real time", func(t *testing.T) {
			t.Parallel()
			a, b := wefttest.Pair(t)
			converse(rig.New(t, ""), a, b)
		})
		t.Run("real nodes", func(t *testing.T) {
			t.Parallel()
			r := rig.New(t, "tcp")
			a, b := r.Pair()
			converse(r, a, b)
		})
	}
}

func TestDelayHoldsInRealTime(t *testing.T) {
	f := newFixture(t)
	f.SetDelay(delay)
	began := time.Now()
	f.OK(f.call(f.within(time.Minute), f.a, rig.Large))
	if took := time.Since(began); took < 6*delay {
		t.Fatalf("the call took only %v", took)
	}
}
