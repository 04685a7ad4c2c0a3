package libfabric

import (
	"errors"
	"fmt"
	"unsafe"
)

// This file works around faults of EFA's provider.

// A provider gives its version as FI_VERSION(100*major+minor, 10*revision). A build that leaves the revision out
// counts as the first of its series.
const (
	efaSafeErrorsVersion  = 203<<16 | 10
	efaExactRightsVersion = 205 << 16
)

func (o Offer) isEFABefore(version uint32) bool { return o.Provider == "efa" && o.version < version }

// Such a provider reports one failed send several times, and its fi_close spins for as long as a peer is stopped.
var errOldEFA = errors.New("before libfabric 2.3.1, EFA's provider cannot safely end a large transfer that fails")

// IgnoresRights reports whether whoever has a registration's key can both read and write it, whatever its Access.
func (o Offer) IgnoresRights() bool { return o.isEFABefore(efaExactRightsVersion) }

// RMANeedsDevice reports whether a read or a write is safe only if the devices on both sides do it. EFA's provider
// crashes if it is to emulate one whose key it does not know, and any key may be of a region that has just closed.
func (o Offer) RMANeedsDevice() bool { return o.Provider == "efa" }

// DeviceRMA says which one-sided operations a device does by itself.
type DeviceRMA struct{ Reads, Writes bool }

// DeviceRMA asks the provider. Only EFA's can tell, so the others count as software.
func (e *Endpoint) DeviceRMA() DeviceRMA {
	if e.domain.Provider != "efa" {
		return DeviceRMA{}
	}
	native := func(option int32) bool {
		emulated, size := true, 1
		err := fiGetOpt.call(e.endpoint, 0, uintptr(option),
			uintptr(unsafe.Pointer(&emulated)), uintptr(unsafe.Pointer(&size)))
		return err == nil && !emulated
	}
	return DeviceRMA{Reads: native(efaEmulatedRead), Writes: native(efaEmulatedWrite)}
}

// MayCallCUDA reports whether the provider copies GPU memory with CUDA's calls unless an endpoint forbids that.
// Such a call can wait for a kernel that in turn waits for the transfer.
func (o Offer) MayCallCUDA() bool { return o.Provider == "efa" && o.ReachesGPU() }

// forbidCUDACalls precedes fi_enable. It fails if the provider cannot reach GPU memory without such calls.
func (e *Endpoint) forbidCUDACalls() error {
	if !e.domain.MayCallCUDA() {
		return nil
	}
	permitted := false
	if err := fiSetOpt.call(e.endpoint, 0, cudaAPIPermitted, uintptr(unsafe.Pointer(&permitted)), 1); err != nil {
		return fmt.Errorf("EFA's provider cannot reach a GPU's memory without calling CUDA: %w", err)
	}
	return nil
}
