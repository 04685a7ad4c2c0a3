package host

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestBadSettingsAreNamed(t *testing.T) {
	for _, c := range []struct {
		cfg             weft.Config
		variable, value string
		want            string
	}{
		{cfg: weft.Config{PeerTimeout: time.Second}, want: "Config.PeerTimeout is 1s, and must be from 5s"},
		{cfg: weft.Config{MaxUnmatched: -1}, want: "Config.MaxUnmatched is -1"},
		{cfg: weft.Config{Transports: []string{"smh"}}, want: `"smh"; the transports are shm, verbs, ofi, tcp`},
		{variable: "WEFT_TRANSPORTS", value: "tcp,udp", want: `WEFT_TRANSPORTS names the unknown transport "udp"`},
		{variable: "WEFT_CLOSE_TIMEOUT", value: "5", want: "WEFT_CLOSE_TIMEOUT"},
		{variable: "WEFT_HANDSHAKE_TIMEOUT", value: "-1s", want: "WEFT_HANDSHAKE_TIMEOUT is -1s"},
		{variable: "WEFT_PEER_TIMEOUT", value: "0s", want: "WEFT_PEER_TIMEOUT is 0s"},
		{variable: "WEFT_STAGE_GPU", value: "maybe", want: `WEFT_STAGE_GPU is "maybe", and must be 0 or 1`},
		{variable: "WEFT_DEVICE_ATOMICS", value: "all", want: `WEFT_DEVICE_ATOMICS is "all"`},
		{
			variable: "WEFT_RELAXED_ORDERING", value: "Yes",
			want: `WEFT_RELAXED_ORDERING is "yes", and must be one of auto, on, off`,
		},
		{cfg: weft.Config{RelaxedOrdering: "1"}, want: `Config.RelaxedOrdering is "1"`},
		{variable: "WEFT_DEVICES", value: "mlx5_0:one", want: `WEFT_DEVICES: "mlx5_0:one" is not DEVICE`},
		{variable: "WEFT_TRAFFIC_CLASS", value: "256", want: `WEFT_TRAFFIC_CLASS is "256", and must be from 0 to 255`},
		{cfg: weft.Config{ServiceLevel: new(-1)}, want: `Config.ServiceLevel is "-1", and must be from 0 to 15`},
		{variable: "WEFT_PARTITION_KEY", value: "0x8000", want: `WEFT_PARTITION_KEY is "0x8000", and must be from 0x0001`},
		{cfg: weft.Config{PartitionKey: 1 << 16}, want: `Config.PartitionKey is "0x10000"`},
		{variable: "WEFT_STRIPES", value: "17", want: "WEFT_STRIPES is 17, and must be from 1 to 16"},
		{variable: "WEFT_RAILS", value: "9", want: "WEFT_RAILS is 9, and must be from 1 to 8"},
		{variable: "WEFT_MAX_UNMATCHED", value: "many", want: `"many" is not a whole number`},
		{variable: "WEFT_MAX_UNMATCHED_BYTES", value: "1.5", want: `"1.5" is not a size`},
	} {
		t.Run(c.want, func(t *testing.T) {
			if c.variable != "" {
				t.Setenv(c.variable, c.value)
			}
			_, err := weft.Open(c.cfg)
			rig.New(t, "").Is(err, nil, c.want)
		})
	}
}

// Guarantee 9.
func TestRequiredPathThatIsMissingIsAnError(t *testing.T) {
	t.Setenv("WEFT_TRANSPORTS", "verbs")
	t.Setenv("WEFT_DEVICES", "no_such_device")
	_, err := weft.Open(weft.Config{})
	rig.New(t, "").Is(err, errors.ErrUnsupported,
		"(shm: it is not listed", "; verbs: ", "tcp: it is not listed in WEFT_TRANSPORTS")
}

func TestEnvironmentFillsOnlyWhatIsUnset(t *testing.T) {
	t.Setenv("WEFT_TRANSPORTS", " TCP, ofi ")
	t.Setenv("WEFT_MAX_UNMATCHED_BYTES", "1k")
	r := rig.New(t, "")
	a, _ := r.Pair()
	r.Is(a.Send(r.Soon(), 1, weft.Bytes(make([]byte, 2000))), context.DeadlineExceeded)
	if a.Path().Transport != "tcp" || a.Stats().Throttled != 1 {
		t.Fatalf("the path is %v, with %+v", a.Path(), a.Stats())
	}
	best := rig.RealPaths()[0]
	a, _ = r.PairWith(weft.Config{Transports: []string{best}, MaxUnmatchedBytes: 2000})
	r.Send(a, 1, 1, 2000)
	if a.Path().Transport != best {
		t.Fatalf("the path is %v", a.Path())
	}
}

func TestInputPastALimitIsRefusedAtOnce(t *testing.T) {
	r := rig.New(t, "")
	a, b := r.Pair()
	pieces := make([][]byte, 1<<20+1)
	piece := make([]byte, 1<<20)
	for i := range pieces {
		pieces[i] = piece
	}
	r.Is(a.Send(r.Ctx, 1, weft.Vector(pieces...)), weft.ErrLimit, "1099511627776")
	if sys.Race {
		return // Under the race detector, the rest takes gigabytes.
	}

	requests := make([]weft.Request, 1<<20)
	for i := range requests {
		r.OK(b.StartRecv(&requests[i], rig.AnyTag, weft.Buffer{}))
	}
	_, err := b.Recv(r.Ctx, 1, weft.Buffer{})
	r.Is(err, weft.ErrLimit, "1048576 operations")
	r.Send(a, 1, 0, 0)
	r.Wait(&requests[0])
	r.OK(b.StartRecv(&requests[0], rig.AnyTag, weft.Buffer{}))
}
