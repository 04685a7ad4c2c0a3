package doctor

import (
	"errors"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// scene is a change to a healthy server, and what is then to be found.
type scene struct {
	change func(*machine)
	want   []string
}

func when(change func(*machine), want ...string) scene { return scene{change, want} }

func probed(change func(*host), want ...string) scene {
	return scene{func(m *machine) { m.probed = change }, want}
}

func play(t *testing.T, scenes map[string]scene) {
	for name, s := range scenes {
		t.Run(name, func(t *testing.T) {
			m := newServer()
			s.change(m)
			expect(t, m.judge(), s.want...)
		})
	}
}

func TestHealthyHosts(t *testing.T) {
	play(t, map[string]scene{
		"server": when(func(*machine) {},
			"ok container", "ok locked-memory", "ok open-files|524287", "ok cpu-quota|64",
			"ok rdma-devices|mlx5_0, mlx5_1", "ok libibverbs", "ok device-access mlx5_1|uverbs1",
			"ok port-state mlx5_0:1|InfiniBand, 200 Gb/sec", "ok gids mlx5_0:1|fe80::2:c903:0:1",
			"ok gids mlx5_1:1: RoCE v2: 192.0.2.1 on eth1 (index 3) Cure", "ok mtu mlx5_1:1", "ok pcie-link mlx5_0",
			"ok cpu-distance", "ok libcuda|1 GPU: H100", "ok gpudirect",
			"ok traffic-class mlx5_1:1: 106 (DSCP 26), the default; service level 0",
			"ok gpu-distance GPU 0|switch with mlx5_0 Cure", "ok iommu", "ok acs"),
		"no card, no GPU, a small limit": when(func(m *machine) {
			m.remove("sys/")
			m.limits("65536 65536", "4095")
			m.probed = func(h *host) { h.verbs, h.gpus, h.cudaErr = nil, nil, errors.New("no such file") }
		}, "skipped rdma-devices", "skipped libcuda", "ok locked-memory|64 KiB"),
		"no files": when(func(m *machine) { m.remove("") }, "unknown locked-memory", "unknown open-files",
			"unknown cpu-quota"),
		"garbled files": when(func(m *machine) {
			for name, file := range m.MapFS {
				if file.Mode == 0 && !strings.HasSuffix(name, "ibdev") {
					m.set(name, "-\xff: :")
				}
			}
			m.probed = func(h *host) { h.verbs = nil }
		}, "unknown locked-memory", "failure device-access|no provider", "failure port-state"),
	})
}

func TestSettings(t *testing.T) {
	play(t, map[string]scene{
		"typo": when(func(m *machine) { m.env("WEFT_RAIL=1") }, "warning variables WEFT_RAIL|WEFT_RAILS"),
		"bad": probed(func(h *host) { h.paths, h.pathsErr = nil, errors.New("weft: WEFT_RAILS is 9") },
			"failure values : WEFT_RAILS is 9", "unknown shared-memory"),
		"hung": probed(func(h *host) { h.paths, h.pathsErr = nil, hungError(time.Second) }, "failure paths|after 1s"),
		"a path is asked for": when(func(m *machine) { m.env("WEFT_TRANSPORTS=OFI,tcp") },
			"warning paths ofi|no such device", "skipped shared-memory"),
		"RDMA is ruled out": when(func(m *machine) { m.env("WEFT_ENCRYPT=1"); m.remove("dev/"); m.limits("0 0", "9999") },
			"skipped rdma-devices"),
		"open to all": when(func(m *machine) { m.env("WEFT_INSECURE=1") }, "warning credentials|anyone"),
	})
}

func TestProcess(t *testing.T) {
	small := func(more func(*machine)) func(*machine) {
		return func(m *machine) { m.limits("8388608 8388608", "9999"); more(m) }
	}
	capable := func(m *machine) { m.status("0000000000004000", "0", "ff") }
	play(t, map[string]scene{
		"64 KiB": when(func(m *machine) { m.limits("65536 65536", "9999") },
			"failure locked-memory|64 KiB|536 KiB|limits.conf|LimitMEMLOCK=infinity"),
		"only soft": when(func(m *machine) { m.limits("65536 unlimited", "9999") },
			"failure locked-memory|ulimit -l unlimited"),
		"large": when(func(m *machine) { m.limits("8589934592 8589934592", "9999") }, "note locked-memory|8 GiB"),
		"Docker": when(small(func(m *machine) { m.set(".dockerenv", "") }),
			"warning locked-memory|no CAP_IPC_LOCK|8 MiB|may be copied|--ulimit memlock=-1", "note container|Docker"),
		"Kubernetes": when(small(func(m *machine) { m.env("KUBERNETES_SERVICE_HOST=192.0.2.1") }),
			"warning locked-memory|container runtime|securityContext"),
		"Slurm": when(small(func(m *machine) { m.env("SLURM_JOB_ID=1") }),
			"warning locked-memory|PropagateResourceLimitsExcept=MEMLOCK"),
		"CAP_IPC_LOCK": when(small(capable), "ok locked-memory|CAP_IPC_LOCK"),
		"rootless": when(small(func(m *machine) { capable(m); m.set("proc/self/uid_map", "0 1000 1") }),
			"warning locked-memory|outside its user namespace"),
		"few files": when(func(m *machine) { m.limits("unlimited unlimited", "1023"); m.set("run/.containerenv", "") },
			"warning open-files|1023|--ulimit nofile=65536"),
		"seccomp": when(func(m *machine) {
			m.status("0", "2", "ff")
			m.probed = func(h *host) { h.paths[0].Reason = "memfd_create: operation not permitted" }
		}, "warning shared-memory|memfd_create: operation|seccomp filter allow"),
		"a parent's quota": when(func(m *machine) {
			m.set("sys/fs/cgroup/jobs/one/cpu.max", "800000 100000")
			m.set("sys/fs/cgroup/jobs/cpu.max", "50000 100000")
		}, "warning cpu-quota|0.5 CPUs' time on 64"),
		"a wide quota": when(func(m *machine) { m.set("sys/fs/cgroup/jobs/cpu.max", "800000 100000") }, "note cpu-quota"),
		"a quota of version 1, mounted at the top": when(func(m *machine) {
			m.set("proc/self/cgroup", "5:cpuset:/kubepods/a\n4:cpu,cpuacct:/kubepods/a")
			m.set("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "400000")
			m.set("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000")
			m.set("sys/fs/cgroup/cpu/cpu.stat", "nr_periods 90\nnr_throttled 17")
		}, "warning cpu-quota|4 CPUs|17 times|static CPU manager"),
	})
}

func TestRDMA(t *testing.T) {
	down := func(m *machine, port, state, physical string) {
		m.set(port+"state", state)
		m.set(port+"phys_state", physical)
	}
	efa := func(reason string) func(*machine) {
		return func(m *machine) {
			m.link(roceDir+"/driver", "sys/bus/pci/drivers/efa")
			m.remove(rocePort + "gid")
			m.probed = func(h *host) { h.paths[2].Reason = reason }
		}
	}
	play(t, map[string]scene{
		"no driver":    when(func(m *machine) { m.remove(cardsDir) }, "warning rdma-devices|0000:14:00.0|modprobe mlx5_ib"),
		"no ib_uverbs": when(func(m *machine) { m.remove(verbsDir) }, "failure device-access|modprobe ib_uverbs"),
		"no device files": when(func(m *machine) { m.remove("dev/"); m.set(".dockerenv", "") },
			"failure device-access|is missing|--device /dev/infiniband", "unknown mtu"),
		"one card of two is given": when(func(m *machine) { m.remove("dev/infiniband/uverbs1") },
			"warning device-access mlx5_1"),
		"no permission": probed(func(h *host) { h.verbs["mlx5_0"] = verbsDevice{err: syscall.EACCES} },
			"warning device-access mlx5_0|permission denied|udev"),
		"no provider": probed(func(h *host) { clear(h.verbs) }, "failure device-access|ibverbs-providers"),
		"no library": probed(func(h *host) { h.verbs, h.verbsErr = nil, errors.New("no such file") },
			"failure libibverbs|Install rdma-core", "unknown device-access"),
		"wrong names": when(func(m *machine) { m.env("WEFT_DEVICES=mlx5_0,mlx5_7,mlx5_1:1:4,mlx5_1:1:3") },
			"warning rdma-devices mlx5_7", "warning rdma-devices mlx5_1"),
		"iWARP": when(func(m *machine) { m.set(roceDir+"/infiniband/mlx5_1/node_type", "4: RNIC") },
			"note rdma-devices mlx5_1|iWARP"),
		"EFA":              when(efa(""), "ok libfabric", "ok port-state mlx5_1:1"),
		"EFA, no library":  when(efa("libfabric cannot be opened: no such file"), "failure libfabric|Install libfabric"),
		"EFA, no provider": when(efa("libfabric has no provider for this host's fabric"), "failure libfabric|fi_info"),
		"a spare port": when(func(m *machine) { down(m, rocePort, "1: DOWN", "3: Disabled") },
			"warning port-state mlx5_1:1|ip link set eth1 up|spare"),
		"a port that is left out": when(func(m *machine) {
			down(m, rocePort, "1: DOWN", "3: Disabled")
			m.env("WEFT_DEVICES=mlx5_0")
		},
			"ok gpu-distance"),
		"a port that is named": when(func(m *machine) {
			down(m, rocePort, "1: DOWN", "3: Disabled")
			m.env("WEFT_DEVICES=mlx5_0,mlx5_1:1")
		},
			"failure port-state mlx5_1:1"),
		"no subnet manager": when(func(m *machine) {
			down(m, ibPort, "2: INIT", "5: LinkUp")
			down(m, rocePort, "1: DOWN", "2: Polling")
		},
			"failure port-state mlx5_0:1|opensm", "failure port-state mlx5_1:1"),
		"no cable": when(func(m *machine) { down(m, ibPort, "1: DOWN", "2: Polling"); m.env("WEFT_DEVICES=mlx5_0") },
			"failure port-state|cable"),
		"no GID":     when(func(m *machine) { m.remove(ibPort + "gids/0") }, "warning gids mlx5_0:1|no GID"),
		"no address": when(func(m *machine) { m.remove(rocePort + "gid") }, "warning gids mlx5_1:1|network namespace"),
		"link-local": when(func(m *machine) { m.set(rocePort+"gids/3", noGID) },
			"warning gids mlx5_1:1|link-local|Give eth1"),
		"RoCE v1": when(func(m *machine) { m.remove(rocePort+"gids/1", rocePort+"gids/3") },
			"warning gids mlx5_1:1|only RoCE v1"),
		"small frames": when(func(m *machine) {
			m.set("sys/class/net/eth1/mtu", "1500")
			m.probed = func(h *host) { h.verbs["mlx5_1"].mtus[1], h.verbs["mlx5_0"].mtus[1] = mtu{1024, 4096}, mtu{2048, 4096} }
		}, "note mtu mlx5_1:1|1024 of a possible 4096|eth1 to 4200", "note mtu mlx5_0:1|subnet manager"),
		"the port's class": when(func(m *machine) {
			m.set(roceDir+"/infiniband/mlx5_1/tc/1/traffic_class", "Global tclass=41")
			m.set(ibPort+"pkeys/0", "0x7fff")
			m.set(ibPort+"pkeys/1", "0x8001")
		}, "ok traffic-class mlx5_1:1: 41 (DSCP 10), the port's", "ok traffic-class mlx5_0:1|partition key 0x8001"),
		"marks from variables": when(func(m *machine) {
			m.env("WEFT_TRAFFIC_CLASS=0", "WEFT_SERVICE_LEVEL=3", "WEFT_PARTITION_KEY=0x2")
			m.set(ibPort+"pkeys/0", "0xffff")
		}, "ok traffic-class mlx5_1:1: 0 (DSCP 0)|level 3", "warning traffic-class mlx5_0:1|not in the partition 0x0002"),
		"a limited member": when(func(m *machine) { m.set(ibPort+"pkeys/0", "0x7fff") },
			"warning traffic-class mlx5_0:1|limited member"),
		"a management port": when(func(m *machine) {
			m.set(ibDir+"/vpd", "MN=MLNX:SMDL=SW_MNG")
			m.set(gpuDir+"/numa_node", "1")
		}, "ok rdma-devices mlx5_0|passed over", "ok gpu-distance|with mlx5_1"),
		"packets that do not fit": when(func(m *machine) { m.set("sys/class/net/eth1/mtu", "4096") },
			"warning mtu mlx5_1:1|does not fit"),
		"a narrow slot": when(func(m *machine) { m.set(ibDir+"/current_link_width", "4") },
			"warning pcie-link mlx5_0|4 lanes of the 16"),
		"far CPUs": when(func(m *machine) { m.status("0", "0", "0000000f,00000000"); m.env("WEFT_DEVICES=mlx5_0") },
			"warning cpu-distance|--cpunodebind=0"),
	})
}

// driverError has a code, and needs no driver for its text.
type driverError int

func (driverError) Error() string   { return "cuInit fails" }
func (e driverError) Unwrap() error { return &libcuda.Error{Code: int(e)} }

func TestGPU(t *testing.T) {
	broken := func(err error, environ ...string) func(*machine) {
		return func(m *machine) { m.env(environ...); m.probed = func(h *host) { h.gpus, h.cudaErr = nil, err } }
	}
	closed := func(h *host) { h.gpus[0].DMABuf = false }
	config := func(data []byte) func(*machine) {
		return func(m *machine) { m.MapFS[switchDir+"0000:12:01.0/config"] = &fstest.MapFile{Data: data} }
	}
	looping := bridgeConfig(0)
	looping[0x14b] = 0x10
	play(t, map[string]scene{
		"no library":   when(broken(errors.New("no such file")), "warning libcuda|Install NVIDIA's driver"),
		"a wrong name": when(broken(errors.New("no such file"), "WEFT_LIBCUDA=x"), "failure libcuda|Point WEFT_LIBCUDA"),
		"not in the pod": when(broken(errors.New("no such file"), "KUBERNETES_SERVICE_HOST=x"),
			"warning libcuda|nvidia.com/gpu"),
		"hidden":    when(broken(driverError(100), "CUDA_VISIBLE_DEVICES="), "note libcuda|CUDA_VISIBLE_DEVICES"),
		"stub":      when(broken(driverError(34)), "warning libcuda|stubs"),
		"NVSwitch":  when(broken(driverError(802)), "warning libcuda|fabricmanager"),
		"upgraded":  when(broken(driverError(803)), "warning libcuda|different versions"),
		"hung":      when(broken(hungError(time.Second)), "failure libcuda|dmesg"),
		"exclusive": probed(func(h *host) { h.gpus[0].Mode = libcuda.Exclusive }, "note compute-mode GPU 0"),
		"prohibited": probed(func(h *host) { h.gpus[0].Mode = libcuda.Prohibited },
			"failure compute-mode GPU 0|-i 0000:13:00.0"),
		"closed modules": probed(closed, "warning gpudirect|exports none|modprobe nvidia-peermem"),
		"peer memory": when(func(m *machine) { m.probed = closed; m.set("sys/module/nvidia_peermem/version", "1") },
			"ok gpudirect|is loaded"),
		"old": when(func(m *machine) {
			m.set("proc/sys/kernel/osrelease", "5.4.0")
			m.probed = func(h *host) { h.verbsDMABuf = false }
		}, "warning gpudirect|Linux 5.4 is older|rdma-core 34"),
		"scatter":  when(func(m *machine) { m.env("MLX5_SCATTER_TO_CQE=1") }, "warning gpudirect|MLX5_SCATTER_TO_CQE"),
		"no flush": probed(func(h *host) { h.gpus[0].Ordered = false }, "note gpudirect|neither order nor flush"),
		"far card": when(func(m *machine) { m.env("WEFT_DEVICES=mlx5_1") },
			"warning gpu-distance GPU 0|node 0|mlx5_1, on node 1, at distance 32", "skipped acs"),
		"same node": when(func(m *machine) { m.env("WEFT_DEVICES=mlx5_1"); m.set(roceDir+"/numa_node", "0") },
			"ok gpu-distance|through the processor"),
		"no node": when(func(m *machine) { m.env("WEFT_DEVICES=mlx5_1"); m.set(roceDir+"/numa_node", "-1") },
			"unknown gpu-distance"),
		"IOMMU": when(func(m *machine) { m.set(ibDir+"/iommu_group/type", "DMA-FQ") },
			"warning iommu|0000:14:00.0|iommu=pt"),
		"ACS": when(config(bridgeConfig(0x1d)), "warning acs|setpci -s 0000:12:01.0"),
		"two GPUs and no card": when(func(m *machine) {
			m.remove(cardsDir, verbsDir, ibDir+"/", roceDir+"/")
			m.device(ibDir, "0x10de", "0x030200", 0)
			m.set(ibDir+"/iommu_group/type", "DMA-FQ")
			config(bridgeConfig(0x1d))(m)
			m.probed = func(h *host) { h.gpus = append(h.gpus, libcuda.GPU{Name: "H100", Address: "0000:14:00.0"}) }
		}, "warning iommu|0000:14:00.0", "warning acs|setpci -s 0000:12:01.0"),
		"validation": when(config(bridgeConfig(0x01)), "ok acs"),
		"not root":   when(config(make([]byte, 64)), "unknown acs|root"),
		"a loop":     when(config(looping), "ok acs"),
		"virtual": when(func(m *machine) { m.set("proc/cpuinfo", "processor\t: 0\nflags\t\t: fpu hypervisor") },
			"unknown acs", "unknown iommu"),
	})
}

func TestTextIsPrintableAndBounded(t *testing.T) {
	f := check{"id", "a\x1b[2J"}.saw(Note, "b\n\u202e").cure("%s", strings.Repeat("c", 2*maxText)).printable()
	if f.Subject != `a\x1b[2J` || f.Seen != `b\n\u202e` || len(f.Cure) != maxText+3 {
		t.Error(f)
	}
}
