package perftest

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/weftcomm/weft/internal/sys/ibverbs"
)

// This file has --data_validation. Both ends hold the same pattern for each QP, and each message is another part of it.
// Messages land in a ring, and the end that has the ring compares each with the pattern before its place is used again.
// A reader checks before it posts again. A write carries an immediate, and its target checks before it replaces the
// receive. A write that waits for a receive may have placed its data already, so the ring has a place for each entry
// of the send queue as well as of the receive queue.

const (
	// Each of those queues holds up to queuedBytes of messages, within the bounds on their number.
	queuedBytes          = 8 << 20
	minQueued, maxQueued = 2, 128

	// A message begins at one of patternStarts offsets in the pattern. That number is a prime above the number of places,
	// so that a message differs from the one that had its place before.
	patternStarts, patternStep = 257, 64
)

var errCannotValidate = errors.New("--data_validation needs Weft at both ends, since perftest's protocol for it " +
	"is another; leave it out to run with perftest")

func (s *Settings) validationContradiction() error {
	if !s.Validate {
		return nil
	}
	const otherWay = "; weft perf --verify checks sends, and a GPU's memory"
	return firstBroken([]flagRule{
		{s.Latency || s.Verb != Write && s.Verb != Read, "--data_validation is for ib_write_bw and ib_read_bw" + otherWay},
		{s.onGPU(), "--data_validation is for the host's memory" + otherWay},
		{s.Service != ibverbs.RC || s.SRQ, "--data_validation needs -c RC, without --use-srq"},
		{s.All || s.Infinite || s.PostList > 1 || s.NullMR || s.PayloadFile != "",
			"--data_validation does not go with -a, -l, --run_infinitely, --use-null-mr or --payload_file_path"},
	})
}

// ring describes where a QP's messages land.
type ring struct{ places, stride int }

func (s *Settings) ring() ring {
	return ring{places: 2 * min(max(queuedBytes/s.Size, minQueued), maxQueued), stride: roundUp(s.Size, patternStep)}
}

func (r ring) offset(message int64) int { return int(message%int64(r.places)) * r.stride }
func patternOffset(message int64) int   { return int(message%patternStarts) * patternStep }

func (s *Settings) patternSize() int { return s.Size + patternStarts*patternStep }

// validationSlot returns the size of a slot that can hold either a pattern or a ring.
func (s *Settings) validationSlot() int {
	r := s.ring()
	return max(r.places*r.stride, s.patternSize())
}

// validationBytes returns the size of all the slots.
func (s *Settings) validationBytes() int { return 2 * s.Pairs * s.validationSlot() }

// fitRing lowers the depths of the queues, so that no message overwrites one that has yet to be checked.
func (s *Settings) fitRing() {
	depth := s.ring().places / 2
	s.TxDepth, s.RxDepth = min(s.TxDepth, depth), min(s.RxDepth, depth)
}

// validator checks the messages of one QP.
type validator struct {
	ring
	pattern, landed []byte
	checked         int64
}

// newValidator writes the pattern of QP i into the slot from which its data comes.
func (x *session) newValidator(i int) *validator {
	slots := x.memory.host[2*i*x.memory.slot:]
	from, to := slots[:x.memory.slot], slots[x.memory.slot:]
	if x.Verb == Read {
		from, to = to, from
	}
	v := &validator{ring: x.ring(), pattern: from[:x.patternSize()], landed: to}
	_, _ = rand.NewChaCha8([32]byte{byte(i), byte(i >> 8)}).Read(v.pattern) // It never fails.
	return v
}

// addressForValidation points the work requests that q has just counted as posted at the pattern and the ring.
func (g *qpGroup) addressForValidation(q *queuePair, sends []sendRequest) {
	for i := range sends {
		message := q.posted - int64(len(sends)-i)
		local, remote := patternOffset(message), q.validator.offset(message)
		if g.Verb == Read {
			local, remote = remote, local
		}
		sends[i].sge.Address, sends[i].Remote = q.source+uintptr(local), q.peer.Address+uint64(remote)
	}
}

// validate checks the messages that have landed at this end since its last call for q.
func (g *qpGroup) validate(q *queuePair) error {
	v, landed := q.validator, q.received
	if g.Verb == Read {
		landed = q.done
	}
	for ; v.checked < landed; v.checked++ {
		got, want := v.landed[v.offset(v.checked):][:g.size], v.pattern[patternOffset(v.checked):][:g.size]
		if bytes.Equal(got, want) {
			continue
		}
		at := 0
		for at < g.size-1 && got[at] == want[at] {
			at++
		}
		return fmt.Errorf("VALIDATION: FAILED - message %d of queue pair %#x has %#02x at offset %d, where %#02x was sent",
			v.checked+1, q.Number, got[at], at, want[at])
	}
	return nil
}

// reportValidation prints the verdict of a run that has succeeded, if this end has checked its messages.
func (x *session) reportValidation() {
	var messages int64
	for _, q := range x.qps {
		messages += q.validator.checked
	}
	if r := x.ring(); x.DebugValidation {
		x.report.note(fmt.Sprintf("Each queue pair's ring has %d places of %d bytes.", r.places, r.stride))
	}
	if messages > 0 {
		x.report.printLayout(fmt.Sprintf("VALIDATION: PASSED - %d chunks, %d bytes\n", messages, messages*int64(x.Size)))
	}
}
