package perf

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"sync"

	"github.com/weftcomm/weft"
)

const handlerID = 0

// active is what the tests of active messages share.
type active struct {
	*lane
	outcome chan error // from a handler
	inPlace bool       // a payload that has arrived with its header is not fetched
	headers [][]byte   // for each slot

	// Headers have patterns of their own, since a payload may be checked much later.
	headerOut, headerIn pattern
}

func newActive(l *lane) active {
	a := active{
		lane: l, outcome: make(chan error, 1), headers: make([][]byte, l.Window),
		headerOut: newPattern(MaxThreads+l.thread, l.client), headerIn: newPattern(MaxThreads+l.thread, !l.client),
	}
	a.inPlace = !l.recv.onDevice() && !l.CopyPayload && l.Header+l.Size <= l.ep.Path().EagerLimit
	for slot := 0; l.Header > 0 && slot < l.Window; slot++ {
		a.headers[slot] = a.headers[0]
		if slot == 0 || l.Verify {
			a.headers[slot] = touched(make([]byte, l.Header))
		}
	}
	return a
}

// fillSlot makes a slot's header and payload the next message, to be verified.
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

// checkPayload is check for a message that is used where it has arrived.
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
	meter *meter // the client's, during a round
}

func openActivePong(_ context.Context, l *lane) (loop, error) {
	p := &activePong{active: newActive(l)}
	return p, l.node.Handle(handlerID, p.handle)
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
	defer context.AfterFunc(ctx, p.ep.Abort)() // a handler's context outlasts the round's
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

// activeStream is a stream to a handler, which keeps a window of large payloads
// on their way. A call to the same handler ends a round.
type activeStream struct {
	active
	arrived, checked int64
}

func openActiveStream(_ context.Context, l *lane) (loop, error) {
	s := &activeStream{active: newActive(l)}
	if l.client {
		return s, nil
	}
	var failed error
	return s, l.node.Handle(handlerID, func(ctx context.Context, m weft.Message) {
		if failed == nil { // or else the round must not be confirmed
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
		if err := s.settle(ctx, s.arrived); err != nil {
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
	if err := s.settle(ctx, s.arrived-window); err != nil {
		return err
	}
	slot := (s.arrived - 1) % window
	return m.StartFetch(&s.requests[slot], s.bufs[slot].Buffer)
}

// settle waits for the payloads of the first count messages, and checks them.
func (s *activeStream) settle(ctx context.Context, count int64) error {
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
	err := s.flow(ctx, m, math.MaxInt64, func(ctx context.Context, r *weft.Request, slot int) error {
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
