package weft_test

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
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests need the two soft-RoCE devices of scripts/rdma-vm, which they unplug.

func inVM(t *testing.T) *rig {
	t.Helper()
	if os.Getenv("WEFT_TEST_VM") == "" {
		t.Skip("it runs in scripts/test-rdma.sh")
	}
	return newRig(t, "verbs")
}

func (r *rig) ip(args string) {
	r.Helper()
	if out, err := exec.Command("ip", strings.Fields(args)...).CombinedOutput(); err != nil {
		r.Fatalf("ip %s: %v: %s", args, err, out)
	}
}

// unplug takes a rail's link down until the test ends.
func (r *rig) unplug(i int) {
	r.Helper()
	r.ip(fmt.Sprintf("link set d%d down", i))
	r.Cleanup(func() { r.ip(fmt.Sprintf("link set d%d up", i)); time.Sleep(10 * moment) })
}

func railsOf(ep *weft.Endpoint) (inUse []string) {
	for _, rail := range ep.Path().Rails {
		if name, _, _ := strings.Cut(rail.Name, ":"); rail.Reason == "" {
			inUse = append(inUse, name)
		}
	}
	return inUse
}

func (r *rig) uses(ep *weft.Endpoint, rails ...string) {
	r.Helper()
	if !slices.Equal(railsOf(ep), rails) {
		r.Fatalf("the path is %v, want it on %v", ep.Path(), rails)
	}
}

func TestVerbsSaysWhichDevicesItUses(t *testing.T) {
	r := inVM(t)
	a, _ := r.pair()
	r.uses(a, "rxe0", "rxe1")
	r.is(errors.New(a.Path().String()), nil, "on rxe0:1:1, RoCE v2, 192.0.2.1, inline up to")
	a, _ = r.pairWith(weft.Config{Rails: 1})
	r.uses(a, "rxe0")
	a, _ = r.pairWith(weft.Config{Devices: []string{"rxe1:1"}})
	r.uses(a, "rxe1")

	// The route of the handshake decides.
	l, err := r.open(weft.Config{Rails: 1, Insecure: true}).Listen("192.0.2.2:0")
	r.ok(err)
	r.uses(r.dial(r.open(weft.Config{}), l.Addr().String()), "rxe1")

	_, err = weft.Open(weft.Config{Transports: []string{"verbs"}, Devices: []string{"mlx5_0"}})
	r.is(err, errors.ErrUnsupported, "devices, which are rxe0, rxe1")
}

func TestVerbsIsPassedOverIfNoPacketCrosses(t *testing.T) {
	r := inVM(t)
	r.path = ""
	on := func(device string) *weft.Node {
		return r.open(weft.Config{Transports: []string{"verbs", "tcp"}, Devices: []string{device}, RailTimeout: 300 * time.Millisecond})
	}
	a, _ := r.join(on("rxe0"), on("rxe1"))
	r.is(errors.New(a.Path().String()), nil, "tcp, eager", "not verbs: rxe0:1:1", "no route between the two addresses")
}

// underTraffic calls act while messages, puts, gets and atomic operations are on their way, and
// requires that each takes effect once, in order.
func (r *rig) underTraffic(y *weft.Node, a, b *weft.Endpoint, act func()) {
	r.Helper()
	region, err := y.Allocate(8+large, allRights)
	r.ok(err)
	defer region.Close()
	remote, err := a.Attach(r.ctx, region.Key())
	r.ok(err)
	ctx, stop := context.WithCancel(r.ctx)
	defer stop()
	counted := async(func() error {
		for want := uint64(0); ctx.Err() == nil; want++ {
			if got, err := remote.FetchAtomic(r.ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1}); err != nil || got != want {
				return fmt.Errorf("addition %d found %d, with error %w", want, got, err)
			}
		}
		return nil
	})
	accessed := async(func() error {
		for id, got := 0, make([]byte, large); ctx.Err() == nil; id++ {
			want := payload(id, large)
			err := errors.Join(remote.Put(r.ctx, 8, weft.Bytes(want)), a.Fence(r.ctx), remote.Get(r.ctx, 8, weft.Bytes(got)))
			if err != nil || !bytes.Equal(got, want) {
				return fmt.Errorf("put %d came back as other bytes, or with the error %w", id, err)
			}
		}
		return nil
	})
	begun := make(chan struct{})
	messaged := async(func() error {
		begin := sync.OnceFunc(func() { close(begun) })
		defer begin()
		sizes := []int{9 << 20, 8, eager, 9 << 20, 100}
		sends, got := make([]weft.Request, len(sizes)), make([]byte, sizes[0])
		var out [][]byte
		for id, size := range sizes {
			out = append(out, payload(id, size))
		}
		var err error
		for more := true; more && err == nil; {
			more = ctx.Err() == nil // so a whole round follows act
			for i := range sends {
				err = errors.Join(err, a.StartSend(&sends[i], 1, weft.Bytes(out[i])))
			}
			for i := 0; i < len(sends) && err == nil; i++ {
				st, recvErr := b.Recv(r.ctx, 1, weft.Bytes(got))
				_, sendErr := sends[i].Wait(r.ctx)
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
	r.ok(errors.Join(<-messaged, <-counted, <-accessed))
}

func TestVerbsCarriesOnWhenRailsFail(t *testing.T) {
	r := inVM(t)
	r.path = ""
	cfg := weft.Config{Transports: []string{"verbs", "tcp"}}
	x, y := r.open(cfg), r.open(cfg)
	a, b := r.join(x, y)
	r.underTraffic(y, a, b, func() { r.unplug(0) })
	r.uses(a, "rxe1")
	r.is(errors.New(a.Path().String()), nil, "not on rxe0", "its port has gone down")
	r.underTraffic(y, a, b, func() { r.unplug(1) })
	r.uses(b, "tcp")
	r.ok(a.Close())
}

// A device says nothing of a broken route, so only its retries find that.
func TestVerbsGivesUpASilentRail(t *testing.T) {
	r := inVM(t)
	cfg := weft.Config{RailTimeout: 500 * time.Millisecond}
	x, y := r.open(cfg), r.open(cfg)
	a, b := r.join(x, y)
	r.Cleanup(func() { r.ip("addr add 192.0.2.2/32 dev d1"); time.Sleep(10 * moment) })
	r.underTraffic(y, a, b, func() { r.ip("addr del 192.0.2.2/32 dev d1") })
	r.uses(a, "rxe0")
}

func TestVerbsFailsInWordsWhenItsLastRailDoes(t *testing.T) {
	r := inVM(t)
	var receives []*receive
	for range 3 { // only one of them reads the device's event
		a, _ := r.pairWith(weft.Config{Rails: 1})
		receives = append(receives, r.startRecv(a, anyTag, 8))
	}
	r.stillPending(&receives[2].Request)
	r.unplug(0)
	for _, rx := range receives {
		r.fails(&rx.Request, weft.ErrPeerLost, "rxe0", "its port has gone down")
	}
}

// limitedRole declares a child that plays a role as an ordinary user, with little locked memory.
func limitedRole(name, plays string, limit uint64) string {
	roles[name] = func(args []string) error {
		if os.Getuid() != 0 {
			return roles[plays](args)
		}
		if err := errors.Join(unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: limit}), syscall.Setuid(12345)); err != nil {
			return err
		}
		// Setuid gives each thread credentials of its own, and a device's file takes only its opener's.
		return syscall.Exec("/proc/self/exe", os.Args, os.Environ())
	}
	return name
}

var frugalRole = limitedRole("frugal", echoRole, 64<<10)

func TestVerbsNamesTheLimitOnLockedMemory(t *testing.T) {
	r := inVM(t)
	r.path = ""
	ep, _ := r.spawnOn(r.open(weft.Config{Transports: []string{"verbs", "tcp"}, Insecure: true}), testproc.Spec{Role: frugalRole})
	r.is(errors.New(ep.Path().String()), nil, "tcp, eager", "the limit on locked memory is 64 KiB", "needs 716 KiB", "ulimit -l")
	r.echoes(ep, 1, 100)
}

// Endpoints come and go on one shared receive queue, and leave it all its buffers.
func TestVerbsEndpointsShareTheirBuffers(t *testing.T) {
	r := inVM(t)
	x, y := r.open(weft.Config{Rails: 1}), r.open(weft.Config{})
	a, b := r.join(x, y)
	out, in := make([]byte, large), make([]byte, large)
	r.pass(a, b, weft.Bytes(out), weft.Bytes(in))
	one := r.pinned()
	for round := range 20 {
		c, d := r.join(x, y)
		r.ok(errors.Join(d.StartRecv(new(weft.Request), anyTag, weft.Bytes(in)), c.StartSend(new(weft.Request), 1, weft.Bytes(out))))
		r.send(a, 1, round, eager)
		r.recv(b, 1, round, eager)
		c.Abort()
		d.Abort()
	}
	if r.pinned() > one+3<<20 {
		r.Fatalf("two endpoints pinned %d bytes, and now %d", one, r.pinned())
	}
	r.ok(errors.Join(x.Close(), y.Close()))
	if r.pinned() != 0 {
		r.Fatalf("%d bytes are still pinned", r.pinned())
	}
}

// This runs last and by itself, since the device does not come back.
func TestVerbsOutlivesADeletedRail(t *testing.T) {
	r := inVM(t)
	r.ok(r.open(weft.Config{}).Close()) // the runtime opens its poller once
	before := openFiles()
	x, y := r.open(weft.Config{}), r.open(weft.Config{})
	a, b := r.join(x, y)
	var deleted <-chan error
	r.underTraffic(y, a, b, func() {
		deleted = async(exec.Command("ip", "link", "del", "d1").Run) // it waits for the device's users
		r.eventually("the rail is given up", func() bool { return len(railsOf(a)) == 1 })
	})
	r.ok(<-deleted)
	r.uses(b, "rxe0")
	r.ok(errors.Join(x.Close(), y.Close()))
	if after := openFiles(); after > before {
		r.Fatalf("%d descriptors have become %d", before, after)
	}
}
