package perftest

import (
	"time"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys"
)

// latencyRun is one run of a latency test, in which one message is outstanding at a time.
type latencyRun struct {
	*monitor
	group *qpGroup

	// These are set only for a write without an immediate. The last byte of each message holds its sequence
	// number, from 1, and the peer polls that byte.
	source, target []byte
}

// runLatency measures one size. Even with an error, it returns what it has measured.
func runLatency(m *monitor, g *qpGroup, memory *memory, gaps *timings) (row, error) {
	run := &latencyRun{monitor: m, group: g}
	if run.pollsLastByte() {
		run.source, run.target = memory.host[:memory.slot], memory.host[memory.slot:]
	}
	run.begin(moment{at: sys.Now()})
	err := run.loop(gaps)
	if run.isNormalEnd(err) {
		err = nil
	}
	if !run.timed() {
		run.to = run.read(moment{sys.Now(), g.done})
	}
	r := run.row()
	r.timings = gaps
	if gaps.count < 3 && !run.timed() || gaps.count == 0 {
		r = row{}
	}
	return r, err
}

func (run *latencyRun) loop(gaps *timings) error {
	g := run.group
	// In a ping-pong of sends the requester is first, and in one of writes the other end.
	behind := int64(bit(run.pingPong() && run.requester() != (run.Verb == Send)))
	var previous time.Duration
	for g.posted < g.sendsPerQP {
		if err := run.await(g.posted+behind, g.TxDepth-1); err != nil {
			return err
		}
		if run.Gap > 0 {
			if err := run.pause(); err != nil {
				return err
			}
		}
		if run.source != nil {
			run.source[g.size-1] = byte(g.posted + 1)
		}
		now := sys.Now()
		if err := g.post(0, 1); err != nil {
			return err
		}
		// The rest happens while the message is on its way.
		if previous != 0 && run.counting() {
			gaps.add(now - previous)
		}
		previous = now
		if now >= run.next {
			if err := run.check(moment{now, g.posted}, false); err != nil {
				return err
			}
		}
	}
	return run.await(g.posted, 0)
}

// pause spins for --latency_gap. As in perftest, that time is part of the sample.
func (run *latencyRun) pause() error {
	now := sys.Now()
	for end := now + run.Gap; now < end; now = sys.Now() {
		if now >= run.next {
			if err := run.check(moment{now, run.group.posted}, false); err != nil {
				return err
			}
		}
	}
	return nil
}

// await returns once the peer has sent or answered that many messages, and no more than incomplete sends of
// this end lack their completions.
func (run *latencyRun) await(messages int64, incomplete int) error {
	g := run.group
	if run.Fetches() {
		incomplete = 0
	}
	for idle := 1; ; idle++ {
		polls := g.posted-g.done > int64(incomplete) || run.source == nil && run.pingPong() && g.received < messages
		if !polls && (run.source == nil || mem.LoadByte(run.target, g.size-1) == byte(messages)) {
			return nil
		}
		if polls || idle%idlePolls == 0 {
			moved, err := g.pollCQ()
			if err == nil && !moved && g.Events {
				err, idle = g.waitForEvent(checkPeriod), 0
			}
			if err != nil {
				return err
			}
		}
		if idle%idlePolls == 0 {
			if now := sys.Now(); now >= run.next {
				if err := run.check(moment{now, g.posted}, false); err != nil {
					return err
				}
			}
		}
	}
}
