// Package mesh measures every ordered pair of a job's ranks, and names what is slow or dead.
//
// Rank 0 conducts. It needs only its own link to each rank, over which it sends an order for
// each step and gets a reply. A round is five steps for each of its disjoint links: connect,
// and latency and bandwidth in each direction. After the rounds, each suspect is measured
// again while all else is idle, in turn with a healthy pair of its kind.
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
	MaxRanks = 1024 // the report has an entry for each of a million pairs
	MaxSize  = 1 << 30
	MaxTime  = time.Hour
)

// Job is what the mesh needs of a *cluster.Job.
type Job interface {
	Rank() int
	Size() int
	Host(rank int) string // empty if the rank is absent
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
	Parallel   int     // the most links at once, or 0 for half of the ranks
	SlowFactor float64 // how many times worse than its kind a slow pair is, or 0 to judge none
	Floors     perf.Floors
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

// memory returns the kinds as they are allocated.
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

// limit is how long a rank works on a step. Twice the duration leaves room for the warm-up.
func (p Plan) limit(s step) time.Duration {
	if s == prepare && p.NeedsGPU() {
		return p.Timeout + gpuStartup
	}
	return p.Timeout + 2*p.Duration
}

// patience is how long rank 0 waits for a reply. A rank whose partner has stopped replies
// only at its limit, and must not be taken for stopped itself.
func (p Plan) patience(s step) time.Duration { return p.limit(s) + max(p.Timeout/2, time.Second) }
