package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weftcomm/weft/internal/perf"
	"github.com/weftcomm/weft/internal/sys"
)

func perfCommand() *cobra.Command {
	var tests strings.Builder
	for _, t := range perf.Tests() {
		fmt.Fprintf(&tests, "\n  %-14s %s", t.Name, t.Summary)
	}
	tests.WriteString("\n\nKinds of memory:")
	for _, m := range perf.Memories() {
		fmt.Fprintf(&tests, "\n  %-14s %s", m.Name, m.Summary)
	}
	f := new(perfFlags)
	cmd := &cobra.Command{
		Use:   "perf [SERVER]",
		Short: "Measure latency, bandwidth and message rate",
		Long: "Measure latency, bandwidth and message rate between two processes.\n\n" +
			"With no address it is the server, and serves one client, which sends it the\n" +
			"test's settings. WEFT_TRANSPORTS limits the paths.\n\nTests:" + tests.String(),
		Example: `  weft perf --spawn                           a short suite on every path here
  weft perf --spawn -t tag_bw --sizes 8:64M   a sweep on the best path
  weft perf --spawn -t tag_lat -m cuda        between two buffers on a GPU
  weft perf                                   the server, on one host
  weft perf HOST -t tag_lat -s 64             the client, on another`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := f.check(args); err != nil {
				return err
			}
			switch {
			case f.spawned:
				return f.runSpawned(cmd.Context())
			case f.spawn || len(args) == 1:
				return f.runClient(cmd.Context(), args)
			}
			return f.runServer(cmd.Context())
		},
	}
	f.declare(cmd.Flags())
	return cmd
}

func pin(cpus []int) error {
	if len(cpus) == 0 {
		return nil
	}
	if err := sys.Pin(cpus); err != nil {
		return fmt.Errorf("-c: %w", err)
	}
	// The runtime would notice within a second, in the middle of the run.
	runtime.GOMAXPROCS(len(slices.Compact(slices.Sorted(slices.Values(cpus)))))
	return nil
}

// report returns the reports that the flags ask for. JSON keeps standard
// output to itself.
func (f *perfFlags) report(s perf.Settings, suite bool) reports {
	s.Version, s.Spawn, s.CPUs = version(), f.spawn, f.cpus
	switch {
	case f.json && f.final:
		return reports{perf.NewJSON(os.Stdout, s), perf.NewFinalRows(os.Stderr)}
	case f.json:
		return reports{perf.NewJSON(os.Stdout, s)}
	case f.final:
		return reports{perf.NewFinalRows(os.Stdout)}
	case suite:
		return reports{perf.NewSuiteTable(os.Stdout)}
	}
	return reports{perf.NewTable(os.Stdout)}
}

type reports []perf.Report

func (rs reports) Add(result perf.Result) {
	for _, r := range rs {
		r.Add(result)
	}
}

func (rs reports) End() (err error) {
	for _, r := range rs {
		err = cmp.Or(err, r.End())
	}
	return err
}

func (f *perfFlags) runServer(ctx context.Context) error {
	if err := pin(f.cpus); err != nil {
		return err
	}
	report := f.report(perf.Settings{Role: "server"}, false)
	err := perf.Serve(ctx, f.address(""), func(addr net.Addr) {
		fmt.Fprintf(os.Stderr, "Waiting for a client on %s. Anyone who can reach that port may connect.\n", addr)
	}, report.Add)
	return failed(cmp.Or(err, report.End()))
}

func (f *perfFlags) runSpawned(ctx context.Context) error {
	if err := pin(f.cpus); err != nil {
		return err
	}
	ctx, orphaned := context.WithCancel(ctx)
	defer orphaned()
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin) // any end of it means that the parent is done
		orphaned()
	}()
	return failed(perf.Serve(ctx, f.address("127.0.0.1"), func(addr net.Addr) { fmt.Println(addr) }, func(perf.Result) {}))
}

func (f *perfFlags) runClient(ctx context.Context, args []string) error {
	cases, err := f.cases()
	if err != nil {
		return err
	}
	var address string
	cpus := f.cpus
	if f.spawn {
		var theirs []int
		cpus, theirs = f.splitCPUs()
		child, err := perf.Spawn(f.childArgs(theirs)...)
		if err != nil {
			return failed(err)
		}
		defer child.Stop()
		address = child.Address
	} else {
		address = f.address(args[0])
	}
	if err := pin(cpus); err != nil {
		return err
	}
	settings := perf.Settings{Role: "client", Peer: address, Warmup: &f.warmup}
	if len(cases) > 0 && cases[0].Iterations > 0 {
		settings.Iterations = &cases[0].Iterations
	}
	if len(cases) > 0 && cases[0].Duration > 0 {
		settings.Seconds = new(cases[0].Duration.Seconds())
	}
	view := newView(f.report(settings, f.test == ""), cases)
	err = perf.Run(ctx, address, cases, view)
	if err == nil && view.results == 0 {
		err = errors.New("no case could be run")
	}
	return failed(cmp.Or(err, view.end()))
}

func (f *perfFlags) childArgs(cpus []int) []string {
	port := int64(0)
	if f.set.Changed("port") {
		port = f.port
	}
	args := []string{"perf", "--spawned", "-p", strconv.FormatInt(port, 10)}
	if len(cpus) > 0 {
		list := make([]string, len(cpus))
		for i, cpu := range cpus {
			list[i] = strconv.Itoa(cpu)
		}
		args = append(args, "-c", strings.Join(list, ","))
	}
	return args
}
