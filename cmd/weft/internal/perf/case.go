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
	MaxClients = 1024 // This takes the place of MaxThreads in the tests of many clients.
	MaxBlocks  = wire.MaxSpans
	MaxLabels  = 32
	MaxCases   = 10000 // This is the most for one run.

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
	Window  int    `json:"window"` // Zero means the test's default.
	Threads int    `json:"threads"`
	Verify  bool   `json:"verify"`

	Blocks   int  `json:"blocks"`   // A batch has this many blocks, of Size bytes each.
	Register bool `json:"register"` // The region is a registered slice, and not from Allocate.

	// SendMemory and RecvMemory are the kinds of memory that are sent from and received into. In a
	// one-sided test they are the client's and the target's. An empty name means the test's default.
	// If the other side has GPU memory, host memory is pinned unless Plain is set.
	SendMemory string `json:"send_memory"`
	RecvMemory string `json:"recv_memory"`
	Plain      bool   `json:"plain"`

	Options

	Percentile *float64 `json:"rank"` // If set, this percentile is reported in place of the median.

	// Labels has the label of one line from each batch file. If the server cannot run a case that is
	// Optional, it says so and goes on to the next.
	Labels   []string `json:"labels"`
	Optional bool     `json:"optional"`

	// Only the client uses these fields. The case ends at Iterations or Duration, whichever comes
	// first, and a bound of zero does not apply. With no Transport, it takes the best path.
	Transport  string        `json:"-"`
	Iterations int64         `json:"-"`
	Duration   time.Duration `json:"-"`
	Warmup     int64         `json:"-"`
	Thresholds Thresholds    `json:"-"`
	Loopback   bool          `json:"-"` // The server is in this process.
	SameHost   bool          `json:"-"` // The server shares this machine's memory.

	// Encrypted tells an observer that the case has started on an encrypted path.
	Encrypted bool `json:"-"`
}

// Label joins the case's labels.
func (c Case) Label() string { return strings.Join(c.Labels, "/") }

// percentile returns the percentile to show where a report has room for only one.
func (c Case) percentile() float64 {
	if c.Percentile == nil {
		return 50
	}
	return *c.Percentile
}

// Unused returns a sentence for each option that has no effect on the case's test.
func (c Case) Unused() []string {
	test, _ := FindTest(c.Test) // Check reports an unknown test.
	_, unused := c.applicable(test)
	if c.Window > 1 && c.oneAtATime(test) {
		unused = append(unused, fmt.Sprintf("-O has no effect on %s: it has one operation under way here.", c.Test))
	}
	if c.Register && !test.region {
		unused = append(unused, fmt.Sprintf("--register has no effect on %s: it is for the one-sided tests.", c.Test))
	}
	return unused
}

func (c Case) oneAtATime(t Test) bool { return t.pingPong || t.family == streamFamily || c.solo(t) }

// plan is a Case that has been checked, with its defaults filled in.
type plan struct {
	Case
	test       Test
	send, recv Memory // These are the kinds that are really allocated.
}

// Check returns an error if this machine cannot be the case's client.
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

// probe returns an error if this machine lacks the memory for the side whose kind is own. Each side of
// a ping-pong needs both kinds.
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

// config returns the settings of the client's nodes.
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
		const others = "the tests of tagged and active messages, put, get, signals and batches take any kind"
		return fmt.Errorf("%s needs host memory; %s", p.Test, others)
	}
	if p.SendVector && p.SendMemory != Host || p.RecvVector && p.RecvMemory != Host {
		return errors.New("a side that has -D iov needs host memory")
	}
	p.Plain = p.Plain || p.vector() // A Vector is made of plain slices.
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
	case c.Size < test.minSize || c.Size > wire.MaxMessage:
		most := units.FormatSize(wire.MaxMessage)
		return plan{}, fmt.Errorf("the size is %d bytes, and must be from %d to %s", c.Size, test.minSize, most)
	case c.Window < 0 || c.Window > MaxWindow:
		return plan{}, fmt.Errorf("the window (-O) is %d, and must be from 1 to %d", c.Window, MaxWindow)
	case c.Threads < 1 || c.Threads > test.maxThreads():
		return plan{}, fmt.Errorf("the thread count (-T) is %d, and must be from 1 to %d", c.Threads, test.maxThreads())
	case test.batch && (c.Blocks < 1 || c.Blocks > MaxBlocks):
		return plan{}, fmt.Errorf("the number of blocks is %d, and must be from 1 to %d", c.Blocks, MaxBlocks)
	case c.percentile() < 0 || c.percentile() > 100:
		return plan{}, fmt.Errorf("the percentile (-R) is %g, and must be from 0 to 100", c.percentile())
	case len(c.Labels) > MaxLabels:
		return plan{}, fmt.Errorf("the case has %d labels, and the most is %d", len(c.Labels), MaxLabels)
	}
	c.Options, _ = c.applicable(test)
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
		p.Window = 1 // Only a blocking operation has its fetched value checked.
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

// These estimate the memory for each slot of a window, and the overhead of each block of a batch.
const (
	requestBytes = 512
	blockBytes   = 128
)

// need estimates the most memory that one side allocates, in bytes.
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

// footprint is the memory that each buffer takes, with its header and its list of pieces.
func (p plan) footprint() int {
	if !p.vector() {
		return p.span() + p.Header
	}
	size, count := p.extent()
	return p.Size + size + count*sliceHeader + p.Header
}

// buffers returns how many buffers each worker needs. As in ucx_perftest, the slots of a window share
// one, unless their payloads must differ to be verified.
func (p plan) buffers() int {
	switch {
	case p.test.pingPong:
		return 2
	case p.Verify:
		return p.Window
	}
	return 1
}

// Sweep returns the sizes that double from from while they are below to, and then to itself.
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
