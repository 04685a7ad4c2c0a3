package mesh

import (
	"context"
	"testing"
	"time"

	"github.com/weftcomm/weft"
)

// wired is a job of two in one process.
type wired struct {
	model
	ep *weft.Endpoint
}

func (w *wired) Endpoint(context.Context, int) (*weft.Endpoint, error) { return w.ep, nil }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func TestWrongDataIsFound(t *testing.T) {
	node := must(weft.Open(weft.Config{}))
	defer node.Close()
	l := must(node.Listen("127.0.0.1:0"))
	leader := &bench{job: &wired{ep: must(node.Dial(t.Context(), l.Addr().String()))}}
	follower := &bench{job: &wired{ep: must(l.Accept(t.Context()))}}
	plan := Plan{LatencySize: 8, BandwidthSize: 100_000, SendMemory: "host", RecvMemory: "host", Duration: 300 * time.Millisecond, Timeout: time.Minute}
	serial := uint32(0)
	for _, s := range []step{latency, bandwidth} {
		for _, spoil := range []bool{false, true} {
			for _, b := range []*bench{leader, follower} {
				if r := b.do(t.Context(), order{Step: prepare, Plan: &plan}); r.Failure != "" {
					t.Fatal(r.Failure)
				}
			}
			if spoil { // a ping is then the latest pong, and a stream's buffers hold one pattern
				leader.pong = leader.ping
				leader.out[1] = leader.out[0]
			}
			serial++
			followed := make(chan reply)
			go func() { followed <- follower.do(t.Context(), order{Serial: serial, Step: s}) }()
			o := order{Serial: serial, Step: s, Leads: true}
			led, other := leader.do(t.Context(), o), <-followed
			if other.Corrupt != spoil || !spoil && (led.Failure != "" || other.Failure != "" || led.check(o) != nil) {
				t.Errorf("%s, spoilt %v: the replies are %+v and %+v", s, spoil, led, other)
			}
		}
	}
}
