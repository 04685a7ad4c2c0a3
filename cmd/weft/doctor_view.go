package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/weftcomm/weft/cmd/weft/internal/doctor"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// doctorView prints findings as they come, in plain text of a fixed width that survives pasting.
type doctorView struct {
	out   io.Writer
	group string
	err   error // This is the first error in writing.
}

const (
	doctorWidth  = 100
	doctorIndent = 26 // A finding's text starts in this column.
)

var groupTitles = map[string]string{
	"settings": "Settings", "process": "Process", "rdma": "RDMA", "gpu": "GPU", "transfers": "Transfers",
	"job": "Job", doctor.Differences: "Differences",
}

func (v *doctorView) printf(format string, args ...any) {
	_, err := fmt.Fprintf(v.out, format, args...)
	v.err = cmp.Or(v.err, err)
}

func (v *doctorView) begin(r *doctorReport) {
	m := r.Machine
	v.printf("weft doctor on %s, %s\n", results.Printable(m.Host), r.Time.Format(time.RFC3339))
	v.printf("%s\nweft %s\n", results.Printable(strings.Join([]string{m.OS, m.Kernel, m.Arch}, ", ")), r.Weft)
	if m.GPUDriver != "" {
		v.printf("NVIDIA driver %s\n", results.Printable(m.GPUDriver))
	}
}

func (v *doctorView) finding(f doctor.Finding) {
	if f.Group != v.group {
		v.group = f.Group
		v.printf("\n%s\n", groupTitles[f.Group])
	}
	status := string(f.Status)
	if f.Status == doctor.Warning || f.Status == doctor.Failure {
		status = strings.ToUpper(status)
	}
	if f.Subject != "" {
		f.Seen = f.Subject + ": " + f.Seen
	}
	v.wrap(fmt.Sprintf("  %-8s %s", status, f.Check), f.Seen)
	if f.Cure != "" {
		v.wrap("", "Cure: "+f.Cure)
	}
}

// job prints the findings of a job. A check that ranks have passed or skipped takes one line for all of them.
// Any other finding names its hosts.
func (v *doctorView) job(r *doctorReport) {
	hosts := map[string]bool{}
	for _, rank := range r.Ranks {
		hosts[rank.Host] = true
	}
	delete(hosts, "")
	v.printf("A job of %d ranks on %s\n", len(r.Ranks), results.Count(len(hosts), "host"))
	summarized := map[[2]string]bool{}
	for i, f := range r.Findings {
		switch key := [2]string{f.Check, string(f.Status)}; {
		case f.Group == doctor.Differences:
			v.finding(f)
		case f.Group == "job" && f.Status == doctor.OK:
			f.Seen = fmt.Sprintf("%d of %d have finished their checks", len(f.Ranks), len(r.Ranks))
			v.finding(f)
		case f.Status != doctor.OK && f.Status != doctor.Skipped:
			f.Subject = strings.TrimSuffix(whose(f, r.Ranks)+": "+f.Subject, ": ")
			v.finding(f)
		case !summarized[key]:
			summarized[key] = true
			v.finding(summarize(f, r.Findings[i:], len(hosts)))
		}
	}
}

// whose names the hosts of a finding, and its ranks too if others on those hosts do not share it.
func whose(f doctor.Finding, ranks []doctor.Rank) string {
	hosts := doctor.List(f.Hosts, ", ")
	elsewhere := func(r doctor.Rank) bool { return !slices.Contains(f.Hosts, r.Host) }
	onThoseHosts := slices.DeleteFunc(slices.Clone(ranks), elsewhere)
	if hosts != "" && f.Group != "job" && len(onThoseHosts) == len(f.Ranks) {
		return hosts
	}
	var numbers []string
	for _, rank := range f.Ranks {
		numbers = append(numbers, strconv.Itoa(rank))
	}
	noun := "ranks "
	if len(numbers) == 1 {
		noun = "rank "
	}
	return strings.TrimSuffix(noun+doctor.List(numbers, ", ")+" on "+hosts, " on ")
}

// summarize returns one finding for all those that have the check and the status of first.
func summarize(first doctor.Finding, all []doctor.Finding, jobHosts int) doctor.Finding {
	hosts, subjects := map[string]bool{}, map[string]bool{}
	for _, f := range all {
		if f.Check != first.Check || f.Status != first.Status {
			continue
		}
		subjects[f.Subject] = true
		for _, host := range f.Hosts {
			hosts[host] = true
		}
	}
	first.Subject = doctor.List(slices.Sorted(maps.Keys(subjects)), "; ")
	first.Seen = fmt.Sprintf("on %d of %s", len(hosts), results.Count(jobHosts, "host"))
	return first
}

// wrap prints text in the right-hand column. A word that is too long for it stays whole.
func (v *doctorView) wrap(left, text string) {
	line := fmt.Sprintf("%-*s", doctorIndent-1, left)
	for i, word := range strings.Fields(text) {
		if i > 0 && utf8.RuneCountInString(line+" "+word) > doctorWidth {
			v.printf("%s\n", line)
			line = strings.Repeat(" ", doctorIndent-1)
		}
		line += " " + word
	}
	v.printf("%s\n", line)
}

func (v *doctorView) end(r *doctorReport) error {
	var failed []string
	for _, f := range r.Findings {
		if f.Status == doctor.Failure {
			name := strings.TrimSpace(f.Check + " " + f.Subject)
			if r.Ranks != nil {
				name += ": " + whose(f, r.Ranks)
			}
			failed = append(failed, name)
		}
	}
	verdict := "No failure"
	if len(failed) > 0 {
		verdict = fmt.Sprintf("%s (%s)", results.Count(len(failed), "failure"), doctor.List(failed, ", "))
	}
	if r.Ranks != nil {
		verdict += ", " + results.Count(r.differences(), "difference")
	}
	if r.Interrupted {
		verdict = "Interrupted. So far: " + verdict
	}
	verdict += ", " + results.Count(r.count(doctor.Warning)-r.differences(), "warning")
	verdict += ", " + results.Count(r.count(doctor.Note), "note")
	if n := r.count(doctor.Unknown); n > 0 {
		verdict += ", " + results.Count(n, "check") + " that could not tell"
	}
	v.printf("\n%s.\n", verdict)
	return v.err
}
