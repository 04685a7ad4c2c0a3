package main

import "github.com/spf13/cobra"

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
			"program that is named ucx_perftest does the same. Both sides must be Weft.",
		Example: `  ucx_perftest -c 0                                the server, on one host
  ucx_perftest HOST -t tag_lat -c 0                the client, on another
  ucx_perftest -l -t tag_bw -s 1k:16 -D iov,iov    both in one process, with 16 pieces
  ucx_perftest HOST -b tests -b sizes -f -v        each test at each size, as CSV`,
		Annotations: map[string]string{linkable: "yes"},
	})
}
