package main

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/internal/config/units"
)

// caseFlags is the flags that describe a test, which a line of a batch file may
// have too. Each line changes a copy, so no slice here is ever written in place.
type caseFlags struct {
	test            string
	size            int
	sizes           []int
	memory          [2]string
	iterations      int64
	warmup          int64
	duration        time.Duration
	window, threads int64
	blocks          int64
	verify          bool
	register, plain bool
	options         perf.Options
	percentile      *float64
	thresholds      perf.Thresholds

	sized, counted bool     // These say whether -s and -n were given.
	notes          []string // These are about flags that have no effect.
	labels         []string
	places         []string // These are the batch lines that gave the flags, as FILE:NUMBER.
}

func defaultCaseFlags() caseFlags {
	return caseFlags{size: 8, iterations: 1000000, warmup: 10000, threads: 1, blocks: 4096}
}

// declare declares the flags in set, with the values that f holds as their defaults.
func (f *caseFlags) declare(set *pflag.FlagSet) {
	set.SortFlags = false
	set.VarP(parsed("NAME", "", &f.test, parseTest), "test", "t", "the test to run")
	set.VarP(&value{"SIZE", "8", f.setSize}, "size", "s",
		"message size, such as 8, 64k or 1MiB; or the pieces of one message, such as 16,48 or 1k:16")
	set.Var(parsed("FROM:TO", "", &f.sizes, parseSizes), "sizes",
		"a sweep that doubles, such as 8:64M, or a list, such as 8,4k,1M")
	set.VarP(parsed("SEND[,RECV]", "", &f.memory, parseMemory), "memory", "m",
		"the kinds of memory; one name sets both (default: host)")
	set.BoolVar(&f.plain, "plain", f.plain, "make the host's side of a GPU transfer plain slices, not pinned memory")
	set.VarP(count(&f.iterations, f.iterations, 0, math.MaxInt64), "iterations", "n",
		"iterations for each thread; 0 runs until Ctrl+C")
	set.Var(parsed("TIME", "", &f.duration, parseDuration), "duration",
		"time for each size, such as 5s; with -n, whichever ends first")
	set.VarP(count(&f.warmup, f.warmup, 0, math.MaxInt64), "warmup", "w",
		"the most warm-up iterations; they also stop after 100 ms")
	set.VarP(count(&f.window, f.window, 0, perf.MaxWindow), "outstanding", "O",
		"operations outstanding in a stream (default: the test's own)")
	set.Var(count(&f.blocks, f.blocks, 1, perf.MaxBlocks), "blocks", "blocks in a batch, each of -s bytes")
	set.BoolVar(&f.register, "register", f.register,
		"make a one-sided test's target a plain slice, not memory that Weft allocates")
	set.VarP(withoutBlocks(count(&f.threads, f.threads, 1, perf.MaxClients)), "threads", "T",
		"threads, each with an endpoint of its own, and a node too except in the tests of clients")
	set.BoolVarP(&f.verify, "verify", "V", f.verify, "make every payload different, and check every byte")
	set.VarP(parsed("RANK", "50", &f.percentile, parsePercentile), "rank", "R", "the percentile to show")

	o := &f.options
	set.VarP(action("SEND[,RECV]", f.setLayout), "layout", "D",
		"each side's buffer: contig, or iov for the pieces of -s (default: contig)")
	set.VarP(parsed("SIZE", "", &o.Spacing, units.ParseSize), "stride", "i",
		"from the start of one piece to that of the next (default: end to end)")
	set.BoolVarP(&o.Wildcard, "wildcard", "C", o.Wildcard, "receive with a mask that matches any tag")
	set.BoolVarP(&o.ProbeFirst, "unexpected", "U", o.ProbeFirst,
		"probe for each tagged message, and only then post its receive")
	set.VarP(action("MODE", f.setWait), "wait", "E",
		"poll, for tagged waits that never sleep, or sleep, after a short spin (default: sleep)")
	set.VarP(parsed("SIZE", "", &o.Header, units.ParseSize), "header", "H", "an active message's header, beside -s")
	set.BoolVarP(&o.CopyPayload, "copy", "y", o.CopyPayload, "have a handler copy even a small payload to its buffer")
	set.VarP(action("MODE", f.setRead), "receive", "r",
		"a stream's reads: recv, a message at a time, or recv_data, all that has come (default: recv)")

	t := &f.thresholds
	set.Var(threshold("BANDWIDTH", &t.Bandwidth, &t.BandwidthUnit, quantity.ParseBandwidth), "min-bandwidth",
		"exit with 3 below this, such as 12GB/s or 100Gbit/s")
	set.Var(threshold("RATE", &t.Rate, &t.RateUnit, quantity.ParseRate), "min-rate",
		"exit with 3 below this many messages a second, such as 5M")
	set.Var(threshold("TIME", &t.Latency, &t.LatencyUnit, quantity.ParseLatency), "max-latency",
		"exit with 3 if the mean is above this, such as 2us")
	set.Var(threshold("TIME", &t.P99, &t.P99Unit, quantity.ParseLatency), "max-p99",
		"exit with 3 if the 99th percentile is above this")
	f.declareUCX(set)
}

func (f *caseFlags) setSize(s string) error {
	runs, err := parsePieces(s)
	if err != nil {
		return err
	}
	size, count, err := perf.Total(runs)
	f.size, f.options.Pieces = size, runs
	if count == 1 {
		f.options.Pieces = nil
	}
	return err
}

func (f *caseFlags) setLayout(s string) error {
	if slices.Contains(uctLayouts, s) {
		f.note("-D " + s + forUCT)
		return nil
	}
	send, recv, two := strings.Cut(s, ",")
	f.options.SendVector = send == "iov"
	if !two {
		return oneOf(send, layouts...)
	}
	f.options.RecvVector = recv == "iov"
	return cmp.Or(oneOf(send, layouts...), oneOf(recv, layouts...))
}

func (f *caseFlags) setWait(s string) error {
	f.options.Poll = s == "poll"
	if s == "sleep" {
		f.note("-E sleep is how Weft always waits, and it spins for up to 200 µs first.")
	}
	return oneOf(s, waitModes...)
}

func (f *caseFlags) setRead(s string) error {
	f.options.AsArrived = s == "recv_data"
	return oneOf(s, readModes...)
}

func (f *caseFlags) note(text string) { f.notes = append(slices.Clip(f.notes), text) }

// parse reads args into a set in which f is declared. If they give -s or --sizes, that replaces any
// size that f held.
func (f *caseFlags) parse(set *pflag.FlagSet, args []string) error {
	if err := set.Parse(attachOptional(set, args)); err != nil {
		return err
	}
	switch size, sizes := set.Changed("size"), set.Changed("sizes"); {
	case size && sizes:
		return errors.New("-s and --sizes both give the size; use one")
	case size:
		f.sized, f.sizes = true, nil
	case sizes:
		f.options.Pieces = nil
	}
	f.counted = f.counted || set.Changed("iterations")
	return nil
}

// cases returns a case for each size, or with no test the suite.
func (f *caseFlags) cases() ([]perf.Case, error) {
	base := perf.Case{
		Test: f.test, Window: int(f.window), Threads: int(f.threads), Verify: f.verify,
		Blocks: int(f.blocks), Register: f.register, SendMemory: f.memory[0], RecvMemory: f.memory[1], Plain: f.plain,
		Options: f.options, Labels: f.labels, Optional: len(f.labels) > 0,
		Iterations: f.iterations, Duration: f.duration, Warmup: f.warmup, Percentile: f.percentile, Thresholds: f.thresholds,
	}
	// The default count suits one small size, and would take hours at 64 MiB.
	if !f.counted && (f.duration != 0 || f.sizes != nil || f.test == "") {
		base.Iterations, base.Duration = 0, cmp.Or(f.duration, perf.CaseTime)
	}
	sizes := f.sizes
	switch {
	case sizes != nil:
	case f.test == "" && !f.sized:
		sizes = perf.SuiteSizes()
	default:
		sizes = []int{f.size}
	}
	if f.test == "" {
		return perf.Suite(base, sizes)
	}
	var cases []perf.Case
	for _, base.Size = range sizes {
		cases = append(cases, base)
	}
	return cases, nil
}
