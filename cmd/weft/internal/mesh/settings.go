package mesh

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/internal/config/units"
	"github.com/weftcomm/weft/internal/diag/eventlog"
)

// Limits on a run.
const (
	MaxRanks = 1024 // The report then has an entry for each of a million pairs.
	MaxSize  = 1 << 30
	MaxTime  = time.Hour

	MaxSenders = 64 // An incast has no more.
)

// The default factors by which a pair must be worse than its reference to be slow. The bandwidth of a network is set
// by its ports, and so is even. That of memory depends on the cores, and a latency on the number of switches.
const (
	DefaultSlowFactor    = 3
	DefaultNetworkFactor = 1.5
)

// NodeConfig returns the settings of a rank's nodes.
func NodeConfig() weft.Config {
	// At the end, data is outstanding only to dead ranks, so a long Close gains nothing. The report has each pair's
	// path and failure, so the log need not.
	return weft.Config{CloseTimeout: 2 * time.Second, Logger: eventlog.Demote(nil, eventlog.All)}
}

// Pattern is the traffic with which bandwidth is measured.
type Pattern string

// The patterns.
const (
	OneWay   Pattern = "one_way"
	BothWays Pattern = "both_ways" // The two pairs of a link run at once.
	Incast   Pattern = "incast"    // After a run one way, several senders stream into each receiver at once.
)

// Layout says what the pairs are made of.
type Layout string

// The layouts.
const (
	ByRank Layout = "rank" // Each rank meets every other, on the path that a program would get.
	ByRail Layout = "rail" // Each RDMA port meets the same port of every other host.
	ByCard Layout = "card" // Each RDMA port meets every port of every other host.
)

// Job is what the mesh needs of a *cluster.Job.
type Job interface {
	Rank() int
	Size() int
	Host(rank int) string // It is empty if the rank is absent.
	Endpoint(ctx context.Context, rank int) (*weft.Endpoint, error)
}

// Plan is how each pair is measured. Rank 0 sends it to the others.
type Plan struct {
	LatencySize   int    `json:"latency_size"`
	BandwidthSize int    `json:"bandwidth_size"`
	SendMemory    string `json:"send_memory"`
	RecvMemory    string `json:"recv_memory"`

	// Duration is the time for each figure, and Timeout how much longer a step may take.
	Duration time.Duration `json:"duration"`
	Timeout  time.Duration `json:"timeout"`

	// Senders is the most streams that a rank receives at once in an incast. It is 0 for other patterns.
	Senders int `json:"senders,omitempty"`

	// Secret admits the ranks to each other's nodes for single cards. Run makes it.
	Secret string `json:"secret,omitempty"`
}

// Settings is all that rank 0 decides.
type Settings struct {
	Plan
	Pattern  Pattern
	By       Layout
	Parallel int // This is the most links at once, or 0 for half of the ranks.

	// A pair is slow if it is SlowFactor times worse than its kind. NetworkFactor takes that one's place for the
	// bandwidth of a pair that has a network to itself. With 0, no pair is slow.
	SlowFactor, NetworkFactor float64

	Transport  string // If this is set, the pairs must use it.
	Thresholds Thresholds
	Unit       quantity.Unit // Text and pages show bandwidths in this.
}

// Check says what is wrong with the plan.
func (p Plan) Check() error {
	size := func(flag string, n int) error {
		if n < 1 || n > MaxSize {
			return fmt.Errorf("%s is %s, and must be from 1 B to %s", flag, units.FormatSize(n), units.FormatSize(MaxSize))
		}
		return nil
	}
	span := func(flag string, d, least time.Duration) error {
		if d < least || d > MaxTime {
			return fmt.Errorf("%s is %v, and must be from %v to 1h", flag, d, least)
		}
		return nil
	}
	if p.Senders < 0 || p.Senders > MaxSenders {
		return fmt.Errorf("--senders is %d, and must be at most %d", p.Senders, MaxSenders)
	}
	_, _, err := p.memory()
	return cmp.Or(err, size("--latency-size", p.LatencySize), size("--size", p.BandwidthSize),
		span("--duration", p.Duration, time.Millisecond), span("--timeout", p.Timeout, 100*time.Millisecond))
}

// memory returns the kinds of memory that are really allocated.
func (p Plan) memory() (send, recv perf.Memory, err error) {
	send, err = perf.FindMemory(p.SendMemory)
	if err == nil {
		recv, err = perf.FindMemory(p.RecvMemory)
	}
	return send.Opposite(recv), recv.Opposite(send), err
}

// NeedsGPU reports whether either kind of memory is one of CUDA's.
func (p Plan) NeedsGPU() bool { return p.SendMemory != perf.Host || p.RecvMemory != perf.Host }

func (p Plan) warmup() time.Duration { return p.Duration / 5 }

// passes returns the lengths of the passes of a stream. The first is one message, and the last is timed.
func (p Plan) passes() []time.Duration { return []time.Duration{0, p.warmup(), p.Duration} }

// gpuStartup is what a driver may take to start, with every rank of a host calling it.
const gpuStartup = time.Minute

// stepTimeout is how long a rank works on a step. Twice the duration leaves room for the warm-up.
func (p Plan) stepTimeout(s step) time.Duration {
	if s == prepare && p.NeedsGPU() {
		return p.Timeout + gpuStartup
	}
	return p.Timeout + 2*p.Duration
}

// replyTimeout is how long rank 0 waits for a reply. It is longer than stepTimeout, since a rank whose
// partner has stopped replies only then, and must not be taken for stopped itself.
func (p Plan) replyTimeout(s step) time.Duration {
	return p.stepTimeout(s) + max(p.Timeout/2, time.Second)
}
