package proto

import (
	"net"

	"github.com/weftcomm/weft/internal/mem"
)

// A write that comes in a frame is seen as it lands. One through a peer's
// mapping or Card is not, so a goroutine that waits looks at its word while it spins,
// and before it sleeps asks those peers for a Nudge.

// Comparison is how a word is held against a value: a set of the outcomes
// that satisfy it.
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

// glanceLooks is about a round trip between distant cores.
const glanceLooks = 1500

// Glance returns the word if the condition holds. If peers have mapped the
// region, it gives them a moment.
func (r *Region) Glance(w Condition) (word uint64, holds bool) {
	if r.engine == nil {
		return 0, false
	}
	p, looks := r.word(w), 1
	if r.mappers > 0 {
		looks = glanceLooks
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
		return e.refusal(op)
	}
	if r.engine == nil {
		e.finish(op, net.ErrClosed)
		return nil
	}
	op.region, op.condition = r, w
	op.join(&r.watches, watching)
	op.bucket.item = op
	e.watches(from).push(&op.bucket)
	if !e.Look(op) && from != nil && from.recvErr != nil {
		e.endWatch(op, from.noMore())
	}
	return nil
}

func (e *Engine) watches(c *Conn) *list[Op] {
	if c == nil {
		return &e.looseWatches
	}
	return &c.watches
}

// Look completes op if it is a Watch whose condition holds, and says so.
func (e *Engine) Look(op *Op) bool { return op.state == watching && e.look(op) }

func (e *Engine) look(op *Op) bool {
	op.Value = op.region.load(op.condition)
	if !op.condition.holds(op.Value) {
		return false
	}
	e.endWatch(op, nil)
	return true
}

// Doze is called before a goroutine stops looking at op, which may complete.
func (e *Engine) Doze(op *Op) {
	if op.state != watching || op.region.Memory == nil && op.region.Extent == nil {
		return
	}
	r := op.region
	if !r.dozing {
		r.dozing = true
		e.dozing.push(&r.place)
	}
	r.watchAnew()
}

// watchAnew asks for a Nudge at the next write near r's words, and then looks.
func (r *Region) watchAnew() {
	lo, hi := len(r.Data), 0
	for n := r.watches.head; n != nil; n = n.next {
		w := &n.item.condition
		lo, hi = min(lo, w.Offset), max(hi, w.Offset+w.Size)
	}
	if r.Memory != nil {
		r.Memory.Watch(lo, hi)
	}
	r.tellWatched()
	r.written()
}

// lookAgain answers a Nudge.
func (e *Engine) lookAgain() {
	for n := e.dozing.head; n != nil; {
		r := n.item
		n = n.next
		r.watchAnew()
	}
}

// A peer whose connection ends can send no Nudge, but writes through its mapping
// until it notices. So the sleepers' words get this many more looks.
const lateLooks = 40

// Sweep is called a few times a second while the node is in use, and after that
// for as long as it asks.
func (e *Engine) Sweep() (again bool) {
	clear(e.pieces[:cap(e.pieces)]) // they would keep the program's last buffer from the collector
	if e.lateLooks > 0 {
		e.lateLooks--
		e.lookAgain()
	}
	return e.lateLooks > 0 && !e.dozing.empty()
}

// written completes the watches that r's memory now satisfies.
func (r *Region) written() {
	for n := r.watches.head; n != nil; {
		op := n.item
		n = n.next
		r.engine.look(op)
	}
}

func (e *Engine) endWatch(op *Op, err error) {
	r := op.region
	op.leave()
	e.watches(op.Conn).remove(&op.bucket)
	if r.dozing && r.watches.empty() {
		r.dozing = false
		e.dozing.remove(&r.place)
		if r.Memory != nil {
			r.Memory.Unwatch()
		}
	}
	op.region = nil
	e.finish(op, err)
}
