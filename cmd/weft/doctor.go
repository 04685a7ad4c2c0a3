package main

import (
	"encoding/json"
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
}

func (r *doctorReport) count(s doctor.Status) (n int) {
	for _, f := range r.Findings {
		if f.Status == s {
			n++
		}
	}
	return n
}

func doctorCommand() *cobra.Command {
	var asJSON bool
	options := doctor.Options{Spawn: spawnServer}
	cmd := &cobra.Command{
		Use:   "doctor [HOST[:PORT]]",
		Short: "Find what is wrong with this host, or between it and a peer, and say the cure",
		Long: "Check the settings, limits, RDMA devices and GPUs of this host. Then verify transfers, and that\n" +
			"data comes before its flag, on each path: to a second process here, or to a weft perf server.\n\n" +
			"Run it as the job runs: as its user, in its container, with its variables. It changes nothing.\n" +
			"The exit status is 1 if a check fails, and 0 if there are only warnings and notes.",
		Example: `  weft doctor           this host
  weft perf             on one host, and then
  weft doctor HOST      on another
  weft doctor --json    for a program to read`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: cobra.NoFileCompletions,
		PersistentPreRun:  func(*cobra.Command, []string) {}, // The doctor reports mistyped variables as findings.
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if options.Timeout < 100*time.Millisecond || options.Timeout > time.Hour {
				return fmt.Errorf("--timeout is %v, and must be from 100ms to 1h", options.Timeout)
			}
			if len(args) == 1 {
				options.Address, err = peerAddress(args[0])
				if err != nil {
					return err
				}
			}
			return runDoctor(cmd, options, asJSON)
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print one JSON object")
	cmd.Flags().DurationVar(&options.Timeout, "timeout", 15*time.Second, "how long each step may take")
	return cmd
}

func spawnServer() (address string, stop func(), err error) {
	return spawn.Server("perf", "--spawned")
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

func runDoctor(cmd *cobra.Command, options doctor.Options, asJSON bool) (err error) {
	r := &doctorReport{
		Version: 1, Weft: version(), Time: time.Now().UTC().Truncate(time.Second), Peer: options.Address,
		Machine: doctor.Machine(cmd.Context(), options.Timeout), Findings: []doctor.Finding{},
	}
	view := &doctorView{out: cmd.OutOrStdout()}
	if !asJSON {
		view.begin(r)
	}
	doctor.Run(cmd.Context(), options, func(f doctor.Finding) {
		r.Findings = append(r.Findings, f)
		if !asJSON {
			view.finding(f)
		}
	})
	r.Interrupted = cmd.Context().Err() != nil
	r.Healthy = r.count(doctor.Failure) == 0 && !r.Interrupted
	if asJSON {
		encoder := json.NewEncoder(view.out)
		encoder.SetIndent("", "  ")
		encoder.SetEscapeHTML(false)
		err = encoder.Encode(r)
	} else {
		err = view.end(r)
	}
	switch {
	case err != nil:
		return failed(fmt.Errorf("writing the report: %w", err))
	case r.Interrupted:
		return exitError{status: exitInterrupted}
	case !r.Healthy:
		return exitError{status: exitFailed}
	}
	return nil
}
