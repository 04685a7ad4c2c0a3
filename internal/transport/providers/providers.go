// Package providers lists the transports that a node can use.
//
// A new transport is a package that returns a [transport.Provider], and one entry in [List].
package providers

import (
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/topology"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/ofi"
	"github.com/weftcomm/weft/internal/transport/rdma/verbs"
	"github.com/weftcomm/weft/internal/transport/shm"
	"github.com/weftcomm/weft/internal/transport/tcp"
)

// Config has the fields of weft.Config that concern a transport.
type Config struct {
	Devices         []string
	Rails           int
	RailTimeout     time.Duration
	TrafficClass    *int
	ServiceLevel    int
	PartitionKey    int
	RelaxedOrdering string
	DeviceAtomics   bool
}

// List returns every transport, best first. The handshake takes the first that works on both sides.
// It is a variable so that tests can add a transport or wrap one.
var List = func(cfg Config) []transport.Provider {
	rdma := []transport.Provider{
		verbs.Provider(verbs.Config{
			Devices:       cfg.Devices,
			Rails:         cfg.Rails,
			Timeout:       cfg.RailTimeout,
			TrafficClass:  cfg.TrafficClass,
			ServiceLevel:  uint8(cfg.ServiceLevel),
			PartitionKey:  uint16(cfg.PartitionKey),
			Ordering:      verbs.Ordering(cfg.RelaxedOrdering),
			DeviceAtomics: cfg.DeviceAtomics,
		}),
		ofi.Provider(ofi.Config{Devices: cfg.Devices, Rails: cfg.Rails, Timeout: cfg.RailTimeout}),
	}
	if topology.Self.Fabric() != "" {
		slices.Reverse(rdma) // Any verbs device of such a host is for storage or management.
	}
	return slices.Concat([]transport.Provider{shm.Provider()}, rdma, []transport.Provider{tcp.Provider()})
}
