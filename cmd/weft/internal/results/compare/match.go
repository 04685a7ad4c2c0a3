package compare

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// matchCases compares each case that both files have, and lists the others.
func (r *Report) matchCases(before, after File, chosen *results.Metric) {
	inOld := map[results.Key]int{}
	for _, run := range before.Results {
		inOld[run.Key()]++
	}
	newRun := newCoverage(before, after, inOld)
	for _, s := range results.Group(slices.Concat(before.Results, after.Results)) {
		for _, c := range s.Cases {
			n := inOld[c[0].Key()] // Grouping keeps the order, so the old runs come first.
			name, oldRuns, newRuns := Name{Series: s.Name, Size: c[0].Size}, c[:n], c[n:]
			switch {
			case len(oldRuns) == 0:
				r.LeftOut = append(r.LeftOut, Omission{name, "only in the new file", false})
			case len(newRuns) == 0:
				reason, lost := newRun.whyAbsent(oldRuns[0])
				r.LeftOut = append(r.LeftOut, Omission{name, reason, lost && measured(oldRuns)})
			default:
				r.addCase(name, oldRuns, newRuns, chosen)
			}
		}
	}
}

// measured reports whether some run of a case came to its end, with the figure that it is meant to give.
func measured(runs results.Case) bool {
	return slices.ContainsFunc(runs.Whole(), func(run results.Result) bool { return hasFigure(run, run.Main()) })
}

func (r *Report) addCase(name Name, before, after results.Case, chosen *results.Metric) {
	m, lost := after[0].Main(), measured(before) && !measured(after)
	if chosen != nil {
		m = *chosen
	}
	before, after = r.usable(name, before, m, "old"), r.usable(name, after, m, "new")
	switch {
	case len(before) > 0 && len(after) > 0:
		c := newChange(name, before, after, m)
		c.groups = []string{name.Series, pathOf(after[0])}
		r.Changes = append(r.Changes, c)
	case lost && len(after) == 0:
		r.LeftOut[len(r.LeftOut)-1].Lost = true // This is the note on the new file's runs.
	}
}

// usable returns the runs that can be compared, and notes the others.
func (r *Report) usable(name Name, runs results.Case, m results.Metric, file string) results.Case {
	whole := runs.Whole()
	kept := slices.DeleteFunc(slices.Clone(whole), func(run results.Result) bool { return !hasFigure(run, m) })
	note := func(n int, why string) {
		if n == 0 {
			return
		}
		reason := fmt.Sprintf("%s in the %s file", why, file)
		if n < len(runs) {
			reason += fmt.Sprintf(" (%d of %d runs)", n, len(runs))
		}
		r.LeftOut = append(r.LeftOut, Omission{name, reason, false})
	}
	note(len(runs)-len(whole), "interrupted")
	note(len(whole)-len(kept), "no "+m.Title)
	return kept
}

// pathOf names the way that a run's bytes took: its transport, and whether a GPU's memory was at either end.
func pathOf(run results.Result) string {
	path := "the path over " + results.Printable(run.Transport)
	if cmp.Or(run.SendMemory, "host") != "host" || cmp.Or(run.RecvMemory, "host") != "host" {
		path += " with GPU memory"
	}
	return path
}

// coverage is what the new run has measured. It tells a case that the run has lost from one that it was not
// asked for.
type coverage struct {
	paths       map[string]bool
	transports  map[results.Key]string // By the case without its transport, this has one that the old run lacked.
	endedEarly  bool
	sameRequest bool // Both runs had the same command line, and have a case in common.
}

func newCoverage(before, after File, inOld map[results.Key]int) coverage {
	c := coverage{paths: map[string]bool{}, transports: map[results.Key]string{}, endedEarly: after.Failure != ""}
	sameCommand := slices.Equal(request(before.Config.Command), request(after.Config.Command))
	for _, run := range after.Results {
		c.paths[pathOf(run)] = true
		c.endedEarly = c.endedEarly || run.Interrupted
		if inOld[run.Key()] > 0 {
			c.sameRequest = sameCommand
		} else {
			c.transports[keyOnAnyPath(run)] = run.Transport
		}
	}
	return c
}

func keyOnAnyPath(run results.Result) results.Key {
	run.Transport = ""
	return run.Key()
}

// whyAbsent says why the new file lacks the case of an old run, and whether that is a regression.
func (c coverage) whyAbsent(run results.Result) (reason string, lost bool) {
	switch other, moved := c.transports[keyOnAnyPath(run)]; {
	case moved:
		return "in the new file it ran over " + results.Printable(other), true
	case !c.paths[pathOf(run)]:
		return "the new file has no case of " + pathOf(run), true
	case c.endedEarly:
		return "the new run ended before it", true
	case c.sameRequest:
		return "the same command no longer gives it", true
	}
	return "only in the old file", false
}

// These flags choose no case, and often differ between two runs of one benchmark.
var (
	neutralFlags    = []string{"--json", "--out_json", "--gbits", "--report_gbits", "--quiet"}
	neutralSettings = []string{"--save", "--html", "--out_json_file", "--repeat", "-p", "--port"}
)

// request returns a command's arguments, without the flags that choose no case.
func request(command []string) (words []string) {
	for i := 1; i < len(command); i++ {
		switch flag, _, hasValue := strings.Cut(command[i], "="); {
		case slices.Contains(neutralSettings, flag) && !hasValue:
			i++
		case !slices.Contains(neutralSettings, flag) && !slices.Contains(neutralFlags, flag):
			words = append(words, command[i])
		}
	}
	return words
}
