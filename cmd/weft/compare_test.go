package main

import (
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/cmd/weft/internal/results/compare"
)

// storeRuns writes a result file with three runs of a ping-pong.
func storeRuns(t *testing.T, path, test string, mean, p99 float64) {
	t.Helper()
	var d results.Document
	for _, noise := range []float64{0.99, 1, 1.01} {
		d.Results = append(d.Results, results.Result{
			Test: test, Transport: "shm", PingPong: true,
			Latency: results.Latency{Mean: new(mean * noise), P99: new(p99 * noise)},
		})
	}
	if err := results.WriteFile(path, d.WriteJSON); err != nil {
		t.Fatal(err)
	}
}

func TestCompareExitsWithItsVerdict(t *testing.T) {
	dir := t.TempDir() + "/"
	storeRuns(t, dir+"old", "tag_lat", 1, 2)
	storeRuns(t, dir+"slow", "tag_lat", 1.2, 2)
	storeRuns(t, dir+"other", "ucp_am_lat", 1, 2)
	both, err := results.ReadFile(dir + "old")
	both.Results = append(both.Results, results.Result{Test: "tag_bw", Transport: "tcp", Size: 8, Bandwidth: new(9.0)})
	if err = errors.Join(err, results.WriteFile(dir+"both", both.WriteJSON)); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(dir+"none", []byte(`{"format_version": 1, "results": []}`), 0o666); err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		line           string
		status         int
		stdout, stderr string
	}{
		{"@old @old", 0, "0 regressions", ""},
		{"@old @slow", 3, "+20.0%", ""},
		{"@old @slow --metric mean", 3, "not a load that came or went", ""},
		{"@slow @old", 0, "1 improvement", ""},
		{"@old @slow --threshold 30%", 0, "threshold of 30%", ""},
		{"@old @slow --threshold 10", 3, "threshold of 10%", ""},
		{"@old @slow --metric p99", 0, "99th percentile", ""},
		{"@old @slow --metric rate", 1, "no message rate in the old file", "no case that can be compared"},
		{"@old @other", 1, "only in the new file", "no case that can be compared"},
		{"@both @old", 3, "the new file has no case of the path over tcp", ""},
		{"@both @old --allow-missing", 0, "Left out", ""},
		{"@old @both --gbits", 0, "only in the new file", ""},
		{"@both @both --gbits", 0, "bandwidth in Gb/s\n", ""},
		{"@both @both --gbits --json", 0, `"unit": "MiB/s"`, ""},
		{"@old internal/results/testdata/mesh-v1.json", 1, "", "mesh-v1.json is from weft mesh and"},
		{"@old @none", 1, "", "none: it holds no results"},
		{"@gone @old", 1, "", "gone: no such file"},
		{"@old", 2, "", "two result files"},
		{"@old @slow --threshold 0.05", 2, "", "could mean 0.05% or 5%"},
		{"@old @slow --threshold -1%", 2, "", "such as 5%"},
		{"@old @slow --threshold NaN", 2, "", "such as 5%"},
		{"@old @slow --metric speed", 2, "", "one of mean, p50"},
	} {
		run := start(t, "compare "+strings.ReplaceAll(c.line, "@", dir))
		stderr := run.wait(c.status)
		if stdout := run.stdout.String(); !strings.Contains(stdout, c.stdout) || !strings.Contains(stderr, c.stderr) ||
			(stdout == "") != (c.stdout == "") || (stderr == "") != (c.stderr == "") {
			t.Errorf("%s printed\n%s%s", c.line, stdout, stderr)
		}
	}

	run := start(t, "compare --json "+dir+"old "+dir+"slow")
	run.wait(3)
	var report compare.Report
	err = json.Unmarshal(run.stdout.Bytes(), &report)
	if err != nil || report.Count(compare.Regression) != 1 || report.Changes[0].Percent != 20 {
		t.Errorf("%v in\n%s", err, &run.stdout)
	}
}

func TestCompareReadsWhatPerfWrites(t *testing.T) {
	path := t.TempDir() + "/run.json"
	run := output(t, "perf --spawn -t tag_bw --sizes 0,8 -n 100 --json")
	if err := os.WriteFile(path, run.stdout.Bytes(), 0o666); err != nil {
		t.Fatal(err)
	}
	text := output(t, "compare "+path+" "+path).stdout.String()
	if !strings.Contains(text, "2 cases at a threshold of 5%: 0 regressions") {
		t.Error(text)
	}
}

func TestCompareCompletesFilesAndMetrics(t *testing.T) {
	for line, want := range map[string]string{
		"compare a.json b": "json\n:8\n", "compare a.json b.json c": ":4\n", "compare --metric p": "p999\n",
	} {
		run := start(t, "__complete "+line)
		run.wait(0)
		if !strings.Contains(run.stdout.String(), want) {
			t.Errorf("%s completes to %q", line, &run.stdout)
		}
	}
}
