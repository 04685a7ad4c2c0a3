package perftest

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	hostcounters "github.com/weftcomm/weft/cmd/weft/internal/counters"
)

// portCounters follows the counters that -W names, and those that show trouble.
type portCounters struct {
	names  []string
	values []uint64               // Those of names, at the latest row or else at the start.
	before *hostcounters.Snapshot // It is nil before the start, and once the rises have been reported.
}

// read returns the values of the counters that -W names.
func (c *portCounters) read(p port) (values []uint64, err error) {
	for _, name := range c.names {
		text, err := os.ReadFile(path.Join("/sys/class/infiniband", p.Name, "ports", strconv.Itoa(p.number), name))
		if err != nil {
			return nil, fmt.Errorf("reading a counter (-W): %w", err)
		}
		value, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
		if err != nil {
			return nil, fmt.Errorf("%q (-W) is not a counter: it holds no number", name)
		}
		values = append(values, value)
	}
	return values, nil
}

func (c *portCounters) start(p port) (err error) {
	c.before = new(hostcounters.Read())
	c.values, err = c.read(p)
	return err
}

// changes returns perftest's lines on how much the counters of -W have risen since the last call.
func (c *portCounters) changes(p port) (string, error) {
	values, err := c.read(p)
	if err != nil {
		return "", err
	}
	var text strings.Builder
	for i, name := range c.names {
		fmt.Fprintf(&text, "\t%s=%d\n", name, values[i]-min(c.values[i], values[i])) // It may have been reset.
	}
	c.values = values
	return text.String() + "\n", nil
}

// noteCounters names the counters of trouble that have risen on the run's ports, and adds them to the result
// files. Only its first call after the start does so.
func (x *session) noteCounters() {
	if x.counters.before == nil {
		return
	}
	rises := slices.DeleteFunc(x.counters.before.Rises(), func(r hostcounters.Rise) bool {
		return r.Device != x.port.Name || r.Port != x.port.number && r.Port != x.secondPort.number
	})
	for _, r := range rises {
		x.report.note(fmt.Sprintf("During the run, %v.", r))
	}
	x.counters.before, x.report.document.Counters = nil, rises
}
