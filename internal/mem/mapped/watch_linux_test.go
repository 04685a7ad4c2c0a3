package mapped

import (
	"slices"
	"testing"
)

func TestWritesAreMarkedAndReportedOnceForEachWatch(t *testing.T) {
	m, err := Allocate(1<<20, false, true)
	if err != nil {
		t.Fatal(err)
	}
	defer m.Free()
	v, err := Open(m.File, len(m.Data), true, new(Quota))
	if err != nil {
		t.Fatal(err)
	}
	defer v.Close()
	type write struct{ lo, hi int }
	for name, c := range map[string]struct {
		writes     []write
		words      []int
		everywhere bool
	}{
		"outside the range":      {writes: []write{{0, 4096}, {8192, 9000}}},
		"words":                  {writes: []write{{4096, 4104}, {5004, 5008}}, words: []int{4096, 5000}},
		"across two words":       {writes: []write{{4103, 4105}}, words: []int{4096, 4104}},
		"a long one, at an edge": {writes: []write{{0, 4104}}, words: []int{4096}},
		"a long one":             {writes: []write{{5000, 6000}}, everywhere: true},
	} {
		m.Watch(4096, 8192)
		for i, w := range c.writes {
			if got, want := v.Wakes(w.lo, w.hi), i == 0 && (c.words != nil || c.everywhere); got != want {
				t.Errorf("%s: Wakes is %v after write %d", name, got, i)
			}
		}
		var got, want []int
		for _, offset := range c.words {
			want = append(want, Bucket(offset))
		}
		slices.Sort(want)
		everywhere := m.TakeMarks(func(bucket int) { got = append(got, bucket) })
		if everywhere != c.everywhere || !slices.Equal(got, want) {
			t.Errorf("%s: the marks are %v and %v, want %v and %v", name, got, everywhere, want, c.everywhere)
		}
		if m.TakeMarks(func(int) { t.Errorf("%s: a bucket stays marked", name) }) {
			t.Errorf("%s: the whole stays marked", name)
		}
	}
}
