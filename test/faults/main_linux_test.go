package faults

import (
	"flag"
	"os"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

var (
	kills = flag.Int("kills", 36, "how many peers TestKills kills; a short run kills a quarter")
	seed  = flag.Uint64("seed", 1, "seeds the moments of faults, the traffic and the noise")
)

func TestMain(m *testing.M) {
	testproc.Serve(map[string]func([]string) error{peerRole: playPeer})
	testproc.ClearSettings()
	// The tests wait for more than half of their time. The command line is parsed later, and overrides this.
	_ = flag.Set("test.parallel", "4")
	os.Exit(m.Run())
}

// rounds returns n, or a quarter of it in a short run.
func rounds(n int) int {
	if testing.Short() {
		return (n + 3) / 4
	}
	return n
}

// slow marks a test that a short run leaves out.
func slow(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("it takes seconds")
	}
}

// eventually reports whether holds came true within the tests' patience.
func eventually(holds func() bool) bool {
	for start := time.Now(); !holds(); time.Sleep(time.Millisecond) {
		if time.Since(start) > testproc.Patience {
			return false
		}
	}
	return true
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
