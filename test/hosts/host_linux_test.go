package hosts

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

// host is one of the two machines. The tests run on the first.
type host int

const (
	first host = iota
	second
)

var bothHosts = []host{first, second}

func (h host) String() string { return []string{"the first host", "the second host"}[h] }

// command returns a command that runs a line of shell on h.
func (h host) command(ctx context.Context, line string) *exec.Cmd {
	args := []string{"sh", "-c", line}
	if h == second {
		args = append(strings.Fields(cmp.Or(os.Getenv("WEFT_TEST_SSH"), "ssh")), peerName, line)
	}
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // An interrupt must not end a command that restores a port.
	cmd.WaitDelay = 5 * time.Second
	return cmd
}

// run runs a line of shell on h, and returns its output. It also works in a test's clean-up.
func (h host) run(t *testing.T, format string, args ...any) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), time.Minute)
	defer cancel()
	line := fmt.Sprintf(format, args...)
	cmd := h.command(ctx, "PATH=$PATH:/usr/sbin:/sbin; "+line)
	var complaint bytes.Buffer
	cmd.Stderr = &complaint
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("on %v, %s: %v: %s", h, line, err, &complaint)
	}
	return strings.TrimSpace(string(out))
}

// quote makes s one word of a shell's command.
func quote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }

// port is one host's end of a rail.
type port struct {
	host    host
	device  string
	number  string
	gid     string     // The GID's index.
	address netip.Addr // This and the network interface are for RoCE only.
	netdev  string
}

// parsePort reads a rail's name, such as "rxe0:1:1, RoCE v2, 192.0.2.1, inline up to 124 bytes".
func parsePort(name string) (p port, ok bool) {
	fields := strings.Split(name, ", ")
	parts := strings.Split(fields[0], ":")
	if len(parts) != 3 || len(fields) < 3 {
		return port{}, false
	}
	address, _ := netip.ParseAddr(fields[2])
	return port{device: parts[0], number: parts[1], gid: parts[2], address: address}, true
}

func (p port) String() string {
	return fmt.Sprintf("%s:%s:%s of %v", p.device, p.number, p.gid, p.host)
}

func (p port) folder() string { return "/sys/class/infiniband/" + p.device + "/ports/" + p.number }

// findNetdev returns the network interface of a port of this process's host, or "" if it has none.
func (p port) findNetdev() string {
	name, _ := os.ReadFile(p.folder() + "/gid_attrs/ndevs/" + p.gid) // It fails on InfiniBand.
	return strings.TrimSpace(string(name))
}

// packetsSent reads the counter of a port of the first host. A card has the first file, and soft-RoCE the second.
func (p port) packetsSent(t *testing.T) int {
	t.Helper()
	for _, file := range []string{"/counters/port_xmit_packets", "/hw_counters/sent_pkts"} {
		text, _ := os.ReadFile(p.folder() + file) // Without the file, there is no number.
		if n, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil {
			return n
		}
	}
	t.Skipf("%v has no counter of packets", p)
	return 0
}

// setMTU changes the MTU of the port's interface until the test ends.
func (p port) setMTU(t *testing.T, mtu int) {
	t.Helper()
	old := p.host.run(t, "cat /sys/class/net/%s/mtu", p.netdev)
	if n, _ := strconv.Atoi(old); n <= mtu {
		t.Skipf("the MTU of %v is only %s", p, old)
	}
	t.Cleanup(func() { p.host.run(t, "ip link set %s mtu %s", p.netdev, old) })
	p.host.run(t, "ip link set %s mtu %d", p.netdev, mtu)
}

// unplug takes the port's interface down until plug is called or the test ends. The kernel then drops the
// interface's routes, so plug restores them.
func (p port) unplug(t *testing.T) (plug func()) {
	t.Helper()
	routes := p.host.run(t, `f=$(mktemp) && ip -4 route save table all dev %s >"$f" && echo "$f"`, p.netdev)
	down := true
	plug = func() {
		if down {
			down = false
			p.host.run(t, "ip link set %s up && ip route restore <%s && rm %[2]s", p.netdev, quote(routes))
		}
	}
	t.Cleanup(plug)
	p.host.run(t, "ip link set %s down", p.netdev)
	return plug
}

// drop has h drop the RoCE packets that arrive and match an expression of nft, until the test ends or stop is called.
// That returns how many were dropped. A card's packets bypass this filter.
func (h host) drop(t *testing.T, match string) (stop func() int) {
	t.Helper()
	const hook = "type filter hook prerouting priority 0"
	h.run(t, "nft 'table ip weft { chain in { %s; udp dport 4791 %s counter drop; }; }'", hook, match)
	dropped := -1
	stop = func() int {
		if dropped < 0 {
			_, count, _ := strings.Cut(h.run(t, "nft list table ip weft && nft delete table ip weft"), "counter packets")
			if _, err := fmt.Sscan(count, &dropped); err != nil {
				t.Fatalf("nft lists no counter: %v", err)
			}
		}
		return dropped
	}
	t.Cleanup(func() { stop() })
	return stop
}
