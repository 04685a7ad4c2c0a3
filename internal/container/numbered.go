package container

import (
	"maps"
	"slices"
)

// Numbered finds items by numbers that are mostly consecutive. Most items stay briefly, so an array holds
// nearly all of them, and a map the rest.
type Numbered[T any] struct {
	recent []numbered[T] // Its length is a power of two.
	older  map[uint64]*T
	count  int
}

// The array doubles from the first of these lengths to the second, while it is half full.
const fewestRecent, mostRecent = 64, 4096

type numbered[T any] struct {
	number uint64
	item   *T
}

// Len returns the number of items.
func (t *Numbered[T]) Len() int { return t.count }

// Add adds an item whose number is not in use.
func (t *Numbered[T]) Add(number uint64, item *T) {
	if t.recent == nil {
		t.recent, t.older = make([]numbered[T], fewestRecent), map[uint64]*T{}
	}
	if t.count >= len(t.recent)/2 && len(t.recent) < mostRecent {
		t.grow()
	}
	if slot := t.slot(number); slot.item == nil {
		*slot = numbered[T]{number, item}
	} else {
		t.older[number] = item
	}
	t.count++
}

func (t *Numbered[T]) slot(number uint64) *numbered[T] {
	return &t.recent[number&uint64(len(t.recent)-1)]
}

// grow doubles the array. Items that had different slots still have.
func (t *Numbered[T]) grow() {
	old := t.recent
	t.recent = make([]numbered[T], 2*len(old))
	for _, entry := range old {
		if entry.item != nil {
			*t.slot(entry.number) = entry
		}
	}
}

// Get returns the item with that number, or nil.
func (t *Numbered[T]) Get(number uint64) *T {
	if t.count == 0 {
		return nil
	}
	if slot := t.slot(number); slot.item != nil && slot.number == number {
		return slot.item
	}
	return t.older[number]
}

// Remove takes out the item with that number. There must be one.
func (t *Numbered[T]) Remove(number uint64) {
	t.count--
	if slot := t.slot(number); slot.item != nil && slot.number == number {
		slot.item = nil
	} else {
		delete(t.older, number)
	}
}

// Numbers lists the numbers that are in use, in rising order.
func (t *Numbered[T]) Numbers() []uint64 {
	if t.count == 0 {
		return nil
	}
	numbers := slices.Collect(maps.Keys(t.older))
	for _, slot := range t.recent {
		if slot.item != nil {
			numbers = append(numbers, slot.number)
		}
	}
	slices.Sort(numbers)
	return numbers
}
