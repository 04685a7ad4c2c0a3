package verbs

import (
	"fmt"
	"strconv"
	"strings"
	"time"
)

// Config is the part of weft.Config that is about verbs. The caller has validated it.
type Config struct {
	Devices []string
	Rails   int
	Timeout time.Duration

	TrafficClass *int // If it is nil, each port has its default.
	ServiceLevel uint8
	PartitionKey uint16 // If it is 0, the ports' tables decide.

	Ordering      Ordering
	DeviceAtomics bool
}

// Ordering is a value of Config.RelaxedOrdering.
type Ordering string

// The values of Ordering.
const (
	Automatic Ordering = "auto"
	Relaxed   Ordering = "on"
	Strict    Ordering = "off"
)

// Device is an entry of Config.Devices. Port and GIDIndex are -1 if the entry leaves them open.
type Device struct {
	Name           string
	Port, GIDIndex int
}

// ParseDevice parses an entry of Config.Devices.
func ParseDevice(s string) (Device, error) {
	parts := strings.Split(s, ":")
	d, ok := Device{parts[0], -1, -1}, parts[0] != "" && len(parts) <= 3
	for i, field := range []*int{&d.Port, &d.GIDIndex}[:min(len(parts)-1, 2)] {
		n, err := strconv.ParseUint(parts[i+1], 10, 8)
		*field, ok = int(n), ok && err == nil
	}
	if !ok || d.Port == 0 {
		return d, fmt.Errorf("%q is not DEVICE, DEVICE:PORT or DEVICE:PORT:GID_INDEX, such as mlx5_0:1", s)
	}
	return d, nil
}

func (d Device) allows(name string, port, gidIndex int) bool {
	return d.Name == name && (d.Port < 0 || d.Port == port) && (d.GIDIndex < 0 || d.GIDIndex == gidIndex)
}

// ParseField parses a field of a packet's header, in decimal, or in hexadecimal after 0x.
func ParseField(text string) (int, error) {
	digits, isHex := strings.CutPrefix(strings.ToLower(text), "0x")
	base := 10
	if isHex {
		base = 16
	}
	n, err := strconv.ParseUint(digits, base, 16)
	return int(n), err
}

// retries is a queue pair's retry count. It is one short of the maximum, which soft-RoCE takes to mean for ever.
const retries = 6

// timeoutCode returns the smallest local ACK timeout, in the encoding of verbs, with which all tries together
// take total or longer.
func timeoutCode(total time.Duration) uint8 {
	code := uint8(1)
	for code < 31 && (retries+1)*4096*time.Nanosecond<<code < total {
		code++
	}
	return code
}
