package main

import (
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// verifiesEach runs each set of flags at a small size and a large one, and
// requires the options that go with it.
func verifiesEach(t *testing.T, command string, options map[string]string) {
	t.Helper()
	var lines strings.Builder
	var want []string
	for flags, names := range options {
		fmt.Fprintf(&lines, "%d %s\n", len(want), flags)
		want = append(want, names)
	}
	sizes := file(t, "sizes", "small -s 3,0,5:3,1\nlarge -s 1,40k:2,7\n")
	line := fmt.Sprintf("%s -b %s -b %s -n 41 -w 3 -V --json", command, file(t, "tests", lines.String()), sizes)
	results := withAnyWindow(t, line).results()
	if len(results) != 2*len(want) {
		t.Fatalf("%s gave %d results", command, len(results))
	}
	for i, r := range results {
		names := strings.Replace(want[i/2], "pieces", []string{"pieces 3,0,5:3,1", "pieces 1,40960:2,7"}[i%2], 1)
		got := strings.TrimSuffix(strings.Join(r.Options, ", "), ", loopback")
		if got != names || !r.Verified || r.Iterations != int64(41*r.Threads) || r.Size != []int{19, 81928}[i%2] {
			t.Errorf("%s, want %q: %+v", command, names, r)
		}
	}
}

func TestEveryOptionVerifies(t *testing.T) {
	t.Parallel()
	const gather, both = "send iov, pieces", "send iov, recv iov, pieces"
	for _, command := range []string{"WEFT_TRANSPORTS=tcp perf --spawn", "perf --spawn", "perf -l"} {
		verifiesEach(t, command, map[string]string{
			"-t tag_lat -C":                        "wildcard",
			"-t tag_bw -C":                         "wildcard",
			"-t tag_sync_lat -U":                   "probe",
			"-t tag_bw -U -O 5":                    "probe",
			"-t tag_sync_bw -UC -O 1":              "wildcard, probe",
			"-t tag_lat -E poll -U":                "probe, poll",
			"-t tag_bw -E poll -O 5":               "poll",
			"-t tag_lat -D iov,iov -i 50k":         both + ", stride 51200",
			"-t tag_bw -D contig,iov -T 2":         "recv iov, pieces",
			"-t ucp_am_lat -H 4k -D iov":           gather + ", header 4096",
			"-t ucp_am_bw -H 9 -y -D iov,iov -O 5": both + ", header 9, copy",
			"-t ucp_am_lat -y":                     "copy",
			"-t ucp_am_bw -H 1":                    "header 1",
			"-t stream_lat -D iov,iov":             both,
			"-t stream_bw -r recv_data -D iov":     gather + ", recv_data",
			"-t stream_lat -r recv_data":           "recv_data",
			"-t ucp_put_lat -D iov":                gather,
			"-t ucp_put_bw -D iov":                 gather,
			"-t ucp_get -D iov -O 3":               gather,
			"-t put_signal_lat -D iov":             gather,
		})
	}
}

func TestGPUOptionsVerify(t *testing.T) {
	gputest.Need(t)
	for _, command := range []string{"perf --spawn", "perf -l"} {
		verifiesEach(t, command, map[string]string{
			"-t tag_bw -m cuda -U": "probe", "-t tag_lat -m cuda -E poll": "poll", "-t ucp_am_bw -m cuda -H 8": "header 8",
			"-t tag_bw -m host,cuda -D iov": "send iov, pieces", "-t tag_lat -m cuda,host -D contig,iov": "recv iov, pieces",
		})
	}
	if text := start(t, "perf -l -t tag_bw -m cuda -D iov").wait(exitUsage); !strings.Contains(text, "needs host memory") {
		t.Error(text)
	}
}

func TestVerifyCatchesAFlippedBitWithEachOption(t *testing.T) {
	for flags, want := range map[string]string{
		"-t tag_bw -U -s 4k":                 "byte",
		"-t tag_lat -E poll -s 4k":           "byte",
		"-t tag_bw -D iov,iov -s 1k:4":       "byte",
		"-t stream_bw -r recv_data -s 4k":    "byte",
		"-t stream_bw -D contig,iov -s 2k:2": "byte",
		"-t ucp_am_bw -y -s 4k":              "byte",
		"-t ucp_am_bw -H 4k -s 0":            "in a header",
		"-t ucp_am_lat -H 4k -s 0":           "in a header",
	} {
		server, port := startServer(t, "WEFT_TRANSPORTS=tcp perf")
		address := relay(t, port, true, func(to io.Writer, from io.Reader) { flip(to, from, 10_500) })
		text := start(t, fmt.Sprintf("perf %s -n 9 -w 0 -V %s", address, flags)).wait(exitFailed)
		if !strings.Contains(text, want) || !strings.Contains(text, "of message 3 ") {
			t.Errorf("%s: %s", flags, text)
		}
		server.wait(exitFailed)
	}
}

// In loopback one goroutine is both sides of most tests, so nothing may wait for the other side.
func TestEveryTestVerifiesInLoopback(t *testing.T) {
	var lines strings.Builder
	cases := 0
	for _, test := range perf.Tests() {
		sizes := "1,100k"
		if sizesFor(test.Name)[0] == 4 {
			sizes = "4,8"
		} else if strings.HasPrefix(test.Name, "stream_") {
			sizes = "1M,5M"
		}
		if !strings.HasPrefix(test.Name, "cuda_") {
			fmt.Fprintf(&lines, "%[1]s -t %[1]s --sizes %s\n", test.Name, sizes)
			cases += 2
		}
	}
	tests := file(t, "tests", lines.String())
	for _, path := range paths(t) {
		line := fmt.Sprintf("WEFT_TRANSPORTS=%s perf -l -b %s -n 6 -w 0 -O 2 --blocks 1 -V --json", path, tests)
		got := withAnyWindow(t, line).results()
		wrong := func(r results.Result) bool { return !r.Verified || r.Iterations != 6 || r.Transport != path }
		if len(got) != cases || slices.ContainsFunc(got, wrong) {
			t.Errorf("on %s: %+v", path, got)
		}
	}
}

func TestHeaderCountsTowardTheProtocolAndNotTheBandwidth(t *testing.T) {
	for header, want := range map[string]string{"0": "eager", "1": "rendezvous"} {
		r := output(t, "WEFT_TRANSPORTS=tcp perf -l -t ucp_am_bw -s 64k -n 5 -w 0 --json -H "+header).results()[0]
		if r.Protocol != want || !near(*r.Bandwidth*16, *r.Rate) {
			t.Errorf("with -H %s: %+v", header, r)
		}
	}
}

func TestIPv6(t *testing.T) {
	text := start(t, "perf 127.0.0.1 -6 -t tag_lat").wait(exitFailed)
	if !strings.Contains(text, "127.0.0.1 has no IPv6 address") {
		t.Error(text)
	}
	l, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "[::1]:0")
	if err != nil {
		testproc.Skip(t, "it needs IPv6 on loopback")
	}
	_ = l.Close()
	server, port := startServer(t, "perf -6")
	for _, where := range []string{"::1 -p " + port, "--spawn", "-l"} {
		text := output(t, "perf -6 -t tag_lat -n 3 --json "+where).stdout.String()
		if !strings.Contains(text, `"peer": "[::1]:`) {
			t.Errorf("%s: %s", where, text)
		}
	}
	server.wait(0)
}
