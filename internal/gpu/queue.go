package gpu

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

const (
	// Each block of a kernel copies up to pieceSize bytes. It is the piece of guarded.cu.
	pieceSize = 32 << 10

	// readingSize is the size of the word that the blocks of guarded.cu share.
	readingSize = 8

	gatherThreads = 256
	moveSize      = 24

	// The driver hands a shorter upload than this to the compute engine, unless it
	// has two rows. There it would wait for a switch from another process's context,
	// which takes 140 µs, and behind parked streams. A copy engine does neither.
	inlineBelow = 64 << 10
	rowGap      = 64

	// suspectAfter is how long a mark may be late before the GPU's health is checked.
	suspectAfter = 20 * time.Millisecond
)

// Queue is a mem.Queue on a stream of its own.
type Queue struct {
	device *Device
	stream libcuda.Stream
	*signals
	err error

	lists   []list  // that a kernel may still read
	reading uintptr // The kernel guarded keeps its state here. It is 0 until that is first used.

	seen  uint64 // the last mark that was seen reached
	since time.Duration
	polls int
}

type list struct {
	mem.Chunk
	mark uint64
}

// NewQueue returns a queue for copies.
func (d *Device) NewQueue() (mem.Queue, error) {
	p := &d.pool
	p.mu.Lock()
	q, ok := pop(&p.spare)
	p.mu.Unlock()
	if !ok {
		var err error
		q = &Queue{device: d}
		q.signals, err = d.newSignals()
		if err != nil {
			return nil, err
		}
		if err := d.serve(func() (err error) { q.stream, err = libcuda.NewStream(); return err }); err != nil {
			d.freeSignals(q.signals)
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
	keep := q.err == nil && len(d.pool.spare) < keptQueues
	if keep {
		d.pool.spare = append(d.pool.spare, q)
	}
	d.pool.mu.Unlock()
	if !keep {
		_ = d.serve(q.stream.Destroy) // it fails only with the context
		d.freeSignals(q.signals)
		if q.reading != 0 {
			d.later(func() { _ = d.Do(func() error { return libcuda.Free(q.reading) }) })
		}
	}
}

// Copy begins the moves.
func (q *Queue) Copy(moves []mem.Move) error {
	if q.err != nil {
		return q.err
	}
	return q.device.Enqueue(func() error {
		for _, m := range moves {
			if err := q.stream.Copy(m.Dst, m.Src, m.Len); err != nil {
				return err
			}
		}
		return nil
	})
}

// Zero begins to clear the moves' destinations.
func (q *Queue) Zero(moves []mem.Move) error {
	if q.err != nil {
		return q.err
	}
	return q.device.Enqueue(func() error {
		for _, m := range moves {
			err := q.stream.Zero(m.Dst, m.Len)
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// Gather makes the moves by a kernel.
func (q *Queue) Gather(moves []mem.Move) error {
	err := q.launch(q.device.gather, moves)
	if errors.Is(err, errNoList) {
		return q.Copy(moves) // which needs no list
	}
	return err
}

// GatherGuarded makes the moves by the kernel of guarded.cu.
func (q *Queue) GatherGuarded(moves []mem.Move, guard mem.Guard) error {
	if q.reading == 0 {
		err := q.device.serve(q.allocReading)
		if err != nil {
			return err
		}
	}
	if len(moves) != 1 || q.err != nil {
		return q.launch(q.device.guarded, moves, 0, 0, 0, uint64(guard.Address), guard.Value, uint64(q.reading))
	}
	m := moves[0]
	blocks := (m.Len + pieceSize - 1) / pieceSize
	return q.device.Enqueue(func() error {
		return q.stream.Launch(q.device.guarded, blocks, gatherThreads,
			0, uint64(m.Dst), uint64(m.Src), uint64(m.Len), uint64(guard.Address), guard.Value, uint64(q.reading))
	})
}

func (q *Queue) allocReading() (err error) {
	q.reading, err = libcuda.Alloc(readingSize)
	if err == nil {
		q.err = cmp.Or(q.err, q.stream.Zero(q.reading, readingSize))
	}
	return err
}

var errNoList = errors.New("there is no pinned memory for a list of copies")

// launch lists the moves in pinned memory, in pieces, and runs a kernel with a block for
// each piece. The kernel's arguments are the list and then more.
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
		q.lists = append(q.lists, list{chunk, q.issued.Load() + 1})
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
		err = q.device.Enqueue(func() error {
			return q.stream.Launch(kernel, blocks, gatherThreads, args[:count]...)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (q *Queue) freeLists(reached uint64) {
	q.lists = slices.DeleteFunc(q.lists, func(l list) bool {
		if l.mark <= reached {
			q.device.FreeChunk(l.Chunk)
		}
		return l.mark <= reached
	})
}

// Upload copies a short run as two rows with a gap between. An odd one takes a
// second copy for its last two bytes.
func (q *Queue) Upload(dst uintptr, from mem.Chunk, n int) error {
	if n < 2 || n >= inlineBelow || q.err != nil {
		return q.Copy([]mem.Move{{Dst: dst, Src: from.Address, Len: n}})
	}
	p, half := from.Host, n/2
	tail := p[n+rowGap:]
	tail[0], tail[rowGap] = p[n-2], p[n-1]
	copy(p[half+rowGap:], p[half:2*half])
	return q.device.Enqueue(func() error {
		err := q.stream.UploadRows(dst, &p[0], half, half+rowGap)
		if err == nil && n%2 == 1 {
			err = q.stream.UploadRows(dst+uintptr(n-2), &tail[0], 1, rowGap)
		}
		return err
	})
}

// Mark has the stream write its next number.
func (q *Queue) Mark() uint64 {
	mark := q.issued.Add(1)
	if q.err == nil {
		q.err = q.device.Enqueue(func() error {
			err := q.stream.Write(q.address, mark)
			if err != nil {
				_ = libcuda.Aside(q.stream.Synchronize) // nothing else would tell when the copies are over
			}
			return err
		})
	}
	return mark
}

// Reached reads that number, with no call of the driver.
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

func (q *Queue) checkLate() {
	now := sys.Now()
	q.err = q.device.failure()
	if q.since == 0 {
		q.since = now
	} else if now-q.since >= suspectAfter {
		q.since = now
		q.device.suspect()
	}
}

// Wait spins, and naps if the mark is long in coming.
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
