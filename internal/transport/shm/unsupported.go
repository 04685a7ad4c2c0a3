//go:build !linux

package shm

import (
	"errors"

	"github.com/weftcomm/weft/internal/transport"
)

// Provider returns a transport that says why it is missing.
func Provider() transport.Provider {
	return transport.Provider{Name: "shm", Private: true, Probe: func() error {
		return errors.New("it needs Linux, for sealed memfd files")
	}}
}

func smallPages([]byte) {}

func (*link) readSocket() error { return nil }
