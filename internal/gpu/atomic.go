package gpu

import (
	_ "embed"

	"github.com/weftcomm/weft/internal/mem"
)

//go:embed atomic.ptx
var atomicPTX string

// Atomic enqueues the kernel of atomic.cu, which makes a atomic with the program's kernels too. A swap whose
// old value is not wanted is only a store. The stream makes that by itself, which spares it a wait for the
// program's kernels, or for a switch from another process's context.
func (q *Queue) Atomic(word uintptr, a mem.Atomic, old uintptr) error {
	if q.err != nil {
		return q.err
	}
	isStore := a.Op == mem.Swap && old == 0 && q.device.streamsCanWrite(word)
	return q.device.Enqueue(func() error {
		switch {
		case isStore && a.Size == 4:
			return q.stream.Write32(word, uint32(a.Value))
		case isStore:
			return q.stream.Write(word, a.Value)
		}
		return q.stream.Launch(q.device.atomic, 1, 1,
			uint64(word), uint64(a.Size), uint64(a.Op), a.Value, a.Compare, uint64(old))
	})
}

// streamsCanWrite reports whether cuStreamWriteValue takes an address, which it does not in managed memory.
func (d *Device) streamsCanWrite(address uintptr) bool {
	p, err := d.describe(address)
	return err == nil && !p.Managed
}
