package libcuda

import (
	"fmt"
	"unsafe"
)

// Mode is a CUcomputemode, which says how many processes may use a GPU. Zero allows any number.
type Mode int32

// These modes allow no process, and one process at a time.
const (
	Prohibited Mode = 2
	Exclusive  Mode = 3
)

// GPU describes a device.
type GPU struct {
	Name    string
	Address string // This is the PCI address, as Linux writes it.
	Mode    Mode
	RDMA
}

// List loads the driver and describes its GPUs, by ordinal. It takes none of their memory.
func List() ([]GPU, error) {
	if err := Load(); err != nil {
		return nil, err
	}
	var count int32
	if err := cuDeviceGetCount.call(uintptr(unsafe.Pointer(&count))); err != nil {
		return nil, err
	}
	var all []GPU
	for ordinal := range int(count) {
		d, name, err := Find(ordinal)
		if err != nil {
			return nil, err
		}
		const mode = 20
		all = append(all, GPU{name, PCIAddress(d), Mode(attribute(d, mode)), DescribeRDMA(d)})
	}
	return all, nil
}

// PCIAddress returns the address of a device from Find, as Linux writes it.
func PCIAddress(device int) string {
	const bus, slot, domain = 33, 34, 50
	return fmt.Sprintf("%04x:%02x:%02x.0", attribute(device, domain), attribute(device, bus), attribute(device, slot))
}
