package perf

import (
	"context"

	"github.com/weftcomm/weft"
)

// tagged runs the tests of tagged messages.
type tagged struct{ *lane }

func openTagged(_ context.Context, l *lane) (loop, error) {
	l.match = (weft.Match{Tag: tagData})
	if l.Wildcard {
		l.match.Ignore = weft.AllBits
	} else if !l.test.pingPong {
		l.match.Ignore = tagEnd
	}
	if l.ProbeFirst || l.Poll {
		return stepwise{tagged{l}}, nil
	}
	return tagged{l}, nil
}

func (l tagged) protocol() string {
	name := l.sizedProtocol()
	if name == "eager" && l.ep.Stats().Throttled > 0 {
		return "eager, throttled"
	}
	return name
}

func (l tagged) send(ctx context.Context, buf *buffer) error {
	if err := l.fill(buf); err != nil {
		return err
	}
	if l.test.sync {
		return l.ep.SendSync(ctx, tagData, buf.Buffer)
	}
	return l.ep.Send(ctx, tagData, buf.Buffer)
}

func (l tagged) round(ctx context.Context, m *meter) error {
	if l.test.pingPong {
		return l.ping(ctx, m)
	}
	if err := l.stream(ctx, m); err != nil {
		return err
	}
	return l.confirm(ctx, m.iterations)
}

// ping reads the clock while its message is on the way, where that adds no
// time. So a sample runs from one send to the next.
func (l tagged) ping(ctx context.Context, m *meter) error {
	out, in := l.bufs[0], l.bufs[1]
	for m.more() {
		if err := l.send(ctx, out); err != nil {
			return err
		}
		m.lap()
		st, err := l.ep.RecvMatch(ctx, l.match, in.Buffer)
		if err == nil {
			err = l.check(st.Len, in)
		}
		if err != nil {
			return err
		}
		m.iterations++
	}
	return nil
}

func (l tagged) pong(ctx context.Context) error {
	out, in := l.bufs[0], l.bufs[1]
	for {
		st, err := l.ep.RecvMatch(ctx, l.match, in.Buffer)
		if err == nil {
			err = l.check(st.Len, in)
		}
		if err == nil {
			err = l.send(ctx, out)
		}
		if err != nil {
			return err
		}
	}
}

// stream keeps a window of sends outstanding. If it fails, the meter counts
// only those that had completed.
func (l tagged) stream(ctx context.Context, m *meter) error {
	start := l.ep.StartSend
	if l.test.sync {
		start = l.ep.StartSendSync
	}
	window, stride := int64(l.Window), l.stride
	for slot, toSample := 0, stride; m.more(); {
		r, buf := &l.requests[slot], l.bufs[slot]
		if m.iterations >= window {
			if _, err := r.Wait(ctx); err != nil {
				m.iterations -= window
				return err
			}
		}
		if err := l.fill(buf); err != nil {
			return err
		}
		if err := start(r, tagData, buf.Buffer); err != nil {
			return err
		}
		m.iterations++
		slot++
		if slot == l.Window {
			slot = 0
		}
		toSample--
		if toSample == 0 {
			toSample = stride
			m.sample()
		}
	}
	for i := max(m.iterations-window, 0); i < m.iterations; i++ {
		if _, err := l.requests[i%window].Wait(ctx); err != nil {
			m.iterations = i
			return err
		}
	}
	return nil
}

// sink keeps a window of receives posted.
func (l tagged) sink(ctx context.Context) error {
	for i := range l.requests {
		if err := l.ep.StartRecv(&l.requests[i], l.match, l.bufs[i].Buffer); err != nil {
			return err
		}
	}
	for slot, count := 0, int64(0); ; {
		r, buf := &l.requests[slot], l.bufs[slot]
		st, err := r.Wait(ctx)
		switch {
		case err != nil:
		case st.Tag == tagEnd:
			err = l.sendCount(ctx, tagAck, count)
			count = 0
		default:
			err = l.check(st.Len, buf)
			count++
		}
		if err == nil {
			err = l.ep.StartRecv(r, l.match, buf.Buffer)
		}
		if err != nil {
			return err
		}
		slot++
		if slot == l.Window {
			slot = 0
		}
	}
}

func (l tagged) serve(ctx context.Context) error {
	if l.test.pingPong {
		return l.pong(ctx)
	}
	return l.sink(ctx)
}
