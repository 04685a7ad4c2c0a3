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
	// The peer's count frees a packet's memory, so a completion is needed only to free
	// the send queue. One request in signalEvery has one.
	sendDepth   = 128
	signalEvery = 32

	wantInline = 256
	pollBatch  = 32

	// A request's id is a receive's buffer, or with this bit a send's number, or has legID.
	sendID = 1 << 63

	// lastReceiveWait bounds the wait for a stopped queue pair to give back its buffers.
	lastReceiveWait = 2 * time.Millisecond
)

// requests are what the library reads and writes, outside Go's memory.
type requests struct {
	sends       [packet.Slots]ibverbs.SendWR
	sendPieces  [packet.Slots]ibverbs.SGE
	recvs       [packet.Buffers]ibverbs.RecvWR
	recvPieces  [packet.Buffers]ibverbs.SGE
	completions [pollBatch]ibverbs.Completion
	scratch     [2]uintptr
}

// qpRail is a packet.Rail on one queue pair.
type qpRail struct {
	*requests
	call    ibverbs.Caller
	mapping []byte

	device *device
	at     address
	pool   *pool
	quota  int // buffers of the pool's that it counts on
	cq     ibverbs.CQ
	qp     ibverbs.QP
	memory ibverbs.Memory
	fds    []int
	alarm  int // readable after an event, which another link may have taken from the device
	route  ibverbs.Route

	card      *card // nil until the link is up
	index     int
	legSerial uint16
	relaxed   bool // a program's memory is registered so

	queuedSends, queuedRecvs int
	posted, completed        uint64               // sends
	tracked                  [packet.Slots]uint64 // the send that each slot is Busy until
	held                     []int                // buffers that the link has
	armed                    bool
	fault                    error

	// These come from the device's events, on any goroutine.
	event       atomic.Pointer[error]
	lastReceive atomic.Bool
}

// newRail returns a rail that is ready to connect, and can send from memory.
func newRail(at address, memory []byte, ordering Ordering) (r *qpRail, err error) {
	// A rail holds a completion channel and an alarm.
	if err := headroom.Descriptors(2); err != nil {
		return nil, err
	}
	r = &qpRail{at: at, held: make([]int, 0, packet.Buffers)}
	r.device, err = openDevice(at.Device)
	if err != nil {
		return nil, err
	}
	if err = r.open(memory); err == nil {
		err = r.relax(ordering)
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
	if err := d.join(r); err != nil {
		return err
	}
	// A peer that ignores its credit can take every buffer of the pool.
	const completions = sendDepth + poolRails*packet.Buffers + legCompletions
	r.cq, err = shedding(func() (ibverbs.CQ, error) { return d.NewCQ(completions) })
	if err != nil {
		return err
	}
	r.qp, err = d.newQP(ibverbs.Shape{CQ: r.cq, SRQ: r.pool.srq, Port: r.at.Port, Sends: sendDepth, Inline: wantInline})
	if err != nil {
		return err
	}
	r.alarm, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("eventfd", err)
	}
	r.fds = []int{r.cq.Fd, d.EventFd(), r.alarm}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.rails[r] = struct{}{}
	return nil
}

// relax finds out whether relaxed ordering may be asked for. The driver then uses it where
// the device has it, and nothing says whether it does.
func (r *qpRail) relax(ordering Ordering) error {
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
	wr, piece := &r.sends[r.queuedSends], &r.sendPieces[r.queuedSends]
	piece.Address, piece.Len, piece.Key = ffi.Address(&packet[0]), uint32(len(packet)), r.memory.Key
	wr.ID, wr.Next, wr.Pieces, wr.Count, wr.Opcode, wr.Flags = sendID|r.posted, 0, ffi.Address(piece), 1, ibverbs.OpSend, 0
	if len(packet) <= r.qp.MaxInline {
		wr.Flags = ibverbs.Inline
	} else if again {
		wr.Flags, r.tracked[slot] = ibverbs.Signalled, r.posted
	}
	if r.posted%signalEvery == 1 { // so the greeting has one
		wr.Flags |= ibverbs.Signalled
	}
	if r.queuedSends > 0 {
		r.sends[r.queuedSends-1].Next = ffi.Address(wr)
	}
	r.queuedSends++
	return true
}

func (r *qpRail) Busy(slot int) bool { return r.tracked[slot] > r.completed }

func (r *qpRail) Repost(id int) {
	if i := slices.Index(r.held, id); i >= 0 {
		r.held[i] = r.held[len(r.held)-1]
		r.held = r.held[:len(r.held)-1]
	}
	if r.queuedRecvs == len(r.recvs) {
		r.Flush(true)
	}
	buffer, key := r.pool.buffer(id)
	wr, piece := &r.recvs[r.queuedRecvs], &r.recvPieces[r.queuedRecvs]
	piece.Address, piece.Len, piece.Key = ffi.Address(&buffer[0]), packet.PacketSize, key
	wr.ID, wr.Next, wr.Pieces, wr.Count = uint64(id), 0, ffi.Address(piece), 1
	if r.queuedRecvs > 0 {
		r.recvs[r.queuedRecvs-1].Next = ffi.Address(wr)
	}
	r.queuedRecvs++
}

func (r *qpRail) Flush(buffers bool) {
	if buffers && r.queuedRecvs > 0 {
		r.queuedRecvs = 0
		r.note(r.call.Receive(r.pool.srq, &r.recvs[0]))
	}
	if r.queuedSends > 0 {
		r.queuedSends = 0
		r.note(r.call.Send(r.qp, &r.sends[0]))
	}
}

func (r *qpRail) note(err error) {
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
		r.device.takeEvents() // one may say more than a request that it made fail
	}
	if err := r.event.Load(); err != nil {
		return *err
	}
	return r.fault
}

func (r *qpRail) poll(into []packet.Packet) []packet.Packet {
	for {
		completions, err := r.call.Poll(r.cq, r.completions[:])
		r.note(err)
		for i := range completions {
			c := &completions[i]
			if c.ID&legID != 0 {
				r.card.complete(r, c)
				continue
			}
			if c.Status != 0 {
				r.note(r.failure(c.Status))
			}
			if c.ID&sendID != 0 {
				r.completed = c.ID &^ sendID
			} else {
				r.held = append(r.held, int(c.ID))
				if c.Status == 0 {
					buffer, _ := r.pool.buffer(int(c.ID))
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
	if !r.armed || r.call.TakeNotice(&r.cq) {
		r.armed = true
		r.note(r.call.Notify(r.cq))
	}
	if sys.Readable(r.device.EventFd()) {
		r.device.takeEvents()
	}
}

func (*qpRail) Sending() bool { return false }

// hear takes an event of the device's, under its lock.
func (r *qpRail) hear(e ibverbs.Event) {
	var mine bool
	switch e.Kind {
	case ibverbs.DeviceFatal:
		mine = true
	case ibverbs.PortDown:
		mine = e.Port == r.at.Port
	default:
		mine = e.Object == r.qp.Handle || e.Object == r.cq.Handle || e.Object == r.pool.srq.Handle
	}
	if text := e.Kind.Failure(); mine && text != "" {
		r.event.CompareAndSwap(nil, new(errors.New(text)))
		_, _ = unix.Write(r.alarm, binary.NativeEndian.AppendUint64(nil, 1)) // it is open, and far from full
	} else if mine && e.Kind == ibverbs.LastReceive {
		r.lastReceive.Store(true)
	}
}

// Close works from any state, and frees each object before those that it refers to.
func (r *qpRail) Close() {
	d := r.device
	if r.card != nil {
		r.poll(nil) // an atomic operation may have its answer
		r.card.lose(r)
	}
	if r.qp.Handle != 0 {
		r.drain()
		d.mu.Lock()
		delete(d.rails, r)
		d.mu.Unlock()
		r.qp.Close()
	}
	r.cq.Close()
	if r.alarm > 0 {
		sys.Close(r.alarm)
	}
	if r.pool != nil {
		d.leave(r)
	}
	r.memory.Close()
	if r.mapping != nil {
		headroom.Unmap(r.mapping)
	}
	d.release()
}

// drain stops the queue pair, and gives the pool the buffers that it had taken.
func (r *qpRail) drain() {
	r.queuedSends = 0
	for began, stopped := sys.Now(), r.qp.Stop() == nil; stopped && r.device.takeEvents() && !r.lastReceive.Load() && sys.Now()-began < lastReceiveWait; {
		sys.Nap(lastReceiveWait / 20)
	}
	r.poll(nil)
	if !r.lastReceive.Load() {
		r.quota-- // a packet that was half received may keep its buffer
	}
	for len(r.held) > 0 {
		r.Repost(r.held[0])
	}
	r.Flush(true)
}

// failure words a failed completion. The greeting is one byte, so it passes on a path that drops large packets.
func (r *qpRail) failure(status ibverbs.Status) error {
	if status == ibverbs.Unanswered && r.completed > 0 {
		return fmt.Errorf("%v, or the path drops large packets because its MTU is below the port's", status)
	}
	return errors.New(status.String())
}
