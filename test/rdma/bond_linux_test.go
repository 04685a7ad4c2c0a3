package rdma

import (
	"os"
	"testing"
	"testing/fstest"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/topology"
)

// Made-up files say that the first device's interface is a bond.
func TestVerbsRunsTwoRailsOnOneDevice(t *testing.T) {
	r, self := inVM(t), topology.Self
	topology.Self = topology.NewProcess(fstest.MapFS{
		"sys/class/infiniband/rxe0/ports/1/gid_attrs/ndevs/1": {Data: []byte("bond0\n")},
		"sys/class/net/bond0/bonding/slaves":                  {Data: []byte("eth0 eth1\n")},
	}, os.LookupEnv)
	t.Cleanup(func() { topology.Self = self })
	x, y := r.Open(weft.Config{}), r.Open(weft.Config{})
	a, b := r.Join(x, y)
	underTraffic(r, y, a, b, func() {})
	requireRails(r, a, "rxe0", "rxe0")
}
