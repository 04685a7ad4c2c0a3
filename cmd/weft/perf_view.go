package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/report"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/config/units"
	"github.com/weftcomm/weft/internal/connect/auth"
)

// stepsPerCase is the progress bar's resolution.
const stepsPerCase = 100

// clientView shows a client's run: results in the report, and below them a progress bar if standard
// error is a terminal and the layout is Weft's own. A bar that cannot be drawn harms nothing, so its
// errors are dropped.
type clientView struct {
	out     *perfOutput
	bar     *progressbar.ProgressBar
	results int
	misses  []string
	skipped string // This is the last transport or label that was reported as skipped.
}

func newClientView(out *perfOutput, a runList) *clientView {
	v, cases := &clientView{out: out}, a.cases
	for _, note := range a.notes {
		out.note("%s", note)
	}
	for _, s := range a.skipped {
		out.note("%s", s)
		for _, c := range s.cases {
			v.missAll(c)
		}
	}
	if len(cases) == 0 || out.layout != nil || out.notes == io.Discard || !term.IsTerminal(int(os.Stderr.Fd())) {
		return v
	}
	steps := len(cases)*stepsPerCase + 1 // One step is spare, since a full bar stops drawing.
	if cases[0].Iterations == 0 && cases[0].Duration == 0 {
		steps = -1
	}
	v.bar = progressbar.NewOptions(steps,
		progressbar.OptionSetWriter(os.Stderr),
		progressbar.OptionSetWidth(30),
		progressbar.OptionSetPredictTime(false),
		progressbar.OptionSetSpinnerChangeInterval(0),
	)
	return v
}

func (v *clientView) Progress(i int, c perf.Case, share float64) {
	if v.bar != nil {
		v.bar.Describe(fmt.Sprintf("%-4s %-12s %8s", c.Transport, c.Test, units.FormatSize(c.Size)))
		_ = v.bar.Set(i*stepsPerCase + int(share*stepsPerCase))
	}
}

func (v *clientView) Started(c perf.Case) { v.out.Started(c) }

func (v *clientView) Counters(rises []counters.Rise) { v.out.Counters(rises) }

func (v *clientView) Reading(r perf.Reading) {
	if v.out.layout != nil {
		v.out.layout.Reading(r)
	}
}

func (v *clientView) Result(r results.Result) {
	v.clear()
	v.results++
	v.out.Result(r)
	v.misses = append(v.misses, r.Misses()...)
}

func (v *clientView) Skipped(c perf.Case, why error) {
	v.clear()
	v.missAll(c)
	if name := cmp.Or(c.Label(), c.Transport); name != v.skipped {
		v.skipped = name
		v.out.note("Skipping %s: %v", name, why)
	}
}

// missAll records that a skipped case has missed all its thresholds, since otherwise a machine that had lost
// its GPU would pass.
func (v *clientView) missAll(c perf.Case) {
	unmeasured := results.Result{Label: c.Label(), Test: c.Test, Size: c.Size, Transport: c.Transport}
	unmeasured.Missed = c.Thresholds.Misses(unmeasured)
	v.misses = append(v.misses, unmeasured.Misses()...)
	v.out.skippedMisses = append(v.out.skippedMisses, unmeasured.Misses()...)
}

var errMissed = errors.New("missed")

// missedError returns an error that names every threshold that was missed, or nil.
func (v *clientView) missedError() error {
	if len(v.misses) == 0 {
		return nil
	}
	return fmt.Errorf("%w:\n  %s", errMissed, strings.Join(v.misses, "\n  "))
}

func (v *clientView) end(failure error) error {
	v.clear()
	return v.out.End(failure)
}

func (v *clientView) clear() {
	if v.bar != nil {
		_ = v.bar.Clear()
	}
}

// serverView shows a server's run.
type serverView struct {
	*perfOutput
	flags   *perfFlags
	started bool
}

func (v *serverView) Listening(addr net.Addr) {
	v.announce("Waiting for connection...\n")
	v.note("Waiting for a client on %s. %s", addr, auth.Audience())
}

func (v *serverView) Note(line string) { v.note("%s", line) }

func (v *serverView) Accepted(client net.Addr) {
	v.announce("Accepted connection from " + client.String() + "\n")
}

// Started prints one banner for a run. For a batch of several tests it prints only the banner's last
// line.
func (v *serverView) Started(c perf.Case) {
	v.perfOutput.Started(c)
	if v.started {
		return
	}
	v.started = true
	if len(c.Labels) == 0 || v.flags.test != "" {
		v.announce(report.Banner(c))
	}
	if !v.flags.layout.CSV {
		v.announce(report.BannerRule)
	}
}

// announce prints text that ucx_perftest's server prints. Errors are dropped, since the client is
// served even if nobody reads the text.
func (v *serverView) announce(text string) {
	if v.flags.ucx {
		_, _ = io.WriteString(v.text, text)
	}
}
