package pmi

import (
	"io"
	"maps"
	"net"
	"strings"
	"testing"
)

func FuzzParse(f *testing.F) {
	f.Add("cmd=get_result rc=0 msg=success value=(vector,(0,1,4))")
	f.Add("cmd=lookup_result  info=fail stray =x a=b=c ")
	f.Add("cmd=maxes cmd=\x00")
	f.Fuzz(func(t *testing.T, line string) {
		m, err := parse(line)
		if err != nil {
			return
		}
		var words []string
		for key, value := range m {
			words = append(words, key+"="+value)
		}
		if again, err := parse(strings.Join(words, " ")); err != nil || !maps.Equal(m, again) || m["cmd"] == "" {
			t.Fatalf("%q became %q, and then %q: %v", line, m, again, err)
		}
	})
}

// Whatever a launcher sends, every call returns, and a session that starts has usable limits.
func FuzzSession(f *testing.F) {
	f.Add("cmd=initack\ncmd=set size=2\ncmd=set rank=1\ncmd=set debug=0\ncmd=response_to_init pmi_version=1 rc=0\n" +
		"cmd=maxes keylen_max=64 vallen_max=1024\ncmd=my_kvsname kvsname=job\ncmd=put_result rc=0\ncmd=barrier_out\n" +
		"cmd=lookup_result info=fail\ncmd=get_result rc=0 value=x\ncmd=finalize_ack\n")
	f.Fuzz(func(t *testing.T, replies string) {
		socket, other := net.Pipe()
		defer other.Close()
		go func() { _, _ = io.Copy(io.Discard, other) }()
		ctx, c := t.Context(), NewClient(replay{socket, strings.NewReader(replies)})
		defer c.Close()
		if rank, size, _ := c.Introduce(ctx, 1); rank < 0 || size < 0 {
			t.Fatalf("rank %d of %d", rank, size)
		}
		if c.Init(ctx) == nil && (c.MaxValue() < minValue || c.MaxValue() > maxValue) {
			t.Fatalf("values of %d bytes", c.MaxValue())
		}
		_, _ = c.Put(ctx, "k", "v"), c.EnterBarrier(ctx)
		port, _ := c.Lookup(ctx, "n")
		_ = c.AwaitBarrier(ctx)
		if value, _ := c.Get(ctx, "k"); len(value) > maxLine || len(port) > maxLine {
			t.Fatalf("got %d and %d bytes", len(value), len(port))
		}
		_ = c.Finalize(ctx)
	})
}

type replay struct {
	net.Conn
	replies io.Reader
}

func (r replay) Read(p []byte) (int, error) { return r.replies.Read(p) }
