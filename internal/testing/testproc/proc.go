// Package testproc runs a test binary again as a second process, for tests and
// benchmarks that need a real peer.
package testproc

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	roleVariable = "WEFT_TEST_ROLE"

	// quickExit spares a child the race detector's second of sleep.
	quickExit = "GORACE=atexit_sleep_ms=0"
)

// Patience bounds every wait for a child. It is no speed target, and is longer on
// an emulated processor.
var Patience = map[bool]time.Duration{false: 90 * time.Second, true: 10 * time.Minute}[os.Getenv("WEFT_TEST_VM") != ""]

// Serve runs this process's role and exits, if it has one. Call it first in
// TestMain. A child whose parent is gone exits too.
func Serve(roles map[string]func(args []string) error) {
	name := os.Getenv(roleVariable)
	if name == "" {
		return
	}
	go func() {
		for input := bufio.NewScanner(os.Stdin); input.Scan(); {
			cues <- struct{}{}
		}
		os.Exit(3)
	}()
	if err := roles[name](os.Args[1:]); err != nil {
		fmt.Fprintf(os.Stderr, "child %s: %v\n", name, err)
		os.Exit(1)
	}
	os.Exit(0)
}

var cues = make(chan struct{}, 16)

// AwaitCue blocks a child until its parent calls Cue.
func AwaitCue() { <-cues }

// Spec describes a child.
type Spec struct {
	Role    string
	Args    []string
	Env     []string
	Wrapper []string // A command that executes its arguments, such as taskset -c 0.
}

// Child is a running child. It is killed when the test ends.
type Child struct {
	tb     testing.TB
	cmd    *exec.Cmd
	input  io.Writer
	lines  chan string
	exited chan struct{}
}

// self returns the command that runs this binary. For one that the kernel cannot run,
// WEFT_TEST_EMULATOR names a program that can, such as qemu-aarch64.
func self(tb testing.TB) []string {
	tb.Helper()
	path, err := os.Executable()
	if err != nil {
		tb.Fatal(err)
	}
	return append(strings.Fields(os.Getenv("WEFT_TEST_EMULATOR")), path)
}

// Start starts a child.
func Start(tb testing.TB, s Spec) *Child {
	tb.Helper()
	argv := slices.Concat(s.Wrapper, self(tb), s.Args)
	c := &Child{tb: tb, cmd: exec.Command(argv[0], argv[1:]...), lines: make(chan string, 64), exited: make(chan struct{})}
	c.cmd.Env = append(append(os.Environ(), s.Env...), roleVariable+"="+s.Role, quickExit)
	c.cmd.Stderr = os.Stderr
	var err error
	c.input, err = c.cmd.StdinPipe()
	if err != nil {
		tb.Fatal(err)
	}
	output, err := c.cmd.StdoutPipe()
	if err != nil {
		tb.Fatal(err)
	}
	if err := c.cmd.Start(); err != nil {
		tb.Fatal(err)
	}
	go func() {
		for lines := bufio.NewScanner(output); lines.Scan(); {
			c.lines <- lines.Text()
		}
		close(c.lines)
		_ = c.cmd.Wait() // Wait reports the outcome
		close(c.exited)
	}()
	tb.Cleanup(func() {
		_ = c.cmd.Process.Kill()
		<-c.exited
	})
	return c
}

// Pid returns the child's process id.
func (c *Child) Pid() int { return c.cmd.Process.Pid }

// Line returns the next line that the child prints.
func (c *Child) Line() string {
	c.tb.Helper()
	select {
	case line, ok := <-c.lines:
		if !ok {
			c.tb.Fatal("the child ended before its next line")
		}
		return line
	case <-time.After(Patience):
		c.tb.Fatal("the child printed no line")
		return ""
	}
}

// Rest waits for the child to end, and returns the lines that Line has not.
func (c *Child) Rest() (lines []string) {
	c.tb.Helper()
	c.Wait()
	for line := range c.lines {
		lines = append(lines, line)
	}
	return lines
}

// Cue ends one AwaitCue in the child.
func (c *Child) Cue() {
	c.tb.Helper()
	if _, err := io.WriteString(c.input, "\n"); err != nil {
		c.tb.Fatal(err)
	}
}

// Signal signals the child.
func (c *Child) Signal(sig syscall.Signal) {
	c.tb.Helper()
	if err := c.cmd.Process.Signal(sig); err != nil {
		c.tb.Fatal(err)
	}
}

// Stop stops the child as a debugger would, and returns when it has stopped.
func (c *Child) Stop() {
	c.tb.Helper()
	c.Signal(syscall.SIGSTOP)
	c.AwaitStop()
}

// AwaitStop returns when the child has stopped.
func (c *Child) AwaitStop() {
	c.tb.Helper()
	var status syscall.WaitStatus
	if _, err := syscall.Wait4(c.Pid(), &status, syscall.WUNTRACED, nil); err != nil || !status.Stopped() {
		c.tb.Fatalf("the child did not stop: status %v, error %v", status, err)
	}
}

// Wait returns the child's exit status, or -1 if a signal ended it.
func (c *Child) Wait() int {
	c.tb.Helper()
	select {
	case <-c.exited:
	case <-time.After(Patience):
		c.tb.Fatal("the child did not exit")
	}
	return c.cmd.ProcessState.ExitCode()
}

// Skip skips a test that this machine cannot run. Where WEFT_TEST_ALL is set,
// as in CI, it fails instead.
func Skip(tb testing.TB, why string) {
	tb.Helper()
	if os.Getenv("WEFT_TEST_ALL") != "" {
		tb.Fatal("cannot run: " + why)
	}
	tb.Skip(why)
}

// Sum adds up a field, such as "VmRSS", of the /proc status files that match
// the pattern.
func Sum(tb testing.TB, pattern, field string) (sum int) {
	tb.Helper()
	files, _ := filepath.Glob(pattern)
	if len(files) == 0 {
		tb.Fatalf("nothing matches %s", pattern)
	}
	for _, file := range files {
		text, _ := os.ReadFile(file) // a thread may have ended
		_, rest, _ := strings.Cut(string(text), "\n"+field+":")
		n := 0
		_, _ = fmt.Sscan(rest, &n)
		sum += n
	}
	return sum
}

// ClearSettings removes Weft's settings from the environment, so that the user's do not reach the tests.
func ClearSettings() {
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if strings.HasPrefix(name, "WEFT_") && !strings.HasPrefix(name, "WEFT_TEST_") {
			_ = os.Unsetenv(name)
		}
	}
}
