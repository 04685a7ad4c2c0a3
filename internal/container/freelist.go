package container

// FreeList keeps values for reuse.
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
