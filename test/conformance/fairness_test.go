package conformance

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// These tests hold guarantees 4 and 8 while other work keeps a node busy.

// keepBusy repeats work on another goroutine.
func keepBusy(r *rig.Rig, work func() error) {
	var stop atomic.Bool
	var done sync.WaitGroup
	done.Go(func() {
		for !stop.Load() && r.Ctx.Err() == nil && work() == nil {
			continue
		}
	})
	r.Cleanup(func() { stop.Store(true); done.Wait() })
}

func TestDeathIsSeenOnALinkThatNeverCools(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		a, b := r.Pair()
		rx := r.StartRecv(a, rig.AnyTag, 8)
		ended, cancel := context.WithCancel(r.Ctx)
		cancel()
		_, _ = rx.Wait(ended)
		b.Abort()
		second := time.Now().Add(time.Second)
		for _, err := rx.Wait(ended); !errors.Is(err, weft.ErrPeerLost); _, err = rx.Wait(ended) {
			if time.Now().After(second) && !rx.Done() {
				r.Fatalf("a second after the peer's end: %v", err)
			}
		}
	})
}

func TestDeadlinesHoldOnABusyNode(t *testing.T) {
	for _, procs := range []int{1, 2} {
		rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
			defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(procs))
			node := r.Open(weft.Config{})
			quiet, _ := r.Join(node, r.Open(weft.Config{}))
			a, b := r.Join(node, node)
			buf := weft.Bytes(make([]byte, 32<<10))
			keepBusy(r, func() error {
				err := a.Send(r.Ctx, 1, buf)
				_, recvErr := b.Recv(r.Ctx, 1, buf)
				return errors.Join(err, recvErr)
			})
			if procs > 1 {
				keepBusy(r, func() error { return nil })
			}
			for range 5 {
				_, err := quiet.Recv(r.Soon(), 1, weft.Buffer{})
				r.Is(err, context.DeadlineExceeded)
			}
			r.OK(r.Ctx.Err())
		})
	}
}

// A link that stays busy is taken out of the event loop's set.
func TestALinkThatWasLongBusyStillWakes(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		a, b := r.Pair()
		for range 3 {
			for began := time.Now(); time.Since(began) < 50*time.Millisecond; {
				r.Send(a, 1, 1, 8)
				r.Recv(b, 1, 1, 8)
			}
			rx := r.StartRecv(b, rig.AnyTag, 8)
			time.Sleep(50 * time.Millisecond) // for both to fall asleep
			r.Send(a, 1, 2, 8)
			r.OK(a.Flush(r.Ctx)) // Nobody waits on b, so only its event loop can answer.
			r.Got(rx, 2, 8)
		}
	})
}
