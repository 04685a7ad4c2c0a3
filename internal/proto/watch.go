package proto

import (
	"net"

	"github.com/weftcomm/weft/internal/mem"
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

func (r *Region) load(w Condition) uint64 { return mem.Load(r.word(w)) }

func (w Condition) holds(word uint64) bool {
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

// PollWord returns the word, and whether the condition holds. If peers have mapped the region, it spins
// for a moment first.
func (r *Region) PollWord(w Condition) (word uint64, holds bool) {
	if r.engine == nil {
		return 0, false
	}
	p, looks := r.word(w), 1
	if r.mappers > 0 {
		looks = wordPolls
	}
	for range looks {
		word = mem.Load(p)
		if w.holds(word) {
			return word, true
		}
	}
	return word, false
}

// Watch begins op, which completes when the condition holds, with the word in
// Value. If from is not nil, it fails when that peer can write no more.
func (e *Engine) Watch(op *Op, r *Region, w Condition, from *Conn) error {
	if !e.begin(op, Watch, from) {
		return e.beginError(op)
	}
	if r.engine == nil {
		e.finish(op, net.ErrClosed)
		return nil
	}
	op.region, op.condition = r, w
	op.join(&r.watches, watching)
	op.bucket.item = op
	e.watches(from).push(&op.bucket)
	if !e.CheckWatch(op) && from != nil && from.recvErr != nil {
		e.endWatch(op, from.noMore())
	}
	return nil
}

func (e *Engine) watches(c *Conn) *list[Op] {
	if c == nil {
		return &e.anyPeerWatches
	}
	return &c.watches
}

// CheckWatch completes op if it is a Watch whose condition holds, and says so.
func (e *Engine) CheckWatch(op *Op) bool { return op.state == watching && e.checkWord(op) }

func (e *Engine) checkWord(op *Op) bool {
	op.Value = op.region.load(op.condition)
	if !op.condition.holds(op.Value) {
		return false
	}
	e.endWatch(op, nil)
	return true
}

// ArmWatch is called before a goroutine stops polling op and sleeps. If op is a Watch, it asks the peers
// for a WakeUp, and may complete op.
func (e *Engine) ArmWatch(op *Op) {
	if op.state != watching || op.region.Memory == nil && op.region.Extent == nil {
		return
	}
	r := op.region
	if !r.armed {
		r.armed = true
		e.armedRegions.push(&r.place)
	}
	r.rearm()
}

// rearm asks for a WakeUp at the next write near r's watched words, and then checks those words.
func (r *Region) rearm() {
	lo, hi := len(r.Data), 0
	for n := r.watches.head; n != nil; n = n.next {
		w := &n.item.condition
		lo, hi = min(lo, w.Offset), max(hi, w.Offset+w.Size)
	}
	if r.Memory != nil {
		r.Memory.Watch(lo, hi)
	}
	r.requestWakeUps()
	r.written()
}

// rearmWatches checks and rearms every region on which a goroutine sleeps. It follows a WakeUp.
func (e *Engine) rearmWatches() {
	for n := e.armedRegions.head; n != nil; {
		r := n.item
		n = n.next
		r.rearm()
	}
}

// lateChecks is how many more sweeps check the watched words after a connection has ended. Its peer can
// send no WakeUp, but writes through its mapping until it notices the end.
const lateChecks = 40

// Sweep is called a few times a second while the node is in use, and after that
// for as long as it asks.
func (e *Engine) Sweep() (again bool) {
	clear(e.pieces[:cap(e.pieces)]) // They would keep the program's last buffer from the collector.
	if e.lateChecks > 0 {
		e.lateChecks--
		e.rearmWatches()
	}
	return e.lateChecks > 0 && !e.armedRegions.empty()
}

// written completes the watches that r's memory now satisfies.
func (r *Region) written() {
	for n := r.watches.head; n != nil; {
		op := n.item
		n = n.next
		r.engine.checkWord(op)
	}
}

func (e *Engine) endWatch(op *Op, err error) {
	r := op.region
	op.leave()
	e.watches(op.Conn).remove(&op.bucket)
	if r.armed && r.watches.empty() {
		r.armed = false
		e.armedRegions.remove(&r.place)
		if r.Memory != nil {
			r.Memory.Unwatch()
		}
	}
	op.region = nil
	e.finish(op, err)
}
