package session

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/connect/handshake"
	"github.com/weftcomm/weft/internal/wire"
)

// maxCallers is how many callers are kept while they have not asked for a case. One more aborts the
// oldest.
const maxCallers = 16

var (
	errSilent = errors.New("it asked for no test")
	errBusy   = errors.New("the server has taken another client")
)

// runRequest is a client with its first message, or with the failure that it sent instead.
type runRequest struct {
	control *control
	first   message
	failure error
}

// acceptClient listens until a peer asks for a run, and turns all other callers away. It waits for all
// callers at once, so that a silent one delays no other.
func (s *server) acceptClient(ctx context.Context, node *weft.Node) (runRequest, error) {
	listener, err := node.Listen(s.address)
	if err != nil {
		return runRequest{}, err
	}
	defer listener.Close()
	if !s.listened {
		s.address, s.listened = listener.Addr().String(), true
		s.observer.Listening(listener.Addr())
	}
	traced := handshake.WithTrace(ctx, func(from net.Addr, why error) { s.notes.TurnedAway(from, why) })
	waiting, stopWaiting := context.WithCancel(traced)
	defer stopWaiting()
	chosen := make(chan runRequest, 1)
	acceptEach(waiting, listener, maxCallers, func(ep *weft.Endpoint) {
		req, err := s.readRequest(waiting, ep)
		if err == nil {
			select {
			case chosen <- req:
				stopWaiting()
				return
			default:
				err = errBusy
			}
		}
		s.notes.TurnedAway(ep.RemoteAddr(), err)
		if errors.Is(err, errSilent) {
			ep.Abort()
		} else {
			req.control.finish(err)
		}
	})
	select {
	case req := <-chosen:
		return req, nil
	default:
		return runRequest{}, perf.ErrInterrupted
	}
}

// readRequest receives a caller's first message. It returns an error if the caller cannot be the
// client.
func (s *server) readRequest(ctx context.Context, ep *weft.Endpoint) (runRequest, error) {
	ctx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	req := runRequest{control: newControl(ep)}
	msg, err := req.control.recv(ctx)
	req.first = msg
	switch {
	case errors.As(err, new(peerError)):
		req.failure = err // The client has called ReportFailure.
	case err != nil && (ctx.Err() != nil || errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed)):
		return req, errSilent
	case err != nil:
		return req, err
	case msg.Stop || msg.Examine || msg.Solo:
	case msg.Case == nil:
		return req, errOutOfTurn
	case !msg.Case.Optional:
		_, err = s.plan(*msg.Case)
		return req, err
	}
	return req, nil
}

// threadBytes is about the most that a client can have one endpoint hold beside the
// test's buffers: unmatched messages, a stream's bytes and shared memory.
const threadBytes = 48 << 20

// rejectedError is why the server will not begin a case. The server then waits for another client.
type rejectedError struct{ error }

// plan checks a case that a client has asked for.
func (s *server) plan(c perf.Case) (perf.Plan, error) {
	p, err := c.Plan()
	if err != nil {
		return perf.Plan{}, rejectedError{err}
	}
	if need := p.Need() + float64(p.Threads)*threadBytes; need > float64(s.limits.MaxMemory) {
		const format = "%s at %d bytes needs up to %.0f MiB, and the server allows %d MiB; its --max-memory changes that"
		return perf.Plan{}, rejectedError{fmt.Errorf(format, c.Test, c.Size, need/(1<<20), s.limits.MaxMemory>>20)}
	}
	if err := cmp.Or(s.limits.CheckMemory(p, p.Recv), p.Probe(p.Recv)); err != nil {
		return perf.Plan{}, rejectedError{err}
	}
	return p, nil
}

// acceptEach runs handle on a goroutine for each caller until ctx ends, and then waits for those
// goroutines. It aborts all but the latest limit callers.
func acceptEach(ctx context.Context, listener *weft.Listener, limit int, handle func(*weft.Endpoint)) {
	var callers []*weft.Endpoint
	var tasks sync.WaitGroup
	defer tasks.Wait()
	for {
		ep, err := listener.Accept(ctx)
		if err != nil {
			return // Only the end of the context makes Accept fail.
		}
		callers = append(callers, ep)
		if len(callers) > limit {
			callers[0].Abort()
			callers = callers[1:]
		}
		tasks.Go(func() { handle(ep) })
	}
}

// checkResult returns an error if a client's result cannot be of this case. The server checks it
// because it reports the result as its own.
func checkResult(p perf.Plan, r results.Result) error {
	if r.Test != p.Test || r.Size != p.Size || r.Blocks != p.Blocks || r.Threads != p.Threads || r.Window != p.Window {
		return fmt.Errorf("the client sent a result that is not of %s at %d bytes", p.Test, p.Size)
	}
	numbers := append([]float64{float64(r.Iterations), float64(r.SampleOf), r.Seconds}, r.Slices...)
	l := r.Latency
	for _, v := range []*float64{l.Mean, l.P50, l.P99, l.P999, l.Max, r.Bandwidth, r.Rate, r.PeakBandwidth, r.PeakRate} {
		if v != nil {
			numbers = append(numbers, *v)
		}
	}
	if r.CPU != nil {
		numbers = append(numbers, r.CPU.Client, *cmp.Or(r.CPU.Server, new(0.0)))
	}
	if r.CPUUse != nil {
		numbers = append(numbers, r.CPUUse.Client, *cmp.Or(r.CPUUse.Server, new(0.0)))
	}
	quantiles := slices.Clip(r.Distribution)
	if r.Percentile != nil {
		quantiles = append(quantiles, *r.Percentile)
	}
	for _, q := range quantiles {
		numbers = append(numbers, q.Micros, q.Percent, 100-q.Percent)
	}
	if slices.Min(numbers) < 0 || len(r.Slices) > results.MaxSlices {
		return fmt.Errorf("the client sent figures for %s that no run could give", p.Test)
	}
	return nil
}

// printable makes the text of a client's result safe to show.
func printable(r results.Result) results.Result {
	texts := []*string{
		&r.Test, &r.Transport, &r.Protocol, &r.SendMemory, &r.RecvMemory, r.Region, &r.Unmapped,
		r.GPUPath, &r.NotDirect, &r.Copied, r.HostBuffers, &r.Label,
	}
	for _, s := range texts {
		if s != nil {
			*s = wire.Printable(*s)
		}
	}
	for i, option := range r.Options {
		r.Options[i] = wire.Printable(option)
	}
	for i, miss := range r.Missed {
		r.Missed[i] = wire.Printable(miss)
	}
	for i, rail := range r.Rails {
		r.Rails[i] = results.Rail{Name: wire.Printable(rail.Name), Reason: wire.Printable(rail.Reason)}
	}
	for i, n := range r.PassedOver {
		r.PassedOver[i] = results.Note{Transport: wire.Printable(n.Transport), Reason: wire.Printable(n.Reason)}
	}
	return r
}
