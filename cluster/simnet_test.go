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
	simHandshake = 550 * time.Microsecond // of each side's core: half of what BenchmarkHandshake has for a secret on a Zen 5
	simPerKiB    = 820 * time.Nanosecond
)

// A simNet stands in for the nodes of a job, in the virtual time of package synctest.
type simNet struct {
	jitter time.Duration
	eager  int // a longer message waits for its receive

	mu        sync.Mutex
	rng       *rand.Rand
	listeners map[netip.AddrPort]*simPort
	dials     int
}

// A simHost runs one rank.
type simHost struct {
	net        *simNet
	ip         netip.Addr
	ports      []*simPort
	core, wire time.Time // when each is next free
	dead, mute bool
}

func (n *simNet) host(rank int) *simHost {
	return &simHost{net: n, ip: netip.AddrFrom4([4]byte{10, 0, byte(rank >> 8), byte(rank)})}
}

func (h *simHost) open(weft.Config) (port, error) {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	p := &simPort{host: h, closed: h.dead, news: make(chan struct{}, 1)}
	h.ports = append(h.ports, p)
	return p, nil
}

func (h *simHost) kill() {
	h.net.mu.Lock()
	defer h.net.mu.Unlock()
	h.dead = true
	for _, p := range h.ports {
		p.end(weft.ErrPeerLost)
	}
}

// silence cuts the host off. Each of its peers finds that out in its own time, as by a timeout.
func (h *simHost) silence() {
	h.net.mu.Lock()
	h.mute = true
	for _, p := range h.ports {
		for _, l := range p.links {
			time.AfterFunc(5*time.Second+time.Duration(h.net.rng.Int64N(int64(2*time.Second))), l.Abort)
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

// sleep waits for news or until a time, if that is not zero. It is called with mu held.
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

type simPort struct {
	host    *simHost
	backlog []*simLink
	links   []*simLink
	news    chan struct{}
	closed  bool
}

func (p *simPort) node() *weft.Node { return nil }

func (p *simPort) listen(address string) (netip.AddrPort, error) {
	n := p.host.net
	n.mu.Lock()
	defer n.mu.Unlock()
	number := uint16(7000)
	if _, port, _ := net.SplitHostPort(address); port == "0" {
		number = uint16(len(p.host.ports))
	}
	at := netip.AddrPortFrom(p.host.ip, number)
	n.listeners[at] = p
	return at, nil
}

func (p *simPort) accept(ctx context.Context) (link, error) {
	n := p.host.net
	n.mu.Lock()
	defer n.mu.Unlock()
	for ctx.Err() == nil && !p.closed {
		if len(p.backlog) > 0 {
			l := p.backlog[0]
			p.backlog = p.backlog[1:]
			return l, nil
		}
		n.sleep(ctx, p.news, time.Time{})
	}
	return nil, net.ErrClosed
}

func (p *simPort) dial(ctx context.Context, address string) (link, error) {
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
		n.sleep(ctx, nil, slices.MaxFunc([]time.Time{p.host.core, use(&far.host.core, simHandshake)}, time.Time.Compare).Add(8*n.delay()))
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
	a, b := p.link(from, at), far.link(at, from)
	a.peer, b.peer, far.backlog = b, a, append(far.backlog, b)
	wake(far.news)
	return a, nil
}

func (p *simPort) dialRank(ctx context.Context, address string) (link, error) {
	return p.dial(ctx, address)
}

func (n *simNet) delay() time.Duration {
	return simLatency + time.Duration(n.rng.Int64N(int64(n.jitter)+1))
}

func (p *simPort) link(local, remote netip.AddrPort) *simLink {
	l := &simLink{host: p.host, local: local, remote: remote, news: make(chan struct{}, 1), taken: make(chan struct{}, 1)}
	p.links = append(p.links, l)
	return l
}

func (p *simPort) Close() error {
	p.host.net.mu.Lock()
	defer p.host.net.mu.Unlock()
	p.end(io.EOF)
	return nil
}

func (p *simPort) end(how error) {
	p.closed = true
	for _, l := range p.links {
		l.end(how)
	}
	wake(p.news)
}

// A simLink has one queue for its stream and its messages, since a job reads no stream after a message.
type simLink struct {
	host          *simHost
	peer          *simLink
	local, remote netip.AddrPort
	queue         []*simPacket
	last          time.Time // when the latest packet for it arrives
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

func (l *simLink) push(p *simPacket) {
	if l.host.mute && p.end == nil {
		return
	}
	sent := use(&l.host.wire, simPerKiB*time.Duration(len(p.bytes))/1024)
	p.arrives = slices.MaxFunc([]time.Time{sent.Add(l.host.net.delay()), l.peer.last}, time.Time.Compare)
	l.peer.queue, l.peer.last = append(l.peer.queue, p), p.arrives
	wake(l.peer.news)
	l.peer.match()
}

// match lets a long message's sender go once a receive is posted for it.
func (l *simLink) match() {
	if l.posted != nil && len(l.queue) > 0 {
		l.queue[0].matched = true
		wake(l.peer.taken)
	}
}

func (l *simLink) end(how error) {
	if !l.closed {
		l.closed = true
		l.push(&simPacket{end: how})
		wake(l.news)
		wake(l.taken)
		wake(l.peer.taken)
	}
}

// front waits for the next packet, with mu held.
func (l *simLink) front(ctx context.Context) (*simPacket, error) {
	for ctx.Err() == nil && !l.closed {
		var until time.Time
		if len(l.queue) > 0 {
			until = l.queue[0].arrives
			if !until.After(time.Now()) {
				return l.queue[0], l.queue[0].end
			}
		}
		l.host.net.sleep(ctx, l.news, until)
	}
	if l.closed {
		return nil, net.ErrClosed
	}
	return nil, ctx.Err()
}

func (l *simLink) pop() { l.queue = slices.Delete(l.queue, 0, 1) }

func (l *simLink) Read(p []byte) (int, error) {
	l.host.net.mu.Lock()
	defer l.host.net.mu.Unlock()
	packet, err := l.front(context.Background())
	if err != nil {
		return 0, err
	}
	n := copy(p, packet.bytes)
	packet.bytes = packet.bytes[n:]
	if len(packet.bytes) == 0 {
		l.pop()
	}
	return n, nil
}

// Write does not copy, since a job never changes what it has written.
func (l *simLink) Write(p []byte) (int, error) {
	l.host.net.mu.Lock()
	defer l.host.net.mu.Unlock()
	if l.closed {
		return 0, net.ErrClosed
	}
	l.push(&simPacket{bytes: p})
	return len(p), nil
}

func (l *simLink) Send(ctx context.Context, tag weft.Tag, buf weft.Buffer) error {
	n := l.host.net
	n.mu.Lock()
	defer n.mu.Unlock()
	p := &simPacket{tag: tag, bytes: slices.Clone(mem.Buffer(buf).Flat())}
	if !l.closed {
		l.push(p)
	}
	for !l.closed && buf.Len() > n.eager && !p.matched {
		if l.peer.closed {
			return fmt.Errorf("send: %w", l.queue[len(l.queue)-1].end)
		} else if ctx.Err() != nil {
			return ctx.Err()
		}
		n.sleep(ctx, l.taken, time.Time{})
	}
	if l.closed {
		return net.ErrClosed
	}
	return nil
}

func (l *simLink) Flush(ctx context.Context) error {
	n := l.host.net
	n.mu.Lock()
	defer n.mu.Unlock()
	n.sleep(ctx, nil, l.peer.last.Add(n.delay()))
	return ctx.Err()
}

func (l *simLink) post(buf weft.Buffer) error {
	l.host.net.mu.Lock()
	defer l.host.net.mu.Unlock()
	if l.posted != nil {
		return errors.New("two receives are posted")
	}
	l.posted = &buf
	l.match()
	return nil
}

func (l *simLink) wait(ctx context.Context) (weft.Status, error) {
	l.host.net.mu.Lock()
	defer l.host.net.mu.Unlock()
	p, err := l.front(ctx)
	buf := mem.Buffer(*l.posted).Flat()
	l.posted = nil
	if err != nil {
		return weft.Status{}, err
	}
	l.pop()
	if copy(buf, p.bytes) < len(p.bytes) {
		err = weft.ErrTruncated
	}
	return weft.Status{Tag: p.tag, Len: len(p.bytes)}, err
}

func (l *simLink) Abort() {
	l.host.net.mu.Lock()
	defer l.host.net.mu.Unlock()
	l.end(weft.ErrPeerLost)
}

func (l *simLink) lost() bool {
	l.host.net.mu.Lock()
	defer l.host.net.mu.Unlock()
	if l.closed || len(l.queue) == 0 {
		return false
	}
	last := l.queue[len(l.queue)-1]
	return errors.Is(last.end, weft.ErrPeerLost) && !last.arrives.After(time.Now())
}

func (l *simLink) watchLoss(f func()) {
	l.host.net.mu.Lock()
	defer l.host.net.mu.Unlock()
	l.onLoss = f
}

// awaitEnd is a program's receive for which no message comes. With tell, the job hears of a loss first.
func (l *simLink) awaitEnd(ctx context.Context, tell bool) error {
	l.host.net.mu.Lock()
	_, err := l.front(ctx)
	onLoss := l.onLoss
	l.host.net.mu.Unlock()
	if tell && onLoss != nil && errors.Is(err, weft.ErrPeerLost) {
		onLoss()
	}
	return err
}

func (l *simLink) LocalAddr() net.Addr      { return net.TCPAddrFromAddrPort(l.local) }
func (l *simLink) RemoteAddr() net.Addr     { return net.TCPAddrFromAddrPort(l.remote) }
func (l *simLink) SetName(string)           {}
func (l *simLink) endpoint() *weft.Endpoint { return nil }
