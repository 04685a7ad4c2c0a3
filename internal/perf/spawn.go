package perf

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

// Child is a server in a second process. It prints its address as its first
// line, and stops when its input ends, so it cannot outlive this process.
type Child struct {
	Address string

	cmd    *exec.Cmd
	input  io.Closer
	stderr bytes.Buffer
}

// Spawn runs this program again with args, and waits for its address.
func Spawn(args ...string) (*Child, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, fmt.Errorf("finding this program: %w", err)
	}
	c := &Child{cmd: exec.Command(self, args...)}
	c.cmd.Args[0] = "weft" // a copy under another tool's name would take args as that tool's
	c.cmd.Stderr = &c.stderr
	// In a group of its own it does not get the terminal's Ctrl+C, so the
	// client can end the run in good order.
	c.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if c.input, err = c.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	output, err := c.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := c.cmd.Start(); err != nil {
		return nil, fmt.Errorf("starting the server: %w", err)
	}
	line, err := bufio.NewReader(output).ReadString('\n')
	if err != nil {
		c.Stop()
		reason, _, _ := strings.Cut(strings.TrimPrefix(c.stderr.String(), "weft: "), "\n")
		return nil, fmt.Errorf("the server did not start (%v): %s", c.cmd.ProcessState, reason)
	}
	c.Address = strings.TrimSpace(line)
	return c, nil
}

// Stop returns when the child is gone. The client has reported all that the
// child could.
func (c *Child) Stop() {
	_ = c.input.Close()
	defer time.AfterFunc(grace, func() { _ = c.cmd.Process.Kill() }).Stop()
	_ = c.cmd.Wait()
}
