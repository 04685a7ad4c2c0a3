package rdma

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests run over testdata/efa.c, which has EFA's limits. Its devices must claim to do reads and writes.

// efaState is one of that library's states. They are in the order of its enumeration.
type efaState uintptr

const (
	efaDown efaState = iota
	efaBulkDown
	efaFailing
	efaFull
	efaDeviceRDMA
	efaBadPackets
	efaEventsRead
	efaClosed
	efaDMABufs
	efaDeepestQueue
	efaEndpoints
)

type efaRig struct {
	*rig.Rig
	library ffi.Library
}

func onEFA(t *testing.T) efaRig {
	t.Helper()
	r := overOFI(t)
	library, err := ffi.Open(os.Getenv("WEFT_TEST_LIBFABRIC"))
	if err != nil || library.Find("efa_get") == 0 {
		t.Skip("it runs in scripts/test-rdma.sh")
	}
	return efaRig{r, library}
}

func (r efaRig) get(s efaState) int { return int(r.library.Find("efa_get").Call(uintptr(s))) }

// set sets a state until the end of the test.
func (r efaRig) set(s efaState, value int) {
	before := r.library.Find("efa_set").Call(uintptr(s), uintptr(value))
	r.Cleanup(func() { r.library.Find("efa_set").Call(uintptr(s), before) })
}

func efaDevices(numbers ...int) (names []string) {
	for _, n := range numbers {
		names = append(names, fmt.Sprint("efa_", n))
	}
	return names
}

// devicesInUse returns the devices of an endpoint's rails.
func devicesInUse(ep *weft.Endpoint) (names []string) {
	for _, rail := range ep.Path().Rails {
		if rail.Reason == "" {
			names = append(names, rail.Name[len("efa, "):])
		}
	}
	return names
}

func (r efaRig) requireDevices(ep *weft.Endpoint, numbers ...int) {
	r.Helper()
	if !slices.Equal(devicesInUse(ep), efaDevices(numbers...)) {
		r.Fatalf("the path is %v, want the devices %v", ep.Path(), numbers)
	}
}

func (r efaRig) passLarge(a, b *weft.Endpoint, id int) {
	r.Helper()
	send := r.StartSend(a, 1, id, rig.Large)
	r.Recv(b, 1, id, rig.Large)
	r.Wait(send)
}

func TestEFAHasMorePeersThanItsDeviceHasEndpoints(t *testing.T) {
	r := onEFA(t)
	cfg := weft.Config{Devices: efaDevices(5)}
	endpoints := connectMany(r.Rig, r.Open(cfg), echoServer(r.Rig, cfg), 300)
	echoAll(r.Rig, endpoints, 8)
	echoAll(r.Rig, endpoints, 2*rig.Eager)
	if n := r.get(efaEndpoints + 5); n != 4 {
		r.Errorf("two nodes have %d endpoints on the device", n)
	}
	if depth := r.get(efaDeepestQueue); depth > 1024 {
		r.Errorf("a queue has %d entries, and the provider's pools as many packets", depth)
	}
}

func TestEFAGivesEightRanksItsThirtyTwoDevices(t *testing.T) {
	r := onEFA(t)
	taken := map[string]bool{}
	for rank := range 8 {
		t.Setenv("LOCAL_RANK", fmt.Sprint(rank))
		a, b := r.PairWith(weft.Config{Rails: 4})
		r.passLarge(a, b, rank)
		requireCounts(r.Rig, b, 1, 0)
		for _, name := range devicesInUse(a) {
			taken[name] = true
		}
	}
	if len(taken) != 32 {
		r.Fatalf("the ranks took %v", taken)
	}
}

func TestEFATriesTheNextDevice(t *testing.T) {
	r := onEFA(t)
	t.Setenv("LOCAL_RANK", "0")
	r.set(efaFull, 1<<1)
	r.set(efaDown, 1<<2)
	x, y := r.Open(weft.Config{Devices: efaDevices(1, 2, 3, 4)}), r.Open(weft.Config{Devices: efaDevices(8, 9)})
	a, b := r.Join(x, y)
	r.requireDevices(a, 3, 4)
	r.requireDevices(b, 9, 8)
	r.Is(errors.New(a.Path().String()), nil, "not on efa, efa_1: fi_endpoint", "not on efa, efa_2: no packet crossed")
	r.passLarge(a, b, 1)
	requireCounts(r.Rig, b, 1, 0)

	a, _ = r.Join(x, y)
	if slices.ContainsFunc(a.Path().Rails, func(rail weft.Transport) bool { return rail.Name == "efa, efa_2" }) {
		r.Fatalf("the next endpoint tried the dead device again: %v", a.Path())
	}
	_, err := weft.Open(weft.Config{Transports: []string{"ofi"}, Devices: []string{"mlx5_0"}})
	r.Is(err, errors.ErrUnsupported, "Devices names none", "efa_0")
}

func TestEFATakesAFailedRailUpAgain(t *testing.T) {
	r := onEFA(t)
	t.Setenv("LOCAL_RANK", "0")
	a, b := r.PairWith(weft.Config{Devices: efaDevices(1, 2), RailTimeout: 300 * time.Millisecond})
	r.set(efaDown, 1<<2)
	for id := range 4 { // These go in full packets, which are striped.
		send := r.StartSend(a, 1, id, rig.Eager)
		r.Recv(b, 1, id, rig.Eager)
		r.Wait(send)
	}
	r.requireDevices(b, 1)
	r.passLarge(a, b, 1)
	requireCounts(r.Rig, b, 1, 0)

	r.set(efaDown, 0)
	r.Eventually("the rail is back", func() bool { return len(devicesInUse(a))+len(devicesInUse(b)) == 4 })
	r.passLarge(a, b, 2)
	requireCounts(r.Rig, b, 2, 0)
	if n := r.get(efaEndpoints + 2); n != 4 {
		r.Fatalf("two nodes have %d endpoints on the device that is back", n)
	}
}

// failSends has a rail on device 2 fail by a send of a's, and returns when both sides have given it up.
func (r efaRig) failSends(a, b *weft.Endpoint) {
	r.Helper()
	r.set(efaFailing, 1<<2)
	r.Eventually("the rail has failed", func() bool {
		send := r.StartSend(a, 1, 1, rig.Eager) // This goes in full packets, which are striped.
		r.Recv(b, 1, 1, rig.Eager)
		r.Wait(send)
		return a.Stats().RDMA.RailsLost > 0 && b.Stats().RDMA.RailsLost > 0
	})
	r.set(efaFailing, 0)
}

func TestEFATakesARailUpOnANewEndpointAfterASendHasFailed(t *testing.T) {
	r := onEFA(t)
	t.Setenv("LOCAL_RANK", "0")
	cfg := weft.Config{Devices: efaDevices(1, 2)}
	x, y := r.Open(cfg), r.Open(cfg)
	r.Join(x, y) // This link keeps the old endpoints open.
	a, b := r.Join(x, y)
	r.failSends(a, b)
	r.Eventually("the rail is back", func() bool { return len(devicesInUse(a))+len(devicesInUse(b)) == 4 })
	r.Talks(a, b)
}

func TestEFADialsOnANewEndpointAfterASendHasFailed(t *testing.T) {
	r := onEFA(t)
	t.Setenv("LOCAL_RANK", "0")
	cfg := weft.Config{Devices: efaDevices(1, 2)}
	x, y := r.Open(cfg), r.Open(cfg)
	r.failSends(r.Join(x, y))
	a, b := r.Join(x, y)
	r.requireDevices(a, 1, 2)
	r.requireDevices(b, 1, 2)
	if rails := b.Path().Rails; len(rails) != 2 {
		r.Errorf("the side whose endpoint is sound has passed a device over: %v", rails)
	}
	r.Talks(a, b)
}

func TestEFARemovesNoAddress(t *testing.T) {
	r := onEFA(t)
	cfg := weft.Config{Devices: efaDevices(1)}
	node := r.Open(cfg)
	a, b := r.Join(node, r.Open(cfg))
	for range 66 { // On other providers, unused addresses are removed after 64.
		peer := r.Open(cfg)
		ep, _ := r.Join(node, peer)
		ep.Abort()
		_ = peer.Close() // Its endpoint has just been cut off.
	}
	r.Talks(a, b)
}

func TestEFALeavesADeviceOnWhichATransferStalls(t *testing.T) {
	r := onEFA(t)
	a, b := r.PairWith(weft.Config{Devices: efaDevices(1, 2), RailTimeout: time.Second})
	r.set(efaBulkDown, 1<<2)
	r.passLarge(a, b, 1)
	r.Is(errors.New(a.Stats().RDMA.Copied+b.Stats().RDMA.Copied), nil, "no progress")
	r.passLarge(a, b, 2)
	requireCounts(r.Rig, b, 1, 0)
}

func TestEFAFreesTheBuffersOfAMessageThatIsCancelled(t *testing.T) {
	r := onEFA(t)
	a, b := r.PairWith(weft.Config{Devices: efaDevices(1)})
	r.passLarge(a, b, 1)
	r.set(efaBulkDown, 1<<1)
	out, in := rig.Payload(2, rig.Large), make([]byte, rig.Large)
	var send, recv weft.Request
	r.OK(errors.Join(a.StartSend(&send, 1, weft.Bytes(out)), b.StartRecv(&recv, weft.Match{Tag: 1}, weft.Bytes(in))))
	r.StillPending(&send)
	send.Cancel()
	r.Fails(&recv, weft.ErrInterrupted)
	copy(out, bytes.Repeat([]byte{0xee}, len(out)))
	clear(in)
	r.set(efaBulkDown, 0)
	r.passLarge(a, b, 3)
	requireCounts(r.Rig, b, 2, 0)
	r.Same("the receive's buffer", in, make([]byte, len(in)))
}

func TestEFAKeepsItsEndpointAsARegionCloses(t *testing.T) {
	r := onEFA(t)
	x := rig.NewAccess(r.Rig, false)
	region, remote := x.Share(rig.Large, rig.AllRights)
	r.OK(remote.Put(r.Ctx, 0, weft.Bytes(rig.Payload(1, rig.Large))))
	requireCounts(r.Rig, x.A, 0, 1)
	before := r.get(efaClosed)
	r.OK(region.Close())
	if n := r.get(efaClosed) - before; n != 0 {
		r.Fatalf("%d endpoints were closed", n)
	}
}

func TestEFASurvivesErrorsThatBelongToNoOperation(t *testing.T) {
	r := onEFA(t)
	a, b := r.Pair()
	r.set(efaEventsRead, 0)
	r.set(efaBadPackets, 20)
	r.Eventually("the errors have been read", func() bool {
		r.Talks(a, b)
		return r.get(efaEventsRead) == 20
	})
	if lost := a.Stats().RDMA.RailsLost; lost != 0 {
		r.Fatalf("%d rails were lost", lost)
	}
}

var listenerRole = rig.Role("ofi-listener", func([]string) error {
	_, _, err := rig.ListenAndAnnounce()
	testproc.AwaitCue()
	return err
})

func TestEFARefusesAPeerWithAnotherProtocol(t *testing.T) {
	r := onEFA(t)
	peer := testproc.Start(r, testproc.Spec{Role: listenerRole, Env: append(r.Env(), "WEFT_TEST_EFA_PROTOCOL=5")})
	_, err := r.Open(weft.Config{}).Dial(r.Ctx, peer.Line())
	r.Is(err, errors.ErrUnsupported, "version 4, on the fabric efa", "version 5")
}

func TestEFAReachesGPUMemory(t *testing.T) {
	const size = 300 << 10
	for _, kind := range []string{"device", "foreign", "pooled"} {
		t.Run(kind, func(t *testing.T) {
			e := onEFA(t)
			e.set(efaDMABufs, 0)
			rig.WithGPU(func(r *rig.GPU) {
				d := r.Duo(weft.Config{})
				out, in, target := r.Block(kind, size), r.Block(kind, size), r.Block(kind, size)
				r.Carry(d, out.Set(rig.Payload(1, size)), in.Buffer)
				in.Holds(rig.Payload(1, size), "a message")
				_, remote := r.Expose(d.Y, target.Buffer, d.A)
				r.OK(remote.Put(r.Ctx, 0, out.Set(rig.Payload(2, size))))
				r.OK(remote.Get(r.Ctx, 0, in.Buffer))
				target.Holds(rig.Payload(2, size), "a put")
				in.Holds(rig.Payload(2, size), "a get")
				if stats := d.A.Stats().GPU; stats != (weft.GPUStats{Direct: 3}) || e.get(efaDMABufs) == 0 {
					r.Fatalf("the stats are %+v, after %d dma-bufs", stats, e.get(efaDMABufs))
				}
			})(e.Rig)
		})
	}
}
