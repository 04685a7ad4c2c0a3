package perftest

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// This file says which flags have no effect in a run, and which contradict each other.

// Note adds a remark on the flags, which the run prints as it begins.
func (s *Settings) Note(text string) { s.notes = append(slices.Clip(s.notes), text) }

// dropIgnoredFlags clears the flags that perftest accepts and ignores, and adds a note on each. They are not
// errors, because scripts pass one set of flags to several programs.
func (s *Settings) dropIgnoredFlags() {
	idle := func(found bool, note string) bool {
		if found {
			s.Note(note)
		}
		return found
	}
	if idle(s.All && s.Infinite, "-a has no effect with --run_infinitely.") {
		s.All = false
	}
	if idle(s.Margin != Unset && (!s.timed() || s.Infinite),
		"A margin (-f) has an effect only with -D, and without --run_infinitely.") {
		s.Margin = Unset
	}
	if idle(s.Latency && (s.Moderation > 1 || s.MinBandwidth > 0 || s.MinRate > 0),
		"-Q, -w and -y have no effect on a latency test.") {
		s.Moderation, s.MinBandwidth, s.MinRate = 0, 0, 0
	}
	if idle((s.Sorted || s.Unsorted) && s.Latency && s.timed(), "-H and -U have no effect with -D.") {
		s.Sorted, s.Unsorted = false, false
	}
	if idle(s.Latency && s.RateLimit > 0 && !s.HardwareRate, "--rate_limit has no effect on a latency test.") {
		s.RateLimit = 0
	}
	if idle(s.WarmUp && (s.Latency || s.usesReceives()),
		"--perform_warm_up has an effect only on the bandwidth of reads, plain writes and atomic operations.") {
		s.WarmUp = false
	}
	if idle(s.WarmUp && s.Validate, "--perform_warm_up has no effect with --data_validation.") {
		s.WarmUp = false
	}
	if idle(s.ReportBoth && (!s.syncPlan().figures || s.All || s.Infinite),
		"--report-both has an effect only with -b and one size, and for sends only with -n.") {
		s.ReportBoth = false
	}
	if idle(s.ReportPerPort && s.Infinite, "--report-per-port has no effect with --run_infinitely.") {
		s.ReportPerPort = false
	}
	if idle(s.Cycles && s.Latency && s.timed(), "-C has no effect with -D.") {
		s.Cycles = false
	}
	if idle(s.PayloadFile != "" && (s.pollsLastByte() || s.onGPU()),
		"--payload_file_path has no effect on a GPU's memory, or on a plain ib_write_lat.") {
		s.PayloadFile = ""
	}
	if idle(s.Service == ibverbs.SRD && s.Moderation > 1, "-Q has no effect with SRD, which signals every send.") {
		s.Moderation = 0
	}
	if idle(s.RecvList > 1 && (s.Latency || !s.usesReceives()),
		"--recv_post_list has an effect only on the bandwidth of sends, and of writes with an immediate.") {
		s.RecvList = 0
	}
	if idle(s.Group.IsValid() && !s.Multicast, "-M has no effect without -g.") {
		s.Group = netip.Addr{}
	}
	idle(s.DebugValidation && !s.Validate, "--data_validation_debug has no effect without --data_validation.")
	idle(s.HugePages && (s.onGPU() || s.MappedFile != ""), "--use_hugepages has no effect on a GPU's memory or a file.")
	idle(s.MappedOffset != 0 && s.MappedFile == "", "--mmap-offset has no effect without --mmap.")
	idle(s.CPU && !s.timed() && !s.Infinite, "CPU use (--cpu_util) is shown only with -D.")
}

func (s *Settings) contradiction() error {
	listed := s.Sorted || s.Unsorted
	streaming := s.Bidirectional || s.Pairs > 1 || s.Threads > 1 || s.PostList > 1 || s.Infinite
	return firstBroken([]flagRule{
		{s.Service == ibverbs.UD && s.Verb != Send, "UD (-c) can only send"},
		{s.Service == ibverbs.UC && s.Fetches(), "UC (-c) can only send and write"},
		{s.Verb == Atomic && (s.All || s.Size != 0 && s.Size != 8),
			"an atomic operation has 8 bytes, so it takes no -a and no other -s"},
		{s.All && s.timed(), "-a counts iterations, so it does not go with -D"},
		{s.Latency && streaming, "a latency test has one message under way: " +
			"-b, -q, -l, -O, --threads and --run_infinitely are for the _bw programs"},
		{listed && !s.Latency, "-H and -U are for the _lat programs"},
		{listed && s.Iterations > maxListed,
			fmt.Sprintf("-H and -U keep up to %d samples, which is fewer than -n", maxListed)},
		{s.Output != Full && s.Latency != (s.Output == LatencyOnly),
			"--output is latency for the _lat programs, and bandwidth or message_rate for the _bw programs"},
		{s.Reads != 0 && !s.Fetches(), "-o is for reads and atomic operations"},
		{s.Inline > 0 && s.Fetches(), "reads and atomic operations send nothing inline (-I)"},
		{s.CompareSwap && s.Verb != Atomic, "-A is for the atomic programs"},
		{s.Immediate && s.Verb != Write, "--write_with_imm is for the write programs"},
		{s.SendImmediate && s.Verb != Send, "--send_with_imm is for the send programs"},
		{s.Cycles && !s.Latency, "-C is for the _lat programs"},
		{s.Gap > 0 && !s.Latency, "--latency_gap is for the _lat programs; --rate_limit paces this one"},
		{s.Vector != Unset && !s.Events, "a completion vector (-X) needs events (-e)"},
		{s.ReportPerPort && (!s.DualPort || !s.timed()), "--report-per-port needs -O and -D"},
		{s.Pairs > MaxPairs, fmt.Sprintf("-O doubles the queue pairs (-q), and there may be %d in all", MaxPairs)},
		{s.Burst > 0 && s.RateLimit == 0 && !s.Latency, "--burst_size needs --rate_limit"},
		{s.NUMANode != Unset && s.Cores != nil, "--numa_node does not go with --pin_cores"},
		{s.SRQ && !s.usesReceives(), "--use-srq is for the send programs and --write_with_imm"},
		{s.Events && s.pollsLastByte(), "-e needs --write_with_imm here, since a plain write raises no event at its target"},
		{s.Threads > s.Pairs,
			fmt.Sprintf("each thread needs a queue pair, so --threads %d needs -q %[1]d or more, at both ends", s.Threads)},
		{s.CM && s.Service != ibverbs.RC && s.Service != ibverbs.UD,
			fmt.Sprintf("librdmacm (-R) makes no %v connection; leave -R out", s.Service)},
		{s.CM && s.DualPort, "with -R the address picks one port, so it does not go with -O"},
		{s.CM && s.HardwareRate, "with -R the route sets the device's rate; use --rate_limit_type=SW"},
		{s.TOS != Unset && !s.CM, "-T needs -R; without it, --tclass sets the same byte"},
		{s.Service == ibverbs.SRD && s.Verb == Atomic, "SRD (-c) has no atomic operations"},
		{s.Service == ibverbs.SRD && s.SRQ, "SRD (-c) has no shared receive queue (--use-srq)"},
	})
}

func (s *Settings) memoryContradiction() error {
	return firstBroken([]flagRule{
		{s.DMABuf && !s.usesCUDA(), "--use_cuda_dmabuf needs --use_cuda"},
		{(s.DataDirect || s.PCIeMapping) && !s.DMABuf,
			"--use_data_direct and --use_cuda_pcie_mapping need --use_cuda_dmabuf"},
		{s.CUDAMemory != DeviceMemory && (!s.usesCUDA() || !s.OnDemand || s.DMABuf),
			"that --cuda_mem_type needs --use_cuda and --odp, and does not go with --use_cuda_dmabuf"},
		{s.usesCUDA() && s.MappedFile != "", "--mmap does not go with --use_cuda"},
		{s.onGPU() && s.Inline > 0 && (s.All || s.Size <= s.Inline), "a GPU's memory cannot be sent inline (-I)"},
		{s.onGPU() && s.pollsLastByte(),
			"--use_cuda needs --write_with_imm here, since the processor cannot watch a GPU's memory"},
		{s.NullMR && s.Verb != Write && s.Verb != Read, "--use-null-mr is for the write and read programs"},
		{s.NullMR && s.pollsLastByte(), "--use-null-mr needs --write_with_imm here, since it discards what is written"},
	})
}

// flagRule is a combination of flags that is refused if it is found.
type flagRule struct {
	found bool
	why   string
}

func firstBroken(rules []flagRule) error {
	for _, r := range rules {
		if r.found {
			return errors.New(r.why)
		}
	}
	return nil
}
