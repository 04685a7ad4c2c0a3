package ibverbs

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// RouteHeader is the size of the global route header (GRH), which precedes the message in a UD receive buffer.
const RouteHeader = 40

// QP is a queue pair.
type QP struct {
	Handle    uintptr
	Number    uint32
	MaxInline int
	service   Service
}

// QPConfig holds the attributes with which a QP is created.
type QPConfig struct {
	Service Service // Zero means RC.
	CQ      CQ
	SRQ     SRQ // It is zero for a QP with its own receive queue.
	Port    int
	Thread  ThreadDomain // It is zero for a QP that any thread may use.
	XRC     XRCDomain    // Only NewXRCTarget uses this.

	Sends, Receives int
	Inline          int
	Access          Access // This is what the peer's device may do.
	QueueKey        uint32 // This is the Q_Key, which only UD uses.
}

// NewQP returns a QP in the INIT state, which is ready to Connect.
func (d *Device) NewQP(s QPConfig) (QP, error) {
	return d.newQP(s, func(domain uintptr, init unsafe.Pointer) (uintptr, error) {
		return create("ibv_create_qp", domain, uintptr(init))
	})
}

func (d *Device) newQP(s QPConfig, maker func(domain uintptr, init unsafe.Pointer) (uintptr, error)) (QP, error) {
	qp, err := d.MakeQP(s, maker)
	if err != nil {
		return qp, err
	}
	mask := uintptr(setInit)
	if qp.service == UD {
		mask = setInitUD
	}
	attr := &qpAttr{state: stateInit, port: uint8(s.Port), access: s.Access, qkey: s.QueueKey}
	if err := qp.modify(attr, mask); err != nil {
		qp.Close()
		return QP{}, err
	}
	return qp, nil
}

// MakeQP creates a QP by calling maker, which works like ibv_create_qp. Devices do not report how much they can
// send inline, so it halves that size until the device accepts it.
func (d *Device) MakeQP(
	s QPConfig, maker func(domain uintptr, init unsafe.Pointer) (uintptr, error),
) (qp QP, err error) {
	defer scatter.Load().Show()()
	qp.service = cmp.Or(s.Service, RC)
	for inline := s.Inline; ; inline /= 2 {
		init := &qpInitAttr{
			sendCQ: s.CQ.Handle, recvCQ: s.CQ.Handle, srq: s.SRQ.Handle, kind: qp.service, maxInline: uint32(inline),
			maxSendWR: uint32(s.Sends), sendSGE: 1, maxRecvWR: uint32(s.Receives), recvSGE: uint32(min(s.Receives, 1)),
		}
		qp.Handle, err = maker(cmp.Or(s.Thread.parent, d.pd), unsafe.Pointer(init))
		if err == nil {
			qp.Number, qp.MaxInline = ffi.At[queuePair](qp.Handle).number, int(init.maxInline)
			return qp, nil
		} else if inline == 0 {
			return QP{}, err
		}
	}
}

func (qp QP) modify(a *qpAttr, mask uintptr) error {
	if err := call("ibv_modify_qp", qp.Handle, uintptr(unsafe.Pointer(a)), mask); err != nil {
		states := [...]string{
			stateInit: "initial", stateRTR: "ready to receive", stateRTS: "ready to send", stateError: "stop",
		}
		return fmt.Errorf("making a queue pair %s: %w", states[a.state], err)
	}
	return nil
}

// PartitionKey returns an entry of a port's table of partition keys, which has Port.Partitions entries.
func (d *Device) PartitionKey(port, index int) (uint16, error) {
	key := new([2]byte)
	err := call("ibv_query_pkey", d.context, uintptr(port), uintptr(index), uintptr(unsafe.Pointer(key)))
	return binary.BigEndian.Uint16(key[:]), err
}

// Route says how a QP reaches its peer. UC ignores the fields after the PSNs, and UD uses only SendPSN.
type Route struct {
	Path
	MTU              int32
	Number           uint32
	SendPSN, RecvPSN uint32
	Partition        uint16 // This is an index in the port's table of partition keys.

	// Each of 1+Retries tries waits 4.096 µs times 2 to the power of Timeout.
	Timeout, Retries uint8

	// These limit the outstanding RDMA reads and atomic operations: ReadsIn the peer's, and ReadsOut this
	// side's.
	ReadsIn, ReadsOut uint8
}

// Connect makes the QP ready to send and receive.
func (qp QP) Connect(r Route) error {
	// After a receiver-not-ready (RNR) NAK the sender waits 0.64 ms, which is code 12, and retries without
	// limit.
	const rnrTimer, forEver = 12, 7
	masks := [...][2]uintptr{RC: {setRTR, setRTS}, UC: {setRTRUC, setRTSUC}, UD: {setState, setRTSUC}}[qp.service]
	if r.Partition != 0 {
		// The partition depends on the peer, so it is set by entering the INIT state again, as librdmacm does.
		if err := qp.modify(&qpAttr{state: stateInit, port: r.Port, partition: r.Partition}, setKey); err != nil {
			return err
		}
	}
	rtr := &qpAttr{
		state: stateRTR, mtu: r.MTU, recvPSN: r.RecvPSN, destQPN: r.Number,
		rnrTimer: rnrTimer, maxDestRdAtomic: r.ReadsIn, path: r.Path,
	}
	if err := qp.modify(rtr, masks[0]); err != nil {
		return err
	}
	rts := &qpAttr{
		state: stateRTS, sendPSN: r.SendPSN, timeout: r.Timeout, retries: r.Retries,
		rnrRetries: forEver, maxRdAtomic: r.ReadsOut,
	}
	return qp.modify(rts, masks[1])
}

// Stop moves the QP to the error state, so that the device flushes its work requests and no longer touches their
// memory.
func (qp QP) Stop() error { return qp.modify(&qpAttr{state: stateError}, setState) }

// Close destroys the QP.
func (qp QP) Close() { destroy("ibv_destroy_qp", qp.Handle) }

// AH is an address handle, to which datagrams can be sent.
type AH struct{ handle uintptr }

// NewAH returns an address handle for p.
func (d *Device) NewAH(p Path) (ah AH, err error) {
	ah.handle, err = create("ibv_create_ah", d.pd, uintptr(unsafe.Pointer(&p)))
	return ah, err
}

// Close destroys the address handle. The QPs that have sent to it must be destroyed first.
func (ah AH) Close() { destroy("ibv_destroy_ah", ah.handle) }
