package gpu

import (
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// A program may send a buffer, or receive into it, as soon as cuMemcpy or cuMemset has returned. By default
// those calls can return while the legacy default stream is still at work, and neither Weft's CUDA streams, nor
// a peer's, nor an RDMA device is ordered with that stream. So Weft sets SYNC_MEMOPS, which makes the calls
// wait. Transfers then need not synchronize with the legacy stream, which may be parked on that same transfer.

// syncContext makes later calls of cuMemcpy and cuMemset wait, and waits for earlier ones. The GPU's context
// must be current, and no stream may be parked.
func syncContext() error {
	if libcuda.CanSyncContext() {
		err := libcuda.SyncContext()
		if err != nil {
			return err
		}
	}
	return libcuda.Legacy.Synchronize()
}

var (
	errOldDriver = fmt.Errorf("a driver before CUDA 12.1 cannot make cuMemcpy wait for memory of the pool "+
		"or virtual-memory allocators, so old bytes could be sent: %w", errors.ErrUnsupported)
	errOtherContext = errors.New("it is not of the GPU's primary context, " +
		"which is the only one whose blocking calls Weft can wait for")
	errCannotWait = errors.New("the context does not have CU_CTX_SYNC_MEMOPS set, and earlier copies cannot be " +
		"waited for while a stream is parked; wrap the memory before Enqueue, or keep that flag set")
)

// syncForeign ensures that earlier calls of cuMemcpy and cuMemset on another library's device memory have
// finished, and that later ones wait. The GPU's context must be current.
func (d *Device) syncForeign(p libcuda.Pointer) error {
	if p.Exportable {
		// The allocation's attribute stays set even if another library replaces the context's flags.
		err := libcuda.SyncAllocation(p.Base)
		if err != nil {
			return err
		}
	} else if !libcuda.CanSyncContext() {
		return errOldDriver
	}
	synced, err := libcuda.ContextIsSynced()
	if synced || err != nil {
		return err
	}
	if !d.parking.trySuspend() {
		return errCannotWait
	}
	defer d.parking.resume()
	return syncContext()
}
