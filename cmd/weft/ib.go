package main

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/perftest"
)

// ibCommands returns the programs that stand in for perftest's.
func ibCommands() (all []*cobra.Command) {
	for _, p := range perftest.Programs() {
		all = append(all, ibCommand(p))
	}
	return all
}

func ibCommand(p perftest.Program) *cobra.Command {
	measure, sweep := "bandwidth", "-a --report_gbits"
	if p.Latency {
		measure, sweep = "latency", "-a"
	}
	if p.Verb == perftest.Atomic {
		sweep = "-A CMP_AND_SWAP"
	}
	f := &ibFlags{Settings: perftest.Defaults(p)}
	f.cmd = &cobra.Command{
		Use:   p.Name() + " [SERVER]",
		Short: fmt.Sprintf("Measure the %s of RDMA %ss, as perftest does", measure, p.Verb),
		Long: fmt.Sprintf("Measure the %s of RDMA %ss, with perftest's flags, output and protocol.\n\n", measure, p.Verb) +
			"With no address it is the server, and serves one client: anyone who can reach\n" +
			"its port, unless WEFT_SECRET is set. Give both ends the same flags. Without a\n" +
			"secret, either end can be perftest's own program. A link to weft whose name\n" +
			"begins with this command's runs it too.",
		Example: fmt.Sprintf(`  weft %s -d mlx5_0 %s         # the server, on one host
  weft %[1]s -d mlx5_0 %[2]s HOST    # the client, on another
  weft %[1]s -D 10 --cpu_util --html report.html HOST`, p.Name(), sweep),
		Annotations:       map[string]string{linkable: "yes"},
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE:              f.run,
	}
	f.declare()
	f.cmd.SetHelpFunc(func(cmd *cobra.Command, _ []string) {
		_, _ = fmt.Fprint(cmd.OutOrStdout(), f.help()) // A help function cannot return an error.
	})
	f.cmd.SetFlagErrorFunc(func(_ *cobra.Command, err error) error {
		return exitError{exitFailed, cmp.Or(f.refused, err)}
	})
	return f.cmd
}

func (f *ibFlags) run(cmd *cobra.Command, args []string) error {
	if f.version {
		_, err := fmt.Printf("Version: %s\nThis is weft %s.\n", perftest.WireVersion, version())
		return failed(err)
	}
	if len(args) > 1 || len(args) == 1 && args[0] == "" {
		return exitError{exitFailed, fmt.Errorf("it takes one server's address, and got %q", args)}
	} else if len(args) == 1 {
		f.Server = args[0]
	}
	if err := f.Resolve(); err != nil {
		return exitError{exitFailed, err}
	}
	o := perftest.Outputs{
		Text: os.Stdout, Notes: os.Stderr, HTML: f.html, Label: f.label, Version: version(), Command: os.Args,
	}
	if f.json || cmd.Flags().Changed("out_json_file") {
		o.JSON = f.jsonFile
	}
	if o.JSON != "" || o.HTML != "" {
		catchSIGPIPE()
	}
	if status, err := perftest.Run(cmd.Context(), f.Settings, o); err != nil {
		return exitError{status, err}
	}
	return nil
}

// help has the shape of perftest's, in which scripts look for a flag, or for the words that -c takes.
func (f *ibFlags) help() string {
	var text strings.Builder
	fmt.Fprintf(&text, "Usage:\n  %s            as the server\n  %[1]s <host>     as the client of the server on <host>\n",
		f.cmd.Name())
	fmt.Fprintf(&text, "\n%s\n\nOptions:\n", f.cmd.Long)
	f.cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if flag.Hidden {
			return
		}
		form := "      --" + flag.Name
		if flag.Shorthand != "" {
			form = "  -" + flag.Shorthand + ", --" + flag.Name
		}
		kind, usage := pflag.UnquoteUsage(flag)
		if kind != "" {
			form += "=<" + kind + ">"
		}
		fmt.Fprintf(&text, "%s  %s\n", form, usage)
	})
	fmt.Fprintf(&text, "\nExamples:\n%s\n", f.cmd.Example)
	return text.String()
}
