package weft_test

import (
	"bytes"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/testing/gputest"
)

// The tests whose names begin with TestGPU run on a simulated driver, or with
// WEFT_TEST_GPU set on a real one.

// gpuRig is a rig with a GPU.
type gpuRig struct {
	*rig
	gpu     *cuda.Device
	foreign gputest.Library
}

func withGPU(test func(*gpuRig)) func(*rig) {
	return func(r *rig) {
		gputest.Need(r.T)
		device, err := cuda.Open(0)
		r.ok(err)
		inner, err := gpu.Open(0)
		r.ok(err)
		// The test's own context has ended by then.
		r.Cleanup(func() {
			for began := time.Now(); inner.Staging() != 0; time.Sleep(time.Millisecond) {
				if time.Since(began) > 10*time.Second {
					r.Fatalf("%d bytes of staging memory were not given back", inner.Staging())
				}
			}
		})
		test(&gpuRig{r, device, gputest.Foreign(r.T)})
	}
}

func onGPU(t *testing.T, test func(*gpuRig)) {
	t.Helper()
	withGPU(test)(newRig(t, "shm"))
}

var (
	mainKinds    = []string{"plain", "pinned", "device", "managed"}
	foreignKinds = []string{"foreign", "pooled", "foreign-pinned", "virtual"}
)

// block is memory of some kind, between guards.
type block struct {
	weft.Buffer
	r      *gpuRig
	memory *cuda.Memory // nil if it is plain
	plain  []byte
}

// guard is odd, so that no block is aligned.
const guard = 13

func (r *gpuRig) alloc(kind cuda.Kind, size int) *cuda.Memory {
	r.Helper()
	m, err := r.gpu.Alloc(kind, size)
	r.ok(err)
	r.Cleanup(func() { _ = m.Free() })
	return m
}

func (r *gpuRig) wrap(address uintptr, size int, want cuda.Kind) *cuda.Memory {
	r.Helper()
	m, err := cuda.Wrap(address, size)
	r.ok(err)
	if m.Kind() != want {
		r.Fatalf("the memory is %v, want %v", m.Kind(), want)
	}
	return m
}

func (r *gpuRig) block(kind string, size int) *block {
	r.Helper()
	b, whole := &block{r: r}, size+2*guard
	switch kind {
	case "plain":
		b.plain = make([]byte, whole)
	case "pinned":
		b.memory = r.alloc(cuda.Pinned, whole)
	case "device":
		b.memory = r.alloc(cuda.OnDevice, whole)
	case "managed":
		b.memory = r.alloc(cuda.Managed, whole)
	case "foreign", "pooled":
		alloc := map[string]func(int) uintptr{"foreign": r.foreign.Alloc, "pooled": r.foreign.Pooled}[kind]
		base := alloc(whole + 4096)
		r.Cleanup(func() { r.foreign.Free(base) })
		b.memory = r.wrap(base+4096, whole, cuda.OnDevice)
	case "foreign-pinned":
		b.memory = r.wrap(r.foreign.Pinned(whole), whole, cuda.Pinned)
	case "virtual":
		// It lies across two of the allocator's pieces.
		b.memory = r.wrap(r.foreign.Virtual()+uintptr(gputest.Granule-whole/2), whole, cuda.OnDevice)
	}
	b.Buffer = b.slice(0, size)
	r.ok(cuda.Copy(b.slice(-guard, size+guard), weft.Bytes(bytes.Repeat([]byte{poison}, whole))))
	return b
}

func (b *block) slice(from, to int) weft.Buffer {
	if b.memory == nil {
		return weft.Bytes(b.plain[guard+from : guard+to])
	}
	return b.memory.Slice(guard+from, guard+to)
}

func (b *block) pointer() uint64 { return uint64(b.memory.Pointer()) + guard }

// set writes p at the block's start, and returns that part.
func (b *block) set(p []byte) weft.Buffer {
	b.r.Helper()
	buf := b.slice(0, len(p))
	b.r.ok(cuda.Copy(buf, weft.Bytes(p)))
	return buf
}

// around returns the block's first n bytes, with a guard's length on either side.
func (b *block) around(n int) []byte {
	b.r.Helper()
	p := make([]byte, n+2*guard)
	b.r.ok(cuda.Copy(weft.Bytes(p), b.slice(-guard, n+guard)))
	return p
}

func (b *block) bytes() []byte { return b.around(b.Len())[guard:][:b.Len()] }

// holds requires that the block starts with want, and is as it was made just before and after.
func (b *block) holds(want []byte, what string) {
	b.r.Helper()
	edge := bytes.Repeat([]byte{poison}, guard)
	if got := b.around(len(want)); !bytes.Equal(got[guard:][:len(want)], want) {
		b.r.Fatalf("%s: %d bytes are not what was sent", what, len(want))
	} else if !bytes.HasPrefix(got, edge) || !bytes.HasSuffix(got, edge) {
		b.r.Fatalf("%s: a write of %d bytes went outside them", what, len(want))
	}
}

// expose registers buf with ep's node, and attaches it from peer.
func (r *gpuRig) expose(owner *weft.Node, buf weft.Buffer, peer *weft.Endpoint) (*weft.Region, *weft.Remote) {
	r.Helper()
	region, err := owner.Register(buf, weft.CanRead|weft.CanWrite)
	return r.attached(region, err, peer)
}

// words returns a region for signals.
func (r *gpuRig) words(owner *weft.Node, peer *weft.Endpoint) (*weft.Region, *weft.Remote) {
	r.Helper()
	region, err := owner.Allocate(4096, weft.CanAtomic)
	return r.attached(region, err, peer)
}

func (r *gpuRig) attached(region *weft.Region, err error, peer *weft.Endpoint) (*weft.Region, *weft.Remote) {
	r.Helper()
	r.ok(err)
	r.Cleanup(func() { _ = region.Close() })
	remote, err := peer.Attach(r.ctx, region.Key())
	r.ok(err)
	return region, remote
}

// duo is two connected nodes.
type duo struct {
	x, y *weft.Node
	a, b *weft.Endpoint
}

func (r *gpuRig) duo(cfg weft.Config) (d duo) {
	r.Helper()
	d.x, d.y = r.open(cfg), r.open(cfg)
	d.a, d.b = r.join(d.x, d.y)
	return d
}

// carry sends one message, and returns when it has been received.
func (r *gpuRig) carry(d duo, out, in weft.Buffer) weft.Status {
	r.Helper()
	return r.pass(d.a, d.b, out, in)
}

func (r *rig) pass(a, b *weft.Endpoint, out, in weft.Buffer) weft.Status {
	r.Helper()
	var send weft.Request
	r.ok(a.StartSend(&send, 1, out))
	st, err := b.Recv(r.ctx, 1, in)
	r.ok(err)
	r.wait(&send)
	return st
}
