package gpu

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests give a buffer other contents as soon as Weft has let go of it, and
// look for those at the peer.

const (
	takerSize = 1 << 20
	keyRoom   = 256
)

// The tags of the messages that the taker obeys.
const (
	takeRegion weft.Tag = iota + 1 // It answers with the key of a region of its buffer.
	takeReport                     // It prints whether its buffer holds any poison.
	takeSend                       // It receives the message of the tag takeData, and stops meanwhile.
	takeGet                        // It gets from the region whose key this holds, and stops meanwhile.
	takeData
)

type gpuTaker struct {
	node *weft.Node
	ep   *weft.Endpoint
	buf  weft.Buffer
}

// The taker dials the address in its argument. TAKER_KIND is the kind of its buffer.
var takerRole = rig.Role("gpu-taker", func(args []string) error {
	device, err := cuda.Open(0)
	if err != nil {
		return err
	}
	kind := cuda.OnDevice
	if os.Getenv("TAKER_KIND") == "pinned" {
		kind = cuda.Pinned
	}
	m, allocErr := device.Alloc(kind, takerSize)
	node, err := weft.Open(weft.Config{})
	if err != nil || allocErr != nil {
		return errors.Join(err, allocErr)
	}
	ctx, t := context.Background(), gpuTaker{node: node, buf: m.Buffer()}
	t.ep, err = node.Dial(ctx, args[0])
	for err == nil {
		err = t.obey(ctx)
	}
	if errors.Is(err, weft.ErrPeerLost) {
		return nil // That is how tests end.
	}
	return err
})

func (t *gpuTaker) obey(ctx context.Context) error {
	key := make([]byte, keyRoom)
	var r weft.Request
	st, err := t.ep.RecvMatch(ctx, rig.AnyTag, weft.Bytes(key))
	if err != nil {
		return err
	}
	switch st.Tag {
	case takeRegion:
		region, err := t.node.Register(t.buf, weft.CanWrite)
		if err != nil {
			return err
		}
		return t.ep.Send(ctx, takeRegion, weft.Bytes(region.Key()))
	case takeReport:
		held := make([]byte, takerSize)
		err = cuda.Copy(weft.Bytes(held), t.buf)
		fmt.Println("poison:", bytes.IndexByte(held, rig.Poison) >= 0)
		return err
	case takeSend:
		_, err = t.ep.Probe(ctx, weft.Match{Tag: takeData})
		err = errors.Join(err, t.ep.StartRecv(&r, weft.Match{Tag: takeData}, t.buf))
	default:
		var remote *weft.Remote
		remote, err = t.ep.Attach(ctx, key[:st.Len])
		if err == nil {
			err = remote.StartGet(&r, 0, t.buf)
		}
	}
	if err != nil {
		return err
	}
	err = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
	_, _ = r.Wait(ctx) // It has mostly been cut short.
	return err
}

// takerRegion attaches the taker's buffer, and puts out there, so that the taker maps that.
func takerRegion(r *rig.GPU, ep *weft.Endpoint, out weft.Buffer) *weft.Remote {
	r.Helper()
	key := make([]byte, keyRoom)
	r.OK(ep.Send(r.Ctx, takeRegion, weft.Buffer{}))
	st, err := ep.Recv(r.Ctx, takeRegion, weft.Bytes(key))
	r.OK(err)
	remote, err := ep.Attach(r.Ctx, key[:st.Len])
	r.OK(err)
	r.OK(errors.Join(remote.Put(r.Ctx, 0, out), remote.Flush(r.Ctx)))
	if ep.Stats().GPU.Direct != 1 {
		r.Fatalf("the put was not direct: %+v", ep.Stats().GPU)
	}
	return remote
}

func TestGPUStoppedPeerGetsNoLaterContents(t *testing.T) {
	for _, kinds := range [][2]string{
		{"device", "device"}, {"pinned", "device"}, {"device", "pinned"}, {"pooled", "device"}, {"segments", "device"},
	} {
		for _, ending := range []string{"put", "send", "get"} {
			t.Run(kinds[0]+"-"+kinds[1]+"-"+ending, func(t *testing.T) {
				rig.OnGPU(t, func(r *rig.GPU) { endTransferToStoppedPeer(r, kinds[0], kinds[1], ending) })
			})
		}
	}
}

func endTransferToStoppedPeer(r *rig.GPU, from, to, ending string) {
	node, out := r.Open(weft.Config{}), r.Block(from, takerSize)
	ep, child := r.SpawnOn(node, testproc.Spec{Role: takerRole, Env: []string{"TAKER_KIND=" + to}})
	remote := takerRegion(r, ep, out.Set(make([]byte, takerSize)))
	var request weft.Request
	end := request.Cancel
	switch ending {
	case "put":
		child.Stop()
		r.OK(remote.StartPut(&request, 0, out.Buffer))
	case "send":
		r.OK(errors.Join(ep.Send(r.Ctx, takeSend, weft.Buffer{}), ep.StartSend(&request, takeData, out.Buffer)))
		child.AwaitStop()
	default:
		region, err := node.Register(out.Buffer, weft.CanRead)
		r.OK(err)
		r.OK(ep.Send(r.Ctx, takeGet, weft.Bytes(region.Key())))
		child.AwaitStop()
		end = func() { r.OK(region.Close()) }
	}
	time.Sleep(2 * rig.Moment) // This side tells the taker where to copy from.
	end()
	out.Set(bytes.Repeat([]byte{rig.Poison}, takerSize))
	child.Signal(syscall.SIGCONT)
	r.OK(ep.Send(r.Ctx, takeReport, weft.Buffer{}))
	if child.Line() != "poison: false" {
		r.Fatal("the peer has contents that the buffer was given afterwards")
	}
}

func TestGPUPutThatIsCancelledDuringItsCopyLeavesNoLaterContents(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		size, rounds := 2<<20, 30
		if gputest.Real() {
			size, rounds = 64<<20, 100 // The copy from pinned memory takes over a millisecond.
		}
		d, random := r.Duo(weft.Config{}), rand.New(rand.NewPCG(7, 8))
		out, target := r.Block("pinned", size), r.Block("device", size)
		_, remote := r.Expose(d.Y, target.Set(make([]byte, size)), d.A)
		source := out.Memory.Bytes()[rig.Guard:][:size]
		for round := range rounds {
			var put weft.Request
			clear(source)
			r.OK(remote.StartPut(&put, 0, out.Buffer))
			time.Sleep(time.Duration(random.IntN(500)) * time.Microsecond)
			put.Cancel()
			for at := size - 1; at >= 0; at -= 64 << 10 {
				source[at] = rig.Poison
			}
			r.OK(d.A.Flush(r.Ctx))
			if bytes.IndexByte(target.Bytes(), rig.Poison) >= 0 {
				r.Fatalf("round %d: the region has contents that the buffer was given after the cancel", round)
			}
		}
	})
}

func TestGPUMemoryIsFreedOnlyWhenItsPeerHasUnmappedIt(t *testing.T) {
	for _, peer := range []string{"goes on", "stays stopped"} {
		rig.OnGPU(t, func(r *rig.GPU) {
			if peer == "stays stopped" && testing.Short() {
				return
			}
			ep, child := r.Spawn(takerRole)
			m := r.Alloc(cuda.OnDevice, takerSize)
			takerRegion(r, ep, m.Buffer())
			before, err := libcuda.Describe(m.Pointer())
			r.OK(err)
			isFreed := func() bool {
				now, _ := libcuda.Describe(m.Pointer())
				return now.ID != before.ID
			}
			child.Stop()
			r.OK(m.Free())
			if isFreed() {
				r.Fatal("the memory was freed while the peer mapped it")
			}
			if peer == "goes on" {
				child.Signal(syscall.SIGCONT)
			}
			r.Eventually("the memory is freed, though the peer "+peer, isFreed)
		})
	}
}

func TestGPUAllocWaitsForMemoryThatAPeerHasYetToUnmap(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		ep, _ := r.Spawn(takerRole)
		size := r.FreeMemory() / 3 * 2
		m := r.Alloc(cuda.OnDevice, size)
		takerRegion(r, ep, m.Slice(0, takerSize))
		r.OK(m.Free())
		r.Alloc(cuda.OnDevice, size)
	})
}

func TestGPUPeerIsGivenNoBlockThatAllocSharesOut(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		const block = 2 << 20
		for _, size := range []int{rig.Eager + 1, block + 1} {
			p, err := libcuda.Describe(r.Alloc(cuda.OnDevice, size).Pointer())
			r.OK(err)
			if p.Size%block != 0 || gputest.Real() && p.Base%block != 0 {
				r.Errorf("%d bytes lie in %d at %#x, which leaves room for neighbours", size, p.Size, p.Base)
			}
		}
		d, small := r.Duo(weft.Config{}), r.Alloc(cuda.OnDevice, rig.Eager)
		_, remote := r.Expose(d.Y, r.Block("device", 2*rig.Eager).Buffer, d.A)
		r.OK(remote.PutBatch(r.Ctx, []weft.Block{{Buffer: small.Buffer()}, {Offset: rig.Eager, Buffer: small.Buffer()}}))
		r.Is(errors.New(d.A.Stats().GPU.NotDirect), nil, "lies among others")
	})
}

func TestGPUWrappedMemoryThatItsLibraryHasFreedIsRefused(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		d := r.Duo(weft.Config{})
		for _, size := range []int{100, rig.Large} {
			good, address := r.Block("device", size), r.Foreign.Alloc(size)
			_, remote := r.Expose(d.Y, good.Buffer, d.A)
			gone := r.Wrap(address, size, cuda.OnDevice).Buffer()
			r.Foreign.Free(address)
			defer r.Foreign.Free(r.Foreign.Alloc(size)) // It mostly has the same address.
			r.Is(remote.Put(r.Ctx, 0, gone), nil, "freed")
			r.Is(remote.Get(r.Ctx, 0, gone), nil, "freed")
			r.Is(remote.PutBatch(r.Ctx, []weft.Block{{Buffer: gone}}), nil, "freed")
			r.Is(cuda.Copy(good.Buffer, gone), nil, "freed")
			r.OK(d.A.StartSend(new(weft.Request), 1, good.Buffer))
			_, err := d.B.Recv(r.Ctx, 1, gone)
			r.Is(err, nil, "freed")
		}
	})
}

func TestGPUFreedPinnedMemoryDoesNotReachAMappedRegion(t *testing.T) {
	rig.OnGPU(t, func(r *rig.GPU) {
		d, host := r.Duo(weft.Config{}), r.Alloc(cuda.Pinned, 4096)
		region, err := d.Y.Allocate(8192, weft.CanRead|weft.CanWrite|weft.CanAtomic)
		_, mapped := r.Attached(region, err, d.A)
		gone := r.Wrap(host.Pointer(), 4096, cuda.Pinned).Buffer()
		r.OK(host.Free())
		r.Is(mapped.Put(r.Ctx, 8, gone), nil, "freed")
		r.Is(mapped.PutSignal(r.Ctx, 8, gone, weft.Signal{Value: 1}), nil, "freed")
		r.Is(mapped.Get(r.Ctx, 8, gone), nil, "freed")
		r.Is(mapped.PutBatch(r.Ctx, []weft.Block{{Buffer: gone}}), nil, "freed")
		r.Is(d.A.Send(r.Ctx, 1, gone), nil, "freed")
		r.Send(d.B, 1, 0, 100)
		_, err = d.A.Recv(r.Ctx, 1, gone)
		r.Is(err, nil, "freed")
		if region.Bytes()[0] != 0 {
			r.Fatal("a put that failed has set its signal")
		}
	})
}
