package gpu

import (
	"context"
	"errors"
	"os"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestStreamsDeadlineIsATimeoutAndKeepsItsCause(t *testing.T) {
	rig.OnStreams(t, []string{"own"}, func(r *rig.Streams) {
		a, _ := r.Pair()
		s, cause := r.Stream(), errors.New("the step is late")
		receive := cuda.Recv(a, weft.Match{Tag: 1}, r.Block("device", 8).Buffer, nil)
		ctx, cancel := context.WithTimeoutCause(r.Ctx, 5*rig.Moment, cause)
		defer cancel()
		r.OK(s.Enqueue(ctx, receive))
		for _, err := range []error{s.Sync(r.Ctx), s.Sync(ctx), s.Enqueue(ctx, receive)} {
			r.Is(err, context.DeadlineExceeded)
			r.Is(err, cause)
			if !os.IsTimeout(err) {
				r.Errorf("%q is no timeout", err)
			}
		}
	})
}
