package weft_test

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
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold what the devices do with a program's own memory.

func (r *rig) counted(ep *weft.Endpoint, zeroCopy, native uint64, reason ...string) {
	r.Helper()
	got := ep.Stats().RDMA
	if got.ZeroCopy != zeroCopy || got.Native != native {
		r.Fatalf("the stats are %+v, want %d zero-copy and %d native", got, zeroCopy, native)
	}
	r.is(errors.New(got.Copied), nil, reason...)
}

func (r *rig) pinned() int { return testproc.Sum(r.T, "/proc/self/status", "VmPin") << 10 }

// Soft-RoCE's messages have at most 8 MiB, and a round has 32.
func TestVerbsMovesLargeMessagesWithoutCopies(t *testing.T) {
	r := inVM(t)
	for rails, sizes := range map[int][]int{1: {eager + 1, 9 << 20}, 2: {eager + 1, 33<<20 + 5}} {
		a, b := r.pairWith(weft.Config{Rails: rails})
		for id, size := range sizes {
			send := r.startSend(a, 1, id, size)
			r.recv(b, 1, id, size)
			r.wait(send)
		}
		r.counted(a, 2, 0)
		r.counted(b, 2, 0)

		want, got := payload(3, 3*eager), make([]byte, 3*eager)
		r.pass(a, b, weft.Vector(want[:9], want[9:]), weft.Bytes(got))
		r.same("what a Vector sent", got, want)
		r.counted(a, 2, 0, "the buffer is a Vector")
		r.counted(b, 2, 0, "the peer sent frames")
		r.pass(a, b, weft.Bytes(payload(4, 3*eager)), weft.Bytes(got))
		r.same("the next message", got, payload(4, 3*eager))
		r.counted(b, 3, 0)
	}
}

func TestVerbsReachesARegionWhoseOwnerIsStopped(t *testing.T) {
	r := inVM(t)
	t.Setenv("WEFT_DEVICE_ATOMICS", "1")
	o := r.startOwner("127.0.0.1:0")
	r.roundTrips(o.allocated, 1)
	o.Stop()
	r.roundTrips(o.allocated, 2)
	r.roundTrips(o.registered, 3)
	var out, in []weft.Block
	got := make([]byte, 100*5000)
	for i := range 100 {
		out = append(out, weft.Block{Offset: 64 + i*7000, Buffer: weft.Bytes(payload(i, 5000))})
		in = append(in, weft.Block{Offset: 64 + i*7000, Buffer: weft.Bytes(got[i*5000:][:5000])})
	}
	r.ok(errors.Join(o.allocated.PutBatch(r.ctx, out), o.ep.Fence(r.ctx), o.allocated.GetBatch(r.ctx, in)))
	for i := range 100 {
		r.same("a block", got[i*5000:][:5000], payload(i, 5000))
	}
	for _, want := range []uint64{5, 77} {
		old, err := o.registered.FetchAtomic(r.ctx, 8, weft.Atomic{Op: weft.AtomicCompareSwap, Compare: 5, Value: 77})
		r.ok(err)
		if old != want {
			r.Fatalf("a compare-and-swap found %d, want %d", old, want)
		}
	}
	r.counted(o.ep, 0, 16)
	if o.ep.Stats().Served != 0 {
		r.Fatalf("%d operations were served", o.ep.Stats().Served)
	}

	// A device must not pass a frame that is ahead of a fence.
	r.ok(errors.Join(o.allocated.Put(r.ctx, 16, word(9)), o.ep.Fence(r.ctx)))
	var get weft.Request
	r.ok(o.allocated.StartGet(&get, 16, weft.Bytes(got[:8])))
	r.stillPending(&get)
	o.Signal(syscall.SIGCONT)
	r.wait(&get)
	if got[0] != 9 {
		r.Fatalf("a get after a fence found %d", got[0])
	}
}

func TestVerbsSplitsAnAccessAndWakesItsWatcher(t *testing.T) {
	r := inVM(t)
	const size = 9 << 20
	owner := r.open(weft.Config{})
	a, _ := r.join(r.open(weft.Config{Rails: 1}), owner)
	for id, allocated := range []bool{true, false} {
		region := r.region(owner, allocated, size, allRights)
		remote := r.attach(a, region.Key())
		woke := async(func() error {
			_, err := region.WaitUntil(r.ctx, size-8, weft.Condition{Is: weft.NotEqual})
			return err
		})
		time.Sleep(10 * moment)
		r.ok(errors.Join(remote.Put(r.ctx, 0, weft.Bytes(payload(id, size))), <-woke))
		got := make([]byte, size)
		r.ok(remote.Get(r.ctx, 0, weft.Bytes(got)))
		r.same("what was put and got", got, payload(id, size))
	}
	r.counted(a, 0, 4)
}

func TestVerbsLeavesAtomicsToTheProcessorUnlessToldOtherwise(t *testing.T) {
	r := inVM(t)
	add := weft.Atomic{Op: weft.AtomicAdd, Value: 1}
	for native, cfg := range []weft.Config{{}, {DeviceAtomics: true}} {
		owner := r.open(cfg)
		a, _ := r.join(r.open(weft.Config{}), owner)
		region := r.region(owner, true, 8, weft.CanAtomic)
		remote := r.attach(a, region.Key())
		if rights, why := remote.Native(); native == 0 {
			r.is(errors.New(why), nil, "not atomic with the processor's", "DeviceAtomics")
		} else if rights != weft.CanAtomic {
			r.Fatalf("the device has the rights %v: %s", rights, why)
		}
		r.ok(errors.Join(remote.Atomic(r.ctx, 0, add), remote.Atomic(r.ctx, 0, weft.Atomic{Op: weft.AtomicXor, Value: 4}), a.Flush(r.ctx)))
		r.counted(a, 0, uint64(native))
		if region.Bytes()[0] != 5 {
			r.Fatalf("the word is %d", region.Bytes()[0])
		}
	}
}

// A device that refuses an access breaks its queue pair, and that must cost no other operation.
func TestVerbsOutlivesAccessToARegionThatHasClosed(t *testing.T) {
	r := inVM(t)
	owner := r.open(weft.Config{DeviceAtomics: true})
	a, _ := r.join(r.open(weft.Config{}), owner)
	const size = 4 * eager
	kept := r.region(owner, true, size, allRights)
	good, added := r.attach(a, kept.Key()), uint64(0)
	for round := range 8 {
		region := r.region(owner, false, size, allRights)
		doomed := r.attach(a, region.Key())
		var atClose []byte
		closed := async(func() error {
			time.Sleep(time.Duration(round) * 7 * time.Millisecond)
			defer func() { atClose = bytes.Clone(region.Bytes()) }()
			return region.Close()
		})
		var err error
		for id := 0; err == nil; id++ {
			var put, add weft.Request
			var old uint64
			r.ok(errors.Join(good.StartPut(&put, 8, weft.Bytes(payload(id, size-8))), good.StartAtomic(&add, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1}, &old)))
			if round%2 == 0 {
				err = doomed.Put(r.ctx, 0, weft.Bytes(payload(id, size)))
			} else {
				_, err = doomed.FetchAtomic(r.ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1})
			}
			r.wait(&put, &add)
			if old != added {
				r.Fatalf("addition %d found %d", added, old)
			}
			added++
			r.ok(good.Flush(r.ctx))
			r.same("the region that is open", kept.Bytes()[8:], payload(id, size-8))
		}
		r.is(err, weft.ErrKeyRefused)
		r.ok(<-closed)
		r.same("the region that has closed", region.Bytes(), atClose)
	}
	r.uses(a, "rxe0", "rxe1")
	before := a.Stats().RDMA.Native
	r.ok(good.Get(r.ctx, 0, word(0)))
	r.counted(a, 0, before+1)
}

// losesAnAtomic cuts the first rail off under an addition, and returns the result of the next.
func (r *rig) losesAnAtomic(cfg weft.Config) (*weft.Endpoint, uint64, error) {
	r.Helper()
	cfg.RailTimeout = 500 * time.Millisecond
	owner := r.open(cfg)
	a, _ := r.join(r.open(cfg), owner)
	remote := r.attach(a, r.region(owner, true, 8, weft.CanAtomic).Key())
	add := func() (uint64, error) { return remote.FetchAtomic(r.ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1}) }
	_, err := add()
	r.ok(err)
	r.Cleanup(func() { r.ip("addr add 192.0.2.1/32 dev d0"); time.Sleep(10 * moment) })
	r.ip("addr del 192.0.2.1/32 dev d0")
	_, err = add()
	r.is(err, weft.ErrInterrupted, "not known whether the operation has taken effect")
	old, err := add()
	r.uses(a, "rxe1")
	return a, old, err
}

func TestVerbsLetsNothingStandInForADevicesOwnAtomics(t *testing.T) {
	r := inVM(t)
	_, _, err := r.losesAnAtomic(weft.Config{DeviceAtomics: true})
	r.is(err, weft.ErrInterrupted, "DeviceAtomics", "the first rail has failed")
}

func TestVerbsKeepsNoRegistrationOfOtherPages(t *testing.T) {
	r := inVM(t)
	const size = 1 << 20
	x := r.open(weft.Config{Rails: 1})
	a, b := r.join(x, r.open(weft.Config{}))
	got := make([]byte, size)
	r.pass(a, b, weft.Bytes(got), weft.Bytes(got))
	base := r.pinned()
	sends := func(id int, p []byte) {
		copy(p, payload(id, size))
		r.pass(a, b, weft.Bytes(p), weft.Bytes(got))
		r.same(fmt.Sprint("message ", id), got, payload(id, size))
	}

	// The same addresses, with new pages: by the program's doing, in a region or not, and by the collector's.
	mapping, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	r.ok(err)
	for id := range 4 {
		if id%2 == 0 {
			region, err := x.Register(weft.Bytes(mapping), weft.CanRead)
			r.ok(err)
			sends(id, mapping)
			if r.pinned() != base+size {
				r.Fatalf("a region's %d bytes are not kept: %d are", size, r.pinned()-base)
			}
			r.ok(region.Close())
		} else {
			sends(id, mapping)
		}
		r.ok(unix.Madvise(mapping, unix.MADV_DONTNEED))
		if r.pinned() != base {
			r.Fatalf("%d bytes are still registered", r.pinned()-base)
		}
	}
	r.ok(unix.Munmap(mapping))
	addresses := map[uintptr]bool{}
	for id := 0; len(addresses) == id; id++ {
		p := make([]byte, size)
		addresses[mem.AddressOf(p)] = true
		sends(10+id, p)
		debug.FreeOSMemory()
	}
	r.eventually("the garbage is unregistered", func() bool { runtime.GC(); return r.pinned() == base })
	runtime.KeepAlive(got)
	if a.Stats().RDMA.Copied != "" {
		r.Fatal(a.Stats().RDMA.Copied)
	}
}

func TestVerbsAllocatesNothingForATransfer(t *testing.T) {
	r := inVM(t)
	owner := r.open(weft.Config{DeviceAtomics: true})
	a, b := r.join(r.open(weft.Config{}), owner)
	remote := r.attach(a, r.region(owner, true, 2*eager, allRights).Key())
	out, in, small := weft.Bytes(make([]byte, 2*eager)), weft.Bytes(make([]byte, 2*eager)), word(1)
	var send weft.Request
	allocations := testing.AllocsPerRun(100, func() {
		r.ok(a.StartSend(&send, 1, out))
		_, recvErr := b.Recv(r.ctx, 1, in)
		_, sendErr := send.Wait(r.ctx)
		_, addErr := remote.FetchAtomic(r.ctx, 0, weft.Atomic{Op: weft.AtomicAdd})
		r.ok(cmp.Or(recvErr, sendErr, addErr, remote.Put(r.ctx, 0, out), remote.Get(r.ctx, 0, in), remote.Get(r.ctx, 0, small)))
	})
	r.counted(a, 101, 404)
	if allocations >= 5 {
		r.Fatalf("five transfers make %v allocations", allocations)
	}
}

// It has room for its rails and little more, and says why a large message was copied.
var thriftyRole = func() string {
	peerRole("reporter", func(ctx context.Context, ep *weft.Endpoint) error {
		_, err := ep.Recv(ctx, 1, weft.Bytes(make([]byte, large)))
		fmt.Println(ep.Stats().RDMA.Copied)
		return errors.Join(err, echo(ctx, ep))
	})
	return limitedRole("thrifty", "reporter", 2<<20)
}()

func TestVerbsCopiesWhatItMayNotLock(t *testing.T) {
	r := inVM(t)
	ep, child := r.spawnOn(r.open(weft.Config{Insecure: true}), testproc.Spec{Role: thriftyRole})
	r.send(ep, 1, 0, large)
	r.is(errors.New(child.Line()), nil, "the limit on locked memory is 2 MiB", "the memory needs", "ulimit -l")
	r.echoes(ep, 1, large)
	r.echoes(ep, 2, 2*eager)
	r.counted(ep, 2, 0)
}
