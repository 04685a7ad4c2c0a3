package results

import (
	"cmp"
	"embed"
	"fmt"
	"html/template"
	"io"
	"io/fs"
	"regexp"
	"slices"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
)

//go:embed frame.html page.html page.css
var pageFiles embed.FS

// page is what page.html shows.
type page struct {
	Title, Subtitle string
	Warning         string
	Misses, Rises   []string
	Headlines       []headline
	Curves          []figure
	Distributions   []figure
	Repeated        bool
	Paths           []pathCard
	Tables          []table
	Machine, Run    []Fact
	Command         string
}

// PageTemplate parses a report's page, and any other files that it uses, into the frame that all
// reports share. The head of frame.html lists the templates that the page must define.
func PageTemplate(files fs.FS, page string, others ...string) (*template.Template, error) {
	t, err := template.ParseFS(pageFiles, "frame.html", "page.css")
	if err != nil {
		return nil, err
	}
	return t.ParseFS(files, append(others, page)...)
}

// WriteHTML writes d as one page that needs no other file, no network and no script.
func (d Document) WriteHTML(w io.Writer) error {
	t, err := PageTemplate(pageFiles, "page.html")
	if err != nil {
		return err
	}
	series, unit := Group(d.Results), cmp.Or(d.Unit, quantity.Mebibytes)
	version := after("weft ", Printable(d.Config.Version))
	p := page{
		Title: d.title(), Subtitle: joined(" · ", d.When(), version, known(len(d.Results), "measurement")),
		Misses: d.misses(), Rises: d.rises(),
		Headlines: headlines(series, unit), Curves: curves(series, unit), Distributions: distributions(series),
		Paths: pathCards(series), Machine: d.Machine.Facts(), Run: d.Config.facts(), Command: ShellLine(d.Config.Command),
	}
	for _, s := range series {
		p.Tables = append(p.Tables, tableOf(s, unit))
		p.Repeated = p.Repeated || slices.ContainsFunc(s.Cases, func(c Case) bool { return len(c.Whole()) > 1 })
	}
	if len(d.Results) == 0 {
		p.Warning = "The run ended before it had measured anything."
	} else if len(Case(d.Results).Whole()) < len(d.Results) {
		p.Warning = "The run was interrupted. The case that was cut short is marked in the tables, " +
			"and is drawn hollow unless it has a whole run."
	}
	if d.Failure != "" {
		p.Warning = joined(" ", "The run ended early: "+Printable(d.Failure)+".", p.Warning)
	}
	return t.Execute(w, p)
}

// When formats the time of the run. It returns "" if d does not have it.
func (d Document) When() string {
	if d.Time.IsZero() {
		return ""
	}
	return d.Time.UTC().Format("2006-01-02 15:04 UTC")
}

func (d Document) title() string {
	var tests []string
	for _, same := range partition(d.Results, func(r Result) string { return r.Test }) {
		tests = append(tests, same[0].Test)
	}
	what := strings.Join(tests, " and ")
	if len(tests) == 0 || len(tests) > 2 {
		what = Count(len(tests), "test")
	}
	return Printable(what + after(" on ", d.Machine.Host))
}

func (s Settings) facts() []Fact {
	var f facts
	f.add("Weft", s.Version)
	f.add("This side", s.Role)
	if s.Spawn {
		f.add("Other side", "a second process on this host")
	} else {
		f.add("Other side", s.Peer)
	}
	f.add("Pinned to CPUs", strings.ReplaceAll(strings.Trim(fmt.Sprint(s.CPUs), "[]"), " ", ", "))
	if s.Iterations != nil {
		f.add("Iterations", whole(*s.Iterations))
	}
	if s.Seconds != nil {
		f.add("Time for each case", fmt.Sprint(*s.Seconds, " s"))
	}
	if s.Warmup != nil {
		f.add("Warm-up", "up to "+whole(*s.Warmup)+" iterations")
	}
	f.add("Buffers", s.Buffers)
	return f
}

// ShellLine writes a command so that it can be pasted into a shell.
func ShellLine(args []string) string {
	bare := regexp.MustCompile(`^[\w@%+=:,./-]+$`)
	words := slices.Clone(args)
	for i, word := range words {
		if !bare.MatchString(word) {
			words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return Printable(strings.Join(words, " "))
}
