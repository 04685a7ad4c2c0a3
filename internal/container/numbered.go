package container

import (
	"maps"
	"slices"
)

// Numbered finds items by numbers that are mostly consecutive. Most items stay briefly, so a small array holds
// nearly all of them, and a map the rest.
type Numbered[T any] struct {
	recent *[recentItems]numbered[T]
	older  map[uint64]*T
	count  int
}

const recentItems = 64

type numbered[T any] struct {
	number uint64
	item   *T
}

// Len returns the number of items.
func (t *Numbered[T]) Len() int { return t.count }

// Add adds an item whose number is not in use.
func (t *Numbered[T]) Add(number uint64, item *T) {
	if t.recent == nil {
		t.recent, t.older = new([recentItems]numbered[T]), map[uint64]*T{}
	}
	if slot := &t.recent[number%recentItems]; slot.item == nil {
		*slot = numbered[T]{number, item}
	} else {
		t.older[number] = item
	}
	t.count++
}

// Get returns the item with that number, or nil.
func (t *Numbered[T]) Get(number uint64) *T {
	if t.count == 0 {
		return nil
	}
	if slot := &t.recent[number%recentItems]; slot.item != nil && slot.number == number {
		return slot.item
	}
	return t.older[number]
}

// Remove takes out the item with that number. There must be one.
func (t *Numbered[T]) Remove(number uint64) {
	t.count--
	if slot := &t.recent[number%recentItems]; slot.item != nil && slot.number == number {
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
