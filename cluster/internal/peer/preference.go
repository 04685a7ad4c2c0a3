package peer

import (
	"net"
	"slices"
	"sync/atomic"
)

// A Preference remembers which of a host's several addresses has led to it, so that only the first connection
// waits for those that are silent. One is enough for a job, where only rank 0's host has several.
type Preference struct {
	host atomic.Pointer[string]
}

// remember has order put the addresses of this one's host first, whatever their port.
func (p *Preference) remember(address string) {
	host := hostOf(address)
	p.host.Store(&host)
}

// order returns the addresses with the remembered one first.
func (p *Preference) order(addresses []string) []string {
	host := p.host.Load()
	i := slices.IndexFunc(addresses, func(address string) bool { return host != nil && hostOf(address) == *host })
	if i <= 0 {
		return addresses
	}
	return slices.Concat(addresses[i:i+1], addresses[:i], addresses[i+1:])
}

func hostOf(address string) string {
	host, _, _ := net.SplitHostPort(address) // The job has made the address.
	return host
}
