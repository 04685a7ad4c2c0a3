package progress

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestLockExcludes(t *testing.T) {
	var d Driver
	d.initLock()
	const workers, rounds = 8, 20000
	count := 0
	var all sync.WaitGroup
	for range workers {
		all.Go(func() {
			for i := range rounds {
				d.Lock()
				seen := count
				if i%500 == 0 {
					runtime.Gosched()
				}
				count = seen + 1
				d.Unlock()
			}
		})
	}
	all.Wait()
	if count != workers*rounds {
		t.Fatalf("counted %d of %d", count, workers*rounds)
	}
}

// The holder is one whose thread was stopped inside Unlock, after it had seen nobody waiting.
func TestSleepersThatUnlockMissedStillGetTheLock(t *testing.T) {
	var d Driver
	d.initLock()
	d.Lock()
	const sleepers = 3
	done := make(chan struct{})
	for range sleepers {
		go func() {
			d.Lock()
			d.Unlock() //nolint:staticcheck // Getting the lock is all that is tested.
			done <- struct{}{}
		}()
	}
	for atomic.LoadInt32(&d.wanted) != sleepers {
		runtime.Gosched()
	}
	time.Sleep(10 * minBackstop)
	d.state.Clear()
	for range sleepers {
		select {
		case <-done:
		case <-time.After(testproc.Patience):
			t.Fatal("a goroutine sleeps on a free lock")
		}
	}
}
