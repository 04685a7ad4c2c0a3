package control

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
)

func TestRankZeroAddresses(t *testing.T) {
	parse := func(text string) (all []netip.Addr) {
		for word := range strings.FieldsSeq(text) {
			all = append(all, netip.MustParseAddr(word))
		}
		return all
	}
	own := func() []netip.Addr { return parse("172.17.0.1 10.0.0.2") }
	for _, c := range []struct{ dialled, told, want string }{
		{"10.0.0.1", "10.0.0.1", "[10.0.0.1]"},
		{"127.0.0.1", "10.0.0.2", "[127.0.0.1]"},
		{"127.0.0.1", "10.0.0.1", "[10.0.0.1 127.0.0.1]"},
		{"10.9.0.1", "10.0.0.1", "[10.0.0.1 10.9.0.1]"},
		{"10.9.0.1", "172.17.0.1 10.0.0.1", "[10.0.0.1 10.9.0.1]"},
		{"10.9.0.1", "172.17.0.1 10.0.0.2", "[172.17.0.1 10.0.0.2 10.9.0.1]"},
		{"fe80::1%mine", "fe80::1%theirs", "[fe80::1%mine]"},
		{"10.9.0.1", "127.0.0.1 0.0.0.0 224.0.0.1 fd00::1%zone", "[10.9.0.1]"},
	} {
		r := findRoute(netip.Addr{}, parse(c.dialled)[0], parse(c.told), own)
		if got := fmt.Sprint(r.rankZero); got != c.want {
			t.Errorf("dialled %s and told %s gives %s, want %s", c.dialled, c.told, got, c.want)
		}
	}
}
