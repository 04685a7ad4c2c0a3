package proto

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/pin"
	"github.com/weftcomm/weft/internal/wire"
)

// This file adds the other kinds of traffic to the runs of model_test.go. Each
// put has a slot of its own in the peer's region: a signal's word, and then data.

const (
	putSlots  = 64
	putSize   = 1208
	counterAt = putSlots * putSize
	constAt   = counterAt + 8
	constSize = 1500
)

type mixed struct {
	region Region
	frozen []byte // the region as it was when it closed
	remote *Remote
	inbox  *Inbox

	puts, adds, actives, others []*call
	fetched                     []uint64
	handled                     []int // indexes of the peer's active messages

	fenced  int // puts, before the latest fence that has succeeded
	sleeper *call

	writing, reading *call
	written, read    int
}

func (r *run) mix() {
	for _, s := range r.sides {
		s.region = Region{Data: append(make([]byte, constAt), body(7, constSize)...), Rights: wire.AllRights}
		s.region.Extent = pin.Declare(mem.Bytes(s.region.Data))
		var err error
		if s.inbox, err = s.engine.OpenInbox(3); errors.Join(err, s.engine.Open(&s.region)) != nil {
			r.t.Fatal(err)
		}
	}
	for _, s := range r.sides {
		var op Op
		s.remote, _ = s.conn.Attach(&op, wire.Key{})
		if r.settle(); !op.Done() || op.Err != nil {
			r.t.Fatal("an attach failed: ", op.Err)
		}
	}
}

func (r *run) size(most int) int { return r.rng.IntN([]int{10, 150, most}[r.rng.IntN(3)]) }

func (r *run) mixedStep(s *side) {
	switch n := r.rng.IntN(200); {
	case n < 30 && len(s.puts) < putSlots:
		r.put(s)
	case n < 55:
		r.get(s)
	case n < 75:
		r.add(s)
	case n < 85:
		c := &call{puts: len(s.puts)}
		c.check = onSuccess(func(c *call) {
			if s.fenced = max(s.fenced, c.puts); s.conn.Caps.Overtake > 0 { // otherwise they may be on their way, where no frame can pass them
				r.checkLanded(s, c.puts)
			}
			r.checkNoStrays(s, c.puts)
		})
		r.begun(s, c, &s.others, s.conn.Fence(&c.op))
	case n < 90:
		c := new(call)
		remote, err := s.conn.Attach(&c.op, wire.Key{byte(r.rng.IntN(2))})
		c.check = onSuccess(func(*call) { remote.Close() })
		r.begun(s, c, &s.others, err)
	case n < 115:
		r.active(s)
	case n < 140:
		r.handle(s)
	case n < 165:
		r.write(s)
	case n < 175:
		r.sleep(s)
	case n < 199:
		r.readSome(s)
	case s.frozen == nil:
		s.region.Close()
		s.frozen = slices.Clone(s.region.Data)
	}
}

func onSuccess(check func(*call)) func(*call) {
	return func(c *call) {
		if c.op.Err == nil {
			check(c)
		}
	}
}

// scatter names p as a batch of blocks, out of order, or half the time not at all.
func (r *run) scatter(a *Access, p []byte) mem.Buffer {
	if r.rng.IntN(2) == 0 {
		return r.buffer(p)
	}
	a.Batch = NewBatch()
	for end := len(p); end > 0; {
		start := max(end-1-r.rng.IntN(200), 0)
		a.Batch.Add(a.Offset+start, r.buffer(p[start:end]))
		end = start
	}
	return mem.Buffer{}
}

func (r *run) put(s *side) {
	slot := len(s.puts)
	c, a := &call{buf: body(slot, r.size(putSize-8))}, Access{Remote: s.remote, Offset: slot*putSize + 8}
	if r.rng.IntN(2) == 0 {
		a.Word, a.WordOffset, a.Atomic, c.tag = s.remote, slot*putSize, mem.Atomic{Op: mem.Add, Size: 8, Value: 1}, 1
	}
	buf := r.scatter(&a, c.buf)
	r.begun(s, c, &s.puts, s.conn.Access(&c.op, Put, &a, buf))
}

func (r *run) get(s *side) {
	c := &call{buf: make([]byte, r.size(constSize))}
	from := r.rng.IntN(constSize - len(c.buf))
	c.check = onSuccess(func(c *call) {
		if !bytes.Equal(c.got, body(7, constSize)[from:][:len(c.got)]) {
			r.t.Fatal("a get brought other bytes")
		}
	})
	a := Access{Remote: s.remote, Offset: constAt + from}
	buf := r.scatter(&a, c.buf)
	r.begun(s, c, &s.others, s.conn.Access(&c.op, Get, &a, buf))
}

func (r *run) add(s *side) {
	c, kind := new(call), []Kind{Atomic, FetchAtomic}[r.rng.IntN(2)]
	if kind == FetchAtomic {
		c.check = onSuccess(func(c *call) {
			if slices.Contains(s.fetched, c.op.Value) {
				r.t.Fatalf("two adds fetched %d", c.op.Value)
			}
			s.fetched = append(s.fetched, c.op.Value)
		})
	}
	a := Access{Word: s.remote, WordOffset: counterAt, Atomic: mem.Atomic{Op: mem.Add, Size: 8, Value: 1}}
	r.begun(s, c, &s.adds, s.conn.Access(&c.op, kind, &a, mem.Buffer{}))
}

// active sends a message whose header is its index. The reply to a call is the payload again.
func (r *run) active(s *side) {
	index := len(s.actives)
	c, id := &call{buf: body(index, r.size(2000))}, uint64(0)
	if r.rng.IntN(2) == 0 {
		reply := &call{buf: make([]byte, len(c.buf))}
		reply.check = onSuccess(func(reply *call) {
			if !bytes.Equal(reply.got, body(index, len(c.buf))) {
				r.t.Fatalf("call %d got another's reply", index)
			}
		})
		var err error
		id, err = s.conn.Expect(&reply.op, r.buffer(reply.buf))
		r.begun(s, reply, &s.others, err)
	}
	r.begun(s, c, &s.actives, s.conn.SendActive(&c.op, 3, id, binary.LittleEndian.AppendUint32(nil, uint32(index)), r.buffer(c.buf)))
}

// handle takes an active message, and reports whether there was one.
func (r *run) handle(s *side) bool {
	if !s.inbox.Next() {
		return false
	}
	d := s.inbox.Current
	index := int(binary.LittleEndian.Uint32(d.Header()))
	if n := len(s.handled); n > 0 && s.handled[n-1] >= index || d.Len != len(s.peer.actives[index].buf) {
		r.t.Fatalf("active message %d came out of turn, or with the wrong size", index)
	}
	if s.handled = append(s.handled, index); r.rng.IntN(4) > 0 {
		c := &call{buf: make([]byte, d.Len)}
		c.check = onSuccess(func(c *call) {
			if !bytes.Equal(c.got, body(index, d.Len)) {
				r.t.Fatalf("active message %d arrived with other bytes", index)
			}
		})
		r.begun(s, c, &s.others, s.inbox.Fetch(&c.op, d.Serial, r.buffer(c.buf)))
	}
	if d.Call != 0 {
		c := &call{buf: body(index, d.Len)}
		r.begun(s, c, &s.others, s.conn.SendActive(&c.op, wire.ReplyLane, d.Call, nil, r.buffer(c.buf)))
	}
	return true
}

func streamBytes(from, n int) []byte { return body(0, from+n)[from:] }

func (r *run) write(s *side) {
	if s.writing == nil {
		s.writing = &call{buf: streamBytes(s.written, r.size(2000))}
		s.writing.check = func(c *call) { s.writing, s.written = nil, s.written+c.op.Len }
		r.begun(s, s.writing, &s.others, s.conn.Write(&s.writing.op, s.writing.buf))
	}
}

func (r *run) readSome(s *side) {
	if s.reading == nil {
		s.reading = &call{buf: make([]byte, 1+r.size(2000))}
		s.reading.check = func(c *call) {
			if !bytes.Equal(c.got[:c.op.Len], streamBytes(s.read, c.op.Len)) {
				r.t.Fatalf("the stream has other bytes at %d", s.read)
			}
			s.reading, s.read = nil, s.read+c.op.Len
		}
		r.begun(s, s.reading, &s.others, s.conn.Read(&s.reading.op, s.reading.buf))
	}
}

// drainMixed takes something that waits for a handler or a reader, if anything does.
func (r *run) drainMixed() bool {
	for _, s := range r.sides {
		if s.conn.stream.held > 0 {
			r.readSome(s)
			return true
		}
		if offered := len(s.conn.unfetched); r.handle(s) || offered != len(s.conn.unfetched) {
			return true
		}
	}
	return false
}

func (s *side) slot(i int) (signal byte, landed bool) {
	place, size := s.peer.region.Data[i*putSize:], len(s.puts[i].buf)
	return place[0], bytes.Equal(place[8:8+size], body(i, size))
}

// checkSignals requires, at every step, that no signal to s is ahead of its data.
func (r *run) checkSignals(s *side) {
	for i, c := range s.peer.puts {
		if s.region.Data[i*putSize] == 0 {
			continue
		}
		if signal, landed := s.peer.slot(i); !landed || signal != byte(c.tag) {
			r.t.Fatalf("put %d has the signal %d, and landed is %v", i, signal, landed)
		}
	}
}

// checkLanded requires the first puts of s, but those that failed or were reported as dropped.
func (r *run) checkLanded(s *side, count int) {
	for i, c := range s.puts[:count] {
		if signal, landed := s.slot(i); c.op.Err == nil && (!landed || signal != byte(c.tag)) && !s.remote.dropped {
			r.t.Fatalf("put %d has not landed, and nothing said so", i)
		}
	}
}

// checkAccessAtRest requires that no one-sided operation waits for the program.
func (r *run) checkAccessAtRest(s *side) {
	c := s.conn
	if !c.accesses.empty() || !c.reads.empty() || !c.fences.empty() || c.asked != 0 || c.askedSpans != 0 ||
		c.answers != 0 || c.serves.count != 0 || c.servedSpans != 0 || c.landing.id != 0 || len(c.remotes) != len(s.peer.conn.grants) {
		r.t.Fatalf("at rest, the initiator has %+v and the target %+v", c.initiator, c.target)
	}
}

// checkMixed checks what s sent. With all set, nothing may be missing.
func (r *run) checkMixed(s *side, all bool) {
	if !r.mixes {
		return
	}
	peer := s.peer
	if peer.frozen != nil && !bytes.Equal(peer.frozen, peer.region.Data) || bytes.IndexByte(peer.region.Data[:counterAt], poison) >= 0 {
		r.t.Fatal("a region was written after it closed, or from a buffer that had been given back")
	}
	for _, c := range s.others {
		if c.op.Done() && bytes.Count(c.buf, []byte{poison}) != len(c.buf) {
			r.t.Fatal("a buffer was written after its operation completed")
		}
	}
	added := len(slices.DeleteFunc(slices.Clone(s.adds), func(c *call) bool { return c.op.Err != nil }))
	count := int(binary.LittleEndian.Uint64(peer.region.Data[counterAt:]))
	if count > len(s.adds) || all && count < added && !s.remote.dropped || peer.read > s.written {
		r.t.Fatalf("%d adds began, %d succeeded and %d landed; %d bytes were written and %d read", len(s.adds), added, count, s.written, peer.read)
	}
	if all || s.conn.Undelivered() == nil {
		r.checkLanded(s, len(s.puts))
	}
	for index, c := range s.actives {
		if all && c.op.Err == nil && !slices.Contains(peer.handled, index) {
			r.t.Fatalf("active message %d was sent and never handled", index)
		}
	}
	if all && peer.read != s.written {
		r.t.Fatalf("%d bytes were written and %d read", s.written, peer.read)
	}
}
