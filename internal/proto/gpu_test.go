package proto

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	gpuSlots = 6
	slotRoom = 300 << 10
)

// gpuNoise has no poison, so that any poison that is found is of a buffer's later contents.
var gpuNoise = bytes.ReplaceAll(noise[:2*slotRoom], []byte{poison}, []byte{0})

// gpuRun mixes operations on GPU memory from one side with cancels and closes. As
// under a Driver, a connection is polled only while it says that it has work.
type gpuRun struct {
	*fakeHost
	random *rand.Rand
	gpus   [2]*fakeGPU
	conns  [2]*Conn

	region, words   Region
	target          *fakeMemory
	remote, signals *Remote
	jobs            []*gpuJob
	slots           int
	disturbed       bool
}

// gpuJob is an operation, and what its success must mean.
type gpuJob struct {
	Op
	conn   *Conn
	bytes  []byte
	memory *fakeMemory // nil if the bytes are plain
	holds  func() bool
	over   bool

	lease    *mem.Lease // It is nil unless the buffer is a source, and a stream's.
	givenUp  bool       // It has been cancelled, or its lease has ended.
	receiver *gpuJob    // A send has this: the latest receive for its message.
	retry    func()     // A receive has this, which posts the next.
}

func newGPURun(t *testing.T, seed uint64) *gpuRun {
	r := &gpuRun{fakeHost: &fakeHost{t: t}, random: rand.New(rand.NewPCG(seed, 1))}
	cfg := sim.Config{Seed: seed, MaxDelay: r.random.IntN(4), Room: 1 + r.random.IntN(12)}
	near, far := sim.Pair(cfg)
	engines := [2]*Engine{{}, {}}
	for _, e := range engines {
		e.Limit = wire.Credits{Messages: 64, Bytes: 70 << 10}
	}
	for i, link := range localPair(r.fakeHost, near, far) {
		var l transport.Link = link.Link
		if seed%3 == 0 {
			l = link
		}
		r.gpus[i], r.conns[i] = &fakeGPU{fakeHost: r.fakeHost}, engines[i].newConn(l, engines[i].Window())
	}
	r.target = r.gpus[1].alloc(bytes.Repeat(gpuNoise[:slotRoom], gpuSlots))
	r.target.mappability = mappability(seed / 3 % 3)
	r.region = Region{CUDA: r.target.buffer(), Rights: wire.CanRead | wire.CanWrite}
	r.words = Region{Data: make([]byte, 8*gpuSlots), Rights: wire.CanAtomic, Key: wire.Key{1}}
	var ops [2]Op
	var errs [2]error
	r.remote, errs[0] = r.conns[0].Attach(&ops[0], wire.Key{})
	r.signals, errs[1] = r.conns[0].Attach(&ops[1], wire.Key{1})
	r.ok(errors.Join(errs[0], errs[1], engines[1].Open(&r.region), engines[1].Open(&r.words)))
	r.settle()
	return r
}

func (r *gpuRun) ok(err error) {
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *gpuRun) job(side int, contents []byte) (*gpuJob, mem.Buffer) {
	j := &gpuJob{conn: r.conns[side], bytes: bytes.Clone(contents)}
	r.jobs = append(r.jobs, j)
	if r.random.IntN(4) == 0 {
		return j, mem.Bytes(j.bytes)
	}
	j.memory = r.gpus[side].alloc(j.bytes)
	j.memory.mappability = mappability(r.random.IntN(3))
	return j, j.memory.buffer()
}

// source is job for bytes to send. Half of those that a GPU knows are of a stream that may be
// released, and half of these are pinned.
func (r *gpuRun) source(side int, contents []byte) (*gpuJob, mem.Buffer) {
	j, buf := r.job(side, contents)
	if j.memory == nil || r.random.IntN(2) == 0 {
		return j, buf
	}
	if r.random.IntN(2) == 0 {
		j.memory.Host, j.memory.mappability = j.bytes, mappable
	}
	j.lease = new(mem.Lease)
	return j, buf.Alias(j.lease)
}

func (r *gpuRun) begin() {
	size := []int{1, 900, 40 << 10, 64<<10 + 1, 90 << 10, slotRoom}[r.random.IntN(6)]
	want := gpuNoise[1+r.random.IntN(slotRoom-1):][:size]
	if r.random.IntN(2) == 0 || r.slots == gpuSlots {
		from, tag := r.random.IntN(2), uint64(len(r.jobs))
		send, out := r.source(from, want)
		r.ok(send.conn.Send(&send.Op, Send, tag, out))
		for range r.random.IntN(8) {
			r.advance()
		}
		r.receive(1-from, tag, want, send)
		return
	}
	slot := r.slots
	r.slots++
	a := &Access{Remote: r.remote, Offset: slot * slotRoom}
	if r.random.IntN(3) == 0 {
		get, in := r.job(0, make([]byte, size))
		get.holds = func() bool { return bytes.Equal(get.bytes, gpuNoise[:size]) }
		r.ok(get.conn.Access(&get.Op, Get, a, in))
		return
	}
	put, out := r.source(0, want)
	a.Word, a.WordOffset, a.Atomic = r.signals, 8*slot, mem.Atomic{Op: mem.Swap, Size: 8, Value: 1}
	r.ok(put.conn.Access(&put.Op, Put, a, out))
	signal := &gpuJob{conn: r.conns[1], holds: func() bool {
		return !r.target.inUse || bytes.Equal(r.target.bytes[slot*slotRoom:][:size], want)
	}}
	r.jobs = append(r.jobs, signal)
	r.ok(signal.conn.engine.Watch(&signal.Op, &r.words, Condition{Offset: 8 * slot, Size: 8, Is: Equal, Value: 1}, nil))
}

// receive posts a receive for send's message. If that is cancelled, another takes its place.
func (r *gpuRun) receive(side int, tag uint64, want []byte, send *gpuJob) {
	recv, in := r.job(side, make([]byte, len(want)))
	recv.holds = func() bool { return bytes.Equal(recv.bytes, want) }
	recv.retry = func() { r.receive(side, tag, want, send) }
	send.receiver = recv
	r.ok(recv.conn.engine.recv(&recv.Op, recv.conn, tag, 0, in))
}

// checkDelivery requires of connections at rest that each message has been received, unless its sender gave up.
func (r *gpuRun) checkDelivery() {
	for _, j := range r.jobs {
		recv := j.receiver
		if recv == nil || j.givenUp || r.conns[0].Closed() || r.conns[1].Closed() {
			continue
		}
		if !j.Done() || !recv.Done() || j.Err != nil || recv.Err != nil {
			r.t.Fatalf("a message of %d bytes is stuck or lost: %v, %v", len(j.bytes), j.Err, recv.Err)
		}
	}
}

// observe checks the operations that have completed, and takes their buffers back.
func (r *gpuRun) observe() {
	for _, j := range r.jobs {
		if j.over || !j.Done() {
			continue
		}
		if j.Err != nil && !r.disturbed || j.Err == nil && j.holds != nil && !j.holds() {
			r.t.Fatalf("an operation of kind %d and %d bytes has other bytes, or the error %v", j.Kind, len(j.bytes), j.Err)
		}
		if j.holds != nil && bytes.IndexByte(j.bytes, poison) >= 0 {
			r.t.Fatalf("an operation of kind %d has ended with later contents of the peer's buffer", j.Kind)
		}
		scribble(j.bytes)
		j.over = true
		if j.memory != nil {
			j.memory.inUse = false
			j.memory.Freed.Store(r.random.IntN(2) == 0)
		}
	}
}

// checkOwnership looks for later contents in the region, and for mappings that outlast their memory.
func (r *gpuRun) checkOwnership() {
	if r.target.inUse && bytes.IndexByte(r.target.bytes, poison) >= 0 {
		r.t.Fatal("later contents of a put's buffer have reached the region")
	}
	for _, g := range r.gpus {
		g.checkRetained()
	}
}

func scribble(p []byte) {
	for i := 0; i < len(p); i += 997 {
		p[i] = poison
	}
}

// advance does one thing that is due, and reports whether there was any.
func (r *gpuRun) advance() (busy bool) {
	defer r.observe()
	for _, who := range r.random.Perm(3) {
		if who == 2 && r.tick(r.random) {
			return true
		} else if who == 2 {
			continue
		}
		c := r.conns[who]
		if c.takeChanged() && c.Ended() {
			c.Link.Close()
		}
		if !c.Ended() && c.Arm() == 0 {
			c.Progress()
			return true
		}
	}
	return false
}

func (r *gpuRun) settle() {
	// Arming one side can give the other work, so it takes some quiet rounds.
	for steps, quiet := 0, 0; quiet < 3; steps++ {
		quiet++
		if r.advance() {
			quiet = 0
		}
		if steps > 1e6 {
			r.t.Fatal("the connections never come to rest")
		}
	}
}

func (r *gpuRun) disturb() {
	r.disturbed = true
	switch c, n := r.conns[r.random.IntN(2)], r.random.IntN(24); n {
	case 0:
		c.Close()
	case 1:
		c.Abort(context.Canceled)
	case 2:
		r.checkOwnership()
		r.region.Close()
		scribble(r.target.bytes)
		r.target.inUse = false
	default:
		j := r.jobs[len(r.jobs)-1-r.random.IntN(min(len(r.jobs), 4))]
		j.givenUp = true
		if j.lease != nil && n%2 == 0 {
			// The stream goes on, and the connection is not told.
			j.lease.End()
			scribble(j.bytes)
			break
		}
		j.conn.engine.cancel(&j.Op, context.Canceled)
		if j.retry != nil && !j.over && errors.Is(j.Err, context.Canceled) && !j.conn.Closed() {
			j.retry()
		}
	}
	r.observe()
}

func (r *gpuRun) play(rough bool) {
	for range 10 {
		r.begin()
		r.observe()
		for range r.random.IntN(40) {
			r.advance()
			if rough && r.random.IntN(30) == 0 {
				r.disturb()
			}
		}
		r.checkOwnership()
	}
	r.settle()
	r.checkOwnership()
	r.checkDelivery()
	for _, j := range r.jobs {
		if !j.Done() && !r.disturbed {
			r.t.Fatalf("an operation of kind %d and %d bytes is stuck", j.Kind, len(j.bytes))
		}
	}
	r.disturbed = true
	for i, c := range r.conns {
		c.Sweep(1)
		if !rough && r.gpus[i].chunks != 0 {
			r.t.Fatalf("an idle connection has %d chunks", r.gpus[i].chunks)
		}
		c.Abort(context.Canceled)
		c.engine.Close(context.Canceled)
		if g := r.gpus[i]; g.chunks != 0 || g.imports != 0 || c.unfinishedWork() != 0 {
			r.t.Fatalf("%d chunks, %d mappings, %d operations and transfers are left", g.chunks, g.imports, c.unfinishedWork())
		}
		r.gpus[i].checkRetained()
		unreleased := func(k *fakeRetention) bool { return !k.released }
		if r.gpus[i].pagesOpen != 0 || r.gpus[i].bounceBuffers != 0 || slices.ContainsFunc(r.gpus[i].retained, unreleased) {
			r.t.Fatal("an ended connection keeps its page, or memory that it had shared")
		}
	}
}

func TestGuaranteesHoldForGPUMemoryInSimulation(t *testing.T) {
	var total GPUCounts
	bounced := false
	for seed := *firstSeed; seed < *firstSeed+uint64(*seeds/4); seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := newGPURun(t, seed)
			r.play(seed%4 != 0)
			n := r.conns[0].Counts.GPU
			bounced = bounced || r.gpus[0].bounced
			total = GPUCounts{Small: total.Small + n.Small, Staged: total.Staged + n.Staged, Direct: total.Direct + n.Direct}
		})
	}
	if min(total.Small, total.Staged, total.Direct) == 0 || !bounced {
		t.Fatalf("some way was never taken: %+v", total)
	}
}

func TestFlushAndFenceWaitForTheEndOfADirectTransfer(t *testing.T) {
	for seed := uint64(0); seed < 300; seed += 3 {
		r := newGPURun(t, seed)
		c, want := r.conns[0], noise[5:][:90<<10]
		var flushes [2]Op
		var recvs []*gpuJob
		for i := range flushes {
			out, in := r.gpus[0].alloc(want), r.gpus[1].alloc(make([]byte, len(want)))
			recv := new(gpuJob)
			recvs = append(recvs, recv)
			r.ok(errors.Join(r.conns[1].engine.recv(&recv.Op, nil, 0, 0, in.buffer()),
				c.Send(new(Op), Send, 0, out.buffer()), c.Flush(&flushes[i], nil)))
			for range r.random.IntN(12) {
				r.advance()
			}
		}
		for !flushes[1].Done() {
			r.advance()
		}
		if !recvs[1].Done() {
			t.Fatalf("seed %d: the flush has passed the message", seed)
		}

		var put, fence Op
		r.ok(c.Access(&put, Put, &Access{Remote: r.remote}, r.gpus[0].alloc(want).buffer()))
		for range r.random.IntN(12) {
			r.advance()
		}
		c.engine.cancel(&put, context.Canceled)
		for r.ok(c.Fence(&fence)); !fence.Done(); {
			r.advance()
		}
		before := bytes.Clone(r.target.bytes[:len(want)])
		r.settle()
		if !bytes.Equal(before, r.target.bytes[:len(want)]) {
			t.Fatalf("seed %d: a cancelled put has landed after the fence", seed)
		}
	}
}

func TestReceiptOutlastsAnyNumberOfLaterShares(t *testing.T) {
	r := newGPURun(t, 0)
	contents := gpuNoise[:wire.MaxEager+1]
	put := func(m *fakeMemory) {
		var op Op
		r.ok(r.conns[0].Access(&op, Put, &Access{Remote: r.remote}, m.buffer()))
		for !op.Done() {
			r.advance()
		}
	}
	kept := r.gpus[0].alloc(contents)
	put(kept)
	for range wire.Receipts {
		m := r.gpus[0].alloc(contents)
		put(m)
		m.Freed.Store(true)
	}
	if kept.mappings != 1 || r.gpus[0].retained[0].receipt.Unmapped() {
		t.Fatalf("the peer has %d mappings of the first allocation, whose receipt counts as signed", kept.mappings)
	}
}

func TestPeerThatSignsNoReceiptIsSentFrames(t *testing.T) {
	x := newGPUVictim(t, 1<<10)
	// The first offer shares the page, and then waits for that frame to go.
	first := x.conn.gpu.mover.Begin(x.region.CUDA)
	_, _, err := first.Offer(0, bigSize, 0)
	if err != nil {
		t.Fatal(err)
	}
	first.End()
	copy(x.gpu.pages[len(x.gpu.pages)-1].bytes, bytes.Repeat([]byte{1}, wire.PageSize))
	x.feed(frame{kind: wire.CTS, a: 1, b: bigSize})
	if got := x.conn.Counts.GPU.NotDirect; got != "the peer has not closed its mappings of earlier allocations" {
		t.Fatalf("the reason for staging is %q", got)
	}
	x.finish(t)
}

func TestReceiveIsMovingWhileItsGPUCopies(t *testing.T) {
	x := newGPUVictim(t, 1<<10)
	x.feed(ipcOffer(1, 0, wire.SharedSpan(0, 0, bigSize)))
	grace := x.ops[0].Grace(true)
	if !grace.Moved() {
		t.Fatal("a receive would give up during its copy, so a long one would never get through")
	}
	for x.gpu.tick(rand.New(rand.NewPCG(0, 0))) {
		x.feed()
	}
	if grace.Moved() {
		t.Fatal("a peer that does not confirm would hold the receive for ever")
	}
	x.finish(t)
}

func TestLinkReadsNoSourceOfAParkedStreamInPlace(t *testing.T) {
	for steps := range 40 {
		r, want := newGPURun(t, 1), gpuNoise[:slotRoom]
		source, lease := r.gpus[0].alloc(bytes.Clone(want)), new(mem.Lease)
		source.Host = source.bytes
		r.ok(r.conns[0].Access(new(Op), Put, &Access{Remote: r.remote}, source.buffer().Alias(lease)))
		for range steps {
			r.advance()
		}
		lease.End()
		scribble(source.bytes)
		r.settle()
		r.checkOwnership()
	}
}

func TestMoverIsGivenNoSourceOfAParkedStream(t *testing.T) {
	a, b, remote := cardPair(t, 64, false)
	gpu, want := &fakeGPU{fakeHost: &fakeHost{t: t}}, gpuNoise[:1000]
	source := gpu.alloc(want)
	source.Host = want
	a.mover.onStart = func(transport.Opcode) {
		if a.conn.tasks.next.Local.Len() != 0 {
			t.Fatal("the mover would go on reading the source after its stream was released")
		}
	}
	var put, recv Op
	got, buf := make([]byte, len(want)), source.buffer().Alias(new(mem.Lease))
	a.ok(a.conn.Access(&put, Put, &Access{Remote: remote}, buf))
	a.ok(a.conn.Send(new(Op), Send, 1, buf))
	b.ok(b.engine.recv(&recv, b.conn, 1, 0, mem.Bytes(got)))
	settle(a, b)
	if !bytes.Equal(got, want) || !bytes.HasPrefix(b.region.Data, want) ||
		a.conn.Counts.Mover.WhyFallback != errParked.Error() {
		t.Fatalf("the bytes have not come in frames: %+v", a.conn.Counts.Mover)
	}
}

// gpuVictim has a receive, a get and a send under way, on its GPU, and a region there.
// Its peer is the test, whose allocation has the token 1.
type gpuVictim struct {
	victim
	gpu *fakeGPU
}

const bigSize = 80 << 10

var sharePage = frame{kind: wire.IPCShare, a: wire.PageSlot, b: wire.PageSize}

func newGPUVictim(t *testing.T, room int) *gpuVictim {
	t.Helper()
	host := &fakeHost{t: t}
	x := &gpuVictim{gpu: &fakeGPU{fakeHost: host}}
	(&fakeGPU{fakeHost: host}).alloc(make([]byte, bigSize))
	own := func() mem.Buffer { return x.gpu.alloc(make([]byte, bigSize)).buffer() }
	near, far := sim.Pair(sim.Config{Room: room})
	links := localPair(host, near, far)
	page, _ := (&fakeGPU{fakeHost: host}).NewPage(wire.PageSize)
	_ = links[1].Offer(page.File)
	x.engine.Limit = wire.Credits{Messages: 8, Bytes: 160}
	x.conn, x.wire = x.engine.newConn(links[0], x.engine.Window()), far
	x.region = Region{CUDA: own(), Rights: wire.CanWrite | wire.CanRead}
	remote, err := x.conn.Attach(&x.ops[0], wire.Key{})
	err = errors.Join(err, x.engine.Open(&x.region))
	x.feed(frame{kind: wire.Attach, a: 1, size: len(wire.Key{})},
		frame{kind: wire.Attached, a: 1,
			b: wire.Grant{Result: wire.Registered, Rights: wire.AllRights, Size: bigSize}.Word()})
	err = errors.Join(err, x.engine.recv(&x.ops[0], x.conn, 1, 0, own()),
		x.conn.Access(&x.ops[1], Get, &Access{Remote: remote}, own().Cut(0, 100)),
		x.conn.Send(&x.ops[2], Send, 1, own()), x.engine.probe(&x.ops[4], x.conn, 3, 0))
	if err != nil {
		t.Fatal(err)
	}
	x.feed(frame{kind: wire.RTS, a: 1, b: bigSize}, sharePage, frame{kind: wire.IPCShare, size: 2, words: [4]uint64{1}})
	return x
}

func (x *gpuVictim) finish(t *testing.T) {
	t.Helper()
	x.victim.finish(t)
	if x.gpu.chunks != 0 || x.gpu.imports != 0 {
		t.Fatalf("%d chunks and %d mappings are left", x.gpu.chunks, x.gpu.imports)
	}
}

func ipcOffer(id, offset uint64, s wire.Span) frame {
	return frame{kind: wire.IPCOffer, a: id, b: offset, size: wire.SpanSize, words: [4]uint64{s.Offset, s.Len}}
}

func TestPeerThatBreaksARuleOfSharingIsLost(t *testing.T) {
	good := ipcOffer(1, 0, wire.SharedSpan(0, 0, 10))
	for _, c := range []struct {
		rule   string
		frames []frame
	}{
		{"malformed share", []frame{{kind: wire.IPCShare, a: wire.MaxShares}}},
		{"malformed share", []frame{sharePage}},
		{"malformed share", []frame{{kind: wire.IPCShare, size: wire.MaxToken + 1}}},
		{"outside its share", []frame{ipcOffer(1, 0, wire.SharedSpan(1, 0, 10))}},
		{"outside its share", []frame{ipcOffer(1, 0, wire.SharedSpan(wire.MaxShares, 0, 10))}},
		{"outside its share", []frame{ipcOffer(1, 0, wire.SharedSpan(0, bigSize-9, 10))}},
		{"outside its share", []frame{ipcOffer(1, bigSize-9, wire.SharedSpan(0, 0, 10))}},
		{"outside its share", []frame{ipcOffer(1, 0, wire.Span{Len: 1<<64 - 1})}},
		{"outside its share", []frame{{kind: wire.IPCUnshare}, good}},
		{"malformed reference", []frame{{kind: wire.IPCOffer, a: 1, size: 9}}},
		{"malformed reference", []frame{ipcOffer(wire.ReadIDs|1, 0, wire.SharedSpan(0, 0, 10))}},
		{"not asked for", []frame{good, good}},
		{"not asked for", []frame{good, {kind: wire.Data, a: 1, size: 1}}},
		{"not asked for", []frame{{kind: wire.Data, a: wire.ReadIDs | 1, size: 100}, {kind: wire.Data, a: wire.ReadIDs | 1}}},
		{"were not copied", []frame{{kind: wire.Confirm, a: 1}}},
		{"were not copied", []frame{good, {kind: wire.Confirm, a: 1}}},
		{"were not offered", []frame{{kind: wire.IPCCopied, a: 1}}},
		{"outside its region", []frame{{kind: wire.Put, a: 1, b: bigSize - 1, size: 2}}},
		{"outside its region", []frame{{kind: wire.Read, a: 1, size: wire.SpanSize, words: [4]uint64{1, bigSize}}}},
	} {
		x := newGPUVictim(t, 1<<10)
		x.feed(c.frames...)
		if err := x.ops[4].Err; !errors.Is(err, ErrPeerLost) || !strings.Contains(err.Error(), c.rule) {
			t.Errorf("%v gave %v, want %q", c.frames, err, c.rule)
		}
		x.finish(t)
	}
}

func TestPeerThatNeverReadsPilesUpNoAnswers(t *testing.T) {
	x := newGPUVictim(t, 8)
	x.engine.StageAll = true
	for id := uint64(wire.WriteIDs | 1); id <= wire.WriteIDs|100; id++ {
		x.feed(frame{kind: wire.Write, a: 1, size: wire.SpanSize, words: [4]uint64{0, bigSize}},
			ipcOffer(id, 0, wire.SharedSpan(0, 0, bigSize)), frame{kind: wire.Withdraw, a: id})
	}
	if x.conn.Ended() || x.conn.control.Len() != 1 {
		t.Fatalf("%d frames wait, and the error is %v", x.conn.control.Len(), x.ops[4].Err)
	}
	x.finish(t)
}

// FuzzSharing reads its input as frames of six bytes, steps of the GPU, and cancels.
func FuzzSharing(f *testing.F) {
	f.Add([]byte{
		34, 1, 0, 16, 0, 80, 41, 0, 0, 0, 0, 0, 41, 0, 0, 0, 0, 0,
		36, 1, 0, 0, 0, 0, 4, 1, 80, 0, 0, 0, 35, 1, 0, 0, 0, 0,
	})
	f.Add([]byte{
		20, 1, 0, 16, 0, 80, 34, 65, 0, 16, 0, 70, 33, 0, 0, 0, 0, 0, 18, 1, 3, 9, 0, 0,
		21, 1, 0, 16, 0, 80, 35, 129, 1, 0, 0, 0, 42, 0, 0, 0, 0, 0,
	})
	f.Fuzz(func(t *testing.T, input []byte) {
		x, random := newGPUVictim(t, 1<<10), rand.New(rand.NewPCG(0, 0))
		for ; len(input) >= 6; input = input[6:] {
			switch kind := wire.Kind(input[0]) % (wire.LastKind + 4); kind {
			case wire.LastKind + 1:
				x.gpu.tick(random)
				x.feed()
			case wire.LastKind + 2:
				x.engine.cancel(&x.ops[input[1]%3], context.Canceled)
			case wire.LastKind + 3:
				x.region.Close()
				x.gpu.find(x.region.CUDA.Address()).inUse = false
			default:
				x.feed(frame{kind, uint64(input[1]>>6)<<62 | uint64(input[1]&63), uint64(input[2]) << 10,
					int(input[3]), [4]uint64{uint64(input[4]), uint64(input[5]) << 10}})
			}
		}
		x.finish(t)
	})
}
