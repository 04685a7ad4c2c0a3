package hosts

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// These tests change nothing on the hosts.

func TestTrafficUsesEveryRail(t *testing.T) {
	p := connect(t, "verbs")
	p.requireNative(p.rails)
	for _, rail := range p.rails { // bench/rdma.sh measures the rail of the first of these lines.
		t.Logf("%v to %v%s", rail[first], rail[second], p.describeRoute(rail))
	}
	for _, rail := range p.state(first).Path.Rails {
		if rail.Reason != "" {
			t.Errorf("%s is not in use: %s", rail.Name, rail.Reason)
		}
	}
}

const routed = ", routed"

// describeRoute says whether a rail over RoCE crosses a router.
func (p *pair) describeRoute(rail [2]port) string {
	p.Helper()
	from, to := rail[first], rail[second]
	if !to.address.IsGlobalUnicast() {
		return ""
	}
	route := first.run(p.T, "ip route get %v from %v oif %s", to.address, from.address, from.netdev)
	if strings.Contains(route, " via ") {
		return routed
	}
	return ", in one subnet"
}

func TestDSCPOnTheWireByDefault(t *testing.T) { requireDSCP(t, "", 26) }

func TestDSCPOnTheWireAsSet(t *testing.T) { requireDSCP(t, "160", 40) }

// requireDSCP requires that with that traffic class, every packet that it sees on each rail has that DSCP.
func requireDSCP(t *testing.T, class string, dscp int) {
	needPeer(t)
	if _, err := exec.LookPath("tcpdump"); err != nil {
		t.Skip("it needs tcpdump on the first host")
	}
	if os.Getuid() != 0 {
		t.Skip("it needs root on the first host, to capture packets")
	}
	t.Setenv("WEFT_TRAFFIC_CLASS", class)
	p := connect(t, "verbs")
	for _, rail := range p.rails {
		if !rail[first].address.Is4() {
			t.Skipf("it needs RoCE over IPv4, which %v does not use", rail[first])
		}
		seen := p.capture(rail)
		for _, from := range rail {
			counts := seen[from.address.String()]
			if len(counts) == 0 {
				t.Skipf("tcpdump sees no packet from %v: a card's packets bypass the kernel, "+
					"so it needs a libpcap that can capture on RDMA devices", from)
			}
			if len(counts) > 1 || counts[dscp] == 0 {
				t.Fatalf("%v sent these numbers of packets by DSCP: %v; want only DSCP %d", from, counts, dscp)
			}
		}
	}
	t.Logf("DSCP %d, in both directions on %d rails", dscp, len(p.rails))
}

// packetLines matches what tcpdump -v prints for a packet, and yields its type of service and its source.
var packetLines = regexp.MustCompile(`\(tos 0x([0-9a-f]+).*\n\s+([0-9.]+)\.\d+ >`)

// capture runs traffic, and counts a rail's packets at the first host by source address and DSCP.
func (p *pair) capture(rail [2]port) map[string]map[int]int {
	p.Helper()
	const packets, mostRounds = "600", 10
	where := rail[first].netdev
	if !inGuests && strings.Contains(first.run(p.T, "tcpdump -D"), "."+rail[first].device+" ") {
		where = rail[first].device
	}
	// Opcode 0x81 is a congestion notification, which has a class of its own.
	filter := fmt.Sprintf("host %v and host %v and udp dst port 4791 and udp[8] != 0x81",
		rail[first].address, rail[second].address)
	cmd := exec.CommandContext(p.ctx, "tcpdump", "-i", where, "-pnvt", "-s", "96", "-c", packets, filter)
	var out strings.Builder
	cmd.Stdout = &out
	notes, err := cmd.StderrPipe()
	p.ok(err)
	p.ok(cmd.Start())
	var said string
	for lines := bufio.NewScanner(notes); !strings.Contains(said, "listening on") && lines.Scan(); {
		said += lines.Text() + " "
	}
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	if !strings.Contains(said, "listening on") {
		p.Skipf("tcpdump ended with %v: %s", <-ended, said)
	}
	for i := 0; i < mostRounds && len(ended) == 0; i++ {
		p.ok(p.side.exchange(p.ctx))
	}
	select {
	case err = <-ended:
	case <-time.After(3 * time.Second): // tcpdump gets its packets up to a second late.
		_ = cmd.Process.Signal(syscall.SIGINT) // It may have just ended.
		err = <-ended
	}
	p.ok(err)

	seen := map[string]map[int]int{}
	for _, m := range packetLines.FindAllStringSubmatch(out.String(), -1) {
		tos, err := strconv.ParseUint(m[1], 16, 8)
		p.ok(err)
		if seen[m[2]] == nil {
			seen[m[2]] = map[int]int{}
		}
		seen[m[2]][int(tos>>2)]++
	}
	return seen
}
