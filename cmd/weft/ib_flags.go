package main

import (
	"cmp"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/perftest"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// ibFlags is the command line of one of the perftest programs.
type ibFlags struct {
	perftest.Settings
	cmd *cobra.Command

	json, version bool
	jsonFile      string
	html, label   string
	refused       error
}

func (f *ibFlags) declare() {
	set := f.cmd.Flags()
	set.SortFlags = false
	f.declareControl(set)
	f.declarePath(set)
	f.declareRun(set)
	f.declareQueues(set)
	f.declarePacing(set)
	f.declareMemory(set)
	f.declareHost(set)
	f.declareReport(set)
	f.declareInert(set)
	set.BoolVarP(&f.version, "version", "V", false, "print the version")
	set.BoolP("help", "h", false, "print this help")
	f.declareRefused(set)
	abbreviate(set)
}

func (f *ibFlags) declareControl(set *pflag.FlagSet) {
	f.number(&f.Port, "port", "p", 1, 65535, "the server's port (default 18515)")
	set.BoolVarP(&f.CM, "rdma_cm", "R", false, "connect through librdmacm, which picks the device by the address")
	set.BoolVarP(&f.CMControl, "comm_rdma_cm", "z", false, "make only the control connection through librdmacm")
	set.BoolVar(&f.IPv6Address, "ipv6-addr", false, "make the control connection over IPv6")
	set.Var(parsed("ADDRESS", "", &f.Source, parseSourceAddress), "bind_source_ip",
		"this end's address for the control connection")
	set.Var(parsed("TIME", "", &f.Timeout, parseDuration), "timeout",
		"how long the peer may stay silent, or nothing complete (default 30s)")
	declareMaxMemory(set, &f.MaxMemory)
	ibChoice(f, &f.Negotiation, "negotiation", "", map[string]perftest.Negotiation{
		"long": perftest.LongNegotiation, "short": perftest.ShortNegotiation, "off": perftest.NoNegotiation,
	}, "how settings are compared with a newer perftest (default long)")
}

func (f *ibFlags) declarePath(set *pflag.FlagSet) {
	set.StringVarP(&f.Device, "ib-dev", "d", "", "the device's `NAME` (default: the first)")
	f.number(&f.DevicePort, "ib-port", "i", 1, 255, "its port (default 1)")
	set.BoolVarP(&f.DualPort, "dualport", "O", false, "use ports 1 and 2, with -q queue pairs on each")
	f.number(&f.GIDIndex, "gid-index", "x", 0, 255, "the port's GID (default: none on InfiniBand, else the best)")
	set.BoolVar(&f.IPv6GID, "ipv6", false, "prefer an IPv6 GID")
	links := map[string]uint8{"IB": ibverbs.InfiniBand, "Ethernet": ibverbs.Ethernet}
	ibChoice(f, &f.LinkLayer, "force-link", "", links, "take the port to have this link layer")
	f.declareService(set)
	set.BoolVarP(&f.Multicast, "mcg", "g", false, "send datagrams (UD) to a multicast group, over RoCE")
	set.VarP(parsed("GID", "", &f.Group, parseGroup), "MGID", "M",
		"the group that this end receives from, as 16 bytes with colons or an IP address (default: a random one)")
	mtus := map[string]int{"256": 256, "512": 512, "1024": 1024, "2048": 2048, "4096": 4096}
	ibChoice(f, &f.MTU, "mtu", "m", mtus, "the MTU (default: the port's)")
	f.number(&f.QPTimeout, "qp-timeout", "u", 0, 31, "each try waits 4 µs times 2 to this power (default 14)")
	f.number(&f.Retries, "retry_count", "", 0, 255, "tries after the first, of which a device makes up to 7 (default 7)")
	f.number(&f.ServiceLevel, "sl", "S", 0, 15, "the service level")
	f.number(&f.TrafficClass, "tclass", "", 0, 255, "the traffic class")
	f.number(&f.TOS, "tos", "T", 0, 255, "the type of service, which is the traffic class with -R")
	f.number(&f.HopLimit, "hop_limit", "L", 0, 255, "the hop limit (default 255)")
	set.Var(parsed("N,N,...", "", &f.FlowLabels, parseFlowLabels), "flow_label",
		"flow labels, which the queue pairs take in turn")
	f.number(&f.PartitionIndex, "pkey_index", "", 0, 65535, "the index of the partition key")
	f.number(&f.PeerLID, "dlid", "", 0, 65535, "send to this LID, and not to the one that the peer gives")
}

// declareService declares -c. The help lists the services that the program's verb can use, and Resolve explains
// why it cannot use another.
func (f *ibFlags) declareService(set *pflag.FlagSet) {
	services := map[string]ibverbs.Service{
		"RC": ibverbs.RC, "XRC": ibverbs.XRC, "UC": ibverbs.UC, "UD": ibverbs.UD, "SRD": ibverbs.SRD,
	}
	ibChoice(f, &f.Service, "connection", "c", services, "the type of the queue pairs (default RC)")
	flag := set.Lookup("connection")
	flag.Value = action(map[perftest.Verb]string{
		perftest.Send: "RC/XRC/UC/UD/SRD", perftest.Write: "RC/XRC/UC/SRD",
		perftest.Read: "RC/XRC/SRD", perftest.Atomic: "RC/XRC",
	}[f.Verb], flag.Value.Set)
	refuseWords(flag, map[string]string{"DC": "the nearest is -c XRC, or -c RC with -q for more queue pairs"})
}

func (f *ibFlags) declareRun(set *pflag.FlagSet) {
	set.VarP(parsed("SIZE", "", &f.Size, parseIBSize), "size", "s",
		"message size, such as 4096 or 64K (default: 65536 for bandwidth, 2 for latency)")
	set.BoolVarP(&f.All, "all", "a", false, "every power of two from 2 bytes to 8 MiB")
	set.VarP(parsed("N", "", &f.Iterations, func(text string) (int64, error) {
		return parseWhole(text, perftest.MinIterations, perftest.MaxIterations)
	}), "iters", "n", "iterations for each queue pair (default: 5000 for ib_write_bw, else 1000)")
	f.seconds(&f.Duration, "duration", "D", 1, "run for a time")
	f.seconds(&f.Margin, "margin", "f", 0, "how much at each end of -D does not count (default: a quarter)")
	set.BoolVar(&f.Infinite, "run_infinitely", false, "run until Ctrl+C, with a row every -D seconds (default 5)")
	set.BoolVarP(&f.Bidirectional, "bidirectional", "b", false, "send both ways at once")
	set.BoolVar(&f.Reversed, "reversed", false, "the server sends, and the client is the target")
	set.BoolVar(&f.WarmUp, "perform_warm_up", false, "fill the send queues once before each size is measured")
	atomics := map[string]bool{"CMP_AND_SWAP": true, "FETCH_AND_ADD": false}
	ibChoice(f, &f.CompareSwap, "atomic_type", "A", atomics, "the atomic operation (default FETCH_AND_ADD)")
	set.BoolVar(&f.Immediate, "write_with_imm", false, "write with an immediate, which takes a receive")
	set.BoolVar(&f.SendImmediate, "send_with_imm", false, "send with an immediate")
	set.BoolVar(&f.Validate, "data_validation", false, "check every byte that is written or read; both ends must be weft")
	set.BoolVar(&f.DebugValidation, "data_validation_debug", false, "say how the buffers of that check are laid out")
	f.seconds(&f.Hold, "wait_destroy", "", 0, "keep the queues and the memory for a time after the run")
}

func (f *ibFlags) declareQueues(set *pflag.FlagSet) {
	f.number(&f.Pairs, "qp", "q", 1, perftest.MaxPairs, "queue pairs (default 1)")
	f.number(&f.TxDepth, "tx-depth", "t", 1, perftest.MaxDepth,
		"sends under way on each queue pair (default: 128 for bandwidth, 1 for latency)")
	f.number(&f.RxDepth, "rx-depth", "r", 1, perftest.MaxDepth, "receives that are kept posted (default 512)")
	f.number(&f.Moderation, "cq-mod", "Q", 1, 1024, "sends for each completion (default: 100, or 1 above 8 KiB)")
	f.number(&f.PostList, "post_list", "l", 1, 1024, "sends in each post (default 1)")
	f.number(&f.RecvList, "recv_post_list", "", 1, 1024, "receives in each post (default: those that a poll finds used)")
	f.number(&f.PollBatch, "cqe_poll", "", 1, 65535, "the most completions that a poll takes (default 32)")
	f.number(&f.Inline, "inline_size", "I", 0, 1024,
		"the most bytes to send inline (default: 0 for bandwidth, up to 236 for latency)")
	f.number(&f.Reads, "outs", "o", 0, 255, "reads or atomic operations under way (default: the device's most)")
	set.BoolVarP(&f.Events, "events", "e", false, "sleep until a completion, and do not poll")
	f.number(&f.Vector, "vector", "X", 0, 2048, "the completion vector of those events")
	set.BoolVar(&f.SRQ, "use-srq", false, "take receives from a shared queue")
	set.BoolVar(&f.NoLock, "no_lock", false, "have the provider take no locks, through a thread domain")
}

func (f *ibFlags) declarePacing(set *pflag.FlagSet) {
	f.amount(&f.RateLimit, "rate_limit", "", "send no faster than this, in Gb/s unless --rate_units says otherwise")
	ibChoice(f, &f.RateUnit, "rate_units", "", map[string]perftest.RateUnit{
		"g": perftest.GigabitRate, "M": perftest.MebibyteRate, "p": perftest.MessageRate,
	}, "MiB/s, Gb/s or messages a second (default g)")
	ibChoice(f, &f.HardwareRate, "rate_limit_type", "", map[string]bool{"HW": true, "SW": false},
		"whether the device keeps to the limit, or the program (default SW)")
	refuseWords(set.Lookup("rate_limit_type"), map[string]string{"PP": "that is for raw Ethernet, so use SW"})
	f.number(&f.Burst, "burst_size", "", 0, perftest.MaxDepth, "messages that leave together under that limit")
	set.Var(parsed("MICROSECONDS", "", &f.Gap, func(text string) (time.Duration, error) {
		n, err := parseWhole(text, 0, math.MaxInt32)
		return time.Duration(n) * time.Microsecond, err
	}), "latency_gap", "pause before each message of a latency test")
}

func (f *ibFlags) declareMemory(set *pflag.FlagSet) {
	f.number(&f.GPU, "use_cuda", "", 0, 1023, "use the memory of the GPU with this number")
	set.Var(parsed("ADDRESS", "", &f.GPUAddress, perftest.ParsePCIAddress), "use_cuda_bus_id",
		"use the memory of the GPU at this PCI address")
	ibChoice(f, &f.CUDAMemory, "cuda_mem_type", "", map[string]perftest.CUDAMemory{
		"0": perftest.DeviceMemory, "1": perftest.ManagedMemory, "4": perftest.SystemMemory,
	}, "device, managed or system memory (default 0)")
	set.BoolVar(&f.DMABuf, "use_cuda_dmabuf", false, "register it as a dma-buf, which needs no nvidia-peermem")
	set.BoolVar(&f.PCIeMapping, "use_cuda_pcie_mapping", false, "have the device reach that dma-buf over PCIe")
	set.BoolVar(&f.DataDirect, "use_data_direct", false, "have it do so through mlx5's Data Direct interface")
	set.BoolVar(&f.HugePages, "use_hugepages", false, "put the buffers in huge pages")
	set.StringVar(&f.MappedFile, "mmap", "", "use a mapping of `FILE` as the buffers, and overwrite it")
	set.Var(parsed("N", "", &f.MappedOffset, func(text string) (int64, error) {
		return parseWhole(text, 0, math.MaxInt64)
	}), "mmap-offset", "where in that file they begin")
	set.StringVar(&f.PayloadFile, "payload_file_path", "", "fill the buffers with the words in `FILE`: 0xaabbccdd,...")
	set.BoolVar(&f.OnDemand, "odp", false, "register the memory for on-demand paging")
	set.BoolVar(&f.RegionPerQP, "mr_per_qp", false, "register a region for each queue pair")
	set.BoolVar(&f.NullMR, "use-null-mr", false, "use the device's null region, so that no payload crosses PCIe")
	set.BoolVar(&f.Strict, "disable_pcie_relaxed", false, "register the memory without relaxed ordering")
}

func (f *ibFlags) declareHost(set *pflag.FlagSet) {
	f.number(&f.Threads, "threads", "", 1, perftest.MaxThreads,
		"threads that share this end's queue pairs, with one total (default 1)")
	set.Var(parsed("LIST", "", &f.Cores, perftest.ParseCPUList), "pin_cores", "run on these CPUs, such as 0-3,8")
	f.number(&f.NUMANode, "numa_node", "", 0, 1023, "run on this NUMA node (default: the device's)")
	set.BoolVar(&f.NoNUMA, "disable_numa", false, "do not bind to the device's NUMA node")
}

// declareInert declares the flags that ask for what the programs do anyway, or that the provider decides.
func (f *ibFlags) declareInert(set *pflag.FlagSet) {
	set.BoolP("CPU-freq", "F", false, "has no effect, since no figure depends on the processor's frequency")
	set.Bool("use_old_post_send", false, "has no effect, since ibv_post_send is used wherever it can be")
	set.Bool("disable_dynamic_polling", false, "has no effect, since the size of a poll never changes")
	set.BoolVar(&f.NoReorder, "no_enhanced_reorder", false, "has no effect, since receives are always consumed in order")
	set.Bool("dont_xchg_versions", false, "has no effect, since perftest cannot run without the exchange")
	const providerDecides = "has no effect, since the provider decides what arrives in a completion"
	set.Var(action("N", func(text string) error {
		f.Note("--inline_recv " + providerDecides + ".")
		_, err := parseWhole(text, 0, 65535)
		return err
	}), "inline_recv", providerDecides)
}

func (f *ibFlags) declareReport(set *pflag.FlagSet) {
	set.BoolVar(&f.Gigabits, "report_gbits", false, "give bandwidth in Gb/s, and not in units of 2^20 bytes a second")
	ibChoice(f, &f.Output, "output", "", map[string]perftest.Output{
		"bandwidth": perftest.BandwidthOnly, "message_rate": perftest.RateOnly, "latency": perftest.LatencyOnly,
	}, "print that one number")
	set.BoolVarP(&f.NoPeak, "noPeak", "N", false, "do not find the peak")
	set.BoolVarP(&f.Sorted, "report-histogram", "H", false, "print every latency, sorted")
	set.BoolVarP(&f.Unsorted, "report-unsorted", "U", false, "print every latency as it came, and then sorted")
	set.BoolVar(&f.CPU, "cpu_util", false, "with -D, add the share of a core that each thread took")
	f.amount(&f.MinBandwidth, "limit_bw", "w", "fail below this bandwidth, in the unit of the rows")
	f.amount(&f.MinRate, "limit_msgrate", "y", "fail below this many million messages a second")
	set.BoolVarP(&f.Cycles, "report-cycles", "C", false, "give latencies in cycles of the processor's counter")
	set.BoolVar(&f.ReportBoth, "report-both", false, "with -b, print each direction too")
	set.BoolVar(&f.ReportPerPort, "report-per-port", false, "with -O and -D, print each port's share too")
	set.VarP(parsed("LIST", "", &f.Counters, parseCounterNames), "report-counters", "W",
		"print the rise of these port counters after each row, such as counters/port_xmit_data")
	set.BoolVar(&f.json, "out_json", false, "write the results as JSON")
	set.StringVar(&f.jsonFile, "out_json_file", "perftest_out.json",
		"the `FILE` for --out_json (default perftest_out.json)")
	set.StringVar(&f.html, "html", "", "write a page with the results to `FILE`")
	set.StringVar(&f.label, "label", "", "the `NAME` of the run, in those files")
}

// otherSpellings has the names that some versions of perftest use for a flag.
var otherSpellings = map[string]string{
	"report-histogrm": "report-histogram", "com_rdma_cm": "comm_rdma_cm", "source_ip": "bind_source_ip",
}

// abbreviate has the set take any start of a long name that no other shares, as getopt does.
func abbreviate(set *pflag.FlagSet) {
	var names []string
	set.VisitAll(func(flag *pflag.Flag) { names = append(names, flag.Name) })
	set.SetNormalizeFunc(func(_ *pflag.FlagSet, given string) pflag.NormalizedName {
		given = cmp.Or(otherSpellings[given], given)
		fits := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !strings.HasPrefix(name, given) })
		if len(fits) == 1 {
			given = fits[0]
		}
		return pflag.NormalizedName(given)
	})
}
