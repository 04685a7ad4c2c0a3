package proto

import (
	"encoding/binary"
	"errors"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file moves a GPU's bytes in frames, which the GPU mover stages.

// errParked keeps an RDMA mover off the source of a stream that may be released while the RDMA mover reads it.
var errParked = errors.New("a stream from WrapStream can be released while a network device reads its source; " +
	"use AdoptStream")

// stage counts a transfer whose bytes go in frames, and returns it.
func (gs *gpuState) stage(op *Op, size int) transport.GPUTransfer {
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
	return gs.transferOf(op)
}

// fetch returns some of op's bytes from offset on, and has the GPU bring more, up to limit. If there are
// none yet, or op has failed, it returns nil and the current step must stop.
func (gs *gpuState) fetch(op *Op, offset, limit int) []byte {
	c := gs.conn
	bytes, err := gs.stage(op, limit).Read(int(c.step), offset, limit)
	gs.follow()
	if err != nil {
		c.failSource(op, err)
		return nil
	}
	c.stepBlocked = bytes == nil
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
		err = op.buf.Allocation().Verify() // The GPU mover does this for a GPU's memory.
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

// land copies payload to op's buffer at offset, as far as both reach.
func (c *Conn) land(op *Op, offset int, payload []byte) {
	switch {
	case !op.buf.IsCUDA():
		op.buf.Write(&op.cursor, offset, payload)
	case !op.buf.OnDevice():
		c.gpu.landPinned(op, offset, payload)
	case len(payload) > 0 && offset < op.buf.Len():
		c.gpu.upload(c.gpu.stageIncoming(op), offset, payload[:min(len(payload), op.buf.Len()-offset)])
	}
}

func (gs *gpuState) landPinned(op *Op, offset int, payload []byte) {
	err := op.buf.Allocation().Use(func() error {
		op.buf.Write(&op.cursor, offset, payload)
		return nil
	})
	if err != nil {
		gs.transferOf(op)
		op.gpu.fault = err
	}
}

// stageIncoming is stage for an operation that receives.
func (gs *gpuState) stageIncoming(op *Op) transport.GPUTransfer {
	if op.Kind == landing || op.Kind == Get {
		return gs.stage(op, op.want)
	}
	return gs.stage(op, min(op.Len, op.buf.Len()))
}

// upload gives t the bytes that belong at offset in its buffer.
func (gs *gpuState) upload(t transport.GPUTransfer, offset int, payload []byte) {
	for len(payload) > 0 {
		room := gs.room(t, offset, len(payload))
		mem.Copy(room, payload[:len(room)])
		t.Filled(len(room))
		payload, offset = payload[len(room):], offset+len(room)
	}
}

// room returns where up to most bytes go that belong at offset in t's buffer.
// After a fault they go nowhere, and the operation still takes them all.
func (gs *gpuState) room(t transport.GPUTransfer, offset, most int) []byte {
	room := t.Room(offset, most)
	gs.follow()
	if room == nil {
		return gs.conn.scratch.space(min(most, wire.MaxEager))
	}
	return room
}

// heldWrite is a peer's put or atomic operation that the GPU has yet to finish. No later frame is
// taken meanwhile, so no signal, flush or message can pass it.
type heldWrite struct {
	opGPU
	grant        *grant
	offset, size int    // It changes no bytes of the region but these.
	readID       uint64 // This is the id of an atomic operation that fetches, and otherwise 0.
	begun        bool   // The GPU has been given the atomic operation, which may take effect even if it fails.
	over         bool   // Its copies are over.
}

// pause stops the taking of frames until a peer's write, which has all its bytes, has reached the GPU.
func (gs *gpuState) pause(w heldWrite) {
	*gs.held = w
	gs.held.over = w.transfer.Await(gs.held)
	gs.paused, gs.copying, gs.conn.backlog = true, true, true
	gs.conn.announceChange()
}

// resume ends a pause, and waits for the GPU if it must.
func (gs *gpuState) resume() {
	w, target := *gs.held, &gs.conn.target
	gs.paused, *gs.held = false, heldWrite{}
	w.transfer.Wait()
	old, err := w.transfer.Fetched(), w.err()
	w.transfer.End()
	w.grant.region.written(w.offset, w.size)
	switch {
	case err == nil && w.readID != 0:
		target.answer(wire.Header{Kind: wire.AtomicReply, A: w.readID, B: old})
	case err == nil:
	case w.readID != 0 && w.begun:
		target.revoke(w.grant)
		target.answer(wire.Header{Kind: wire.AccessRefused, A: w.readID, B: wire.RefusedInDoubt})
	case w.readID != 0:
		target.revoke(w.grant)
		target.answer(wire.Header{Kind: wire.AccessRefused, A: w.readID})
	default:
		target.drop(w.grant)
		w.grant.end()
	}
}

func (gs *gpuState) putOnDevice(h wire.Header, g *grant, payload []byte) bool {
	c, size := gs.conn, len(payload)
	buf, ok := g.region.part(h.B, uint64(size))
	if !ok {
		return c.violation(outOfBounds, h)
	}
	if size == 0 {
		return c.keepPolling()
	}
	c.Counts.GPU.Small++
	if (size == 4 || size == 8) && buf.Address()%uintptr(size) == 0 {
		// An upload could be seen in halves, and a word must land in one piece.
		var word [8]byte
		copy(word[:], payload)
		store := mem.Atomic{Op: mem.Swap, Size: uint8(size), Value: binary.LittleEndian.Uint64(word[:])}
		return gs.applyOnDevice(h, g, store, 0)
	}
	t := gs.useMover().Begin(buf)
	gs.upload(t, 0, payload)
	gs.pause(heldWrite{opGPU: opGPU{transfer: t}, grant: g, offset: int(h.B), size: size})
	return false
}
