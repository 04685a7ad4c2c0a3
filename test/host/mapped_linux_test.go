package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// Guarantee 3: what is mapped needs no help from its owner, and so must not pass
// what does.
func TestStoppedOwnerHoldsUpOnlyWhatItServes(t *testing.T) {
	r := rig.New(t, "shm")
	o := r.StartOwner("127.0.0.1:0")
	o.Stop()
	r.RoundTrips(o.Allocated, 1)
	r.OK(o.Endpoint.Fence(r.Ctx))

	r.OK(o.Registered.PutSignal(r.Ctx, 64, rig.Word(1), weft.Signal{In: o.Allocated, Value: 7}))
	r.Is(o.Endpoint.Fence(r.Soon()), context.DeadlineExceeded)
	r.Is(o.Endpoint.Flush(r.Soon()), context.DeadlineExceeded)
	for _, want := range []uint64{0, 7} {
		signal, err := o.Allocated.FetchAtomic(r.Ctx, 0, weft.Atomic{Op: weft.AtomicOr})
		r.OK(err)
		if signal != want {
			t.Fatalf("the signal is %d, not %d", signal, want)
		}
		o.Signal(syscall.SIGCONT)
		r.OK(o.Endpoint.Fence(r.Ctx))
	}
}

// Guarantee 10.
func TestRegionsLeaveNothingBehind(t *testing.T) {
	r := rig.New(t, "shm")
	x := rig.NewAccess(r, true)
	held := func() [2]int { return [2]int{rig.OpenFiles(), len(rig.Segments())} }
	before := held()
	for round := range 300 {
		region, remote := x.Share(4096, rig.AllRights)
		ctx, cancel := context.WithTimeout(r.Ctx, time.Duration(round)*time.Microsecond/4)
		if second, err := x.A.Attach(ctx, region.Key()); err != nil {
			r.Is(err, context.DeadlineExceeded)
		} else {
			r.OK(second.Put(r.Ctx, 0, rig.Word(1))) // it has got its own file, and no other's
			r.Same("the region", region.Bytes()[:1], []byte{1})
		}
		cancel()
		if round%2 == 0 {
			r.OK(remote.Close())
		}
		r.OK(region.Close())
	}
	r.Eventually("the peer unmaps what has closed", func() bool { return held() == before })
}

// Guarantee 10: the kernel holds a peer to CanRead, whatever it does with its mapping.
func TestReadOnlyRegionCannotBeMadeWritable(t *testing.T) {
	r := rig.New(t, "shm")
	x := rig.NewAccess(r, true)
	x.Share(4096, weft.CanRead)
	tried := 0
	for _, line := range rig.Segments() {
		var from, to uintptr
		if _, err := fmt.Sscanf(line, "%x-%x r--s", &from, &to); err == nil {
			_, _, errno := unix.Syscall(unix.SYS_MPROTECT, from, to-from, unix.PROT_READ|unix.PROT_WRITE)
			if errno != unix.EACCES {
				t.Fatalf("making the mapping writable gave %v", errno)
			}
			tried++
		}
	}
	if tried != 1 {
		t.Fatalf("%d mappings are read-only in %v", tried, rig.Segments())
	}
}

// Its limit on open files leaves no room for a region's descriptor.
var crampedRole = rig.PeerRole("cramped", func(ctx context.Context, ep *weft.Endpoint) error {
	key := make([]byte, 64)
	st, err := ep.Recv(ctx, 1, weft.Bytes(key))
	if err := errors.Join(err, unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: 3})); err != nil {
		return err
	}
	remote, err := ep.Attach(ctx, key[:st.Len])
	if err != nil {
		return err
	}
	fmt.Println(remote.Mapped())
	return errors.Join(remote.Put(ctx, 0, rig.Word(9)), ep.Close())
})

// Guarantee 9.
func TestRegionThatCannotBeMappedIsServed(t *testing.T) {
	r := rig.New(t, "shm")
	node := r.Open(weft.Config{})
	region := r.Region(node, true, 8, rig.AllRights)
	ep, child := r.SpawnOn(node, testproc.Spec{Role: crampedRole})
	r.OK(ep.Send(r.Ctx, 1, weft.Bytes(region.Key())))
	if line := child.Line(); !strings.HasPrefix(line, "false") || !strings.Contains(line, "open files") {
		t.Fatalf("the peer says %q", line)
	}
	r.Fails(&r.StartRecv(ep, rig.AnyTag, 0).Request, io.EOF)
	r.Same("the region", region.Bytes()[:1], []byte{9})
}

// Guarantee 4: a peer writes through its mapping until it notices that its
// endpoint has ended, and can no longer say so. The store here stands for that.
func TestWriteThatOutlivesItsEndpointWakesItsSleeper(t *testing.T) {
	x := rig.NewAccess(rig.New(t, "shm"), true)
	region, _ := x.Share(8, rig.AllRights)
	woken := x.Await(region, 0, weft.Condition{Is: weft.NotEqual})
	time.Sleep(rig.Moment)
	x.B.Abort()
	time.Sleep(10 * rig.Moment)
	mem.Word(region.Bytes()).Store(1)
	x.OK(<-woken)
}

// The flag is at the start of what is written, so that the close tends to fall within the call.
func TestAnOwnerMayCloseOnSeeingTheLastWrite(t *testing.T) {
	data := weft.Bytes(bytes.Repeat([]byte{1}, 1<<20))
	writes := map[string]func(context.Context, *weft.Remote) error{
		"Put": func(ctx context.Context, m *weft.Remote) error { return m.Put(ctx, 0, data) },
		"PutBatch": func(ctx context.Context, m *weft.Remote) error {
			return m.PutBatch(ctx, []weft.Block{{Offset: 8, Buffer: weft.Bytes([]byte{1})}, {Buffer: data}})
		},
		"PutSignal": func(ctx context.Context, m *weft.Remote) error {
			return m.PutSignal(ctx, 8, data, weft.Signal{Value: 1})
		},
		"Atomic": func(ctx context.Context, m *weft.Remote) error {
			return m.Atomic(ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1})
		},
	}
	rig.OnPaths(t, []string{"shm"}, func(r *rig.Rig) {
		x := rig.NewAccess(r, true)
		for name, write := range writes {
			for range 30 {
				region, remote := x.Share(data.Len()+8, rig.AllRights)
				written := rig.Async(func() error { return write(x.Ctx, remote) })
				_, err := region.WaitUntil(x.Ctx, 0, weft.Condition{Is: weft.NotEqual})
				x.OK(errors.Join(err, region.Close()))
				if err := errors.Join(<-written, remote.Flush(x.Ctx), remote.Close()); err != nil {
					x.Fatalf("%s: %v", name, err)
				}
			}
		}
	})
}

// Node.Close refuses the key and leaves the memory, so the word shows which additions took effect.
func TestRefusedFetchHadNoEffect(t *testing.T) {
	r := rig.New(t, "shm")
	peer := r.Open(weft.Config{})
	for range 40 {
		owner := r.Open(weft.Config{})
		region := r.Region(owner, true, 8, rig.AllRights)
		ep, _ := r.Join(peer, owner)
		remote := r.Attach(ep, region.Key())
		var fetched uint64
		ended := rig.Async(func() error {
			for ; ; fetched++ {
				old, err := remote.FetchAtomic(r.Ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1})
				if err != nil {
					return err
				}
				if old != fetched {
					return fmt.Errorf("fetch %d gave %d", fetched, old)
				}
			}
		})
		counter := mem.Word(region.Bytes())
		r.Eventually("the additions begin", func() bool { return counter.Load() > 0 })
		r.OK(owner.Close())
		err := <-ended
		if !errors.Is(err, net.ErrClosed) && !errors.Is(err, io.EOF) {
			r.Is(err, weft.ErrKeyRefused)
		}
		if counter.Load() != fetched {
			t.Fatalf("%d fetches succeeded and %d took effect; the last gave: %v", fetched, counter.Load(), err)
		}
	}
}

// Guarantee 4.
func TestRecoveredFaultInAMappedCopyLeavesNoMapping(t *testing.T) {
	page, err := syscall.Mmap(-1, 0, 8000, syscall.PROT_NONE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = syscall.Munmap(page) }()
	x := rig.NewAccess(rig.New(t, "shm"), true)
	before := len(rig.Segments())
	region, remote := x.Share(len(page)+8, rig.AllRights)
	bad := weft.Bytes(page)
	for name, access := range map[string]func() error{
		"Put":       func() error { return remote.Put(x.Ctx, 0, bad) },
		"Get":       func() error { return remote.Get(x.Ctx, 0, bad) },
		"PutSignal": func() error { return remote.PutSignal(x.Ctx, 8, bad, weft.Signal{}) },
		"PutBatch":  func() error { return remote.PutBatch(x.Ctx, []weft.Block{{Buffer: bad}}) },
	} {
		var fault interface{ Addr() uintptr }
		err := rig.OutcomeOrFault(access)
		if !errors.As(err, &fault) {
			x.Fatalf("%s gave %v, and no fault", name, err)
		}
	}
	x.OK(remote.Put(x.Ctx, 0, rig.Word(1)))
	x.OK(region.Close())
	x.Eventually("the region is unmapped", func() bool { return len(rig.Segments()) == before })
}

func TestNodeThatHasClosedMapsNothing(t *testing.T) {
	r := rig.New(t, "shm")
	owner := r.Open(weft.Config{})
	const size = 64 << 20
	region, err := owner.Allocate(size, rig.AllRights)
	r.OK(err)
	defer region.Close()
	node := r.Open(weft.Config{})
	ep, _ := r.Join(node, owner)
	// Pages that are in use make munmap slow, so the last of these mappings waits long for its turn.
	for range 16 {
		remote, err := ep.Attach(r.Ctx, region.Key())
		r.OK(err)
		for offset := 0; offset < size; offset += 4096 {
			r.OK(remote.Put(r.Ctx, offset, rig.Word(1)))
		}
	}
	r.OK(node.Close())
	var large []string
	for _, line := range rig.Segments() {
		var from, to int
		_, err := fmt.Sscanf(line, "%x-%x", &from, &to)
		r.OK(err)
		if to-from >= size {
			large = append(large, line)
		}
	}
	if len(large) != 1 {
		t.Fatalf("the region has %d mappings, want only its owner's", len(large))
	}
}
