package packet

import (
	"slices"
	"testing"

	"github.com/weftcomm/weft/internal/transport"
)

func TestBothSidesReportAFailedRailOnce(t *testing.T) {
	ends := newEnds(t, 1, 2, false)
	var reasons []string
	for _, e := range ends {
		e.OnChange(func(r transport.Rail) { reasons = append(reasons, r.Reason) })
	}
	err := exchange(ends, 400, func(step int) {
		if step == 50 {
			ends[0].fakes[0].broken = true
		}
	})
	if err != nil || !slices.Equal(reasons, []string{"unplugged", "on the peer, unplugged"}) {
		t.Fatalf("the error is %v, and the failures are %q", err, reasons)
	}
}
