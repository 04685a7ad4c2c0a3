package cluster_test

import (
	"context"
	"errors"
	"os"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
)

func TestDeadlineIsATimeoutAndKeepsItsCause(t *testing.T) {
	jobs, cause := start(t, paths()[0], 2), errors.New("the step is late")
	regions := make([]*cluster.Symmetric, len(jobs))
	succeed(t, jobs, func(j *cluster.Job) (err error) {
		regions[j.Rank()], err = j.Allocate(patient(t), 8)
		return err
	})
	for _, region := range regions {
		defer region.Close()
	}
	for _, c := range []struct {
		name string
		wait func(context.Context) error
	}{
		{"Join", func(ctx context.Context) error {
			_, err := cluster.Join(ctx, cluster.Config{Rendezvous: vacant(t), Rank: 1, Size: 2})
			return err
		}},
		{"WaitUntil", func(ctx context.Context) error {
			_, err := regions[0].WaitUntil(ctx, 0, weft.Condition{Is: weft.NotEqual})
			return err
		}},
		{"Barrier", jobs[0].Barrier},
	} {
		ctx, cancel := context.WithTimeoutCause(t.Context(), 20*time.Millisecond, cause)
		err := c.wait(ctx)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) || !errors.Is(err, cause) || !os.IsTimeout(err) {
			t.Errorf("%s gave %q", c.name, err)
		}
	}
}
