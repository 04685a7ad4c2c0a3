package main

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/cmd/weft/internal/results/compare"
)

// exitRegression is weft compare's status if a case got worse, or was lost.
const exitRegression = 3

func compareCommand() *cobra.Command {
	options, asJSON, gbits := compare.Options{Threshold: 5}, false, false
	cmd := &cobra.Command{
		Use:   "compare OLD.json NEW.json",
		Short: "Show what changed between two result files, and fail on a regression",
		Long: `Show the change in each case of two result files, with its uncertainty.

The files are from "--save" or "--json" of weft perf or weft mesh, or from
"--out_json" of a perftest program, Weft's or stock. Measure with --repeat where
there is one: one run says little about the next.

A regression is a case that is worse by more than the threshold, and by more
than noise explains, by itself or together with its sweep. A case that the new
run has lost is one too. The exit status is 0 if there is none, 3 if there is
one, 1 if the files cannot be read or share no case, and 2 for a bad flag.`,
		Example: `  weft perf --spawn --repeat 5 --save old.json      before a change; likewise after
  weft compare old.json new.json                    fails if a case is over 5% worse
  weft compare old.json new.json --threshold 10%    allows more
  weft compare old.json new.json --metric p99       compares the tails`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 2 {
				return fmt.Errorf("compare takes two result files, the old and the new, and got %d", len(args))
			}
			return nil
		},
		ValidArgsFunction: func(_ *cobra.Command, args []string, _ string) ([]string, cobra.ShellCompDirective) {
			if len(args) >= 2 {
				return nil, cobra.ShellCompDirectiveNoFileComp
			}
			return []string{"json"}, cobra.ShellCompDirectiveFilterFileExt
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			files, err := readForComparison(args)
			if err != nil {
				return failed(err)
			}
			report := compare.Files(files[0], files[1], options)
			if asJSON {
				err = report.WriteJSON(cmd.OutOrStdout())
			} else {
				err = report.WriteText(cmd.OutOrStdout(), quantity.Shown(gbits))
			}
			switch {
			case err != nil:
				return failed(err)
			case report.Regressed:
				return exitError{status: exitRegression}
			case len(report.Changes) == 0:
				return failed(fmt.Errorf("%s and %s have no case that can be compared", report.Old.File, report.New.File))
			}
			return nil
		},
	}
	set := cmd.Flags()
	set.SortFlags = false
	set.Var(parsed("PERCENT", "5%", &options.Threshold, parseThreshold), "threshold", "how much worse a case may get")
	set.Var(parsed("NAME", "", &options.Metric, parseMetric), "metric",
		"what to compare: "+strings.Join(metricNames(), ", ")+"\n(default: a ping-pong's mean, and a stream's bandwidth)")
	set.BoolVar(&options.AllowMissing, "allow-missing", false, "do not fail for cases that the new file lacks")
	set.BoolVar(&gbits, "gbits", false, "show bandwidths in Gb/s")
	set.BoolVar(&asJSON, "json", false, "print one JSON object")
	// These fail only for a flag that does not exist.
	_ = cmd.RegisterFlagCompletionFunc("threshold", cobra.NoFileCompletions)
	_ = cmd.RegisterFlagCompletionFunc("metric", cobra.FixedCompletions(metricNames(), cobra.ShellCompDirectiveNoFileComp))
	return cmd
}

// readForComparison reads the old and the new file, and checks that they are of one kind.
func readForComparison(paths []string) (files [2]compare.File, err error) {
	for i, path := range paths {
		files[i].Name = path
		files[i].Stored, err = results.ReadFile(path)
		if err != nil {
			return files, err
		}
		if len(files[i].Results) == 0 && files[i].Mesh == nil {
			return files, fmt.Errorf("%s: it holds no results", results.Printable(path))
		}
	}
	for i, f := range files {
		if other := files[1-i]; f.Mesh != nil && other.Mesh == nil {
			return files, fmt.Errorf("%s is from weft mesh and %s is not, so they have no case that can be compared",
				results.Printable(f.Name), results.Printable(other.Name))
		}
	}
	return files, nil
}

func parseThreshold(s string) (float64, error) {
	number, signed := strings.CutSuffix(strings.TrimSpace(s), "%")
	percent, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	switch {
	case err != nil || percent < 0 || math.IsNaN(percent) || math.IsInf(percent, 0):
		return 0, errors.New("it must be a percentage, 0 or more, such as 5%")
	case !signed && percent > 0 && percent < 1:
		return 0, fmt.Errorf("it could mean %.6g%% or %.6g%%: write one of those", percent, 100*percent)
	}
	return percent, nil
}

func metricNames() (names []string) {
	for _, m := range results.Metrics() {
		names = append(names, m.Name)
	}
	return names
}

func parseMetric(s string) (*results.Metric, error) {
	for _, m := range results.Metrics() {
		if strings.EqualFold(m.Name, strings.ReplaceAll(s, ".", "")) {
			return &m, nil
		}
	}
	return nil, errors.New("it must be one of " + strings.Join(metricNames(), ", "))
}
