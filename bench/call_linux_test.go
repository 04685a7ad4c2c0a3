package bench

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// The ids of the role "handlers".
const (
	orderedEcho = iota
	concurrentEcho
	orderedSlow
	concurrentSlow
)

// serveHandlers has an echo of each kind of handler, and one of each kind that takes a millisecond.
func serveHandlers([]string) error {
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return err
	}
	for id, work := range map[int]time.Duration{orderedEcho: 0, orderedSlow: time.Millisecond} {
		err = errors.Join(err,
			node.Handle(id, func(ctx context.Context, m weft.Message) {
				time.Sleep(work)
				_ = m.Reply(ctx, weft.Bytes(m.Payload())) // The caller counts the failures.
			}),
			node.Serve(id+1, 1, func(ctx context.Context, in *weft.Incoming) error {
				time.Sleep(work)
				payload, err := in.Payload(ctx)
				return errors.Join(err, in.Reply(ctx, weft.Bytes(payload)))
			}))
	}
	if err != nil {
		return err
	}
	l, err := node.Listen("127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	testproc.AwaitCue()
	return nil
}

// dialHandlers starts the role "handlers", and returns that many endpoints to it.
func dialHandlers(b *testing.B, node *weft.Node, count int) (eps []*weft.Endpoint) {
	address := testproc.Start(b, testproc.Spec{Role: "handlers"}).Line()
	for range count {
		ep, err := node.Dial(b.Context(), address)
		ok(b, err)
		eps = append(eps, ep)
	}
	return eps
}

// BenchmarkCall is the round trip of one caller's call of 8 bytes.
func BenchmarkCall(b *testing.B) {
	for id, kind := range []string{"Handle", "Serve"} {
		for _, timed := range []bool{false, true} {
			b.Run(fmt.Sprintf("%s/deadline=%v", kind, timed), func(b *testing.B) {
				onPaths(b, func(b *testing.B, node *weft.Node) {
					ctx, cancel := context.WithTimeout(b.Context(), time.Hour)
					defer cancel()
					if !timed {
						ctx = b.Context()
					}
					ep, buf := dialHandlers(b, node, 1)[0], weft.Bytes(make([]byte, 8))
					for b.Loop() {
						if _, err := ep.Call(ctx, orderedEcho+id, nil, buf, buf); err != nil {
							b.Fatal(err)
						}
					}
				})
			})
		}
	}
}

// BenchmarkOverload has 64 callers with a deadline of 50 ms share a handler that takes a millisecond. It reports
// their successes as a share of what 8 callers get, who all succeed.
func BenchmarkOverload(b *testing.B) {
	for id, kind := range []string{"Handle", "Serve"} {
		for _, endpoints := range []int{1, 64} {
			b.Run(fmt.Sprintf("%s/endpoints=%d", kind, endpoints), func(b *testing.B) {
				onPaths(b, func(b *testing.B, node *weft.Node) {
					eps := dialHandlers(b, node, endpoints)
					var shares []float64
					for b.Loop() {
						shares = append(shares, successes(eps, orderedSlow+id, 64)/successes(eps, orderedSlow+id, 8))
					}
					b.ReportMetric(quantile(shares, 0.5), "of-capacity")
					b.ReportMetric(0, "ns/op")
				})
			})
		}
	}
}

// successes counts the calls that succeed in the second half of a second.
func successes(eps []*weft.Endpoint, id, callers int) float64 {
	var count atomic.Int64
	var all sync.WaitGroup
	began := time.Now()
	for i := range callers {
		all.Go(func() {
			for time.Since(began) < time.Second {
				ctx, cancel := context.WithTimeout(context.Background(), 50*time.Millisecond)
				_, err := eps[i%len(eps)].Call(ctx, id, nil, weft.Buffer{}, weft.Buffer{})
				cancel()
				if at := time.Since(began); err == nil && at >= time.Second/2 && at < time.Second {
					count.Add(1)
				}
			}
		})
	}
	all.Wait()
	return float64(count.Load())
}
