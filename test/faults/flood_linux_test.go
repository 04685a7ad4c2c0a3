package faults

import (
	"testing"
	"time"

	"github.com/weftcomm/weft/internal/wire"
)

// floodHeap bounds what a flood may add to the heap, with room for the bystanders'
// traffic. To queue one header for each of floodFrames would take twice as much.
const (
	floodHeap   = 12 << 20
	floodFrames = 1 << 20
)

// flood sends frames and reads nothing, until the endpoint ends or it has sent
// floodFrames. Meanwhile the bystanders must be served, and the heap stay small.
func (o *offender) flood(next func(i uint64) frame) {
	s := o.s
	s.Helper()
	before := liveHeap()
	done := make(chan struct{})
	go func() {
		defer close(done)
		for i := uint64(0); i < floodFrames && o.queue(next(i)); i++ {
			if i%1024 == 0 && o.watch.Done() {
				return
			}
		}
		o.post()
	}()
	for over := false; !over; {
		over = isClosed(done)
		s.advance()
		if grown := liveHeap() - before; grown > floodHeap {
			s.Errorf("a flood over %v has added %d KiB to the heap", o.ep, grown>>10)
			break
		}
	}
	s.await("the flood is over", done)
}

// Guarantees 7 and 10.
func TestFloodThatNeverReadsIsBounded(t *testing.T) {
	slow(t)
	survive(t, time.Hour, func(s *survivor) {
		const tooMany = "more requests than it may have open"
		always := func(f frame) func(uint64) frame { return func(uint64) frame { return f } }
		for _, on := range s.paths {
			for _, c := range []struct {
				rule string
				next func(uint64) frame
			}{
				{tooMany, always(span(wire.Read, readOnlyHandle, 0, targetSize))},
				{tooMany, always(add(writableHandle, 0, true))},
				{tooMany, func(i uint64) frame { return frame{kind: wire.Attach, a: 10 + i, payload: noise()[:len(wire.Key{})]} }},
				{"beyond its credit", always(frame{kind: wire.Active, a: activeID + 1, b: 1})}, // calls with no handler
			} {
				o := s.offend(on)
				o.flood(c.next)
				o.lost(c.rule)
			}

			// These break no rule, since one reply answers any number of flushes.
			o := s.offend(on)
			o.flood(func(i uint64) frame { return frame{kind: wire.Flush, a: i + 1} })
			s.rest()
			if o.watch.Done() {
				s.Fatalf("flushes have ended the endpoint: %v", o.awaitEnd())
			}
			o.hangUp()
			o.lost(hungUp)
		}
	})
}
