package ibverbs

import (
	"cmp"
	"fmt"
	"os"
	"sync"
	"syscall"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// This file binds libefa, the direct verbs of AWS's Elastic Fabric Adapter, for its SRD queue pairs.

// directVerbs returns a function that finds one of a provider's own functions. It opens the library at its first
// call, from the file that variable names if it is set.
func directVerbs(variable, file string) func(name string) (ffi.Func, error) {
	open := sync.OnceValues(func() (ffi.Library, error) { return ffi.Open(cmp.Or(os.Getenv(variable), file)) })
	return func(name string) (ffi.Func, error) {
		l, err := open()
		if err != nil {
			return 0, fmt.Errorf("%s cannot be opened (it is one of rdma-core's providers): %w", file, err)
		}
		if f := l.Find(name); f != 0 {
			return f, nil
		}
		return 0, fmt.Errorf("%s has no %s; it needs a newer rdma-core", file, name)
	}
}

var findEFA = directVerbs("WEFT_LIBEFA", "libefa.so.1")

// EFA says what an EFA device can do besides sending.
type EFA struct {
	Reads, Writes bool
	MaxRDMA       int // This is the size of the largest read or write.
}

// EFA fails on any other device.
func (d *Device) EFA() (EFA, error) {
	query, err := findEFA("efadv_query_device")
	if err != nil {
		return EFA{}, err
	}
	attr := new(efaDeviceAttr)
	if code := int32(query.Call(d.context, uintptr(unsafe.Pointer(attr)), unsafe.Sizeof(*attr))); code != 0 {
		return EFA{}, fmt.Errorf("%s is not an EFA device: %w", d.Name, failure("efadv_query_device", code))
	}
	return EFA{attr.caps&efaReads != 0, attr.caps&efaWrites != 0, int(attr.maxRDMA)}, nil
}

// NewSRDQP is NewQP for SRD, which connects and sends as UD does, and signals every work request. The QP can post
// the one opcode, with a Builder if that is a read or a write.
func (d *Device) NewSRDQP(s QPConfig, opcode int32, serviceLevel uint8) (QP, error) {
	createQP, err := findEFA("efadv_create_qp_ex")
	if err != nil {
		return QP{}, err
	}
	if s.SRQ.Handle != 0 {
		return QP{}, os.NewSyscallError("efadv_create_qp_ex with a shared receive queue", syscall.EOPNOTSUPP)
	}
	s.Service = UD
	return d.newQP(s, func(domain uintptr, init unsafe.Pointer) (uintptr, error) {
		plain := (*qpInitAttr)(init)
		attr := &qpInitAttrEx{
			sendCQ: plain.sendCQ, recvCQ: plain.recvCQ, kind: SRD, inline: plain.maxInline,
			sends: plain.maxSendWR, sendSGE: plain.sendSGE, recvs: plain.maxRecvWR, recvSGE: plain.recvSGE,
			mask: qpHasPD | qpHasSendOps, pd: domain, sendOps: sendOps[opcode],
		}
		efa := &efaQPInitAttr{driverType: efaSRD, serviceLevel: serviceLevel}
		if attr.inline > 0 && (opcode == OpWrite || opcode == OpWriteImmediate) {
			efa.flags = efaInlineWrites
		}
		qp, err := createBy(createQP, "efadv_create_qp_ex",
			d.context, uintptr(unsafe.Pointer(attr)), uintptr(unsafe.Pointer(efa)), unsafe.Sizeof(*efa))
		plain.maxInline = min(plain.maxInline, attr.inline)
		return qp, err
	})
}

// sendOps has the flag of each opcode for a QP's send_ops_flags.
var sendOps = [...]uint64{
	OpWrite: withWrite, OpWriteImmediate: withWriteImmediate, OpSend: withSend, OpSendImmediate: withSendImmediate,
	OpRead: withRead,
}

// Builder posts reads and writes to an SRD QP through the ibv_wr_ functions. ibv_post_send cannot, since its work
// request has no room for both a remote address and a destination. It is not safe for concurrent use.
type Builder struct {
	QP               QP
	AH               AH
	PeerQP, QueueKey uint32
}

// Post posts a chain of work requests, each of one piece.
func (b *Builder) Post(first *SendWR) error {
	handle := b.QP.Handle
	qp := ffi.At[queuePairEx](handle)
	do := func(f, x, y, z uintptr) uintptr { return ffi.Func(f).Fast(&ffi.Args{handle, x, y, z}) }
	do(qp.start, 0, 0, 0)
	for wr := first; wr != nil; wr = ffi.At[SendWR](wr.Next) {
		qp.id, qp.flags = wr.ID, wr.Flags&^Inline
		begin := qp.read
		switch wr.Opcode {
		case OpWrite:
			begin = qp.write
		case OpWriteImmediate:
			begin = qp.writeImmediate
		}
		do(begin, uintptr(wr.operand), uintptr(wr.Remote), 0)
		do(qp.setAddress, b.AH.handle, uintptr(b.PeerQP), uintptr(b.QueueKey))
		if piece := ffi.At[SGE](wr.Pieces); wr.Flags&Inline != 0 {
			do(qp.setInline, piece.Address, uintptr(piece.Len), 0)
		} else {
			do(qp.setSGE, uintptr(piece.Key), piece.Address, uintptr(piece.Len))
		}
	}
	return failure("ibv_wr_complete", int32(do(qp.complete, 0, 0, 0)))
}
