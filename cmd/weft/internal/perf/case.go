package perf

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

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
	GPU        int           `json:"-"` // This is the ordinal of the client's GPU.
	Loopback   bool          `json:"-"` // The server is in this process.
	SameHost   bool          `json:"-"` // The server shares this machine's memory.

	// Encrypted tells an observer that the case has started on an encrypted path.
	Encrypted bool `json:"-"`
}

// Label joins the case's labels.
func (c Case) Label() string { return strings.Join(c.Labels, "/") }

// Rank returns which percentile to show where a report has room for only one.
func (c Case) Rank() float64 {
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
	if c.Register && !test.OneSided() {
		unused = append(unused, fmt.Sprintf("--register has no effect on %s: it is for the one-sided tests.", c.Test))
	}
	return unused
}

func (c Case) oneAtATime(t Test) bool { return t.PingPong || t.Family == Stream || c.solo(t) }

// Plan is a Case that has been checked, with its defaults filled in.
type Plan struct {
	Case
	Spec       Test   // This is the test that the case names.
	Send, Recv Memory // These are the kinds that are really allocated.
}

// Check returns an error if this machine cannot be the case's client.
func (c Case) Check() error {
	p, err := c.Plan()
	if err != nil {
		return err
	}
	if c.Loopback {
		return cmp.Or(p.Probe(p.Send), p.Probe(p.Recv))
	}
	return p.Probe(p.Send)
}

// Needs returns the kinds of memory for the side whose kind is own. Each side of a ping-pong needs both.
func (p Plan) Needs(own Memory) []Memory {
	if p.Spec.PingPong {
		return []Memory{p.Send, p.Recv}
	}
	return []Memory{own}
}

// Probe returns an error if this machine lacks the memory for the side whose kind is own.
func (p Plan) Probe(own Memory) error {
	for _, kind := range p.Needs(own) {
		if _, err := kind.Probe(); err != nil {
			return err
		}
	}
	return nil
}

// WithGPU reports whether some of the case's memory is a GPU's own.
func (p Plan) WithGPU() bool { return p.Send.OnDevice() || p.Recv.OnDevice() }

func (p *Plan) chooseMemory() (err error) {
	own := Host
	if p.Spec.Family == Ordered {
		own = cuda.OnDevice.String()
	}
	p.SendMemory, p.RecvMemory = cmp.Or(p.SendMemory, own), cmp.Or(p.RecvMemory, own)
	p.Send, err = FindMemory(p.SendMemory)
	if err == nil {
		p.Recv, err = FindMemory(p.RecvMemory)
	}
	if err != nil {
		return err
	}
	if p.Spec.hostOnly && (p.SendMemory != Host || p.RecvMemory != Host) {
		const others = "the tests of tagged and active messages and of one-sided operations take any kind"
		return fmt.Errorf("%s needs host memory; %s", p.Test, others)
	}
	if p.SendVector && p.SendMemory != Host || p.RecvVector && p.RecvMemory != Host {
		return errors.New("a side that has -D iov needs host memory")
	}
	p.Plain = p.Plain || p.vector() // A Vector is made of plain slices.
	if !p.Plain {
		p.Send, p.Recv = p.Send.Opposite(p.Recv), p.Recv.Opposite(p.Send)
	}
	return nil
}

// Plan checks the case and fills in its defaults.
func (c Case) Plan() (Plan, error) {
	test, err := FindTest(c.Test)
	switch {
	case err != nil:
		return Plan{}, err
	case test.Atomic != 0 && c.Size != 4 && c.Size != 8:
		return Plan{}, fmt.Errorf("the size is %d bytes, and %s needs 4 or 8", c.Size, c.Test)
	case c.Size < test.minSize || c.Size > wire.MaxMessage:
		most := units.FormatSize(wire.MaxMessage)
		return Plan{}, fmt.Errorf("the size is %d bytes, and must be from %d to %s", c.Size, test.minSize, most)
	case c.Window < 0 || c.Window > MaxWindow:
		return Plan{}, fmt.Errorf("the window (-O) is %d, and must be from 1 to %d", c.Window, MaxWindow)
	case c.Threads < 1 || c.Threads > test.maxThreads():
		return Plan{}, fmt.Errorf("the thread count (-T) is %d, and must be from 1 to %d", c.Threads, test.maxThreads())
	case test.Batch && (c.Blocks < 1 || c.Blocks > MaxBlocks):
		return Plan{}, fmt.Errorf("the number of blocks is %d, and must be from 1 to %d", c.Blocks, MaxBlocks)
	case c.Rank() < 0 || c.Rank() > 100:
		return Plan{}, fmt.Errorf("the percentile (-R) is %g, and must be from 0 to 100", c.Rank())
	case len(c.Labels) > MaxLabels:
		return Plan{}, fmt.Errorf("the case has %d labels, and the most is %d", len(c.Labels), MaxLabels)
	}
	c.Options, _ = c.applicable(test)
	if err := c.validate(c.Size); err != nil {
		return Plan{}, err
	}
	if !test.Batch {
		c.Blocks = 1
	}
	c.Window = cmp.Or(c.Window, test.window, 1)
	if c.oneAtATime(test) {
		c.Window = 1
	}
	p := Plan{Case: c, Spec: test}
	if err := p.chooseMemory(); err != nil {
		return Plan{}, err
	}
	if c.Verify && test.Atomic != 0 && test.Fetches {
		p.Window = 1 // Only a blocking operation has its fetched value checked.
	} else if c.Verify {
		p.Window = max(1, min(c.Window, verifyBytes/max(p.Footprint(), 1), MaxBlocks/c.Blocks))
	}
	need := p.Need()
	if c.SameHost {
		need *= 2
	}
	if have := sys.Memory(); have != 0 && need > float64(have) {
		return Plan{}, fmt.Errorf("the buffers need %.0f MiB, and this machine has %d MiB", need/(1<<20), have>>20)
	}
	return p, nil
}

// These estimate the memory for each slot of a window, and the overhead of each block of a batch.
const (
	requestBytes = 512
	blockBytes   = 128
)

// Need estimates the most memory that one side allocates, in bytes.
func (p Plan) Need() float64 {
	need := float64(p.Footprint()+p.Blocks*blockBytes) * float64(p.Buffers()*p.Threads)
	if p.Spec.OneSided() {
		need *= 2
	}
	return need + float64(p.Window*p.Threads)*requestBytes
}

// Span is the size of a buffer. A batch's blocks are scattered over twice their size.
func (p Plan) Span() int {
	if p.Spec.Batch {
		return 2 * p.Blocks * p.Size
	}
	return p.Size
}

// Footprint is the memory that each buffer takes, with its header and its list of pieces.
func (p Plan) Footprint() int {
	if !p.vector() {
		return p.Span() + p.Header
	}
	size, count := p.Extent()
	return p.Size + size + count*sliceHeader + p.Header
}

// Buffers returns how many buffers each worker needs. As in ucx_perftest, the slots of a window share
// one, unless their payloads must differ to be verified.
func (p Plan) Buffers() int {
	switch {
	case p.Spec.PingPong:
		return 2
	case p.Verify:
		return p.Window
	}
	return 1
}

// sliceHeader is the bytes that a piece takes in a vector's list.
const sliceHeader = 24

// Extent returns how many bytes a vector's pieces span, and how many pieces there are.
func (p Plan) Extent() (size, count int) {
	_, count, _ = Total(p.Runs(p.Size)) // The plan has been checked.
	return max(p.Size, p.Spacing*count), count
}

// soloBytes is the longest write to a stream that is sure to return before anything is read.
const soloBytes = 1 << 20

// Solo reports whether one goroutine plays both sides, as one thread does in
// ucx_perftest's loopback. Two goroutines that share a P would measure how long
// each takes to sleep and to wake the other.
func (p Plan) Solo() bool { return p.solo(p.Spec) }

func (c Case) solo(t Test) bool {
	shortWrite := t.Family == Stream && c.Size <= soloBytes
	return c.Loopback && !t.Clients && (t.Family == Tagged || shortWrite || t.OneSided() && t.PingPong)
}
