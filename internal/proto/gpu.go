package proto

import (
	"slices"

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

// connGPU is a connection's state on all GPUs.
type connGPU struct {
	pipes []*pipe
	hold  heldWrite
	put   Op // This carries the payload of a Put frame to a GPU.

	exporter
	importer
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

func (c *Conn) onGPU() *connGPU {
	if c.gpu == nil {
		c.gpu = new(connGPU)
	}
	return c.gpu
}

// follow has the connection polled until p's copies are over.
func (c *Conn) follow(p *pipe) {
	if !c.copying && !c.ended && !p.Idle() {
		c.copying = true
		c.announceChange()
	}
}

// usePipe gives op the pipe of its buffer's GPU. If that fails, it sets op's fault and returns nil.
func (c *Conn) usePipe(op *Op) *pipe {
	op.gpu.conn = c
	if op.gpu.pipe != nil || op.gpu.fault != nil {
		return op.gpu.pipe
	}
	op.gpu.fault = op.buf.Allocation().Verify()
	if op.gpu.fault != nil {
		return nil
	}
	g, device := c.onGPU(), op.buf.Allocation().Device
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

// pollPipes acts on the copies that have ended, and reports whether there were any.
func (c *Conn) pollPipes() (moved bool) {
	g, busy := c.gpu, false
	for _, p := range g.pipes {
		moved = p.Poll(c.gotFrames) || moved
		for len(p.waiters) > 0 {
			op := p.waiters[0]
			if done, _ := p.Done(op.gpu.ticket); !done {
				break
			}
			p.waiters, moved = slices.Delete(p.waiters, 0, 1), true
			c.copiesOver(op)
		}
		busy = busy || !p.Idle()
	}
	if c.paused && g.hold.over() {
		c.resume()
		moved = true
	}
	// A Wait may have seen the last copy end, so a blocked step is tried again now.
	c.copying, c.backlog = busy, c.backlog || moved || !busy
	return moved
}

// congested reports whether the link must wait for a GPU.
func (c *Conn) congested() bool {
	return c.paused || slices.ContainsFunc(c.gpu.pipes, (*pipe).Congested)
}

func (c *Conn) copiesOver(op *Op) {
	switch {
	case op.gpu.ipcBytes != 0:
		c.endPull(op)
	case op.Kind == Get:
		c.initiator.finishGet(op)
	default:
		c.finishRecv(op)
	}
}

// awaitCopies is called when op has all its bytes. It reports whether the GPU
// has yet to get them, and if so copiesOver follows. If not, op's fault is final.
func (c *Conn) awaitCopies(op *Op) bool {
	p := op.gpu.pipe
	if p == nil {
		return false
	}
	if p.writing == op {
		c.flushWriter(p)
	}
	if c.ended { // Nothing will poll it any more.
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
		op.gpu.guarded.ClearGuard(c.gpu.guard())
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
		c.closeGPU()
	}
}

// Copying reports whether the connection waits for a GPU, and so cannot sleep.
func (c *Conn) Copying() bool { return c.copying }

// drainPipes returns when every copy is over.
func (g *connGPU) drainPipes() {
	for _, p := range g.pipes {
		p.Wait(p.Ticket())
	}
}

// closeGPU frees what an ended connection has on GPUs. Receives that have their
// whole message succeed.
func (c *Conn) closeGPU() {
	g := c.gpu
	if g == nil {
		return
	}
	c.gpu, c.copying = nil, false
	g.drainPipes()
	for _, p := range g.pipes {
		for len(p.waiters) > 0 {
			op := p.waiters[0]
			p.waiters = p.waiters[1:]
			c.finishRecv(op)
		}
		p.Close()
	}
	g.importer.close()
	g.exporter.close()
}
