package perftest

import (
	"fmt"
	"maps"
	"slices"
)

// RateUnit is the unit of --rate_limit.
type RateUnit uint8

// The units are per second.
const (
	GigabitRate RateUnit = iota
	MebibyteRate
	MessageRate
)

func (u RateUnit) String() string { return [...]string{"Gb/s", "MiB/s", "messages/s"}[u] }

// staticRates has the enum ibv_rate of each rate that a device can keep to, in Gb/s.
var staticRates = map[float64]uint8{
	2.5: 2, 5: 5, 10: 3, 14: 11, 20: 6, 25: 15, 28: 19, 30: 4, 40: 7, 50: 20, 56: 12, 60: 8, 80: 9,
	100: 16, 112: 13, 120: 10, 168: 14, 200: 17, 300: 18, 400: 21, 600: 22, 800: 23, 1200: 24,
}

// paced reports whether the posting loop keeps to the limit.
func (s *Settings) paced() bool { return s.RateLimit > 0 && !s.HardwareRate }

// gigabitLimit returns the limit for messages of a size in Gb/s, or 0 if there is none.
func (s *Settings) gigabitLimit(size int) float64 {
	switch s.RateUnit {
	case MebibyteRate:
		return inUnit(s.RateLimit*(1<<20), true)
	case MessageRate:
		return inUnit(s.RateLimit*float64(size), true)
	default:
		return s.RateLimit
	}
}

// staticRate returns the limit that the device keeps to, as an enum ibv_rate. 0 is the port's own rate.
func (s *Settings) staticRate() uint8 {
	if !s.HardwareRate || s.RateUnit != GigabitRate {
		return 0
	}
	return staticRates[s.RateLimit]
}

func (s *Settings) checkHardwareRate() error {
	if s.HardwareRate && s.RateLimit > 0 && s.staticRate() == 0 {
		return fmt.Errorf("a device keeps only to these rates in Gb/s: %v; --rate_limit_type=SW takes any",
			slices.Sorted(maps.Keys(staticRates)))
	}
	return nil
}
