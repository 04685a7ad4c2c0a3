package weft

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/weftcomm/weft/internal/connect/handshake"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/providers"
	"github.com/weftcomm/weft/internal/wire"
)

// Transport says whether one kind of path can be used.
type Transport struct {
	Name string

	// Reason says why it cannot, in words. It is empty if it can.
	Reason string
}

// Path says how an endpoint's messages travel.
type Path struct {
	// Transport is the name of the path in use. "tcp" carries the data over the handshake's
	// own connection, also if that is a Unix socket.
	Transport string

	// Encrypted says that all the data is encrypted, which only "tcp" can do. A path over RDMA
	// encrypts what it sends over TCP on the same terms, but never what its devices carry.
	Encrypted bool

	// PassedOver lists each better path, and why it is not in use.
	PassedOver []Transport

	// Rails lists the devices of a path over verbs or libfabric. One that has failed, or
	// never worked, has its Reason. "tcp" is added once it stands in for them all.
	Rails []Transport

	// Stripes is how many further connections carry large transfers over "tcp", or 0 if none do.
	// Stats.Stripes says how they have been used.
	Stripes int

	// EagerLimit is the largest message that travels without waiting for its
	// receive. A larger one goes by rendezvous: it is announced, and moves
	// straight into the buffer of the receive that matches it.
	EagerLimit int

	// Version is that of the protocol between the two nodes: the newest that both speak.
	Version int

	// Features has a bit for each optional part of that protocol that both nodes have.
	// None is defined yet.
	Features uint64
}

// String gives the path and its reasons on one line.
func (p Path) String() string {
	var b strings.Builder
	b.WriteString(p.Transport)
	if p.Encrypted {
		b.WriteString(", encrypted")
	}
	if p.Stripes > 0 {
		fmt.Fprintf(&b, ", %d stripes", p.Stripes)
	}
	fmt.Fprintf(&b, ", eager up to %d bytes", p.EagerLimit)
	fmt.Fprintf(&b, ", protocol %d", p.Version)
	if p.Features != 0 {
		fmt.Fprintf(&b, " with features %#x", p.Features)
	}
	for _, t := range p.Rails {
		if t.Reason == "" {
			fmt.Fprintf(&b, "; on %s", t.Name)
		} else {
			fmt.Fprintf(&b, "; not on %s: %s", t.Name, t.Reason)
		}
	}
	for _, t := range p.PassedOver {
		fmt.Fprintf(&b, "; not %s: %s", t.Name, t.Reason)
	}
	return b.String()
}

// Transports tries each transport on this host, as Open would with cfg, and
// lists them best first. Whether a peer shares one is settled when it connects.
func Transports(cfg Config) ([]Transport, error) {
	cfg, err := cfg.resolve()
	var choices []handshake.Choice
	if err == nil {
		choices, err = probeTransports(cfg)
	}
	if err != nil {
		return nil, fmt.Errorf("weft: %w", err)
	}
	defer closeTransports(choices)
	if err := checkDevices(cfg, choices); err != nil {
		return nil, fmt.Errorf("weft: %w", err)
	}
	list := make([]Transport, len(choices))
	for i, c := range choices {
		list[i] = Transport{Name: c.Name, Reason: c.Missing}
	}
	return list, nil
}

// notListed begins the reason for a transport that a setting rules out.
const notListed = "it is not listed in "

// notPrivate is the reason for a transport that Config.Encrypt rules out.
const notPrivate = "encryption is required (Config.Encrypt or WEFT_ENCRYPT), and RDMA cannot give it"

func probeTransports(cfg Config) ([]handshake.Choice, error) {
	permitted, source := cfg.Transports, "Config.Transports"
	if len(permitted) == 0 {
		source = "WEFT_TRANSPORTS"
		permitted = splitList(strings.ToLower(os.Getenv(source)))
	}
	var names []string
	var choices []handshake.Choice
	all := providers.List(providers.Config{
		Devices: cfg.Devices, Rails: cfg.Rails, RailTimeout: cfg.RailTimeout,
		TrafficClass: cfg.TrafficClass, ServiceLevel: *cmp.Or(cfg.ServiceLevel, new(0)), PartitionKey: cfg.PartitionKey,
		RelaxedOrdering: cfg.RelaxedOrdering, DeviceAtomics: cfg.DeviceAtomics,
	})
	for _, p := range all {
		c := handshake.Choice{Provider: p}
		if len(permitted) > 0 && !slices.Contains(permitted, p.Name) {
			c.Missing = notListed + source
		} else if cfg.Encrypt && !p.Private {
			c.Missing = notPrivate
		} else if err := p.Probe(); err != nil {
			c.Missing, c.Cause = err.Error(), handshake.CauseOf(err)
		}
		names, choices = append(names, p.Name), append(choices, c)
	}
	for _, name := range permitted {
		if !slices.Contains(names, name) {
			closeTransports(choices)
			known := strings.Join(names, ", ")
			return nil, fmt.Errorf("%s names the unknown transport %q; the transports are %s", source, name, known)
		}
	}
	return choices, nil
}

// checkDevices fails if cfg.Devices applies to some permitted transport, and names no device of this host.
// A mistyped name would otherwise move the program to TCP.
func checkDevices(cfg Config, choices []handshake.Choice) error {
	var permitted []transport.Provider
	for _, c := range choices {
		if c.Cause == wire.CauseLimit {
			return nil // In a process that is short of descriptors, every list of devices looks empty.
		}
		if !strings.HasPrefix(c.Missing, notListed) && c.Missing != notPrivate {
			permitted = append(permitted, c.Provider)
		}
	}
	err := providers.CheckDevices(cfg.Devices, permitted)
	if err == nil {
		return nil
	}
	source := "Config.Devices"
	if slices.Equal(cfg.Devices, splitList(os.Getenv("WEFT_DEVICES"))) {
		source = "WEFT_DEVICES"
	}
	return handshake.NoPath(source+" "+err.Error(), nil)
}

// closeTransports frees what probeTransports and the links have left open.
func closeTransports(choices []handshake.Choice) {
	for _, c := range choices {
		if c.Close != nil {
			c.Close()
		}
	}
}

// requireOne fails if no choice can be used.
func requireOne(choices []handshake.Choice) error {
	var reasons []string
	var offers []wire.Offer
	for _, c := range choices {
		if c.Missing == "" {
			return nil
		}
		reasons = append(reasons, c.Name+": "+c.Missing)
		offers = append(offers, c.Offer())
	}
	return handshake.NoPath(fmt.Sprintf("no transport can be used (%s)", strings.Join(reasons, "; ")), offers)
}

// uses reports whether an endpoint of this node could have that transport.
func (n *Node) uses(transport string) bool {
	usable := func(c handshake.Choice) bool { return c.Name == transport && c.Missing == "" }
	return slices.ContainsFunc(n.side.Choices, usable)
}
