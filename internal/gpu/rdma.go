package gpu

import (
	"errors"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
)

var _ mrcache.GPU = (*Device)(nil)

var (
	errManagedRDMA = errors.New("a network device cannot reach managed memory")
	errNoDMABuf    = errors.New("the GPU's driver exports no dma-buf, " +
		"which takes NVIDIA's open kernel modules and Linux 5.12")
	errNoFlush = errors.New("the GPU can neither order nor flush another device's writes")
)

// Locate implements mrcache.GPU. Memory from CUDA's stream-ordered and virtual-memory allocators is not steady:
// parts of it can be remapped while the allocation keeps its ID.
func (d *Device) Locate(a *mem.Allocation) (e mem.Export, steady bool, err error) {
	if err := a.Err(); err != nil {
		return e, false, err
	}
	p, err := d.allocationOf(a)
	switch {
	case err != nil:
		return e, false, err
	case p.Managed:
		return e, false, errManagedRDMA
	}
	return mem.Export{ID: p.ID, Base: p.Base, Size: p.Size}, p.Exportable || p.Host != nil, nil
}

// Identifies implements mrcache.GPU.
func (d *Device) Identifies(address uintptr, id uint64) bool {
	p, _ := d.describe(address)
	return p.ID == id
}

// DMABuf implements mrcache.GPU.
func (d *Device) DMABuf(address uintptr, size int) (fd int, err error) {
	return d.ExportDMABuf(address, size, false)
}

// ExportDMABuf is DMABuf with the choice that libcuda.DMABuf describes.
func (d *Device) ExportDMABuf(address uintptr, size int, overPCIe bool) (fd int, err error) {
	if !d.rdma.DMABuf {
		return -1, errNoDMABuf
	}
	err = d.doWatched(func() (err error) { fd, err = libcuda.DMABuf(address, size, overPCIe); return err })
	return fd, err
}

// Index returns the Ordinal, for a libfabric provider that registers the memory.
func (d *Device) Index() int { return d.Ordinal }

// PCIAddress says where the GPU is on the bus.
func (d *Device) PCIAddress() string { return d.address }

// Ordered implements mrcache.GPU.
func (d *Device) Ordered() bool { return d.rdma.Ordered }

// Settle implements mrcache.GPU.
func (d *Device) Settle() error {
	if !d.rdma.CanFlush {
		return errNoFlush
	}
	return d.doWatched(libcuda.FlushRemoteWrites)
}
