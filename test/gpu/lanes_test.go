package gpu

import (
	"fmt"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

const manyPeers = 24

func TestGPUConnectionsCreateNoStreams(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		if gputest.Real() {
			r.Skip("only the simulated driver counts its streams")
		}
		before := r.Foreign.Simulated("streams")
		x, y := r.Open(weft.Config{}), r.Open(weft.Config{})
		out, in := r.Block("device", pairSize), r.Block("device", pairSize)
		for range manyPeers {
			a, b := r.Join(x, y)
			r.Pass(a, b, out.Buffer, in.Buffer)
		}
		if got := r.Foreign.Simulated("streams") - before; got != 0 {
			r.Fatalf("%d connections have created %d streams", 2*manyPeers, got)
		}
	})
}

// With a stream for each connection, some of these copies would be put behind a parked stream.
func TestGPUParkedStreamsHoldUpNoneOfManyPeers(t *testing.T) {
	for _, parked := range []int{1, gpu.MaxParked} {
		t.Run(fmt.Sprint(parked), func(t *testing.T) {
			rig.OnStreams(t, rig.StreamSorts[2:], func(r *rig.Streams) { receiveFromManyPeers(r, parked) })
		})
	}
}

func receiveFromManyPeers(r *rig.Streams, parked int) {
	size := 256 << 10
	if gputest.Real() {
		size = 16 << 20 // The copies must last long enough to overlap.
	}
	x, y, want := r.Open(weft.Config{}), r.Open(weft.Config{}), rig.Payload(1, size)
	host := r.Block("pinned", size)
	streams, receives := make([]*rig.Stream, parked), make([][]cuda.Op, parked)
	for i := range streams {
		streams[i] = r.Stream()
	}
	var senders []*weft.Endpoint
	var ins []*rig.Block
	for i := range manyPeers {
		a, b := r.Join(x, y)
		senders, ins = append(senders, a), append(ins, r.Block("device", size))
		receives[i%parked] = append(receives[i%parked], cuda.Recv(b, rig.AnyTag, ins[i].Buffer, nil))
	}
	// These keep the queues for kernels busy, or those for copies, or both.
	for _, kind := range []string{"pooled", "device", "pinned"} {
		out := r.Block(kind, size).Set(want)
		for i, s := range streams {
			r.OK(s.Enqueue(r.Ctx, receives[i]...))
			r.Foreign.Do(func() error { return s.Handle.Copy(uintptr(host.Pointer()), uintptr(ins[i].Pointer()), size) })
		}
		sends := make([]*weft.Request, manyPeers)
		for i, a := range senders {
			sends[i] = new(weft.Request)
			r.OK(a.StartSend(sends[i], 1, out))
		}
		for _, s := range streams {
			r.OK(s.Sync(r.Ctx))
		}
		r.Wait(sends...)
		for _, in := range ins {
			in.Holds(want, "a message from "+kind+" memory")
			in.Set(make([]byte, 8))
		}
	}
}
