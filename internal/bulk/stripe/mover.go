package stripe

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// maxReceives is how many receives a Mover has under way. Its peer's sends may lag behind those.
	maxReceives = 64
	maxSends    = 2 * maxReceives

	// After a set has failed, no other is opened for a time that doubles between these bounds.
	minBackoff = time.Second
	maxBackoff = 10 * time.Minute

	// minInterval bounds how often the peer can have this side open a set.
	minInterval = 100 * time.Millisecond
)

var (
	errCancelled    = errors.New("it was cancelled")
	errRefused      = errors.New("the sender's buffer is a Vector, a batch or CUDA memory")
	errNotListening = errors.New("the listener has closed, and the dialler reaches no other port of its host directly")
)

// Mover is the transport.Mover of one endpoint over TCP.
type Mover struct {
	plan      Plan
	listening context.Context // It ends when the endpoint's listener closes.
	driver    Driver
	tasks     sync.WaitGroup

	// A poll reads these with no lock.
	hasCompletions, hasControl atomic.Bool
	arrived                    atomic.Uint64

	mu     sync.Mutex
	closed bool

	// Sets are numbered by their generation. A side opens the next when it needs one, and tells its peer.
	set        *set // It is nil unless the latest generation is open.
	generation uint64
	openedAt   time.Time
	whyEnded   error // This says why the latest generation is not open.

	// failure is why a set has failed, until another has connected. Meanwhile no receive waits for stripes.
	failure error
	backoff time.Duration
	retryAt time.Time

	slots       []*transfer // They are nil where free.
	completions container.FIFO[transport.Completion]
	lastSerial  uint32
}

// Driver is what polls a Mover's connection. Its methods need no lock, and do not block.
type Driver interface {
	// Poke has the connection polled soon.
	Poke()

	// NoteWorkers says that n goroutines are moving bytes, and so need processors.
	NoteWorkers(n int)
}

// New returns a Mover that holds nothing until it is used. On the listener's side, listening ends when the
// listener closes.
func New(listening context.Context, plan Plan, driver Driver) *Mover {
	return &Mover{plan: plan, listening: listening, driver: driver}
}

// Close returns when the stripes are closed. Every transfer has completed or been cancelled.
func (m *Mover) Close() {
	m.mu.Lock()
	m.closed = true
	m.endSet(m.set, net.ErrClosed)
	m.mu.Unlock()
	m.tasks.Wait()
}

// MinSize implements transport.Mover.
func (m *Mover) MinSize(opcode transport.Opcode) int {
	if opcode == transport.OpSend {
		return m.plan.MinPut
	}
	return m.plan.MinSize
}

// Arrived implements transport.Mover.
func (m *Mover) Arrived() uint64 { return m.arrived.Load() }

// Ready implements transport.Mover. It opens a set if there is none.
func (m *Mover) Ready(transport.Opcode) (bool, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.set == nil && !time.Now().Before(m.retryAt) {
		m.openSet(m.generation + 1)
	}
	switch {
	case m.set == nil:
		return false, m.whyEnded
	case m.failure != nil:
		return false, m.failure
	}
	return m.set.count(transport.OpRecv) < maxReceives, nil
}

// Start implements transport.Mover. An op's Epoch is the serial by which its frames name it.
func (m *Mover) Start(op *transport.MoverOp) (slot int, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.set != nil && m.set.count(transport.OpSend) >= maxSends {
		m.endSet(m.set, fmt.Errorf("the peer asked for more than %d transfers at once", maxSends))
	}
	if m.set == nil {
		return 0, errors.New("the stripes have closed")
	}
	if op.Opcode == transport.OpRecv {
		m.lastSerial++
		op.Epoch = m.lastSerial
	}
	slot = slices.Index(m.slots, nil)
	if slot < 0 {
		slot, m.slots = len(m.slots), append(m.slots, nil)
	}
	m.slots[slot] = m.set.add(op, slot)
	return slot, nil
}

// Cancel implements transport.Mover. It waits for at most one frame's work on each stripe.
func (m *Mover) Cancel(slot int) {
	m.mu.Lock()
	t := m.slots[slot]
	m.complete(t, errCancelled)
	m.mu.Unlock()
	for _, s := range t.set.stripes {
		s.letGo(t)
	}
}

// HasCompletions implements transport.Mover.
func (m *Mover) HasCompletions() bool { return m.hasCompletions.Load() }

// NextCompletion implements transport.Mover.
func (m *Mover) NextCompletion() (c transport.Completion, ok bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.completions.Len() == 0 {
		m.hasCompletions.Store(false)
		return c, false
	}
	c = m.completions.Pop()
	m.slots[c.Slot] = nil
	return c, true
}

// A control message has the generation (4 bytes) and a port (2), and then why that generation has ended, if it
// has. It replaces all that came before it. The listener's message is the dialler's invitation to connect, to that
// port, or with 0 to the one that it first dialled.
const controlSize = 6

// HasControl implements transport.Mover.
func (m *Mover) HasControl() bool { return m.hasControl.Load() }

// TakeControl implements transport.Mover.
func (m *Mover) TakeControl() []byte {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.hasControl.Store(false)
	message := binary.LittleEndian.AppendUint32(nil, uint32(m.generation))
	if m.set == nil {
		return append(message, "\x00\x00"+wire.Printable(m.whyEnded.Error())...)
	}
	return binary.LittleEndian.AppendUint16(message, m.set.ownPort())
}

// HandleControl implements transport.Mover.
func (m *Mover) HandleControl(message []byte) error {
	if len(message) < controlSize {
		return errors.New("a malformed message about its stripes")
	}
	generation, whyEnded := uint64(binary.LittleEndian.Uint32(message)), string(message[controlSize:])
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case whyEnded == "":
		m.followPeer(generation)
		if m.set != nil && m.generation == generation && m.plan.Dialled {
			m.set.invite(binary.LittleEndian.Uint16(message[4:]))
		}
	case generation >= m.generation:
		cause := errors.New("on the peer, " + wire.Printable(whyEnded))
		m.endSet(m.set, cause)
		m.generation, m.whyEnded = generation, cmp.Or(m.whyEnded, cause)
	}
	return nil
}

// The callers of the rest of this file hold m.mu.

// followPeer opens a set that the peer has opened, unless this side has already.
func (m *Mover) followPeer(generation uint64) {
	if generation <= m.generation {
		return
	}
	m.endSet(m.set, errors.New("the peer has opened other stripes"))
	if time.Since(m.openedAt) < minInterval {
		m.generation = generation
		m.reportEnd(errors.New("stripes were opened too often"))
		return
	}
	m.openSet(generation)
}

// openSet begins a generation, which ends at once if this side cannot have stripes now.
func (m *Mover) openSet(generation uint64) {
	m.generation, m.openedAt = min(generation, math.MaxUint32), time.Now()
	socket, err := m.prepare(generation)
	if err != nil {
		m.backOff(err)
		m.reportEnd(err)
		return
	}
	m.set = newSet(m, socket)
	m.tasks.Go(m.set.run)
	m.hasControl.Store(true)
}

// prepare checks that this side can have a set. If its listener has closed, it returns a socket for the set alone.
func (m *Mover) prepare(generation uint64) (socket *net.TCPListener, err error) {
	switch {
	case m.closed:
		return nil, net.ErrClosed
	case generation > math.MaxUint32:
		return nil, errors.New("the stripes have used up their keys")
	}
	err = headroom.DescriptorsFor(headroom.Optional, m.plan.Stripes+1)
	switch {
	case err != nil || m.plan.Dialled || m.listening.Err() == nil:
		return nil, err
	case !m.plan.Direct:
		return nil, errNotListening
	}
	return net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(m.plan.Listener.Addr().Unmap(), 0)))
}

// endSet ends s, if that is open. Its transfers fail once its goroutines have let go of them.
func (m *Mover) endSet(s *set, cause error) {
	if s == nil || s != m.set {
		return
	}
	m.set = nil
	s.end(cause)
	// A set that has worked and has nothing to do may be closed by either side, or by whatever lies between them.
	if s.connected < len(s.stripes) || len(s.transfers) > 0 {
		m.backOff(cause)
	}
	m.reportEnd(cause)
}

func (m *Mover) backOff(failure error) {
	m.backoff = min(max(2*m.backoff, minBackoff), maxBackoff)
	m.failure, m.retryAt = failure, time.Now().Add(m.backoff)
}

// reportEnd has the peer told that the latest generation is not open.
func (m *Mover) reportEnd(cause error) {
	m.whyEnded = cause
	m.hasControl.Store(true)
	m.driver.Poke()
}

// complete reports the end of a transfer, unless that has been done.
func (m *Mover) complete(t *transfer, err error) {
	i := slices.Index(t.set.transfers, t)
	if i < 0 {
		return
	}
	t.set.transfers = slices.Delete(t.set.transfers, i, i+1)
	t.set.lastUse = time.Now()
	if err == nil && t.opcode == transport.OpRecv {
		m.backoff = 0
	}
	m.completions.Push(transport.Completion{Slot: t.slot, Err: err})
	m.hasCompletions.Store(true)
	m.driver.Poke()
}
