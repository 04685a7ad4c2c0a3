package main

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/cmd/weft/internal/results/compare"
)

// exitRegression is weft compare's status if a case got worse.
const exitRegression = 3

func compareCommand() *cobra.Command {
	options, asJSON := compare.Options{Threshold: 5}, false
	cmd := &cobra.Command{
		Use:   "compare OLD.json NEW.json",
		Short: "Show what changed between two result files, and fail on a regression",
		Long: `Show the change in each case of two result files, with its uncertainty.

The files are from "weft perf --save" or "--json", or from a perftest program's
"--out_json". Measure with --repeat: one run says little about the next.

A regression is a case that is worse by more than the threshold, and by more
than its noise explains. The exit status is 0 if there is none, 3 if there is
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
			var files [2]compare.File
			for i, path := range args {
				d, err := results.ReadFile(path)
				if err == nil && len(d.Results) == 0 {
					err = fmt.Errorf("%s: it holds no results", results.Printable(path))
				}
				if err != nil {
					return failed(err)
				}
				files[i] = compare.File{Name: path, Document: d}
			}
			report := compare.Files(files[0], files[1], options)
			write := report.WriteText
			if asJSON {
				write = report.WriteJSON
			}
			switch err := write(cmd.OutOrStdout()); {
			case err != nil:
				return failed(err)
			case len(report.Changes) == 0:
				return failed(fmt.Errorf("%s and %s have no case that can be compared", report.Old.File, report.New.File))
			case report.Count(compare.Regression) > 0:
				return exitError{status: exitRegression}
			}
			return nil
		},
	}
	set := cmd.Flags()
	set.SortFlags = false
	set.Var(parsed("PERCENT", "5%", &options.Threshold, parseThreshold), "threshold", "how much worse a case may get")
	set.Var(parsed("NAME", "", &options.Metric, parseMetric), "metric",
		"what to compare: "+strings.Join(metricNames(), ", ")+"\n(default: a ping-pong's mean, and a stream's bandwidth)")
	set.BoolVar(&asJSON, "json", false, "print one JSON object")
	// These fail only for a flag that does not exist.
	_ = cmd.RegisterFlagCompletionFunc("threshold", cobra.NoFileCompletions)
	_ = cmd.RegisterFlagCompletionFunc("metric", cobra.FixedCompletions(metricNames(), cobra.ShellCompDirectiveNoFileComp))
	return cmd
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
