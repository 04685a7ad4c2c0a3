// Package quantity reads bandwidths, rates and times as people type them.
package quantity

import (
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

var numberAndUnit = regexp.MustCompile(`^((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*)$`)

// parseScaled reads a number above zero, and multiplies it by the scale of the unit that follows it. A
// unit that is unknown has the scale 0.
func parseScaled(text, examples string, scale func(unit string) float64) (float64, error) {
	if m := numberAndUnit.FindStringSubmatch(strings.TrimSpace(text)); m != nil {
		n, err := strconv.ParseFloat(m[1], 64)
		n *= scale(m[2])
		if err == nil && n > 0 && !math.IsInf(n, 0) {
			return n, nil
		}
	}
	return 0, fmt.Errorf("%q is not %s", text, examples)
}

// power returns the exponent of a prefix such as k or M, in either case. It is 0 for no prefix.
func power(prefix string) float64 {
	if prefix == "" {
		return 0
	}
	return float64(1 + strings.Index("KMGT", strings.ToUpper(prefix)))
}

var bandwidthUnit = regexp.MustCompile(`^(?i)([kmgt]?)(i?)(b|bytes?|bits?)(/s|/sec|ps)?$`)

// ParseBandwidth reads a bandwidth such as 900MiB/s, 12GB/s or 100Gbit/s, and returns it in MiB/s,
// which is also the unit of a bare number. As in a size, a prefix to bytes is a power of 1024. A
// prefix to bits is a power of 1000, unless it has an i. Text that could mean either bytes or bits,
// such as 100G or 10gb/s, is an error.
func ParseBandwidth(text string) (float64, error) {
	return parseScaled(text, "a bandwidth above zero, such as 900MiB/s, 12GB/s or 100Gbit/s", func(unit string) float64 {
		m := bandwidthUnit.FindStringSubmatch(unit)
		if unit == "" {
			return 1
		} else if m == nil {
			return 0
		}
		prefix, binary, base, per := m[1], m[2] != "", m[3], m[4]
		inBits := strings.HasPrefix(strings.ToLower(base), "bit") || base == "b" && !binary
		switch {
		case inBits && base == "b" && per != "ps" && (per == "" || prefix == strings.ToLower(prefix)):
			return 0
		case inBits && !binary:
			return math.Pow(1000, power(prefix)) / 8 / (1 << 20)
		case inBits:
			return math.Pow(1024, power(prefix)) / 8 / (1 << 20)
		}
		return math.Pow(1024, power(prefix)) / (1 << 20)
	})
}

var rateUnit = regexp.MustCompile(`^(?i)([kmg]??)\s*(?:(?:msgs?|messages|ops)?(?:/s|/sec)?|pps)$`)

// ParseRate reads a number a second, such as 250000, 500k, 5M/s or 1.5Mpps.
// Every prefix is a power of 1000.
func ParseRate(text string) (float64, error) {
	return parseScaled(text, "a rate above zero, such as 250000, 500k or 5M/s", func(unit string) float64 {
		if m := rateUnit.FindStringSubmatch(unit); m != nil {
			return math.Pow(1000, power(m[1]))
		}
		return 0
	})
}

var micros = map[string]float64{"": 1, "ns": 1e-3, "us": 1, "µs": 1, "μs": 1, "ms": 1e3, "s": 1e6}

// ParseLatency reads a time such as 800ns, 2.5us or 1ms, and returns it in
// microseconds, which is also the unit of a bare number.
func ParseLatency(text string) (float64, error) {
	return parseScaled(text, "a time above zero, such as 800ns, 2.5us or 1ms", func(unit string) float64 {
		return micros[strings.Replace(strings.ToLower(unit), "sec", "s", 1)]
	})
}
