package weft_test

import (
	"context"
	"errors"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftcomm/weft"
)

// These tests hold guarantees 4 and 8 while other work keeps a node busy.

// keepBusy repeats work on another goroutine.
func (r *rig) keepBusy(work func() error) {
	var stop atomic.Bool
	var done sync.WaitGroup
	done.Go(func() {
		for !stop.Load() && r.ctx.Err() == nil && work() == nil {
			continue
		}
	})
	r.Cleanup(func() { stop.Store(true); done.Wait() })
}

func TestDeathIsSeenOnALinkThatNeverCools(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		a, b := r.pair()
		rx := r.startRecv(a, anyTag, 8)
		ended, cancel := context.WithCancel(r.ctx)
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
		onPaths(t, realPaths(), func(r *rig) {
			defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(procs))
			node := r.open(weft.Config{})
			quiet, _ := r.join(node, r.open(weft.Config{}))
			a, b := r.join(node, node)
			buf := weft.Bytes(make([]byte, 32<<10))
			r.keepBusy(func() error {
				err := a.Send(r.ctx, 1, buf)
				_, recvErr := b.Recv(r.ctx, 1, buf)
				return errors.Join(err, recvErr)
			})
			if procs > 1 {
				r.keepBusy(func() error { return nil })
			}
			for range 5 {
				_, err := quiet.Recv(r.soon(), 1, weft.Buffer{})
				r.is(err, context.DeadlineExceeded)
			}
			r.ok(r.ctx.Err())
		})
	}
}

// A link that stays busy is taken out of the watcher's set.
func TestALinkThatWasLongBusyStillWakes(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		a, b := r.pair()
		for range 3 {
			for began := time.Now(); time.Since(began) < 50*time.Millisecond; {
				r.send(a, 1, 1, 8)
				r.recv(b, 1, 1, 8)
			}
			rx := r.startRecv(b, anyTag, 8)
			time.Sleep(50 * time.Millisecond) // for both to fall asleep
			r.send(a, 1, 2, 8)
			r.ok(a.Flush(r.ctx)) // nobody waits on b, so only its watcher can answer
			r.got(rx, 2, 8)
		}
	})
}
