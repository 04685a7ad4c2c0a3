package tcp

import (
	"bytes"
	"errors"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

func socketPair(t *testing.T) (a, b *link) {
	t.Helper()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		t.Fatal(err)
	}
	for _, fd := range fds {
		if err := unix.SetNonblock(fd, true); err != nil {
			t.Fatal(err)
		}
	}
	a, b = newLink(fds[0], timeouts{}), newLink(fds[1], timeouts{})
	t.Cleanup(a.Close)
	t.Cleanup(b.Close)
	return a, b
}

// recorder keeps the payloads that it is given, end to end.
type recorder struct {
	frames int
	bytes  []byte
	room   []byte
	direct int // The most bytes that came through Room at once.
}

func (r *recorder) Frame(_ wire.Header, payload []byte) bool {
	r.frames++
	r.bytes = append(r.bytes, payload...)
	return r.frames%3 != 0
}

// Room cuts r.room in two, so that reads scatter.
func (r *recorder) Room(_, _ uint64, most int) [][]byte {
	room := r.room[:min(most, len(r.room))]
	return slices.DeleteFunc([][]byte{room[:len(room)/3], room[len(room)/3:]}, func(p []byte) bool { return len(p) == 0 })
}

func (r *recorder) Filled(_ uint64, n int) bool {
	r.bytes, r.direct = append(r.bytes, r.room[:n]...), max(r.direct, n)
	return true
}

func (r *recorder) drain(l *link) error {
	for {
		if found, err := l.Poll(r); !found || err != nil {
			return err
		}
	}
}

func TestLoneFramesLeaveAtOnceAndARunIsCoalesced(t *testing.T) {
	a, b := socketPair(t)
	var got recorder
	post := func() transport.PostResult { return a.Post(wire.Header{Kind: wire.Eager}, []byte("12345678")) }
	for i := range 10 {
		time.Sleep(10 * runGap)
		if p := post(); p != transport.Sent || got.drain(b) != nil || got.frames != i+1 {
			t.Fatalf("lone frame %d: result %d, and %d have arrived", i, p, got.frames)
		}
	}
	// However the test is interrupted, some frame comes right after another.
	posted := 10
	for ; post() != transport.Buffered; posted++ {
		if posted == 100_000 || got.drain(b) != nil {
			t.Fatal("no frame of a run was held")
		}
	}
	if got.drain(b) != nil || got.frames != posted {
		t.Fatalf("%d frames have arrived before Push, want %d", got.frames, posted)
	}
	if !a.Push().Drained || got.drain(b) != nil || got.frames != posted+1 {
		t.Fatalf("%d frames have arrived after Push, want %d", got.frames, posted+1)
	}
}

func TestReclaimedFrameArrivesAsItWasAndIsReadInPlace(t *testing.T) {
	a, b := socketPair(t)
	payload := bytes.Repeat([]byte("weft"), dataChunk/4)
	if p := a.Post(wire.Header{Kind: wire.Data}, payload); p != transport.InPlace {
		t.Fatalf("the result of a frame larger than the socket is %d", p)
	}
	a.Reclaim()
	want := bytes.Clone(payload)
	clear(payload)
	got := recorder{room: make([]byte, dataChunk)}
	for drained := false; !drained; {
		p := a.Push()
		drained = p.Drained
		if p.InPlacePending != 0 || got.drain(b) != nil {
			t.Fatalf("after Reclaim: %+v", p)
		}
	}
	if !bytes.Equal(got.bytes, want) || got.direct <= 2*readAhead && runtime.GOOS == "linux" {
		t.Fatalf("%d bytes arrived, at most %d of them directly", len(got.bytes), got.direct)
	}
}

// FuzzStream requires that any bytes parse alike however they are cut.
func FuzzStream(f *testing.F) {
	stream := append(wire.AppendHeader(nil, wire.Header{Kind: wire.Eager}, 3), "abc"...)
	withData := append(wire.AppendHeader(stream, wire.Header{Kind: wire.Data, Seq: 1}, 9000), "defg"...)
	f.Add(withData, uint8(4), uint16(9000))
	f.Add(wire.AppendHeader(nil, wire.Header{Kind: wire.Eager}, wire.MaxEager), uint8(0), uint16(65535))
	f.Fuzz(func(t *testing.T, input []byte, step uint8, padding uint16) {
		input = append(bytes.Clone(input), make([]byte, padding)...)
		parse := func(step int) (recorder, bool) {
			a, b := socketPair(t)
			got := recorder{room: make([]byte, minDirect+1)}
			for rest := input; len(rest) > 0; {
				n, _ := sys.Send(a.fd, rest[:min(step, len(rest))], nil)
				rest = rest[n:]
				if got.drain(b) != nil {
					return got, true
				}
			}
			return got, false
		}
		whole, wholeFailed := parse(len(input))
		cut, cutFailed := parse(int(step) + 1 + len(input)/100)
		if whole.frames != cut.frames || !bytes.Equal(whole.bytes, cut.bytes) || wholeFailed != cutFailed {
			t.Fatalf("whole: %d frames, %d bytes; cut: %d frames, %d bytes",
				whole.frames, len(whole.bytes), cut.frames, len(cut.bytes))
		}
	})
}

func TestWriteFaultEndsTheLinkThoughTheSocketStaysOpen(t *testing.T) {
	a, _ := socketPair(t)
	unreadable, err := unix.Mmap(-1, 0, 2*maxSmall, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(unreadable) }()
	if p := a.Post(wire.Header{Kind: wire.Eager}, unreadable); p != transport.NoRoom || a.Arm(true) != 0 {
		t.Fatalf("the frame's result is %d, or the link may sleep", p)
	}
	if _, err := a.Poll(new(recorder)); !errors.Is(err, unix.EFAULT) {
		t.Fatal(err)
	}
}
