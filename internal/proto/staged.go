package proto

import (
	"errors"

	"github.com/weftcomm/weft/internal/bulk/staging"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/wire"
)

// This file moves a GPU's bytes in frames, by way of pinned memory.

// maxSpent bounds the staging chunks that a link may still be reading in place.
const maxSpent = 4

// errParked keeps an RDMA mover off the source of a stream that may be released while the RDMA mover reads it.
var errParked = errors.New("a stream from WrapStream can be released while a network device reads its source; " +
	"use AdoptStream")

// reader stages the source of the first operation of one step.
type reader struct {
	staging.Reader
	op *Op
}

// stage counts a transfer whose bytes go in frames, and returns its pipe as usePipe does.
func (gs *gpuState) stage(op *Op, size int) *pipe {
	c := gs.conn
	switch {
	case op.gpu.staged:
	case size <= wire.MaxEager:
		c.Counts.GPU.Small++
	default:
		c.Counts.GPU.Staged++
		if c.mapper == nil {
			c.Counts.GPU.NotDirect = c.tasks.notShared().Error()
		}
	}
	op.gpu.staged = true
	return gs.usePipe(op)
}

// fetch returns some of op's bytes from offset on, and has the GPU bring more, up to limit. If there are
// none yet, or op has failed, it returns nil and the current step must stop.
func (gs *gpuState) fetch(op *Op, offset, limit int) (bytes []byte) {
	c := gs.conn
	p := gs.stage(op, limit)
	if p != nil {
		r := &p.readers[c.step]
		if r.op != op {
			r.Reset(&p.Pipe)
			r.op = op
		}
		bytes, op.gpu.fault = r.Read(&p.Pipe, op.buf, offset, limit)
		gs.follow(p)
		if p.Spent() >= maxSpent {
			c.reclaim()
		}
		if c.inPlaceSends.Len() == 0 {
			p.FreeSpent()
		}
	}
	if op.gpu.fault != nil {
		c.failSource(op, op.gpu.fault)
	} else {
		c.stepBlocked = bytes == nil
	}
	return bytes
}

// unusable fails an outgoing op whose memory may no longer be read, and says so.
// It is asked just before bytes are sent or confirmed.
func (c *Conn) unusable(op *Op) bool {
	if !op.buf.IsCUDA() {
		return false
	}
	err := op.buf.Allocation().Err()
	if op.moved == 0 && !op.buf.OnDevice() {
		err = op.buf.Allocation().Verify() // usePipe does this for a GPU's memory.
	}
	if err != nil {
		c.failSource(op, err)
	}
	return err != nil
}

func (c *Conn) failSource(op *Op, err error) {
	c.backlog = true
	if op.Kind == serve {
		c.target.revoke(c.target.grants[op.call])
	} else {
		c.giveUp(op, err)
	}
}

func (p *pipe) stopReading(op *Op) {
	for i := range p.readers {
		if r := &p.readers[i]; r.op == op {
			r.Reset(&p.Pipe)
			r.op = nil
		}
	}
}

// land copies payload to op's buffer at offset, as far as both reach.
func (c *Conn) land(op *Op, offset int, payload []byte) {
	if !op.buf.IsCUDA() {
		op.buf.Write(&op.cursor, offset, payload)
		return
	}
	if !op.buf.OnDevice() {
		c.gpu.landPinned(op, offset, payload)
		return
	}
	for payload = payload[:min(len(payload), op.buf.Len()-offset)]; len(payload) > 0; {
		room := c.gpu.room(op, offset, len(payload))
		mem.Copy(room, payload[:len(room)])
		op.filled(len(room))
		payload, offset = payload[len(room):], offset+len(room)
	}
}

func (gs *gpuState) landPinned(op *Op, offset int, payload []byte) {
	err := op.buf.Allocation().Use(func() error {
		op.buf.Write(&op.cursor, offset, payload)
		return nil
	})
	if err != nil {
		gs.resources()
		op.gpu.conn, op.gpu.fault = gs.conn, err
	}
}

// room returns where up to most bytes go that belong at offset in op's buffer.
// After a fault they go nowhere, and op still takes them all.
func (gs *gpuState) room(op *Op, offset, most int) []byte {
	size := op.want
	if op.Kind != landing && op.Kind != Get {
		size = min(op.Len, op.buf.Len())
	}
	p := gs.stage(op, size)
	if op.gpu.fault == nil && (p.writing != op || !p.writer.Continues(offset)) {
		gs.flushWriter(p)
		if op.gpu.fault == nil {
			op.gpu.fault = p.writer.Begin(&p.Pipe, op.buf, offset)
			p.writing = op
		}
	}
	if op.gpu.fault != nil {
		return gs.conn.scratch.space(min(most, wire.MaxEager))
	}
	return p.writer.Room(most)
}

// filled notes that n bytes have been written to the slice that room returned.
func (op *Op) filled(n int) {
	if op.gpu.fault == nil {
		op.gpu.pipe.writer.Filled(n)
	}
}

func (gs *gpuState) flushWriter(p *pipe) {
	op := p.writing
	if op == nil {
		return
	}
	if err := p.writer.Flush(&p.Pipe, &op.cursor); op.gpu.fault == nil {
		op.gpu.fault = err
	}
	op.gpu.ticket, p.writing = p.Ticket(), nil
	gs.follow(p)
}

// heldWrite is a peer's write that the GPU has yet to finish. No later frame is
// taken meanwhile, so no signal, flush or message can pass it.
type heldWrite struct {
	opGPU
	grant *grant
}

func (w *heldWrite) over() bool {
	if w.pipe == nil {
		return true
	}
	done, _ := w.pipe.Done(w.ticket)
	return done
}

// pause stops the taking of frames until op, a peer's write that has all its bytes, has reached the GPU.
func (gs *gpuState) pause(op *Op, g *grant) {
	if p := op.gpu.pipe; p != nil && p.writing == op {
		gs.flushWriter(p)
	}
	gs.res.hold, op.gpu = heldWrite{op.gpu, g}, opGPU{}
	gs.paused, gs.copying, gs.conn.backlog = true, true, true
}

// resume ends a pause, and waits for the GPU if it must.
func (gs *gpuState) resume() {
	w := gs.res.hold
	gs.paused, gs.res.hold = false, heldWrite{}
	if w.fault == nil && w.pipe != nil {
		w.pipe.Wait(w.ticket)
		_, w.fault = w.pipe.Done(w.ticket)
	}
	if w.fault != nil {
		gs.conn.target.drop(w.grant)
		w.grant.end()
	}
}

func (gs *gpuState) putOnDevice(h wire.Header, g *grant, payload []byte) bool {
	c := gs.conn
	buf, ok := g.region.part(h.B, uint64(len(payload)))
	if !ok {
		return c.violation(outOfBounds, h)
	}
	if op := &gs.resources().put; len(payload) > 0 {
		op.Kind, op.buf, op.want = landing, buf, len(payload)
		c.land(op, 0, payload)
		gs.pause(op, g)
		op.buf = mem.Buffer{}
	}
	return c.keepPolling() && !gs.paused
}
