package hosts

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftcomm/weft"
)

// patience bounds the life of a pair. It is no speed target.
const patience = 3 * time.Minute

// pair is an endpoint between the two hosts, with a process of its own on the second.
type pair struct {
	*testing.T
	ctx  context.Context
	side *side

	// rails has the two ends, by host, of each rail that was in use at first, in the order of the first host's names.
	rails [][2]port

	close func()
}

func needPeer(t *testing.T) {
	t.Helper()
	if peerName == "" {
		t.Skip("it runs in scripts/test-rdma.sh and bench/rdma.sh")
	}
	if interrupted.Err() != nil {
		t.Skip("the run was interrupted")
	}
}

func needLeaveToDisrupt(t *testing.T) {
	t.Helper()
	needPeer(t)
	if os.Getenv("WEFT_TEST_DISRUPTIVE") == "" {
		t.Skip("it reconfigures ports, which was not asked for")
	}
}

// needGuests skips a test that only emulated hosts can run, for that reason.
func needGuests(t *testing.T, why string) {
	t.Helper()
	needPeer(t)
	if !inGuests {
		t.Skip(why)
	}
	needLeaveToDisrupt(t)
}

// connect is dial for a pair that, in the guests, must have both rails.
func connect(t *testing.T, transports string) *pair {
	t.Helper()
	p := dial(t, transports)
	if inGuests && len(p.rails) != 2 {
		t.Fatalf("a rail is missing: %s", p.paths())
	}
	return p
}

// dial returns a pair that is on verbs, and may use the transports in that list.
func dial(t *testing.T, transports string) *pair {
	t.Helper()
	needPeer(t)
	t.Setenv("WEFT_TRANSPORTS", transports)
	ctx, cancel := context.WithTimeout(interrupted, patience)
	t.Cleanup(cancel)
	p := &pair{T: t, ctx: ctx}

	secret := rand.Text()
	var err error
	p.side, err = openSide(secret)
	p.ok(err)
	t.Cleanup(func() { _ = p.side.node.Close() }) // A test that gets this far has its result.
	ep, err := p.side.node.Dial(ctx, p.startPeer(secret))
	p.ok(err)
	p.ok(p.side.begin(ctx, ep))

	mine, theirs := p.inUse(first), p.inUse(second)
	if len(mine) == 0 || len(mine) != len(theirs) {
		t.Fatalf("the hosts have no rails in common: %s", p.paths())
	}
	for i := range mine {
		p.rails = append(p.rails, [2]port{mine[i], theirs[i]})
	}
	slices.SortFunc(p.rails, func(a, b [2]port) int { return byName(a[first], b[first]) })
	return p
}

// startPeer starts the second host's process, and returns its address.
func (p *pair) startPeer(secret string) string {
	p.Helper()
	binary, err := os.Executable()
	p.ok(err)
	line := quote(binary) + " " + peerArgument
	for _, s := range settings() {
		line += " " + quote(s)
	}
	cmd := second.command(p.ctx, line)
	var complaint bytes.Buffer
	cmd.Stderr = &complaint
	input, err := cmd.StdinPipe()
	p.ok(err)
	output, err := cmd.StdoutPipe()
	p.ok(err)
	p.ok(cmd.Start())
	p.close = sync.OnceFunc(func() {
		_ = input.Close() // Wait has the outcome.
		if err := cmd.Wait(); err != nil {
			p.Errorf("the second host's process ended with %v: %s", err, &complaint)
		}
	})
	p.Cleanup(p.close)

	_, err = fmt.Fprintln(input, secret)
	p.ok(err)
	var port string
	if _, err := fmt.Fscanln(output, &port); err != nil {
		p.Fatalf("the second host's process gave no port: %v", err)
	}
	return net.JoinHostPort(peerName, port)
}

func (p *pair) ok(err error) {
	p.Helper()
	if err != nil {
		p.Fatal(err)
	}
}

func (p *pair) state(h host) (s state) {
	p.Helper()
	if h == first {
		return stateOf(p.side.ep)
	}
	reply, err := p.side.ep.CallAlloc(p.ctx, stateCall, nil, weft.Bytes(nil))
	p.ok(err)
	p.ok(json.Unmarshal(reply.Payload, &s))
	return s
}

func (p *pair) paths() string {
	p.Helper()
	return fmt.Sprintf("%v has %v. %v has %v", first, p.state(first).Path, second, p.state(second).Path)
}

// inUse returns h's ports of the rails that work.
func (p *pair) inUse(h host) (ports []port) {
	p.Helper()
	s := p.state(h)
	for _, rail := range s.Path.Rails {
		if port, ok := parsePort(rail.Name); ok && rail.Reason == "" {
			port.host, port.netdev = h, s.Netdevs[rail.Name]
			ports = append(ports, port)
		}
	}
	return ports
}

func byName(a, b port) int { return strings.Compare(a.folder(), b.folder()) }

func (p *pair) usesExactly(h host, rails [][2]port) bool {
	p.Helper()
	ports := p.inUse(h)
	for _, rail := range rails {
		if !slices.ContainsFunc(ports, func(q port) bool { return byName(q, rail[h]) == 0 }) {
			return false
		}
	}
	return len(ports) == len(rails)
}

// awaitRails waits until both hosts use exactly these rails.
func (p *pair) awaitRails(rails [][2]port) {
	p.Helper()
	for _, h := range bothHosts {
		for !p.usesExactly(h, rails) {
			if p.ctx.Err() != nil {
				p.Fatalf("%v never had just the rails %v: %v", h, rails, p.side.ep.Path())
			}
			time.Sleep(200 * time.Millisecond)
		}
	}
}

// during calls act under traffic, which begins a whole round before it and ends a whole round after it.
func (p *pair) during(act func()) {
	p.Helper()
	p.ok(p.side.exchange(p.ctx))
	outer := p.ctx
	ctx, cancel := context.WithCancel(outer)
	defer cancel()
	var acted atomic.Bool
	var traffic sync.WaitGroup
	traffic.Go(func() {
		for last := false; !last; {
			last = acted.Load()
			if err := p.side.exchange(ctx); err != nil {
				p.Errorf("%v. The path is %v", err, p.side.ep.Path())
				cancel()
				return
			}
		}
	})
	defer func() {
		acted.Store(true)
		traffic.Wait()
		p.ctx = outer
		if p.Failed() {
			p.FailNow()
		}
	}()
	p.ctx = ctx
	act()
}

// requireNative runs some rounds, and requires that the devices move all their large transfers, over each of the rails.
func (p *pair) requireNative(rails [][2]port) {
	p.Helper()
	const rounds = 2
	before := [2]state{p.state(first), p.state(second)}
	var packets []int
	for _, rail := range rails {
		packets = append(packets, rail[first].packetsSent(p.T))
	}
	for range rounds {
		p.ok(p.side.exchange(p.ctx))
	}
	for _, h := range bothHosts {
		// In a round, a side sends and receives two zero-copy messages, and makes a put and a get.
		was, is := before[h].RDMA, p.state(h).RDMA
		if is.Native != was.Native+2*rounds || is.ZeroCopy < was.ZeroCopy+4*rounds || is.RailsLost != was.RailsLost {
			p.Fatalf("in %d rounds, the counts of %v went from %+v to %+v: %s", rounds, h, was, is, p.paths())
		}
	}
	// In a round, the first host sends a large message, a put and the answer to a get. No packet has over 4 KiB.
	share := rounds * 3 * large / 4096 / len(rails)
	for i, rail := range rails {
		if sent := rail[first].packetsSent(p.T) - packets[i]; sent < share*3/4 {
			p.Fatalf("%v sent %d packets, though its share is about %d", rail[first], sent, share)
		}
	}
}

// needOwnInterfaces skips the test unless it can reconfigure every rail's interfaces, and restore them.
func (p *pair) needOwnInterfaces() {
	p.Helper()
	far := [2]net.Addr{p.side.ep.RemoteAddr(), p.side.ep.LocalAddr()}
	for _, h := range bothHosts {
		const ask = "id -u && ip -o route get %s && ip -6 -o addr show scope global permanent"
		user, rest, _ := strings.Cut(h.run(p.T, ask, far[h].(*net.TCPAddr).IP), "\n")
		route, ipv6, _ := strings.Cut(rest, "\n")
		if user != "0" {
			p.Skipf("it needs root on %v", h)
		}
		for _, rail := range p.rails {
			switch port := rail[h]; {
			case !port.address.Is4():
				p.Skipf("it needs RoCE over IPv4, which %v does not use", port)
			case slices.Contains(strings.Fields(route), port.netdev):
				p.Skipf("%v also carries the connection between the hosts; name the peer by another network's address", port)
			case slices.Contains(strings.Fields(ipv6), port.netdev):
				p.Skipf("%v has an IPv6 address, which it would lose", port)
			}
		}
	}
}
