// Command weft measures and describes the paths that the weft library uses.
//
// This package has only flags and printing, and the work is done in the packages under internal.
// Each command has a file of its name, and perhaps others with that prefix: perf, mesh, doctor,
// compare, info, ucx (weft perf as ucx_perftest) and ib (the ib_ programs of perftest). The flag
// types that they share are in flag_values.go, and shell completion is in completion.go.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/internal/config/env"
)

// Exit statuses.
const (
	exitFailed      = 1
	exitUsage       = 2
	exitInterrupted = 130
)

// runError is an error from a command whose command line was correct. Every other error is one of
// usage.
type runError struct{ error }

func (f runError) Unwrap() error { return f.error }

func failed(err error) error {
	if err == nil {
		return nil
	}
	return runError{err}
}

// exitError ends the program with a status of the command's choice, such as the one that another tool
// would return. If err is nil, nothing is printed.
type exitError struct {
	status int
	err    error
}

func (e exitError) Error() string { return fmt.Sprint(e.err) }

// linkable is the annotation of a command that also runs when the binary, or a link
// to it, has a name that begins with the command's.
const linkable = "linkable"

// catchSIGPIPE makes a closed standard output an error in writing, and not the end of a program that
// still has files to write.
func catchSIGPIPE() { signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) }

// warnOfTypos writes one line if the environment has variables that only look like Weft's.
func warnOfTypos(program string) {
	var list []string
	for _, t := range env.Unknown(os.Environ()) {
		list = append(list, t.String())
	}
	if len(list) > 0 {
		fmt.Fprintf(os.Stderr, "%s: warning: %s\n", program, strings.Join(list, ". "))
	}
}

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:                "weft",
		Short:              "Measure and describe Weft's paths between processes",
		Version:            version(),
		SilenceErrors:      true,
		SilenceUsage:       true,
		DisableSuggestions: true,
	}
	root.SetVersionTemplate(versionLine())
	root.AddCommand(perfCommand(), meshCommand(), ucxCommand(), compareCommand())
	root.AddCommand(doctorCommand(), infoCommand(), versionCommand())
	root.AddCommand(ibCommands()...)
	return root
}

func main() { os.Exit(run()) }

func run() int {
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // It is ignored under nohup.
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, restore := signal.NotifyContext(context.Background(), signals...)
	defer restore()
	context.AfterFunc(ctx, restore) // A second signal then kills the program.

	root := rootCommand()
	name := "weft"
	for _, cmd := range root.Commands() {
		if cmd.Annotations[linkable] != "" && strings.HasPrefix(filepath.Base(os.Args[0]), cmd.Name()) {
			name = cmd.Name()
			root.SetArgs(append([]string{name}, os.Args[1:]...))
		}
	}
	if completing() && len(os.Args) > 2 {
		if cmd, _, err := root.Find(os.Args[2:3]); err == nil {
			root.SetArgs(attachOptional(cmd.Flags(), os.Args[1:]))
		}
	}
	root.PersistentPreRun = func(_ *cobra.Command, args []string) {
		// A spawned server must not warn. Its parent has done so, and would take the warning for the
		// reason why the server failed.
		quiet := slices.Contains(args, "--spawned") || slices.Contains(args, "-q") || slices.Contains(args, "--quiet")
		if !completing() && !quiet {
			warnOfTypos(name)
		}
	}
	err := root.ExecuteContext(ctx)
	exit, hasStatus := errors.AsType[exitError](err)
	if hasStatus {
		err = exit.err
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %s\n", name, strings.ReplaceAll(err.Error(), "weft: ", ""))
	}
	switch {
	case hasStatus:
		return exit.status
	case err == nil:
		return 0
	case errors.Is(err, perf.ErrInterrupted):
		return exitInterrupted
	case errors.As(err, new(runError)):
		return exitFailed
	}
	return exitUsage
}
