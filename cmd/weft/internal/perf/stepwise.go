package perf

import (
	"context"
	"math"
	"runtime"

	"github.com/weftcomm/weft"
)

// stepwise runs the tests of tagged messages with ProbeFirst or Poll. It has
// loops of its own so that tagged's pay nothing for those.
type stepwise struct{ tagged }

// pollsPerYield keeps a poller from holding the only P against the other threads,
// and is how often it looks at its context.
const pollsPerYield = 64

// spin returns when done reports true or ctx ends, or at once without Poll.
func (l stepwise) spin(ctx context.Context, done func() bool) {
	for polls := 1; l.Poll && !done(); polls++ {
		if polls%pollsPerYield == 0 {
			runtime.Gosched()
			if ctx.Err() != nil {
				return
			}
		}
	}
}

func (l stepwise) await(ctx context.Context, r *weft.Request) (weft.Status, error) {
	l.spin(ctx, r.Done)
	return r.Wait(ctx)
}

// startRecv posts a receive. With ProbeFirst it returns the tag of the message for it.
func (l stepwise) startRecv(ctx context.Context, r *weft.Request, buf *buffer) (_ weft.Tag, err error) {
	var st weft.Status
	if l.ProbeFirst {
		found := false
		l.spin(ctx, func() bool {
			st, found, err = l.ep.TryProbe(l.match)
			return found || err != nil
		})
		if !found && err == nil {
			st, err = l.ep.Probe(ctx, l.match)
		}
	}
	if err != nil {
		return 0, err
	}
	return st.Tag, l.ep.StartRecv(r, l.match, buf.Buffer)
}

func (l stepwise) startSend(r *weft.Request, buf *buffer) error {
	if err := l.fill(buf); err != nil {
		return err
	}
	if l.test.sync {
		return l.ep.StartSendSync(r, tagData, buf.Buffer)
	}
	return l.ep.StartSend(r, tagData, buf.Buffer)
}

// send and receive each do one message, with nothing else outstanding.
func (l stepwise) send(ctx context.Context) error {
	err := l.startSend(&l.requests[0], l.bufs[0])
	if err == nil {
		_, err = l.await(ctx, &l.requests[0])
	}
	return err
}

func (l stepwise) receive(ctx context.Context) error {
	r, in := &l.requests[0], l.bufs[len(l.bufs)-1]
	if _, err := l.startRecv(ctx, r, in); err != nil {
		return err
	}
	st, err := l.await(ctx, r)
	if err != nil {
		return err
	}
	return l.check(st.Len, in)
}

func (l stepwise) round(ctx context.Context, m *meter) error {
	if l.test.pingPong {
		return bounce(ctx, m, l.send, l.receive)
	}
	err := l.flow(ctx, m, math.MaxInt64, func(ctx context.Context, r *weft.Request, slot int) error {
		if r == nil {
			return l.send(ctx)
		}
		err := l.startSend(r, l.bufs[slot])
		if err == nil && m.iterations+1 >= int64(l.Window) {
			l.spin(ctx, l.requests[(slot+1)%l.Window].Done) // which flow waits for next
		}
		return err
	})
	if err != nil {
		return err
	}
	return l.confirm(ctx, m.iterations)
}

func (l stepwise) serve(ctx context.Context) error {
	if l.test.pingPong {
		return echo(ctx, l.receive, l.send)
	}
	var posted, taken, count int64
	// Nothing follows the end of a round until that is answered, so no probe may wait then.
	for window, ending := int64(l.Window), false; ; taken++ {
		for ; posted-taken < window && !ending; posted++ {
			tag, err := l.startRecv(ctx, &l.requests[posted%window], l.bufs[posted%window])
			ending = tag == tagEnd
			if err != nil {
				return err
			}
		}
		st, err := l.await(ctx, &l.requests[taken%window])
		if err == nil && st.Tag == tagEnd {
			err, count, ending = l.sendCount(ctx, tagAck, count), 0, false
		} else if err == nil {
			err, count = l.check(st.Len, l.bufs[taken%window]), count+1
		}
		if err != nil {
			return err
		}
	}
}

// bounce is the client's side of a ping-pong, and echo is the server's.
func bounce(ctx context.Context, m *meter, send, receive func(context.Context) error) error {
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

func echo(ctx context.Context, receive, send func(context.Context) error) error {
	for {
		if err := receive(ctx); err != nil {
			return err
		}
		if err := send(ctx); err != nil {
			return err
		}
	}
}
