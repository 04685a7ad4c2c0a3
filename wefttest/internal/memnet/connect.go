package memnet

import (
	"context"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/weftcomm/weft/internal/connect/memory"
	"github.com/weftcomm/weft/internal/wire"
)

// port is an address that a host listens on. It implements memory.Port.
type port struct {
	host   *Host
	at     address
	window wire.Credits
	answer func(memory.Connection) error

	answering sync.WaitGroup // It grows only under the network's lock, while the network has the port.
}

// Listen implements memory.Host.
func (h *Host) Listen(text string, window wire.Credits, answer func(memory.Connection) error) (memory.Port, error) {
	at, err := parseAddress(text)
	if err != nil {
		return nil, err
	}
	n := h.network
	n.mu.Lock()
	defer n.mu.Unlock()
	switch {
	case h.dead:
		err = errKilled
	case at.port == 0:
		at, err = n.pickPort(at.host)
	case n.inUse(at):
		err = syscall.EADDRINUSE
	}
	if err != nil {
		return nil, err
	}
	p := &port{host: h, at: at, window: window, answer: answer}
	n.ports[at] = p
	return p, nil
}

func (p *port) Addr() net.Addr { return p.at.addr() }

func (p *port) Close() {
	n := p.host.network
	n.mu.Lock()
	if n.ports[p.at] == p { // After a kill, another host may have the address.
		delete(n.ports, p.at)
	}
	n.mu.Unlock()
	p.answering.Wait()
}

// Dial implements memory.Host. It takes a round trip, also if it is refused.
func (h *Host) Dial(ctx context.Context, text string, window wire.Credits) (memory.Connection, error) {
	at, err := parseAddress(text)
	if err != nil {
		return memory.Connection{}, err
	}
	far := h.network.hostAt(at)
	if err := (route{h, far}).travel(ctx); err != nil {
		return memory.Connection{}, err
	}
	c, refusal := h.connect(at, window)
	err = route{far, h}.travel(ctx)
	if err == nil {
		return c, refusal
	}
	if refusal == nil {
		c.Link.Close()
	}
	return memory.Connection{}, err
}

// hostAt returns the host that listens at an address, or else one that has no faults.
func (n *Network) hostAt(at address) *Host {
	n.mu.Lock()
	defer n.mu.Unlock()
	if p := n.listenerAt(at); p != nil {
		return p.host
	}
	return n.AddHost()
}

// travel waits for as long as a frame would take on the route.
func (r route) travel(ctx context.Context) error {
	n := r.from.network
	for ctx.Err() == nil {
		n.mu.Lock()
		stalled, resumed, delay := r.stalled(), n.resumed, r.delay()
		n.mu.Unlock()
		if !stalled {
			return sleep(ctx, delay)
		}
		select {
		case <-resumed:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// connect has the listener at an address answer h, and returns h's side of the connection.
func (h *Host) connect(at address, window wire.Credits) (memory.Connection, error) {
	p, near, from, err := h.reach(at)
	if err != nil {
		return memory.Connection{}, err
	}
	defer p.answering.Done()
	if at.host == "" {
		at.host = loopback
	}
	err = p.answer(memory.Connection{Link: near.peer, Window: window, Local: at.addr(), Remote: from.addr()})
	if err != nil {
		near.Close()
		return memory.Connection{}, err
	}
	return memory.Connection{Link: near, Window: p.window, Local: from.addr(), Remote: at.addr()}, nil
}

// reach makes a link from h to the port at an address, which counts the caller as being answered.
func (h *Host) reach(at address) (p *port, near *link, from address, err error) {
	n := h.network
	n.mu.Lock()
	defer n.mu.Unlock()
	p = n.listenerAt(at)
	switch {
	case h.dead:
		err = errKilled
	case p == nil:
		err = syscall.ECONNREFUSED
	default:
		from, err = n.pickPort(loopback)
	}
	if err != nil {
		return nil, nil, address{}, err
	}
	p.answering.Add(1)
	return p, newLink(h, p.host), from, nil
}
