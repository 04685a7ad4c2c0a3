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

	// peekPauses is how long Peek waits: a round trip between distant cores.
	peekPauses = 50

	// A reader that keeps up with a stream pulls each line away while the
	// writer is filling it, and both run at the speed of the cache's
	// coherence. So once slipAfter frames have come with none in reply, the
	// reader looks slipGap slots ahead now and then, and if the writer is not
	// past there it stays away for slipPauses, a few microseconds. If that
	// brings few frames, the stream is slow, and it waits slipRetry to try again.
	slipAfter  = 64
	slipGap    = 48
	slipPauses = 150
	slipRetry  = 2048
)

// Peek loads each field once, since the peer can change it at any time.
func (l *link) Peek(wait bool) (wire.Header, []byte) {
	if l.untilSlip <= 0 && wait {
		l.slip()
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
	if l.untilSlip == slipAfter && kind != wire.Active {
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

// fetchReplyLine is for what looks like a ping-pong. The peer spins on the reply's line, and
// taking it from there takes as long as the way to the reply. The way through a handler is
// longer, and the peer would take the line back, so an active message leaves it to Anticipate.
func (l *link) fetchReplyLine() { mem.PrefetchWrite(&l.out.slots[l.out.at.slots%slotCount]) }

func (l *link) PrefetchReply() {
	if l.untilSlip == slipAfter-1 {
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

func (l *link) slip() {
	l.untilSlip = slipGap / 2
	if l.in.holds(slipGap) {
		return
	}
	for range slipPauses {
		mem.Pause()
	}
	if !l.in.holds(slipGap / 2) {
		l.untilSlip = slipRetry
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
	l.untilSlip -= n
	if l.in.owesReport() {
		l.report()
	}
}

func (l *link) Poll(s transport.Sink) (bool, error) {
	if l.armed {
		l.armed = false
		l.asleep.Store(0)
	}
	r, start := &l.in, l.in.at
	for more := true; more && r.at.slots-start.slots < pollFrames && r.at.bytes-start.bytes < pollBytes && r.stirred(); {
		h, payload := l.Peek(false)
		if h.Kind == 0 {
			return true, r.corrupt()
		}
		more = s.Frame(h, payload)
		l.Skip()
	}
	if r.at != start {
		return true, nil
	}
	return false, l.fault
}

// report gives the writer back the room that has been read.
func (l *link) report() {
	l.in.reported = l.in.at
	l.in.read.Store(l.in.at.word())
	if l.peerAsleep.Load()&forRoom != 0 {
		l.wakePeer()
	}
}
