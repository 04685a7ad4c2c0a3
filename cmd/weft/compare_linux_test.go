package main

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestPerftestFilesCompareWithStocks(t *testing.T) {
	inVM(t)
	for _, line := range []string{
		"ib_write_bw -n 50 -s 4096 --report_gbits", "ib_send_bw -n 200 -s 512 -b -q 2 -l 2", "ib_send_lat -n 50 -c UD",
	} {
		server, client := runPair(t, stock, stock, line+" --out_json")
		ourServer, ourClient := runPair(t, ours, ours, line+" --out_json")
		for theirs, our := range map[*ibEnd]*ibEnd{server: ourServer, client: ourClient} {
			if lostItsClock(server) || lostItsClock(client) {
				continue
			}
			const name = "/perftest_out.json"
			text := output(t, "compare --threshold 1e9% "+theirs.cmd.Dir+name+" "+our.cmd.Dir+name).stdout.String()
			if !strings.Contains(text, "1 case at") {
				t.Errorf("%s:\n%s", line, text)
			}
		}
	}
}

// The runs are also too short to have a rate over time.
func TestPerftestRunsThatWriteOnePathLeaveEveryResult(t *testing.T) {
	inVM(t)
	path := filepath.Join(t.TempDir(), "out.json")
	for _, size := range []string{"2", "65536"} {
		line := "ib_write_lat -n 5 -s " + size
		server, client := startPair(t, ours, line, ours, line+" --out_json_file "+path+" --html page.html")
		client.ends(0)
		server.ends(0)
		if page := string(client.file("page.html")); strings.Contains(page, "rate during the run") {
			t.Errorf("the page is\n%s", page)
		}
		if text, _ := os.ReadFile(path); !strings.Contains(string(text), `"MsgSize": `+size+",") {
			t.Errorf("after the run of %s bytes, the path has\n%s", size, text)
		}
	}
	if sizes := sizesIn(t, path); !slices.Equal(sizes, []int{2, 65536}) {
		t.Errorf("the files have the sizes %v", sizes)
	}
}
