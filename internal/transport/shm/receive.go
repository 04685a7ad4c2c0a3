package shm

import (
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// One Poll takes at most this much.
	pollFrames = 64
	pollBytes  = 256 << 10

	// peekPauses is how many pause instructions Peek waits for: about a round trip between distant cores.
	peekPauses = 50

	// Consumer back-off. A reader that keeps up with a stream pulls each cache line away while the writer is
	// filling it, and both then run at the speed of cache coherence. So once backOffAfter frames have come
	// with none sent in reply, the reader looks backOffGap slots ahead now and then. If the writer is not
	// past there, the reader waits for backOffPauses, a few microseconds. If that brings few frames, the
	// stream is slow, and the reader does not back off again for backOffRetry frames.
	backOffAfter  = 64
	backOffGap    = 48
	backOffPauses = 150
	backOffRetry  = 2048
)

// Peek loads each field once, since the peer can change it at any time.
func (l *link) Peek(wait bool) (wire.Header, []byte) {
	if l.untilBackOff <= 0 && wait {
		l.backOff()
	}
	r := &l.in
	slot := &r.slots[r.at.slots%slotCount]
	w := slot.Head.Load()
	if uint32(w>>32) != r.at.slots || w == 0 {
		if !wait {
			return wire.Header{}, nil
		}
		w = l.await(slot)
		if w == 0 {
			return wire.Header{}, nil
		}
	}
	kind, seq, n := wire.SplitWord(w)
	if l.untilBackOff == backOffAfter && kind != wire.Active {
		l.fetchReplyLine()
	}
	sys.RaceSync()
	h := wire.Header{Kind: kind, Seq: seq, A: slot.A, B: slot.B}
	if n <= maxInline {
		r.end = r.at.bytes
		return h, slot.Rest[:n]
	}
	if n > maxFrame {
		return wire.Header{}, nil
	}
	var offset int
	offset, r.end = r.at.claim(n, slot.Rest[0] != 0)
	return h, r.area[offset : offset+n]
}

// fetchReplyLine prefetches the slot of the next outgoing frame, in what looks like a ping-pong. The peer
// spins on that cache line, and taking it from there lasts as long as the program needs to reply. A handler
// needs longer, and the peer would take the line back, so for an active message this is left to
// PrefetchReply.
func (l *link) fetchReplyLine() { mem.PrefetchWrite(&l.out.slots[l.out.at.slots%slotCount]) }

func (l *link) PrefetchReply() {
	if l.untilBackOff == backOffAfter-1 {
		l.fetchReplyLine()
	}
}

// await returns the next frame's first word, or 0 if it does not come soon.
func (l *link) await(slot *mem.Slot) uint64 {
	for range peekPauses {
		if w := slot.Head.Load(); uint32(w>>32) == l.in.at.slots && w != 0 {
			return w
		}
		mem.Pause()
	}
	return 0
}

// backOff lets the writer get ahead, unless it is ahead already.
func (l *link) backOff() {
	l.untilBackOff = backOffGap / 2
	if l.in.holds(backOffGap) {
		return
	}
	for range backOffPauses {
		mem.Pause()
	}
	if !l.in.holds(backOffGap / 2) {
		l.untilBackOff = backOffRetry
	}
}

func (l *link) Skip() {
	l.in.at.bytes = l.in.end
	l.SkipSlots(1)
}

func (l *link) Slots() ([]mem.Slot, uint32) {
	sys.RaceSync()
	first := l.in.at.slots % slotCount
	return l.in.slots[first:min(first+pollFrames, slotCount)], l.in.at.slots
}

func (l *link) SkipSlots(n int) {
	l.in.at.slots += uint32(n)
	l.untilBackOff -= n
	if l.in.owesReport() {
		l.report()
	}
}

func (l *link) Poll(s transport.Sink) (bool, error) {
	if l.polled {
		l.setAsleep(0) // One poll may be followed by Arm, but a second shows that the link is hot.
	}
	l.polled = true
	r, start := &l.in, l.in.at
	fault := l.fault.Load() // Every frame that came before it is in the ring by now.
	for more := true; more && r.withinPollLimit(start) && r.hasFrame(); {
		h, payload := l.Peek(false)
		if h.Kind == 0 {
			return true, r.corrupt()
		}
		more = s.Frame(h, payload)
		l.Skip()
	}
	if r.at != start || fault == nil {
		return r.at != start, nil
	}
	return false, *fault
}

// withinPollLimit reports whether a Poll that began at start may take another frame.
func (r *reader) withinPollLimit(start position) bool {
	return r.at.slots-start.slots < pollFrames && r.at.bytes-start.bytes < pollBytes
}

// report publishes the reader's position, which gives the writer back the room that has been read.
func (l *link) report() {
	l.in.reported = l.in.at
	l.in.read.Store(l.in.at.word())
	sys.RaceFence()
	if l.peerAsleep.Load()&forRoom != 0 {
		l.wakePeer()
	}
}
