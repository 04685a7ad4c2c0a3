// Package perf measures Weft through its public API, between a client and a
// server, and reports the results.
package perf

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/units"
	"github.com/weftcomm/weft/internal/wire"
)

// Test is one kind of measurement.
type Test struct {
	Name    string
	Summary string
	Window  int // sends outstanding, by default

	pingPong bool // each iteration is a round trip, and counts as two messages
	sync     bool
}

// Tests lists every test.
func Tests() []Test {
	return []Test{
		{Name: "tag_lat", Summary: "tagged ping-pong", Window: 1, pingPong: true},
		{Name: "tag_bw", Summary: "a stream of tagged messages", Window: 32},
		{Name: "tag_sync_lat", Summary: "ping-pong of synchronous sends", Window: 1, pingPong: true, sync: true},
		{Name: "tag_sync_bw", Summary: "a stream of synchronous sends", Window: 32, sync: true},
	}
}

// FindTest looks a test up by name.
func FindTest(name string) (Test, error) {
	tests := Tests()
	if i := slices.IndexFunc(tests, func(t Test) bool { return t.Name == name }); i >= 0 {
		return tests[i], nil
	}
	names := make([]string, len(tests))
	for i, t := range tests {
		names[i] = t.Name
	}
	return Test{}, fmt.Errorf("unknown test %q; the tests are %s", name, strings.Join(names, ", "))
}

// Limits on a Case.
const (
	MaxWindow  = 1 << 16
	MaxThreads = 256

	// verifyBytes is how much memory a window of distinct payloads may take
	// before the window is narrowed.
	verifyBytes = 256 << 20

	// warmupTime ends the warm-up before its count does.
	warmupTime = 100 * time.Millisecond
)

// Case is one test at one size. The client sends it to the server.
type Case struct {
	Test    string `json:"test"`
	Size    int    `json:"size"`
	Window  int    `json:"window"` // 0 for the test's own
	Threads int    `json:"threads"`
	Verify  bool   `json:"verify"`

	// The client alone uses these. The run ends at the first bound that is not
	// zero, and with no Transport it takes the best path.
	Transport  string        `json:"-"`
	Iterations int64         `json:"-"`
	Duration   time.Duration `json:"-"`
	Warmup     int64         `json:"-"`
}

// plan is a Case that has been checked.
type plan struct {
	Case
	test Test
}

// Check says why the case cannot run on this machine.
func (c Case) Check() error {
	_, err := c.plan()
	return err
}

func (c Case) plan() (plan, error) {
	test, err := FindTest(c.Test)
	switch {
	case err != nil:
		return plan{}, err
	case c.Size < 0 || c.Size > wire.MaxMessage:
		return plan{}, fmt.Errorf("the size is %d bytes, and must be from 0 to %s", c.Size, units.FormatSize(wire.MaxMessage))
	case c.Window < 0 || c.Window > MaxWindow:
		return plan{}, fmt.Errorf("the window (-O) is %d, and must be from 1 to %d", c.Window, MaxWindow)
	case c.Threads < 1 || c.Threads > MaxThreads:
		return plan{}, fmt.Errorf("the thread count (-T) is %d, and must be from 1 to %d", c.Threads, MaxThreads)
	}
	if c.Window == 0 || test.pingPong {
		c.Window = test.Window
	}
	if c.Verify {
		c.Window = max(1, min(c.Window, verifyBytes/max(c.Size, 1)))
	}
	p := plan{c, test}
	if need, have := uint64(c.Size)*uint64(p.buffers()*c.Threads), sys.Memory(); have != 0 && need > have {
		return plan{}, fmt.Errorf("the buffers need %d MiB, and this machine has %d MiB", need>>20, have>>20)
	}
	return p, nil
}

// buffers is how many each thread needs. As in ucx_perftest, a window shares
// one, unless payloads must differ.
func (p plan) buffers() int {
	switch {
	case p.test.pingPong:
		return 2
	case p.Verify:
		return p.Window
	}
	return 1
}

// stride is how many iterations make one sample of time. A small message in a
// stream takes less time than a reading of the clock.
func (p plan) stride() int64 {
	if p.test.pingPong || p.Size > 4096 {
		return 1
	}
	return 32
}

// Sweep returns from, its doubles below to, and to.
func Sweep(from, to int) []int {
	var sizes []int
	for n := from; n < to && n >= 0; n = max(2*n, 1) {
		if sizes = append(sizes, n); n > to/2 {
			break
		}
	}
	return append(sizes, to)
}
