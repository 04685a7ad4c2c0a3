// Package rdmacm binds the part of librdmacm, the RDMA connection manager, that Weft uses.
package rdmacm

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

var library = sync.OnceValues(func() (ffi.Library, error) {
	if err := ibverbs.Load(); err != nil {
		return 0, err
	}
	l, err := ffi.Open("librdmacm.so.1")
	if err != nil {
		return 0, fmt.Errorf("librdmacm cannot be opened (it is part of rdma-core): %w", err)
	}
	return l, nil
})

// find returns a function of the library. A call of NewChannel must have succeeded.
func find(name string) ffi.Func {
	l, _ := library()
	return l.Find(name)
}

// call calls a function that returns 0, or -1 and errno.
//
//go:uintptrescapes
func call(name string, args ...uintptr) error {
	if result, errno := find(name).CallErrno(args...); int32(result) != 0 {
		return os.NewSyscallError(name, cmp.Or(errno, syscall.EINVAL))
	}
	return nil
}

// Channel carries the events of its IDs. Its Fd is readable while there are any.
type Channel struct {
	Fd     int
	handle uintptr
}

// NewChannel creates an event channel, and first opens the library if need be.
func NewChannel() (*Channel, error) {
	if _, err := library(); err != nil {
		return nil, err
	}
	handle, errno := find("rdma_create_event_channel").CallErrno()
	if handle == 0 {
		err := os.NewSyscallError("rdma_create_event_channel", errno)
		return nil, fmt.Errorf("%w; librdmacm needs a device, and the kernel module rdma_ucm", err)
	}
	c := &Channel{int(ffi.At[eventChannel](handle).fd), handle}
	if err := syscall.SetNonblock(c.Fd, true); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// Close destroys the channel. Its IDs must be closed first.
func (c *Channel) Close() { find("rdma_destroy_event_channel").Call(c.handle) }

// Event is something that happened to an ID.
type Event struct {
	Kind   Kind
	Status int32 // This is a negative errno, or a transport-specific reason.
	ID     ID    // For Requested this is a new ID, which the caller must close.

	// For Requested over RC, ReadsOut is the most outstanding RDMA reads that this side may ask for.
	ReadsOut uint8

	// For Established over UD, Path and QP are the peer's address.
	Path ibverbs.Path
	QP   uint32
}

func (e Event) String() string {
	name := ffi.String(find("rdma_event_str").Call(uintptr(e.Kind)))
	if e.Status < 0 {
		return fmt.Sprintf("%s (%v)", name, syscall.Errno(-e.Status))
	}
	return fmt.Sprintf("%s (status %d)", name, e.Status)
}

// Next returns the next event, or syscall.EAGAIN.
func (c *Channel) Next() (Event, error) {
	var address uintptr
	if err := call("rdma_get_cm_event", c.handle, uintptr(unsafe.Pointer(&address))); err != nil {
		return Event{}, err
	}
	defer find("rdma_ack_cm_event").Call(address)
	e := ffi.At[event](address)
	return Event{e.kind, e.status, ID{e.id}, e.readsOut, e.path, e.qp}, nil
}

// ID is an rdma_cm_id: a listener, or one end of a connection.
type ID struct{ handle uintptr }

// NewID returns an ID for RC or UD.
func (c *Channel) NewID(s ibverbs.Service) (ID, error) {
	space := uintptr(spaceTCP)
	if s == ibverbs.UD {
		space = spaceUDP
	}
	var handle uintptr
	err := call("rdma_create_id", c.handle, uintptr(unsafe.Pointer(&handle)), 0, space)
	return ID{handle}, err
}

// socketAddress returns Linux's sockaddr_in or sockaddr_in6.
func socketAddress(a netip.AddrPort) *[28]byte {
	p := new([28]byte)
	family, at := uint16(syscall.AF_INET), 4
	if !a.Addr().Is4() {
		family, at = syscall.AF_INET6, 8
	}
	binary.NativeEndian.PutUint16(p[:], family)
	binary.BigEndian.PutUint16(p[2:], a.Port())
	copy(p[at:], a.Addr().AsSlice())
	if zone := a.Addr().Zone(); zone != "" {
		if i, err := net.InterfaceByName(zone); err == nil { // Without its scope, the library refuses the address.
			binary.NativeEndian.PutUint32(p[24:], uint32(i.Index))
		}
	}
	return p
}

// Listen binds the ID to an address. Connection requests then come as Requested events.
func (id ID) Listen(a netip.AddrPort, backlog int) error {
	if err := call("rdma_bind_addr", id.handle, uintptr(unsafe.Pointer(socketAddress(a)))); err != nil {
		return err
	}
	return call("rdma_listen", id.handle, uintptr(backlog))
}

// ResolveAddress finds the device that reaches a, from the source if that is valid, and ends in an event.
func (id ID) ResolveAddress(source netip.Addr, a netip.AddrPort, timeout time.Duration) error {
	var from *[28]byte
	if source.IsValid() {
		from = socketAddress(netip.AddrPortFrom(source, 0))
	}
	return call("rdma_resolve_addr", id.handle,
		uintptr(unsafe.Pointer(from)), uintptr(unsafe.Pointer(socketAddress(a))), uintptr(timeout.Milliseconds()))
}

// ResolveRoute follows ResolveAddress, and ends in an event.
func (id ID) ResolveRoute(timeout time.Duration) error {
	return call("rdma_resolve_route", id.handle, uintptr(timeout.Milliseconds()))
}

// SetTrafficClass sets the connection's type of service, for the peer's end too. Call it before ResolveRoute.
func (id ID) SetTrafficClass(class uint8) error { return id.set(optionTOS, class) }

// SetTimeout sets an RC connection's ibverbs.Route.Timeout.
func (id ID) SetTimeout(code uint8) error { return id.set(optionAckTimeout, code) }

func (id ID) set(option uintptr, value uint8) error {
	return call("rdma_set_option", id.handle, levelID, option, uintptr(unsafe.Pointer(&value)), 1)
}

// LocalDevice returns the device, port and GID of an ID, once it is resolved or requested. The library owns the
// ibv_context.
func (id ID) LocalDevice() (context uintptr, port int, gid [16]byte) {
	i := ffi.At[cmID](id.handle)
	return i.context, int(i.port), i.gid
}

// NewQP gives the ID a QP, which the library connects. d must have adopted the ID's context.
func (id ID) NewQP(d *ibverbs.Device, s ibverbs.QPConfig) (ibverbs.QP, error) {
	return d.MakeQP(s, func(domain uintptr, init unsafe.Pointer) (uintptr, error) {
		err := call("rdma_create_qp", id.handle, domain, uintptr(init))
		return ffi.At[cmID](id.handle).qp, err
	})
}

// Connect follows ResolveRoute and NewQP, and ends in an event.
func (id ID) Connect(t ConnParam) error {
	return call("rdma_connect", id.handle, uintptr(unsafe.Pointer(&t)))
}

// Accept answers a request, after NewQP.
func (id ID) Accept(t ConnParam) error {
	return call("rdma_accept", id.handle, uintptr(unsafe.Pointer(&t)))
}

// Disconnect stops the QP and tells the peer, if there is a connection.
func (id ID) Disconnect() {
	if id.handle != 0 {
		find("rdma_disconnect").Call(id.handle)
	}
}

// CloseQP destroys the ID's QP, if it has one. Its context stays open until Close.
func (id ID) CloseQP() {
	if id.handle != 0 && ffi.At[cmID](id.handle).qp != 0 {
		find("rdma_destroy_qp").Call(id.handle)
	}
}

// Close destroys the ID and its QP. The library may then close the context.
func (id ID) Close() {
	id.CloseQP()
	if id.handle != 0 {
		find("rdma_destroy_id").Call(id.handle)
	}
}
