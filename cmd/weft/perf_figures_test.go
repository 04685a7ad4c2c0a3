package main

import (
	"encoding/csv"
	"math"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/spf13/pflag"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

func TestMissedFloorsAreInBothSidesFiles(t *testing.T) {
	serverFlags, readServer := savedFiles(t)
	clientFlags, readClient := savedFiles(t)
	tests := file(t, "tests", "easy -t tag_lat\nhard -t tag_bw --min-bandwidth 90000Gb/s\n"+
		"skipped -t ucp_fadd -s 16 --max-latency 2us\n")
	server, port := startServer(t, "perf"+serverFlags)
	text := start(t, "perf 127.0.0.1 -n 50 -p "+port+" -b "+tests+clientFlags).wait(exitMissed)
	server.wait(0)
	const floor = " Gb/s, and --min-bandwidth is 90,000 Gb/s"
	for _, read := range []func() (results.Document, string){readClient, readServer} {
		doc, html := read()
		missed := doc.Results[1].Missed
		if doc.Results[0].Missed != nil || len(missed) != 1 || !strings.HasSuffix(missed[0], floor) ||
			!strings.Contains(html, missed[0]) || !strings.Contains(text, missed[0]) {
			t.Errorf("the %s saved %+v, and the client said %s", doc.Config.Role, doc.Results, text)
		}
	}
	const skipped = "skipped (ucp_fadd at 16 B): the mean latency was not measured, and --max-latency is 2 us"
	if doc, html := readClient(); !slices.Equal(doc.Missed, []string{skipped}) || !strings.Contains(html, skipped) {
		t.Errorf("the file has the misses %q", doc.Missed)
	}
}

func TestTableHasPeakAndCPUUseAndTakesGigabits(t *testing.T) {
	flags, read := savedFiles(t)
	text := output(t, "perf --spawn -t tag_bw -s 4k --duration 300ms --gbits"+flags).stdout.String()
	doc, html := read()
	r, lines := doc.Results[0], strings.Split(text, "\n")
	if r.CPUUse.Client <= 0 || *r.CPUUse.Server <= 0 || *r.PeakRate < *r.Rate ||
		!near(*r.PeakBandwidth, *r.PeakRate*4096/(1<<20)) || !near(*r.Bandwidth, *r.Rate*4096/(1<<20)) {
		t.Fatalf("the result is %+v, with the CPU use %+v", r, r.CPUUse)
	}
	gigabits := func(mibs *float64) string { return results.Figure(quantity.Gigabits.Of(*mibs)) }
	cpu := results.Grouped(r.CPUUse.Client, 0) + "/" + results.Grouped(*r.CPUUse.Server, 0)
	want := []string{gigabits(r.Bandwidth), results.Figure(*r.Rate), gigabits(r.PeakBandwidth), cpu}
	if !strings.Contains(lines[1], " Gb/s  messages/s     peak    CPU % ") ||
		!slices.Equal(strings.Fields(lines[2])[8:12], want) || strings.Contains(text, "MiB/s") {
		t.Errorf("want %q in\n%s", want, text)
	}
	if !strings.Contains(html, gigabits(r.Bandwidth)+" <span>Gb/s</span>") {
		t.Error("the page's headline is not in Gb/s")
	}
	if use := output(t, "perf -l -t tag_lat --duration 60ms --json").results()[0].CPUUse; use.Server != nil {
		t.Errorf("one process has the CPU use %+v", use)
	}
}

func TestCSVOfThreadsHasEachFigureUnderItsHeading(t *testing.T) {
	flags, read := savedFiles(t)
	text := output(t, "perf --spawn -t tag_bw -s 64k -T 2 -n 100 -v"+flags).stdout.String()
	rows, err := csv.NewReader(strings.NewReader(text)).ReadAll() // It refuses rows that differ in length.
	if err != nil {
		t.Fatalf("%v in\n%s", err, text)
	}
	doc, _ := read()
	r := doc.Results[0]
	for heading, want := range map[string]float64{
		"50.0_percentile_lat": *r.Latency.P50, "overall_lat": *r.Latency.Mean, "overall_bw": *r.Bandwidth,
		"overall_mr": math.RoundToEven(*r.Rate),
	} {
		got, _ := strconv.ParseFloat(rows[len(rows)-1][slices.Index(rows[0], heading)], 64)
		if math.Abs(got-want) > 0.006 {
			t.Errorf("%s should be %v in\n%s", heading, want, text)
		}
	}
}

func TestRisenCountersAreInEveryFormOfReport(t *testing.T) {
	rise := counters.Rise{Host: "b", Device: "mlx5_0", Port: 1, Counter: "symbol_error", Kind: counters.Errors, By: 2}
	for form, inTable := range map[string]bool{"-t tag_lat": true, "--spawn": true, "-v": false} {
		flags, read := savedFiles(t)
		var f perfFlags
		f.declare(pflag.NewFlagSet("", pflag.ContinueOnError))
		if err := f.parse(f.set, strings.Fields(form+flags)); err != nil {
			t.Fatal(err)
		}
		var text, notes strings.Builder
		out := f.output(results.Settings{Role: "client"}, runList{})
		out.reports = out.reports[1:] // The first prints to the real standard output.
		out.text, out.notes = &text, &notes
		out.Result(results.Result{Test: "tag_lat", Transport: "verbs"})
		out.Counters([]counters.Rise{rise})
		if err := out.End(nil); err != nil {
			t.Fatal(err)
		}
		doc, html := read()
		if strings.Contains(text.String(), rise.String()) != inTable || strings.Contains(notes.String(), "rose") == inTable ||
			!slices.Equal(doc.Counters, []counters.Rise{rise}) || !strings.Contains(html, rise.String()) {
			t.Errorf("%s printed %q, noted %q and saved %v", form, &text, &notes, doc.Counters)
		}
		if rest := risenCounters.ReplaceAllString(notes.String(), ""); rest != "" {
			t.Errorf("with %s, other tests would take %q for a fault", form, rest)
		}
	}
}
