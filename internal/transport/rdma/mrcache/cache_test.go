package mrcache

import (
	"errors"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// countingCache is a Cache whose device only counts registrations.
type countingCache struct {
	*testing.T
	*Cache
	made, open atomic.Int32
	closing    atomic.Int32 // This many deregistrations are under way.
	refusal    error
	meanwhile  func()        // This runs during each registration, if it is set.
	closeGate  chan struct{} // If this is set, a deregistration waits for it to be closed.
}

func newCountingCache(t *testing.T) *countingCache {
	l := &countingCache{T: t}
	l.Cache = NewCache(func(r Range, _ Access) (MR, error) {
		key := uint32(l.made.Add(1))
		if l.meanwhile != nil {
			l.meanwhile()
		}
		if l.refusal != nil {
			return MR{}, l.refusal
		}
		l.open.Add(1)
		return MR{Base: uint64(r.Address), LKey: key, RKey: key, Close: l.deregister}, nil
	})
	t.Cleanup(func() {
		l.Close()
		if l.open.Load() != 0 {
			t.Errorf("%d registrations outlive the cache", l.open.Load())
		}
	})
	return l
}

func (l *countingCache) deregister() {
	l.closing.Add(1)
	defer l.closing.Add(-1)
	if l.closeGate != nil {
		<-l.closeGate
	}
	l.open.Add(-1)
}

func (l *countingCache) acquire(buf mem.Buffer, access Access) (*Ref, error) {
	p, miss, err := l.Lookup(buf, access)
	if p == nil && err == nil {
		return miss.Register()
	}
	return p, err
}

func (l *countingCache) hold(buf mem.Buffer, access Access) *Ref {
	l.Helper()
	p, err := l.acquire(buf, access)
	if err != nil || !p.covers(rangeOf(buf)) || access.Write && !p.Write {
		l.Fatalf("the registration is %+v, with the error %v", p, err)
	}
	return p
}

func (l *countingCache) use(buf mem.Buffer) { l.Helper(); l.hold(buf, Access{}).Release() }

// has checks the counts, once the registrations that are on their way out have ended.
func (l *countingCache) has(made, open int32) {
	l.Helper()
	l.awaitClosed(everyRef)
	if l.made.Load() != made || l.open.Load() != open {
		l.Fatalf("%d registrations were asked for and %d are open, want %d and %d", l.made.Load(), l.open.Load(), made, open)
	}
}

func mapping(t *testing.T, size int) []byte {
	t.Helper()
	p, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(p) })
	return p
}

func TestHeapIsRegisteredUntilItIsGarbage(t *testing.T) {
	l := newCountingCache(t)
	p := make([]byte, 4*minRegistered)
	l.use(mem.Bytes(p))
	l.use(mem.Bytes(p[5:100]))
	l.has(1, 1)
	l.hold(mem.Bytes(p), Access{Write: true}).Release()
	l.has(2, 2)
	runtime.KeepAlive(p)
	deadline := time.Now().Add(30 * time.Second)
	for ; l.open.Load() > 0 && time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		runtime.GC()
	}
	l.has(2, 0)
}

// A cleanup may run long after its object's memory is in use again.
func TestHeapAddressThatIsUsedAgainIsRegisteredAgain(t *testing.T) {
	l := newCountingCache(t)
	seen := map[uintptr]bool{}
	for again := 0; again < 10; runtime.GC() {
		p := make([]byte, 1<<20)
		if seen[mem.AddressOf(p)] {
			again++
		}
		seen[mem.AddressOf(p)] = true
		before, ref := l.made.Load(), l.hold(mem.Bytes(p), Access{})
		ref.cleanup.Stop()
		ref.Release()
		if l.made.Load() == before || before > 1000 {
			t.Fatalf("buffer %d got an old registration, or no address comes again", before)
		}
	}
}

func TestOneObjectHasFewWeakPointers(t *testing.T) {
	l, ring := newCountingCache(t), make([]byte, 4*minRegistered)
	anchors := map[*byte]bool{}
	for offset := 0; offset < 2*minRegistered; offset += 100 {
		p := l.hold(mem.Bytes(ring[offset:][:minRegistered]), Access{})
		anchors[p.object.Value()] = true
		p.Release()
	}
	if len(anchors) > 3 {
		t.Fatalf("it has %d", len(anchors))
	}
}

var global [minRegistered]byte

func TestOtherMemoryIsRegisteredForEachUse(t *testing.T) {
	for _, p := range [][]byte{mapping(t, minRegistered), global[:]} {
		l := newCountingCache(t)
		l.use(mem.Bytes(p))
		l.use(mem.Bytes(p))
		if _, err := l.acquire(mem.Bytes(p[1:]), Access{}); !errors.Is(err, ErrSmall) {
			t.Fatal(err)
		}
		l.has(2, 0)
	}
}

func TestExtentIsRegisteredWholeUntilItEnds(t *testing.T) {
	l, p := newCountingCache(t), mapping(t, minListed)
	e := Declare(mem.Bytes(p))
	l.use(mem.Bytes(p[:9]))
	held := l.hold(mem.Bytes(p[9000:]), Access{})
	l.has(1, 1)
	for i := range 3 { // the first is undone, and the third has nothing to undo
		_, undo, err := l.Expose(e, Access{Remote: wire.CanRead})
		if err != nil {
			t.Fatal(err)
		} else if i != 1 {
			undo()
		}
	}
	l.has(3, 2)
	e.End()
	l.has(3, 1)
	held.Release()
	if _, _, err := l.Expose(e, Access{Remote: wire.CanRead}); !errors.Is(err, net.ErrClosed) {
		t.Fatal(err)
	}
	l.has(3, 0)
	l.use(mem.Bytes(p))
	l.has(4, 0)
}

func TestExtentThatEndsWhileItIsRegisteredIsNotExposed(t *testing.T) {
	l, e := newCountingCache(t), Declare(mem.Bytes(mapping(t, minListed)))
	l.meanwhile = e.End
	if _, _, err := l.Expose(e, Access{Remote: wire.CanRead}); !errors.Is(err, net.ErrClosed) {
		t.Fatal(err)
	}
	l.has(1, 0)
}

func TestLeastRecentlyUsedGoesFirstAndNoneThatIsHeld(t *testing.T) {
	l, p := newCountingCache(t), make([]byte, minRegistered+maxCached)
	at := func(i int) mem.Buffer { return mem.Bytes(p[i:][:minRegistered]) }
	for i := range maxCached {
		l.use(at(i))
	}
	l.use(at(0))
	held := l.hold(at(maxCached), Access{})
	l.use(at(0))
	l.has(maxCached+1, maxCached)
	l.use(at(1))
	l.has(maxCached+2, maxCached)
	EvictIdle()
	held.Release()
	l.has(maxCached+2, 1)
	runtime.KeepAlive(p)
}

// driver is a GPU with one allocation.
type driver struct {
	mem.Device
	GPU
	id     uint64
	steady bool
	extra  int // The driver's allocation is larger than was asked for, by this much.
}

func (d *driver) Locate(a *mem.Allocation) (mem.Export, bool, error) {
	return mem.Export{ID: d.id, Base: a.Address, Size: a.Size + d.extra}, d.steady, nil
}

func (d *driver) Identifies(_ uintptr, id uint64) bool { return id == d.id }

func TestGPUMemoryIsKnownByItsID(t *testing.T) {
	l, d := newCountingCache(t), &driver{id: 1, steady: true}
	a := &mem.Allocation{Device: d, Address: 1 << 40, Size: 1 << 20}
	l.use(a.Slice(0, 8))
	l.use(a.Slice(900, 1000))
	l.has(1, 1)
	d.id++
	l.use(a.Slice(0, 8))
	l.Sweep(time.Second)
	l.has(2, 1)
	if !l.Sweep(gpuIdle) || l.Sweep(gpuIdle+time.Second) {
		t.Fatal("it is not kept for just the time that it may lie idle")
	}
	l.use(a.Slice(0, 8))
	Forget(a)
	l.has(3, 0)
	d.steady = false
	l.use(a.Slice(0, 8))
	l.has(4, 0)

	d.steady, l.refusal = true, errors.New("no")
	for range 2 {
		if _, err := l.acquire(a.Slice(0, 8), Access{}); !errors.Is(err, l.refusal) {
			t.Fatal(err)
		}
	}
	l.has(5, 0)
}

func TestFreeEndsTheRegistrationOfAnAllocationThatWasRoundedUp(t *testing.T) {
	l, d := newCountingCache(t), &driver{id: 1, steady: true, extra: 1 << 20}
	a := &mem.Allocation{Device: d, Address: 1 << 40, Size: 1 << 20}
	l.use(a.Slice(0, 8))
	l.has(1, 1)
	Forget(a)
	l.has(1, 0)
}

func TestNodesShareACache(t *testing.T) {
	l, shared := newCountingCache(t), mapping(t, minListed)
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			for i := range 300 {
				e := Declare(mem.Bytes(shared))
				_, _, exposeErr := l.Expose(e, Access{Remote: wire.CanRead})
				p, err := l.acquire(mem.Bytes([][]byte{shared, make([]byte, minRegistered)}[i%2]), Access{})
				if err = errors.Join(exposeErr, err); err != nil {
					t.Error(err)
				}
				e.End()
				EvictIdle()
				p.Release()
			}
		})
	}
	group.Wait()
	EvictIdle()
	l.has(l.made.Load(), 0)
}

// A wait for a sync.Once is not durable, so this cannot run in a synctest bubble.
func TestOnlyThoseWhoNeedADeregistrationWaitForIt(t *testing.T) {
	gpu := &mem.Allocation{Device: &driver{id: 1, steady: true}, Address: 1 << 40, Size: 1 << 20}
	dropped := func(l *countingCache, large mem.Buffer) *Extent {
		e := Declare(large)
		l.Cleanup(e.End)
		_, undo, _ := l.Expose(e, Access{Remote: wire.CanRead})
		undo()
		return e
	}
	for name, prepare := range map[string]func(*countingCache, mem.Buffer) (waiter func()){
		"the end of an extent that another has dropped": func(l *countingCache, large mem.Buffer) func() {
			return dropped(l, large).End
		},
		"the free of GPU memory": func(l *countingCache, _ mem.Buffer) func() {
			l.use(gpu.Slice(0, 8))
			return func() { Forget(gpu) }
		},
		"an eviction": func(l *countingCache, large mem.Buffer) func() {
			dropped(l, large)
			return EvictIdle
		},
		"the cache's close": func(l *countingCache, large mem.Buffer) func() {
			l.use(large)
			return l.Close
		},
		"a registration beyond the limit": func(l *countingCache, large mem.Buffer) func() {
			for range maxClosing {
				l.use(large)
			}
			_, miss, _ := l.Lookup(large.Cut(0, minRegistered), Access{})
			if miss.Quick {
				l.Error("a small registration would wait under its endpoint's lock")
			}
			return func() { l.use(large) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newCountingCache(t)
			l.closeGate = make(chan struct{})
			large := mem.Bytes(mapping(t, QuickSize+1))
			waiter, returned := prepare(l, large), make(chan struct{})
			go func() {
				waiter()
				close(returned)
			}()
			select {
			case <-returned:
				t.Error("it has not waited")
			case <-time.After(20 * time.Millisecond):
			}
			if _, _, err := l.Lookup(large, Access{}); err != nil || l.closing.Load() > maxClosers+1 {
				t.Errorf("a look-up meanwhile gives %v, and the driver has %d calls at once", err, l.closing.Load())
			}
			close(l.closeGate)
			<-returned
		})
	}
}

func TestEndpointsThatMissOneBufferAtOnceShareItsRegistration(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, buf := newCountingCache(t), mem.Bytes(mapping(t, QuickSize+1))
		defer Declare(buf).End()
		l.meanwhile = func() { time.Sleep(time.Second) }
		var users sync.WaitGroup
		for range 8 {
			users.Go(func() { l.use(buf) })
		}
		users.Wait()
		l.has(1, 1)
	})
}

func TestGPUMemoryThatIsFreedWhileItIsRegisteredIsNotCached(t *testing.T) {
	l := newCountingCache(t)
	a := &mem.Allocation{Device: &driver{id: 1, steady: true}, Address: 1 << 40, Size: 1 << 20}
	l.meanwhile = func() {
		a.Freed.Store(true)
		Forget(a)
	}
	l.use(a.Slice(0, 8))
	l.has(1, 0)
}

func TestRegistrationsThatCannotBeSharedAreMadeAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, buf, began := newCountingCache(t), mem.Bytes(mapping(t, QuickSize+1)), time.Now()
		l.meanwhile = func() { time.Sleep(time.Second) }
		var users sync.WaitGroup
		for range 8 {
			users.Go(func() { l.use(buf) })
		}
		users.Wait()
		if took := time.Since(began); took != time.Second {
			t.Fatalf("they took %v of virtual time", took)
		}
	})
}

func TestOnlyASlowRegistrationEvictsAtTheLimit(t *testing.T) {
	l, idle := newCountingCache(t), make([]byte, minRegistered)
	l.use(mem.Bytes(idle))
	l.refusal = syscall.ENOMEM
	_, miss, _ := l.Lookup(mem.Bytes(mapping(t, minRegistered)), Access{})
	_, _ = miss.Register()
	l.has(2, 1)
	miss.Quick = false
	_, _ = miss.Register()
	l.has(4, 0)
	runtime.KeepAlive(idle)
}
