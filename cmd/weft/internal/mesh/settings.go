package mesh

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/internal/config/units"
)

// Limits on a run.
const (
	MaxRanks = 1024 // The report then has an entry for each of a million pairs.
	MaxSize  = 1 << 30
	MaxTime  = time.Hour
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
}

// Settings is all that rank 0 decides.
type Settings struct {
	Plan
	Parallel   int     // This is the most links at once, or 0 for half of the ranks.
	SlowFactor float64 // A pair is slow if it is this many times worse than its kind. With 0, none is.
	Thresholds perf.Thresholds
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
