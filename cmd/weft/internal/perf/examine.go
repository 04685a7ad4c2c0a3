package perf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/wire"
)

// An examination is a run whose cases may fail without ending it. The client opens with
// Examine, and the server answers with an empty notice. Cases then go as in any run, but the
// client ends each with an empty notice, and the server with a Verdict, in either order.

// Errors of an examination.
var (
	// ErrNotServer means that a Weft listener did not answer as weft perf does.
	ErrNotServer = errors.New("it speaks Weft's protocol, but does not answer as weft perf does")

	// ErrRefused means that the server cannot run a case that is Optional.
	ErrRefused = errors.New("the server cannot run it")

	// ErrOver means that the server can be given no more cases.
	ErrOver = errors.New("the server has stopped answering")
)

// IsMismatch reports whether an error of Try says that either side was given wrong bytes.
func IsMismatch(err error) bool {
	return err != nil && strings.Contains(err.Error(), "verification failed: ")
}

// Examiner is the client of an examination.
type Examiner struct {
	address string
	node    *weft.Node
	control *control
	timeout time.Duration
}

// Examine connects to the server at address. The timeout bounds each wait, here and in Try.
func Examine(ctx context.Context, address string, timeout time.Duration) (*Examiner, error) {
	node, err := weft.Open(weft.Config{HandshakeTimeout: timeout, CloseTimeout: grace})
	if err != nil {
		return nil, err
	}
	ep, err := dialPatiently(ctx, node, address)
	if err != nil {
		_ = node.Close() // it has no peer
		return nil, err
	}
	e := &Examiner{address, node, newControl(ep), timeout}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	var answer notice
	if err = e.control.tell(ctx, notice{Examine: true}); err == nil {
		answer, err = e.control.hear(ctx)
	}
	switch {
	case errors.As(err, new(peerError)):
	case errors.Is(err, context.DeadlineExceeded):
		err = fmt.Errorf("%w: it has said nothing in %v", ErrNotServer, timeout)
	case err != nil:
		err = fmt.Errorf("%w: %w", ErrNotServer, err)
	case answer != notice{Version: controlVersion}:
		err = ErrNotServer
	default:
		return e, nil
	}
	e.Close()
	return nil, err
}

// Path is what the two sides get when nothing but their settings restricts them.
func (e *Examiner) Path() weft.Path { return e.control.ep.Path() }

// Close ends the examination, and with it the server.
func (e *Examiner) Close() {
	e.control.finish(nil)
	_ = e.node.Close() // each case's outcome is known
}

// Try runs a case once, with no warm-up. If the two sides do not share its Transport, the error
// is errors.ErrUnsupported. After any error but ErrOver, the next case can be tried.
func (e *Examiner) Try(ctx context.Context, cs Case) (Result, error) {
	p, err := cs.plan()
	if err != nil {
		return Result{}, err
	}
	hearing, endHearing := context.WithTimeout(ctx, 2*e.timeout)
	defer endHearing()
	work, endWork := context.WithTimeout(hearing, e.timeout)
	defer endWork()
	c := &client{address: e.address, control: e.control, answers: make(chan notice, 1), stop: ctx, hard: work}
	verdict := make(chan error, 1)
	go func() {
		defer endWork()
		verdict <- e.awaitVerdict(hearing, c.answers)
	}()

	var team crew
	result, ours := c.try(&team, p)
	if ours != nil && errors.Is(work.Err(), context.DeadlineExceeded) {
		ours = fmt.Errorf("it did not finish in %v: %w", e.timeout, context.DeadlineExceeded)
	}
	team.dismiss(ours != nil)
	_ = e.control.tell(hearing, notice{}) // if this fails, so does the wait for the verdict
	theirs := <-verdict
	if IsMismatch(ours) && !errors.Is(theirs, ErrOver) {
		return Result{}, ours
	}
	return result, cmp.Or(theirs, ours)
}

func (c *client) try(team *crew, p plan) (Result, error) {
	if err := c.connect(team, p); err != nil {
		return Result{}, err
	}
	meters := make([]*meter, len(team.lanes))
	err := team.each(c.hard, func(ctx context.Context, i int, l *lane) error {
		meters[i] = newMeter(c.stop)
		meters[i].begin(p.Iterations, p.Duration)
		return l.run(ctx, meters[i])
	})
	if err != nil {
		return Result{}, err
	}
	return summarize(team.lanes, meters), nil
}

// awaitVerdict passes the server's answers on until its verdict on the case, which it returns.
func (e *Examiner) awaitVerdict(ctx context.Context, answers chan<- notice) (refused error) {
	for {
		n, err := e.control.hear(ctx)
		switch {
		case err != nil:
			return fmt.Errorf("%w: %v", ErrOver, err) //nolint:errorlint // the cause is not the case's
		case n.Stop:
			return fmt.Errorf("%w: it was interrupted", ErrOver)
		case n.Verdict != nil && *n.Verdict != "":
			return peerError(wire.Printable(*n.Verdict))
		case n.Verdict != nil:
			return refused
		case n.Refusal != "":
			refused = fmt.Errorf("%w: %s", ErrRefused, wire.Printable(n.Refusal))
			continue
		}
		select {
		case answers <- n:
		default:
			return fmt.Errorf("%w: it spoke out of turn", ErrOver)
		}
	}
}

// examine is the server's side. It returns the first failure of a case.
func (s *server) examine(ctx context.Context) (first error) {
	s.observer = OnListening(nil) // nothing is measured, and the listening is over
	if err := s.control.tell(ctx, notice{}); err != nil {
		return err
	}
	for range 2 * MaxCases {
		n, err := s.control.hear(ctx)
		switch {
		case errors.Is(err, io.EOF):
			return first
		case err != nil:
			return err
		case n.Case == nil: // the end of a case that had ended here already
			continue
		}
		verdict := ""
		if _, err := s.host(ctx, *n.Case); errors.Is(err, io.EOF) {
			return cmp.Or(first, ErrInterrupted)
		} else if err != nil {
			verdict = err.Error()
			first = cmp.Or(first, errors.New(verdict)) // as text, since an unfitError would have the server listen again
		}
		if err := s.control.tell(ctx, notice{Verdict: &verdict}); err != nil {
			return cmp.Or(first, err)
		}
	}
	return fmt.Errorf("the client asks for more than %d cases", MaxCases)
}
