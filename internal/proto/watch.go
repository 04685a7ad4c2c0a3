package proto

import (
	"net"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/wire"
)

// This file waits for a word of a region to meet a condition. A write that comes in a frame is seen as it
// lands. One through a peer's mapping or RDMA device is not, so a goroutine that waits polls its word
// while it spins, and before it sleeps it asks those peers for a WakeUp frame.

// Comparison is how a word is compared with a value: the set of outcomes that satisfy it.
type Comparison uint8

// The outcomes.
const (
	Less Comparison = 1 << iota
	Equal
	Greater
)

// Condition is what a Watch waits for. The caller has checked that the word is
// in the region and aligned.
type Condition struct {
	Offset, Size int
	Is           Comparison
	Value        uint64
}

func (r *Region) word(w Condition) []byte { return r.Data[w.Offset:][:w.Size] }

func (r *Region) load(w Condition) uint64 { return mem.Watch(r.word(w)) }

// Holds reports whether a word meets the condition.
func (w Condition) Holds(word uint64) bool {
	switch {
	case word == w.Value:
		return w.Is&Equal != 0
	case word < w.Value:
		return w.Is&Less != 0
	}
	return w.Is&Greater != 0
}

// wordPolls loads of a word take about as long as a round trip between distant cores.
const wordPolls = 1500

// PollWord returns the word, and whether the condition holds. With spin set, it waits a moment for that
// if peers have mapped the region. It takes no lock that a connection needs.
func (r *Region) PollWord(w Condition, spin bool) (word uint64, holds bool) {
	r.inUse.Lock()
	defer r.inUse.Unlock()
	if r.closed {
		return 0, false
	}
	p, looks := r.word(w), 1
	if spin && r.mappers.Load() > 0 {
		looks = wordPolls
	}
	for range looks {
		word = mem.Watch(p)
		if w.Holds(word) {
			return word, true
		}
	}
	return word, false
}

// Watch begins op, which completes when the condition holds, with the word in
// Value. If from is not nil, it fails when that peer can write no more. For a region on a GPU, see gpuword.go.
func (e *Engine) Watch(op *Op, r *Region, w Condition, from *Conn) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.begin(op, Watch, from); err != nil {
		return err
	}
	if r.closed {
		e.finish(op, net.ErrClosed)
		return nil
	}
	if r.watchesByBucket == nil {
		r.watchesByBucket = container.Table[int, Op]{}
	}
	op.region, op.condition, op.bucket.Item, op.inBucket.Item = r, w, op, op
	op.join(&r.watches, watching)
	r.watchesByBucket.Push(mapped.Bucket(w.Offset), &op.inBucket)
	e.watches(from).Push(&op.bucket)
	r.watched.Add(1)
	if !e.checkWord(op) && from != nil && from.target.watchErr != nil {
		e.endWatch(op, from.target.watchErr)
	}
	return nil
}

func (e *Engine) watches(c *Conn) *container.List[Op] {
	if c == nil {
		return &e.anyPeerWatches
	}
	return &c.target.watches
}

// CheckWatch completes a Watch if its condition holds.
func (e *Engine) CheckWatch(op *Op) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if op.Running() {
		e.checkWord(op)
	}
}

// ArmWatch is called before a goroutine stops polling a Watch and sleeps. It asks the peers for a WakeUp,
// and may complete op.
func (e *Engine) ArmWatch(op *Op) {
	e.mu.Lock()
	defer e.mu.Unlock()
	r := op.region
	if !op.Running() || r.Memory == nil && r.Extent == nil {
		return
	}
	if !r.armed {
		r.armed, r.lo, r.hi = true, len(r.Data), 0
		e.armedRegions.Push(&r.place)
	}
	r.cover(op.condition)
	r.arm()
	e.checkWord(op)
}

// Sweep is called a few times a second while the node is in use, and after that
// for as long as it asks.
func (e *Engine) Sweep() (again bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.lateChecks > 0 {
		e.lateChecks--
		e.rearmWatches()
	}
	return e.lateChecks > 0 && !e.armedRegions.Empty()
}

// lateChecks is how many more sweeps check the watched words after a connection has ended. Its peer can
// send no WakeUp, but writes through its mapping until it notices the end.
const lateChecks = 40

// written follows a write of size bytes at offset, and completes the watches that it satisfies.
func (r *Region) written(offset, size int) {
	// The addition is a barrier after the write. A new watch counts itself and then reads its word,
	// so one of the two sees the other.
	if r.watched.Add(0) == 0 {
		return
	}
	r.engine.mu.Lock()
	defer r.engine.mu.Unlock()
	// In a region that is not aligned, a watched word can begin up to 7 bytes before the write.
	first, last := max(offset-mapped.WordSize+1, 0)/mapped.WordSize, (offset+size-1)/mapped.WordSize
	if last-first >= r.watches.Len {
		r.checkWatches()
		return
	}
	for word := first; word <= last; word++ {
		r.checkBucket(mapped.Bucket(word * mapped.WordSize))
	}
}

// writtenAnywhere is written for a write whose place is not known.
func (r *Region) writtenAnywhere() { r.written(0, r.Size()) }

// failWatches ends the watches that name c, now and later.
func (t *target) failWatches(err error) {
	c := t.conn
	e := c.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	t.watchErr = err
	for op := t.watches.First(); op != nil; op = t.watches.First() {
		op.adopter = c
		e.cancelWatch(op, err)
	}
}

// The callers of the rest of this file hold the engine's lock.

// cover widens the armed range to take in a watched word.
func (r *Region) cover(w Condition) {
	r.lo, r.hi = min(r.lo, w.Offset), max(r.hi, w.Offset+w.Size)
}

// arm asks for a WakeUp at the next write in the armed range. The caller then checks the watched words.
func (r *Region) arm() {
	if r.Memory != nil {
		r.Memory.Watch(r.lo, r.hi)
	}
	r.requestWakeUps()
}

// rearm is arm after a WakeUp. Now and then it also narrows the range, which takes a look at every watch.
func (r *Region) rearm() {
	r.rearms++
	if r.rearms >= r.watches.Len {
		r.rearms, r.lo, r.hi = 0, len(r.Data), 0
		for op := range r.watches.UpTo(r.watches.Len) {
			r.cover(op.condition)
		}
	}
	r.arm()
}

// rearmWatches checks and rearms every region on which a goroutine sleeps, after writes that could be anywhere.
func (e *Engine) rearmWatches() {
	for n := e.armedRegions.Head; n != nil; {
		r := n.Item
		n = n.Next
		r.rearm()
		r.checkWatches()
	}
}

// wakeUp rearms r, and checks the watches that a WakeUp with this place may have satisfied.
func (r *Region) wakeUp(place uint64) {
	if !r.armed {
		return
	}
	r.rearm()
	switch {
	case place == wire.WroteMarked && r.Memory != nil:
		if r.Memory.TakeMarks(r.checkBucket) {
			r.checkWatches()
		}
	case place >= wire.WroteWord:
		r.checkBucket(mapped.Bucket(int(place - wire.WroteWord)))
	default:
		r.checkWatches()
	}
}

func (r *Region) checkBucket(bucket int) { r.checkAll(r.watchesByBucket[bucket]) }

func (r *Region) checkWatches() { r.checkAll(r.watches) }

// checkAll completes those of the watches that r's memory now satisfies. On a GPU, any of them may be.
func (r *Region) checkAll(watches container.List[Op]) {
	for n := watches.Head; n != nil; {
		op := n.Item
		n = n.Next
		if r.CUDA.OnDevice() {
			r.engine.endWatch(op, nil)
		} else {
			r.engine.checkWord(op)
		}
	}
}

// checkWord completes op if its word is known to meet the condition, and reports whether it did.
func (e *Engine) checkWord(op *Op) bool {
	if op.region.CUDA.OnDevice() {
		return false
	}
	op.Value = op.region.load(op.condition)
	if !op.condition.Holds(op.Value) {
		return false
	}
	e.endWatch(op, nil)
	return true
}

// cancelWatch fails op with cause, unless its condition holds.
func (e *Engine) cancelWatch(op *Op, cause error) {
	if !e.checkWord(op) {
		e.endWatch(op, cause)
	}
}

func (e *Engine) endWatch(op *Op, err error) {
	r := op.region
	op.leave()
	r.watchesByBucket.Remove(mapped.Bucket(op.condition.Offset), &op.inBucket)
	e.watches(op.Conn).Remove(&op.bucket)
	r.watched.Add(-1)
	if r.armed && r.watches.Empty() {
		r.armed = false
		e.armedRegions.Remove(&r.place)
		if r.Memory != nil {
			r.Memory.Unwatch()
		}
	}
	op.region = nil
	e.finish(op, err)
}
