package progress

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/cpu"

	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
)

// Driver polls the connections of one node. It is safe for concurrent use.
type Driver struct {
	engine  *proto.Engine
	poller  descriptorSet
	waiters *sync.Pool
	opened  time.Time      // It is zero unless the Driver is in memory.
	tasks   sync.WaitGroup // This counts the Driver's goroutines.

	// Every wait reads these, and they seldom change.
	procs atomic.Int32                     // This was GOMAXPROCS at the last sweep.
	ports atomic.Pointer[[]transport.Port] // The list is replaced, and never changed.
	crowd crowd

	_ cpu.CacheLinePad

	spinners  atomic.Int32 // This many of the program's goroutines are spinning.
	parked    atomic.Int32 // This many are asleep.
	patient   atomic.Int32 // This many are in a wait that gains little from a spin.
	runnable  atomic.Int32 // This many have been woken, and have yet to run.
	transfers atomic.Int32 // This many connections have transfers under way.
	budget    spinBudget
	backlog   backlog
	sleeper   backgroundSleeper

	_ cpu.CacheLinePad

	// mu guards the tables of links and the timer. It is never held while a link is polled.
	mu       sync.Mutex
	stopped  bool
	links    links
	schedule schedule
}

// descriptorSet is what a Driver uses of a sys.Poller, which documents the methods.
type descriptorSet interface {
	Add(fd, id int, writable bool) error
	Change(fd, id int, writable bool) error
	Remove(fd int)
	Check(e *sys.Events)
	Wait(e *sys.Events)
	Interrupt()
	Close()
	Closed() bool
}

// Start readies a zero Driver to serve the connections of e.
func (d *Driver) Start(e *proto.Engine) (err error) {
	d.poller, err = sys.NewPoller()
	if err != nil {
		return err
	}
	d.waiters = &sharedWaiters
	d.engine, e.StartClock = e, d.SetClock
	d.ports.Store(new([]transport.Port))
	d.procs.Store(int32(runtime.GOMAXPROCS(0)))
	d.budget.limit.Store(int64(maxSpin))
	d.sleeper.wake = make(chan struct{}, 1)
	d.startTimer()
	d.tasks.Go(d.runBackground)
	return nil
}

// Stop ends the Driver's goroutines, and returns when every link is closed. Every connection has ended.
func (d *Driver) Stop() {
	d.mu.Lock()
	d.stopped = true
	if !d.inMemory() {
		d.schedule.timer.Stop()
	}
	d.mu.Unlock()

	d.poller.Close()
	d.kick()
	d.tasks.Wait()
}

// awake reports whether some link or port is not armed, and so needs polling.
func (d *Driver) awake() bool {
	if d.links.hotCost.Load() > 0 {
		return true
	}
	for _, port := range *d.ports.Load() {
		if port.Awake() {
			return true
		}
	}
	return false
}
