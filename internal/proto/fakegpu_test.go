package proto

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/wire"
)

// fakeHost is the GPUs of several processes, which make a copy only when the test
// says so. An address is an allocation's index and an offset.
type fakeHost struct {
	t      *testing.T
	memory []*fakeMemory
	queues []*fakeQueue
	pages  []*fakeMemory // A page's file is its index here.
}

type fakeMemory struct {
	mem.Allocation
	bytes    []byte
	mappings int // These are the peer's.
	// inUse is set while the memory belongs to an operation or is a chunk. Otherwise its own process's GPU
	// must keep off.
	inUse bool

	mappability mappability
}

type fakeGPU struct {
	*fakeHost
	spare                      []*fakeMemory
	chunks, imports, pagesOpen int // in use
	retained                   []*fakeRetention
	bounceBuffers              int
	bounced                    bool
	pinErr                     error // A window cannot be pinned.
}

func (g *fakeGPU) alloc(bytes []byte) *fakeMemory {
	m := &fakeMemory{bytes: bytes, inUse: true}
	g.memory = append(g.memory, m)
	m.Device, m.Address, m.Size = g, uintptr(len(g.memory))<<32, len(bytes)
	return m
}

func (m *fakeMemory) buffer() mem.Buffer { return m.Slice(0, m.Size) }

func (h *fakeHost) find(address uintptr) *fakeMemory { return h.memory[address>>32-1] }

func (g *fakeGPU) reach(address uintptr, n int, write bool) []byte {
	m := g.find(address)
	if own := m.Device == g; own && !m.inUse || !own && write {
		g.t.Fatalf("a GPU uses memory that is not lent to it (write: %v)", write)
	}
	return m.bytes[uint32(address):][:n:n]
}

func (g *fakeGPU) Chunk() (mem.Chunk, error) {
	g.chunks++
	if len(g.spare) == 0 {
		g.spare = append(g.spare, g.alloc(make([]byte, mem.ChunkSize)))
	}
	m := g.spare[len(g.spare)-1]
	g.spare, m.inUse = g.spare[:len(g.spare)-1], true
	return mem.Chunk{Host: m.bytes, Address: m.Address}, nil
}

func (g *fakeGPU) FreeChunk(c mem.Chunk) {
	m := g.find(c.Address)
	if !m.inUse {
		g.t.Fatal("a chunk was freed twice")
	}
	for i := 0; i < len(m.bytes); i += 997 {
		m.bytes[i] = poison
	}
	m.inUse, g.spare, g.chunks = false, append(g.spare, m), g.chunks-1
}

func (g *fakeGPU) Export(a *mem.Allocation) (mem.Export, error) {
	if g.find(a.Address).mappability == unexportable {
		return mem.Export{}, mem.ErrNeedsBounce
	}
	id := a.Address >> 32
	return mem.Export{ID: uint64(id), Base: a.Address, Size: a.Size, Token: []byte{byte(id), byte(id >> 8)}}, nil
}

func (g *fakeGPU) Holds(e mem.Export) bool { return !g.find(e.Base).Freed.Load() }

func (*fakeGPU) IsGone(*mem.Allocation) bool { return false }

func (g *fakeGPU) NewPage(size int) (*mem.Page, error) {
	m := g.alloc(make([]byte, size))
	g.pages = append(g.pages, m)
	g.pagesOpen++
	return &mem.Page{Bytes: m.bytes, File: len(g.pages) - 1, Free: func() { g.pagesOpen-- }}, nil
}

// fakeRetention is one call of Retain.
type fakeRetention struct {
	memory   *fakeMemory
	receipt  mem.Receipt
	released bool
}

func (g *fakeGPU) Retain(e mem.Export, r mem.Receipt) func() {
	kept := &fakeRetention{memory: g.find(e.Base), receipt: r}
	g.retained = append(g.retained, kept)
	return func() { kept.released = true }
}

// checkRetained fails the test if the peer maps memory that the GPU would be allowed to free.
func (g *fakeGPU) checkRetained() {
	kept := map[*fakeMemory]bool{}
	for _, r := range g.retained {
		kept[r.memory] = kept[r.memory] || !r.released || !r.receipt.Unmapped()
	}
	for _, m := range g.memory {
		if m.Device == g && m.mappings > 0 && !kept[m] {
			g.t.Fatal("memory can be freed while the peer maps it")
		}
	}
}

func (g *fakeGPU) Import(token []byte) (*mem.Allocation, error) {
	if len(token) != 2 {
		return nil, errors.New("a bad token")
	}
	id := int(token[0]) | int(token[1])<<8
	if id == 0 || id > len(g.memory) || g.memory[id-1].Device == g {
		return nil, errors.New("an unknown token")
	}
	if g.memory[id-1].mappability == unimportable {
		return nil, mem.ErrNeedsBounce
	}
	g.imports++
	g.memory[id-1].mappings++
	return &mem.Allocation{Device: g, Address: g.memory[id-1].Address, Size: g.memory[id-1].Size}, nil
}

func (g *fakeGPU) Pin(host []byte) (*mem.Allocation, error) {
	if len(host) == wire.WindowSize {
		return g.pinWindow(host)
	}
	for _, m := range g.pages {
		if &m.bytes[0] == &host[0] {
			g.imports++
			return &mem.Allocation{Device: g, Address: m.Address, Size: m.Size, Host: host}, nil
		}
	}
	return nil, errors.ErrUnsupported
}

func (g *fakeGPU) Release(a *mem.Allocation, done func()) {
	g.imports--
	g.find(a.Address).mappings--
	done()
}

type fakeQueue struct {
	gpu             *fakeGPU
	work            []func()
	marked, reached uint64
}

func (g *fakeGPU) NewQueue() (mem.Queue, error) {
	g.queues = append(g.queues, &fakeQueue{gpu: g})
	return g.queues[len(g.queues)-1], nil
}

func (q *fakeQueue) Copy(moves []mem.Move) error {
	for _, m := range moves {
		q.work = append(q.work, func() { copy(q.gpu.reach(m.Dst, m.Len, true), q.gpu.reach(m.Src, m.Len, false)) })
	}
	return nil
}

func (q *fakeQueue) Gather(moves []mem.Move) error { return q.Copy(moves) }

// GatherGuarded takes three steps for each half of a move, so that the owner can act between any two.
func (q *fakeQueue) GatherGuarded(moves []mem.Move, guard mem.Guard) error {
	for _, m := range moves {
		half := m.Len / 2
		q.guard(mem.Move{Dst: m.Dst, Src: m.Src, Len: half}, guard)
		q.guard(mem.Move{Dst: m.Dst + uintptr(half), Src: m.Src + uintptr(half), Len: m.Len - half}, guard)
	}
	return nil
}

func (q *fakeQueue) guard(m mem.Move, guard mem.Guard) {
	var held []byte
	q.work = append(q.work,
		func() { held = slices.Clone(q.gpu.reach(m.Src, m.Len, false)) },
		func() {
			if mem.Word(q.gpu.reach(guard.Address, 8, false)).Load() != guard.Value {
				held = nil
			}
		},
		func() { copy(q.gpu.reach(m.Dst, m.Len, true), held) })
}

func (q *fakeQueue) Zero(moves []mem.Move) error {
	for _, m := range moves {
		q.work = append(q.work, func() { clear(q.gpu.reach(m.Dst, m.Len, true)) })
	}
	return nil
}

func (q *fakeQueue) Upload(dst uintptr, from mem.Chunk, n int) error {
	return q.Copy([]mem.Move{{Dst: dst, Src: from.Address, Len: n}})
}

func (q *fakeQueue) Mark() uint64 {
	q.marked++
	q.work = append(q.work, func() { q.reached++ })
	return q.marked
}

func (q *fakeQueue) Reached() (uint64, error) { return q.reached, nil }

func (q *fakeQueue) Wait(mark uint64) {
	for q.reached < mark {
		q.step()
	}
}

func (q *fakeQueue) step() {
	q.work[0]()
	q.work = q.work[1:]
}

func (q *fakeQueue) Close() {
	if len(q.work) > 0 {
		q.gpu.t.Fatal("a queue was closed with work under way")
	}
	q.gpu.queues = slices.DeleteFunc(q.gpu.queues, func(other *fakeQueue) bool { return other == q })
}

// tick makes one step of some queue, and reports whether any had one.
func (h *fakeHost) tick(random *rand.Rand) bool {
	for _, i := range random.Perm(len(h.queues)) {
		if q := h.queues[i]; len(q.work) > 0 {
			q.step()
			return true
		}
	}
	return false
}

// localLink is a link to the same host, which passes no files but pages.
type localLink struct {
	*sim.Link
	host           *fakeHost
	sent, received *[]int
}

func localPair(host *fakeHost, near, far *sim.Link) [2]localLink {
	out, in := new([]int), new([]int)
	return [2]localLink{{near, host, out, in}, {far, host, in, out}}
}

func (l localLink) Offer(file int) error {
	*l.sent = append(*l.sent, file)
	return nil
}

func (l localLink) Map(int, bool) (*mapped.View, error) {
	if len(*l.received) == 0 {
		return nil, errors.ErrUnsupported
	}
	view := &mapped.View{Data: l.host.pages[(*l.received)[0]].bytes}
	*l.received = (*l.received)[1:]
	view.Enter() // It has no mapping that Close could undo.
	return view, nil
}
