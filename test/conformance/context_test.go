package conformance

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// endlessWaits returns calls that end only by their contexts.
func endlessWaits(r *rig.Rig) map[string]func(context.Context) error {
	x, y, a, _ := r.Nodes(weft.Config{})
	r.OK(y.Handle(1, func(context.Context, weft.Message) {}))
	pending := r.StartRecv(a, weft.Match{Tag: 9}, 1)
	none := weft.Buffer{}
	return map[string]func(context.Context) error{
		"Recv":      func(ctx context.Context) error { _, err := a.Recv(ctx, 1, none); return err },
		"Node.Recv": func(ctx context.Context) error { _, err := x.Recv(ctx, weft.Match{Tag: 1}, none); return err },
		"Probe":     func(ctx context.Context) error { _, err := a.Probe(ctx, weft.Match{Tag: 1}); return err },
		"SendSync":  func(ctx context.Context) error { return a.SendSync(ctx, 1, none) },
		"Call":      func(ctx context.Context) error { _, err := a.Call(ctx, 1, nil, none, none); return err },
		"Wait":      func(ctx context.Context) error { _, err := pending.Wait(ctx); return err },
		"WaitAny":   func(ctx context.Context) error { _, err := weft.WaitAny(ctx, &pending.Request); return err },
	}
}

func TestDeadlineIsATimeoutAndKeepsItsCause(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		cause := errors.New("the batch is late")
		for name, wait := range endlessWaits(r) {
			for _, limit := range []time.Duration{0, 2 * time.Millisecond} {
				ctx, cancel := context.WithTimeoutCause(r.Ctx, limit, cause)
				err := wait(ctx)
				cancel()
				r.Is(err, context.DeadlineExceeded)
				r.Is(err, cause, cause.Error())
				if timeout, ok := errors.AsType[net.Error](err); !ok || !timeout.Timeout() || !os.IsTimeout(err) {
					r.Errorf("%s after %v: %q is no timeout", name, limit, err)
				}
			}
		}
	})
}

func TestCauseLendsNoOutcomeToAnotherOperation(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		cause := fmt.Errorf("elsewhere: %w, %w", weft.ErrPeerLost, weft.ErrMayHaveTakenEffect)
		ctx, cancel := context.WithCancelCause(r.Ctx)
		cancel(cause)
		for name, wait := range endlessWaits(r) {
			err := wait(ctx)
			r.Is(err, context.Canceled)
			r.Is(err, cause)
			if errors.Is(err, weft.ErrPeerLost) || errors.Is(err, weft.ErrMayHaveTakenEffect) || os.IsTimeout(err) {
				r.Errorf("%s: %q matches the outcome of its cause", name, err)
			}
		}
	})
}

func TestCancelledReceiveDoesNotTakeOnAStreamsTimeout(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, _ := r.Pair()
		r.OK(a.Conn().SetReadDeadline(time.Now()))
		_, cause := a.Conn().Read(make([]byte, 1))
		ctx, cancel := context.WithCancelCause(r.Ctx)
		cancel(cause)
		if _, err := a.Recv(ctx, 1, weft.Buffer{}); !errors.Is(err, cause) || os.IsTimeout(err) {
			r.Errorf("the receive gave %v", err)
		}
	})
}

func TestCancelledCallDoesNotTakeOnAnotherCallsError(t *testing.T) {
	served(t, func(x *rig.Access) {
		notFound := &weft.CallError{Code: 1}
		x.OK(x.Owner.Serve(0, 0, func(context.Context, *weft.Incoming) error { return notFound }))
		first := ask(x.Ctx, x.A, 0)
		x.Is(first, notFound)
		ctx, cancel := context.WithCancelCause(x.Ctx)
		cancel(first)
		second := ask(ctx, x.A, 0)
		x.Is(second, first)
		if errors.Is(second, notFound) || errors.As(second, new(*weft.CallError)) {
			x.Errorf("%q passes for its handler's error", second)
		}
	})
}
