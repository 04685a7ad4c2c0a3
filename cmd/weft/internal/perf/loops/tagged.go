package loops

import (
	"context"

	"github.com/weftcomm/weft"
)

// tagged runs the tests of tagged messages.
type tagged struct{ *worker }

func openTagged(w *worker) loop {
	w.match = weft.Match{Tag: tagData}
	if w.Wildcard {
		w.match.Ignore = weft.AllBits
	} else if !w.Spec.PingPong {
		w.match.Ignore = tagEnd
	}
	if w.ProbeFirst || w.Poll {
		return stepwise{tagged{w}}
	}
	return tagged{w}
}

func (w tagged) protocol() string {
	name := w.sizedProtocol()
	if name == "eager" && w.ep.Stats().Throttled > 0 {
		return "eager, throttled"
	}
	return name
}

func (w tagged) send(ctx context.Context, buf *buffer) error {
	if err := w.fill(buf); err != nil {
		return err
	}
	if w.Spec.Sync {
		return w.ep.SendSync(ctx, tagData, buf.Buffer)
	}
	return w.ep.Send(ctx, tagData, buf.Buffer)
}

func (w tagged) round(ctx context.Context, m *meter) error {
	if w.Spec.PingPong {
		return w.ping(ctx, m)
	}
	if err := w.stream(ctx, m); err != nil {
		return err
	}
	return w.confirm(ctx, m.iterations)
}

// ping reads the clock while its message is on the way, where that adds no
// time. So a sample runs from one send to the next.
func (w tagged) ping(ctx context.Context, m *meter) error {
	out, in := w.bufs[0], w.bufs[1]
	for m.more() {
		if err := w.send(ctx, out); err != nil {
			return err
		}
		m.lap()
		st, err := w.ep.RecvMatch(ctx, w.match, in.Buffer)
		if err == nil {
			err = w.check(st.Len, in)
		}
		if err != nil {
			return err
		}
		m.iterations++
	}
	return nil
}

func (w tagged) pong(ctx context.Context) error {
	out, in := w.bufs[0], w.bufs[1]
	for {
		st, err := w.ep.RecvMatch(ctx, w.match, in.Buffer)
		if err == nil {
			err = w.check(st.Len, in)
		}
		if err == nil {
			err = w.send(ctx, out)
		}
		if err != nil {
			return err
		}
	}
}

// stream keeps a window of sends outstanding. If it fails, the meter counts only those that had
// completed. It is runWindow written out for tagged sends, which saves a call for each message in the
// loop that measures the message rate.
func (w tagged) stream(ctx context.Context, m *meter) error {
	start := w.ep.StartSend
	if w.Spec.Sync {
		start = w.ep.StartSendSync
	}
	window, stride := int64(w.Window), w.stride
	for slot, toSample := 0, stride; m.more(); {
		r, buf := &w.requests[slot], w.bufs[slot]
		if m.iterations >= window {
			if _, err := r.Wait(ctx); err != nil {
				m.iterations -= window
				return err
			}
		}
		if err := w.fill(buf); err != nil {
			return err
		}
		if err := start(r, tagData, buf.Buffer); err != nil {
			return err
		}
		m.iterations++
		slot++
		if slot == w.Window {
			slot = 0
		}
		toSample--
		if toSample == 0 {
			toSample = stride
			m.sample()
		}
	}
	for i := max(m.iterations-window, 0); i < m.iterations; i++ {
		if _, err := w.requests[i%window].Wait(ctx); err != nil {
			m.iterations = i
			return err
		}
	}
	return nil
}

// sink keeps a window of receives posted.
func (w tagged) sink(ctx context.Context) error {
	for i := range w.requests {
		if err := w.ep.StartRecv(&w.requests[i], w.match, w.bufs[i].Buffer); err != nil {
			return err
		}
	}
	for slot, count := 0, int64(0); ; {
		r, buf := &w.requests[slot], w.bufs[slot]
		st, err := r.Wait(ctx)
		switch {
		case err != nil:
		case st.Tag == tagEnd:
			err = w.sendCount(ctx, tagAck, count)
			count = 0
		default:
			err = w.check(st.Len, buf)
			count++
		}
		if err == nil {
			err = w.ep.StartRecv(r, w.match, buf.Buffer)
		}
		if err != nil {
			return err
		}
		slot++
		if slot == w.Window {
			slot = 0
		}
	}
}

func (w tagged) serve(ctx context.Context) error {
	if w.Spec.PingPong {
		return w.pong(ctx)
	}
	return w.sink(ctx)
}
