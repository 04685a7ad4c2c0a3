package verbs

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

const (
	pollBatch = 32

	// A completion queue must never overflow, so each queue pair reserves room in one for all its work requests.
	// When the queues are taken, another is made, which is cqGrowth times as large as the last.
	firstCQSize = 2 * maxPoolBuffers
	cqGrowth    = 4

	// maxMail bounds a mailbox. A peer that keeps to its window comes nowhere near it.
	maxMail = 8 * packet.MaxWindow
)

// queues is what the rails of one node share on one device: the completion queues with their channel, and the
// receive buffers. It is a packet.Device. Whoever polls sorts the completions into the rails' mailboxes.
type queues struct {
	device     *device
	attachment *packet.Attachment
	channel    ibverbs.Channel
	relaxed    bool        // The program's memory is registered with relaxed ordering.
	users      int         // The node's lock guards this count of rails.
	broken     atomic.Bool // A shared queue has had a fatal error.

	// A peer reads flushTarget to flush its writes to host memory, and this side's such reads land in flushSink.
	flushTarget, flushSink block

	creating sync.Mutex // It is held while room is reserved, which may create a completion queue.

	mu         sync.Mutex // It guards the rest. Nothing slower than a call of the data path runs under it.
	closed     bool
	active     bool
	cqs        []*completionQueue
	mailboxes  map[uint32]*mailbox // They are found by the number of a queue pair.
	pool       *receivePool        // It is nil if the device has no shared receive queue.
	collecting *mailbox            // Its rail is the one that polls.
	fault      error               // A call on the shared queues has failed.

	*pollSpace
	mapping []byte
	call    ibverbs.Caller
}

// pollSpace holds the structs that libibverbs reads and writes, outside Go's memory.
type pollSpace struct {
	completions [pollBatch]ibverbs.Completion
	recvs       [pollBatch]ibverbs.RecvWR
	recvSGEs    [pollBatch]ibverbs.SGE
	scratch     [2]uintptr
}

type completionQueue struct {
	ibverbs.CQ
	size, unreserved int
}

// mailbox holds the completions of one rail's queue pairs. The lock of its queues guards it.
type mailbox struct {
	waker   *packet.Waker
	filled  atomic.Bool // It needs no lock.
	mail    []completion
	overrun bool
}

// completion is a work completion. For a receive from the pool, bytes is the packet.
type completion struct {
	id     uint64
	status ibverbs.Status
	size   uint32
	bytes  []byte
	copied bool // The bytes are a packetCopy's.
}

func newQueues(d *device, port *packet.Port, ordering Ordering) (*queues, error) {
	if err := headroom.Descriptors(2); err != nil { // These are the channel and the port's epoll set.
		return nil, err
	}
	d.retain()
	q := &queues{device: d, mailboxes: map[uint32]*mailbox{}}
	err := q.open(ordering)
	if err == nil {
		q.attachment, err = port.Attach(q)
	}
	if err != nil {
		q.close()
		return nil, ibverbs.Explain(err, "a node's first rail on a device", firstRailMemory)
	}
	return q, nil
}

// firstRailMemory is what a node's first rail on a device locks: the pool's first slab, two pages, and its own block.
const firstRailMemory = poolSlabBuffers*packet.PacketSize + 8<<10 + packet.OwnSize

func (q *queues) open(ordering Ordering) (err error) {
	d := q.device
	if q.mapping, err = headroom.MapPrivate(ffi.Size[pollSpace]()); err != nil {
		return err
	}
	q.pollSpace = ffi.Place[pollSpace](q.mapping)
	q.call = d.Caller(&q.scratch)
	if q.channel, err = d.NewChannel(); err != nil {
		return err
	}
	if q.flushTarget, err = d.newBlock(1, ibverbs.RemoteRead); err != nil {
		return err
	}
	if q.flushSink, err = d.newBlock(1, ibverbs.LocalWrite); err != nil {
		return err
	}
	if err := q.probeRelaxedOrdering(ordering); err != nil {
		return err
	}
	return q.openPool()
}

// probeRelaxedOrdering finds out whether memory may be registered with relaxed ordering. The driver then uses
// it if the device has it, and nothing says whether it does.
func (q *queues) probeRelaxedOrdering(ordering Ordering) error {
	if ordering == Strict {
		return nil
	}
	b, err := q.device.newBlock(1, ibverbs.LocalWrite|ibverbs.Relaxed)
	b.free()
	q.relaxed = err == nil
	if err != nil && ordering == Relaxed {
		return fmt.Errorf("relaxed ordering is required, and the device refuses it: %w", err)
	}
	return nil
}

// close works from any state, once every queue pair is destroyed.
func (q *queues) close() {
	q.mu.Lock()
	q.closed = true
	q.mu.Unlock()
	if q.attachment != nil {
		q.attachment.Detach()
	}
	for _, cq := range q.cqs {
		cq.Close()
	}
	q.channel.Close()
	if q.pool != nil {
		q.pool.close()
	}
	q.flushTarget.free()
	q.flushSink.free()
	if q.mapping != nil {
		headroom.Unmap(q.mapping)
	}
	q.device.release()
}

// sharedQP is a queue pair whose completions go to a mailbox.
type sharedQP struct {
	ibverbs.QP
	cq       *completionQueue
	reserved int
}

// newQP creates a queue pair of that shape, on one of the completion queues.
func (q *queues) newQP(shape ibverbs.QPConfig, box *mailbox) (qp sharedQP, err error) {
	qp.reserved = shape.Sends + shape.Receives
	if qp.cq, err = q.reserve(qp.reserved); err != nil {
		return sharedQP{}, err
	}
	shape.CQ = qp.cq.CQ
	qp.QP, err = retryAfterEviction(func() (ibverbs.QP, error) { return q.device.NewQP(shape) })
	q.mu.Lock()
	defer q.mu.Unlock()
	if err != nil {
		qp.cq.unreserved += qp.reserved
		return sharedQP{}, err
	}
	q.poll() // A queue pair that has just been destroyed may have had this number.
	q.mailboxes[qp.Number] = box
	return qp, nil
}

// closeQP destroys a queue pair. Some devices leave its completions in the queue.
func (q *queues) closeQP(qp sharedQP) {
	q.mu.Lock()
	delete(q.mailboxes, qp.Number)
	q.mu.Unlock()
	qp.Close()
	q.mu.Lock()
	defer q.mu.Unlock()
	q.poll()
	qp.cq.unreserved += qp.reserved
}

// reserve returns a completion queue in which it has set aside room for n completions.
func (q *queues) reserve(n int) (*completionQueue, error) {
	if cq := q.tryReserve(n); cq != nil {
		return cq, nil
	}
	q.creating.Lock()
	defer q.creating.Unlock()
	if cq := q.tryReserve(n); cq != nil {
		return cq, nil
	}
	cq := &completionQueue{size: firstCQSize}
	if len(q.cqs) > 0 {
		cq.size = cqGrowth * q.cqs[len(q.cqs)-1].size
	}
	cq.size = min(cq.size, q.device.Completions)
	cq.unreserved = cq.size - n
	if q.pool != nil { // The packets of any one queue pair can take all its buffers.
		cq.unreserved -= q.pool.limit
	}
	if cq.unreserved < 0 {
		return nil, fmt.Errorf("the device's completion queues have only %d entries", cq.size)
	}
	var err error
	cq.CQ, err = retryAfterEviction(func() (ibverbs.CQ, error) { return q.device.NewCQOn(q.channel, cq.size) })
	if err != nil {
		return nil, err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.cqs = append(q.cqs, cq)
	q.setFault(q.call.ReqNotifyCQ(cq.CQ))
	return cq, nil
}

func (q *queues) tryReserve(n int) *completionQueue {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, cq := range q.cqs {
		if cq.unreserved >= n {
			cq.unreserved -= n
			return cq
		}
	}
	return nil
}

// owns reports whether the object of an event is one of the shared queues.
func (q *queues) owns(handle uintptr) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	isCQ := func(cq *completionQueue) bool { return cq.Handle == handle }
	return slices.ContainsFunc(q.cqs, isCQ) || q.pool != nil && q.pool.srq.Handle == handle
}

// setFault fails every rail, if err is not nil.
func (q *queues) setFault(err error) {
	if err == nil || q.fault != nil {
		return
	}
	q.fault = err
	q.broken.Store(true)
	for _, box := range q.mailboxes {
		box.filled.Store(true)
		box.waker.Wake()
	}
}

// poll empties the completion queues. That ends, since no buffer is posted again meanwhile. The caller holds the lock.
func (q *queues) poll() {
	found := false
	for _, cq := range q.cqs {
		for more := true; more; {
			completions, err := q.call.PollCQ(cq.CQ, q.completions[:])
			q.setFault(err)
			for i := range completions {
				q.deliver(&completions[i])
			}
			found, more = found || len(completions) > 0, len(completions) == pollBatch
		}
	}
	q.active = q.active || found
	if q.pool != nil {
		q.replenish(found)
	}
}

func (q *queues) pollNow() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.poll()
}

func (q *queues) deliver(wc *ibverbs.Completion) {
	c, box := completion{id: wc.ID, status: wc.Status, size: wc.Len}, q.mailboxes[wc.QP]
	wanted := box != nil && len(box.mail) < maxMail
	if wc.ID&(sendID|moverID|ownID) == 0 {
		q.pool.take(&c, wanted)
	}
	switch {
	case box == nil:
		return
	case wanted:
		box.mail = append(box.mail, c)
	default:
		box.overrun = true
	}
	if box != q.collecting && !box.filled.Load() {
		box.filled.Store(true)
	}
	box.waker.Wake()
}

var errOverrun = errors.New("the peer has sent far more packets than its window allows")

// collect polls, and exchanges an empty list for a mailbox's. It empties freed, a list of the pool's buffers, unless
// it would have to wait just for that.
func (q *queues) collect(box *mailbox, empty []completion, freed *[]int) ([]completion, error) {
	if !q.mu.TryLock() {
		if !box.filled.Load() {
			return empty, nil
		}
		q.mu.Lock()
	}
	q.takeBack(freed)
	q.collecting = box
	q.poll()
	q.collecting = nil
	mail, err := box.mail, q.fault
	box.mail = empty
	if box.filled.Load() {
		box.filled.Store(false)
	}
	if box.overrun {
		err = errOverrun
	}
	q.mu.Unlock()
	return mail, err
}

func (q *queues) takeBack(freed *[]int) {
	if len(*freed) > 0 {
		q.pool.free = append(q.pool.free, *freed...)
		*freed = (*freed)[:0]
	}
}

// giveBack empties freed, a list of the pool's buffers.
func (q *queues) giveBack(freed *[]int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.takeBack(freed)
	q.replenish(false)
}

// Register implements packet.Device.
func (q *queues) Register(memory []byte) (packet.Key, func(), error) {
	d := q.device
	mr, err := d.registerOwn(memory, ibverbs.LocalWrite)
	if err != nil {
		return 0, nil, ibverbs.Explain(err, "a link's send buffer", len(memory))
	}
	d.retain()
	return packet.Key(mr.LKey), func() {
		mr.Close()
		d.release()
	}, nil
}

// Poll implements packet.Device.
func (q *queues) Poll() {
	if q.mu.TryLock() {
		if !q.closed {
			q.poll()
		}
		q.mu.Unlock()
	}
}

// Active implements packet.Device.
func (q *queues) Active() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	active := q.active
	q.active = false
	return active
}

// Fd implements packet.Device.
func (q *queues) Fd() int { return q.channel.Fd }

// Arm implements packet.Device.
func (q *queues) Arm() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return
	}
	for _, cq := range q.cqs {
		q.setFault(q.call.ReqNotifyCQ(cq.CQ))
	}
	q.poll()
}

// TakeEvents implements packet.Device. Further events keep the descriptor readable.
func (q *queues) TakeEvents() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return !q.closed && q.call.TakeEvent(q.channel)
}
