package gpumover

import "github.com/weftcomm/weft/internal/mem"

func (t *transfer) Apply(a mem.Atomic, fetch bool) {
	if t.open() {
		t.fault = t.pipe.Apply(t.buf, a, fetch)
		t.ticket = t.pipe.Ticket()
	}
}

func (t *transfer) Fetched() uint64 {
	if t.pipe == nil {
		return 0
	}
	return t.pipe.Fetched()
}
