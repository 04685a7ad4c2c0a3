//go:build !linux

package ofi

import (
	"errors"

	"github.com/weftcomm/weft/internal/transport"
)

// Provider returns a transport that cannot be used.
func Provider(Config) transport.Provider {
	return transport.Provider{Name: "ofi", Probe: func() error { return errors.New("it needs Linux") }}
}
