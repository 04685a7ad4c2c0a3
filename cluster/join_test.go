package cluster_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
)

func TestAProcessThatNothingLaunchedIsAJobOfOne(t *testing.T) {
	j, err := cluster.Join(patient(t), cluster.Config{})
	if err != nil {
		t.Fatal(err)
	}
	if j.Rank() != 0 || j.Size() != 1 || j.Launcher() != "none" || j.Host(0) == "" || j.Host(1) != "" {
		t.Errorf("it is rank %d of %d under %q, on %q", j.Rank(), j.Size(), j.Launcher(), j.Host(0))
	}
	if j.LocalRank() != 0 || j.LocalSize() != 1 {
		t.Errorf("it is %d of %d on its host", j.LocalRank(), j.LocalSize())
	}
	if err := errors.Join(j.Barrier(patient(t)), j.Close()); err != nil {
		t.Error(err)
	}
	if err := j.Close(); !errors.Is(err, net.ErrClosed) {
		t.Errorf("a second Close gave %v", err)
	}
}

func TestRanksThatNeverArriveAreNamed(t *testing.T) {
	t.Parallel()
	_, errs := gather(t, cluster.Config{Timeout: 2 * time.Second}, 8, 0, 1, 6)
	blames(t, errs, "ranks 2-5, 7 have not arrived, of 8", 2, 3, 4, 5, 7)
	if !errors.Is(errs[0], context.DeadlineExceeded) || !strings.Contains(errs[0].Error(), "WEFT_JOIN_TIMEOUT") {
		t.Errorf("%v does not tell of the timeout", errs[0])
	}
}

// vacant returns a loopback address at which nothing listens. A connection holds its port meanwhile.
func vacant(t *testing.T) string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = l.Close() })
	c, err := net.Dial("tcp", l.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	return c.LocalAddr().String()
}

func TestRankZeroIsNamedIfItNeverArrives(t *testing.T) {
	cfg := cluster.Config{Rendezvous: vacant(t), Rank: 1, Size: 2, Timeout: 200 * time.Millisecond}
	_, err := cluster.Join(patient(t), cfg)
	blames(t, []error{err}, "rank 0 has not arrived at 127.0.0.1:", 0)
}

func TestAPartialJobHasItsEndpoints(t *testing.T) {
	t.Parallel()
	jobs, errs := gather(t, cluster.Config{Timeout: 2 * time.Second, Partial: true}, 4, 0, 1, 3)
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
	if last := jobs[2]; last.LocalRank() != 2 || last.LocalSize() != 3 {
		t.Errorf("rank 3 is %d of %d on its host", last.LocalRank(), last.LocalSize())
	}
	ctx := patient(t)
	succeed(t, jobs[1:], func(j *cluster.Job) error { return greet(ctx, j, 4-j.Rank(), false) })
	blames(t, each(jobs, func(j *cluster.Job) error { return j.Barrier(ctx) }), "the job began without rank 2", 2)
	_, err := jobs[1].Endpoint(ctx, 2)
	blames(t, []error{err}, "the job began without it", 2)
	if !errors.Is(err, weft.ErrPeerLost) || jobs[1].Host(2) != "" {
		t.Errorf("the absent rank has host %q and gives %v", jobs[1].Host(2), err)
	}
}

// Each process that does not belong is told why it is refused, and the job then forms without it.
func TestAProcessThatDoesNotBelongIsRefused(t *testing.T) {
	t.Parallel()
	ctx, at, zero := patient(t), make(chan string, 1), make(chan *cluster.Job, 1)
	cfg := cluster.Config{Node: weft.Config{Secret: testSecret}, Rendezvous: "127.0.0.1:0", Size: 2}
	cfg.Listening = func(a net.Addr) { at <- a.String() }
	go func(cfg cluster.Config) {
		j, err := cluster.Join(ctx, cfg)
		zero <- j
		if err != nil {
			t.Error(err)
			close(at)
		}
	}(cfg)
	cfg.Rendezvous, cfg.Rank = <-at, 1

	wrong := cfg
	wrong.Node.Secret = "not " + testSecret
	if _, err := cluster.Join(ctx, wrong); !errors.Is(err, weft.ErrCredentials) {
		t.Errorf("a wrong secret gave %v", err)
	}
	wrong = cfg
	wrong.Size = 3
	_, err := cluster.Join(ctx, wrong)
	blames(t, []error{err}, "this process is rank 1 of 3, but rank 0's job has 2", 1)

	one, err := cluster.Join(ctx, cfg)
	if err != nil {
		t.Fatal(err)
	}
	_, err = cluster.Join(ctx, cfg)
	blames(t, []error{err}, "another process has joined as rank 1", 1)
	succeed(t, []*cluster.Job{<-zero, one}, func(j *cluster.Job) error { return errors.Join(j.Barrier(ctx), j.Close()) })
}

func TestABadConfigIsNamed(t *testing.T) {
	for want, cfg := range map[string]cluster.Config{
		"needs a Rendezvous":            {Size: 2},
		"Rank 2 and Size 2":             {Rendezvous: "127.0.0.1:1", Rank: 2, Size: 2},
		"missing port":                  {Rendezvous: "127.0.0.1", Size: 2},
		"neither a name nor an address": {Rendezvous: "a b:1", Size: 2},
		"nor a service's name":          {Rendezvous: "127.0.0.1:65536", Size: 2},
		"may be 0 only at rank 0":       {Rendezvous: "127.0.0.1:0", Size: 2},
		"that a job can have is 16384":  {Rendezvous: "127.0.0.1:1", Size: 16385},
		"Config.Timeout is -1s":         {Timeout: -time.Second},
		`is "nosuch0", where this host`: {Interface: "nosuch0"},
		"set a secret":                  {Rendezvous: "rank0.invalid:0", Size: 1},
	} {
		if _, err := cluster.Join(patient(t), cfg); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	t.Setenv("WEFT_JOIN_TIMEOUT", "5")
	_, err := cluster.Join(patient(t), cluster.Config{})
	if err == nil || !strings.Contains(err.Error(), "WEFT_JOIN_TIMEOUT: time: missing unit") {
		t.Errorf("a timeout with no unit gave %v", err)
	}
}

// Rank 1 comes for the second job while rank 0 is still in the first.
func TestJobsCanFollowEachOtherAtOneAddress(t *testing.T) {
	ctx, at, second := patient(t), make(chan string, 2), make(chan error)
	cfg := cluster.Config{Rendezvous: "127.0.0.1:0", Size: 2, Listening: func(a net.Addr) { at <- a.String() }}
	run := func(cfg cluster.Config, linger time.Duration) error {
		j, err := cluster.Join(ctx, cfg)
		if err != nil {
			return err
		}
		err = j.Barrier(ctx)
		time.Sleep(linger)
		return errors.Join(err, j.Close())
	}
	address := make(chan string, 1)
	go func(cfg cluster.Config) {
		cfg.Rendezvous, cfg.Rank = <-at, 1
		address <- cfg.Rendezvous
		second <- errors.Join(run(cfg, 0), run(cfg, 0))
	}(cfg)
	err := run(cfg, 300*time.Millisecond)
	cfg.Rendezvous = <-address
	if err := errors.Join(err, run(cfg, 0), <-second); err != nil {
		t.Error(err)
	}
}
