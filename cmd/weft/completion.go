package main

import (
	"os"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/mesh"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
)

// completing reports whether a shell has run the program to ask what may come next.
func completing() bool {
	return len(os.Args) > 1 && strings.HasPrefix(os.Args[1], cobra.ShellCompRequestCmd)
}

// registerCompletions tells a shell which values each of the command's flags takes.
func registerCompletions(cmd *cobra.Command) {
	var tests, kinds []string
	for _, t := range perf.Tests() {
		tests = append(tests, cobra.CompletionWithDesc(t.Name, t.Summary))
	}
	for _, m := range perf.Memories() {
		kinds = append(kinds, cobra.CompletionWithDesc(m.Name, m.Summary))
	}
	words := func(list []string) cobra.CompletionFunc {
		return cobra.FixedCompletions(list, cobra.ShellCompDirectiveNoFileComp)
	}
	offers := map[string]cobra.CompletionFunc{
		"test": words(tests), "memory": eachSide(kinds), "layout": eachSide(layouts),
		"wait": words(waitModes), "receive": words(readModes), "thread-mode": words(threadModes), "errors": words(errorModes),
		"by": words(meshLayouts), "pattern": words(meshPatterns), "expect-transport": words(mesh.Transports()),
		"batch": cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault),
		"save":  cobra.FixedCompletions([]string{"json"}, cobra.ShellCompDirectiveFilterFileExt),
		"html":  cobra.FixedCompletions([]string{"html"}, cobra.ShellCompDirectiveFilterFileExt),
	}
	cmd.ValidArgsFunction = cobra.NoFileCompletions
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		offer := offers[flag.Name]
		if offer == nil {
			offer = cobra.NoFileCompletions
		}
		_ = cmd.RegisterFlagCompletionFunc(flag.Name, offer) // The flag exists, and has no completion yet.
	})
}

// eachSide completes SEND[,RECV].
func eachSide(list []string) cobra.CompletionFunc {
	return func(_ *cobra.Command, _ []string, typed string) (offers []string, _ cobra.ShellCompDirective) {
		send := typed[:strings.IndexByte(typed, ',')+1]
		for _, word := range list {
			offers = append(offers, send+word)
		}
		return offers, cobra.ShellCompDirectiveNoFileComp
	}
}
