package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/batch"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
)

var errTooMany = fmt.Errorf("a run may have %d cases, and the sizes, batch files and --repeat make more", perf.MaxCases)

// expand returns the flags of each combination of one line from each batch
// file, with the first file outermost. With no file that is the command line's.
func (f *perfFlags) expand() ([]caseFlags, error) {
	if len(f.batches) > perf.MaxLabels {
		return nil, fmt.Errorf("there are %d batch files, and the most is %d", len(f.batches), perf.MaxLabels)
	}
	all := []caseFlags{f.caseFlags}
	for _, path := range f.batches {
		lines, err := batch.Read(path)
		if err != nil {
			return nil, err
		}
		if len(all)*len(lines) > perf.MaxCases {
			return nil, errTooMany
		}
		var nested []caseFlags
		for _, outer := range all {
			for _, line := range lines {
				inner, err := outer.withLine(line, f.set)
				if err != nil {
					return nil, fmt.Errorf("%s: %w", line.Place, err)
				}
				nested = append(nested, inner)
			}
		}
		all = nested
	}
	return all, nil
}

// withLine returns a copy of f with the flags of a batch line applied. If the line has a flag that
// belongs to the whole run, the error names it.
func (f *caseFlags) withLine(line batch.Line, whole *pflag.FlagSet) (caseFlags, error) {
	c, set := *f, pflag.NewFlagSet("", pflag.ContinueOnError)
	set.SetOutput(io.Discard)
	c.declare(set)
	set.BoolP("quiet", "q", false, "") // ucx_perftest accepts this on a line.
	if isFlag(whole, line.Label) {
		return c, fmt.Errorf("a line starts with its label, and this one with the flag %s", line.Label)
	}
	if err := c.parse(set, line.Args); err != nil {
		if unknown, ok := errors.AsType[*pflag.NotExistError](err); ok {
			name := "--" + unknown.GetSpecifiedName()
			if unknown.GetSpecifiedShortnames() != "" {
				name = name[1:]
			}
			if isFlag(whole, name) {
				return c, fmt.Errorf("%s is for the whole run, so it belongs on the command line", name)
			}
		} else if errors.Is(err, pflag.ErrHelp) {
			return c, errors.New("-h belongs on the command line")
		}
		return c, err
	}
	if set.NArg() > 0 {
		return c, fmt.Errorf("%q is not a flag, and a label is one word", set.Arg(0))
	}
	c.labels, c.places = append(slices.Clip(c.labels), line.Label), append(slices.Clip(c.places), line.Place)
	return c, nil
}

func isFlag(set *pflag.FlagSet, word string) bool {
	if name, long := strings.CutPrefix(word, "--"); long {
		return set.Lookup(name) != nil
	}
	return len(word) == 2 && word[0] == '-' && set.ShorthandLookup(word[1:]) != nil
}

func (f *caseFlags) place() string { return strings.Join(f.places, " with ") }

// runList is the cases that a client is to run.
type runList struct {
	cases   []perf.Case
	sweep   bool // Some flags gave several sizes.
	notes   []string
	skipped []skip
}

// skip is the cases of a batch that this side cannot run, all for the same reason.
type skip struct {
	reason, place string // The place is that of the first case.
	cases         []perf.Case
}

// runList makes and checks every case. A case from a batch file that cannot run is skipped, since one
// file serves machines with and without a GPU, and nested files pair any test with any size.
func (f *perfFlags) runList() (a runList, err error) {
	if f.test == "" && f.batches == nil && (f.ucx || !f.spawn && !f.loopback) {
		return a, errors.New("a client needs a test, such as -t tag_lat")
	}
	all, err := f.expand()
	if err != nil {
		return a, err
	}
	total := 0
	for _, flags := range all {
		if flags.test == "" && flags.places != nil {
			return a, fmt.Errorf("%s: there is no test; give -t there or on the command line", flags.place())
		}
		cases, err := flags.cases()
		if err != nil {
			return a, err
		}
		total += len(cases) * int(f.repeat)
		if total > perf.MaxCases {
			return a, errTooMany
		}
		a.sweep = a.sweep || len(cases) > 1
		for _, c := range cases {
			c.Loopback, c.SameHost = f.loopback, f.loopback || f.spawn
			if err := f.checkCase(c); err == nil {
				a.cases = append(a.cases, c)
				a.note(slices.Concat(flags.notes, c.Unused()))
			} else if c.Optional {
				a.skip(c, flags.place(), err)
			} else {
				return a, err
			}
		}
	}
	if len(a.cases) == 0 && len(a.skipped) > 0 {
		return a, fmt.Errorf("no case can run: %s: %s", a.skipped[0].place, a.skipped[0].reason)
	}
	// The whole list is repeated, and not each case in place, so that a case's runs are spread over
	// time and differ as separate runs would.
	a.cases = slices.Repeat(a.cases, int(f.repeat))
	return a, nil
}

// checkCase returns an error if this side cannot be the case's client.
func (f *perfFlags) checkCase(c perf.Case) error {
	p, err := c.Plan()
	if err != nil {
		return err
	}
	if err = f.limits().CheckMemory(p, p.Send); err == nil && c.SameHost {
		err = f.limits().CheckMemory(p, p.Recv) // This side's own server has no limits.
	}
	if err != nil {
		return err
	}
	return c.Check()
}

func (a *runList) note(notes []string) {
	for _, note := range notes {
		if !slices.Contains(a.notes, note) {
			a.notes = append(a.notes, note)
		}
	}
}

func (a *runList) skip(c perf.Case, place string, why error) {
	i := slices.IndexFunc(a.skipped, func(s skip) bool { return s.reason == why.Error() })
	if i < 0 {
		i, a.skipped = len(a.skipped), append(a.skipped, skip{reason: why.Error(), place: place})
	}
	a.skipped[i].cases = append(a.skipped[i].cases, c)
}

func (s skip) String() string {
	more := ""
	if n := len(s.cases) - 1; n > 0 {
		more = fmt.Sprintf(" and %d more", n)
	}
	return fmt.Sprintf("Skipping %s (%s)%s: %s", s.cases[0].Label(), s.place, more, s.reason)
}
