package sys_test

import (
	"errors"
	"net"
	"syscall"
	"testing"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestInterfaceStatisticsAreThoseOfTheDriver(t *testing.T) {
	host := testproc.NewHost(t)
	host.Run("ip link add near type veth peer name far")
	host.Do(func() {
		far, err := net.InterfaceByName("far")
		if err != nil {
			t.Fatal(err)
		}
		statistics, err := sys.InterfaceStatistics("near")
		if err != nil || statistics["peer_ifindex"] != uint64(far.Index) {
			t.Errorf("got %v and %v, want the peer's index, %d", statistics, err, far.Index)
		}
		if _, err := sys.InterfaceStatistics("absent"); !errors.Is(err, syscall.ENODEV) {
			t.Errorf("an interface that does not exist gave %v", err)
		}
	})
}
