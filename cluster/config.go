package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"time"
	"unicode"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/launch"
	"github.com/weftcomm/weft/internal/config/hostname"
)

// maxSize bounds a job. Rank 0 keeps a connection to each rank, and sends each a table of all.
const maxSize = 16384

// Config sets up a Job. The zero Config works under a launcher. A field that is zero takes
// its value from the environment variable named with it, and failing that its default.
type Config struct {
	// Node sets up the rank's endpoints. If it and the environment give no credentials, a job
	// under PMI or PMIx makes a secret of its own. Any other must be given them, unless its
	// rendezvous is on loopback.
	Node weft.Config

	// Rendezvous is the "host:port" at which rank 0 listens for the others. If it is set,
	// Rank and Size count too, and no launcher is asked. Otherwise they must be zero.
	Rendezvous string
	Rank, Size int

	// Listening, if set, is called at rank 0 once the others can dial it. With it, the port
	// of Rendezvous may be 0 there.
	Listening func(net.Addr)

	// Interface is where the other ranks dial this one, as the name of a network interface or as
	// a subnet such as "10.1.0.0/16". WEFT_INTERFACE; default the one by which it reaches rank 0.
	// Under PMI or PMIx, rank 0 also puts the rendezvous there.
	Interface string

	// Timeout is how long Join waits for the other ranks. WEFT_JOIN_TIMEOUT; default 2m.
	Timeout time.Duration

	// Partial, at rank 0, has Join succeed without the ranks that are missing once some rank's
	// Timeout has passed. The job has then failed, but its endpoints work. Rank 0 must arrive,
	// and so must any rank for which the launcher itself waits.
	Partial bool
}

// resolve fills in the fields that are zero from the environment or the defaults, and checks the timeout.
func (c *Config) resolve() error {
	if c.Interface == "" {
		c.Interface = strings.TrimSpace(os.Getenv("WEFT_INTERFACE"))
	}
	source := "Config.Timeout"
	if c.Timeout == 0 {
		c.Timeout, source = 2*time.Minute, "WEFT_JOIN_TIMEOUT"
		if text := strings.TrimSpace(os.Getenv(source)); text != "" {
			var err error
			c.Timeout, err = time.ParseDuration(text)
			if err != nil {
				return fmt.Errorf("%s: %w", source, err)
			}
		}
	}
	if c.Timeout < time.Millisecond || c.Timeout > 24*time.Hour {
		return fmt.Errorf("%s is %v, and must be from 1ms to 24h", source, c.Timeout)
	}
	return nil
}

// place returns this process's place in the job: from c if that has a Rendezvous, and else from the launcher.
func (c *Config) place(ctx context.Context) (launch.Place, error) {
	switch {
	case c.Rendezvous == "" && (c.Rank != 0 || c.Size != 0):
		return launch.Place{}, errors.New("a Config with a Rank or a Size needs a Rendezvous")
	case c.Rendezvous == "":
		return launch.Find(ctx)
	case c.Rank < 0 || c.Rank >= c.Size:
		const format = "the Config has Rank %d and Size %d, and a rank must be from 0 to Size-1"
		return launch.Place{}, fmt.Errorf(format, c.Rank, c.Size)
	}
	port, err := portOf(c.Rendezvous)
	if err == nil && port == 0 && (c.Rank != 0 || c.Size > 1 && c.Listening == nil) {
		err = errors.New("the port may be 0 only at rank 0, with Config.Listening")
	}
	if err != nil {
		return launch.Place{}, fmt.Errorf("the Config has Rendezvous %q: %w", c.Rendezvous, err)
	}
	return launch.Place{Launcher: "config", Rank: c.Rank, Size: c.Size, Rendezvous: c.Rendezvous}, nil
}

// portOf checks a rendezvous address, whose host may be empty, and returns its port. Its errors do not quote
// the address.
func portOf(rendezvous string) (int, error) {
	host, port, err := net.SplitHostPort(rendezvous)
	if bad, ok := errors.AsType[*net.AddrError](err); ok {
		return 0, errors.New(bad.Err)
	}
	if host != "" && !hostname.Valid(host) {
		return 0, errors.New("its host is neither a name nor an address")
	}
	// The port must be printable, because glibc would ignore a line break before the number.
	if !strings.ContainsFunc(port, func(r rune) bool { return !unicode.IsPrint(r) }) {
		if number, err := net.LookupPort("tcp", port); err == nil {
			return number, nil
		}
	}
	return 0, errors.New("its port is neither a number up to 65535 nor a service's name")
}

// interfaceAddress returns this host's address on an interface or in a subnet, IPv4 if it has one.
func interfaceAddress(name string) (netip.Addr, error) {
	subnet, notSubnet := netip.ParsePrefix(name)
	interfaces, err := net.Interfaces()
	if err != nil {
		return netip.Addr{}, fmt.Errorf("listing the network interfaces: %w", err)
	}
	var found netip.Addr
	var others []string
	for _, i := range interfaces {
		addresses, _ := i.Addrs() // The interface may have gone since it was listed.
		for _, a := range addresses {
			p, err := netip.ParsePrefix(a.String())
			ip := p.Addr()
			switch {
			case err != nil || ip.IsLinkLocalUnicast():
			case notSubnet != nil && i.Name != name || notSubnet == nil && !subnet.Contains(ip):
				others = append(others, i.Name+" "+p.String())
			case !found.IsValid() || found.Is6() && ip.Is4():
				found = ip
			}
		}
	}
	if !found.IsValid() {
		const maxListed = 8
		const format = "the interface (Config.Interface or WEFT_INTERFACE) is %q, where this host has no address; it has %s"
		return found, fmt.Errorf(format, name, strings.Join(others[:min(len(others), maxListed)], ", "))
	}
	return found, nil
}
