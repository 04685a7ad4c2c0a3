package weft_test

import (
	"cmp"
	"context"
	"errors"
	"io"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys"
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
		{variable: "WEFT_RELAXED_ORDERING", value: "Yes", want: `WEFT_RELAXED_ORDERING is "yes", and must be one of auto, on, off`},
		{cfg: weft.Config{RelaxedOrdering: "1"}, want: `Config.RelaxedOrdering is "1"`},
		{variable: "WEFT_DEVICES", value: "mlx5_0:one", want: `WEFT_DEVICES: "mlx5_0:one" is not DEVICE`},
		{variable: "WEFT_RAILS", value: "9", want: "WEFT_RAILS is 9, and must be from 1 to 8"},
		{variable: "WEFT_MAX_UNMATCHED", value: "many", want: `"many" is not a whole number`},
		{variable: "WEFT_MAX_UNMATCHED_BYTES", value: "1.5", want: `"1.5" is not a size`},
	} {
		t.Run(c.want, func(t *testing.T) {
			if c.variable != "" {
				t.Setenv(c.variable, c.value)
			}
			_, err := weft.Open(c.cfg)
			newRig(t, "").is(err, nil, c.want)
		})
	}
}

// Guarantee 9.
func TestRequiredPathThatIsMissingIsAnError(t *testing.T) {
	t.Setenv("WEFT_TRANSPORTS", "verbs")
	t.Setenv("WEFT_DEVICES", "no_such_device")
	_, err := weft.Open(weft.Config{})
	newRig(t, "").is(err, errors.ErrUnsupported, "(shm: it is not listed", "; verbs: ", "tcp: it is not listed in WEFT_TRANSPORTS")
}

func TestEnvironmentFillsOnlyWhatIsUnset(t *testing.T) {
	t.Setenv("WEFT_TRANSPORTS", " TCP, ofi ")
	t.Setenv("WEFT_MAX_UNMATCHED_BYTES", "1k")
	r := newRig(t, "")
	a, _ := r.pair()
	r.is(a.Send(r.soon(), 1, weft.Bytes(make([]byte, 2000))), context.DeadlineExceeded)
	if a.Path().Transport != "tcp" || a.Stats().Throttled != 1 {
		t.Fatalf("the path is %v, with %+v", a.Path(), a.Stats())
	}
	best := realPaths()[0]
	a, _ = r.pairWith(weft.Config{Transports: []string{best}, MaxUnmatchedBytes: 2000})
	r.send(a, 1, 1, 2000)
	if a.Path().Transport != best {
		t.Fatalf("the path is %v", a.Path())
	}
}

func TestInputPastALimitIsRefusedAtOnce(t *testing.T) {
	r := newRig(t, "")
	a, b := r.pair()
	pieces := make([][]byte, 1<<20+1)
	piece := make([]byte, 1<<20)
	for i := range pieces {
		pieces[i] = piece
	}
	r.is(a.Send(r.ctx, 1, weft.Vector(pieces...)), weft.ErrLimit, "1099511627776")
	if sys.Race {
		return // the rest takes it gigabytes
	}

	requests := make([]weft.Request, 1<<20)
	for i := range requests {
		r.ok(b.StartRecv(&requests[i], anyTag, weft.Buffer{}))
	}
	_, err := b.Recv(r.ctx, 1, weft.Buffer{})
	r.is(err, weft.ErrLimit, "1048576 operations")
	r.send(a, 1, 0, 0)
	r.wait(&requests[0])
	r.ok(b.StartRecv(&requests[0], anyTag, weft.Buffer{}))
}

// mayAllocate is 0, but for crypto/tls, which makes up to two small allocations for each
// record that it reads. An exchange has a few records besides those of its bytes.
func (r *rig) mayAllocate(bytes int) float64 {
	if r.encrypted {
		return float64(2 * (bytes>>14 + 6))
	}
	return 0
}

func TestSteadyStateDoesNotAllocate(t *testing.T) {
	if sys.Race {
		t.Skip("the race detector makes pools drop things")
	}
	onPaths(t, realPaths(), func(r *rig) {
		a, b := r.pair()
		var tx, rx weft.Request
		both := []*weft.Request{&tx, &rx}
		for _, size := range []int{8, 5000, 200_000} {
			out, in := weft.Bytes(make([]byte, size)), weft.Vector(make([]byte, 3), make([]byte, size))
			for name, exchange := range map[string]func(){
				"expected": func() {
					r.ok(b.StartRecv(&rx, anyTag, in))
					r.ok(a.Send(r.ctx, 1, out))
					_, err := weft.WaitAny(r.ctx, both[1:]...)
					r.ok(err)
				},
				"unexpected and synchronous": func() {
					r.ok(a.StartSendSync(&tx, 1, out))
					_, err := b.Probe(r.ctx, anyTag)
					r.ok(err)
					_, err = b.Recv(r.ctx, 1, in)
					r.ok(err)
					r.wait(both[:1]...)
				},
			} {
				if n := testing.AllocsPerRun(300, exchange); n > r.mayAllocate(size) {
					r.Errorf("%s, %d bytes: %v allocations for each message", name, size, n)
				}
			}
		}
	})
}

func TestOtherOperationsDoNotAllocate(t *testing.T) {
	if sys.Race {
		t.Skip("the race detector makes pools drop things")
	}
	for _, allocated := range []bool{true, false} {
		onPaths(t, realPaths(), func(r *rig) {
			x := newAccess(r, allocated)
			region, remote := x.share(1<<20, allRights)
			r.ok(x.owner.Handle(0, func(ctx context.Context, m weft.Message) { _ = m.Reply(ctx, weft.Bytes(m.Header())) }))
			for _, size := range []int{8, 200_000} {
				p, signals := make([]byte, size), weft.Condition{Is: weft.GreaterOrEqual}
				buf, blocks := weft.Bytes(p), []weft.Block{{Offset: 8, Buffer: weft.Bytes(p)}, {Offset: 1 << 19, Buffer: weft.Bytes(p)}}
				for name, operation := range map[string]func() error{
					"put":   func() error { return cmp.Or(remote.Put(r.ctx, 8, buf), x.a.Fence(r.ctx), x.a.Flush(r.ctx)) },
					"get":   func() error { return remote.Get(r.ctx, 8, buf) },
					"batch": func() error { return cmp.Or(remote.PutBatch(r.ctx, blocks), remote.GetBatch(r.ctx, blocks)) },
					"signal": func() error {
						old, err := remote.FetchAtomic(r.ctx, 0, weft.Atomic{Op: weft.AtomicOr})
						signals.Value, err = old+1, cmp.Or(err, remote.PutSignal(r.ctx, 8, buf, weft.Signal{Value: 1, Add: true}))
						_, waited := region.WaitUntil(r.ctx, 0, signals)
						return cmp.Or(err, waited)
					},
					"call": func() error { _, err := x.a.Call(r.ctx, 0, p[:4], buf, weft.Bytes(p[4:])); return err },
					"stream": func() error {
						_, written := x.a.Conn().Write(p)
						_, err := io.ReadFull(x.b.Conn(), p)
						return cmp.Or(written, err)
					},
				} {
					if n := testing.AllocsPerRun(100, func() { r.ok(operation()) }); n > r.mayAllocate(2*size) {
						r.Errorf("%s, %d bytes: %v allocations each time", name, size, n)
					}
				}
			}
		})
	}
}
