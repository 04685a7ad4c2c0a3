package proto

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/wire"
)

// fileMapper passes real files, as windows need.
type fileMapper struct {
	peer    *fileMapper
	files   []int
	quota   mapped.Quota
	refuses bool
}

func filePair(t *testing.T) (a, b *fileMapper) {
	t.Helper()
	a, b = new(fileMapper), new(fileMapper)
	a.peer, b.peer = b, a
	t.Cleanup(func() {
		for _, file := range append(a.files, b.files...) {
			_ = syscall.Close(file)
		}
	})
	return a, b
}

func (m *fileMapper) Offer(file int) error {
	passed, err := syscall.Dup(file)
	if err == nil {
		m.peer.files = append(m.peer.files, passed)
	}
	return err
}

func (*fileMapper) TakeFile() (int, error) { return -1, errors.ErrUnsupported }

func (m *fileMapper) Map(size int, writable bool) (*mapped.View, error) {
	if len(m.files) == 0 {
		return nil, errors.New("no file was passed")
	}
	file := m.files[0]
	m.files = m.files[1:]
	defer func() { _ = syscall.Close(file) }()
	if m.refuses {
		return nil, ErrLimit
	}
	return mapped.Open(file, size, writable, &m.quota)
}

// windowNoise has a period that does not divide a slot, and has no poison.
var windowNoise = bytes.Repeat(gpuNoise[:slotRoom+1], 12)

// newWindowRun returns a run in which every large transfer is staged, and can take a window.
func newWindowRun(t *testing.T, seed uint64) *gpuRun {
	t.Helper()
	r := newGPURun(t, seed)
	r.conns[0].mapper, r.conns[1].mapper = filePair(t)
	r.conns[0].engine.StageAll, r.conns[1].engine.StageAll = true, true
	r.slots = gpuSlots // The run's own puts and gets keep off the region.
	return r
}

func (r *gpuRun) sendLarge(from, size int) {
	want, tag := windowNoise[r.random.IntN(1000):][:size], uint64(len(r.jobs))
	send, out := r.source(from, want)
	r.ok(send.conn.Send(&send.Op, Send, tag, out))
	r.receive(1-from, tag, want, send)
}

// accessLarge begins a put with a signal, or a get.
func (r *gpuRun) accessLarge() {
	size := windowFrom + r.random.IntN(len(r.target.bytes)-windowFrom)
	if r.random.IntN(2) == 0 {
		want := bytes.Clone(r.target.bytes[:size])
		get, in := r.job(0, make([]byte, size))
		get.holds = func() bool { return bytes.Equal(get.bytes, want) }
		r.ok(get.conn.Access(&get.Op, Get, &Access{Remote: r.remote}, in))
		return
	}
	want := windowNoise[7:][:size]
	put, out := r.source(0, want)
	a := &Access{Remote: r.remote, Word: r.signals, Atomic: mem.Atomic{Op: mem.Swap, Size: 8, Value: 1}}
	r.ok(put.conn.Access(&put.Op, Put, a, out))
	signal := &gpuJob{conn: r.conns[1]}
	signal.holds = func() bool { return !r.target.inUse || bytes.HasPrefix(r.target.bytes, want) }
	r.jobs = append(r.jobs, signal)
	r.ok(signal.conn.engine.Watch(&signal.Op, &r.words, Condition{Size: 8, Is: Equal, Value: 1}, nil))
}

func slotsPosted(c *Conn) uint64 {
	if c.gpu.windows == nil {
		return 0
	}
	return c.gpu.windows.out.posted
}

func TestGuaranteesHoldForWindowsInSimulation(t *testing.T) {
	var slots uint64
	for seed := *firstSeed; seed < *firstSeed+uint64(*seeds/20); seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r, rough := newWindowRun(t, seed), seed%3 != 0
			switch seed % 8 {
			case 6:
				r.conns[1].mapper.(*fileMapper).refuses = true
			case 7:
				r.gpus[seed/8%2].pinErr = ErrLimit
			}
			for i := range 5 {
				if i == 2 {
					r.accessLarge()
				} else {
					r.sendLarge(r.random.IntN(4)/3, windowFrom+r.random.IntN(wire.WindowSize))
				}
				for range r.random.IntN(100) {
					r.advance()
					if rough && r.random.IntN(60) == 0 {
						r.disturb()
					}
				}
			}
			slots += slotsPosted(r.conns[0])
			r.play(rough)
		})
	}
	if slots == 0 {
		t.Fatal("no window was used")
	}
}

// carry sends one message from side 0, between a plain slice and a GPU.
func (r *gpuRun) carry(toGPU bool) {
	want := windowNoise[:3<<20]
	got := make([]byte, len(want))
	out, in := r.gpus[0].alloc(want).buffer(), mem.Bytes(got)
	if toGPU {
		out, in = mem.Bytes(want), r.gpus[1].alloc(got).buffer()
	}
	var send, recv Op
	r.ok(errors.Join(r.conns[1].engine.recv(&recv, r.conns[1], 1, 0, in), r.conns[0].Send(&send, Send, 1, out)))
	r.settle()
	if !send.Done() || !recv.Done() || !bytes.Equal(got, want) {
		r.t.Fatalf("the message has not come: %v, %v", send.Err, recv.Err)
	}
}

func TestSlicesTakeAWindowThatClosesWhenIdle(t *testing.T) {
	for seed := range uint64(4) {
		r := newWindowRun(t, seed)
		c := r.conns[0]
		for round := range 2 {
			before := slotsPosted(c)
			r.carry(seed%2 == 0)
			if slotsPosted(c) == before {
				t.Fatalf("seed %d, round %d: the message went in frames", seed, round)
			}
			if !c.Sweep(1) || !c.Sweep(windowIdle) {
				t.Fatal("the window closed early")
			}
			c.Sweep(1 + windowIdle)
			r.settle()
			if c.gpu.sweep(2+windowIdle) || r.conns[1].gpu.windows.in.mapped || r.gpus[0].imports+r.gpus[1].imports != 0 {
				t.Fatal("an idle window is still mapped or pinned")
			}
		}
	}
}

func TestWindowKeepsItsBytesAfterItsSenderHasGone(t *testing.T) {
	r := newWindowRun(t, 1)
	r.conns[0].Link.(*sim.Link).Room = 8 // That is enough for all of the put's frames.
	r.carry(false)
	want := windowNoise[5:][:windowFrom]
	var put Op
	r.ok(r.conns[0].Access(&put, Put, &Access{Remote: r.remote}, r.gpus[0].alloc(want).buffer()))
	for range 100 {
		r.conns[0].Progress()
		r.tick(r.random)
	}
	slot := slotOf(r.conns[1].gpu.windows.in.taken)
	r.conns[0].Abort(context.Canceled)
	if put.Err != nil || !bytes.HasPrefix(want, r.conns[1].gpu.mover.PeerSlot(slot)) {
		t.Fatalf("the peer would take other bytes than those of the put, whose error is %v", put.Err)
	}
	r.conns[1].Abort(context.Canceled)
}

func TestPeerThatBreaksARuleOfWindowsIsLost(t *testing.T) {
	open, withdraw := frame{kind: wire.WindowShare, a: 1}, frame{kind: wire.WindowShare}
	data := func(id, offset, n uint64) frame {
		return frame{kind: wire.WindowData, a: id, b: offset, size: slotLengthSize, words: [4]uint64{n}}
	}
	byGPU := data(1, 0, wire.MaxEager+1) // Its slot stays taken, since the victim's GPU does nothing.
	for _, c := range []struct {
		rule   string
		frames []frame
	}{
		{"outside its window", []frame{data(1, 0, 1)}},
		{"outside its window", []frame{open, data(1, 0, 0)}},
		{"outside its window", []frame{open, data(1, 0, wire.SlotSize+1)}},
		{"outside its window", []frame{open, {kind: wire.WindowData, a: 1, size: 7}}},
		{"outside its window", []frame{open, withdraw, data(1, 0, 1)}},
		{"outside its window", []frame{open, byGPU, data(1, 1, 1), data(1, 2, 1), data(1, 3, 1), data(1, 4, 1)}},
		{"not asked for", []frame{open, data(1, 0, bigSize+1)}},
		{"not asked for", []frame{open, data(1, 1<<63, 1)}},
		{"not asked for", []frame{open, data(wire.StreamID, 0, 1)}},
		{"out of turn", []frame{withdraw}},
		{"out of turn", []frame{open, open}},
		{"out of turn", []frame{open, byGPU, withdraw}},
		{"was not sent", []frame{{kind: wire.WindowAck, a: 1}}},
		{"was not sent", []frame{{kind: wire.WindowAck, b: wire.WindowMapped}}},
	} {
		x := newGPUVictim(t, 1<<10)
		own, peers := filePair(t)
		x.conn.mapper = own
		window, err := mapped.Allocate(wire.WindowSize, false, true)
		if err != nil || peers.Offer(window.File) != nil {
			t.Fatal("no window can be passed:", err)
		}
		for _, f := range c.frames {
			x.feed(f)
		}
		if err := x.ops[4].Err; !errors.Is(err, ErrPeerLost) || !strings.Contains(err.Error(), c.rule) {
			t.Errorf("%v gave %v, want %q", c.frames, err, c.rule)
		}
		x.finish(t)
		window.Free()
	}
}

func TestWindowNeverHoldsLaterContentsOfAReleasedStreamsBuffer(t *testing.T) {
	r := newWindowRun(t, 1)
	r.carry(false)
	source, lease := r.gpus[0].alloc(bytes.Clone(windowNoise[:windowFrom])), new(mem.Lease)
	var put Op
	r.ok(r.conns[0].Access(&put, Put, &Access{Remote: r.remote}, source.buffer().Alias(lease)))
	r.progressWithoutGPU()
	lease.End()
	scribble(source.bytes)
	r.settle()
	for slot := range wire.WindowSlots {
		if bytes.IndexByte(r.conns[1].gpu.mover.PeerSlot(slot), poison) >= 0 {
			t.Fatalf("the peer can read later contents in slot %d", slot)
		}
	}
}

func TestWindowThatCannotBeUsedSaysWhy(t *testing.T) {
	for _, c := range []struct {
		toGPU bool
		spoil func(r *gpuRun)
		want  [2]string // Each side reports this, or nothing.
	}{
		{false, func(*gpuRun) {}, [2]string{}},
		{false, func(r *gpuRun) { r.gpus[0].pinErr = ErrLimit }, [2]string{ErrLimit.Error(), ""}},
		{true, func(r *gpuRun) { r.gpus[1].pinErr = ErrLimit }, [2]string{"", ErrLimit.Error()}},
		{false, func(r *gpuRun) { r.conns[0].mapper = cannotOffer{} }, [2]string{ErrLimit.Error(), ""}},
		{false, func(r *gpuRun) { r.conns[1].mapper.(*fileMapper).refuses = true }, [2]string{"peer", ErrLimit.Error()}},
	} {
		r := newWindowRun(t, 1)
		var got [2]string
		for side, conn := range r.conns {
			conn.OnFallback = func(_ Fallback, why error) { got[side] = why.Error() }
		}
		c.spoil(r)
		r.carry(c.toGPU)
		for side, want := range c.want {
			if !strings.Contains(got[side], want) || want == "" && got[side] != "" {
				t.Errorf("the sides report %q, want %q", got, c.want)
			}
		}
	}
}

type cannotOffer struct{ *fileMapper }

func (cannotOffer) Offer(int) error { return ErrLimit }
