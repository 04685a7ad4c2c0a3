package rig

import (
	"slices"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/providers"
)

// ChangeTransports passes the list of transports through change for each node that is opened until undo is called.
// No other test may be running when it or undo is called.
func ChangeTransports(change func(providers.Config, []transport.Provider) []transport.Provider) (undo func()) {
	list := providers.List
	providers.List = func(cfg providers.Config) []transport.Provider { return change(cfg, list(cfg)) }
	return func() { providers.List = list }
}

// WrapTransport is ChangeTransports for the one transport of that name.
func WrapTransport(name string, wrap func(providers.Config, transport.Provider) transport.Provider) (undo func()) {
	return ChangeTransports(func(cfg providers.Config, list []transport.Provider) []transport.Provider {
		i := slices.IndexFunc(list, func(p transport.Provider) bool { return p.Name == name })
		list[i] = wrap(cfg, list[i])
		return list
	})
}

var simulator sim.Network

// AddSimulator is a setup for Main that adds the transport "sim", which OnEveryPath needs.
func AddSimulator() (undo func()) {
	return ChangeTransports(func(_ providers.Config, list []transport.Provider) []transport.Provider {
		return append(list, simulator.Provider())
	})
}

// JoinSimulated connects two nodes through the simulator, and also returns b's link. The rig's path must be simulated.
func (r *Rig) JoinSimulated(x, y *weft.Node, cfg sim.Config) (a, b *weft.Endpoint, link *sim.Link) {
	r.Helper()
	l := r.Listen(y)
	defer l.Close()
	_, link = simulator.Expect(l.Addr().String(), cfg)
	return r.Dial(x, l.Addr().String()), r.Accept(l), link
}
