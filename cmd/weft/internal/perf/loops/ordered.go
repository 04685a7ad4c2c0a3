package loops

import (
	"context"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
)

// ordered is a ping-pong of operations that are enqueued on CUDA streams. The
// client waits for its stream once for each sample, and the server never does.
type ordered struct {
	tagged
	stream     *cuda.Stream
	send, recv cuda.Op
	status     weft.Status
}

// orderedStride is how many round trips are enqueued at a time.
const orderedStride = 32

func openOrdered(ctx context.Context, w *worker) (loop, error) {
	device, err := cuda.Open(0)
	if err != nil {
		return nil, err
	}
	o := &ordered{tagged: tagged{w}, send: cuda.Send(w.ep, tagData, w.bufs[0].Buffer)}
	o.recv = cuda.Recv(w.ep, weft.Match{Tag: tagData}, w.bufs[1].Buffer, &o.status)
	o.stream, err = device.NewStream()
	if err != nil {
		return nil, err
	}
	w.streams = append(w.streams, o.stream)
	if w.Spec.WrapsStream {
		var handle uintptr
		if err = o.stream.Do(ctx, func(h uintptr) error { handle = h; return nil }); err == nil {
			o.stream, err = device.WrapStream(handle)
		}
		if err != nil {
			return nil, err
		}
		w.streams = append(w.streams, o.stream)
	}
	return o, nil
}

func (o *ordered) enqueueSend(ctx context.Context) error {
	err := o.fill(o.bufs[0])
	if err == nil && !o.Spec.WrapsStream {
		// This stands for a kernel. Without it, the send would not wait for the GPU.
		err = o.stream.Do(ctx, func(uintptr) error { return nil })
	}
	if err != nil {
		return err
	}
	return o.stream.Enqueue(ctx, o.send)
}

func (o *ordered) enqueueRecv(ctx context.Context) error {
	if err := o.stream.Enqueue(ctx, o.recv); err != nil || !o.Verify {
		return err
	}
	if err := o.stream.Sync(ctx); err != nil {
		return err
	}
	return o.check(o.status.Len, o.bufs[1])
}

func (o *ordered) round(ctx context.Context, m *meter) error {
	for m.more() {
		count := min(o.stride, m.limit-m.iterations)
		for range count {
			if err := o.enqueueSend(ctx); err != nil {
				return err
			}
			if err := o.enqueueRecv(ctx); err != nil {
				return err
			}
		}
		if err := o.stream.Sync(ctx); err != nil {
			return err
		}
		m.iterations += count
		if count == o.stride {
			m.sample()
		}
	}
	return nil
}

func (o *ordered) serve(ctx context.Context) error {
	return pongLoop(ctx, o.enqueueRecv, o.enqueueSend)
}
