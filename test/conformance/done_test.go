package conformance

import (
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// requireDone waits for Done with no other call of Weft's, and requires an Err that matches only want.
func requireDone(r *rig.Rig, ep *weft.Endpoint, want error) {
	r.Helper()
	select {
	case <-ep.Done():
	case <-r.Ctx.Done():
		r.Fatal("Done was never closed")
	}
	err := ep.Err()
	r.Is(err, want, ep.String())
	for _, other := range []error{net.ErrClosed, io.EOF, weft.ErrPeerLost} {
		if errors.Is(err, other) && !errors.Is(want, other) {
			r.Fatalf("%q also matches %q", err, other)
		}
	}
}

func TestDoneAndErrTellHowAnIdleEndpointEnded(t *testing.T) {
	endings := []struct {
		end          func(*weft.Node, *weft.Endpoint) error
		ours, theirs error
	}{
		{func(_ *weft.Node, ep *weft.Endpoint) error { return ep.Close() }, net.ErrClosed, io.EOF},
		{func(n *weft.Node, _ *weft.Endpoint) error { return n.Close() }, net.ErrClosed, io.EOF},
		{func(_ *weft.Node, ep *weft.Endpoint) error { ep.Abort(); return nil }, net.ErrClosed, weft.ErrPeerLost},
	}
	rig.OnEveryPath(t, func(r *rig.Rig) {
		for _, e := range endings {
			x, _, a, b := r.Nodes(weft.Config{})
			r.Send(a, 1, 1, 8)
			r.OK(a.Flush(r.Ctx))
			select {
			case <-b.Done():
				r.Fatal("Done is closed on a live endpoint")
			case <-time.After(rig.Moment):
			}
			r.OK(b.Err())

			r.OK(e.end(x, a))
			requireDone(r, a, e.ours)
			requireDone(r, b, e.theirs)
			r.Recv(b, 1, 1, 8)

			first := b.Err()
			b.SetName("renamed")
			b.Abort()
			if later := b.Err(); later != first { //nolint:errorlint // It is promised to be the same error.
				r.Fatalf("Err changed from %q to %q", first, later)
			}
		}
	})
}
