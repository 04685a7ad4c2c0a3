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

// stripesRound is how long each side of a comparison runs at a time.
const stripesRound = 300 * time.Millisecond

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
					striped, _ := connectOver(b, cfg, route == "capped")
					cfg.Stripes = 1
					single, _ := connectOver(b, cfg, route == "capped")
					buffers := [2][]byte{make([]byte, size), make([]byte, size)}
					compareRates(b, func() float64 { return bandwidth(b, striped, buffers) },
						func() float64 { return bandwidth(b, single, buffers) })
				})
			}
		}
	}
}

// connectOver connects two nodes, directly or through a relay that caps each flow.
func connectOver(b *testing.B, cfg weft.Config, capped bool) (ends [2]*weft.Endpoint, listening *weft.Node) {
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
	return ends, nodes[1]
}

// bandwidth sends one message after another for a round, and returns the bytes that were received a second.
func bandwidth(b *testing.B, ends [2]*weft.Endpoint, buffers [2][]byte) float64 {
	const more, last = 0, 1
	tasks, ctx := errgroup.WithContext(context.Background())
	began, received := time.Now(), 0
	tasks.Go(func() error {
		for time.Since(began) < stripesRound {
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

// BenchmarkStripedAccess is BenchmarkStripes for puts and gets through the relay.
func BenchmarkStripedAccess(b *testing.B) {
	for _, access := range []string{"put", "get"} {
		for _, size := range []int{1 << 20, 64 << 20} {
			b.Run(fmt.Sprintf("%s/size=%d", access, size), func(b *testing.B) {
				striped, single := accessOver(b, 0, access, size), accessOver(b, 1, access, size)
				compareRates(b, striped, single)
			})
		}
	}
}

// accessOver returns a function that makes one access after another for a round, and returns the bytes a second.
func accessOver(b *testing.B, stripes int, access string, size int) func() float64 {
	ends, owner := connectOver(b, weft.Config{Transports: []string{"tcp"}, Stripes: stripes}, true)
	region, err := owner.Allocate(size, weft.CanRead|weft.CanWrite)
	ok(b, err)
	remote, err := ends[0].Attach(b.Context(), region.Key())
	ok(b, err)
	move, buf := remote.Put, weft.Bytes(make([]byte, size))
	if access == "get" {
		move = remote.Get
	}
	return func() float64 {
		began, moved := time.Now(), 0
		for ; time.Since(began) < stripesRound; moved += size {
			ok(b, move(b.Context(), 0, buf))
		}
		ok(b, ends[0].Flush(b.Context()))
		return float64(moved) / time.Since(began).Seconds()
	}
}

// compareRates runs a round of each function in every iteration.
func compareRates(b *testing.B, striped, single func() float64) {
	var rates, ratios []float64
	for b.Loop() {
		rate := striped()
		rates, ratios = append(rates, rate), append(ratios, rate/single())
	}
	b.ReportMetric(quantile(rates, 0.5)/(1<<20), "MiB/s")
	b.ReportMetric(quantile(ratios, 0.5), "ratio")
	b.ReportMetric(slices.Min(ratios), "lowest")
	b.ReportMetric(slices.Max(ratios), "highest")
	b.ReportMetric(0, "ns/op")
}
