package proto

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// This file is the simulation's one-sided access. A region has a counter that every peer
// adds to, bytes that never change, and then words and room of which each write is given
// its own part. So any look at a region tells which writes have landed.
const (
	counterAt = 0
	constAt   = 8
	wordsAt   = constAt + 1000
	roomAt    = wordsAt + 16*8
	areaSize  = 8 << 10
)

// area is a region, and what has been done to it.
type area struct {
	Region
	host    *host
	serial  int
	memory  []byte // Data, between guards
	view    []byte // Data, or a copy from the time that it closed
	closed  bool
	tainted bool // a peer that sends garbage may have it

	nextWord, nextRoom int
	changes            []*change
	adds               []*call
	fetched            map[uint64]bool
}

func (a *area) String() string { return fmt.Sprintf("region %d of %v", a.serial, a.host) }

func (a *area) counter() uint64 { return binary.LittleEndian.Uint64(a.view[counterAt:]) }

// attachment is a Remote.
type attachment struct {
	*Remote
	area     *area
	detached int // the clock at that time, or 0
}

func (t *attachment) isDetached(c *call) bool {
	return t != nil && t.detached != 0 && t.detached < c.serial
}

// change is a write to bytes that no other has.
type change struct {
	call   *call
	held   *attachment
	at     int
	want   []byte
	signal *change // of a put that has one
	fenced int     // how many of its side's changes must be seen before it
}

func (w *change) bytes() []byte { return w.held.area.view[w.at:][:len(w.want)] }
func (w *change) landed() bool  { return bytes.Equal(w.bytes(), w.want) }

// begun reports whether any of a put's bytes, or its signal, are there.
func (w *change) begun() bool { return w.at >= roomAt && !filled(w.bytes(), 0) }

type accessTraffic struct {
	asked       []*area
	attachments []*attachment
	changes     []*change
	unseen      []*change // puts that have a signal or follow a fence, until they are seen
	fenced      int       // changes, before the latest fence that has succeeded
	accesses    uint64    // that were not refused at once
	reported    bool      // a flush has failed for something that the peer dropped
}

func (r *run) openArea(h *host, rights wire.Rights) {
	a := &area{host: h, serial: len(r.areas), memory: make([]byte, areaSize+2*guardSize),
		nextWord: wordsAt, nextRoom: roomAt}
	spoil(a.memory[:guardSize])
	spoil(a.memory[guardSize+areaSize:])
	a.view = a.memory[guardSize:][:areaSize:areaSize]
	copy(a.view[constAt:roomAt], body(a.serial, roomAt-constAt))
	key := wire.Key{wire.KeyFormat, 0, byte(a.serial), byte(a.serial >> 8)}
	a.Region = Region{Data: a.view, Rights: rights, Key: key, Extent: mrcache.Declare(mem.Bytes(a.view))}
	r.ok(h.engine.Open(&a.Region))
	h.areas, r.areas = append(h.areas, a), append(r.areas, a)
	r.note(a, "region", "opens")
}

// closeArea takes the memory back, as its owner may.
func (r *run) closeArea(a *area) {
	if !a.closed {
		r.note(a, "region", "closes")
		a.Close()
		a.closed, a.view = true, slices.Clone(a.view)
		spoil(a.Data)
	}
}

func (r *run) replaceArea(s *side) {
	if h := s.host; !h.closed {
		r.closeArea(pick(r, h.areas...))
		r.openArea(h, wire.AllRights)
	}
}

// addMovers gives a connection devices, which reach the first region of each node, or else plain movers.
func (r *run) addMovers(near, far *side, plain bool) {
	for _, s := range [...]*side{near, far} {
		s.mover = &fakeMover{rng: r.rng, region: &s.host.areas[0].Region, flaky: r.oneIn(3), plain: plain}
		s.mover.onStart = func(v transport.Opcode) {
			if v != transport.OpRecv && v != transport.OpSend && !s.peer.gone {
				// The mover could pass a frame that is on its way.
				r.checkLanded(s, s.changes[:s.fenced], nil, "a mover starts after a fence", 3)
			}
		}
	}
	near.mover.peer, far.mover.peer = far.mover, near.mover
}

func (r *run) attach(s *side) {
	theirs := s.peer.host.areas
	a := pick(r, theirs[len(theirs)-1], pick(r, theirs...), pick(r, r.areas...))
	if s.mover == nil || s.mover.plain || a == theirs[0] || a.host != s.peer.host {
		r.attachTo(s, a)
	}
}

func (r *run) attachTo(s *side, a *area) {
	if s.tainted {
		return
	}
	c, refused := r.newCall(s.host, s, Attach, 0), a.closed || a.host != s.peer.host
	c.area = a
	if !refused {
		s.asked = append(s.asked, a)
	}
	r.begins(c)
	remote, err := s.conn.Attach(c.op, a.Key)
	r.ok(err)
	c.check = func() {
		if refused || remote.Size != areaSize || remote.Rights != a.Rights {
			r.fail(10, "%v is granted %d bytes with the rights %d", c, remote.Size, remote.Rights)
		}
		s.attachments = append(s.attachments, &attachment{Remote: remote, area: a})
	}
	c.after = func() {
		if a.host.closed && !s.peer.host.closed && errors.Is(c.err, ErrKeyRefused) {
			r.note(a, "region", "is refused after a restart")
		}
	}
}

func (c *call) mayBeRefused() bool {
	if c.kind == Flush {
		return slices.ContainsFunc(c.side.asked, func(a *area) bool { return a.closed && (c.area == nil || a == c.area) })
	}
	return c.area.closed || c.area.host != c.side.peer.host || c.signal != nil && c.signal.area.closed
}

// attachment picks one with those rights, and most often one that is of use. It may return nil.
func (r *run) attachment(s *side, rights wire.Rights) (t *attachment) {
	for try := 0; len(s.attachments) > 0 && try < 3 && (t == nil || t.detached != 0 || t.area.closed); try++ {
		if other := pick(r, s.attachments...); other.Rights&rights == rights {
			t = other
		}
	}
	return t
}

func (r *run) detach(s *side) {
	if t := r.attachment(s, 0); t != nil && t.detached == 0 {
		r.note(s, "side", "detaches")
		t.detached = r.clock
		t.Close()
	}
}

// access begins c, which has its attachments.
func (r *run) access(c *call, a *Access, buf mem.Buffer) {
	s := c.side
	c.area = c.held.area
	r.begins(c)
	if c.held.refusal() == nil && (c.signal == nil || c.signal.refusal() == nil) {
		s.accesses++
	}
	if c.kind == Put && a.Batch == nil && a.Word == nil && r.oneIn(2) && c.held.TryPut(a.Offset, buf) {
		r.fastPath(c, "put", buf.Len())
	} else {
		r.ok(s.conn.Access(c.op, c.kind, a, buf))
	}
}

// scatter names p as a batch of blocks, out of order, or half the time not at all.
func (r *run) scatter(a *Access, p []byte) mem.Buffer {
	if r.oneIn(2) {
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

func (s *side) newChange(c *call, t *attachment, at int, want []byte) *change {
	w := &change{call: c, held: t, at: at, want: want, fenced: s.fenced}
	s.changes, t.area.changes = append(s.changes, w), append(t.area.changes, w)
	return w
}

func (a *area) room(size int) (at int) {
	at, a.nextRoom = a.nextRoom, a.nextRoom+(size+7)&^7
	return at
}

var signalled = []byte{1, 0, 0, 0, 0, 0, 0, 0}

func (r *run) put(s *side) {
	t, size := r.attachment(s, wire.CanWrite), r.size(1200)
	if t == nil || t.area.nextRoom+size+16 > areaSize {
		return
	}
	c := r.newOutput(s, Put, body(r.clock, size))
	w := s.newChange(c, t, t.area.room(size), c.want)
	c.held = t
	a := Access{Remote: t.Remote, Offset: w.at}
	if word := pick(r, nil, nil, t, r.attachment(s, wire.CanAtomic)); word != nil && word.area.nextRoom+8 <= areaSize {
		c.signal, w.signal = word, s.newChange(c, word, word.area.room(8), signalled)
		a.Word, a.WordOffset, a.Atomic = word.Remote, w.signal.at, addOne
	}
	if w.signal != nil || w.fenced > 0 {
		s.unseen = append(s.unseen, w)
	}
	r.access(c, &a, r.scatter(&a, c.buf))
}

func (r *run) get(s *side) {
	t := r.attachment(s, wire.CanRead)
	if t == nil {
		return
	}
	c := r.newCall(s.host, s, Get, r.size(wordsAt-constAt))
	from := r.rng.IntN(wordsAt - constAt - len(c.buf))
	c.held, c.check = t, func() {
		if !t.area.tainted {
			r.checkContents(c, body(t.area.serial, from+len(c.buf))[from:])
		}
	}
	a := Access{Remote: t.Remote, Offset: constAt + from}
	r.access(c, &a, r.scatter(&a, c.buf))
}

// add adds to a counter, and now and then does so more often than may be unanswered.
func (r *run) add(s *side) {
	t, kind, times := r.attachment(s, wire.CanAtomic), pick(r, Atomic, FetchAtomic), 1
	if t == nil {
		return
	}
	if r.oneIn(30) && s.link.Room > wire.MaxReads {
		kind, times = FetchAtomic, wire.MaxReads+20
	}
	for range times {
		a, c := t.area, r.newCall(s.host, s, kind, 0)
		c.held, a.adds = t, append(a.adds, c)
		if kind == FetchAtomic {
			c.check = func() {
				if a.fetched == nil {
					a.fetched = map[uint64]bool{}
				}
				if (a.fetched[c.op.Value] || c.op.Value >= a.counter()) && !a.tainted {
					r.fail(3, "%v fetches %d, as another has, or with the counter at %d", c, c.op.Value, a.counter())
				}
				a.fetched[c.op.Value] = true
			}
		}
		r.access(c, &Access{Word: t.Remote, WordOffset: counterAt, Atomic: addOne}, mem.Buffer{})
	}
	if s.conn.initiator.openReads >= wire.MaxReads {
		r.note(s, "waits", "for an answer's turn")
	}
}

// atomic does any operation to a word of its own.
func (r *run) atomic(s *side) {
	t := r.attachment(s, wire.CanAtomic)
	if t == nil || t.area.nextWord == roomAt {
		return
	}
	at, word := t.area.nextWord, make([]byte, 8)
	t.area.nextWord += copy(word, body(t.area.serial, roomAt-constAt)[at-constAt:])
	o := mem.Atomic{Op: mem.Add + mem.AtomicOp(r.rng.IntN(6)), Size: pick[uint8](r, 4, 8),
		Value: r.rng.Uint64(), Compare: pick(r, 0, mem.Load(word))}
	c, old := r.newCall(s.host, s, pick(r, Atomic, FetchAtomic), 0), o.Apply(word)
	w := s.newChange(c, t, at, word)
	c.held = t
	if c.kind == FetchAtomic {
		c.check = func() {
			if (c.op.Value != old || !w.landed()) && !t.area.tainted {
				r.fail(3, "%v of %+v fetches %#x, not %#x, or has not landed", c, o, c.op.Value, old)
			}
		}
	}
	r.access(c, &Access{Word: t.Remote, WordOffset: at, Atomic: o}, mem.Buffer{})
}

func (r *run) fence(s *side) {
	c, before := r.newCall(s.host, s, Fence, 0), s.changes
	c.check = func() {
		s.fenced = max(s.fenced, len(before))
		r.checkNoStrays(s, before)
	}
	r.begins(c)
	r.ok(s.conn.Fence(c.op))
}

// watch waits, as a goroutine that has stopped looking, for an addition or for a put's signal.
func (r *run) watch(s *side) {
	a, from := pick(r, s.host.areas...), pick(r, s, nil)
	w := Condition{Offset: counterAt, Size: 8, Is: Greater, Value: a.counter()}
	if unseen := s.peer.unseen; len(unseen) > 0 && r.oneIn(2) {
		if signal := pick(r, unseen...).signal; signal != nil {
			a, w = signal.held.area, Condition{Offset: signal.at, Size: 8, Is: Equal, Value: 1}
		}
	}
	c, holds := r.newCall(s.host, from, Watch, 0), func() bool { return w.Holds(mem.Load(a.view[w.Offset:][:8])) }
	c.area, c.waits = a, func() bool { return !a.closed && (!holds() || a.tainted || a.hasStoppedWriter()) }
	c.check = func() {
		if !w.Holds(c.op.Value) || !holds() && !a.tainted {
			r.fail(3, "%v ends at %d, and waited for %+v", c, c.op.Value, w)
		}
	}
	var conn *Conn
	if from != nil {
		conn = from.conn
	}
	r.begins(c)
	r.ok(s.host.engine.Watch(c.op, &a.Region, w, conn))
	s.host.engine.ArmWatch(c.op)
}

// hasStoppedWriter reports whether an RDMA mover may have written for a node that cannot yet say so.
func (a *area) hasStoppedWriter() bool {
	return slices.ContainsFunc(a.host.sides, func(s *side) bool { return s.mover != nil && s.peer.host.stopped })
}

// checkWriteOrder requires, after each frame, that no signal from s is ahead of its data,
// and no put ahead of what came before a fence.
func (r *run) checkWriteOrder(s *side) {
	if len(s.unseen) == 0 || s.tainted {
		return
	}
	s.unseen = slices.DeleteFunc(s.unseen, func(w *change) bool {
		if w.held.area.tainted || w.signal != nil && w.signal.held.area.tainted {
			return true
		}
		signal := w.signal != nil && w.signal.begun()
		if signal && (!w.landed() || !w.signal.landed()) {
			r.fail(3, "the signal of %v is ahead of its data, or came twice", w.call)
		}
		if w.fenced > 0 && (signal || w.begun()) {
			r.checkLanded(s, s.changes[:w.fenced], nil, "a put is seen after a fence", 3)
			w.fenced = 0
		}
		return signal || w.signal == nil && w.fenced == 0
	})
}

// checkLanded requires those of the changes whose calls have not failed. One to a region that
// has closed is excused, unless strict says that nothing of that attachment's was dropped.
func (r *run) checkLanded(s *side, changes []*change, strict func(*attachment) bool, why string, guarantee int) {
	for _, w := range changes {
		c := w.call
		if c.err != nil || c.op != nil && c.op.Done() && c.op.Err != nil || w.held.area.tainted || w.landed() {
			continue
		}
		closed := c.held.area.closed || w.held.area.closed
		if !closed || strict != nil && strict(c.held) && strict(w.held) {
			r.fail(guarantee, "%s at %v, and %v has not landed", why, s, c)
		}
	}
}

// checkNoStrays requires, after a fence or a flush, that no RDMA mover can still land one of these.
func (r *run) checkNoStrays(s *side, changes []*change) {
	if s.mover == nil || s.peer.closed {
		return
	}
	for _, stray := range s.mover.strays {
		for _, w := range changes {
			if stray.offset >= w.at && stray.offset < w.at+len(w.want) && s.mover.reaches(accessQP, stray.epoch) {
				r.fail(3, "part of %v is still on its way", w.call)
			}
		}
	}
}

// checkArea requires, at the end, that a region holds only what peers have put there.
func (r *run) checkArea(a *area) {
	if !filled(a.memory, poison) {
		r.fail(10, "%v was written outside its bounds, or after it closed", a)
	}
	if a.tainted && a.Rights != wire.CanRead {
		return
	}
	first := body(a.serial, roomAt-constAt)
	want := make([]byte, areaSize)
	copy(want[constAt:], first)
	for _, w := range a.changes {
		if w.call.hadNoEffect() && w.begun() && !w.call.side.tainted {
			r.fail(2, "%v has written, though it failed with: %v", w.call, w.call.err)
		}
		if w.landed() {
			copy(want[w.at:], w.want)
			continue
		}
		for i, b := range w.bytes() {
			if b == w.want[i] {
				want[w.at+i] = b
			}
		}
	}
	if !bytes.Equal(a.view[constAt:], want[constAt:]) {
		r.fail(2, "%v holds bytes that no put had when it began", a)
	}
	least, most := 0, len(a.adds)
	for _, c := range a.adds {
		if c.hadNoEffect() && !c.side.tainted {
			most--
		}
		if c.succeeded() && (c.kind == FetchAtomic || c.flushed) && !c.side.tainted {
			least++
		}
	}
	if n := int(a.counter()); n < least || n > most {
		r.fail(3, "%v counts %d additions, of %d that may have taken effect and %d that have", a, n, most, least)
	}
}

// reportsDrop reports whether err tells of something that the peer has dropped.
func reportsDrop(err error) bool {
	return errors.Is(err, ErrKeyRefused) || errors.Is(err, ErrNoHandler)
}
