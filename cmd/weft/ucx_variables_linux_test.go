package main

import (
	"strconv"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

const briefUCX = " ucx_perftest -t tag_lat -n 5 -w 0 --json"

func TestUCXVariablesChooseThePath(t *testing.T) {
	for line, want := range map[string]string{
		"UCX_TLS=tcp" + briefUCX + " --spawn":                    "tcp",
		"UCX_TLS=^sm,ib" + briefUCX + " --spawn":                 "tcp",
		"UCX_TLS=sm,self" + briefUCX + " --spawn":                "shm",
		"UCX_TLS=tcp UCX_NET_DEVICES=lo" + briefUCX + " -l":      "tcp",
		"UCX_TLS=rc UCX_X=1 perf -t tag_lat -n 5 --json --spawn": "shm", // Only the name ucx_perftest reads them.
	} {
		c := start(t, line)
		text := c.wait(0)
		if got := c.results()[0].Transport; got != want || strings.Contains(text, "UCX_") {
			t.Errorf("%s went over %s, and said %s", line, got, text)
		}
	}
	notes := start(t, "UCX_RNDV_THRESH=inf UCX_LOG_LEVEL=info"+briefUCX+" -l").wait(0)
	if !strings.Contains(notes, "UCX_RNDV_THRESH is ignored") || !strings.Contains(notes, "UCX_LOG_LEVEL is ignored") {
		t.Errorf("the notes are %q", notes)
	}
	if text := start(t, "UCX_TLS=sm"+briefUCX+" -l -m cuda").wait(ucxFailed); !strings.Contains(text, "cuda_copy") {
		t.Errorf("with no transport for a GPU it said %q", text)
	}
}

func TestUCXFailsWithoutTheCardThatItIsGiven(t *testing.T) {
	const line = "UCX_TLS=rc UCX_NET_DEVICES=mlx5_99:1 ucx_perftest -t tag_lat"
	server, port := startServer(t, "ucx_perftest")
	for _, c := range []*command{
		start(t, line+" -l"), start(t, line+" --spawn"), start(t, line+" -p 0"), start(t, line+" 127.0.0.1 -p "+port),
	} {
		text := c.wait(ucxFailed)
		if !strings.Contains(text, `"mlx5_99:1", which is not available`) || !strings.Contains(text, "no usable") ||
			c.stdout.Len() > 0 {
			t.Errorf("%v said %q, and printed %q", c.cmd.Args[1:], text, &c.stdout)
		}
	}
	server.wait(ucxFailed)
	text := start(t, "WEFT_DEVICES=mlx5_99:1 perf --spawn -t tag_lat").wait(exitFailed)
	if !strings.Contains(text, `WEFT_DEVICES is "mlx5_99:1", and names no device`) {
		t.Error(text)
	}
}

func TestUCXSidesThatShareNoTransportBothFail(t *testing.T) {
	server, port := startServer(t, "UCX_TLS=sm ucx_perftest")
	text := start(t, "UCX_TLS=tcp"+briefUCX+" 127.0.0.1 -p "+port).wait(ucxFailed)
	if !strings.Contains(text, "the UCX_ variables stand for WEFT_TRANSPORTS=tcp") {
		t.Error(text)
	}
	server.wait(ucxFailed)
}

// Scripts name the server by its address on the management network, and the network to test in a variable.
func TestUCXSendsTCPThroughTheInterfaceThatItIsGiven(t *testing.T) {
	near, far := testproc.NewHost(t), testproc.NewHost(t)
	near.Join(far, "front", "192.0.2.1", "192.0.2.2")
	near.Join(far, "fast", "198.51.100.1", "198.51.100.2")
	run := func(serverDevice, clientDevice string, status int) string {
		var server, client *command
		var port string
		far.Do(func() { server, port = startServer(t, "UCX_TLS=tcp UCX_NET_DEVICES="+serverDevice+" ucx_perftest") })
		line := " ucx_perftest 192.0.2.2 -t tag_bw -s 1M -n 8 -w 0 -p " + port
		near.Do(func() { client = start(t, "UCX_TLS=tcp UCX_NET_DEVICES="+clientDevice+line) })
		defer server.wait(status)
		return client.wait(status)
	}
	sent := func(cable string) int {
		_, rest, _ := strings.Cut(near.Run("ip -statistics -json link show dev "+cable), `"tx":{"bytes":`)
		count, _, _ := strings.Cut(rest, ",")
		n, _ := strconv.Atoi(count)
		return n
	}
	run("fast", "fast", 0)
	if sent("fast") < 8<<20 || sent("front") > 1<<20 {
		t.Errorf("%d bytes took the interface that was named, and %d the other", sent("fast"), sent("front"))
	}
	if text := run("all", "fast", ucxFailed); !strings.Contains(text, `192.0.2.1, which is on no interface that UCX_NET`) {
		t.Error(text)
	}
	if text := run("fast", "front", ucxFailed); !strings.Contains(text, "this host has no route there") {
		t.Error(text)
	}
}

func TestVerbsTakesUCXsVariables(t *testing.T) {
	inVM(t)
	c := start(t, "UCX_TLS=rc UCX_NET_DEVICES=rxe1:1 UCX_IB_GID_INDEX=1"+briefUCX+" --spawn")
	c.wait(0)
	r := c.results()[0]
	if r.Transport != "verbs" || len(r.Rails) != 1 || !strings.HasPrefix(r.Rails[0].Name, "rxe1:1:1,") {
		t.Errorf("it went over %s, on %v", r.Transport, r.Rails)
	}
	start(t, "UCX_TLS=rc_x"+briefUCX+" --spawn").wait(ucxFailed) // That needs an mlx5 card.
	text := start(t, "WEFT_DEVICES=rxe0:2 perf --spawn -t tag_lat").wait(exitFailed)
	if !strings.Contains(text, "which has rxe0:1, rxe1:1;") {
		t.Error(text)
	}
}
