package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/mem"
)

// The simulated network's costs. A rank has one core and one link of 10 Gb/s.
const (
	simLatency   = 25 * time.Microsecond
	simHandshake = 550 * time.Microsecond // Each side pays half of BenchmarkHandshake with a secret on a Zen 5.
	simPerKiB    = 820 * time.Nanosecond
)

// A simNet stands in for the nodes of a job, in the virtual time of package synctest.
type simNet struct {
	jitter time.Duration
	eager  int // A message of more bytes than this waits for its receive.

	mu        sync.Mutex
	rng       *rand.Rand
	listeners map[netip.AddrPort]*simNode
	dials     int
}

// A simHost runs one rank.
type simHost struct {
	net        *simNet
	ip         netip.Addr
	nodes      []*simNode
	core, wire time.Time // When the host's core and its network interface are next free.
	dead, mute bool
}

func (n *simNet) host(rank int) *simHost {
	return &simHost{net: n, ip: netip.AddrFrom4([4]byte{10, 0, byte(rank >> 8), byte(rank)})}
}

func (h *simHost) open(weft.Config) (netNode, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	p := &simNode{host: h, closed: h.dead, news: make(chan struct{}, 1)}
	h.nodes = append(h.nodes, p)
	return p, nil
}

func (h *simHost) kill() {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.dead = true
	for _, p := range h.nodes {
		p.end(weft.ErrPeerLost)
	}
}

// silence cuts the host off. Each of its peers finds that out in its own time, as by a timeout.
func (h *simHost) silence() {
	h.net.mu.Lock()
	h.mute = true
	for _, p := range h.nodes {
		for _, c := range p.conns {
			time.AfterFunc(5*time.Second+time.Duration(h.net.rng.Int64N(int64(2*time.Second))), c.Abort)
		}
	}
	h.net.mu.Unlock()
	time.Sleep(7 * time.Second)
	h.kill()
}

// use takes a resource for a while, and returns when that is over.
func use(free *time.Time, d time.Duration) time.Time {
	if now := time.Now(); free.Before(now) {
		*free = now
	}
	*free = free.Add(d)
	return *free
}

func wake(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// sleep waits for a wake-up, or until a time if that is not zero. The caller holds mu.
func (n *simNet) sleep(ctx context.Context, news chan struct{}, until time.Time) {
	n.mu.Unlock()
	defer n.mu.Lock()
	var due <-chan time.Time
	if !until.IsZero() {
		due = time.After(time.Until(until))
	}
	select {
	case <-news:
	case <-due:
	case <-ctx.Done():
	}
}

type simNode struct {
	host    *simHost
	backlog []*simConn
	conns   []*simConn
	news    chan struct{}
	closed  bool
}

func (p *simNode) weftNode() *weft.Node { return nil }

func (p *simNode) listen(address string) (netip.AddrPort, error) {
	n := p.host.net
	n.mu.Lock()
	defer n.mu.Unlock()
	number := uint16(7000)
	if _, port, _ := net.SplitHostPort(address); port == "0" {
		number = uint16(len(p.host.nodes))
	}
	at := netip.AddrPortFrom(p.host.ip, number)
	n.listeners[at] = p
	return at, nil
}

func (p *simNode) accept(ctx context.Context) (conn, error) {
	n := p.host.net
	n.mu.Lock()
	defer n.mu.Unlock()
	for ctx.Err() == nil && !p.closed {
		if len(p.backlog) > 0 {
			c := p.backlog[0]
			p.backlog = p.backlog[1:]
			return c, nil
		}
		n.sleep(ctx, p.news, time.Time{})
	}
	return nil, net.ErrClosed
}

func (p *simNode) dial(ctx context.Context, address string) (conn, error) {
	n, at := p.host.net, netip.MustParseAddrPort(address)
	n.mu.Lock()
	defer n.mu.Unlock()
	target := at
	if at.Addr().IsLoopback() {
		target = netip.AddrPortFrom(p.host.ip, at.Port())
	}
	far := n.listeners[target]
	if far != nil && !far.closed {
		n.dials++
		use(&p.host.core, simHandshake)
		done := slices.MaxFunc([]time.Time{p.host.core, use(&far.host.core, simHandshake)}, time.Time.Compare)
		n.sleep(ctx, nil, done.Add(8*n.delay()))
	}
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case p.closed:
		return nil, net.ErrClosed
	case far == nil || far.closed:
		return nil, syscall.ECONNREFUSED
	}
	from := netip.AddrPortFrom(p.host.ip, 1)
	if at != target {
		from = netip.AddrPortFrom(at.Addr(), 1)
	}
	a, b := p.newConn(from, at), far.newConn(at, from)
	a.peer, b.peer, far.backlog = b, a, append(far.backlog, b)
	wake(far.news)
	return a, nil
}

func (p *simNode) dialRank(ctx context.Context, address string) (conn, error) {
	return p.dial(ctx, address)
}

func (n *simNet) delay() time.Duration {
	return simLatency + time.Duration(n.rng.Int64N(int64(n.jitter)+1))
}

func (p *simNode) newConn(local, remote netip.AddrPort) *simConn {
	c := &simConn{host: p.host, local: local, remote: remote, news: make(chan struct{}, 1), taken: make(chan struct{}, 1)}
	p.conns = append(p.conns, c)
	return c
}

func (p *simNode) Close() error {
	p.host.net.mu.Lock()
	defer p.host.net.mu.Unlock()
	p.end(io.EOF)
	return nil
}

func (p *simNode) end(how error) {
	p.closed = true
	for _, c := range p.conns {
		c.end(how)
	}
	wake(p.news)
}

// A simConn has one queue for its stream and its messages, since a job reads no stream after a message.
type simConn struct {
	host          *simHost
	peer          *simConn
	local, remote netip.AddrPort
	queue         []*simPacket
	last          time.Time // When the latest packet for this end arrives.
	news, taken   chan struct{}
	posted        *weft.Buffer
	closed        bool
	onLoss        func()
}

type simPacket struct {
	arrives time.Time
	tag     weft.Tag
	bytes   []byte
	end     error
	matched bool
}

func (c *simConn) push(p *simPacket) {
	if c.host.mute && p.end == nil {
		return
	}
	sent := use(&c.host.wire, simPerKiB*time.Duration(len(p.bytes))/1024)
	p.arrives = slices.MaxFunc([]time.Time{sent.Add(c.host.net.delay()), c.peer.last}, time.Time.Compare)
	c.peer.queue, c.peer.last = append(c.peer.queue, p), p.arrives
	wake(c.peer.news)
	c.peer.match()
}

// match lets a long message's sender go once a receive is posted for it.
func (c *simConn) match() {
	if c.posted != nil && len(c.queue) > 0 {
		c.queue[0].matched = true
		wake(c.peer.taken)
	}
}

func (c *simConn) end(how error) {
	if !c.closed {
		c.closed = true
		c.push(&simPacket{end: how})
		wake(c.news)
		wake(c.taken)
		wake(c.peer.taken)
	}
}

// front waits for the next packet, with mu held.
func (c *simConn) front(ctx context.Context) (*simPacket, error) {
	for ctx.Err() == nil && !c.closed {
		var until time.Time
		if len(c.queue) > 0 {
			until = c.queue[0].arrives
			if !until.After(time.Now()) {
				return c.queue[0], c.queue[0].end
			}
		}
		c.host.net.sleep(ctx, c.news, until)
	}
	if c.closed {
		return nil, net.ErrClosed
	}
	return nil, ctx.Err()
}

func (c *simConn) pop() { c.queue = slices.Delete(c.queue, 0, 1) }

func (c *simConn) Read(p []byte) (int, error) {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	packet, err := c.front(context.Background())
	if err != nil {
		return 0, err
	}
	n := copy(p, packet.bytes)
	packet.bytes = packet.bytes[n:]
	if len(packet.bytes) == 0 {
		c.pop()
	}
	return n, nil
}

// Write does not copy, since a job never changes what it has written.
func (c *simConn) Write(p []byte) (int, error) {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	if c.closed {
		return 0, net.ErrClosed
	}
	c.push(&simPacket{bytes: p})
	return len(p), nil
}

func (c *simConn) Send(ctx context.Context, tag weft.Tag, buf weft.Buffer) error {
	n := c.host.net
	n.mu.Lock()
	defer n.mu.Unlock()
	p := &simPacket{tag: tag, bytes: slices.Clone(mem.Buffer(buf).Flat())}
	if !c.closed {
		c.push(p)
	}
	for !c.closed && buf.Len() > n.eager && !p.matched {
		if c.peer.closed {
			return fmt.Errorf("send: %w", c.queue[len(c.queue)-1].end)
		} else if ctx.Err() != nil {
			return ctx.Err()
		}
		n.sleep(ctx, c.taken, time.Time{})
	}
	if c.closed {
		return net.ErrClosed
	}
	return nil
}

func (c *simConn) Flush(ctx context.Context) error {
	n := c.host.net
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sleep(ctx, nil, c.peer.last.Add(n.delay()))
	return ctx.Err()
}

func (c *simConn) post(buf weft.Buffer) error {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	if c.posted != nil {
		return errors.New("two receives are posted")
	}
	c.posted = &buf
	c.match()
	return nil
}

func (c *simConn) wait(ctx context.Context) (weft.Status, error) {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	p, err := c.front(ctx)
	buf := mem.Buffer(*c.posted).Flat()
	c.posted = nil
	if err != nil {
		return weft.Status{}, err
	}
	c.pop()
	if copy(buf, p.bytes) < len(p.bytes) {
		err = weft.ErrTruncated
	}
	return weft.Status{Tag: p.tag, Len: len(p.bytes)}, err
}

func (c *simConn) Abort() {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	c.end(weft.ErrPeerLost)
}

func (c *simConn) lost() bool {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	if c.closed || len(c.queue) == 0 {
		return false
	}
	last := c.queue[len(c.queue)-1]
	return errors.Is(last.end, weft.ErrPeerLost) && !last.arrives.After(time.Now())
}

func (c *simConn) watchLoss(f func()) {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	c.onLoss = f
}

// awaitEnd simulates a program's receive for which no message comes. If notify is set, the job hears of a loss
// before the program does.
func (c *simConn) awaitEnd(ctx context.Context, notify bool) error {
	c.host.net.mu.Lock()
	_, err := c.front(ctx)
	onLoss := c.onLoss
	c.host.net.mu.Unlock()
	if notify && onLoss != nil && errors.Is(err, weft.ErrPeerLost) {
		onLoss()
	}
	return err
}

func (c *simConn) LocalAddr() net.Addr      { return net.TCPAddrFromAddrPort(c.local) }
func (c *simConn) RemoteAddr() net.Addr     { return net.TCPAddrFromAddrPort(c.remote) }
func (c *simConn) SetName(string)           {}
func (c *simConn) endpoint() *weft.Endpoint { return nil }
