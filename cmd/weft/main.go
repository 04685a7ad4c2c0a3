// Command weft measures and describes the paths that the weft library uses.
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

// failure is an error from a command that was asked for correctly. Every
// other error is one of usage.
type failure struct{ error }

func (f failure) Unwrap() error { return f.error }

func failed(err error) error {
	if err == nil {
		return nil
	}
	return failure{err}
}

// exitError ends the program with the status that another tool would return. With no
// error, nothing is printed.
type exitError struct {
	status int
	err    error
}

func (e exitError) Error() string { return fmt.Sprint(e.err) }

// linkable is the annotation of a command that also runs when the binary, or a link
// to it, has the command's name.
const linkable = "linkable"

// outliveReader makes a closed standard output an error in writing, and not the end
// of a program that has files to write yet.
func outliveReader() { signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) }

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
	root.AddCommand(perfCommand(), meshCommand(), ucxCommand(), compareCommand(), doctorCommand(), infoCommand(), versionCommand())
	root.AddCommand(ibCommands()...)
	return root
}

func main() { os.Exit(run()) }

func run() int {
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, restore := signal.NotifyContext(context.Background(), signals...)
	defer restore()
	context.AfterFunc(ctx, restore) // a second signal kills

	root := rootCommand()
	name := filepath.Base(os.Args[0])
	if cmd, _, err := root.Find([]string{name}); err == nil && cmd.Annotations[linkable] != "" {
		root.SetArgs(append([]string{name}, os.Args[1:]...))
	} else {
		name = "weft"
	}
	if completing() && len(os.Args) > 2 {
		if cmd, _, err := root.Find(os.Args[2:3]); err == nil {
			root.SetArgs(attachOptional(cmd.Flags(), os.Args[1:]))
		}
	}
	root.PersistentPreRun = func(_ *cobra.Command, args []string) {
		// A spawned server's first line is taken for its reason to fail, and its parent has warned.
		if !completing() && !slices.Contains(args, "--spawned") && !slices.Contains(args, "-q") && !slices.Contains(args, "--quiet") {
			warnOfTypos(name)
		}
	}
	err := root.ExecuteContext(ctx)
	theirs, foreign := errors.AsType[exitError](err)
	if foreign {
		err = theirs.err
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %s\n", name, strings.ReplaceAll(err.Error(), "weft: ", ""))
	}
	switch {
	case foreign:
		return theirs.status
	case err == nil:
		return 0
	case errors.Is(err, perf.ErrInterrupted):
		return exitInterrupted
	case errors.As(err, new(failure)):
		return exitFailed
	}
	return exitUsage
}
