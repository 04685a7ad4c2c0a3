package main

import (
	"encoding/csv"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// file writes a file in a directory of the test's, and returns its path.
func file(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

var (
	decimal = regexp.MustCompile(` *\d+\.\d+`)
	rates   = regexp.MustCompile(`(?m)([ ,]+\d+){1,2}$`)
)

// shape hides what was measured. Each line keeps its length, unless it is CSV.
func shape(text string) string {
	blot := func(s string) string { return strings.Repeat("_", len(s)) }
	lines := strings.SplitAfter(text, "\n")
	for i, line := range lines {
		if strings.Contains(line, ",") {
			lines[i] = rates.ReplaceAllString(decimal.ReplaceAllString(line, "_"), ",rates")
		} else if !strings.HasPrefix(line, "|") && decimal.MatchString(line) {
			lines[i] = rates.ReplaceAllStringFunc(decimal.ReplaceAllStringFunc(line, blot), blot)
		}
	}
	return strings.Join(lines, "")
}

const (
	rule = "+--------------+--------------+----------+---------+---------+" +
		"----------+----------+-----------+-----------+\n"
	header = "" +
		"+--------------+--------------+------------------------------+---------------------+-----------------------+\n" +
		"|              |              |       %s (usec)        |   bandwidth (MB/s)  |  message rate (msg/s) |\n" + rule +
		"|    %s     | # iterations | %s%%ile | average | overall |  average |  overall |  average  |  overall  |\n" + rule
)

// The two sides get the same flags, as from a script.
func TestUCXLayouts(t *testing.T) {
	tests := file(t, "tests", "lat -t tag_lat\na_label_over_a_column -t tag_bw\n")
	sizes := file(t, "sizes", "8 -s 8\n1k -s 1k -n 70\n")
	figures, wide := strings.Repeat("_", 78)+"\n", "+"+strings.Repeat("-", 106)+"+\n"
	banner := func(lines ...string) string {
		text := wide
		for _, line := range lines {
			text += fmt.Sprintf("| %-104s |\n", line)
		}
		return text
	}
	am := banner("API:          protocol layer", "Test:         am latency", "Data layout:  (automatic)",
		"Send memory:  host", "Recv memory:  host", "Message size: 24", "Window size:  1", "AM header size: 16")
	final := "Final:                    50" + figures
	const csvColumns = "iterations,__percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr\n"
	for _, c := range []struct{ flags, client, server string }{
		{"-t ucp_am_lat -s 8:3 -H 16", fmt.Sprintf(header, " latency", "Stage", "50.0") + final, am + wide},
		{"-t ucp_am_lat -s 8,16 -H 16 -v -R 99.5", csvColumns + "  50,_,_,_,_,_,rates\n", am},
		{"-b " + tests + " -R 5", fmt.Sprintf(header, "overhead", "Stage", " 5.0") +
			"+lat" + rule[4:] + final + "+a_label_over_a_column" + rule[22:] + final, wide},
		{"-f -b " + tests + " -b " + sizes, fmt.Sprintf(header, "overhead", " Test", "50.0") +
			"lat/8                          50" + figures + "lat/1k                          70" + figures +
			"a_label_over_a_column/8                          50" + figures +
			"a_label_over_a_column/1k                          70" + figures, wide},
		{"-v -b " + tests + " -T 2", "tests," + csvColumns +
			"lat,  50,_,_,rates\na_label_over_a_column,  50,_,_,rates\n", ""},
	} {
		line := "ucx_perftest -n 50 -w 1 " + c.flags
		server, port := startServer(t, line)
		if got := shape(output(t, line+" 127.0.0.1 -p "+port).stdout.String()); got != c.client {
			t.Errorf("%s: the client printed\n%s, not\n%s", c.flags, got, c.client)
		}
		server.wait(0)
		lines := strings.SplitAfterN(server.stdout.String(), "\n", 3)
		if lines[0] != "Waiting for connection...\n" ||
			!strings.HasPrefix(lines[1], "Accepted connection from 127.0.0.1:") || lines[2] != c.server {
			t.Errorf("%s: the server printed\n%s, not\n%s", c.flags, &server.stdout, c.server)
		}
	}
	got := output(t, "ucx_perftest -l -t ucp_am_lat -s 24 -H 16 -n 5").stdout.String()
	if !strings.HasPrefix(got, am+"+--------------+") {
		t.Errorf("in loopback it printed\n%s", got)
	}
	got = output(t, "WEFT_TRANSPORTS=tcp ucx_perftest --spawn -t ucp_get -n 1234 -w 1 -N -X").stdout.String()
	if !strings.Contains(got, " latency (usec)") || !strings.Contains(got, "\nFinal:                 1,234 ") ||
		!strings.HasSuffix(got, "  tcp, served\n") {
		t.Errorf("with -N and -X it printed\n%s", got)
	}
}

// A row's "average" columns cover the time since the row before, and its "overall" ones the run.
func TestUCXPrintsARowEachSecond(t *testing.T) {
	flags, read := savedFiles(t)
	text := output(t, "ucx_perftest --spawn -t tag_lat -s 1k --duration 1500ms -v"+flags).stdout.String()
	rows, err := csv.NewReader(strings.NewReader(text)).ReadAll()
	if err != nil || len(rows) != 3 || !strings.HasPrefix(rows[1][0], "[thread 0]") {
		t.Fatalf("%v in\n%s", err, text)
	}
	var first, last [8]float64
	for i := range first {
		first[i], _ = strconv.ParseFloat(strings.TrimSpace(strings.TrimPrefix(rows[1][i], "[thread 0]")), 64)
		last[i], _ = strconv.ParseFloat(strings.TrimSpace(rows[2][i]), 64)
	}
	seconds := func(row [8]float64) float64 { return 2 * row[0] / row[7] }
	recent := 2 * (last[0] - first[0]) / (seconds(last) - seconds(first))
	if seconds(first) < 0.99 || first[1] <= 0 || first[6] != first[7] || math.Abs(first[5]*1024-first[7]) > 10 ||
		math.Abs(last[6]/recent-1) > 0.02 || last[6] == last[7] {
		t.Errorf("the rows are\n%s", text)
	}
	doc, _ := read()
	parts, sum := doc.Results[0].Slices, 0.0
	for _, rate := range parts {
		sum += rate
	}
	if mean := sum / float64(len(parts)); len(parts) < 2 || math.Abs(mean/last[7]-1) > 0.4 {
		t.Errorf("the slices of a run at %.0f messages/s are %.0f", last[7], parts)
	}
}

func TestUCXExitStatuses(t *testing.T) {
	bad := file(t, "bad", "good -t tag_lat\nbad -t nope\n")
	for flags, want := range map[string]struct {
		status int
		text   string
	}{
		"-h":                             {0, ""},
		"-t nope":                        {ucxUsage, "unknown test"},
		"-S":                             {ucxUsage, "'S'"},
		"-l -t tag_lat -R 101":           {ucxUsage, "from 0 to 100"},
		"-l -t tag_lat localhost":        {ucxUsage, "takes no address"},
		"-l -t tag_lat -e peer":          {ucxUsage, "takes no address"},
		"-l -t tag_lat -Cemaybe":         {ucxUsage, "one of none, peer, failover"},
		"-l -t tag_lat -T 32:2":          {ucxUsage, "run by a GPU's kernel"},
		"-l -t tag_lat -a cuda":          {ucxUsage, `"-a, --accelerator" flag: no test`},
		"-l -t tag_lat -g 127.0.0.1":     {ucxUsage, "no daemon"},
		"--daemon-remote 127.0.0.1":      {ucxUsage, "no daemon"},
		"-K mlx5_0:1":                    {ucxUsage, "no setup by MADs"},
		"-P 1":                           {ucxUsage, "no setup by MPI"},
		"-l -t put_bw -d lo -x tcp":      {ucxUsage, "the nearest is -t ucp_put_bw"},
		"-l":                             {ucxFailed, "needs a test"},
		"-l -t ucp_fadd -s 16":           {ucxFailed, "needs 4 or 8"},
		"-l -t ucp_fadd -s 16 -q":        {ucxFailed, ""},
		"-l -t tag_lat -m rocm":          {ucxFailed, `no memory kind "rocm"`},
		"-l -t tag_lat -c 5000":          {ucxFailed, "CPU"},
		"-l -b " + bad:                   {ucxFailed, bad + ":2: "},
		"-p 0 -b " + bad:                 {ucxFailed, bad + ":2: "},
		"-l -t tag_lat -b " + bad + ".x": {ucxFailed, "no such file"},
	} {
		c := start(t, "ucx_perftest "+flags)
		text := c.wait(want.status)
		if !strings.Contains(text, want.text) || (text == "") != (want.text == "") ||
			(c.stdout.Len() > 0) != (want.status == 0) {
			t.Errorf("%s: %q, want %q; and it printed %q", flags, text, want.text, &c.stdout)
		}
	}
}

func TestUCXServerEndsWithAClientThatCanRunNothing(t *testing.T) {
	const line = "ucx_perftest -t ucp_fadd -s 16"
	server, port := startServer(t, line)
	for _, side := range []*command{start(t, line+" 127.0.0.1 -p "+port), server} {
		if text := side.wait(ucxFailed); !strings.Contains(text, "needs 4 or 8") {
			t.Error(text)
		}
	}
}

func TestUCXServerNeedsNoTestForItsBatch(t *testing.T) {
	sizes := file(t, "sizes", "small -s 8 -q\nlarge -s 64\n")
	server, port := startServer(t, "ucx_perftest -b "+sizes)
	text := output(t, "ucx_perftest 127.0.0.1 -t tag_lat -n 5 -f -p "+port+" -b "+sizes).stdout.String()
	server.wait(0)
	if !strings.Contains(text, "\nsmall ") || !strings.Contains(text, "\nlarge ") {
		t.Errorf("the rows are\n%s", text)
	}
	notes := start(t, "perf -l -t tag_bw -O 64 --register -n 5").wait(0)
	if !strings.Contains(notes, "-O has no effect") || !strings.Contains(notes, "--register has no") {
		t.Errorf("the notes are %q", notes)
	}
}

func TestFlagThatChangesNothingIsTakenOrExplained(t *testing.T) {
	output(t, "ucx_perftest -l -t ucp_put_bw -n 5 -P 0 -O 0 -M multi -IoBz -e -efailover -Ienone -r recv -D contig,contig")

	flags := []string{
		"-d -efoo", "-x rc", "-W 5", "-A signal", "-L warp", "-F 2", "-Y random:7", "-D zcopy", "-E poll", "-C", "-U",
		"-H 8", "-y", "-r recv_data", "-i 64",
	}
	line := "perf -l -t ucp_put_bw -n 5 --json " + strings.Join(flags, " ")
	c := start(t, line)
	notes := "\n" + c.wait(0)
	for _, flag := range flags {
		if !regexp.MustCompile(`\n` + flag[:2] + `( \w+)? has no effect`).MatchString(notes) {
			t.Errorf("nothing is said of %s in%s", flag, notes)
		}
	}
	if r := c.results(); fmt.Sprint(r[0].Options) != "[loopback]" {
		t.Errorf("the result claims %q", r[0].Options)
	}
	output(t, line+" -q")
}

func TestRunsUnderTheNameUCXPerftest(t *testing.T) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	duplicate := func(from, to string) error {
		program, err := os.ReadFile(from)
		if err != nil {
			return err
		}
		return os.WriteFile(to, program, 0o700)
	}
	for _, create := range []func(string, string) error{os.Symlink, duplicate} {
		path := filepath.Join(t.TempDir(), "ucx_perftest")
		if err := create(self, path); err != nil {
			t.Fatal(err)
		}
		cmd := exec.CommandContext(t.Context(), path, "--spawn", "-ttag_lat", "-n7")
		cmd.Env = []string{asCommand + "=1", "GORACE=atexit_sleep_ms=0"}
		text, err := cmd.CombinedOutput()
		if err != nil || !strings.Contains(string(text), "\nFinal:                     7 ") {
			t.Errorf("%v: %s", err, text)
		}
	}
}
