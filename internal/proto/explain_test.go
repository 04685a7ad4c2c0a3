package proto

import (
	"slices"
	"testing"
	"time"
)

func TestSpansAreBrief(t *testing.T) {
	for d, want := range map[time.Duration]string{
		999 * time.Millisecond: "999 ms", 1240 * time.Millisecond: "1.2 s", 31900 * time.Millisecond: "31 s",
		time.Hour: "60 min", 100 * time.Hour: "100 h",
	} {
		if got := Span(d); got != want {
			t.Errorf("%v is %q, want %q", d, got, want)
		}
	}
}

func TestOldestAreFoundAmongMany(t *testing.T) {
	var table byID
	for i := range uint64(1000) {
		table.add(&Op{id: i*7919%1000 + 1})
	}
	var ids []uint64
	for _, op := range table.oldest(3, func(op *Op) bool { return op.id%2 == 0 }) {
		ids = append(ids, op.id)
	}
	if !slices.Equal(ids, []uint64{2, 4, 6}) {
		t.Fatal(ids)
	}
}
