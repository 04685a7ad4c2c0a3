package rdma

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"runtime/debug"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold what the devices do with a program's own memory.

func requireCounts(r *rig.Rig, ep *weft.Endpoint, zeroCopy, native uint64, reason ...string) {
	r.Helper()
	got := ep.Stats().RDMA
	if got.ZeroCopy != zeroCopy || got.Native != native {
		r.Fatalf("the stats are %+v, want %d zero-copy and %d native", got, zeroCopy, native)
	}
	r.Is(errors.New(got.Copied), nil, reason...)
}

func pinnedBytes(r *rig.Rig) int { return testproc.Sum(r.T, "/proc/self/status", "VmPin") << 10 }

// Soft-RoCE's messages have at most 8 MiB, and a round has 32.
func TestVerbsMovesLargeMessagesWithoutCopies(t *testing.T) {
	r := inVM(t)
	for rails, sizes := range map[int][]int{1: {rig.Eager + 1, 9 << 20}, 2: {rig.Eager + 1, 33<<20 + 5}} {
		a, b := r.PairWith(weft.Config{Rails: rails})
		for id, size := range sizes {
			send := r.StartSend(a, 1, id, size)
			r.Recv(b, 1, id, size)
			r.Wait(send)
		}
		requireCounts(r, a, 2, 0)
		requireCounts(r, b, 2, 0)

		want, got := rig.Payload(3, 3*rig.Eager), make([]byte, 3*rig.Eager)
		r.Pass(a, b, weft.Vector(want[:9], want[9:]), weft.Bytes(got))
		r.Same("what a Vector sent", got, want)
		requireCounts(r, a, 2, 0, "the buffer is a Vector")
		requireCounts(r, b, 2, 0, "the peer sent frames")
		r.Pass(a, b, weft.Bytes(rig.Payload(4, 3*rig.Eager)), weft.Bytes(got))
		r.Same("the next message", got, rig.Payload(4, 3*rig.Eager))
		requireCounts(r, b, 3, 0)
	}
}

func TestVerbsReachesARegionWhoseOwnerIsStopped(t *testing.T) {
	r := inVM(t)
	t.Setenv("WEFT_DEVICE_ATOMICS", "1")
	o := r.StartOwner("127.0.0.1:0")
	r.RoundTrips(o.Allocated, 1)
	o.Stop()
	r.RoundTrips(o.Allocated, 2)
	r.RoundTrips(o.Registered, 3)
	var out, in []weft.Block
	got := make([]byte, 100*5000)
	for i := range 100 {
		out = append(out, weft.Block{Offset: 64 + i*7000, Buffer: weft.Bytes(rig.Payload(i, 5000))})
		in = append(in, weft.Block{Offset: 64 + i*7000, Buffer: weft.Bytes(got[i*5000:][:5000])})
	}
	r.OK(errors.Join(o.Allocated.PutBatch(r.Ctx, out), o.Endpoint.Fence(r.Ctx), o.Allocated.GetBatch(r.Ctx, in)))
	for i := range 100 {
		r.Same("a block", got[i*5000:][:5000], rig.Payload(i, 5000))
	}
	for _, want := range []uint64{5, 77} {
		old, err := o.Registered.FetchAtomic(r.Ctx, 8, weft.Atomic{Op: weft.AtomicCompareSwap, Compare: 5, Value: 77})
		r.OK(err)
		if old != want {
			r.Fatalf("a compare-and-swap found %d, want %d", old, want)
		}
	}
	requireCounts(r, o.Endpoint, 0, 16)
	if o.Endpoint.Stats().Served != 0 {
		r.Fatalf("%d operations were served", o.Endpoint.Stats().Served)
	}

	// A device must not pass a frame that is ahead of a fence.
	r.OK(errors.Join(o.Allocated.Put(r.Ctx, 16, rig.Word(9)), o.Endpoint.Fence(r.Ctx)))
	var get weft.Request
	r.OK(o.Allocated.StartGet(&get, 16, weft.Bytes(got[:8])))
	r.StillPending(&get)
	o.Signal(syscall.SIGCONT)
	r.Wait(&get)
	if got[0] != 9 {
		r.Fatalf("a get after a fence found %d", got[0])
	}
}

func TestVerbsSplitsAnAccessAndWakesItsWatcher(t *testing.T) {
	r := inVM(t)
	const size = 9 << 20
	owner := r.Open(weft.Config{})
	a, _ := r.Join(r.Open(weft.Config{Rails: 1}), owner)
	for id, allocated := range []bool{true, false} {
		region := r.Region(owner, allocated, size, rig.AllRights)
		remote := r.Attach(a, region.Key())
		woke := rig.Async(func() error {
			_, err := region.WaitUntil(r.Ctx, size-8, weft.Condition{Is: weft.NotEqual})
			return err
		})
		time.Sleep(10 * rig.Moment)
		r.OK(errors.Join(remote.Put(r.Ctx, 0, weft.Bytes(rig.Payload(id, size))), <-woke))
		got := make([]byte, size)
		r.OK(remote.Get(r.Ctx, 0, weft.Bytes(got)))
		r.Same("what was put and got", got, rig.Payload(id, size))
	}
	requireCounts(r, a, 0, 4)
}

func TestVerbsLeavesAtomicsToTheProcessorUnlessToldOtherwise(t *testing.T) {
	r := inVM(t)
	add := weft.Atomic{Op: weft.AtomicAdd, Value: 1}
	for native, cfg := range []weft.Config{{}, {DeviceAtomics: true}} {
		owner := r.Open(cfg)
		a, _ := r.Join(r.Open(weft.Config{}), owner)
		region := r.Region(owner, true, 8, weft.CanAtomic)
		remote := r.Attach(a, region.Key())
		if rights, why := remote.Native(); native == 0 {
			r.Is(errors.New(why), nil, "not atomic with the processor's", "DeviceAtomics")
		} else if rights != weft.CanAtomic {
			r.Fatalf("the device has the rights %v: %s", rights, why)
		}
		r.OK(remote.Atomic(r.Ctx, 0, add))
		r.OK(remote.Atomic(r.Ctx, 0, weft.Atomic{Op: weft.AtomicXor, Value: 4}))
		r.OK(a.Flush(r.Ctx))
		requireCounts(r, a, 0, uint64(native))
		if region.Bytes()[0] != 5 {
			r.Fatalf("the word is %d", region.Bytes()[0])
		}
	}
}

// A device that refuses an access breaks its queue pair, and that must cost no other operation.
func TestVerbsOutlivesAccessToARegionThatHasClosed(t *testing.T) {
	r := inVM(t)
	owner := r.Open(weft.Config{DeviceAtomics: true})
	a, _ := r.Join(r.Open(weft.Config{}), owner)
	const size = 4 * rig.Eager
	kept := r.Region(owner, true, size, rig.AllRights)
	good, added := r.Attach(a, kept.Key()), uint64(0)
	for round := range 8 {
		region := r.Region(owner, false, size, rig.AllRights)
		doomed := r.Attach(a, region.Key())
		var atClose []byte
		closed := rig.Async(func() error {
			time.Sleep(time.Duration(round) * 7 * time.Millisecond)
			defer func() { atClose = bytes.Clone(region.Bytes()) }()
			return region.Close()
		})
		var err error
		for id := 0; err == nil; id++ {
			var put, add weft.Request
			var old uint64
			r.OK(good.StartPut(&put, 8, weft.Bytes(rig.Payload(id, size-8))))
			r.OK(good.StartAtomic(&add, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1}, &old))
			if round%2 == 0 {
				err = doomed.Put(r.Ctx, 0, weft.Bytes(rig.Payload(id, size)))
			} else {
				_, err = doomed.FetchAtomic(r.Ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1})
			}
			r.Wait(&put, &add)
			if old != added {
				r.Fatalf("addition %d found %d", added, old)
			}
			added++
			r.OK(good.Flush(r.Ctx))
			r.Same("the region that is open", kept.Bytes()[8:], rig.Payload(id, size-8))
		}
		r.Is(err, weft.ErrKeyRefused)
		r.OK(<-closed)
		r.Same("the region that has closed", region.Bytes(), atClose)
	}
	requireRails(r, a, "rxe0", "rxe1")
	before := a.Stats().RDMA.Native
	r.OK(good.Get(r.Ctx, 0, rig.Word(0)))
	requireCounts(r, a, 0, before+1)
}

// losesAnAtomic cuts the first rail off under an addition, and returns the result of the next.
func losesAnAtomic(r *rig.Rig, cfg weft.Config) (*weft.Endpoint, uint64, error) {
	r.Helper()
	cfg.RailTimeout = 500 * time.Millisecond
	owner := r.Open(cfg)
	a, _ := r.Join(r.Open(cfg), owner)
	remote := r.Attach(a, r.Region(owner, true, 8, weft.CanAtomic).Key())
	add := func() (uint64, error) { return remote.FetchAtomic(r.Ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1}) }
	_, err := add()
	r.OK(err)
	r.Cleanup(func() { ip(r, "addr add 192.0.2.1/32 dev d0"); time.Sleep(10 * rig.Moment) })
	ip(r, "addr del 192.0.2.1/32 dev d0")
	_, err = add()
	r.Is(err, weft.ErrInterrupted, "not known whether the operation has taken effect")
	old, err := add()
	requireRails(r, a, "rxe1")
	return a, old, err
}

func TestVerbsLetsNothingStandInForADevicesOwnAtomics(t *testing.T) {
	r := inVM(t)
	_, _, err := losesAnAtomic(r, weft.Config{DeviceAtomics: true})
	r.Is(err, weft.ErrInterrupted, "DeviceAtomics", "the first rail has failed")
}

func TestVerbsKeepsNoRegistrationOfOtherPages(t *testing.T) {
	r := inVM(t)
	const size = 1 << 20
	x := r.Open(weft.Config{Rails: 1})
	a, b := r.Join(x, r.Open(weft.Config{}))
	got := make([]byte, size)
	r.Pass(a, b, weft.Bytes(got), weft.Bytes(got))
	base := pinnedBytes(r)
	sends := func(id int, p []byte) {
		copy(p, rig.Payload(id, size))
		r.Pass(a, b, weft.Bytes(p), weft.Bytes(got))
		r.Same(fmt.Sprint("message ", id), got, rig.Payload(id, size))
	}

	// The same addresses, with new pages: by the program's doing, in a region or not, and by the collector's.
	mapping, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	r.OK(err)
	for id := range 4 {
		if id%2 == 0 {
			region, err := x.Register(weft.Bytes(mapping), weft.CanRead)
			r.OK(err)
			sends(id, mapping)
			if pinnedBytes(r) != base+size {
				r.Fatalf("a region's %d bytes are not kept: %d are", size, pinnedBytes(r)-base)
			}
			r.OK(region.Close())
		} else {
			sends(id, mapping)
		}
		r.OK(unix.Madvise(mapping, unix.MADV_DONTNEED))
		if pinnedBytes(r) != base {
			r.Fatalf("%d bytes are still registered", pinnedBytes(r)-base)
		}
	}
	r.OK(unix.Munmap(mapping))
	addresses := map[uintptr]bool{}
	for id := 0; len(addresses) == id; id++ {
		p := make([]byte, size)
		addresses[mem.AddressOf(p)] = true
		sends(10+id, p)
		debug.FreeOSMemory()
	}
	r.Eventually("the garbage is unregistered", func() bool { runtime.GC(); return pinnedBytes(r) == base })
	runtime.KeepAlive(got)
	if a.Stats().RDMA.Copied != "" {
		r.Fatal(a.Stats().RDMA.Copied)
	}
}

func TestVerbsAllocatesNothingForATransfer(t *testing.T) {
	r := inVM(t)
	owner := r.Open(weft.Config{DeviceAtomics: true})
	a, b := r.Join(r.Open(weft.Config{}), owner)
	remote := r.Attach(a, r.Region(owner, true, 2*rig.Eager, rig.AllRights).Key())
	out, in, small := weft.Bytes(make([]byte, 2*rig.Eager)), weft.Bytes(make([]byte, 2*rig.Eager)), rig.Word(1)
	var send weft.Request
	allocations := testing.AllocsPerRun(100, func() {
		r.OK(a.StartSend(&send, 1, out))
		_, recvErr := b.Recv(r.Ctx, 1, in)
		_, sendErr := send.Wait(r.Ctx)
		_, addErr := remote.FetchAtomic(r.Ctx, 0, weft.Atomic{Op: weft.AtomicAdd})
		r.OK(cmp.Or(recvErr, sendErr, addErr))
		r.OK(cmp.Or(remote.Put(r.Ctx, 0, out), remote.Get(r.Ctx, 0, in), remote.Get(r.Ctx, 0, small)))
	})
	requireCounts(r, a, 101, 404)
	if allocations >= 5 {
		r.Fatalf("five transfers make %v allocations", allocations)
	}
}

// It has room for its rails and little more, and says why a large message was copied.
var thriftyRole = func() string {
	rig.PeerRole("reporter", func(ctx context.Context, ep *weft.Endpoint) error {
		_, err := ep.Recv(ctx, 1, weft.Bytes(make([]byte, rig.Large)))
		fmt.Println(ep.Stats().RDMA.Copied)
		return errors.Join(err, rig.Echo(ctx, ep))
	})
	return limitedRole("thrifty", "reporter", 2<<20)
}()

func TestVerbsCopiesWhatItMayNotLock(t *testing.T) {
	r := inVM(t)
	ep, child := r.SpawnOn(r.Open(weft.Config{Insecure: true}), testproc.Spec{Role: thriftyRole})
	r.Send(ep, 1, 0, rig.Large)
	r.Is(errors.New(child.Line()), nil, "the limit on locked memory is 2 MiB", "the memory needs", "ulimit -l")
	r.Echoes(ep, 1, rig.Large)
	r.Echoes(ep, 2, 2*rig.Eager)
	requireCounts(r, ep, 2, 0)
}
