package container

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestNumberedAgreesWithAMap(t *testing.T) {
	var table Numbered[int]
	want, random := map[uint64]*int{}, rand.New(rand.NewPCG(1, 2))
	for range 50_000 {
		number := random.Uint64N(3 * mostRecent)
		switch item := table.Get(number); {
		case item != want[number] || table.Len() != len(want):
			t.Fatalf("%d gives %p of %d items, want %p of %d", number, item, table.Len(), want[number], len(want))
		case item == nil:
			want[number] = new(int)
			table.Add(number, want[number])
		default:
			delete(want, number)
			table.Remove(number)
		}
	}
	if !slices.Equal(table.Numbers(), slices.Sorted(maps.Keys(want))) {
		t.Error("the numbers differ")
	}
}
