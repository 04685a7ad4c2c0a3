package proto

import (
	"fmt"
	"net"
	"sync"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/wire"
)

// maxRegions is the most regions that an Engine has open.
const maxRegions = 1 << 20

// Region is memory of this node's that peers may reach with its key. The
// caller sets the exported fields before Open.
type Region struct {
	Data   []byte     // It is nil if the memory is on a GPU.
	CUDA   mem.Buffer // This is the same memory, if it is CUDA memory.
	Rights wire.Rights
	Key    wire.Key
	Memory *mapped.Memory  // It is nil for the program's own memory.
	Extent *mrcache.Extent // It is nil if the region is empty, or no link can have an RDMA mover.

	// OnClose, if set, is the last step of each Close. The watches have failed by then, and no peer writes.
	OnClose func()

	engine  *Engine
	closing sync.Mutex   // It is held by Close, and is taken before any other lock.
	mappers atomic.Int32 // This many grants came with the memory, for the peer to map.
	watched atomic.Int32 // This is the length of watches.

	// exposing is held while the memory is registered for a peer. Close waits for that. And a registration that
	// fails undoes its part, which another must not have begun to use.
	exposing sync.Mutex

	// inUse is held while the owner reads or changes a word, so that the memory is not freed meanwhile.
	// It is taken before the engine's lock.
	inUse sync.Mutex

	closed bool // It is set under inUse and the engine's lock.

	// The engine's lock guards the rest.
	grants          container.List[grant]
	writers         int // This many grants let a peer's RDMA device write.
	watches         container.List[Op]
	watchesByBucket container.Table[int, Op] // The key is the mapped.Bucket of the word.
	armed           bool
	lo, hi          int                    // While armed is set, these offsets bound the sleeping watches' words.
	rearms          int                    // This counts the calls of rearm since lo and hi were last narrowed.
	place           container.Node[Region] // This is its place in Engine.armedRegions, while armed is set.
}

// grant is a region as one peer has attached it. It outlasts the region until
// the peer detaches, so that what the peer sent meanwhile can be told from nonsense.
type grant struct {
	conn    *Conn
	handle  uint64
	region  *Region // It is nil once the region has closed.
	mapped  bool
	dropped bool // The peer has been told of a dropped write.
	place   container.Node[grant]

	attachedPayload []byte // This is the payload of its Attached frame.

	// These are set under the engine's lock, as place is.
	writes bool // The peer's RDMA device may write to the region.
	wakeUp wakeUpState
}

// Size is the region's size in bytes.
func (r *Region) Size() int { return max(len(r.Data), r.CUDA.Len()) }

// Open lets peers reach r.
func (e *Engine) Open(r *Region) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	switch {
	case e.closeErr() != nil:
		return e.closeErr()
	case len(e.regions) >= maxRegions:
		return fmt.Errorf("%w: the node has %d regions open", ErrLimit, len(e.regions))
	case e.regions == nil:
		e.regions = map[wire.Key]*Region{}
	}
	r.engine, r.place.Item, e.regions[r.Key] = e, r, r
	return nil
}

// Close ends every use of r's memory by the engine and its links. The caller holds no connection's lock.
func (r *Region) Close() {
	r.closing.Lock()
	defer r.closing.Unlock()
	r.refuseKey()
	for g := r.firstGrant(); g != nil; g = r.firstGrant() {
		g.revoke()
	}
	r.exposing.Lock()
	r.Extent.End()
	r.exposing.Unlock()
	if r.OnClose != nil {
		r.OnClose()
	}
}

// refuseKey ends the owner's use of r, and lets no more peers attach it.
func (r *Region) refuseKey() {
	e := r.engine
	r.inUse.Lock()
	defer r.inUse.Unlock()
	e.mu.Lock()
	defer e.mu.Unlock()
	if r.closed {
		return
	}
	r.closed = true
	delete(e.regions, r.Key)
	for op := r.watches.First(); op != nil; op = r.watches.First() {
		e.cancelWatch(op, net.ErrClosed)
	}
	if r.Memory != nil {
		r.Memory.Revoke()
	}
}

func (r *Region) firstGrant() *grant {
	r.engine.mu.Lock()
	defer r.engine.mu.Unlock()
	return r.grants.First()
}

// revoke locks g's connection, and ends g unless that has happened meanwhile.
func (g *grant) revoke() {
	c := g.conn
	c.guard.Lock()
	defer c.unlockAndRepair()
	if g.region != nil {
		c.target.revoke(g)
		c.pumpSoon()
	}
}

// Apply performs a on the word at offset, for the owner, who has checked both.
func (r *Region) Apply(offset int, a mem.Atomic) (old uint64, err error) {
	r.inUse.Lock()
	defer r.inUse.Unlock() // The word may fault, before anything has changed.
	if r.closed {
		return 0, net.ErrClosed
	}
	old = a.Apply(r.Data[offset:])
	r.written(offset, int(a.Size))
	return old, nil
}

// end stops the peer's transfers to and from the region.
func (g *grant) end() {
	c := g.conn
	if c.gpu.paused && c.gpu.held.grant == g {
		c.gpu.resume()
	}
	r := g.region
	if r == nil {
		return
	}
	if c.target.landing.id != 0 && c.target.landingIn == g {
		c.target.endLanding()
		c.target.drop(g)
	}
	c.target.stopServing(g)
	if g.mapped {
		r.mappers.Add(-1)
	}
	g.region = nil

	r.engine.mu.Lock()
	defer r.engine.mu.Unlock()
	r.grants.Remove(&g.place)
	if g.writes {
		r.writers--
		r.checkWatches() // No WakeUp can come now.
	}
}

func (t *target) onAttach(h wire.Header, payload []byte) bool {
	c := t.conn
	switch {
	case len(payload) != len(wire.Key{}) || h.A == 0 || h.A&wire.IDKind != 0 || t.grants[h.A] != nil:
		return c.violation("a malformed request to attach", h)
	case len(t.grants) >= wire.MaxHandles || t.overReadLimit():
		return c.violation(tooManyReads, h)
	case c.closing:
		return true
	}
	var answer wire.Grant
	if g := t.newGrant(h.A, wire.Key(payload)); g != nil {
		r := g.region
		answer = wire.Grant{Result: t.offerMemory(g), Rights: r.Rights, Size: r.Size()}
		g.mapped = answer.Result == wire.Offered
		if g.mapped {
			r.mappers.Add(1)
		}
		if c.rdma != nil {
			t.expose(g, wire.Header{Kind: wire.Attached, A: h.A, B: answer.Word()})
			return true
		}
	}
	t.answer(wire.Header{Kind: wire.Attached, A: h.A, B: answer.Word()})
	return true
}

// newGrant returns a grant of the region that has the key, or nil if none has.
func (t *target) newGrant(handle uint64, key wire.Key) *grant {
	c := t.conn
	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	r := c.engine.regions[key]
	if r == nil {
		return nil
	}
	if t.grants == nil {
		t.grants = map[uint64]*grant{}
	}
	g := &grant{conn: c, handle: handle, region: r}
	g.place.Item, t.grants[handle] = g, g
	r.grants.Push(&g.place)
	return g
}

// offerMemory passes the peer the memory of g's region. If that fails, g's answer will say why.
func (t *target) offerMemory(g *grant) wire.AttachResult {
	c := t.conn
	memory := g.region.Memory
	switch {
	case memory == nil:
		return wire.Registered
	case c.mapper == nil:
		return wire.Unshared
	}
	err := memory.Unshared
	if memory.File >= 0 {
		err = c.mapper.Offer(memory.File)
	}
	if err != nil {
		g.attachedPayload = []byte(wire.Printable(err.Error()))
	}
	if err != nil || memory.File < 0 {
		return wire.Unshared
	}
	memory.Offered.Store(true)
	return wire.Offered
}

// attachedPayload returns the payload of the Attached frame for a handle.
func (t *target) attachedPayload(handle uint64) []byte {
	if g := t.grants[handle]; g != nil {
		return g.attachedPayload
	}
	return nil
}

func (t *target) onDetach(h wire.Header) bool {
	g := t.grants[h.A]
	if g == nil {
		return t.conn.violation("a detachment of nothing that was attached", h)
	}
	g.dropped = true // A write that the peer has left half done was cancelled, so it is not reported.
	g.end()
	t.forgetGrant(g)
	return true
}

func (t *target) forgetGrant(g *grant) {
	delete(t.grants, g.handle)
	t.lastGrant = nil
}

// drop tells the peer, once, that a write of its has not landed.
func (t *target) drop(g *grant) {
	if !g.dropped {
		g.dropped = true
		t.conn.queueControl(wire.Header{Kind: wire.Revoke, A: g.handle, B: 1})
	}
}

// revoke ends a grant whose region has closed, or whose region's GPU has failed a copy.
func (t *target) revoke(g *grant) {
	t.conn.queueControl(wire.Header{Kind: wire.Revoke, A: g.handle})
	g.end()
}

// dropGrants lets go of every region, as the connection ends.
func (t *target) dropGrants() {
	c := t.conn
	if c.gpu.paused { // The end of another grant could close the GPU mover under the held write.
		c.gpu.resume()
	}
	mayStillWrite := false
	for _, g := range t.grants {
		mayStillWrite = mayStillWrite || (g.mapped || g.writes) && g.region != nil
		g.end()
	}
	t.grants, t.lastGrant, t.spans = nil, nil, nil

	c.engine.mu.Lock()
	defer c.engine.mu.Unlock()
	if mayStillWrite {
		c.engine.lateChecks = lateChecks
	}
	c.engine.rearmWatches()
}
