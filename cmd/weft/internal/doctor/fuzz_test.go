package doctor

import (
	"maps"
	"slices"
	"testing"

	"github.com/weftcomm/weft/internal/testing/testtext"
)

// Whatever one of a host's files holds, each finding is printable and each fault has a cure.
func FuzzHost(f *testing.F) {
	healthy := newServer().MapFS
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(healthy)), func(name string) bool {
		return !healthy[name].Mode.IsRegular()
	})
	for i, name := range names {
		f.Add(uint(i), healthy[name].Data[:len(healthy[name].Data)/2])
	}
	f.Fuzz(func(t *testing.T, i uint, content []byte) {
		m := newServer()
		m.MapFS[names[i%uint(len(names))]].Data = content
		for _, found := range m.judge() {
			p := found.printable()
			testtext.Printable(t, p.Subject, p.Seen, p.Cure)
			if (p.Status == Warning || p.Status == Failure) && p.Cure == "" {
				t.Fatal(p)
			}
		}
	})
}
