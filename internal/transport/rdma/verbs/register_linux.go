package verbs

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// block is memory of Weft's own, outside Go's heap and registered.
type block struct {
	bytes []byte
	ibverbs.MR
}

func (d *device) newBlock(size int, access ibverbs.Access) (b block, err error) {
	b.bytes, err = headroom.MapPrivate(size)
	if err != nil {
		return block{}, err
	}
	b.MR, err = d.registerOwn(b.bytes, access)
	if err != nil {
		headroom.Unmap(b.bytes)
		return block{}, err
	}
	return b, nil
}

func (b block) address() uintptr { return mem.AddressOf(b.bytes) }

func (b block) free() {
	if b.bytes != nil {
		b.Close()
		headroom.Unmap(b.bytes)
	}
}

func (d *device) registerOwn(mapping []byte, access ibverbs.Access) (ibverbs.MR, error) {
	at := mem.AddressOf(mapping)
	return retryAfterEviction(func() (ibverbs.MR, error) { return d.Register(at, len(mapping), uint64(at), access) })
}

// retryAfterEviction creates an object that may lock memory, as registrations and most devices' queues do. If
// the limit on locked memory is reached, it evicts idle registrations and tries once more.
func retryAfterEviction[T any](create func() (T, error)) (T, error) {
	object, err := create()
	if errors.Is(err, syscall.ENOMEM) {
		mrcache.EvictIdle()
		return create()
	}
	return object, err
}

// register makes a memory registration for the device's MR cache.
func (d *device) register(r mrcache.Range, a mrcache.Access) (k mrcache.MR, err error) {
	var access ibverbs.Access
	for _, f := range [...]struct {
		wanted bool
		flag   ibverbs.Access
	}{
		{a.Write, ibverbs.LocalWrite}, {a.Relaxed, ibverbs.Relaxed}, {a.Remote&wire.CanRead != 0, ibverbs.RemoteRead},
		{a.Remote&wire.CanWrite != 0, ibverbs.RemoteWrite}, {a.Remote&wire.CanAtomic != 0, ibverbs.RemoteAtomic},
	} {
		if f.wanted {
			access |= f.flag
		}
	}
	k.Base = uint64(r.Address)
	if a.Remote != 0 {
		k.Base = secretBase(r.Address)
	}
	var m ibverbs.MR
	if r.GPU != nil {
		m, err = d.registerGPU(r, k.Base, access)
	} else {
		m, err = d.Register(r.Address, r.Size, k.Base, access)
		if err != nil {
			err = ibverbs.Explain(err, "the memory", r.Size)
		}
	}
	if err != nil {
		return k, fmt.Errorf("%s cannot register the memory: %w", d.name, err)
	}
	k.LKey, k.RKey, k.Close = m.LKey, m.RKey, m.Close
	return k, nil
}

// secretBase picks a random I/O virtual address by which peers name a region. Any peer's device can try an
// rkey, and those are short and sequential, so this address is what keeps the wrong peer out. It keeps the
// offset within a 2 MiB page, so that the device can use such pages.
func secretBase(address uintptr) uint64 {
	const inPage, top = 2<<20 - 1, 1 << 63
	var random [8]byte
	_, _ = rand.Read(random[:]) // never fails
	return binary.LittleEndian.Uint64(random[:])&^(inPage|top) | uint64(address)&inPage
}

// registerGPU registers GPU memory by dma-buf, or failing that through the module nvidia-peermem.
func (d *device) registerGPU(r mrcache.Range, base uint64, access ibverbs.Access) (m ibverbs.MR, err error) {
	// A region is registered with the spare rails too, and expose has checked the others.
	if far := d.checkReach(r.GPU); far != nil && access&^(ibverbs.LocalWrite|ibverbs.Relaxed) == 0 {
		return m, far
	}
	fd, offset, byFile := r.DMABuf()
	if byFile == nil {
		m, byFile = d.RegisterDMABuf(fd, offset, r.Size, base, access)
		sys.Close(fd)
		if byFile == nil {
			return m, nil
		}
		byFile = fmt.Errorf("the device or its driver takes none: %w", byFile)
	}
	// Without nvidia-peermem, the kernel takes these for host addresses. A read-only registration may then
	// succeed by force, and the device would send zeros. Asking for LocalWrite makes it fail instead.
	m, err = d.Register(r.Address, r.Size, base, access|ibverbs.LocalWrite)
	if err == nil {
		return m, nil
	}
	if _, missing := os.Stat("/sys/module/nvidia_peermem"); missing != nil {
		err = errors.New("the kernel module nvidia-peermem is not loaded")
	}
	return m, fmt.Errorf("GPUDirect works neither by dma-buf (%w) nor by peer memory (%w)", byFile, err)
}
