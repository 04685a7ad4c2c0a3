// Package relaytest has a TCP relay on loopback, with which a test can slow, see, alter or cut connections as a
// network can. It does not import package weft, so the tests of any package can use it.
package relaytest

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// Relay passes connections on to one address, and caps each direction of each as a cloud caps a flow.
type Relay struct {
	// Address is where it listens.
	Address string

	// Target is the address to which new connections go.
	Target atomic.Pointer[string]

	// Meddle, if it is set, is given each piece before that is passed on. Connections are numbered from 0.
	// If it returns false, the connection is closed instead.
	Meddle atomic.Pointer[func(connection int, fromDialler bool, piece []byte) (pass bool)]

	// Accepted counts the connections, and Open those that have not ended.
	Accepted, Open atomic.Int64

	rate float64
}

// Start runs a Relay until the test ends. Each flow gets rate bytes a second, or with 0 as many as it can.
func Start(tb testing.TB, target string, rate float64) *Relay {
	tb.Helper()
	front, err := new(net.ListenConfig).Listen(tb.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	r := &Relay{Address: front.Addr().String(), rate: rate}
	r.Target.Store(&target)
	// The test's own context would cut the connections before their users' cleanups have run.
	ctx, cancel := context.WithCancel(context.Background())
	var tasks sync.WaitGroup
	tb.Cleanup(func() {
		cancel()
		_ = front.Close()
		tasks.Wait()
	})
	tasks.Go(func() {
		for {
			near, err := front.Accept()
			if err != nil {
				return
			}
			number := int(r.Accepted.Add(1) - 1)
			r.Open.Add(1)
			tasks.Go(func() { r.serve(ctx, number, near) })
		}
	})
	return r
}

func (r *Relay) serve(ctx context.Context, number int, near net.Conn) {
	defer r.Open.Add(-1)
	defer near.Close()
	far, err := new(net.Dialer).DialContext(ctx, "tcp", *r.Target.Load())
	if err != nil {
		return
	}
	defer far.Close()
	defer context.AfterFunc(ctx, func() {
		near.Close()
		far.Close()
	})()
	var directions sync.WaitGroup
	directions.Go(func() { r.pass(number, true, near, far) })
	r.pass(number, false, far, near)
	directions.Wait()
}

// maxBurst is how far a flow that has been held up may catch up.
const maxBurst = 5 * time.Millisecond

func (r *Relay) pass(number int, fromDialler bool, from, to net.Conn) {
	defer from.Close()
	defer to.Close()
	piece := make([]byte, 128<<10)
	if r.rate > 0 {
		piece = piece[:min(len(piece), int(r.rate*maxBurst.Seconds()))]
	}
	var due time.Time
	for {
		n, err := from.Read(piece)
		meddle := r.Meddle.Load()
		if err != nil || meddle != nil && !(*meddle)(number, fromDialler, piece[:n]) {
			return
		}
		if r.rate > 0 {
			if earliest := time.Now().Add(-maxBurst); due.Before(earliest) {
				due = earliest
			}
			due = due.Add(time.Duration(float64(n) / r.rate * float64(time.Second)))
			time.Sleep(time.Until(due))
		}
		if _, err := to.Write(piece[:n]); err != nil {
			return
		}
	}
}
