package verbs

import (
	"errors"
	"fmt"
	"testing"
)

func TestFailuresAreRememberedForAWhile(t *testing.T) {
	mine, why := host("a=10.0.0.1/24 b=10.1.0.1/24"), errors.New("no answer")
	peer := func(n int) []address { return host(fmt.Sprintf("a=10.0.%d.%d/24 b=10.1.0.2/24", n/200, 2+n%200)) }
	var h history
	check := func(what string, theirs []address, want int) {
		t.Helper()
		if got := h.suspects(mine, theirs, 0); len(got) != want || want > 0 && got[pair{1, 0}] == nil {
			t.Errorf("%s: the suspects are %v", what, got)
		}
	}
	h.add(mine[1], peer(0)[0], why, 0)
	h.add(mine[1], peer(0)[0], why, 0)
	check("the same host", peer(0), 1)
	check("another host", peer(1), 0)
	h.add(mine[1], peer(1)[0], why, 0)
	check("a third host", peer(2), 1)
	h.forgive(mine[1], peer(1)[0])
	check("a host that has recovered", peer(1), 0)
	for n := range 2 * maxFailures {
		h.add(mine[1], peer(n)[0], why, 0)
	}
	if len(h.failures) != maxFailures || len(h.suspects(mine, peer(0), failureLife)) != 0 {
		t.Errorf("%d failures are kept", len(h.failures))
	}
}
