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
	scratch uintptr // This is scratch memory for results that Weft does not need, such as bad_wr.
	ops     *context
}

// Caller returns a Caller for the device, whose calls may write to scratch.
func (d *Device) Caller(scratch *[2]uintptr) Caller {
	return Caller{scratch: ffi.Address(scratch), ops: &d.ops}
}

func (c *Caller) call(f, a, b, d uintptr) int32 {
	var call [1]ffi.Call
	call[0].Func, call[0].Args[0], call[0].Args[1], call[0].Args[2] = ffi.Func(f), a, b, d
	ffi.InTurn(call[:])
	return int32(call[0].Result)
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

// Call is a call that is prepared once, and made many times.
type Call = ffi.Call

// PreparePost returns the Call that posts a chain of work requests to a QP's send queue.
func (c *Caller) PreparePost(qp QP, first *SendWR) Call {
	return Call{Func: ffi.Func(c.ops.postSend), Args: ffi.Args{qp.Handle, ffi.Address(first), c.scratch}}
}

// PostEach makes one or more posts, with one switch from Go to C.
func PostEach(posts []Call) error {
	made := ffi.InTurn(posts)
	return failure("ibv_post_send", int32(posts[made-1].Result))
}

// PreparePoll returns the Call that does what PollCQ does.
func (c *Caller) PreparePoll(cq CQ, into []Completion) Call {
	return Call{Func: ffi.Func(c.ops.pollCQ), Args: ffi.Args{cq.Handle, uintptr(len(into)), ffi.Address(&into[0])}}
}

// PostAndPoll is PostEach for posts that are followed by a poll. It returns the part of that poll's buffer, into,
// that has been filled.
func PostAndPoll(calls []Call, into []Completion) ([]Completion, error) {
	made := ffi.InTurn(calls)
	result := int32(calls[made-1].Result)
	if made < len(calls) {
		return nil, failure("ibv_post_send", result)
	}
	return polled(result, into)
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
	return polled(c.call(c.ops.pollCQ, cq.Handle, uintptr(len(into)), ffi.Address(&into[0])), into)
}

func polled(n int32, into []Completion) ([]Completion, error) {
	if n < 0 {
		return nil, failure("ibv_poll_cq", int32(syscall.EIO))
	}
	return into[:n], nil
}

// ReqNotifyCQ arms the CQ, so that its channel becomes readable at the next completion.
func (c *Caller) ReqNotifyCQ(cq CQ) error {
	return failure("ibv_req_notify_cq", c.call(c.ops.notifyCQ, cq.Handle, 0, 0))
}

// Channel is a completion channel. Its descriptor does not block.
type Channel struct {
	Fd     int
	handle uintptr
}

// NewChannel returns a completion channel.
func (d *Device) NewChannel() (c Channel, err error) {
	c.handle, err = create("ibv_create_comp_channel", d.context)
	if err != nil {
		return Channel{}, err
	}
	c.Fd = int(ffi.At[compChannel](c.handle).fd)
	if err := syscall.SetNonblock(c.Fd, true); err != nil {
		c.Close()
		return Channel{}, err
	}
	return c, nil
}

// TakeEvent consumes and acknowledges a completion event, and reports whether there was one.
func (c *Caller) TakeEvent(channel Channel) bool {
	if c.call(uintptr(library.getCQEvent), channel.handle, c.scratch, c.scratch+8) != 0 {
		return false
	}
	c.call(uintptr(library.ackCQEvents), *ffi.At[uintptr](c.scratch), 1, 0)
	return true
}

// Close destroys the channel. Its CQs must be destroyed first.
func (c Channel) Close() { destroy("ibv_destroy_comp_channel", c.handle) }

// CQ is a completion queue.
type CQ struct {
	Handle  uintptr
	Channel // It is zero unless the CQ has a channel of its own.
}

// NewCQ returns a queue for size completions, with a channel of its own.
func (d *Device) NewCQ(size int) (CQ, error) {
	channel, err := d.NewChannel()
	if err != nil {
		return CQ{}, err
	}
	cq, err := d.NewCQOn(channel, size)
	if err != nil {
		channel.Close()
		return CQ{}, err
	}
	cq.Channel = channel
	return cq, nil
}

// NewCQOn returns a queue for size completions. The processes of a host spread over the device's interrupts.
func (d *Device) NewCQOn(channel Channel, size int) (cq CQ, err error) {
	vector := os.Getpid() % max(int(d.ops.vectors), 1)
	cq.Handle, err = create("ibv_create_cq", d.context, uintptr(size), 0, channel.handle, uintptr(vector))
	return cq, err
}

// Close destroys the CQ. Its QPs must be destroyed first.
func (cq CQ) Close() {
	destroy("ibv_destroy_cq", cq.Handle)
	cq.Channel.Close()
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
