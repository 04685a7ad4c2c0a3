package proto

import (
	"slices"

	"github.com/weftcomm/weft/internal/container"
)

const (
	// scanDepth is how far a search walks a queue before it uses an index.
	// Traffic that matches in order never builds one.
	scanDepth = 6
)

// postedQueue holds posted receives, and is searched by a message's tag. A search costs one look-up for
// each distinct mask in the queue, whatever its length.
type postedQueue struct {
	order     container.List[Op]
	unindexed *container.Node[Op] // This receive and all after it are not in buckets yet.
	buckets   container.Table[pattern, Op]
	masks     []maskUse
	grown     bool // At some time, buckets has been larger than container.KeptEntries.
}

type pattern struct{ tag, ignore uint64 }

type maskUse struct {
	ignore uint64
	ops    int
}

func (op *Op) pattern() pattern { return pattern{op.Tag &^ op.ignore, op.ignore} }

func (q *postedQueue) add(op *Op) {
	q.order.Push(&op.place)
	if q.unindexed == nil {
		q.unindexed = &op.place
	}
}

// find returns the oldest receive that tag matches.
func (q *postedQueue) find(tag uint64) *Op {
	n := q.order.Head
	for range scanDepth {
		if n == nil {
			return nil
		}
		if n.Item.matches(tag) {
			return n.Item
		}
		n = n.Next
	}
	return q.lookUp(tag)
}

func (q *postedQueue) lookUp(tag uint64) (oldest *Op) {
	for ; q.unindexed != nil; q.unindexed = q.unindexed.Next {
		q.addToIndex(q.unindexed.Item)
	}
	for _, m := range q.masks {
		op := q.buckets.First(pattern{tag &^ m.ignore, m.ignore})
		if op != nil && (oldest == nil || op.turn.before(oldest.turn)) {
			oldest = op
		}
	}
	return oldest
}

func (q *postedQueue) addToIndex(op *Op) {
	if q.buckets == nil {
		q.buckets = container.Table[pattern, Op]{}
	}
	op.bucket.Item, op.indexed = op, true
	q.buckets.Push(op.pattern(), &op.bucket)
	q.grown = q.grown || len(q.buckets) > container.KeptEntries
	if i := q.mask(op.ignore); i >= 0 {
		q.masks[i].ops++
	} else {
		q.masks = append(q.masks, maskUse{op.ignore, 1})
	}
}

func (q *postedQueue) remove(op *Op) {
	if q.unindexed == &op.place {
		q.unindexed = op.place.Next
	}
	q.order.Remove(&op.place)
	if op.indexed {
		q.removeFromIndex(op)
	}
}

func (q *postedQueue) removeFromIndex(op *Op) {
	op.indexed = false
	q.buckets.Remove(op.pattern(), &op.bucket)
	i := q.mask(op.ignore)
	q.masks[i].ops--
	if q.masks[i].ops == 0 {
		q.masks = slices.Delete(q.masks, i, i+1)
	}
	if q.grown && len(q.buckets) == 0 {
		q.buckets, q.grown = nil, false
	}
}

func (q *postedQueue) mask(ignore uint64) int {
	return slices.IndexFunc(q.masks, func(m maskUse) bool { return m.ignore == ignore })
}
