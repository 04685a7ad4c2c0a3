package control

import (
	"errors"
	"net/netip"
	"slices"
	"sync"

	"github.com/weftcomm/weft/cluster/internal/host"
	"github.com/weftcomm/weft/cluster/internal/peer"
)

// A greeter makes the banners, with which the coordinator begins each control connection.
type greeter struct {
	run           string
	oneHost       bool
	hostAddresses func() []netip.Addr
}

func newGreeter(terms Terms) greeter {
	return greeter{printable(terms.Run, maxRun), terms.OneHost, sync.OnceValue(host.Addresses)}
}

// banner says which job this is, and where its rank 0 is. The caller may have dialled a gateway that forwards
// only the rendezvous, so it is told the address at which its connection has arrived. If that is loopback, it
// is told the host's others.
func (g greeter) banner(c peer.Conn) record {
	r := record{Kind: kindBanner, Run: g.run}
	arrival := peer.AddrPort(c.LocalAddr()).Addr()
	switch {
	case g.oneHost:
	case arrival.IsLoopback():
		all := g.hostAddresses()
		r.Addresses = all[:min(len(all), host.MaxAddresses)]
	default:
		r.Addresses = []netip.Addr{arrival}
	}
	return r
}

// A route is what a rank learns of the network from its control connection and the banner.
type route struct {
	local    netip.Addr   // This rank's end of the connection.
	dialled  netip.Addr   // The other end.
	rankZero []netip.Addr // The addresses that may lead to rank 0's host, best first.

	// forwarded says that a gateway has passed the connection on to another host.
	forwarded bool
}

// findRoute compares the ends of a control connection with the addresses that its banner has told. own lists
// those of this host.
func findRoute(local, dialled netip.Addr, told []netip.Addr, own func() []netip.Addr) route {
	r := route{local: local, dialled: dialled, rankZero: []netip.Addr{dialled}}
	told = slices.DeleteFunc(slices.Clone(told[:min(len(told), host.MaxAddresses)]), func(ip netip.Addr) bool {
		return !ip.IsGlobalUnicast() || ip.Zone() != ""
	})
	if len(told) == 0 || slices.Contains(told, dialled) {
		return r
	}
	// An address that both hosts have, such as that of a container bridge, leads to the wrong one. If this
	// host has them all, it is rank 0's.
	mine := own()
	foreign := slices.DeleteFunc(slices.Clone(told), func(ip netip.Addr) bool { return slices.Contains(mine, ip) })
	r.forwarded = len(foreign) > 0
	// The address that was dialled comes last. It is the only one that works if it translates every port.
	switch {
	case r.forwarded:
		r.rankZero = slices.Concat(foreign, r.rankZero)
	case !dialled.IsLoopback():
		r.rankZero = slices.Concat(told, r.rankZero)
	}
	return r
}

// withinHost reports whether both ends of the connection are on this host.
func (r route) withinHost() bool { return r.local.IsLoopback() || r.local == r.dialled }

var errTunnel = errors.New("the rendezvous is on loopback but leads to another host, and a rank with no " +
	"credentials keeps to loopback: give every rank the same WEFT_SECRET or Config.Node.Secret")

// listenAddress returns the address at which the other ranks are to dial this one. The zero address means that
// this rank is on rank 0's host, and listens on all of its addresses.
func (cfg *Config) listenAddress(r route) (netip.Addr, error) {
	if cfg.IP.IsValid() {
		return cfg.IP, nil
	}
	if r.forwarded && r.withinHost() { // The gateway is on this host, so the connection shows no way out of it.
		if cfg.OneHost && !cfg.HasCredentials { // Anyone may have sent the banner, and anyone could then call.
			return netip.Addr{}, errTunnel
		}
		if source, found := host.Source(r.rankZero); found {
			return source, nil
		}
	}
	if !cfg.OneHost && (r.local.IsLoopback() || cfg.Guessed && r.withinHost()) {
		return netip.Addr{}, nil
	}
	return host.Routable(r.local), nil
}
