package ibverbs

import (
	"os"
	"syscall"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// Caller makes the calls of the data path without allocating. It is not safe for concurrent use. The work
// requests and completions that it is given must lie outside Go's memory.
type Caller struct {
	args    ffi.Args
	scratch uintptr // This is scratch memory for results that Weft does not need, such as bad_wr.
	ops     *context
}

// Caller returns a Caller for the device, whose calls may write to scratch.
func (d *Device) Caller(scratch *[2]uintptr) Caller {
	return Caller{scratch: ffi.Address(scratch), ops: &d.ops}
}

func (c *Caller) call(f, a, b, d uintptr) int32 {
	c.args[0], c.args[1], c.args[2] = a, b, d
	return int32(ffi.Func(f).Fast(&c.args))
}

func failure(name string, code int32) error {
	if code == 0 {
		return nil
	}
	return os.NewSyscallError(name, syscall.Errno(max(code, -code)))
}

// PostSend posts a chain of work requests to a QP's send queue.
func (c *Caller) PostSend(qp QP, first *SendWR) error {
	return failure("ibv_post_send", c.call(c.ops.postSend, qp.Handle, ffi.Address(first), c.scratch))
}

// PostSendEach posts n chains, each with its own ibv_post_send. Their first work requests lie stride bytes apart.
func (c *Caller) PostSendEach(qp QP, first *SendWR, stride uintptr, n int) error {
	c.args[0], c.args[1], c.args[2] = qp.Handle, ffi.Address(first), c.scratch
	return failure("ibv_post_send", ffi.Func(c.ops.postSend).Each(&c.args, stride, n))
}

// PostSRQRecv posts a chain of work requests to a shared receive queue.
func (c *Caller) PostSRQRecv(srq SRQ, first *RecvWR) error {
	return failure("ibv_post_srq_recv", c.call(c.ops.postSRQRecv, srq.Handle, ffi.Address(first), c.scratch))
}

// PostRecv is Receive for a QP with a queue of its own.
func (c *Caller) PostRecv(qp QP, first *RecvWR) error {
	return failure("ibv_post_recv", c.call(c.ops.postRecv, qp.Handle, ffi.Address(first), c.scratch))
}

// PollCQ polls a CQ into the start of into, and returns the part that it has filled.
func (c *Caller) PollCQ(cq CQ, into []Completion) ([]Completion, error) {
	n := c.call(c.ops.pollCQ, cq.Handle, uintptr(len(into)), ffi.Address(&into[0]))
	if n < 0 {
		return nil, failure("ibv_poll_cq", int32(syscall.EIO))
	}
	return into[:n], nil
}

// ReqNotifyCQ arms the CQ, so that its Fd becomes readable at the next completion.
func (c *Caller) ReqNotifyCQ(cq CQ) error {
	return failure("ibv_req_notify_cq", c.call(c.ops.notifyCQ, cq.Handle, 0, 0))
}

// CQ is a completion queue with a completion channel of its own.
type CQ struct {
	Handle        uintptr
	Fd            int
	channel       uintptr
	unackedEvents uint32 // Close acknowledges these events all at once, since that takes a lock.
}

// NewCQ returns a queue for size completions.
func (d *Device) NewCQ(size int) (cq CQ, err error) {
	cq.channel, err = create("ibv_create_comp_channel", d.context)
	if err != nil {
		return cq, err
	}
	cq.Fd = int(ffi.At[compChannel](cq.channel).fd)
	if err = syscall.SetNonblock(cq.Fd, true); err == nil {
		cq.Handle, err = create("ibv_create_cq", d.context, uintptr(size), 0, cq.channel, 0)
	}
	if err != nil {
		cq.Close()
		return CQ{}, err
	}
	return cq, nil
}

// GetCQEvent consumes a completion event from the CQ's channel, and reports whether there was one.
func (c *Caller) GetCQEvent(cq *CQ) bool {
	if c.call(uintptr(library.getCQEvent), cq.channel, c.scratch, c.scratch+8) != 0 {
		return false
	}
	cq.unackedEvents++
	return true
}

// Close destroys the CQ. Its QP must be destroyed first.
func (cq CQ) Close() {
	if cq.unackedEvents > 0 {
		library.Find("ibv_ack_cq_events").Call(cq.Handle, uintptr(cq.unackedEvents))
	}
	destroy("ibv_destroy_cq", cq.Handle)
	destroy("ibv_destroy_comp_channel", cq.channel)
}

// SRQ is a shared receive queue.
type SRQ struct{ Handle uintptr }

// NewSRQ returns a shared receive queue for size work requests.
func (d *Device) NewSRQ(size int) (srq SRQ, err error) {
	attr := &srqInitAttr{maxWR: uint32(size), maxSGE: 1}
	srq.Handle, err = create("ibv_create_srq", d.pd, uintptr(unsafe.Pointer(attr)))
	return srq, err
}

// Close destroys the SRQ. Its QPs must be destroyed first.
func (srq SRQ) Close() { destroy("ibv_destroy_srq", srq.Handle) }
