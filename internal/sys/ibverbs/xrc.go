package ibverbs

import (
	"structs"
	"syscall"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// This file has XRC, the extended reliable connection. Each joins an initiator's QP to a target's, and carries requests
// one way. A request names a shared receive queue, whose protection domain and CQ the target then uses.

// xrcdInitAttr mirrors struct ibv_xrcd_init_attr.
type xrcdInitAttr struct {
	_     structs.HostLayout
	mask  uint32 `c:"comp_mask"`
	fd    int32  `c:"fd"`
	flags int32  `c:"oflags"`
}

// srqInitAttrEx mirrors struct ibv_srq_init_attr_ex.
type srqInitAttrEx struct {
	_      structs.HostLayout
	_      uintptr
	maxWR  uint32 `c:"attr.max_wr"`
	maxSGE uint32 `c:"attr.max_sge"`
	_      uint32
	mask   uint32  `c:"comp_mask"`
	kind   int32   `c:"srq_type"`
	pd     uintptr `c:"pd"`
	xrcd   uintptr `c:"xrcd"`
	cq     uintptr `c:"cq"`
	_      [2]uint32
}

// These are constants of verbs.h.
const (
	// XRC is IBV_QPT_XRC_SEND, the type of an initiator's QP.
	XRC       Service = 9
	xrcTarget Service = 10

	qpHasXRCD, xrcdHasAll, srqHasAll, srqOfXRC = 1 << 1, 3, 15, 1
)

// XRCDomain holds the targets' QPs, and the shared receive queues that their requests may name.
type XRCDomain struct {
	handle uintptr
	close  ffi.Func
}

// NewXRCDomain returns a domain that no other process shares.
func (d *Device) NewXRCDomain() (x XRCDomain, err error) {
	ops, attr := d.extended(), &xrcdInitAttr{mask: xrcdHasAll, fd: -1, flags: syscall.O_CREAT}
	x.close = ffi.Func(ops.closeXRCD)
	x.handle, err = createBy(ffi.Func(ops.openXRCD), "ibv_open_xrcd", d.context, uintptr(unsafe.Pointer(attr)))
	return x, err
}

// Close destroys the domain. Its QPs and SRQs must be destroyed first.
func (x XRCDomain) Close() {
	if x.handle != 0 {
		x.close.Call(x.handle)
	}
}

// NewXRCSRQ returns a shared receive queue for size work requests, and the number by which requests name it.
func (d *Device) NewXRCSRQ(x XRCDomain, cq CQ, size int) (srq SRQ, number uint32, err error) {
	ops := d.extended()
	attr := &srqInitAttrEx{
		maxWR: uint32(size), maxSGE: 1, mask: srqHasAll, kind: srqOfXRC, pd: d.pd, xrcd: x.handle, cq: cq.Handle,
	}
	srq.Handle, err = createBy(ffi.Func(ops.createSRQEx), "ibv_create_srq_ex", d.context, uintptr(unsafe.Pointer(attr)))
	if err != nil {
		return SRQ{}, 0, err
	}
	code := int32(ffi.Func(ops.getSRQNumber).Call(srq.Handle, uintptr(unsafe.Pointer(&number))))
	if code != 0 {
		srq.Close()
		return SRQ{}, 0, failure("ibv_get_srq_num", code)
	}
	return srq, number, nil
}

// NewXRCInitiator is NewQP for the end of a connection that posts. Both ends connect as RC does, since the kernel drops
// the attributes that an end lacks.
func (d *Device) NewXRCInitiator(s QPConfig) (QP, error) {
	s.Service, s.SRQ, s.Receives = RC, SRQ{}, 0
	return d.newQP(s, func(domain uintptr, init unsafe.Pointer) (uintptr, error) {
		attr := (*qpInitAttr)(init)
		attr.kind, attr.recvCQ = XRC, 0
		return create("ibv_create_qp", domain, uintptr(init))
	})
}

// NewXRCTarget is NewQP for the other end, which has no queues of its own.
func (d *Device) NewXRCTarget(s QPConfig) (QP, error) {
	s.Service = RC
	return d.newQP(s, func(uintptr, unsafe.Pointer) (uintptr, error) {
		attr := &qpInitAttrEx{kind: xrcTarget, mask: qpHasXRCD, xrcd: s.XRC.handle}
		return createBy(ffi.Func(d.extended().createQPEx), "ibv_create_qp_ex", d.context, uintptr(unsafe.Pointer(attr)))
	})
}
