// Package simnet simulates the network of a job for tests, in the virtual time of package synctest.
package simnet

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/peer"
	"github.com/weftcomm/weft/internal/mem"
)

// The simulated network's costs. A rank has one core and one link of 10 Gb/s.
const (
	Latency   = 25 * time.Microsecond
	handshake = 550 * time.Microsecond // Each side pays half of BenchmarkHandshake with a secret on a Zen 5.
	PerKiB    = 820 * time.Nanosecond
)

// A Net stands in for the nodes of a job.
type Net struct {
	Dials int // How many dials have reached a listener. Read it only while no rank runs.

	jitter time.Duration
	eager  int // A message of more bytes than this waits for its receive.

	mu        sync.Mutex
	rng       *rand.Rand
	listeners map[netip.AddrPort]*node
}

// New returns a network that delays each packet by up to jitter, and sends up to eager bytes without a receive.
func New(seed uint64, jitter time.Duration, eager int) *Net {
	rng := rand.New(rand.NewPCG(seed, 1))
	return &Net{jitter: jitter, eager: eager, rng: rng, listeners: map[netip.AddrPort]*node{}}
}

// EveryRank runs f for all ranks at once, and waits for them.
func EveryRank(size int, f func(rank int)) {
	var all sync.WaitGroup
	for rank := range size {
		all.Go(func() { f(rank) })
	}
	all.Wait()
}

// A Host runs one rank.
type Host struct {
	net        *Net
	ip         netip.Addr
	nodes      []*node
	core, wire time.Time // When the host's core and its network interface are next free.
	dead, mute bool
}

// Host returns a new host for a rank. That of rank 0 has the address 10.0.0.0.
func (n *Net) Host(rank int) *Host {
	return &Host{net: n, ip: netip.AddrFrom4([4]byte{10, 0, byte(rank >> 8), byte(rank)})}
}

// Open stands in for peer.Open.
func (h *Host) Open(weft.Config) (peer.Node, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	p := &node{host: h, closed: h.dead, news: make(chan struct{}, 1)}
	h.nodes = append(h.nodes, p)
	return p, nil
}

// Kill ends the host's process, which its peers find lost at once.
func (h *Host) Kill() {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.dead = true
	for _, p := range h.nodes {
		p.end(weft.ErrPeerLost)
	}
}

// Mute drops all that the host sends from now on, and ends no connection.
func (h *Host) Mute() {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.mute = true
}

// Silence cuts the host off. Each of its peers finds that out in its own time, as by a timeout.
func (h *Host) Silence() {
	h.net.mu.Lock()
	h.mute = true
	for _, p := range h.nodes {
		for _, c := range p.conns {
			time.AfterFunc(5*time.Second+time.Duration(h.net.rng.Int64N(int64(2*time.Second))), c.Abort)
		}
	}
	h.net.mu.Unlock()
	time.Sleep(7 * time.Second)
	h.Kill()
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
func (n *Net) sleep(ctx context.Context, news chan struct{}, until time.Time) {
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

type node struct {
	host    *Host
	backlog []*conn
	conns   []*conn
	news    chan struct{}
	closed  bool
}

func (p *node) Weft() *weft.Node { return nil }

func (p *node) Listen(address string) (netip.AddrPort, error) {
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

func (p *node) StopListening() {
	n := p.host.net
	n.mu.Lock()
	defer n.mu.Unlock()
	maps.DeleteFunc(n.listeners, func(_ netip.AddrPort, listener *node) bool { return listener == p })
}

func (p *node) Accept(ctx context.Context) (peer.Conn, error) {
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

func (p *node) Dial(ctx context.Context, address string) (peer.Conn, error) {
	n, at := p.host.net, netip.MustParseAddrPort(address)
	n.mu.Lock()
	defer n.mu.Unlock()
	target := at
	if at.Addr().IsLoopback() {
		target = netip.AddrPortFrom(p.host.ip, at.Port())
	}
	far := n.listeners[target]
	if far != nil && !far.closed {
		n.Dials++
		use(&p.host.core, handshake)
		done := slices.MaxFunc([]time.Time{p.host.core, use(&far.host.core, handshake)}, time.Time.Compare)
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
	a.far, b.far, far.backlog = b, a, append(far.backlog, b)
	wake(far.news)
	return a, nil
}

func (p *node) DialRank(ctx context.Context, address string) (peer.Conn, error) {
	return p.Dial(ctx, address)
}

func (n *Net) delay() time.Duration {
	return Latency + time.Duration(n.rng.Int64N(int64(n.jitter)+1))
}

func (p *node) newConn(local, remote netip.AddrPort) *conn {
	c := &conn{host: p.host, local: local, remote: remote, news: make(chan struct{}, 1), taken: make(chan struct{}, 1)}
	p.conns = append(p.conns, c)
	return c
}

func (p *node) Close() error {
	p.host.net.mu.Lock()
	defer p.host.net.mu.Unlock()
	p.end(io.EOF)
	return nil
}

func (p *node) end(how error) {
	p.closed = true
	for _, c := range p.conns {
		c.end(how)
	}
	wake(p.news)
}

// A conn has one queue for its stream and its messages, since a job reads no stream after a message.
type conn struct {
	host          *Host
	far           *conn
	local, remote netip.AddrPort
	queue         []*packet
	last          time.Time // When the latest packet for this end arrives.
	news, taken   chan struct{}
	posted        *weft.Buffer
	closed        bool
	onLoss        func()
}

type packet struct {
	arrives time.Time
	tag     weft.Tag
	bytes   []byte
	end     error
	matched bool
}

func (c *conn) push(p *packet) {
	if c.host.mute && p.end == nil {
		return
	}
	sent := use(&c.host.wire, PerKiB*time.Duration(len(p.bytes))/1024)
	p.arrives = slices.MaxFunc([]time.Time{sent.Add(c.host.net.delay()), c.far.last}, time.Time.Compare)
	c.far.queue, c.far.last = append(c.far.queue, p), p.arrives
	wake(c.far.news)
	c.far.match()
}

// match lets a long message's sender go once a receive is posted for it.
func (c *conn) match() {
	if c.posted != nil && len(c.queue) > 0 {
		c.queue[0].matched = true
		wake(c.far.taken)
	}
}

func (c *conn) end(how error) {
	if !c.closed {
		c.closed = true
		c.push(&packet{end: how})
		wake(c.news)
		wake(c.taken)
		wake(c.far.taken)
	}
}

// front waits for the next packet, with mu held.
func (c *conn) front(ctx context.Context) (*packet, error) {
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

func (c *conn) pop() { c.queue = slices.Delete(c.queue, 0, 1) }

func (c *conn) Read(p []byte) (int, error) {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	next, err := c.front(context.Background())
	if err != nil {
		return 0, err
	}
	n := copy(p, next.bytes)
	next.bytes = next.bytes[n:]
	if len(next.bytes) == 0 {
		c.pop()
	}
	return n, nil
}

// Write does not copy, since a job never changes what it has written.
func (c *conn) Write(p []byte) (int, error) {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	if c.closed {
		return 0, net.ErrClosed
	}
	c.push(&packet{bytes: p})
	return len(p), nil
}

func (c *conn) Send(ctx context.Context, tag weft.Tag, buf weft.Buffer) error {
	n := c.host.net
	n.mu.Lock()
	defer n.mu.Unlock()
	p := &packet{tag: tag, bytes: slices.Clone(mem.Buffer(buf).Flat())}
	if !c.closed {
		c.push(p)
	}
	for !c.closed && buf.Len() > n.eager && !p.matched {
		if c.far.closed {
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

func (c *conn) Flush(ctx context.Context) error {
	n := c.host.net
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sleep(ctx, nil, c.far.last.Add(n.delay()))
	return ctx.Err()
}

func (c *conn) Post(buf weft.Buffer) error {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	if c.posted != nil {
		return errors.New("two receives are posted")
	}
	c.posted = &buf
	c.match()
	return nil
}

func (c *conn) Wait(ctx context.Context) (weft.Status, error) {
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

func (c *conn) Abort() {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	c.end(weft.ErrPeerLost)
}

func (c *conn) Lost() bool {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	if c.closed || len(c.queue) == 0 {
		return false
	}
	last := c.queue[len(c.queue)-1]
	return errors.Is(last.end, weft.ErrPeerLost) && !last.arrives.After(time.Now())
}

func (c *conn) WatchLoss(f func()) {
	c.host.net.mu.Lock()
	defer c.host.net.mu.Unlock()
	c.onLoss = f
}

// Linked reports whether a and b are the two ends of one open connection.
func Linked(a, b peer.Conn) bool {
	c, ok := a.(*conn)
	return ok && !c.closed && peer.Conn(c.far) == b
}

// AwaitEnd simulates a program's receive for which no message comes. If notify is set, the job hears of a loss
// before the program does.
func AwaitEnd(ctx context.Context, on peer.Conn, notify bool) error {
	c := on.(*conn)
	c.host.net.mu.Lock()
	_, err := c.front(ctx)
	onLoss := c.onLoss
	c.host.net.mu.Unlock()
	if notify && onLoss != nil && errors.Is(err, weft.ErrPeerLost) {
		onLoss()
	}
	return err
}

func (c *conn) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(c.local) }
func (c *conn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.remote) }
func (c *conn) SetName(string)       {}
func (c *conn) Weft() *weft.Endpoint { return nil }
