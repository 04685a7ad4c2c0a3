package main

import (
	"cmp"
	"fmt"
	"io"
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
			failed = append(failed, strings.TrimSpace(f.Check+" "+f.Subject))
		}
	}
	verdict := "No failure"
	if len(failed) > 0 {
		verdict = fmt.Sprintf("%s (%s)", results.Count(len(failed), "failure"), strings.Join(failed, ", "))
	}
	if r.Interrupted {
		verdict = "Interrupted. So far: " + verdict
	}
	verdict += ", " + results.Count(r.count(doctor.Warning), "warning")
	verdict += ", " + results.Count(r.count(doctor.Note), "note")
	if n := r.count(doctor.Unknown); n > 0 {
		verdict += ", " + results.Count(n, "check") + " that could not tell"
	}
	v.printf("\n%s.\n", verdict)
	return v.err
}
