package rig

import (
	"bytes"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/testing/gputest"
)

// GPU is a rig with a GPU: a simulated one, or with WEFT_TEST_GPU set a real one. The suite must pass
// gputest.Install to Main.
type GPU struct {
	*Rig
	Device  *cuda.Device
	Foreign gputest.Library
}

// WithGPU gives a test the GPU, and requires that all staging memory is given back after it.
func WithGPU(test func(*GPU)) func(*Rig) {
	return func(r *Rig) {
		gputest.Need(r.T)
		device, err := cuda.Open(0)
		r.OK(err)
		inner, err := gpu.Open(0)
		r.OK(err)
		// The test's own context has ended by then.
		r.Cleanup(func() {
			for began := time.Now(); inner.Staging() != 0; time.Sleep(time.Millisecond) {
				if time.Since(began) > 10*time.Second {
					r.Fatalf("%d bytes of staging memory were not given back", inner.Staging())
				}
			}
		})
		test(&GPU{r, device, gputest.Foreign(r.T)})
	}
}

// OnGPU runs a test with the GPU, over shared memory.
func OnGPU(t *testing.T, test func(*GPU)) {
	t.Helper()
	WithGPU(test)(New(t, "shm"))
}

// MainKinds names the kinds of Block that Go or package cuda allocates.
var MainKinds = []string{"plain", "pinned", "device", "managed"}

// ForeignKinds names the kinds of Block that another library allocates.
var ForeignKinds = []string{"foreign", "pooled", "foreign-pinned", "virtual", "segments"}

// Block is memory of some kind, between guards.
type Block struct {
	weft.Buffer
	r      *GPU
	Memory *cuda.Memory // It is nil for a plain slice.
	plain  []byte
}

// Guard is the number of Poison bytes on each side of a Block. It is odd, so that no Block is aligned.
const Guard = 13

// Alloc allocates memory that is freed when the test ends.
func (r *GPU) Alloc(kind cuda.Kind, size int) *cuda.Memory {
	r.Helper()
	m, err := r.Device.Alloc(kind, size)
	r.OK(err)
	r.Cleanup(func() { _ = m.Free() })
	return m
}

// FreeMemory returns how many bytes of the GPU's memory are free.
func (r *GPU) FreeMemory() int {
	r.Helper()
	free, _, err := r.Device.Capacity()
	r.OK(err)
	return free
}

// Wrap wraps another library's memory, and requires that it is of this kind.
func (r *GPU) Wrap(address uintptr, size int, want cuda.Kind) *cuda.Memory {
	r.Helper()
	m, err := cuda.Wrap(address, size)
	r.OK(err)
	if m.Kind() != want {
		r.Fatalf("the memory is %v, want %v", m.Kind(), want)
	}
	return m
}

// Block returns memory of one of MainKinds or ForeignKinds, filled with Poison.
func (r *GPU) Block(kind string, size int) *Block {
	r.Helper()
	b, whole := &Block{r: r}, size+2*Guard
	switch kind {
	case "plain":
		b.plain = make([]byte, whole)
	case "pinned":
		b.Memory = r.Alloc(cuda.Pinned, whole)
	case "device":
		b.Memory = r.Alloc(cuda.OnDevice, whole)
	case "managed":
		b.Memory = r.Alloc(cuda.Managed, whole)
	case "foreign", "pooled":
		alloc := map[string]func(int) uintptr{"foreign": r.Foreign.Alloc, "pooled": r.Foreign.Pooled}[kind]
		base := alloc(whole + 4096)
		r.Cleanup(func() { r.Foreign.Free(base) })
		b.Memory = r.Wrap(base+4096, whole, cuda.OnDevice)
	case "foreign-pinned":
		b.Memory = r.Wrap(r.Foreign.Pinned(whole), whole, cuda.Pinned)
	case "virtual":
		// It lies across two of the allocator's pieces.
		b.Memory = r.Wrap(r.Foreign.Virtual()+uintptr(gputest.Granule-whole/2), whole, cuda.OnDevice)
	case "segments":
		// It starts near the end of a segment that can be shared, and goes on in others.
		const start = gputest.Granule - 4096
		b.Memory = r.Wrap(r.Foreign.Segments(start+whole, gputest.Granule, true)+start, whole, cuda.OnDevice)
	}
	b.Buffer = b.Slice(0, size)
	r.OK(cuda.Copy(b.Slice(-Guard, size+Guard), weft.Bytes(bytes.Repeat([]byte{Poison}, whole))))
	return b
}

// Slice returns a part of the block. It may reach into the guards.
func (b *Block) Slice(from, to int) weft.Buffer {
	if b.Memory == nil {
		return weft.Bytes(b.plain[Guard+from : Guard+to])
	}
	return b.Memory.Slice(Guard+from, Guard+to)
}

// Pointer returns the block's address, for a kernel.
func (b *Block) Pointer() uint64 { return uint64(b.Memory.Pointer()) + Guard }

// Set writes p at the block's start, and returns that part.
func (b *Block) Set(p []byte) weft.Buffer {
	b.r.Helper()
	buf := b.Slice(0, len(p))
	b.r.OK(cuda.Copy(buf, weft.Bytes(p)))
	return buf
}

// around returns the block's first n bytes, with a guard's length on either side.
func (b *Block) around(n int) []byte {
	b.r.Helper()
	p := make([]byte, n+2*Guard)
	b.r.OK(cuda.Copy(weft.Bytes(p), b.Slice(-Guard, n+Guard)))
	return p
}

// Bytes returns a copy of the block's contents.
func (b *Block) Bytes() []byte { return b.around(b.Len())[Guard:][:b.Len()] }

// Holds requires that the block starts with want, and that the bytes just before and after that are still Poison.
func (b *Block) Holds(want []byte, what string) {
	b.r.Helper()
	edge := bytes.Repeat([]byte{Poison}, Guard)
	if got := b.around(len(want)); !bytes.Equal(got[Guard:][:len(want)], want) {
		b.r.Fatalf("%s: %d bytes are not what was sent", what, len(want))
	} else if !bytes.HasPrefix(got, edge) || !bytes.HasSuffix(got, edge) {
		b.r.Fatalf("%s: a write of %d bytes went outside them", what, len(want))
	}
}

// Expose registers buf with owner, and attaches it from peer.
func (r *GPU) Expose(owner *weft.Node, buf weft.Buffer, peer *weft.Endpoint) (*weft.Region, *weft.Remote) {
	r.Helper()
	region, err := owner.Register(buf, weft.CanRead|weft.CanWrite)
	return r.Attached(region, err, peer)
}

// Words returns a region for signals.
func (r *GPU) Words(owner *weft.Node, peer *weft.Endpoint) (*weft.Region, *weft.Remote) {
	r.Helper()
	region, err := owner.Allocate(4096, weft.CanAtomic)
	return r.Attached(region, err, peer)
}

// Attached takes the results of Node.Register or Node.Allocate, and attaches the region from peer.
func (r *GPU) Attached(region *weft.Region, err error, peer *weft.Endpoint) (*weft.Region, *weft.Remote) {
	r.Helper()
	r.OK(err)
	r.Cleanup(func() { _ = region.Close() })
	remote, err := peer.Attach(r.Ctx, region.Key())
	r.OK(err)
	return region, remote
}

// Duo is two connected nodes.
type Duo struct {
	X, Y *weft.Node
	A, B *weft.Endpoint
}

// Duo opens and joins two nodes.
func (r *GPU) Duo(cfg weft.Config) (d Duo) {
	r.Helper()
	d.X, d.Y = r.Open(cfg), r.Open(cfg)
	d.A, d.B = r.Join(d.X, d.Y)
	return d
}

// Carry sends one message, and returns when it has been received.
func (r *GPU) Carry(d Duo, out, in weft.Buffer) weft.Status {
	r.Helper()
	return r.Pass(d.A, d.B, out, in)
}

// GPUSizes rise, and lie on both sides of each size at which the GPU protocol changes.
var GPUSizes = []int{0, 1, 2, 7, 8, 4097, 32<<10 + 1, Eager - 1, Eager, Eager + 1, 256<<10 + 1, 1<<20 + 17}
