package main

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// savedFiles returns flags that write both kinds of file, and a function that reads them.
func savedFiles(t *testing.T) (flags string, read func() (results.Document, string)) {
	t.Helper()
	saved, page := filepath.Join(t.TempDir(), "a.json"), filepath.Join(t.TempDir(), "a.html")
	return fmt.Sprintf(" --save %s --html %s", saved, page), func() (doc results.Document, html string) {
		t.Helper()
		text, err := os.ReadFile(saved)
		if err == nil {
			err = json.Unmarshal(text, &doc)
		}
		if err == nil {
			text, err = os.ReadFile(page)
		}
		if err != nil {
			t.Fatal(err)
		}
		return doc, string(text)
	}
}

func TestSavedResultsDescribeTheRun(t *testing.T) {
	flags, read := savedFiles(t)
	tests := file(t, "tests", "<b>pong</b> -t tag_lat -R 100 -T 2\nget -t ucp_get\nstream -t ucp_get -O 4\n")
	line := "perf --spawn --duration 60ms -b " + tests + flags
	table := output(t, line).stdout.String()
	doc, html := read()
	host, _ := os.Hostname()
	if doc.Machine.Host != host || !slices.Equal(doc.Config.Command[1:], strings.Fields(line)) || len(doc.Results) != 3 {
		t.Fatalf("%+v", doc)
	}
	for i, r := range doc.Results {
		d := r.Distribution
		if r.PingPong != (i < 2) || (r.Percentile != nil) != (i == 0) || len(d) < 2 || d[len(d)-1].Micros != *r.Latency.Max ||
			len(r.Slices) == 0 {
			t.Errorf("%+v", r)
		}
	}
	if r := doc.Results[0]; r.Percentile.Percent != 100 || r.Percentile.Micros != *r.Latency.Max {
		t.Errorf("-R 100 gave %+v, and the longest is %v", *r.Percentile, *r.Latency.Max)
	}
	if !strings.Contains(table, " p100 µs ") || !strings.Contains(table, "\n<b>pong</b>  tag_lat ") ||
		!strings.Contains(table, "\nget          ucp_get ") {
		t.Errorf("the table is\n%s", table)
	}
	if !strings.Contains(html, "&lt;b&gt;pong") {
		t.Error("the page lacks the label")
	}
}

func TestResultsAreSavedAfterAFailedCase(t *testing.T) {
	flags, read := savedFiles(t)
	server, port := startServer(t, "WEFT_TRANSPORTS=tcp perf")
	address := relay(t, port, true, func(to io.Writer, from io.Reader) { flip(to, from, 175_000) })
	start(t, "ucx_perftest -t tag_bw --sizes 8,50000 -n 9 -w 0 -V --min-rate 1G "+address+flags).wait(ucxFailed)
	server.wait(exitFailed)
	doc, html := read()
	if len(doc.Results) != 1 || doc.Results[0].Size != 8 || !strings.Contains(html, "ended early: ") ||
		!strings.Contains(doc.Failure, "verification") {
		t.Errorf("%+v", doc)
	}
}

func TestARunWithNoResultLeavesTheFile(t *testing.T) {
	path := file(t, "a.json", "the last run")
	server, _ := startServer(t, "perf --save "+path)
	_ = server.cmd.Process.Signal(syscall.SIGTERM)
	server.wait(exitInterrupted)
	if text, err := os.ReadFile(path); string(text) != "the last run" {
		t.Errorf("the file has %q, %v", text, err)
	}
}

func TestResultsAreSavedThoughNobodyReads(t *testing.T) {
	flags, read := savedFiles(t)
	reader, writer, err := os.Pipe()
	if err != nil || reader.Close() != nil {
		t.Fatal(err)
	}
	defer writer.Close()
	cmd := exec.CommandContext(t.Context(), os.Args[0], strings.Fields("perf -l -t tag_lat --sizes 8:32 -n 5"+flags)...)
	cmd.Env, cmd.Stdout = []string{asCommand + "=1", "GORACE=atexit_sleep_ms=0"}, writer
	_ = cmd.Run()
	if doc, _ := read(); len(doc.Results) != 3 || cmd.ProcessState.ExitCode() != exitFailed {
		t.Errorf("it ended with %v, and saved %+v", cmd.ProcessState, doc)
	}
}

func TestFinalRowsOfASweepHaveTheirSizes(t *testing.T) {
	text := output(t, "perf -l -t tag_lat --sizes 8:16 -n 5 -f").stdout.String()
	if !strings.Contains(text, "\n8   ") || !strings.Contains(text, "\n16   ") {
		t.Errorf("the rows are\n%s", text)
	}
}

func TestThresholds(t *testing.T) {
	output(t, "perf -l -t tag_lat -n 50 --min-bandwidth 1e-3B/s --min-rate 0.001 --max-latency 100s --max-p99 100s")
	for _, name := range []string{"perf", "ucx_perftest"} {
		flags, read := savedFiles(t)
		tests := file(t, "tests", "easy -t tag_lat\n"+
			"hard -t tag_lat --min-bandwidth 1TB/s --min-rate 9G --max-latency 0.01ns\nshort -t tag_bw -n 3\n")
		text := start(t, "WEFT_TRANSPORTS=tcp "+name+" -l -n 50 --max-p99 100s -b "+tests+flags).wait(exitMissed)
		lines := strings.Split(strings.TrimSpace(text), "\n")[1:]
		want := [][2]string{
			{"hard (tag_lat at 8 B over tcp): the bandwidth is ", "--min-bandwidth is 1 TB/s"},
			{"hard (tag_lat at 8 B over tcp): the rate is ", "--min-rate is 9 G messages/s"},
			{"hard (tag_lat at 8 B over tcp): the mean latency is ", "--max-latency is 0.01 ns"},
			{"short (tag_bw at 8 B over tcp): the p99 latency was not measured", "--max-p99 is 100 s"},
		}
		if !slices.EqualFunc(lines, want, func(line string, w [2]string) bool {
			return strings.Contains(line, w[0]) && strings.HasSuffix(line, w[1])
		}) {
			t.Errorf("%s: %s", name, text)
		}
		if doc, _ := read(); len(doc.Results) != 3 {
			t.Errorf("%s saved %+v", name, doc)
		}
	}
}

func TestShellCompletion(t *testing.T) {
	for line, want := range map[string]string{
		"perf -t t":                "\nucp_am_bw\ta stream of active messages\n",
		"ucx_perftest -m host,c":   "\nhost,cuda\t",
		"perf -t tag_bw -D iov,i":  "\niov,iov\n",
		"perf --spawn --html r":    "html\n:8\n", // It offers files with that extension.
		"perf -efailover -t t":     "\ntag_bw\t",
		"perf -b t":                ":0\n", // It offers any file.
		"perf -s 8":                ":4\n", // It offers no file.
		"ucx_perftest -l --max-la": "--max-latency\t",
	} {
		c := start(t, "__complete "+line)
		c.wait(0)
		if !strings.Contains(c.stdout.String(), want) {
			t.Errorf("%s: %q, want %q", line, &c.stdout, want)
		}
	}
}
