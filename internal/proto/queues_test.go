package proto

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// Both queues must give what a walk from the oldest entry would.

func drawPattern(t *rapid.T) (tag, ignore uint64) {
	// There are more masks than maxIndexes.
	draw := func(label string) uint64 { return rapid.Uint64Range(0, 31).Draw(t, label) }
	return draw("tag"), draw("ignore") & draw("and")
}

func TestPostingsAgreeWithAWalk(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var q postedQueue
		var model []*Op
		posts := uint64(0)
		remove := func(i int) {
			q.remove(model[i])
			model = slices.Delete(model, i, i+1)
		}
		t.Repeat(map[string]func(*rapid.T){
			"post": func(t *rapid.T) {
				for range rapid.IntRange(1, 12).Draw(t, "count") {
					posts++
					op := &Op{turn: turn{own: posts}}
					op.Tag, op.ignore = drawPattern(t)
					op.place.Item = op
					q.add(op)
					model = append(model, op)
				}
			},
			"cancel": func(t *rapid.T) {
				if len(model) > 0 {
					remove(rapid.IntRange(0, len(model)-1).Draw(t, "index"))
				}
			},
			"arrive": func(t *rapid.T) {
				for range 8 {
					tag, _ := drawPattern(t)
					want := slices.IndexFunc(model, func(op *Op) bool { return op.matches(tag) })
					if got := slices.Index(model, q.find(tag)); got != want {
						t.Fatalf("tag %d found receive %d, want %d", tag, got, want)
					}
					if want >= 0 {
						remove(want)
					}
				}
			},
		})
		for len(model) > 0 {
			remove(0)
		}
		if len(q.buckets)+len(q.masks) > 0 || !q.order.Empty() {
			t.Fatal("an empty queue keeps entries")
		}
	})
}

func TestArrivalsAgreeWithAWalk(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var q unexpectedQueue
		var model []*message
		arrivals := uint64(0)
		remove := func(i int) {
			q.remove(&model[i].inConn)
			model[i].free()
			model = slices.Delete(model, i, i+1)
		}
		t.Repeat(map[string]func(*rapid.T){
			"arrive": func(t *rapid.T) {
				for range rapid.IntRange(1, 20).Draw(t, "count") {
					arrivals++
					m := newMessage(0)
					m.serial = arrivals
					m.tag, _ = drawPattern(t)
					q.insert(&m.inConn)
					model = append(model, m)
				}
			},
			"withdraw": func(t *rapid.T) {
				if len(model) > 0 {
					remove(rapid.IntRange(0, len(model)-1).Draw(t, "index"))
				}
			},
			"give back": func(t *rapid.T) {
				if len(model) > 0 {
					m := model[rapid.IntRange(0, len(model)-1).Draw(t, "index")]
					q.remove(&m.inConn)
					q.insert(&m.inConn)
				}
			},
			"receive": func(t *rapid.T) {
				for range 12 {
					tag, ignore := drawPattern(t)
					want := slices.IndexFunc(model, func(m *message) bool { return (m.tag^tag)&^ignore == 0 })
					if got := slices.Index(model, q.find(tag, ignore)); got != want {
						t.Fatalf("tag %d under %d found message %d, want %d", tag, ignore, got, want)
					}
					if want >= 0 {
						remove(want)
					}
				}
			},
		})
		for len(model) > 0 {
			remove(0)
		}
		if slices.ContainsFunc(q.indexes, func(x *index) bool { return len(x.buckets) > 0 }) {
			t.Fatal("an empty queue keeps entries")
		}
	})
}

// BenchmarkMatch takes a random entry from a queue of each depth, and puts it back.
func BenchmarkMatch(b *testing.B) {
	for _, depth := range []uint64{1, 100, 100_000} {
		b.Run(fmt.Sprint("posted/", depth), func(b *testing.B) {
			var q postedQueue
			for tag := range depth {
				op := &Op{Tag: tag}
				op.place.Item = op
				q.add(op)
			}
			for b.Loop() {
				op := q.find(rand.Uint64N(depth))
				q.remove(op)
				q.add(op)
			}
		})
		b.Run(fmt.Sprint("unmatched/", depth), func(b *testing.B) {
			var q unexpectedQueue
			for tag := range depth {
				m := newMessage(0)
				m.tag, m.serial = tag, tag
				q.insert(&m.inConn)
			}
			for serial := depth; b.Loop(); serial++ {
				m := q.find(rand.Uint64N(depth), 0)
				q.remove(&m.inConn)
				m.serial = serial
				q.insert(&m.inConn)
			}
		})
	}
}
