package mesh

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft"
)

// unreachable is a job whose ranks have joined, and then cannot be connected to.
type unreachable struct{ model }

func (*unreachable) Endpoint(ctx context.Context, _ int) (*weft.Endpoint, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestRanksThatCannotBeReachedAreDroppedAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		job := &unreachable{model{size: 64, perHost: 8}}
		plan := Plan{
			LatencySize: 8, BandwidthSize: 8, SendMemory: "host", RecvMemory: "host",
			Duration: time.Millisecond, Timeout: 10 * time.Second,
		}
		c := &controller{worker: &worker{job: job}, report: newReport(job, Settings{Plan: plan}), plan: plan}
		began := time.Now()
		c.prepare(t.Context())
		if took := time.Since(began); took > plan.replyTimeout(prepare)+stopTimeout || len(c.report.living()) != 1 {
			t.Errorf("after %v, these are alive: %v", took, c.report.living())
		}
	})
}
