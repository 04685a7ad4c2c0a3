package cluster

import (
	"bytes"
	"context"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/launch"
	"github.com/weftcomm/weft/internal/testing/testtext"
)

// fixedBoard holds what rank 0 is to have shared.
type fixedBoard []byte

func (b fixedBoard) Share(context.Context, []byte) ([]byte, error) { return b, nil }
func (fixedBoard) Close() error                                    { return nil }

// The text is read as each thing that tells a rank how to join. Nothing is dialled.
func FuzzSettings(f *testing.F) {
	for _, seed := range []string{"1m30s", "lo", "127.0.0.0/8", "a.test:7", "a.test:\n7", "[::1]:0", `{"address":"a.test:7","secret":"s"}`, "\x1b[2J"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		// No variable holds a NUL, and package time quotes a DEL as it is.
		t.Setenv("WEFT_JOIN_TIMEOUT", strings.NewReplacer("\x00", "", "\x7f", "").Replace(text))
		var c Config
		err := c.resolve()
		testtext.Printable(t, err)
		if err == nil && (c.Timeout < time.Millisecond || c.Timeout > 24*time.Hour) {
			t.Fatalf("the timeout %q is %v", text, c.Timeout)
		}
		ip, err := interfaceAddress(text)
		testtext.Printable(t, err)
		if ip.IsValid() != (err == nil) {
			t.Fatalf("the interface %q gives %v, %v", text, ip, err)
		}
		place, err := (&Config{Rendezvous: text, Rank: 1, Size: 2}).place(t.Context())
		testtext.Printable(t, err, place.Rendezvous)

		g := joining{place: launch.Place{Rank: 1, Size: 2, Board: fixedBoard(text)}}
		address, err := g.findHub(t.Context())
		testtext.Printable(t, err, address)
		if (address != "") != (err == nil) {
			t.Fatalf("the invitation %q gives %q, %v", text, address, err)
		}
	})
}

// caller is a link that has sent what it will.
type caller struct {
	link
	sent    io.Reader
	answer  []byte
	aborted bool
}

func (c *caller) Read(p []byte) (int, error) { return c.sent.Read(p) }
func (c *caller) SetName(string)             {}
func (c *caller) watchLoss(func())           {}
func (c *caller) Abort()                     { c.aborted = true }
func (c *caller) endpoint() *weft.Endpoint   { return nil }

func (c *caller) Write(p []byte) (int, error) {
	c.answer = append(c.answer, p...)
	return len(p), nil
}

// Two callers greet rank 1 of 3, one after the other.
func FuzzGreeting(f *testing.F) {
	ln := &line{job: "job", size: 3}
	greeting := (&peers{line: ln}).greeting
	f.Add(greeting(0, 1, programLane), greeting(0, 1, programLane))
	f.Add(greeting(1, 1, collectiveLane), greeting(2, 1, symmetricLane))
	f.Add(greeting(3, 1, programLane), greeting(-1, 1, programLane))
	f.Add(greeting(0, 2, programLane), greeting(0, 1, symmetricLane+1))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		p := &peers{self: 1, line: ln, life: t.Context(), pairs: map[route]*pair{}, ranks: map[*weft.Endpoint]int{}}
		p.onNotice = func(int, record) { t.Skip("a notice is a record, which has its own target") }
		linked := map[route]bool{}
		for _, sent := range [][]byte{first, second} {
			want := false
			for rank := range ln.size {
				for in := range symmetricLane + 1 {
					if r := (route{rank, in}); bytes.HasPrefix(sent, greeting(rank, p.self, in)) {
						want, linked[r] = !linked[r], rank != p.self
					}
				}
			}
			c := &caller{sent: bytes.NewReader(sent)}
			p.answer(c, func() bool { return true })
			if taken := bytes.Equal(c.answer, []byte{answerTaken}); taken != want || c.aborted == want {
				t.Fatalf("%q is answered with %v, and aborted is %v", sent, c.answer, c.aborted)
			}
		}
	})
}
