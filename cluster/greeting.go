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

// A dialler begins a link's stream with its rank, the other's, the lane and the job's id. The
// other answers with one of these bytes, and from then on the stream is free.
const (
	answerTaken   = iota // the link is the pair's
	answerCrossed        // a dial the other way is under way, and the lower rank's prevails
	answerLinked         // the pair has a link
	answerStrange        // it is not that rank of that job
)

const (
	// maxCrossings bounds how often a rank dials another whose own dial does not arrive.
	maxCrossings = 64

	// helloTimeout and maxCallers bound the connections that have not yet said whose they are.
	helloTimeout = 10 * time.Second
	maxCallers   = 1024
)

var (
	errAbsent  = fmt.Errorf("the job began without it: %w", weft.ErrPeerLost)
	errBroken  = errors.New("an earlier dial broke off when it had taken the connection")
	errStrange = errors.New("another process answers at its address; if hosts share addresses, set WEFT_INTERFACE")
)

func (p *peers) greeting(from, to int, in lane) []byte {
	b := binary.LittleEndian.AppendUint32(nil, uint32(from))
	b = binary.LittleEndian.AppendUint32(b, uint32(to))
	return append(append(b, byte(in)), p.line.job...)
}

// dial returns a new link to a rank, which has not been greeted.
func (p *peers) dial(ctx context.Context, rank int) (link, error) {
	e, arrived := p.line.table.entry(rank)
	if !arrived {
		return nil, errAbsent
	}
	if !e.ip.IsValid() {
		e.ip = addrPort(p.line.link.RemoteAddr()).Addr()
	}
	return p.port.dialRank(ctx, netip.AddrPortFrom(e.ip, e.ports[p.plane]).String())
}

// call dials until the pair has a link. Its error counts only if the pair has none.
func (p *peers) call(to route, s *pair) error {
	for try := range maxCrossings {
		l, err := p.dial(p.life, to.rank)
		if err != nil {
			return err
		}
		switch answer, err := p.greet(to, s, l); {
		case err != nil || answer == answerTaken:
			return err
		case answer == answerStrange:
			return errStrange
		case answer != answerCrossed:
			return errBroken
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
	return fmt.Errorf("it has said %d times that it is dialling this rank, and has not arrived", maxCrossings)
}

// greet offers a new link to the other rank, and makes it the pair's or aborts it.
func (p *peers) greet(to route, s *pair, l link) (byte, error) {
	keep := context.AfterFunc(p.life, l.Abort)
	defer keep()
	p.mu.Lock()
	p.know(to.rank, l) // the other's first message may be taken before its answer is
	p.mu.Unlock()
	var answer [1]byte
	_, err := l.Write(p.greeting(p.self, to.rank, to.lane))
	if err == nil {
		_, err = io.ReadFull(l, answer[:])
	}
	p.mu.Lock()
	if err == nil && answer[0] == answerTaken {
		if s.link == nil && p.take(to, l, keep) {
			close(s.ready)
			p.mu.Unlock()
			return answerTaken, nil
		}
		err = net.ErrClosed
	}
	delete(p.ranks, l.endpoint())
	p.mu.Unlock()
	l.Abort() // This locks the node, and onLoss may hold that lock while it waits for mu.
	return answer[0], err
}

func (p *peers) know(rank int, l link) {
	l.SetName(p.line.name(rank))
	p.ranks[l.endpoint()] = rank
}

// take makes l the pair's link, under mu, unless the lane has ended. keep stops the plane's end from aborting it.
func (p *peers) take(r route, l link, keep func() bool) bool {
	if p.severed && r.lane == collectiveLane || !keep() {
		return false
	}
	p.know(r.rank, l)
	switch r.lane {
	case programLane:
		l.watchLoss(sync.OnceFunc(func() { p.onLoss(r.rank) }))
	case symmetricLane: // The relay cannot be used, since it dials from the node that is then locked.
		l.watchLoss(sync.OnceFunc(func() { p.line.suspect(r.rank) }))
	default: // The job itself meets the errors of the other lanes.
	}
	p.pair(r).link, p.links = l, append(p.links, l)
	return true
}

// answer takes or turns down another rank's dial.
func (p *peers) answer(l link, greeted func() bool) {
	keep := context.AfterFunc(p.life, l.Abort)
	defer keep()
	greeting := p.greeting(0, 0, 0)
	_, err := io.ReadFull(l, greeting)
	if !greeted() || err != nil {
		l.Abort()
		return
	}
	from, answer := route{int(binary.LittleEndian.Uint32(greeting)), lane(greeting[8])}, byte(answerTaken)
	ours := from.rank < p.line.size && string(greeting) == string(p.greeting(from.rank, p.self, from.lane))
	if ours && from.lane == noticeLane {
		p.takeNotice(from.rank, l)
		return
	}
	var taken *pair
	p.mu.Lock()
	switch {
	case !ours || from.lane > symmetricLane:
		answer = answerStrange
	case from.rank == p.self && keep():
		p.links = append(p.links, l)
	case p.pair(from).link != nil:
		answer = answerLinked
	case p.pair(from).attempt != nil && p.self < from.rank:
		answer = answerCrossed
	case p.take(from, l, keep):
		taken = p.pair(from)
	default:
		p.mu.Unlock()
		l.Abort()
		return
	}
	p.mu.Unlock()
	if answer != answerTaken {
		lastWord(l, []byte{answer})
	} else {
		_, _ = l.Write([]byte{answer})
		if taken != nil { // the link's user meets any error
			close(taken.ready)
		}
	}
}

// takeNotice reads the one record of a link of the notice lane.
func (p *peers) takeNotice(from int, l link) {
	limit := time.AfterFunc(helloTimeout, l.Abort)
	notice, err := readRecord(l, maxFromRank)
	limit.Stop()
	if err != nil {
		l.Abort()
		return
	}
	p.onNotice(from, notice)
	lastWord(l, []byte{answerTaken})
}

// lastWord writes to a caller that gets no more, and frees the link when that hangs up.
func lastWord(l link, word []byte) {
	limit := time.AfterFunc(helloTimeout, l.Abort)
	defer limit.Stop()
	if _, err := l.Write(word); err == nil {
		_, _ = io.Copy(io.Discard, l)
	}
	l.Abort()
}

// acceptAll runs serve for each link until ctx ends. It must call greeted once it has read
// the link's hello, which reports whether that was in time.
func acceptAll(ctx context.Context, p port, tasks *sync.WaitGroup, serve func(l link, greeted func() bool)) {
	callers := make(chan struct{}, maxCallers)
	for {
		callers <- struct{}{} // each caller makes room within helloTimeout
		l, err := p.accept(ctx)
		if err != nil {
			return
		}
		limit := time.AfterFunc(helloTimeout, l.Abort)
		tasks.Go(func() { serve(l, func() bool { <-callers; return limit.Stop() }) })
	}
}
