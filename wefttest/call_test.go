package wefttest_test

import (
	"bytes"
	"context"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/wefttest"
)

func TestCallReturnsTheReplyWhenTheHandlerHasReturned(t *testing.T) {
	inBubble(t, func(f *fixture) {
		for _, size := range []int{0, 100, rig.Large} {
			var header string
			reply, err := wefttest.CallOrdered(f.Ctx, func(ctx context.Context, m weft.Message) {
				echo(ctx, m)
				time.Sleep(time.Second)
				if ctx.Err() == nil {
					header = string(m.Header())
				}
			}, []byte("key"), rig.Payload(1, size))
			f.OK(err)
			if header != "key" || !bytes.Equal(reply.Payload, rig.Payload(1, size)) {
				f.Fatalf("the header was %q, and the reply has %d of %d bytes", header, reply.Len, size)
			}
		}
	})
}

func TestCallThatIsGivenUpEndsItsHandler(t *testing.T) {
	inBubble(t, func(f *fixture) {
		f.takes(time.Minute+time.Second, "the call", func() {
			_, err := wefttest.CallOrdered(f.within(time.Minute), func(ctx context.Context, _ weft.Message) {
				<-ctx.Done()
				time.Sleep(time.Second)
			}, nil, nil)
			f.Is(err, context.DeadlineExceeded)
		})
	})
}

func TestCallReportsWhatIsWrong(t *testing.T) {
	inBubble(t, func(f *fixture) {
		_, err := wefttest.CallOrdered(f.Ctx, nil, nil, nil)
		f.Is(err, nil, "the handler is nil")
		_, err = wefttest.CallOrdered(f.Ctx, echo, make([]byte, 5000), nil)
		f.Is(err, weft.ErrLimit, "header")
		_, err = wefttest.Call(f.Ctx, nil, nil, nil)
		f.Is(err, nil, "the handler is nil")
		notFound := &weft.CallError{Code: 3}
		_, err = wefttest.Call(f.Ctx, func(context.Context, *weft.Incoming) error { return notFound }, nil, nil)
		f.Is(err, notFound)
	})
}
