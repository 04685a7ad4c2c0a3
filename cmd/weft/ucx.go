package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/weftcomm/weft/cmd/weft/internal/perf/ucxenv"
)

// The exit statuses of ucx_perftest.
const (
	ucxUsage  = 129
	ucxFailed = 255
)

func ucxCommand() *cobra.Command {
	return (&perfFlags{ucx: true}).command(&cobra.Command{
		Use:   "ucx_perftest [SERVER]",
		Short: "Be weft perf, with ucx_perftest's output and exit statuses",
		Long: "Run weft perf with ucx_perftest's output and exit statuses. A link to this\n" +
			"program that is named ucx_perftest does the same. Both sides must be Weft.\n" +
			"UCX_TLS, UCX_NET_DEVICES and UCX's other variables that choose a path apply.",
		Example: `  ucx_perftest -c 0                                the server, on one host
  ucx_perftest HOST -t tag_lat -c 0                the client, on another
  ucx_perftest -l -t tag_bw -s 1k:16 -D iov,iov    both in one process, with 16 pieces
  ucx_perftest HOST -b tests -b sizes -f -v        each test at each size, as CSV`,
		Annotations: map[string]string{linkable: "yes"},
	})
}

// applyUCXVariables sets the WEFT_ variables and the limits that the UCX_ variables stand for, under the name
// ucx_perftest. The server of --spawn inherits the variables.
func (f *perfFlags) applyUCXVariables() error {
	if !f.ucx || !ucxenv.AnySet(os.Environ()) {
		return nil
	}
	host, err := ucxenv.ReadHost()
	if err != nil {
		return err
	}
	f.fromUCX, err = ucxenv.Translate(os.Environ(), host, f.loopback)
	if !f.quiet {
		for _, note := range f.fromUCX.Notes {
			fmt.Fprintln(os.Stderr, note)
		}
	}
	for name, value := range f.fromUCX.Variables {
		err = errors.Join(err, os.Setenv(name, value))
	}
	return err
}

// explainUCXVariables says where the WEFT_ variables came from, which the library's error for a missing path names.
func (f *perfFlags) explainUCXVariables(err error) error {
	if !errors.Is(err, errors.ErrUnsupported) || len(f.fromUCX.Variables) == 0 {
		return err
	}
	return fmt.Errorf("%w; here the UCX_ variables stand for %s", err, f.fromUCX)
}
