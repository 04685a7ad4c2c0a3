package proto

import (
	"slices"

	"github.com/weftcomm/weft/internal/bulk/gpumover"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// testGuard is a Guard for tests that run on one goroutine.
type testGuard struct {
	conn   *Conn
	locked bool
	hot    func() bool // The fast paths may be used if this is set and says so.

	offloaded []func() // This work waits for runOffloaded.
}

func (g *testGuard) Lock() {
	if g.locked || !g.conn.engine.mu.TryLock() {
		panic("a connection is locked twice, or under the engine's lock")
	}
	g.conn.engine.mu.Unlock()
	g.locked = true
}

func (g *testGuard) Unlock()              { g.locked = false }
func (g *testGuard) MayUseFastPath() bool { return g.hot != nil && g.hot() }
func (g *testGuard) Poke()                { g.conn.announceChange() }

func (g *testGuard) Offload(work, finish func()) {
	g.offloaded = append(g.offloaded, func() { work(); finish() })
}

func (g *testGuard) runOffloaded(i int) {
	run := g.offloaded[i]
	g.offloaded = slices.Delete(g.offloaded, i, i+1)
	run()
}

// finishOffloadedAndProgress is Progress after the work that c has offloaded.
func (c *Conn) finishOffloadedAndProgress() {
	for g := c.guard.(*testGuard); len(g.offloaded) > 0; {
		g.runOffloaded(0)
	}
	c.Progress()
}

func (e *Engine) newConn(link transport.Link, theirs wire.Credits) *Conn {
	g := new(testGuard)
	e.NewGPUMover = gpumover.New
	e.HandlerError = func(code uint32, text string) error { return handlerError{code, text} }
	if e.Clock == nil {
		e.Clock = new(runClock)
	}
	g.conn = e.NewConn(link, theirs, g)
	return g.conn
}

// recv receives from c, or from any peer if that is nil. The same goes for probe.
func (e *Engine) recv(op *Op, c *Conn, tag, ignore uint64, buf mem.Buffer) error {
	if c == nil {
		return e.Recv(op, tag, ignore, buf)
	}
	return c.Recv(op, tag, ignore, buf)
}

func (e *Engine) probe(op *Op, c *Conn, tag, ignore uint64) error {
	if c == nil {
		return e.Probe(op, tag, ignore)
	}
	return c.Probe(op, tag, ignore)
}

// cancel cancels any operation, as package weft does.
func (e *Engine) cancel(op *Op, cause error) {
	c := op.Conn
	if op.anyPeer {
		c = e.Cancel(op, cause)
	}
	if c != nil && op.Pending() {
		c.Cancel(op, cause)
	}
}

// takeChanged reports whether the connection has asked to be looked at since the last call.
func (c *Conn) takeChanged() bool {
	changed := c.Changed
	c.Changed = false
	return changed
}

// unfinishedWork counts the pending operations and transfers of c, and the engine's own operations.
func (c *Conn) unfinishedWork() int { return c.pending + c.Transfers + c.engine.pending }
