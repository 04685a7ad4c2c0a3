package main

import (
	"encoding/csv"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/internal/testing/gputest"
)

func TestBatchFilesNestAndEachLineStartsAfresh(t *testing.T) {
	outer := file(t, "outer", "\ufeffsmall\t-s 8:2 -n 3\r\n\r\n# none\r\nswept --sizes 1k,2k -V\r\n")
	inner := file(t, "inner", "wild -t tag_bw -C -D iov\nfixed -t tag_lat -s 5\n")
	var got []string
	line := fmt.Sprintf("perf -l --json -s 99 -n 4 -w 1 --repeat 2 -b %s -b %s", outer, inner)
	for _, r := range output(t, line).results() {
		options := r.Options[:len(r.Options)-1]
		got = append(got, fmt.Sprint(r.Label, " ", r.Test, " ", r.Size, r.Iterations, r.Verified, options))
	}
	want := slices.Repeat([]string{
		"small/wild tag_bw 16 3 false [send iov pieces 8:2 wildcard]", "small/fixed tag_lat 5 3 false []",
		"swept/wild tag_bw 1024 4 true [send iov wildcard]", "swept/wild tag_bw 2048 4 true [send iov wildcard]",
		"swept/fixed tag_lat 5 4 true []",
	}, 2)
	if !slices.Equal(got, want) {
		t.Errorf("the cases were\n%s", strings.Join(got, "\n"))
	}
}

func TestBadLineIsNamedBeforeAnythingRuns(t *testing.T) {
	for line, want := range map[string]string{
		"x -t tag_late":          `unknown test "tag_late"`,
		"x -t am_bw -D bcopy":    "the nearest is -t ucp_am_bw",
		"x -t tag_bw -s":         "needs an argument",
		"x -t tag_bw -s 8q":      `"8q" is not a size`,
		"x -t tag_bw -Z":         "'Z'",
		"x -t tag_bw -Cp 5":      "-p is for the whole run",
		"x -t tag_bw --html y":   "--html is for the whole run",
		"x -h":                   "belongs on the command line",
		"x y -t tag_bw":          `"y" is not a flag, and a label is one word`,
		"-U -t tag_bw":           "starts with its label",
		"x -s 8":                 "there is no test",
		"x -s 8 --sizes 8:16":    "-s and --sizes",
		"x -t tag_bw -m cuba":    `no memory kind "cuba"`,
		"\x1b[31mx -t tag_bw -s": "U+001B",
	} {
		path := file(t, "tests", "good -t tag_lat -n 1\n\n"+line+"\n")
		c := start(t, "perf -l -b "+path)
		text := c.wait(exitUsage)
		if !strings.HasPrefix(text, "weft: "+path+":3: ") || !strings.Contains(text, want) || c.stdout.Len() > 0 {
			t.Errorf("%q: %q, want %q", line, text, want)
		}
	}
	many := " -b " + file(t, "many", strings.Repeat("x\n", 101))
	for flags, want := range map[string]string{
		many + many: "may have 10000 cases", many + " --repeat 100": "may have 10000 cases",
		strings.Repeat(many, perf.MaxLabels+1): "the most is 32",
	} {
		if text := start(t, "perf -l -t tag_lat"+flags).wait(exitUsage); !strings.Contains(text, want) {
			t.Errorf("%q, want %q", text, want)
		}
	}
}

func TestBatchGoesOnPastWhatCannotRun(t *testing.T) {
	const noDriver = "WEFT_LIBCUDA=no-such-file "
	tests := file(t, "tests", "gpu -t tag_bw -m cuda\nhost -t tag_bw\nwide -t ucp_add -s 16\n"+
		"managed -t tag_bw -m cuda-managed\nlast -t ucp_add\n")
	ran := func(c *command, notes ...string) {
		t.Helper()
		text := c.wait(0)
		for _, want := range notes {
			if !strings.Contains(text, want) {
				t.Errorf("%q is not in %q", want, text)
			}
		}
		if r := c.results(); len(r) != 2 || r[0].Label != "host" || r[1].Label != "last" {
			t.Errorf("the results are %+v", r)
		}
	}
	line := "perf --json -n 3 -b " + tests
	ran(start(t, noDriver+line+" -l"), "Skipping gpu ("+tests+":1) and 1 more: ",
		"Skipping wide ("+tests+":3): the size is 16")
	text := start(t, noDriver+line+" -l --min-rate 1e-9").wait(exitMissed)
	if !strings.Contains(text, "managed (tag_bw at 8 B): the rate was not measured") {
		t.Errorf("with a threshold: %s", text)
	}
	text = start(t, noDriver+"perf -l -t tag_lat -b "+file(t, "none", "gpu -m cuda")).wait(exitUsage)
	if !strings.Contains(text, "no case can run") {
		t.Error(text)
	}

	gputest.Need(t)
	server, port := startServer(t, noDriver+"perf --json")
	ran(start(t, line+" 127.0.0.1 -p "+port), "Skipping gpu: the server cannot run it: ", "Skipping managed: ")
	ran(server)
}

func TestLabelsStayTextInCSV(t *testing.T) {
	labels := []string{"=1+1", "+x", "-1", "@sum", `a,"b"`, "größe"}
	path := file(t, "=a,b", strings.Join(labels, "\n"))
	text := output(t, "perf -l -t tag_lat -n 2 --sizes 8,16 -v -N -b "+path).stdout.String()
	rows, err := csv.NewReader(strings.NewReader(text)).ReadAll()
	if err != nil || len(rows) != 1+2*len(labels) {
		t.Fatalf("%v in\n%s", err, text)
	}
	for i, want := range []string{"'=a,b size", "'=1+1 16", "'+x 16", "'-1 16", "'@sum 16", `a,"b" 16`, "größe 16"} {
		if got := strings.Join(rows[2*i][:2], " "); got != want {
			t.Errorf("%q, want %q", got, want)
		}
	}
}
