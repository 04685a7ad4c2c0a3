// Package pair runs an example as a job of two ranks, under a launcher or without one.
package pair

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"

	"github.com/weftcomm/weft/cluster"
)

// Run joins the job, calls body, and leaves. A process that nothing launched starts the other rank itself.
func Run(ctx context.Context, body func(context.Context, *cluster.Job) error) error {
	job, err := cluster.Join(ctx, cluster.Config{})
	if err != nil {
		return err
	}
	if job.Launcher() != "none" {
		return runRank(ctx, job, body)
	}
	job.Abort()
	return runWithChild(ctx, body)
}

func runRank(ctx context.Context, job *cluster.Job, body func(context.Context, *cluster.Job) error) error {
	defer job.Abort()
	if job.Size() != 2 {
		return fmt.Errorf("this example needs 2 ranks, and the launcher has started %d", job.Size())
	}
	if err := body(ctx, job); err != nil {
		return err
	}
	if err := job.Barrier(ctx); err != nil {
		return err
	}
	return job.Close()
}

// runWithChild is rank 0 of a job whose rank 1 is a copy of this process.
func runWithChild(ctx context.Context, body func(context.Context, *cluster.Job) error) error {
	joining, childEnded := context.WithCancel(ctx)
	defer childEnded()
	exited := make(chan error, 1)
	started := false
	startChild := func(rendezvous net.Addr) {
		child := exec.CommandContext(ctx, os.Args[0], os.Args[1:]...)
		child.Env = append(os.Environ(), "WEFT_RENDEZVOUS="+rendezvous.String(), "WEFT_SIZE=2", "WEFT_RANK=1")
		child.Stdout, child.Stderr = os.Stdout, os.Stderr
		started = true
		go func() {
			exited <- child.Run()
			childEnded()
		}()
	}
	job, err := cluster.Join(joining, cluster.Config{Rendezvous: "127.0.0.1:0", Size: 2, Listening: startChild})
	if err == nil {
		err = runRank(ctx, job, body)
	}
	if started {
		err = errors.Join(err, <-exited)
	}
	return err
}
