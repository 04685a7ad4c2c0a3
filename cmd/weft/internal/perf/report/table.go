package report

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/config/units"
)

// footnotes collects the lines that a table prints once, below its rows.
type footnotes struct {
	printer
	unit  quantity.Unit // The table's bandwidths are in this unit.
	lines []string
}

func (f *footnotes) add(line string) {
	if !slices.Contains(f.lines, line) {
		f.lines = append(f.lines, line)
	}
}

func (f *footnotes) note(r results.Result) {
	legend := "The peak is in " + f.unit.Name + ". CPU use is a share of one core"
	switch {
	case r.CPUUse == nil:
	case r.CPUUse.Server == nil:
		f.add(legend + ", for both sides together.")
	default:
		f.add(legend + ", for the client and then the server.")
	}
	if r.Interrupted {
		f.add("The last row is of a run that was interrupted.")
	}
	if r.Region != nil && *r.Region == "allocated" {
		f.add("The target is a region that Weft allocated; --register makes it a plain slice.")
	} else if r.Region != nil && r.RecvMemory == perf.Host && (r.HostBuffers == nil || *r.HostBuffers == "plain") {
		f.add("The target is a plain slice, registered as a region.")
	}
	if r.SendMemory != perf.Host || r.RecvMemory != perf.Host {
		f.add(fmt.Sprintf("The memory is %s,%s.", r.SendMemory, r.RecvMemory))
	}
	if r.HostBuffers != nil && *r.HostBuffers == "pinned" {
		f.add("The host's buffers are pinned memory that Weft allocated; --plain makes them plain slices.")
	}
	if r.NotDirect != "" {
		f.add("Not direct: " + r.NotDirect + ".")
	}
	if r.Copied != "" && r.Copied != r.NotDirect {
		f.add("The bytes were copied, since " + r.Copied + ".")
	}
	for _, rail := range r.Rails {
		if rail.Reason == "" {
			f.add("On " + rail.Name + ".")
		} else {
			f.add("Not on " + rail.Name + ": " + rail.Reason + ".")
		}
	}
	if r.Unmapped != "" && r.GPUPath == nil && r.Protocol != "native" {
		f.add("The server's node carried out each operation, since the region is not mapped: " + r.Unmapped + ".")
	}
	if r.Blocks > 1 {
		f.add(fmt.Sprintf("Each iteration is a batch of %d blocks of that size.", r.Blocks))
	}
	if r.Verified {
		f.add("Every byte was verified, and the figures include the time for that.")
	}
}

func (f *footnotes) bandwidth(r results.Result) string {
	return figure(results.Bandwidth.In(f.unit).Of(r))
}

func (f *footnotes) peak(r results.Result) string {
	return figure(results.PeakBandwidth.In(f.unit).Of(r))
}

func (f *footnotes) End() error {
	if len(f.lines) > 0 {
		f.printf("\n%s\n", strings.Join(f.lines, "\n"))
	}
	return f.err
}

type table struct {
	footnotes
	heading string
	width   int // This is the width of the column of labels.
}

// NewTable returns a report with one row for each result. It leaves room for the
// labels of these cases, and makes more when it has to.
func NewTable(w io.Writer, cases []perf.Case, unit quantity.Unit) Report {
	t := &table{footnotes: footnotes{printer: printer{w: w}, unit: unit}}
	for _, c := range cases {
		t.width = max(t.width, utf8.RuneCountInString(c.Label()))
	}
	return t
}

const tableRow = "%-5s %8s %11s %8s %8s %8s %8s %8s %11s %8s %8s  %s\n"

func (t *table) Add(r results.Result) {
	// The cases of a batch file change test too often for each test to have a heading.
	title, lead := r.Test+"\n", ""
	if r.Label != "" {
		const format = "%-*s  %-14s "
		t.width = max(t.width, len("label"), utf8.RuneCountInString(r.Label))
		title, lead = fmt.Sprintf(format, t.width, "label", "test"), fmt.Sprintf(format, t.width, r.Label, r.Test)
	}
	rank, typical := percentile(r)
	heading := title + fmt.Sprintf(tableRow,
		"path", "size", "iterations", "mean µs", rank, "p99 µs", "max µs", t.unit.Name, "messages/s",
		"peak", "CPU %", "protocol")
	if heading != t.heading {
		t.heading = heading
		t.printf("%s", heading)
	}
	l := r.Latency
	t.printf("%s"+tableRow, lead, r.Transport, units.FormatSize(r.Size), results.Grouped(float64(r.Iterations), 0),
		figure(l.Mean), figure(typical), figure(l.P99), figure(l.Max), t.bandwidth(r), figure(r.Rate),
		t.peak(r), describeCPU(r), describeProtocol(r))
	t.note(r)
	if r.CPU != nil && r.Rate != nil {
		t.add(describeRequests(r))
	}
	for _, n := range r.PassedOver {
		t.add(fmt.Sprintf("Not over %s: %s.", n.Transport, n.Reason))
	}
}

// describeRequests gives the figures of a test of many clients. A request and its reply are two messages.
func describeRequests(r results.Result) string {
	text := fmt.Sprintf("%s on %s, -T %d: %s requests/s, each taking %s µs of CPU time", units.FormatSize(r.Size),
		r.Transport, r.Threads, results.Figure(*r.Rate/2), results.Figure(r.CPU.Client))
	if r.CPU.Server == nil {
		return text + "."
	}
	return text + " in the client and " + figure(r.CPU.Server) + " in the server."
}

// describeCPU gives the CPU use of the client and of the server, or a dash if it was not measured.
func describeCPU(r results.Result) string {
	switch use := r.CPUUse; {
	case use == nil:
		return "-"
	case use.Server == nil:
		return fmt.Sprintf("%.0f", use.Client)
	default:
		return fmt.Sprintf("%.0f/%.0f", use.Client, *use.Server)
	}
}

// describeProtocol names the protocol, the GPU's path and the options.
func describeProtocol(r results.Result) string {
	text := r.Protocol
	if r.GPUPath != nil {
		text += ", " + *r.GPUPath
	}
	if len(r.Options) > 0 {
		text += "; " + strings.Join(r.Options, ", ")
	}
	return text
}

// percentile returns the title and the figure of the percentile that was asked for, or of the median.
func percentile(r results.Result) (title string, micros *float64) {
	if q := r.Percentile; q != nil {
		return fmt.Sprintf("p%g µs", q.Percent), &q.Micros
	}
	return "p50 µs", r.Latency.P50
}

type suiteTable struct {
	footnotes
	transport string
	pingPong  *results.Result // It is held until the result for the stream of the same size comes.
}

// NewSuiteTable returns a report for Suite's cases, with one row for each path
// and size.
func NewSuiteTable(w io.Writer, unit quantity.Unit) Report {
	return &suiteTable{footnotes: footnotes{printer: printer{w: w}, unit: unit}}
}

const suiteRow = "%-5s %9s %12s %12s %12s %13s %10s %8s\n"

func (t *suiteTable) Add(r results.Result) {
	t.add("Latency is half a round trip (tag_lat). The other figures are of a stream (tag_bw).")
	t.note(r)
	if r.Test == "tag_lat" {
		t.pingPong = &r
		return
	}
	t.row(r)
}

func (t *suiteTable) row(stream results.Result) {
	var pingPong results.Result
	if t.pingPong != nil {
		pingPong = *t.pingPong
	}
	rank, typical := percentile(pingPong)
	switch t.transport {
	case "":
		t.printf(suiteRow, "", "", "latency", "latency", "bandwidth", "rate", "peak", "CPU")
		t.printf(suiteRow, "path", "size", rank, "p99 µs", t.unit.Name, "messages/s", t.unit.Name, "%")
	case stream.Transport:
	default:
		t.printf("\n")
	}
	t.transport, t.pingPong = stream.Transport, nil
	if slices.Contains(stream.Options, perf.EncryptedOption) {
		t.add("The rows for " + stream.Transport + " are encrypted.")
	}
	t.printf(suiteRow, stream.Transport, units.FormatSize(stream.Size),
		figure(typical), figure(pingPong.Latency.P99), t.bandwidth(stream), figure(stream.Rate),
		t.peak(stream), describeCPU(stream))
}

func (t *suiteTable) End() error {
	if r := t.pingPong; r != nil {
		t.row(results.Result{Transport: r.Transport, Size: r.Size})
	}
	return t.footnotes.End()
}

// figure formats a figure, or a dash if it was not measured.
func figure(v *float64) string {
	if v == nil {
		return "-"
	}
	return results.Figure(*v)
}
