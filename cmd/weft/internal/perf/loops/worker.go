package loops

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cuda"
)

// Tags on a data endpoint. The server of a tagged test takes the first two with
// one receive, so the client alone decides when a round ends.
const (
	tagData  weft.Tag = iota
	tagEnd            // The client ends a round, with the count of what it has sent.
	tagAck            // The server answers with the count of what it has received.
	TagHello          // TagHello carries the client's ticket, and the server's word that it is ready.
	tagKey            // The owner of a region sends its key.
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

// worker is one side of one thread of a case. It has an endpoint, buffers and a loop of its own.
type worker struct {
	perf.Plan
	node     *weft.Node
	ep       *weft.Endpoint
	client   bool
	loop     loop
	bufs     []*buffer // There is one for each request.
	requests []weft.Request
	out, in  pattern
	thread   int
	partner  *worker    // This is the server's worker, if the same goroutine runs both sides.
	match    weft.Match // The receives of a tagged test use this.

	// stride is how many iterations make one sample of time. A small operation
	// that waits for no peer takes less time than a reading of the clock.
	stride int64

	region *weft.Region // This is this side's region, if it has one. It is closed after the node.
	target *buffer      // This is that region's memory.
	remote *weft.Remote // This is the other side's region.

	// These are freed after the node has closed.
	memory  []*cuda.Memory
	streams []*cuda.Stream
}

func (w *worker) free() {
	if w.partner != nil {
		defer w.partner.free()
	}
	// Errors are dropped, since the case's outcome is known by now.
	for _, s := range slices.Backward(w.streams) {
		_ = s.Close()
	}
	if w.region != nil {
		_ = w.region.Close()
	}
	for _, m := range w.memory {
		_ = m.Free()
	}
}

func newWorker(p perf.Plan, node *weft.Node, ep *weft.Endpoint, thread int, client bool) *worker {
	return &worker{
		Plan: p, node: node, ep: ep, client: client, requests: make([]weft.Request, p.Window),
		out: newPattern(thread, client), in: newPattern(thread, !client), thread: thread,
	}
}

// prepare allocates the buffers and opens the test's loop. It must run on both sides at once.
func (w *worker) prepare(ctx context.Context) (err error) {
	if w.client || w.Spec.PingPong || !w.Spec.OneSided() {
		if err := w.makeBuffers(); err != nil {
			return err
		}
	}
	w.loop, err = w.openLoop(ctx)
	if err != nil {
		return err
	}
	w.stride = 32
	waitsForPeer := w.Spec.PingPong || w.Spec.Fetches && w.remote != nil && !w.mapped()
	if w.Spec.Family == perf.Ordered {
		w.stride = orderedStride
	} else if waitsForPeer || w.WithGPU() || w.Size*w.Blocks > 4096 {
		w.stride = 1
	}
	return nil
}

// openLoop returns the loop of the worker's test.
func (w *worker) openLoop(ctx context.Context) (loop, error) {
	switch family, pingPong := w.Spec.Family, w.Spec.PingPong; {
	case family == perf.Tagged:
		return openTagged(w), nil
	case family == perf.Active && pingPong:
		return openActivePong(w)
	case family == perf.Active:
		return openActiveStream(w)
	case family == perf.Stream:
		return openBytes(w), nil
	case family == perf.Ordered:
		return openOrdered(ctx, w)
	case family == perf.Atomic:
		return openAtomics(ctx, w)
	case pingPong:
		return openPutPong(ctx, w)
	}
	return openTransfers(ctx, w)
}

func (w *worker) makeBuffers() error {
	for i := range w.Buffers() {
		kind, vector := w.Recv, w.RecvVector
		if w.Spec.PingPong && i == 0 || !w.Spec.PingPong && w.client {
			kind, vector = w.Send, w.SendVector
		}
		if vector {
			w.bufs = append(w.bufs, newVector(w.Plan))
			continue
		}
		b, err := w.alloc(kind, w.Span())
		if err != nil {
			return err
		}
		w.bufs = append(w.bufs, b)
	}
	// A window that shares a buffer lists it once for each request.
	for len(w.bufs) < w.Window {
		w.bufs = append(w.bufs, w.bufs[0])
	}
	return nil
}

// run runs one round on the client's side. A bound of zero does not apply.
func (w *worker) run(ctx context.Context, m *meter, iterations int64, duration time.Duration) error {
	m.begin(iterations, duration)
	err := w.loop.round(ctx, m)
	m.end(err == nil)
	return err
}

// fill writes the next message's pattern to buf, if the case verifies its data.
func (w *worker) fill(buf *buffer) error {
	if !w.Verify {
		return nil
	}
	return w.fillRange(buf, 0, len(buf.host))
}

func (w *worker) fillRange(buf *buffer, from, to int) error {
	w.out.fill(buf.host[from:to])
	return buf.store(from, to)
}

// check verifies the length n of the message in buf, and its bytes if the case verifies its data.
func (w *worker) check(n int, buf *buffer) error {
	if n == len(buf.host) && !w.Verify {
		return nil
	}
	return w.checkRange(n, buf, 0, len(buf.host))
}

func (w *worker) checkRange(n int, buf *buffer, from, to int) error {
	if n != to-from {
		return fmt.Errorf("a message of %d bytes arrived, not %d", n, to-from)
	}
	if err := buf.load(from, to); err != nil {
		return err
	}
	return w.in.check(buf.host[from:to])
}

func (w *worker) sendCount(ctx context.Context, tag weft.Tag, n int64) error {
	return w.ep.Send(ctx, tag, weft.Bytes(binary.LittleEndian.AppendUint64(nil, uint64(n))))
}

func (w *worker) recvCount(ctx context.Context, tag weft.Tag) (int64, error) {
	count := make([]byte, 8)
	_, err := w.ep.Recv(ctx, tag, weft.Bytes(count))
	return int64(binary.LittleEndian.Uint64(count)), err
}

// confirm ends a round: it sends the client's count, and checks it against the server's.
func (w *worker) confirm(ctx context.Context, sent int64) error {
	var err error
	if w.Spec.Family == perf.Tagged {
		err = w.ep.Send(ctx, tagEnd, weft.Buffer{}) // The server's receives may have no room for a count.
	} else {
		err = w.sendCount(ctx, tagEnd, sent)
	}
	if err != nil {
		return err
	}
	got, err := w.recvCount(ctx, tagAck)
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

// serveConfirms is the server's side of confirm. It replies to each count with what agree returns.
func (w *worker) serveConfirms(ctx context.Context, agree func(count int64) (int64, error)) error {
	for {
		count, err := w.recvCount(ctx, tagEnd)
		if err == nil {
			count, err = agree(count)
		}
		if err == nil {
			err = w.sendCount(ctx, tagAck, count)
		}
		if err != nil {
			return err
		}
	}
}

// An operation is one iteration of a stream, on the buffer of a slot. It starts
// on r, or if r is nil it blocks.
type operation func(ctx context.Context, r *weft.Request, slot int) error

// runWindow keeps a window of operations outstanding, until the meter ends the round or has counted
// limit, and then waits for them. If it fails, the meter counts only those that had completed.
func (w *worker) runWindow(ctx context.Context, m *meter, limit int64, op operation) error {
	first, window := m.iterations, int64(w.Window)
	for slot := 0; m.more() && m.iterations < limit; {
		var r *weft.Request
		if window > 1 {
			r = &w.requests[slot]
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
		if slot == w.Window {
			slot = 0
		}
		m.iterations++
		if m.iterations&(w.stride-1) == 0 {
			m.sample()
		}
	}
	for i := max(m.iterations-window, first); window > 1 && i < m.iterations; i++ {
		if _, err := w.requests[(i-first)%window].Wait(ctx); err != nil {
			m.iterations = i
			return err
		}
	}
	return nil
}
