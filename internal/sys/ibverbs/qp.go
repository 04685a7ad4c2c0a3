package ibverbs

import (
	"cmp"
	"fmt"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// RouteHeader is the room that a datagram's receive needs before the message.
const RouteHeader = 40

// QP is a queue pair.
type QP struct {
	Handle    uintptr
	Number    uint32
	MaxInline int
	service   Service
}

// Shape is what a QP is made with.
type Shape struct {
	Service Service // RC if it is 0
	CQ      CQ
	SRQ     SRQ // or none
	Port    int

	Sends, Receives int
	Inline          int
	Access          Access // of the peer's device
	QueueKey        uint32 // for UD
}

// NewQP returns one that is ready to Connect.
func (d *Device) NewQP(s Shape) (QP, error) {
	qp, err := d.MakeQP(s, func(domain uintptr, init unsafe.Pointer) (uintptr, error) {
		return create("ibv_create_qp", domain, uintptr(init))
	})
	if err != nil {
		return qp, err
	}
	mask := uintptr(setInit)
	if qp.service == UD {
		mask = setInitUD
	}
	if err := qp.modify(&qpAttr{state: stateInit, port: uint8(s.Port), access: s.Access, queueKey: s.QueueKey}, mask); err != nil {
		qp.Close()
		return QP{}, err
	}
	return qp, nil
}

// MakeQP has maker, which is like ibv_create_qp, make one. Devices do not say how much
// they can send inline, so it asks for less until one agrees.
func (d *Device) MakeQP(s Shape, maker func(domain uintptr, init unsafe.Pointer) (uintptr, error)) (qp QP, err error) {
	qp.service = cmp.Or(s.Service, RC)
	for inline := s.Inline; ; inline /= 2 {
		init := &qpInit{
			sendCQ: s.CQ.Handle, recvCQ: s.CQ.Handle, srq: s.SRQ.Handle, kind: qp.service, maxInline: uint32(inline),
			maxSendWR: uint32(s.Sends), sendSGE: 1, maxRecvWR: uint32(s.Receives), recvSGE: uint32(min(s.Receives, 1)),
		}
		qp.Handle, err = maker(d.domain, unsafe.Pointer(init))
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
		return fmt.Errorf("making a queue pair %s: %w", [...]string{stateInit: "initial", stateRTR: "ready to receive", stateRTS: "ready to send", stateError: "stop"}[a.state], err)
	}
	return nil
}

// Route says how a QP reaches its peer. UC needs no more than the PSNs, and UD only SendPSN.
type Route struct {
	Path
	MTU              int32
	Number           uint32
	SendPSN, RecvPSN uint32

	// Each of 1+Retries tries waits 4.096 µs times 2 to the power of Timeout.
	Timeout, Retries uint8

	// How many reads and atomic operations may be under way: the peer's, and this side's.
	ReadsIn, ReadsOut uint8
}

// Connect makes the QP ready to send and receive.
func (qp QP) Connect(r Route) error {
	// A receiver that is not ready is waited for.
	const rnrTimer, forEver = 12, 7
	masks := [...][2]uintptr{RC: {setRTR, setRTS}, UC: {setRTRUC, setRTSUC}, UD: {setState, setRTSUC}}[qp.service]
	a := &qpAttr{state: stateRTR, mtu: r.MTU, recvPSN: r.RecvPSN, destination: r.Number, rnrTimer: rnrTimer, readsIn: r.ReadsIn, path: r.Path}
	if err := qp.modify(a, masks[0]); err != nil {
		return err
	}
	return qp.modify(&qpAttr{state: stateRTS, sendPSN: r.SendPSN, timeout: r.Timeout, retries: r.Retries, rnrRetries: forEver, readsOut: r.ReadsOut}, masks[1])
}

// Stop has the device fail the QP's requests, and touch their memory no more.
func (qp QP) Stop() error { return qp.modify(&qpAttr{state: stateError}, setState) }

// Close destroys the QP.
func (qp QP) Close() { destroy("ibv_destroy_qp", qp.Handle) }

// AH is a Path that datagrams can be sent on.
type AH struct{ handle uintptr }

// NewAH returns one.
func (d *Device) NewAH(p Path) (ah AH, err error) {
	ah.handle, err = create("ibv_create_ah", d.domain, uintptr(unsafe.Pointer(&p)))
	return ah, err
}

// Close destroys it, after the QPs that have sent on it.
func (ah AH) Close() { destroy("ibv_destroy_ah", ah.handle) }
