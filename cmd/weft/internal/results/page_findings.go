package results

import (
	"slices"

	"github.com/weftcomm/weft/internal/config/units"
)

// CaseName names a case in a message. The transport and the label may be empty.
func CaseName(label, test string, size int, transport string) string {
	name := test + " at " + units.FormatSize(size) + after(" over ", transport)
	if label != "" {
		return label + " (" + name + ")"
	}
	return name
}

// Misses returns a line for each floor that r has missed, which names the case.
func (r Result) Misses() (lines []string) {
	for _, miss := range r.Missed {
		lines = append(lines, CaseName(r.Label, r.Test, r.Size, r.Transport)+": "+miss)
	}
	return lines
}

// misses returns a printable line for each floor that the run has missed.
func (d Document) misses() (lines []string) {
	for _, r := range d.Results {
		lines = append(lines, r.Misses()...)
	}
	lines = append(lines, d.Missed...)
	for i, line := range lines {
		lines[i] = Printable(line)
	}
	return lines
}

// rises returns a printable line for each counter that rose.
func (d Document) rises() (lines []string) {
	for _, rise := range d.Counters {
		lines = append(lines, Printable(rise.String()))
	}
	return lines
}

// missed reports whether any run of the case has missed a floor.
func (c Case) missed() bool {
	return slices.ContainsFunc(c, func(r Result) bool { return len(r.Missed) > 0 })
}
