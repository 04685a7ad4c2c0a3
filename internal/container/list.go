// Package container has the lists and queues that the fast paths need, which allocate nothing once they are in use.
// Their zero values are empty, and none of them does any locking.
package container

import "iter"

// List is a doubly linked list whose nodes lie inside their items. Nodes do not point back to it, so it can be
// a map's value. Only its methods change its fields.
type List[T any] struct {
	Head, Tail *Node[T]
	Len        int
}

// Node is an item's place in a List. The item's owner sets Item.
type Node[T any] struct {
	Prev, Next *Node[T]
	Item       *T
}

// Empty reports whether l has no node.
func (l *List[T]) Empty() bool { return l.Head == nil }

// First returns the first item, or nil.
func (l *List[T]) First() *T {
	if l.Head == nil {
		return nil
	}
	return l.Head.Item
}

// Push puts n at the end.
func (l *List[T]) Push(n *Node[T]) {
	l.Len++
	n.Prev = l.Tail
	if l.Tail == nil {
		l.Head = n
	} else {
		l.Tail.Next = n
	}
	l.Tail = n
}

// InsertBefore puts n ahead of next, or at the end if that is nil.
func (l *List[T]) InsertBefore(n, next *Node[T]) {
	if next == nil {
		l.Push(n)
		return
	}
	l.Len++
	n.Prev, n.Next = next.Prev, next
	if next.Prev == nil {
		l.Head = n
	} else {
		next.Prev.Next = n
	}
	next.Prev = n
}

// Remove takes out n, which is in l.
func (l *List[T]) Remove(n *Node[T]) {
	l.Len--
	if n.Prev == nil {
		l.Head = n.Next
	} else {
		n.Prev.Next = n.Next
	}
	if n.Next == nil {
		l.Tail = n.Prev
	} else {
		n.Next.Prev = n.Prev
	}
	n.Prev, n.Next = nil, nil
}

// UpTo yields the first items, but no more than most.
func (l *List[T]) UpTo(most int) iter.Seq[*T] {
	return func(yield func(*T) bool) {
		for n, left := l.Head, most; n != nil && left > 0 && yield(n.Item); n = n.Next {
			left--
		}
	}
}

// CutBefore drops the count nodes before n. If n is nil, those are all the nodes. The caller clears their links.
func (l *List[T]) CutBefore(n *Node[T], count int) {
	l.Len -= count
	l.Head = n
	if n == nil {
		l.Tail = nil
	} else {
		n.Prev = nil
	}
}

// Table is a map of lists that holds no empty list. Unlike the other containers, it must be made before a Push.
type Table[K comparable, T any] map[K]List[T]

// Push puts n at the end of k's list.
func (t Table[K, T]) Push(k K, n *Node[T]) {
	l := t[k]
	l.Push(n)
	t[k] = l
}

// Remove takes n out of k's list.
func (t Table[K, T]) Remove(k K, n *Node[T]) {
	l := t[k]
	l.Remove(n)
	if l.Empty() {
		delete(t, k)
	} else {
		t[k] = l
	}
}

// First returns the first item of k's list, or nil.
func (t Table[K, T]) First(k K) *T {
	l := t[k]
	return l.First()
}
