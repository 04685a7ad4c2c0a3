package ibverbs

import (
	"cmp"
	"fmt"
	"os"
	"syscall"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// This file has the extended verbs. They are not exported by the library, but found through the device's context.

// extended returns the device's extended verbs. Those that its provider does not know are 0.
func (d *Device) extended() (ops extendedOps) {
	const all = unsafe.Sizeof(ops)
	if d.isExtended() && *ffi.At[uintptr](d.context - unsafe.Sizeof(ops.size)) >= all+contextSize {
		ops = *ffi.At[extendedOps](d.context - all)
	}
	return ops
}

// isExtended reports whether the context's abi_compat, its last field, is __VERBS_ABI_IS_EXTENDED.
func (d *Device) isExtended() bool {
	return *ffi.At[uintptr](d.context + contextSize - unsafe.Sizeof(d.context)) == ^uintptr(0)
}

// createBy is create for a function from anywhere, which is 0 if it is missing.
//
//go:uintptrescapes
func createBy(f ffi.Func, name string, args ...uintptr) (uintptr, error) {
	if f == 0 {
		return 0, os.NewSyscallError(name, syscall.EOPNOTSUPP)
	}
	object, errno := f.CallErrno(args...)
	if object == 0 {
		return 0, os.NewSyscallError(name, cmp.Or(errno, syscall.EINVAL))
	}
	return object, nil
}

// NewNullMR returns a region that reads as zeros and discards writes, without reaching the host's memory. Its LKey
// serves as its rkey too.
func (d *Device) NewNullMR() (MR, error) {
	m, err := registered(createBy(ffi.Func(d.extended().allocNullMR), "ibv_alloc_null_mr", d.pd))
	m.RKey = m.LKey
	return m, err
}

// ThreadDomain is a promise that one thread at a time uses its QPs, so that the provider takes no lock for them.
type ThreadDomain struct {
	handle, parent uintptr // These are the ibv_td, and the parent domain that joins it to the protection domain.
	dealloc        ffi.Func
}

// NewThreadDomain returns a thread domain.
func (d *Device) NewThreadDomain() (t ThreadDomain, err error) {
	ops := d.extended()
	t.dealloc = ffi.Func(ops.deallocTD)
	t.handle, err = createBy(ffi.Func(ops.allocTD), "ibv_alloc_td", d.context, uintptr(unsafe.Pointer(new(uint32))))
	if err != nil {
		return ThreadDomain{}, err
	}
	attr := &parentDomainInitAttr{pd: d.pd, td: t.handle}
	t.parent, err = createBy(ffi.Func(ops.allocParentDomain), "ibv_alloc_parent_domain",
		d.context, uintptr(unsafe.Pointer(attr)))
	if err != nil {
		t.Close()
		return ThreadDomain{}, err
	}
	return t, nil
}

// Close destroys the thread domain. Its QPs must be destroyed first.
func (t ThreadDomain) Close() {
	destroy("ibv_dealloc_pd", t.parent)
	if t.handle != 0 {
		t.dealloc.Call(t.handle)
	}
}

// CQConfig holds the attributes with which NewCQWith creates a CQ.
type CQConfig struct {
	Size           int
	Events         bool // The CQ has a channel of its own.
	Vector         int  // This is the device's interrupt for those events. If it is negative, one is chosen.
	SingleThreaded bool // The provider takes no lock to poll it.
}

// NewCQWith returns a completion queue.
func (d *Device) NewCQWith(c CQConfig) (cq CQ, err error) {
	if c.Vector >= max(int(d.ops.vectors), 1) {
		return cq, fmt.Errorf("%s has %d completion vectors, numbered from 0", d.Name, d.ops.vectors)
	} else if c.Vector < 0 {
		c.Vector = os.Getpid() % max(int(d.ops.vectors), 1) // The processes of a host spread over the interrupts.
	}
	if c.Events {
		if cq.Channel, err = d.NewChannel(); err != nil {
			return cq, err
		}
	}
	if c.SingleThreaded {
		attr := &cqInitAttrEx{
			size: uint32(c.Size), channel: cq.handle, vector: uint32(c.Vector),
			fields: cqWithLengthAndQP, mask: cqHasFlags, flags: cqSingleThreaded,
		}
		cq.Handle, err = createBy(ffi.Func(d.extended().createCQEx), "ibv_create_cq_ex",
			d.context, uintptr(unsafe.Pointer(attr)))
	} else {
		cq.Handle, err = create("ibv_create_cq", d.context, uintptr(c.Size), 0, cq.handle, uintptr(c.Vector))
	}
	if err != nil {
		cq.Channel.Close()
		return CQ{}, err
	}
	return cq, nil
}
