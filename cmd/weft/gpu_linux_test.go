package main

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/testing/gputest"
)

func TestGPUTestsVerifyInEveryKindOfMemory(t *testing.T) {
	t.Parallel()
	gputest.Need(t)
	kinds := []string{"cuda", "host,cuda", "cuda,host", "cuda-managed,pinned", "host,cuda --plain", "cuda,host --plain"}
	tests := []string{
		"tag_lat", "tag_bw", "tag_sync_bw", "ucp_put_bw", "ucp_get", "ucp_am_lat", "ucp_am_bw", "put_signal_lat",
		"put_signal_bw", "put_batch", "get_batch", "cuda_lat", "cuda_wrap_lat",
	}
	// Each test meets cuda on each path, and the other kinds take turns.
	for i, test := range tests {
		for j, kind := range []string{"cuda", "cuda", kinds[1+i%5]} {
			if testing.Short() && j != i%3 {
				continue
			}
			path := []string{"shm", "tcp", "shm"}[j]
			r := verifies(t, path, test, "-m "+kind)
			names, plain, _ := strings.Cut(kind, " ")
			send, recv, two := strings.Cut(names, ",")
			want := "direct"
			if !two {
				recv = send
			}
			if path == "tcp" || plain != "" || send == "cuda-managed" && !strings.Contains(test, "get") {
				want = "staged"
			}
			if r.SendMemory != send || r.RecvMemory != recv || *r.GPUPath != want || (r.NotDirect == "") != (want == "direct") ||
				(r.HostBuffers != nil) != strings.Contains(kind, "host") ||
				r.HostBuffers != nil && (*r.HostBuffers == "plain") != (plain != "") {
				t.Errorf("%s with -m %s on %s went %s: %+v", test, kind, path, *r.GPUPath, r)
			}
		}
	}
}

func TestGPUTestsOfWordsVerify(t *testing.T) {
	t.Parallel()
	gputest.Need(t)
	for i, test := range []string{"ucp_put_lat", "ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"} {
		for j, path := range []string{"shm", "tcp"} {
			kind := []string{"cuda", "cuda-managed"}[(i+j)%2]
			if r := verifies(t, path, test, "-m "+kind); r.RecvMemory != kind {
				t.Errorf("%s with -m %s on %s: %+v", test, kind, path, r)
			}
		}
	}
}

func TestGPUKindsReachTheFlagTheHelpAndInfo(t *testing.T) {
	gputest.Need(t)
	refusal := start(t, "perf --spawn -t tag_lat -m host,rocm").wait(exitUsage)
	help, info := output(t, "perf --help").stdout.String(), output(t, "info").stdout.String()
	for _, m := range perf.Memories() {
		if !strings.Contains(refusal, m.Name) || !strings.Contains(help, m.Summary) ||
			!strings.Contains(info, fmt.Sprintf("%-12s available", m.Name)) {
			t.Errorf("%s is missing from one of these:\n%s\n%s\n%s", m.Name, refusal, help, info)
		}
	}
	if text := start(t, "perf -l -t stream_bw -m cuda").wait(exitUsage); !strings.Contains(text, "needs host memory") {
		t.Errorf("a stream's test on a GPU: %s", text)
	}
}

func TestWithoutADriverOnlyGPUMemoryFails(t *testing.T) {
	const none = "WEFT_LIBCUDA=no-such-file "
	if text := start(t, none+"perf --spawn -t tag_lat -m cuda").wait(exitUsage); strings.Count(text, "libcuda") != 1 {
		t.Errorf("the error is %q", text)
	}
	if info := output(t, none+"info").stdout.String(); !strings.Contains(info, "not available: libcuda") {
		t.Errorf("weft info says:\n%s", info)
	}
	output(t, none+"perf --spawn -t tag_lat -n 10")

	gputest.Need(t)
	server, port := startServer(t, none+"perf")
	text := start(t, "perf 127.0.0.1 -t tag_lat -m cuda -p "+port).wait(exitFailed)
	if !strings.Contains(text, "the other side failed") || !strings.Contains(text, "libcuda") {
		t.Errorf("the client of a server with no driver says %q", text)
	}
	output(t, "perf 127.0.0.1 -t tag_lat -n 1 -p "+port)
	server.wait(0)
}

// This test is not parallel, since it watches the free memory of the whole GPU.
func TestGPUSurvivesSignalsAtAnyMoment(t *testing.T) {
	gputest.Need(t)
	rounds, size, setup := 8, "4M", 30*time.Millisecond
	if gputest.Real() {
		rounds, size, setup = 24, "256M", 700*time.Millisecond
	}
	device, err := cuda.Open(0)
	if err != nil {
		t.Fatal(err)
	}
	free := func() int {
		n, _, err := device.Capacity()
		if err != nil {
			t.Fatal(err)
		}
		return n
	}
	baseline := free()
	for round := range rounds {
		victim, signal, inTraffic := round%2, []syscall.Signal{syscall.SIGKILL, syscall.SIGINT}[round/2%2], round/4%2 == 1
		test := []string{"tag_bw -m cuda", "ucp_put_bw -m host,cuda", "cuda_wrap_lat"}[round%3]
		server, port := startServer(t, "perf")
		client := start(t, fmt.Sprintf("perf 127.0.0.1 -n 0 -w 0 --json -s %s -p %s -t %s", size, port, test))
		both := []*command{client, server}
		// The server opens the driver when it starts to allocate.
		eventually(t, "the server allocates", func() bool {
			maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", server.cmd.Process.Pid))
			return strings.Contains(string(maps), "libcuda")
		})
		if inTraffic {
			time.Sleep(3 * setup)
			both[0].awaitTraffic()
		} else {
			time.Sleep(rand.N(setup))
		}
		if err := both[victim].cmd.Process.Signal(signal); err != nil {
			t.Fatal(err)
		}
		want := [2]int{exitInterrupted, exitInterrupted}
		if signal == syscall.SIGKILL {
			want[victim], want[1-victim] = -1, exitFailed
		}
		both[victim].wait(want[victim])
		t.Logf("%v to side %d of %s, traffic %v: %s", signal, victim, test, inTraffic, both[1-victim].wait(want[1-victim]))
		if inTraffic && signal == syscall.SIGINT {
			both[0].hasPartialResult()
		}
		eventually(t, "the GPU's memory returns", func() bool { return free() >= baseline })
	}
	verifies(t, "shm", "tag_bw", "-m cuda")
}
