package weft_test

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
var takerRole = func() string {
	roles["gpu-taker"] = func(args []string) error {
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
	}
	return "gpu-taker"
}()

func (t *gpuTaker) obey(ctx context.Context) error {
	key := make([]byte, keyRoom)
	var r weft.Request
	st, err := t.ep.RecvMatch(ctx, anyTag, weft.Bytes(key))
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
		fmt.Println("poison:", bytes.IndexByte(held, poison) >= 0)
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
func (r *gpuRig) takerRegion(ep *weft.Endpoint, out weft.Buffer) *weft.Remote {
	r.Helper()
	key := make([]byte, keyRoom)
	r.ok(ep.Send(r.ctx, takeRegion, weft.Buffer{}))
	st, err := ep.Recv(r.ctx, takeRegion, weft.Bytes(key))
	r.ok(err)
	remote, err := ep.Attach(r.ctx, key[:st.Len])
	r.ok(err)
	r.ok(errors.Join(remote.Put(r.ctx, 0, out), remote.Flush(r.ctx)))
	if ep.Stats().GPU.Direct != 1 {
		r.Fatalf("the put was not direct: %+v", ep.Stats().GPU)
	}
	return remote
}

func TestGPUStoppedPeerGetsNoLaterContents(t *testing.T) {
	for _, kinds := range [][2]string{{"device", "device"}, {"pinned", "device"}, {"device", "pinned"}} {
		for _, ending := range []string{"put", "send", "get"} {
			t.Run(kinds[0]+"-"+kinds[1]+"-"+ending, func(t *testing.T) {
				onGPU(t, func(r *gpuRig) { r.endTransferToStoppedPeer(kinds[0], kinds[1], ending) })
			})
		}
	}
}

func (r *gpuRig) endTransferToStoppedPeer(from, to, ending string) {
	node, out := r.open(weft.Config{}), r.block(from, takerSize)
	ep, child := r.spawnOn(node, testproc.Spec{Role: takerRole, Env: []string{"TAKER_KIND=" + to}})
	remote := r.takerRegion(ep, out.set(make([]byte, takerSize)))
	var request weft.Request
	end := request.Cancel
	switch ending {
	case "put":
		child.Stop()
		r.ok(remote.StartPut(&request, 0, out.Buffer))
	case "send":
		r.ok(errors.Join(ep.Send(r.ctx, takeSend, weft.Buffer{}), ep.StartSend(&request, takeData, out.Buffer)))
		child.AwaitStop()
	default:
		region, err := node.Register(out.Buffer, weft.CanRead)
		r.ok(err)
		r.ok(ep.Send(r.ctx, takeGet, weft.Bytes(region.Key())))
		child.AwaitStop()
		end = func() { r.ok(region.Close()) }
	}
	time.Sleep(2 * moment) // This side tells the taker where to copy from.
	end()
	out.set(bytes.Repeat([]byte{poison}, takerSize))
	child.Signal(syscall.SIGCONT)
	r.ok(ep.Send(r.ctx, takeReport, weft.Buffer{}))
	if child.Line() != "poison: false" {
		r.Fatal("the peer has contents that the buffer was given afterwards")
	}
}

func TestGPUPutThatIsCancelledDuringItsCopyLeavesNoLaterContents(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		size, rounds := 2<<20, 30
		if gputest.Real() {
			size, rounds = 64<<20, 100 // The copy from pinned memory takes over a millisecond.
		}
		d, random := r.duo(weft.Config{}), rand.New(rand.NewPCG(7, 8))
		out, target := r.block("pinned", size), r.block("device", size)
		_, remote := r.expose(d.y, target.set(make([]byte, size)), d.a)
		source := out.memory.Bytes()[guard:][:size]
		for round := range rounds {
			var put weft.Request
			clear(source)
			r.ok(remote.StartPut(&put, 0, out.Buffer))
			time.Sleep(time.Duration(random.IntN(500)) * time.Microsecond)
			put.Cancel()
			for at := size - 1; at >= 0; at -= 64 << 10 {
				source[at] = poison
			}
			r.ok(d.a.Flush(r.ctx))
			if bytes.IndexByte(target.bytes(), poison) >= 0 {
				r.Fatalf("round %d: the region has contents that the buffer was given after the cancel", round)
			}
		}
	})
}

func TestGPUStreamThatIsReleasedEarlyPutsNoLaterContentsThroughAMapping(t *testing.T) {
	onParkedStreams(t, func(r *streamRig) {
		d, s, small, out := r.duo(weft.Config{}), r.stream(), r.block("device", 8), r.block("pinned", 100)
		region, err := d.y.Allocate(4096, weft.CanWrite|weft.CanAtomic)
		_, mapped := r.attached(region, err, d.a)
		theirs := r.foreign.Alloc(8)
		r.ok(d.a.StartRecv(new(weft.Request), anyTag, small.Buffer))
		r.ok(s.add(out, out, 0, 20*moment)) // The put begins when its node's lock is stuck.
		r.ok(s.Enqueue(r.ctx, cuda.PutSignal(mapped, 8, out.Buffer, weft.Signal{Value: 1})))
		r.ok(s.add(out, out, 1, 0))
		freed := r.freeElsewhere(theirs)
		r.send(d.b, 1, 0, 8) // Its upload holds that lock until the stream is released.
		r.ok(<-freed)
		err = s.Sync(r.ctx)
		signal, first := region.Bytes()[0], region.Bytes()[8]
		if first == poison+1 || signal != 0 && first != poison {
			r.Fatalf("the region has the signal %d and the byte %#x, and the stream the error %v", signal, first, err)
		}
	})
}

func TestGPUMemoryIsFreedOnlyWhenItsPeerHasUnmappedIt(t *testing.T) {
	for _, peer := range []string{"goes on", "stays stopped"} {
		onGPU(t, func(r *gpuRig) {
			if peer == "stays stopped" && testing.Short() {
				return
			}
			ep, child := r.spawn(takerRole)
			m := r.alloc(cuda.OnDevice, takerSize)
			r.takerRegion(ep, m.Buffer())
			before, err := libcuda.Describe(m.Pointer())
			r.ok(err)
			isFreed := func() bool {
				now, _ := libcuda.Describe(m.Pointer())
				return now.ID != before.ID
			}
			child.Stop()
			r.ok(m.Free())
			if isFreed() {
				r.Fatal("the memory was freed while the peer mapped it")
			}
			if peer == "goes on" {
				child.Signal(syscall.SIGCONT)
			}
			r.eventually("the memory is freed, though the peer "+peer, isFreed)
		})
	}
}

func TestGPUAllocWaitsForMemoryThatAPeerHasYetToUnmap(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		ep, _ := r.spawn(takerRole)
		size := r.free() / 3 * 2
		m := r.alloc(cuda.OnDevice, size)
		r.takerRegion(ep, m.Slice(0, takerSize))
		r.ok(m.Free())
		r.alloc(cuda.OnDevice, size)
	})
}

func TestGPUPeerIsGivenNoBlockThatAllocSharesOut(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		const block = 2 << 20
		for _, size := range []int{eager + 1, block + 1} {
			p, err := libcuda.Describe(r.alloc(cuda.OnDevice, size).Pointer())
			r.ok(err)
			if p.Size%block != 0 || gputest.Real() && p.Base%block != 0 {
				r.Errorf("%d bytes lie in %d at %#x, which leaves room for neighbours", size, p.Size, p.Base)
			}
		}
		d, small := r.duo(weft.Config{}), r.alloc(cuda.OnDevice, eager)
		_, remote := r.expose(d.y, r.block("device", 2*eager).Buffer, d.a)
		r.ok(remote.PutBatch(r.ctx, []weft.Block{{Buffer: small.Buffer()}, {Offset: eager, Buffer: small.Buffer()}}))
		r.is(errors.New(d.a.Stats().GPU.NotDirect), nil, "lies among others")
	})
}

func TestGPUWrappedMemoryThatItsLibraryHasFreedIsRefused(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		d := r.duo(weft.Config{})
		for _, size := range []int{100, large} {
			good, address := r.block("device", size), r.foreign.Alloc(size)
			_, remote := r.expose(d.y, good.Buffer, d.a)
			gone := r.wrap(address, size, cuda.OnDevice).Buffer()
			r.foreign.Free(address)
			defer r.foreign.Free(r.foreign.Alloc(size)) // It mostly has the same address.
			r.is(remote.Put(r.ctx, 0, gone), nil, "freed")
			r.is(remote.Get(r.ctx, 0, gone), nil, "freed")
			r.is(remote.PutBatch(r.ctx, []weft.Block{{Buffer: gone}}), nil, "freed")
			r.is(cuda.Copy(good.Buffer, gone), nil, "freed")
			r.ok(d.a.StartSend(new(weft.Request), 1, good.Buffer))
			_, err := d.b.Recv(r.ctx, 1, gone)
			r.is(err, nil, "freed")
		}
	})
}

func TestGPUFreedPinnedMemoryDoesNotReachAMappedRegion(t *testing.T) {
	onGPU(t, func(r *gpuRig) {
		d, host := r.duo(weft.Config{}), r.alloc(cuda.Pinned, 4096)
		region, err := d.y.Allocate(8192, weft.CanRead|weft.CanWrite|weft.CanAtomic)
		_, mapped := r.attached(region, err, d.a)
		gone := r.wrap(host.Pointer(), 4096, cuda.Pinned).Buffer()
		r.ok(host.Free())
		r.is(mapped.Put(r.ctx, 8, gone), nil, "freed")
		r.is(mapped.PutSignal(r.ctx, 8, gone, weft.Signal{Value: 1}), nil, "freed")
		r.is(mapped.Get(r.ctx, 8, gone), nil, "freed")
		r.is(mapped.PutBatch(r.ctx, []weft.Block{{Buffer: gone}}), nil, "freed")
		r.is(d.a.Send(r.ctx, 1, gone), nil, "freed")
		r.send(d.b, 1, 0, 100)
		_, err = d.a.Recv(r.ctx, 1, gone)
		r.is(err, nil, "freed")
		if region.Bytes()[0] != 0 {
			r.Fatal("a put that failed has set its signal")
		}
	})
}
