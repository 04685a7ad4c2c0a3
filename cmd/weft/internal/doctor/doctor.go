// Package doctor finds what keeps Weft from working well on a host or with a peer, and
// says how to cure it.
//
// It works in three stages. First it gathers facts into a host: the read_ files take them from /sys and /proc,
// and probe.go from the native libraries. Then the judge_ files turn the facts into findings, without any I/O.
// Last, trials.go moves verified data over each path, and judge_dial.go and judge_trials.go judge the outcome.
//
// In a job, each rank does so (job_rank.go) and rank 0 gathers the findings (job.go). It also compares the ranks'
// properties (properties.go), to name the hosts that differ from the rest (judge_job.go).
package doctor

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"time"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Options say what to examine.
type Options struct {
	// Address is the address of a weft perf server. If it is empty, Spawn is called to start one on this host.
	Address string
	Spawn   func() (address string, stop func(), err error)

	// Timeout bounds each step: reading the host's files, initializing a library, connecting, and each transfer.
	Timeout time.Duration

	// Version is this program's, which the ranks of a job compare.
	Version string
}

// CheckTimeout returns an error if a value cannot be the Timeout of Options.
func CheckTimeout(timeout time.Duration) error {
	if timeout < 100*time.Millisecond || timeout > time.Hour {
		return fmt.Errorf("--timeout is %v, and must be from 100ms to 1h", timeout)
	}
	return nil
}

// Run runs all checks, and passes each finding to report as it is made. When ctx ends it returns, and reports
// nothing more. A goroutine that hangs in a driver is left running.
func Run(ctx context.Context, o Options, report func(Finding)) {
	if h := inspect(ctx, o, report); h != nil {
		h.runTrials(ctx, o, report)
	}
}

// inGroup returns a function that reports findings as members of a group, until ctx ends.
func inGroup(ctx context.Context, name string, report func(Finding)) func(...Finding) {
	return func(findings ...Finding) {
		for _, f := range findings {
			f.Group = name
			if ctx.Err() == nil {
				report(f.printable())
			}
		}
	}
}

// inspect gathers the host's facts, and judges them. It returns nil if they cannot be read.
func inspect(ctx context.Context, o Options, report func(Finding)) *host {
	h, err := withTimeout(ctx, o.Timeout, func() (*host, error) {
		h := readHost(os.DirFS("/"), os.Environ(), runtime.GOOS)
		h.credentials = readCredentials(time.Now())
		return h, nil
	})
	if err != nil {
		f := check{id: "host-files"}.saw(Failure, "reading /sys, /proc and the credentials: %v", err)
		inGroup(ctx, "process", report)(f.cure("A driver or a file system has hung. Look for it in dmesg."))
		return nil
	}
	h.probe(ctx, o.Timeout)
	for _, g := range groups {
		inGroup(ctx, g.name, report)(g.judge(h)...)
	}
	return h
}

// runTrials moves data over each path, and between each pair of GPUs.
func (h *host) runTrials(ctx context.Context, o Options, report func(Finding)) {
	transfers := inGroup(ctx, "transfers", report)
	runner := &trialRunner{Options: o, host: h, report: transfers}
	transfers(h.watchCounters(ctx, o, counters.Read, func() { runner.run(ctx) })...)
	transfers(h.tryGPUPeers(ctx, o.Timeout)...)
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
	return fmt.Sprintf("the call has not returned after %v (see --timeout)", time.Duration(e))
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
