package perf

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/connect/handshake"
)

// maxCallers is how many peers may have yet to ask for a case. One more ends the oldest.
const maxCallers = 16

var (
	errSilent = errors.New("it asked for no test")
	errBusy   = errors.New("the server has taken another client")
)

// opening is a client and its first notice, or its reason for having none.
type opening struct {
	control *control
	first   notice
	failure error
}

// await listens until a peer opens a run, and turns all other callers away. It
// hears them all at once, so that a silent one keeps nobody waiting.
func (s *server) await(ctx context.Context, node *weft.Node) (opening, error) {
	listener, err := node.Listen(s.address)
	if err != nil {
		return opening{}, err
	}
	defer listener.Close()
	if !s.listened {
		s.address, s.listened = listener.Addr().String(), true
		s.observer.Listening(listener.Addr())
	}
	waiting, stopWaiting := context.WithCancel(handshake.WithTrace(ctx, func(from net.Addr, why error) { s.notes.TurnedAway(from, why) }))
	defer stopWaiting()
	chosen := make(chan opening, 1)
	acceptEach(waiting, listener, maxCallers, func(ep *weft.Endpoint) {
		o, err := s.screen(waiting, ep)
		if err == nil {
			select {
			case chosen <- o:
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
			o.control.finish(err)
		}
	})
	select {
	case o := <-chosen:
		return o, nil
	default:
		return opening{}, ErrInterrupted
	}
}

// screen hears a peer's first notice, and says why that does not make it the client.
func (s *server) screen(ctx context.Context, ep *weft.Endpoint) (opening, error) {
	ctx, cancel := context.WithTimeout(ctx, setupTimeout)
	defer cancel()
	o := opening{control: newControl(ep)}
	n, err := o.control.hear(ctx)
	o.first = n
	switch {
	case errors.As(err, new(peerError)):
		o.failure = err // as from Dismiss
	case err != nil && (ctx.Err() != nil || errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed)):
		return o, errSilent
	case err != nil:
		return o, err
	case n.Stop || n.Examine:
	case n.Case == nil:
		return o, errOutOfTurn
	case !n.Case.Optional:
		_, err = s.plan(*n.Case)
		return o, err
	}
	return o, nil
}

// threadBytes is about the most that a client can have one endpoint hold beside the
// test's buffers: unmatched messages, a stream's bytes and shared memory.
const threadBytes = 48 << 20

// unfitError is the server's reason for not beginning a case.
type unfitError struct{ error }

// plan checks a case that a client has asked for.
func (s *server) plan(c Case) (plan, error) {
	p, err := c.plan()
	if err != nil {
		return plan{}, unfitError{err}
	}
	if need := p.need() + float64(p.Threads)*threadBytes; need > float64(s.maxMemory) {
		return plan{}, unfitError{fmt.Errorf("%s at %d bytes needs up to %.0f MiB, and the server allows %d MiB; its --max-memory changes that", c.Test, c.Size, need/(1<<20), s.maxMemory>>20)}
	}
	if err := p.probe(p.recv); err != nil {
		return plan{}, unfitError{err}
	}
	return p, nil
}

// acceptEach runs greet for each caller until ctx ends, and then waits for those calls.
// It aborts all but the latest limit callers.
func acceptEach(ctx context.Context, listener *weft.Listener, limit int, greet func(*weft.Endpoint)) {
	var callers []*weft.Endpoint
	var tasks sync.WaitGroup
	defer tasks.Wait()
	for {
		ep, err := listener.Accept(ctx)
		if err != nil {
			return // only the context ends it
		}
		callers = append(callers, ep)
		if len(callers) > limit {
			callers[0].Abort()
			callers = callers[1:]
		}
		tasks.Go(func() { greet(ep) })
	}
}
