package main

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// The columns of a bandwidth row.
const (
	sizeColumn = iota
	countColumn
	peakColumn
	averageColumn
	rateColumn
	cpuColumn
)

func TestIBCommandLinesAreRefusedWithTheirCause(t *testing.T) {
	for line, want := range map[string]string{
		"ib_write_bw --data_validation -a":                  "--data_validation does not go with -a",
		"ib_send_bw --data_validation":                      "is for ib_write_bw and ib_read_bw; weft perf",
		"ib_send_bw -FP":                                    "perftest's --client (-P): that is for raw Ethernet",
		"ib_write_bw -g":                                    "is for the send programs",
		"ib_send_bw -g -b":                                  "does not go with -b",
		"ib_send_bw -g -M 10.0.0.1":                         "must be a multicast group",
		"ib_send_bw -M 255:1:0:0:0:0:0:0:0:0:0:0:0:0:0:256": "must be a multicast group",
		"ib_send_bw -M ff15::1 -d none":                     "-M has no effect without -g",
		"ib_send_bw --recv_post_list 3":                     "does not divide 1000 iterations",
		"ib_send_bw --recv_post_list 200 -q 4 --use-srq":    "longer than the 128 receives",
		"ib_send_bw -R -c XRC":                              "makes no XRC connection",
		"ib_send_bw --use_rocm=0":                           "run perftest at that end",
		"ib_send_bw --rate_limit_type PP":                   "so use SW",
		"ib_send_bw --use_cuda_bus 0":                       "must be a PCI address",
		"ib_write_bw -T106":                                 "-T needs -R; without it, --tclass",
		"ib_write_bw -R -c SRD":                             "makes no SRD connection",
		"ib_atomic_bw -c SRD":                               "no atomic operations",
		"ib_send_bw --use-null-mr":                          "for the write and read programs",
		"ib_write_lat --use-null-mr":                        "discards what is written",
		"ib_write_bw --use_cuda=0 --use_data_direct":        "need --use_cuda_dmabuf",
		"ib_write_bw -W ../../../x":                         "files in the port's folder",
		"ib_write_bw --flow_label 1,0x100000":               "from 0 to 1048575",
		"ib_write_bw --numa_node 0 --pin_cores 0":           "does not go with --pin_cores",
		"ib_write_bw --numa_node 1000":                      "no NUMA node 1000",
		"ib_write_bw --pin_cores 1023":                      "--pin_cores: ",
		"ib_write_bw --payload_file_path /no/such":          "/no/such",
		"ib_write_bw --report-per-port":                     "needs -O and -D",
		"ib_write_bw -O -q 9000":                            "-O doubles",
		"ib_write_bw --burst_size 4":                        "needs --rate_limit",
		"ib_write_bw --rate_limit 7 --rate_limit_t HW":      "only to these rates",
		"ib_send_bw --perform_warm_up -d none":              "--perform_warm_up has an effect only",
		"ib_send_bw --inline_r 8 --dont_xchg -d none":       "--inline_recv has no effect",
		"ib_send_bw --wrong":                                "unknown flag: --wrong",
		"ib_send_bw --report":                               "unknown flag: --report",
		"ib_send_bw -c DC":                                  "perftest's DC; the nearest is -c XRC",
		"ib_send_bw -c RD":                                  "one of RC, SRD, UC, UD, XRC",
		"ib_send_bw -m 1500":                                "one of 1024",
		"ib_write_bw -c UD":                                 "UD (-c) can only send",
		"ib_read_lat -c UC":                                 "UC (-c) can only",
		"ib_atomic_bw -a":                                   "has 8 bytes",
		"ib_write_bw -n 4":                                  "from 5 to",
		"ib_write_bw -s 0":                                  "from 1 byte to 2 GiB",
		"ib_write_bw -a --dur 0x10":                         "does not go with -D",
		"ib_write_bw -D 4 -f 2":                             "leave nothing",
		"ib_write_bw -l 3":                                  "does not divide 5000 iterations",
		"ib_write_bw -l 200":                                "does not fit a send queue",
		"ib_write_bw -l 10 -Q 3":                            "does not divide a list",
		"ib_write_bw --threads 2":                           "needs -q 2",
		"ib_write_bw --report-histogrm":                     "for the _lat programs",
		"ib_write_bw --output latency":                      "--output is latency for",
		"ib_write_bw -w NaN":                                "a number such as",
		"ib_send_lat -q 2":                                  "for the _bw programs",
		"ib_write_lat --use_cuda=0":                         "needs --write_with_imm",
		"ib_read_lat -Q 9 -y 1 -o 0 -d none":                "-Q, -w and -y have no effect",
		"ib_send_bw -a --run_inf -f 0 -w 0 -d none":         "-a has no effect with",
		"ib_write_lat one two":                              "one server's address",
		"ib_write_lat -d none":                              "no RDMA device",
		"ib_read_lat --out_json_file=/no/such/a.json":       "/no/such/a.json",
		"ib_read_lat --html /no/such/a.html":                "/no/such/a.html",
	} {
		startEnd(t, ours, line).ends(1, strings.Fields(line)[0]+": ", want)
	}
	startEnd(t, ours, "ib_read_bw --report_gbit -d none").ends(7, "no RDMA device")
	text := output(t, "ib_send_lat -h").stdout.String()
	if !strings.Contains(text, "--rx-depth") || strings.Contains(text, "--aes_xts") {
		t.Errorf("the help is\n%s", text)
	}
}

func TestPerftestEndsThatAreBothWeft(t *testing.T) {
	inVM(t)
	for line, count := range map[string]float64{
		"ib_write_bw --write_with_imm -n 700 -s 64 -q 2 --use-srq":  1400,
		"ib_write_bw --write_with_imm -n 50 -s 4K -b -c UC -e":      50,
		"ib_write_lat --write_with_imm -n 50 -e":                    50,
		"ib_write_lat -n 600 -s 13 -t 4 -c UC":                      600,
		"ib_send_bw -n 333 -s 100 -q 5 --threads 2 -b -r 7":         1665,
		"ib_read_bw -n 101 -s 100 -q 3 --threads 3 -e":              303,
		"ib_send_bw -n 100 -s 100 -q 2 --threads 2 -R -c UD -b":     200,
		"ib_send_bw -n 30 -s 8 --send_with_imm --reversed -R -c UD": 30,
		"ib_write_lat -n 30 --reversed -z":                          30,
		"ib_send_lat -n 40 -R -u 15 --tclass 32 --use-srq":          40,
	} {
		server, client := runPair(t, ours, ours, line)
		if s, c := server.row(), client.row(); s[countColumn] != count || c[countColumn] != count || c[rateColumn] <= 0 {
			t.Errorf("%s: the rows are %v and %v", line, s, c)
		}
	}
}

func TestPerftestDurationHasAPeakAndSystemTime(t *testing.T) {
	inVM(t)
	for _, flags := range []string{"", " -q 2 --threads 2"} {
		_, client := runPair(t, ours, ours, "ib_write_bw -D 3 -f 1 -s 4K --cpu_util --out_json"+flags)
		// Soft-RoCE does nearly all its work in the kernel, so user time alone is a few percent.
		r := client.row()
		if r[peakColumn] < r[averageColumn] || r[averageColumn] <= 0 || r[cpuColumn] < 20 || r[cpuColumn] > 210 {
			t.Errorf("the row is %v", r)
		}
		if stored := storedBy(client).Weft.Results[0]; stored.Seconds > 2.5 || float64(stored.Iterations) != r[countColumn] {
			t.Errorf("the margins count: %+v", stored)
		}
	}
}

type ibFile struct {
	Results map[string]float64
	All     []map[string]float64 `json:"all_results"`
	Weft    results.Document
}

func storedBy(e *ibEnd) (f ibFile) {
	e.t.Helper()
	if err := json.Unmarshal(e.file("perftest_out.json"), &f); err != nil {
		e.t.Fatal(err)
	}
	return f
}

func TestPerftestFilesKeepASweep(t *testing.T) {
	inVM(t)
	_, client := runPair(t, ours, ours, `ib_send_lat -a -n 20 -c UD --out_json --html page.html --label <b>"x`)
	f, rows := storedBy(client), client.rows()
	if len(rows) != 12 || len(f.All) != 12 || len(f.Weft.Results) != 12 || f.Results["MsgSize"] != 4096 {
		t.Fatalf("there are %d rows, and the file has %+v", len(rows), f)
	}
	for i, r := range rows {
		if f.All[i]["MsgSize"] != r[sizeColumn] || f.All[i]["t_avg"] != r[5] || f.Weft.Results[i].Label != `<b>"x` {
			t.Errorf("the row %v is stored as %v", r, f.All[i])
		}
	}
	page := string(client.file("page.html"))
	if strings.Contains(page, `<b>"x`) || !strings.Contains(page, "&lt;b&gt;") || !strings.Contains(page, "rxe0:1") {
		t.Errorf("the page is\n%s", page)
	}
	path := filepath.Join(client.cmd.Dir, "perftest_out.json")
	if text := output(t, "compare "+path+" "+path).stdout.String(); strings.Count(text, "ib_send_lat") == 0 {
		t.Errorf("weft compare printed\n%s", text)
	}
}

func TestPerftestRateLimitAndFloors(t *testing.T) {
	inVM(t)
	line := "ib_send_bw -n 200 -s 4096 -q 2 --threads 2 --rate_limit 0.008 --report_gbits"
	for threshold, cause := range map[string]string{
		"-w 0.0081": "below the limit (-w)", "-y 1": "below the limit (-y)", "-w 1e-6 -y 1e-9": "",
	} {
		server, client := startPair(t, ours, line, ours, line+" "+threshold)
		client.ends(min(len(cause), 1), cause)
		server.ends(0)
		if client.row()[averageColumn] > 0.008 {
			t.Errorf("the limit was passed: %v", client.row())
		}
	}
}

func TestPerftestNamesAMismatch(t *testing.T) {
	inVM(t)
	for _, c := range []struct{ server, serverLine, client, clientLine, want string }{
		{
			ours, "ib_write_bw -s 8 -b", ours, "ib_read_bw -s 16",
			"the verb is read here and write at the peer; the size (-s) is 16 here and 8",
		},
		{ours, "ib_send_lat -R", ours, "ib_send_lat -z", "-R is off here and on at the peer"},
		{ours, "ib_write_bw --reversed", ours, "ib_write_bw", "--reversed is off here and on at the peer"},
		{stock, "ib_write_bw -q 2", ours, "ib_write_bw", "the peer has more queue pairs (-q)"},
		{stock, "ib_write_bw", ours, "ib_write_bw -q 2", "(-q) is 2 here and 1 at the peer"},
		{stock, "ib_write_bw -s 8", ours, "ib_write_bw -s 1M -n 5", "a smaller size (-s, -a)"},
		{stock, "ib_send_bw -n 5 -s 8", ours, "ib_send_bw -n 900 -s 8 --timeout 5", "nothing has completed for 5s"},
		{
			ours, "ib_send_bw -n 5 -s 8 --timeout 5", stock, "ib_send_bw -n 900 -s 8",
			"word of the end: the peer said nothing for 5s",
		},
		{ours, "ib_send_lat -n 50 -s 16", stock, "ib_send_lat -n 50 -s 8", "the size (-s, -a) is 16 here and 8 at the peer"},
		{ours, "ib_send_bw -n 50 -s 8", stock, "ib_send_bw -n 20 -s 8", "the peer has sent fewer messages (-n)"},
	} {
		t.Run(c.want, func(t *testing.T) {
			server, weft := startPair(t, c.server, c.serverLine, c.client, c.clientLine)
			if c.client == stock {
				weft = server
			}
			<-weft.done
			if weft.cmd.ProcessState.Success() || !strings.Contains(weft.err.String(), c.want) {
				t.Errorf("it ended with %v", weft.cmd.ProcessState)
			}
		})
	}
}

// Weft's receiver counts the datagrams that are missing, where perftest's would wait for ever.
func TestPerftestCountsLostDatagrams(t *testing.T) {
	inVM(t)
	server, client := startPair(t, ours, "ib_send_bw -c UD -n 50 -s 8", stock, "ib_send_bw -c UD -n 30 -s 8")
	client.ends(0)
	server.ends(0, "20 of the peer's messages of 8 bytes did not arrive")
	if server.row()[countColumn] != 30 {
		t.Errorf("the row is %v", server.row())
	}
}

func awaitTable(e *ibEnd) {
	e.await("its table", func() bool { return strings.Contains(e.out.String(), "#bytes") })
}

func TestPerftestRunsInfinitelyWithEitherEnd(t *testing.T) {
	inVM(t)
	for _, c := range [][3]string{
		{stock, ours, "ib_write_bw"}, {ours, stock, "ib_read_bw"}, {stock, ours, "ib_send_bw"}, {ours, stock, "ib_send_bw"},
		{stock, ours, "ib_write_bw -b"}, {ours, ours, "ib_send_bw -R"},
	} {
		t.Run(strings.Join(c[:], " "), func(t *testing.T) {
			line := c[2] + " -s 4096 --run_infinitely -D 1 --out_json"
			server, client := startPair(t, c[0], line, c[1], line)
			shows := client
			if c[1] == stock && c[2] == "ib_send_bw" {
				shows = server
			} else if c[1] == stock {
				awaitTable(server)
				shows = nil
			}
			if shows != nil {
				shows.await("two rows", func() bool { return len(shows.rows()) >= 2 })
				f := storedBy(shows)
				if f.All[0]["BW_average"] <= 0 || shows == client && f.All[0]["BW_peak"] < f.All[0]["BW_average"] {
					t.Errorf("while it runs, the file has %v", f.All)
				}
			}
			_ = client.cmd.Process.Signal(syscall.SIGINT)
			if c[1] == ours {
				client.ends(130)
			}
			if c[0] == ours {
				server.ends(0, "The peer has ended the run.")
			}
		})
	}
}

func TestPerftestInterruptReportsAndReleases(t *testing.T) {
	inVM(t)
	resources := func() string {
		text, err := exec.Command("rdma", "resource", "show", "rxe0").Output()
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	before := resources()
	for _, line := range []string{"ib_write_bw -q 2 --threads 2", "ib_send_lat -e", "ib_write_lat", "ib_read_lat -R"} {
		line += " -n 100000000 -s 64 --out_json"
		server, client := startPair(t, ours, line, ours, line)
		awaitTable(client)
		time.Sleep(time.Second) // This lets some messages pass.
		_ = client.cmd.Process.Signal(syscall.SIGINT)
		client.ends(130, "interrupted")
		if client.row()[countColumn] == 0 || !storedBy(client).Weft.Results[0].Interrupted {
			t.Errorf("%s: the row is %v", line, client.row())
		}
		<-server.done
		if server.cmd.ProcessState.Success() || !strings.Contains(server.err.String(), "the peer") {
			t.Errorf("%s: the server ended with %v", line, server.cmd.ProcessState)
		}
	}
	for _, line := range []string{"ib_send_bw", "ib_send_bw -R"} {
		server := startEnd(t, ours, line)
		server.await("it waited", func() bool { return strings.Contains(server.out.String(), "Waiting") })
		_ = server.cmd.Process.Signal(syscall.SIGINT)
		server.ends(130)
	}
	if after := resources(); after != before {
		t.Errorf("the device had %s and now has %s", before, after)
	}
}

// The GPU is simulated, and test/rdma/testdata/card.c lets soft-RoCE reach it.
func TestPerftestUsesAGPUsMemory(t *testing.T) {
	inVM(t)
	card := "WEFT_LIBIBVERBS=" + os.Getenv("WEFT_TEST_CARD_LIBRARY") + " WEFT_TEST_CARD="
	for _, c := range [][3]string{
		{"peer-memory", "ib_write_bw -b -n 20", ""}, {"dma-buf", "ib_read_lat -n 20", " --use_cuda_dmabuf"},
		{"dma-buf", "ib_send_lat -n 20", " --use_cuda_dmabuf"},
	} {
		line := fmt.Sprintf("%s%s %s --use_cuda=0%s --out_json", card, c[0], c[1], c[2])
		server, client := startPair(t, stock, c[1], ours, line)
		client.ends(0)
		server.ends(0)
		if client.row()[countColumn] != 20 || storedBy(client).Weft.Results[0].SendMemory != "cuda" {
			t.Errorf("%s: the row is %v", c[1], client.row())
		}
	}
	for flags, want := range map[string]string{
		"--use_cuda=0": "load nvidia-peermem", "--use_cuda=0 --use_cuda_dmabuf": "as a dma-buf", "--use_cuda=9": "GPU",
	} {
		_, client := startPair(t, ours, "ib_write_bw", ours, "ib_write_bw "+flags)
		client.ends(1, want)
	}
}
