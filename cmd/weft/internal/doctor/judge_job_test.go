package doctor

import (
	"encoding/json"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/sys/sysfs"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

const (
	ibCard  = ibDir + "/infiniband/mlx5_0/"
	gpuInfo = "proc/driver/nvidia/gpus/0000:13:00.0/information"
)

// newNode returns a server with the files that hosts are compared by.
func newNode() *machine {
	m := newServer()
	for _, card := range []string{ibCard, roceDir + "/infiniband/mlx5_1/"} {
		m.set(card+"board_id", "MT_0838")
		m.set(card+"fw_ver", "28.39.1002")
	}
	m.set(ibDir+"/current_link_speed", "32.0 GT/s PCIe")
	m.set("sys/module/mlx5_core/version", "24.10-1.1.4")
	m.set("sys/module/nvidia/version", "580.65.06")
	m.set("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor", "performance")
	m.set(gpuInfo, "Model: \t\t H100\nVideo BIOS: \t 96.00.74.00.01")
	return m
}

// jobOf returns a job with two ranks on each of some hosts. The last host has had a change.
func jobOf(hosts int, change func(*machine)) (ranks []Rank) {
	for i := range hosts {
		m := newNode()
		if i == hosts-1 {
			change(m)
		}
		for local := range 2 {
			ranks = append(ranks, Rank{
				Rank: len(ranks), Host: fmt.Sprint("node", i), Status: Finished, Properties: m.host().properties(local),
			})
		}
	}
	return ranks
}

func TestTheHostThatDiffersIsNamed(t *testing.T) {
	set := func(name, text string) func(*machine) { return func(m *machine) { m.set(name, text) } }
	probed := func(change func(*host)) func(*machine) { return func(m *machine) { m.probed = change } }
	for want, change := range map[string]func(*machine){
		"firmware firmware of board MT_0838: node3 mlx5_0: 28.36.1010; the other 7: 28.39.1002": set(
			ibCard+"fw_ver", "28.36.1010"),
		"firmware VBIOS of H100: node3 0000:13:00.0: 96.00.30": set(gpuInfo, "Model: H100\nVideo BIOS: 96.00.30"),
		"driver NVIDIA driver: node3: 570.1; the other 3":      set("sys/module/nvidia/version", "570.1"),
		"driver version of mlx5_core: node3: the kernel's own": func(m *machine) { m.remove("sys/module/mlx5_core") },
		"driver kernel: node3: 6.8.0-31":                       set("proc/sys/kernel/osrelease", "6.8.0-31"),
		"driver nvidia-peermem: node3: loaded":                 set("sys/module/nvidia_peermem/version", "1"),
		"link PCIe width of mlx5_0: node3: x8|x16":             set(ibDir+"/current_link_width", "8"),
		"link PCIe speed of mlx5_0: node3: 8.0 GT/s;":          set(ibDir+"/current_link_speed", "8.0 GT/s PCIe"),
		"link PCIe width of H100: node3 0000:13:00.0: x4":      set(gpuDir+"/current_link_width", "4"),
		"link rate of mlx5_0:1: node3: 100 Gb/sec":             set(ibPort+"rate", "100 Gb/sec (2X HDR)"),
		"link state of mlx5_1:1: node3: DOWN": func(m *machine) {
			m.set(rocePort+"state", "1: DOWN")
			m.set(rocePort+"rate", "10 Gb/sec")
		},
		"devices RDMA devices: node3: mlx5_0; the other 3: mlx5_0 mlx5_1": func(m *machine) {
			m.remove(cardsDir + "/mlx5_1")
		},
		"devices GPUs: node3: none|1 × H100": func(m *machine) { m.remove(path.Dir(gpuInfo)) },
		"settings CPU governor: node3: powersave": set(
			"sys/devices/system/cpu/cpu0/cpufreq/scaling_governor", "powersave"),
		"settings MTU of mlx5_1:1: node3: 1024":     probed(func(h *host) { h.verbs["mlx5_1"].mtus[1] = mtu{1024, 4096} }),
		"settings compute mode of H100|exclusive":   probed(func(h *host) { h.gpus[0].Mode = libcuda.Exclusive }),
		"settings limit on locked memory|64 KiB":    func(m *machine) { m.limits("65536 65536", "524287") },
		"settings WEFT_SECRET: rank 6 on node3|set": func(m *machine) { m.env("WEFT_SECRET=hunter2") },
		"settings WEFT_RAILS: rank 6 on node3, rank 7 on node3: 1; the other 6: unset": func(m *machine) {
			m.env("WEFT_RAILS=1")
		},
	} {
		ranks := jobOf(4, change)
		findings := Judge(ranks)
		expect(t, findings, "warning same-"+want)
		for _, f := range findings {
			if f.Status == Warning && !slices.Equal(f.Hosts, []string{"node3"}) {
				t.Errorf("%v blames %v", f, f.Hosts)
			}
		}
		if text, _ := json.Marshal(ranks); strings.Contains(string(text), "hunter2") {
			t.Error("a secret leaves its process")
		}
	}
}

func TestWhatMayDifferIsNoFinding(t *testing.T) {
	expect(t, Judge(jobOf(4, func(m *machine) {
		m.env("WEFT_RANK=7", "WEFT_INTERFACE=eth3", "CUDA_VISIBLE_DEVICES=1")
		m.set(gpuDir+"/current_link_speed", "2.5 GT/s PCIe")
		m.set(gpuInfo, "Model: H100\nVideo BIOS: ??.??.??.??.??")
	})), "ok same-devices", "ok same-firmware", "ok same-driver", "ok same-link", "ok same-settings")

	var ownCards []Rank
	for rank := range 4 {
		m := newNode()
		m.env(fmt.Sprint("WEFT_DEVICES=mlx5_", rank%2))
		ownCards = append(ownCards, Rank{
			Rank: rank, Host: fmt.Sprint("node", rank/2), Status: Finished, Properties: m.host().properties(rank % 2),
		})
	}
	expect(t, Judge(ownCards), "ok same-settings")
}

func TestOfTwoHostsThatDifferBothAreNamed(t *testing.T) {
	expect(t, Judge(jobOf(2, func(m *machine) { m.set(ibDir+"/current_link_width", "8") })),
		"warning same-link PCIe width of mlx5_0: node0: x16; node1: x8 Cure")
}

func TestAFindingOfManyRanksIsListedOnce(t *testing.T) {
	ranks := jobOf(3, func(*machine) {})
	for _, rank := range []int{0, 1, 4} {
		ranks[rank].findings = []Finding{check{"mtu", "mlx5_0:1"}.saw(Warning, "small").cure("Raise it.")}
	}
	findings := slices.DeleteFunc(Judge(ranks), func(f Finding) bool { return f.Check != "mtu" })
	if len(findings) != 1 || fmt.Sprint(findings[0].Ranks, findings[0].Hosts) != "[0 1 4] [node0 node2]" {
		t.Errorf("%#v", findings)
	}
}

func TestCountersThatRiseDuringTheTrialsAreNamed(t *testing.T) {
	m := newServer()
	files := []string{ibPort + "counters/symbol_error", rocePort + "hw_counters/np_cnp_sent"}
	source := counters.Source{
		Root: sysfs.Root{FS: m.MapFS}, Interface: func(string) (map[string]uint64, error) { return nil, fs.ErrInvalid },
	}
	during := func(value string) []Finding {
		return m.host().watchCounters(t.Context(), Options{Timeout: testproc.Patience}, source.Read, func() {
			for _, file := range files {
				m.set(file, value)
			}
		})
	}
	expect(t, during("5"), "skipped counters mlx5_0:1")
	expect(t, during("5"), "ok counters mlx5_0:1", "ok counters mlx5_1:1")
	expect(t, during("12"), "warning counters mlx5_0:1|symbol_error by 7 (errors)|cable",
		"note counters mlx5_1:1|np_cnp_sent by 7 (congestion)")
}

func TestRankZeroTakesNoRecordOnTrust(t *testing.T) {
	c, r := new(collector), new(Rank)
	hostile := Finding{Group: "rdma", Status: Note, Check: "\x1b[2J", Seen: "\a", Hosts: []string{"another"}}
	for _, rec := range []record{{Finding: &hostile}, {Property: &Property{Value: "\x1b"}}} {
		rec.Version = recordVersion
		if _, err := c.take(r, rec); err != nil {
			t.Fatal(err)
		}
	}
	if text := fmt.Sprint(r.findings, r.Properties); strings.ContainsAny(text, "\x1b\a") || r.findings[0].Hosts != nil {
		t.Errorf("it took %q", text)
	}
	_, otherVersion := c.take(r, record{Version: 2})
	_, badStatus := c.take(r, record{Version: recordVersion, Finding: &Finding{Group: "rdma", Status: "\x1b"}})
	r.Properties = make([]Property, maxItems)
	_, tooMany := c.take(r, record{Version: recordVersion, Property: new(Property)})
	if otherVersion == nil || badStatus == nil || tooMany == nil {
		t.Errorf("the errors are %v, %v and %v", otherVersion, badStatus, tooMany)
	}
}
