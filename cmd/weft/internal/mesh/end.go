package mesh

import (
	"cmp"
	"net"
	"slices"
	"strings"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/topology"
)

// The transports that the verdicts must tell apart.
const (
	shm = "shm"
	tcp = "tcp"
)

var rdmaTransports = []string{"verbs", "ofi"}

// Transports lists the names that Settings.Transport may have.
func Transports() []string { return slices.Concat([]string{shm}, rdmaTransports, []string{tcp}) }

// end is how one rank sees a link, after a step that has measured bandwidth.
type end struct {
	PassedOver []weft.Transport `json:"passed_over,omitempty"`

	// Ports are the RDMA ports in use, or else the network interface. Rate is their sum in Gb/s, or 0 if unknown.
	Ports []string `json:"ports,omitempty"`
	Rate  float64  `json:"rate,omitempty"`

	Rails  int              `json:"rails,omitempty"`  // This counts those that work. A bond may carry several.
	Failed []weft.Transport `json:"failed,omitempty"` // These ports were tried or used, and carry no rail now.
	Lost   bool             `json:"lost,omitempty"`   // A rail has failed in use, though it may be back.

	// Copied says why most of the step's messages were copied or staged, if they were. Direct says that most were not.
	Copied string `json:"copied,omitempty"`
	Direct bool   `json:"direct,omitempty"`
}

// maxFailedPorts bounds end.Failed.
const maxFailedPorts = 8

// describeEnd describes this rank's end of a link. before has the endpoint's counts at the start of the step.
func (w *worker) describeEnd(ep *weft.Endpoint, before weft.Stats) *end {
	path, now := ep.Path(), ep.Stats()
	e := &end{PassedOver: path.PassedOver, Lost: now.RDMA.RailsLost > 0}
	e.addRails(path.Rails, w.inventory.Ports)
	e.addTransfers(before, now)
	if path.Transport == tcp {
		e.addInterface(ep.LocalAddr(), ep.RemoteAddr())
	}
	return e
}

func (e *end) addRails(rails []weft.Transport, ports []Port) {
	for _, rail := range rails {
		if rail.Name == tcp || rail.Reason != "" {
			continue
		}
		e.Rails++
		if port := portOf(rail.Name, ports); !slices.Contains(e.Ports, port.Name) {
			e.Ports, e.Rate = append(e.Ports, port.Name), e.Rate+port.Rate
		}
	}
	for _, rail := range rails {
		name := portOf(rail.Name, ports).Name
		listed := slices.Contains(e.Ports, name) || reasonFor(e.Failed, name) != ""
		if rail.Reason != "" && !listed && len(e.Failed) < maxFailedPorts {
			e.Failed = append(e.Failed, weft.Transport{Name: name, Reason: rail.Reason})
		}
	}
}

// reasonFor returns the reason that a list has for a name, or "" if it has none.
func reasonFor(list []weft.Transport, name string) string {
	if i := slices.IndexFunc(list, func(t weft.Transport) bool { return t.Name == name }); i >= 0 {
		return list[i].Reason
	}
	return ""
}

// portOf finds a rail's port. Verbs names a rail "DEVICE:PORT:GID_INDEX, ...", and libfabric "PROVIDER, DEVICE". A
// device that is not among the ports gets one with only a name.
func portOf(rail string, ports []Port) Port {
	first, second, _ := strings.Cut(rail, ", ")
	for _, p := range ports {
		if strings.HasPrefix(first, p.Name+":") || second == p.device() {
			return p
		}
	}
	if i := strings.LastIndexByte(first, ':'); i >= 0 {
		return Port{Name: first[:i]}
	}
	return Port{Name: second}
}

func (e *end) addTransfers(before, now weft.Stats) {
	direct, copied, why := now.RDMA.ZeroCopy-before.RDMA.ZeroCopy, now.RDMA.Copies-before.RDMA.Copies, now.RDMA.Copied
	if gpuDirect, staged := now.GPU.Direct-before.GPU.Direct, now.GPU.Staged-before.GPU.Staged; gpuDirect+staged > 0 {
		direct, copied, why = gpuDirect, staged, cmp.Or(now.GPU.NotDirect, why)
	}
	e.Direct = direct > copied
	if copied > direct {
		e.Copied = cmp.Or(why, "the peer asked for frames")
	}
}

// addInterface adds the network interface of a TCP connection, unless that stays within a network namespace.
func (e *end) addInterface(local, remote net.Addr) {
	ip := ipOf(local)
	if ip.IsLoopback() || ip.Equal(ipOf(remote)) {
		return
	}
	interfaces, _ := net.Interfaces() // Without them, the end has no port.
	for _, i := range interfaces {
		if slices.ContainsFunc(addressesOf(&i), ip.Equal) {
			megabits := topology.Self.Root().Number(0, "sys/class/net", i.Name, "speed")
			e.Ports, e.Rate = []string{i.Name}, float64(max(megabits, 0))/1000
			return
		}
	}
}

// ipOf returns the IP address of an end of a job's connection.
func ipOf(a net.Addr) net.IP { return a.(*net.TCPAddr).IP }
