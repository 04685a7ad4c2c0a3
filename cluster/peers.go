package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"syscall"

	"github.com/weftcomm/weft"
)

// A purpose says what a connection between two ranks is for. Those for the program are on the program's node,
// and all others are on the internal node. The values are part of the protocol.
type purpose byte

const (
	forProgram purpose = iota
	forCollectives
	forSymmetric // It is apart from forCollectives, so that a flush never waits for a collective call's message.
	forRelay     // Such a connection carries one record, and belongs to no pair.
)

// A pairKey identifies one of this rank's connections.
type pairKey struct {
	rank    int
	purpose purpose
}

// peers makes the connections of one node as they are needed, one for each peer and purpose.
type peers struct {
	node    netNode
	role    nodeRole
	self    int
	control *controlConn

	onLoss  func(ranks ...int)         // Runs before the program learns that a connection is lost.
	onRelay func(from int, msg record) // Hands a record to the relay.

	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
	close  func() error

	mu                 sync.Mutex
	pairs              map[pairKey]*pair
	ranks              map[*weft.Endpoint]int
	conns              []conn // The pairs' connections, and the accepted end of this rank's connection to itself.
	collectivesAborted bool   // No more connections are accepted for collective calls.
}

// A pair is the state of this rank's connection to one peer for one purpose.
type pair struct {
	conn    conn          // Set once, before ready is closed.
	ready   chan struct{} // Closed once the reply to the header has been written or read.
	attempt *attempt      // This rank's dial, while one is under way.
}

// An attempt is a dial, which outlasts the call that began it. If it were cancelled just as the peer accepted
// the connection, the peer would be left with a dead one.
type attempt struct {
	failed chan struct{}
	err    error
}

// newPeers takes over a node that is listening. The control connection must have the table.
func newPeers(node netNode, role nodeRole, ctl *controlConn) *peers {
	p := &peers{node: node, role: role, self: ctl.rank, control: ctl}
	p.pairs, p.ranks = map[pairKey]*pair{}, map[*weft.Endpoint]int{}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	p.close = sync.OnceValue(func() error {
		p.mu.Lock()
		p.cancel()
		p.mu.Unlock()
		p.tasks.Wait() // The tasks abort the connections that no pair has, for which Close would return errors.
		for _, c := range p.connected() {
			c.watchLoss(nil)
		}
		return node.Close()
	})
	return p
}

// start begins to accept other ranks' dials.
func (p *peers) start(onLoss func(ranks ...int), onRelay func(from int, msg record)) {
	p.onLoss, p.onRelay = onLoss, onRelay
	p.tasks.Go(func() { acceptAll(p.ctx, p.node, &p.tasks, p.serve) })
}

// spawn runs a task that close waits for. It does nothing once close has begun.
func (p *peers) spawn(task func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() == nil {
		p.tasks.Go(task)
	}
}

// connected returns the connections that are established.
func (p *peers) connected() map[pairKey]conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	conns := map[pairKey]conn{}
	for r, s := range p.pairs {
		if s.conn != nil {
			conns[r] = s.conn
		}
	}
	return conns
}

// lost lists the ranks to which a connection is lost.
func (p *peers) lost() (ranks []int) {
	for r, c := range p.connected() {
		if c.lost() {
			ranks = append(ranks, r.rank)
		}
	}
	return ranks
}

// abort is like close, but discards what has not been sent.
func (p *peers) abort() {
	p.mu.Lock()
	p.cancel()
	conns := p.conns
	p.mu.Unlock()
	for _, c := range conns {
		c.Abort()
	}
	_ = p.close()
}

// abortCollectives aborts the connections for collective calls and refuses new ones. The ranks that wait for
// this one then fail even if the relay has not reached them.
func (p *peers) abortCollectives() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.collectivesAborted = true
	for r, s := range p.pairs {
		if r.purpose == forCollectives && s.conn != nil {
			s.conn.Abort()
		}
	}
}

func (p *peers) pair(r pairKey) *pair {
	s := p.pairs[r]
	if s == nil {
		s = &pair{ready: make(chan struct{})}
		p.pairs[r] = s
	}
	return s
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// connect returns the connection to a rank for a purpose, and dials if there is none.
func (p *peers) connect(ctx context.Context, rank int, use purpose) (conn, error) {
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
	if closed(s.ready) {
		return s.conn, nil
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
		err = ctx.Err()
	case <-p.ctx.Done():
	}
	if p.ctx.Err() != nil {
		return nil, net.ErrClosed
	}
	if errors.Is(err, syscall.ECONNREFUSED) {
		err = fmt.Errorf("%w; it has left or died, or a firewall is in the way", err)
	}
	return nil, fmt.Errorf("connect to %s: %w", p.control.name(rank), err)
}

func (p *peers) rankOf(ep *weft.Endpoint) (int, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	rank, ok := p.ranks[ep]
	return rank, ok
}
