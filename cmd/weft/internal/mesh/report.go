package mesh

import (
	"encoding/json"
	"io"
	"slices"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// FormatVersion is the version of the JSON object. Fields are only ever added.
const FormatVersion = 1

// Report is the JSON object. What was not measured is nil.
type Report struct {
	FormatVersion int             `json:"format_version"`
	Time          time.Time       `json:"time"` // This is when the run began.
	Seconds       float64         `json:"seconds"`
	Config        Config          `json:"config"`
	Machine       results.Machine `json:"machine"` // This is rank 0's host.
	Healthy       bool            `json:"healthy"`
	Interrupted   bool            `json:"interrupted"`
	Findings      []Finding       `json:"findings"`
	Notes         []string        `json:"notes"`
	Groups        []Group         `json:"groups"`
	Ranks         []Rank          `json:"ranks"`
	Pairs         []Pair          `json:"pairs"` // This has each ordered pair, sorted by From and then To.
}

// Config describes the run.
type Config struct {
	Version       string   `json:"weft_version"`
	Command       []string `json:"command"`
	Launcher      string   `json:"launcher"`
	LatencySize   int      `json:"latency_size"`
	BandwidthSize int      `json:"bandwidth_size"`
	SendMemory    string   `json:"send_memory"`
	RecvMemory    string   `json:"recv_memory"`
	Duration      float64  `json:"duration_s"`
	Timeout       float64  `json:"timeout_s"`
	Parallel      int      `json:"parallel"`
	SlowFactor    *float64 `json:"slow_factor"`
	MinBandwidth  *float64 `json:"min_bandwidth_mib_s"`
	MaxLatency    *float64 `json:"max_latency_us"`
	MaxP99        *float64 `json:"max_p99_us"`
}

// Status is the state of a Rank or a Pair.
type Status string

// The statuses.
const (
	OK Status = "ok"

	Absent  Status = "absent"  // The rank never joined.
	Lost    Status = "lost"    // The rank's connection to rank 0 ended.
	Silent  Status = "silent"  // The rank stopped answering.
	Unfit   Status = "unfit"   // The rank could not allocate its buffers.
	Cut     Status = "cut_off" // The rank reaches only rank 0.
	Slow    Status = "slow"    // The pair is part of a finding of slowness, or misses a threshold.
	Failed  Status = "failed"  // The pair's link failed while both ranks lived.
	Skipped Status = "skipped" // One of the pair's ranks was dead, or the run was interrupted.
)

// Rank is one process.
type Rank struct {
	Rank   int     `json:"rank"`
	Host   *string `json:"host"`
	Status Status  `json:"status"`
	Reason string  `json:"reason,omitempty"`
	GPU    *GPU    `json:"gpu"`

	cpus int
}

// GPU describes the GPU that a rank uses.
type GPU struct {
	Index   int    `json:"index"` // This counts only the GPUs that the rank can see.
	Name    string `json:"name"`
	Address string `json:"pci_address"`
}

// Pair is one direction between two ranks. If it was measured several times, it has the best figures.
type Pair struct {
	From         int             `json:"from"`
	To           int             `json:"to"`
	Transport    *string         `json:"transport"`
	Latency      results.Latency `json:"latency_us"`
	Bandwidth    *float64        `json:"bandwidth_mib_s"`
	Status       Status          `json:"status"`
	Reason       string          `json:"reason,omitempty"`
	Measurements int             `json:"measurements"`

	corrupt bool
}

// Group is the pairs that are compared with each other.
type Group struct {
	Kind
	Pairs int `json:"pairs"`

	// These are what a quarter of the pairs reached in the rounds.
	Latency   float64 `json:"reference_latency_us"`
	Bandwidth float64 `json:"reference_bandwidth_mib_s"`
}

// Kind is what the pairs of a Group share.
type Kind struct {
	Transport string `json:"transport"`
	Scope     Scope  `json:"scope"`
}

// Scope is how far apart the two ranks of a pair are.
type Scope string

// The scopes.
const (
	SameGPU      Scope = "same_gpu"
	SameHost     Scope = "same_host"
	BetweenHosts Scope = "between_hosts"
)

// Fault is a kind of Finding.
type Fault string

// The faults.
const (
	DeadRank  Fault = "dead_rank"
	DeadLink  Fault = "dead_link"
	BadData   Fault = "bad_data"
	SlowLink  Fault = "slow_link"
	SlowRank  Fault = "slow_rank"
	SlowHost  Fault = "slow_host"
	SlowRoute Fault = "slow_route" // The traffic from one host to another is slow.
	Missed    Fault = "missed_threshold"
)

// Broken reports whether the fault is worse than slowness.
func (f Fault) Broken() bool { return f == DeadRank || f == DeadLink || f == BadData }

// Finding is one thing that is wrong. It has the fields that apply to its kind.
type Finding struct {
	Kind Fault `json:"kind"`

	// Ranks or Hosts names the rank or host at fault, or the two ends of a link or route. For a slow
	// link or route, the sender comes first.
	Ranks []int    `json:"ranks,omitempty"`
	Hosts []string `json:"hosts,omitempty"`

	Direction Direction `json:"direction,omitempty"`
	Metric    metric    `json:"metric,omitempty"`
	Factor    float64   `json:"factor,omitempty"` // This is how many times worse than a healthy pair it is.
	Message   string    `json:"message"`
}

// Direction says which traffic of a Finding's first rank or host is slow.
type Direction string

// The directions.
const (
	Out  Direction = "out"
	In   Direction = "in"
	Both Direction = "both"
)

func newReport(job Job, s Settings) *Report {
	n := job.Size()
	optional := func(v float64) *float64 {
		if v == 0 {
			return nil
		}
		return &v
	}
	r := &Report{
		FormatVersion: FormatVersion, Time: time.Now(), Findings: []Finding{}, Notes: []string{}, Groups: []Group{},
		Ranks: make([]Rank, n), Pairs: make([]Pair, 0, n*(n-1)),
		Config: Config{
			LatencySize: s.LatencySize, BandwidthSize: s.BandwidthSize, SendMemory: s.SendMemory, RecvMemory: s.RecvMemory,
			Duration: s.Duration.Seconds(), Timeout: s.Timeout.Seconds(), Parallel: n / 2, SlowFactor: optional(s.SlowFactor),
			MinBandwidth: optional(s.Thresholds.Bandwidth), MaxLatency: optional(s.Thresholds.Latency),
			MaxP99: optional(s.Thresholds.P99),
		},
	}
	if s.Parallel > 0 {
		r.Config.Parallel = min(s.Parallel, n/2)
	}
	for from := range n {
		r.Ranks[from] = Rank{Rank: from, Status: Absent, Reason: "it never joined the job"}
		if host := job.Host(from); host != "" {
			r.Ranks[from] = Rank{Rank: from, Host: &host, Status: OK}
		}
		for to := range n {
			if to != from {
				r.Pairs = append(r.Pairs, Pair{From: from, To: to, Status: Skipped})
			}
		}
	}
	return r
}

// Pair returns the entry for two different ranks.
func (r *Report) Pair(from, to int) *Pair {
	if to > from {
		to--
	}
	return &r.Pairs[from*(len(r.Ranks)-1)+to]
}

func (r *Report) pair(e edge) *Pair { return r.Pair(e.from, e.to) }

func (p *Pair) edge() edge { return edge{p.From, p.To} }

// measured reports whether the pair has both of its figures.
func (p *Pair) measured() bool { return p.Status == OK || p.Status == Slow }

func (r *Report) alive(rank int) bool { return r.Ranks[rank].Status == OK }

func (r *Report) host(rank int) string {
	if host := r.Ranks[rank].Host; host != nil {
		return *host
	}
	return ""
}

// Broken reports whether something is dead, or gave wrong data.
func (r *Report) Broken() bool {
	return slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Kind.Broken() })
}

// WriteJSON writes the report as one JSON object.
func (r *Report) WriteJSON(w io.Writer) error {
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	return enc.Encode(r)
}
