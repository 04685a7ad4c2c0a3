package peer

import (
	"bytes"
	"fmt"
	"io"
	"strconv"
	"testing"

	"github.com/weftcomm/weft"
)

// caller is an accepted connection whose peer has sent fixed bytes. It records the reply.
type caller struct {
	Conn
	sent    io.Reader
	reply   []byte
	aborted bool
}

func (c *caller) Read(p []byte) (int, error) { return c.sent.Read(p) }
func (c *caller) SetName(string)             {}
func (c *caller) WatchLoss(func())           {}
func (c *caller) Abort()                     { c.aborted = true }
func (c *caller) Weft() *weft.Endpoint       { return nil }

func (c *caller) Write(p []byte) (int, error) {
	c.reply = append(c.reply, p...)
	return len(p), nil
}

// Two callers send a header to rank 1 of 3, one after the other.
func FuzzHeader(f *testing.F) {
	cfg := Config{Job: "job", Rank: 1, Size: 3, Name: strconv.Itoa}
	cfg.ReadRelay = func(int, io.Reader) (func(), error) { return nil, io.EOF } // FuzzRecord covers the message.
	header := NewSet(nil, cfg).header
	f.Add(header(0, 1, ForProgram), header(0, 1, ForProgram))
	f.Add(header(1, 1, ForCollectives), header(2, 1, ForSymmetric))
	f.Add(header(3, 1, ForProgram), header(-1, 1, ForProgram))
	f.Add(header(0, 2, ForProgram), header(0, 1, ForSymmetric+1))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		p := NewSet(nil, cfg)
		connected := map[pairKey]bool{}
		for _, sent := range [][]byte{first, second} {
			want := false
			for rank := range cfg.Size {
				for in := range ForSymmetric + 1 {
					if r := (pairKey{rank, in}); bytes.HasPrefix(sent, header(rank, cfg.Rank, in)) {
						want, connected[r] = !connected[r], rank != cfg.Rank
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

// Ranks of different releases must understand each other.
func TestTheHandshakeIsFixed(t *testing.T) {
	got := fmt.Sprintf("%x %s", NewSet(nil, Config{Job: "j"}).header(1, 2, ForSymmetric),
		fmt.Sprint(ForProgram, ForCollectives, replyAccepted, replyCrossed, replyDuplicate, replyWrongPeer))
	if want := "0100000002000000026a 0 1 0 1 2 3"; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}
