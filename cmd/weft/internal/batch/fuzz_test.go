package batch

import (
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testtext"
)

// What a file is read as is printable, and reads the same when it is written out again.
func FuzzFile(f *testing.F) {
	for _, seed := range []string{
		clean, "\ufeffa -s 8 # b\r\nc\u00a0-V\r", "\xff\xfea\x00 \x00-\x00U\x00", "\xfe\xff\x00a\xd8\x00",
		"a\x1b[2J", "#\xf6", "\ufeff\xcc \xab",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		lines, err := parse("f", strings.NewReader(text))
		testtext.Printable(t, err, lines)
		if err != nil {
			return
		}
		var plain strings.Builder
		for _, line := range lines {
			if line.Label == "" || len(line.Label) > maxLabel {
				t.Fatalf("%s has the label %q", line.Place, line.Label)
			}
			plain.WriteString(strings.Join(append([]string{line.Label}, line.Args...), " ") + "\n")
		}
		again, err := parse("f", strings.NewReader(plain.String()))
		same := func(a, b Line) bool { return a.Label == b.Label && slices.Equal(a.Args, b.Args) }
		if err != nil || !slices.EqualFunc(lines, again, same) {
			t.Fatalf("%q became %q, %v", lines, again, err)
		}
	})
}
