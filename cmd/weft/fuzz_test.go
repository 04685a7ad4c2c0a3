package main

import (
	"io"
	"math"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/internal/batch"
	"github.com/weftcomm/weft/internal/perf"
	"github.com/weftcomm/weft/internal/perftest"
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
		defaults, whole := defaultCaseFlags(), pflag.NewFlagSet("", pflag.ContinueOnError)
		whole.SetOutput(io.Discard)
		flags, err := defaults.with(batch.Line{Label: "a", Args: strings.Fields(text)}, whole)
		if err != nil || flags.test == "" {
			return
		}
		cases, err := flags.cases()
		if err != nil || len(cases) == 0 {
			t.Fatalf("%q gives no case: %v", text, err)
		}
		for _, c := range cases {
			total, pieces, err := perf.Total(c.Pieces)
			if c.Size < 0 || c.Iterations < 0 || c.Duration < 0 || c.Warmup < 0 || c.Threads < 1 || c.Threads > perf.MaxThreads ||
				err != nil || pieces > 0 && total != c.Size {
				t.Fatalf("%q gives %+v", text, c)
			}
		}
	})
}
