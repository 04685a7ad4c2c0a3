package main

import (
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
	if n := len(r.Ranks); r.FormatVersion != 1 || len(r.Pairs) != n*(n-1) || r.Healthy != (status == 0) {
		c.Fatalf("with status %d, the report is\n%s", status, &c.stdout)
	}
	for _, p := range r.Pairs {
		l, measured := p.Latency, p.Status == mesh.OK || p.Status == mesh.Slow
		for _, v := range []*float64{p.Bandwidth, l.Mean, l.P50, l.P99, l.P999, l.Max} {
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
		r := start(t, "WEFT_TRANSPORTS="+c.transport+" mesh --json --spawn "+c.size+briefly).meshReport(0)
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
