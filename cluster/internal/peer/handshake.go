package peer

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"
)

// The rank that dials begins the stream with a header: its own rank, the other's, the connection's purpose and
// the job's id. The other rank replies with one of these bytes, and from then on the stream is free for any use.
const (
	replyAccepted  = iota // The connection is now the pair's.
	replyCrossed          // A dial the other way is under way, and the lower rank's dial wins.
	replyDuplicate        // The pair has a connection already.
	replyWrongPeer        // The listener is not that rank of that job.
)

const (
	// maxCrossings bounds how often a rank redials a peer that replies replyCrossed, but whose dial never
	// arrives.
	maxCrossings = 64

	// helloTimeout and maxUnidentified bound the accepted connections that have not yet said whose they are.
	helloTimeout    = 10 * time.Second
	maxUnidentified = 1024

	// headStart is how long one of a rank's addresses has to answer before the next is dialled too.
	headStart = 250 * time.Millisecond
)

var (
	errBroken    = errors.New("an earlier dial broke off when it had taken the connection")
	errWrongPeer = errors.New("another process answers at its address; if hosts share addresses, set WEFT_INTERFACE")
)

func (p *Set) header(from, to int, use Purpose) []byte {
	b := binary.LittleEndian.AppendUint32(nil, uint32(from))
	b = binary.LittleEndian.AppendUint32(b, uint32(to))
	return append(append(b, byte(use)), p.cfg.Job...)
}

// dial returns a new connection to one of a rank's addresses, and the index of that. No header has been sent yet.
func (p *Set) dial(ctx context.Context, addresses []string, headStart time.Duration) (Conn, int, error) {
	ways := make([]Way, len(addresses))
	for i, address := range addresses {
		ways[i] = func(ctx context.Context, _ func()) (Conn, error) { return p.Node.DialRank(ctx, address) }
	}
	return Race(ctx, headStart, ways)
}

// establish dials until the pair has a connection. Its error matters only if the pair still has none.
func (p *Set) establish(to pairKey, s *pair) error {
	all, err := p.cfg.Addresses(to.rank)
	if err != nil {
		return err
	}
	for try := range maxCrossings {
		addresses := p.cfg.Preference.order(all)
		c, winner, err := p.dial(p.ctx, addresses, headStart)
		if err != nil {
			return err
		}
		reply, err := p.sendHeader(to, s, c)
		if err == nil && reply != replyWrongPeer && len(addresses) > 1 {
			p.cfg.Preference.remember(addresses[winner])
		}
		switch {
		case err != nil || reply == replyAccepted:
			return err
		case reply == replyWrongPeer:
			return errWrongPeer
		case reply != replyCrossed:
			return errBroken
		}
		// Wait for the peer's dial, but not for ever: it may fail where this one did not.
		select {
		case <-s.ready:
			return nil
		case <-p.ctx.Done():
			return net.ErrClosed
		case <-time.After(time.Duration(try+1) * 100 * time.Millisecond):
		}
	}
	return fmt.Errorf("it has said %d times that it is dialling this rank, and has not arrived", maxCrossings)
}

// sendHeader sends the header on a new connection and returns the reply. It makes the connection the pair's,
// or aborts it.
func (p *Set) sendHeader(to pairKey, s *pair, c Conn) (byte, error) {
	keep := context.AfterFunc(p.ctx, c.Abort)
	defer keep()
	p.mu.Lock()
	p.identify(to.rank, c) // The program may receive the peer's first message before the reply is read.
	p.mu.Unlock()
	var reply [1]byte
	_, err := c.Write(p.header(p.cfg.Rank, to.rank, to.purpose))
	if err == nil {
		_, err = io.ReadFull(c, reply[:])
	}
	p.mu.Lock()
	if err == nil && reply[0] == replyAccepted {
		if s.conn == nil && p.install(to, c, keep) {
			close(s.ready)
			p.mu.Unlock()
			return replyAccepted, nil
		}
		err = net.ErrClosed
	}
	delete(p.ranks, c.Weft())
	p.mu.Unlock()
	c.Abort() // Abort takes the endpoint's lock, so mu must be free: OnLoss may hold that lock and wait for mu.
	return reply[0], err
}

// identify records which rank is at the other end of a connection. The caller holds mu.
func (p *Set) identify(rank int, c Conn) {
	c.SetName(p.cfg.Name(rank))
	p.ranks[c.Weft()] = rank
}

// install makes c the pair's connection, unless the node is closing or takes no more for that purpose. keep
// cancels the abort of c that closing would cause. The caller holds mu.
func (p *Set) install(r pairKey, c Conn, keep func() bool) bool {
	if p.collectivesAborted && r.purpose == ForCollectives || !keep() {
		return false
	}
	p.identify(r.rank, c)
	if r.purpose != ForCollectives { // A collective call handles the errors of its connections itself.
		c.WatchLoss(sync.OnceFunc(func() { p.cfg.OnLoss(r.rank, r.purpose) }))
	}
	p.pair(r).conn, p.conns = c, append(p.conns, c)
	return true
}

// serve reads the header of another rank's dial, and accepts or refuses the connection.
func (p *Set) serve(c Conn, identified func() bool) {
	keep := context.AfterFunc(p.ctx, c.Abort)
	defer keep()
	header := p.header(0, 0, 0)
	_, err := io.ReadFull(c, header)
	if !identified() || err != nil {
		c.Abort()
		return
	}
	from := pairKey{int(binary.LittleEndian.Uint32(header)), Purpose(header[8])}
	ours := from.rank < p.cfg.Size && string(header) == string(p.header(from.rank, p.cfg.Rank, from.purpose))
	if ours && from.purpose == forRelay {
		p.serveRelay(from.rank, c)
		return
	}
	reply := byte(replyAccepted)
	var taken *pair
	p.mu.Lock()
	switch {
	case !ours || from.purpose > ForSymmetric:
		reply = replyWrongPeer
	case from.rank == p.cfg.Rank && keep():
		p.conns = append(p.conns, c)
	case p.pair(from).conn != nil:
		reply = replyDuplicate
	case p.pair(from).attempt != nil && p.cfg.Rank < from.rank:
		reply = replyCrossed
	case p.install(from, c, keep):
		taken = p.pair(from)
	default:
		p.mu.Unlock()
		c.Abort()
		return
	}
	p.mu.Unlock()
	if reply != replyAccepted {
		ReplyAndClose(c, []byte{reply})
		return
	}
	_, _ = c.Write([]byte{reply}) // The connection's user meets any error.
	if taken != nil {
		close(taken.ready)
	}
}

// Deliver sends a message to a rank on a connection of its own. It reports whether the rank acknowledged the
// message before ctx ended. Callers allow less than a second, so it dials all of the rank's addresses at once.
func (p *Set) Deliver(ctx context.Context, rank int, message []byte) bool {
	addresses, err := p.cfg.Addresses(rank)
	if err != nil {
		return false
	}
	message = append(p.header(p.cfg.Rank, rank, forRelay), message...)
	for len(addresses) > 0 {
		c, winner, err := p.dial(ctx, addresses, 0)
		if err != nil {
			return false
		}
		reply, err := exchange(ctx, c, message)
		if err != nil || reply != replyWrongPeer {
			return err == nil && reply == replyAccepted
		}
		addresses = slices.Concat(addresses[:winner], addresses[winner+1:]) // Another process was quicker to answer.
	}
	return false
}

// exchange writes a message, reads the reply and aborts the connection.
func exchange(ctx context.Context, c Conn, message []byte) (byte, error) {
	defer c.Abort()
	defer context.AfterFunc(ctx, c.Abort)()
	var reply [1]byte
	_, err := c.Write(message)
	if err == nil {
		_, err = io.ReadFull(c, reply[:])
	}
	return reply[0], err
}

// serveRelay reads the one message of a relay connection, and replies once that has been handled.
func (p *Set) serveRelay(from int, c Conn) {
	limit := time.AfterFunc(helloTimeout, c.Abort)
	handle, err := p.cfg.ReadRelay(from, c)
	limit.Stop()
	if err != nil {
		c.Abort()
		return
	}
	handle()
	ReplyAndClose(c, []byte{replyAccepted})
}

// ReplyAndClose writes a final reply, and frees the connection when the peer has hung up or helloTimeout has
// passed.
func ReplyAndClose(c Conn, reply []byte) {
	limit := time.AfterFunc(helloTimeout, c.Abort)
	defer limit.Stop()
	if _, err := c.Write(reply); err == nil {
		_, _ = io.Copy(io.Discard, c)
	}
	c.Abort()
}

// AcceptAll runs serve for each accepted connection until ctx ends. serve must call identified once it has
// read the connection's first message. identified reports whether that was within helloTimeout.
func AcceptAll(ctx context.Context, n Node, tasks *sync.WaitGroup, serve func(c Conn, identified func() bool)) {
	slots := make(chan struct{}, maxUnidentified)
	for {
		slots <- struct{}{} // Each slot is freed within helloTimeout.
		c, err := n.Accept(ctx)
		if err != nil {
			return
		}
		limit := time.AfterFunc(helloTimeout, c.Abort)
		identified := func() bool {
			<-slots
			return limit.Stop()
		}
		tasks.Go(func() { serve(c, identified) })
	}
}
