package libfabric

import (
	"cmp"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"runtime"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// Domain is an open device. It is safe for concurrent use.
type Domain struct {
	Offer
	fabric, domain uintptr
}

// Open opens the device of an offer.
func (o Offer) Open() (*Domain, error) {
	defer library.settings.Show()() // Some providers read the settings again for each domain.
	d := &Domain{Offer: o}
	err := failure("fi_fabric", library.Find("fi_fabric").Call(o.info.fabricAttr, uintptr(unsafe.Pointer(&d.fabric)), 0))
	if err == nil {
		err = fiDomain.call(d.fabric, ffi.Address(o.info), uintptr(unsafe.Pointer(&d.domain)), 0)
	}
	if err != nil {
		d.Close()
		return nil, err
	}
	if o.Provider == "cxi" {
		d.honourDescriptors()
	}
	return d, nil
}

// honourDescriptors has Slingshot's provider use the registration that comes with a buffer. It would otherwise
// map and unmap the buffer for each operation, which is all that is lost if this fails.
func (d *Domain) honourDescriptors() {
	const enableHybridDescriptors = 2 // This is the index of enable_hybrid_mr_desc in struct fi_cxi_dom_ops.
	var table uintptr
	name := []byte("dom_ops_v3\x00")
	if fiOpenOps.call(d.domain, uintptr(unsafe.Pointer(&name[0])), 0, uintptr(unsafe.Pointer(&table)), 0) == nil {
		ffi.At[[3]ffi.Func](table)[enableHybridDescriptors].Call(d.domain, 1)
	}
}

// Close follows that of the domain's endpoints and registrations.
func (d *Domain) Close() { closeAll(d.domain, d.fabric) }

// Descriptor is the result of fi_mr_desc, which is passed with each buffer in a registration.
type Descriptor uintptr

// MR is a registration.
type MR struct {
	Descriptor Descriptor
	Key, Base  uint64 // A peer names the first byte by these.

	handle uintptr
}

// Close ends the registration. The zero MR needs none.
func (m MR) Close() { closeAll(m.handle) }

// Memory is what is to be registered.
type Memory struct {
	Address uintptr
	Size    int
	Key     uint64 // This is for a provider that takes the key that it is given. If it is 0, a random one is taken.

	OnGPU   bool
	Ordinal int // This is CUDA's number for the GPU.
}

// Register registers memory by its address.
func (d *Domain) Register(m Memory, access Access) (MR, error) {
	return d.register(m, access, unsafe.Pointer(&iovec{address: m.Address, size: uintptr(m.Size)}), 0)
}

var errNoDMABuf = errors.New("libfabric is older than 1.20")

// RegisterDMABuf registers a GPU's memory that begins at an offset in a dma-buf.
func (d *Domain) RegisterDMABuf(m Memory, access Access, fd, offset int) (MR, error) {
	if library.version < dmaBufVersion {
		return MR{}, errNoDMABuf
	}
	file := &dmaBuf{fd: int32(fd), offset: uint64(offset), size: uintptr(m.Size), base: m.Address - uintptr(offset)}
	return d.register(m, access, unsafe.Pointer(file), byDMABuf)
}

func (d *Domain) register(m Memory, access Access, memory unsafe.Pointer, flags uintptr) (MR, error) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	pinner.Pin(memory)
	attr := &mrAttr{memory: uintptr(memory), count: 1, access: uint64(access), key: m.Key}
	if m.Key == 0 {
		attr.key = d.RandomKey()
	}
	if m.OnGPU {
		attr.iface, attr.device = ifaceCUDA, uint64(m.Ordinal)
	}
	var handle uintptr
	err := fiMRRegAttr.call(d.domain, uintptr(unsafe.Pointer(attr)), flags, uintptr(unsafe.Pointer(&handle)))
	if err != nil {
		return MR{}, err
	}
	region := ffi.At[memoryRegion](handle)
	return MR{Descriptor: region.descriptor, Key: region.key, Base: d.Base(m), handle: handle}, nil
}

// Base returns the address by which a peer names the first byte of a registration.
func (o Offer) Base(m Memory) uint64 {
	if o.attributes().mrMode&mrVirtual == 0 {
		return 0
	}
	return uint64(m.Address)
}

// RandomKey returns a key for a provider that does not choose its own. Any peer can try a key, so it is as hard to
// guess as its size allows.
func (o Offer) RandomKey() uint64 {
	var random [8]byte
	_, _ = rand.Read(random[:]) // never fails
	bits := 8 * min(cmp.Or(o.attributes().keySize, 8), 8)
	return binary.LittleEndian.Uint64(random[:]) >> (64 - bits + 1)
}
