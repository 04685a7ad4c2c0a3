package cluster_test

import (
	"errors"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
)

// An endpoint that its program aborts is no sign that the rank has failed.
func TestAnAbortedEndpointFailsNoJobAndShiftsNoBlame(t *testing.T) {
	for _, leave := range []string{"closes", "aborts"} {
		jobs, ctx := start(t, paths()[0], 3), patient(t)
		succeed(t, jobs[1:], func(j *cluster.Job) error {
			ep, err := j.Endpoint(ctx, 3-j.Rank())
			err = errors.Join(err, greet(ctx, j, 3-j.Rank(), false))
			if err != nil {
				return err
			}
			if j.Rank() == 2 {
				defer ep.Abort()
				_, err = ep.Recv(ctx, 2, weft.Buffer{})
				return err
			}
			_ = ep.Send(ctx, 2, weft.Buffer{})
			_, err = ep.Recv(ctx, 3, weft.Buffer{})
			if errors.Is(err, weft.ErrPeerLost) {
				return nil
			}
			return errors.Join(err, errors.New("the endpoint was not lost"))
		})
		if leave == "closes" {
			succeed(t, jobs, func(j *cluster.Job) error { return errors.Join(j.Barrier(ctx), j.Close()) })
			continue
		}
		jobs[1].Abort()
		blames(t, each(without(jobs, 1), func(j *cluster.Job) error { return j.Barrier(ctx) }), "was lost", 1)
	}
}

// No rank can allocate a negative size, and each aborts as soon as it knows.
func TestRanksThatAbortOnAFailedAllocationDoNotHideItsCause(t *testing.T) {
	all := make([]int, 16)
	for rank := range all {
		all[rank] = rank
	}
	for range repeats(5) {
		errs := each(start(t, "tcp", len(all)), func(j *cluster.Job) error {
			defer j.Abort()
			_, err := j.Allocate(patient(t), -1)
			return err
		})
		blames(t, errs, "could not allocate", all...)
	}
}
