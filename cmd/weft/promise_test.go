package main

import (
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/internal/config/env"
)

// spellings lists each way to name a command or a flag, and whether a value follows.
func spellings(cmd *cobra.Command) []string {
	cmd.InitDefaultVersionFlag()
	lines := []string{cmd.CommandPath()}
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		value := ""
		if f.NoOptDefVal == "" {
			value = " VALUE"
		}
		lines = append(lines, cmd.CommandPath()+" --"+f.Name+value)
		if f.Shorthand != "" {
			lines = append(lines, cmd.CommandPath()+" -"+f.Shorthand+" is --"+f.Name)
		}
	})
	for _, sub := range cmd.Commands() {
		lines = append(lines, spellings(sub)...)
	}
	return lines
}

// A script that is written against a release keeps working. Additions pass, and
// scripts/api.sh update records them.
func TestFlagsAndVariablesAreKept(t *testing.T) {
	const path = "../../api/command.txt"
	now := append(env.Names(), spellings(rootCommand())...)
	for _, test := range perf.Tests() {
		now = append(now, "weft perf --test "+test.Name)
	}
	kept, err := os.ReadFile(path)
	if err != nil || len(kept) == 0 {
		t.Fatalf("%s is empty or missing: %v", path, err)
	}
	record := os.Getenv("WEFT_TEST_RECORD")
	for line := range strings.Lines(string(kept)) {
		line = strings.TrimSpace(line)
		if !slices.Contains(now, line) && record != "update --force" {
			t.Errorf("%q is gone; see docs/dev/releasing.md", line)
		}
	}
	if record != "" && !t.Failed() {
		slices.Sort(now)
		if err := os.WriteFile(path, []byte(strings.Join(now, "\n")+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}
