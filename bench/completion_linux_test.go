package bench

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/weftcomm/weft"
)

// BenchmarkCompletions gives the cost of one completion among many pending receives. A node sends itself
// a message for each of them in turn, finds the one that has completed, and starts that again.
func BenchmarkCompletions(b *testing.B) {
	for _, pending := range []int{100, 1000, 10_000} {
		for _, way := range []string{"WaitAny", "Wait", "Poll", "Chan"} {
			b.Run(fmt.Sprintf("%d/%s", pending, way), func(b *testing.B) {
				node, err := weft.Open(weft.Config{Transports: []string{"shm"}})
				ok(b, err)
				defer node.Close()
				ends := loop(b, node)
				set := newPendingSet(b, node, ends[1], pending, way)
				b.ReportAllocs()
				for i := 0; b.Loop(); i++ {
					ok(b, ends[0].Send(b.Context(), weft.Tag(i%pending), weft.Buffer{}))
					set.start(set.next(b.Context()))
				}
			})
		}
	}
}

// BenchmarkCompletionLatency gives the round trip to another process whose reply comes through a queue.
// Every 64 round trips are followed by 16 of blocking calls, after which a node expects the program to poll.
func BenchmarkCompletionLatency(b *testing.B) {
	onPaths(b, func(b *testing.B, node *weft.Node) {
		ep := connect(b, node, 1)[0]
		for _, way := range []string{"Wait", "Chan"} {
			b.Run(way, func(b *testing.B) {
				set := newPendingSet(b, node, ep, 0, way)
				set.requests = []*weft.Request{{}}
				var times []float64
				for i := 0; b.Loop(); i++ {
					if i%80 >= 64 {
						roundTrip(b.Context(), b, ep, nil)
						continue
					}
					began := time.Now()
					set.start(0)
					ok(b, ep.Send(b.Context(), 0, weft.Buffer{}))
					set.next(b.Context())
					times = append(times, float64(time.Since(began))/float64(time.Microsecond))
				}
				b.ReportMetric(quantile(times, 0.5), "p50-us")
				b.ReportMetric(quantile(times, 0.99), "p99-us")
			})
		}
	})
}

// pendingSet is receives whose tags are their indexes, and a way to find the one that completes.
type pendingSet struct {
	b        *testing.B
	ep       *weft.Endpoint
	way      string
	requests []*weft.Request
	queue    *weft.CompletionQueue[int]
}

func newPendingSet(b *testing.B, node *weft.Node, ep *weft.Endpoint, pending int, way string) *pendingSet {
	queue, err := weft.NewCompletionQueue[int](node, pending+1)
	ok(b, err)
	b.Cleanup(queue.Close)
	s := &pendingSet{b: b, ep: ep, way: way, queue: queue}
	for i := range pending {
		s.requests = append(s.requests, new(weft.Request))
		s.start(i)
	}
	return s
}

func (s *pendingSet) start(i int) {
	ok(s.b, s.ep.StartRecv(s.requests[i], weft.Match{Tag: weft.Tag(i)}, weft.Buffer{}))
	if s.way != "WaitAny" {
		ok(s.b, s.queue.Add(s.requests[i], i))
	}
}

// next returns the index of the next receive to complete.
func (s *pendingSet) next(ctx context.Context) int {
	switch s.way {
	case "WaitAny":
		i, err := weft.WaitAny(ctx, s.requests...)
		ok(s.b, err)
		return i
	case "Wait":
		c, err := s.queue.Wait(ctx)
		ok(s.b, err)
		return c.Value
	case "Poll":
		for {
			if c, found := s.queue.Poll(); found {
				return c.Value
			}
		}
	}
	return (<-s.queue.Chan()).Value
}
