package verbs

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/testing/testhost"
)

// host parses addresses such as "a=10.0.0.1/24". A star marks the handshake's, "ib" an
// InfiniBand port, and "v1" that version of RoCE. The device s is a slow one.
func host(text string) (all []address) {
	for _, field := range strings.Fields(text) {
		name, rest, _ := strings.Cut(strings.TrimSuffix(field, "*"), "=")
		prefix := netip.MustParsePrefix(rest)
		a := address{
			Device: name[:1], Port: 1, GID: netip.AddrFrom16(prefix.Addr().As16()), Prefix: prefix.Bits(),
			Rate: 200, Dialled: strings.HasSuffix(field, "*"),
		}
		if a.Device == "s" {
			a.Rate = 100
		}
		switch {
		case strings.HasSuffix(name, "ib"):
			a.Kind = infiniBand
		case strings.HasSuffix(name, "v1"):
			a.Kind = roceV1
		case prefix.Addr().Is4():
			a.Kind = roceIPv4
		case prefix.Addr().IsLinkLocalUnicast():
			a.Kind = roceLinkLocal
		default:
			a.Kind = roceIPv6
		}
		all = append(all, a)
	}
	return all
}

func TestRailsFollowTheRouteToThePeer(t *testing.T) {
	for _, c := range []struct {
		what, mine, theirs string
		most               int
		want               string
	}{
		{"the handshake's route comes first",
			"a=10.0.0.1/24 b=10.1.0.1/24*", "a=10.0.0.2/24 b=10.2.0.2/24*", 2, "[{1 1} {0 0}]"},
		{"subnets pair, whatever the names",
			"a=10.0.0.1/24 b=10.1.0.1/24", "a=10.1.0.2/24 b=10.0.0.2/24", 2, "[{0 1} {1 0}]"},
		{"the limit holds", "a=10.0.0.1/24 b=10.1.0.1/24", "a=10.0.0.2/24 b=10.1.0.2/24", 1, "[{0 0}]"},
		{"routable beats link-local",
			"a=fe80::1/64 av1=10.0.0.1/24 a=10.0.0.1/24", "a=fe80::2/64 av1=10.0.0.2/24 a=10.9.0.2/24", 2, "[{2 2}]"},
		{"all routed pairs", "a=10.0.0.1/24 b=10.1.0.1/24", "b=10.2.0.2/24 a=10.3.0.2/24", 2, "[{0 1} {1 0}]"},
		{"link-local if nothing else", "av1=10.0.0.1/24 a=fe80::1/64", "av1=10.0.0.2/24 a=fe80::2/64", 2, "[{1 1}]"},
		{"one host", "a=192.0.2.1/32 b=192.0.2.2/32", "a=192.0.2.1/32 b=192.0.2.2/32", 2, "[{0 0} {1 1}]"},
		{"InfiniBand within a subnet", "aib=fe80::1/64 bib=fec0::1/64", "aib=fe80::2/64 b=10.0.0.2/24", 2, "[{0 0}]"},
		{"speed beats the handshake's route", "s=10.0.0.1/24* aib=fe80::1/64", "b=10.0.0.2/24* aib=fe80::2/64", 2, "[{1 1}]"},
		{"also if it is routed", "s=10.0.0.1/24* a=10.1.0.1/24", "s=10.0.0.2/24* a=10.2.0.2/24", 2, "[{1 1}]"},
		{"a card is missing", "aib=fe80::1/64 bib=fe80::2/64 cib=fe80::3/64", "bib=fe80::4/64 cib=fe80::5/64", 2,
			"[{1 0} {2 1}]"},
		{"an InfiniBand router", "aib=fec0:0:7:1::1/64", "aib=fec0:0:0:2::1/64 bib=fec0:0:9:2::2/64", 2, "[{0 1}]"},
		{"a subnet has many FLIDs", "aib=fec0:0:0:1::1/64", "aib=fec0:0:9:1::2/64", 2, "[{0 0}]"},
		{"nothing in common", "aib=fe80::1/64", "a=fe80::2/64 b=10.0.0.2/24", 2, "[]"},
	} {
		first := (&chooser{mine: host(c.mine), theirs: host(c.theirs), most: c.most}).next(false)
		if got := fmt.Sprint(first); got != c.want {
			t.Errorf("%s: got %s, want %s", c.what, got, c.want)
		}
	}
}

// server returns the addresses of a rank on a host with eight GPUs. Beside each is a card of 400 Gb/s in a subnet of
// its own. A ninth card of 100 Gb/s carries the handshake.
func server(number, rank, rails int) []address {
	all := host(fmt.Sprintf("s=10.9.0.%d/24", number))
	for card := range 8 {
		a := host(fmt.Sprintf("a=10.%d.%d.0/31", card, number))[0]
		a.Device, a.Rate = fmt.Sprint("mlx5_", card), 400
		all = append(all, a)
	}
	p := testhost.New(8, 1, 1).Process()
	p.SetLocalRank(rank)
	return place(all, p, rails, all[0].GID.Unmap())
}

// settle runs a chooser's rounds on a fabric, and returns the devices of the pairs that work.
func settle(c *chooser, joins func(a, b address) bool) (rails string, rounds int) {
	for pairs := c.next(false); len(pairs) > 0; pairs = c.next(false) {
		rounds++
		for _, p := range pairs {
			if a, b := c.mine[p.mine], c.theirs[p.theirs]; joins(a, b) {
				c.working, rails = append(c.working, p), rails+" "+a.Device+"-"+b.Device
			} else {
				c.failed = append(c.failed, p)
			}
		}
	}
	return strings.TrimSpace(strings.ReplaceAll(rails, "mlx5_", "")), rounds
}

func TestRailsOnAClusterOfGPUs(t *testing.T) {
	spine := func(address, address) bool { return true }
	apart := func(a, b address) bool { return a.Device == b.Device }
	frontEnd := func(a, b address) bool { return a.Device == "s" && b.Device == "s" }
	oneDead := func(a, _ address) bool { return a.Device != "mlx5_2" }
	for _, c := range []struct {
		what            string
		from, to, rails int
		joins           func(a, b address) bool
		want            string
		rounds, again   int // The rounds of the first handshake, and of the next.
	}{
		{"eight routed rails", 0, 0, 8, spine, "0-0 1-1 2-2 3-3 4-4 5-5 6-6 7-7", 1, 1},
		{"the nearest on both sides", 2, 5, 1, spine, "2-5", 1, 1},
		{"rails that are apart", 2, 5, 2, apart, "2-2 5-5", 2, 1},
		{"a dead card", 2, 2, 2, oneDead, "1-1 3-3", 2, 1},
		{"only the front end works", 2, 5, 2, frontEnd, "s-s", 3, 3},
		{"nothing works", 2, 5, 2, func(address, address) bool { return false }, "", 3, 3},
	} {
		mine, theirs := server(1, c.from, c.rails), server(2, c.to, c.rails)
		var h history
		for _, want := range []int{c.rounds, c.again} {
			choice := &chooser{mine: mine, theirs: theirs, most: c.rails, spread: true, suspect: h.suspects(mine, theirs, 0)}
			got, rounds := settle(choice, c.joins)
			if strings.Join(slices.Sorted(strings.FieldsSeq(got)), " ") != c.want || rounds != want {
				t.Errorf("%s: got %q in %d rounds, want %q in %d", c.what, got, rounds, c.want, want)
			}
			for _, p := range choice.failed {
				h.add(mine[p.mine], theirs[p.theirs], errors.ErrUnsupported, 0)
			}
		}
	}
}

func TestRanksSpreadPastSlowCardsAndTheHandshakes(t *testing.T) {
	h, taken := &testhost.Host{}, map[pair]bool{}
	mine, theirs := host("s=10.9.0.1/24 a=10.0.0.1/31 b=10.1.0.1/31"), host("a=10.2.0.1/31* b=10.3.0.1/31")
	for rank := range 2 {
		p := h.Process(fmt.Sprint("LOCAL_RANK=", rank))
		c := &chooser{mine: place(mine, p, 1, mine[1].GID), theirs: theirs, most: 1, spread: p.IsPlaced()}
		taken[c.next(false)[0]] = true
	}
	if !taken[pair{1, 0}] || !taken[pair{2, 1}] {
		t.Errorf("two ranks took %v", taken)
	}
}

func TestAllRanksBeginWithOneDeviceOfAnOwnerThatHasDeviceAtomics(t *testing.T) {
	owner := server(2, 5, 2)
	markAtomics(owner)
	for rank := 1; rank < 8; rank++ {
		c := &chooser{mine: server(1, rank, 2), theirs: owner, most: 2, spread: true}
		got, _ := settle(c, func(address, address) bool { return true })
		if want := fmt.Sprintf("0-0 %d-5", rank); got != want {
			t.Errorf("rank %d has the rails %q, want %q", rank, got, want)
		}
	}
}

func TestAllTriesTakeTheTimeoutOrUpToTwiceThat(t *testing.T) {
	for _, want := range []time.Duration{time.Millisecond, 2 * time.Second, time.Hour} {
		if got := (retries + 1) * 4096 * time.Nanosecond << timeoutCode(want); got < want || got >= 2*want {
			t.Errorf("%v became %v", want, got)
		}
	}
}

func TestParseDevice(t *testing.T) {
	for text, want := range map[string]Device{"a": {"a", -1, -1}, "a:2": {"a", 2, -1}, "a:1:0": {"a", 1, 0}} {
		if got, err := ParseDevice(text); got != want || err != nil {
			t.Errorf("%q gave %v and %v", text, got, err)
		}
	}
	for _, text := range []string{":1", "a:", "a:0", "a:x", "a:1:256", "a:1:2:3", "a:-1"} {
		if _, err := ParseDevice(text); err == nil {
			t.Errorf("%q was taken", text)
		}
	}
}

func TestHistoryDoesNotMoveTheFirstRailOfAnOwnerThatHasDeviceAtomics(t *testing.T) {
	var h history
	mine, owner := server(1, 0, 2), server(2, 0, 2)
	markAtomics(owner)
	for other := range 2 {
		h.add(mine[1], server(3+other, 0, 2)[1], errors.ErrUnsupported, 0)
	}
	c := &chooser{mine: mine, theirs: owner, most: 1, spread: true, suspect: h.suspects(mine, owner, 0)}
	if got, _ := settle(c, func(address, address) bool { return true }); got != "0-0" {
		t.Errorf("the rail is %q", got)
	}
}

func TestLastRoundTriesTheHandshakesOwnPair(t *testing.T) {
	mine := host("a=10.0.0.1/24* b=10.1.0.1/24 c=10.2.0.1/24")
	theirs := host("a=10.3.0.1/24* b=10.4.0.1/24 c=10.5.0.1/24")
	c := &chooser{mine: mine, theirs: theirs, most: 1, spread: true, round: 2, failed: []pair{{0, 1}, {1, 1}}}
	if got := fmt.Sprint(c.next(false)); got != "[{0 0}]" {
		t.Errorf("it tries %s", got)
	}
}
