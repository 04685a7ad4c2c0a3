package gpumover

import "github.com/weftcomm/weft/internal/mem"

func (t *transfer) Apply(a mem.Atomic, fetch bool) (begun bool) {
	if !t.open() {
		return false
	}
	if earlier := t.pipe.writing; earlier != nil {
		earlier.flush() // Its bytes came first, and must not overwrite the word later.
	}
	t.fault = t.pipe.Apply(t.buf, a, fetch)
	t.ticket = t.pipe.Ticket()
	return t.fault == nil
}

func (t *transfer) Fetched() uint64 {
	if t.pipe == nil {
		return 0
	}
	return t.pipe.Fetched()
}
