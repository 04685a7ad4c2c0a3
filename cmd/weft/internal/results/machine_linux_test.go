package results

import (
	"reflect"
	"runtime"
	"strings"
	"testing"
	"testing/fstest"
)

func machineOf(files map[string]string) (m Machine) {
	root := fstest.MapFS{}
	for name, text := range files {
		root[name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	m.read(rootFS{root})
	return m
}

func TestAMachineIsReadFromItsFiles(t *testing.T) {
	const cpu, nic = "sys/devices/system/cpu/", "sys/class/infiniband/"
	got := machineOf(map[string]string{
		"etc/os-release": "NAME=Some\nPRETTY_NAME=\"Some Linux 9\"",
		"proc/cpuinfo":   "processor\t: 0\nmodel\t\t: 143\nmodel name\t: Fast CPU: 2 GHz",

		cpu + "cpu0/topology/thread_siblings_list": "0,2",
		cpu + "cpu1/topology/thread_siblings_list": "1",
		cpu + "cpu2/topology/thread_siblings_list": "0,2",
		cpu + "cpu0/cpufreq/scaling_governor":      "powersave",
		"sys/devices/system/node/node0/cpulist":    "0,2",
		"sys/devices/system/node/node1/cpulist":    "1",
		"sys/devices/system/node/online":           "0-1",

		nic + "mlx5_0/hca_type":                  "MT4129",
		nic + "mlx5_0/board_id":                  "MT_0000000838",
		nic + "mlx5_0/fw_ver":                    "28.39.1002",
		nic + "mlx5_0/device/numa_node":          "0",
		nic + "mlx5_0/device/current_link_speed": "32.0 GT/s PCIe",
		nic + "mlx5_0/device/current_link_width": "16",
		nic + "mlx5_0/ports/1/state":             "4: ACTIVE",
		nic + "mlx5_0/ports/1/rate":              "400 Gb/sec (4X NDR)",
		nic + "mlx5_0/ports/1/link_layer":        "InfiniBand",
		nic + "rxe0/device/numa_node":            "-1",
		nic + "rxe0/ports/1/state":               "1: DOWN",

		"proc/driver/nvidia/gpus/0000:18:00.0/information": "Model: \t\t NVIDIA H100\nIRQ: 18",
		"sys/module/nvidia/version":                        "550.54",
	})
	want := Machine{
		OS: "Some Linux 9", CPU: "Fast CPU: 2 GHz", Cores: 2, Threads: 3, Governor: "powersave", NUMANodes: 2,
		RDMA: []RDMADevice{
			{"mlx5_0", "MT4129", "MT_0000000838", "28.39.1002", "32.0 GT/s x16", new(0),
				[]RDMAPort{{1, "ACTIVE", "400 Gb/sec (4X NDR)", "InfiniBand"}}},
			{Name: "rxe0", Ports: []RDMAPort{{Number: 1, State: "DOWN"}}},
		},
		GPUs: []string{"NVIDIA H100"}, GPUDriver: "550.54",
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
	arm := machineOf(map[string]string{"proc/cpuinfo": "CPU implementer\t: 0x41\nCPU part\t: 0xd4f"})
	if !reflect.DeepEqual(arm, Machine{CPU: "Arm implementer 0x41, part 0xd4f"}) {
		t.Errorf("an Arm host that shows nothing else is %+v", arm)
	}
}

// Whatever a host's files hold, no device is lost and a field takes one line.
func FuzzMachine(f *testing.F) {
	const nic = "sys/class/infiniband/mlx5_0/"
	f.Add("PRETTY_NAME='a'\nmodel name : b\nModel: c", "4: ACTIVE", "16")
	f.Add("CPU part\t: \xff", "\x1b[2J", "-1")
	f.Fuzz(func(t *testing.T, fields, state, number string) {
		m := machineOf(map[string]string{
			"etc/os-release": fields, "proc/cpuinfo": fields, "proc/driver/nvidia/gpus/0/information": fields,
			nic + "ports/1/state": state, nic + "device/current_link_speed": state,
			nic + "device/current_link_width": number, nic + "device/numa_node": number,
		})
		if len(m.RDMA) != 1 || len(m.RDMA[0].Ports) != 1 || len(m.GPUs) != 1 || m.GPUs[0] == "" ||
			strings.Contains(m.OS+m.CPU+m.GPUs[0], "\n") {
			t.Fatalf("%+v", m)
		}
		if node := m.RDMA[0].NUMANode; node != nil && *node < 0 {
			t.Fatalf("%q is node %d", number, *node)
		}
	})
}

func TestThisMachine(t *testing.T) {
	m := ThisMachine()
	if m.Host == "" || !strings.HasPrefix(m.Kernel, "Linux ") || m.Arch != runtime.GOARCH || m.Memory == 0 {
		t.Errorf("%+v", m)
	}
}
