package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// The programs that can be an end of a run.
const stock, ours = "perftest", "weft"

// inVM skips a test that needs soft-RoCE and Debian's perftest.
func inVM(t *testing.T) {
	t.Helper()
	if os.Getenv("WEFT_TEST_VM") == "" {
		t.Skip("it runs in scripts/test-rdma.sh")
	}
}

// transcript is what a process has printed so far.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (s *transcript) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(p)
}

func (s *transcript) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

// ibEnd is one running end of an ib_ program. It has a folder of its own.
type ibEnd struct {
	t        *testing.T
	cmd      *exec.Cmd
	out, err transcript
	done     chan struct{}
}

// startEnd runs a command line, which may begin with variables. Weft runs through a link, and
// perftest from the folder that WEFT_TEST_PERFTEST names, or else as Debian has it.
func startEnd(t *testing.T, program, line string) *ibEnd {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	t.Cleanup(cancel)
	args, env, dir := strings.Fields(line), append(os.Environ(), asCommand+"=1"), t.TempDir()
	for strings.Contains(args[0], "=") {
		args, env = args[1:], append(env, args[0])
	}
	path := filepath.Join(cmp.Or(os.Getenv("WEFT_TEST_PERFTEST"), "/usr/bin"), args[0])
	if program == ours {
		path = filepath.Join(dir, args[0])
		if self, _ := os.Executable(); os.Symlink(self, path) != nil {
			t.Fatal("no link could be made")
		}
	}
	e := &ibEnd{t: t, cmd: exec.CommandContext(ctx, path, args[1:]...), done: make(chan struct{})}
	e.cmd.Dir, e.cmd.Env, e.cmd.Stdout, e.cmd.Stderr = dir, env, &e.out, &e.err
	if err := e.cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		defer close(e.done)
		_ = e.cmd.Wait() // The method ends checks the status.
	}()
	t.Cleanup(func() {
		<-e.done
		if t.Failed() {
			t.Logf("%s's %s printed\n%s%s", program, line, &e.out, &e.err)
		}
	})
	return e
}

func (e *ibEnd) await(what string, condition func() bool) {
	e.t.Helper()
	for over := false; !condition(); {
		if over {
			e.t.Fatalf("%v ended before %s", e.cmd.Args, what)
		}
		select {
		case <-e.done:
			over = true
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// ends requires an exit status, and words on standard error.
func (e *ibEnd) ends(status int, words ...string) {
	e.t.Helper()
	<-e.done
	if e.cmd.ProcessState.ExitCode() != status {
		e.t.Fatalf("%v ended with %v, want status %d", e.cmd.Args, e.cmd.ProcessState, status)
	}
	for _, w := range words {
		if !strings.Contains(e.err.String(), w) {
			e.t.Errorf("%v did not say %q", e.cmd.Args, w)
		}
	}
}

// prints requires words on standard output.
func (e *ibEnd) prints(words ...string) {
	e.t.Helper()
	for _, w := range words {
		if !strings.Contains(e.out.String(), w) {
			e.t.Errorf("%v did not print %q", e.cmd.Args, w)
		}
	}
}

var rowLine = regexp.MustCompile(`(?m)^ \d+ +\d+ +(\d|inf).*\n`)

// rows returns the figures of the table so far.
func (e *ibEnd) rows() (rows [][]float64) {
	for _, line := range rowLine.FindAllString(e.out.String(), -1) {
		var row []float64
		for field := range strings.FieldsSeq(line) {
			x, err := strconv.ParseFloat(field, 64)
			if err != nil {
				e.t.Fatalf("the row %q has a word", line)
			}
			row = append(row, x)
		}
		rows = append(rows, row)
	}
	return rows
}

func (e *ibEnd) row() []float64 {
	e.t.Helper()
	rows := e.rows()
	if len(rows) != 1 {
		e.t.Fatalf("%v printed %d rows", e.cmd.Args, len(rows))
	}
	return rows[0]
}

func (e *ibEnd) file(name string) []byte {
	e.t.Helper()
	p, err := os.ReadFile(filepath.Join(e.cmd.Dir, name))
	if err != nil {
		e.t.Fatal(err)
	}
	return p
}

var ibPorts atomic.Int32

// startPair starts a server, and its client once it listens. The address is the guest's own.
func startPair(t *testing.T, serverProgram, serverLine, clientProgram, clientLine string) (server, client *ibEnd) {
	t.Helper()
	return startPairAt(t, "192.0.2.1", serverProgram, serverLine, clientProgram, clientLine)
}

func startPairAt(t *testing.T, address, serverProgram, serverLine, clientProgram, clientLine string) (
	server, client *ibEnd,
) {
	t.Helper()
	port := 20000 + ibPorts.Add(1)
	common := fmt.Sprintf(" -d rxe0 -F -p %d", port)
	server = startEnd(t, serverProgram, serverLine+common)
	server.await("it listened", func() bool {
		if strings.Contains(serverLine, " -R") || strings.Contains(serverLine, " -z") {
			ids, _ := exec.Command("rdma", "resource", "show", "cm_id").Output()
			return strings.Contains(string(ids), fmt.Sprintf(":%d", port))
		}
		v4, _ := os.ReadFile("/proc/net/tcp")
		v6, _ := os.ReadFile("/proc/net/tcp6")
		// State 0A is LISTEN. A connection of an earlier run may linger on the same port.
		return regexp.MustCompile(fmt.Sprintf(":%04X 0+:0000 0A ", port)).Match(append(v4, v6...))
	})
	return server, startEnd(t, clientProgram, clientLine+common+" "+address)
}

// runPair gives both ends the same line, and requires both to succeed.
func runPair(t *testing.T, serverProgram, clientProgram, line string) (server, client *ibEnd) {
	t.Helper()
	server, client = startPair(t, serverProgram, line, clientProgram, line)
	client.ends(0)
	server.ends(0)
	return server, client
}
