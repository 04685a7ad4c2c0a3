package proto

import "iter"

// list is a doubly linked list whose nodes lie inside their items, so that it
// never allocates. Nodes do not point back to it, so it can be a map's value.
type list[T any] struct {
	head, tail *node[T]
	len        int
}

type node[T any] struct {
	prev, next *node[T]
	item       *T
}

func (l *list[T]) empty() bool { return l.head == nil }

func (l *list[T]) first() *T {
	if l.head == nil {
		return nil
	}
	return l.head.item
}

func (l *list[T]) push(n *node[T]) {
	l.len++
	n.prev = l.tail
	if l.tail == nil {
		l.head = n
	} else {
		l.tail.next = n
	}
	l.tail = n
}

// insertBefore puts n ahead of next, or at the end if that is nil.
func (l *list[T]) insertBefore(n, next *node[T]) {
	if next == nil {
		l.push(n)
		return
	}
	l.len++
	n.prev, n.next = next.prev, next
	if next.prev == nil {
		l.head = n
	} else {
		next.prev.next = n
	}
	next.prev = n
}

func (l *list[T]) remove(n *node[T]) {
	l.len--
	if n.prev == nil {
		l.head = n.next
	} else {
		n.prev.next = n.next
	}
	if n.next == nil {
		l.tail = n.prev
	} else {
		n.next.prev = n.prev
	}
	n.prev, n.next = nil, nil
}

// upTo yields the first items, but no more than most.
func (l *list[T]) upTo(most int) iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for n, left := l.head, most; n != nil && left > 0 && yield(n.item); n = n.next {
			left--
		}
	}
}

// cutBefore drops the count nodes before n. If n is nil, those are all the nodes. The caller clears their links.
func (l *list[T]) cutBefore(n *node[T], count int) {
	l.len -= count
	l.head = n
	if n == nil {
		l.tail = nil
	} else {
		n.prev = nil
	}
}

// table is a map of lists that holds no empty list.
type table[K comparable, T any] map[K]list[T]

func (t table[K, T]) push(k K, n *node[T]) {
	l := t[k]
	l.push(n)
	t[k] = l
}

func (t table[K, T]) remove(k K, n *node[T]) {
	l := t[k]
	l.remove(n)
	if l.empty() {
		delete(t, k)
	} else {
		t[k] = l
	}
}

func (t table[K, T]) first(k K) *T {
	l := t[k]
	return l.first()
}

// FreeList keeps values for reuse. Its zero value is empty, and it does no locking.
type FreeList[T any] struct{ items []*T }

// Get returns a value as Put was given it, or else a new one.
func (l *FreeList[T]) Get() *T {
	last := len(l.items) - 1
	if last < 0 {
		return new(T)
	}
	v := l.items[last]
	l.items = l.items[:last]
	return v
}

// Put keeps v, unless the list holds limit values already.
func (l *FreeList[T]) Put(v *T, limit int) {
	if len(l.items) < limit {
		l.items = append(l.items, v)
	}
}

// fifo is a queue of values that reuses its memory.
type fifo[T any] struct {
	items []T
	taken int
}

func (q *fifo[T]) len() int { return len(q.items) - q.taken }

func (q *fifo[T]) peek() T { return q.items[q.taken] }

// last points to the newest item, if there is one.
func (q *fifo[T]) last() *T {
	if q.len() == 0 {
		return nil
	}
	return &q.items[len(q.items)-1]
}

func (q *fifo[T]) push(v T) {
	if len(q.items) == cap(q.items) && q.taken > len(q.items)/2 {
		n := copy(q.items, q.items[q.taken:])
		clear(q.items[n:])
		q.items, q.taken = q.items[:n], 0
	}
	q.items = append(q.items, v)
}

func (q *fifo[T]) pop() T {
	var zero T
	v := q.items[q.taken]
	q.items[q.taken] = zero
	q.taken++
	if q.taken == len(q.items) {
		q.items, q.taken = q.items[:0], 0
		if cap(q.items) > keptEntries {
			q.items = nil
		}
	}
	return v
}
