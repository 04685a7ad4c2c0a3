//go:build !linux

package ofi

import (
	"errors"
	"time"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

// Provider returns a transport that cannot be used.
func Provider(time.Duration) transport.Provider {
	return transport.Provider{Name: "ofi", Probe: func() error { return errors.New("it needs Linux") }}
}

// Wrapped is Provider.
func Wrapped(time.Duration, func(packet.Rail) packet.Rail) transport.Provider { return Provider(0) }
