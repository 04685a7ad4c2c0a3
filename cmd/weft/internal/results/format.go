package results

import (
	"encoding/json"
	"io"
	"math"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
)

// FormatVersion is the version of the JSON format. Fields are only ever added.
const FormatVersion = 1

// Settings is the "config" of the JSON object.
type Settings struct {
	Version    string   `json:"weft_version"`
	Role       string   `json:"role"`
	Peer       string   `json:"peer,omitempty"`
	Spawn      bool     `json:"spawn"`
	CPUs       []int    `json:"cpus"`
	Iterations *int64   `json:"iterations"`
	Seconds    *float64 `json:"duration_s"`
	Warmup     *int64   `json:"warmup"`
	Buffers    string   `json:"buffers"`

	// Command is the program's name and arguments.
	Command []string `json:"command"`
}

// Document is the content of a result file.
type Document struct {
	FormatVersion int       `json:"format_version"`
	Time          time.Time `json:"time,omitzero"` // When the run began.
	Config        Settings  `json:"config"`
	Machine       Machine   `json:"machine"`
	Results       []Result  `json:"results"`

	// Missed describes the floors of the cases that were skipped, and so have no result to hold them.
	Missed []string `json:"missed,omitempty"`

	// Counters lists the port counters that rose during the run. Each has a Host if the file covers several.
	Counters []counters.Rise `json:"counters,omitempty"`

	// Failure says why the run ended before its last case.
	Failure string `json:"failure,omitempty"`

	// Unit is that of the page's bandwidths. The zero value means MiB/s.
	Unit quantity.Unit `json:"-"`
}

// Fail notes the error that a run ended with, if there is one.
func (d *Document) Fail(err error) {
	if err != nil {
		d.Failure = err.Error()
	}
}

// WriteJSON writes d in the current format. A figure that JSON cannot hold, such as the rate of a run that
// took no time, is written as null, so that the rest of the file is not lost.
func (d Document) WriteJSON(w io.Writer) error {
	d.FormatVersion, d.Results = FormatVersion, append([]Result{}, d.Results...)
	for i := range d.Results {
		for _, figure := range d.Results[i].figures() {
			if v := *figure; v != nil && (math.IsNaN(*v) || math.IsInf(*v, 0)) {
				*figure = nil
			}
		}
	}
	enc := json.NewEncoder(w)
	enc.SetIndent("", "  ")
	return enc.Encode(d)
}

// CPUTime is the user and system time of each process for one request and its reply, in microseconds.
// If one process is both sides, Client has it all and Server is nil.
type CPUTime struct {
	Client float64  `json:"client"`
	Server *float64 `json:"server"`
}

// CPUUse is the user and system time of each process during a case, as a percentage of one core.
// If one process is both sides, Client has it all and Server is nil.
type CPUUse struct {
	Client float64  `json:"client"`
	Server *float64 `json:"server"`
}

// Result holds the figures of one run of one case. A figure that was not measured is nil.
type Result struct {
	Test       string `json:"test"`
	Size       int    `json:"size"`
	Transport  string `json:"transport"`
	SendMemory string `json:"send_memory"`
	RecvMemory string `json:"recv_memory"`
	Iterations int64  `json:"iterations"` // The total of all threads.
	Verified   bool   `json:"verified"`

	Latency   Latency  `json:"latency_us"`
	Bandwidth *float64 `json:"bandwidth_mib_s"`
	Rate      *float64 `json:"messages_per_s"`

	// PeakBandwidth and PeakRate are those of the fastest part of the run.
	PeakBandwidth *float64 `json:"peak_bandwidth_mib_s,omitempty"`
	PeakRate      *float64 `json:"peak_messages_per_s,omitempty"`

	// CPUUse is set if the case ran for long enough to measure it.
	CPUUse *CPUUse `json:"cpu_percent,omitempty"`

	Protocol    string  `json:"protocol"`
	PassedOver  []Note  `json:"passed_over"`
	Rails       []Rail  `json:"rails"`
	Window      int     `json:"window"`
	Threads     int     `json:"threads"`
	Seconds     float64 `json:"seconds"`
	SampleOf    int64   `json:"iterations_per_sample"`
	Interrupted bool    `json:"interrupted"`

	// Region is "allocated" or "registered" for a one-sided test. Unmapped says
	// why the client could not map it, if it could not.
	Region   *string `json:"region"`
	Unmapped string  `json:"unmapped,omitempty"`
	Blocks   int     `json:"blocks"` // The number of blocks of Size bytes in each iteration.

	// CPU is set for a test of many clients.
	CPU *CPUTime `json:"cpu_us_per_request,omitempty"`

	// Copied says why a transfer over verbs was not zero-copy.
	Copied string `json:"copied,omitempty"`

	// These are set if a buffer is in a GPU's memory. GPUPath is "small", "staged" or
	// "direct". HostBuffers is "pinned" or "plain", if the other kind is "host".
	GPUPath     *string `json:"gpu_path"`
	NotDirect   string  `json:"not_direct,omitempty"`
	HostBuffers *string `json:"host_buffers"`

	// Label is the user's name for the case, such as a batch file's.
	Label string `json:"label,omitempty"`

	// Options are the settings that no field above holds, where they are not the
	// defaults, such as "wildcard" or "UD". Cases that differ in them are not compared.
	Options []string `json:"options,omitempty"`

	// PingPong says that Latency is the time that one message takes, and not the time between the operations
	// of a stream. It is also set for a get or a fetching atomic with a window of 1.
	PingPong bool `json:"ping_pong"`

	// Missed describes each floor or ceiling that the user set and that this run did not meet.
	Missed []string `json:"missed,omitempty"`

	// Percentile is one more percentile of the latency samples, which the user asked for.
	Percentile *Quantile `json:"percentile,omitempty"`

	// Distribution lists the percentiles of the latency samples; see Quantiles.
	Distribution []Quantile `json:"distribution"`

	// Slices holds Rate for up to MaxSlices parts of the run, of about equal length.
	Slices []float64 `json:"messages_per_s_slices"`
}

func (r *Result) figures() []**float64 {
	l := &r.Latency
	return []**float64{&l.Mean, &l.P50, &l.P99, &l.P999, &l.Max, &r.Bandwidth, &r.Rate, &r.PeakBandwidth, &r.PeakRate}
}

// Latency is the time for one message, in microseconds: half a round trip, or
// in a stream the time between sends.
type Latency struct {
	Mean *float64 `json:"mean"`
	P50  *float64 `json:"p50"`
	P99  *float64 `json:"p99"`
	P999 *float64 `json:"p999"`
	Max  *float64 `json:"max"`
}

// Note says why a transport was not used.
type Note struct {
	Transport string `json:"transport"`
	Reason    string `json:"reason"`
}

// Rail is a device of a path over RDMA. One that is not in use has a Reason.
type Rail struct {
	Name   string `json:"name"`
	Reason string `json:"reason,omitempty"`
}

// MaxSlices bounds Result.Slices.
const MaxSlices = 32

// Quantile says that Percent of the samples took Micros or less.
type Quantile struct {
	Percent float64 `json:"percent"`
	Micros  float64 `json:"us"`
}
