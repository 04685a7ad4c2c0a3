package progress

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/mem"
)

// lock is the node's mutex. Unlike sync.Mutex it shows its holder that others
// wait, so that a spinner can keep it between polls and still give way.
type lock struct {
	state     mem.Latch
	starving  atomic.Int32  // This many goroutines in contend have woken and found the lock taken.
	freed     chan struct{} // It holds one wake-up for the goroutines that sleep in contend.
	backstop  *time.Timer   // It sends a wake-up too, in case Unlock has missed a sleeper.
	manyProcs atomic.Bool   // GOMAXPROCS was over 1 at the last sweep.
}

const (
	free = iota
	held
	heldWithSleepers
)

// contendSpins covers the time that a spinner takes to give way.
const contendSpins = 200

// Unlock frees a lock that nobody wants with a plain store, since a locked instruction can be a fifth of a
// message's time. If its thread is stopped just before that store, it misses whoever falls asleep
// meanwhile. So a sleeper has a timer, whose period doubles between these.
const (
	minBackstop = time.Millisecond
	maxBackstop = 64 * time.Millisecond
)

func (d *Driver) initLock() {
	d.freed = make(chan struct{}, 1)
	d.backstop = time.AfterFunc(maxBackstop, d.wakeOne)
	d.backstop.Stop()
}

func (d *Driver) contended() bool { return atomic.LoadInt32(&d.wanted) != 0 }

func (d *Driver) wakeOne() {
	select {
	case d.freed <- struct{}{}:
	default:
	}
}

// Lock takes the node's lock. It is small enough to be inlined, as Unlock is.
func (d *Driver) Lock() {
	if !atomic.CompareAndSwapUint32(&d.state.Word, free, held) {
		d.contend()
	}
}

// Unlock sees that unfinished work has someone to do it, and unlocks.
func (d *Driver) Unlock() {
	if d.Attention || atomic.LoadInt32(&d.wanted) != 0 {
		d.unlockSlow()
	} else {
		d.state.Clear()
	}
}

func (d *Driver) unlockSlow() {
	if d.Attention {
		d.handOver()
	}
	d.release()
}

func (d *Driver) contend() {
	atomic.AddInt32(&d.wanted, 1)
	starving := false
	defer func() {
		atomic.AddInt32(&d.wanted, -1)
		if starving {
			d.starving.Add(-1)
		}
	}()
	// A goroutine that has slept has used up the wake-up, so it takes the lock as heldWithSleepers to pass one on.
	for round, claim := 0, uint32(held); ; round, claim = round+1, heldWithSleepers {
		for i := 0; i < contendSpins && d.manyProcs.Load(); i++ {
			if atomic.LoadUint32(&d.state.Word) == free && atomic.CompareAndSwapUint32(&d.state.Word, free, claim) {
				return
			}
			mem.Pause()
		}
		if atomic.SwapUint32(&d.state.Word, heldWithSleepers) == free {
			return
		}
		if round == 1 {
			d.starving.Add(1)
			starving = true
		}
		d.backstop.Reset(min(minBackstop<<min(round, 8), maxBackstop))
		<-d.freed
	}
}

// release frees the lock and wakes a sleeper. Unlike Unlock, it hands no work over.
func (d *Driver) release() {
	if atomic.SwapUint32(&d.state.Word, free) != heldWithSleepers {
		return
	}
	d.wakeOne()
	// A sleeper that had to wait for this P would find the lock taken again.
	if d.starving.Load() != 0 || d.contended() && !d.manyProcs.Load() {
		runtime.Gosched()
	}
}
