package proto

import (
	"slices"
	"time"

	"github.com/weftcomm/weft/internal/bulk/staging"
	"github.com/weftcomm/weft/internal/mem"
)

// This file keeps track of the copies that GPUs make for a connection. A copy is
// begun and then polled for, as a link is. Only an operation that is cut short
// waits for its copies, since they must not outlast it.
//
// staged.go has the bytes that travel in frames. ipc_export.go and ipc_import.go have those that go
// straight from one process's memory to the other's.

// GPUCounts has the fields of weft.GPUStats, which documents them.
type GPUCounts struct {
	Small, Staged, Direct uint64
	NotDirect             string
}

// gpuState moves a connection's bytes to and from GPUs.
type gpuState struct {
	copying bool          // A GPU is making copies for this connection.
	paused  bool          // No frame is taken until a peer's write has reached the GPU.
	res     *gpuResources // It is nil until it is needed.
	conn    *Conn
}

// gpuResources is what a connection holds on all GPUs.
type gpuResources struct {
	pipes []*pipe
	hold  heldWrite
	put   Op // This carries the payload of a Put frame to a GPU.

	exporter exporter
	importer importer
}

// pipe is a connection's state on one GPU.
type pipe struct {
	staging.Pipe
	readers [steps]reader
	writer  staging.Writer
	writing *Op   // The writer holds bytes for this operation's buffer.
	waiters []*Op // These wait for their copies, in ticket order.
}

// opGPU is an operation's GPU state. It is zero until a CUDA buffer needs it.
type opGPU struct {
	conn   *Conn
	pipe   *pipe
	ticket uint64 // This is the pipe's ticket for the last copy into the buffer.
	fault  error

	guarded *mem.Allocation // The guard is set for this source of a put.
	// The unconfirmed bytes at pulledAt in the buffer have been copied from the peer, but no Confirm has
	// come. They may be what the source held after its owner took it back.
	unconfirmed int
	pulledAt    int

	ipcBytes int  // An IPCOffer for this many bytes is open.
	copied   bool // The importer has answered that offer.
	direct   bool // The transfer has been counted as direct.
	staged   bool // The transfer has been counted as staged or small, and the rest goes in frames.
}

func (gs *gpuState) resources() *gpuResources {
	if gs.res == nil {
		gs.res = &gpuResources{exporter: exporter{conn: gs.conn}}
	}
	return gs.res
}

// follow has the connection polled until p's copies are over.
func (gs *gpuState) follow(p *pipe) {
	c := gs.conn
	if !gs.copying && !c.ended && !p.Idle() {
		gs.copying = true
		c.announceChange()
	}
}

// usePipe gives op the pipe of its buffer's GPU. If that fails, it sets op's fault and returns nil.
func (gs *gpuState) usePipe(op *Op) *pipe {
	op.gpu.conn = gs.conn
	if op.gpu.pipe != nil || op.gpu.fault != nil {
		return op.gpu.pipe
	}
	op.gpu.fault = op.buf.Allocation().Verify()
	if op.gpu.fault != nil {
		return nil
	}
	g, device := gs.resources(), op.buf.Allocation().Device
	if i := slices.IndexFunc(g.pipes, func(p *pipe) bool { return p.Device == device }); i >= 0 {
		op.gpu.pipe = g.pipes[i]
		return op.gpu.pipe
	}
	p := new(pipe)
	op.gpu.fault = p.Open(device)
	if op.gpu.fault == nil {
		g.pipes, op.gpu.pipe = append(g.pipes, p), p
	}
	return op.gpu.pipe
}

// poll acts on the copies that have ended, and reports whether there were any.
func (gs *gpuState) poll() (moved bool) {
	c := gs.conn
	g, busy := gs.res, false
	for _, p := range g.pipes {
		moved = p.Poll(c.gotFrames) || moved
		for len(p.waiters) > 0 {
			op := p.waiters[0]
			if done, _ := p.Done(op.gpu.ticket); !done {
				break
			}
			p.waiters, moved = slices.Delete(p.waiters, 0, 1), true
			gs.copiesOver(op)
		}
		busy = busy || !p.Idle()
	}
	if gs.paused && g.hold.over() {
		gs.resume()
		moved = true
	}
	// A Wait may have seen the last copy end, so a blocked step is tried again now.
	gs.copying, c.backlog = busy, c.backlog || moved || !busy
	return moved
}

// congested reports whether the link must wait for a GPU.
func (gs *gpuState) congested() bool {
	return gs.paused || slices.ContainsFunc(gs.res.pipes, (*pipe).Congested)
}

func (gs *gpuState) copiesOver(op *Op) {
	c := gs.conn
	switch {
	case op.gpu.ipcBytes != 0:
		gs.endPull(op)
	case op.Kind == Get:
		c.initiator.finishGet(op)
	default:
		c.finishRecv(op)
	}
}

// awaitCopies is called when op has all its bytes. It reports whether the GPU
// has yet to get them, and if so copiesOver follows. If not, op's fault is final.
func (gs *gpuState) awaitCopies(op *Op) bool {
	p := op.gpu.pipe
	if p == nil {
		return false
	}
	if p.writing == op {
		gs.flushWriter(p)
	}
	if gs.conn.ended { // Nothing will poll it any more.
		p.Wait(op.gpu.ticket)
	}
	done, err := p.Done(op.gpu.ticket)
	if !done {
		p.await(op)
	} else if op.gpu.fault == nil {
		op.gpu.fault = err
	}
	return !done
}

func (p *pipe) await(op *Op) {
	i := len(p.waiters)
	for i > 0 && p.waiters[i-1].gpu.ticket > op.gpu.ticket {
		i--
	}
	p.waiters = slices.Insert(p.waiters, i, op)
}

// leaveGPU returns when no GPU of this process uses op's buffer, the buffer holds nothing
// that the peer has not confirmed, and no later contents of it can reach the peer's region.
func (op *Op) leaveGPU() {
	c, p := op.gpu.conn, op.gpu.pipe
	if op.gpu.guarded != nil {
		op.gpu.guarded.ClearGuard(c.gpu.res.exporter.guard())
	}
	op.eraseUnconfirmed()
	if p != nil {
		p.stopReading(op)
		if p.writing == op {
			p.writer.Discard(&p.Pipe)
			p.writing = nil
		}
		if i := slices.Index(p.waiters, op); i >= 0 {
			p.waiters = slices.Delete(p.waiters, i, i+1)
		}
		if done, _ := p.Done(op.gpu.ticket); !done {
			p.Wait(op.gpu.ticket)
		}
		if c.inPlaceSends.Len() == 0 {
			p.FreeSpent()
		}
	}
	op.gpu = opGPU{}
	if c.ended {
		c.gpu.close()
	}
}

// Copying reports whether the connection waits for a GPU, and so cannot sleep.
func (c *Conn) Copying() bool { return c.gpu.copying }

// sweep frees spent staging chunks and withdraws useless shares. It reports whether any shares are left.
func (gs *gpuState) sweep(now time.Duration) bool {
	g := gs.res
	if g == nil {
		return false
	}
	for _, p := range g.pipes {
		if gs.conn.inPlaceSends.Len() == 0 {
			p.FreeSpent()
		}
	}
	return g.exporter.sweep(now)
}

// drainPipes returns when every copy is over.
func (g *gpuResources) drainPipes() {
	for _, p := range g.pipes {
		p.Wait(p.Ticket())
	}
}

// close frees what an ended connection has on GPUs. Receives that have their
// whole message succeed.
func (gs *gpuState) close() {
	g := gs.res
	if g == nil {
		return
	}
	gs.res, gs.copying = nil, false
	g.drainPipes()
	for _, p := range g.pipes {
		for len(p.waiters) > 0 {
			op := p.waiters[0]
			p.waiters = p.waiters[1:]
			gs.conn.finishRecv(op)
		}
		p.Close()
	}
	g.importer.close()
	g.exporter.close()
}
