package results

import (
	"slices"

	"github.com/weftcomm/weft/internal/config/units"
)

// Misses returns a line for each floor that r has missed, which names the case.
func (r Result) Misses() (lines []string) {
	name := r.Test + " at " + units.FormatSize(r.Size) + after(" over ", r.Transport)
	if r.Label != "" {
		name = r.Label + " (" + name + ")"
	}
	for _, miss := range r.Missed {
		lines = append(lines, name+": "+miss)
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
