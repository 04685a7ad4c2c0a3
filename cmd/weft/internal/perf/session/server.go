package session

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
	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/loops"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/wire"
)

// ServerObserver follows a server. The text that it is given is safe to show.
type ServerObserver interface {
	Listening(net.Addr)
	Accepted(client net.Addr)
	// Note is given a line about a caller that was turned away.
	Note(string)
	// Started comes before a case's result, which is the client's.
	Started(perf.Case)
	Result(results.Result)
	// Counters is given the port counters that rose on either host during a client's run.
	Counters([]counters.Rise)
}

// OnListening returns an observer that calls f with the server's address, and ignores all else.
func OnListening(f func(net.Addr)) ServerObserver { return onListening(f) }

type onListening func(net.Addr)

func (f onListening) Listening(a net.Addr)   { f(a) }
func (onListening) Accepted(net.Addr)        {}
func (onListening) Note(string)              {}
func (onListening) Started(perf.Case)        {}
func (onListening) Result(results.Result)    {}
func (onListening) Counters([]counters.Rise) {}

type server struct {
	address  string
	listened bool
	limits   Limits
	observer ServerObserver
	notes    auth.Notes
	control  *control // This is the current client's.
}

// Serve is ServeWithin with no limits, for a server that this program starts for itself. That ends
// with its client, and so can wait while the user has the client suspended.
func Serve(ctx context.Context, address string, o ServerObserver) error {
	return ServeWithin(ctx, address, Limits{MaxMemory: math.MaxInt}, o)
}

// ServeWithin listens at address, and serves one client's run. Without credentials in
// the environment, anyone may be that client. One that asks for what cannot be run, or for
// more than the limits allow, is told so and does not count. When ctx ends it
// has the client stop, and returns ErrInterrupted.
func ServeWithin(ctx context.Context, address string, limits Limits, o ServerObserver) error {
	// Control messages come one or two at a time, so an unknown caller needs little credit.
	node, err := loops.Open(weft.Config{
		Transports: limits.ControlTransports, Insecure: true, MaxUnmatched: 16, MaxUnmatchedBytes: maxMessage,
	})
	if err != nil {
		return err
	}
	defer node.Close()
	s := &server{address: address, limits: limits, observer: o, notes: auth.Notes{Print: o.Note}}
	for {
		client, err := s.acceptClient(ctx, node)
		if err != nil {
			return err
		}
		err = s.serve(ctx, client)
		if !errors.As(err, new(rejectedError)) {
			return err
		}
		s.notes.TurnedAway(client.control.ep.RemoteAddr(), err)
	}
}

// Loopback starts a server in this process, for the cases in which each side needs a goroutine. It
// returns the address that the server got, and a function that returns when the server has ended.
// That function drops the server's error, which the client has reported.
func Loopback(listenAt string) (address string, stop func(), err error) {
	ctx, cancel := context.WithCancel(context.Background())
	listening, served := make(chan net.Addr, 1), make(chan error, 1)
	go func() { served <- Serve(ctx, listenAt, OnListening(func(a net.Addr) { listening <- a })) }()
	stop = func() {
		cancel()
		<-served
	}
	select {
	case a := <-listening:
		return a.String(), stop, nil
	case err := <-served:
		cancel()
		return "", nil, err
	}
}

func (s *server) serve(ctx context.Context, client runRequest) (err error) {
	s.control = client.control
	s.observer.Accepted(s.control.ep.RemoteAddr())
	s.control.startHeartbeat(clientRole, s.limits.Silence)
	before := readCounters()
	defer func() {
		// The outcome stands whether or not the client answers.
		rises, _ := s.control.conclude(context.Background(), err, before)
		s.observer.Counters(rises)
	}()

	// The client needs its own stopTimeout, and then time to send its result.
	abortCtx, abort := afterStop(ctx, 2)
	defer abort(nil)
	defer context.AfterFunc(ctx, func() { _ = client.control.send(abortCtx, message{Stop: true}) })()
	err = s.run(abortCtx, client)
	if ctx.Err() != nil {
		return perf.ErrInterrupted
	}
	return err
}

var errOutOfTurn = errors.New("the client spoke out of turn")

func (s *server) run(ctx context.Context, client runRequest) error {
	for cases := 0; ; cases++ {
		msg, err := client.first, client.failure
		if cases > 0 {
			msg, err = s.control.recv(ctx)
		}
		switch {
		case err != nil || msg.Stop:
		case msg.Examine && cases == 0:
			return s.serveExaminer(ctx)
		case msg.Ports != nil:
		case cases == perf.MaxCases:
			err = fmt.Errorf("the client asks for more than %d cases", perf.MaxCases)
		case msg.Solo:
			continue
		case msg.Case == nil:
			err = errOutOfTurn
		default:
			msg, err = s.serveCase(ctx, *msg.Case)
		}
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case msg.Stop:
			return perf.ErrInterrupted
		case msg.Ports != nil:
			return nil
		case msg.Case != nil || msg.AskClock:
			return errOutOfTurn
		case msg.Result != nil:
			s.observer.Result(printable(*msg.Result))
		}
	}
}

// serveCase serves a case until the client's next message, which it returns.
func (s *server) serveCase(ctx context.Context, c perf.Case) (message, error) {
	p, err := s.plan(c)
	if err != nil && c.Optional {
		return message{}, s.control.send(ctx, message{Refusal: err.Error()})
	} else if err != nil {
		return message{}, err
	}
	for i, label := range c.Labels {
		c.Labels[i] = wire.Printable(label)
	}
	c.Encrypted = s.control.ep.Path().Encrypted
	s.observer.Started(c)
	work, endWork := context.WithCancel(ctx)
	defer endWork()
	receiving, endReceiving := context.WithCancelCause(ctx)
	defer endReceiving(nil)
	group := &loops.Group{Plan: p, Config: weft.Config{Insecure: true, CloseTimeout: stopTimeout}}
	finished := make(chan struct{})
	go func() {
		defer close(finished)
		// It is no error that the client closes a worker's endpoint. Its next message says why.
		err := s.runWorkers(work, group)
		if err != nil && work.Err() == nil && !errors.Is(err, io.EOF) && !errors.Is(err, weft.ErrPeerLost) {
			endReceiving(err)
		}
	}()
	msg, err := s.awaitCaseEnd(receiving)
	if err != nil && receiving.Err() != nil {
		err = context.Cause(receiving)
	}
	endWork()
	<-finished
	group.Close(true)
	if err == nil && msg.Result != nil {
		err = checkResult(p, *msg.Result)
	}
	return msg, err
}

// clockReadings is how often a client may ask for the server's clock in a case: before it, and after.
const clockReadings = 2

// awaitCaseEnd answers the client's questions during a case, and returns its next other message.
func (s *server) awaitCaseEnd(ctx context.Context) (message, error) {
	for range clockReadings {
		msg, err := s.control.recv(ctx)
		if err != nil || !msg.AskClock {
			return msg, err
		}
		if err := s.control.send(ctx, message{Clock: new(loops.ReadCPUClock())}); err != nil {
			return message{}, err
		}
	}
	return s.control.recv(ctx)
}

func (s *server) runWorkers(ctx context.Context, group *loops.Group) error {
	runtime.GC() // This frees the last case's buffers before more are allocated.
	accept := func(node *weft.Node) (*weft.Endpoint, error) { return s.acceptWorker(ctx, node) }
	for range group.Plan.Threads {
		if err := group.Add(accept); err != nil {
			return err
		}
	}
	return group.Serve(ctx)
}

// maxUnticketed is how many callers are kept while they have shown no ticket. One more aborts the
// oldest. Each caller has a node's whole credit, so the number is small.
const maxUnticketed = 4

// acceptWorker sends the client a ticket, and returns the endpoint that shows it. It turns other
// callers away.
func (s *server) acceptWorker(ctx context.Context, node *weft.Node) (*weft.Endpoint, error) {
	ctx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	listener, err := node.Listen(s.address)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	ticket := rand.Text()
	if err := s.control.send(ctx, message{Ticket: ticket, DialAt: s.limits.TCP.redirection(s.control.ep)}); err != nil {
		return nil, err
	}
	waiting, stopWaiting := context.WithCancel(ctx)
	defer stopWaiting()
	var client atomic.Pointer[weft.Endpoint]
	acceptEach(waiting, listener, maxUnticketed, func(ep *weft.Endpoint) {
		got := make([]byte, len(ticket))
		_, err := ep.Recv(waiting, loops.TagHello, weft.Bytes(got))
		if err == nil && string(got) == ticket && client.CompareAndSwap(nil, ep) {
			stopWaiting()
		} else {
			ep.Abort()
		}
	})
	if client.Load() == nil {
		return nil, fmt.Errorf("the client did not connect for the case: %w", ctx.Err())
	}
	return client.Load(), s.limits.TCP.check(client.Load())
}
