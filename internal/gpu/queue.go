package gpu

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

const (
	// Each thread block of a kernel copies up to pieceSize bytes. It must equal the constant piece in
	// guarded.cu.
	pieceSize = 32 << 10

	gatherThreads = 256
	moveSize      = 24 // A move in a copyList is three words: destination, source and length.

	// The driver hands an upload shorter than inlineBelow to the compute engine, unless it is a 2D copy of two
	// rows. There it would wait behind parked streams, and for a switch from another process's context, which
	// takes 140 µs. A copy engine does neither. Upload leaves rowGap bytes between the rows.
	inlineBelow = 64 << 10
	rowGap      = 64

	// healthCheckAfter is how long a mark may be late before the GPU's health is checked.
	healthCheckAfter = 20 * time.Millisecond
)

// Queue implements mem.Queue. It has marks of its own, and shares a lane with other Queues.
type Queue struct {
	device *Device
	*markWords
	err error

	lane     *lane       // It changes only while the Queue is idle, so the Queue's work stays in order.
	unmarked atomic.Bool // Work has been enqueued since the last mark.

	lists []copyList // A kernel may still read these.

	seen  uint64        // This is the last mark that Reached has seen.
	since time.Duration // This is when the next mark was first found late, or the last health check; or 0.
	polls int
}

// copyList is a chunk that lists the moves for a kernel, which reads it until the stream reaches mark.
type copyList struct {
	mem.Chunk
	mark uint64
}

// NewQueue returns a queue for copies.
func (d *Device) NewQueue() (mem.Queue, error) {
	p := &d.pool
	p.mu.Lock()
	q, ok := pop(&p.freeQueues)
	p.mu.Unlock()
	if !ok {
		var err error
		q = &Queue{device: d}
		q.markWords, err = d.newMarkWords()
		if err != nil {
			return nil, err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.queues == nil {
		p.queues = map[*Queue]struct{}{}
	}
	p.queues[q] = struct{}{}
	return q, nil
}

// Close frees the queue.
func (q *Queue) Close() {
	d := q.device
	q.freeLists(q.issued.Load() + 1)
	d.pool.mu.Lock()
	delete(d.pool.queues, q)
	keep := q.err == nil && len(d.pool.freeQueues) < keptQueues
	if keep {
		d.pool.freeQueues = append(d.pool.freeQueues, q)
	}
	d.pool.mu.Unlock()
	if !keep {
		d.freeMarkWords(q.markWords)
	}
}

// idle reports whether all of the Queue's work is done. Any goroutine may call it.
func (q *Queue) idle() bool { return !q.unmarked.Load() && q.reached.Load() == q.issued.Load() }

// takeLane comes before new work. It moves a Queue that is idle to the best lane.
func (q *Queue) takeLane() {
	if q.lane == nil || q.idle() {
		q.lane = q.device.lanes.choose(q)
	}
	q.unmarked.Store(true)
}

// enqueue runs f, which adds work to the Queue's stream.
func (q *Queue) enqueue(f func(libcuda.Stream) error) error {
	q.takeLane()
	return q.device.Enqueue(func() error { return f(q.lane.stream) })
}

// Copy enqueues a cuMemcpyAsync for each move.
func (q *Queue) Copy(moves []mem.Move) error {
	if q.err != nil {
		return q.err
	}
	return q.enqueue(func(stream libcuda.Stream) error {
		for _, m := range moves {
			if err := stream.Copy(m.Dst, m.Src, m.Len); err != nil {
				return err
			}
		}
		return nil
	})
}

// Zero enqueues a memset of each move's destination.
func (q *Queue) Zero(moves []mem.Move) error {
	if q.err != nil {
		return q.err
	}
	return q.enqueue(func(stream libcuda.Stream) error {
		for _, m := range moves {
			err := stream.Zero(m.Dst, m.Len)
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// Gather enqueues a kernel that makes all the moves.
func (q *Queue) Gather(moves []mem.Move) error {
	if q.device.ptxErr != nil {
		return q.Copy(moves)
	}
	err := q.launch(q.device.gather, moves)
	if errors.Is(err, errNoList) {
		return q.Copy(moves) // Separate copies need no list.
	}
	return err
}

// GatherGuarded enqueues the kernel of guarded.cu, which stops writing once the guard has changed.
func (q *Queue) GatherGuarded(moves []mem.Move, guard mem.Guard) error {
	if q.device.ptxErr != nil {
		return q.device.ptxErr
	}
	q.takeLane()
	state := uint64(q.lane.guardState)
	if len(moves) != 1 || q.err != nil {
		return q.launch(q.device.guarded, moves, 0, 0, 0, uint64(guard.Address), guard.Value, state)
	}
	m := moves[0]
	blocks := (m.Len + pieceSize - 1) / pieceSize
	return q.enqueue(func(stream libcuda.Stream) error {
		return stream.Launch(q.device.guarded, blocks, gatherThreads,
			0, uint64(m.Dst), uint64(m.Src), uint64(m.Len), uint64(guard.Address), guard.Value, state)
	})
}

var errNoList = errors.New("there is no pinned memory for a list of copies")

// launch splits the moves into pieces, lists those in pinned memory, and runs a kernel with a thread block for
// each piece. The kernel's first argument is the list's address, and more holds the others.
func (q *Queue) launch(kernel libcuda.Kernel, moves []mem.Move, more ...uint64) error {
	if q.err != nil {
		return q.err
	}
	var args [7]uint64
	count := 1 + copy(args[1:], more)
	for done := 0; len(moves) > 0; {
		chunk, err := q.device.Chunk()
		if err != nil {
			return fmt.Errorf("%w: %w", errNoList, err)
		}
		q.lists = append(q.lists, copyList{chunk, q.issued.Load() + 1})
		blocks := 0
		for room := chunk.Host; len(moves) > 0 && len(room) >= moveSize; room = room[moveSize:] {
			m := &moves[0]
			n := min(m.Len-done, pieceSize)
			binary.NativeEndian.PutUint64(room, uint64(m.Dst)+uint64(done))
			binary.NativeEndian.PutUint64(room[8:], uint64(m.Src)+uint64(done))
			binary.NativeEndian.PutUint64(room[16:], uint64(n))
			blocks++
			done += n
			if done == m.Len {
				moves, done = moves[1:], 0
			}
		}
		args[0] = uint64(chunk.Address)
		err = q.enqueue(func(stream libcuda.Stream) error {
			return stream.Launch(kernel, blocks, gatherThreads, args[:count]...)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (q *Queue) freeLists(reached uint64) {
	q.lists = slices.DeleteFunc(q.lists, func(l copyList) bool {
		if l.mark <= reached {
			q.device.FreeChunk(l.Chunk)
		}
		return l.mark <= reached
	})
}

// Upload copies n bytes of a chunk to the GPU. It rearranges a short upload as two rows with a gap between them,
// so that it goes to a copy engine (see inlineBelow). An odd length takes a second copy for the last two bytes.
func (q *Queue) Upload(dst uintptr, from mem.Chunk, n int) error {
	if n < 2 || n >= inlineBelow || q.err != nil {
		return q.Copy([]mem.Move{{Dst: dst, Src: from.Address, Len: n}})
	}
	p, half := from.Host, n/2
	tail := p[n+rowGap:]
	tail[0], tail[rowGap] = p[n-2], p[n-1]
	copy(p[half+rowGap:], p[half:2*half])
	return q.enqueue(func(stream libcuda.Stream) error {
		err := stream.UploadRows(dst, &p[0], half, half+rowGap)
		if err == nil && n%2 == 1 {
			err = stream.UploadRows(dst+uintptr(n-2), &tail[0], 1, rowGap)
		}
		return err
	})
}

// Mark enqueues the write of the next mark, and returns that mark.
func (q *Queue) Mark() uint64 {
	q.takeLane()
	mark := q.issued.Add(1)
	q.unmarked.Store(false)
	if q.err == nil {
		stream := q.lane.stream
		q.err = q.device.Enqueue(func() error {
			err := stream.Write(q.address, mark)
			if err != nil {
				// Without the mark, nothing else would tell when the earlier copies have ended.
				_ = libcuda.WithRelaxedCapture(stream.Synchronize)
			}
			return err
		})
	}
	return mark
}

// Reached returns the last mark that the GPU has written. It makes no driver call.
func (q *Queue) Reached() (uint64, error) {
	reached := q.reached.Load()
	sys.RaceSync()
	q.polls++
	if reached != q.seen {
		q.seen, q.since = reached, 0
		q.freeLists(reached)
	} else if q.polls%256 == 0 && q.err == nil && reached != q.issued.Load() {
		q.checkLate()
	}
	return reached, q.err
}

// checkLate fails the queue if the GPU has failed, and starts a health check when a mark stays late.
func (q *Queue) checkLate() {
	now := sys.Now()
	q.err = q.device.failure()
	if q.since == 0 {
		q.since = now
	} else if now-q.since >= healthCheckAfter {
		q.since = now
		q.device.checkHealth()
	}
}

// Wait spins for up to spinFor, and then sleeps between polls. Unlike Device.await it polls through Reached on
// the caller's goroutine, and cannot be cancelled, since the GPU may still be using the caller's buffers.
func (q *Queue) Wait(mark uint64) {
	for began := sys.Now(); ; {
		if reached, err := q.Reached(); reached >= mark || err != nil {
			return
		}
		if sys.Now()-began < spinFor {
			sys.Yield()
		} else {
			time.Sleep(nap)
			q.checkLate()
		}
	}
}
