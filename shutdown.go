package weft

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/retry"
)

// Shutdown is Close that first lets the handlers finish. It stops listening, refuses new calls, and
// tells the peers, whose further calls and active messages fail with ErrShutdown and are safe to
// repeat elsewhere. It waits until the calls and messages that had arrived are handled and answered,
// closes the node, and waits for the handlers to return. The node's own operations go on meanwhile,
// but it does not wait for them.
//
// If the context ends first, Shutdown aborts the endpoints that are left, and returns the context's
// error. The calls that were running then fail at their callers with ErrMayHaveTakenEffect. A handler
// that shuts its own node down must do so on another goroutine, or it would wait for itself.
func (n *Node) Shutdown(ctx context.Context) error {
	n.mu.Lock()
	listeners := slices.Collect(maps.Keys(n.listeners))
	n.mu.Unlock()
	n.engine.Drain()
	for _, l := range listeners {
		l.stop()
	}
	unfinished := n.drain(ctx)
	first, err := n.close(ctx)
	switch {
	case !first:
		err = net.ErrClosed
	case unfinished != nil:
		err = unfinished
	default:
		err = errors.Join(err, n.awaitHandlers(ctx))
	}
	if err != nil {
		return errs.Wrap("weft: shut down", err)
	}
	return nil
}

// drain tells the peers of the shutdown, and waits until the handlers have nothing of theirs.
func (n *Node) drain(ctx context.Context) error {
	var calls, messages int
	idle := func() bool {
		calls, messages = 0, 0
		for _, ep := range n.listEndpoints() {
			ep.withLock(func() {
				ep.conn.Active.AnnounceDrain()
				c, m := ep.conn.Active.Unfinished()
				calls, messages = calls+c, messages+m
			})
		}
		// An endpoint that has closed may have left messages too.
		held := 0
		for _, h := range n.engine.Handlers() {
			held += h.Queued + h.Running
		}
		messages = max(messages, held)
		return calls+messages == 0 || n.life.Err() != nil
	}
	for range retry.Attempts(ctx, time.Millisecond, 20*time.Millisecond) {
		if idle() {
			return nil
		}
	}
	if idle() {
		return nil
	}
	return fmt.Errorf("calls without an answer: %d; messages that handlers have yet to finish: %d: %w",
		calls, messages, errs.Context(ctx))
}

// awaitHandlers waits until the handlers of a closed node have taken their last messages.
func (n *Node) awaitHandlers(ctx context.Context) error {
	n.mu.Lock()
	dispatchers := maps.Clone(n.dispatchers)
	n.mu.Unlock()
	for _, done := range dispatchers {
		select {
		case <-done:
		case <-ctx.Done():
		}
	}
	for _, h := range n.engine.Handlers() {
		if h.Queued+h.Running > 0 {
			return fmt.Errorf("the handler for id %d has not finished: %w", h.ID, errs.Context(ctx))
		}
	}
	return nil
}
