package doctor

import (
	"encoding/binary"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// machine is a host's files, and what its libraries would say.
type machine struct {
	fstest.MapFS
	environ []string
	probed  func(*host)
}

func (m *machine) set(name, text string) { m.MapFS[name] = &fstest.MapFile{Data: []byte(text + "\n")} }

func (m *machine) link(name, target string) {
	toRoot := strings.Repeat("../", strings.Count(name, "/"))
	m.MapFS[name] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte(toRoot + target)}
}

func (m *machine) remove(prefixes ...string) {
	for name := range m.MapFS {
		if slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(name, p) }) {
			delete(m.MapFS, name)
		}
	}
}

func (m *machine) env(entries ...string) { m.environ = append(m.environ, entries...) }

func (m *machine) limits(locked, files string) {
	m.set("proc/self/limits", "Limit                     Soft Limit           Hard Limit           Units\n"+
		"Max open files            "+files+" "+files+"   files\nMax locked memory         "+locked+"   bytes")
}

func (m *machine) status(caps, seccomp, cpus string) {
	const format = "Name:\tweft\nCapEff:\t%s\nSeccomp:\t%s\nSeccomp_filters:\t1\nCpus_allowed:\t%s\nCpus_allowed_list:\t0"
	m.set("proc/self/status", fmt.Sprintf(format, caps, seccomp, cpus))
}

// The server has two sockets. On the first, a GPU and an InfiniBand card share a switch. On the
// second, a RoCE card has a root port of its own.
const (
	switchDir = "sys/devices/pci0000:10/0000:10:01.0/0000:11:00.0/"
	gpuDir    = switchDir + "0000:12:00.0/0000:13:00.0"
	ibDir     = switchDir + "0000:12:01.0/0000:14:00.0"
	roceDir   = "sys/devices/pci0000:80/0000:80:01.0/0000:81:00.0"
	ibPort    = ibDir + "/infiniband/mlx5_0/ports/1/"
	rocePort  = roceDir + "/infiniband/mlx5_1/ports/1/"
	noGID     = "0000:0000:0000:0000:0000:0000:0000:0000"
)

func (m *machine) device(dir, vendor, class string, node int) {
	for d := dir; strings.Count(d, "/") > 2; d = path.Dir(d) {
		m.link(pciDir+"/"+path.Base(d), d)
		m.MapFS[d+"/config"] = &fstest.MapFile{Data: bridgeConfig(0)}
	}
	for name, text := range map[string]string{
		"vendor": vendor, "class": class, "numa_node": fmt.Sprint(node),
		"local_cpus":         []string{"00000000,ffffffff", "ffffffff,00000000"}[node],
		"current_link_width": "16", "max_link_width": "16", "iommu_group/type": "identity",
	} {
		m.set(dir+"/"+name, text)
	}
}

// bridgeConfig returns a configuration space with two capabilities: error reporting, and ACS with these controls.
func bridgeConfig(control uint16) []byte {
	config := make([]byte, 4096)
	binary.LittleEndian.PutUint32(config[0x100:], 0x148<<20|1<<16|0x01)
	binary.LittleEndian.PutUint32(config[0x148:], 1<<16|0x0d)
	binary.LittleEndian.PutUint32(config[0x14c:], uint32(control)<<16|0x5f)
	return config
}

func (m *machine) card(dir string, number int, layer string) {
	name, file := fmt.Sprint("mlx5_", number), fmt.Sprint("uverbs", number)
	m.device(dir, "0x15b3", "0x020700", number)
	m.link(dir+"/driver", "sys/bus/pci/drivers/mlx5_core")
	own := dir + "/infiniband/" + name
	m.link(cardsDir+"/"+name, own)
	m.link(own+"/device", dir)
	m.set(verbsDir+"/"+file+"/ibdev", name)
	m.set("dev/infiniband/"+file, "")
	m.set(own+"/node_type", "1: CA")
	for file, text := range map[string]string{
		"state": "4: ACTIVE", "phys_state": "5: LinkUp", "link_layer": layer, "rate": "200 Gb/sec (4X HDR)",
	} {
		m.set(own+"/ports/1/"+file, text)
	}
}

func (m *machine) gid(index int, address, kind string) {
	m.set(fmt.Sprint(rocePort, "gids/", index), address)
	m.set(fmt.Sprint(rocePort, "gid_attrs/types/", index), kind)
	m.set(fmt.Sprint(rocePort, "gid_attrs/ndevs/", index), "eth1")
}

func newServer() *machine {
	m := &machine{MapFS: fstest.MapFS{}, probed: func(*host) {}}
	m.limits("unlimited unlimited", "524287")
	m.status("0000000000000000", "0", "ffffffff,ffffffff")
	m.set("proc/self/uid_map", "         0          0 4294967295")
	m.set("proc/self/cgroup", "0::/jobs/one")
	m.set("sys/fs/cgroup/jobs/one/cpu.max", "max 100000")
	m.set("proc/sys/kernel/osrelease", "6.8.0-45-generic")
	m.set("sys/devices/system/node/node0/distance", "10 32")
	m.set("sys/devices/system/node/node1/distance", "32 10")
	m.set(verbsDir+"/abi_version", "6")
	m.device(gpuDir, "0x10de", "0x030200", 0)
	m.card(ibDir, 0, "InfiniBand")
	m.set(ibPort+"gids/0", "fe80:0000:0000:0000:0002:c903:0000:0001")
	m.set(ibPort+"gids/1", "fe80:0000:0000:0000:0000:0000:0000:0000")
	m.card(roceDir, 1, "Ethernet")
	m.gid(0, "fe80:0000:0000:0000:0200:5eff:fe00:5301", "IB/RoCE v1")
	m.gid(1, "fe80:0000:0000:0000:0200:5eff:fe00:5301", "RoCE v2")
	m.gid(2, "0000:0000:0000:0000:0000:ffff:c000:0201", "IB/RoCE v1")
	m.gid(3, "0000:0000:0000:0000:0000:ffff:c000:0201", "RoCE v2")
	m.set(rocePort+"gids/4", noGID)
	m.set("sys/class/net/eth1/mtu", "9000")
	return m
}

func (m *machine) host() *host {
	h := readHost(m.MapFS, m.environ, "linux")
	h.paths = []weft.Transport{
		{Name: "shm"}, {Name: "verbs"}, {Name: "ofi", Reason: "there is no such device"}, {Name: "tcp"},
	}
	h.verbs, h.verbsDMABuf = map[string]verbsDevice{}, true
	for _, c := range h.cardsInUse() {
		if c.hasFile {
			h.verbs[c.name] = verbsDevice{mtus: map[int]mtu{1: {4096, 4096}}}
		}
	}
	h.gpus = []libcuda.GPU{{Name: "H100", Address: path.Base(gpuDir), RDMA: libcuda.RDMA{DMABuf: true, Ordered: true}}}
	m.probed(h)
	return h
}

func (m *machine) judge() (all []Finding) {
	h := m.host()
	for _, g := range groups {
		all = append(all, g.judge(h)...)
	}
	return all
}

func (f Finding) String() string {
	return fmt.Sprintf("%s %s %s: %s Cure: %s\n", f.Status, f.Check, f.Subject, f.Seen, f.Cure)
}

// expect requires a finding for each entry of want. An entry is "STATUS CHECK SUBJECT", and then phrases that
// the finding must contain, separated by "|". No other finding may be a warning or a failure.
func expect(t *testing.T, findings []Finding, want ...string) {
	t.Helper()
	matches := func(f Finding, want string) bool {
		parts := strings.Split(want, "|")
		absent := func(s string) bool { return !strings.Contains(f.String(), s) }
		return strings.HasPrefix(f.String(), parts[0]) && !slices.ContainsFunc(parts[1:], absent)
	}
	for _, w := range want {
		if !slices.ContainsFunc(findings, func(f Finding) bool { return matches(f, w) }) {
			t.Errorf("no %q in\n%v", w, findings)
		}
	}
	for _, f := range findings {
		bad := f.Status == Warning || f.Status == Failure
		wanted := slices.ContainsFunc(want, func(w string) bool { return matches(f, w) })
		if bad && (f.Cure == "" || !wanted) || strings.Contains(f.String(), "%!") {
			t.Errorf("unexpected, or with no cure: %v", f)
		}
	}
}
