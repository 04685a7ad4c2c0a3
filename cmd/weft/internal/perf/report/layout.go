package report

import (
	"cmp"
	"encoding/csv"
	"fmt"
	"io"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// LayoutStyle chooses among ucx_perftest's forms of output.
type LayoutStyle struct {
	Final    bool // No row is printed for each second.
	CSV      bool
	Grouped  bool // Thousands are separated, except in CSV.
	Extra    bool // The path follows the final row, except in CSV.
	Gigabits bool // Bandwidths are in Gb/s, and their headings say so.

	// ShortCSV gives the final CSV row of several threads only four cells, as ucx_perftest does, which
	// then do not stand under their headings.
	ShortCSV bool

	Batches []string // These are the names of the batch files, for the CSV header.
	Sweep   bool     // Cases with the same labels differ in size.
	Mixed   bool     // The command line names no test, so the cases may be of several.
	Banner  bool     // The server's banner is printed first.
}

// Layout is a report in the form that ucx_perftest prints. Call Started for a case before Add for its
// result.
type Layout struct {
	printer
	style   LayoutStyle
	started bool

	c        perf.Case
	test     perf.Test
	previous []perf.Reading // This has the last reading of each thread.
}

// NewLayout returns a Layout that has printed nothing.
func NewLayout(w io.Writer, style LayoutStyle) *Layout {
	return &Layout{printer: printer{w: w}, style: style}
}

const (
	columnsRule = "+--------------+--------------+----------+---------+---------+" +
		"----------+----------+-----------+-----------+\n"
	tableHeader = "" +
		"+--------------+--------------+------------------------------+---------------------+-----------------------+\n" +
		"|              |              |       %8s (usec)        |   bandwidth (%s)  |  message rate (msg/s) |\n" +
		columnsRule +
		"|    %5s     | # iterations | %4.1f%%ile | average | overall |  average |  overall |  average  |  overall  |\n" +
		columnsRule
	csvHeader = "%siterations,%.1f_percentile_lat,avg_lat,overall_lat,avg_%[3]s,overall_%[3]s,avg_mr,overall_mr\n"
)

// Started prints what comes before a case's rows. The case has been checked.
func (l *Layout) Started(c perf.Case) {
	l.c, l.previous = c, make([]perf.Reading, c.Threads)
	l.test, _ = perf.FindTest(c.Test)
	if !l.started {
		l.started = true
		l.header()
	}
	if _, labels := l.labels(); len(labels) > 0 && !l.style.Final && !l.style.CSV {
		label := "+" + strings.Join(labels, "/")
		l.printf("%s%s", label, columnsRule[min(len([]rune(label)), len(columnsRule)-1):])
	}
}

func (l *Layout) header() {
	if l.style.Banner && !l.style.Mixed {
		l.printf("%s", Banner(l.c))
	}
	unit, bandwidth := "MB/s", "bw"
	if l.style.Gigabits {
		unit, bandwidth = quantity.Gigabits.Name, "bw_gbps"
	}
	if titles, _ := l.labels(); l.style.CSV {
		l.printf(csvHeader, cells(titles), l.c.Rank(), bandwidth)
		return
	}
	time, first := "overhead", "Stage"
	if !l.style.Mixed && (l.test.PingPong || l.test.Fetches) {
		time = "latency"
	}
	if l.style.Final {
		first = "Test"
	}
	l.printf(tableHeader, time, unit, first, l.c.Rank())
}

// labels returns the labels that distinguish the current case, and a title for each.
func (l *Layout) labels() (titles, labels []string) {
	labels, titles = slices.Clone(l.c.Labels), slices.Repeat([]string{"label"}, len(l.c.Labels))
	copy(titles, l.style.Batches)
	if l.c.Transport != "" {
		titles, labels = append(titles, "path", "test"), append(labels, l.c.Transport, l.c.Test)
	}
	if l.style.Sweep {
		titles, labels = append(titles, "size"), append(labels, strconv.Itoa(l.c.Size))
	}
	return titles, labels
}

// cells returns the first cells of a CSV row, escaped so that a spreadsheet takes none for a formula.
func cells(texts []string) string {
	safe := make([]string, len(texts)+1)
	for i, text := range texts {
		safe[i] = results.Printable(text)
		if strings.IndexAny(strings.TrimSpace(safe[i]), "=+-@") == 0 {
			safe[i] = "'" + safe[i]
		}
	}
	var row strings.Builder
	_ = csv.NewWriter(&row).WriteAll([][]string{safe}) // Writing to a Builder cannot fail.
	return strings.TrimSuffix(row.String(), "\n")
}

// pace is one speed in three units: microseconds for each message, MiB a second and messages a second.
type pace struct{ micros, bandwidth, rate float64 }

func (l *Layout) pace(iterations int64, seconds float64) pace {
	rate, size := float64(iterations*l.test.Messages())/seconds, l.c.Size
	if l.test.Batch {
		size *= l.c.Blocks
	}
	return pace{1e6 / rate, rate * float64(size) / (1 << 20), rate}
}

// Reading prints a thread's row for the last second.
func (l *Layout) Reading(r perf.Reading) {
	if l.style.Final {
		return
	}
	was := l.previous[r.Thread]
	l.previous[r.Thread] = r
	recent := l.pace(r.Iterations-was.Iterations, (r.Elapsed - was.Elapsed).Seconds())
	overall := l.pace(r.Iterations, r.Elapsed.Seconds())
	l.row(fmt.Sprintf("[thread %d]", r.Thread), r.Iterations, l.figures(r.Percentile, recent, overall), "")
}

// Add prints the final row. Its "average" columns cover the time since the previous row.
func (l *Layout) Add(r results.Result) {
	overall := pace{orNaN(r.Latency.Mean), orNaN(r.Bandwidth), orNaN(r.Rate)}
	recent, typical := overall, overall.micros // A run too short for a sample shows its mean.
	if iterations, seconds := l.reported(); iterations > 0 && r.Iterations > iterations {
		recent = l.pace(r.Iterations-iterations, r.Seconds-seconds)
		recent.micros *= float64(l.c.Threads) // Like the mean, this is the time in one thread.
	}
	if _, micros := percentile(r); micros != nil {
		typical = *micros
	}
	columns := l.figures(typical, recent, overall)
	if l.c.Threads > 1 && (!l.style.CSV || l.style.ShortCSV) {
		columns = []column{{overall.micros, 29, 3}, {l.shown(overall), 22, 2}, {overall.rate, 23, 0}}
	}
	lead, extra := "Final:    ", ""
	if l.style.CSV {
		lead = ""
	} else if l.style.Final {
		_, labels := l.labels()
		lead = results.Printable(strings.Join(labels, "/")) + strings.Repeat(" ", len(lead))
	}
	if l.style.Extra {
		extra = "  " + r.Transport + ", " + describeProtocol(r)
	}
	l.row(lead, r.Iterations/int64(l.c.Threads), columns, extra)
}

// reported returns the iterations in all threads' latest rows, and the mean time of those rows.
func (l *Layout) reported() (iterations int64, seconds float64) {
	for _, r := range l.previous {
		iterations += r.Iterations
		seconds += r.Elapsed.Seconds() / float64(len(l.previous))
	}
	return iterations, seconds
}

// shown returns a bandwidth in the layout's unit.
func (l *Layout) shown(p pace) float64 { return quantity.Shown(l.style.Gigabits).Of(p.bandwidth) }

type column struct {
	value           float64
	width, decimals int
}

func (l *Layout) figures(percentile float64, recent, overall pace) []column {
	return []column{
		{percentile, 10, 3}, {recent.micros, 9, 3}, {overall.micros, 9, 3},
		{l.shown(recent), 11, 2}, {l.shown(overall), 10, 2}, {recent.rate, 11, 0}, {overall.rate, 11, 0},
	}
}

func (l *Layout) row(lead string, iterations int64, columns []column, extra string) {
	if l.style.CSV {
		_, labels := l.labels()
		line := fmt.Sprintf("%s%s%4d", cells(labels), lead, iterations)
		for _, c := range columns {
			line += fmt.Sprintf(",%.*f", c.decimals, c.value)
		}
		l.printf("%s\n", line)
		return
	}
	texts := make([]string, 1+len(columns))
	for i, c := range slices.Insert(columns, 0, column{float64(iterations), 18, 0}) {
		text := strconv.FormatFloat(c.value, 'f', c.decimals, 64)
		if l.style.Grouped {
			text = results.Grouped(c.value, c.decimals)
		}
		texts[i] = fmt.Sprintf("%*s", c.width, text)
	}
	l.printf("%s%s%s\n", lead, strings.Join(texts, " "), extra)
}

// End returns the first error in writing.
func (l *Layout) End() error { return l.err }

func orNaN(v *float64) float64 {
	if v == nil {
		return math.NaN()
	}
	return *v
}

// BannerRule opens a banner, and closes one that no table follows.
var BannerRule = "+" + strings.Repeat("-", bannerWidth+2) + "+\n"

const bannerWidth = 104

// bannerNames maps each test to its name in ucx_perftest's banner, which scripts look for.
var bannerNames = map[string]string{
	"tag_lat": "tag match latency", "tag_bw": "tag match bandwidth",
	"tag_sync_lat": "tag sync match latency", "tag_sync_bw": "tag sync match bandwidth",
	"ucp_put_lat": "put latency", "ucp_put_bw": "put bandwidth", "ucp_get": "get latency / bandwidth / message rate",
	"ucp_add": "atomic add bandwidth / message rate", "ucp_fadd": "atomic fetch-and-add latency / bandwidth / rate",
	"ucp_swap":   "atomic swap latency / bandwidth / rate",
	"ucp_cswap":  "atomic compare-and-swap latency / bandwidth / rate",
	"stream_lat": "stream latency", "stream_bw": "stream bandwidth",
	"ucp_am_lat": "am latency", "ucp_am_bw": "am bandwidth / message rate",
}

// Banner describes a case that has been checked, as ucx_perftest's server does.
func Banner(c perf.Case) string {
	p, _ := c.Plan()
	lines := []string{
		"API:          protocol layer",
		"Test:         " + cmp.Or(bannerNames[p.Test], p.Spec.Summary),
		"Data layout:  (automatic)",
		"Send memory:  " + p.SendMemory,
		"Recv memory:  " + p.RecvMemory,
		fmt.Sprint("Message size: ", p.Size),
		fmt.Sprint("Window size:  ", p.Window),
	}
	if p.Spec.Family == perf.Active {
		lines = append(lines, fmt.Sprint("AM header size: ", p.Header))
	}
	if c.Encrypted {
		lines = append(lines, "Encryption:   AES-128-GCM")
	}
	text := BannerRule
	for _, line := range lines {
		text += fmt.Sprintf("| %-*s |\n", bannerWidth, line)
	}
	return text
}
