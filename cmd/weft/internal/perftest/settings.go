package perftest

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"time"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// Limits of Settings.
const (
	MaxPairs   = 16384
	MaxDepth   = 1 << 20
	MaxThreads = 256
	MaxSize    = 1 << 31

	MinIterations = 5
	MaxIterations = 1 << 48

	// maxListed is the most latency samples that are kept for Sorted (-H) and Unsorted (-U).
	maxListed = 100_000_000

	sweepTop         = 1 << 23 // The largest size of -a.
	defaultQPTimeout = 14
	maxRetries       = 7 // The most that retry_cnt holds. For rnr_retry it means no limit.
)

// Unset marks a setting that was not given, in the fields where 0 is a valid value.
const Unset = -1

// Settings holds a program's command line. A count of 0 asks for the default.
type Settings struct {
	Program

	Server      string // The host to connect to. It is empty on the server.
	Port        int
	Source      netip.Addr // If it is valid, a client connects from it, and a server listens on it alone.
	IPv6Address bool       // The control connection uses IPv6.
	CM          bool       // The connection manager, librdmacm, makes all the connections (-R).
	CMControl   bool       // It makes the control connection (-z), which -R implies.
	Negotiation Negotiation
	Timeout     time.Duration // The limit on a wait for the peer's answer, or for a completion.
	MaxMemory   int           // The size up to which a client's page size may enlarge the server's buffers.

	Device                                string
	DevicePort, GIDIndex                  int
	Service                               ibverbs.Service
	MTU                                   int // In bytes.
	QPTimeout, ServiceLevel, TrafficClass int
	TOS, HopLimit, Retries                int
	PartitionIndex, PeerLID               int
	FlowLabels                            []uint32 // The QPs take them in turn.
	LinkLayer                             uint8    // If it is not 0, it stands in for the port's.
	IPv6GID, DualPort                     bool
	Multicast                             bool
	Group                                 netip.Addr // The multicast group that this end receives from, if -M gives one.

	Size                      int
	All                       bool
	Iterations                int64 // The count for each QP.
	Duration, Margin          time.Duration
	Infinite                  bool
	Bidirectional             bool
	CompareSwap               bool
	Reversed                  bool // The server sends, or makes the requests.
	Immediate, SendImmediate  bool // Writes, or sends, carry an immediate.
	Validate, DebugValidation bool
	WarmUp                    bool
	Gap                       time.Duration // The pause before each post of a latency test.
	Hold                      time.Duration // How long the queues are kept after the run.

	Pairs, Threads       int
	TxDepth, RxDepth     int
	Moderation, PostList int
	RecvList, PollBatch  int // The receives in each post, and the most completions that a poll takes.
	Inline, Reads        int
	Events, SRQ, NoLock  bool
	Vector               int
	NoReorder            bool // It is only sent in the negotiation, since receives are always consumed in order.

	RateLimit    float64 // In RateUnit.
	RateUnit     RateUnit
	HardwareRate bool // The device keeps to the limit, and the sends are not paced.
	Burst        int  // Paced sends leave this many at a time.

	NUMANode int
	Cores    []int
	NoNUMA   bool

	MemorySettings

	NoPeak, CPU               bool
	Sorted, Unsorted          bool // Every latency sample is printed (-H, -U).
	Gigabits, Cycles          bool
	ReportBoth, ReportPerPort bool
	Counters                  []string // The paths under the port's folder in sysfs whose rise follows each row (-W).
	Output                    Output

	MinBandwidth, MinRate float64 // The floors (-w, -y), in the units that are printed.

	// Resolve sets these.
	given             *Settings // The settings as they were before Resolve.
	notes             []string  // Remarks on flags that have no effect.
	offeredIterations int64     // The count that is sent in the negotiation.
	defaultRxDepth    bool      // RxDepth was not given, so it may be lowered to the device's limit.
}

// Defaults returns the settings of a program that is given no flag.
func Defaults(p Program) Settings {
	return Settings{
		Program: p, Port: 18515, Timeout: 30 * time.Second, MaxMemory: math.MaxInt,
		DevicePort: 1, GIDIndex: Unset, Service: ibverbs.RC, QPTimeout: defaultQPTimeout,
		Margin: Unset, Pairs: 1, Threads: 1, PostList: 1, Inline: Unset, Vector: Unset,
		TOS: Unset, HopLimit: 255, Retries: maxRetries, NUMANode: Unset, MemorySettings: MemorySettings{GPU: Unset},
	}
}

// client reports whether this end makes the control connection, and speaks first on it.
func (s *Settings) client() bool { return s.Server != "" }

// requester reports whether this end is the one that posts, in a run where only one does.
func (s *Settings) requester() bool { return s.client() != s.Reversed }

// reliable reports whether a lost message is sent again.
func (s *Settings) reliable() bool { return s.Service != ibverbs.UC && s.Service != ibverbs.UD }

// connectionless reports whether each work request names its destination.
func (s *Settings) connectionless() bool { return s.Service == ibverbs.UD || s.Service == ibverbs.SRD }

// opcode returns the opcode of the test's work requests, unless they are atomic.
func (s *Settings) opcode() int32 {
	switch {
	case s.Verb == Read:
		return ibverbs.OpRead
	case s.Immediate:
		return ibverbs.OpWriteImmediate
	case s.Verb == Write:
		return ibverbs.OpWrite
	case s.SendImmediate:
		return ibverbs.OpSendImmediate
	}
	return ibverbs.OpSend
}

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
func (s *Settings) sends() bool    { return s.requester() || s.bothSend() }
func (s *Settings) receives() bool { return s.usesReceives() && (!s.requester() || s.bothSend()) }

// measures reports whether this end sees the messages, as all do but the target of one-sided operations.
func (s *Settings) measures() bool { return s.sends() || s.receives() }

// sizes lists the message sizes of the run, in rising order.
func (s *Settings) sizes() (all []int) {
	if !s.All || s.Size < 2 {
		return []int{s.Size}
	}
	for size := 2; size <= s.Size; size *= 2 {
		all = append(all, size)
	}
	return all
}

// Resolve fills in the defaults that do not depend on the device, and rejects flags that contradict each other.
func (s *Settings) Resolve() error {
	s.given = new(*s)
	s.CMControl, s.Retries = s.CMControl || s.CM, min(s.Retries, maxRetries)
	if s.TOS != Unset {
		s.TrafficClass = s.TOS
	}
	if s.DualPort {
		s.DevicePort, s.Pairs = 1, 2*s.Pairs
	}
	if s.Multicast {
		s.Service = ibverbs.UD
	}
	s.dropIgnoredFlags()
	if err := cmp.Or(s.multicastContradiction(), s.validationContradiction(), s.contradiction()); err != nil {
		return err
	}
	s.Immediate = s.Immediate || s.Validate && s.Verb == Write
	s.SRQ = s.SRQ || s.Service == ibverbs.XRC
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
	return cmp.Or(s.memoryContradiction(), s.checkHardwareRate(), s.resolveQueues())
}

func (s *Settings) resolveQueues() error {
	if s.Latency {
		s.TxDepth = cmp.Or(s.TxDepth, 1)
	}
	// On UC and UD, a message that finds no posted receive is lost. So by default there is a receive for every
	// message, as far as a completion queue can hold their completions.
	s.defaultRxDepth = s.RxDepth == 0
	if s.defaultRxDepth && !s.reliable() && !s.timed() {
		s.RxDepth = max(512, min(16000, 24000/s.Pairs))
	}
	s.TxDepth, s.RxDepth = cmp.Or(s.TxDepth, 128), cmp.Or(s.RxDepth, 512)
	if !s.timed() {
		s.TxDepth, s.RxDepth = int(min(int64(s.TxDepth), s.Iterations)), int(min(int64(s.RxDepth), s.Iterations))
	}
	if s.Validate {
		s.fitRing()
	}
	switch {
	case s.Service == ibverbs.SRD:
		s.Moderation = 1
	case s.Moderation != 0:
	case s.PostList > 1:
		s.Moderation = s.PostList
	case s.Latency || s.paced() || s.Size > 8192 && !s.All && s.Service != ibverbs.UD && !s.Events:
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
	return s.checkRecvList()
}

// checkRecvList makes sure that each QP has enough receives to fill a list, and that none is left over after a size.
func (s *Settings) checkRecvList() error {
	depth := s.RxDepth
	if s.SRQ {
		depth /= roundUp(s.Pairs, s.Threads) / s.Threads
	}
	switch {
	case s.RecvList <= 1 || !s.receives():
	case s.RecvList > depth:
		return fmt.Errorf("a list (--recv_post_list) of %d is longer than the %d receives (-r, at most -n) "+
			"of each queue pair", s.RecvList, depth)
	case s.Iterations%int64(s.RecvList) != 0:
		return fmt.Errorf("a list (--recv_post_list) of %d does not divide %d iterations (-n)", s.RecvList, s.Iterations)
	}
	return nil
}

// wantInline returns the number of bytes that a QP is asked to send inline.
func (s *Settings) wantInline() int {
	switch {
	case s.onGPU():
		return 0
	case s.Inline != Unset:
		return s.Inline
	case !s.pingPong() || s.Service == ibverbs.SRD && s.Verb == Write: // Only the newest EFA devices write inline.
		return 0
	case s.Verb == Write:
		return 220
	case s.Service == ibverbs.UD:
		return 188
	}
	return 236
}
