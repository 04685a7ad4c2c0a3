package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/cmd/weft/internal/mesh"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/spawn"
)

var errNoJob = errors.New(`weft mesh needs a job of two ranks or more, and this process is alone. Start one:
  on this host       weft mesh --spawn 8
  under a launcher   mpirun -n 8 weft mesh, or srun --mpi=pmix weft mesh
  by hand            WEFT_RENDEZVOUS=HOST:PORT WEFT_SIZE=8 WEFT_RANK=0 WEFT_SECRET=... weft mesh,
                     and the same for each other rank; HOST is that of rank 0`)

func meshCommand() *cobra.Command {
	f := new(meshFlags)
	cmd := &cobra.Command{
		Use:   "mesh",
		Short: "Measure every pair of a job's ranks, and name what is slow or dead",
		Long: "Measure the latency and bandwidth of every ordered pair of a job's ranks, draw them as a heat\n" +
			"map, and name the links, ranks, hosts and ports that are slow, dead or on the wrong path.\n\n" +
			"Rank 0's flags govern, and it alone reports. It exits with 1 if something is dead or gave wrong\n" +
			"data, and with 3 for any other finding. The others exit with 0, so that a launcher lets it finish.",
		Example: `  weft mesh --spawn 8                            eight processes on this host
  mpirun -n 16 weft mesh --html mesh.html        under a launcher, with a report
  srun --mpi=pmix weft mesh -m cuda              between GPUs
  mpirun weft mesh --min-bandwidth 90Gbit/s      pass or fail
  mpirun weft mesh --by rail --gbits             each RDMA port by itself
  mpirun weft mesh --pattern incast              many senders into each rank
  weft mesh --spawn 4 --json                     for a program to read`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context()) },
	}
	f.declare(cmd.Flags())
	registerCompletions(cmd)
	cmd.PersistentPreRun = func(*cobra.Command, []string) {} // Only rank 0 warns of typos.
	return cmd
}

func (f *meshFlags) run(ctx context.Context) error {
	if err := f.resolve(); err != nil {
		return err
	}
	if f.spawned {
		var cancel context.CancelFunc
		ctx, cancel = spawn.UntilOrphaned(ctx)
		defer cancel()
	}
	job, children, err := f.join(ctx)
	if err == nil {
		defer func() {
			children.Stop()
			_ = job.Close() // Whatever it could not deliver was for ranks that are dead.
		}()
		if job.Rank() == 0 {
			return f.runRankZero(ctx, job)
		}
		err = mesh.Serve(ctx, job, f.Timeout+time.Minute)
	} else {
		warnOfTypos("weft")
		if ctx.Err() != nil {
			err = perf.ErrInterrupted
		}
	}
	switch {
	case f.spawned && ctx.Err() != nil:
		return nil
	case errors.Is(err, mesh.ErrLostContact):
		// The status is 0, since a launcher would kill rank 0 after a failure.
		return exitError{0, fmt.Errorf("rank %d: %w", job.Rank(), err)}
	case err != nil && job != nil:
		return failed(fmt.Errorf("rank %d: %w", job.Rank(), err))
	}
	return failed(err)
}

func (f *meshFlags) join(ctx context.Context) (*cluster.Job, mesh.Children, error) {
	cfg := cluster.Config{Node: mesh.NodeConfig(), Timeout: f.joinTimeout, Partial: true}
	if f.spawn > 0 {
		return mesh.Spawn(ctx, cfg, int(f.spawn), "mesh", "--spawned")
	}
	job, err := cluster.Join(ctx, cfg)
	return job, nil, err
}

// runRankZero is rank 0's part. It stops the other ranks only when the report has been written.
func (f *meshFlags) runRankZero(ctx context.Context, job *cluster.Job) error {
	defer mesh.StopRanks(job)
	if !f.quiet {
		warnOfTypos("weft")
	}
	if job.Size() == 1 {
		return errNoJob
	}
	// The files are checked only now, when it is known that this host is the one that writes them.
	if err := checkResultFiles(f.files(), map[string]string{}); err != nil {
		return err
	}
	catchSIGPIPE()
	view := newMeshView(f.quiet)
	report, err := mesh.Run(ctx, job, f.Settings, view.progress)
	view.clear()
	if err != nil {
		return failed(err)
	}
	report.Config.Version, report.Config.Command, report.Config.Launcher = version(), os.Args, job.Launcher()
	if f.spawn > 0 {
		report.Config.Launcher = "spawn"
	}
	switch err := f.print(report); {
	case err != nil:
		return failed(err)
	case report.Interrupted:
		return exitError{status: exitInterrupted}
	case report.Broken():
		return exitError{status: exitFailed}
	case !report.Healthy:
		return exitError{status: exitMissed}
	}
	return nil
}
