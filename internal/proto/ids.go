package proto

import (
	"cmp"
	"iter"
	"maps"
	"math"
	"slices"
)

// byID finds operations by their ids. Ids are consecutive and most operations
// are brief, so a small array holds nearly all of them, and a map the rest.
type byID struct {
	recent *[64]*Op
	older  map[uint64]*Op
	count  int
}

func (t *byID) add(op *Op) {
	if t.recent == nil {
		t.recent, t.older = new([64]*Op), map[uint64]*Op{}
	}
	if slot := &t.recent[op.id%64]; *slot == nil {
		*slot = op
	} else {
		t.older[op.id] = op
	}
	t.count++
}

func (t *byID) get(id uint64) *Op {
	if t.count == 0 {
		return nil
	}
	if op := t.recent[id%64]; op != nil && op.id == id {
		return op
	}
	return t.older[id]
}

func (t *byID) remove(op *Op) {
	if slot := &t.recent[op.id%64]; *slot == op {
		*slot = nil
	} else {
		delete(t.older, op.id)
	}
	t.count--
}

// all lists the operations by id, so that a run does not depend on a map's order.
func (t *byID) all() []*Op { return t.oldest(t.count, nil) }

// oldest returns up to most operations in order of id. If keep is not nil, it returns only those that keep
// accepts. It takes time in proportion to the whole table.
func (t *byID) oldest(most int, keep func(*Op) bool) (ops []*Op) {
	if t.count == 0 {
		return nil
	}
	last := uint64(math.MaxUint64) // No higher id can still be among the oldest.
	trim := func() {
		slices.SortFunc(ops, func(a, b *Op) int { return cmp.Compare(a.id, b.id) })
		if len(ops) > most {
			ops, last = ops[:most], ops[most-1].id
		}
	}
	for _, part := range [...]iter.Seq[*Op]{slices.Values(t.recent[:]), maps.Values(t.older)} {
		for op := range part {
			if op != nil && op.id <= last && (keep == nil || keep(op)) {
				ops = append(ops, op)
				if len(ops) > 2*most {
					trim()
				}
			}
		}
	}
	trim()
	return ops
}
