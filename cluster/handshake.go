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
)

var (
	errAbsent    = fmt.Errorf("the job began without it: %w", weft.ErrPeerLost)
	errBroken    = errors.New("an earlier dial broke off when it had taken the connection")
	errWrongPeer = errors.New("another process answers at its address; if hosts share addresses, set WEFT_INTERFACE")
)

func (p *peers) header(from, to int, use purpose) []byte {
	b := binary.LittleEndian.AppendUint32(nil, uint32(from))
	b = binary.LittleEndian.AppendUint32(b, uint32(to))
	return append(append(b, byte(use)), p.control.job...)
}

// dial returns a new connection to a rank, on which no header has been sent yet.
func (p *peers) dial(ctx context.Context, rank int) (conn, error) {
	e, arrived := p.control.table.entry(rank)
	if !arrived {
		return nil, errAbsent
	}
	if !e.ip.IsValid() {
		e.ip = addrPort(p.control.conn.RemoteAddr()).Addr()
	}
	return p.node.dialRank(ctx, netip.AddrPortFrom(e.ip, e.ports[p.role]).String())
}

// establish dials until the pair has a connection. Its error matters only if the pair still has none.
func (p *peers) establish(to pairKey, s *pair) error {
	for try := range maxCrossings {
		c, err := p.dial(p.ctx, to.rank)
		if err != nil {
			return err
		}
		reply, err := p.sendHeader(to, s, c)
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
func (p *peers) sendHeader(to pairKey, s *pair, c conn) (byte, error) {
	keep := context.AfterFunc(p.ctx, c.Abort)
	defer keep()
	p.mu.Lock()
	p.identify(to.rank, c) // The program may receive the peer's first message before the reply is read.
	p.mu.Unlock()
	var reply [1]byte
	_, err := c.Write(p.header(p.self, to.rank, to.purpose))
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
	delete(p.ranks, c.endpoint())
	p.mu.Unlock()
	c.Abort() // Abort takes the endpoint's lock, so mu must be free: onLoss may hold that lock and wait for mu.
	return reply[0], err
}

// identify records which rank is at the other end of a connection. The caller holds mu.
func (p *peers) identify(rank int, c conn) {
	c.SetName(p.control.name(rank))
	p.ranks[c.endpoint()] = rank
}

// install makes c the pair's connection, unless the node is closing or takes no more for that purpose. keep
// cancels the abort of c that closing would cause. The caller holds mu.
func (p *peers) install(r pairKey, c conn, keep func() bool) bool {
	if p.collectivesAborted && r.purpose == forCollectives || !keep() {
		return false
	}
	p.identify(r.rank, c)
	switch r.purpose {
	case forProgram:
		c.watchLoss(sync.OnceFunc(func() { p.onLoss(r.rank) }))
	case forSymmetric: // The relay cannot be used, since it dials from the node that is locked during the callback.
		c.watchLoss(sync.OnceFunc(func() { p.control.suspect(nil, r.rank) }))
	default: // A collective call handles the errors of its connections itself.
	}
	p.pair(r).conn, p.conns = c, append(p.conns, c)
	return true
}

// serve reads the header of another rank's dial, and accepts or refuses the connection.
func (p *peers) serve(c conn, identified func() bool) {
	keep := context.AfterFunc(p.ctx, c.Abort)
	defer keep()
	header := p.header(0, 0, 0)
	_, err := io.ReadFull(c, header)
	if !identified() || err != nil {
		c.Abort()
		return
	}
	from := pairKey{int(binary.LittleEndian.Uint32(header)), purpose(header[8])}
	ours := from.rank < p.control.size && string(header) == string(p.header(from.rank, p.self, from.purpose))
	if ours && from.purpose == forRelay {
		p.serveRelay(from.rank, c)
		return
	}
	reply := byte(replyAccepted)
	var taken *pair
	p.mu.Lock()
	switch {
	case !ours || from.purpose > forSymmetric:
		reply = replyWrongPeer
	case from.rank == p.self && keep():
		p.conns = append(p.conns, c)
	case p.pair(from).conn != nil:
		reply = replyDuplicate
	case p.pair(from).attempt != nil && p.self < from.rank:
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
		replyAndClose(c, []byte{reply})
		return
	}
	_, _ = c.Write([]byte{reply}) // The connection's user meets any error.
	if taken != nil {
		close(taken.ready)
	}
}

// serveRelay reads the one record of a relay connection, and replies once the relay has handled it.
func (p *peers) serveRelay(from int, c conn) {
	limit := time.AfterFunc(helloTimeout, c.Abort)
	msg, err := readRecord(c, maxFromRank)
	limit.Stop()
	if err != nil {
		c.Abort()
		return
	}
	p.onRelay(from, msg)
	replyAndClose(c, []byte{replyAccepted})
}

// replyAndClose writes a final reply, and frees the connection when the peer has hung up or helloTimeout has
// passed.
func replyAndClose(c conn, reply []byte) {
	limit := time.AfterFunc(helloTimeout, c.Abort)
	defer limit.Stop()
	if _, err := c.Write(reply); err == nil {
		_, _ = io.Copy(io.Discard, c)
	}
	c.Abort()
}

// acceptAll runs serve for each accepted connection until ctx ends. serve must call identified once it has
// read the connection's first message. identified reports whether that was within helloTimeout.
func acceptAll(ctx context.Context, n netNode, tasks *sync.WaitGroup, serve func(c conn, identified func() bool)) {
	slots := make(chan struct{}, maxUnidentified)
	for {
		slots <- struct{}{} // Each slot is freed within helloTimeout.
		c, err := n.accept(ctx)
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
