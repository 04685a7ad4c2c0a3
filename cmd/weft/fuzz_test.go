package main

import (
	"io"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/batch"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perftest"
	"github.com/weftcomm/weft/internal/testing/testtext"
)

// The text is read as the flags on a line of a batch file, and as the value of each of
// the other commands' flags that has a parser of its own.
func FuzzFlags(f *testing.F) {
	for _, seed := range []string{
		"-t tag_bw -s 16,1k:4 -D iov,contig -i 4k -O 8 -T 2 -V -R 99.9 -C -U -E poll",
		"-t ucp_am_lat --sizes 0:1M,3 -H 8 -y -m cuda,host --duration 1.5 -w 0 -n 7",
		"-t stream_bw -r recv_data --min-bandwidth 1GB/s --max-p99 2us --blocks 3 --register -q",
		"--sizes 1:9223372036854775807", "-h", "0x10", "64k", "0, 1", "5%",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if size, err := parseIBSize(text); err == nil && (size < 1 || size > perftest.MaxSize) {
			t.Fatalf("the size %q is %d", text, size)
		}
		if percent, err := parseThreshold(text); err == nil && !(percent >= 0 && percent <= math.MaxFloat64) {
			t.Fatalf("the threshold %q is %v", text, percent)
		}
		if cpus, err := parseCPUs(text); err == nil && (len(cpus) != 1+strings.Count(text, ",") || cpus[0] < 0) {
			t.Fatalf("the CPUs %q are %v", text, cpus)
		}
		defaults := defaultCaseFlags()
		flags, err := defaults.withLine(batch.Line{Label: "a", Args: strings.Fields(text)}, quietFlags())
		if err != nil || flags.test == "" {
			return
		}
		cases, err := flags.cases()
		if err != nil || len(cases) == 0 {
			t.Fatalf("%q gives no case: %v", text, err)
		}
		for _, c := range cases {
			total, pieces, err := perf.Total(c.Pieces)
			if c.Size < 0 || c.Iterations < 0 || c.Duration < 0 || c.Warmup < 0 || c.Threads < 1 ||
				c.Threads > perf.MaxClients || err != nil || pieces > 0 && total != c.Size {
				t.Fatalf("%q gives %+v", text, c)
			}
		}
	})
}

// The text is read as the command line of each command that measures, and as the doctor's
// address. Nothing is run.
func FuzzCommandLine(f *testing.F) {
	for _, seed := range []string{
		"-s 0x10 -n 020 -q 4 --threads 2 -t 64 -Q 8 -l 4 -c uc -m 1024 --rate_limit 12.5",
		"-a -b -D 8 -f 1 --report_g --mmap", "--run_inf -R -A cmp_and_swap",
		"--spawn 4 -m cuda,host -s 1M --slow-factor 1.5 --join-timeout 3s --max-p99 2us",
		"-t tag_bw -efailover -fve -c 0,1 -p 7 -- -e", "a.test", "[fe80::1%lo]:7",
	} {
		for which := range uint8(len(perftest.Programs())) {
			f.Add(which, seed)
		}
	}
	// Cobra never frees a flag that has completions, so these are declared once.
	var programs []*ibFlags
	for _, p := range perftest.Programs() {
		ib := &ibFlags{Settings: perftest.Defaults(p), cmd: &cobra.Command{}}
		ib.declare()
		programs = append(programs, ib)
	}
	f.Fuzz(func(t *testing.T, which uint8, text string) {
		args, ib := strings.Fields(text), programs[int(which)%len(programs)]
		defer func(fresh ibFlags) { *ib = fresh }(*ib)
		if ib.cmd.ParseFlags(args) == nil && ib.Resolve() == nil {
			if s := ib.Settings; s.Size < 1 || s.Size > perftest.MaxSize || s.Pairs < s.Threads || s.Threads < 1 ||
				s.TxDepth < 1 || s.PostList < 1 || s.Margin < 0 || s.Iterations <= 0 && s.Duration <= 0 {
				t.Fatalf("%q gives %+v", text, s)
			}
		}

		var m meshFlags
		m.declare(quietFlags())
		if m.set.Parse(args) == nil && m.resolve() == nil {
			if m.LatencySize < 0 || m.BandwidthSize < 1 || m.Duration <= 0 || m.Timeout <= 0 ||
				m.SlowFactor != 0 && !(m.SlowFactor > 1) {
				t.Fatalf("%q gives %+v", text, m.Settings)
			}
		}

		var p perfFlags
		p.declare(quietFlags())
		attached := attachOptional(p.set, args)
		if again := attachOptional(p.set, attached); len(attached) != len(args) || !slices.Equal(again, attached) {
			t.Fatalf("%q becomes %q, and that %q", args, attached, again)
		}
		if p.set.Parse(attached) == nil && (p.port < 0 || p.port > math.MaxUint16 || p.repeat < 1 || p.maxMemory < 0) {
			t.Fatalf("%q gives %+v", text, p)
		}

		address, err := peerAddress(text)
		testtext.Printable(t, address, err)
		if err == nil {
			if again, err := peerAddress(address); again != address {
				t.Fatalf("the address %q is %q, and that %q, %v", text, address, again, err)
			}
		}
	})
}

func quietFlags() *pflag.FlagSet {
	set := pflag.NewFlagSet("", pflag.ContinueOnError)
	set.SetOutput(io.Discard)
	return set
}
