package ucxenv

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testhost"
	"github.com/weftcomm/weft/internal/testing/testtext"
)

// hostWith returns a host that has these ports, and on which all of Weft's transports work.
func hostWith(ports ...Port) Host {
	return Host{
		Transports: []weft.Transport{{Name: "shm"}, {Name: "verbs"}, {Name: "ofi"}, {Name: "tcp"}},
		Ports:      ports,
		Interfaces: []Interface{
			{"lo", []netip.Addr{netip.MustParseAddr("127.0.0.1")}}, {"eth0", []netip.Addr{netip.MustParseAddr("192.0.2.1")}},
		},
	}
}

var (
	bare  = hostWith()
	cards = hostWith(Port{"mlx5_0", 1, "mlx5_core"}, Port{"mlx5_1", 1, "mlx5_core"}, Port{"rxe0", 1, "."})
	efa   = hostWith(Port{"rdmap79s0", 1, "efa"})
)

// outcome gives the variables without their prefix, or the error.
func outcome(host Host, variables string) (string, Settings) {
	environ, loopback := strings.CutSuffix(variables, " -l")
	s, err := Translate(strings.Fields(environ), host, loopback)
	if err != nil {
		return "error: " + err.Error(), s
	}
	return strings.ReplaceAll(s.String(), "WEFT_", ""), s
}

const noPath = "error: no usable transports/devices"

// On the host with no card, each outcome is what UCX 1.22 does there.
func TestVariablesChooseThePath(t *testing.T) {
	for _, c := range []struct {
		host            Host
		variables, want string
	}{
		{bare, "UCX_TLS=rc UCX_NET_DEVICES=mlx5_0:1", noPath + ` (asked UCX_TLS="rc" UCX_NET_DEVICES="mlx5_0:1")`},
		{bare, "UCX_NET_DEVICES=mlx5_0:1", "TRANSPORTS=shm"},
		{bare, "UCX_TLS=rc,tcp", "TRANSPORTS=tcp"},
		{bare, "UCX_TLS=bogus", noPath},
		{bare, "UCX_TLS=TCP", noPath},
		{bare, "UCX_TLS=cma", noPath},
		{bare, "UCX_TLS=tcp:aux", noPath},
		{bare, "UCX_TLS=self", noPath},
		{bare, "UCX_TLS=self -l", "TRANSPORTS=shm"},
		{bare, "UCX_TLS=self UCX_SELF_DEVICES= -l", noPath},
		{bare, "UCX_TLS=", `error: UCX_TLS="": the list is empty`},
		{bare, "UCX_TLS=all,tcp", `error: UCX_TLS="all,tcp": "all" must stand alone`},
		{bare, "UCX_TLS=all UCX_NET_DEVICES=^all", ""},
		{bare, "UCX_TLS=^sm", "TRANSPORTS=tcp"},
		{bare, "UCX_TLS=^posix", "TRANSPORTS=shm,tcp"},
		{bare, "UCX_TLS=^posix,sysv", "TRANSPORTS=tcp"},
		{bare, `UCX_TLS=\tcp,\sm`, "TRANSPORTS=tcp"},
		{bare, "UCX_TLS=tcp UCX_NET_DEVICES=", noPath},
		{bare, "UCX_TLS=tcp UCX_NET_DEVICES=^lo,eth0", noPath},
		{bare, "UCX_TLS=tcp UCX_NET_DEVICES=l*", noPath},
		{bare, "UCX_TLS=sm UCX_SHM_DEVICES=", noPath},
		{bare, "UCX_SHM_DEVICES=^memory", "TRANSPORTS=tcp"},
		{bare, "UCX_IB_GID_INDEX=3", ""},

		{cards, "UCX_TLS=rc UCX_NET_DEVICES=mlx5_0:1", "DEVICES=mlx5_0:1 TRANSPORTS=verbs"},
		{cards, "UCX_TLS=rc UCX_NET_DEVICES=mlx5_0:2", noPath},
		{cards, "UCX_TLS=rc,sm", "TRANSPORTS=shm,verbs"},
		{cards, "UCX_TLS=rc_x", "DEVICES=mlx5_0:1,mlx5_1:1 TRANSPORTS=verbs"},
		{cards, "UCX_TLS=dc UCX_NET_DEVICES=rxe0", noPath},
		{cards, "UCX_TLS=srd", noPath},
		{cards, "UCX_TLS=^ib", "TRANSPORTS=shm,tcp"},
		{cards, "UCX_TLS=^rc,ud,sm", "DEVICES=mlx5_0:1,mlx5_1:1 TRANSPORTS=verbs,tcp"},
		{cards, "UCX_MODULES=^i*", "TRANSPORTS=shm,tcp"},
		{cards, "UCX_NET_DEVICES=eth0", "TRANSPORTS=shm,tcp"},
		{cards, "UCX_NET_DEVICES=mlx5_[1-7]:1", "DEVICES=mlx5_1:1 TRANSPORTS=shm,verbs"},
		{cards, "UCX_NET_DEVICES=^mlx5_[0-1]", "DEVICES=rxe0:1 TRANSPORTS=shm,verbs,tcp"},
		{cards, "UCX_NET_DEVICES=a[0-999999999]", "error: UCX_NET_DEVICES=\"a[0-999999999]\": it has more than 1024"},
		{cards, "UCX_NET_DEVICES=mlx5_1 UCX_IB_GID_INDEX=3", "DEVICES=mlx5_1:1:3 TRANSPORTS=shm,verbs"},
		{cards, "UCX_IB_GID_INDEX=3", "DEVICES=mlx5_0:1:3,mlx5_1:1:3,rxe0:1:3"},
		{cards, "UCX_IB_GID_INDEX=auto UCX_IB_PCI_RELAXED_ORDERING=try", ""},
		{cards, "UCX_IB_GID_INDEX=x", `error: UCX_IB_GID_INDEX="x": it must be auto or a number from 0 to 255`},
		{cards, "UCX_IB_SL=1 UCX_RC_SL=5 UCX_IB_TRAFFIC_CLASS=96", "SERVICE_LEVEL=5 TRAFFIC_CLASS=96"},
		{cards, "UCX_IB_PKEY=0x8001 UCX_MAX_RNDV_RAILS=16", "PARTITION_KEY=32769 RAILS=8"},
		{cards, "UCX_IB_PCI_RELAXED_ORDERING=on UCX_IB_GPU_DIRECT_RDMA=no", "RELAXED_ORDERING=on STAGE_GPU=1"},
		{cards, "UCX_TLS=sm,cuda_copy", "STAGE_GPU=1 TRANSPORTS=shm"},
		{cards, "UCX_TLS=rc,cuda_copy", "TRANSPORTS=verbs"},
		{efa, "UCX_TLS=srd", "TRANSPORTS=ofi"},
		{efa, "UCX_TLS=rc", noPath},

		// Weft's own variables have their way.
		{cards, "UCX_TLS=bogus WEFT_TRANSPORTS=tcp UCX_IB_SL=1 WEFT_SERVICE_LEVEL=2", ""},
		{cards, "UCX_TLS=rc UCX_NET_DEVICES=mlx5_9 WEFT_DEVICES=rxe0", "TRANSPORTS=verbs"},
	} {
		got, _ := outcome(c.host, c.variables)
		sameError := strings.HasPrefix(c.want, "error") && strings.HasPrefix(got, c.want)
		if got != c.want && !sameError {
			t.Errorf("%s gave %q, want %q", c.variables, got, c.want)
		}
	}
}

func TestEachVariableThatIsNotHonouredGetsANote(t *testing.T) {
	noLibrary := cards
	noLibrary.Transports = []weft.Transport{{Name: "verbs", Reason: "libibverbs is missing"}, {Name: "tcp"}}
	for _, c := range []struct {
		host      Host
		variables string
		want      []string
	}{
		{cards, "UCX_TLS=rc,sm,self,cma,cuda,ud:aux UCX_NET_DEVICES=mlx5_0,eth0 UCX_IB_SL=1 NCCL_X=1", nil},
		{bare, "UCX_RNDV_THRESH=1k UCX_\x1b=1", []string{`UCX_\x1b is ignored`, "UCX_RNDV_THRESH is ignored"}},
		{bare, "UCX_TLS=rc UCX_NET_DEVICES=ib0", []string{`"ib0", which is not available; this host has lo, eth0`, `"rc"`}},
		{cards, "UCX_TLS=dc", []string{"that of RC"}},
		{cards, "UCX_TLS=rc,sm,cuda_copy", []string{"Weft uses CUDA IPC unless"}},
		{cards, "UCX_TLS=rc WEFT_TRANSPORTS=tcp", []string{"UCX_TLS is ignored, since WEFT_TRANSPORTS is set"}},
		{noLibrary, "UCX_TLS=rc,tcp", []string{"cannot use verbs here: libibverbs is missing"}},
	} {
		_, s := outcome(c.host, c.variables)
		ok := len(s.Notes) == len(c.want)
		for i := 0; ok && i < len(c.want); i++ {
			ok = strings.Contains(s.Notes[i], c.want[i])
		}
		if !ok {
			t.Errorf("%s gave the notes %q, want %q", c.variables, s.Notes, c.want)
		}
	}
	if got, _ := outcome(noLibrary, "UCX_TLS=rc"); !strings.HasPrefix(got, noPath) {
		t.Errorf("without the library, rc gave %q", got)
	}
}

func TestVariablesLimitGPUsAndInterfaces(t *testing.T) {
	for variables, allowed := range map[string]bool{
		"UCX_TLS=sm": false, "UCX_TLS=^cuda": false, "UCX_ACC_DEVICES=": false, "UCX_MODULES=ib": false,
		"UCX_TLS=sm,cuda": true, "UCX_TLS=^cuda_ipc": true, "UCX_NET_DEVICES=lo": true,
	} {
		if _, s := outcome(bare, variables); (s.Limits.NoGPU == nil) != allowed {
			t.Errorf("%s: %v", variables, s.Limits.NoGPU)
		}
	}
	if _, s := outcome(bare, "UCX_NET_DEVICES=^lo"); fmt.Sprint(s.Limits.TCP.Addresses) != "[192.0.2.1]" {
		t.Errorf("TCP may use %v", s.Limits.TCP)
	}
}

func TestOnlyActivePortsCount(t *testing.T) {
	host := testhost.New(1, 0, 2)
	host.SetOnCard(0, "ports/1/state", "1: DOWN")
	host.SetOnCard(1, "ports/1/state", "2: INIT")
	host.SetOnCard(1, "ports/2/state", "4: ACTIVE")
	host.SetDriver(1, "mlx5_core")
	if got := activePorts(host.Process().Root()); len(got) != 1 || got[0] != (Port{"mlx5_1", 2, "mlx5_core"}) {
		t.Errorf("the ports are %+v", got)
	}
}

// No value makes Translate panic, or say something that is not safe to show.
func FuzzTranslate(f *testing.F) {
	f.Add("^rc,\\tcp,\x1b", "mlx5_[0-3]:1,a[9-1]", "0x10")
	f.Add("dc", "\n[", "\x07")
	f.Fuzz(func(t *testing.T, tls, devices, value string) {
		environ := []string{"UCX_TLS=" + tls, "UCX_NET_DEVICES=" + devices, "UCX_IB_SL=" + value, "UCX_" + value}
		s, err := Translate(environ, cards, false)
		testtext.Printable(t, err, s.Notes, s.String(), s.Limits.NoGPU)
	})
}
