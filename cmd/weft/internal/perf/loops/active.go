package loops

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"sync"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
)

const handlerID = 0

// active is the state that the tests of active messages share.
type active struct {
	*worker
	outcome chan error // A handler reports here that the round has ended, or why it failed.
	inPlace bool       // The handler reads an eager payload where it arrived, and does not fetch it.
	headers [][]byte   // Each slot of the window has a header.

	// Headers have patterns of their own, since a payload may be checked much later.
	headerOut, headerIn pattern
}

func newActive(w *worker) active {
	a := active{
		worker: w, outcome: make(chan error, 1), headers: make([][]byte, w.Window),
		headerOut: newPattern(perf.MaxThreads+w.thread, w.client), headerIn: newPattern(perf.MaxThreads+w.thread, !w.client),
	}
	a.inPlace = !w.Recv.OnDevice() && !w.CopyPayload && w.Header+w.Size <= w.ep.Path().EagerLimit
	for slot := 0; w.Header > 0 && slot < w.Window; slot++ {
		a.headers[slot] = a.headers[0]
		if slot == 0 || w.Verify {
			a.headers[slot] = touched(make([]byte, w.Header))
		}
	}
	return a
}

// fillSlot writes the next message's pattern to a slot's header and payload.
func (a *active) fillSlot(slot int) error {
	a.headerOut.fill(a.headers[slot])
	return a.fill(a.bufs[slot])
}

func (a *active) checkHeader(header []byte) error {
	if len(header) != a.Header {
		return fmt.Errorf("a header of %d bytes arrived, not %d", len(header), a.Header)
	}
	if err := a.headerIn.check(header); err != nil {
		return fmt.Errorf("in a header: %w", err)
	}
	return nil
}

func (a *active) protocol() string { return a.sizedProtocol() }

// checkPayload verifies a payload that is read where it arrived.
func (a *active) checkPayload(payload []byte) error {
	if len(payload) == a.Size && !a.Verify {
		return nil
	}
	return a.checkRange(a.Size, &buffer{host: payload}, 0, len(payload))
}

func (a *active) report(err error) {
	select {
	case a.outcome <- err:
	default:
	}
}

func (a *active) serve(ctx context.Context) error {
	select {
	case err := <-a.outcome:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// activePong is a ping-pong between two handlers.
type activePong struct {
	active

	mu    sync.Mutex
	meter *meter // The client sets this for the length of a round.
}

func openActivePong(w *worker) (loop, error) {
	p := &activePong{active: newActive(w)}
	return p, w.node.Handle(handlerID, p.handle)
}

func (p *activePong) send(ctx context.Context) error {
	if p.Verify {
		if err := p.fillSlot(0); err != nil {
			return err
		}
	}
	return p.ep.SendActive(ctx, handlerID, p.headers[0], p.bufs[0].Buffer)
}

func (p *activePong) handle(ctx context.Context, m weft.Message) {
	var err error
	if p.inPlace {
		err = p.checkPayload(m.Payload())
	} else if err = m.Fetch(ctx, p.bufs[1].Buffer); err == nil {
		err = p.check(m.Len(), p.bufs[1])
	}
	if err == nil && p.Verify {
		err = p.checkHeader(m.Header())
	}
	if err == nil && p.client {
		err = p.ping(ctx, 1)
	} else if err == nil {
		err = p.send(ctx)
	}
	if err != nil {
		p.report(err)
	}
}

// ping counts the replies that have come, and sends the next message if there is one.
func (p *activePong) ping(ctx context.Context, replies int64) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	m := p.meter
	if m == nil {
		return nil
	}
	m.iterations += replies
	if !m.more() {
		p.report(nil)
		return nil
	}
	err := p.send(ctx)
	m.lap()
	return err
}

func (p *activePong) round(ctx context.Context, m *meter) error {
	defer context.AfterFunc(ctx, p.ep.Abort)() // A handler's context does not end with the round's.
	p.use(m)
	defer p.use(nil)
	if err := p.ping(ctx, 0); err != nil {
		return err
	}
	return p.serve(ctx)
}

func (p *activePong) use(m *meter) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.meter = m
}

// activeStream sends a stream of messages to a handler, which keeps a window of fetches outstanding
// for large payloads. A call to the same handler ends a round.
type activeStream struct {
	active
	arrived, checked int64
}

func openActiveStream(w *worker) (loop, error) {
	s := &activeStream{active: newActive(w)}
	if w.client {
		return s, nil
	}
	var failed error
	return s, w.node.Handle(handlerID, func(ctx context.Context, m weft.Message) {
		if failed == nil { // After a failure, the round must not be confirmed.
			failed = s.take(ctx, m)
			if failed != nil {
				s.report(failed)
			}
		}
	})
}

func (s *activeStream) take(ctx context.Context, m weft.Message) error {
	window := int64(s.Window)
	if m.IsCall() {
		if err := s.awaitFetches(ctx, s.arrived); err != nil {
			return err
		}
		count := binary.LittleEndian.AppendUint64(nil, uint64(s.arrived))
		s.arrived, s.checked = 0, 0
		return m.Reply(ctx, weft.Bytes(count))
	}
	if s.Verify {
		if err := s.checkHeader(m.Header()); err != nil {
			return err
		}
	}
	s.arrived++
	if s.inPlace {
		s.checked++
		return s.checkPayload(m.Payload())
	}
	if err := s.awaitFetches(ctx, s.arrived-window); err != nil {
		return err
	}
	slot := (s.arrived - 1) % window
	return m.StartFetch(&s.requests[slot], s.bufs[slot].Buffer)
}

// awaitFetches waits for the payloads of the first count messages, and checks them.
func (s *activeStream) awaitFetches(ctx context.Context, count int64) error {
	for ; s.checked < count; s.checked++ {
		slot := s.checked % int64(s.Window)
		st, err := s.requests[slot].Wait(ctx)
		if err == nil {
			err = s.check(st.Len, s.bufs[slot])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *activeStream) round(ctx context.Context, m *meter) error {
	err := s.runWindow(ctx, m, math.MaxInt64, func(ctx context.Context, r *weft.Request, slot int) error {
		if s.Verify {
			if err := s.fillSlot(slot); err != nil {
				return err
			}
		}
		if r == nil {
			return s.ep.SendActive(ctx, handlerID, s.headers[slot], s.bufs[slot].Buffer)
		}
		return s.ep.StartSendActive(r, handlerID, s.headers[slot], s.bufs[slot].Buffer)
	})
	if err != nil {
		return err
	}
	count := make([]byte, 8)
	if _, err := s.ep.Call(ctx, handlerID, nil, weft.Buffer{}, weft.Bytes(count)); err != nil {
		return err
	}
	return sameCount(m.iterations, int64(binary.LittleEndian.Uint64(count)))
}
