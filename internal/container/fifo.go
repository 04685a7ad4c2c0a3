package container

// KeptEntries is the size of the largest queue or map that keeps its memory once it is empty.
const KeptEntries = 1024

// FIFO is a queue of values that reuses its memory.
type FIFO[T any] struct {
	items []T
	taken int
}

// Len returns the number of values.
func (q *FIFO[T]) Len() int { return len(q.items) - q.taken }

// At points to the value that has i before it.
func (q *FIFO[T]) At(i int) *T { return &q.items[q.taken+i] }

// Peek returns the oldest value. There must be one.
func (q *FIFO[T]) Peek() T { return *q.At(0) }

// Last points to the newest value, if there is one.
func (q *FIFO[T]) Last() *T {
	if q.Len() == 0 {
		return nil
	}
	return &q.items[len(q.items)-1]
}

// Push adds v.
func (q *FIFO[T]) Push(v T) {
	if len(q.items) == cap(q.items) && q.taken > len(q.items)/2 {
		n := copy(q.items, q.items[q.taken:])
		clear(q.items[n:])
		q.items, q.taken = q.items[:n], 0
	}
	q.items = append(q.items, v)
}

// Pop removes the oldest value and returns it. There must be one.
func (q *FIFO[T]) Pop() T {
	var zero T
	v := q.items[q.taken]
	q.items[q.taken] = zero
	q.taken++
	if q.taken == len(q.items) {
		q.items, q.taken = q.items[:0], 0
		if cap(q.items) > KeptEntries {
			q.items = nil
		}
	}
	return v
}
