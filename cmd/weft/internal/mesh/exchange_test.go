package mesh

import (
	"context"
	"testing"
	"time"

	"github.com/weftcomm/weft"
)

// connected is one rank of a job of two, both of which are in this process.
type connected struct {
	model
	ep *weft.Endpoint
}

func (w *connected) Endpoint(context.Context, int) (*weft.Endpoint, error) { return w.ep, nil }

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
	leader := &worker{job: &connected{ep: must(node.Dial(t.Context(), l.Addr().String()))}}
	follower := &worker{job: &connected{ep: must(l.Accept(t.Context()))}}
	plan := Plan{
		LatencySize: 8, BandwidthSize: 100_000, SendMemory: "host", RecvMemory: "host",
		Duration: 300 * time.Millisecond, Timeout: time.Minute,
	}
	serial := uint32(0)
	for _, s := range []step{latency, bandwidth} {
		for _, spoil := range []bool{false, true} {
			for _, w := range []*worker{leader, follower} {
				if r := w.do(t.Context(), command{Step: prepare, Plan: &plan}); r.Failure != "" {
					t.Fatal(r.Failure)
				}
			}
			if spoil { // Each ping then repeats the last pong, and two buffers of a stream hold one pattern.
				leader.pong = leader.ping
				leader.out[1] = leader.out[0]
			}
			serial++
			followed := make(chan reply)
			go func() { followed <- follower.do(t.Context(), command{Serial: serial, Step: s}) }()
			cmd := command{Serial: serial, Step: s, Leads: true}
			led, other := leader.do(t.Context(), cmd), <-followed
			if other.Corrupt != spoil || !spoil && (led.Failure != "" || other.Failure != "" || led.check(cmd) != nil) {
				t.Errorf("%s, spoilt %v: the replies are %+v and %+v", s, spoil, led, other)
			}
		}
	}
}
