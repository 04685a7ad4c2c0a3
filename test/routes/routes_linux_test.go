//go:build !noffi && !portable

package routes

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/topology"
)

// impatient suits the stand-in, whose packets arrive at once or never.
var impatient = weft.Config{RailTimeout: 20 * time.Millisecond}

func TestEachRankTakesTheCardBesideItsGPU(t *testing.T) {
	f := newFabric(t)
	for rank := range 8 {
		f.becomeRank(rank)
		x, y := f.Open(weft.Config{Rails: 1}), f.Open(weft.Config{})
		a, b := f.Join(x, y)
		f.requireRails(a, b, fmt.Sprint("mlx5_", rank))
		f.OK(errors.Join(x.Close(), y.Close()))
	}
}

func TestTheMoverKeepsToTheCardsNearestAnOpenGPU(t *testing.T) {
	f := newFabric(t)
	x, y := f.Open(weft.Config{}), f.Open(weft.Config{})
	a, _ := f.Join(x, y)
	f.connected()
	if got := f.getNatively(a, y); len(got) != 4 {
		t.Errorf("with no GPU open, the mover has %v", got)
	}
	topology.NoteGPU(f.host.GPUs[6])
	a, b := f.Join(x, y)
	f.requireRails(a, b, "mlx5_6", "mlx5_5")
	f.connected()
	if got := f.getNatively(a, y); !slices.Equal(got, []queuePair{{card: 6}, {card: 6}}) {
		t.Errorf("with GPU 6 open, the mover has %v", got)
	}
}

func TestOtherPairsAreTriedAndFailuresRemembered(t *testing.T) {
	f := newFabric(t)
	f.set(silent, 1<<0)
	f.set(narrow, 1<<1)
	x, y := f.Open(impatient), f.Open(impatient)
	a, b := f.Join(x, y)
	f.requireRails(a, b, "mlx5_2", "mlx5_3")
	for _, ep := range []*weft.Endpoint{a, b} {
		rails := ep.Path().Rails
		f.Is(errors.New(rails[2].Name+rails[2].Reason), nil, "mlx5_0", "no route")
		f.Is(errors.New(rails[3].Name+rails[3].Reason), nil, "mlx5_1", "drops large packets", "MTU")
	}
	f.connected()
	a, b = f.Join(x, y)
	f.requireRails(a, b, "mlx5_2", "mlx5_3")
	f.Is(errors.New(a.Path().String()), nil, "not on mlx5_0", "in a recent handshake")
	if got := f.connected(); len(got) != 4 {
		t.Errorf("the second handshake connected %v", got)
	}
}

func TestAFailureThatHasPassedCostsNoEndpointItsTransport(t *testing.T) {
	f := newFabric(t)
	f.Path = ""
	cfg := impatient
	cfg.Transports, cfg.Devices = []string{"verbs", "tcp"}, []string{"mlx5_3"}
	x, y := f.Open(cfg), f.Open(cfg)
	f.set(silent, 0xff)
	a, _ := f.Join(x, y)
	f.Is(errors.New(a.Path().String()), nil, "tcp, eager", "not verbs: mlx5_3", "no route")
	f.set(silent, 0)
	a, b := f.Join(x, y)
	f.requireRails(a, b, "mlx5_3")
}

func TestDevicesAreOpenedOnceAndListedSeldom(t *testing.T) {
	f := newFabric(t)
	began := time.Now()
	x, y := f.Open(weft.Config{Rails: 1}), f.Open(weft.Config{})
	for range 20 {
		f.Join(x, y)
	}
	lists := 2 * (1 + int(time.Since(began)/(3*time.Second)))
	if f.get(opens) != 8 || f.get(listings) > 8*lists {
		t.Errorf("8 devices were opened %d times, and listed %d times", f.get(opens), f.get(listings))
	}

	// A list that is made now would be kept for seconds, were it not for the event.
	x, y = f.Open(weft.Config{Rails: 1}), f.Open(weft.Config{})
	began = time.Now()
	f.set(down, 1<<0)
	var a *weft.Endpoint
	for fresh := false; !fresh; time.Sleep(10 * time.Millisecond) {
		late := time.Since(began) > 2*time.Second
		a, _ = f.Join(x, y)
		fresh = !strings.Contains(a.Path().String(), "mlx5_0")
		if late && !fresh {
			t.Fatalf("a port that is down is still offered: %v", a.Path())
		}
	}
}

func TestEveryQueuePairHasTheSettings(t *testing.T) {
	const fourKeys = 0x8002_0003_8001_7fff
	for name, c := range map[string]struct {
		roce      uint64
		portClass string
		environ   string
		cfg       weft.Config
		want      queuePair
	}{
		"RoCE":             {roce: 1, want: queuePair{class: 106}},
		"the port's class": {roce: 1, portClass: "Global tclass=41", want: queuePair{class: 41}},
		"variables":        {roce: 1, environ: "TRAFFIC_CLASS=0x69 SERVICE_LEVEL=3", want: queuePair{class: 105, level: 3}},
		"a variable of 0":  {roce: 1, portClass: "Global tclass=41", environ: "TRAFFIC_CLASS=0"},
		"fields of 0": {roce: 1, environ: "TRAFFIC_CLASS=8 SERVICE_LEVEL=3", cfg: weft.Config{
			TrafficClass: new(0), ServiceLevel: new(0), PartitionKey: 9,
		}},
		"InfiniBand":        {want: queuePair{keyIndex: 1}},
		"a key and a level": {environ: "PARTITION_KEY=2 SERVICE_LEVEL=1", want: queuePair{level: 1, keyIndex: 3}},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFabric(t)
			f.set(roce, c.roce)
			f.set(table, fourKeys)
			f.host.SetOnCard(0, "tc/1/traffic_class", c.portClass)
			for _, entry := range strings.Fields(c.environ) {
				variable, value, _ := strings.Cut(entry, "=")
				t.Setenv("WEFT_"+variable, value)
			}
			c.cfg.Rails = 1
			x, y := f.Open(c.cfg), f.Open(c.cfg)
			a, _ := f.Join(x, y)
			if got := f.getNatively(a, y); !slices.Equal(got, slices.Repeat([]queuePair{c.want}, 4)) {
				t.Errorf("got %+v, want the rail's and the mover's ends to be %+v", got, c.want)
			}
		})
	}
}

func TestAMissingPartitionIsNamed(t *testing.T) {
	f := newFabric(t)
	f.set(table, 0x8002_8001_7fff)
	_, err := weft.Open(weft.Config{Transports: []string{"verbs"}, PartitionKey: 0x8005})
	f.Is(err, errors.ErrUnsupported, "mlx5_0: port 1: it is not in the partition 0x8005")
	for key, want := range map[int]string{2: "[0x8002], and the peer's [0x7fff]", 0x7fff: "[0x7fff], and the peer's"} {
		listener := f.Listen(f.Open(weft.Config{PartitionKey: 0xffff}))
		_, err = f.Open(weft.Config{PartitionKey: key}).Dial(f.Ctx, listener.Addr().String())
		f.Is(err, nil, "share no partition", want)
	}
}

func TestSysfsSaysWhichCardsToPassOver(t *testing.T) {
	f := newFabric(t)
	f.host.SetOnCard(0, "ports/1/link_layer", "InfiniBand")
	f.host.SetOnCard(0, "../../vpd", "\x82\x10\x00ConnectX-7 mezz\x90VA\x28MLX:MN=MLNX:SMDL=SW_MNG:MODL=C7010Z")
	f.host.SetDriver(1, "hfi1")
	a, b := f.PairWith(weft.Config{})
	f.requireRails(a, b, "mlx5_2", "mlx5_3")
	a, b = f.PairWith(weft.Config{Devices: []string{"mlx5_1"}})
	f.requireRails(a, b, "mlx5_1")
}

// The library gives all the ports 400 Gb/s.
func TestAn800GPortIsNotJoinedToA400GOne(t *testing.T) {
	f := newFabric(t)
	f.host.SetOnCard(5, "ports/1/rate", "800 Gb/sec (4X XDR)")
	a, b := f.PairWith(weft.Config{})
	f.requireRails(a, b, "mlx5_5")
}

func TestABondHasARailForEachLink(t *testing.T) {
	f := newFabric(t)
	f.set(roce, 1)
	f.host.SetOnCard(0, "ports/1/gid_attrs/ndevs/0", "bond0")
	f.host.Set("sys/class/net/bond0/bonding/slaves", "eth0 eth1")
	x, y := f.Open(weft.Config{Rails: 3}), f.Open(weft.Config{Rails: 3})
	a, b := f.Join(x, y)
	f.requireRails(a, b, "mlx5_0", "mlx5_0", "mlx5_1")
	if got := f.getNatively(a, y); len(got) != 12 {
		t.Errorf("the rails and the mover have %v", got)
	}
}

func TestAHostsOwnFabricComesBeforeVerbs(t *testing.T) {
	for driver, want := range map[string]string{"mlx5_core": "verbs", "efa": "ofi", "hfi1": "ofi", "cxi": "ofi"} {
		t.Run(driver, func(t *testing.T) {
			f := newFabric(t)
			f.host.SetDriver(7, driver)
			if driver == "cxi" {
				f.host.Set("sys/class/cxi/cxi0/dev", "")
			}
			all, err := weft.Transports(weft.Config{Transports: []string{"tcp"}})
			if err != nil || len(all) != 4 || all[1].Name != want {
				t.Errorf("got %v and %v", all, err)
			}
		})
	}
}
