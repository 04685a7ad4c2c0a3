package perf

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"runtime"
	"sync/atomic"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/wire"
)

// ServerObserver follows a server. The text that it is given is safe to show.
type ServerObserver interface {
	Listening(net.Addr)
	Accepted(client net.Addr)
	// Note has a line about a caller that was turned away.
	Note(string)
	// Started comes before a case's result, which is the client's.
	Started(Case)
	Result(Result)
}

// OnListening returns an observer that heeds only where the server listens.
func OnListening(f func(net.Addr)) ServerObserver { return onListening(f) }

type onListening func(net.Addr)

func (f onListening) Listening(a net.Addr) { f(a) }
func (onListening) Accepted(net.Addr)      {}
func (onListening) Note(string)            {}
func (onListening) Started(Case)           {}
func (onListening) Result(Result)          {}

type server struct {
	address   string
	listened  bool
	maxMemory int
	observer  ServerObserver
	notes     auth.Notes
	control   *control // of the client in hand
}

// Serve is ServeWithin for a server that is this program's own, and has no limit.
func Serve(ctx context.Context, address string, o ServerObserver) error {
	return ServeWithin(ctx, address, math.MaxInt, o)
}

// ServeWithin listens at address, and serves one client's run. Without credentials in
// the environment, anyone may be that client. One that asks for what cannot be run, or for
// more than maxMemory bytes in a case, is told so and does not count. When ctx ends it
// has the client stop, and returns ErrInterrupted.
func ServeWithin(ctx context.Context, address string, maxMemory int, o ServerObserver) error {
	// Notices come one or two at a time, so a stranger is granted little.
	node, err := weft.Open(weft.Config{Insecure: true, MaxUnmatched: 16, MaxUnmatchedBytes: maxNotice})
	if err != nil {
		return err
	}
	defer node.Close()
	s := &server{address: address, maxMemory: maxMemory, observer: o, notes: auth.Notes{Print: o.Note}}
	for {
		client, err := s.await(ctx, node)
		if err != nil {
			return err
		}
		err = s.serve(ctx, client)
		if !errors.As(err, new(unfitError)) {
			return err
		}
		s.notes.TurnedAway(client.control.ep.RemoteAddr(), err)
	}
}

func (s *server) serve(ctx context.Context, client opening) (err error) {
	s.control = client.control
	s.observer.Accepted(s.control.ep.RemoteAddr())
	defer func() { client.control.finish(err) }()

	// The client needs its own grace period, and time to send its result.
	hard, abandon := afterGrace(ctx, 2)
	defer abandon(nil)
	defer context.AfterFunc(ctx, func() { _ = client.control.tell(hard, notice{Stop: true}) })()
	err = s.run(hard, client)
	if ctx.Err() != nil {
		return ErrInterrupted
	}
	return err
}

var errOutOfTurn = errors.New("the client spoke out of turn")

func (s *server) run(ctx context.Context, client opening) error {
	for cases := 0; ; cases++ {
		n, err := client.first, client.failure
		if cases > 0 {
			n, err = s.control.hear(ctx)
		}
		switch {
		case err != nil || n.Stop:
		case n.Examine && cases == 0:
			return s.examine(ctx)
		case n.Case == nil:
			err = errOutOfTurn
		case cases == MaxCases:
			err = fmt.Errorf("the client asks for more than %d cases", MaxCases)
		default:
			n, err = s.host(ctx, *n.Case)
		}
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case n.Stop:
			return ErrInterrupted
		case n.Case != nil:
			return errOutOfTurn
		case n.Result != nil:
			s.observer.Result(printable(*n.Result))
		}
	}
}

// host serves a case until the client's next notice, which it returns.
func (s *server) host(ctx context.Context, c Case) (notice, error) {
	p, err := s.plan(c)
	if err != nil && c.Optional {
		return notice{}, s.control.tell(ctx, notice{Refusal: err.Error()})
	} else if err != nil {
		return notice{}, err
	}
	for i, label := range c.Labels {
		c.Labels[i] = wire.Printable(label)
	}
	c.Encrypted = s.control.ep.Path().Encrypted
	s.observer.Started(c)
	work, endWork := context.WithCancel(ctx)
	defer endWork()
	hearing, endHearing := context.WithCancelCause(ctx)
	defer endHearing(nil)
	var team crew
	finished := make(chan struct{})
	go func() {
		defer close(finished)
		// A lane ends when the client drops it, and the notice says why.
		err := s.work(work, &team, p)
		if err != nil && work.Err() == nil && !errors.Is(err, io.EOF) && !errors.Is(err, weft.ErrPeerLost) {
			endHearing(err)
		}
	}()
	n, err := s.control.hear(hearing)
	if err != nil && hearing.Err() != nil {
		err = context.Cause(hearing)
	}
	endWork()
	<-finished
	team.dismiss(true)
	if err == nil && n.Result != nil {
		err = p.checkResult(*n.Result)
	}
	return n, err
}

func (s *server) work(ctx context.Context, team *crew, p plan) error {
	runtime.GC() // so that the last case's buffers are not held beside these
	for thread := range p.Threads {
		node, err := team.open(weft.Config{Insecure: true})
		if err != nil {
			return err
		}
		ep, err := s.admit(ctx, node)
		if err != nil {
			return err
		}
		team.lanes = append(team.lanes, newLane(p, node, ep, thread, false))
	}
	return team.each(ctx, func(ctx context.Context, _ int, l *lane) error {
		if err := l.prepare(ctx); err != nil {
			return err
		}
		runtime.GC() // so that the buffers' allocation does not start one in the run
		if err := l.ep.Send(ctx, tagHello, weft.Buffer{}); err != nil {
			return err
		}
		return l.loop.serve(ctx)
	})
}

// maxUnticketed is how many callers may have yet to show a ticket. One more ends the oldest.
const maxUnticketed = 4

// admit returns the client's next endpoint, and turns other callers away.
func (s *server) admit(ctx context.Context, node *weft.Node) (*weft.Endpoint, error) {
	ctx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	listener, err := node.Listen(s.address)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	ticket := rand.Text()
	if err := s.control.tell(ctx, notice{Ticket: ticket}); err != nil {
		return nil, err
	}
	waiting, stopWaiting := context.WithCancel(ctx)
	defer stopWaiting()
	var client atomic.Pointer[weft.Endpoint]
	// Each has a node's whole credit, so few may be kept.
	acceptEach(waiting, listener, maxUnticketed, func(ep *weft.Endpoint) {
		got := make([]byte, len(ticket))
		if _, err := ep.Recv(waiting, tagHello, weft.Bytes(got)); err == nil && string(got) == ticket && client.CompareAndSwap(nil, ep) {
			stopWaiting()
		} else {
			ep.Abort()
		}
	})
	if client.Load() == nil {
		return nil, fmt.Errorf("the client did not connect for the case: %w", ctx.Err())
	}
	return client.Load(), nil
}
