package proto

import "slices"

const (
	// scanDepth is how far a search walks a queue before it uses an index.
	// Traffic that matches in order never builds one.
	scanDepth = 6

	// keptEntries is the largest index or queue that is kept once it is empty.
	keptEntries = 1024
)

// postings is a queue of receives, searched by a message's tag. A search costs
// one look-up for each distinct mask in the queue, whatever its length.
type postings struct {
	order   list[Op]
	unfiled *node[Op] // this one and all after it are not in buckets yet
	buckets table[pattern, Op]
	masks   []maskUse
	grown   bool // buckets has been larger than keptEntries
}

type pattern struct{ tag, ignore uint64 }

type maskUse struct {
	ignore uint64
	ops    int
}

func (op *Op) pattern() pattern { return pattern{op.Tag &^ op.ignore, op.ignore} }

func (q *postings) add(op *Op) {
	q.order.push(&op.place)
	if q.unfiled == nil {
		q.unfiled = &op.place
	}
}

// find returns the oldest receive that tag matches.
func (q *postings) find(tag uint64) *Op {
	n := q.order.head
	for range scanDepth {
		if n == nil {
			return nil
		}
		if n.item.matches(tag) {
			return n.item
		}
		n = n.next
	}
	return q.lookUp(tag)
}

func (q *postings) lookUp(tag uint64) (oldest *Op) {
	for ; q.unfiled != nil; q.unfiled = q.unfiled.next {
		q.file(q.unfiled.item)
	}
	for _, m := range q.masks {
		op := q.buckets.first(pattern{tag &^ m.ignore, m.ignore})
		if op != nil && (oldest == nil || op.id < oldest.id) {
			oldest = op
		}
	}
	return oldest
}

func (q *postings) file(op *Op) {
	if q.buckets == nil {
		q.buckets = table[pattern, Op]{}
	}
	op.bucket.item, op.filed = op, true
	q.buckets.push(op.pattern(), &op.bucket)
	q.grown = q.grown || len(q.buckets) > keptEntries
	if i := q.mask(op.ignore); i >= 0 {
		q.masks[i].ops++
	} else {
		q.masks = append(q.masks, maskUse{op.ignore, 1})
	}
}

func (q *postings) remove(op *Op) {
	if q.unfiled == &op.place {
		q.unfiled = op.place.next
	}
	q.order.remove(&op.place)
	if op.filed {
		q.unfile(op)
	}
}

func (q *postings) unfile(op *Op) {
	op.filed = false
	q.buckets.remove(op.pattern(), &op.bucket)
	i := q.mask(op.ignore)
	q.masks[i].ops--
	if q.masks[i].ops == 0 {
		q.masks = slices.Delete(q.masks, i, i+1)
	}
	if q.grown && len(q.buckets) == 0 {
		q.buckets, q.grown = nil, false
	}
}

func (q *postings) mask(ignore uint64) int {
	return slices.IndexFunc(q.masks, func(m maskUse) bool { return m.ignore == ignore })
}
