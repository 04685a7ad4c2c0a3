package weft

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"time"
)

// This file is the goroutines of a Client: one that dials, and one for each endpoint that is still open.

// The pauses between a client's rounds of dials.
const (
	firstPause   = 10 * time.Millisecond
	longestPause = time.Second
)

func (c *Client) keepConnected() {
	next, pause, patience := 0, time.Duration(0), 2*c.config.Ping
	for c.sleep(pause - rand.N(pause/4+1)) { // The clients of a server that has died do not all come back at once.
		pause = min(max(2*pause, firstPause), longestPause)
		ep, outwaited := c.dialRound(&next, patience)
		if outwaited { // A handshake may need longer than a ping does.
			patience = min(2*patience, maxTimeout)
		}
		if ep == nil {
			continue
		}
		patience = 2 * c.config.Ping
		since := time.Now()
		c.use(ep)
		if time.Since(since) >= longestPause {
			pause = 0
		}
	}
}

// sleep reports false if the client closes first.
func (c *Client) sleep(d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-c.life.Done():
	}
	return c.life.Err() == nil
}

// dialRound tries each address once, from the one with index next on. It returns nil if all fail. Unless
// patience is 0, each dial has that long, and outwaited reports whether one has used it up.
func (c *Client) dialRound(next *int, patience time.Duration) (ep *Endpoint, outwaited bool) {
	var failures []error
	lasting := true
	for range c.addresses {
		address := c.addresses[*next]
		*next = (*next + 1) % len(c.addresses)
		ep, err := c.dial(address, patience)
		if err == nil || c.life.Err() != nil {
			return ep, false
		}
		outwaited = outwaited || errors.Is(err, errNoHandshake)
		failures, lasting = append(failures, err), lasting && isLasting(err)
	}
	err := errors.Join(failures...)
	level := slog.LevelDebug
	if c.state.Load().err == nil {
		level = slog.LevelWarn
	}
	c.node.logger().Log(c.life, level, "weft: a client can reach no server", "err", err)
	c.publish(&clientState{err: err, lasting: lasting})
	return nil, outwaited
}

var errNoHandshake = errors.New("the server has not answered in the time that follows from ClientConfig.Ping")

func (c *Client) dial(address string, patience time.Duration) (*Endpoint, error) {
	if patience == 0 {
		return c.node.Dial(c.life, address)
	}
	ctx, cancel := context.WithTimeoutCause(c.life, patience, errNoHandshake)
	defer cancel()
	return c.node.Dial(ctx, address)
}

// isLasting reports whether a dial has failed because of a setting.
func isLasting(err error) bool {
	_, badAddress := errors.AsType[*net.AddrError](err)
	return badAddress || errors.Is(err, ErrCredentials) || errors.Is(err, errors.ErrUnsupported)
}

func (c *Client) publish(s *clientState) {
	s.changed = make(chan struct{})
	close(c.state.Swap(s).changed)
}

// use has the calls take ep, until it can take no more.
func (c *Client) use(ep *Endpoint) {
	inUse, retire := context.WithCancel(c.life)
	c.tasks.Go(func() {
		defer retire()
		c.tend(ep)
	})
	c.publish(&clientState{ep: ep, retire: retire})
	select {
	case <-inUse.Done():
	case <-ep.Done():
	}
	c.publish(new(clientState))
}

// tend pings an endpoint's peer, and closes the endpoint when it is done or the client closes. A peer that is
// shutting down goes on to answer the calls that it has.
func (c *Client) tend(ep *Endpoint) {
	var ticks <-chan time.Time
	if c.config.Ping > 0 {
		ticker := time.NewTicker(c.config.Ping / ticksPerPing)
		defer ticker.Stop()
		ticks = ticker.C
	}
	p := pinger{ep: ep, period: c.config.Ping}
	for {
		select {
		case <-ticks:
			ep.withLock(p.tick)
		case <-ep.Done():
			_ = ep.Close() // Its operations have said what became of them.
			return
		case <-c.life.Done():
			c.closeEndpoint(ep)
			return
		}
	}
}

func (c *Client) closeEndpoint(ep *Endpoint) {
	if c.node.life.Err() != nil {
		return // Node.Close reports what it cannot hand over.
	}
	if err := ep.Close(); !errors.Is(err, net.ErrClosed) {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.closeErr = errors.Join(c.closeErr, err)
	}
}

// A ping's time is counted in ticks, of which a pause of this process loses all but one.
const ticksPerPing = 4

// pinger finds a peer whose node does not answer.
type pinger struct {
	ep     *Endpoint
	period time.Duration
	asked  bool   // There has been a ping.
	ticks  int    // These have passed since the latest.
	heard  uint64 // This was Conn.Heard at the latest.
}

// tick runs under the endpoint's lock.
func (p *pinger) tick() {
	c := p.ep.conn
	p.ticks++
	if p.ticks < ticksPerPing {
		return
	}
	p.ep.member.Poll()
	if _, open := c.Status.Unanswered(); open && c.Heard() == p.heard && p.asked {
		c.GiveUpPeer(fmt.Errorf("it has not answered a ping within %v (ClientConfig.Ping)", p.period))
		return
	}
	c.Status.Request()
	p.ticks, p.heard, p.asked = 0, c.Heard(), true
}
