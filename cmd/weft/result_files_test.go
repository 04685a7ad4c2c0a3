package main

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
)

// sizesIn returns the size of the first result in each file that has the path, or a number after it.
func sizesIn(t *testing.T, path string) (sizes []int) {
	t.Helper()
	names, _ := filepath.Glob(path + "*")
	for _, name := range names {
		s, err := results.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		sizes = append(sizes, s.Results[0].Size)
	}
	return slices.Sorted(slices.Values(sizes))
}

func TestFourRunsThatWriteOnePathLeaveFourResults(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	line := func(size int) string {
		return fmt.Sprintf("perf --spawn -t tag_bw -n 10 -s %d --save %s/run.json --html %[2]s/run.html", size, dir)
	}
	var runs []*command
	for size := 1; size <= 4; size++ {
		runs = append(runs, start(t, line(size)))
	}
	notes := ""
	for _, run := range runs {
		notes += run.wait(0)
	}
	files, _ := os.ReadDir(dir)
	sizes := sizesIn(t, dir+"/run.json")
	if !slices.Equal(sizes, []int{1, 2, 3, 4}) || len(files) != 8 || strings.Count(notes, " is kept as ") != 6 {
		t.Errorf("the files are %v, of the sizes %v, and the notes\n%s", files, sizes, notes)
	}

	if notes := start(t, line(5)+" -q").wait(0); notes != "" {
		t.Errorf("with -q it said %q", notes)
	}
	if s, err := results.ReadFile(dir + "/run.json"); err != nil || s.Results[0].Size != 5 {
		t.Errorf("after another run, the path has %+v, %v", s.Results, err)
	}
}
