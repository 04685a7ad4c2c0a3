package main

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/perftest"
	"github.com/weftcomm/weft/internal/config/units"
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

// parseWhole reads a whole number as perftest does, which takes 0x10 and 020 for 16.
func parseWhole(text string, least, most int64) (int64, error) {
	n, err := strconv.ParseInt(text, 0, 64)
	if err != nil || n < least || n > most {
		return 0, fmt.Errorf("it must be a whole number from %d to %d", least, most)
	}
	return n, nil
}

func (f *ibFlags) number(into *int, name, short string, least, most int64, usage string) {
	f.cmd.Flags().VarP(parsed("N", "", into, func(text string) (int, error) {
		n, err := parseWhole(text, least, most)
		return int(n), err
	}), name, short, usage)
}

func (f *ibFlags) seconds(into *time.Duration, name, short string, least int64, usage string) {
	f.cmd.Flags().VarP(parsed("SECONDS", "", into, func(text string) (time.Duration, error) {
		n, err := parseWhole(text, least, math.MaxInt32)
		return time.Duration(n) * time.Second, err
	}), name, short, usage)
}

func (f *ibFlags) amount(into *float64, name, short, usage string) {
	f.cmd.Flags().VarP(parsed("X", "", into, func(text string) (float64, error) {
		x, err := strconv.ParseFloat(text, 64)
		if err != nil || !(x >= 0) || math.IsInf(x, 0) {
			return 0, errors.New("it must be a number such as 12.5, or 0 for none")
		}
		return x, nil
	}), name, short, usage)
}

// ibChoice declares a flag that takes one of some words.
func ibChoice[T comparable](f *ibFlags, into *T, name, short string, words map[string]T, usage string) {
	all := slices.Sorted(maps.Keys(words))
	f.cmd.Flags().VarP(parsed("WORD", "", into, func(text string) (value T, _ error) {
		for word, v := range words {
			if strings.EqualFold(word, text) {
				return v, nil
			}
		}
		return value, fmt.Errorf("it must be one of %s", strings.Join(all, ", "))
	}), name, short, usage)
	complete := cobra.FixedCompletions(all, cobra.ShellCompDirectiveNoFileComp)
	_ = f.cmd.RegisterFlagCompletionFunc(name, complete) // The flag exists, so this cannot fail.
}

func parseIBSize(text string) (int, error) {
	n, err := parseWhole(text, 0, math.MaxInt64)
	size := int(n)
	if err != nil {
		size, err = units.ParseSize(text)
	}
	if err == nil && (size < 1 || size > perftest.MaxSize) {
		err = fmt.Errorf("it must be from 1 byte to %s", units.FormatSize(perftest.MaxSize))
	}
	return size, err
}

func (f *ibFlags) declare() {
	set := f.cmd.Flags()
	set.SortFlags = false
	f.declarePath(set)
	f.declareRun(set)
	f.declareReport(set)
	set.BoolVarP(&f.version, "version", "V", false, "print the version")
	set.BoolP("help", "h", false, "print this help")
	f.declareRefused(set)
	abbreviate(set)
}

func (f *ibFlags) declarePath(set *pflag.FlagSet) {
	anyName := func(name string) (string, error) { return name, nil }
	set.VarP(parsed("NAME", "", &f.Device, anyName), "ib-dev", "d", "the device (default: the first)")
	f.number(&f.DevicePort, "ib-port", "i", 1, 255, "its port (default 1)")
	f.number(&f.GIDIndex, "gid-index", "x", 0, 255, "the port's GID (default: none on InfiniBand, the best on Ethernet)")
	f.number(&f.Port, "port", "p", 1, 65535, "the server's port (default 18515)")
	set.BoolVarP(&f.CM, "rdma_cm", "R", false, "connect through librdmacm, which picks the device by the address")
	services := map[string]ibverbs.Service{"RC": ibverbs.RC, "UC": ibverbs.UC, "UD": ibverbs.UD}
	ibChoice(f, &f.Service, "connection", "c", services, "RC, UC or UD (default RC)")
	mtus := map[string]int{"256": 256, "512": 512, "1024": 1024, "2048": 2048, "4096": 4096}
	ibChoice(f, &f.MTU, "mtu", "m", mtus, "the MTU, from 256 to 4096 (default: the port's)")
	f.number(&f.QPTimeout, "qp-timeout", "u", 0, 31, "each try waits 4 µs times 2 to this power (default 14)")
	f.number(&f.ServiceLevel, "sl", "S", 0, 15, "the service level")
	f.number(&f.TrafficClass, "tclass", "", 0, 255, "the traffic class")
	set.Var(parsed("TIME", "", &f.Timeout, parseDuration), "timeout",
		"how long the peer may stay silent, or nothing complete (default 30s)")
	declareMaxMemory(set, &f.MaxMemory)
	ibChoice(f, &f.Negotiation, "negotiation", "", map[string]perftest.Negotiation{
		"long": perftest.LongNegotiation, "short": perftest.ShortNegotiation, "off": perftest.NoNegotiation,
	}, "how settings are compared with a newer perftest: long, short or off (default long)")
}

func (f *ibFlags) declareRun(set *pflag.FlagSet) {
	set.VarP(parsed("SIZE", "", &f.Size, parseIBSize), "size", "s",
		"message size, such as 4096 or 64K (default: 65536 for bandwidth, 2 for latency)")
	set.BoolVarP(&f.All, "all", "a", false, "every power of two from 2 bytes to 8 MiB")
	set.VarP(parsed("N", "", &f.Iterations, func(text string) (int64, error) { return parseWhole(text, 5, 1<<48) }),
		"iters", "n", "iterations for each queue pair (default: 5000 for ib_write_bw, else 1000)")
	f.seconds(&f.Duration, "duration", "D", 1, "run for a time")
	f.seconds(&f.Margin, "margin", "f", 0, "how much at each end of -D does not count (default: a quarter)")
	set.BoolVar(&f.Infinite, "run_infinitely", false, "run until Ctrl+C, with a row every -D seconds (default 5)")
	set.BoolVarP(&f.Bidirectional, "bidirectional", "b", false, "send both ways at once")
	f.number(&f.Pairs, "qp", "q", 1, perftest.MaxPairs, "queue pairs (default 1)")
	f.number(&f.Threads, "threads", "", 1, perftest.MaxThreads,
		"threads that share this end's queue pairs, with one total (default 1)")
	f.number(&f.TxDepth, "tx-depth", "t", 1, perftest.MaxDepth,
		"sends under way on each queue pair (default: 128 for bandwidth, 1 for latency)")
	f.number(&f.RxDepth, "rx-depth", "r", 1, perftest.MaxDepth, "receives that are kept posted (default 512)")
	f.number(&f.Moderation, "cq-mod", "Q", 1, 1024, "sends for each completion (default: 100, or 1 above 8 KiB)")
	f.number(&f.PostList, "post_list", "l", 1, 1024, "sends in each post (default 1)")
	f.number(&f.Inline, "inline_size", "I", 0, 1024,
		"the most bytes to send inline (default: 0 for bandwidth, up to 236 for latency)")
	f.number(&f.Reads, "outs", "o", 0, 255, "reads or atomic operations under way (default: the device's most)")
	atomics := map[string]bool{"CMP_AND_SWAP": true, "FETCH_AND_ADD": false}
	ibChoice(f, &f.CompareSwap, "atomic_type", "A", atomics, "CMP_AND_SWAP or FETCH_AND_ADD (default FETCH_AND_ADD)")
	set.BoolVar(&f.Immediate, "write_with_imm", false, "write with an immediate, which takes a receive")
	set.BoolVarP(&f.Events, "events", "e", false, "sleep until a completion, and do not poll")
	set.BoolVar(&f.SRQ, "use-srq", false, "take receives from a shared queue")
	f.amount(&f.RateLimit, "rate_limit", "", "send no more than this many Gb/s")
	f.number(&f.GPU, "use_cuda", "", 0, 1023, "use the memory of the GPU with this number")
	set.BoolVar(&f.DMABuf, "use_cuda_dmabuf", false, "register it as a dma-buf, which needs no nvidia-peermem")
	set.BoolVar(&f.Strict, "disable_pcie_relaxed", false, "register the memory without relaxed ordering")
}

func (f *ibFlags) declareReport(set *pflag.FlagSet) {
	set.BoolVar(&f.Gigabits, "report_gbits", false, "give bandwidth in Gb/s, and not in units of 2^20 bytes a second")
	ibChoice(f, &f.Output, "output", "", map[string]perftest.Output{
		"bandwidth": perftest.BandwidthOnly, "message_rate": perftest.RateOnly, "latency": perftest.LatencyOnly,
	}, "print one number: bandwidth, message_rate or latency")
	set.BoolVarP(&f.NoPeak, "noPeak", "N", false, "do not find the peak")
	set.BoolVarP(&f.Sorted, "report-histogram", "H", false, "print every latency, sorted")
	set.BoolVarP(&f.Unsorted, "report-unsorted", "U", false, "print every latency as it came, and then sorted")
	set.BoolVar(&f.CPU, "cpu_util", false, "with -D, add the share of a core that each thread took")
	f.amount(&f.MinBandwidth, "limit_bw", "w", "fail below this bandwidth, in the unit of the rows")
	f.amount(&f.MinRate, "limit_msgrate", "y", "fail below this many million messages a second")
	set.BoolP("CPU-freq", "F", false, "has no effect, since no figure depends on the processor's frequency")
	set.BoolVar(&f.json, "out_json", false, "write the results as JSON")
	set.StringVar(&f.jsonFile, "out_json_file", "perftest_out.json", "the `FILE` for --out_json")
	set.StringVar(&f.html, "html", "", "write a page with the results to `FILE`")
	set.StringVar(&f.label, "label", "", "the `NAME` of the run, in those files")
}

// perftestOnly lists the flags of perftest that Weft refuses, each with its letter if it has one.
const perftestOnly = `
	report-cycles:C hop_limit:L MGID:M dualport:O tos:T report-counters:W vector:X mcg:g comm_rdma_cm:z com_rdma_cm
	aes_block_size aes_xts bind_source_ip burst_size congest_type connectionless cpu_id cqe_poll credentials_path
	cuda_mem_type data_enc_key_app_path data_enc_keys_number data_validation data_validation_debug
	disable_dynamic_polling disable_numa dlid dont_xchg_versions encrypt_on_tx flow_label force-link gpu_touch
	inline_recv ipv6 ipv6-addr kek_path latency_gap log_active_dci_streams log_dci_streams mmap mmap-offset
	mr_per_qp no_enhanced_reorder no_lock numa_node odp opencl_platform_id payload_file_path perform_warm_up ph
	pin_cores pkey_index rate_limit_type rate_units recv_post_list report-both report-per-port retry_count reversed
	send_with_imm sig_before sig_offload source_ip tph_mem typical_pkt_size unsolicited_write use-null-mr
	use_cuda_bus_id use_cuda_pcie_mapping use_data_direct use_hl use_hugepages use_ib_dm_dmabuf use_mlu
	use_mlu_dmabuf use_musa use_musa_bus_id use_musa_dmabuf use_musa_pcie_mapping use_neuron use_neuron_dmabuf
	use_old_post_send use_ooo use_opencl use_rocm use_rocm_dmabuf wait_destroy`

func (f *ibFlags) declareRefused(set *pflag.FlagSet) {
	for entry := range strings.FieldsSeq(perftestOnly) {
		name, short, _ := strings.Cut(entry, ":")
		flag := set.VarPF(&value{parse: func(string) error {
			f.refused = fmt.Errorf("this program does not have perftest's --%s", name)
			if short != "" {
				f.refused = fmt.Errorf("%w (-%s)", f.refused, short)
			}
			return f.refused
		}}, name, short, "")
		flag.Hidden, flag.NoOptDefVal = true, "given"
	}
}

// abbreviate has the set take any start of a long name that no other shares, as getopt does.
func abbreviate(set *pflag.FlagSet) {
	var names []string
	set.VisitAll(func(flag *pflag.Flag) { names = append(names, flag.Name) })
	set.SetNormalizeFunc(func(_ *pflag.FlagSet, given string) pflag.NormalizedName {
		if given == "report-histogrm" { // This is how perftest spells it.
			given = "report-histogram"
		}
		fits := slices.DeleteFunc(slices.Clone(names), func(name string) bool { return !strings.HasPrefix(name, given) })
		if len(fits) == 1 {
			given = fits[0]
		}
		return pflag.NormalizedName(given)
	})
}
