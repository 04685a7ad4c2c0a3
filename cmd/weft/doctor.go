package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/weftcomm/weft/cmd/weft/internal/doctor"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/cmd/weft/internal/spawn"
	"github.com/weftcomm/weft/internal/config/hostname"
)

// doctorReport is what --json prints. A field keeps its name and meaning while Version does.
type doctorReport struct {
	Version     int              `json:"version"`
	Weft        string           `json:"weft"`
	Time        time.Time        `json:"time"`
	Machine     results.Machine  `json:"machine"`
	Peer        string           `json:"peer"`
	Healthy     bool             `json:"healthy"`
	Interrupted bool             `json:"interrupted"`
	Findings    []doctor.Finding `json:"findings"`

	// These are set in the report of a job.
	Launcher string        `json:"launcher,omitempty"`
	Ranks    []doctor.Rank `json:"ranks,omitempty"`
}

func (r *doctorReport) count(s doctor.Status) (n int) {
	for _, f := range r.Findings {
		if f.Status == s {
			n++
		}
	}
	return n
}

// differences returns the number of properties in which a job's hosts differ.
func (r *doctorReport) differences() (n int) {
	for _, f := range r.Findings {
		if f.Group == doctor.Differences && f.Status == doctor.Warning {
			n++
		}
	}
	return n
}

// exitUnlike is weft doctor's status if no check fails, but the hosts of a job differ.
const exitUnlike = 3

// doctorRun is one run of weft doctor.
type doctorRun struct {
	doctor.Options
	json, inJob, alone bool
	view               *doctorView
}

func doctorCommand() *cobra.Command {
	d := &doctorRun{Options: doctor.Options{Version: version()}}
	d.Spawn = d.spawnServer
	cmd := &cobra.Command{
		Use:   "doctor [HOST[:PORT]]",
		Short: "Find what is wrong with this host, a job's hosts or the path to a peer, and say the cure",
		Long: "Check the settings, limits, RDMA devices and GPUs of this host. Then verify transfers, and that\n" +
			"data comes before its flag, on each path: to a second process here, or to a weft perf server.\n" +
			"Under a launcher, check every host, and name those that differ from the rest. Rank 0 reports.\n\n" +
			"Run it as the job runs: as its user, in its container, with its variables. It changes nothing.\n" +
			"The exit status is 1 if a check fails or a rank is dead, 3 if a job's hosts differ, and 0 if\n" +
			"there are only other warnings and notes.",
		Example: `  weft doctor                    this host
  weft perf                      on one host, and then
  weft doctor HOST               on another
  srun --mpi=pmix weft doctor    every host of a job
  weft doctor --json             for a program to read`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		PersistentPreRun:  func(*cobra.Command, []string) {}, // The doctor reports mistyped variables as findings.
		RunE: func(cmd *cobra.Command, args []string) error {
			d.view = &doctorView{out: cmd.OutOrStdout()}
			return d.run(cmd.Context(), args)
		},
	}
	set := cmd.Flags()
	set.BoolVar(&d.json, "json", false, "print one JSON object")
	set.DurationVar(&d.Timeout, "timeout", 15*time.Second, "how long each step may take, and a rank may be late or silent")
	set.BoolVar(&d.inJob, "job", false, "join the job that the environment describes, though no launcher is seen")
	set.BoolVar(&d.alone, "alone", false, "check only this host, even under a launcher")
	cmd.MarkFlagsMutuallyExclusive("job", "alone")
	return cmd
}

func (d *doctorRun) run(ctx context.Context, args []string) (err error) {
	if err := doctor.CheckTimeout(d.Timeout); err != nil {
		return err
	}
	switch {
	case len(args) == 1 && d.inJob:
		return errors.New("--job checks each host against itself, and takes no address")
	case len(args) == 1:
		d.Address, err = peerAddress(args[0])
		if err != nil {
			return err
		}
		return d.runAlone(ctx, nil)
	case d.alone:
		return d.runAlone(ctx, nil)
	case d.inJob || launched():
		return d.runInJob(ctx)
	}
	return d.runAlone(ctx, aloneInJob())
}

func (d *doctorRun) spawnServer() (address string, stop func(), err error) {
	return spawn.Server(d.Timeout, "perf", "--spawned")
}

// peerAddress checks the doctor's address, and adds weft perf's port if it has none.
func peerAddress(text string) (string, error) {
	address := (&perfFlags{port: perfPort}).address(text)
	host, port, _ := net.SplitHostPort(address)
	if n, err := strconv.ParseUint(port, 10, 16); err != nil || n == 0 || !hostname.Valid(host) {
		return "", fmt.Errorf("%q is not HOST or HOST:PORT, with a port from 1 to 65535", text)
	}
	return address, nil
}

func (d *doctorRun) newReport(ctx context.Context) *doctorReport {
	return &doctorReport{
		Version: 1, Weft: d.Version, Time: time.Now().UTC().Truncate(time.Second), Peer: d.Address,
		Machine: doctor.Machine(ctx, d.Timeout), Findings: []doctor.Finding{},
	}
}

// runAlone checks this host. The report begins with the findings that are given.
func (d *doctorRun) runAlone(ctx context.Context, first []doctor.Finding) error {
	r := d.newReport(ctx)
	if !d.json {
		d.view.begin(r)
	}
	add := func(f doctor.Finding) {
		r.Findings = append(r.Findings, f)
		if !d.json {
			d.view.finding(f)
		}
	}
	for _, f := range first {
		add(f)
	}
	doctor.Run(ctx, d.Options, add)
	return d.finish(ctx, r)
}

// finish prints the verdict or the JSON object, and returns the exit status.
func (d *doctorRun) finish(ctx context.Context, r *doctorReport) (err error) {
	r.Interrupted = ctx.Err() != nil
	r.Healthy = r.count(doctor.Failure) == 0 && r.differences() == 0 && !r.Interrupted
	if d.json {
		encoder := json.NewEncoder(d.view.out)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		err = encoder.Encode(r)
	} else {
		err = d.view.end(r)
	}
	switch {
	case err != nil:
		return failed(fmt.Errorf("writing the report: %w", err))
	case r.Interrupted:
		return exitError{status: exitInterrupted}
	case r.count(doctor.Failure) > 0:
		return exitError{status: exitFailed}
	case !r.Healthy:
		return exitError{status: exitUnlike}
	}
	return nil
}
