package perf

import (
	"context"
	"net"
)

// Loopback is a server in this process. It serves the cases in which each side needs a goroutine.
type Loopback struct {
	Address string

	end    context.CancelFunc
	served chan error
}

// NewLoopback starts a server that listens at address.
func NewLoopback(address string) (*Loopback, error) {
	ctx, end := context.WithCancel(context.Background())
	l, listening := &Loopback{end: end, served: make(chan error, 1)}, make(chan net.Addr, 1)
	go func() { l.served <- Serve(ctx, address, OnListening(func(a net.Addr) { listening <- a })) }()
	select {
	case a := <-listening:
		l.Address = a.String()
		return l, nil
	case err := <-l.served:
		end()
		return nil, err
	}
}

// Stop returns when the server has ended. It drops the server's error, which the client has reported.
func (l *Loopback) Stop() {
	l.end()
	<-l.served
}
