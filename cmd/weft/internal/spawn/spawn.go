// Package spawn runs this program again in a child process that cannot outlive it.
package spawn

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"time"
)

// stopTimeout is how long a child has to exit before it is killed.
const stopTimeout = time.Second

// Child is this program in another process. It must stop when its standard input ends, so that it
// cannot outlive this one; see UntilOrphaned.
type Child struct {
	cmd    *exec.Cmd
	input  io.Closer
	exited chan struct{}
}

// Start runs this program again with args. A nil environment is this process's.
func Start(environ []string, stdout, stderr io.Writer, args ...string) (*Child, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, fmt.Errorf("finding this program: %w", err)
	}
	c := &Child{cmd: exec.Command(self, args...), exited: make(chan struct{})}
	c.cmd.Args[0] = "weft" // Under another tool's name, the child would take args as that tool's.
	c.cmd.Env, c.cmd.Stdout, c.cmd.Stderr, c.cmd.SysProcAttr = environ, stdout, stderr, childAttributes()
	c.input, err = c.cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	started := make(chan error)
	go func() {
		defer close(c.exited)
		runtime.LockOSThread() // Linux kills the child when the thread that started it ends.
		defer runtime.UnlockOSThread()
		err := c.cmd.Start()
		started <- err
		if err == nil {
			_ = c.cmd.Wait() // The parent reports the outcome of the run.
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	return c, nil
}

// minStartTimeout is the least time that Server gives its child, which sends no heartbeat while it opens its devices.
const minStartTimeout = 30 * time.Second

// Server starts a child, and waits for the address that it prints as its first line. It waits for the timeout, or
// for minStartTimeout if that is longer. The function that it returns is the child's Stop.
func Server(timeout time.Duration, args ...string) (address string, stop func(), err error) {
	return serverWithin(max(timeout, minStartTimeout), args...)
}

func serverWithin(timeout time.Duration, args ...string) (address string, stop func(), err error) {
	output, theirs, err := os.Pipe()
	if err != nil {
		return "", nil, err
	}
	defer output.Close()
	var stderr bytes.Buffer
	c, err := Start(nil, theirs, &stderr, args...)
	_ = theirs.Close()
	if err != nil {
		return "", nil, fmt.Errorf("starting the server: %w", err)
	}
	_ = output.SetReadDeadline(time.Now().Add(timeout)) // A pipe takes a deadline.
	line, err := bufio.NewReader(output).ReadString('\n')
	if err != nil {
		c.Stop()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			const format = "gave up on the server, which has not started in %v: its process is stopped or has hung"
			return "", nil, fmt.Errorf(format, timeout)
		}
		reason, _, _ := strings.Cut(strings.TrimPrefix(stderr.String(), "weft: "), "\n")
		return "", nil, fmt.Errorf("the server did not start (%v): %s", c.cmd.ProcessState, reason)
	}
	return strings.TrimSpace(line), c.Stop, nil
}

// Stop returns when the child has exited, and kills it if that takes too long. It drops the child's
// status, since the parent has reported the outcome.
func (c *Child) Stop() {
	_ = c.input.Close()
	defer time.AfterFunc(stopTimeout, func() { _ = c.cmd.Process.Kill() }).Stop()
	<-c.exited
}

// UntilOrphaned returns a child's context, which also ends when its input does.
func UntilOrphaned(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, orphaned := context.WithCancel(ctx)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // An error, too, means that the parent is done.
		orphaned()
	}()
	return ctx, orphaned
}
