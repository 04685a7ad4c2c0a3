// Package peer connects the ranks of a job to each other, each pair at its first use.
//
// A [Set] holds the connections of one node (set.go), and settles dials that cross (handshake.go). It reaches
// the network through [Node] and [Conn] (network.go), which tests can simulate. [Race] tries several addresses
// (race.go), beginning with the one that has worked before (preference.go).
package peer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/diag/errs"
)

// A Purpose says what a connection between two ranks is for. Those for the program are on the program's node,
// and all others are on the internal node. The values are part of the protocol.
type Purpose byte

// These are the purposes of a connection.
const (
	ForProgram Purpose = iota
	ForCollectives
	ForSymmetric // It is apart from ForCollectives, so that a flush never waits for a collective call's message.
	forRelay     // Such a connection carries one message, and belongs to no pair.
)

// A pairKey identifies one of this rank's connections.
type pairKey struct {
	rank    int
	purpose Purpose
}

// A Config tells a Set about its job.
type Config struct {
	Job        string // The job's random id.
	Rank, Size int

	Addresses func(rank int) ([]string, error) // Returns where the rank's Set may listen, best first.
	Name      func(rank int) string            // Names the rank for errors.

	Preference *Preference // It reorders what Addresses returns. Several Sets may share it.

	// OnLoss runs before the user of a connection learns that it is lost, unless that is a collective call.
	OnLoss func(rank int, use Purpose)

	// ReadRelay reads a message that another rank has passed to Deliver, which must arrive within a timeout.
	// The Set then calls handle, and acknowledges the message when that returns.
	ReadRelay func(from int, message io.Reader) (handle func(), err error)
}

// A Set makes the connections of one node as they are needed, one for each peer and purpose.
type Set struct {
	Node Node
	cfg  Config

	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup

	mu                 sync.Mutex
	pairs              map[pairKey]*pair
	ranks              map[*weft.Endpoint]int
	conns              []Conn // The pairs' connections, and the accepted end of this rank's connection to itself.
	collectivesAborted bool   // No more connections are accepted for collective calls.
}

// A pair is the state of this rank's connection to one peer for one purpose.
type pair struct {
	conn    Conn          // Set once, before ready is closed.
	ready   chan struct{} // Closed once the reply to the header has been written or read.
	attempt *attempt      // This rank's dial, while one is under way.
}

// An attempt is a dial, which outlasts the call that began it. If it were cancelled just as the peer accepted
// the connection, the peer would be left with a dead one.
type attempt struct {
	failed chan struct{}
	err    error
}

// NewSet takes over a node that is listening.
func NewSet(node Node, cfg Config) *Set {
	p := &Set{Node: node, cfg: cfg, pairs: map[pairKey]*pair{}, ranks: map[*weft.Endpoint]int{}}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	return p
}

// Start begins to accept other ranks' dials.
func (p *Set) Start() { p.tasks.Go(func() { AcceptAll(p.ctx, p.Node, &p.tasks, p.serve) }) }

// Context returns a context that ends when Close or Abort begins.
func (p *Set) Context() context.Context { return p.ctx }

// Close hands over what was sent, and closes the node. Only one call of Close or Abort is allowed.
func (p *Set) Close() error {
	p.mu.Lock()
	p.cancel()
	p.mu.Unlock()
	p.tasks.Wait() // The tasks abort the connections that no pair has, for which Close would return errors.
	for _, c := range p.connected() {
		c.WatchLoss(nil)
	}
	return p.Node.Close()
}

// Go runs a task that Close waits for. It does nothing once Close has begun.
func (p *Set) Go(task func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() == nil {
		p.tasks.Go(task)
	}
}

// connected returns the connections that are established.
func (p *Set) connected() map[pairKey]Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	conns := map[pairKey]Conn{}
	for r, s := range p.pairs {
		if s.conn != nil {
			conns[r] = s.conn
		}
	}
	return conns
}

// Connected lists the rank of each connection that is established.
func (p *Set) Connected() (ranks []int) {
	for r := range p.connected() {
		ranks = append(ranks, r.rank)
	}
	return ranks
}

// Lost lists the ranks to which a connection is lost.
func (p *Set) Lost() (ranks []int) {
	for r, c := range p.connected() {
		if c.Lost() {
			ranks = append(ranks, r.rank)
		}
	}
	return ranks
}

// Abort is like Close, but discards what has not been sent.
func (p *Set) Abort() {
	p.mu.Lock()
	p.cancel()
	conns := p.conns
	p.mu.Unlock()
	for _, c := range conns {
		c.Abort()
	}
	_ = p.Close()
}

// AbortCollectives aborts the connections for collective calls and refuses new ones. The ranks that wait for
// this one then fail even if the relay has not reached them.
func (p *Set) AbortCollectives() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.collectivesAborted = true
	for r, s := range p.pairs {
		if r.purpose == ForCollectives && s.conn != nil {
			s.conn.Abort()
		}
	}
}

func (p *Set) pair(r pairKey) *pair {
	s := p.pairs[r]
	if s == nil {
		s = &pair{ready: make(chan struct{})}
		p.pairs[r] = s
	}
	return s
}

// Connect returns the connection to a rank for a purpose, and dials if there is none.
func (p *Set) Connect(ctx context.Context, rank int, use Purpose) (Conn, error) {
	p.mu.Lock()
	if p.ctx.Err() != nil {
		p.mu.Unlock()
		return nil, net.ErrClosed
	}
	s := p.pair(pairKey{rank, use})
	if s.conn == nil && s.attempt == nil {
		s.attempt = &attempt{failed: make(chan struct{})}
		p.tasks.Go(func() {
			err := p.establish(pairKey{rank, use}, s)
			p.mu.Lock()
			defer p.mu.Unlock()
			if s.conn == nil {
				s.attempt.err = err
				close(s.attempt.failed)
			}
			s.attempt = nil
		})
	}
	a := s.attempt
	p.mu.Unlock()
	select {
	case <-s.ready:
		return s.conn, nil
	default:
	}

	var failed <-chan struct{}
	if a != nil {
		failed = a.failed
	}
	var err error
	select {
	case <-s.ready:
		return s.conn, nil
	case <-failed:
		err = a.err
	case <-ctx.Done():
		err = errs.Context(ctx)
	case <-p.ctx.Done():
	}
	if p.ctx.Err() != nil {
		return nil, net.ErrClosed
	}
	if errors.Is(err, syscall.ECONNREFUSED) {
		err = fmt.Errorf("%w; it has left or died, or a firewall is in the way", err)
	}
	return nil, fmt.Errorf("connect to %s: %w", p.cfg.Name(rank), err)
}

// RankOf returns the rank at the other end of ep, or false if ep is not in the Set.
func (p *Set) RankOf(ep *weft.Endpoint) (int, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	rank, ok := p.ranks[ep]
	return rank, ok
}
