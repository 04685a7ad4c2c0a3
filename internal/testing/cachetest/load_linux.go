package cachetest

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft/examples/cache/cli"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// period is how long one iteration of Benchmark lasts.
const period = time.Second

// Benchmark reports the rate of requests, and the CPU time of each in all four processes. The servers have equal
// shares of the clients, which have a connection each, or share one to each server. Each request has a deadline.
func Benchmark(b *testing.B, cache cli.Cache) {
	for _, shape := range []struct{ clients, connections int }{{64, 3}, {256, 3}, {64, 64}, {256, 256}} {
		b.Run(fmt.Sprintf("%d/%d", shape.clients, shape.connections), func(b *testing.B) {
			c := Start(b, cache)
			clients := make([]cli.Client, shape.clients)
			for i := range clients {
				if i < shape.connections {
					clients[i] = c.Dial(c.Addresses[i%len(c.Addresses)])
				} else {
					clients[i] = clients[i%shape.connections]
				}
			}
			for _, size := range []int{100, 1 << 20} {
				value := Value(0, size)
				set := func(ctx context.Context, client cli.Client, key string) error { return client.Set(ctx, key, value) }
				get := func(ctx context.Context, client cli.Client, key string) error {
					got, err := client.Get(ctx, key)
					if err == nil && len(got) != size {
						return fmt.Errorf("got %d bytes, and want %d", len(got), size)
					}
					return err
				}
				c.load(b, clients, set, 0)
				b.Run(fmt.Sprint(size, "/set"), func(b *testing.B) { c.measure(b, clients, set) })
				b.Run(fmt.Sprint(size, "/get"), func(b *testing.B) { c.measure(b, clients, get) })
			}
		})
	}
}

type request func(ctx context.Context, client cli.Client, key string) error

func (c *Cluster) measure(b *testing.B, clients []cli.Client, r request) {
	c.load(b, clients, r, period/2)
	var rates, costs []float64
	for b.Loop() {
		began, used := time.Now(), c.cpuTime(b)
		made := float64(c.load(b, clients, r, period))
		rates = append(rates, made/time.Since(began).Seconds())
		costs = append(costs, float64((c.cpuTime(b)-used).Microseconds())/made)
	}
	slices.Sort(rates)
	slices.Sort(costs)
	b.ReportMetric(rates[len(rates)/2], "requests/s")
	b.ReportMetric(costs[len(costs)/2], "cpu-µs/request")
	b.ReportMetric(0, "ns/op")
}

// keys is how many keys the clients share, which bounds the servers' memory.
const keys = 64

// load has each client make requests for that long, and at least one. It returns how many they have made.
func (c *Cluster) load(b *testing.B, clients []cli.Client, r request, duration time.Duration) int64 {
	var over atomic.Bool
	var total atomic.Int64
	time.AfterFunc(duration, func() { over.Store(true) })
	var tasks errgroup.Group
	for i, client := range clients {
		tasks.Go(func() (err error) {
			key, made := fmt.Sprint("key ", i%keys), int64(0)
			for ; err == nil && (made == 0 || !over.Load()); made++ {
				ctx, cancel := context.WithTimeout(context.Background(), testproc.Patience)
				err = r(ctx, client, key)
				cancel()
			}
			total.Add(made)
			return err
		})
	}
	if err := tasks.Wait(); err != nil {
		b.Fatal(err)
	}
	return total.Load()
}

func (c *Cluster) cpuTime(b *testing.B) time.Duration {
	used := testproc.CPUTime(b, os.Getpid())
	for _, server := range c.Servers {
		used += testproc.CPUTime(b, server.Pid())
	}
	return used
}
