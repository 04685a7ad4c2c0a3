package mesh

import (
	"regexp"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testtext"
)

// faulty has a slow pair from 1 to 2, and a dead link between 0 and the last rank but one.
func faulty(t *testing.T, m *model) *Report {
	m.harm = func(e edge, alone bool, o *outcome) {
		narrow(func(a, b int) bool { return a == 1 && b == 2 })(e, alone, o)
		dead(func(a, b int) bool { return a == 0 && b == m.size-2 })(e, alone, o)
	}
	return m.run(t, Thresholds{})
}

func drawn(t *testing.T, r *Report, terminal Terminal) string {
	t.Helper()
	var b strings.Builder
	if err := r.WriteText(&b, terminal); err != nil {
		t.Fatal(err)
	}
	return b.String()
}

func TestTheMapReadsWithoutColour(t *testing.T) {
	r := faulty(t, &model{size: 5, names: []string{"a", "b", "c", "d", ""}})
	const want = `
           0       1       2       3       4
   0           1,000   1,000       x       -
   1   1,000             200#  1,000       -
   2   1,000   1,000           1,000       -
   3       x   1,000   1,000               -
   4       -       -       -       -
`
	plain, coloured := drawn(t, r, Terminal{Width: 80}), drawn(t, r, Terminal{Width: 80, Colour: true})
	if !strings.Contains(plain, want) || !strings.Contains(plain, "Link 1 → 2 (b → c) is slow") {
		t.Errorf("the text is\n%s", plain)
	}
	bare := regexp.MustCompile("\x1b\\[[0-9;]*m").ReplaceAllString(coloured, "")
	bare = regexp.MustCompile(" *\n").ReplaceAllString(bare, "\n")
	if bare != plain || coloured == plain {
		t.Errorf("in colour the text is\n%s", coloured)
	}
}

func TestALargeMapFitsAndKeepsItsWorstCells(t *testing.T) {
	r := faulty(t, &model{size: 80, perHost: 8})
	for width, rows := range map[int]int{100: 80, 80: 40, 1: 27} {
		text := drawn(t, r, Terminal{Width: width})
		grid := strings.Split(strings.Split(text, "\n\n")[1], "\n")[1:]
		for _, line := range grid {
			if len(line) > max(width, leastWidth) {
				t.Errorf("a line is wider than %d: %q", width, line)
			}
		}
		all := strings.Join(grid, "")
		if len(grid) != rows+1 || strings.Count(all, "#") != 1 || strings.Count(all, "x") != 2 {
			t.Errorf("at a width of %d the text is\n%s", width, text)
		}
	}
}

func TestHostNamesStayText(t *testing.T) {
	r := faulty(t, &model{size: 5, names: []string{"a", `"><script>alert(1)</script>`, "\x1b[2J\u202e", "d", "e"}})
	testtext.Lines(t, drawn(t, r, Terminal{Width: 80}))
	var b strings.Builder
	if err := r.WriteHTML(&b); err != nil {
		t.Fatal(err)
	}
	page := b.String()
	testtext.Lines(t, page)
	loads := regexp.MustCompile(`src=|href=|url\(|@import`).MatchString(page)
	if strings.Contains(page, "<script") || !strings.Contains(page, "&lt;script&gt;") ||
		strings.Contains(page, "ZgotmplZ") || strings.Count(page, `<td class="accused"`) != 1 || loads {
		t.Errorf("the page is\n%s", page)
	}
}
