package ibverbs

import (
	"os"
	"syscall"
	"unsafe"

	"github.com/weftcomm/weft/internal/sys/ffi"
)

// Caller makes the calls of a data path, one at a time and without allocating. The
// requests and completions that it is given lie outside Go's memory.
type Caller struct {
	args ffi.Args
	bad  uintptr // where a call puts results that are not needed
	ops  *context
}

// Caller returns one, which may write scratch.
func (d *Device) Caller(scratch *[2]uintptr) Caller {
	return Caller{bad: ffi.Address(scratch), ops: &d.ops}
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

// Send posts a chain of requests.
func (c *Caller) Send(qp QP, first *SendWR) error {
	return failure("ibv_post_send", c.call(c.ops.postSend, qp.Handle, ffi.Address(first), c.bad))
}

// SendEach posts n chains, each by itself. Their first requests lie stride bytes apart.
func (c *Caller) SendEach(qp QP, first *SendWR, stride uintptr, n int) error {
	c.args[0], c.args[1], c.args[2] = qp.Handle, ffi.Address(first), c.bad
	return failure("ibv_post_send", ffi.Func(c.ops.postSend).Each(&c.args, stride, n))
}

// Receive posts a chain of requests.
func (c *Caller) Receive(srq SRQ, first *RecvWR) error {
	return failure("ibv_post_srq_recv", c.call(c.ops.postSRQRecv, srq.Handle, ffi.Address(first), c.bad))
}

// ReceiveOn is Receive for a QP with a queue of its own.
func (c *Caller) ReceiveOn(qp QP, first *RecvWR) error {
	return failure("ibv_post_recv", c.call(c.ops.postRecv, qp.Handle, ffi.Address(first), c.bad))
}

// Poll fills the start of into, and returns that.
func (c *Caller) Poll(cq CQ, into []Completion) ([]Completion, error) {
	n := c.call(c.ops.pollCQ, cq.Handle, uintptr(len(into)), ffi.Address(&into[0]))
	if n < 0 {
		return nil, failure("ibv_poll_cq", int32(syscall.EIO))
	}
	return into[:n], nil
}

// Notify has the queue's Fd become readable at its next completion.
func (c *Caller) Notify(cq CQ) error {
	return failure("ibv_req_notify_cq", c.call(c.ops.notifyCQ, cq.Handle, 0, 0))
}

// CQ is a completion queue with a channel of its own.
type CQ struct {
	Handle  uintptr
	Fd      int
	channel uintptr
	notices uint32 // to acknowledge, which takes a lock, before it can be destroyed
}

// NewCQ returns a queue for size completions.
func (d *Device) NewCQ(size int) (cq CQ, err error) {
	cq.channel, err = create("ibv_create_comp_channel", d.context)
	if err != nil {
		return cq, err
	}
	cq.Fd = int(ffi.At[channel](cq.channel).fd)
	if err = syscall.SetNonblock(cq.Fd, true); err == nil {
		cq.Handle, err = create("ibv_create_cq", d.context, uintptr(size), 0, cq.channel, 0)
	}
	if err != nil {
		cq.Close()
		return CQ{}, err
	}
	return cq, nil
}

// TakeNotice consumes what made the queue's Fd readable, and reports whether there was any.
func (c *Caller) TakeNotice(cq *CQ) bool {
	if c.call(uintptr(library.getCQEvent), cq.channel, c.bad, c.bad+8) != 0 {
		return false
	}
	cq.notices++
	return true
}

// Close destroys the queue, after its QP.
func (cq CQ) Close() {
	if cq.notices > 0 {
		library.Find("ibv_ack_cq_events").Call(cq.Handle, uintptr(cq.notices))
	}
	destroy("ibv_destroy_cq", cq.Handle)
	destroy("ibv_destroy_comp_channel", cq.channel)
}

// SRQ is a shared receive queue.
type SRQ struct{ Handle uintptr }

// NewSRQ returns one for size requests.
func (d *Device) NewSRQ(size int) (srq SRQ, err error) {
	srq.Handle, err = create("ibv_create_srq", d.domain, uintptr(unsafe.Pointer(&srqInit{maxWR: uint32(size), maxSGE: 1})))
	return srq, err
}

// Close destroys it, after its QPs.
func (srq SRQ) Close() { destroy("ibv_destroy_srq", srq.Handle) }
