// Package doctor finds what keeps Weft from working well on a host or with a peer, and
// says how to cure it.
//
// It works in three stages. First it gathers facts into a host: the read_ files take them from /sys and /proc,
// and probe.go from the native libraries. Then the judge_ files turn the facts into findings, without any I/O.
// Last, trials.go moves verified data over each path, and judge_dial.go and judge_trials.go judge the outcome.
package doctor

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Options say what to examine.
type Options struct {
	// Address is the address of a weft perf server. If it is empty, Spawn is called to start one on this host.
	Address string
	Spawn   func() (address string, stop func(), err error)

	// Timeout bounds each step: reading the host's files, initializing a library, connecting, and each transfer.
	Timeout time.Duration
}

// Run runs all checks, and passes each finding to report as it is made. When ctx ends it returns, and reports
// nothing more. A goroutine that hangs in a driver is left running.
func Run(ctx context.Context, o Options, report func(Finding)) {
	group := func(name string) func(...Finding) {
		return func(findings ...Finding) {
			for _, f := range findings {
				f.Group = name
				if ctx.Err() == nil {
					report(f.printable())
				}
			}
		}
	}
	h, err := withTimeout(ctx, o.Timeout, func() (*host, error) {
		h := readHost(os.DirFS("/"), os.Environ(), runtime.GOOS)
		h.credentials = readCredentials(time.Now())
		return h, nil
	})
	if err != nil {
		group("process")(check{id: "host-files"}.saw(Failure, "reading /sys, /proc and the credentials: %v", err).
			cure("A driver or a file system has hung. Look for it in dmesg."))
		return
	}
	h.probe(ctx, o.Timeout)
	for _, g := range groups {
		group(g.name)(g.judge(h)...)
	}
	(&trialRunner{Options: o, host: h, report: group("transfers")}).run(ctx)
	group("transfers")(h.tryGPUPeers(ctx, o.Timeout)...)
}

var groups = []struct {
	name  string
	judge func(*host) []Finding
}{
	{"settings", (*host).judgeSettings},
	{"process", (*host).judgeProcess},
	{"rdma", (*host).judgeRDMA},
	{"gpu", (*host).judgeGPUs},
}

// hungError reports that a call which cannot be cancelled has not returned within this time.
type hungError time.Duration

func (e hungError) Error() string {
	return fmt.Sprintf("the call has not returned after %v", time.Duration(e))
}

// withTimeout returns the results of f, or an error if f takes longer than limit or ctx ends. In that case f
// keeps running in its own goroutine.
func withTimeout[T any](ctx context.Context, limit time.Duration, f func() (T, error)) (none T, _ error) {
	if err := ctx.Err(); err != nil {
		return none, err
	}
	var value T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = f()
		done <- err
	}()
	select {
	case err := <-done:
		return value, err
	case <-time.After(limit):
		return none, hungError(limit)
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

// Machine describes the host. The description is empty if reading a driver's files hangs; Run reports that.
func Machine(ctx context.Context, timeout time.Duration) results.Machine {
	m, _ := withTimeout(ctx, timeout, func() (results.Machine, error) { return results.ThisMachine(), nil })
	return m
}
