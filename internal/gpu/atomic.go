package gpu

import (
	_ "embed"
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/libcuda"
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
	isStore := a.Op == mem.Swap && old == 0
	switch {
	case isStore && q.device.streamsCanWrite(word):
		return q.enqueue(func(stream libcuda.Stream) error {
			if a.Size == 4 {
				return stream.Write32(word, uint32(a.Value))
			}
			return stream.Write(word, a.Value)
		})
	case q.device.ptxErr == nil:
		return q.enqueue(func(stream libcuda.Stream) error {
			return stream.Launch(q.device.atomic, 1, 1,
				uint64(word), uint64(a.Size), uint64(a.Op), a.Value, a.Compare, uint64(old))
		})
	case isStore:
		return q.copyWord(word, a)
	}
	return q.device.NoAtomics()
}

// copyWord stores a's value with one copy, where neither the stream nor a kernel can store it.
func (q *Queue) copyWord(word uintptr, a mem.Atomic) error {
	chunk, err := q.device.Chunk()
	if err != nil {
		return err
	}
	q.lists = append(q.lists, copyList{chunk, q.issued.Load() + 1})
	a.Apply(chunk.Host)
	return q.Copy([]mem.Move{{Dst: word, Src: chunk.Address, Len: int(a.Size)}})
}

// NoAtomics implements mem.Device.
func (d *Device) NoAtomics() error {
	if d.ptxErr != nil {
		return fmt.Errorf("atomic operations on a GPU need a kernel (%w): %w", d.ptxErr, errors.ErrUnsupported)
	}
	return nil
}

// streamsCanWrite reports whether cuStreamWriteValue takes an address, which it does not in managed memory.
func (d *Device) streamsCanWrite(address uintptr) bool {
	p, err := d.describe(address)
	return err == nil && !p.Managed
}
