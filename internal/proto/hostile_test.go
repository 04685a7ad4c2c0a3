package proto

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/sim"
	"github.com/weftcomm/weft/internal/wire"
)

// victim is an engine with operations in every state, whose peer is the test.
type victim struct {
	engine Engine
	conn   *Conn
	wire   *sim.Link
	ops    [6]Op
	memory []byte // the receives' buffers, with guards between
}

const (
	slotSize  = 300
	guardByte = 0xa5
)

func newVictim(t *testing.T, overtake int) *victim {
	t.Helper()
	x := &victim{memory: bytes.Repeat([]byte{guardByte}, 5*slotSize)}
	near, far := sim.Pair(sim.Config{Overtake: overtake, MaxDelay: overtake, MaxEager: 100, MaxData: 100, Room: 1 << 20})
	x.engine.Limit = wire.Window{Messages: 8, Bytes: 160}
	x.conn, x.wire = x.engine.Attach(near, x.engine.Window()), far
	err := errors.Join(
		x.engine.Recv(&x.ops[0], x.conn, 1, 0, mem.Bytes(x.memory[slotSize:2*slotSize])),
		x.engine.Recv(&x.ops[1], nil, 2, 0, mem.List([][]byte{x.memory[3*slotSize:][:7], x.memory[3*slotSize+7 : 4*slotSize]})),
		x.conn.Send(&x.ops[2], Send, 1, mem.Bytes(make([]byte, 250))),
		x.conn.Send(&x.ops[3], SendSync, 1, mem.Bytes(make([]byte, 5))),
		x.engine.Probe(&x.ops[4], x.conn, 3, 0),
		x.conn.Flush(&x.ops[5], nil))
	if err != nil {
		t.Fatal(err)
	}
	return x
}

type frame struct {
	kind wire.Kind
	a, b uint64
	size int
}

func (x *victim) feed(frames ...frame) {
	for _, f := range frames {
		if x.wire.Post(wire.Header{Kind: f.kind, A: f.a, B: f.b}, make([]byte, f.size)) == transport.Lent {
			x.wire.Reclaim()
		}
	}
	for range 20 {
		x.conn.Progress()
	}
}

// finish requires that nothing outside the buffers was written, and that
// every operation can still be completed.
func (x *victim) finish(t *testing.T) {
	t.Helper()
	x.conn.Abort(context.Canceled)
	x.engine.Close(context.Canceled)
	for _, guard := range []int{0, 2, 4} {
		if bytes.Count(x.memory[guard*slotSize:][:slotSize], []byte{guardByte}) != slotSize {
			t.Fatal("a frame wrote outside its buffer")
		}
	}
	if x.engine.pending != 0 || x.engine.Transfers != 0 {
		t.Fatalf("%d operations and %d transfers are left", x.engine.pending, x.engine.Transfers)
	}
}

func TestPeerThatBreaksARuleIsLost(t *testing.T) {
	announce := frame{kind: wire.Announce, a: 1, b: 1000}
	tenMessages := make([]frame, 10)
	for i := range tenMessages {
		tenMessages[i] = frame{kind: wire.Announce, a: 9}
	}
	for _, c := range []struct {
		rule   string
		frames []frame
	}{
		{"unknown kind", []frame{{kind: 99}}},
		{"beyond its credit", []frame{{kind: wire.Eager, a: 9, size: 100}, {kind: wire.Eager, a: 9, size: 100}}},
		{"beyond its credit", tenMessages},
		{"over the size limit", []frame{{kind: wire.Announce, b: 1 << 63}}},
		{"not asked for", []frame{{kind: wire.Data, a: 1, size: 1}}},
		{"not asked for", []frame{announce, {kind: wire.Data, a: 1, b: slotSize - 1, size: 2}}},
		{"not asked for", []frame{announce, {kind: wire.Data, a: 1, b: 1<<64 - 1, size: 2}}},
		{"not asked for", []frame{{kind: wire.Announce, a: 9, b: 5}, {kind: wire.Data, a: 1, size: 1}}},
		{"more bytes than were offered", []frame{{kind: wire.Accept, a: 1, b: 251}}},
		{"more bytes than were offered", []frame{{kind: wire.Accept, a: 2, b: 1}}},
		{"acceptance of nothing", []frame{{kind: wire.Accept, a: 3}}},
		{"acceptance of nothing", []frame{{kind: wire.Accept, a: 1, b: 250}, {kind: wire.Accept, a: 1, b: 250}}},
		{"not the one announced", []frame{announce, {kind: wire.Supply, a: 1, size: 9}}},
		{"not the one announced", []frame{{kind: wire.EagerSync, a: 9}, {kind: wire.Supply, a: 1}}},
		{"refusal of nothing", []frame{{kind: wire.Decline, a: 3}}},
		{"withdrawal of nothing", []frame{{kind: wire.Withdraw, a: 1}}},
		{"flush that was not sent", []frame{{kind: wire.Flushed, a: 1}}},
		{"neither side asked for", []frame{{kind: wire.Fin}}},
	} {
		x := newVictim(t, 0)
		x.feed(c.frames...)
		if err := x.ops[4].Err; !errors.Is(err, ErrPeerLost) || !strings.Contains(err.Error(), c.rule) {
			t.Errorf("%v gave %v, want %q", c.frames, err, c.rule)
		}
		x.finish(t)
	}
}

// FuzzFrames reads its input as frames of four bytes, and calls of the local side.
func FuzzFrames(f *testing.F) {
	f.Add([]byte{3, 1, 100, 0, 5, 1, 0, 100, 4, 1, 250, 0, 7, 1, 0, 0, 11, 0, 0, 0, 12, 0, 0, 0}, false)
	f.Add([]byte{2, 9, 0, 8, 6, 1, 0, 0, 9, 1, 0, 0, 14, 2, 0, 0, 15, 0, 0, 0, 12, 0, 0, 0}, true)
	f.Fuzz(func(t *testing.T, input []byte, unordered bool) {
		x := newVictim(t, map[bool]int{true: 5}[unordered])
		wide := func(b byte) uint64 {
			if b > 250 {
				return -uint64(256 - int(b))
			}
			return uint64(b)
		}
		var batch []frame
		for ; len(input) >= 4; input = input[4:] {
			kind := wire.Kind(input[0] % 17)
			if kind <= wire.Supply {
				batch = append(batch, frame{kind, wide(input[1]), wide(input[2]), int(input[3])})
				continue
			}
			x.feed(batch...)
			batch = nil
			switch op := &x.ops[int(input[1])%len(x.ops)]; kind {
			case wire.Supply + 1:
				x.engine.Cancel(op, context.Canceled)
			case wire.Supply + 2:
				x.conn.Close()
			default:
				_ = x.engine.Recv(op, x.conn, 0, ^uint64(0), mem.Bytes(x.memory[slotSize:2*slotSize])) // refused if op is in use
			}
		}
		x.feed(batch...)
		x.finish(t)
	})
}
