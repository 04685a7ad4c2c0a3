package tcp

import (
	"bytes"
	"cmp"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

func credentials(tb testing.TB) *auth.Credentials {
	c, err := auth.New("the secret of these tests", nil)
	if err != nil {
		tb.Fatal(err)
	}
	return c
}

// recordsPerKey is so small that every test here renews its keys.
const recordsPerKey = 3

func encrypt(t *testing.T, c *auth.Credentials, a, b *link, recordsPerKey uint64) {
	t.Helper()
	near, far := net.Pipe()
	answered := make(chan error, 1)
	var listener *auth.Session
	go func() {
		var err error
		listener, err = c.Answer(t.Context(), far)
		answered <- err
	}()
	dialler, err := c.Dial(t.Context(), near, "")
	err = cmp.Or(err, <-answered)
	if err != nil {
		t.Fatal(err)
	}
	for l, s := range map[*link]*auth.Session{a: dialler, b: listener} {
		ciphers, err := s.Ciphers(l == a, recordsPerKey)
		if err != nil {
			t.Fatal(err)
		}
		l.encrypt(ciphers)
	}
}

func TestEncryptedLinkDeliversOnlyRecordsThatAreAsSent(t *testing.T) {
	c := credentials(t)
	flip := func(record []byte, at int) []byte {
		record = bytes.Clone(record)
		record[at] ^= 1
		return record
	}
	// Each case gives what follows the first four records, of which the last has the second key.
	for name, fault := range map[string]struct {
		rest func(r [][]byte) [][]byte
		want error
	}{
		"altered header":   {func(r [][]byte) [][]byte { return [][]byte{flip(r[4], 0)} }, errTampered},
		"altered length":   {func(r [][]byte) [][]byte { return [][]byte{flip(r[4], 4), r[5]} }, errTampered},
		"altered data":     {func(r [][]byte) [][]byte { return [][]byte{flip(r[4], 9)} }, errTampered},
		"altered tag":      {func(r [][]byte) [][]byte { return [][]byte{flip(r[4], len(r[4])-1)} }, errTampered},
		"replayed":         {func(r [][]byte) [][]byte { return r[3:] }, errTampered},
		"old key replayed": {func(r [][]byte) [][]byte { return r[4-recordsPerKey:] }, errTampered},
		"dropped":          {func(r [][]byte) [][]byte { return r[5:] }, errTampered},
		"cut, then more":   {func(r [][]byte) [][]byte { return [][]byte{r[4][:20], r[5]} }, errTampered},
		"cut, then EOF":    {func(r [][]byte) [][]byte { return [][]byte{r[4][:len(r[4])-1]} }, transport.ErrGone},
	} {
		t.Run(name, func(t *testing.T) {
			a, tap := socketPair(t)
			feed, b := socketPair(t)
			encrypt(t, c, a, b, recordsPerKey)
			var records [][]byte
			for i := range byte(6) {
				a.Post(wire.Header{Kind: wire.Eager}, []byte{'0' + i})
				a.Push()
				record := make([]byte, 100)
				n, _ := sys.Recv(tap.fd, record)
				records = append(records, record[:n])
			}
			_, _ = sys.Send(feed.fd, bytes.Join(slices.Concat(records[:4], fault.rest(records)), nil), nil)
			_ = unix.Shutdown(feed.fd, unix.SHUT_WR)
			var got recorder
			err := got.drain(b)
			if !errors.Is(err, fault.want) || string(got.bytes) != "0123" {
				t.Fatalf("%q arrived, and then %v", got.bytes, err)
			}
		})
	}
}

func TestEncryptedLinkAllocatesNothingForARecord(t *testing.T) {
	a, b := socketPair(t)
	encrypt(t, credentials(t), a, b, auth.RecordsPerKey)
	payload := make([]byte, 3*auth.MaxPlaintext)
	var got recorder
	allocations := testing.AllocsPerRun(100, func() {
		got.bytes = got.bytes[:0]
		for _, size := range []int{8, len(payload)} {
			a.Post(wire.Header{Kind: wire.Eager}, payload[:size])
			for drained := false; !drained; {
				drained = a.Push().Drained
				_ = got.drain(b) // The count of bytes shows a failure.
			}
		}
	})
	if allocations != 0 || len(got.bytes) != 8+len(payload) {
		t.Fatalf("%d bytes arrived, with %v allocations", len(got.bytes), allocations)
	}
}

// oneFrame is a Sink that has had enough after each frame.
type oneFrame struct{ recorder }

func (s *oneFrame) Frame(h wire.Header, payload []byte) bool {
	s.recorder.Frame(h, payload)
	return false
}

// The receiver polls only when Arm or its socket says to, as a node that sleeps does.
func TestEncryptedLinkNeverSleepsOnItsInputAndThenHoldsNothing(t *testing.T) {
	a, b := socketPair(t)
	encrypt(t, credentials(t), a, b, recordsPerKey)
	rng := rand.NewChaCha8([32]byte{})
	got := oneFrame{recorder{room: make([]byte, 3*auth.MaxPlaintext+5)}}
	var want []byte
	for round := range 200 {
		for range 1 + round%7 {
			h, payload := wire.Header{Kind: wire.Eager}, make([]byte, rng.Uint64()%wire.MaxEager>>(rng.Uint64()%12))
			if rng.Uint64()%9 == 0 {
				h.Kind, payload = wire.Data, make([]byte, rng.Uint64()%dataChunk)
			}
			_, _ = rng.Read(payload)
			if a.Post(h, payload) != transport.NoRoom {
				want = append(want, payload...)
			}
			a.Reclaim()
			clear(payload)
		}
		for drained := false; !drained; {
			drained = a.Push().Drained
			for b.Arm(false) == 0 || sys.Readable(b.fd) {
				if _, err := b.Poll(&got); err != nil {
					t.Fatal(err)
				}
			}
		}
		if !bytes.Equal(got.bytes, want) {
			t.Fatalf("round %d: the link sleeps after %d bytes of %d, or they differ", round, len(got.bytes), len(want))
		}
		got.bytes, want = got.bytes[:0], want[:0]
	}
	for _, l := range []*link{a, b} {
		if l.Arm(false) != transport.Readable || l.records.in != nil || l.records.out != nil {
			t.Fatal("an idle link has work or a buffer")
		}
	}
}

// FuzzRecordLayer cuts an encrypted stream, and puts any bytes in at any place. Only
// what was sent may arrive, and with nothing put in, all of it must.
func FuzzRecordLayer(f *testing.F) {
	f.Add([]byte{}, uint16(0), uint16(0))
	f.Add([]byte{1}, uint16(20000), uint16(700))
	f.Add([]byte{23, 3, 3, 0xff, 0xff}, uint16(0), uint16(2))
	f.Add([]byte{20, 3, 3, 0, 1, 1}, uint16(0), uint16(9))
	f.Add([]byte{21, 3, 3, 0, 2, 1, 0}, uint16(3+wire.HeaderSize+auth.Overhead), uint16(65535))
	c := credentials(f)
	f.Fuzz(func(t *testing.T, extra []byte, at, step uint16) {
		a, tap := socketPair(t)
		feed, b := socketPair(t)
		encrypt(t, c, a, b, recordsPerKey)
		var want, stream []byte
		buf := make([]byte, bufferSize)
		for i, size := range []int{3, 0, 40_000, 100} {
			payload := bytes.Repeat([]byte{byte(i)}, size)
			want = append(want, payload...)
			a.Post(wire.Header{Kind: wire.Eager}, payload)
			for drained := false; !drained; {
				drained = a.Push().Drained
				n, _ := sys.Recv(tap.fd, buf)
				stream = append(stream, buf[:n]...)
			}
		}
		cut := min(int(at), len(stream))
		var got recorder
		var err error
		for rest := bytes.Join([][]byte{stream[:cut], extra, stream[cut:]}, nil); len(rest) > 0 && err == nil; {
			n, _ := sys.Send(feed.fd, rest[:min(int(step)+1+len(rest)/200, len(rest))], nil)
			for rest = rest[n:]; err == nil && (b.Arm(false) == 0 || sys.Readable(b.fd)); {
				_, err = b.Poll(&got)
			}
		}
		if !bytes.HasPrefix(want, got.bytes) || len(extra) == 0 && (err != nil || len(got.bytes) != len(want)) {
			t.Fatalf("%d bytes of %d arrived, or they differ: %v", len(got.bytes), len(want), err)
		}
	})
}
