package gpu

import "time"

// SetStallLimit replaces stallLimit, and returns what it was.
func (d *Device) SetStallLimit(limit time.Duration) (old time.Duration) {
	d.parking.mu.Lock()
	defer d.parking.mu.Unlock()
	old, d.parking.watchdog.limit = d.parking.watchdog.limit, limit
	return old
}
