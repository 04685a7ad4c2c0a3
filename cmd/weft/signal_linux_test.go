package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/testing/testproc"
)

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for began := time.Now(); !condition(); time.Sleep(time.Millisecond) {
		if time.Since(began) > testproc.Patience {
			t.Fatal("never happened: " + what)
		}
	}
}

// stat returns the fields of /proc/PID/stat that follow the name, or nil.
func stat(pid int) []string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	_, rest, _ := strings.Cut(string(text), ") ")
	return strings.Fields(rest)
}

func gone(pid int) bool { s := stat(pid); return len(s) == 0 || s[0] == "Z" }

// awaitTraffic returns when the command has used more CPU than any setup takes.
func (c *command) awaitTraffic() {
	c.Helper()
	c.awaitCPU(40)
}

func (c *command) awaitCPU(ticks int) {
	c.Helper()
	eventually(c.T, "the command is at work", func() bool { return c.ticks() > ticks || gone(c.cmd.Process.Pid) })
}

// ticks is the CPU time that the command has used.
func (c *command) ticks() int {
	s := stat(c.cmd.Process.Pid)
	user, _ := strconv.Atoi(s[11])
	system, _ := strconv.Atoi(s[12])
	return user + system
}

// child returns the process id of the server that the command spawns.
func (c *command) child() (pid int) {
	c.Helper()
	eventually(c.T, "a server is spawned", func() bool {
		dirs, _ := filepath.Glob("/proc/[0-9]*")
		for _, dir := range dirs {
			pid, _ = strconv.Atoi(filepath.Base(dir))
			if s := stat(pid); len(s) > 1 && s[1] == strconv.Itoa(c.cmd.Process.Pid) {
				line, _ := os.ReadFile(dir + "/cmdline")
				return strings.Contains(string(line), "--spawned")
			}
		}
		return false
	})
	return pid
}

// ctrlC signals the command's group, as a terminal does.
func (c *command) ctrlC() {
	c.Helper()
	if err := syscall.Kill(-c.cmd.Process.Pid, syscall.SIGINT); err != nil {
		c.Fatal(err)
	}
}

func (c *command) hasPartialResult() {
	c.Helper()
	if r := c.results(); len(r) != 1 || !r[0].Interrupted || r[0].Iterations == 0 || *r[0].Rate <= 0 {
		c.Fatalf("the results are %+v", r)
	}
}

func TestCtrlCAtAnyMomentEndsBothSides(t *testing.T) {
	for _, delay := range []time.Duration{0, 1, 2, 4, 8, 16, 32, 64, 128} {
		c := start(t, "perf --spawn --json --duration 20ms --sizes 8:64M,8:64M")
		child := c.child()
		time.Sleep(delay * time.Millisecond)
		c.ctrlC()
		if text := c.wait(exitInterrupted); text != "weft: interrupted\n" || !gone(child) {
			t.Fatalf("after %d ms: %q, and the server is %v", delay, text, stat(child))
		}
		c.results()
	}
}

func TestCtrlCOnEitherSidePrintsTheResultSoFar(t *testing.T) {
	for _, test := range []string{"tag_lat", "tag_bw -s 1M"} {
		for side := range 2 {
			server, port := startServer(t, "perf --json")
			both := []*command{start(t, "perf 127.0.0.1 --json -n 0 -w 0 -p "+port+" -t "+test), server}
			both[0].awaitTraffic()
			both[side].ctrlC()
			for _, c := range both {
				c.wait(exitInterrupted)
				c.hasPartialResult()
			}
		}
	}
	waiting, _ := startServer(t, "perf")
	waiting.ctrlC()
	waiting.wait(exitInterrupted)
}

func TestCtrlCSavesTheResultSoFar(t *testing.T) {
	flags, read := savedFiles(t)
	c := start(t, "ucx_perftest -l -t tag_bw -U -n 0 -w 0 --min-rate 9G"+flags)
	c.awaitTraffic()
	c.ctrlC()
	c.wait(exitInterrupted)
	doc, html := read()
	if len(doc.Results) != 1 || !doc.Results[0].Interrupted || !strings.Contains(html, "tag_bw") ||
		!strings.Contains(c.stdout.String(), "Final:") {
		t.Errorf("it saved %+v, and printed\n%s", doc, &c.stdout)
	}
}

// A wait that slept would use no more CPU once its peer had stopped.
func TestPollingGoesOnWhileThePeerIsStopped(t *testing.T) {
	c := start(t, "perf --spawn -t tag_lat -E poll -n 0 -w 0")
	child := c.child()
	c.awaitTraffic()
	if err := syscall.Kill(child, syscall.SIGSTOP); err != nil {
		t.Fatal(err)
	}
	c.awaitCPU(c.ticks() + 20)
	if err := syscall.Kill(child, syscall.SIGCONT); err != nil {
		t.Fatal(err)
	}
	c.ctrlC()
	c.wait(exitInterrupted)
}

func TestCtrlCNeedsNoHelpFromAStoppedServer(t *testing.T) {
	t.Parallel()
	c := start(t, "perf --spawn --json -t tag_bw -n 0 -w 0")
	child := c.child()
	c.awaitTraffic()
	if err := syscall.Kill(child, syscall.SIGSTOP); err != nil {
		t.Fatal(err)
	}
	c.ctrlC()
	c.wait(exitInterrupted)
	c.hasPartialResult()
	if !gone(child) {
		t.Fatal("the server is still there")
	}
}

func TestKillingEitherSideEndsTheOther(t *testing.T) {
	c := start(t, "perf --spawn -t tag_lat -n 0")
	child := c.child()
	c.awaitTraffic()
	if err := syscall.Kill(child, syscall.SIGKILL); err != nil {
		t.Fatal(err)
	}
	if text := c.wait(exitFailed); !strings.Contains(text, "peer lost") {
		t.Error(text)
	}

	c = start(t, "perf --spawn -t tag_lat -n 0")
	child = c.child()
	if err := c.cmd.Process.Kill(); err != nil {
		t.Fatal(err)
	}
	c.wait(-1)
	eventually(t, "the server ends", func() bool { return gone(child) })
}

func TestSpawnSharesOutTheCPUs(t *testing.T) {
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil || !allowed.IsSet(0) || !allowed.IsSet(1) {
		testproc.Skip(t, "it needs CPUs 0 and 1")
	}
	c := start(t, "perf --spawn -t tag_lat -n 0 -c 1,0")
	child := c.child()
	c.awaitTraffic()
	for pid, want := range map[int]string{c.cmd.Process.Pid: "1", child: "0"} {
		threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid))
		for _, thread := range threads {
			if text, _ := os.ReadFile(thread); !strings.Contains(string(text), "Cpus_allowed_list:\t"+want+"\n") {
				t.Errorf("%s is not confined to CPU %s", thread, want)
			}
		}
	}
	c.ctrlC()
	c.wait(exitInterrupted)
}
