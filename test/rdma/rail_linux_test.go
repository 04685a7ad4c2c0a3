package rdma

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests need the two soft-RoCE devices of scripts/rdma-vm, which they unplug.

func inVM(t *testing.T) *rig.Rig {
	t.Helper()
	if os.Getenv("WEFT_TEST_VM") == "" {
		t.Skip("it runs in scripts/test-rdma.sh")
	}
	return rig.New(t, "verbs")
}

func ip(r *rig.Rig, args string) {
	r.Helper()
	if out, err := exec.Command("ip", strings.Fields(args)...).CombinedOutput(); err != nil {
		r.Fatalf("ip %s: %v: %s", args, err, out)
	}
}

// unplug takes a rail's link down until the test ends.
func unplug(r *rig.Rig, i int) {
	r.Helper()
	ip(r, fmt.Sprintf("link set d%d down", i))
	r.Cleanup(func() { ip(r, fmt.Sprintf("link set d%d up", i)); time.Sleep(10 * rig.Moment) })
}

func railsOf(ep *weft.Endpoint) (inUse []string) {
	for _, rail := range ep.Path().Rails {
		if name, _, _ := strings.Cut(rail.Name, ":"); rail.Reason == "" {
			inUse = append(inUse, name)
		}
	}
	return inUse
}

func requireRails(r *rig.Rig, ep *weft.Endpoint, rails ...string) {
	r.Helper()
	if !slices.Equal(railsOf(ep), rails) {
		r.Fatalf("the path is %v, want it on %v", ep.Path(), rails)
	}
}

func TestVerbsSaysWhichDevicesItUses(t *testing.T) {
	r := inVM(t)
	a, _ := r.Pair()
	requireRails(r, a, "rxe0", "rxe1")
	r.Is(errors.New(a.Path().String()), nil, "on rxe0:1:1, RoCE v2, 192.0.2.1, inline up to")
	a, _ = r.PairWith(weft.Config{Rails: 1})
	requireRails(r, a, "rxe0")
	a, _ = r.PairWith(weft.Config{Devices: []string{"rxe1:1"}})
	requireRails(r, a, "rxe1")

	// The route of the handshake decides.
	l, err := r.Open(weft.Config{Rails: 1, Insecure: true}).Listen("192.0.2.2:0")
	r.OK(err)
	requireRails(r, r.Dial(r.Open(weft.Config{}), l.Addr().String()), "rxe1")

	_, err = weft.Open(weft.Config{Transports: []string{"verbs"}, Devices: []string{"mlx5_0"}})
	r.Is(err, errors.ErrUnsupported, "devices, which are rxe0, rxe1")
}

func TestVerbsIsPassedOverIfNoPacketCrosses(t *testing.T) {
	r := inVM(t)
	r.Path = ""
	on := func(device string) *weft.Node {
		return r.Open(weft.Config{
			Transports: []string{"verbs", "tcp"}, Devices: []string{device}, RailTimeout: 300 * time.Millisecond,
		})
	}
	a, _ := r.Join(on("rxe0"), on("rxe1"))
	r.Is(errors.New(a.Path().String()), nil, "tcp, eager", "not verbs: rxe0:1:1", "no route between the two addresses")
}

// underTraffic calls act while messages, puts, gets and atomic operations are on their way, and
// requires that each takes effect once, in order.
func underTraffic(r *rig.Rig, y *weft.Node, a, b *weft.Endpoint, act func()) {
	r.Helper()
	region, err := y.Allocate(8+rig.Large, rig.AllRights)
	r.OK(err)
	defer region.Close()
	remote, err := a.Attach(r.Ctx, region.Key())
	r.OK(err)
	ctx, stop := context.WithCancel(r.Ctx)
	defer stop()
	counted := rig.Async(func() error {
		for want := uint64(0); ctx.Err() == nil; want++ {
			if got, err := remote.FetchAtomic(r.Ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1}); err != nil || got != want {
				return fmt.Errorf("addition %d found %d, with error %w", want, got, err)
			}
		}
		return nil
	})
	accessed := rig.Async(func() error {
		for id, got := 0, make([]byte, rig.Large); ctx.Err() == nil; id++ {
			want := rig.Payload(id, rig.Large)
			err := errors.Join(remote.Put(r.Ctx, 8, weft.Bytes(want)), a.Fence(r.Ctx), remote.Get(r.Ctx, 8, weft.Bytes(got)))
			if err != nil || !bytes.Equal(got, want) {
				return fmt.Errorf("put %d came back as other bytes, or with the error %w", id, err)
			}
		}
		return nil
	})
	begun := make(chan struct{})
	messaged := rig.Async(func() error {
		begin := sync.OnceFunc(func() { close(begun) })
		defer begin()
		sizes := []int{9 << 20, 8, rig.Eager, 9 << 20, 100}
		sends, got := make([]weft.Request, len(sizes)), make([]byte, sizes[0])
		var out [][]byte
		for id, size := range sizes {
			out = append(out, rig.Payload(id, size))
		}
		var err error
		for more := true; more && err == nil; {
			more = ctx.Err() == nil // so a whole round follows act
			for i := range sends {
				err = errors.Join(err, a.StartSend(&sends[i], 1, weft.Bytes(out[i])))
			}
			for i := 0; i < len(sends) && err == nil; i++ {
				st, recvErr := b.Recv(r.Ctx, 1, weft.Bytes(got))
				_, sendErr := sends[i].Wait(r.Ctx)
				err = errors.Join(recvErr, sendErr)
				if err == nil && !bytes.Equal(got[:st.Len], out[i]) {
					err = fmt.Errorf("message %d of a round came as %d other bytes", i, st.Len)
				}
				clear(got[:st.Len])
				begin()
			}
		}
		return err
	})
	<-begun
	act()
	stop()
	r.OK(errors.Join(<-messaged, <-counted, <-accessed))
}

func TestVerbsCarriesOnWhenRailsFail(t *testing.T) {
	r := inVM(t)
	r.Path = ""
	cfg := weft.Config{Transports: []string{"verbs", "tcp"}}
	x, y := r.Open(cfg), r.Open(cfg)
	a, b := r.Join(x, y)
	underTraffic(r, y, a, b, func() { unplug(r, 0) })
	requireRails(r, a, "rxe1")
	r.Is(errors.New(a.Path().String()), nil, "not on rxe0", "its port has gone down")
	underTraffic(r, y, a, b, func() { unplug(r, 1) })
	requireRails(r, b, "tcp")
	r.OK(a.Close())
}

func TestVerbsTakesAFailedRailUpAgain(t *testing.T) {
	r := inVM(t)
	x, y, a, b := r.Nodes(weft.Config{})
	region := r.Region(y, true, rig.Large, rig.AllRights)
	remote := r.Attach(a, region.Key())
	underTraffic(r, y, a, b, func() {
		unplug(r, 0)
		r.Eventually("the rail is given up", func() bool { return len(railsOf(a)) == 1 })
		ip(r, "link set d0 up")
		r.Eventually("the rail is back", func() bool { return len(railsOf(a)) == 2 && len(railsOf(b)) == 2 })
	})

	// The key is from before the failure, and only the rail that is back can carry the put.
	unplug(r, 1)
	r.Eventually("the other rail is given up", func() bool { return len(railsOf(a)) == 1 && len(railsOf(b)) == 1 })
	requireRails(r, a, "rxe0")
	before := a.Stats().RDMA.Native
	r.Eventually("a put is native", func() bool {
		r.OK(errors.Join(remote.Put(r.Ctx, 0, weft.Bytes(rig.Payload(1, rig.Large))), a.Flush(r.Ctx)))
		return a.Stats().RDMA.Native > before
	})
	r.Same("the region", region.Bytes(), rig.Payload(1, rig.Large))
	r.OK(errors.Join(x.Close(), y.Close()))
}

// A device says nothing of a broken route, so only its retries find that.
func TestVerbsGivesUpASilentRail(t *testing.T) {
	r := inVM(t)
	cfg := weft.Config{RailTimeout: 500 * time.Millisecond}
	x, y := r.Open(cfg), r.Open(cfg)
	a, b := r.Join(x, y)
	r.Cleanup(func() { ip(r, "addr add 192.0.2.2/32 dev d1"); time.Sleep(10 * rig.Moment) })
	underTraffic(r, y, a, b, func() { ip(r, "addr del 192.0.2.2/32 dev d1") })
	requireRails(r, a, "rxe0")
}

func TestVerbsFailsInWordsWhenItsLastRailDoes(t *testing.T) {
	r := inVM(t)
	var receives []*rig.Receive
	for range 3 { // only one of them reads the device's event
		a, _ := r.PairWith(weft.Config{Rails: 1})
		receives = append(receives, r.StartRecv(a, rig.AnyTag, 8))
	}
	r.StillPending(&receives[2].Request)
	unplug(r, 0)
	for _, rx := range receives {
		r.Fails(&rx.Request, weft.ErrPeerLost, "rxe0", "its port has gone down")
	}
}

// limitedRole declares a child that plays a role as an ordinary user, with little locked memory.
func limitedRole(name, plays string, limit uint64) string {
	return rig.Role(name, func(args []string) error {
		if os.Getuid() != 0 {
			return rig.Play(plays, args)
		}
		locked := unix.Rlimit{Cur: limit, Max: limit}
		if err := errors.Join(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &locked), syscall.Setuid(12345)); err != nil {
			return err
		}
		// Setuid gives each thread credentials of its own, and a device's file takes only its opener's.
		return syscall.Exec("/proc/self/exe", os.Args, os.Environ())
	})
}

var frugalRole = limitedRole("frugal", rig.EchoRole, 64<<10)

func TestVerbsNamesTheLimitOnLockedMemory(t *testing.T) {
	r := inVM(t)
	r.Path = ""
	node := r.Open(weft.Config{Transports: []string{"verbs", "tcp"}, Insecure: true})
	ep, _ := r.SpawnOn(node, testproc.Spec{Role: frugalRole})
	r.Is(errors.New(ep.Path().String()), nil,
		"tcp, eager", "the limit on locked memory is 64 KiB", "needs 536 KiB", "ulimit -l")
	r.Echoes(ep, 1, 100)
}

// Endpoints come and go on one shared receive queue, and leave it all its buffers.
func TestVerbsEndpointsShareTheirBuffers(t *testing.T) {
	r := inVM(t)
	x, y := r.Open(weft.Config{Rails: 1}), r.Open(weft.Config{})
	a, b := r.Join(x, y)
	out, in := make([]byte, rig.Large), make([]byte, rig.Large)
	r.Pass(a, b, weft.Bytes(out), weft.Bytes(in))
	one := pinnedBytes(r)
	for round := range 20 {
		c, d := r.Join(x, y)
		r.OK(d.StartRecv(new(weft.Request), rig.AnyTag, weft.Bytes(in)))
		r.OK(c.StartSend(new(weft.Request), 1, weft.Bytes(out)))
		r.Send(a, 1, round, rig.Eager)
		r.Recv(b, 1, round, rig.Eager)
		c.Abort()
		d.Abort()
	}
	if pinnedBytes(r) > one+3<<20 {
		r.Fatalf("two endpoints pinned %d bytes, and now %d", one, pinnedBytes(r))
	}
	r.OK(errors.Join(x.Close(), y.Close()))
	if pinnedBytes(r) != 0 {
		r.Fatalf("%d bytes are still pinned", pinnedBytes(r))
	}
}

// This runs last and by itself, since the device does not come back.
func TestVerbsOutlivesADeletedRail(t *testing.T) {
	r := inVM(t)
	r.OK(r.Open(weft.Config{}).Close()) // the runtime opens its poller once
	before := rig.OpenFiles()
	x, y := r.Open(weft.Config{}), r.Open(weft.Config{})
	a, b := r.Join(x, y)
	requireRails(r, a, "rxe0", "rxe1")
	var deleted <-chan error
	underTraffic(r, y, a, b, func() {
		deleted = rig.Async(exec.Command("ip", "link", "del", "d1").Run) // it waits for the device's users
		r.Eventually("the rail is given up", func() bool { return !slices.Contains(railsOf(a), "rxe1") })
		requireRails(r, a, "rxe0")
	})
	r.OK(<-deleted)
	requireRails(r, b, "rxe0")
	r.OK(errors.Join(x.Close(), y.Close()))
	if after := rig.OpenFiles(); after > before {
		r.Fatalf("%d descriptors have become %d", before, after)
	}
}
