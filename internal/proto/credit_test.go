package proto

import (
	"context"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/wire"
)

// The first send is over the peer's limit, and the second waits only because it is behind it.
func TestThrottledSendGoesWhenTheOneAheadOfItEnds(t *testing.T) {
	for _, cancels := range []bool{false, true} {
		var a, b Engine
		a.Limit, b.Limit = wire.Credits{Messages: 99}, wire.Credits{Messages: 99, Bytes: 60}
		near, far := sim.Pair(sim.Config{})
		from, to := a.newConn(near, b.Window()), b.newConn(far, a.Window())
		var sends, receives [3]Op
		ok := func(err error) {
			if err != nil {
				t.Fatal(err)
			}
			for range 10 {
				to.Progress()
				from.Progress()
			}
		}
		for tag, size := range []int{60, 100, 30} {
			ok(from.Send(&sends[tag], Send, uint64(tag), mem.Bytes(make([]byte, size))))
		}
		ok(b.recv(&receives[0], to, 0, 0, mem.Buffer{}))
		if sends[2].Done() {
			t.Fatal("the last send has passed the one ahead of it")
		}
		if cancels {
			a.cancel(&sends[1], context.Canceled)
			ok(nil)
		} else {
			ok(b.recv(&receives[1], to, 1, 0, mem.Buffer{}))
		}
		if !sends[1].Done() || !sends[2].Done() || sends[2].Err != nil {
			t.Fatalf("cancels is %v: the sends are done: %v and %v, with %v",
				cancels, sends[1].Done(), sends[2].Done(), sends[2].Err)
		}
	}
}
