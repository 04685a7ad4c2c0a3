package stripe

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/transport"
)

const (
	// connectLimit is how long a set may take to connect.
	connectLimit = 2 * time.Second

	// idleLimit is how long a set stays open with no transfer.
	idleLimit = 30 * time.Second

	// A set that is connecting or receiving is checked in each period, and ends if a stripe owes a part and
	// brings no byte in maxQuietChecks of those. That is sooner than a cancelled receive gives up its
	// message's order. Checks are counted, and not time, since this process may be the one that was stopped.
	checkPeriod    = 250 * time.Millisecond
	maxQuietChecks = 4
)

var errIdle = errors.New("the stripes were idle")

// set is the stripes of one generation, with their transfers.
type set struct {
	mover      *Mover
	generation uint32
	stripes    []*stripe
	life       context.Context
	end        context.CancelCauseFunc

	// socket is nil unless the set has a port of its own, which stays open only while the set is connecting.
	socket         *net.TCPListener
	connecting     context.Context
	stopConnecting context.CancelFunc

	invited chan struct{}  // It is closed once the dialler may connect.
	address netip.AddrPort // The dialler connects to this. It is set before that.

	receiving chan struct{} // It is signalled when a receive begins.

	// The Mover's lock guards the rest.
	connected int
	transfers []*transfer // The oldest is first.
	lastUse   time.Time
}

func newSet(m *Mover, socket *net.TCPListener) *set {
	s := &set{
		mover: m, generation: uint32(m.generation), socket: socket, invited: make(chan struct{}),
		receiving: make(chan struct{}, 1), lastUse: m.openedAt,
	}
	s.life, s.end = context.WithCancelCause(context.Background())
	s.connecting, s.stopConnecting = context.WithCancel(s.life)
	for index := range m.plan.Stripes {
		s.stripes = append(s.stripes, &stripe{
			set: s, index: index, accepted: make(chan *net.TCPConn, 1), work: make(chan struct{}, 1),
		})
	}
	return s
}

// run serves the set until it ends, and then fails the transfers that are left.
func (s *set) run() {
	var stripes sync.WaitGroup
	for _, st := range s.stripes {
		stripes.Go(st.run)
	}
	if s.socket != nil {
		stripes.Go(func() { auth.Serve(s.connecting, s.socket, connectLimit, s.serveCaller) })
	}
	s.watch()
	stripes.Wait()

	m := s.mover
	m.mu.Lock()
	defer m.mu.Unlock()
	for len(s.transfers) > 0 {
		m.complete(s.transfers[0], context.Cause(s.life))
	}
	for _, st := range s.stripes {
		if len(st.accepted) > 0 {
			_ = (<-st.accepted).Close() // Nothing was written to it.
		}
	}
}

// watch holds the set to its limits, until it ends.
func (s *set) watch() {
	for delay := checkPeriod; ; delay = s.check() {
		if delay > checkPeriod {
			s.sleep(delay, s.receiving)
		}
		if !s.sleep(checkPeriod, nil) {
			return
		}
	}
}

// sleep returns after the delay, or at a signal. It reports whether the set is still open.
func (s *set) sleep(delay time.Duration, wake <-chan struct{}) bool {
	select {
	case <-time.After(delay):
	case <-wake:
	case <-s.life.Done():
	}
	return s.life.Err() == nil
}

// check ends the set if it is past a limit. It returns how long the next check can wait if no receive begins.
func (s *set) check() time.Duration {
	m := s.mover
	m.mu.Lock()
	defer m.mu.Unlock()
	var owing uint32 // It has a bit for each stripe that a receive waits for.
	for _, t := range s.transfers {
		if t.opcode == transport.OpRecv {
			owing |= t.pending
		}
	}
	connecting, stalled := s.connected < len(s.stripes), false
	for _, st := range s.stripes {
		st.quietChecks++
		if heard := st.heard.Swap(false); heard || owing&(1<<st.index) == 0 {
			st.quietChecks = 0
		}
		stalled = stalled || st.quietChecks >= maxQuietChecks
	}
	switch {
	case connecting && (stalled || time.Since(m.openedAt) > connectLimit):
		m.endSet(s, fmt.Errorf("only %d of %d stripes connected in time", s.connected, len(s.stripes)))
	case stalled:
		m.endSet(s, fmt.Errorf("a stripe brought no byte for %v", maxQuietChecks*checkPeriod))
	case connecting || owing != 0:
	case len(s.transfers) > 0:
		return idleLimit
	case time.Since(s.lastUse) < idleLimit:
		return idleLimit - time.Since(s.lastUse)
	default:
		m.endSet(s, errIdle)
	}
	return 0
}

// fail ends the set because of one of its stripes.
func (s *set) fail(cause error) {
	s.mover.mu.Lock()
	defer s.mover.mu.Unlock()
	s.mover.endSet(s, fmt.Errorf("a stripe failed: %w", cause))
}

// noteConnected counts a stripe that has become ready for frames.
func (s *set) noteConnected() {
	m := s.mover
	m.mu.Lock()
	defer m.mu.Unlock()
	s.connected++
	if s.connected == len(s.stripes) && m.set == s {
		m.failure = nil
		s.stopConnecting()
	}
}

// count returns how many of the transfers have that opcode. The caller holds the Mover's lock.
func (s *set) count(opcode transport.Opcode) (n int) {
	for _, t := range s.transfers {
		if t.opcode == opcode {
			n++
		}
	}
	return n
}

// add begins a transfer. The caller holds the Mover's lock.
func (s *set) add(op *transport.MoverOp, slot int) *transfer {
	t := &transfer{set: s, opcode: op.Opcode, serial: op.Epoch, slot: slot}
	if op.Local.Len() > 0 {
		t.buf = op.Local.Flat()
	}
	t.cut(op.Len, len(s.stripes))
	s.noteWork()
	s.transfers = append(s.transfers, t)
	if t.opcode == transport.OpRecv {
		signal(s.receiving)
		return t
	}
	for _, st := range s.stripes {
		signal(st.work)
	}
	return t
}

func (s *set) noteWork() { s.mover.driver.NoteWorkers(len(s.stripes)) }

// signal fills a channel of one element, unless it is full.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// nextSend returns the oldest send that waits for the stripe with that index, or nil.
func (s *set) nextSend(index int) *transfer {
	s.mover.mu.Lock()
	defer s.mover.mu.Unlock()
	for _, t := range s.transfers {
		if t.opcode == transport.OpSend && t.waitsFor(index) {
			return t
		}
	}
	return nil
}

// receive returns the receive with that serial, or nil if it has completed or been cancelled.
func (s *set) receive(serial uint64) *transfer {
	s.mover.mu.Lock()
	defer s.mover.mu.Unlock()
	for _, t := range s.transfers {
		if t.opcode == transport.OpRecv && uint64(t.serial) == serial {
			return t
		}
	}
	return nil
}

// finishPart notes that a stripe has no more use for t's buffer, and completes t after the last. The stripe
// has moved its part, unless the sender has refused it.
func (s *set) finishPart(t *transfer, index int, refused bool) {
	s.mover.mu.Lock()
	defer s.mover.mu.Unlock()
	t.pending &^= 1 << index
	t.refused = t.refused || refused
	switch {
	case t.pending != 0:
	case t.refused:
		s.mover.complete(t, errRefused)
	default:
		s.mover.complete(t, nil)
	}
}
