package main

import (
	"errors"
	"math"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// The values that ucx_perftest's flags take.
var (
	layouts       = []string{"contig", "iov"}
	uctLayouts    = []string{"short", "shortiov", "bcopy", "zcopy"}
	waitModes     = []string{"poll", "sleep"}
	readModes     = []string{"recv", "recv_data"}
	threadModes   = []string{"single", "serialized", "multi"}
	errorModes    = []string{"none", "peer", "failover"}
	foreignMemory = []string{"rocm", "rocm-managed", "rdma", "ze-host", "ze-device", "ze-managed", "gaudi"}
)

const (
	forUCT     = " has no effect: it is for tests of UCT."
	forKernels = " has no effect: it is for tests that a GPU's kernel runs."
)

var errKernels = errors.New("no test of Weft's is run by a GPU's kernel; " +
	"-m cuda moves a GPU's memory, and -t cuda_lat does so from a stream")

// declareUCX declares the rest of ucx_perftest's flags for a test, which have no effect in Weft.
func (f *caseFlags) declareUCX(set *pflag.FlagSet) {
	among := func(choices ...string) func(string) error {
		return func(s string) error { return oneOf(s, choices...) }
	}
	const always = " (Weft always does)"
	set.VarP(action("MODE", among(threadModes...)), "thread-mode", "M",
		"single, serialized or multi: allow calls from any thread"+always)
	errorMode := set.VarPF(action("MODE", among(errorModes...)), "errors", "e",
		"none, peer or failover, as in -efailover: notice a lost peer or rail"+always)
	errorMode.NoOptDefVal = "peer"
	set.BoolP("wakeup", "I", false, "let a wait sleep"+always)
	set.BoolP("passive", "o", false, "have a one-sided test's target call nothing"+always)
	set.BoolP("lazy-register", "B", false, "register memory only when it is used"+always)
	set.BoolP("keep-registered", "z", false, "register each buffer once, and not for each transfer"+always)

	// ucx_perftest takes these with a UCP test, and does nothing with them.
	anything, positive := func(string) error { return nil }, count(new(int64), 1, 1, math.MaxInt64).parse
	for _, idle := range []struct {
		name, letter, why string
		check             func(string) error
	}{
		{"uct-device", "d", forUCT + " WEFT_DEVICES chooses devices.", anything},
		{"uct-transport", "x", forUCT + " WEFT_TRANSPORTS chooses paths.", anything},
		{"uct-window", "W", forUCT, positive},
		{"uct-async", "A", forUCT, among("thread", "thread_spinlock", "thread_mutex", "signal")},
		{"kernel-level", "L", forKernels, among("thread", "warp", "block", "grid")},
		{"kernel-window", "F", forKernels, positive},
		{"kernel-channel", "Y", forKernels, func(s string) error {
			mode, _, _ := strings.Cut(s, ":")
			return oneOf(mode, "single", "random", "per-thread")
		}},
	} {
		hide(set, idle.name, idle.letter, func(s string) error {
			f.note("-" + idle.letter + idle.why)
			return idle.check(s)
		})
	}

	noDaemon := errors.New("there is no daemon to which Weft could hand its operations")
	hide(set, "accelerator", "a", func(string) error { return errKernels })
	hide(set, "daemon-local", "g", func(string) error { return noDaemon })
	hide(set, "daemon-remote", "G", func(string) error { return noDaemon })
}

// declareSetups declares ucx_perftest's other ways for two sides to meet.
func declareSetups(set *pflag.FlagSet) {
	const overTCP = "the two sides meet only over TCP, so start a server and give the client its address"
	hide(set, "mad", "K", func(string) error { return errors.New("there is no setup by MADs: " + overTCP) })
	hide(set, "mpi", "P", func(s string) error {
		if s == "0" {
			return nil
		}
		return errors.New("there is no setup by MPI: " + overTCP)
	})
}

func hide(set *pflag.FlagSet, name, letter string, parse func(string) error) {
	set.VarPF(action("VALUE", parse), name, letter, "").Hidden = true
}

// withoutBlocks makes the flag for threads refuse the form THREADS:BLOCKS.
func withoutBlocks(threads *value) *value {
	return &value{threads.kind, threads.text, func(s string) error {
		if strings.Contains(s, ":") {
			return errKernels
		}
		return threads.parse(s)
	}}
}

// attachOptional rewrites -efailover, which is how getopt takes a value that may
// be left out, as -e=failover, which is how pflag does.
func attachOptional(set *pflag.FlagSet, args []string) []string {
	args = slices.Clone(args)
	for i := 0; i < len(args) && args[i] != "--"; i++ {
		arg := args[i]
		if name, long := strings.CutPrefix(arg, "--"); long {
			if flag := set.Lookup(name); flag != nil && flag.NoOptDefVal == "" {
				i++ // The next argument is its value.
			}
			continue
		}
		for at := 1; at < len(arg) && arg[0] == '-'; at++ {
			flag, rest := set.ShorthandLookup(arg[at:at+1]), arg[at+1:]
			if flag != nil && flag.Value.Type() == "bool" {
				continue
			}
			switch {
			case flag == nil:
			case flag.NoOptDefVal == "" && rest == "":
				i++
			case flag.NoOptDefVal != "" && rest != "" && rest[0] != '=':
				args[i] = arg[:at+1] + "=" + rest
			}
			break
		}
	}
	return args
}
