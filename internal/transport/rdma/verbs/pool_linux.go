package verbs

import (
	"bytes"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/ffi"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

const (
	// A pool starts with one slab, and doubles whenever it has nearly run dry, or links hold half of it.
	poolSlabBuffers = 64
	maxPoolBuffers  = 32 * poolSlabBuffers

	// repostBatch is the fewest buffers that are worth a call, unless the pool is low.
	repostBatch = 4

	// growthDelay is how long a pool that could not grow does not try again.
	growthDelay = time.Second
)

// packetCopy holds a packet that has had to leave its buffer.
type packetCopy [packet.PacketSize]byte

var packetCopies = sync.Pool{New: func() any { return new(packetCopy) }}

// receivePool is a shared receive queue (SRQ) with its buffers. No peer has any to itself. If they run out, the
// peers' devices get a receiver-not-ready NAK and try again. Links hold at most three quarters, and get copies of
// further packets, so one that is stuck stops no other. The lock of its queues guards it.
type receivePool struct {
	srq   ibverbs.SRQ
	limit int // The queue holds this many buffers.

	slabs  []block
	posted int   // The queue has this many buffers, or their completions have not been polled.
	free   []int // These are to be posted.

	// A queue pair that was destroyed before it had drained may have kept a buffer. This many may be lost so.
	doubtful int

	crowded  bool // Links have held over half of the buffers since the last poll.
	growing  bool
	failedAt time.Duration // The last growth failed at this time, unless it is 0.
	growers  sync.WaitGroup
}

// openPool gives q a pool, if its device has shared receive queues.
func (q *queues) openPool() error {
	d := q.device
	limit := min(maxPoolBuffers, d.SharedRequests, d.Completions/2, lockableBuffers()) / poolSlabBuffers * poolSlabBuffers
	if limit == 0 {
		return nil
	}
	srq, err := retryAfterEviction(func() (ibverbs.SRQ, error) { return d.NewSRQ(limit) })
	switch {
	case headroom.IsShortage(err):
		return err
	case err != nil:
		return nil //nolint:nilerr // Each rail has buffers of its own instead.
	}
	q.pool = &receivePool{srq: srq, limit: limit}
	if err := q.addSlab(); err != nil {
		return err
	}
	return q.fault
}

// lockableBuffers keeps a pool, which never shrinks, to an eighth of a limit on locked memory.
func lockableBuffers() int {
	var limit unix.Rlimit
	if mayLockAnyAmount() || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return maxPoolBuffers
	}
	return max(int(limit.Cur/8/packet.PacketSize), poolSlabBuffers)
}

// mayLockAnyAmount reports whether the process has CAP_IPC_LOCK, which counts only outside user namespaces.
func mayLockAnyAmount() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	users, _ := os.ReadFile("/proc/self/uid_map") // A kernel without user namespaces lacks it.
	allUsers := len(users) == 0 || bytes.Contains(users, []byte("4294967295"))
	return err == nil && sets[0].Effective&(1<<unix.CAP_IPC_LOCK) != 0 && allUsers
}

func (p *receivePool) size() int { return len(p.slabs) * poolSlabBuffers }

func (p *receivePool) buffer(id int) (bytes []byte, lkey uint32) {
	s := &p.slabs[id/poolSlabBuffers]
	return s.bytes[id%poolSlabBuffers*packet.PacketSize:][:packet.PacketSize], s.LKey
}

// addSlab registers more buffers, with no lock, and posts them.
func (q *queues) addSlab() error {
	slab, err := q.device.newBlock(poolSlabBuffers*packet.PacketSize, ibverbs.LocalWrite)
	if err != nil {
		return err
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	p := q.pool
	for i := range poolSlabBuffers {
		p.free = append(p.free, p.size()+i)
	}
	p.slabs = append(p.slabs, slab)
	q.post()
	return nil
}

// grow adds that many slabs. It runs on a goroutine of its own.
func (q *queues) grow(slabs int) {
	var err error
	for ; slabs > 0 && err == nil; slabs-- {
		err = q.addSlab()
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pool.growing = false
	if err != nil {
		q.pool.failedAt = sys.Now()
	}
}

// take handles the completion of one of the pool's buffers. If the packet is wanted, it puts that in c.
func (p *receivePool) take(c *completion, wanted bool) {
	p.posted--
	buffer, _ := p.buffer(int(c.id))
	held := p.size() - p.posted - len(p.free)
	p.crowded = p.crowded || held > p.size()/2
	switch {
	case !wanted || c.status != 0:
	case held <= p.size()-p.size()/4:
		c.bytes = buffer[:c.size]
		return
	default:
		c.bytes = packetCopies.Get().(*packetCopy)[:c.size]
		copy(c.bytes, buffer)
		c.copied = true
	}
	p.free = append(p.free, int(c.id))
}

// copyTable gives ids to the copies that a rail's link has.
type copyTable struct {
	copies []*packetCopy
	vacant []int
}

func (t *copyTable) add(bytes []byte) (id int) {
	i := len(t.copies)
	if last := len(t.vacant) - 1; last >= 0 {
		i, t.vacant = t.vacant[last], t.vacant[:last]
	} else {
		t.copies = append(t.copies, nil)
	}
	t.copies[i] = (*packetCopy)(bytes[:packet.PacketSize])
	return copyID | i
}

func (t *copyTable) remove(id int) {
	i := id &^ copyID
	packetCopies.Put(t.copies[i])
	t.copies[i], t.vacant = nil, append(t.vacant, i)
}

// replenish posts the free buffers when that is due. After a poll that has found completions it waits
// for more of them, since somebody waits for those.
func (q *queues) replenish(found bool) {
	p := q.pool
	low := p.posted-p.doubtful < p.size()/4
	if low || len(p.free) >= pollBatch || len(p.free) >= repostBatch && !found {
		q.post()
	}
	wanted := low || p.crowded
	p.crowded = false
	if wanted && !p.growing && p.size() < p.limit && (p.failedAt == 0 || sys.Now()-p.failedAt >= growthDelay) {
		p.growing = true
		slabs := min(len(p.slabs), p.limit/poolSlabBuffers-len(p.slabs))
		p.growers.Go(func() { q.grow(slabs) })
	}
}

func (q *queues) doubtBuffer() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.pool.doubtful = min(q.pool.doubtful+1, q.pool.limit/2)
}

// post posts the free buffers.
func (q *queues) post() {
	for p := q.pool; len(p.free) > 0; {
		keep := max(len(p.free)-pollBatch, 0)
		for i, id := range p.free[keep:] {
			buffer, lkey := p.buffer(id)
			setReceive(&q.recvs[i], &q.recvSGEs[i], uint64(id), buffer, lkey)
			if i > 0 {
				q.recvs[i-1].Next = ffi.Address(&q.recvs[i])
			}
		}
		p.posted += len(p.free) - keep
		p.free = p.free[:keep]
		q.setFault(q.call.PostSRQRecv(p.srq, &q.recvs[0]))
	}
}

func setReceive(wr *ibverbs.RecvWR, sge *ibverbs.SGE, id uint64, buffer []byte, lkey uint32) {
	sge.Address, sge.Len, sge.Key = ffi.Address(&buffer[0]), uint32(len(buffer)), lkey
	wr.ID, wr.Next, wr.Pieces, wr.Count = id, 0, ffi.Address(sge), 1
}

// close frees a pool that nothing polls any more.
func (p *receivePool) close() {
	p.growers.Wait()
	p.srq.Close()
	for _, s := range p.slabs {
		s.free()
	}
}
