// Package doctor finds what keeps Weft from working well on a host or with a peer, and
// says how to cure it.
//
// The read_ files gather facts from a file system, and probe.go from the native libraries.
// The judge_ files turn facts into findings, and touch nothing. trials.go moves data.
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
	// Address is that of a weft perf server. If it is empty, Spawn starts one on this host.
	Address string
	Spawn   func() (address string, stop func(), err error)

	// Timeout bounds each step: reading the host, a library's start, a connection, a transfer.
	Timeout time.Duration
}

// Run passes each finding to report as it is made. When ctx ends it returns, and
// reports nothing more. A call into a driver that has hung is left behind.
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
	h, err := within(ctx, o.Timeout, func() (*host, error) {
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
	(&examination{Options: o, host: h, report: group("transfers")}).run(ctx)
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

// hungError is a call that cannot be cancelled, and did not return in this time.
type hungError time.Duration

func (e hungError) Error() string {
	return fmt.Sprintf("the call has not returned after %v", time.Duration(e))
}

// within returns what f does, unless that takes longer than limit or ctx ends.
func within[T any](ctx context.Context, limit time.Duration, f func() (T, error)) (none T, _ error) {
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

// Machine describes the host, or is empty if a driver's files do not answer, which Run reports.
func Machine(ctx context.Context, timeout time.Duration) results.Machine {
	m, _ := within(ctx, timeout, func() (results.Machine, error) { return results.ThisMachine(), nil })
	return m
}
