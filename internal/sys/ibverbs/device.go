package ibverbs

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"syscall"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// Info describes a device.
type Info struct {
	Name string
	IsIB bool // The device uses InfiniBand's transport, as RoCE does and iWARP does not.
}

func infoOf(address uintptr) Info {
	d := ffi.At[device](address)
	name, _, _ := bytes.Cut(d.name[:], []byte{0})
	return Info{string(name), d.transport == transportIB}
}

func eachDevice(visit func(address uintptr, info Info)) error {
	defer destroyRemoved.Show()()
	var count int32
	list, err := create("ibv_get_device_list", uintptr(unsafe.Pointer(&count)))
	if err != nil {
		return err
	}
	defer destroy("ibv_free_device_list", list)
	for _, address := range unsafe.Slice(ffi.At[uintptr](list), count) {
		visit(address, infoOf(address))
	}
	return nil
}

// List lists the devices.
func List() (all []Info, err error) {
	err = eachDevice(func(_ uintptr, info Info) { all = append(all, info) })
	return all, err
}

// Device is an open device, with a protection domain. It is safe for concurrent use.
type Device struct {
	Info
	Atomics  Atomics
	Reads    int // A QP can have this many RDMA reads and atomic operations outstanding in each direction.
	Queues   int // The device supports this many QPs.
	Requests int // One work queue holds at most this many work requests.

	Vendor         uint32
	Completions    int // One completion queue holds at most this many.
	SharedRequests int // A shared receive queue holds at most this many work requests. It is 0 if there is none.

	context, pd uintptr // These are the ibv_context and the ibv_pd.
	adopted     bool    // Another library owns the context.
	ops         context // This is a copy of the ibv_context, for its function pointers.
}

// Open opens the device of that name.
func Open(name string) (*Device, error) {
	d, failed := new(Device), error(syscall.ENODEV)
	err := eachDevice(func(address uintptr, info Info) {
		if info.Name == name {
			d.context, failed = create("ibv_open_device", address)
		}
	})
	if err = cmp.Or(err, failed); err != nil {
		return nil, err
	}
	return d.prepare()
}

// Adopt makes a Device of an ibv_context, which Close leaves open.
func Adopt(context uintptr) (*Device, error) {
	return (&Device{context: context, adopted: true}).prepare()
}

func (d *Device) prepare() (_ *Device, err error) {
	d.ops = *ffi.At[context](d.context)
	d.Info = infoOf(d.ops.device)
	d.pd, err = create("ibv_alloc_pd", d.context)
	if err == nil {
		err = syscall.SetNonblock(d.EventFd(), true)
	}
	if err == nil {
		err = showSettings() // The device's driver has been loaded by now.
	}
	attr := new(deviceAttr)
	if err == nil {
		err = call("ibv_query_device", d.context, uintptr(unsafe.Pointer(attr)))
	}
	if err != nil {
		d.Close()
		return nil, err
	}
	d.Atomics, d.Reads = attr.atomics, int(min(attr.maxRdAtom, attr.maxInitRdAtom))
	d.Queues, d.Requests = int(attr.maxQP), int(attr.maxQPWR)
	d.Vendor, d.Completions, d.SharedRequests = attr.vendor, int(attr.maxCQE), int(attr.maxSRQWR)
	return d, nil
}

// Close closes a device whose objects have all been destroyed.
func (d *Device) Close() {
	destroy("ibv_dealloc_pd", d.pd)
	if !d.adopted {
		destroy("ibv_close_device", d.context)
	}
}

// Port describes a port, counted from 1.
func (d *Device) Port(number int) (p Port, err error) {
	err = call("ibv_query_port", d.context, uintptr(number), uintptr(unsafe.Pointer(&p)))
	return p, err
}

// GIDs lists the addresses of all ports.
func (d *Device) GIDs() ([]GID, error) {
	all := make([]GID, 2047) // The kernel accepts a table of under 64 KiB.
	query := library.Find("_ibv_query_gid_table")
	n := int(query.Call(d.context, uintptr(unsafe.Pointer(&all[0])), uintptr(len(all)), 0, unsafe.Sizeof(all[0])))
	if n < 0 {
		return nil, os.NewSyscallError("ibv_query_gid_table", syscall.Errno(-n))
	}
	return all[:n], nil
}

// MR is a memory region.
type MR struct {
	LKey, RKey uint32
	region     uintptr
}

func registered(region uintptr, err error) (MR, error) {
	if err != nil {
		return MR{}, err
	}
	r := ffi.At[memoryRegion](region)
	return MR{r.lkey, r.rkey, region}, nil
}

// Register registers size bytes at address, for local reads and what access allows. Work requests address the
// first byte as base (the IOVA), which must have the same offset in its page as address.
func (d *Device) Register(address uintptr, size int, base uint64, access Access) (MR, error) {
	return registered(create("ibv_reg_mr_iova2", d.pd, address, uintptr(size), uintptr(base), uintptr(access)))
}

const registerDMABuf = "ibv_reg_dmabuf_mr"

// HasDMABuf reports whether the library, which is loaded, is new enough for RegisterDMABuf.
func HasDMABuf() bool { return library.Find(registerDMABuf) != 0 }

// RegisterDMABuf is Register for the bytes at offset in a dma-buf.
func (d *Device) RegisterDMABuf(fd, offset, size int, base uint64, access Access) (MR, error) {
	if !HasDMABuf() {
		return MR{}, errors.New("libibverbs is older than rdma-core 34")
	}
	return registered(create(registerDMABuf, d.pd,
		uintptr(offset), uintptr(size), uintptr(base), uintptr(fd), uintptr(access)))
}

// Close ends the registration.
func (m MR) Close() { destroy("ibv_dereg_mr", m.region) }

// Event is an asynchronous event of a device, a port or a queue.
type Event struct {
	Kind   EventKind
	Object uintptr // For an event of a QP, CQ or SRQ, this is its Handle.
	Port   int
}

// EventFd is readable while there are events.
func (d *Device) EventFd() int { return int(d.ops.asyncFd) }

// NextEvent returns the next event, or syscall.EAGAIN.
func (d *Device) NextEvent() (Event, error) {
	e := new(asyncEvent)
	if err := call("ibv_get_async_event", d.context, uintptr(unsafe.Pointer(e))); err != nil {
		return Event{}, err
	}
	// An object with an unacknowledged event cannot be destroyed.
	library.Find("ibv_ack_async_event").Call(uintptr(unsafe.Pointer(e)))
	return Event{EventKind(e.kind), e.element, int(int32(e.element))}, nil
}
