package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/internal/config/units"
)

// value is a flag that a function parses.
type value struct {
	kind, text string
	parse      func(string) error
}

func (v *value) Type() string       { return v.kind }
func (v *value) String() string     { return v.text }
func (v *value) Set(s string) error { return v.parse(s) }

func parsed[T any](kind, text string, into *T, parse func(string) (T, error)) *value {
	return &value{kind, text, func(s string) (err error) {
		*into, err = parse(s)
		return err
	}}
}

// threshold returns a flag for a floor or a ceiling, which keeps the unit that it was typed in.
func threshold(kind string, into *float64, unit *quantity.Typed, parse func(string) (float64, error)) *value {
	return action(kind, func(s string) (err error) {
		*into, *unit, err = quantity.ParseTyped(s, parse)
		return err
	})
}

// action returns a flag whose function does more than store its value.
func action(kind string, parse func(string) error) *value { return &value{kind, "", parse} }

// count returns a flag for a whole number with bounds. The help does not show a default of 0.
func count(into *int64, fallback, least, most int64) *value {
	*into = fallback
	return parsed("N", strconv.FormatInt(fallback, 10), into, func(s string) (int64, error) {
		n, err := strconv.ParseInt(s, 10, 64)
		if err == nil && n >= least && n <= most {
			return n, nil
		}
		if most == math.MaxInt64 {
			return 0, fmt.Errorf("it must be a whole number, %d or more", least)
		}
		return 0, fmt.Errorf("it must be a whole number from %d to %d", least, most)
	})
}

// declareMaxMemory declares --max-memory, which the servers of weft perf and of the ib_ programs
// share.
func declareMaxMemory(set *pflag.FlagSet, into *int) {
	*into = 4 << 30
	set.Var(parsed("SIZE", "4GiB", into, units.ParseSize), "max-memory",
		"the most that a client can make the server allocate")
}

func parseTest(s string) (string, error) {
	t, err := perf.FindTest(s)
	return t.Name, err
}

func parseMemory(s string) (kinds [2]string, err error) {
	send, recv, two := strings.Cut(s, ",")
	if !two {
		recv = send
	}
	for i, name := range [...]string{send, recv} {
		// A case with another vendor's memory is well formed, and fails when it is checked.
		kinds[i] = strings.TrimSpace(name)
		if slices.Contains(foreignMemory, kinds[i]) {
			continue
		}
		if _, err := perf.FindMemory(kinds[i]); err != nil {
			return kinds, err
		}
	}
	return kinds, nil
}

func parseSizes(s string) ([]int, error) {
	var sizes []int
	for part := range strings.SplitSeq(s, ",") {
		first, last, isRange := strings.Cut(part, ":")
		if !isRange {
			last = first
		}
		from, err := units.ParseSize(first)
		if err != nil {
			return nil, err
		}
		to, err := units.ParseSize(last)
		if err != nil {
			return nil, err
		}
		if from > to {
			return nil, fmt.Errorf("the sweep starts at %s, above its end at %s", first, last)
		}
		sizes = append(sizes, perf.Sweep(from, to)...)
	}
	return sizes, nil
}

// parseDuration takes a bare number as seconds.
func parseDuration(s string) (time.Duration, error) {
	d, err := time.ParseDuration(s)
	if err != nil {
		d, err = time.ParseDuration(s + "s")
	}
	if err != nil || d <= 0 {
		return 0, errors.New("it must be a time above zero, such as 500ms or 5s")
	}
	return d, nil
}

func parseCPUs(s string) ([]int, error) {
	var cpus []int
	for part := range strings.SplitSeq(s, ",") {
		cpu, err := strconv.Atoi(strings.TrimSpace(part))
		if err != nil || cpu < 0 {
			return nil, errors.New("it must be CPU numbers with commas between, such as 0,1")
		}
		cpus = append(cpus, cpu)
	}
	return cpus, nil
}

// oneOf returns an error if s is none of the choices.
func oneOf(s string, choices ...string) error {
	if !slices.Contains(choices, s) {
		return fmt.Errorf("it must be one of %s", strings.Join(choices, ", "))
	}
	return nil
}

// parsePieces reads the sizes of the pieces of one message, as SIZE or SIZE:COUNT.
func parsePieces(s string) (runs []perf.Pieces, err error) {
	for part := range strings.SplitSeq(s, ",") {
		size, count, repeated := strings.Cut(part, ":")
		if len(runs) > 0 && len(size) == 3 && size[0] == '0' {
			return nil, errors.New("a comma divides the pieces of a message, so a size takes no separator of thousands")
		}
		run := perf.Pieces{Count: 1}
		run.Size, err = units.ParseSize(size)
		if err != nil {
			return nil, err
		}
		if repeated {
			run.Count, err = strconv.Atoi(strings.TrimSpace(count))
			if err != nil {
				return nil, fmt.Errorf("%q is not a number of pieces; --sizes makes a sweep", count)
			}
		}
		runs = append(runs, run)
	}
	return runs, nil
}

func parsePercentile(s string) (*float64, error) {
	rank, err := strconv.ParseFloat(s, 64)
	if err == nil && rank >= 0 && rank <= 100 {
		return &rank, nil
	}
	return nil, errors.New("it must be a number from 0 to 100")
}
