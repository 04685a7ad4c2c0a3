package verbs

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"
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
		{"only one guess", "a=10.0.0.1/24 b=10.1.0.1/24", "a=10.2.0.2/24 b=10.3.0.2/24", 2, "[{0 0}]"},
		{"link-local if nothing else", "av1=10.0.0.1/24 a=fe80::1/64", "av1=10.0.0.2/24 a=fe80::2/64", 2, "[{1 1}]"},
		{"one host", "a=192.0.2.1/32 b=192.0.2.2/32", "a=192.0.2.1/32 b=192.0.2.2/32", 2, "[{0 0} {1 1}]"},
		{"InfiniBand within a subnet", "aib=fe80::1/64 bib=fec0::1/64", "aib=fe80::2/64 b=10.0.0.2/24", 2, "[{0 0}]"},
		{"speed beats the handshake's route", "s=10.0.0.1/24* aib=fe80::1/64", "b=10.0.0.2/24* aib=fe80::2/64", 2, "[{1 1}]"},
		{"but not for a guess", "s=10.0.0.1/24* a=10.1.0.1/24", "s=10.0.0.2/24* a=10.2.0.2/24", 2, "[{0 0}]"},
		{"nothing in common", "aib=fe80::1/64", "a=fe80::2/64 b=10.0.0.2/24", 2, "[]"},
	} {
		if got := fmt.Sprint(choose(host(c.mine), host(c.theirs), c.most)); got != c.want {
			t.Errorf("%s: got %s, want %s", c.what, got, c.want)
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
