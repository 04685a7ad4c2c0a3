package main

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/internal/wire"
)

func infoCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "info",
		Short: "List the paths and kinds of memory that can be used here, and why the others cannot",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			transports, err := weft.Transports(weft.Config{})
			if err != nil {
				return failed(err)
			}
			var text strings.Builder
			text.WriteString("Paths, best first:\n")
			for _, t := range transports {
				state := "available"
				if t.Reason != "" {
					state = "not available: " + t.Reason
				}
				fmt.Fprintf(&text, "  %-6s %s\n", t.Name, state)
			}
			text.WriteString("Kinds of memory:\n")
			for _, m := range perf.Memories() {
				state := "available"
				if device, err := m.Probe(); err != nil {
					state = "not available: " + err.Error()
				} else if device != "" {
					state += " (" + device + ")"
				}
				fmt.Fprintf(&text, "  %-12s %s\n", m.Name, state)
			}
			_, err = fmt.Fprint(cmd.OutOrStdout(), text.String())
			return failed(err)
		},
	}
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Print the version",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, err := fmt.Fprint(cmd.OutOrStdout(), versionLine())
			return failed(err)
		},
	}
}

func versionLine() string {
	return fmt.Sprintf("weft %s (protocol %d, %s, %s/%s)\n",
		version(), wire.NewestVersion, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}

// release is set by the linker, in scripts/release.sh.
var release string

// version returns the release's version, or else the module's, which go build takes from the checkout.
func version() string {
	if release != "" {
		return release
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}
