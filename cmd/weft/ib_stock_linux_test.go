package main

import (
	"encoding/json"
	"math"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	figure = regexp.MustCompile(`0x[0-9a-f]+|[0-9]+\.[0-9]+`)
	blanks = regexp.MustCompile(` +`)
	gaps   = regexp.MustCompile(`(?m)^(\d+), [0-9.e+]+$`)
	timed  = regexp.MustCompile(`(?m)^( \d+) +\d+ `)

	// Soft-RoCE sends packets again when the emulator is slow, so its counters may rise.
	expectedNote = regexp.MustCompile(`.*(Anyone who can reach|During the run, rxe0:1).*\n`)
)

// layout is an end's output from its banner on, without what differs between runs.
func layout(e *ibEnd) string {
	text := e.out.String()
	text = text[max(0, strings.Index(text, strings.Repeat(" ", 20))):]
	if slices.Contains(e.cmd.Args, "-D") {
		text = timed.ReplaceAllString(text, "$1 N ")
	}
	// perftest sends nothing inline on a device that it does not know.
	const differing = `Max inline data|Waiting for client rdma_cm|Please run|The client has connected|which chose`
	text = regexp.MustCompile(`(?m)^ (`+differing+`).*\n`).ReplaceAllString(text, "")
	text = figure.ReplaceAllStringFunc(gaps.ReplaceAllString(text, "$1, N"), func(s string) string {
		_, decimals, _ := strings.Cut(s, ".")
		return "N" + strings.Repeat("d", len(decimals))
	})
	return strings.NewReplacer(" \t", "\t", " \n", "\n").Replace(blanks.ReplaceAllString(text, " "))
}

// lostItsClock reports whether perftest has failed to time the emulated processor. It then prints 0 or inf.
func lostItsClock(e *ibEnd) bool { return strings.Contains(e.err.String(), "Correlation coefficient") }

// Each line runs with Weft as the client and as the server. So each role is seen from both programs.
func TestPerftestCanBeEitherEnd(t *testing.T) {
	inVM(t)
	lines := `ib_write_bw -n 200 -s 4096
ib_read_bw -n 200 -s 4096 -o 4
ib_send_bw -n 2000 -s 512 -r 64
ib_atomic_bw -n 300
ib_write_lat -n 300
ib_read_lat -n 50 -H
ib_send_lat -n 600 -s 100
ib_atomic_lat -n 20 -U -A CMP_AND_SWAP
ib_write_bw -a -n 5
ib_read_bw -a -n 5 -b
ib_send_bw -a -n 5 -b
ib_send_bw -a -n 20 -c UD
ib_write_lat -a -n 5
ib_read_lat -a -n 5
ib_send_lat -a -n 20 -c UD -m 1024
ib_write_bw -b -q 3 -n 200 -s 64 -l 10 -I 64 --report_gbits
ib_read_bw -q 2 -n 100 -s 1K -t 16 -Q 4 -N -e
ib_atomic_bw -b -q 2 -n 100 -A CMP_AND_SWAP
ib_send_bw -q 4 -n 100 -s 256 --use-srq
ib_send_bw -b -q 2 -n 100 -s 1000 -c UD
ib_send_bw -n 100 -s 8K -c UC -e
ib_send_bw -n 1500 -s 8 -c UD
ib_send_lat -n 600 -c UC
ib_write_bw -n 100 -s 8K -c UC -x 1 -S 1 --tclass 32 -u 16 --disable_pcie_relaxed
ib_write_bw -D 3 -f 1 -s 4096 --cpu_util
ib_read_bw -D 1 -b -s 4096
ib_send_bw -D 3 -f 1 -s 1024
ib_send_bw -D 3 -f 1 -s 1024 -b
ib_write_lat -D 3 -f 1
ib_send_lat -D 3 -f 1 --cpu_util
ib_atomic_lat -D 1
ib_send_lat -n 50 -e --output=latency
ib_write_bw -n 50 --output=message_rate
ib_write_bw -R -q 2 -b -n 50
ib_read_bw -R -n 50
ib_send_bw -R -n 100 -s 256 -c UD -q 2
ib_send_bw -R -n 100 -s 256 -b
ib_atomic_lat -R -n 50
ib_write_lat -R -n 50
ib_send_lat -R -n 50 -c UD
ib_read_bw -R -T 96 -n 20 -s 16K --perform_warm_up --retry_count 5 -W hw_counters/link_downed
ib_read_bw -z -n 50 -s 64 -q 2 -b --report-both --mr_per_qp --use_old_post_send --force-link=Ethernet
ib_atomic_bw -n 50 --reversed --pkey_index 0
ib_send_lat -n 20 --ipv6 --latency_gap 10
`
	help := startEnd(t, stock, "ib_write_bw --help")
	help.ends(1)
	if strings.Contains(help.out.String(), "write_with_imm") {
		lines += `ib_write_bw --write_with_imm -n 600 -s 64 -q 2
ib_write_bw --write_with_imm -a -n 5 -b
ib_write_bw --write_with_imm -D 1 -s 4096
ib_write_lat --write_with_imm -a -n 5
`
	}
	if strings.Contains(help.out.String(), "numa_node") {
		lines += "ib_send_bw -n 50 -s 64 --reversed --send_with_imm --numa_node 0 --disable_dynamic_polling"
	}
	for line := range strings.Lines(lines) {
		line = strings.TrimSpace(line)
		t.Run(line, func(t *testing.T) {
			theirServer, ourClient := runPair(t, stock, ours, line)
			ourServer, theirClient := runPair(t, ours, stock, line)
			for _, role := range [...][2]*ibEnd{{ourClient, theirClient}, {ourServer, theirServer}} {
				got, want := strings.Split(layout(role[0]), "\n"), strings.Split(layout(role[1]), "\n")
				sameVersion := os.Getenv("WEFT_TEST_PERFTEST") == "" // Other versions have other banners.
				for i := 0; i < max(len(got), len(want)) && sameVersion; i++ {
					if i >= min(len(got), len(want)) {
						t.Fatalf("there are %d lines, and perftest has %d", len(got), len(want))
					} else if got[i] != want[i] && (!lostItsClock(role[1]) || !strings.Contains(want[i], "inf")) {
						t.Fatalf("a line is laid out as %q, and perftest's as %q", got[i], want[i])
					}
				}
				if text := expectedNote.ReplaceAllString(role[0].err.String(), ""); text != "" {
					t.Errorf("Weft said %s", text)
				}
			}
			// Where one end's figures are sent to the other, both print the same.
			has := func(s string) bool { return strings.Contains(line, s) }
			if has("_bw") && !has("--output") && (!has("send") && !has("imm") || has(" -b") && !has(" -D")) {
				sameLastRow(t, ourClient, theirServer)
				sameLastRow(t, theirClient, ourServer)
			}
		})
	}
}

func sameLastRow(t *testing.T, client, server *ibEnd) {
	t.Helper()
	a, b := client.rows(), server.rows()
	if slices.Contains(client.cmd.Args, "--report-both") { // Each end's own row is the other's remote one.
		b[1], b[2] = b[2], b[1]
	}
	if lostItsClock(client) || lostItsClock(server) {
		return
	}
	for _, column := range [...]int{0, 3, 4} {
		x, y := a[len(a)-1][column], b[len(b)-1][column]
		rounding := [...]float64{3: 0.011, 4: 1.1e-6}[column]
		if math.Abs(x-y) > x/1000+rounding || column == 4 && x == 0 {
			t.Errorf("in column %d the client has %v and the server %v", column, x, y)
		}
	}
}

func TestPerftestJSONHasItsKeys(t *testing.T) {
	inVM(t)
	key := regexp.MustCompile(`(?m)^([\w.]+) ?:`)
	for _, line := range []string{
		"ib_write_bw -n 20 -l 2", "ib_send_lat -n 20", "ib_read_lat -D 1 --cpu_util", "ib_atomic_bw -D 1 --cpu_util -b",
		"ib_send_bw -n 20 --output=message_rate", "ib_read_lat -D 1 --output=latency",
	} {
		_, theirs := runPair(t, ours, stock, line+" --out_json")
		_, client := runPair(t, stock, ours, line+" --out_json")
		var got struct {
			Info    map[string]json.RawMessage `json:"test_info"`
			Results map[string]float64
		}
		if err := json.Unmarshal(client.file("perftest_out.json"), &got); err != nil {
			t.Fatal(err)
		}
		info, results, _ := strings.Cut(string(theirs.file("perftest_out.json")), "results: {")
		for _, k := range key.FindAllStringSubmatch(info, -1)[1:] {
			value := strings.Trim(string(got.Info[k[1]]), `"`)
			if !regexp.MustCompile(k[0]+` "?`+value+`"?,`).MatchString(info) && k[1] != "Max_inline_data" {
				t.Errorf("%s: %s is %q, and perftest has\n%s", line, k[1], value, info)
			}
		}
		keys := key.FindAllStringSubmatch(results, -1)
		for _, k := range keys {
			if _, ok := got.Results[k[1]]; !ok || len(keys) != len(got.Results) {
				t.Errorf("%s: the results are %v, and perftest has %s", line, got.Results, results)
			}
		}
		if len(keys) == 0 {
			t.Errorf("%s: perftest wrote no results", line)
		}
	}
}
