package verbs

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

const (
	// Signalling is selective. The peer's acknowledgement frees a packet's memory, so a completion is needed
	// only to free entries of the send queue. One work request in signalEvery asks for one.
	sendDepth   = 128
	signalEvery = 32

	wantInline = 256
	pollBatch  = 32

	// The id of a receive's work request is that of its buffer. The id of a send is its number with this bit
	// set. The mover's work requests have moverID instead.
	sendID = 1 << 63

	// lastReceiveWait bounds the wait for a stopped queue pair to give back its buffers.
	lastReceiveWait = 2 * time.Millisecond
)

// requests holds the structs that libibverbs reads and writes, outside Go's memory.
type requests struct {
	sends       [packet.Slots]ibverbs.SendWR
	sendSGEs    [packet.Slots]ibverbs.SGE
	recvs       [packet.Buffers]ibverbs.RecvWR
	recvSGEs    [packet.Buffers]ibverbs.SGE
	completions [pollBatch]ibverbs.Completion
	scratch     [2]uintptr
}

// qpRail is a packet.Rail on one queue pair, with a completion queue of its own.
type qpRail struct {
	*requests
	call    ibverbs.Caller
	mapping []byte

	device  *device
	at      address
	srq     *sharedRecvQueue
	quota   int // The number of srq's buffers that are reserved for this rail.
	cq      ibverbs.CQ
	qp      ibverbs.QP
	memory  ibverbs.MR // The registration of the link's packet memory.
	fds     []int
	faultFd int // An eventfd that signals a fatal event, which another link may have read from the device.
	route   ibverbs.Route

	mover    *mover // It is nil until the link is up.
	index    int    // The rail's index in the link.
	qpSerial uint16 // It counts the mover's queue pairs on this rail.
	relaxed  bool   // The program's memory is registered with relaxed ordering.

	queuedSends, queuedRecvs int                  // Work requests that wait for Flush.
	posted, completed        uint64               // These count sends.
	busyUntil                [packet.Slots]uint64 // For each slot, the send whose completion frees it.
	held                     []int                // Receive buffers that the link has not reposted.
	armed                    bool
	fault                    error

	// These come from the device's events, on any goroutine.
	event       atomic.Pointer[error]
	lastReceive atomic.Bool
}

// newRail returns a rail that is ready to connect, and can send from memory.
func newRail(at address, memory []byte, ordering Ordering) (r *qpRail, err error) {
	// A rail holds a completion channel and an eventfd.
	if err := headroom.Descriptors(2); err != nil {
		return nil, err
	}
	r = &qpRail{at: at, held: make([]int, 0, packet.Buffers)}
	r.device, err = openDevice(at.Device)
	if err != nil {
		return nil, err
	}
	if err = r.open(memory); err == nil {
		err = r.probeRelaxedOrdering(ordering)
	}
	if err != nil {
		r.Close()
		return nil, ibverbs.Explain(err, "each rail of an endpoint", slabSize+len(memory)&^4095+4096)
	}
	return r, nil
}

func (r *qpRail) open(memory []byte) (err error) {
	d := r.device
	r.mapping, err = headroom.MapPrivate(ffi.Size[requests]())
	if err != nil {
		return err
	}
	r.requests = ffi.Place[requests](r.mapping)
	r.call = d.Caller(&r.scratch)
	r.memory, err = d.registerOwn(memory, 0)
	if err != nil {
		return err
	}
	if err := d.attachSRQ(r); err != nil {
		return err
	}
	// A peer that ignores its credit can take every buffer of the shared receive queue.
	const completions = sendDepth + railsPerSRQ*packet.Buffers + moverCompletions
	r.cq, err = retryAfterEviction(func() (ibverbs.CQ, error) { return d.NewCQ(completions) })
	if err != nil {
		return err
	}
	shape := ibverbs.QPConfig{CQ: r.cq, SRQ: r.srq.handle, Port: r.at.Port, Sends: sendDepth, Inline: wantInline}
	r.qp, err = d.newQP(shape)
	if err != nil {
		return err
	}
	r.faultFd, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("eventfd", err)
	}
	r.fds = []int{r.cq.Fd, d.EventFd(), r.faultFd}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.rails[r] = struct{}{}
	return nil
}

// probeRelaxedOrdering finds out whether memory may be registered with relaxed ordering. The driver then uses
// it if the device has it, and nothing says whether it does.
func (r *qpRail) probeRelaxedOrdering(ordering Ordering) error {
	if ordering == Strict {
		return nil
	}
	b, err := r.device.newBlock(1, ibverbs.LocalWrite|ibverbs.Relaxed)
	b.free()
	r.relaxed = err == nil
	if err != nil && ordering == Relaxed {
		return fmt.Errorf("relaxed ordering is required, and the device refuses it: %w", err)
	}
	return nil
}

func (r *qpRail) Name() string {
	ordering := "strict ordering"
	if r.relaxed {
		ordering = "relaxed ordering if it has that"
	}
	return fmt.Sprintf("%v, inline up to %d bytes, %s", r.at, r.qp.MaxInline, ordering)
}

func (r *qpRail) Send(slot int, packet []byte, again bool) bool {
	if r.posted-r.completed == sendDepth || r.queuedSends == len(r.sends) {
		return false
	}
	r.posted++
	wr, sge := &r.sends[r.queuedSends], &r.sendSGEs[r.queuedSends]
	sge.Address, sge.Len, sge.Key = ffi.Address(&packet[0]), uint32(len(packet)), r.memory.LKey
	wr.ID, wr.Next, wr.Opcode, wr.Flags = sendID|r.posted, 0, ibverbs.OpSend, 0
	wr.Pieces, wr.Count = ffi.Address(sge), 1
	if len(packet) <= r.qp.MaxInline {
		wr.Flags = ibverbs.Inline
	} else if again {
		wr.Flags, r.busyUntil[slot] = ibverbs.Signalled, r.posted
	}
	if r.posted%signalEvery == 1 { // This includes the first send, which is the test packet.
		wr.Flags |= ibverbs.Signalled
	}
	if r.queuedSends > 0 {
		r.sends[r.queuedSends-1].Next = ffi.Address(wr)
	}
	r.queuedSends++
	return true
}

func (r *qpRail) Busy(slot int) bool { return r.busyUntil[slot] > r.completed }

func (r *qpRail) Repost(id int) {
	if i := slices.Index(r.held, id); i >= 0 {
		r.held[i] = r.held[len(r.held)-1]
		r.held = r.held[:len(r.held)-1]
	}
	if r.queuedRecvs == len(r.recvs) {
		r.Flush(true)
	}
	buffer, lkey := r.srq.buffer(id)
	wr, sge := &r.recvs[r.queuedRecvs], &r.recvSGEs[r.queuedRecvs]
	sge.Address, sge.Len, sge.Key = ffi.Address(&buffer[0]), packet.PacketSize, lkey
	wr.ID, wr.Next, wr.Pieces, wr.Count = uint64(id), 0, ffi.Address(sge), 1
	if r.queuedRecvs > 0 {
		r.recvs[r.queuedRecvs-1].Next = ffi.Address(wr)
	}
	r.queuedRecvs++
}

func (r *qpRail) Flush(buffers bool) {
	if buffers && r.queuedRecvs > 0 {
		r.queuedRecvs = 0
		r.setFault(r.call.PostSRQRecv(r.srq.handle, &r.recvs[0]))
	}
	if r.queuedSends > 0 {
		r.queuedSends = 0
		r.setFault(r.call.PostSend(r.qp, &r.sends[0]))
	}
}

func (r *qpRail) setFault(err error) {
	if err != nil && r.fault == nil {
		r.fault = err
	}
}

func (r *qpRail) Poll(into []packet.Packet) ([]packet.Packet, error) {
	into = r.poll(into)
	return into, r.Fault()
}

func (r *qpRail) Fault() error {
	if r.fault != nil {
		r.device.takeEvents() // An event may say more than the work request that it made fail.
	}
	if err := r.event.Load(); err != nil {
		return *err
	}
	return r.fault
}

// poll empties the completion queue. It passes the mover's completions on to the mover.
func (r *qpRail) poll(into []packet.Packet) []packet.Packet {
	for {
		completions, err := r.call.PollCQ(r.cq, r.completions[:])
		r.setFault(err)
		for i := range completions {
			c := &completions[i]
			if c.ID&moverID != 0 {
				r.mover.complete(r, c)
				continue
			}
			if c.Status != 0 {
				r.setFault(r.failure(c.Status))
			}
			if c.ID&sendID != 0 {
				r.completed = c.ID &^ sendID
			} else {
				r.held = append(r.held, int(c.ID))
				if c.Status == 0 {
					buffer, _ := r.srq.buffer(int(c.ID))
					into = append(into, packet.Packet{Bytes: buffer[:c.Len], ID: int(c.ID)})
				}
			}
		}
		if len(completions) < pollBatch {
			return into
		}
	}
}

func (r *qpRail) Fds() []int { return r.fds }

func (r *qpRail) Arm() {
	if !r.armed || r.call.GetCQEvent(&r.cq) {
		r.armed = true
		r.setFault(r.call.ReqNotifyCQ(r.cq))
	}
	r.checkEvents()
}

// checkEvents passes on the device's asynchronous events, such as a port that has gone down.
func (r *qpRail) checkEvents() {
	if sys.Readable(r.device.EventFd()) {
		r.device.takeEvents()
	}
}

func (*qpRail) Sending() bool { return false }

// handleEvent handles an asynchronous event of the device. The caller holds the device's lock.
func (r *qpRail) handleEvent(e ibverbs.Event) {
	var mine bool
	switch e.Kind {
	case ibverbs.DeviceFatal:
		mine = true
	case ibverbs.PortDown:
		mine = e.Port == r.at.Port
	default:
		mine = e.Object == r.qp.Handle || e.Object == r.cq.Handle || e.Object == r.srq.handle.Handle
	}
	if text := e.Kind.Failure(); mine && text != "" {
		r.event.CompareAndSwap(nil, new(errors.New(text)))
		_, _ = unix.Write(r.faultFd, binary.NativeEndian.AppendUint64(nil, 1)) // It is open, and far from full.
	} else if mine && e.Kind == ibverbs.LastReceive {
		r.lastReceive.Store(true)
	}
}

// Close works from any state, and frees each object before those that it refers to.
func (r *qpRail) Close() {
	d := r.device
	if r.mover != nil {
		r.poll(nil) // An atomic operation may have its answer.
		r.mover.dropRail(r)
	}
	if r.qp.Handle != 0 {
		r.drain()
		d.mu.Lock()
		delete(d.rails, r)
		d.mu.Unlock()
		r.qp.Close()
	}
	r.cq.Close()
	if r.faultFd > 0 {
		sys.Close(r.faultFd)
	}
	if r.srq != nil {
		d.detachSRQ(r)
	}
	r.memory.Close()
	if r.mapping != nil {
		headroom.Unmap(r.mapping)
	}
	d.release()
}

// drain stops the queue pair, and gives the shared receive queue back the buffers that it had taken.
func (r *qpRail) drain() {
	r.queuedSends = 0
	began := sys.Now()
	stopped := r.qp.Stop() == nil
	for stopped && r.device.takeEvents() && !r.lastReceive.Load() && sys.Now()-began < lastReceiveWait {
		sys.Nap(lastReceiveWait / 20)
	}
	r.poll(nil)
	if !r.lastReceive.Load() {
		r.quota-- // A packet that was half received may keep its buffer.
	}
	for len(r.held) > 0 {
		r.Repost(r.held[0])
	}
	r.Flush(true)
}

// failure returns the error for a failed completion. The test packet has one byte, so it passes on a path
// that drops large packets.
func (r *qpRail) failure(status ibverbs.Status) error {
	if status == ibverbs.Unanswered && r.completed > 0 {
		return fmt.Errorf("%v, or the path drops large packets because its MTU is below the port's", status)
	}
	return errors.New(status.String())
}
