package counters

import (
	"fmt"
	"testing"
	"testing/fstest"

	"github.com/weftcomm/weft/internal/sys/sysfs"
)

func TestOnlyTroubleThatHasRisenIsNamed(t *testing.T) {
	files, statistics := fstest.MapFS{}, map[string]uint64{"rx_prio3_pause": 1, "rx_prio3_bytes": 1}
	set := func(name string, value any) {
		files["sys/class/infiniband/mlx5_0/ports/1/"+name] = &fstest.MapFile{Data: fmt.Appendln(nil, value)}
	}
	set("gid_attrs/ndevs/0", "eth2")
	set("counters/symbol_error", 5)
	set("counters/link_downed", 5)
	set("counters/port_rcv_data", 5)
	set("counters/port_xmit_wait", "N/A (no PMA)")
	set("hw_counters/np_cnp_sent", uint64(1)<<63)
	set("hw_counters/out_of_sequence", 5)
	before := Source{sysfs.Root{FS: files}, func(name string) (map[string]uint64, error) {
		return map[string]map[string]uint64{"eth2": statistics}[name], nil
	}}.Read()

	set("counters/symbol_error", 7)
	set("counters/link_downed", 0)
	set("counters/port_rcv_data", 500)
	set("counters/port_xmit_wait", 9)
	set("hw_counters/np_cnp_sent", uint64(1)<<63+3)
	statistics["rx_prio3_pause"], statistics["rx_prio3_bytes"] = 5, 500

	const want = "[mlx5_0:1 np_cnp_sent rose by 3 (congestion) mlx5_0:1 rx_prio3_pause rose by 4 (pauses) " +
		"mlx5_0:1 symbol_error rose by 2 (errors)]"
	if got := fmt.Sprint(before.Rises()); got != want {
		t.Fatalf("got %s, want %s", got, want)
	}
}
