// Package staging moves bytes between frames and GPU memory, through pinned chunks
// that the GPU fills or empties while the processor works on the next.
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

	// A driver call takes as long as a copy of several MiB within a GPU, and a mark
	// is one that also stalls the GPU. So Pulls are collected while more arrive, for
	// up to batchPolls, and while the GPU is busy with the last batch. They get one
	// mark, and if they are within the GPU one kernel makes them all. A batch is at
	// most about a millisecond's work, in which a byte across the bus counts busCost.
	batchPulls = 16
	batchBytes = 1 << 30
	batchPolls = 64
	busCost    = 32

	// The kernel is used for copies of a mean size under gatherBelow. Across the bus it
	// takes busGatherFrom of them, since a copy engine needs no switch of contexts.
	gatherBelow   = 4 << 20
	busGatherFrom = 16
	busGatherSize = 256 << 10
)

// Pipe is one connection's copies on one GPU. They end in the order begun. Its
// methods are called one at a time.
type Pipe struct {
	Device mem.Device

	queue           mem.Queue
	marked, reached uint64
	unmarked        bool // a copy has come since
	err             error

	batch struct {
		moves               []mem.Move // within the GPU, and not yet begun
		pulls, bytes, polls int
	}

	uploads []marked
	spent   []mem.Chunk
	moves   []mem.Move
}

// marked is a chunk that the GPU uses until a ticket is Done.
type marked struct {
	mem.Chunk
	ticket uint64
}

// Open readies a zero Pipe.
func (p *Pipe) Open(d mem.Device) (err error) {
	p.queue, err = d.NewQueue()
	if err == nil {
		p.Device = d
		p.marked, p.err = p.queue.Reached()
		p.reached = p.marked
	}
	return err
}

// Close waits for the copies, and frees the Pipe. No Reader or Writer is in use.
func (p *Pipe) Close() {
	p.Wait(p.Ticket())
	p.FreeSpent()
	p.queue.Close()
}

// Ticket stands for the copies so far.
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

// Poll reports whether another ticket is Done. With more set, further Pulls may
// be about to come.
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
	p.uploads = slices.DeleteFunc(p.uploads, func(u marked) bool {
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

// submit begins p.moves, which have size bytes. Some may have begun even if it fails.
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

// planPull lists the moves from sources, which are all known to the GPU, to dst from
// offset on. It returns their size, and whether all are within the GPU's memory.
func (p *Pipe) planPull(dst mem.Buffer, cursor *mem.Cursor, offset int, sources []mem.Buffer) (int, bool, error) {
	p.moves = p.moves[:0]
	start, within := offset, true
	for _, src := range sources {
		for at := 0; at < src.Len(); {
			part := dst.Part(cursor, offset, src.Len()-at)
			switch {
			case !part.IsCUDA():
				return 0, false, ErrPageable
			case part.Allocation().Err() != nil || src.Allocation().Err() != nil:
				return 0, false, cmp.Or(part.Allocation().Err(), src.Allocation().Err())
			}
			p.moves = append(p.moves, mem.Move{Dst: part.Address(), Src: src.Address() + uintptr(at), Len: part.Len()})
			at, offset, within = at+part.Len(), offset+part.Len(), within && part.OnDevice() && src.OnDevice()
		}
	}
	return offset - start, within, nil
}

// PullGuarded is Pull that writes nothing which it has read after the guard was changed.
func (p *Pipe) PullGuarded(dst mem.Buffer, cursor *mem.Cursor, offset int, sources []mem.Buffer, guard mem.Guard) error {
	_, _, err := p.planPull(dst, cursor, offset, sources)
	if err != nil || p.err != nil {
		return cmp.Or(err, p.err)
	}
	p.unmarked = true
	err = p.queue.GatherGuarded(p.moves, guard)
	p.mark()
	return cmp.Or(err, p.err)
}

// Erase clears what a Pull has written to n bytes of dst from offset on, and returns when
// that is done. It fails only with the GPU's context, and then nothing can read the GPU's memory.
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

// Pull copies sources, which are all known to the GPU, to dst from offset on.
func (p *Pipe) Pull(dst mem.Buffer, cursor *mem.Cursor, offset int, sources []mem.Buffer) error {
	size, within, err := p.planPull(dst, cursor, offset, sources)
	if err != nil {
		return err
	}
	b := &p.batch
	if within && size < gatherBelow*len(p.moves) && p.err == nil {
		b.moves, p.unmarked = append(b.moves, p.moves...), true
	} else {
		err = p.submit(size)
	}
	if !within {
		size *= busCost
	}
	b.pulls, b.bytes = b.pulls+1, b.bytes+size
	if b.pulls >= batchPulls || b.bytes >= batchBytes {
		p.mark()
	}
	return cmp.Or(err, p.err)
}

// plan lists the moves between a chunk and n bytes of buf from offset. The
// processor copies the parts that it can reach, at once.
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
	return nil
}

// Spent counts the chunks that Readers have finished with. They stay as they are
// until FreeSpent, since a link may still read them.
func (p *Pipe) Spent() int { return len(p.spent) }

// FreeSpent frees those chunks.
func (p *Pipe) FreeSpent() {
	for _, chunk := range p.spent {
		p.Device.FreeChunk(chunk)
	}
	p.spent = p.spent[:0]
}
