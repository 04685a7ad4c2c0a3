package mesh

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// Terminal is where a report is printed.
type Terminal struct {
	Width  int
	Colour bool
}

const (
	margin      = 5 // A row's label takes this many columns.
	figureWidth = 8 // A figure takes a space, six characters and a mark.
	leastWidth  = 40
)

// WriteText draws the heat maps, with figures if they fit, and ends with the findings.
func (r *Report) WriteText(w io.Writer, t Terminal) error {
	var b strings.Builder
	across := max(t.Width, leastWidth) - margin
	figures := len(r.members)*figureWidth <= across
	fmt.Fprintf(&b, "%s\n", r.title())
	maps := r.heatMaps(across)
	for _, h := range maps {
		fmt.Fprintf(&b, "\n%s\n", h.title)
		if figures {
			t.drawFigures(&b, h)
		} else {
			t.drawGlyphs(&b, h)
		}
	}
	fmt.Fprintf(&b, "\n%s\n%s\n", maps[0].caption(), t.legend(figures))
	for _, g := range r.Groups {
		fmt.Fprintf(&b, "%s: %s, with a reference of %s and %s.\n",
			g.Kind, results.Count(g.Pairs, "pair"), r.figure(byBandwidth, g.Bandwidth), r.figure(byLatency, g.Latency))
	}
	if text := r.counterSummary(); text != "" {
		fmt.Fprintf(&b, "%s\n", text)
	}
	for _, note := range r.Notes {
		fmt.Fprintf(&b, "%s\n", note)
	}
	for _, list := range r.tables() {
		drawTable(&b, list)
	}
	fmt.Fprintf(&b, "\n%s", r.Summary())
	_, err := io.WriteString(w, b.String())
	return err
}

func drawTable(b *strings.Builder, t table) {
	fmt.Fprintf(b, "\n%s. %s\n", t.Title, t.Caption)
	columns := tabwriter.NewWriter(b, 0, 0, 2, ' ', 0)
	for _, row := range slices.Concat([]tableRow{{Cells: t.Headings}}, t.Rows) {
		_, _ = fmt.Fprintf(columns, "  %s\n", strings.Join(row.Cells, "\t")) // A Builder never fails.
	}
	_ = columns.Flush()
}

// maxListed is the most findings that the text and the page list. The JSON object has them all.
const maxListed = 50

// listed returns the messages of the findings.
func (r *Report) listed() (lines []string) {
	for _, f := range r.Findings[:min(len(r.Findings), maxListed)] {
		lines = append(lines, f.Message)
	}
	if more := len(r.Findings) - maxListed; more > 0 {
		lines = append(lines, fmt.Sprintf("And %d more, which --json lists.", more))
	}
	return lines
}

// Summary is the verdict, and a line for each finding.
func (r *Report) Summary() string {
	return strings.Join(append([]string{r.verdict()}, r.listed()...), "\n  ") + "\n"
}

func (t Terminal) paint(s shade, text string) string {
	if colour := shades[s].colour; t.Colour && colour != "" {
		return "\x1b[" + colour + "m" + text + "\x1b[0m"
	}
	return text
}

// drawFigures draws a map with figures. It marks each figure that stands out, so that the map can be
// read without colour.
func (t Terminal) drawFigures(b *strings.Builder, h heatMap) {
	line := strings.Repeat(" ", margin)
	for column := range h.cells {
		line += fmt.Sprintf("%*s ", figureWidth-1, h.label(column))
	}
	for row, cells := range h.cells {
		endLine(b, line)
		line = fmt.Sprintf("%*s ", margin-1, h.label(row))
		for _, c := range cells {
			mark := " "
			if c.shade > shadeGood && c.shade < shadeFailed {
				mark = figureMarks[c.shade]
			}
			line += t.paint(c.shade, fmt.Sprintf("%*s%s", figureWidth-1, h.text(c), mark))
		}
	}
	endLine(b, line)
}

// figureMarks stand in for the glyphs that would be read as part of a figure.
var figureMarks = map[shade]string{shadeGood: " ", shadeFair: "'", shadePoor: `"`, shadeBad: "*", shadeSlow: "#"}

func (t Terminal) drawGlyphs(b *strings.Builder, h heatMap) {
	const labelEvery = 5
	line := strings.Repeat(" ", margin)
	for column := 0; column+len(h.label(column)) <= len(h.cells); column += labelEvery {
		line += fmt.Sprintf("%-*s", labelEvery, h.label(column))
	}
	for row, cells := range h.cells {
		endLine(b, line)
		line = fmt.Sprintf("%*s ", margin-1, h.label(row))
		for _, c := range cells {
			line += t.paint(c.shade, shades[c.shade].glyph)
		}
	}
	endLine(b, line)
}

func endLine(b *strings.Builder, line string) { b.WriteString(strings.TrimRight(line, " ") + "\n") }

func (t Terminal) legend(figures bool) string {
	var parts []string
	for _, s := range legendOrder {
		mark, other := figureMarks[s]
		if !figures || !other {
			mark = shades[s].glyph
		}
		if mark != " " {
			parts = append(parts, t.paint(s, mark)+" "+shades[s].meaning)
		}
	}
	return strings.Join(parts, "  ")
}

var legendOrder = []shade{shadeGood, shadeFair, shadePoor, shadeBad, shadeSlow, shadeFailed, shadeSkipped}
