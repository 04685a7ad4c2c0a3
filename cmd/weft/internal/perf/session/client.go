package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/counters"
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
	// Counters comes last, with the port counters that rose on either host during the run.
	Counters([]counters.Rise)
}

const (
	// dialRetryTime is how long a client dials again while it is refused, since its server may
	// have been started only just before it.
	dialRetryTime = 2 * time.Second
	dialPause     = 20 * time.Millisecond
)

var errServerOutOfTurn = errors.New("the server spoke out of turn")

type client struct {
	address  string
	limits   Limits
	control  *control
	answers  chan message // Each of these has a Ticket, a Refusal or a Clock.
	observer Observer
	stop     context.Context // When this ends, the run finishes its round and reports it.
	abortCtx context.Context // When this ends, the run ends at once.
}

// Run measures the cases against the server at address. When ctx ends it
// reports the current case as far as it got, and returns ErrInterrupted.
func Run(ctx context.Context, address string, cases []perf.Case, limits Limits, o Observer) error {
	node, err := loops.Open(weft.Config{Transports: limits.ControlTransports})
	if err != nil {
		return err
	}
	defer node.Close()
	ep, err := dialWithRetry(ctx, node, address)
	if err != nil {
		return err
	}
	c := &client{address: address, limits: limits, control: newControl(ep), answers: make(chan message, 1), observer: o}
	c.control.startHeartbeat(serverRole, limits.Silence)
	before := readCounters()
	err = c.run(ctx, cases)
	lastWait, cancel := afterStop(ctx, 1)
	defer cancel(nil)
	rises, unanswered := c.control.conclude(lastWait, err, before)
	o.Counters(rises)
	return cmp.Or(err, unanswered)
}

// run measures the cases, while another goroutine receives the server's messages.
func (c *client) run(ctx context.Context, cases []perf.Case) (err error) {
	if len(cases) == 0 {
		return errors.New("no case could be run")
	}
	stop, interrupt := context.WithCancel(ctx)
	defer interrupt()
	abortCtx, abort := afterStop(stop, 1)
	c.stop, c.abortCtx = stop, abortCtx
	controlEnded := make(chan struct{})
	go func() {
		defer close(controlEnded)
		abort(c.readControl(interrupt))
	}()
	defer func() {
		abort(nil)
		<-controlEnded
	}()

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
		case msg.Ports != nil:
			return errors.New("the server hung up")
		default:
			select {
			case c.answers <- msg:
			default:
				return errServerOutOfTurn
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
	if !p.Loopback {
		group.ServerClock = c.askClock
	}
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
	defer context.AfterFunc(c.abortCtx, group.Abort)()
	cs.Encrypted = group.Path().Encrypted
	c.observer.Started(cs)
	progress := func(share float64) { c.observer.Progress(index, cs, share) }
	result, err := group.Measure(c.abortCtx, c.stop, progress, c.observer.Reading)
	if result == nil {
		return err
	}
	if !result.Interrupted {
		result.Missed = cs.Thresholds.Misses(*result)
	}
	c.observer.Result(*result)
	if err != nil {
		return err
	}
	return c.endCase(p, result)
}

// awaitAnswer returns the server's next answer.
func (c *client) awaitAnswer(ctx context.Context) (message, error) {
	select {
	case answer := <-c.answers:
		return answer, nil
	case <-ctx.Done():
		return message{}, context.Cause(ctx)
	}
}

func (c *client) askClock(ctx context.Context) (loops.CPUClock, error) {
	if err := c.control.send(ctx, message{AskClock: true}); err != nil {
		return loops.CPUClock{}, err
	}
	answer, err := c.awaitAnswer(ctx)
	switch {
	case err != nil:
		return loops.CPUClock{}, err
	case answer.Clock == nil:
		return loops.CPUClock{}, errServerOutOfTurn
	}
	return *answer.Clock, nil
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
		// The server would turn away a caller that asked for nothing.
		if err := c.control.send(c.abortCtx, message{Solo: true}); err != nil {
			return err
		}
		host, _, _ := net.SplitHostPort(c.address) // The address has been dialled, so it is valid.
		return group.PairUp(c.abortCtx, host)
	}
	if err := c.control.send(c.abortCtx, message{Case: &group.Plan.Case}); err != nil {
		return err
	}
	for range group.Plan.Threads {
		answer, err := c.awaitAnswer(c.abortCtx)
		if err != nil {
			return err
		}
		if answer.Refusal != "" {
			return fmt.Errorf("%w: %s", ErrRefused, wire.Printable(answer.Refusal))
		}
		err = group.Add(func(node *weft.Node) (*weft.Endpoint, error) { return c.dialWorker(node, answer) })
		if err != nil {
			return err
		}
	}
	return group.Prepare(c.abortCtx)
}

// dialWorker connects a worker's endpoint, and shows the server's ticket on it.
func (c *client) dialWorker(node *weft.Node, answer message) (*weft.Endpoint, error) {
	address := c.address
	if answer.DialAt != nil {
		var err error
		if address, err = c.limits.TCP.choose(c.abortCtx, *answer.DialAt, c.control.ep); err != nil {
			return nil, err
		}
	}
	ep, err := node.Dial(c.abortCtx, address)
	if err != nil {
		return nil, err
	}
	if err := c.limits.TCP.check(ep); err != nil {
		return nil, err
	}
	return ep, ep.Send(c.abortCtx, loops.TagHello, weft.Bytes([]byte(answer.Ticket)))
}
