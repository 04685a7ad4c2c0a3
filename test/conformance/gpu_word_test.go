package conformance

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// gpuRegion is a region of zeros on the GPU, with every right.
type gpuRegion struct {
	*weft.Region
	remote *weft.Remote
	memory *cuda.Memory
	r      *rig.GPU
}

func newGPURegion(r *rig.GPU, d rig.Duo, kind cuda.Kind, size int) gpuRegion {
	r.Helper()
	g := gpuRegion{memory: r.Alloc(kind, size), r: r}
	g.set(make([]byte, size))
	region, err := d.Y.Register(g.memory.Buffer(), rig.AllRights)
	g.Region, g.remote = r.Attached(region, err, d.A)
	return g
}

func (g gpuRegion) set(p []byte) { g.r.OK(cuda.Copy(g.memory.Slice(0, len(p)), weft.Bytes(p))) }

func (g gpuRegion) get(from, to int) []byte {
	p := make([]byte, to-from)
	g.r.OK(cuda.Copy(weft.Bytes(p), g.memory.Slice(from, to)))
	return p
}

func TestGPUHasEveryAtomicOperationInEveryForm(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		d, rng := r.Duo(weft.Config{}), rand.New(rand.NewPCG(1, 2))
		regions := []gpuRegion{newGPURegion(r, d, cuda.OnDevice, 32), newGPURegion(r, d, cuda.Managed, 32)}
		for i := range 2 * 6 * 3 * 2 * 2 {
			g, a := regions[i/72], weft.Atomic{Size: 4 + i%2*4, Op: weft.AtomicAdd + weft.AtomicOp(i/2%6)}
			shift, at := 64-8*a.Size, 3*a.Size
			before := rng.Uint64() >> shift
			a.Value, a.Compare = uint64(int64(rng.Uint64())>>shift), before^uint64(i/36%2)
			place := func(word uint64) []byte {
				p := rig.Payload(i, 32)
				copy(p[at:at+a.Size], binary.LittleEndian.AppendUint64(nil, word))
				return p
			}
			g.set(place(before))
			var err error
			old := before
			switch i / 12 % 3 {
			case 0:
				old, err = g.remote.FetchAtomic(r.Ctx, at, a)
			case 1:
				err = errors.Join(g.remote.Atomic(r.Ctx, at, a), d.A.Flush(r.Ctx))
			default:
				old, err = g.Atomic(at, a)
			}
			r.OK(err)
			r.Same(fmt.Sprintf("the region after %+v", a), g.get(0, 32), place(applied(before, a)))
			if old != before {
				r.Fatalf("%+v fetched %#x, not %#x", a, old, before)
			}
		}
		if native, _ := regions[0].remote.Native(); native&weft.CanAtomic != 0 {
			r.Fatal("a card would perform atomic operations beside the GPU")
		}
	}))
}

// The second region is another node's, on the same memory, so no lock of a node or a region can be the reason.
func TestGPUAtomicsOfPeersAndOwnersExcludeEachOther(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		const each = 60
		d, other := r.Duo(weft.Config{}), r.Duo(weft.Config{})
		g, add := newGPURegion(r, d, cuda.OnDevice, 8), weft.Atomic{Op: weft.AtomicAdd, Value: 1}
		second, _ := r.Join(other.X, d.Y)
		twin, err := other.Y.Register(g.memory.Buffer(), weft.CanAtomic)
		_, toTwin := r.Attached(twin, err, other.A)
		fetchers := []func() (uint64, error){func() (uint64, error) { return g.Atomic(0, add) }}
		for _, remote := range []*weft.Remote{g.remote, r.Attach(second, g.Key()), toTwin} {
			fetchers = append(fetchers, func() (uint64, error) { return remote.FetchAtomic(r.Ctx, 0, add) })
		}
		tickets := make([]uint64, each*len(fetchers))
		var ends []<-chan error
		for i, fetch := range fetchers {
			ends = append(ends, rig.Async(func() (err error) {
				for j := 0; j < each && err == nil; j++ {
					tickets[i*each+j], err = fetch()
				}
				return err
			}))
		}
		for _, end := range ends {
			r.OK(<-end)
		}
		slices.Sort(tickets)
		for want, got := range tickets {
			if got != uint64(want) {
				r.Fatalf("ticket %d is %d", want, got)
			}
		}
	}))
}

func TestGPUDataIsThereAtItsSignalOnTheGPU(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		const most = 1<<20 + 100<<10
		d := r.Duo(weft.Config{})
		g := newGPURegion(r, d, cuda.OnDevice, 8+most)
		outs := []*rig.Block{r.Block("plain", most), r.Block("device", most)}
		for id := range 30 {
			want, count := rig.Payload(id, []int{8, 20 << 10, 100 << 10, most, 3}[id%5]), uint64(id+1)
			out := outs[id%2].Set(want)
			sent := rig.Async(func() error {
				switch id % 3 {
				case 0:
					return g.remote.PutSignal(r.Ctx, 8, out, weft.Signal{Value: count})
				case 1:
					return g.remote.PutSignal(r.Ctx, 8, out, weft.Signal{Value: 1, Add: true})
				}
				return errors.Join(g.remote.Put(r.Ctx, 8, out), d.A.Fence(r.Ctx), g.remote.Put(r.Ctx, 0, rig.Word(count)))
			})
			word, err := g.WaitUntil(r.Ctx, 0, weft.Condition{Is: weft.GreaterOrEqual, Value: count, From: d.B})
			r.OK(err)
			// The end comes last, so it is read first.
			if word != count || !bytes.HasSuffix(want, g.get(max(len(want), 8), 8+len(want))) {
				r.Fatalf("round %d: the word is %d, and %d bytes had not reached the GPU", id, word, len(want))
			}
			r.Same("the data", g.get(8, 8+len(want)), want)
			r.OK(<-sent)
		}
	}))
}

func TestGPUWaitForAWordWakesAndEnds(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		const size, at = 200 << 10, 100<<10 + 4
		d := r.Duo(weft.Config{})
		g := newGPURegion(r, d, cuda.OnDevice, size)
		is := func(v uint64) weft.Condition { return weft.Condition{Is: weft.Equal, Value: v, Size: 4} }
		asleep := func(c weft.Condition) <-chan error {
			ended := r.Await(g.Region, at, c)
			time.Sleep(rig.Moment)
			if len(ended) != 0 {
				r.Fatalf("a wait for %d has ended with %v", c.Value, <-ended)
			}
			return ended
		}

		ended := asleep(is(2))
		r.OK(errors.Join(g.remote.Put(r.Ctx, at, weft.Bytes([]byte{1})), d.A.Flush(r.Ctx)))
		_, err := g.Atomic(at, weft.Atomic{Op: weft.AtomicAdd, Size: 4, Value: 1})
		r.OK(errors.Join(err, <-ended))

		ended = asleep(is(0x03030303))
		r.OK(g.remote.Put(r.Ctx, 0, r.Block("device", size).Set(bytes.Repeat([]byte{3}, size))))
		r.OK(<-ended)

		// Writes that do not satisfy a wait do not keep it past its deadline.
		ctx, cancel := context.WithTimeout(r.Ctx, rig.Moment)
		defer cancel()
		ended = rig.Async(func() error { _, err := g.WaitUntil(ctx, at, is(0)); return err })
		for len(ended) == 0 {
			_, err = g.remote.FetchAtomic(r.Ctx, at, weft.Atomic{Op: weft.AtomicOr, Size: 4})
			r.OK(err)
		}
		r.Is(<-ended, context.DeadlineExceeded)

		// A store that wakes nobody is still seen before a wait fails.
		stored, never := is(0), is(5)
		stored.From, never.From = d.B, d.B
		ended, lost, closed := asleep(stored), asleep(never), asleep(is(5))
		g.set(make([]byte, size))
		d.A.Abort()
		r.OK(<-ended)
		r.Is(<-lost, weft.ErrPeerLost)
		r.OK(g.Close())
		r.Is(<-closed, net.ErrClosed)
		_, err = g.Atomic(0, weft.Atomic{Op: weft.AtomicOr})
		r.Is(err, net.ErrClosed)
	}))
}

func TestGPUWordOfFreedMemoryIsAnError(t *testing.T) {
	rig.OnEveryPath(t, rig.WithGPU(func(r *rig.GPU) {
		d := r.Duo(weft.Config{})
		g, add := newGPURegion(r, d, cuda.OnDevice, 8), weft.Atomic{Op: weft.AtomicAdd}
		r.OK(g.memory.Free())
		_, err := g.Atomic(0, add)
		r.Is(err, nil, "has been freed")
		_, err = g.WaitUntil(r.Ctx, 0, weft.Condition{Is: weft.Equal})
		r.Is(err, nil, "has been freed")
		_, err = g.remote.FetchAtomic(r.Ctx, 0, add)
		r.Is(err, weft.ErrKeyRefused)
		r.OK(d.A.Flush(r.Ctx))
	}))
}
