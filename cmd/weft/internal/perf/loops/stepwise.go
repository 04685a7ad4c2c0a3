package loops

import (
	"context"
	"math"
	"runtime"

	"github.com/weftcomm/weft"
)

// stepwise runs the tests of tagged messages that have ProbeFirst or Poll. It has loops of its own so
// that those options add no cost to the loops of tagged.
type stepwise struct{ tagged }

// pollsPerYield is how often a polling worker yields and checks its context. Without yielding, it
// could keep the only P from the other workers.
const pollsPerYield = 64

// spin returns when done reports true or ctx ends, or at once without Poll.
func (w stepwise) spin(ctx context.Context, done func() bool) {
	for polls := 1; w.Poll && !done(); polls++ {
		if polls%pollsPerYield == 0 {
			runtime.Gosched()
			if ctx.Err() != nil {
				return
			}
		}
	}
}

func (w stepwise) await(ctx context.Context, r *weft.Request) (weft.Status, error) {
	w.spin(ctx, r.Done)
	return r.Wait(ctx)
}

// startRecv posts a receive. With ProbeFirst it first waits for the message, and returns its tag.
func (w stepwise) startRecv(ctx context.Context, r *weft.Request, buf *buffer) (_ weft.Tag, err error) {
	var st weft.Status
	if w.ProbeFirst {
		found := false
		w.spin(ctx, func() bool {
			st, found, err = w.ep.TryProbe(w.match)
			return found || err != nil
		})
		if !found && err == nil {
			st, err = w.ep.Probe(ctx, w.match)
		}
	}
	if err != nil {
		return 0, err
	}
	return st.Tag, w.ep.StartRecv(r, w.match, buf.Buffer)
}

func (w stepwise) startSend(r *weft.Request, buf *buffer) error {
	if err := w.fill(buf); err != nil {
		return err
	}
	if w.Spec.Sync {
		return w.ep.StartSendSync(r, tagData, buf.Buffer)
	}
	return w.ep.StartSend(r, tagData, buf.Buffer)
}

// send and receive each move one message, with nothing else outstanding.
func (w stepwise) send(ctx context.Context) error {
	err := w.startSend(&w.requests[0], w.bufs[0])
	if err == nil {
		_, err = w.await(ctx, &w.requests[0])
	}
	return err
}

func (w stepwise) receive(ctx context.Context) error {
	r, in := &w.requests[0], w.bufs[len(w.bufs)-1]
	if _, err := w.startRecv(ctx, r, in); err != nil {
		return err
	}
	st, err := w.await(ctx, r)
	if err != nil {
		return err
	}
	return w.check(st.Len, in)
}

func (w stepwise) round(ctx context.Context, m *meter) error {
	if w.Spec.PingPong {
		return pingLoop(ctx, m, w.send, w.receive)
	}
	err := w.runWindow(ctx, m, math.MaxInt64, func(ctx context.Context, r *weft.Request, slot int) error {
		if r == nil {
			return w.send(ctx)
		}
		err := w.startSend(r, w.bufs[slot])
		if err == nil && m.iterations+1 >= int64(w.Window) {
			w.spin(ctx, w.requests[(slot+1)%w.Window].Done) // runWindow waits for this request next.
		}
		return err
	})
	if err != nil {
		return err
	}
	return w.confirm(ctx, m.iterations)
}

func (w stepwise) serve(ctx context.Context) error {
	if w.Spec.PingPong {
		return pongLoop(ctx, w.receive, w.send)
	}
	var posted, taken, count int64
	// The client sends nothing after tagEnd until it has the answer, so a probe then would wait for
	// ever.
	for window, ending := int64(w.Window), false; ; taken++ {
		for ; posted-taken < window && !ending; posted++ {
			tag, err := w.startRecv(ctx, &w.requests[posted%window], w.bufs[posted%window])
			ending = tag == tagEnd
			if err != nil {
				return err
			}
		}
		st, err := w.await(ctx, &w.requests[taken%window])
		if err == nil && st.Tag == tagEnd {
			err, count, ending = w.sendCount(ctx, tagAck, count), 0, false
		} else if err == nil {
			err, count = w.check(st.Len, w.bufs[taken%window]), count+1
		}
		if err != nil {
			return err
		}
	}
}

// pingLoop is the client's side of a ping-pong, and pongLoop is the server's.
func pingLoop(ctx context.Context, m *meter, send, receive func(context.Context) error) error {
	for ; m.more(); m.iterations++ {
		if err := send(ctx); err != nil {
			return err
		}
		m.lap()
		if err := receive(ctx); err != nil {
			return err
		}
	}
	return nil
}

func pongLoop(ctx context.Context, receive, send func(context.Context) error) error {
	for {
		if err := receive(ctx); err != nil {
			return err
		}
		if err := send(ctx); err != nil {
			return err
		}
	}
}
