package mesh

import (
	"encoding/json"
	"io"
	"slices"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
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
	Counters      []counters.Rise `json:"counters"` // These rose during the run.
	Hosts         []*Host         `json:"hosts"`
	Ranks         []Rank          `json:"ranks"`
	Cards         []Card          `json:"cards,omitempty"`
	Incasts       []IncastResult  `json:"incasts,omitempty"`
	Pairs         []Pair          `json:"pairs"` // This has each ordered pair, sorted by its sender and then its receiver.

	members []member
	unit    quantity.Unit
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
	Pattern       Pattern  `json:"pattern"`
	By            Layout   `json:"by"`
	Senders       int      `json:"senders,omitempty"`
	SlowFactor    *float64 `json:"slow_factor"`
	NetworkFactor *float64 `json:"network_slow_factor"`
	Transport     string   `json:"expected_transport,omitempty"`
	Floor         string   `json:"min_bandwidth,omitempty"` // This is in the unit that was typed.
	MinBandwidth  *float64 `json:"min_bandwidth_mib_s"`
	MinPercent    *float64 `json:"min_bandwidth_percent"`
	MaxLatency    *float64 `json:"max_latency_us"`
	MaxP99        *float64 `json:"max_p99_us"`
}

// Status is the state of a rank, a card, a pair or an incast.
type Status string

// The statuses.
const (
	OK Status = "ok"

	Absent  Status = "absent"  // The rank never joined.
	Lost    Status = "lost"    // The rank's connection to rank 0 ended.
	Silent  Status = "silent"  // The rank stopped answering.
	Unfit   Status = "unfit"   // The rank could not allocate its buffers.
	Cut     Status = "cut_off" // The rank reaches only rank 0, or the card no other.
	Slow    Status = "slow"    // The pair is part of a finding about its speed or its path.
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

	inventory inventory
	on        *Host // It is nil if the rank never joined.
}

// Host is one machine.
type Host struct {
	Name      string     `json:"name"`
	Ranks     []int      `json:"ranks"`
	Ports     []HostPort `json:"ports"`
	Inspected bool       `json:"inspected"` // Its ports and counters were read again after the run.

	boot string
}

// HostPort is a port as it was before the run, or if it has worsened, after it.
type HostPort struct {
	Port
	Worsened bool `json:"worsened"`
}

// Card is a port that was measured by itself.
type Card struct {
	Rank   int     `json:"rank"`
	Host   string  `json:"host"`
	Device string  `json:"device"`
	Rail   string  `json:"rail"`
	Rate   float64 `json:"rate_gbit_s"`
	Status Status  `json:"status"`

	// These are the medians of its pairs.
	Sends    *float64 `json:"sends_mib_s"`
	Receives *float64 `json:"receives_mib_s"`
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
	FromHost     *string         `json:"from_host"`
	ToHost       *string         `json:"to_host"`
	FromDevice   string          `json:"from_device,omitempty"` // These two tell apart the pairs of the same ranks.
	ToDevice     string          `json:"to_device,omitempty"`
	FromPorts    []string        `json:"from_ports,omitempty"`
	ToPorts      []string        `json:"to_ports,omitempty"`
	PortRate     float64         `json:"port_rate_gbit_s,omitempty"`
	Transport    *string         `json:"transport"`
	Latency      results.Latency `json:"latency_us"`
	Bandwidth    *float64        `json:"bandwidth_mib_s"`
	OneWay       *float64        `json:"one_way_mib_s,omitempty"` // With an incast, Bandwidth is the pair's part in it.
	Status       Status          `json:"status"`
	Reason       string          `json:"reason,omitempty"`
	Measurements int             `json:"measurements"`

	edge    edge
	ends    [2]*end // A measured pair has the sender's and the receiver's.
	corrupt bool
	shared  bool // It was measured while other links had a part of its network.
	accused bool // A finding is about its bandwidth or its path.

	share      *float64 // This is its bandwidth in an incast, if it was in one.
	equalShare float64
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

	Shared bool    `json:"shared,omitempty"`           // Other links had a part of the pairs' network.
	Rate   float64 `json:"port_rate_gbit_s,omitempty"` // Single cards are compared with those of their rate.
}

// Scope is how far apart the two ranks of a pair are.
type Scope string

// The scopes.
const (
	SameGPU      Scope = "same_gpu"
	SameHost     Scope = "same_host"
	BetweenHosts Scope = "between_hosts"

	BetweenNamespaces Scope = "between_namespaces" // The ranks are on one host, in two network namespaces.
)

func (s Scope) crossesNetwork() bool { return s == BetweenHosts || s == BetweenNamespaces }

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

	DeadCard Fault = "dead_card"
	SlowCard Fault = "slow_card"
	SlowRail Fault = "slow_rail"

	WrongTransport Fault = "wrong_transport"
	PortDown       Fault = "port_down"
	SlowPort       Fault = "slow_port" // The port has a lower rate than it should.
	MissingPort    Fault = "missing_port"
	RailDown       Fault = "rail_down"
	Copied         Fault = "copied"

	FailedIncast Fault = "failed_incast"
	Collapse     Fault = "incast_collapse"
	Starved      Fault = "starved_sender"
)

// Broken reports whether the fault is worse than slowness.
func (f Fault) Broken() bool {
	return slices.Contains([]Fault{DeadRank, DeadCard, DeadLink, BadData, FailedIncast}, f)
}

// Finding is one thing that is wrong. It has the fields that apply to its kind.
type Finding struct {
	Kind Fault `json:"kind"`

	// These name what is at fault, or the two ends of a link or route. For a slow link or route, the
	// sender comes first.
	Ranks   []int    `json:"ranks,omitempty"`
	Hosts   []string `json:"hosts,omitempty"`
	Devices []string `json:"devices,omitempty"`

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
	n, floor := job.Size(), s.Thresholds.Bandwidth
	optional := func(v float64) *float64 {
		if v == 0 {
			return nil
		}
		return &v
	}
	r := &Report{
		FormatVersion: FormatVersion, Time: time.Now(), Findings: []Finding{}, Notes: []string{}, Groups: []Group{},
		Counters: []counters.Rise{}, Ranks: make([]Rank, n), unit: s.Unit,
		Config: Config{
			LatencySize: s.LatencySize, BandwidthSize: s.BandwidthSize, SendMemory: s.SendMemory, RecvMemory: s.RecvMemory,
			Duration: s.Duration.Seconds(), Timeout: s.Timeout.Seconds(), Parallel: n / 2, SlowFactor: optional(s.SlowFactor),
			Pattern: s.Pattern, By: s.By, Senders: s.Senders, NetworkFactor: optional(s.NetworkFactor), Transport: s.Transport,
			Floor: floor.String(), MinBandwidth: optional(floor.MiBs), MinPercent: optional(floor.Percent),
			MaxLatency: optional(s.Thresholds.Latency), MaxP99: optional(s.Thresholds.P99),
		},
	}
	if s.Parallel > 0 {
		r.Config.Parallel = min(s.Parallel, n/2)
	}
	for rank := range n {
		r.Ranks[rank] = Rank{Rank: rank, Status: Absent, Reason: "it never joined the job"}
		if host := job.Host(rank); host != "" {
			r.Ranks[rank] = Rank{Rank: rank, Host: &host, Status: OK}
		}
	}
	return r
}

// observe takes the ends of a measurement. Those that tell of a lost rail stay, since it may come back.
func (p *Pair) observe(ends [2]*end) {
	if p.ends[0] == nil || !p.ends[0].Lost && !p.ends[1].Lost {
		p.ends = ends
	}
}

// ports lists the ports of both ends of a measured pair.
func (p *Pair) ports() []string { return appendNew(slices.Clone(p.ends[0].Ports), p.ends[1].Ports...) }

// slowerEnd returns the end whose ports limit a measured pair.
func (p *Pair) slowerEnd() *end {
	if p.ends[1].Rate < p.ends[0].Rate && len(p.ends[1].Ports) > 0 || len(p.ends[0].Ports) == 0 {
		return p.ends[1]
	}
	return p.ends[0]
}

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
