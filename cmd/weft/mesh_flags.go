package main

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/mesh"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/internal/config/units"
)

// meshFlags is the command line of weft mesh.
type meshFlags struct {
	mesh.Settings
	set *pflag.FlagSet

	memory                   [2]string
	spawn, parallel, senders int64
	spawned                  bool
	joinTimeout              time.Duration

	json, quiet, gbits bool
	save, html         string
}

// meshGPUSize is the default size with a GPU, where a smaller copy is over before it is up to speed.
const meshGPUSize = 16 << 20

func (f *meshFlags) declare(set *pflag.FlagSet) {
	f.set, f.memory, f.Pattern, f.By = set, [2]string{perf.Host, perf.Host}, mesh.OneWay, mesh.ByRank
	f.Plan = mesh.Plan{LatencySize: 8, BandwidthSize: 1 << 20, Duration: 100 * time.Millisecond, Timeout: 10 * time.Second}
	set.SortFlags = false
	set.Var(count(&f.spawn, 0, 2, mesh.MaxSpawn), "spawn", "be a job of this many processes on loopback")
	set.Var(parsed("WHAT", "rank", &f.By, parseMeshLayout), "by",
		"pair each rank with every other; or by rail, each RDMA port with the same on\n"+
			"every other host; or by card, with all of theirs")
	set.Var(parsed("NAME", "one-way", &f.Pattern, parseMeshPattern), "pattern",
		"one-way; both-ways, which runs a link's two directions at once; or incast")
	set.Var(count(&f.senders, 8, 2, mesh.MaxSenders), "senders", "the most senders into each receiver of an incast")
	set.VarP(parsed("SEND[,RECV]", "", &f.memory, parseMemory), "memory", "m",
		"the kinds of memory; one name sets both (default: host)")
	set.VarP(parsed("SIZE", "", &f.BandwidthSize, units.ParseSize), "size", "s",
		"message size for bandwidth (default: 1MiB, or with a GPU 16MiB)")
	set.Var(parsed("SIZE", "8", &f.LatencySize, units.ParseSize), "latency-size", "message size for latency")
	set.Var(parsed("TIME", "100ms", &f.Duration, parseDuration), "duration", "time for each figure of each pair")
	set.Var(count(&f.parallel, 0, 1, mesh.MaxRanks), "parallel",
		"the most links that are measured at once (default: half of the ranks)")
	set.Var(parsed("TIME", "10s", &f.Timeout, parseDuration), "timeout",
		"how long a link or a rank may hold a step up before it counts as dead")
	set.Var(parsed("TIME", "", &f.joinTimeout, parseDuration), "join-timeout",
		"how long to wait for the ranks to arrive (default: WEFT_JOIN_TIMEOUT, or 2m)")
	set.Var(parsed("FACTOR", "", &f.SlowFactor, parseSlowFactor), "slow-factor",
		"exit with 3 if a pair is this many times worse than its kind; or off\n"+
			"(default: 1.5 for a network's bandwidth, and else 3)")
	set.Var(parsed("NAME", "", &f.Transport, parseMeshTransport), "expect-transport",
		"exit with 3 if a pair between hosts uses another (default: the best that a rank has)")
	set.Var(parsed("BANDWIDTH", "", &f.Thresholds.Bandwidth, mesh.ParseFloor), "min-bandwidth",
		"exit with 3 if a pair is below this, such as 100Gbit/s, or 90% of its ports' rate")
	set.Var(parsed("TIME", "", &f.Thresholds.Latency, quantity.ParseLatency), "max-latency",
		"exit with 3 if a pair's mean is above this, such as 2us")
	set.Var(parsed("TIME", "", &f.Thresholds.P99, quantity.ParseLatency), "max-p99",
		"exit with 3 if a pair's 99th percentile is above this")
	set.BoolVar(&f.gbits, "gbits", false, "show bandwidths in Gb/s; the JSON object keeps MiB/s")
	set.BoolVar(&f.json, "json", false, "print one JSON object")
	set.StringVar(&f.save, "save", "", "write the JSON object to a `FILE`")
	set.StringVar(&f.html, "html", "", "write a report to a `FILE`, as one page")
	set.BoolVarP(&f.quiet, "quiet", "q", false, "print no progress")
	set.BoolVar(&f.spawned, "spawned", false, "be a rank of --spawn")
	set.Lookup("spawned").Hidden = true
}

var (
	meshLayouts  = []string{string(mesh.ByRank), string(mesh.ByRail), string(mesh.ByCard)}
	meshPatterns = []string{"one-way", "both-ways", "incast"}
)

func parseMeshLayout(s string) (mesh.Layout, error) { return mesh.Layout(s), oneOf(s, meshLayouts...) }

func parseMeshTransport(s string) (string, error) { return s, oneOf(s, mesh.Transports()...) }

// parseMeshPattern also takes the spelling of the JSON object.
func parseMeshPattern(s string) (mesh.Pattern, error) {
	return mesh.Pattern(strings.ReplaceAll(s, "-", "_")), oneOf(strings.ReplaceAll(s, "_", "-"), meshPatterns...)
}

func parseSlowFactor(s string) (float64, error) {
	if s == "off" {
		return 0, nil
	}
	if factor, err := strconv.ParseFloat(s, 64); err == nil && factor > 1 && factor <= 1e9 {
		return factor, nil
	}
	return 0, errors.New("it must be a number above 1, such as 1.5, or off")
}

// resolve completes the settings, and makes the checks that every rank can make.
func (f *meshFlags) resolve() error {
	f.SendMemory, f.RecvMemory, f.Parallel = f.memory[0], f.memory[1], int(f.parallel)
	f.Unit, f.NetworkFactor = quantity.Shown(f.gbits), f.SlowFactor
	if !f.set.Changed("slow-factor") {
		f.SlowFactor, f.NetworkFactor = mesh.DefaultSlowFactor, mesh.DefaultNetworkFactor
	}
	if f.Pattern == mesh.Incast {
		f.Senders = int(f.senders)
	} else if f.set.Changed("senders") {
		return errors.New("--senders needs --pattern incast")
	}
	if f.NeedsGPU() && !f.set.Changed("size") {
		f.BandwidthSize = meshGPUSize
	}
	if f.joinTimeout != 0 && (f.joinTimeout < time.Millisecond || f.joinTimeout > 24*time.Hour) {
		return fmt.Errorf("--join-timeout is %v, and must be from 1ms to 24h", f.joinTimeout)
	}
	return f.Check()
}

func (f *meshFlags) files() []resultFile[*mesh.Report] {
	return requestedFiles(f.set, f.save, f.html, (*mesh.Report).WriteJSON, (*mesh.Report).WriteHTML)
}
