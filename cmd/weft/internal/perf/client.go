package perf

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"syscall"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/retry"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/wire"
)

// Observer follows a run. Its methods are called one at a time.
type Observer interface {
	// Progress reports the share of case i that is done, or 0 if the case has no bound.
	Progress(i int, c Case, share float64)
	// Started comes before a case's readings and its result.
	Started(Case)
	Reading(Reading)
	Result(results.Result)
	// Skipped reports a case whose Transport the two sides do not share, or one
	// that is Optional and that the server cannot run.
	Skipped(c Case, why error)
}

const (
	progressPeriod = 100 * time.Millisecond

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
func Run(ctx context.Context, address string, cases []Case, o Observer) (err error) {
	node, err := weft.Open(weft.Config{})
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
		return ErrInterrupted
	case err != nil && abortCtx.Err() != nil:
		return context.Cause(abortCtx)
	}
	return err
}

// ReportFailure tells the server at address why its client will run nothing, so that the server fails
// too. The caller has that reason to report, so a server that cannot be reached is no error.
func ReportFailure(ctx context.Context, address string, why error) {
	node, err := weft.Open(weft.Config{})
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
	return nil, ErrInterrupted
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

func (c *client) measure(index int, cs Case) (err error) {
	p, err := cs.Plan()
	if err != nil {
		return err
	}
	c.observer.Progress(index, cs, 0)
	var group workerGroup
	defer func() { group.close(err != nil) }()
	err = c.connect(&group, p)
	switch {
	case errors.Is(err, errors.ErrUnsupported) && cs.Transport != "":
		c.observer.Skipped(cs, err)
		return c.endCase(p, nil)
	case errors.As(err, new(refusal)) && cs.Optional:
		c.observer.Skipped(cs, err)
		return nil
	case err != nil:
		return err
	}
	cs.Encrypted = group.workers[0].ep.Path().Encrypted
	c.observer.Started(cs)
	runtime.GC() // Otherwise the allocation of the buffers could start a collection during the run.

	meters := make([]*meter, len(group.workers))
	for i := range meters {
		meters[i] = newMeter(c.stop, len(meters))
	}
	err = group.each(c.abortCtx, func(ctx context.Context, i int, w *worker) error { return c.warmUp(ctx, w, meters[i]) })
	if err != nil || c.stop.Err() != nil {
		return err
	}
	cpu, err := startCPUMeter(c.abortCtx, group.workers[0])
	if err != nil {
		return err
	}
	line := newTimeline(group.workers)
	stopProgress := c.showProgress(index, cs, meters[0], line.readings)
	err = group.each(c.abortCtx, func(ctx context.Context, i int, w *worker) error {
		m := meters[i]
		m.onCheckpoint = func() { line.checkpoint(i, m) }
		defer line.count(i, m)
		m.begin(p.Iterations, p.Duration)
		return w.run(ctx, m)
	})
	stopProgress()
	if err != nil && c.stop.Err() == nil {
		return fmt.Errorf("%s at %d bytes: %w", cs.Test, cs.Size, err)
	}
	result := summarize(group.workers, meters)
	if err == nil {
		result.CPU, err = cpu.perRequest(c.abortCtx, result.Iterations)
	}
	result.Slices, result.Interrupted = line.slicer.Rates(), c.stop.Err() != nil
	c.observer.Result(result)
	if err != nil {
		return err
	}
	return c.endCase(p, &result)
}

// endCase tells the server that the case is over, unless the case ran without the server.
func (c *client) endCase(p Plan, r *results.Result) error {
	if p.Solo() {
		return nil
	}
	return c.control.send(c.abortCtx, message{Result: r})
}

// refusal is the server's reason for not running a case.
type refusal string

func (r refusal) Error() string { return "the server cannot run it: " + string(r) }

func (c *client) connect(group *workerGroup, p Plan) error {
	if p.Solo() {
		host, _, _ := net.SplitHostPort(c.address) // The address has been dialled, so it is valid.
		return group.pairUp(c.abortCtx, p, host)
	}
	if err := c.control.send(c.abortCtx, message{Case: &p.Case}); err != nil {
		return err
	}
	for thread := range p.Threads {
		var answer message
		select {
		case answer = <-c.answers:
		case <-c.abortCtx.Done():
			return context.Cause(c.abortCtx)
		}
		if answer.Refusal != "" {
			return refusal(wire.Printable(answer.Refusal))
		}
		node, err := group.nodeFor(p.Spec, p.config())
		if err != nil {
			return err
		}
		ep, err := node.Dial(c.abortCtx, c.address)
		if err != nil {
			return err
		}
		if err := ep.Send(c.abortCtx, tagHello, weft.Bytes([]byte(answer.Ticket))); err != nil {
			return err
		}
		group.workers = append(group.workers, newWorker(p, node, ep, thread, true))
	}
	// The server answers on each worker's endpoint when its buffers are ready.
	return group.each(c.abortCtx, func(ctx context.Context, _ int, w *worker) error {
		if err := w.prepare(ctx); err != nil {
			return err
		}
		_, err := w.ep.Recv(ctx, tagHello, weft.Buffer{})
		return err
	})
}

// warmUp runs rounds that double in length, up to the count or warmupTime.
func (c *client) warmUp(ctx context.Context, w *worker, m *meter) error {
	began := sys.Now()
	left := w.Warmup
	for n := int64(1); left > 0 && sys.Now()-began < warmupTime && c.stop.Err() == nil; n *= 2 {
		m.begin(min(n, left), 0)
		if err := w.run(ctx, m); err != nil {
			return err
		}
		left -= n
	}
	m.count.Store(0)
	return nil
}

// showProgress reports to the observer until the returned function is called.
func (c *client) showProgress(index int, cs Case, first *meter, readings <-chan Reading) func() {
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		began, ticker := time.Now(), time.NewTicker(progressPeriod)
		defer ticker.Stop()
		for {
			select {
			case <-stop:
				return
			case r := <-readings:
				c.observer.Reading(r)
			case <-ticker.C:
			}
			share := 0.0
			if cs.Duration > 0 {
				share = float64(time.Since(began)) / float64(cs.Duration)
			}
			if cs.Iterations > 0 {
				share = max(share, float64(first.count.Load())/float64(cs.Iterations))
			}
			c.observer.Progress(index, cs, min(share, 1))
		}
	}()
	return func() { close(stop); <-stopped }
}
