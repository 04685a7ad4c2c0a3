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

// fixedStore is a launcher's store in which rank 0 has shared the given bytes.
type fixedStore []byte

func (b fixedStore) Share(context.Context, []byte) ([]byte, error) { return b, nil }
func (fixedStore) Close() error                                    { return nil }

// The text is read as each thing that tells a rank how to join. Nothing is dialled.
func FuzzSettings(f *testing.F) {
	const info = `{"address":"a.test:7","secret":"s"}`
	for _, seed := range []string{"1m30s", "lo", "127.0.0.0/8", "a.test:7", "a.test:\n7", "[::1]:0", info, "\x1b[2J"} {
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

		jn := joiner{place: launch.Place{Rank: 1, Size: 2, Store: fixedStore(text)}}
		address, err := jn.findCoordinator(t.Context())
		testtext.Printable(t, err, address)
		if (address != "") != (err == nil) {
			t.Fatalf("the rendezvous information %q gives %q, %v", text, address, err)
		}
	})
}

// caller is an accepted connection whose peer has sent fixed bytes. It records the reply.
type caller struct {
	conn
	sent    io.Reader
	reply   []byte
	aborted bool
}

func (c *caller) Read(p []byte) (int, error) { return c.sent.Read(p) }
func (c *caller) SetName(string)             {}
func (c *caller) watchLoss(func())           {}
func (c *caller) Abort()                     { c.aborted = true }
func (c *caller) endpoint() *weft.Endpoint   { return nil }

func (c *caller) Write(p []byte) (int, error) {
	c.reply = append(c.reply, p...)
	return len(p), nil
}

// Two callers send a header to rank 1 of 3, one after the other.
func FuzzHeader(f *testing.F) {
	ctl := &controlConn{job: "job", size: 3}
	header := (&peers{control: ctl}).header
	f.Add(header(0, 1, forProgram), header(0, 1, forProgram))
	f.Add(header(1, 1, forCollectives), header(2, 1, forSymmetric))
	f.Add(header(3, 1, forProgram), header(-1, 1, forProgram))
	f.Add(header(0, 2, forProgram), header(0, 1, forSymmetric+1))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		p := &peers{self: 1, control: ctl, ctx: t.Context(), pairs: map[pairKey]*pair{}, ranks: map[*weft.Endpoint]int{}}
		p.onRelay = func(int, record) { t.Skip("the relay reads a record, which FuzzRecord covers") }
		connected := map[pairKey]bool{}
		for _, sent := range [][]byte{first, second} {
			want := false
			for rank := range ctl.size {
				for in := range forSymmetric + 1 {
					if r := (pairKey{rank, in}); bytes.HasPrefix(sent, header(rank, p.self, in)) {
						want, connected[r] = !connected[r], rank != p.self
					}
				}
			}
			c := &caller{sent: bytes.NewReader(sent)}
			p.serve(c, func() bool { return true })
			if taken := bytes.Equal(c.reply, []byte{replyAccepted}); taken != want || c.aborted == want {
				t.Fatalf("%q is answered with %v, and aborted is %v", sent, c.reply, c.aborted)
			}
		}
	})
}
