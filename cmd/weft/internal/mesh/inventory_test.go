package mesh

import (
	"fmt"
	"slices"
	"testing"
	"testing/fstest"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys/sysfs"
)

func TestPortsAreReadFromSysfs(t *testing.T) {
	files := fstest.MapFS{}
	for name, text := range map[string]string{
		"mlx5_1/ports/1/state": "4: ACTIVE", "mlx5_1/ports/1/phys_state": "5: LinkUp",
		"mlx5_1/ports/1/rate": "2.5 Gb/sec (1X SDR)", "mlx5_10/ports/1/state": "1: DOWN", "mlx5_10/ports/2/state": "1: DOWN",
		"mlx5_10/device/net/eth1/dev_port": "0", "mlx5_10/device/net/eth2/dev_port": "1",
		"irdma0/node_type": "4: RNIC", "irdma0/ports/1/state": "4: ACTIVE",
	} {
		files[devicesDir+"/"+name] = &fstest.MapFile{Data: []byte(text + "\n")}
	}
	for _, c := range []struct{ named, want []string }{
		{nil, []string{"mlx5_1:1 ACTIVE 2.5 true", "mlx5_10:1 DOWN 0 false", "mlx5_10:2 DOWN 0 true"}},
		{[]string{"mlx5_1"}, []string{"mlx5_1:1 ACTIVE 2.5 true"}},
		{[]string{"mlx5_10:1:3"}, []string{"mlx5_10:1 DOWN 0 true"}},
	} {
		var got []string
		for _, p := range readPorts(sysfs.Root{FS: files}, c.named, func(netdev string) bool { return netdev == "eth2" }) {
			got = append(got, fmt.Sprint(p.Name, " ", p.State, " ", p.Rate, " ", p.Configured))
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("with the devices %q, the ports are %q", c.named, got)
		}
	}
}

func TestAnEndCountsEachPortOnce(t *testing.T) {
	var e end
	e.addRails([]weft.Transport{
		{Name: "mlx5_bond_0:1:3, RoCE v2, 192.0.2.1"}, {Name: "mlx5_bond_0:1:3, RoCE v2, 192.0.2.1"}, {Name: "efa, rdmap0s6"},
		{Name: "mlx5_bond_0:1:5, RoCE v2, 2001:db8::1", Reason: "no route"}, {Name: "tcp"},
		{Name: "mlx5_2:1:0, InfiniBand, LID 7", Reason: "no answer"},
	}, []Port{{Name: "mlx5_bond_0:1", Rate: 200}, {Name: "rdmap0s6:1", Rate: 100}})
	const want = "[mlx5_bond_0:1 rdmap0s6:1] 300 3 [{mlx5_2:1 no answer}]"
	if got := fmt.Sprint(e.Ports, e.Rate, e.Rails, e.Failed); got != want {
		t.Error(got)
	}
}

func TestASettingThatRulesOutRDMAIsNoFault(t *testing.T) {
	for variable, value := range map[string]string{"WEFT_TRANSPORTS": "tcp", "WEFT_ENCRYPT": "1", "WEFT_RAILS": "1"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, value)
			t.Setenv("WEFT_SECRET", "the secret of this test")
			if inv := must(takeInventory()); inv.rulesOut("verbs") != (variable != "WEFT_RAILS") || !inv.has(tcp) {
				t.Errorf("the transports are %v", inv.Transports)
			}
		})
	}
}
