// Package perf measures Weft through its public API, between a client and a
// server, and reports the results.
package perf

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/config/units"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/wire"
)

// Limits on a Case.
const (
	MaxWindow  = 1 << 16
	MaxThreads = 256
	MaxBlocks  = wire.MaxSpans
	MaxLabels  = 32
	MaxCases   = 10000 // in a run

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

	Options

	Rank *float64 `json:"rank"` // a percentile to report

	// Labels has the name of a line from each batch file. A server that cannot run a
	// case that is Optional says so, and takes the next.
	Labels   []string `json:"labels"`
	Optional bool     `json:"optional"`

	// The client alone uses these. The run ends at the first bound that is not
	// zero, and with no Transport it takes the best path.
	Transport  string        `json:"-"`
	Iterations int64         `json:"-"`
	Duration   time.Duration `json:"-"`
	Warmup     int64         `json:"-"`
	Floors     Floors        `json:"-"`
	Loopback   bool          `json:"-"` // the server is in this process
	SameHost   bool          `json:"-"` // it shares this machine's memory

	// Encrypted is for an observer: the case has started on a path that is.
	Encrypted bool `json:"-"`
}

// Label joins the case's labels.
func (c Case) Label() string { return strings.Join(c.Labels, "/") }

// rank is the percentile that stands for the case where there is room for one.
func (c Case) rank() float64 {
	if c.Rank == nil {
		return 50
	}
	return *c.Rank
}

// Unused has a sentence for each option that the case's test has no use for.
func (c Case) Unused() []string {
	test, _ := FindTest(c.Test) // Check reports one that is unknown
	_, unused := c.fit(test)
	if c.Window > 1 && c.oneAtATime(test) {
		unused = append(unused, fmt.Sprintf("-O has no effect on %s: it has one operation under way here.", c.Test))
	}
	if c.Register && !test.region {
		unused = append(unused, fmt.Sprintf("--register has no effect on %s: it is for the one-sided tests.", c.Test))
	}
	return unused
}

func (c Case) oneAtATime(t Test) bool { return t.pingPong || t.family == ofBytes || c.solo(t) }

// plan is a Case that has been checked.
type plan struct {
	Case
	test       Test
	send, recv Memory // as they are allocated
}

// Check says why this machine cannot be the case's client.
func (c Case) Check() error {
	p, err := c.plan()
	if err != nil {
		return err
	}
	if c.Loopback {
		return cmp.Or(p.probe(p.send), p.probe(p.recv))
	}
	return p.probe(p.send)
}

// probe says why the side whose own memory is of this kind cannot be here.
func (p plan) probe(own Memory) error {
	kinds := []Memory{own}
	if p.test.pingPong {
		kinds = []Memory{p.send, p.recv}
	}
	for _, kind := range kinds {
		if _, err := kind.Probe(); err != nil {
			return err
		}
	}
	return nil
}

// config is that of the client's nodes.
func (p plan) config() (cfg weft.Config) {
	if p.Transport != "" {
		cfg.Transports = []string{p.Transport}
	}
	return cfg
}

// withGPU reports whether some of the case's memory is a GPU's own.
func (p plan) withGPU() bool { return p.send.onDevice() || p.recv.onDevice() }

func (p *plan) chooseMemory() (err error) {
	own := Host
	if p.test.ordered {
		own = cuda.OnDevice.String()
	}
	p.SendMemory, p.RecvMemory = cmp.Or(p.SendMemory, own), cmp.Or(p.RecvMemory, own)
	p.send, err = FindMemory(p.SendMemory)
	if err == nil {
		p.recv, err = FindMemory(p.RecvMemory)
	}
	if err != nil {
		return err
	}
	if p.test.hostOnly && (p.SendMemory != Host || p.RecvMemory != Host) {
		return fmt.Errorf("%s needs host memory; the tests of tagged and active messages, put, get, signals and batches take any kind", p.Test)
	}
	if p.SendVector && p.SendMemory != Host || p.RecvVector && p.RecvMemory != Host {
		return errors.New("a side that has -D iov needs host memory")
	}
	p.Plain = p.Plain || p.vector() // a Vector is made of slices
	if !p.Plain {
		p.send, p.recv = p.send.Opposite(p.recv), p.recv.Opposite(p.send)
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
	case c.rank() < 0 || c.rank() > 100:
		return plan{}, fmt.Errorf("the percentile (-R) is %g, and must be from 0 to 100", c.rank())
	case len(c.Labels) > MaxLabels:
		return plan{}, fmt.Errorf("the case has %d labels, and the most is %d", len(c.Labels), MaxLabels)
	}
	c.Options, _ = c.fit(test)
	if err := c.validate(c.Size); err != nil {
		return plan{}, err
	}
	if !test.batch {
		c.Blocks = 1
	}
	c.Window = cmp.Or(c.Window, test.Window)
	if c.oneAtATime(test) {
		c.Window = 1
	}
	p := plan{Case: c, test: test}
	if err := p.chooseMemory(); err != nil {
		return plan{}, err
	}
	if c.Verify && test.atomic != 0 && test.fetches {
		p.Window = 1 // each result tells what the next must be
	} else if c.Verify {
		p.Window = max(1, min(c.Window, verifyBytes/max(p.footprint(), 1), MaxBlocks/c.Blocks))
	}
	need := p.need()
	if c.SameHost {
		need *= 2
	}
	if have := sys.Memory(); have != 0 && need > float64(have) {
		return plan{}, fmt.Errorf("the buffers need %.0f MiB, and this machine has %d MiB", need/(1<<20), have>>20)
	}
	return p, nil
}

// About what each place in a window takes, and each block of a batch beside its bytes.
const (
	requestBytes = 512
	blockBytes   = 128
)

// need is about the most memory that one side allocates.
func (p plan) need() float64 {
	need := float64(p.footprint()+p.Blocks*blockBytes) * float64(p.buffers()*p.Threads)
	if p.test.region {
		need *= 2
	}
	return need + float64(p.Window*p.Threads)*requestBytes
}

// span is the size of a buffer. A batch's blocks are scattered over twice their size.
func (p plan) span() int {
	if p.test.batch {
		return 2 * p.Blocks * p.Size
	}
	return p.Size
}

// footprint is the memory that goes with each buffer.
func (p plan) footprint() int {
	if !p.vector() {
		return p.span() + p.Header
	}
	size, count := p.extent()
	return p.Size + size + count*sliceHeader + p.Header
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
		sizes = append(sizes, n)
		if n > to/2 {
			break
		}
	}
	return append(sizes, to)
}
