package proto

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// victim is an engine with operations in every state, whose peer is the test.
type victim struct {
	engine Engine
	conn   *Conn
	wire   *sim.Link
	ops    [10]Op
	region Region
	inbox  *Inbox
	guards []int  // the slots of memory that nothing may write
	memory []byte // the buffers and the region, with guards between
}

const (
	slotSize  = 304
	guardByte = 0xa5
)

func newVictim(t *testing.T) *victim {
	t.Helper()
	x := &victim{memory: bytes.Repeat([]byte{guardByte}, 11*slotSize), guards: []int{0, 2, 4, 6, 8, 10}}
	near, far := sim.Pair(sim.Config{MaxEager: 100, MaxData: 100, Room: 1 << 20})
	x.engine.Limit = wire.Credits{Messages: 8, Bytes: 160}
	x.conn, x.wire = x.engine.newConn(near, x.engine.Window()), far
	x.region = Region{Data: x.memory[5*slotSize : 6*slotSize], Rights: wire.CanWrite | wire.CanRead | wire.CanAtomic}
	readOnly := Region{Data: x.memory[6*slotSize : 7*slotSize], Rights: wire.CanRead, Key: wire.Key{1}}
	remote, attachErr := x.conn.Attach(&x.ops[6], wire.Key{})
	var inboxErr error
	x.inbox, inboxErr = x.engine.OpenInbox(1)
	if err := errors.Join(attachErr, inboxErr, x.engine.Open(&x.region), x.engine.Open(&readOnly)); err != nil {
		t.Fatal(err)
	}
	// The peer holds handles 1 and 2, and has granted this side's 1.
	x.feed(frame{kind: wire.Attach, a: 1, size: len(wire.Key{})},
		frame{kind: wire.Attach, a: 2, size: len(wire.Key{}), words: [4]uint64{1}},
		frame{kind: wire.Attached, a: 1, b: wire.Grant{Result: wire.Registered, Rights: wire.AllRights, Size: 1000}.Word()})
	_, callErr := x.conn.Active.expectReply(&x.ops[7], mem.Bytes(x.memory[9*slotSize:][:100]), &CallSpec{})
	err := errors.Join(
		callErr, x.ops[6].Err,
		x.conn.Access(&x.ops[6], Get, &Access{Remote: remote}, mem.Bytes(x.memory[7*slotSize:8*slotSize])),
		x.conn.Stream.Read(&x.ops[8], x.memory[9*slotSize+200:10*slotSize]),
		x.conn.Access(&x.ops[9], FetchAtomic, &Access{Word: remote, Atomic: mem.Atomic{Op: mem.Add, Size: 8}}, mem.Buffer{}),
		x.engine.recv(&x.ops[0], x.conn, 1, 0, mem.Bytes(x.memory[slotSize:2*slotSize])),
		x.engine.recv(&x.ops[1], nil, 2, 0, mem.List([][]byte{x.memory[3*slotSize:][:7],
			x.memory[3*slotSize+7 : 4*slotSize]})),
		x.conn.Send(&x.ops[2], Send, 1, mem.Bytes(make([]byte, 250))),
		x.conn.Send(&x.ops[3], SendSync, 1, mem.Bytes(make([]byte, 5))),
		x.engine.probe(&x.ops[4], x.conn, 3, 0),
		x.conn.Flush(&x.ops[5], nil))
	if err != nil {
		t.Fatal(err)
	}
	return x
}

type frame struct {
	kind  wire.Kind
	a, b  uint64
	size  int
	words [4]uint64 // the start of the payload
}

func (x *victim) feed(frames ...frame) {
	for _, f := range frames {
		payload := make([]byte, max(f.size, 32))
		for i, w := range f.words {
			binary.LittleEndian.PutUint64(payload[8*i:], w)
		}
		if x.wire.Post(wire.Header{Kind: f.kind, A: f.a, B: f.b}, payload[:f.size]) == transport.InPlace {
			x.wire.Reclaim()
		}
	}
	for range 20 {
		x.conn.finishOffloadedAndProgress()
	}
}

// finish requires that nothing outside the buffers was written, and that
// every operation can still be completed.
func (x *victim) finish(t *testing.T) {
	t.Helper()
	x.conn.Abort(context.Canceled)
	x.engine.Close(context.Canceled)
	for _, guard := range x.guards {
		if bytes.Count(x.memory[guard*slotSize:][:slotSize], []byte{guardByte}) != slotSize {
			t.Fatal("a frame wrote outside its buffer")
		}
	}
	if left := x.conn.unfinishedWork(); left != 0 {
		t.Fatalf("%d operations and transfers are left", left)
	}
}

func TestPeerThatBreaksARuleIsLost(t *testing.T) {
	announce := frame{kind: wire.RTS, a: 1, b: 1000}
	tenMessages := make([]frame, 10)
	for i := range tenMessages {
		tenMessages[i] = frame{kind: wire.RTS, a: 9}
	}
	span := func(kind wire.Kind, handle, offset, n uint64) frame {
		return frame{kind: kind, a: handle, size: wire.SpanSize, words: [4]uint64{offset, n}}
	}
	const add = uint64(mem.Add) | 8<<8
	atomic := func(handle, offset, head, guard uint64) frame {
		return frame{kind: wire.Atomic, a: handle, b: offset, size: wire.OperationSize, words: [4]uint64{head, 1, 0, guard}}
	}
	for _, c := range []struct {
		rule   string
		frames []frame
	}{
		{"unknown kind", []frame{{kind: 99}}},
		{"was not asked for", []frame{{kind: wire.StatusReply, size: 24}}},
		{"beyond its credit", []frame{{kind: wire.Eager, a: 9, size: 100}, {kind: wire.Eager, a: 9, size: 100}}},
		{"beyond its credit", tenMessages},
		{"over the size limit", []frame{{kind: wire.RTS, b: 1 << 62}}},
		{"not asked for", []frame{{kind: wire.Data, a: 1, size: 1}}},
		{"not asked for", []frame{announce, {kind: wire.Data, a: 1, b: slotSize - 1, size: 2}}},
		{"not asked for", []frame{announce, {kind: wire.Data, a: 1, b: 1<<64 - 1, size: 2}}},
		{"not asked for", []frame{{kind: wire.RTS, a: 9, b: 5}, {kind: wire.Data, a: 1, size: 1}}},
		{"more bytes than were offered", []frame{{kind: wire.CTS, a: 1, b: 251}}},
		{"more bytes than were offered", []frame{{kind: wire.CTS, a: 2, b: 1}}},
		{"acceptance of nothing", []frame{{kind: wire.CTS, a: 3}}},
		{"acceptance of nothing", []frame{{kind: wire.CTS, a: 1, b: 250}, {kind: wire.CTS, a: 1, b: 250}}},
		{"not the one announced", []frame{announce, {kind: wire.DeferredEager, a: 1, size: 9}}},
		{"not the one announced", []frame{{kind: wire.EagerSync, a: 9}, {kind: wire.DeferredEager, a: 1}}},
		{"refusal of nothing", []frame{{kind: wire.Decline, a: 3}}},
		{"refusal of nothing", []frame{{kind: wire.Decline, a: 1}}},
		{"receipt for a message that was not sent", []frame{{kind: wire.ReceiveAck, a: 1}}},
		{"receipt for a message that was not sent", []frame{{kind: wire.ReceiveAck, a: 3}}},
		{"return of nothing", []frame{{kind: wire.Restart, a: 2}}},
		{"return of nothing", []frame{{kind: wire.Restart, a: 3}}},
		{"return of nothing", []frame{{kind: wire.Restart, a: 1}, {kind: wire.Restart, a: 1}}},
		{"was not given back", []frame{announce, {kind: wire.RestartAck, a: 1}}},
		{"was not given back", []frame{{kind: wire.RestartAck, a: 1}}},
		{"withdrawal of nothing", []frame{{kind: wire.Withdraw, a: 1}}},
		{"flush that was not sent", []frame{{kind: wire.FlushAck, a: 1}}},
		{"neither side asked for", []frame{{kind: wire.Fin}}},

		{"request to attach", []frame{{kind: wire.Attach, a: 3, size: 5}}},
		{"request to attach", []frame{{kind: wire.Attach, a: 1, size: len(wire.Key{})}}},
		{"grant that was not asked for", []frame{{kind: wire.Attached, a: 1}}},
		{"detachment of nothing", []frame{{kind: wire.Detach, a: 3}}},
		{"never attached", []frame{{kind: wire.Revoke, a: 2}}},
		{"not attached", []frame{{kind: wire.Put, a: 3, size: 1}}},
		{"not attached", []frame{{kind: wire.Put, a: 1, size: 1}, {kind: wire.Detach, a: 1},
			{kind: wire.Put, a: 1, size: 1}}},
		{"beyond its rights", []frame{{kind: wire.Put, a: 2, size: 1}}},
		{"beyond its rights", []frame{span(wire.Write, 2, 0, 1)}},
		{"beyond its rights", []frame{atomic(2, 0, add, 0)}},
		{"outside its region", []frame{{kind: wire.Put, a: 1, b: slotSize - 1, size: 2}}},
		{"outside its region", []frame{{kind: wire.Put, a: 1, b: 1<<64 - 1, size: 2}}},
		{"outside its region", []frame{span(wire.Write, 1, 8, 1<<64-4)}},
		{"outside its region", []frame{span(wire.Read, 2, 1, slotSize)}},
		{"outside its region", []frame{atomic(1, slotSize, add, 0)}},
		{"malformed atomic", []frame{atomic(1, 4, add, 0)}},
		{"malformed atomic", []frame{atomic(1, 0, uint64(mem.Add), 0)}},
		{"signal for nothing", []frame{atomic(1, 0, add, 9)}},
		{"list of spans", []frame{{kind: wire.Write, a: 1, size: 9}}},
		{"list of spans", []frame{{kind: wire.Read, a: 1, b: 1, size: wire.SpanSize}}},
		{"before the end of the last", []frame{span(wire.Write, 1, 0, 8), span(wire.Write, 1, 0, 8)}},
		{"not asked for", []frame{span(wire.Write, 1, slotSize-8, 8), {kind: wire.Data, a: wire.WriteIDs | 1, size: 9}}},
		{"not asked for", []frame{{kind: wire.Data, a: wire.ReadIDs | 1, b: slotSize, size: 1}}},
		{"not asked for", []frame{{kind: wire.Data, a: wire.ReadIDs | 2, size: 1}}},
		{"answer to nothing", []frame{{kind: wire.AtomicReply, a: wire.ReadIDs | 1}}},
		{"answer to nothing", []frame{{kind: wire.AccessRefused, a: wire.ReadIDs | 3}}},
		{"nothing that it asked for", []frame{{kind: wire.Decline, a: wire.ReadIDs | 1}}},
		{"more requests", slices.Repeat([]frame{atomic(1, 0, add|1<<16, 0)}, 2*wire.MaxReads+1)},
		{"more requests", slices.Repeat([]frame{span(wire.Read, 1, 0, 8)}, 2*wire.MaxReads+1)},

		{"malformed active", []frame{{kind: wire.Active, a: wire.ReplyChannel + 1}}},
		{"malformed active", []frame{{kind: wire.Active, a: wire.ActiveWord(1, 9), size: 8}}},
		{"malformed active", []frame{{kind: wire.ActiveRTS, a: 1, size: 7}}},
		{"number is in use", []frame{{kind: wire.Active, a: 1, b: 5}, {kind: wire.Active, a: 1, b: 5}}},
		{"malformed failure", []frame{{kind: wire.CallFailed, a: uint64(wire.LastCallFailure) + 1, b: 1}}},
		{"malformed failure", []frame{{kind: wire.CallFailed, b: 1, size: wire.MaxErrorText + 1}}},
		{"over the size limit", []frame{{kind: wire.ActiveRTS, a: 1, size: 8, words: [4]uint64{1 << 63}}}},
		{"beyond its credit", slices.Repeat([]frame{{kind: wire.Active, a: 1}}, wire.ChannelMessages+1)},
		{"beyond its credit", slices.Repeat([]frame{{kind: wire.Active, a: 1, size: wire.MaxEager}},
			wire.ChannelBytes/wire.MaxEager+1)},
		{"channel that does not exist", []frame{{kind: wire.ActiveCredit, a: wire.ReplyChannel + 1}}},
		{"stream's credit or end", []frame{{kind: wire.Data, a: wire.StreamID, size: wire.StreamWindow + 1}}},
		{"stream's credit or end", []frame{{kind: wire.Data, a: wire.StreamID, b: 1, size: 1}}},
		{"stream's credit or end", []frame{{kind: wire.StreamEnd}, {kind: wire.Data, a: wire.StreamID, size: 1}}},
	} {
		x := newVictim(t)
		x.feed(c.frames...)
		if err := x.ops[4].Err; !errors.Is(err, ErrPeerLost) || !strings.Contains(err.Error(), c.rule) {
			t.Errorf("%v gave %v, want %q", c.frames[:min(len(c.frames), 3)], err, c.rule)
		}
		x.finish(t)
	}
}

// FuzzFrames reads its input as frames of six bytes, and calls of the local side.
func FuzzFrames(f *testing.F) {
	const calls = 5
	f.Add([]byte{
		3, 1, 100, 0, 0, 0, 5, 1, 0, 100, 0, 0, 4, 1, 250, 0, 0, 0,
		7, 1, 0, 0, 0, 0, 11, 0, 0, 0, 0, 0, 12, 0, 0, 0, 0, 0,
	})
	f.Add([]byte{
		2, 9, 0, 8, 0, 0, 6, 1, 0, 0, 0, 0, 9, 1, 0, 0, 0, 0,
		41, 2, 0, 0, 0, 0, 42, 0, 0, 0, 0, 0, 12, 0, 0, 0, 0, 0,
	})
	f.Add([]byte{
		20, 1, 0, 16, 8, 99, 5, 65, 0, 50, 0, 0, 44, 0, 0, 0, 0, 0,
		5, 65, 50, 49, 0, 0, 21, 2, 0, 16, 0, 200, 22, 1, 8, 32, 1, 7,
	})
	f.Add([]byte{
		27, 1, 1, 8, 200, 0, 45, 0, 0, 0, 0, 0, 5, 1, 0, 90, 0, 0,
		5, 192, 0, 150, 0, 0, 5, 129, 0, 99, 0, 0, 23, 130, 7, 0, 0, 0,
	})
	f.Fuzz(func(t *testing.T, input []byte) {
		x := newVictim(t)
		wide := func(b byte) uint64 {
			if b > 250 {
				return -uint64(256 - int(b))
			}
			return uint64(b)
		}
		var batch []frame
		for ; len(input) >= 6; input = input[6:] {
			kind := wire.Kind(input[0]) % (wire.LastKind + 1 + calls)
			if kind <= wire.LastKind {
				f := frame{kind, uint64(input[1]>>6)<<62 | uint64(input[1]&63), wide(input[2]),
					int(input[3]), [4]uint64{wide(input[4]), wide(input[5])}}
				if kind == wire.Atomic {
					f.words[0] = f.words[0]&7 | 4<<8<<(f.words[0]>>3&1) | f.words[0]>>4&1<<16
				}
				batch = append(batch, f)
				continue
			}
			x.feed(batch...)
			batch = nil
			// An op that is in use is refused.
			switch op, buf := &x.ops[int(input[1])%len(x.ops)], mem.Bytes(x.memory[slotSize:2*slotSize]); kind - wire.LastKind {
			case 1:
				x.engine.cancel(op, context.Canceled)
			case 2:
				x.conn.Close()
			case 3:
				_ = x.engine.recv(op, x.conn, 0, ^uint64(0), buf)
			case 4:
				x.region.Close()
				x.guards = append(x.guards, 5)
				copy(x.region.Data, bytes.Repeat([]byte{guardByte}, slotSize))
			default:
				if x.inbox.Next() {
					_ = x.conn.Active.Fetch(op, Ticket{Inbox: x.inbox, Serial: x.inbox.Current.Serial}, buf)
				}
			}
		}
		x.feed(batch...)
		x.finish(t)
	})
}
