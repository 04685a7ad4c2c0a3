package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/report"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/session"
	"github.com/weftcomm/weft/cmd/weft/internal/perf/ucxenv"
)

// perfFlags is the command line of weft perf.
type perfFlags struct {
	caseFlags
	set     *pflag.FlagSet
	ucx     bool // The command runs as ucx_perftest.
	fromUCX ucxenv.Settings

	batches         []string
	repeat          int64
	port            int64
	maxMemory       int
	cpus            []int
	ipv6            bool
	spawn, loopback bool
	spawned         bool

	layout      report.LayoutStyle
	json, quiet bool
	save, html  string
}

func (f *perfFlags) declare(set *pflag.FlagSet) {
	f.set, f.caseFlags = set, defaultCaseFlags()
	f.caseFlags.declare(set)
	set.StringArrayVarP(&f.batches, "batch", "b", nil,
		"a `FILE` with a label and flags on each line; several nest, the first outermost")
	set.Var(count(&f.repeat, 1, 1, perf.MaxCases), "repeat", "run all the cases this many times")
	set.VarP(parsed("LIST", "", &f.cpus, parseCPUs), "cpus", "c",
		"CPUs to run on, such as 0,1; with --spawn the server gets the second half")
	set.VarP(count(&f.port, perfPort, 0, math.MaxUint16), "port", "p", "the server's port")
	declareMaxMemory(set, &f.maxMemory)
	set.BoolVarP(&f.ipv6, "ipv6", "6", false, "reach the server only by IPv6")
	set.BoolVar(&f.spawn, "spawn", false, "start the server as a second process on loopback")
	set.BoolVarP(&f.loopback, "loopback", "l", false, "be both sides, in one process")
	set.BoolVarP(&f.layout.Final, "final", "f", false, "print only ucx_perftest's final row")
	set.BoolVarP(&f.layout.CSV, "csv", "v", false, "print ucx_perftest's rows as CSV")
	set.BoolVarP(&f.layout.Grouped, "thousands", "N", false, "separate the thousands in those rows")
	set.BoolVarP(&f.layout.Extra, "extra", "X", false, "add the path and the protocol to the final row")
	set.BoolVar(&f.layout.Gigabits, "gbits", false, "show bandwidths in Gb/s, except in JSON")
	set.BoolVarP(&f.quiet, "quiet", "q", false, "print no notes, and no errors but those in the command line")
	set.BoolVar(&f.json, "json", false, "print one JSON object")
	set.StringVar(&f.save, "save", "", "write the JSON object to a `FILE`")
	set.StringVar(&f.html, "html", "", "write a report to a `FILE`, as one page")
	set.BoolVar(&f.spawned, "spawned", false, "be the server of --spawn")
	set.Lookup("spawned").Hidden = true
	declareSetups(set)
}

// check returns an error if flags contradict each other, or a result file cannot be written.
func (f *perfFlags) check(args []string) error {
	switch {
	case len(args) > 1:
		return fmt.Errorf("there is room for one server address, and it got %d: %q", len(args), args)
	case f.spawn && f.loopback:
		return errors.New("--spawn and -l both provide the server; use one")
	case f.spawn && len(args) == 1:
		return fmt.Errorf("--spawn starts its own server, so it takes no address, and got %q", args[0])
	case f.loopback && len(args) == 1:
		return fmt.Errorf("-l is its own server, so it takes no address, and got %q", args[0])
	}
	return f.checkFiles()
}

// limits returns what the flags and the UCX_ variables allow this side.
func (f *perfFlags) limits() session.Limits {
	limits := f.fromUCX.Limits
	limits.MaxMemory, limits.Silence = f.maxMemory, session.PeerTimeout()
	return limits
}

// address joins -p to a host that has no port of its own.
func (f *perfFlags) address(host string) string {
	if _, _, err := net.SplitHostPort(host); err == nil {
		return host
	}
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.FormatInt(f.port, 10))
}

// serverAddress is like address, but with -6 it resolves the host to an IPv6 address.
func (f *perfFlags) serverAddress(ctx context.Context, server string) (string, error) {
	address := f.address(server)
	if !f.ipv6 {
		return address, nil
	}
	host, port, _ := net.SplitHostPort(address) // The address was just joined, so it is valid.
	found, err := net.DefaultResolver.LookupIPAddr(ctx, host)
	for _, a := range found {
		if a.IP.To4() == nil {
			return net.JoinHostPort(a.String(), port), nil
		}
	}
	if err == nil {
		err = fmt.Errorf("%s has no IPv6 address", host)
	}
	return "", fmt.Errorf("-6: %w", err)
}

// localAddress is where the server of --spawn or -l listens.
func (f *perfFlags) localAddress() string {
	host := "127.0.0.1"
	if f.ipv6 {
		host = "::1"
	}
	if !f.set.Changed("port") {
		return net.JoinHostPort(host, "0")
	}
	return f.address(host)
}

// splitCPUs shares -c between a client and the server that it spawns.
func (f *perfFlags) splitCPUs() (client, server []int) {
	if len(f.cpus) < 2 {
		return f.cpus, f.cpus
	}
	half := (len(f.cpus) + 1) / 2
	return f.cpus[:half], f.cpus[half:]
}
