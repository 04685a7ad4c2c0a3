package progress

import (
	"runtime"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/mem"
)

// lock is the node's mutex. Unlike sync.Mutex it shows its holder that others
// wait, so that a spinner can keep it between polls and still give way.
type lock struct {
	state     uint32
	wanted    atomic.Int32  // goroutines in contend
	hungry    atomic.Int32  // those among them that woke and found the lock taken
	freed     chan struct{} // holds one wake-up for those that sleep there
	manyProcs atomic.Bool   // GOMAXPROCS was over 1 at the last look
}

const (
	free = iota
	held
	heldWithSleepers
)

// contendSpins covers the time that a spinner takes to give way.
const contendSpins = 200

// Enter takes the node's lock. It is small enough to be inlined, as Leave is.
func (d *Driver) Enter() {
	if !atomic.CompareAndSwapUint32(&d.state, free, held) {
		d.contend()
	}
}

// Leave sees that unfinished work has someone to do it, and unlocks.
func (d *Driver) Leave() {
	if d.Attention || !atomic.CompareAndSwapUint32(&d.state, held, free) {
		d.leaveSlowly()
	}
}

func (d *Driver) leaveSlowly() {
	d.handOver()
	d.unlock()
}

func (l *lock) contend() {
	l.wanted.Add(1)
	hungry := false
	defer func() {
		if l.wanted.Add(-1); hungry {
			l.hungry.Add(-1)
		}
	}()
	// One that has slept took the wake-up, so it must pass one on.
	for round, claim := 0, uint32(held); ; round, claim = round+1, heldWithSleepers {
		for i := 0; i < contendSpins && l.manyProcs.Load(); i++ {
			if atomic.LoadUint32(&l.state) == free && atomic.CompareAndSwapUint32(&l.state, free, claim) {
				return
			}
			mem.Pause()
		}
		if atomic.SwapUint32(&l.state, heldWithSleepers) == free {
			return
		}
		if round == 1 {
			l.hungry.Add(1)
			hungry = true
		}
		<-l.freed
	}
}

func (l *lock) unlock() {
	if atomic.SwapUint32(&l.state, free) != heldWithSleepers {
		return
	}
	select {
	case l.freed <- struct{}{}:
	default:
	}
	// A sleeper that had to wait for this P would find the lock taken again.
	if l.hungry.Load() != 0 || l.wanted.Load() != 0 && !l.manyProcs.Load() {
		runtime.Gosched()
	}
}
