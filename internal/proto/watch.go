package proto

import (
	"net"

	"github.com/weftcomm/weft/internal/mem"
)

// A write that comes in a frame is seen as it lands. One through a peer's
// mapping is not, so a goroutine that waits looks at its word while it spins,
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
	Region       *Region
	Offset, Size int
	Is           Comparison
	Value        uint64
}

// Test returns the word, and whether the condition holds. The region is open.
func (w *Condition) Test() (word uint64, holds bool) {
	word = mem.Load(w.Region.Data[w.Offset:][:w.Size])
	return word, w.holds(word)
}

func (w *Condition) holds(word uint64) bool {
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

// Glance is Test for a region that may have closed. If peers may map the
// region, it gives them a moment.
func (w *Condition) Glance() (word uint64, holds bool) {
	r := w.Region
	if r.engine == nil {
		return 0, false
	}
	if r.mappers == 0 {
		return w.Test()
	}
	p := r.Data[w.Offset:][:w.Size]
	for range glanceLooks {
		if word = mem.Load(p); w.holds(word) {
			return word, true
		}
	}
	return word, false
}

// Watch begins op, which completes when the condition holds, with the word in
// Value. If from is not nil, it fails when that peer can write no more.
func (e *Engine) Watch(op *Op, w Condition, from *Conn) error {
	if !e.begin(op, Watch, from) {
		return e.refusal(op)
	}
	if w.Region.engine == nil {
		e.finish(op, net.ErrClosed)
		return nil
	}
	op.condition = w
	op.join(&w.Region.watches, watching)
	if from != nil {
		op.bucket.item = op
		from.watches.push(&op.bucket)
	}
	if !e.Look(op) && from != nil && from.recvErr != nil {
		e.endWatch(op, from.noMore())
	}
	return nil
}

// Look completes op if it is a Watch whose condition holds, and says so.
func (e *Engine) Look(op *Op) bool { return op.state == watching && e.look(op) }

func (e *Engine) look(op *Op) (holds bool) {
	if op.Value, holds = op.condition.Test(); holds {
		e.endWatch(op, nil)
	}
	return holds
}

// Doze is called before a goroutine stops looking at op, which may complete.
func (e *Engine) Doze(op *Op) {
	if op.state != watching || op.condition.Region.Memory == nil {
		return
	}
	r := op.condition.Region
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
	r.Memory.Watch(lo, hi)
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

// written completes the watches that r's memory now satisfies.
func (r *Region) written() {
	for n := r.watches.head; n != nil; {
		op := n.item
		n = n.next
		r.engine.look(op)
	}
}

func (e *Engine) endWatch(op *Op, err error) {
	r := op.condition.Region
	if op.leave(); op.Conn != nil {
		op.Conn.watches.remove(&op.bucket)
	}
	if r.dozing && r.watches.empty() {
		r.dozing = false
		e.dozing.remove(&r.place)
		r.Memory.Unwatch()
	}
	op.condition.Region = nil
	e.finish(op, err)
}
