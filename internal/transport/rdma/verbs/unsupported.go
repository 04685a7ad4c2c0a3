//go:build !linux

package verbs

import (
	"errors"

	"github.com/weftcomm/weft/internal/transport"
)

// Provider returns a transport that cannot be used.
func Provider(Config) transport.Provider {
	return transport.Provider{Name: "verbs", Probe: func() error { return errors.New("it needs Linux") }}
}
