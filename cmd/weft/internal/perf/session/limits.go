package session

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
)

// Limits is what the user allows one side of a run, beyond the settings of its nodes.
type Limits struct {
	// MaxMemory is the most bytes that a server allocates for a case.
	MaxMemory int

	// Silence is how long the peer may send nothing before it is given up, or zero for no limit.
	Silence time.Duration

	// ControlTransports, unless it is empty, takes the place of WEFT_TRANSPORTS for the control endpoint.
	// With "tcp" among them, two sides that share no path for their data can still tell each other so.
	ControlTransports []string

	// NoGPU, unless it is nil, is why the side may not use a GPU's memory.
	NoGPU error

	// TCP, unless it is nil, has the only addresses from which TCP may carry data to another host.
	TCP *Interfaces
}

// CheckMemory returns an error if the side whose kind of memory is own may not run the plan.
func (l Limits) CheckMemory(p perf.Plan, own perf.Memory) error {
	if slices.ContainsFunc(p.Needs(own), perf.Memory.OnDevice) {
		return l.NoGPU
	}
	return nil
}

// Interfaces is a choice of this host's network interfaces. A nil pointer allows all.
type Interfaces struct {
	Setting   string // This is the setting that chose them, for messages.
	Addresses []netip.Addr
}

// maxRedirections is the most addresses that a server offers, and that a client tries.
const maxRedirections = 32

func addressOf(a net.Addr) netip.AddrPort {
	parsed, _ := netip.ParseAddrPort(a.String()) // A Unix socket's gives the zero value.
	return netip.AddrPortFrom(parsed.Addr().Unmap().WithZone(""), parsed.Port())
}

// allows reports whether an endpoint keeps to the interfaces. Within a host, TCP uses none.
func (i *Interfaces) allows(ep *weft.Endpoint) bool {
	if i == nil || ep.Path().Transport != "tcp" {
		return true
	}
	local, remote := addressOf(ep.LocalAddr()).Addr(), addressOf(ep.RemoteAddr()).Addr()
	return local == remote || remote.IsLoopback() || slices.Contains(i.Addresses, local)
}

// check returns an error unless a worker's endpoint keeps to the interfaces.
func (i *Interfaces) check(ep *weft.Endpoint) error {
	if i.allows(ep) {
		return nil
	}
	const format = "TCP to %s uses this host's address %s, which is on no interface that %s allows; " +
		"give the client an address of the server that such an interface reaches"
	return fmt.Errorf(format, ep.RemoteAddr(), addressOf(ep.LocalAddr()).Addr(), i.Setting)
}

// redirection returns the addresses at which a server's workers must be dialled, or nil if that of the control
// endpoint will do.
func (i *Interfaces) redirection(control *weft.Endpoint) *[]netip.Addr {
	if i.allows(control) || len(i.Addresses) == 0 {
		return nil
	}
	return new(i.Addresses[:min(len(i.Addresses), maxRedirections)])
}

// choose returns the first of a server's addresses to which this host has a route from one of the interfaces. The
// port is that of the control endpoint.
func (i *Interfaces) choose(ctx context.Context, offered []netip.Addr, control *weft.Endpoint) (string, error) {
	offered = offered[:min(len(offered), maxRedirections)]
	for _, a := range offered {
		if !a.IsGlobalUnicast() || a.Zone() != "" {
			continue
		}
		address := netip.AddrPortFrom(a, addressOf(control.RemoteAddr()).Port()).String()
		probe, err := new(net.Dialer).DialContext(ctx, "udp", address) // This looks the route up, and sends nothing.
		if err != nil {
			continue
		}
		source := addressOf(probe.LocalAddr()).Addr()
		_ = probe.Close()
		if source != a && (i == nil || slices.Contains(i.Addresses, source)) {
			return address, nil
		}
	}
	from := ""
	if i != nil {
		from = " from an interface that " + i.Setting + " allows"
	}
	return "", fmt.Errorf("the server takes TCP only at %q, and this host has no route there%s", offered, from)
}
