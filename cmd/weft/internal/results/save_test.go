package results

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"
)

// save saves a text, and returns the notes.
func save(t *testing.T, s *Saver, path, text string) (notes string) {
	t.Helper()
	if err := s.Save(path, writing(text), func(note string) { notes += note }); err != nil {
		t.Error(err)
	}
	return notes
}

func TestThePathHasTheLatestRunAndTheOthersAreKept(t *testing.T) {
	t.Chdir(t.TempDir())
	must(t, os.WriteFile("out", nil, 0o600)) // An empty file, as from mktemp, is not worth keeping.
	for i, want := range []string{"", "The earlier out is kept as out.1", "The earlier out is kept as out.2"} {
		if got := save(t, new(Saver), "out", fmt.Sprint("run ", i)); got != want {
			t.Errorf("run %d says %q", i, got)
		}
		holds(t, "out", fmt.Sprint("run ", i))
	}
	holds(t, "out.1", "run 0")
	holds(t, "out.2", "run 1")
	lists(t, "out out.1 out.2")
	if info, _ := os.Stat("out.1"); info.Mode() != 0o600 {
		t.Errorf("a private file is kept with the mode %v", info.Mode())
	}
	if notes := save(t, new(Saver), os.DevNull, "text"); notes != "" {
		t.Error(notes)
	}
}

func TestRunsThatEndTogetherLoseNothing(t *testing.T) {
	t.Chdir(t.TempDir())
	var want, got []string
	var all sync.WaitGroup
	for i := range 16 {
		text := fmt.Sprintf("run %02d", i)
		want = append(want, text)
		all.Go(func() { save(t, new(Saver), "out", text) })
	}
	all.Wait()
	names, _ := filepath.Glob("*")
	for _, name := range names {
		text, _ := os.ReadFile(name)
		got = append(got, string(text))
	}
	slices.Sort(got)
	if !slices.Equal(got, want) {
		t.Errorf("%v hold %q", names, got)
	}
}

func TestARunThatSavesEachRowKeepsToOneFile(t *testing.T) {
	t.Chdir(t.TempDir())
	var first, second Saver
	notes := save(t, &first, "out", "a1") + save(t, &first, "out", "a2") + save(t, &second, "out", "b1") +
		save(t, &first, "out", "a3") + save(t, &second, "out", "b2")
	holds(t, "out", "b2")
	holds(t, "out.1", "a3")
	lists(t, "out out.1")
	if notes != "The earlier out is kept as out.1" {
		t.Error(notes)
	}
}

func TestPastTheLimitTheOldestFileGoes(t *testing.T) {
	t.Chdir(t.TempDir())
	for n := 1; n <= maxKept; n++ {
		must(t, os.WriteFile(numbered("out", n), nil, 0o666))
	}
	must(t, os.Chtimes("out.7", time.Time{}, time.Now().Add(-time.Hour)), os.WriteFile("out", []byte("old"), 0o666))
	save(t, new(Saver), "out", "new")
	holds(t, "out.7", "old")
	if names, _ := filepath.Glob("*"); len(names) != maxKept+1 {
		t.Errorf("there are %d files", len(names))
	}
}

func TestAFileThatCannotBeKeptIsNotReplacedInSilence(t *testing.T) {
	t.Chdir(t.TempDir())
	crowded := strings.Repeat("n", 255) // No number can be added to it.
	must(t, os.WriteFile(crowded, []byte("old"), 0o666))
	if notes := save(t, new(Saver), crowded, "new"); !strings.Contains(notes, "is replaced, and could not be kept") {
		t.Errorf("it says %q", notes)
	}
	holds(t, crowded, "new")
}
