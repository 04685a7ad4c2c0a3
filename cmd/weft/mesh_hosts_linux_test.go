package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/mesh"
)

// These tests run on the first guest of scripts/rdma-vm --two. The guests are named first and second, and each has the
// ports rxe0:1 and rxe1:1, on the interfaces d0 and d1. Their timings mean nothing, so no test judges one.

const secondGuest = "203.0.113.2"

// guests runs jobs on the two guests, with rank 0 on the first.
type guests struct{ *testing.T }

func twoGuests(t *testing.T) guests {
	t.Helper()
	if os.Getenv("WEFT_TEST_PEER") != secondGuest {
		t.Skip("it runs in scripts/test-rdma.sh hosts")
	}
	g := guests{t}
	if name, _ := os.Hostname(); name != "first" {
		g.run("echo first >/proc/sys/kernel/hostname")
		g.onSecond("echo second >/proc/sys/kernel/hostname")
	}
	return g
}

func (g guests) run(script string) {
	g.Helper()
	if text, err := exec.Command("bash", "-c", script).CombinedOutput(); err != nil {
		g.Fatalf("%s: %v\n%s", script, err, text)
	}
}

func (g guests) onSecond(script string) {
	g.Helper()
	g.run("on-host " + secondGuest + " '" + script + "'")
}

// harmSecond changes the second guest until the test ends.
func (g guests) harmSecond(script, undo string) {
	g.Helper()
	g.Cleanup(func() { g.onSecond(undo) })
	g.onSecond(script)
}

// cutRail drops the RoCE packets that arrive on the second rail after the first few. Its ports stay active.
func (g guests) cutRail(after int) {
	g.Helper()
	g.harmSecond(`nft "add table inet cut; add chain inet cut in { type filter hook input priority 0; }; `+
		`add rule inet cut in iifname d1 udp dport 4791 numgen inc mod 1000000000 >= `+strconv.Itoa(after)+` drop"`,
		"nft delete table inet cut")
}

// start begins a job. Rank 0 has the flags. The second guest has a rank for each prefix, which begins its command line.
func (g guests) start(flags string, prefixes ...string) (report func(status int) *mesh.Report) {
	g.Helper()
	variables := func(rank int) string {
		return fmt.Sprintf("WEFT_SECRET=%s WEFT_RENDEZVOUS=203.0.113.1:7000 WEFT_RANK=%d WEFT_SIZE=%d "+
			"WEFT_HANDSHAKE_TIMEOUT=30s", strings.Repeat("mesh", 8), rank, 1+len(prefixes))
	}
	self, _ := os.Executable()
	for i, prefix := range prefixes {
		line := fmt.Sprintf("%s=1 %s %s %q mesh", asCommand, variables(i+1), prefix, self)
		other := exec.Command("on-host", secondGuest, line)
		other.Stderr = os.Stderr
		if err := other.Start(); err != nil {
			g.Fatal(err)
		}
		g.Cleanup(func() {
			if err := other.Wait(); err != nil {
				g.Errorf("rank %d: %v", i+1, err)
			}
		})
	}
	c := start(g.T, variables(0)+" mesh --json --slow-factor off --duration 10ms -s 128k --timeout 60s "+flags)
	return func(status int) *mesh.Report {
		g.Helper()
		r := c.meshReport(status)
		g.Log(r.Summary())
		return r
	}
}

// names requires one finding, of that kind and with those hosts and devices, whose message has the words.
func names(t *testing.T, r *mesh.Report, kind mesh.Fault, hosts, devices string, words ...string) {
	t.Helper()
	if len(r.Findings) != 1 {
		t.Fatalf("want only a %s, but: %s", kind, r.Summary())
	}
	f := r.Findings[0]
	if f.Kind != kind || strings.Join(f.Hosts, " ") != hosts || strings.Join(f.Devices, " ") != devices {
		t.Errorf("want a %s of %q and %q, but the finding is %+v", kind, hosts, devices, f)
	}
	for _, word := range slices.Concat(words, f.Hosts, f.Devices) {
		if !strings.Contains(f.Message, word) {
			t.Errorf("%q lacks %q", f.Message, word)
		}
	}
}

func TestGuestsMeshIsHealthyOnTwoRails(t *testing.T) {
	r := twoGuests(t).start("--expect-transport verbs --min-bandwidth 0.0000001%", "")(0)
	for _, p := range r.Pairs {
		if *p.Transport != "verbs" || len(p.FromPorts) != 2 || p.PortRate != 200 || *p.FromHost == *p.ToHost {
			t.Errorf("a pair is %+v", p)
		}
	}
	if h := r.Hosts[1]; h.Name != "second" || len(h.Ports) != 2 || !h.Inspected {
		t.Errorf("the second host is %+v", h)
	}
}

func TestGuestsMeshNamesARankWithNoRDMA(t *testing.T) {
	r := twoGuests(t).start("", "WEFT_LIBIBVERBS=no-such-library")(exitMissed)
	names(t, r, mesh.WrongTransport, "second", "rxe0:1 rxe1:1", "Rank 1", "tcp in place of verbs", "no-such-library")
}

func TestGuestsMeshNamesAPortThatIsDown(t *testing.T) {
	g := twoGuests(t)
	g.harmSecond("ip link set d1 down",
		"ip link set d1 up; until rdma link show rxe1/1 | grep -q ACTIVE; do sleep .1; done")
	names(t, g.start("", "")(exitMissed), mesh.PortDown, "second", "rxe1:1", "DOWN", "active on first")
}

func TestGuestsMeshNamesAPortAtALowerRate(t *testing.T) {
	g := twoGuests(t)
	g.harmSecond("ethtool -s d1 speed 10000 duplex full", "ethtool -s d1 speed 100000 duplex full")
	names(t, g.start("", "")(exitMissed), mesh.SlowPort, "second", "rxe1:1", "at 10 Gb/s", "first has it at 100 Gb/s")
}

func TestGuestsMeshNamesARailThatIsLostAndTheCountersThatRose(t *testing.T) {
	g := twoGuests(t)
	g.cutRail(60) // Setting the rail up takes fewer packets, and its part of one message takes more.
	page := filepath.Join(t.TempDir(), "mesh.html")
	r := g.start("-s 1M --html "+page, "")(exitMissed)
	names(t, r, mesh.RailDown, "first second", "rxe1:1", "has lost a rail during the run")
	i := slices.IndexFunc(r.Counters, func(rise counters.Rise) bool { return rise.Device == "rxe1" && rise.Host != "" })
	if i < 0 {
		t.Fatalf("these counters rose: %v", r.Counters)
	}
	if html, _ := os.ReadFile(page); !strings.Contains(string(html), "<td>"+r.Counters[i].Counter+"</td>") {
		t.Errorf("the page lacks %v", r.Counters[i])
	}
}

func TestGuestsMeshNamesARankWhoseMessagesAreCopied(t *testing.T) {
	const limited = "prlimit --memlock=2500000 setpriv --bounding-set -ipc_lock"
	r := twoGuests(t).start("-s 2M --duration 1ms", limited)(exitMissed)
	names(t, r, mesh.Copied, "second", "rxe0:1 rxe1:1", "Rank 1", "locked memory")
}

func TestGuestsMeshGoesRailByRail(t *testing.T) {
	g := twoGuests(t)
	r := g.start("--by rail --pattern both-ways", "")(0)
	var pairs []string
	for _, p := range r.Pairs {
		pairs = append(pairs, fmt.Sprint(*p.FromHost, " ", p.FromDevice, p.FromPorts, " ",
			*p.ToHost, " ", p.ToDevice, p.ToPorts))
	}
	want := []string{
		"first rxe0:1[rxe0:1] second rxe0:1[rxe0:1]", "second rxe0:1[rxe0:1] first rxe0:1[rxe0:1]",
		"first rxe1:1[rxe1:1] second rxe1:1[rxe1:1]", "second rxe1:1[rxe1:1] first rxe1:1[rxe1:1]",
	}
	if !slices.Equal(pairs, want) {
		t.Errorf("the pairs are %q", pairs)
	}
}

func TestGuestsMeshFindsADeadRailRailByRail(t *testing.T) {
	g := twoGuests(t)
	g.cutRail(0)
	r := g.start("--by rail --pattern incast", "")(exitFailed)
	names(t, r, mesh.DeadLink, "first second", "rxe1:1", "is dead: verbs: rxe1:1:", "no answer")
	if len(r.Incasts) != 2 || r.Incasts[0].ToDevice != "rxe0:1" {
		t.Errorf("the incasts are %+v", r.Incasts)
	}
}
