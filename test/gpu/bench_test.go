package gpu

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

const (
	benchWindow  = 32
	benchLargest = 64 << 20

	// pyTorchSegment is the size of PyTorch's expandable segments, for tensors of over 1 MiB.
	pyTorchSegment = 20 << 20
)

// The tags of the messages that the sink obeys.
const (
	sinkWindow weft.Tag = iota // It receives a window of messages, and says so.
	sinkEcho                   // It sends this message back.
	sinkData
)

var sinkRole = rig.PeerRole("gpu-sink", func(ctx context.Context, ep *weft.Endpoint) error {
	m, err := allocOnGPU(benchLargest)
	for err == nil {
		var st weft.Status
		st, err = ep.RecvMatch(ctx, rig.AnyTag, m.Buffer())
		if err == nil && st.Tag == sinkWindow {
			err = window(ctx, func(r *weft.Request) error { return ep.StartRecv(r, weft.Match{Tag: sinkData}, m.Buffer()) })
		}
		if err == nil {
			err = ep.Send(ctx, st.Tag, m.Slice(0, st.Len))
		}
	}
	return endOfRole(err)
})

// window starts benchWindow operations, and waits for them.
func window(ctx context.Context, start func(*weft.Request) error) error {
	requests := make([]*weft.Request, benchWindow)
	for i := range requests {
		requests[i] = new(weft.Request)
		if err := start(requests[i]); err != nil {
			return err
		}
	}
	return weft.WaitAll(ctx, requests...)
}

// BenchmarkGPUAllocators sends the memory of each allocator to another process's GPU memory. A stream has a window
// of messages under way, and a ping-pong has one, which comes back from plain memory.
func BenchmarkGPUAllocators(b *testing.B) {
	gputest.Need(b)
	library := gputest.Foreign(b)
	plain, pooled := library.Alloc(benchLargest), library.Pooled(benchLargest)
	defer library.Free(plain)
	defer library.Free(pooled)
	for _, allocator := range []struct {
		name    string
		address uintptr
	}{
		{"plain", plain},
		{"segments", library.Segments(benchLargest, pyTorchSegment, true)},
		{"unshareable", library.Segments(benchLargest, pyTorchSegment, false)},
		{"pool", pooled},
	} {
		m, err := cuda.Wrap(allocator.address, benchLargest)
		if err != nil {
			b.Fatal(err)
		}
		ctx, ep := b.Context(), startSink(b)
		for _, size := range []int{1 << 20, benchLargest} {
			buf := m.Slice(0, size)
			measure(b, fmt.Sprintf("%s/stream/%dMiB", allocator.name, size>>20), benchWindow*size, func() error {
				err := errors.Join(ep.Send(ctx, sinkWindow, weft.Buffer{}),
					window(ctx, func(r *weft.Request) error { return ep.StartSend(r, sinkData, buf) }))
				_, recvErr := ep.Recv(ctx, sinkWindow, weft.Buffer{})
				return errors.Join(err, recvErr)
			})
			measure(b, fmt.Sprintf("%s/ping-pong/%dMiB", allocator.name, size>>20), 2*size, func() error {
				err := ep.Send(ctx, sinkEcho, buf)
				_, recvErr := ep.Recv(ctx, sinkEcho, buf)
				return errors.Join(err, recvErr)
			})
		}
		if stats := ep.Stats().GPU; stats.Staged != 0 {
			b.Fatalf("%s memory was staged: %+v", allocator.name, stats)
		}
		ep.Abort()
	}
}

// measure runs a benchmark of step, which moves size bytes, after one step that maps the memory.
func measure(b *testing.B, name string, size int, step func() error) {
	b.Helper()
	b.Run(name, func(b *testing.B) {
		b.SetBytes(int64(size))
		err := step()
		for b.Loop() {
			if err != nil {
				b.Fatal(err)
			}
			err = step()
		}
	})
}

func startSink(b *testing.B) *weft.Endpoint {
	b.Helper()
	node, err := weft.Open(weft.Config{})
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = node.Close() })
	l, err := node.Listen("127.0.0.1:0")
	if err != nil {
		b.Fatal(err)
	}
	testproc.Start(b, testproc.Spec{Role: sinkRole, Args: []string{l.Addr().String()}})
	ep, err := l.Accept(b.Context())
	if err != nil {
		b.Fatal(err)
	}
	return ep
}
