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

// A lane is what a link is for. The program's is on one plane, and the others are on the other.
type lane byte

const (
	programLane lane = iota
	collectiveLane
	symmetricLane // apart, so that a flush never waits for a collective call's message
	noticeLane    // A link of this lane carries one notice of the relay's, and is no pair's.
)

type route struct {
	rank int
	lane lane
}

// peers makes the links of one plane as they are needed, one for each pair of ranks and lane.
type peers struct {
	port  port
	plane plane
	self  int
	line  *line

	onLoss   func(ranks ...int)            // is called before the user of a link learns that it is lost
	onNotice func(from int, notice record) // takes a notice for the relay

	life  context.Context
	end   context.CancelFunc
	tasks sync.WaitGroup
	close func() error

	mu      sync.Mutex
	pairs   map[route]*pair
	ranks   map[*weft.Endpoint]int
	links   []link // those of the pairs, and the far end of this rank's own
	severed bool   // the collective lane takes no more
}

type pair struct {
	link    link          // set once, before ready is closed
	ready   chan struct{} // the answer has passed
	attempt *attempt      // this side's dial, while it lasts
}

// An attempt outlasts the call that began it. Were it cut short just as the other side took
// the link, that side would be left with a dead one.
type attempt struct {
	failed chan struct{}
	err    error
}

// newPeers takes over a port that listens. The line is seated.
func newPeers(at port, in plane, ln *line) *peers {
	p := &peers{port: at, plane: in, self: ln.rank, line: ln, pairs: map[route]*pair{}, ranks: map[*weft.Endpoint]int{}}
	p.life, p.end = context.WithCancel(context.Background())
	p.close = sync.OnceValue(func() error {
		p.mu.Lock()
		p.end()
		p.mu.Unlock()
		p.tasks.Wait() // they abort the links that no pair has, which Close would report
		for _, l := range p.linked() {
			l.watchLoss(nil)
		}
		return at.Close()
	})
	return p
}

// start begins to answer other ranks.
func (p *peers) start(onLoss func(ranks ...int), onNotice func(from int, notice record)) {
	p.onLoss, p.onNotice = onLoss, onNotice
	p.tasks.Go(func() { acceptAll(p.life, p.port, &p.tasks, p.answer) })
}

// spawn runs a task that close waits for, unless that has begun.
func (p *peers) spawn(task func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.life.Err() == nil {
		p.tasks.Go(task)
	}
}

// linked returns the links that pairs have.
func (p *peers) linked() map[route]link {
	p.mu.Lock()
	defer p.mu.Unlock()
	links := map[route]link{}
	for r, s := range p.pairs {
		if s.link != nil {
			links[r] = s.link
		}
	}
	return links
}

// lost lists the ranks to which a link is lost.
func (p *peers) lost() (ranks []int) {
	for r, l := range p.linked() {
		if l.lost() {
			ranks = append(ranks, r.rank)
		}
	}
	return ranks
}

// abort is close that hands nothing over.
func (p *peers) abort() {
	p.mu.Lock()
	p.end()
	links := p.links
	p.mu.Unlock()
	for _, l := range links {
		l.Abort()
	}
	_ = p.close()
}

// sever ends this rank's part in collective calls, so that those who wait for it fail even if the
// relay has not reached them.
func (p *peers) sever() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.severed = true
	for r, s := range p.pairs {
		if r.lane == collectiveLane && s.link != nil {
			s.link.Abort()
		}
	}
}

func (p *peers) pair(r route) *pair {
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

// connect returns the link to a rank of the job.
func (p *peers) connect(ctx context.Context, rank int, in lane) (link, error) {
	p.mu.Lock()
	if p.life.Err() != nil {
		p.mu.Unlock()
		return nil, net.ErrClosed
	}
	s := p.pair(route{rank, in})
	if s.link == nil && s.attempt == nil {
		s.attempt = &attempt{failed: make(chan struct{})}
		p.tasks.Go(func() {
			err := p.call(route{rank, in}, s)
			p.mu.Lock()
			defer p.mu.Unlock()
			if s.link == nil {
				s.attempt.err = err
				close(s.attempt.failed)
			}
			s.attempt = nil
		})
	}
	a := s.attempt
	p.mu.Unlock()
	if closed(s.ready) {
		return s.link, nil
	}

	var failed <-chan struct{}
	if a != nil {
		failed = a.failed
	}
	var err error
	select {
	case <-s.ready:
		return s.link, nil
	case <-failed:
		err = a.err
	case <-ctx.Done():
		err = ctx.Err()
	case <-p.life.Done():
	}
	if p.life.Err() != nil {
		return nil, net.ErrClosed
	}
	if errors.Is(err, syscall.ECONNREFUSED) {
		err = fmt.Errorf("%w; it has left or died, or a firewall is in the way", err)
	}
	return nil, fmt.Errorf("connect to %s: %w", p.line.name(rank), err)
}

func (p *peers) rankOf(ep *weft.Endpoint) (int, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	rank, ok := p.ranks[ep]
	return rank, ok
}
