package perftest

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/connect/auth"
)

// Output is how much is printed.
type Output uint8

// Full prints perftest's whole layout. Each of the others prints one number for each row.
const (
	Full Output = iota
	BandwidthOnly
	RateOnly
	LatencyOnly
)

var rule = strings.Repeat("-", 87) + "\n"

// tableRule returns the rule above and below the rows.
func (s *Settings) tableRule() string {
	if s.ReportPerPort {
		return strings.Repeat("-", 163) + "\n"
	}
	return rule
}

// report prints a session in perftest's layout, and keeps its files.
type report struct {
	*session
	Outputs
	files
	open bool  // The heading of the table has been printed.
	err  error // The first error in writing.
}

func newReport(x *session, o Outputs) (*report, error) {
	for _, path := range [...]string{o.JSON, o.HTML} {
		if path == "" {
			continue
		}
		if err := results.CheckPath(path); err != nil {
			return nil, err
		}
	}
	return &report{session: x, Outputs: o, files: files{began: time.Now()}}, nil
}

func (r *report) keep(err error) {
	if r.err == nil {
		r.err = err
	}
}

func (r *report) print(text string) {
	_, err := io.WriteString(r.Text, text)
	r.keep(err)
}

// printLayout prints text that is left out with --output.
func (r *report) printLayout(text string) {
	if r.Output == Full {
		r.print(text)
	}
}

func (r *report) note(text string) {
	_, _ = fmt.Fprintf(r.Notes, "%s: %s\n", r.Name(), text) // A failure could be reported nowhere else.
}

func (r *report) waiting() {
	stars := strings.Repeat("*", 36)
	r.printLayout("\n" + stars + "\n* Waiting for client to connect... *\n" + stars + "\n")
	r.note(fmt.Sprintf("Waiting for a client on port %d. %s", r.Port, auth.Audience()))
}

// unit returns the unit in which bandwidth is printed. perftest's MB is 2^20 bytes.
func (s *Settings) unit() string {
	if s.Gigabits {
		return "Gb/sec"
	}
	return "MB/sec"
}

func (s *Settings) showsCPU() bool { return s.CPU && s.timed() }

func (r *report) heading() {
	line := fmt.Sprintf(" #bytes     #iterations    BW peak[%s]    BW average[%[1]s]   MsgRate[Mpps]", r.unit())
	if r.Latency && r.timed() {
		line = " #bytes        #iterations       t_avg[usec]    tps average"
	} else if r.Latency {
		line = " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]" +
			"    t_stdev[usec]   99% percentile[usec]   99.9% percentile[usec] "
	}
	if r.ReportPerPort {
		line += fmt.Sprintf("   BW Port1[%s]   MsgRate Port1[Mpps]   BW Port2[%[1]s]   MsgRate Port2[Mpps]", r.unit())
	}
	if r.showsCPU() {
		line += "    CPU_Util[%]"
	}
	r.printLayout(line + "\n")
	r.open = true
}

// cell is a figure of a row, as the table and the JSON file give it.
type cell struct {
	key    string
	format string // The format in the table, which includes the spaces before the figure.
	value  float64
}

// cells returns the figures that follow a row's size and iterations.
func (x *session) cells(r row) []cell {
	all := x.Settings.cells(r)
	for i := range all {
		all[i].value = x.inTimeUnit(all[i].value)
	}
	return all
}

// inTimeUnit converts microseconds to cycles with -C, under which every figure is a time.
func (x *session) inTimeUnit(micros float64) float64 { return micros * cmp.Or(x.cyclesPerMicro, 1) }

func (s *Settings) cells(r row) (all []cell) {
	switch f := s.figures(r); {
	case s.Output == BandwidthOnly:
		return []cell{{"bw_avg", "%f", f.average}}
	case s.Output == RateOnly:
		return []cell{{"msgRate_avg", "%f", f.mpps}}
	case s.Output == LatencyOnly && s.timed():
		return []cell{{"t_avg", "%f", r.timings.mean()}}
	case s.Output == LatencyOnly:
		return []cell{{"avg_lat", "%f", r.timings.stats().mean}}
	case s.ReportPerPort:
		all = []cell{
			{"BW_peak", "     %-7.2f", f.peak}, {"BW_average", "            %-7.2f", f.average},
			{"MsgRate", "\t\t   %-7.6f", f.mpps},
			{"BW_port1", "        %-7.2f", f.ports[0]}, {"MsgRate_port1", "            %-7.6f", f.ports[1]},
			{"BW_port2", "              %-7.2f", f.ports[2]}, {"MsgRate_port2", "            %-7.6f", f.ports[3]},
		}
	case !s.Latency && s.Gigabits && f.average < 0.1:
		all = []cell{
			{"BW_peak", "   %-7.6f", f.peak},
			{"BW_average", "            %-7.6f", f.average},
			{"MsgRate", "            %-7.6f", f.mpps},
		}
	case !s.Latency:
		all = []cell{
			{"BW_peak", "       %-7.2f", f.peak},
			{"BW_average", "            %-7.2f", f.average},
			{"MsgRate", "\t\t   %-7.6f", f.mpps},
		}
	case s.timed():
		all = []cell{{"t_avg", "            %-7.2f", r.timings.mean()}, {"tps_average", "        %-7.2f", r.rate}}
	default:
		t := r.timings.stats()
		all = []cell{
			{"t_min", "          %-7.2f", t.least}, {"t_max", "        %-7.2f", t.most},
			{"t_typical", "      %-7.2f", t.typical},
			{"t_avg", "  \t       %-7.2f", t.mean}, {"t_stdev", "     \t%-7.2f", t.deviation},
			{"percentile_99", "\t\t%-7.2f", t.p99}, {"percentile_99.9", " \t\t%-7.2f", t.p999},
		}
	}
	if s.showsCPU() {
		all = append(all, cell{"CPU_util", "\t    %-3.2f", r.cpu})
	}
	return all
}

func (r *report) printRow(w row) {
	var line string
	switch {
	case r.Output != Full:
	case !r.Latency:
		line = fmt.Sprintf(" %-7d    %-10d", w.size, w.iterations)
	case r.timed():
		line = fmt.Sprintf(" %-7d       %d", w.size, w.iterations)
	default:
		line = fmt.Sprintf(" %-7d %d", w.size, w.iterations)
	}
	for _, c := range r.cells(w) {
		line += fmt.Sprintf(c.format, c.value)
	}
	r.print(line + "\n")
}

// printHalves prints the two directions of a row (--report-both).
func (r *report) printHalves(halves *[2]row) {
	for i, whose := range [...]string{"Local", "Remote"} {
		r.printLayout(rule + "\n " + whose + " results: \n" + rule)
		r.heading()
		r.printRow(halves[i])
	}
}

func (r *report) add(w row) {
	if r.Sorted || r.Unsorted {
		r.samples(w.timings)
	}
	r.printRow(w)
	if r.Counters != nil {
		text, err := r.counters.changes(r.port)
		r.keep(err)
		r.print(text)
	}
	if r.ReportBoth && w.halves != nil {
		r.printHalves(w.halves)
	}
	if w.lost > 0 {
		r.note(fmt.Sprintf("%d of the peer's messages of %d bytes did not arrive. %v does not send them again.",
			w.lost, w.size, r.Service))
	}
	if w.interrupted {
		r.note("The last row is of a run that was interrupted.")
	}
	r.keep(r.store(w))
}

// samples prints the lists of -U and -H.
func (r *report) samples(t *timings) {
	list := func(n int) {
		text := []byte("#, " + map[bool]string{true: "cycles", false: "usec"}[r.Cycles] + "\n")
		for i, gap := range t.listed[:n] {
			text = fmt.Appendf(text, "%d, %.6g\n", i+1, r.inTimeUnit(t.micros(float64(gap))))
			if len(text) > 64<<10 {
				r.print(string(text))
				text = text[:0]
			}
		}
		r.print(string(text))
	}
	if r.Unsorted {
		list(len(t.listed))
	}
	slices.Sort(t.listed)
	if r.Sorted {
		list(len(t.listed) - 2)
	}
	r.printLayout(rule)
	r.heading()
}

// end closes the table and writes the files. failure is why the run ended early, or nil. It returns the first
// error in writing.
func (r *report) end(failure error) error {
	r.document.Fail(failure)
	if r.open {
		r.printLayout(r.tableRule())
	}
	r.keep(r.finish())
	return r.err
}
