package perftest

import (
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
)

// turns is one run of a latency test, in which one message is under way at a time.
type turns struct {
	*monitor
	lane *lane

	// For a plain write, the last byte of each message counts them, from 1.
	source, target []byte
}

// runTurns returns as much as was measured, also if it fails.
func runTurns(m *monitor, l *lane, memory *memory, gaps *timings) (row, error) {
	t := &turns{monitor: m, lane: l}
	if t.watches() {
		t.source, t.target = memory.host[:memory.slot], memory.host[memory.slot:]
	}
	t.begin(moment{at: sys.Now()})
	err := t.play(gaps)
	if t.excuses(err) {
		err = nil
	}
	if !t.timed() {
		t.to = t.read(moment{sys.Now(), l.done})
	}
	r := t.row()
	r.timings = gaps
	if gaps.count < 3 && !t.timed() || gaps.count == 0 {
		r = row{}
	}
	return r, err
}

func (t *turns) play(gaps *timings) error {
	l := t.lane
	// In a ping-pong of sends the client is first, and in one of writes the server.
	behind := int64(flag(t.pingPong() && t.client() != (t.Verb == Send)))
	var previous time.Duration
	for l.posted < l.each {
		if err := t.await(l.posted+behind, l.TxDepth-1); err != nil {
			return err
		}
		if t.source != nil {
			t.source[l.size-1] = byte(l.posted + 1)
		}
		now := sys.Now()
		if err := l.post(0, 1); err != nil {
			return err
		}
		// The rest happens while the message is on its way.
		if previous != 0 && t.counting() {
			gaps.add(now - previous)
		}
		previous = now
		if now >= t.next {
			if err := t.look(moment{now, l.posted}, false); err != nil {
				return err
			}
		}
	}
	return t.await(l.posted, 0)
}

// await returns when the peer has answered, or sent, that many messages, and at most
// incomplete sends of this end's are left.
func (t *turns) await(messages int64, incomplete int) error {
	l := t.lane
	if t.Fetches() {
		incomplete = 0
	}
	for idle := 1; ; idle++ {
		polls := l.posted-l.done > int64(incomplete) || t.source == nil && t.pingPong() && l.received < messages
		if !polls && (t.source == nil || mem.LoadByte(t.target, l.size-1) == byte(messages)) {
			return nil
		}
		if polls || idle%idlePolls == 0 {
			moved, err := l.reap()
			if err == nil && !moved && l.Events {
				err, idle = l.doze(lookPeriod), 0
			}
			if err != nil {
				return err
			}
		}
		if idle%idlePolls == 0 {
			if now := sys.Now(); now >= t.next {
				if err := t.look(moment{now, l.posted}, false); err != nil {
					return err
				}
			}
		}
	}
}
