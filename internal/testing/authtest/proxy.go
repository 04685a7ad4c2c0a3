package authtest

import (
	"bytes"
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// Proxy passes connections on to one address, and keeps what crosses it.
type Proxy struct {
	Address string

	flip atomic.Bool
	mu   sync.Mutex
	seen [2][]byte // What the diallers have sent, and what they have been sent.
}

// NewProxy listens on loopback until the test ends.
func NewProxy(tb testing.TB, target string) *Proxy {
	ctx, cancel := context.WithCancel(context.Background())
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	p := &Proxy{Address: l.Addr().String()}
	var tasks sync.WaitGroup
	tb.Cleanup(func() {
		cancel()
		_ = l.Close()
		tasks.Wait()
	})
	tasks.Go(func() {
		for near, err := l.Accept(); err == nil; near, err = l.Accept() {
			far, err := new(net.Dialer).DialContext(ctx, "tcp", target)
			if err != nil {
				near.Close()
				continue
			}
			context.AfterFunc(ctx, func() { near.Close(); far.Close() })
			tasks.Go(func() { p.pass(0, near, far) })
			tasks.Go(func() { p.pass(1, far, near) })
		}
	})
	return p
}

func (p *Proxy) pass(way int, from, to net.Conn) {
	defer to.Close()
	buf := make([]byte, 64<<10)
	for n, err := from.Read(buf); err == nil; n, err = from.Read(buf) {
		if way == 0 && p.flip.Swap(false) {
			buf[n-1] ^= 1
		}
		p.mu.Lock()
		p.seen[way] = append(p.seen[way], buf[:n]...)
		p.mu.Unlock()
		if _, err := to.Write(buf[:n]); err != nil {
			return
		}
	}
}

// Flip changes the last bit of what next comes from a dialler.
func (p *Proxy) Flip() { p.flip.Store(true) }

// Saw reports whether text has crossed in either direction.
func (p *Proxy) Saw(text string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return bytes.Contains(p.seen[0], []byte(text)) || bytes.Contains(p.seen[1], []byte(text))
}
