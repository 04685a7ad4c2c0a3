package perf

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
)

// Tags on a data endpoint. The server of a tagged test takes the first two with
// one receive, so the client alone decides when a round ends.
const (
	tagData weft.Tag = iota
	tagEnd           // the client's count of what it has sent
	tagAck           // the server's count of what it has
	tagHello
	tagKey
)

// loop is one side of a test.
type loop interface {
	// round runs the client's side until the meter ends it, and returns when the
	// server has everything.
	round(context.Context, *meter) error

	// serve runs the server's side until the endpoint or the context ends.
	serve(context.Context) error

	// protocol names how the data goes.
	protocol() string
}

// lane is one thread's side of a case.
type lane struct {
	plan
	node     *weft.Node
	ep       *weft.Endpoint
	client   bool
	loop     loop
	bufs     []*buffer // one for each request
	requests []weft.Request
	out, in  pattern
	thread   int
	partner  *lane      // the server's, if this goroutine runs that too
	match    weft.Match // for the receives of a tagged test

	// stride is how many iterations make one sample of time. A small operation
	// that waits for no peer takes less time than a reading of the clock.
	stride int64

	target *buffer      // this side's region, if it has one
	remote *weft.Remote // the other side's

	// These hold the signals. They are the same regions, unless those are on a GPU.
	words       *weft.Region
	remoteWords *weft.Remote

	// These are freed after the node has closed.
	regions []*weft.Region
	memory  []*cuda.Memory
	streams []*cuda.Stream
}

func (l *lane) free() {
	if l.partner != nil {
		defer l.partner.free()
	}
	// The case's outcome is known by now.
	for _, s := range slices.Backward(l.streams) {
		_ = s.Close()
	}
	for _, r := range l.regions {
		_ = r.Close()
	}
	for _, m := range l.memory {
		_ = m.Free()
	}
}

func newLane(p plan, node *weft.Node, ep *weft.Endpoint, thread int, client bool) *lane {
	return &lane{
		plan: p, node: node, ep: ep, client: client, requests: make([]weft.Request, p.Window),
		out: newPattern(thread, client), in: newPattern(thread, !client), thread: thread,
	}
}

// prepare runs on both sides at once.
func (l *lane) prepare(ctx context.Context) (err error) {
	if l.client || l.test.pingPong || !l.test.region {
		if err := l.makeBuffers(); err != nil {
			return err
		}
	}
	l.loop, err = l.test.open(ctx, l)
	if err != nil {
		return err
	}
	l.stride = 32
	if l.test.ordered {
		l.stride = orderedStride
	} else if l.test.pingPong || l.withGPU() || l.Size*l.Blocks > 4096 || l.test.fetches && l.remote != nil && !l.mapped() {
		l.stride = 1
	}
	return nil
}

func (l *lane) makeBuffers() error {
	for i := range l.buffers() {
		kind, vector := l.recv, l.RecvVector
		if l.test.pingPong && i == 0 || !l.test.pingPong && l.client {
			kind, vector = l.send, l.SendVector
		}
		if vector {
			l.bufs = append(l.bufs, l.newVector())
			continue
		}
		b, err := l.alloc(kind, l.span())
		if err != nil {
			return err
		}
		l.bufs = append(l.bufs, b)
	}
	// A window that shares a buffer lists it once for each request.
	for len(l.bufs) < l.Window {
		l.bufs = append(l.bufs, l.bufs[0])
	}
	return nil
}

// run is one round of the client's.
func (l *lane) run(ctx context.Context, m *meter) error {
	err := l.loop.round(ctx, m)
	m.end(err == nil)
	return err
}

// fill makes buf the next message, if that is to be verified.
func (l *lane) fill(buf *buffer) error {
	if !l.Verify {
		return nil
	}
	return l.fillRange(buf, 0, len(buf.host))
}

func (l *lane) fillRange(buf *buffer, from, to int) error {
	l.out.fill(buf.host[from:to])
	return buf.store(from, to)
}

// check holds a message of n bytes, in buf, against the next one expected.
func (l *lane) check(n int, buf *buffer) error {
	if n == len(buf.host) && !l.Verify {
		return nil
	}
	return l.checkRange(n, buf, 0, len(buf.host))
}

func (l *lane) checkRange(n int, buf *buffer, from, to int) error {
	if n != to-from {
		return fmt.Errorf("a message of %d bytes arrived, not %d", n, to-from)
	}
	if err := buf.load(from, to); err != nil {
		return err
	}
	return l.in.check(buf.host[from:to])
}

func (l *lane) sendCount(ctx context.Context, tag weft.Tag, n int64) error {
	return l.ep.Send(ctx, tag, weft.Bytes(binary.LittleEndian.AppendUint64(nil, uint64(n))))
}

func (l *lane) recvCount(ctx context.Context, tag weft.Tag) (int64, error) {
	count := make([]byte, 8)
	_, err := l.ep.Recv(ctx, tag, weft.Bytes(count))
	return int64(binary.LittleEndian.Uint64(count)), err
}

// confirm gives the server a count, and returns when it has agreed.
func (l *lane) confirm(ctx context.Context, sent int64) error {
	var err error
	if l.test.family == ofTags {
		err = l.ep.Send(ctx, tagEnd, weft.Buffer{}) // its receives may hold no more
	} else {
		err = l.sendCount(ctx, tagEnd, sent)
	}
	if err != nil {
		return err
	}
	got, err := l.recvCount(ctx, tagAck)
	if err == nil {
		err = sameCount(sent, got)
	}
	return err
}

func sameCount(sent, got int64) error {
	if got != sent {
		return fmt.Errorf("%d operations were made and %d arrived", sent, got)
	}
	return nil
}

// answer is the server's side of confirm. It replies with what agree returns.
func (l *lane) answer(ctx context.Context, agree func(count int64) (int64, error)) error {
	for {
		count, err := l.recvCount(ctx, tagEnd)
		if err == nil {
			count, err = agree(count)
		}
		if err == nil {
			err = l.sendCount(ctx, tagAck, count)
		}
		if err != nil {
			return err
		}
	}
}

// An operation is one iteration of a stream, on the buffer of a slot. It starts
// on r, or if r is nil it blocks.
type operation func(ctx context.Context, r *weft.Request, slot int) error

// flow keeps a window of operations outstanding, until the meter ends the round
// or has counted limit, and then waits for them. If it fails, the meter counts
// only those that had completed.
func (l *lane) flow(ctx context.Context, m *meter, limit int64, op operation) error {
	first, window := m.iterations, int64(l.Window)
	for slot := 0; m.more() && m.iterations < limit; {
		var r *weft.Request
		if window > 1 {
			r = &l.requests[slot]
			if m.iterations-first >= window {
				if _, err := r.Wait(ctx); err != nil {
					m.iterations -= window
					return err
				}
			}
		}
		if err := op(ctx, r, slot); err != nil {
			return err
		}
		slot++
		if slot == l.Window {
			slot = 0
		}
		m.iterations++
		if m.iterations&(l.stride-1) == 0 {
			m.sample()
		}
	}
	for i := max(m.iterations-window, first); window > 1 && i < m.iterations; i++ {
		if _, err := l.requests[(i-first)%window].Wait(ctx); err != nil {
			m.iterations = i
			return err
		}
	}
	return nil
}
