package tcp

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"net"
	"testing"

	"github.com/weftcomm/weft/internal/auth"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

func credentials(tb testing.TB) *auth.Credentials {
	c, err := auth.New("secret", nil)
	if err != nil {
		tb.Fatal(err)
	}
	return c
}

func encrypt(t *testing.T, c *auth.Credentials, a, b *link) {
	t.Helper()
	near, far := net.Pipe()
	answered := make(chan error, 1)
	go func() {
		s, err := c.Answer(t.Context(), far)
		b.encrypt(s)
		answered <- err
	}()
	s, err := c.Dial(t.Context(), near, "")
	if err := cmp.Or(err, <-answered); err != nil {
		t.Fatal(err)
	}
	a.encrypt(s)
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
	encrypt(t, credentials(t), a, b)
	rng := rand.NewChaCha8([32]byte{})
	got := oneFrame{recorder{room: make([]byte, 3*maxPlain+5)}}
	var want []byte
	for round := range 200 {
		for range 1 + round%7 {
			h, payload := wire.Header{Kind: wire.Eager}, make([]byte, rng.Uint64()%wire.MaxEager>>(rng.Uint64()%12))
			if rng.Uint64()%9 == 0 {
				h.Kind, payload = wire.Data, make([]byte, rng.Uint64()%dataChunk)
			}
			_, _ = rng.Read(payload)
			if a.Post(h, payload) != transport.Refused {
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
		if l.Arm(false) != transport.Readable || l.tunnel.in != nil || l.tunnel.out != nil {
			t.Fatal("an idle link has work or a buffer")
		}
	}
}

// FuzzTunnel cuts an encrypted stream, and puts any bytes in at any place. Only
// what was sent may arrive, and with nothing put in, all of it must.
func FuzzTunnel(f *testing.F) {
	f.Add([]byte{}, uint16(0), uint16(0))
	f.Add([]byte{1}, uint16(20000), uint16(700))
	f.Add([]byte{23, 3, 3, 0xff, 0xff}, uint16(0), uint16(2))
	f.Add([]byte{20, 3, 3, 0, 1, 1}, uint16(0), uint16(9))
	f.Add([]byte{21, 3, 3, 0, 2, 1, 0}, uint16(3+wire.HeaderSize+overhead), uint16(65535))
	c := credentials(f)
	f.Fuzz(func(t *testing.T, extra []byte, at, step uint16) {
		a, tap := socketPair(t)
		feed, b := socketPair(t)
		encrypt(t, c, a, b)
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
