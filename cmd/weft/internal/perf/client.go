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
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/wire"
)

// Observer follows a run. Its methods are called one at a time.
type Observer interface {
	// Progress gives the share of case i that is done, if that can be known.
	Progress(i int, c Case, share float64)
	// Started comes before a case's readings and its result.
	Started(Case)
	Reading(Reading)
	Result(Result)
	// Skipped reports a case whose Transport the two sides do not share, or one
	// that is Optional and that the server cannot run.
	Skipped(c Case, why error)
}

const (
	progressPeriod = 100 * time.Millisecond

	// A server that was started just before its client gets this long to listen.
	dialPatience = 2 * time.Second
)

type client struct {
	address  string
	control  *control
	answers  chan notice // each a Ticket or a Refusal
	observer Observer
	stop     context.Context // ends the run in good order
	hard     context.Context // ends it now
}

// Run measures the cases against the server at address. When ctx ends it
// reports the case in hand as far as it got, and returns ErrInterrupted.
func Run(ctx context.Context, address string, cases []Case, o Observer) (err error) {
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return err
	}
	defer node.Close()
	ep, err := dialPatiently(ctx, node, address)
	if err != nil {
		return err
	}
	stop, interrupt := context.WithCancel(ctx)
	defer interrupt()
	hard, abandon := afterGrace(stop, 1)
	defer abandon(nil)
	c := &client{address: address, control: newControl(ep), answers: make(chan notice, 1), observer: o, stop: stop, hard: hard}
	heard := make(chan struct{})
	go func() {
		defer close(heard)
		abandon(c.listen(interrupt))
	}()
	defer func() {
		c.control.finish(err)
		<-heard
	}()

	if len(cases) == 0 {
		// A server goes on waiting after a caller that says nothing.
		return c.control.tell(hard, notice{Failure: "no case could be run"})
	}
	for i := 0; i < len(cases) && err == nil && stop.Err() == nil; i++ {
		err = c.measure(i, cases[i])
	}
	if errors.Is(err, weft.ErrPeerLost) || errors.Is(err, io.EOF) {
		// The server's reason may be just behind its hanging up.
		select {
		case <-heard:
		case <-time.After(grace):
		}
	}
	switch {
	case stop.Err() != nil:
		return ErrInterrupted
	case err != nil && hard.Err() != nil:
		return context.Cause(hard)
	}
	return err
}

// Dismiss has the server at address fail for the reason that its client will run
// nothing. That reason is the news, so a server that cannot be reached is no error.
func Dismiss(ctx context.Context, address string, why error) {
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return
	}
	defer node.Close()
	if ep, err := dialPatiently(ctx, node, address); err == nil {
		newControl(ep).finish(why)
	}
}

func dialPatiently(ctx context.Context, node *weft.Node, address string) (*weft.Endpoint, error) {
	for began := time.Now(); ; time.Sleep(dialPatience / 100) {
		ep, err := node.Dial(ctx, address)
		if err != nil && ctx.Err() != nil {
			return nil, ErrInterrupted
		}
		if !errors.Is(err, syscall.ECONNREFUSED) || time.Since(began) > dialPatience {
			return ep, err
		}
	}
}

// listen takes the server's notices until there can be no more, and says why.
func (c *client) listen(interrupt func()) error {
	for {
		n, err := c.control.hear(c.hard)
		switch {
		case errors.Is(err, io.EOF):
			return errors.New("the server hung up")
		case err != nil:
			return err
		case n.Stop:
			interrupt()
		default:
			select {
			case c.answers <- n:
			default:
				return errors.New("the server spoke out of turn")
			}
		}
	}
}

func (c *client) measure(index int, cs Case) (err error) {
	p, err := cs.plan()
	if err != nil {
		return err
	}
	c.observer.Progress(index, cs, 0)
	var team crew
	defer func() { team.dismiss(err != nil) }()
	if err := c.connect(&team, p); errors.Is(err, errors.ErrUnsupported) && cs.Transport != "" {
		c.observer.Skipped(cs, err)
		return c.conclude(p, nil)
	} else if errors.As(err, new(refusal)) && cs.Optional {
		c.observer.Skipped(cs, err)
		return nil
	} else if err != nil {
		return err
	}
	cs.Encrypted = team.lanes[0].ep.Path().Encrypted
	c.observer.Started(cs)
	runtime.GC() // so that the buffers' allocation does not start one in the run

	meters := make([]*meter, len(team.lanes))
	for i := range meters {
		meters[i] = newMeter(c.stop)
	}
	if err := team.each(c.hard, func(ctx context.Context, i int, l *lane) error { return c.warmUp(ctx, l, meters[i]) }); err != nil || c.stop.Err() != nil {
		return err
	}
	line := newTimeline(team.lanes)
	quiet := c.showProgress(index, cs, meters[0], line.readings)
	err = team.each(c.hard, func(ctx context.Context, i int, l *lane) error {
		m := meters[i]
		m.tell = func() { line.look(i, m) }
		defer line.count(i, m)
		m.begin(p.Iterations, p.Duration)
		return l.run(ctx, m)
	})
	quiet()
	if err != nil && c.stop.Err() == nil {
		return fmt.Errorf("%s at %d bytes: %w", cs.Test, cs.Size, err)
	}
	result := summarize(team.lanes, meters)
	result.Slices, result.Interrupted = line.slicer.Rates(), c.stop.Err() != nil
	c.observer.Result(result)
	if err != nil {
		return err
	}
	return c.conclude(p, &result)
}

// conclude ends a case for the server, if that had a part in it.
func (c *client) conclude(p plan, r *Result) error {
	if p.solo(p.test) {
		return nil
	}
	return c.control.tell(c.hard, notice{Result: r})
}

// refusal is the server's reason for not running a case.
type refusal string

func (r refusal) Error() string { return "the server cannot run it: " + string(r) }

func (c *client) connect(team *crew, p plan) error {
	if p.solo(p.test) {
		host, _, _ := net.SplitHostPort(c.address) // it has been dialled
		return team.pairUp(c.hard, p, host)
	}
	if err := c.control.tell(c.hard, notice{Case: &p.Case}); err != nil {
		return err
	}
	for thread := range p.Threads {
		var answer notice
		select {
		case answer = <-c.answers:
		case <-c.hard.Done():
			return context.Cause(c.hard)
		}
		if answer.Refusal != "" {
			return refusal(wire.Printable(answer.Refusal))
		}
		node, err := team.open(p.config())
		if err != nil {
			return err
		}
		ep, err := node.Dial(c.hard, c.address)
		if err != nil {
			return err
		}
		if err := ep.Send(c.hard, tagHello, weft.Bytes([]byte(answer.Ticket))); err != nil {
			return err
		}
		team.lanes = append(team.lanes, newLane(p, node, ep, thread, true))
	}
	// The server answers on each lane when its buffers are ready.
	return team.each(c.hard, func(ctx context.Context, _ int, l *lane) error {
		if err := l.prepare(ctx); err != nil {
			return err
		}
		_, err := l.ep.Recv(ctx, tagHello, weft.Buffer{})
		return err
	})
}

// warmUp runs rounds that double in length, up to the count or warmupTime.
func (c *client) warmUp(ctx context.Context, l *lane, m *meter) error {
	began := sys.Now()
	for left, n := l.Warmup, int64(1); left > 0 && sys.Now()-began < warmupTime && c.stop.Err() == nil; left, n = left-n, 2*n {
		m.begin(min(n, left), 0)
		if err := l.run(ctx, m); err != nil {
			return err
		}
	}
	m.count.Store(0)
	return nil
}

// showProgress reports to the observer until the returned function is called.
func (c *client) showProgress(index int, cs Case, first *meter, readings <-chan Reading) (quiet func()) {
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
