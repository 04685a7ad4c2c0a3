package shm

import (
	"bytes"
	"errors"
	"math"
	"math/rand/v2"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// pair returns two links on one mapping, so that the race detector, which
// knows only Go's heap, sees every access.
func pair(t *testing.T) (a, b *link) {
	t.Helper()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { sys.Close(fds[0]); sys.Close(fds[1]) })
	segment := make([]byte, segmentSize)
	a, b = newLink(newPort(), segment, fds[0], true), newLink(newPort(), segment, fds[1], false)
	for _, l := range []*link{a, b} {
		l.port.host(l, id{}, l.port.dialled, id{})
		l.Join(0, func() {})
	}
	return a, b
}

type sinkFunc func(wire.Header, []byte) bool

func (f sinkFunc) Frame(h wire.Header, p []byte) bool { return f(h, p) }
func (sinkFunc) Room(_, _ uint64, _ int) [][]byte     { return nil }
func (sinkFunc) Filled(uint64, int) bool              { return true }

// sleep waits as a driver would. A lost wake-up shows as a timeout.
func sleep(l *link, room bool) error {
	l.Drain()
	l.port.Ready(nil)
	if l.Arm(room) == 0 || !l.port.ArmAll() {
		return nil
	}
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(l.Fd()), Events: unix.POLLIN}}, 30_000)
		switch {
		case n == 0:
			return errors.New("a sleeper was not woken")
		case !errors.Is(err, unix.EINTR):
			return err
		}
	}
}

// Both sides sleep at every chance, and the counts wrap on the way.
func TestStreamKeepsItsBytesAndLosesNoWakeUp(t *testing.T) {
	a, b := pair(t)
	start := position{math.MaxUint32 - 2*slotCount + 1, math.MaxUint32 - 2*areaSize + 1}
	a.out.at, a.out.seen, b.in.at, b.in.reported = start, start.word(), start, start
	a.out.read.Store(start.word())

	const count = 30_000
	source := make([]byte, maxFrame+256)
	for i := range source {
		source[i] = byte(i * 7 % 251)
	}
	frame := func(i int) []byte {
		sizes := [...]int{0, 8, 13, maxInline, maxInline + 1, 1000, 8, bulkFrom + 1, 8, 8, maxFrame}
		if i/2000%2 == 0 {
			return source[i%256:][:sizes[i%4]]
		}
		return source[i%256:][:sizes[i%len(sizes)]]
	}
	written := make(chan error, 1)
	go func() {
		var err error
		for i := 0; i < count && err == nil; {
			if a.Post(wire.Header{Kind: wire.Data, A: uint64(i), B: ^uint64(i)}, frame(i)) == transport.Sent {
				i++
			} else {
				err = sleep(a, true)
			}
			if i%97 == 0 {
				a.out.bulk.workingSet = workingSet{chosen: i / 970 % len(workingSetSizes)}
				runtime.Gosched()
			}
		}
		written <- err
	}()
	next := 0
	check := sinkFunc(func(h wire.Header, p []byte) bool {
		if h.A != uint64(next) || h.B != ^h.A || !bytes.Equal(p, frame(next)) {
			t.Fatalf("frame %d arrived as %+v with %d bytes", next, h, len(p))
		}
		next++
		return true
	})
	for next < count {
		found, err := b.Poll(check)
		if err == nil && !found {
			err = sleep(b, false)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	if err := <-written; err != nil {
		t.Fatal(err)
	}
}

func TestOnlyASleeperCostsASystemCall(t *testing.T) {
	a, b := pair(t)
	wakeUps := func() int {
		n, _ := sys.Recv(b.socket, make([]byte, 10))
		return n
	}
	a.Post(wire.Header{Kind: wire.Eager}, nil)
	if wakeUps() != 0 || b.Arm(false) != 0 {
		t.Fatal("a peer that was awake got a wake-up, or may sleep on a frame")
	}
	if _, err := b.Poll(sinkFunc(func(wire.Header, []byte) bool { return true })); err != nil || b.Arm(false) == 0 {
		t.Fatalf("an empty ring cannot be armed: %v", err)
	}
	a.Post(wire.Header{Kind: wire.Eager}, nil)
	a.Post(wire.Header{Kind: wire.Eager}, nil)
	if wakeUps() != 1 {
		t.Fatal("a sleeper was not woken exactly once")
	}
}

func TestOnlyMemoryIsKeptOfWhatAPeerOffers(t *testing.T) {
	a, b := pair(t)
	// Were this kept, b would hold the socket open after a's death.
	if err := errors.Join(a.Offer(a.Fd()), b.readSocket()); err != nil {
		t.Fatal(err)
	}
	if len(b.files) != 1 || b.files[0].lost == nil {
		t.Fatalf("the link holds %v, want one file that was lost", b.files)
	}
}

func TestUnsafeSegmentIsRefused(t *testing.T) {
	for want, c := range map[string]struct{ size, seals int }{
		"not a sealed memfd": {segmentSize, unix.F_SEAL_GROW | unix.F_SEAL_SEAL},
		"has 4096 bytes":     {4096, sys.SizeSeals},
		"mmap":               {segmentSize, sys.SizeSeals | unix.F_SEAL_WRITE},
	} {
		fd, err := unix.MemfdCreate("test", unix.MFD_ALLOW_SEALING)
		if err != nil {
			t.Fatal(err)
		}
		truncated := unix.Ftruncate(fd, int64(c.size))
		if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, c.seals); err != nil || truncated != nil {
			t.Fatal(err, truncated)
		}
		if _, err := sys.MapShared(fd, segmentSize, true); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		sys.Close(fd)
	}
	fd, segment, err := sys.CreateShared(segmentSize, false)
	if err != nil {
		t.Fatal(err)
	}
	defer sys.Close(fd)
	defer sys.Unmap(segment)
	if err := unix.Ftruncate(fd, 0); !errors.Is(err, unix.EPERM) {
		t.Errorf("shrinking a segment gave %v", err)
	}
}

func TestStoresFollowWhatIsFaster(t *testing.T) {
	var s storeTuner
	// run returns the share of intervals that used non-temporal stores.
	run := func(cached, uncached time.Duration) float64 {
		const intervals = 20_000
		n := 0
		for i := range intervals {
			took := cached
			if s.nonTemporal {
				took = uncached
				n++
			}
			if i%5 == 0 {
				took += time.Millisecond // the program pauses
			}
			s.record(took)
		}
		return float64(n) / intervals
	}
	for _, c := range []struct {
		cached, uncached time.Duration
		least, most      float64
	}{{10, 35, 0, 0}, {70, 25, 0.95, 1}, {10, 35, 0, 0.05}, {500, 500, 0, 0.05}} {
		if share := run(c.cached*time.Microsecond, c.uncached*time.Microsecond); share < c.least || share > c.most {
			t.Errorf("with %d µs cached and %d µs uncached, %.2f of the stores were uncached", c.cached, c.uncached, share)
		}
	}
}

func TestWorkingSetFollowsWhatIsFaster(t *testing.T) {
	var r workingSet
	for _, best := range []int{1, 2, 0, 2, 1} {
		const samples = 20_000
		n := 0
		for range samples {
			took := 13 * time.Microsecond
			if r.bytes() == workingSetSizes[best] {
				took, n = 11*time.Microsecond, n+1
			}
			r.record(took)
		}
		if n < samples*9/10 {
			t.Errorf("%d of %d samples had the best working set, %d bytes", n, samples, workingSetSizes[best])
		}
	}
}

// A reader that polls without pause reports only by the amount that it has read.
func TestNoWorkingSetLeavesAWriterWaitingForAReport(t *testing.T) {
	payload := make([]byte, maxFrame)
	for chosen := range workingSetSizes {
		a, b := pair(t)
		sizes := rand.New(rand.NewPCG(1, 2))
		for i := range 3000 {
			a.out.bulk.workingSet = workingSet{chosen: (chosen + i/500) % len(workingSetSizes)}
			n := min(maxFrame, 1+sizes.IntN(2<<sizes.IntN(18)))
			if a.Post(wire.Header{Kind: wire.Data}, payload[:n]) != transport.Sent {
				t.Fatalf("frame %d, of %d bytes, found no room in an empty ring", i, n)
			}
			if h, _ := b.Peek(false); h.Kind == 0 {
				t.Fatalf("frame %d did not arrive", i)
			}
			b.Skip()
			if b.in.at != a.out.at {
				t.Fatalf("the reader is at %v and the writer at %v", b.in.at, a.out.at)
			}
		}
	}
}

// FuzzRing lets the peer write anything to the slots and the control words.
func FuzzRing(f *testing.F) {
	f.Add(wire.AppendHeader(nil, wire.Header{Kind: wire.Eager}, maxFrame), uint64(0), true)
	f.Add(wire.AppendHeader(nil, wire.Header{Kind: wire.Data}, maxFrame+1), uint64(math.MaxUint64), false)
	f.Fuzz(func(t *testing.T, words []byte, read uint64, renumber bool) {
		a, b := pair(t)
		for i := uint32(0); len(words) >= wire.HeaderSize && i < slotCount; i, words = i+1, words[wire.HeaderSize:] {
			h, n := wire.ParseHeader(words)
			if renumber {
				h.Seq, n = i, n%(maxFrame+2)
			}
			a.out.slots[i].Rest[0] = byte(h.A)
			a.out.slots[i].Head.Store(wire.Word(h.Kind, h.Seq, n))
		}
		b.out.read.Store(read)
		a.asleep.Store(read)
		seq := uint32(0)
		check := sinkFunc(func(h wire.Header, p []byte) bool {
			if h.Kind == 0 || h.Seq != seq || len(p) > maxFrame {
				t.Fatalf("frame %d was passed on as %+v with %d bytes", seq, h, len(p))
			}
			seq++
			return true
		})
		payload := make([]byte, maxFrame)
		for i := range 40 {
			if _, err := b.Poll(check); err != nil {
				break
			}
			b.Post(wire.Header{Kind: wire.Data}, payload[:maxFrame-i])
			b.Arm(true)
		}
	})
}
