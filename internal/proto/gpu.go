package proto

import (
	"cmp"
	"time"

	"github.com/weftcomm/weft/internal/container"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file gives a connection's CUDA buffers to its transport.GPUMover, and follows their copies. staged.go
// has the bytes that travel in frames, window.go those that are staged in shared memory, and direct.go those
// that go from one process's memory to the other's.

// GPUCounts has the fields of weft.GPUStats, which documents them.
type GPUCounts struct {
	Small, Staged, Direct uint64
	NotDirect             string
}

// gpuState is a connection's use of its GPU mover.
type gpuState struct {
	copying bool               // A GPU is making copies for this connection.
	paused  bool               // No frame is taken until the held write has reached the GPU.
	mover   transport.GPUMover // It is nil until it is needed.
	held    *heldWrite         // It is nil until it is needed.
	windows *windows           // It is nil until it is needed.

	receives *container.List[Op] // These are in the state copying. It is nil until it is needed.
	conn     *Conn
}

// opGPU is an operation's GPU state. It is zero while transfer is nil.
type opGPU struct {
	transfer transport.GPUTransfer
	fault    error // The processor could not write the buffer, which is pinned memory.

	offered int  // An IPCOffer for this many bytes is open.
	copied  bool // The receiver has answered that offer.
	direct  bool // The transfer has been counted as direct.
	staged  bool // The transfer has been counted as staged or small, and the rest goes in frames.

	toGPU    bool // The receiver has said that its buffer is on a GPU.
	noWindow bool // The window has failed the transfer.
}

// err says why the buffer lacks bytes that have come for it. It is final once the copies are over.
func (g *opGPU) err() error {
	if g.transfer == nil {
		return nil
	}
	return cmp.Or(g.fault, g.transfer.Err())
}

func (gs *gpuState) useMover() transport.GPUMover {
	if gs.mover == nil {
		gs.mover = gs.conn.engine.NewGPUMover((*gpuConn)(gs.conn))
		gs.held, gs.receives = new(heldWrite), new(container.List[Op])
	}
	return gs.mover
}

// transferOf returns op's transfer, which begins at the first call.
func (gs *gpuState) transferOf(op *Op) transport.GPUTransfer {
	if op.gpu.transfer == nil {
		op.gpu.transfer = gs.useMover().Begin(op.buf)
	}
	return op.gpu.transfer
}

// follow has the connection polled until its copies are over. It comes after each call that may begin one.
func (gs *gpuState) follow() {
	c := gs.conn
	if !gs.copying && !c.ended && gs.mover.Busy() {
		gs.copying = true
		c.announceChange()
	}
}

// poll acts on the copies that have ended, and reports whether there were any.
func (gs *gpuState) poll() bool {
	c, mover := gs.conn, gs.mover
	moved := mover.Poll(c.gotFrames)
	if gs.paused && gs.held.over {
		gs.resume()
		moved = true
	}
	gs.copying = mover.Busy()
	// A Wait may have seen the last copy end, so a blocked step is tried again now.
	c.backlog = c.backlog || moved || !gs.copying
	return moved
}

// congested reports whether the link must wait for a GPU.
func (gs *gpuState) congested() bool { return gs.paused || gs.mover.Congested() }

// awaitCopies is called when op has all its bytes. It reports whether the GPU
// has yet to get them, and if so CopiesOver follows.
func (gs *gpuState) awaitCopies(op *Op) bool {
	t := op.gpu.transfer
	if gs.conn.ended { // Nothing will poll it any more.
		t.Wait()
	}
	over := t.Await(op)
	gs.follow()
	return !over
}

// leave ends op's transfer, which it must have.
func (gs *gpuState) leave(op *Op) {
	op.gpu.transfer.End()
	op.gpu = opGPU{}
	if gs.windows != nil {
		gs.windows.out.leave(op)
	}
	if gs.conn.ended {
		gs.close()
	}
}

// Copying reports whether the connection waits for a GPU, and so cannot sleep.
func (c *Conn) Copying() bool { return c.gpu.copying }

func (gs *gpuState) sweep(now time.Duration) bool {
	again := gs.windows != nil && gs.windows.out.sweep(now)
	return gs.mover != nil && gs.mover.Sweep(now) || again
}

// close frees what an ended connection has on GPUs. Receives that have their whole message succeed.
func (gs *gpuState) close() {
	mover := gs.mover
	if mover != nil {
		gs.mover, gs.windows, gs.copying = nil, nil, false
		mover.Close()
	}
}

// gpuConn is a Conn as its GPU mover's transport.GPUConn.
type gpuConn Conn

func (g *gpuConn) Mapper() transport.Mapper { return g.mapper }
func (g *gpuConn) MaxPayload() int          { return g.Caps.MaxEager }

func (g *gpuConn) Post(h wire.Header, payload []byte) bool { return (*Conn)(g).post(h, payload) }

func (g *gpuConn) QueueControl(h wire.Header) {
	c := (*Conn)(g)
	c.queueControl(h)
	c.announceChange()
}

func (g *gpuConn) ControlQueued() bool        { return g.control.Len() > 0 }
func (g *gpuConn) RequestFlush() uint64       { return g.flusher.request() }
func (g *gpuConn) Flushed(serial uint64) bool { return g.flusher.acknowledged(serial) }
func (g *gpuConn) ReadsInPlace() bool         { return g.inPlaceSends.Len() > 0 }
func (g *gpuConn) Reclaim()                   { (*Conn)(g).reclaim() }

func (g *gpuConn) CopiesOver(owner any) {
	c := (*Conn)(g)
	op, isOp := owner.(*Op)
	switch {
	case !isOp:
		c.gpu.held.over = true
	case op.gpu.offered != 0:
		c.gpu.endPull(op)
	case op.Kind == Get:
		c.initiator.finishGet(op)
	default:
		c.finishRecv(op)
	}
}
