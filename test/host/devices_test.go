package host

import (
	"errors"
	"runtime"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testhost"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/topology"
)

// withCards makes this process's host one with that many cards, each with a port that is down.
func withCards(t *testing.T, cards int) {
	t.Helper()
	host, self := testhost.New(1, 0, cards), topology.Self
	for card := range cards {
		host.SetOnCard(card, "ports/1/state", "1: DOWN")
	}
	topology.Self = host.Process()
	t.Cleanup(func() { topology.Self = self })
	t.Setenv("WEFT_LIBIBVERBS", "no-such-library") // That keeps the real host's devices out.
}

// Guarantee 9.
func TestDevicesThatNameNothingAreAnError(t *testing.T) {
	if runtime.GOOS != "linux" {
		testproc.Skip(t, "only Linux has RDMA")
	}
	r := rig.New(t, "")
	for _, c := range []struct {
		cards         int
		devices, want string
	}{
		{0, "mlx5_0", `WEFT_DEVICES is "mlx5_0", and names no device of this host, which has no RDMA device`},
		{2, "mlx5_2,mlx50", "which has mlx5_0:1, mlx5_1:1; correct it"},
		{2, "mlx5_0:2", "which has mlx5_0:1, mlx5_1:1; correct it"},
		{2, "lo", `add the entry "none"`},

		// These serve hosts that differ, and a card that is out of order is no mistake in the setting.
		{2, "mlx5_7,mlx5_1:1:3", ""},
		{0, "mlx5_0,none", ""},
		{2, "none", ""},
	} {
		withCards(t, c.cards)
		t.Setenv("WEFT_DEVICES", c.devices)
		if c.want == "" {
			r.Open(weft.Config{})
			continue
		}
		_, err := weft.Open(weft.Config{})
		r.Is(err, errors.ErrUnsupported, c.want)
		_, err = weft.Transports(weft.Config{})
		r.Is(err, errors.ErrUnsupported, c.want)

		// A node that may not use RDMA has no use for the setting.
		r.Open(weft.Config{Transports: []string{"shm", "tcp"}})
		r.Open(weft.Config{Encrypt: true, Secret: "a secret of some length"})
	}
	_, err := weft.Open(weft.Config{Devices: []string{"mlx5_9"}})
	r.Is(err, errors.ErrUnsupported, `Config.Devices is "mlx5_9"`)
}
