package cluster

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/weftcomm/weft"
)

// A dialler begins a link's stream with its rank, the other's, and the job's id. The other
// answers with one of these bytes, and from then on the stream is free.
const (
	answerTaken   = iota // the link is the pair's
	answerCrossed        // a dial the other way is under way, and the lower rank's prevails
	answerLinked         // the pair has a link
	answerStrange        // it is not that rank of that job
)

// maxDials bounds how often a rank dials another whose own dial does not arrive.
const maxDials = 64

// peers makes the links of one plane, one for each pair of ranks, as they are needed.
type peers struct {
	port  port
	plane plane
	self  int
	line  *line

	life  context.Context
	end   context.CancelFunc
	tasks sync.WaitGroup
	close func() error

	mu    sync.Mutex
	pairs map[int]*pair
	ranks map[*weft.Endpoint]int
	links []link // those of the pairs, and the far end of this rank's own
}

type pair struct {
	link    link          // set once, before ready is closed
	ready   chan struct{} // the answer has passed
	attempt *attempt      // this side's dial, while it lasts
}

// An attempt outlasts the call that began it. Were it cut short just as the other side took
// the link, that side would be left with a dead one.
type attempt struct {
	done chan struct{}
	err  error
}

// startPeers takes over a port that listens. The line is seated.
func startPeers(at port, in plane, self int, ln *line) *peers {
	p := &peers{port: at, plane: in, self: self, line: ln, pairs: map[int]*pair{}, ranks: map[*weft.Endpoint]int{}}
	p.life, p.end = context.WithCancel(context.Background())
	p.close = sync.OnceValue(func() error {
		p.mu.Lock()
		p.end()
		p.mu.Unlock()
		p.tasks.Wait() // they abort the links that no pair has, which Close would report
		return at.Close()
	})
	p.tasks.Go(func() { acceptAll(p.life, at, &p.tasks, p.answer) })
	return p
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

func (p *peers) pair(rank int) *pair {
	s := p.pairs[rank]
	if s == nil {
		s = &pair{ready: make(chan struct{})}
		p.pairs[rank] = s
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
func (p *peers) connect(ctx context.Context, rank int) (link, error) {
	p.mu.Lock()
	if p.life.Err() != nil {
		p.mu.Unlock()
		return nil, net.ErrClosed
	}
	s := p.pair(rank)
	if s.link == nil && s.attempt == nil {
		a := &attempt{done: make(chan struct{})}
		s.attempt = a
		p.tasks.Go(func() {
			a.err = p.call(rank, s)
			p.mu.Lock()
			defer p.mu.Unlock()
			if s.attempt = nil; s.link == nil {
				close(a.done)
			}
		})
	}
	a := s.attempt
	p.mu.Unlock()
	if closed(s.ready) {
		return s.link, nil
	}

	var failed <-chan struct{}
	if a != nil {
		failed = a.done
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
	return nil, fmt.Errorf("connect to %s: %w", p.line.name(rank), err)
}

var (
	errAbsent  = fmt.Errorf("the job began without it: %w", weft.ErrPeerLost)
	errBroken  = errors.New("an earlier dial broke off when it had taken the connection")
	errStrange = errors.New("another process answers at its address; if hosts share addresses, set WEFT_INTERFACE")
)

// call dials until the pair has a link.
func (p *peers) call(rank int, s *pair) error {
	e, arrived := p.line.table.entry(rank)
	if !arrived {
		return errAbsent
	}
	if !e.ip.IsValid() {
		e.ip = addrPort(p.line.link.RemoteAddr()).Addr()
	}
	for try := range maxDials {
		l, err := p.port.dial(p.life, netip.AddrPortFrom(e.ip, e.ports[p.plane]).String())
		if err != nil {
			return err
		}
		keep := context.AfterFunc(p.life, l.Abort)
		var answer [1]byte
		if _, err = l.Write(p.greeting(p.self, rank)); err == nil {
			_, err = io.ReadFull(l, answer[:])
		}
		p.mu.Lock()
		taken := err == nil && answer[0] == answerTaken && s.link == nil && p.take(rank, s, l, keep)
		p.mu.Unlock()
		if taken {
			close(s.ready)
			return nil
		}
		keep()
		switch l.Abort(); {
		case err != nil:
			return err
		case answer[0] == answerStrange:
			return errStrange
		case answer[0] != answerCrossed:
			return errBroken // which counts only if the pair has no link on this side
		}
		// The other's dial may fail where this one did not.
		select {
		case <-s.ready:
			return nil
		case <-p.life.Done():
			return net.ErrClosed
		case <-time.After(time.Duration(try+1) * 100 * time.Millisecond):
		}
	}
	return fmt.Errorf("it has said %d times that it is dialling this rank, and has not arrived", maxDials)
}

func (p *peers) greeting(from, to int) []byte {
	b := binary.LittleEndian.AppendUint32(nil, uint32(from))
	return append(binary.LittleEndian.AppendUint32(b, uint32(to)), p.line.job...)
}

// take makes l the pair's link, under mu, unless the plane is closing and has aborted it.
func (p *peers) take(rank int, s *pair, l link, keep func() bool) bool {
	if !keep() {
		return false
	}
	l.SetName(p.line.name(rank))
	s.link, p.ranks[l.endpoint()], p.links = l, rank, append(p.links, l)
	return true
}

// answer takes or turns down another rank's dial.
func (p *peers) answer(l link, greeted func() bool) {
	keep := context.AfterFunc(p.life, l.Abort)
	defer keep()
	greeting := p.greeting(0, 0)
	_, err := io.ReadFull(l, greeting)
	if !greeted() || err != nil {
		l.Abort()
		return
	}
	rank, answer := int(binary.LittleEndian.Uint32(greeting)), byte(answerTaken)
	var taken *pair
	p.mu.Lock()
	switch {
	case rank >= p.line.size || string(greeting) != string(p.greeting(rank, p.self)):
		answer = answerStrange
	case rank == p.self:
		p.links = append(p.links, l)
	case p.pair(rank).link != nil:
		answer = answerLinked
	case p.pair(rank).attempt != nil && p.self < rank:
		answer = answerCrossed
	case p.take(rank, p.pair(rank), l, keep):
		taken = p.pair(rank)
	default:
		p.mu.Unlock()
		l.Abort()
		return
	}
	p.mu.Unlock()
	if answer != answerTaken {
		lastWord(l, []byte{answer})
	} else if _, _ = l.Write([]byte{answer}); taken != nil { // the link's user meets any error
		close(taken.ready)
	}
}

// lastWord writes to a caller that is turned down, and frees the link when that hangs up.
func lastWord(l link, word []byte) {
	limit := time.AfterFunc(helloTimeout, l.Abort)
	defer limit.Stop()
	if _, err := l.Write(word); err == nil {
		_, _ = io.Copy(io.Discard, l)
	}
	l.Abort()
}

func (p *peers) rankOf(ep *weft.Endpoint) (int, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	rank, ok := p.ranks[ep]
	return rank, ok
}
