package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/session"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/cmd/weft/internal/spawn"
	"github.com/weftcomm/weft/internal/sys"
)

// perfPort is where a server listens by default, as ucx_perftest does.
const perfPort = 13337

// exitMissed is the status of a run that finished, but missed a threshold.
const exitMissed = 3

func perfCommand() *cobra.Command {
	return new(perfFlags).command(&cobra.Command{
		Use:   "perf [SERVER]",
		Short: "Measure latency, bandwidth and message rate",
		Long:  "Measure latency, bandwidth and message rate between two processes.",
		Example: `  weft perf --spawn                            a short suite on every path here
  weft perf --spawn -t tag_bw --sizes 8:64M    a sweep on the best path
  weft perf --spawn -t tag_lat -m cuda         between two buffers on a GPU
  weft perf                                    the server, on one host
  weft perf HOST -t tag_lat -s 64              the client, on another
  weft perf HOST -b tests --html report.html   a test for each line of a file, and a report
  weft perf --spawn --repeat 5 --save a.json   results for weft compare
  weft perf HOST -t tag_lat --max-p99 5us      pass or fail`,
	})
}

// command makes cmd run with these flags.
func (f *perfFlags) command(cmd *cobra.Command) *cobra.Command {
	cmd.Long += "\n\nWith no address it is the server, and serves one client, which sends it the\n" +
		"test's settings. WEFT_TRANSPORTS limits the paths. Anyone may be the client,\n" +
		"unless WEFT_SECRET is set.\n\nTests:"
	for _, t := range perf.Tests() {
		cmd.Long += fmt.Sprintf("\n  %-14s %s", t.Name, t.Summary)
	}
	cmd.Long += "\n\nKinds of memory:"
	for _, m := range perf.Memories() {
		cmd.Long += fmt.Sprintf("\n  %-14s %s", m.Name, m.Summary)
	}
	f.declare(cmd.Flags())
	registerCompletions(cmd)
	// cobra would misread -efailover, but it completes only the flags that it parses.
	cmd.DisableFlagParsing = !completing()
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		err := f.parse(f.set, args)
		if help, _ := f.set.GetBool("help"); help {
			return cmd.Help()
		}
		// ucx_perftest has its status for usage only if the form of the command line is wrong.
		usage, invalid, failing := exitUsage, exitUsage, exitFailed
		if f.ucx {
			usage, invalid, failing = ucxUsage, ucxFailed, ucxFailed
		}
		if err = cmp.Or(err, f.check(f.set.Args())); err != nil {
			return exitError{usage, err}
		}
		return f.exit(f.run(cmd.Context(), f.set.Args()), invalid, failing)
	}
	return cmd
}

func (f *perfFlags) run(ctx context.Context, args []string) error {
	switch {
	case f.spawned:
		return f.runSpawned(ctx)
	case f.spawn || f.loopback || len(args) == 1:
		return f.runClient(ctx, args)
	}
	return f.runServer(ctx)
}

// exit gives a run's error its exit status. That is invalid if the run could not begin, and failing
// if it failed later.
func (f *perfFlags) exit(err error, invalid, failing int) error {
	e := exitError{invalid, err}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, perf.ErrInterrupted):
		e.status = exitInterrupted
	case errors.As(err, new(runError)):
		e.status = failing
	case errors.Is(err, errMissed):
		e.status = exitMissed
	}
	if f.quiet {
		e.err = nil
	}
	return e
}

func setAffinity(cpus []int) error {
	if len(cpus) == 0 {
		return nil
	}
	if err := sys.SetAffinity(cpus); err != nil {
		return fmt.Errorf("-c: %w", err)
	}
	// Otherwise the runtime would change this itself within a second, in the middle of the run.
	runtime.GOMAXPROCS(len(slices.Compact(slices.Sorted(slices.Values(cpus)))))
	return nil
}

func (f *perfFlags) runServer(ctx context.Context) error {
	// A script gives both sides the same flags and variables. If those make the client fail, the server
	// must fail too, and not wait for it.
	if err := f.applyUCXVariables(); err != nil {
		return err
	}
	if _, err := f.expand(); err != nil {
		return err
	}
	if err := setAffinity(f.cpus); err != nil {
		return err
	}
	view := &serverView{perfOutput: f.output(results.Settings{Role: "server"}, runList{sweep: f.layout.CSV}), flags: f}
	err := session.ServeWithin(ctx, f.address(""), f.limits(), view)
	return failed(errors.Join(err, view.End(err)))
}

func (f *perfFlags) runSpawned(ctx context.Context) error {
	if err := setAffinity(f.cpus); err != nil {
		return err
	}
	ctx, cancel := spawn.UntilOrphaned(ctx)
	defer cancel()
	printAddress := session.OnListening(func(addr net.Addr) { fmt.Println(addr) })
	return failed(session.Serve(ctx, f.localAddress(), printAddress))
}

func (f *perfFlags) runClient(ctx context.Context, args []string) error {
	var list runList
	err := f.applyUCXVariables()
	if err == nil {
		list, err = f.runList()
	}
	if err != nil {
		// ucx_perftest's server fails with its client, and a script may wait for that.
		if f.ucx && len(args) == 1 {
			if address, bad := f.serverAddress(ctx, args[0]); bad == nil {
				session.ReportFailure(ctx, address, err)
			}
		}
		return err
	}
	cpus, theirs := f.cpus, []int(nil)
	if f.spawn {
		cpus, theirs = f.splitCPUs()
	}
	address, stop, err := f.findServer(ctx, args, theirs)
	if err != nil {
		return failed(err)
	}
	defer stop()
	if err := setAffinity(cpus); err != nil {
		return err
	}
	view := newClientView(f.output(clientSettings(address, list.cases), list), list)
	err = f.explainUCXVariables(session.Run(ctx, address, list.cases, f.limits(), view))
	if err == nil && view.results == 0 {
		err = errors.New("no case could be run")
	}
	return cmp.Or(failed(errors.Join(err, view.end(err))), view.missedError())
}

// findServer returns the server's address, and starts it if it is this program's own.
func (f *perfFlags) findServer(
	ctx context.Context, args []string, cpus []int,
) (address string, stop func(), err error) {
	switch {
	case f.spawn:
		return spawn.Server(f.limits().Silence, f.childArgs(cpus)...)
	case f.loopback:
		return session.Loopback(f.localAddress())
	}
	address, err = f.serverAddress(ctx, args[0])
	return address, func() {}, err
}

// clientSettings describes a client's run. It has each bound only if all the cases share it.
func clientSettings(address string, cases []perf.Case) results.Settings {
	s := results.Settings{Role: "client", Peer: address}
	shared := func(of func(perf.Case) int64) *int64 {
		if len(cases) == 0 || slices.ContainsFunc(cases, func(c perf.Case) bool { return of(c) != of(cases[0]) }) {
			return nil
		}
		return new(of(cases[0]))
	}
	s.Warmup = shared(func(c perf.Case) int64 { return c.Warmup })
	if n := shared(func(c perf.Case) int64 { return c.Iterations }); n != nil && *n > 0 {
		s.Iterations = n
	}
	if n := shared(func(c perf.Case) int64 { return int64(c.Duration) }); n != nil && *n > 0 {
		s.Seconds = new(cases[0].Duration.Seconds())
	}
	return s
}

func (f *perfFlags) childArgs(cpus []int) []string {
	args := []string{"perf", "--spawned"}
	if f.set.Changed("port") {
		args = append(args, "-p", strconv.FormatInt(f.port, 10))
	}
	if f.ipv6 {
		args = append(args, "-6")
	}
	if len(cpus) > 0 {
		list := make([]string, len(cpus))
		for i, cpu := range cpus {
			list[i] = strconv.Itoa(cpu)
		}
		args = append(args, "-c", strings.Join(list, ","))
	}
	return args
}
