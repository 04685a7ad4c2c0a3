package session

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/report"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/testing/testtext"
)

// A server takes only a case that fits its memory, and what it shows of that and of the
// client's result is printable.
func FuzzMessage(f *testing.F) {
	for _, c := range []perf.Case{
		{Test: "tag_lat", Size: 8, Threads: 1, Labels: []string{"\x1b[2J"}, Percentile: new(99.5)},
		{Test: "tag_bw", Size: 64, Threads: 2, Verify: true, Options: perf.Options{
			SendVector: true, Pieces: []perf.Pieces{{Size: 16, Count: 4}}, Spacing: 32,
		}},
		{Test: "ucp_am_bw", Size: 1 << 20, Threads: 1, Window: 9, Options: perf.Options{Header: 8, Wildcard: true}},
		{Test: "ucp_fadd", Size: 4, Threads: 1, Register: true, Verify: true},
		{Test: "put_batch", Size: 1 << 40, Threads: perf.MaxThreads, Blocks: perf.MaxBlocks, SendMemory: "cuda"},
		{Test: "put_batch", Size: 4096, Threads: 1, Blocks: 16, RecvMemory: "cuda", Plain: true},
	} {
		p, _ := c.Plan() // A case that is refused needs no result.
		seed, err := json.Marshal(message{Case: &c, Result: &results.Result{
			Test: p.Test, Size: p.Size, Blocks: p.Blocks, Threads: p.Threads, Window: p.Window, Rate: new(5e6),
			Region: new("\a"), Rails: []results.Rail{{Name: "\r"}}, Percentile: &results.Quantile{Percent: 99.5},
			Slices: []float64{1}, Missed: []string{"\n"}, CPUUse: &results.CPUUse{Client: 99},
		}})
		if err != nil {
			f.Fatal(err)
		}
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		var msg message
		if json.Unmarshal(text, &msg) != nil || msg.Case == nil {
			return
		}
		p, err := msg.Case.Plan()
		testtext.Printable(t, err)
		if err != nil {
			return
		}
		if p.Window < 1 || p.Window > perf.MaxWindow || p.Blocks < 1 || p.Span() < p.Size || p.Footprint() < p.Span() ||
			sys.Memory() != 0 && float64(p.Footprint())*float64(p.Threads*p.Buffers()) > float64(sys.Memory()) {
			t.Fatalf("the plan is %+v, with %d bytes for each buffer", p.Case, p.Footprint())
		}
		testtext.Printable(t, msg.Case.Unused(), p.Names())
		if msg.Result == nil {
			return
		}
		if err = checkResult(p, *msg.Result); err != nil {
			testtext.Printable(t, err)
			return
		}
		var shown strings.Builder
		unit := quantity.Gigabits
		for _, table := range []report.Report{report.NewTable(&shown, nil, unit), report.NewSuiteTable(&shown, unit)} {
			table.Add(printable(*msg.Result))
			if err := table.End(); err != nil {
				t.Fatal(err)
			}
		}
		testtext.Lines(t, shown.String())
	})
}
