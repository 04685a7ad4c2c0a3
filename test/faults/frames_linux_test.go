package faults

import (
	"errors"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"regexp"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

func span(kind wire.Kind, handle, offset, size uint64) frame {
	return frame{kind: kind, a: handle, payload: wire.AppendSpan(nil, wire.Span{Offset: offset, Len: size})}
}

func add(handle, offset uint64, fetch bool) frame {
	add := wire.Operation{Atomic: mem.Atomic{Op: mem.Add, Size: 8, Value: 1}, Fetch: fetch}
	return frame{wire.Atomic, handle, offset, wire.AppendOperation(nil, add)}
}

// data cuts size bytes of a transfer into frames that every path carries.
func data(id uint64, size int) (frames []frame) {
	const most = 30_000
	for at := 0; at < size; at += most {
		frames = append(frames, frame{wire.Data, id, uint64(at), noise()[:min(most, size-at)]})
	}
	return frames
}

// Guarantee 10. Package proto tries every rule; these are the ones that guard
// memory, over real links.
func TestFramesThatBreakARuleLoseTheEndpoint(t *testing.T) {
	survive(t, time.Hour, func(s *survivor) {
		two := noise()[:2]
		for _, on := range s.paths {
			for _, c := range []struct {
				rule   string
				frames []frame
			}{
				{"an unknown kind of frame", []frame{{kind: 200, payload: two}}},
				{"over the size limit", []frame{{kind: wire.RTS, a: targetTag, b: wire.MaxMessage + 1}}},
				{"beyond its credit", slices.Repeat([]frame{{kind: wire.Eager, a: 9, payload: noise()[:wire.MaxEager]}}, 140)},
				{"beyond its credit", slices.Repeat([]frame{{kind: wire.RTS, a: 9, b: 1 << 30}}, 140_000)},
				{"beyond the stream's credit", data(wire.StreamID, wire.StreamWindow+1001)},
				{"not asked for", append([]frame{{kind: wire.RTS, a: targetTag, b: 2 * targetSize}}, data(1, 2*targetSize)...)},
				{"not asked for", []frame{
					span(wire.Write, writableHandle, 8, targetSize-8), {wire.Data, wire.WriteIDs | 1, math.MaxUint64, two},
				}},
				{"more bytes than were offered", []frame{{kind: wire.CTS, a: 1, b: targetSize + 1}}},
				{"outside its region", []frame{{wire.Put, writableHandle, targetSize - 1, two}}},
				{"outside its region", []frame{{wire.Put, allocatedHandle, math.MaxUint64, two}}},
				{"outside its region", []frame{span(wire.Read, readOnlyHandle, 1, targetSize)}},
				{"outside its region", []frame{add(writableHandle, targetSize, false)}},
				{"beyond its rights", []frame{{wire.Put, readOnlyHandle, 0, two}}},
			} {
				o := s.offend(on)
				// TCP may see a Data frame only in parts, and drops those after its transfer's end.
				o.post(append(c.frames, frame{kind: wire.Data, a: 99, payload: two})...)
				o.lost(c.rule)
			}
		}
	})
}

// write sends bytes past the link, straight to its socket.
func (o *offender) write(p []byte) {
	o.persist(func() bool {
		n, _ := unix.SendmsgN(o.link.Fd(), p, nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL) // persist sees the end
		p = p[max(n, 0):]
		return len(p) == 0
	})
}

// encode returns a frame as TCP carries it, with the length that it claims.
func encode(f frame, seq uint32, length int) []byte {
	return append(wire.AppendHeader(nil, wire.Header{Kind: f.kind, Seq: seq, A: f.a, B: f.b}, length), f.payload...)
}

// Guarantee 10.
func TestBytesThatAreNoFramesLoseTheEndpoint(t *testing.T) {
	survive(t, time.Hour, func(s *survivor) {
		on := s.farPaths()[0]
		message := frame{kind: wire.Eager, a: targetTag, payload: noise()[:100]}
		announce := frame{kind: wire.RTS, a: targetTag, b: targetSize}
		for _, c := range []struct {
			reason string
			bytes  func(next uint32) []byte
		}{
			{"the stream is corrupt", func(next uint32) []byte { return encode(message, next+1, 100) }},
			{"the stream is corrupt", func(next uint32) []byte { return encode(message, next, wire.MaxEager+1) }},
			{"the stream is corrupt", func(next uint32) []byte { return encode(frame{}, next, wire.MaxPayload) }},
			{"the stream is corrupt", func(uint32) []byte { return noise()[s.rng.IntN(1000):] }},

			// One frame is far longer than the region that it is for, and what follows is another's.
			{"an unknown kind of frame", func(next uint32) []byte {
				return slices.Concat(
					encode(span(wire.Write, writableHandle, 0, targetSize), next, wire.SpanSize),
					encode(frame{kind: wire.Data, a: wire.WriteIDs | 1, payload: noise()[:maxPiece]}, next+1, maxPiece),
					encode(frame{kind: 200}, next+2, 0))
			}},
		} {
			o := s.offend(on)
			o.write(c.bytes(o.next))
			o.lost(c.reason)
		}

		// On an encrypted link, a record that is too long, one that nobody sealed, and a frame in the clear.
		forged := append([]byte{23, 3, 3, 0, 100}, noise()[:100]...)
		for _, p := range [][]byte{{23, 3, 3, 255, 255}, forged, encode(message, 3, 100)} {
			o := s.offend(s.farPaths()[1])
			o.write(p)
			o.lost("the encrypted stream is corrupt")
		}

		// What is cut short breaks no rule until the peer hangs up, and is never delivered.
		for _, cut := range []func(next uint32) []byte{
			func(next uint32) []byte { return encode(message, next, 100)[:1] },
			func(next uint32) []byte { return encode(message, next, 100)[:wire.HeaderSize-1] },
			func(next uint32) []byte { return encode(message, next, 100)[:wire.HeaderSize] },
			func(next uint32) []byte { return encode(message, next, 101) },
			func(next uint32) []byte {
				data := frame{kind: wire.Data, a: 1, payload: noise()[:targetSize-1]}
				return append(encode(announce, next, 0), encode(data, next+1, targetSize)...)
			},
		} {
			o := s.offend(on)
			o.write(cut(o.next))
			s.advance()
			s.rest()
			o.hangUp()
			o.lost(hungUp)
			s.is(second(o.receive.Wait(background)), weft.ErrPeerLost)
		}
	})
}

// randomFrame is close enough to sense that a series often gets far before it breaks a rule.
func randomFrame(rng *rand.Rand) frame {
	number := func() uint64 {
		switch rng.IntN(16) {
		case 0:
			return rng.Uint64()
		case 1:
			return -rng.Uint64N(9)
		case 2, 3:
			return targetSize - 8*rng.Uint64N(4)
		case 4, 5, 6:
			return rng.Uint64N(targetSize)
		}
		return 8 * rng.Uint64N(3)
	}
	handle := []uint64{writableHandle, allocatedHandle}[rng.IntN(2)]
	payload := noise()[:rng.IntN(1<<rng.IntN(16))]
	var f frame
	switch kind := rng.IntN(24); {
	case kind < 4:
		f = frame{wire.Put, handle, number(), payload}
	case kind < 6:
		f = add(handle, number()&^7, kind == 4)
	case kind < 8:
		f = span(wire.Read, 1+rng.Uint64N(3), number(), 1+rng.Uint64N(5000))
	case kind < 9:
		f = span(wire.Write, handle, number(), 1+number())
	case kind < 13:
		f = frame{wire.Eager + wire.Kind(rng.IntN(3)), rng.Uint64N(3), number(), payload}
	case kind < 16:
		channel := []int{activeID, 9, wire.ReplyChannel}[kind%3]
		f = frame{wire.Active, wire.ActiveWord(channel, min(len(payload), 8)), number(), payload}
	case kind < 18:
		f = frame{wire.Data, rng.Uint64N(4)<<62 | rng.Uint64N(2), number(), payload}
	case kind < 21:
		f = frame{kind: []wire.Kind{wire.Credit, wire.Flush, wire.WakeUp}[kind%3], a: number(), b: number()}
	default:
		kind := wire.Kind(1 + rng.IntN(int(wire.LastKind)))
		f = frame{kind, rng.Uint64N(4), number(), payload[:min(len(payload), 8*rng.IntN(5))]}
	}
	return f
}

var ruleInError = regexp.MustCompile(`it broke the protocol with (.*) \(frame of kind`)

// Guarantee 10.
func TestRandomFramesLoseTheEndpoint(t *testing.T) {
	survive(t, time.Hour, func(s *survivor) {
		for _, on := range s.paths {
			rules := map[string]bool{}
			for i := range rounds(120) {
				o := s.offend(on)
				frames := make([]frame, 200)
				for i := range frames {
					frames[i] = randomFrame(s.rng)
				}
				o.post(append(frames, frame{kind: 200})...)
				if why := o.awaitEnd(); !errors.Is(why, io.EOF) { // it may happen to close in good order
					s.is(why, weft.ErrPeerLost, "it broke the protocol with")
					rules[ruleInError.FindStringSubmatch(why.Error())[1]] = true
				}
				if i%25 == 0 {
					s.advance()
				}
			}
			s.Logf("%s: %d rules were broken", on.name, len(rules))
			if len(rules) < 5 {
				s.Fatalf("the frames reach only these: %q", slices.Sorted(maps.Keys(rules)))
			}
		}
	})
}
