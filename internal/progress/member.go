package progress

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/cpu"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
)

// Member is a connection's lock, and its place in a Driver. It implements proto.Guard.
// The caller of any exported method but Init, Lock, Poke and NoteWorkers holds the lock.
type Member struct {
	mu     sync.Mutex
	wanted atomic.Int32 // This many goroutines wait in Lock. A poller leaves the lock to them.
	conn   *proto.Conn

	use       usage
	atTick    usage // This was use at the last tick.
	atCheck   usage // This was use at the last check for neglect.
	atPass    usage // This was use at the background poller's last pass.
	moved     bool  // The link has had traffic since the last tick.
	polled    bool  // The link has been polled since the last check for neglect.
	inUse     bool  // The background poller's last pass found that the program had made a call.
	passDue   bool  // The next wait is to make a pass.
	counted   bool  // The connection counts in Driver.transfers.
	retired   bool  // The connection has ended, and has left the Driver.
	linkFreed bool

	// FreeMover, if it is set, is called just before the link is closed.
	FreeMover func()

	sleepers container.List[Waiter] // These goroutines have parked on the connection's operations.
	nominee  *Waiter                // This one of them has been woken to poll the link.

	abandoned []*proto.Op // See Abandon.
	spared    bool        // The panic that is under way came from a pass, which has repaired what it broke.

	_ cpu.CacheLinePad

	// Pollers read the rest with no lock.
	driver *Driver
	ported transport.PortLink // It is nil unless the link has a port.

	wakingPort atomic.Pointer[transport.Port] // It is set once the link has joined a port that is a WakingPort.

	fd   int
	slot int
	cost int32 // This is the time that an empty poll takes, in Caps.PollCost units.

	hot       atomic.Bool            // It changes under the Driver's lock.
	watching  atomic.Uint32          // This is the transport.Interest that the poller has for fd. It changes likewise.
	signalled atomic.Bool            // The link has work that has come since it was last armed.
	sweepDue  atomic.Bool            // A sweep has found the lock taken.
	attendant atomic.Pointer[Waiter] // See attend.
	readerDue atomic.Int64           // See ExpectReader.
	workedIn  atomic.Int64           // NoteWorkers last counted in the tick with this number.

	_ cpu.CacheLinePad
}

// usage counts what the program has done on a connection.
type usage struct {
	calls uint32 // It has taken the lock.
	polls uint32 // It has looked for frames.
}

const (
	// contendSpins covers the time for which a poller holds a lock while it finds nothing.
	contendSpins = 100

	// lockCost is the time that it takes to lock and unlock, in Caps.PollCost units.
	lockCost = 3
)

// Lock takes the connection's lock.
func (m *Member) Lock() {
	if !m.mu.TryLock() {
		m.contend()
	}
	m.use.calls++
}

func (m *Member) contend() {
	m.wanted.Add(1)
	defer m.wanted.Add(-1)
	for i := 0; i < contendSpins && m.driver.procs.Load() > 1 && !m.driver.Crowded(); i++ {
		mem.Pause()
		if m.mu.TryLock() {
			return
		}
	}
	m.mu.Lock()
}

// tryLock takes the lock for a poller, unless another goroutine has it or wants it.
func (m *Member) tryLock() bool { return m.wanted.Load() == 0 && m.mu.TryLock() }

// Unlock sees that unfinished work has someone to do it, and unlocks.
func (m *Member) Unlock() {
	if m.conn.Attention {
		m.leaveWork()
	}
	m.mu.Unlock()
}

// leaveWork follows a call that has set Attention.
func (m *Member) leaveWork() {
	d := m.driver
	m.conn.Attention = false
	d.noteUse()
	if !m.noteChanges() {
		return
	}
	w := d.NewWaiter()
	m.attend(w)
	w.Free()
	d.handOver()
}

// unlockAfterPoll is Unlock for a goroutine that goes on polling, or hands over by itself. It leaves Attention
// set, since only Unlock counts as a use of the node.
func (m *Member) unlockAfterPoll() {
	if c := m.conn; c.Attention && (c.Changed || c.Held || c.Transfers > 0 != m.counted) {
		m.noteChanges()
	}
	m.mu.Unlock()
}

// noteChanges acts on Changed, Held and Transfers. It reports whether they left work for a poller.
func (m *Member) noteChanges() (work bool) {
	c, d := m.conn, m.driver
	changed, held := c.Changed, c.Held && c.Holding()
	c.Changed, c.Held = false, false
	if busy := c.Transfers > 0; busy != m.counted {
		m.counted = busy
		if busy {
			changed = true
			d.transfers.Add(1)
		} else {
			d.transfers.Add(-1)
		}
	}
	switch {
	case c.Ended():
		m.Retire()
		return false
	case held:
		m.heat()
		d.backlog.add(heldFrames)
	case changed:
		m.heat()
		d.backlog.add(output)
	}
	if changed || held {
		m.forgetReader()
	}
	return changed || held
}

// attend asks other pollers to leave the link to the goroutine that has w, or to whichever has w next.
// Waiters are kept for each P, so a goroutine's links stay with its core. One whose frames are held back
// is left to nobody, since any poller is to push those out.
func (m *Member) attend(w *Waiter) {
	if m.conn.Holding() {
		w = nil
	}
	if m.attendant.Load() != w {
		m.attendant.Store(w)
	}
}

// mayHold reports whether the link holds frames back, or cannot be asked. The caller does not have the lock.
func (m *Member) mayHold() bool {
	if !m.tryLock() {
		return true
	}
	defer m.mu.Unlock()
	return m.conn.Holding()
}

// Poke has the link polled soon.
func (m *Member) Poke() {
	m.signal()
	m.driver.backlog.add(output)
	m.driver.handOver()
}

// Offload runs work on another goroutine, which then runs finish under the lock.
func (m *Member) Offload(work, finish func()) {
	m.driver.tasks.Go(func() {
		work()
		m.contend() // This is Lock, but does not count as a call of the program's.
		defer m.Unlock()
		finish()
	})
}

// signal makes the link hot, for a caller that knows of work and does not have the lock.
func (m *Member) signal() {
	m.signalled.Store(true)
	m.driver.makeHot(m)
}

// heat makes the link hot.
func (m *Member) heat() {
	if !m.hot.Load() {
		m.moved = true
		m.driver.makeHot(m)
	}
}

// cool arms the link and makes it cold, and reports whether it did. If the link has work, it is made hot.
func (m *Member) cool() bool {
	c := m.conn
	if m.signalled.Load() {
		m.signalled.Store(false)
	}
	c.Changed = false
	want := c.Arm()
	if want != 0 && !c.Changed {
		cold, err := m.driver.makeCold(m, want)
		if cold {
			c.Held = false // The link wakes when it can take more.
			return true
		}
		if err != nil {
			c.Fail(fmt.Errorf("this side cannot wait for it: %w", err))
		}
	}
	if c.Ended() {
		m.Retire()
		return true
	}
	m.heat()
	return false
}

// coolOrLeaveWork is cool for a goroutine that may not poll again. If the link stays hot, Unlock hands it over.
func (m *Member) coolOrLeaveWork() {
	if !m.cool() {
		m.conn.Changed, m.conn.Attention = true, true
	}
}

// progress polls the link until want completes, if that is not nil, and reports whether anything moved.
func (m *Member) progress(want *proto.Op) bool {
	c := m.conn
	if m.sweepDue.Load() {
		m.sweep(sys.Now())
	}
	c.Want = want
	moved := c.Progress()
	c.Want = nil
	m.moved, m.polled = m.moved || moved, true
	return moved
}

// Retire takes a connection that has ended out of the Driver. Another goroutine closes the link, since
// that can take long, and this one may be polling for other connections.
func (m *Member) Retire() {
	if m.retired {
		return
	}
	m.retired = true
	m.attendant.Store(nil)
	m.driver.remove(m)
}

// FreeLink closes the link of a connection that has ended, unless that has been done.
func (m *Member) FreeLink() {
	m.Retire()
	if m.linkFreed {
		return
	}
	m.linkFreed = true
	if m.FreeMover != nil {
		m.FreeMover()
	}
	m.conn.Link.Close()
}

func (m *Member) lockAndFreeLink() {
	m.Lock()
	defer m.Unlock()
	m.FreeLink()
}

var errUnwound = errors.New("its caller has panicked")

// Abandon has the next Repair cancel op, whose caller is being unwound by a panic.
func (m *Member) Abandon(op *proto.Op) { m.abandoned = append(m.abandoned, op) }

// Repair readies the connection for Unlock after a panic under its lock, or in a wait.
func (m *Member) Repair(panicked any) {
	if !m.spared {
		m.conn.Repair(panicked)
	}
	for _, op := range m.abandoned {
		m.conn.Cancel(op, errUnwound)
	}
	m.abandoned, m.spared = nil, false
}
