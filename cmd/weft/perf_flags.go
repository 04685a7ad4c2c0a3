package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/internal/perf"
	"github.com/weftcomm/weft/internal/units"
)

// perfFlags is the command line of weft perf.
type perfFlags struct {
	set *pflag.FlagSet

	test              string
	size              int
	sizes             []int
	iterations        int64
	warmup            int64
	window, threads   int64
	port, blocks      int64
	cpus              []int
	duration          time.Duration
	final, json       bool
	spawn, verify     bool
	spawned, register bool
	memory            [2]string
	plain             bool
}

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

// count is a whole number with bounds. A default of 0 is not shown.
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

func (f *perfFlags) declare(set *pflag.FlagSet) {
	f.set, f.size = set, 8
	set.SortFlags = false
	set.VarP(parsed("NAME", "", &f.test, parseTest), "test", "t", "the test to run")
	set.VarP(parsed("SIZE", "8", &f.size, units.ParseSize), "size", "s", "message size, such as 8, 64k or 1MiB")
	set.Var(parsed("FROM:TO", "", &f.sizes, parseSizes), "sizes", "a sweep that doubles, such as 8:64M, or a list, such as 8,4k,1M")
	set.VarP(parsed("SEND[,RECV]", "", &f.memory, parseMemory), "memory", "m", "the kinds of memory; one name sets both (default: host)")
	set.BoolVar(&f.plain, "plain", false, "make the host's side of a GPU transfer plain slices, not pinned memory")
	set.VarP(count(&f.iterations, 1000000, 0, math.MaxInt64), "iterations", "n", "iterations for each thread; 0 runs until Ctrl+C")
	set.Var(parsed("TIME", "", &f.duration, parseDuration), "duration", "time for each size, such as 5s; with -n, whichever ends first")
	set.VarP(count(&f.warmup, 10000, 0, math.MaxInt64), "warmup", "w", "the most warm-up iterations; they also stop after 100 ms")
	set.VarP(count(&f.window, 0, 1, perf.MaxWindow), "outstanding", "O", "operations outstanding in a stream (default: the test's own)")
	set.Var(count(&f.blocks, 4096, 1, perf.MaxBlocks), "blocks", "blocks in a batch, each of -s bytes")
	set.BoolVar(&f.register, "register", false, "make a one-sided test's target a plain slice, not memory that Weft allocates")
	set.VarP(count(&f.threads, 1, 1, perf.MaxThreads), "threads", "T", "threads, each with a node and an endpoint of its own")
	set.VarP(parsed("LIST", "", &f.cpus, parseCPUs), "cpus", "c", "CPUs to run on, such as 0,1; with --spawn the server gets the second half")
	set.VarP(count(&f.port, 13337, 0, math.MaxUint16), "port", "p", "the server's port")
	set.BoolVar(&f.spawn, "spawn", false, "start the server as a second process on loopback")
	set.BoolVar(&f.verify, "verify", false, "make every payload different, and check every byte")
	set.BoolVarP(&f.final, "final", "f", false, "print ucx_perftest's final row")
	set.BoolVar(&f.json, "json", false, "print one JSON object")
	set.BoolVar(&f.spawned, "spawned", false, "be the server of --spawn")
	set.Lookup("spawned").Hidden = true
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
		m, err := perf.FindMemory(strings.TrimSpace(name))
		if err != nil {
			return kinds, err
		}
		kinds[i] = m.Name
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

// check finds the flags that contradict each other.
func (f *perfFlags) check(args []string) error {
	switch {
	case len(args) > 1:
		return fmt.Errorf("perf takes one server address, and got %d: %q", len(args), args)
	case f.spawn && len(args) == 1:
		return fmt.Errorf("--spawn starts its own server, so it takes no address, and got %q", args[0])
	case len(args) == 1 && f.test == "":
		return errors.New("a client needs a test, such as -t tag_lat")
	case f.set.Changed("size") && f.sizes != nil:
		return errors.New("-s and --sizes both give the size; use one")
	}
	return nil
}

// cases lists what a client is to run.
func (f *perfFlags) cases() ([]perf.Case, error) {
	base := perf.Case{
		Test: f.test, Window: int(f.window), Threads: int(f.threads), Verify: f.verify,
		Blocks: int(f.blocks), Register: f.register, SendMemory: f.memory[0], RecvMemory: f.memory[1], Plain: f.plain,
		Iterations: f.iterations, Duration: f.duration, Warmup: f.warmup,
	}
	// The default count suits one small size, and would take hours at 64 MiB.
	if !f.set.Changed("iterations") && (f.duration != 0 || f.sizes != nil || f.test == "") {
		base.Iterations, base.Duration = 0, cmp.Or(f.duration, perf.CaseTime)
	}
	sizes := f.sizes
	switch {
	case sizes != nil:
	case f.test == "" && !f.set.Changed("size"):
		sizes = perf.SuiteSizes()
	default:
		sizes = []int{f.size}
	}
	var cases []perf.Case
	if f.test == "" {
		var err error
		if cases, err = perf.Suite(base, sizes); err != nil {
			return nil, err
		}
	} else {
		for _, base.Size = range sizes {
			cases = append(cases, base)
		}
	}
	for _, c := range cases {
		if err := c.Check(); err != nil {
			return nil, err
		}
	}
	return cases, nil
}

// address joins -p to a host that has no port of its own.
func (f *perfFlags) address(host string) string {
	if _, _, err := net.SplitHostPort(host); err == nil {
		return host
	}
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.FormatInt(f.port, 10))
}

// splitCPUs shares -c between a client and the server that it spawns.
func (f *perfFlags) splitCPUs() (client, server []int) {
	if len(f.cpus) < 2 {
		return f.cpus, f.cpus
	}
	half := (len(f.cpus) + 1) / 2
	return f.cpus[:half], f.cpus[half:]
}
