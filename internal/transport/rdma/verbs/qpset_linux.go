package verbs

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// qpSet is a set of queue pairs, one on each rail, for one side's operations of one purpose. A work request
// can be cancelled only by destroying its queue pair, and an access to a closed region puts the queue pair in
// the error state. So these are separate from the rails' own queue pairs, which carry the frames. A set is
// opened when it is first needed. After any trouble it is closed whole, and opened anew with the next epoch.
type qpSet struct {
	mover   *mover
	purpose purpose
	opener  bool // This side opens the set. Otherwise it is this side's end of a set of the peer's.

	epoch      uint32
	qps        []*queuePair // It is nil while the set is closed.
	up         bool         // The queue pairs are connected.
	maxRequest int          // The most bytes of one work request.

	outdated bool // A rail has come back since the set was opened.
	used     bool // Ready has been called since the last sweep.
	usedAt   time.Duration

	openErr      error // Why this epoch could not be opened.
	openFailedAt time.Duration

	ops           []*operation
	waiting       opQueue // The operations that have more work requests to queue.
	flushing      opQueue // The writes that have completed, and are yet to be followed by their reads.
	inFlight      int     // The bytes of the outstanding work requests.
	fault         error   // A failure for which advance will close the set. That is not safe during a poll.
	accessRefused bool    // The peer's device refused the oldest work request, and so ran no later one.
}

// purpose says which operations a set carries. Atomic operations have a set to themselves, so that the
// cancellation or failure of another operation never leaves their outcome unknown.
type purpose uint8

const (
	forMessages purpose = iota // OpRecv on the side that opens the set, and OpSend on the other.
	forAccess                  // OpRead and OpWrite.
	forAtomics                 // OpAtomic. This set has only one queue pair.
	purposes                   // The number of purposes.
)

// controlMessage is the state of all of one side's sets. Each message replaces the last.
type controlMessage struct {
	Opened   [purposes]qpSetState `json:"opened"`
	Accepted [purposes]qpSetState `json:"accepted"`
}

// qpSetState is what the peer is told of a set.
type qpSetState struct {
	Epoch      uint32   `json:"epoch,omitempty"`
	QueuePairs []qpInfo `json:"legs,omitempty"` // It is empty if the set is closed.
	Failure    string   `json:"failure,omitempty"`
}

func (set *qpSet) state() qpSetState {
	state := qpSetState{Epoch: set.epoch}
	for _, q := range set.qps {
		state.QueuePairs = append(state.QueuePairs, q.local)
	}
	if set.openErr != nil && !set.opener {
		state.Failure = set.openErr.Error()
	}
	return state
}

func (m *mover) HasControl() bool { return m.controlDue }

func (m *mover) TakeControl() []byte {
	var message controlMessage
	for p := range purposes {
		message.Opened[p], message.Accepted[p] = m.opened[p].state(), m.accepted[p].state()
	}
	m.controlDue = false
	text, _ := json.Marshal(message) // These types always marshal.
	return text
}

func (m *mover) HandleControl(text []byte) error {
	var message controlMessage
	if json.Unmarshal(text, &message) != nil {
		return errors.New("a malformed control message about its queue pairs")
	}
	for p := range purposes {
		m.accepted[p].handleOpenerState(message.Opened[p])
		m.opened[p].handleAcceptorState(message.Accepted[p])
	}
	return nil
}

var (
	errClosedByPeer = errors.New("the peer closed the queue pairs, as it does to cancel a transfer")
	errOtherRails   = errors.New("the two sides have different rails")
	errFirstRail    = errors.New(
		"the first rail has failed, and another device's atomic operations would not exclude its own")
)

// open creates the queue pairs of a new epoch. They are connected when the peer has answered with its own.
func (set *qpSet) open() {
	set.epoch++
	set.openErr = errNoRail
	for _, r := range set.mover.rails {
		if r == nil || set.leavesOut(r) || set.purpose == forAtomics && set.qps != nil {
			continue
		}
		set.openErr = set.addQP(r)
		if set.openErr != nil {
			break
		}
	}
	set.failOpen(set.openErr)
}

// failOpen closes a set that is being opened, and records why. It does nothing if why is nil.
func (set *qpSet) failOpen(why error) {
	if why != nil {
		set.close(why)
		set.openErr, set.openFailedAt = why, sys.Now()
	}
}

// handleOpenerState makes this side's end of a set follow the state of the peer, which opens it.
func (set *qpSet) handleOpenerState(state qpSetState) {
	if state.Epoch != set.epoch || len(state.QueuePairs) == 0 {
		set.close(errClosedByPeer)
	}
	if state.Epoch == set.epoch {
		return
	}
	set.epoch, set.openErr = state.Epoch, nil
	if len(state.QueuePairs) == 0 {
		return
	}
	set.mover.controlDue = true
	for _, theirs := range state.QueuePairs {
		err := errOtherRails
		i, rails := theirs.Rail, set.mover.rails
		known := i >= 0 && i < len(rails)
		if known && rails[i] == nil {
			// The news of that rail's failure or return is on its way. That is no failure, so the peer tries again.
			set.close(errStale)
			return
		}
		if known && set.qpOn(rails[i]) == nil {
			err = errFirstRail
			if i == 0 || set.purpose != forAtomics || rails[i].device.Atomics == ibverbs.GlobalAtomics {
				err = set.addQP(rails[i])
			}
		}
		set.failOpen(err)
		if err != nil {
			return
		}
	}
	set.failOpen(set.connect(state.QueuePairs))
}

// handleAcceptorState handles the peer's answer for a set that this side has opened.
func (set *qpSet) handleAcceptorState(state qpSetState) {
	switch {
	case state.Epoch != set.epoch || set.qps == nil:
	case len(state.QueuePairs) == 0 && state.Failure != "":
		set.failOpen(wire.OnPeer(state.Failure))
	case len(state.QueuePairs) == 0:
		set.close(errClosedByPeer)
	case !set.up:
		set.failOpen(set.connect(state.QueuePairs))
	}
}

// minRequestLimit is the smallest limit on a work request's size with which a round fits in a queue pair.
const minRequestLimit = wire.MaxRound / (qpDepth / 2)

func (set *qpSet) connect(theirs []qpInfo) error {
	if !slices.EqualFunc(set.qps, theirs, func(q *queuePair, e qpInfo) bool { return q.local.Rail == e.Rail }) {
		return errOtherRails
	}
	set.maxRequest = wire.MaxRound
	for i, q := range set.qps {
		set.maxRequest = min(set.maxRequest, q.local.MaxMessage, theirs[i].MaxMessage)
		if set.maxRequest < minRequestLimit {
			return fmt.Errorf("a device's messages have at most %d bytes, and %d are needed", set.maxRequest, minRequestLimit)
		}
		if err := q.connect(theirs[i]); err != nil {
			return err
		}
	}
	set.up = true
	return nil
}

var errIdle = errors.New("the queue pairs were idle")

// sweep closes a set of this side's that has not been used for idleTime, and reports whether it is still open.
func (set *qpSet) sweep(now time.Duration) bool {
	if set.used || len(set.ops) > 0 || set.usedAt == 0 {
		set.used, set.usedAt = false, now
	}
	if now-set.usedAt >= idleTime {
		set.close(errIdle)
	}
	return set.qps != nil
}

func (set *qpSet) qpOn(r *qpRail) *queuePair {
	for _, q := range set.qps {
		if q.rail == r {
			return q
		}
	}
	return nil
}

// close destroys the queue pairs, and returns when the devices no longer touch any operation's memory. The
// operations complete with an error.
func (set *qpSet) close(why error) {
	if set.qps == nil {
		return
	}
	if set.fault != nil {
		why = set.fault
	}
	for _, q := range set.qps {
		q.close()
	}
	for len(set.ops) > 0 {
		op := set.ops[0]
		op.err = why
		if op.Opcode == transport.OpAtomic && op.pending > 0 && !set.accessRefused {
			op.err = fmt.Errorf("%w: %w", transport.ErrUnknown, why)
		}
		set.end(op)
	}
	*set = qpSet{mover: set.mover, purpose: set.purpose, opener: set.opener, epoch: set.epoch}
	set.mover.controlDue, set.mover.needsAdvance = true, true
}
