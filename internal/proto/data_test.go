package proto

import (
	"errors"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/wire"
)

func TestShortTransferPassesALongOneAndEqualOnesKeepTheirOrder(t *testing.T) {
	var a, b Engine
	a.Limit, b.Limit = wire.Credits{Messages: 9}, wire.Credits{Messages: 9}
	near, far := sim.Pair(sim.Config{})
	from, to := a.newConn(near, b.Window()), b.newConn(far, a.Window())
	sizes := []int{8 * turnBytes, 8 * turnBytes, 100_000}
	var sends, receives [3]Op
	for i, size := range sizes {
		buf := mem.Bytes(make([]byte, size))
		if err := errors.Join(from.Send(&sends[i], Send, 0, buf), b.recv(&receives[i], to, 0, 0, buf)); err != nil {
			t.Fatal(err)
		}
	}
	for _, c := range [][2]int{{2, 0}, {0, 1}} {
		first, later := &receives[c[0]], &receives[c[1]]
		for i := 0; !first.Done() && i < 100_000; i++ {
			from.Progress()
			to.Progress()
		}
		if !first.Done() || later.moved > 2*turnBytes {
			t.Fatalf("transfer %d: done %v, with %d bytes of transfer %d moved", c[0], first.Done(), later.moved, c[1])
		}
	}
}
