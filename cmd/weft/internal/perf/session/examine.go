package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/loops"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/wire"
)

// An Examiner's run is one whose cases may fail without ending it. The client opens with Examine, and
// the server answers with an empty message. Cases then go as in any run, but the client ends each with
// an empty message, and the server with a CaseError, in either order.

// Errors of an Examiner.
var (
	// ErrNotServer means that a Weft listener did not answer as weft perf does.
	ErrNotServer = errors.New("it speaks Weft's protocol, but does not answer as weft perf does")

	// ErrRefused means that the server cannot run a case that is Optional.
	ErrRefused = errors.New("the server cannot run it")

	// ErrOver means that the server can be given no more cases.
	ErrOver = errors.New("the server has stopped answering")
)

// Examiner is the client for weft doctor. It runs one case at a time, and goes on after a failure.
type Examiner struct {
	address string
	node    *weft.Node
	control *control
	timeout time.Duration
}

// Examine connects to the server at address. The timeout bounds each wait, here and in Try.
func Examine(ctx context.Context, address string, timeout time.Duration) (*Examiner, error) {
	node, err := loops.Open(weft.Config{HandshakeTimeout: timeout, CloseTimeout: stopTimeout})
	if err != nil {
		return nil, err
	}
	ep, err := dialWithRetry(ctx, node, address)
	if err != nil {
		_ = node.Close() // The node has no peer, so nothing can be lost.
		return nil, err
	}
	e := &Examiner{address, node, newControl(ep), timeout}
	e.control.startHeartbeat(serverRole, 0) // Each wait has the Examiner's own timeout.
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var answer message
	if err = e.control.send(ctx, message{Examine: true}); err == nil {
		answer, err = e.control.recv(ctx)
	}
	switch {
	case errors.As(err, new(peerError)):
	case errors.Is(err, context.DeadlineExceeded):
		err = fmt.Errorf("%w: it has said nothing in %v", ErrNotServer, timeout)
	case err != nil:
		err = fmt.Errorf("%w: %w", ErrNotServer, err)
	case answer != message{Version: controlVersion}:
		err = ErrNotServer
	default:
		return e, nil
	}
	e.Close()
	return nil, err
}

// Path returns the path that the two sides get when only their settings restrict them.
func (e *Examiner) Path() weft.Path { return e.control.ep.Path() }

// Close ends the run, and with it the server.
func (e *Examiner) Close() {
	e.control.finish(nil)
	_ = e.node.Close() // Each case's outcome is known already.
}

// Try runs a case once, with no warm-up. If the two sides do not share its Transport, the error
// is errors.ErrUnsupported. After any error but ErrOver, the next case can be tried.
func (e *Examiner) Try(ctx context.Context, cs perf.Case) (results.Result, error) {
	p, err := cs.Plan()
	if err != nil {
		return results.Result{}, err
	}
	exchange, endExchange := context.WithTimeout(ctx, 2*e.timeout)
	defer endExchange()
	work, endWork := context.WithTimeout(exchange, e.timeout)
	defer endWork()
	c := &client{address: e.address, control: e.control, answers: make(chan message, 1), abortCtx: work}
	serverErr := make(chan error, 1)
	go func() {
		defer endWork()
		serverErr <- e.awaitCaseEnd(exchange, c.answers)
	}()

	var result results.Result
	group := clientGroup(p)
	ours := c.connect(group)
	if ours == nil {
		result, ours = group.RunOnce(work, ctx)
	}
	if ours != nil && errors.Is(work.Err(), context.DeadlineExceeded) {
		ours = fmt.Errorf("it did not finish in %v: %w", e.timeout, context.DeadlineExceeded)
	}
	group.Close(ours != nil)
	_ = e.control.send(exchange, message{}) // If this fails, so does the wait for the server.
	theirs := <-serverErr
	if loops.IsMismatch(ours) && !errors.Is(theirs, ErrOver) {
		return results.Result{}, ours
	}
	return result, cmp.Or(theirs, ours)
}

// awaitCaseEnd passes the server's tickets to answers until the server ends the case, and returns the
// server's error for the case.
func (e *Examiner) awaitCaseEnd(ctx context.Context, answers chan<- message) (refused error) {
	for {
		msg, err := e.control.recv(ctx)
		switch {
		case err != nil:
			return fmt.Errorf("%w: %v", ErrOver, err) //nolint:errorlint // the cause is not the case's
		case msg.Stop:
			return fmt.Errorf("%w: it was interrupted", ErrOver)
		case msg.CaseError != nil && *msg.CaseError != "":
			return peerError(wire.Printable(*msg.CaseError))
		case msg.CaseError != nil:
			return refused
		case msg.Refusal != "":
			refused = fmt.Errorf("%w: %s", ErrRefused, wire.Printable(msg.Refusal))
			continue
		}
		select {
		case answers <- msg:
		default:
			return fmt.Errorf("%w: it spoke out of turn", ErrOver)
		}
	}
}

// serveExaminer is the server's side of an Examiner's run. It returns the first failure of a case.
func (s *server) serveExaminer(ctx context.Context) (first error) {
	s.observer = OnListening(nil) // Nothing is measured, and the address has been announced.
	if err := s.control.send(ctx, message{}); err != nil {
		return err
	}
	for range 2 * perf.MaxCases {
		msg, err := s.control.recv(ctx)
		switch {
		case errors.Is(err, io.EOF):
			return first
		case err != nil:
			return err
		case msg.Case == nil: // The client ends a case that had ended here already.
			continue
		}
		failure := ""
		_, err = s.serveCase(ctx, *msg.Case)
		if errors.Is(err, io.EOF) {
			return cmp.Or(first, perf.ErrInterrupted)
		}
		if err != nil {
			// Only the text is kept, since a rejectedError would make the server listen again.
			failure = err.Error()
			first = cmp.Or(first, errors.New(failure))
		}
		if err := s.control.send(ctx, message{CaseError: &failure}); err != nil {
			return cmp.Or(first, err)
		}
	}
	return fmt.Errorf("the client asks for more than %d cases", perf.MaxCases)
}
