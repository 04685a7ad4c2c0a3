// Command weft measures and describes the paths that the weft library uses.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/weftcomm/weft/internal/perf"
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

func main() { os.Exit(run()) }

func run() int {
	ctx, restore := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer restore()
	context.AfterFunc(ctx, restore) // a second signal kills

	root := &cobra.Command{
		Use:                "weft",
		Short:              "Measure and describe Weft's paths between processes",
		SilenceErrors:      true,
		SilenceUsage:       true,
		DisableSuggestions: true,
	}
	root.AddCommand(perfCommand(), infoCommand(), versionCommand())
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, "weft:", strings.ReplaceAll(err.Error(), "weft: ", ""))
	switch {
	case errors.Is(err, perf.ErrInterrupted):
		return exitInterrupted
	case errors.As(err, new(failure)):
		return exitFailed
	}
	return exitUsage
}
