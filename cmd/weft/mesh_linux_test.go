package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/mesh"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// failing has the flags for a mesh that waits for a timeout. The timeout must still be far longer than
// a loaded machine holds up a healthy rank.
const failing = " --json -s 64k --duration 10ms --timeout 5s --slow-factor off"

// ranks returns the process ids of the ranks that the command spawns, once its rounds have begun.
// Rank 0's is left 0.
func (c *command) ranks(size int) []int {
	c.Helper()
	pids := make([]int, size)
	eventually(c.T, "the ranks are spawned", func() bool {
		dirs, _ := filepath.Glob("/proc/[0-9]*")
		for _, dir := range dirs {
			pid, _ := strconv.Atoi(filepath.Base(dir))
			if s := stat(pid); len(s) > 1 && s[1] == strconv.Itoa(c.cmd.Process.Pid) {
				environ, _ := os.ReadFile(dir + "/environ")
				_, text, _ := strings.Cut(string(environ), "WEFT_RANK=")
				rank := 0
				if _, err := fmt.Sscanf(text, "%d", &rank); err == nil {
					pids[rank] = pid
				}
			}
		}
		return !slices.Contains(pids[1:], 0)
	})
	// Before the rounds, a rank maps only its link to rank 0, or two such links if their dials cross.
	eventually(c.T, "the rounds begin", func() bool {
		maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pids[size-1]))
		files := map[string]bool{}
		for line := range strings.Lines(string(maps)) {
			if strings.Contains(line, "/memfd:") {
				files[strings.Fields(line)[4]] = true
			}
		}
		return len(files) > 2
	})
	return pids
}

func pairOf(r *mesh.Report, from, to int) mesh.Pair {
	return r.Pairs[slices.IndexFunc(r.Pairs, func(p mesh.Pair) bool { return p.From == from && p.To == to })]
}

func signalRank(t *testing.T, pid int, sig syscall.Signal) {
	t.Helper()
	if err := syscall.Kill(pid, sig); err != nil {
		t.Fatal(err)
	}
}

func TestMeshGoesOnPastADeadRank(t *testing.T) {
	t.Parallel()
	for sig, status := range map[syscall.Signal]mesh.Status{
		syscall.SIGKILL: mesh.Lost, syscall.SIGTERM: mesh.Lost, syscall.SIGSTOP: mesh.Silent,
	} {
		t.Run(sig.String(), func(t *testing.T) {
			t.Parallel()
			c := start(t, "mesh --spawn 5"+failing+" --duration 100ms")
			pids := c.ranks(5)
			signalRank(t, pids[3], sig)
			r := c.meshReport(exitFailed)
			// The figures from before the signal are kept.
			unmeasured := func(p mesh.Pair) bool { return (p.From == 3 || p.To == 3) && p.Bandwidth == nil }
			finds(t, r, mesh.DeadRank, []int{3}, unmeasured)
			if r.Ranks[3].Status != status || pairOf(r, 3, 4).Status != mesh.Skipped && pairOf(r, 3, 0).Status != mesh.Skipped {
				t.Errorf("the report is\n%s", &c.stdout)
			}
			if i := slices.IndexFunc(pids[1:], running); i >= 0 {
				t.Errorf("rank %d outlives the command", i+1)
			}
		})
	}
}

func running(pid int) bool { return !gone(pid) }

func TestMeshLeavesNoRankBehind(t *testing.T) {
	t.Parallel()
	for _, interrupt := range []bool{true, false} {
		c := start(t, "mesh --json --spawn 5 --duration 300ms")
		pids := c.ranks(5)
		signalRank(t, pids[2], syscall.SIGSTOP)
		if !interrupt {
			signalRank(t, c.cmd.Process.Pid, syscall.SIGKILL)
			c.wait(-1)
		} else {
			c.ctrlC()
			if r := c.meshReport(exitInterrupted); !r.Interrupted || len(r.Findings) > 0 {
				t.Errorf("after Ctrl+C: %s", r.Summary())
			}
		}
		eventually(t, "the ranks end", func() bool { return !slices.ContainsFunc(pids[1:], running) })
	}
}

// rankLine is the command line of a rank that is started by hand. Only rank 0 has flags.
func rankLine(rendezvous string, rank, size int, flags string) string {
	if rank > 0 {
		flags = ""
	}
	return fmt.Sprintf("WEFT_TRANSPORTS=tcp WEFT_SECRET=%s WEFT_RENDEZVOUS=%s WEFT_RANK=%d WEFT_SIZE=%d mesh %s",
		strings.Repeat("mesh", 8), rendezvous, rank, size, flags)
}

// reportOf returns the first rank's report. The others must succeed, and print no report.
func reportOf(ranks []*command, status int) *mesh.Report {
	ranks[0].Helper()
	r := ranks[0].meshReport(status)
	for _, c := range ranks[1:] {
		if text := c.wait(0); text != "" || c.stdout.Len() > 0 {
			c.Errorf("a rank other than 0 printed %q and %q", &c.stdout, text)
		}
	}
	return r
}

func TestMeshGoesOnWithoutAnAbsentRank(t *testing.T) {
	t.Parallel()
	testproc.Isolate(t, func(*testproc.Host) {
		var ranks []*command
		for _, rank := range []int{3, 1, 0} {
			ranks = slices.Insert(ranks, 0, start(t, rankLine("127.0.0.1:7000", rank, 4, "--join-timeout 8s"+failing)))
		}
		r := reportOf(ranks, exitFailed)
		finds(t, r, mesh.DeadRank, []int{2}, func(p mesh.Pair) bool { return p.From == 2 || p.To == 2 })
		p := pairOf(r, 0, 2)
		if r.Ranks[2].Status != mesh.Absent || r.Ranks[2].Host != nil || p.Transport != nil || p.Latency.P50 != nil {
			t.Errorf("the rank is %+v, and a pair of it %+v", r.Ranks[2], p)
		}
	})
}

func TestMeshNamesARankThatLacksSharedMemory(t *testing.T) {
	t.Parallel()
	testproc.Isolate(t, func(*testproc.Host) {
		var ranks []*command
		for rank, transports := range []string{"shm,tcp", "shm,tcp", "tcp"} {
			line := rankLine("127.0.0.1:7000", rank, 3, "--json --slow-factor off"+briefly)
			ranks = append(ranks, start(t, strings.Replace(line, "=tcp", "="+transports, 1)))
		}
		r := reportOf(ranks, exitMissed)
		f := finds(t, r, mesh.WrongTransport, []int{2}, func(p mesh.Pair) bool { return p.From == 2 || p.To == 2 })
		if !strings.Contains(f.Message, "uses tcp in place of shm, in 4 pairs: it is not listed in WEFT_TRANSPORTS") {
			t.Error(f.Message)
		}
	})
}

// acrossHosts runs a rank on each of 8 hosts on a bridge, after harm has set up a fault among them.
// The host of rank N has the device eth and the address 10.8.0.1N.
func acrossHosts(
	t *testing.T, here *testproc.Host, flags string, status int, harm func(hosts []*testproc.Host),
) *mesh.Report {
	t.Helper()
	here.Run("ip link add name switch up type bridge")
	hosts, ranks := make([]*testproc.Host, 8), make([]*command, 8)
	for rank := range hosts {
		hosts[rank] = testproc.NewHost(t)
		here.Plug(hosts[rank], "switch", fmt.Sprint("10.8.0.1", rank))
	}
	harm(hosts)
	for rank, host := range hosts {
		host.Do(func() { ranks[rank] = start(t, rankLine("10.8.0.10:7000", rank, len(hosts), flags)) })
	}
	return reportOf(ranks, status)
}

// slowly has the flags for a link of 8 Mbit/s, which is far slower than the race detector makes a
// healthy link on a loaded machine. Only the CPUs limit the other links, so they are less even than a network's.
const slowly = "--json -s 64k --duration 20ms --timeout 40s --slow-factor 3"

func TestMeshSinglesOutASlowLink(t *testing.T) {
	testproc.Isolate(t, func(here *testproc.Host) {
		r := acrossHosts(t, here, slowly, exitMissed, func(hosts []*testproc.Host) {
			hosts[5].Run("tc qdisc add dev eth root handle 1: htb")
			hosts[5].Run("tc class add dev eth parent 1: classid 1:1 htb rate 8mbit")
			hosts[5].Run("tc filter add dev eth parent 1: protocol ip u32 match ip dst 10.8.0.12 flowid 1:1")
		})
		f := finds(t, r, mesh.SlowLink, []int{5, 2}, func(p mesh.Pair) bool { return p.From == 5 && p.To == 2 })
		if f.Direction != mesh.Out {
			t.Errorf("the direction is %s", f.Direction)
		}
	})
}

func TestMeshSinglesOutASlowNode(t *testing.T) {
	testproc.Isolate(t, func(here *testproc.Host) {
		r := acrossHosts(t, here, slowly, exitMissed, func(hosts []*testproc.Host) {
			hosts[6].Run("tc qdisc add dev eth root tbf rate 8mbit burst 4k limit 1m")
		})
		f := finds(t, r, mesh.SlowRank, []int{6}, func(p mesh.Pair) bool { return p.From == 6 })
		if f.Direction != mesh.Out || !slices.Equal(f.Devices, []string{"eth"}) || len(f.Hosts) != 1 {
			t.Errorf("the finding is %+v", f)
		}
	})
}

// Both directions of every link go through one bottleneck here, so a figure that was taken while the other streams
// stood still would be too high.
func TestMeshRunsTheStreamsOfAPatternAtOnce(t *testing.T) {
	t.Parallel()
	testproc.Isolate(t, func(here *testproc.Host) {
		const mebibytes = 16e6 / 8 / (1 << 20)
		here.Run("ip link set lo mtu 1500")
		here.Run("tc qdisc add dev lo root tbf rate 16mbit burst 2k limit 1m")
		const line = "WEFT_TRANSPORTS=tcp mesh --json --slow-factor off -s 16k --duration 60ms --timeout 40s"
		// Each direction has its own clock, so a rank that is held up while it sends can raise the sum of one run.
		for try := 1; ; try++ {
			both := start(t, line+" --spawn 2 --pattern both-ways").meshReport(0)
			if sum := *both.Pairs[0].Bandwidth + *both.Pairs[1].Bandwidth; sum <= 1.6*mebibytes {
				break
			} else if try == 3 {
				t.Fatalf("the two directions add up to %v MiB/s", sum)
			}
		}
		for _, in := range start(t, line+" --spawn 3 --pattern incast").meshReport(0).Incasts {
			if in.Total > 1.05*mebibytes {
				t.Errorf("an incast is %+v", in)
			}
		}
	})
}

func TestMeshGoesOnPastADeadLink(t *testing.T) {
	t.Parallel()
	testproc.Isolate(t, func(here *testproc.Host) {
		r := acrossHosts(t, here, failing, exitFailed, func(hosts []*testproc.Host) {
			hosts[3].Run("nft add table ip t ; add chain ip t in { type filter hook input priority 0 ; } ; " +
				"add rule ip t in ip saddr 10.8.0.16 drop")
		})
		onLink := func(p mesh.Pair) bool { return min(p.From, p.To) == 3 && max(p.From, p.To) == 6 }
		finds(t, r, mesh.DeadLink, []int{3, 6}, onLink)
		if p := pairOf(r, 6, 3); p.Status != mesh.Failed || p.Bandwidth != nil || p.Latency.Mean != nil {
			t.Errorf("the pair is %+v", p)
		}
	})
}
