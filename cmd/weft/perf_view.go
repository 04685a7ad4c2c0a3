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

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/internal/config/units"
	"github.com/weftcomm/weft/internal/connect/auth"
)

// stepsPerCase is the progress bar's resolution.
const stepsPerCase = 100

// view shows a client's run: results in the report, and below them a progress
// bar if standard error is a terminal and the layout is Weft's own. A bar that
// cannot be drawn harms nothing, so its errors are dropped.
type view struct {
	out     *perfOutput
	bar     *progressbar.ProgressBar
	results int
	current perf.Case
	misses  []string
	skipped string // the last transport or label that was reported as skipped
}

func newView(out *perfOutput, a agenda) *view {
	v, cases := &view{out: out}, a.cases
	for _, note := range a.notes {
		out.note("%s", note)
	}
	for _, s := range a.skipped {
		out.note("%s", s)
		for _, c := range s.cases {
			v.judge(c, perf.Result{})
		}
	}
	if len(cases) == 0 || out.layout != nil || out.notes == io.Discard || !term.IsTerminal(int(os.Stderr.Fd())) {
		return v
	}
	steps := len(cases)*stepsPerCase + 1 // one spare, since a full bar stops drawing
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

func (v *view) Progress(i int, c perf.Case, share float64) {
	if v.bar != nil {
		v.bar.Describe(fmt.Sprintf("%-4s %-12s %8s", c.Transport, c.Test, units.FormatSize(c.Size)))
		_ = v.bar.Set(i*stepsPerCase + int(share*stepsPerCase))
	}
}

func (v *view) Started(c perf.Case) {
	v.current = c
	v.out.Started(c)
}

func (v *view) Reading(r perf.Reading) {
	if v.out.layout != nil {
		v.out.layout.Reading(r)
	}
}

func (v *view) Result(r perf.Result) {
	v.clear()
	v.results++
	v.out.Result(r)
	if !r.Interrupted {
		v.judge(v.current, r)
	}
}

func (v *view) Skipped(c perf.Case, why error) {
	v.clear()
	v.judge(c, perf.Result{Transport: c.Transport})
	if name := cmp.Or(c.Label(), c.Transport); name != v.skipped {
		v.skipped = name
		v.out.note("Skipping %s: %v", name, why)
	}
}

// judge holds a result against its floors. A case that was skipped misses them
// all, or a machine that had lost its GPU would pass.
func (v *view) judge(c perf.Case, r perf.Result) {
	name := c.Test + " at " + units.FormatSize(c.Size)
	if r.Transport != "" {
		name += " over " + r.Transport
	}
	if label := c.Label(); label != "" {
		name = label + " (" + name + ")"
	}
	for _, miss := range c.Floors.Misses(r) {
		v.misses = append(v.misses, "\n  "+name+": "+miss)
	}
}

var errMissed = errors.New("missed")

// verdict names every floor that was missed.
func (v *view) verdict() error {
	if len(v.misses) == 0 {
		return nil
	}
	return fmt.Errorf("%w:%s", errMissed, strings.Join(v.misses, ""))
}

func (v *view) end(failure error) error {
	v.clear()
	return v.out.End(failure)
}

func (v *view) clear() {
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

// Started prints one banner for a run, and for a batch of several tests only its last line.
func (v *serverView) Started(c perf.Case) {
	v.perfOutput.Started(c)
	if v.started {
		return
	}
	v.started = true
	if len(c.Labels) == 0 || v.flags.test != "" {
		v.announce(perf.Banner(c))
	}
	if !v.flags.layout.CSV {
		v.announce(perf.BannerRule)
	}
}

// announce prints what ucx_perftest's server does. The client is served even if nobody reads that.
func (v *serverView) announce(text string) {
	if v.flags.ucx {
		_, _ = io.WriteString(v.text, text)
	}
}
