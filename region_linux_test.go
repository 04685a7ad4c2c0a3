package weft_test

import (
	"bytes"
	"context"
	"encoding/hex"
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
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold one-sided access between real processes.

const ownedSize = large + 64

// An owner listens, prints its address and the keys of an allocated and a
// registered region, and calls nothing more until its cue. Then it sleeps on the
// first word of each, prints them, and goes back to calling nothing.
var ownerRole = func() string {
	roles["owner"] = func(args []string) error {
		node, err := weft.Open(weft.Config{})
		if err != nil {
			return err
		}
		l, listenErr := node.Listen(args[0])
		allocated, allocateErr := node.Allocate(ownedSize, allRights)
		registered, err := node.Register(weft.Bytes(make([]byte, ownedSize)), allRights)
		if err := errors.Join(listenErr, allocateErr, err); err != nil {
			return err
		}
		fmt.Printf("%s %x %x\n", l.Addr(), allocated.Key(), registered.Key())
		testproc.AwaitCue()
		for _, region := range []*weft.Region{allocated, registered} {
			fmt.Println(region.WaitUntil(context.Background(), 0, weft.Condition{Is: weft.NotEqual}))
		}
		testproc.AwaitCue()
		return nil
	}
	return "owner"
}()

type owner struct {
	*testproc.Child
	address               string
	ep                    *weft.Endpoint
	keys                  [][]byte
	allocated, registered *weft.Remote
}

func (r *rig) startOwner(address string) *owner {
	r.Helper()
	o := &owner{Child: testproc.Start(r, testproc.Spec{Role: ownerRole, Args: []string{address}, Env: r.env()})}
	fields := strings.Fields(o.Line())
	o.address, o.ep = fields[0], r.dial(r.open(weft.Config{}), fields[0])
	for _, text := range fields[1:] {
		key, err := hex.DecodeString(text)
		r.ok(err)
		o.keys = append(o.keys, key)
	}
	o.allocated, o.registered = r.attach(o.ep, o.keys[0]), r.attach(o.ep, o.keys[1])
	return o
}

func (r *rig) roundTrips(remote *weft.Remote, id int) {
	r.Helper()
	got := make([]byte, large)
	r.ok(errors.Join(remote.Put(r.ctx, 64, weft.Bytes(payload(id, large))), remote.Flush(r.ctx), remote.Get(r.ctx, 64, weft.Bytes(got))))
	r.same("what was put and got", got, payload(id, large))
	first, err1 := remote.FetchAtomic(r.ctx, 8, weft.Atomic{Op: weft.AtomicAdd, Value: 5})
	second, err2 := remote.FetchAtomic(r.ctx, 8, weft.Atomic{Op: weft.AtomicAdd})
	r.ok(errors.Join(err1, err2))
	if second != first+5 {
		r.Fatalf("adding 5 to %d gave %d", first, second)
	}
}

func TestTargetCallsNothingAndItsKeysDieWithIt(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		mappings := len(segments())
		o := r.startOwner("127.0.0.1:0")
		r.roundTrips(o.allocated, 1)
		r.roundTrips(o.registered, 2)

		o.Stop()
		var fetch weft.Request // which no device can do for the owner
		r.ok(o.registered.StartAtomic(&fetch, 0, weft.Atomic{Op: weft.AtomicXor}, new(uint64)))
		o.Signal(syscall.SIGKILL)
		r.fails(&fetch, weft.ErrPeerLost)
		r.is(o.allocated.Put(r.ctx, 0, word(1)), weft.ErrPeerLost)
		o.Wait()
		if len(segments()) != mappings {
			r.Fatalf("a dead peer's memory is still mapped: %v", segments())
		}

		again := r.startOwner(o.address)
		for _, key := range o.keys {
			_, err := again.ep.Attach(r.ctx, key)
			r.is(err, weft.ErrKeyRefused)
		}
	})
}

// Guarantee 3: what is mapped needs no help from its owner, and so must not pass
// what does.
func TestStoppedOwnerHoldsUpOnlyWhatItServes(t *testing.T) {
	r := newRig(t, "shm")
	o := r.startOwner("127.0.0.1:0")
	o.Stop()
	r.roundTrips(o.allocated, 1)
	r.ok(o.ep.Fence(r.ctx))

	r.ok(o.registered.PutSignal(r.ctx, 64, word(1), weft.Signal{In: o.allocated, Value: 7}))
	r.is(o.ep.Fence(r.soon()), context.DeadlineExceeded)
	r.is(o.ep.Flush(r.soon()), context.DeadlineExceeded)
	for _, want := range []uint64{0, 7} {
		signal, err := o.allocated.FetchAtomic(r.ctx, 0, weft.Atomic{Op: weft.AtomicOr})
		r.ok(err)
		if signal != want {
			t.Fatalf("the signal is %d, not %d", signal, want)
		}
		o.Signal(syscall.SIGCONT)
		r.ok(o.ep.Fence(r.ctx))
	}
}

// Guarantee 8.
func TestWaitUntilSleeps(t *testing.T) {
	slow(t)
	onPaths(t, realPaths(), func(r *rig) {
		o := r.startOwner("127.0.0.1:0")
		o.Cue()
		for _, remote := range []*weft.Remote{o.allocated, o.registered} {
			r.awaitSleep(o.Child)
			r.ok(remote.Put(r.ctx, 0, word(42)))
			if line := o.Line(); line != "42 <nil>" {
				r.Fatalf("the wait gave %s", line)
			}
		}
	})
}

// Guarantee 10.
func TestRegionsLeaveNothingBehind(t *testing.T) {
	r := newRig(t, "shm")
	x := newAccess(r, true)
	held := func() [2]int { return [2]int{openFiles(), len(segments())} }
	before := held()
	for round := range 300 {
		region, remote := x.share(4096, allRights)
		ctx, cancel := context.WithTimeout(r.ctx, time.Duration(round)*time.Microsecond/4)
		if second, err := x.a.Attach(ctx, region.Key()); err != nil {
			r.is(err, context.DeadlineExceeded)
		} else {
			r.ok(second.Put(r.ctx, 0, word(1))) // it has got its own file, and no other's
			r.same("the region", region.Bytes()[:1], []byte{1})
		}
		cancel()
		if round%2 == 0 {
			r.ok(remote.Close())
		}
		r.ok(region.Close())
	}
	r.eventually("the peer unmaps what has closed", func() bool { return held() == before })
}

// Guarantee 10: the kernel holds a peer to CanRead, whatever it does with its mapping.
func TestReadOnlyRegionCannotBeMadeWritable(t *testing.T) {
	r := newRig(t, "shm")
	x := newAccess(r, true)
	x.share(4096, weft.CanRead)
	tried := 0
	for _, line := range segments() {
		var from, to uintptr
		if _, err := fmt.Sscanf(line, "%x-%x r--s", &from, &to); err == nil {
			if _, _, errno := unix.Syscall(unix.SYS_MPROTECT, from, to-from, unix.PROT_READ|unix.PROT_WRITE); errno != unix.EACCES {
				t.Fatalf("making the mapping writable gave %v", errno)
			}
			tried++
		}
	}
	if tried != 1 {
		t.Fatalf("%d mappings are read-only in %v", tried, segments())
	}
}

// Its limit on open files leaves no room for a region's descriptor.
var crampedRole = peerRole("cramped", func(ctx context.Context, ep *weft.Endpoint) error {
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
	return errors.Join(remote.Put(ctx, 0, word(9)), ep.Close())
})

// Guarantee 9.
func TestRegionThatCannotBeMappedIsServed(t *testing.T) {
	r := newRig(t, "shm")
	node := r.open(weft.Config{})
	region := r.region(node, true, 8, allRights)
	ep, child := r.spawnOn(node, testproc.Spec{Role: crampedRole})
	r.ok(ep.Send(r.ctx, 1, weft.Bytes(region.Key())))
	if line := child.Line(); !strings.HasPrefix(line, "false") || !strings.Contains(line, "open files") {
		t.Fatalf("the peer says %q", line)
	}
	r.fails(&r.startRecv(ep, anyTag, 0).Request, io.EOF)
	r.same("the region", region.Bytes()[:1], []byte{9})
}

// Guarantee 4: a peer writes through its mapping until it notices that its
// endpoint has ended, and can no longer say so. The store here stands for that.
func TestWriteThatOutlivesItsEndpointWakesItsSleeper(t *testing.T) {
	x := newAccess(newRig(t, "shm"), true)
	region, _ := x.share(8, allRights)
	woken := x.await(region, 0, weft.Condition{Is: weft.NotEqual})
	time.Sleep(moment)
	x.b.Abort()
	time.Sleep(10 * moment)
	mem.Word(region.Bytes()).Store(1)
	x.ok(<-woken)
}

func TestFrozenPeerHoldsUpNoConnClose(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		node := r.open(weft.Config{CloseTimeout: 24 * time.Hour})
		ep, child := r.spawnOn(node, testproc.Spec{Role: readerRole})
		child.Stop()
		_, err := ep.Conn().Write([]byte("the last words"))
		r.ok(errors.Join(err, ep.Conn().Close()))
		child.Signal(syscall.SIGCONT)
		r.ok(node.Close())
		if child.Line() != "the last words <nil>" {
			r.Fatal("the bytes did not arrive")
		}

		// What it then cannot hand over is the node's to report.
		node = r.open(weft.Config{CloseTimeout: time.Second})
		ep, child = r.spawnOn(node, testproc.Spec{Role: readerRole})
		child.Stop()
		_, err = ep.Conn().Write([]byte("lost words"))
		r.ok(errors.Join(err, ep.Conn().Close()))
		r.is(node.Close(), context.DeadlineExceeded, "CloseTimeout")
	})
}

var readerRole = peerRole("reader", func(_ context.Context, ep *weft.Endpoint) error {
	text, err := io.ReadAll(ep.Conn())
	fmt.Println(string(text), err)
	return ep.Close()
})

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
	onPaths(t, []string{"shm"}, func(r *rig) {
		x := newAccess(r, true)
		for name, write := range writes {
			for range 30 {
				region, remote := x.share(data.Len()+8, allRights)
				written := async(func() error { return write(x.ctx, remote) })
				_, err := region.WaitUntil(x.ctx, 0, weft.Condition{Is: weft.NotEqual})
				x.ok(errors.Join(err, region.Close()))
				if err := errors.Join(<-written, remote.Flush(x.ctx), remote.Close()); err != nil {
					x.Fatalf("%s: %v", name, err)
				}
			}
		}
	})
}

// Node.Close refuses the key and leaves the memory, so the word shows which additions took effect.
func TestRefusedFetchHadNoEffect(t *testing.T) {
	r := newRig(t, "shm")
	peer := r.open(weft.Config{})
	for range 40 {
		owner := r.open(weft.Config{})
		region := r.region(owner, true, 8, allRights)
		ep, _ := r.join(peer, owner)
		remote := r.attach(ep, region.Key())
		var fetched uint64
		ended := async(func() error {
			for ; ; fetched++ {
				old, err := remote.FetchAtomic(r.ctx, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1})
				if err != nil {
					return err
				}
				if old != fetched {
					return fmt.Errorf("fetch %d gave %d", fetched, old)
				}
			}
		})
		counter := mem.Word(region.Bytes())
		r.eventually("the additions begin", func() bool { return counter.Load() > 0 })
		r.ok(owner.Close())
		err := <-ended
		if !errors.Is(err, net.ErrClosed) && !errors.Is(err, io.EOF) {
			r.is(err, weft.ErrKeyRefused)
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
	x := newAccess(newRig(t, "shm"), true)
	before := len(segments())
	region, remote := x.share(len(page)+8, allRights)
	bad := weft.Bytes(page)
	for name, access := range map[string]func() error{
		"Put":       func() error { return remote.Put(x.ctx, 0, bad) },
		"Get":       func() error { return remote.Get(x.ctx, 0, bad) },
		"PutSignal": func() error { return remote.PutSignal(x.ctx, 8, bad, weft.Signal{}) },
		"PutBatch":  func() error { return remote.PutBatch(x.ctx, []weft.Block{{Buffer: bad}}) },
	} {
		var fault interface{ Addr() uintptr }
		err := outcomeOrFault(access)
		if !errors.As(err, &fault) {
			x.Fatalf("%s gave %v, and no fault", name, err)
		}
	}
	x.ok(remote.Put(x.ctx, 0, word(1)))
	x.ok(region.Close())
	x.eventually("the region is unmapped", func() bool { return len(segments()) == before })
}
