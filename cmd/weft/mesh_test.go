package main

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/mesh"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/testtext"
)

// briefly makes a mesh quick, and gives a loaded machine all the time that it needs.
const briefly = " --duration 10ms -s 128k --timeout 40s"

// meshReport requires an exit status, and one JSON object in which each pair has its figures or a reason.
func (c *command) meshReport(status int) *mesh.Report {
	c.Helper()
	c.wait(status)
	r := new(mesh.Report)
	if err := json.Unmarshal(c.stdout.Bytes(), r); err != nil {
		c.Fatalf("standard output is not one JSON object: %v\n%s", err, &c.stdout)
	}
	n := len(r.Ranks)
	if r.FormatVersion != 1 || r.Config.By == mesh.ByRank && len(r.Pairs) != n*(n-1) || r.Healthy != (status == 0) {
		c.Fatalf("with status %d, the report is\n%s", status, &c.stdout)
	}
	for _, p := range r.Pairs {
		l, measured := p.Latency, p.Status == mesh.OK || p.Status == mesh.Slow
		for _, v := range []*float64{cmp.Or(p.OneWay, p.Bandwidth), l.Mean, l.P50, l.P99, l.P999, l.Max} {
			if v == nil && measured || v != nil && *v <= 0 || !measured && p.Reason == "" {
				c.Fatalf("the pair %d to %d is unsound in\n%s", p.From, p.To, &c.stdout)
			}
		}
	}
	return r
}

// finds requires one finding, and that the pairs which are not ok are those that affected selects.
func finds(t *testing.T, r *mesh.Report, kind mesh.Fault, ranks []int, affected func(mesh.Pair) bool) mesh.Finding {
	t.Helper()
	if len(r.Findings) != 1 || r.Findings[0].Kind != kind || !slices.Equal(r.Findings[0].Ranks, ranks) {
		t.Fatalf("want only a %s of %v, but: %s", kind, ranks, r.Summary())
	}
	for _, p := range r.Pairs {
		if affected(p) == (p.Status == mesh.OK) {
			t.Errorf("the pair %d to %d is %s (%s), with: %s", p.From, p.To, p.Status, p.Reason, r.Summary())
		}
	}
	t.Log(r.Summary())
	return r.Findings[0]
}

func TestMeshOfHealthyRanks(t *testing.T) {
	for _, c := range []struct {
		transport, size string
		pairs           int
	}{{"tcp", "2", 2}, {"tcp", "5 --parallel 1", 20}, {paths(t)[0], "8", 56}} {
		// A loaded machine can really slow a pair, so verdicts on speed are tested in virtual time.
		line := "WEFT_TRANSPORTS=" + c.transport + " mesh --json --slow-factor off --spawn " + c.size
		r := start(t, line+briefly).meshReport(0)
		for _, p := range r.Pairs {
			if p.Status != mesh.OK || *p.Transport != c.transport || len(r.Pairs) != c.pairs {
				t.Errorf("of %d pairs over %s, one is %+v", len(r.Pairs), c.transport, p)
			}
		}
	}
}

func TestMeshWritesItsFilesAndPlainText(t *testing.T) {
	dir := t.TempDir()
	saved, page := filepath.Join(dir, "mesh.json"), filepath.Join(dir, "mesh.html")
	text := output(t, "mesh -q --spawn 3 --slow-factor off --save "+saved+" --html "+page+briefly).stdout.String()
	testtext.Lines(t, text)
	if !strings.Contains(text, "Healthy: 6 of 6 pairs") {
		t.Errorf("the text is\n%s", text)
	}
	if html, err := os.ReadFile(page); err != nil || !strings.Contains(string(html), "Healthy: 6 of 6 pairs") {
		t.Errorf("the page (%v) is\n%s", err, html)
	}
	if text := output(t, "compare "+saved+" "+saved).stdout.String(); !strings.Contains(text, "12 cases at") {
		t.Errorf("weft compare says %q", text)
	}
}

func TestMeshThresholdsSetTheStatus(t *testing.T) {
	for _, flag := range []string{"--min-bandwidth 1000TB/s", "--max-latency 0.001ns", "--max-p99 0.001ns"} {
		r := start(t, "mesh --json --spawn 2 --slow-factor off "+flag+briefly).meshReport(exitMissed)
		if name, _, _ := strings.Cut(flag, " "); len(r.Findings) != 2 || !strings.Contains(r.Findings[0].Message, name) {
			t.Errorf("with %s: %s", flag, r.Summary())
		}
	}
	start(t, "mesh --json --spawn 2 --slow-factor off --min-bandwidth 1kB/s --max-latency 60s"+briefly).meshReport(0)
}

func TestMeshPutsAMissedFloorInItsFilesInTheUnitTyped(t *testing.T) {
	dir := t.TempDir()
	saved, page := filepath.Join(dir, "mesh.json"), filepath.Join(dir, "mesh.html")
	const line = "mesh -q --spawn 2 --slow-factor off --gbits --min-bandwidth 9000Tbit/s"
	c := start(t, line+" --save "+saved+" --html "+page+briefly)
	c.wait(exitMissed)
	object, _ := os.ReadFile(saved)
	html, _ := os.ReadFile(page)
	for _, text := range []string{c.stdout.String(), string(object), string(html)} {
		if !strings.Contains(text, " Tbit/s, and --min-bandwidth is 9000 Tbit/s") || strings.Contains(text, "MiB/s") {
			t.Errorf("a report is\n%s", text)
		}
	}
}

func TestMeshThatMeasuresNothingOfWhatWasAskedFails(t *testing.T) {
	for flags, want := range map[string]string{
		"--min-bandwidth 1%":       "No pair goes through a port",
		"--expect-transport verbs": "in place of verbs, in 2 pairs: it is not listed in WEFT_TRANSPORTS",
	} {
		r := start(t, "WEFT_TRANSPORTS=tcp mesh --json --spawn 2 --slow-factor off "+flags+briefly).meshReport(exitMissed)
		if !strings.Contains(r.Summary(), want) {
			t.Errorf("with %s: %s", flags, r.Summary())
		}
	}
}

func TestMeshRunsEachPattern(t *testing.T) {
	for _, transport := range slices.Compact([]string{paths(t)[0], "tcp"}) {
		line := "WEFT_TRANSPORTS=" + transport + " mesh --json --spawn 4 --slow-factor off" + briefly
		if r := start(t, line+" --pattern both-ways").meshReport(0); r.Config.Pattern != "both_ways" {
			t.Errorf("the pattern is %s", r.Config.Pattern)
		}
		r := start(t, line+" --pattern incast --senders 2").meshReport(0)
		totals, senders := map[int]float64{}, 0
		for _, p := range r.Pairs {
			if p.Bandwidth != nil {
				totals[p.To] += *p.Bandwidth
				senders++
			}
		}
		if len(r.Incasts) != 4 || senders != 8 {
			t.Fatalf("%d pairs are in the incasts %+v", senders, r.Incasts)
		}
		for _, in := range r.Incasts {
			if in.Senders != 2 || !near(in.Total, totals[in.To]) {
				t.Errorf("the pairs of %+v add up to %v", in, totals[in.To])
			}
		}
	}
}

func TestMeshSaysWhatIsWrongWithItsCommandLine(t *testing.T) {
	for args, want := range map[string]string{
		"":                                    "--spawn 8",
		"host":                                "host",
		"--spawn 1":                           "from 2 to 256",
		"--spawn 2 -s 0":                      "--size is 0 B",
		"--spawn 2 --latency-size 2G":         "--latency-size is 2 GiB",
		"--spawn 2 --duration 2h":             "--duration is 2h",
		"--spawn 2 --timeout 1ms":             "--timeout is 1ms",
		"--spawn 2 --slow-factor 1":           "above 1",
		"--spawn 2 --by host":                 "rank, rail, card",
		"--spawn 2 --pattern all":             "one-way, both-ways, incast",
		"--spawn 2 --senders 4":               "needs --pattern incast",
		"--spawn 2 --senders 65":              "from 2 to 64",
		"--spawn 2 --expect-transport rc":     "shm, verbs, ofi, tcp",
		"--spawn 2 --min-bandwidth 101%":      "up to 100%",
		"--spawn 2 --min-bandwidth NaN%":      "up to 100%",
		"--spawn 2 -m rocm":                   "no memory kind",
		"--spawn 2 --html /no/such/mesh.html": "--html: cannot write",
	} {
		c := start(t, "mesh "+args)
		text := c.wait(exitUsage)
		if !strings.Contains(text, want) || strings.Count(text, "weft: ") != 1 || c.stdout.Len() > 0 {
			t.Errorf("mesh %s says %q, without %q", args, text, want)
		}
	}
}

func TestMeshOnGPUMemory(t *testing.T) {
	text := start(t, "WEFT_LIBCUDA=no-such-file mesh --spawn 2 -m cuda").wait(exitFailed)
	if strings.Count(text, "no rank can take part") != 1 {
		t.Errorf("with no driver it says %q", text)
	}
	gputest.Need(t)
	for _, line := range []string{"mesh -m cuda", "WEFT_TRANSPORTS=tcp mesh -m host,cuda"} {
		r := start(t, line+" --json --spawn 3 --slow-factor off"+briefly).meshReport(0)
		noGPU := func(rank mesh.Rank) bool { return rank.GPU == nil }
		if r.Config.RecvMemory != "cuda" || slices.ContainsFunc(r.Ranks, noGPU) {
			t.Errorf("%s ran with %+v on %+v", line, r.Config, r.Ranks)
		}
	}
}
