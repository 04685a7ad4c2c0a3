// Package counters reads the counters of a host's RDMA ports that show trouble, and says which have risen.
// They count for all of the host's programs, so a rise is a hint and no verdict.
package counters

import (
	"cmp"
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/sysfs"
)

// Rise is a counter that has risen.
type Rise struct {
	Host    string `json:"host,omitempty"` // The caller sets it, where a report covers several hosts.
	Device  string `json:"device"`
	Port    int    `json:"port"`
	Counter string `json:"counter"`
	Kind    Kind   `json:"kind"`
	By      uint64 `json:"by"`
}

func (r Rise) String() string {
	text := fmt.Sprintf("%s:%d %s rose by %d (%s)", r.Device, r.Port, r.Counter, r.By, r.Kind)
	if r.Host != "" {
		return r.Host + " " + text
	}
	return text
}

// Source is where a host's counters are found.
type Source struct {
	Root sysfs.Root

	// Interface returns the statistics of a network interface, which has the pause frames of a RoCE port.
	Interface func(name string) (map[string]uint64, error)
}

// Snapshot has the values of a host's counters at one time.
type Snapshot struct {
	source Source
	values map[counter]uint64
}

type counter struct {
	device string
	port   int
	name   string
	kind   Kind
}

// Read takes a snapshot of this host. A host with no RDMA device has no counters.
func Read() Snapshot {
	return Source{sysfs.Root{FS: os.DirFS("/")}, sys.InterfaceStatistics}.Read()
}

// Read takes a snapshot. It leaves out the counters that cannot be read.
func (s Source) Read() Snapshot {
	const devices = "sys/class/infiniband"
	snapshot := Snapshot{s, map[counter]uint64{}}
	for _, device := range s.Root.Names(devices) {
		for _, port := range s.Root.Numbers("", devices, device, "ports") {
			snapshot.readPort(path.Join(devices, device, "ports", strconv.Itoa(port)), device, port)
		}
	}
	return snapshot
}

func (s Snapshot) readPort(dir, device string, port int) {
	root := s.source.Root
	for _, group := range []string{"counters", "hw_counters"} {
		for _, name := range root.Names(dir, group) {
			kind, wanted := portCounters[name]
			if !wanted { // Reading one can take a command to the card's firmware.
				continue
			}
			if value, err := strconv.ParseUint(root.Text(dir, group, name), 10, 64); err == nil {
				s.values[counter{device, port, name, kind}] = value
			}
		}
	}
	netdev := root.Text(dir, "gid_attrs/ndevs/0")
	if netdev == "" {
		return
	}
	statistics, _ := s.source.Interface(netdev) // Many drivers have none.
	for name, value := range statistics {
		if kind := interfaceKind(name); kind != "" {
			s.values[counter{device, port, name, kind}] = value
		}
	}
}

// Covers reports whether the snapshot has any counter of a port.
func (s Snapshot) Covers(device string, port int) bool {
	for c := range s.values {
		if c.device == device && c.port == port {
			return true
		}
	}
	return false
}

// Rises reads the counters again, and returns those that have risen since the snapshot, by device, port and name.
// A counter that has been reset meanwhile is left out.
func (s Snapshot) Rises() (rises []Rise) {
	for c, now := range s.source.Read().values {
		if before, known := s.values[c]; known && now > before {
			rises = append(rises, Rise{Device: c.device, Port: c.port, Counter: c.name, Kind: c.kind, By: now - before})
		}
	}
	slices.SortFunc(rises, func(a, b Rise) int {
		return cmp.Or(cmp.Compare(a.Device, b.Device), cmp.Compare(a.Port, b.Port), cmp.Compare(a.Counter, b.Counter))
	})
	return rises
}
