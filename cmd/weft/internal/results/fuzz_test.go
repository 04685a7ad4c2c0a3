package results_test

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/quantity"
	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/cmd/weft/internal/results/compare"
	"github.com/weftcomm/weft/internal/testing/testtext"
)

// A file that can be read can also be saved again, compared, and drawn.
func FuzzFile(f *testing.F) {
	frozen, err := os.ReadFile("testdata/v1.json")
	if err != nil {
		f.Fatal(err)
	}
	var compact bytes.Buffer
	if err := json.Compact(&compact, frozen); err != nil {
		f.Fatal(err)
	}
	f.Add(compact.Bytes())
	run := func(more string) string { return `{"test":"t","transport":"shm","size":8,` + more + `}` }
	for _, runs := range [][]string{
		{run(`"bandwidth_mib_s":1e308`), run(`"bandwidth_mib_s":1e-308`),
			run(`"size":9223372036854775807,"bandwidth_mib_s":2`)},
		{run(`"messages_per_s":5,"bandwidth_mib_s":1,"messages_per_s_slices":[1,0,3,4,5,6,7,8]`),
			run(`"size":0,"interrupted":true`)},
		{run(`"ping_pong":true,"latency_us":{"mean":2,"p50":1,"max":9},` +
			`"distribution":[{"percent":0,"us":0},{"percent":100,"us":9}],"percentile":{"percent":7,"us":1}`)},
		{run(`"label":"<script>\u001b[2J","options":["\u202e"],"rails":[{"name":"\n"}],"bandwidth_mib_s":1`)},
	} {
		f.Add([]byte(`{"weft":{"format_version":1,"results":[` + strings.Join(runs, ",") + `]}}`))
	}
	f.Add([]byte("{\ntest_info: {"))
	f.Add([]byte("{\ntest_info: {\ntest: Send_BW_Test,\n},\nresults: {\nMsgSize: 2,\nMsgRate: 1e300,\n},\n}"))
	f.Add([]byte(`{"format_version":1,"ranks":[{"host":"a"},{"rank":1,"host":"\u001b"}],` +
		`"pairs":[{"to":1,"from_device":"\n","transport":"tcp","bandwidth_mib_s":1},{"from":1,"status":"failed"}]}`))
	f.Add([]byte("\xff\xfe{\x00}\x00"))

	path := filepath.Join(f.TempDir(), "file.json")
	read := func(t *testing.T, text []byte) (results.Stored, error) {
		if err := os.WriteFile(path, text, 0o600); err != nil {
			t.Fatal(err)
		}
		return results.ReadFile(path)
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		d, err := read(t, text)
		testtext.Printable(t, err)
		if err != nil {
			return
		}
		var saved, twice bytes.Buffer
		must(t, d.WriteJSON(&saved))
		again, err := read(t, saved.Bytes())
		must(t, err)
		must(t, again.WriteJSON(&twice))
		if !bytes.Equal(saved.Bytes(), twice.Bytes()) {
			t.Fatalf("saving changed\n%s\ninto\n%s", &saved, &twice)
		}
		checkComparisons(t, d)
		checkPage(t, d.Document)
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func checkComparisons(t *testing.T, d results.Stored) {
	whole, first, second := compare.File{Stored: d}, compare.File{}, compare.File{Stored: d}
	first.Results, second.Results = d.Results[:len(d.Results)/2], d.Results[len(d.Results)/2:]
	if r := compare.Files(whole, whole, compare.Options{}); r.Regressed || r.Count(compare.Improvement) > 0 {
		t.Fatalf("the file differs from itself: %+v", r)
	}
	for _, before := range []compare.File{whole, first} {
		var text, object strings.Builder
		r := compare.Files(before, second, compare.Options{Threshold: 5})
		must(t, r.WriteText(&text, quantity.Gigabits))
		must(t, r.WriteJSON(&object))
		testtext.Lines(t, text.String())
	}
}

// The template escapes angle brackets in a file's text, so each of these is the page's own.
var (
	element  = regexp.MustCompile(`<(\w+)[^>]*>`)
	position = regexp.MustCompile(` (?:c?[xy][12]?|points|d|style|width|height)="[^"]*(?:NaN|Inf|ZgotmplZ)`)
)

func checkPage(t *testing.T, d results.Document) {
	var page strings.Builder
	must(t, d.WriteHTML(&page))
	_, body, _ := strings.Cut(page.String(), "</style>")
	testtext.Lines(t, strings.ReplaceAll(body, "\t", " "))
	for _, m := range element.FindAllStringSubmatch(body, -1) {
		if slices.Contains([]string{"script", "img", "iframe", "link"}, m[1]) || position.MatchString(m[0]) {
			t.Fatalf("the page has %s", m[0])
		}
	}
}
