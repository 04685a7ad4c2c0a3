package bench

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/relaytest"
)

// flowCap is the most bytes a second that the relay passes on one connection. It leaves two cores enough time
// for the sender, the receiver and the relay at four times that.
const flowCap = 100e6

// BenchmarkStripes holds large messages over TCP against the same with WEFT_STRIPES=1. Each iteration is one
// round of each. The settings are the default, except that "loopback-4" asks for stripes where there would be none.
func BenchmarkStripes(b *testing.B) {
	for _, route := range []string{"capped", "loopback", "loopback-4"} {
		for _, secret := range []weft.Secret{"", "a secret of the benchmarks"} {
			for _, size := range []int{1 << 20, 64 << 20} {
				b.Run(fmt.Sprintf("%s/encrypted=%t/size=%d", route, secret != "", size), func(b *testing.B) {
					cfg := weft.Config{Transports: []string{"tcp"}, Secret: secret}
					if route == "loopback-4" {
						cfg.Stripes = 4
					}
					striped := connectOver(b, cfg, route == "capped")
					cfg.Stripes = 1
					single := connectOver(b, cfg, route == "capped")
					buffers := [2][]byte{make([]byte, size), make([]byte, size)}
					var rates, ratios []float64
					for b.Loop() {
						rate := bandwidth(b, striped, buffers)
						rates, ratios = append(rates, rate), append(ratios, rate/bandwidth(b, single, buffers))
					}
					b.ReportMetric(quantile(rates, 0.5)/(1<<20), "MiB/s")
					b.ReportMetric(quantile(ratios, 0.5), "ratio")
					b.ReportMetric(slices.Min(ratios), "lowest")
					b.ReportMetric(slices.Max(ratios), "highest")
					b.ReportMetric(0, "ns/op")
				})
			}
		}
	}
}

// connectOver connects two nodes, directly or through a relay that caps each flow.
func connectOver(b *testing.B, cfg weft.Config, capped bool) (ends [2]*weft.Endpoint) {
	var nodes [2]*weft.Node
	for i := range nodes {
		node, err := weft.Open(cfg)
		ok(b, err)
		nodes[i] = node
	}
	l, err := nodes[1].Listen("127.0.0.1:0")
	ok(b, err)
	address := l.Addr().String()
	if capped {
		address = relaytest.Start(b, address, flowCap).Address
	}
	for _, node := range nodes {
		b.Cleanup(func() { _ = node.Close() })
	}
	ends[0], err = nodes[0].Dial(b.Context(), address)
	ok(b, err)
	ends[1], err = l.Accept(b.Context())
	ok(b, err)
	return ends
}

// bandwidth sends one message after another for a round, and returns the bytes that were received a second.
func bandwidth(b *testing.B, ends [2]*weft.Endpoint, buffers [2][]byte) float64 {
	const more, last, round = 0, 1, 300 * time.Millisecond
	tasks, ctx := errgroup.WithContext(context.Background())
	began, received := time.Now(), 0
	tasks.Go(func() error {
		for time.Since(began) < round {
			if err := ends[0].Send(ctx, more, weft.Bytes(buffers[0])); err != nil {
				return err
			}
		}
		return ends[0].Send(ctx, last, weft.Buffer{})
	})
	tasks.Go(func() error {
		for {
			status, err := ends[1].RecvMatch(ctx, weft.Match{Ignore: ^weft.Tag(0)}, weft.Bytes(buffers[1]))
			if err != nil || status.Tag == last {
				return err
			}
			received += status.Len
		}
	})
	ok(b, tasks.Wait())
	return float64(received) / time.Since(began).Seconds()
}
