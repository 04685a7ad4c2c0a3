// Package perf measures Weft through its public API, between a client and a
// server, and reports the results.
package perf

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/units"
	"github.com/weftcomm/weft/internal/wire"
)

// Test is one kind of measurement.
type Test struct {
	Name    string
	Summary string
	Window  int // sends outstanding, by default

	open     func(context.Context, *lane) (loop, error)
	pingPong bool // each iteration is a round trip, and counts as two messages
	sync     bool
	region   bool // its target is a region
	batch    bool
	fetches  bool // each iteration waits for the target
	atomic   weft.AtomicOp
	least    int  // the smallest size
	hostOnly bool // its bytes cannot be a GPU's
	ordered  bool // on a CUDA stream
	parks    bool
}

// Tests lists every test.
func Tests() []Test {
	atomic := func(name, summary string, op weft.AtomicOp, fetches bool) Test {
		return Test{Name: name, Summary: summary, Window: 1, open: openAtomics, region: true, atomic: op, fetches: fetches, hostOnly: true}
	}
	return []Test{
		{Name: "tag_lat", Summary: "tagged ping-pong", Window: 1, open: openTagged, pingPong: true},
		{Name: "tag_bw", Summary: "a stream of tagged messages", Window: 32, open: openTagged},
		{Name: "tag_sync_lat", Summary: "ping-pong of synchronous sends", Window: 1, open: openTagged, pingPong: true, sync: true},
		{Name: "tag_sync_bw", Summary: "a stream of synchronous sends", Window: 32, open: openTagged, sync: true},
		{Name: "ucp_put_lat", Summary: "ping-pong of puts", Window: 1, open: openFlagPong, pingPong: true, region: true, least: 1, hostOnly: true},
		{Name: "ucp_put_bw", Summary: "a stream of puts", Window: 32, open: openPuts, region: true},
		{Name: "ucp_get", Summary: "gets", Window: 1, open: openGets, region: true, fetches: true},
		atomic("ucp_add", "a stream of atomic adds", weft.AtomicAdd, false),
		atomic("ucp_fadd", "atomic fetch-and-add", weft.AtomicAdd, true),
		atomic("ucp_swap", "atomic swap", weft.AtomicSwap, true),
		atomic("ucp_cswap", "atomic compare-and-swap", weft.AtomicCompareSwap, true),
		{Name: "ucp_am_lat", Summary: "ping-pong of active messages", Window: 1, open: openActivePong, pingPong: true},
		{Name: "ucp_am_bw", Summary: "a stream of active messages", Window: 32, open: openActiveStream},
		{Name: "stream_lat", Summary: "ping-pong on a net.Conn", Window: 1, open: openBytes, pingPong: true, least: 1, hostOnly: true},
		{Name: "stream_bw", Summary: "writes to a net.Conn", Window: 1, open: openBytes, least: 1, hostOnly: true},
		{Name: "put_signal_lat", Summary: "ping-pong of puts with a signal", Window: 1, open: openSignalPong, pingPong: true, region: true},
		{Name: "put_signal_bw", Summary: "a stream of puts with a signal", Window: 32, open: openSignals, region: true},
		{Name: "put_batch", Summary: "puts of --blocks scattered blocks", Window: 1, open: openPuts, region: true, batch: true},
		{Name: "get_batch", Summary: "gets of --blocks scattered blocks", Window: 1, open: openGets, region: true, batch: true, fetches: true},
		{Name: "cuda_lat", Summary: "tagged ping-pong, ordered on CUDA streams", Window: 1, open: openOrdered, pingPong: true, ordered: true},
		{Name: "cuda_wrap_lat", Summary: "the same on a caller's streams, which park", Window: 1, open: openOrdered, pingPong: true, ordered: true, parks: true},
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
	MaxBlocks  = wire.MaxSpans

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

	Blocks   int  `json:"blocks"`   // of Size bytes each, in a batch
	Register bool `json:"register"` // a region is a plain slice, and not from Allocate

	// The kinds of memory that are sent from and received into, or for a one-sided
	// test the client's and the target's. Empty is the test's own. Opposite a GPU's
	// memory, the host's is pinned unless Plain is set.
	SendMemory string `json:"send_memory"`
	RecvMemory string `json:"recv_memory"`
	Plain      bool   `json:"plain"`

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
	test       Test
	send, recv Memory // as they are allocated
}

// Check says why this machine cannot be the case's client.
func (c Case) Check() error {
	p, err := c.plan()
	if err == nil {
		_, err = p.send.Probe()
	}
	if err == nil && p.test.pingPong {
		_, err = p.recv.Probe()
	}
	return err
}

// withGPU reports whether some of the case's memory is a GPU's own.
func (p plan) withGPU() bool { return p.send.onDevice() || p.recv.onDevice() }

func (p *plan) chooseMemory() (err error) {
	own := Host
	if p.test.ordered {
		own = cuda.OnDevice.String()
	}
	p.SendMemory, p.RecvMemory = cmp.Or(p.SendMemory, own), cmp.Or(p.RecvMemory, own)
	if p.send, err = FindMemory(p.SendMemory); err == nil {
		p.recv, err = FindMemory(p.RecvMemory)
	}
	if err != nil {
		return err
	}
	if p.test.hostOnly && (p.SendMemory != Host || p.RecvMemory != Host) {
		return fmt.Errorf("%s needs host memory; the tests of tagged and active messages, put, get, signals and batches take any kind", p.Test)
	}
	for _, m := range []*Memory{&p.send, &p.recv} {
		if m.cuda == 0 && p.withGPU() && !p.Plain {
			m.cuda = cuda.Pinned
		}
	}
	return nil
}

func (c Case) plan() (plan, error) {
	test, err := FindTest(c.Test)
	switch {
	case err != nil:
		return plan{}, err
	case test.atomic != 0 && c.Size != 4 && c.Size != 8:
		return plan{}, fmt.Errorf("the size is %d bytes, and %s needs 4 or 8", c.Size, c.Test)
	case c.Size < test.least || c.Size > wire.MaxMessage:
		return plan{}, fmt.Errorf("the size is %d bytes, and must be from %d to %s", c.Size, test.least, units.FormatSize(wire.MaxMessage))
	case c.Window < 0 || c.Window > MaxWindow:
		return plan{}, fmt.Errorf("the window (-O) is %d, and must be from 1 to %d", c.Window, MaxWindow)
	case c.Threads < 1 || c.Threads > MaxThreads:
		return plan{}, fmt.Errorf("the thread count (-T) is %d, and must be from 1 to %d", c.Threads, MaxThreads)
	case test.batch && (c.Blocks < 1 || c.Blocks > MaxBlocks):
		return plan{}, fmt.Errorf("the number of blocks is %d, and must be from 1 to %d", c.Blocks, MaxBlocks)
	}
	if !test.batch {
		c.Blocks = 1
	}
	if c.Window == 0 || test.pingPong || c.Test == "stream_bw" {
		c.Window = test.Window
	}
	p := plan{Case: c, test: test}
	if err := p.chooseMemory(); err != nil {
		return plan{}, err
	}
	if c.Verify && test.atomic != 0 && test.fetches {
		p.Window = 1 // each result tells what the next must be
	} else if c.Verify {
		p.Window = max(1, min(c.Window, verifyBytes/max(p.span(), 1), MaxBlocks/c.Blocks))
	}
	need := float64(p.span()) * float64(p.buffers()*c.Threads)
	if test.region {
		need *= 2
	}
	if have := sys.Memory(); have != 0 && need > float64(have) {
		return plan{}, fmt.Errorf("the buffers need %.0f MiB, and this machine has %d MiB", need/(1<<20), have>>20)
	}
	return p, nil
}

// span is the size of a buffer. A batch's blocks are scattered over twice their size.
func (p plan) span() int {
	if p.test.batch {
		return 2 * p.Blocks * p.Size
	}
	return p.Size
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
