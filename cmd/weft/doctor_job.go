package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/term"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/cmd/weft/internal/doctor"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/diag/eventlog"
)

// This file decides whether the doctor is a rank of a job, and joins that job.

func hasVariable(name string) bool { return os.Getenv(name) != "" }

// launched reports whether something has started this process as a rank. A batch job's shell may export the job's
// size and address, and even RANK, so those do not count. A shell that a launcher has started, as with srun --pty,
// passes on all of a rank's variables, but it has a terminal for its input.
func launched() bool {
	if hasVariable("WEFT_RANK") {
		return true
	}
	signs := []string{"PMIX_NAMESPACE", "PMI_FD", "PMI_PORT", "TORCHELASTIC_RUN_ID"}
	if hasVariable("WEFT_RENDEZVOUS") {
		signs = append(signs, "JOB_COMPLETION_INDEX")
	}
	return slices.ContainsFunc(signs, hasVariable) && !term.IsTerminal(int(os.Stdin.Fd()))
}

// announcedRank returns the rank that the environment gives this process, or "". It serves where joining has failed.
func announcedRank() string {
	names := []string{"WEFT_RANK", "RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID", "JOB_COMPLETION_INDEX"}
	if i := slices.IndexFunc(names, hasVariable); i >= 0 {
		return os.Getenv(names[i])
	}
	return ""
}

// aloneInJob returns a note if the environment shows a job of several ranks, of which the doctor checks only one.
func aloneInJob() []doctor.Finding {
	for _, name := range []string{"WEFT_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"} {
		if hasVariable(name) && os.Getenv(name) != "1" {
			return []doctor.Finding{joinFinding(doctor.Note, name+" shows a job of several ranks, and only this host is checked",
				"For one report of all, start weft doctor as every rank: with mpiexec, srun --mpi=pmix or torchrun, "+
					"or elsewhere with --job.")}
		}
	}
	return nil
}

func joinFinding(status doctor.Status, seen, cure string) doctor.Finding {
	return doctor.Finding{Group: "job", Check: "join", Status: status, Seen: results.Printable(seen), Cure: cure}
}

// runInJob is the part of one rank.
func (d *doctorRun) runInJob(ctx context.Context) error {
	// The ranks talk over TCP, so that the report does not depend on the devices that it is about.
	cfg := cluster.Config{Node: weft.Config{Transports: []string{"tcp"}, CloseTimeout: 2 * time.Second}, Partial: true}
	cfg.Node.Logger = eventlog.Demote(nil, eventlog.All) // The report names each rank that is lost.
	if !hasVariable("WEFT_JOIN_TIMEOUT") {
		cfg.Timeout = d.Timeout
	}
	job, err := cluster.Join(ctx, cfg)
	switch {
	case err != nil:
		return d.runUnjoined(ctx, err)
	case job.Size() == 1:
		_ = job.Close() // It has no peer, so nothing can be lost.
		return d.runAlone(ctx, nil)
	case job.Rank() == 0:
		return d.runRankZero(ctx, job)
	}
	err = doctor.Serve(ctx, job, d.Options)
	if err == nil {
		_ = job.Close() // Rank 0 has answered every record.
		return nil
	}
	job.Abort()
	err = fmt.Errorf("rank %d: %w", job.Rank(), err)
	switch {
	case ctx.Err() != nil:
		return perf.ErrInterrupted
	case errors.Is(err, doctor.ErrLostContact):
		return exitError{0, err} // A launcher would kill rank 0 after a failure.
	}
	return failed(err)
}

func (d *doctorRun) runRankZero(ctx context.Context, job *cluster.Job) error {
	r := d.newReport(ctx)
	r.Launcher, r.Ranks = job.Launcher(), doctor.Gather(ctx, job, d.Options)
	r.Findings = doctor.Judge(r.Ranks)
	if !d.json {
		d.view.begin(r)
		d.view.job(r)
	}
	err := d.finish(ctx, r)
	if slices.ContainsFunc(r.Ranks, func(r doctor.Rank) bool { return r.Status == doctor.Silent }) {
		job.Abort() // Close would wait for that rank once more.
	} else {
		_ = job.Close() // Whatever it could not deliver was for ranks that are dead.
	}
	return err
}

// runUnjoined is the part of a rank that could not join its job. It checks its own host, since the cause may be
// there, unless other ranks are to blame and rank 0 can say so.
func (d *doctorRun) runUnjoined(ctx context.Context, err error) error {
	if ctx.Err() != nil {
		return perf.ErrInterrupted
	}
	f := joinFinding(doctor.Failure, strings.ReplaceAll(err.Error(), "weft: ", "")+"; so only this host is checked",
		"Start weft doctor as every rank. If some are only late, set a longer WEFT_JOIN_TIMEOUT. "+
			"To check one host from within a job, give --alone.")
	blame, othersMissing := errors.AsType[*cluster.RankError](err)
	switch rank := announcedRank(); {
	case othersMissing && !slices.Contains(blame.Ranks, 0) && rank != "0" && rank != "":
		return nil // Rank 0 reports, and a launcher would kill it after a failure.
	case othersMissing:
		f.Ranks = blame.Ranks
	case !d.inJob && !errors.Is(err, context.DeadlineExceeded):
		// The launcher's variables may be meant for a program that has started this one.
		f.Status = doctor.Warning
	}
	return d.runAlone(ctx, []doctor.Finding{f})
}
