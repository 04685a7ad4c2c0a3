package bench

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/weftcomm/weft"
)

// BenchmarkCrowd has one node echo for 10 busy endpoints, alone and among 990 idle ones, in
// alternation. The clients are one other node, which has the same 1,000. A round is a message
// and its reply on each of the 10: all at once, or one after another.
func BenchmarkCrowd(b *testing.B) {
	const busy, all, period = 10, 1000, 100 * time.Millisecond
	for _, atOnce := range []bool{false, true} {
		b.Run(map[bool]string{false: "in turn", true: "at once"}[atOnce], func(b *testing.B) {
			onPaths(b, func(b *testing.B, node *weft.Node) {
				other, err := weft.Open(weft.Config{})
				ok(b, err)
				defer other.Close()
				crowd := connect(b, node, all)
				var chosen []*weft.Endpoint
				for i, ep := range crowd {
					roundTrip(b.Context(), b, ep, make([]byte, 8))
					if i%(all/busy) == 0 {
						chosen = append(chosen, ep)
					}
				}
				few := connect(b, other, busy, "WEFT_TRANSPORTS="+chosen[0].Path().Transport)
				var alone, among, ratios, tails []float64
				for b.Loop() {
					x, y := rounds(b, few, atOnce, period), rounds(b, chosen, atOnce, period)
					alone, among = append(alone, mean(x)), append(among, mean(y))
					ratios, tails = append(ratios, mean(y)/mean(x)), append(tails, quantile(y, 0.99)/quantile(x, 0.99))
				}
				b.ReportMetric(quantile(alone, 0.5), "ns/round-alone")
				b.ReportMetric(quantile(among, 0.5), "ns/round-among")
				b.ReportMetric(quantile(ratios, 0.5), "ratio")
				b.ReportMetric(quantile(tails, 0.5), "p99-ratio")
				b.ReportMetric(0, "ns/op")
			})
		})
	}
}

// rounds runs rounds for the given time, and returns the duration of each in nanoseconds.
func rounds(b *testing.B, eps []*weft.Endpoint, atOnce bool, period time.Duration) (times []float64) {
	ctx, buf := b.Context(), weft.Bytes(make([]byte, 8))
	recv := func(ep *weft.Endpoint) error { _, err := ep.Recv(ctx, 0, buf); return err }
	for began, last := time.Now(), time.Duration(0); last < period; {
		var err error
		for _, ep := range eps {
			err = errors.Join(err, ep.Send(ctx, 0, buf))
			if !atOnce {
				err = errors.Join(err, recv(ep))
			}
		}
		for i := 0; atOnce && i < len(eps); i++ {
			err = errors.Join(err, recv(eps[i]))
		}
		ok(b, err)
		now := time.Since(began)
		times, last = append(times, float64(now-last)), now
	}
	return times
}

func mean(v []float64) (sum float64) {
	for _, x := range v {
		sum += x
	}
	return sum / float64(len(v))
}

func quantile(v []float64, share float64) float64 {
	return slices.Sorted(slices.Values(v))[int(share*float64(len(v)))]
}

// BenchmarkSnapshot times Node.Snapshot and Node.Stats, with a receive pending on each of 1,000 endpoints.
func BenchmarkSnapshot(b *testing.B) {
	onPaths(b, func(b *testing.B, node *weft.Node) {
		for _, ep := range connect(b, node, 1000) {
			ok(b, ep.StartRecv(new(weft.Request), weft.Match{Tag: 1}, weft.Buffer{}))
		}
		var counting time.Duration
		for b.Loop() {
			_, err := node.Snapshot(b.Context())
			ok(b, err)
			b.StopTimer()
			began := time.Now()
			node.Stats()
			counting += time.Since(began)
			b.StartTimer()
		}
		b.ReportMetric(float64(counting)/float64(b.N), "ns/Stats")
	})
}
