package mrcache

import (
	"os"
	"slices"
	"sort"

	"github.com/weftcomm/weft/internal/mem"
)

// Range is a range of addresses in the host's memory, or in a GPU's.
type Range struct {
	Address uintptr
	Size    int
	GPU     GPU // It is nil for host memory.
}

// GPU is a mem.Device whose memory a network device may be able to reach.
type GPU interface {
	// Locate describes the allocation that a lies in now. With steady set, the same
	// pages back all of it for as long as it has that ID.
	Locate(a *mem.Allocation) (e mem.Export, steady bool, err error)

	// Identifies reports whether the allocation at address has that ID still.
	Identifies(address uintptr, id uint64) bool

	// DMABuf returns a new descriptor for whole pages of the GPU's memory.
	DMABuf(address uintptr, size int) (fd int, err error)

	// Ordered reports whether kernels see another device's writes once those have completed. If not, Settle
	// makes the writes visible. On a GPU that cannot do that, Settle always fails.
	Ordered() bool
	Settle() error
}

// rangeOf returns the Range of a buffer that is one slice or is from Allocation.Slice.
func rangeOf(buf mem.Buffer) Range {
	if !buf.OnDevice() {
		return Range{Address: mem.AddressOf(buf.Host()), Size: buf.Len()}
	}
	return Range{buf.Address(), buf.Len(), gpuOf(buf)}
}

func gpuOf(buf mem.Buffer) GPU {
	gpu, _ := buf.Allocation().Device.(GPU)
	return gpu
}

// DMABuf returns a new descriptor for the pages of a GPU's Range, and the offset at which the Range begins there.
func (r Range) DMABuf() (fd, offset int, err error) {
	page := os.Getpagesize()
	offset = int(r.Address) % page
	fd, err = r.GPU.DMABuf(r.Address-uintptr(offset), (offset+r.Size+page-1)/page*page)
	return fd, offset, err
}

func (r Range) extent() Range { return r }

func (r Range) covers(inner Range) bool {
	return r.GPU == inner.GPU && inner.Address >= r.Address &&
		inner.Address+uintptr(inner.Size) <= r.Address+uintptr(r.Size)
}

type ranged interface {
	comparable
	extent() Range
}

// index is a list of ranges, sorted by their addresses. They may overlap.
type index[T ranged] []T

// lookBack bounds a search among ranges that overlap. A miss costs only speed.
const lookBack = 16

// after counts the items that begin at address or before it.
func (x index[T]) after(address uintptr) int {
	return sort.Search(len(x), func(i int) bool { return x[i].extent().Address > address })
}

func (x *index[T]) add(item T) { *x = slices.Insert(*x, x.after(item.extent().Address), item) }

func (x *index[T]) remove(item T) {
	for i := x.after(item.extent().Address) - 1; i >= 0; i-- {
		if (*x)[i] == item {
			*x = slices.Delete(*x, i, i+1)
			return
		}
	}
}

// find returns an item that covers r, and for which suits is true.
func (x index[T]) find(r Range, suits func(T) bool) (item T, found bool) {
	end := x.after(r.Address)
	for i := end - 1; i >= max(end-lookBack, 0); i-- {
		if x[i].extent().covers(r) && suits(x[i]) {
			return x[i], true
		}
	}
	return item, false
}
