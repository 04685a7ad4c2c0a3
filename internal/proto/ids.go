package proto

import (
	"cmp"
	"iter"
	"maps"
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
func (t *byID) all() []*Op {
	if t.count == 0 {
		return nil
	}
	ops := slices.AppendSeq(slices.Clone(t.recent[:]), maps.Values(t.older))
	ops = slices.DeleteFunc(ops, func(op *Op) bool { return op == nil })
	slices.SortFunc(ops, func(a, b *Op) int { return cmp.Compare(a.id, b.id) })
	return ops
}

// upTo yields those that keep accepts among the first few, in no order.
func (t *byID) upTo(most int, keep func(*Op) bool) iter.Seq[*Op] {
	return func(yield func(*Op) bool) {
		if t.count == 0 {
			return
		}
		left := most
		for _, ops := range [...]iter.Seq[*Op]{slices.Values(t.recent[:]), maps.Values(t.older)} {
			for op := range ops {
				if op == nil {
					continue
				}
				if left--; left < 0 || keep(op) && !yield(op) {
					return
				}
			}
		}
	}
}
