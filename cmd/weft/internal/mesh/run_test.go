package mesh

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/wefttest"
)

// inMemory is a rank of a job on the network of wefttest. Each rank has a host of its own.
type inMemory struct {
	rank      int
	endpoints []*weft.Endpoint
}

func (j *inMemory) Rank() int            { return j.rank }
func (j *inMemory) Size() int            { return len(j.endpoints) }
func (j *inMemory) Host(rank int) string { return fmt.Sprint("h", rank) }

func (j *inMemory) Endpoint(_ context.Context, rank int) (*weft.Endpoint, error) {
	return j.endpoints[rank], nil
}

// runInMemory runs a whole mesh of four ranks in virtual time, so its figures are the same on any machine. The window
// of a stream limits its bandwidth, and so the slow rank, whose packets take twice as long, has half of it.
func runInMemory(t *testing.T, pattern Pattern, slow int) *Report {
	const size, delay = 4, time.Millisecond
	network, jobs := wefttest.NewNetwork(t), make([]*inMemory, size)
	network.SetDelay(delay)
	var nodes []*weft.Node
	for rank := range jobs {
		jobs[rank], nodes = &inMemory{rank, make([]*weft.Endpoint, size)}, append(nodes, network.Open(weft.Config{}))
		for peer := range rank {
			jobs[rank].endpoints[peer], jobs[peer].endpoints[rank] = network.Connect(nodes[rank], nodes[peer])
			if rank == slow || peer == slow {
				network.SetDelayFrom(nodes[rank], nodes[peer], 2*delay)
				network.SetDelayFrom(nodes[peer], nodes[rank], 2*delay)
			}
		}
	}
	var others sync.WaitGroup
	defer others.Wait()
	for _, job := range jobs[1:] {
		others.Go(func() {
			if err := Serve(t.Context(), job, time.Minute); err != nil {
				t.Errorf("rank %d: %v", job.rank, err)
			}
		})
	}
	defer StopRanks(jobs[0])
	plan := Plan{
		LatencySize: 8, BandwidthSize: 66 << 10, SendMemory: "host", RecvMemory: "host",
		Duration: 50 * delay, Timeout: time.Minute, Senders: size,
	}
	return must(Run(t.Context(), jobs[0], Settings{
		Plan: plan, Pattern: pattern, By: ByRank, Unit: quantity.Mebibytes,
		SlowFactor: DefaultSlowFactor, NetworkFactor: DefaultNetworkFactor,
	}, func(string) {}))
}

func TestAWholeRunNamesANodeAtHalfSpeed(t *testing.T) {
	for _, pattern := range []Pattern{OneWay, BothWays} {
		synctest.Test(t, func(t *testing.T) {
			r := runInMemory(t, pattern, 2)
			if brief(r) != "slow_rank [2] both bandwidth" || r.Findings[0].Hosts[0] != "h2" || r.Findings[0].Factor > 2.2 {
				t.Errorf("%s: %s", pattern, r.Summary())
			}
		})
	}
}

func TestAWholeRunWithIncastsIsHealthy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := runInMemory(t, Incast, -1)
		if !r.Healthy || len(r.Incasts) != 4 || r.Incasts[0].Senders != 3 {
			t.Errorf("the incasts are %+v, with: %s", r.Incasts, r.Summary())
		}
	})
}
