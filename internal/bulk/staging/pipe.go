package staging

import (
	"cmp"
	"errors"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
)

const (
	// A Pipe is Congested with maxUploads/2 chunks on their way to the GPU, and at
	// maxUploads a Writer waits for the oldest.
	maxUploads = 16

	// A driver call takes as long as a copy of several MiB within a GPU, and a mark is a driver call that also
	// stalls the GPU. So Pulls are batched: while more arrive, for up to batchPolls polls, and while the GPU is
	// busy with the previous batch. A batch gets one mark, and one kernel makes all its copies that stay within
	// the GPU. The limits keep a batch to about a millisecond's work, in which a byte that crosses the bus
	// counts as busCost bytes.
	batchPulls = 16
	batchBytes = 1 << 30
	batchPolls = 64
	busCost    = 32

	// Within the GPU, the gather kernel makes copies whose mean size is under gatherBelow. Across the bus it is
	// used only for at least busGatherFrom copies with a mean size under busGatherSize, since a kernel may need
	// a switch of contexts and a copy engine does not.
	gatherBelow   = 4 << 20
	busGatherFrom = 16
	busGatherSize = 256 << 10
)

// Pipe is one connection's queue of copies on one GPU. Copies complete in the order in which they began. A Pipe
// is not safe for concurrent use.
type Pipe struct {
	Device mem.Device

	queue           mem.Queue
	marked, reached uint64 // These are the last mark that was enqueued, and the last that the GPU wrote.
	unmarked        bool   // A copy has been added since the last mark.
	err             error

	batch struct {
		moves               []mem.Move // These stay within the GPU, and have not been enqueued yet.
		pulls, bytes, polls int
	}

	uploads []busyChunk // These chunks are on their way to the GPU.
	spent   []mem.Chunk // Readers have finished with these chunks.
	fetched mem.Chunk   // An atomic operation leaves its old value here. Its Host is nil if none is to.
	moves   []mem.Move  // This is scratch space for planning one call's copies.
}

// busyChunk is a chunk that the GPU uses until a ticket is Done.
type busyChunk struct {
	mem.Chunk
	ticket uint64
}

// Open prepares a zero Pipe for copies on d.
func (p *Pipe) Open(d mem.Device) (err error) {
	p.queue, err = d.NewQueue()
	if err == nil {
		p.Device = d
		p.marked, p.err = p.queue.Reached()
		p.reached = p.marked
	}
	return err
}

// Close waits for the copies, and frees the Pipe. No Reader or Writer may still be using it.
func (p *Pipe) Close() {
	p.Wait(p.Ticket())
	p.FreeSpent()
	p.queue.Close()
}

// Ticket returns a number that is Done when all the copies so far are complete.
func (p *Pipe) Ticket() uint64 {
	if p.unmarked {
		return p.marked + 1
	}
	return p.marked
}

// Done reports whether a ticket's copies were over at the last Poll or Wait, and
// whether they failed.
func (p *Pipe) Done(ticket uint64) (done bool, err error) {
	if ticket <= p.reached {
		return true, nil
	}
	return p.err != nil, p.err
}

// Idle reports whether every ticket is Done.
func (p *Pipe) Idle() bool {
	done, _ := p.Done(p.Ticket())
	return done
}

// Congested reports whether the GPU is behind with what has arrived for it.
func (p *Pipe) Congested() bool { return len(p.uploads) >= maxUploads/2 }

// Poll checks the GPU's progress, and reports whether another ticket is Done. If more is set, further Pulls may
// be about to come, so the current batch stays open a little longer.
func (p *Pipe) Poll(more bool) (moved bool) {
	if p.Idle() && len(p.uploads) == 0 {
		return false
	}
	if b := &p.batch; b.pulls > 0 && (more && b.polls < batchPolls || p.reached < p.marked) {
		b.polls++
	} else {
		p.mark()
	}
	reached, err := p.queue.Reached()
	p.err = cmp.Or(p.err, err)
	if p.err == nil {
		moved, p.reached = reached > p.reached, reached
	}
	p.uploads = slices.DeleteFunc(p.uploads, func(u busyChunk) bool {
		done, _ := p.Done(u.ticket)
		if done {
			p.Device.FreeChunk(u.Chunk)
		}
		return done
	})
	return moved || p.err != nil
}

// Wait returns when a ticket is Done.
func (p *Pipe) Wait(ticket uint64) {
	if done, _ := p.Done(ticket); !done {
		p.mark()
		p.queue.Wait(ticket)
	}
	p.Poll(true)
}

// EndBatch has the copies so far begin now, and be Done without any later ones.
func (p *Pipe) EndBatch() { p.mark() }

// mark enqueues the batch and then a mark, unless no copy has been added since the last mark.
func (p *Pipe) mark() {
	if !p.unmarked {
		return
	}
	b := &p.batch
	var err error
	if len(b.moves) == 1 || len(b.moves) > 1 && p.queue.Gather(b.moves) != nil {
		err = p.queue.Copy(b.moves)
	}
	b.moves, b.pulls, b.bytes, b.polls = b.moves[:0], 0, 0, 0
	p.marked, p.unmarked = p.queue.Mark(), false
	if err != nil {
		p.queue.Wait(p.marked)
		p.err = cmp.Or(p.err, err)
	}
}

// submit enqueues p.moves, which have size bytes in all. Some may have begun even if it fails.
func (p *Pipe) submit(size int) error {
	if len(p.moves) == 0 || p.err != nil {
		return p.err
	}
	p.unmarked = true
	if len(p.moves) >= busGatherFrom && size < busGatherSize*len(p.moves) {
		return p.queue.Gather(p.moves)
	}
	return p.queue.Copy(p.moves)
}

// ErrPageable refuses a Pull into memory that the GPU cannot reach.
var ErrPageable = errors.New("the receiving buffer is a plain slice, and not pinned")

// planPull fills p.moves with the copies from sources, which are all CUDA memory, to dst from offset on. It
// returns their total size, and whether all of them stay within device memory.
func (p *Pipe) planPull(dst mem.Buffer, cursor *mem.Cursor, offset int, sources []mem.Buffer) (int, bool, error) {
	p.moves = p.moves[:0]
	start, within := offset, true
	for _, src := range sources {
		err := src.CheckMapped(0, src.Len())
		if err != nil {
			return 0, false, err
		}
		for at := 0; at < src.Len(); {
			part := dst.Part(cursor, offset, src.Len()-at)
			switch {
			case !part.IsCUDA():
				return 0, false, ErrPageable
			case part.Allocation().Err() != nil || src.Allocation().Err() != nil:
				return 0, false, cmp.Or(part.Allocation().Err(), src.Allocation().Err())
			}
			p.moves = append(p.moves, mem.Move{Dst: part.Address(), Src: src.Address() + uintptr(at), Len: part.Len()})
			at += part.Len()
			offset += part.Len()
			within = within && part.OnDevice() && src.OnDevice() && !src.Allocation().OnOtherGPU
		}
	}
	return offset - start, within, dst.CheckMapped(start, offset-start)
}

// PullGuarded is like Pull, but writes no byte that it has read after the guard was changed.
func (p *Pipe) PullGuarded(dst mem.Buffer, c *mem.Cursor, offset int, sources []mem.Buffer, guard mem.Guard) error {
	_, _, err := p.planPull(dst, c, offset, sources)
	if err != nil || p.err != nil {
		return cmp.Or(err, p.err)
	}
	p.unmarked = true
	err = p.queue.GatherGuarded(p.moves, guard)
	p.mark()
	return cmp.Or(err, p.err)
}

// Erase zeroes what a Pull has written to n bytes of dst from offset on, and waits for that. It fails only if
// the GPU's context has failed, and then nothing can read the GPU's memory.
func (p *Pipe) Erase(dst mem.Buffer, offset, n int) {
	p.Wait(p.Ticket())
	p.moves = p.moves[:0]
	var cursor mem.Cursor
	for end := offset + n; offset < end; {
		part := dst.Part(&cursor, offset, end-offset)
		offset += part.Len()
		switch {
		case !part.IsCUDA() || part.Allocation().IsFreed():
		case part.OnDevice():
			p.moves = append(p.moves, mem.Move{Dst: part.Address(), Len: part.Len()})
		default:
			clear(part.Host())
		}
	}
	p.unmarked = true
	err := p.queue.Zero(p.moves)
	p.Wait(p.Ticket())
	p.err = cmp.Or(p.err, err)
}

// Pull begins to copy sources, which are all CUDA memory, to dst from offset on.
func (p *Pipe) Pull(dst mem.Buffer, cursor *mem.Cursor, offset int, sources []mem.Buffer) error {
	size, within, err := p.planPull(dst, cursor, offset, sources)
	if err != nil {
		return err
	}
	b := &p.batch
	if within && size < gatherBelow*len(p.moves) && p.err == nil {
		b.moves = append(b.moves, p.moves...)
		p.unmarked = true
	} else {
		err = p.submit(size)
	}
	if !within {
		size *= busCost
	}
	b.pulls++
	b.bytes += size
	if b.pulls >= batchPulls || b.bytes >= batchBytes {
		p.mark()
	}
	return cmp.Or(err, p.err)
}

// plan fills p.moves with the copies between a chunk and n bytes of buf from offset. Parts of buf that are in
// host memory need no move, since the CPU copies them at once.
func (p *Pipe) plan(buf mem.Buffer, cursor *mem.Cursor, offset int, chunk mem.Chunk, n int, upload bool) error {
	p.moves = p.moves[:0]
	for at := 0; at < n; {
		part := buf.Part(cursor, offset+at, n-at)
		switch staged := chunk.Address + uintptr(at); {
		case part.IsCUDA() && part.Allocation().Err() != nil:
			return part.Allocation().Err()
		case part.OnDevice() && upload:
			p.moves = append(p.moves, mem.Move{Dst: part.Address(), Src: staged, Len: part.Len()})
		case part.OnDevice():
			p.moves = append(p.moves, mem.Move{Dst: staged, Src: part.Address(), Len: part.Len()})
		case upload:
			copy(part.Host(), chunk.Host[at:])
		case part.IsLeased():
			err := part.Allocation().Use(func() error {
				copy(chunk.Host[at:], part.Host())
				return nil
			})
			if err != nil {
				return err
			}
		default:
			copy(chunk.Host[at:], part.Host())
		}
		at += part.Len()
	}
	return buf.CheckMapped(offset, n)
}

// Spent counts the chunks that Readers have finished with. They stay as they are
// until FreeSpent, since a link may still read them.
func (p *Pipe) Spent() int { return len(p.spent) }

// FreeSpent frees the chunks that Spent counts.
func (p *Pipe) FreeSpent() {
	for _, chunk := range p.spent {
		p.Device.FreeChunk(chunk)
	}
	p.spent = p.spent[:0]
}
