package proto

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/sim"
	"github.com/weftcomm/weft/internal/wire"
)

var seeds = flag.Int("seeds", 1500, "how many simulated runs to check")

// A run drives two engines over the simulator with random calls, from one
// seed, and checks what the guarantees promise of the outcomes.
type run struct {
	t     *testing.T
	rng   *rand.Rand
	sides [2]*side
	trace []string
	mixes bool
}

type side struct {
	engine Engine
	conn   *Conn
	link   *sim.Link
	card   *fakeCard // if the run has them
	peer   *side

	sends, receives, flushes []*call
	open                     []*call
	gone                     bool

	mixed // the other kinds of traffic, if the run has them
}

type call struct {
	op     Op
	buf    []byte
	tag    uint64 // of a send: the low bits are what receives select on, and the rest is its index
	ignore uint64
	sends  int // of a flush: how many came before it
	puts   int // the same
	got    []byte
	check  func(*call) // if set, it runs when the call has completed
}

const (
	selectBits = 3
	poison     = 0xee
)

func body(index, size int) []byte {
	p := make([]byte, size)
	for i := range p {
		p[i] = byte((index*31 + i*7 + i>>8) % poison)
	}
	return p
}

func newRun(t *testing.T, seed uint64) *run { return newRunOn(t, seed, false) }

func newRunOn(t *testing.T, seed uint64, cards bool) *run {
	r := &run{t: t, rng: rand.New(rand.NewPCG(seed, 1))}
	pick := func(choices ...int) int { return choices[r.rng.IntN(len(choices))] }
	cfg := sim.Config{
		Seed: seed, Overtake: pick(0, 1, 5, 50), MaxDelay: pick(0, 3, 20), Room: pick(1, 3, 64),
		MaxEager: pick(40, 200), MaxData: pick(64, 500), Relaxed: pick(0, 0, 1) == 1,
	}
	if cards {
		cfg.Overtake = 0
	}
	a, b := sim.Pair(cfg)
	for i, link := range []*sim.Link{a, b} {
		s := &side{link: link}
		s.engine.Limit = wire.Window{Messages: int64(pick(1, 4, 1000)), Bytes: int64(pick(1, 300, 1<<20))}
		r.sides[i] = s
	}
	for i, s := range r.sides {
		s.peer = r.sides[1-i]
	}
	if cards {
		r.addCards()
	}
	for _, s := range r.sides {
		var link transport.Link = s.link
		if cards {
			link, s.card.flaky = cardLink{s.link, s.card}, seed%3 == 0
		}
		s.conn = s.engine.Attach(link, s.peer.engine.Window())
	}
	if r.mixes = seed%2 == 1 || cards; r.mixes {
		r.mix()
	}
	return r
}

// buffer names p as one slice or as several.
func (r *run) buffer(p []byte) mem.Buffer {
	if r.rng.IntN(3) > 0 {
		return mem.Bytes(p)
	}
	i := r.rng.IntN(len(p) + 1)
	j := i + r.rng.IntN(len(p)-i+1)
	return mem.List([][]byte{p[:i], p[i:j], p[j:]})
}

func (r *run) begun(s *side, c *call, list *[]*call, err error) {
	if err != nil {
		r.t.Fatal(err)
	}
	*list, s.open = append(*list, c), append(s.open, c)
}

func (r *run) send(s *side) {
	index := len(s.sends)
	c := &call{buf: body(index, r.rng.IntN([]int{1, 20, 300, 3000}[r.rng.IntN(4)])), tag: uint64(index<<selectBits | r.rng.IntN(4))}
	kind := []Kind{Send, Send, SendSync}[r.rng.IntN(3)]
	r.begun(s, c, &s.sends, s.conn.Send(&c.op, kind, c.tag, r.buffer(c.buf)))
}

func (r *run) recv(s *side, selectOn uint64, size int) {
	c := &call{buf: make([]byte, size), tag: uint64(r.rng.IntN(4)), ignore: ^selectOn}
	from := []*Conn{s.conn, s.conn, nil}[r.rng.IntN(3)]
	r.begun(s, c, &s.receives, s.engine.Recv(&c.op, from, c.tag, c.ignore, r.buffer(c.buf)))
}

func (r *run) step() {
	s := r.sides[r.rng.IntN(2)]
	switch n := r.rng.IntN(100); {
	case r.mixes && r.rng.IntN(3) == 0:
		r.mixedStep(s)
	case s.card != nil && r.rng.IntN(2) == 0:
		s.card.tick()
		s.peer.card.tick()
		s.conn.Progress()
	case n < 15:
		r.send(s)
	case n < 30:
		r.recv(s, uint64(r.rng.IntN(4)), []int{0, 100, 3000, 3000, 3000}[r.rng.IntN(5)])
	case n < 32:
		c := &call{sends: len(s.sends), puts: len(s.puts)}
		r.begun(s, c, &s.flushes, s.conn.Flush(&c.op, nil))
	case n < 37 && len(s.open) > 0:
		s.engine.Cancel(&s.open[r.rng.IntN(len(s.open))].op, context.Canceled)
	case n < 45 && len(s.open) > 0:
		s.engine.Want = &s.open[r.rng.IntN(len(s.open))].op
		s.conn.Progress()
		s.engine.Want = nil
	default:
		s.conn.Progress()
	}
	r.observe(s)
}

// observe takes back the buffers of completed calls, as their owner may.
func (r *run) observe(s *side) {
	s.open = slices.DeleteFunc(s.open, func(c *call) bool {
		if !c.op.Done() {
			return false
		}
		c.got = slices.Clone(c.buf)
		copy(c.buf, bytes.Repeat([]byte{poison}, len(c.buf)))
		r.trace = append(r.trace, fmt.Sprint(c.op.Kind, c.op.Tag, c.op.Len, c.op.Err))
		if c.check != nil {
			c.check(c)
		}
		if c.op.Kind == Flush && c.op.Err == nil {
			r.checkLanded(s, c.puts)
			r.checkNoStrays(s, c.puts)
			r.checkFlush(s, c)
		}
		return true
	})
	for len(s.engine.Changed) > 0 {
		s.engine.TakeChanged()
	}
	if s.conn.Ended() && !s.gone {
		s.gone = true
		if s.link.Close(); s.card != nil {
			s.card.state.Accepted = [3]fakeLane{}
		}
	}
	r.checkSignals(s)
	messages, size := s.unmatched()
	if w := s.engine.Window(); messages > w.Messages || size > w.Bytes {
		r.t.Fatalf("%d messages and %d bytes are unmatched, with a window of %+v", messages, size, w)
	}
}

// checkFlush requires that the peer holds every earlier message that was not given up.
func (r *run) checkFlush(s *side, flush *call) {
	if s.peer.conn.closing {
		return // it has dropped what it held
	}
	have := map[uint64]bool{}
	for n := s.peer.conn.unmatched.order.head; n != nil; n = n.next {
		have[n.item.message.tag] = !n.item.message.announced
	}
	for _, c := range s.peer.receives {
		have[c.op.Tag] = have[c.op.Tag] || c.op.Done() && c.op.Described
	}
	for _, c := range s.sends[:flush.sends] {
		if c.op.Err == nil && !have[c.tag] {
			r.t.Fatalf("a flush completed before message %d had arrived", c.tag>>selectBits)
		}
	}
}

// settle polls only as a driver would be told to, until both sides may sleep.
func (r *run) settle() {
	for range 1_000_000 {
		busy := false
		for _, s := range r.sides {
			busy = s.card != nil && s.card.tick() || busy
			if !s.conn.Ended() && s.conn.Arm() == 0 {
				s.conn.Progress()
				busy = true
			}
			r.observe(s)
		}
		if !busy {
			return
		}
	}
	r.t.Fatal("the two sides never come to rest")
}

// checkNoNeedlessWait requires, at rest, that no send waits for credit that
// the peer's limit would give it.
func (r *run) checkNoNeedlessWait(s *side) {
	messages, size := s.peer.unmatched()
	limit := s.peer.engine.Limit
	if !s.conn.queue.empty() && messages < limit.Messages {
		r.t.Fatalf("a send waits with %d of %d messages unmatched", messages, limit.Messages)
	}
	if op := s.conn.throttled.first(); op != nil && size+int64(op.Len) <= limit.Bytes {
		r.t.Fatalf("a send of %d bytes waits with %d of %d unmatched", op.Len, size, limit.Bytes)
	}
}

func (s *side) unmatched() (messages, size int64) {
	for n := s.conn.unmatched.order.head; n != nil; n = n.next {
		messages, size = messages+1, size+int64(len(n.item.message.data))
	}
	return messages, size
}

// drain receives until every send has completed and nothing is unmatched.
func (r *run) drain() {
	for r.settle(); ; r.settle() {
		waiting := slices.IndexFunc(r.sides[:], func(s *side) bool { return !s.conn.unmatched.order.empty() })
		if waiting >= 0 {
			r.recv(r.sides[waiting], 0, 3000)
		} else if !r.mixes || !r.drainMixed() {
			return
		}
	}
}

func (r *run) play() {
	for range 50 + r.rng.IntN(600) {
		r.step()
	}
	first, delivers, crashed := r.sides[0], false, false
	if r.rng.IntN(3) == 0 {
		r.settle()
		r.checkNoNeedlessWait(first)
		r.checkAccessAtRest(first)
		r.checkCardAtRest(first)
	}
	switch r.rng.IntN(6) {
	case 0:
		first.link.Crash()
		first.gone, crashed = true, true
		first.conn.Abort(context.Canceled)
	case 1:
		first.conn.Close()
		for range r.rng.IntN(30) {
			r.step()
		}
		first.peer.conn.Close()
	case 2:
		first.conn.Close()
		r.drain()
		if err := first.conn.Undelivered(); !first.conn.Ended() || err != nil && !errors.Is(err, ErrKeyRefused) {
			r.t.Fatalf("a close whose peer received everything: ended %v, error %v", first.conn.Ended(), err)
		}
		r.checkDelivery(first, true)
		r.checkMixed(first, true)
	default:
		r.drain()
		delivers = true
		first.conn.Close()
	}
	r.settle()
	for _, s := range r.sides {
		s.engine.Close(context.Canceled)
		r.observe(s)
		if s.conn.fault != nil && !crashed { // a crash leaves gaps
			r.t.Fatal("a peer that kept the rules was accused: ", s.conn.fault)
		}
		if !s.conn.Ended() || len(s.open) > 0 || s.engine.pending != 0 || s.engine.Transfers != 0 {
			r.t.Fatalf("at the end: ended %v, %d calls open, %d pending, %d transfers", s.conn.Ended(), len(s.open), s.engine.pending, s.engine.Transfers)
		}
	}
	for _, s := range r.sides {
		r.checkDelivery(s, delivers)
		r.checkMixed(s, delivers)
		for _, c := range s.sends {
			if s.conn.Undelivered() == nil && errors.Is(c.op.Err, io.EOF) {
				r.t.Fatal("a close reports success, though the peer closed on a send")
			}
		}
	}
}

// checkDelivery checks the messages from s. With all set, none may be missing.
func (r *run) checkDelivery(s *side, all bool) {
	taker := map[int]*call{}
	var earlier []*call
	for _, c := range s.peer.receives {
		if c.op.Done() && bytes.Count(c.buf, []byte{poison}) != len(c.buf) {
			r.t.Fatal("a buffer was written after its receive completed")
		}
		if !c.op.Described {
			continue
		}
		index := int(c.op.Tag >> selectBits)
		sent := s.sends[index]
		if taker[index] != nil || (c.op.Tag^c.tag)&^c.ignore != 0 || c.op.Len != len(sent.buf) {
			r.t.Fatalf("message %d was matched twice, by the wrong receive, or with the wrong size", index)
		}
		taker[index] = c
		for _, e := range earlier {
			if e.op.Tag > c.op.Tag && (c.op.Tag^e.tag)&^e.ignore == 0 {
				r.t.Fatalf("message %d overtook message %d", e.op.Tag>>selectBits, index)
			}
		}
		earlier = append(earlier, c)
		if short := c.op.Len > len(c.buf); c.op.Err == nil && short || errors.Is(c.op.Err, ErrTruncated) && !short {
			r.t.Fatalf("%d bytes into %d gave %v", c.op.Len, len(c.buf), c.op.Err)
		}
		if c.op.Err != nil && !errors.Is(c.op.Err, ErrTruncated) {
			continue
		}
		if n := min(c.op.Len, len(c.buf)); !bytes.Equal(c.got[:n], body(index, n)) {
			r.t.Fatalf("message %d arrived with other bytes", index)
		}
		if c.op.Err == nil && c.op.Len > 0 && sent.op.Kind == Send && errors.Is(sent.op.Err, context.Canceled) {
			r.t.Fatalf("message %d was delivered, though its send was cancelled", index)
		}
	}
	for index, c := range s.sends {
		if taker[index] == nil && c.op.Err == nil && (all || c.op.Kind == SendSync) {
			r.t.Fatalf("message %d was sent and never matched", index)
		}
	}
}

func TestGuaranteesHoldInSimulation(t *testing.T) {
	for seed := range *seeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) { newRun(t, uint64(seed)).play() })
		if t.Failed() {
			return
		}
	}
}

func TestASeedReplays(t *testing.T) {
	for seed := range uint64(30) {
		first, second := newRun(t, seed), newRun(t, seed)
		first.play()
		second.play()
		if len(first.trace) == 0 || !slices.Equal(first.trace, second.trace) {
			t.Fatalf("seed %d gave two different runs", seed)
		}
	}
}

func TestShortTransferPassesALongOneAndEqualOnesKeepTheirOrder(t *testing.T) {
	var a, b Engine
	a.Limit, b.Limit = wire.Window{Messages: 9}, wire.Window{Messages: 9}
	near, far := sim.Pair(sim.Config{})
	from, to := a.Attach(near, b.Window()), b.Attach(far, a.Window())
	sizes := []int{8 * turnBytes, 8 * turnBytes, 100_000}
	var sends, receives [3]Op
	for i, size := range sizes {
		buf := mem.Bytes(make([]byte, size))
		if err := errors.Join(from.Send(&sends[i], Send, 0, buf), b.Recv(&receives[i], to, 0, 0, buf)); err != nil {
			t.Fatal(err)
		}
	}
	for _, c := range [][2]int{{2, 0}, {0, 1}} {
		first, later := &receives[c[0]], &receives[c[1]]
		for i := 0; !first.Done() && i < 100_000; i++ {
			from.Progress()
			to.Progress()
		}
		if !first.Done() || later.moved > 2*turnBytes {
			t.Fatalf("transfer %d: done %v, with %d bytes of transfer %d moved", c[0], first.Done(), later.moved, c[1])
		}
	}
}
