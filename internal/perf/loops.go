package perf

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/weftcomm/weft"
)

// Tags on a data endpoint. The server takes the first two with one receive, so
// the client alone decides when a round ends.
const (
	tagData weft.Tag = iota
	tagEnd           // the client's round is over
	tagAck           // the server's count of messages in it
	tagHello
)

var dataOrEnd = weft.Match{Tag: tagData, Ignore: tagEnd}

// lane is one thread's side of a case.
type lane struct {
	plan
	ep       *weft.Endpoint
	bufs     [][]byte
	requests []weft.Request
	out, in  pattern
}

func newLane(p plan, ep *weft.Endpoint, thread int, client bool) *lane {
	l := &lane{
		plan: p, ep: ep, requests: make([]weft.Request, p.Window),
		out: newPattern(thread, client), in: newPattern(thread, !client),
	}
	// Writing the buffers now keeps page faults, and the kernel's shared page
	// of zeros, out of the measurement.
	var filler pattern
	for range p.buffers() {
		buf := make([]byte, p.Size)
		filler.fill(buf)
		l.bufs = append(l.bufs, buf)
	}
	// A window that shares a buffer lists it once for each request.
	for len(l.bufs) < p.Window {
		l.bufs = append(l.bufs, l.bufs[0])
	}
	return l
}

func (l *lane) send(ctx context.Context, buf []byte) error {
	if l.Verify {
		l.out.fill(buf)
	}
	if l.test.sync {
		return l.ep.SendSync(ctx, tagData, weft.Bytes(buf))
	}
	return l.ep.Send(ctx, tagData, weft.Bytes(buf))
}

func (l *lane) check(st weft.Status, buf []byte) error {
	if st.Len != len(buf) {
		return fmt.Errorf("a message of %d bytes arrived, not %d", st.Len, len(buf))
	}
	if l.Verify {
		return l.in.check(buf)
	}
	return nil
}

// round runs the client's side until the meter ends it.
func (l *lane) round(ctx context.Context, m *meter) error {
	if l.test.pingPong {
		err := l.ping(ctx, m)
		m.end(err == nil)
		return err
	}
	err := l.stream(ctx, m)
	if err == nil {
		err = l.confirm(ctx, m.iterations)
	}
	m.end(err == nil)
	return err
}

// ping reads the clock while its message is on the way, where that adds no
// time. So a sample runs from one send to the next.
func (l *lane) ping(ctx context.Context, m *meter) error {
	out, in := l.bufs[0], l.bufs[1]
	for m.more() {
		if err := l.send(ctx, out); err != nil {
			return err
		}
		if m.iterations > 0 {
			m.sample()
		} else {
			m.mark()
		}
		st, err := l.ep.Recv(ctx, tagData, weft.Bytes(in))
		if err == nil {
			err = l.check(st, in)
		}
		if err != nil {
			return err
		}
		m.iterations++
	}
	return nil
}

func (l *lane) pong(ctx context.Context) error {
	out, in := l.bufs[0], l.bufs[1]
	for {
		st, err := l.ep.Recv(ctx, tagData, weft.Bytes(in))
		if err == nil {
			err = l.check(st, in)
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
func (l *lane) stream(ctx context.Context, m *meter) error {
	start := l.ep.StartSend
	if l.test.sync {
		start = l.ep.StartSendSync
	}
	window, stride := int64(l.Window), l.stride()
	for slot, toSample := 0, stride; m.more(); {
		r, buf := &l.requests[slot], l.bufs[slot]
		if m.iterations >= window {
			if _, err := r.Wait(ctx); err != nil {
				m.iterations -= window
				return err
			}
		}
		if l.Verify {
			l.out.fill(buf)
		}
		if err := start(r, tagData, weft.Bytes(buf)); err != nil {
			return err
		}
		m.iterations++
		if slot++; slot == l.Window {
			slot = 0
		}
		if toSample--; toSample == 0 {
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

// confirm returns when the server has every message of the round.
func (l *lane) confirm(ctx context.Context, sent int64) error {
	if err := l.ep.Send(ctx, tagEnd, weft.Buffer{}); err != nil {
		return err
	}
	count := make([]byte, 8)
	if _, err := l.ep.Recv(ctx, tagAck, weft.Bytes(count)); err != nil {
		return err
	}
	if got := int64(binary.LittleEndian.Uint64(count)); got != sent {
		return fmt.Errorf("%d messages were sent and %d received", sent, got)
	}
	return nil
}

// sink keeps a window of receives posted.
func (l *lane) sink(ctx context.Context) error {
	for i := range l.requests {
		if err := l.ep.StartRecv(&l.requests[i], dataOrEnd, weft.Bytes(l.bufs[i])); err != nil {
			return err
		}
	}
	for slot, count := 0, uint64(0); ; {
		r, buf := &l.requests[slot], l.bufs[slot]
		st, err := r.Wait(ctx)
		switch {
		case err != nil:
		case st.Tag == tagEnd:
			err = l.ep.Send(ctx, tagAck, weft.Bytes(binary.LittleEndian.AppendUint64(nil, count)))
			count = 0
		default:
			err = l.check(st, buf)
			count++
		}
		if err == nil {
			err = l.ep.StartRecv(r, dataOrEnd, weft.Bytes(buf))
		}
		if err != nil {
			return err
		}
		if slot++; slot == l.Window {
			slot = 0
		}
	}
}

// serve runs the server's side until the endpoint ends.
func (l *lane) serve(ctx context.Context) error {
	if l.test.pingPong {
		return l.pong(ctx)
	}
	return l.sink(ctx)
}
