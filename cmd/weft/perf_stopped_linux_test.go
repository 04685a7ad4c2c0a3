package main

import (
	"strings"
	"syscall"
	"testing"
)

// Each run would last for minutes, so its peer is stopped before it ends, however slow the machine is.
func TestNeitherSideWaitsForEverOnAStoppedPeer(t *testing.T) {
	t.Parallel()
	const impatient, endless = "WEFT_PEER_TIMEOUT=5s ", " --duration 2s --repeat 100"
	signal := func(pid int, s syscall.Signal) {
		if err := syscall.Kill(pid, s); err != nil {
			t.Fatal(err)
		}
	}
	gaveUp := func(c *command, status int, peer string) {
		t.Helper()
		text := c.wait(status)
		if !strings.Contains(text, "gave up on the "+peer+" at 127.0.0.1:") || !strings.Contains(text, "is stopped") {
			t.Errorf("%v said %q", c.cmd.Args[1:], text)
		}
	}

	// Mapped puts need no server, so only the client's heartbeat check can end that run.
	spawners := map[*command]int{}
	for line, status := range map[string]int{
		"perf --spawn -t tag_lat" + endless: exitFailed, "ucx_perftest --spawn -t ucp_put_bw -n 0": ucxFailed,
	} {
		c := start(t, impatient+line)
		child := c.child()
		c.awaitTraffic()
		signal(child, syscall.SIGSTOP)
		spawners[c] = status
	}

	server, port := startServer(t, impatient+"WEFT_TRANSPORTS=tcp perf")
	client := start(t, "perf 127.0.0.1 -t stream_bw -s 1M -p "+port+endless)
	client.awaitTraffic()
	signal(client.cmd.Process.Pid, syscall.SIGSTOP)
	gaveUp(server, exitFailed, "client")
	signal(client.cmd.Process.Pid, syscall.SIGCONT)
	client.wait(exitFailed)

	for c, status := range spawners {
		gaveUp(c, status, "server")
	}
}
