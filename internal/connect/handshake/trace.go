package handshake

import (
	"context"
	"net"
)

// Trace is called for each caller that is turned away. The error's text is safe to print.
type Trace func(from net.Addr, why error)

type traceKey struct{}

// WithTrace returns a context with which Listener.Accept calls t while it waits. It is
// how this module's own servers learn of refusals.
func WithTrace(ctx context.Context, t Trace) context.Context {
	return context.WithValue(ctx, traceKey{}, t)
}

// TraceOf returns the context's Trace, or nil.
func TraceOf(ctx context.Context) Trace {
	t, _ := ctx.Value(traceKey{}).(Trace)
	return t
}
