package session

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/loops"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/retry"
	"github.com/weftcomm/weft/internal/wire"
)

// Observer follows a run. Its methods are called one at a time.
type Observer interface {
	// Progress reports the share of case i that is done, or 0 if the case has no bound.
	Progress(i int, c perf.Case, share float64)
	// Started comes before a case's readings and its result.
	Started(perf.Case)
	Reading(perf.Reading)
	Result(results.Result)
	// Skipped reports a case whose Transport the two sides do not share, or one
	// that is Optional and that the server cannot run.
	Skipped(c perf.Case, why error)
}

const (
	// dialRetryTime is how long a client dials again while it is refused, since its server may
	// have been started only just before it.
	dialRetryTime = 2 * time.Second
	dialPause     = 20 * time.Millisecond
)

type client struct {
	address  string
	control  *control
	answers  chan message // Each of these has a Ticket or a Refusal.
	observer Observer
	stop     context.Context // When this ends, the run finishes its round and reports it.
	abortCtx context.Context // When this ends, the run ends at once.
}

// Run measures the cases against the server at address. When ctx ends it
// reports the current case as far as it got, and returns ErrInterrupted.
func Run(ctx context.Context, address string, cases []perf.Case, o Observer) (err error) {
	node, err := loops.Open(weft.Config{})
	if err != nil {
		return err
	}
	defer node.Close()
	ep, err := dialWithRetry(ctx, node, address)
	if err != nil {
		return err
	}
	stop, interrupt := context.WithCancel(ctx)
	defer interrupt()
	abortCtx, abort := afterStop(stop, 1)
	defer abort(nil)
	c := &client{
		address: address, control: newControl(ep), answers: make(chan message, 1), observer: o,
		stop: stop, abortCtx: abortCtx,
	}
	controlEnded := make(chan struct{})
	go func() {
		defer close(controlEnded)
		abort(c.readControl(interrupt))
	}()
	defer func() {
		c.control.finish(err)
		<-controlEnded
	}()

	if len(cases) == 0 {
		// The server must be told, since it ignores a caller that sends nothing and waits for another.
		return c.control.send(abortCtx, message{Failure: "no case could be run"})
	}
	for i := 0; i < len(cases) && err == nil && stop.Err() == nil; i++ {
		err = c.measure(i, cases[i])
	}
	if errors.Is(err, weft.ErrPeerLost) || errors.Is(err, io.EOF) {
		// The server's reason may arrive just after it has closed the data endpoints.
		select {
		case <-controlEnded:
		case <-time.After(stopTimeout):
		}
	}
	switch {
	case stop.Err() != nil:
		return perf.ErrInterrupted
	case err != nil && abortCtx.Err() != nil:
		return context.Cause(abortCtx)
	}
	return err
}

// ReportFailure tells the server at address why its client will run nothing, so that the server fails
// too. The caller has that reason to report, so a server that cannot be reached is no error.
func ReportFailure(ctx context.Context, address string, why error) {
	node, err := loops.Open(weft.Config{})
	if err != nil {
		return
	}
	defer node.Close()
	if ep, err := dialWithRetry(ctx, node, address); err == nil {
		newControl(ep).finish(why)
	}
}

func dialWithRetry(ctx context.Context, node *weft.Node, address string) (*weft.Endpoint, error) {
	for elapsed := range retry.Attempts(ctx, dialPause, dialPause) {
		ep, err := node.Dial(ctx, address)
		if err != nil && ctx.Err() != nil {
			break
		}
		if !errors.Is(err, syscall.ECONNREFUSED) || elapsed > dialRetryTime {
			return ep, err
		}
	}
	return nil, perf.ErrInterrupted
}

// readControl handles the server's messages until the control endpoint fails, and returns why.
func (c *client) readControl(interrupt func()) error {
	for {
		msg, err := c.control.recv(c.abortCtx)
		switch {
		case errors.Is(err, io.EOF):
			return errors.New("the server hung up")
		case err != nil:
			return err
		case msg.Stop:
			interrupt()
		default:
			select {
			case c.answers <- msg:
			default:
				return errors.New("the server spoke out of turn")
			}
		}
	}
}

func (c *client) measure(index int, cs perf.Case) (err error) {
	p, err := cs.Plan()
	if err != nil {
		return err
	}
	c.observer.Progress(index, cs, 0)
	group := clientGroup(p)
	defer func() { group.Close(err != nil) }()
	err = c.connect(group)
	switch {
	case errors.Is(err, errors.ErrUnsupported) && cs.Transport != "":
		c.observer.Skipped(cs, err)
		return c.endCase(p, nil)
	case errors.Is(err, ErrRefused) && cs.Optional:
		c.observer.Skipped(cs, err)
		return nil
	case err != nil:
		return err
	}
	cs.Encrypted = group.Path().Encrypted
	c.observer.Started(cs)
	progress := func(share float64) { c.observer.Progress(index, cs, share) }
	result, err := group.Measure(c.abortCtx, c.stop, progress, c.observer.Reading)
	if result == nil {
		return err
	}
	c.observer.Result(*result)
	if err != nil {
		return err
	}
	return c.endCase(p, result)
}

// endCase tells the server that the case is over, unless the case ran without the server.
func (c *client) endCase(p perf.Plan, r *results.Result) error {
	if p.Solo() {
		return nil
	}
	return c.control.send(c.abortCtx, message{Result: r})
}

// clientGroup returns the client's group for a case, with no workers yet.
func clientGroup(p perf.Plan) *loops.Group {
	cfg := weft.Config{CloseTimeout: stopTimeout}
	if p.Transport != "" {
		cfg.Transports = []string{p.Transport}
	}
	return &loops.Group{Plan: p, Config: cfg, Client: true}
}

// connect gives the group its workers, and returns when both sides are ready to run.
func (c *client) connect(group *loops.Group) error {
	if group.Plan.Solo() {
		host, _, _ := net.SplitHostPort(c.address) // The address has been dialled, so it is valid.
		return group.PairUp(c.abortCtx, host)
	}
	if err := c.control.send(c.abortCtx, message{Case: &group.Plan.Case}); err != nil {
		return err
	}
	for range group.Plan.Threads {
		var answer message
		select {
		case answer = <-c.answers:
		case <-c.abortCtx.Done():
			return context.Cause(c.abortCtx)
		}
		if answer.Refusal != "" {
			return fmt.Errorf("%w: %s", ErrRefused, wire.Printable(answer.Refusal))
		}
		err := group.Add(func(node *weft.Node) (*weft.Endpoint, error) {
			ep, err := node.Dial(c.abortCtx, c.address)
			if err != nil {
				return nil, err
			}
			return ep, ep.Send(c.abortCtx, loops.TagHello, weft.Bytes([]byte(answer.Ticket)))
		})
		if err != nil {
			return err
		}
	}
	return group.Prepare(c.abortCtx)
}
