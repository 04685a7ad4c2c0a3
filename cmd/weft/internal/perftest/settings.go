package perftest

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// Limits of Settings.
const (
	MaxPairs   = 16384
	MaxDepth   = 1 << 20
	MaxThreads = 256
	MaxSize    = 1 << 31

	// maxListed is the most latency samples that are kept for Sorted (-H) and Unsorted (-U).
	maxListed = 100_000_000

	sweepTop         = 1 << 23 // The largest size of -a.
	defaultQPTimeout = 14
)

// Unset marks a setting that was not given, in the fields where 0 is a valid value.
const Unset = -1

// Settings holds a program's command line. A count of 0 asks for the default.
type Settings struct {
	Program

	Server      string // The host to connect to. It is empty on the server.
	Port        int
	CM          bool // The connection manager, librdmacm, makes the connections (-R).
	Negotiation Negotiation
	Timeout     time.Duration // The limit on a wait for the peer's answer, or for a completion.
	MaxMemory   int           // The size up to which a client's page size may enlarge the server's buffers.

	Device                                string
	DevicePort, GIDIndex                  int
	Service                               ibverbs.Service
	MTU                                   int // In bytes.
	QPTimeout, ServiceLevel, TrafficClass int

	Size             int
	All              bool
	Iterations       int64 // The count for each QP.
	Duration, Margin time.Duration
	Infinite         bool
	Bidirectional    bool
	CompareSwap      bool
	Immediate        bool

	Pairs, Threads       int
	TxDepth, RxDepth     int
	Moderation, PostList int
	Inline, Reads        int
	Events, SRQ          bool
	RateLimit            float64 // In Gb/s.

	GPU            int
	DMABuf, Strict bool

	NoPeak, CPU      bool
	Sorted, Unsorted bool // Every latency sample is printed (-H, -U).
	Gigabits         bool
	Output           Output

	MinBandwidth, MinRate float64 // The floors (-w, -y), in the units that are printed.

	// Resolve sets these.
	notes             []string // Remarks on flags that have no effect.
	offeredIterations int64    // The count that is sent in the negotiation.
	defaultRxDepth    bool     // RxDepth was not given, so it may be lowered to the device's limit.
}

// Defaults returns the settings of a program that is given no flag.
func Defaults(p Program) Settings {
	return Settings{
		Program: p, Port: 18515, Timeout: 30 * time.Second, MaxMemory: math.MaxInt,
		DevicePort: 1, GIDIndex: Unset, Service: ibverbs.RC, QPTimeout: defaultQPTimeout,
		Margin: Unset, Pairs: 1, Threads: 1, PostList: 1, Inline: Unset, GPU: Unset,
	}
}

func (s *Settings) client() bool { return s.Server != "" }

// timed reports whether the run lasts for a duration, and not for a number of iterations.
func (s *Settings) timed() bool { return s.Duration > 0 }

// usesReceives reports whether each message consumes a receive work request at its target.
func (s *Settings) usesReceives() bool { return s.Verb == Send || s.Immediate }

// pingPong reports whether the two ends take turns.
func (s *Settings) pingPong() bool { return s.Latency && !s.Fetches() }

// pollsLastByte reports whether an end detects a message by polling its last byte in memory, because the
// message gives it no completion.
func (s *Settings) pollsLastByte() bool { return s.pingPong() && !s.usesReceives() }

func (s *Settings) bothSend() bool { return s.Bidirectional || s.pingPong() }
func (s *Settings) sends() bool    { return s.client() || s.bothSend() }
func (s *Settings) receives() bool { return s.usesReceives() && (!s.client() || s.bothSend()) }

// sizes lists the message sizes of the run, in rising order. The last is Size.
func (s *Settings) sizes() (all []int) {
	for size := 2; s.All && size < s.Size; size *= 2 {
		all = append(all, size)
	}
	return append(all, s.Size)
}

// Resolve fills in the defaults that do not depend on the device, and rejects flags that contradict each other.
func (s *Settings) Resolve() error {
	s.dropIgnoredFlags()
	if err := s.contradiction(); err != nil {
		return err
	}
	switch {
	case s.All:
		s.Size = sweepTop
	case s.Verb == Atomic:
		s.Size = 8
	case s.Latency:
		s.Size = cmp.Or(s.Size, 2)
	default:
		s.Size = cmp.Or(s.Size, 65536)
	}
	switch {
	case s.timed():
		s.Iterations = 0
	case s.Program == Program{Verb: Write}:
		s.Iterations = cmp.Or(s.Iterations, 5000)
	default:
		s.Iterations = cmp.Or(s.Iterations, 1000)
	}
	// With --run_infinitely and no -D, perftest still has an iteration count, and compares it with its peer's.
	s.offeredIterations = s.Iterations
	if s.Infinite {
		s.Duration, s.Margin, s.Iterations = cmp.Or(s.Duration, 5*time.Second), 0, 0
	} else if s.Margin == Unset {
		s.Margin = (s.Duration / 4).Truncate(time.Second)
	}
	if s.timed() && 2*s.Margin >= s.Duration {
		return fmt.Errorf("two margins (-f) of %v leave nothing of a duration (-D) of %v", s.Margin, s.Duration)
	}
	return s.resolveQueues()
}

// dropIgnoredFlags clears the flags that perftest accepts and ignores, and adds a note on each. They are not
// errors, because scripts pass one set of flags to several programs.
func (s *Settings) dropIgnoredFlags() {
	idle := func(found bool, note string) bool {
		if found {
			s.notes = append(s.notes, note)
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
	idle(s.CPU && !s.timed() && !s.Infinite, "CPU use (--cpu_util) is shown only with -D.")
}

func (s *Settings) contradiction() error {
	listed := s.Sorted || s.Unsorted
	streaming := s.Bidirectional || s.Pairs > 1 || s.Threads > 1 || s.PostList > 1 || s.Infinite || s.RateLimit > 0
	for _, c := range [...]struct {
		found bool
		why   string
	}{
		{s.Service == ibverbs.UD && s.Verb != Send, "UD (-c) can only send"},
		{s.Service == ibverbs.UC && s.Fetches(), "UC (-c) can only send and write"},
		{s.Verb == Atomic && (s.All || s.Size != 0 && s.Size != 8),
			"an atomic operation has 8 bytes, so it takes no -a and no other -s"},
		{s.All && s.timed(), "-a counts iterations, so it does not go with -D"},
		{s.Latency && streaming, "a latency test has one message under way: " +
			"-b, -q, -l, --threads, --run_infinitely and --rate_limit are for the _bw programs"},
		{listed && !s.Latency, "-H and -U are for the _lat programs"},
		{listed && s.Iterations > maxListed,
			fmt.Sprintf("-H and -U keep up to %d samples, which is fewer than -n", maxListed)},
		{s.Output != Full && s.Latency != (s.Output == LatencyOnly),
			"--output is latency for the _lat programs, and bandwidth or message_rate for the _bw programs"},
		{s.Reads != 0 && !s.Fetches(), "-o is for reads and atomic operations"},
		{s.Inline > 0 && s.Fetches(), "reads and atomic operations send nothing inline (-I)"},
		{s.CompareSwap && s.Verb != Atomic, "-A is for the atomic programs"},
		{s.Immediate && s.Verb != Write, "--write_with_imm is for the write programs"},
		{s.SRQ && !s.usesReceives(), "--use-srq is for the send programs and --write_with_imm"},
		{s.Events && s.pollsLastByte(), "-e needs --write_with_imm here, since a plain write raises no event at its target"},
		{s.Threads > s.Pairs,
			fmt.Sprintf("each thread needs a queue pair, so --threads %d needs -q %[1]d or more, at both ends", s.Threads)},
		{s.DMABuf && s.GPU == Unset, "--use_cuda_dmabuf needs --use_cuda"},
		{s.GPU != Unset && s.Inline > 0, "a GPU's memory cannot be sent inline (-I)"},
		{s.GPU != Unset && s.pollsLastByte(),
			"--use_cuda needs --write_with_imm here, since the processor cannot watch a GPU's memory"},
		{s.CM && s.Service == ibverbs.UC, "librdmacm (-R) makes no UC connection"},
	} {
		if c.found {
			return errors.New(c.why)
		}
	}
	return nil
}

func (s *Settings) resolveQueues() error {
	if s.Latency {
		s.TxDepth = cmp.Or(s.TxDepth, 1)
	}
	// On UC and UD, a message that finds no posted receive is lost. So by default there is a receive for every
	// message, as far as a completion queue can hold their completions.
	s.defaultRxDepth = s.RxDepth == 0
	if s.defaultRxDepth && s.Service != ibverbs.RC && !s.timed() {
		s.RxDepth = max(512, min(16000, 24000/s.Pairs))
	}
	s.TxDepth, s.RxDepth = cmp.Or(s.TxDepth, 128), cmp.Or(s.RxDepth, 512)
	if !s.timed() {
		s.TxDepth, s.RxDepth = int(min(int64(s.TxDepth), s.Iterations)), int(min(int64(s.RxDepth), s.Iterations))
	}
	switch {
	case s.Moderation != 0:
	case s.PostList > 1:
		s.Moderation = s.PostList
	case s.Latency || s.RateLimit > 0 || s.Size > 8192 && !s.All && s.Service != ibverbs.UD && !s.Events:
		s.Moderation = 1
	default:
		s.Moderation = 100
	}
	s.Moderation = min(s.Moderation, s.TxDepth)
	switch {
	case s.PostList > s.TxDepth:
		return fmt.Errorf("a list (-l) of %d does not fit a send queue (-t, at most -n) of %d", s.PostList, s.TxDepth)
	case s.Iterations%int64(s.PostList) != 0:
		return fmt.Errorf("a list (-l) of %d does not divide %d iterations (-n)", s.PostList, s.Iterations)
	case s.PostList > 1 && s.PostList%s.Moderation != 0:
		return fmt.Errorf("a moderation (-Q) of %d does not divide a list (-l) of %d", s.Moderation, s.PostList)
	}
	return nil
}

// wantInline returns the number of bytes that a QP is asked to send inline.
func (s *Settings) wantInline() int {
	switch {
	case s.Inline != Unset:
		return s.Inline
	case !s.pingPong() || s.GPU != Unset:
		return 0
	case s.Verb == Write:
		return 220
	case s.Service == ibverbs.UD:
		return 188
	}
	return 236
}
