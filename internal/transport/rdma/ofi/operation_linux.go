package ofi

import (
	"cmp"
	"errors"
	"slices"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/sys/libfabric"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/rdma/localbuf"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// A rail is given at least minPiece bytes before the next has its turn, and at most maxPiece in one request.
	minPiece = 64 << 10
	maxPiece = libfabric.MaxMessage

	// Each round has tagsPerRound tags, which is at least one for each of its pieces.
	tagsPerRound = wire.MaxRound/maxPiece + packet.MaxRails

	// A rail takes no more reads and writes while it has so many bytes or requests under way. That bounds how long
	// they take to settle, and a link's share of the endpoint.
	maxInFlight = 2 * maxPiece
	maxPending  = 32

	// Fewer than minLookup bytes are copied faster than their registration is found.
	minLookup = 1 << 10
)

// operation is a transport.MoverOp that has been started.
type operation struct {
	transport.MoverOp
	slot      int
	allPosted bool
	over      bool // It has ended, or the slot is free.
	pending   int  // This many of its requests have not been collected.
	err       error

	cursor        localbuf.Cursor
	turn, onRail  int // These are the index in the session's rails, and the bytes that it has had in this turn.
	registrations localbuf.Registrations

	// For each of the session's rails, mrs has the registration of a round, or of a piece that has found no room.
	mrs        [packet.MaxRails]*mrcache.Ref
	bounceRest bool // A registration of host memory has failed, so the rest is bounced.

	// For each rail on which a write to a GPU is yet to be flushed, written has the offset past its last byte.
	written [packet.MaxRails]uint64
}

func (m *mover) newOp(spec *transport.MoverOp) *operation {
	if len(m.freeSlots) == 0 {
		m.freeSlots = append(m.freeSlots, len(m.ops))
		m.ops = append(m.ops, &operation{slot: len(m.ops)})
	}
	op := m.ops[m.freeSlots[len(m.freeSlots)-1]]
	m.freeSlots, op.MoverOp, op.over = m.freeSlots[:len(m.freeSlots)-1], *spec, false
	return op
}

// end queues an operation that has no requests left for NextCompletion.
func (m *mover) end(op *operation) {
	if op.Opcode == transport.OpRecv {
		m.session.receiving -= op.Len
	}
	m.active[queueOf(op.Opcode)]--
	op.releaseMRs()
	op.over, op.MoverOp = true, transport.MoverOp{}
	m.ended = append(m.ended, op)
}

func (op *operation) releaseMRs() {
	for i, mr := range &op.mrs {
		mr.Release()
		op.mrs[i] = nil
	}
	op.registrations.Abandon()
}

// flushOrEnd acts on an operation all of whose requests so far have completed.
func (m *mover) flushOrEnd(op *operation) {
	switch {
	case op.pending > 0 || !op.allPosted:
	case op.written != [packet.MaxRails]uint64{}:
		op.allPosted, m.flushing = false, append(m.flushing, op)
	default:
		m.end(op)
	}
}

// advance posts as many requests as there is room for.
func (m *mover) advance() {
	m.blockedOn = nil
	for i := range m.waiting {
		m.advanceQueue(&m.waiting[i], (*mover).postRequests)
	}
	m.advanceQueue(&m.flushing, (*mover).postFlushes)
}

// advanceQueue calls post for the operations of a queue in turn, for as long as it reports that it has finished one.
func (m *mover) advanceQueue(queue *[]*operation, post func(*mover, *operation) bool) {
	for m.fault == nil && len(*queue) > 0 && post(m, (*queue)[0]) {
		op := (*queue)[0]
		*queue, op.allPosted = slices.Delete(*queue, 0, 1), true
		m.flushOrEnd(op)
	}
}

func (m *mover) postRequests(op *operation) bool {
	if queueOf(op.Opcode) == accessQueue {
		return m.postAccess(op)
	}
	return m.postRound(op)
}

// post posts one request, and reports whether it was taken.
func (m *mover) post(r *bulkRail, record request, what *libfabric.Request) bool {
	taken, err := r.post(record, what)
	m.setFault(err)
	if !taken {
		m.blockedOn = r
		return false
	}
	r.count(what.Opcode, 1, what.Size)
	record.op.pending++
	return true
}

// pieceSize returns the size of the requests into which n contiguous bytes are cut.
func (s *session) pieceSize(n int) int {
	const page = 4096
	return min(max((n+len(s.rails)*page-1)/(len(s.rails)*page)*page, minPiece), maxPiece)
}

// acquire sees that op has a registration of buf for the session's i-th rail.
func (m *mover) acquire(op *operation, i int, buf mem.Buffer) (err error) {
	if op.mrs[i] == nil {
		access := mrcache.Access{Write: op.Opcode == transport.OpRead || op.Opcode == transport.OpRecv}
		turn, domain := &m.turns[queueOf(op.Opcode)], m.session.rails[i].endpoint.domain
		op.mrs[i], err = op.registrations.Acquire(&m.registrar, turn, domain, buf, access)
	}
	return err
}

func addressOf(buf mem.Buffer) uintptr {
	if buf.OnDevice() {
		return buf.Address()
	}
	return mem.AddressOf(buf.Host())
}

var errNothingToSend = errors.New("there is nothing to send")

// registerRound registers the buffer of an OpRecv or an OpSend with every rail, or with none, since the two sides'
// requests must pair off.
func (m *mover) registerRound(op *operation) (err error) {
	if op.Local.Len() == 0 {
		return errNothingToSend
	}
	for i := 0; i < len(m.session.rails) && err == nil; i++ {
		err = m.acquire(op, i, op.Local)
	}
	if err != nil && !errors.Is(err, localbuf.ErrRegistering) {
		op.releaseMRs()
	}
	return err
}

// postRound posts an OpRecv or an OpSend. Both sides cut a round in the same way, and each piece has a tag of its
// own. An OpSend that has failed sends empty messages, and such an OpRecv posts nothing.
func (m *mover) postRound(op *operation) bool {
	s := &m.session
	if op.cursor.Offset == 0 && op.err == nil {
		err := m.registerRound(op)
		if errors.Is(err, localbuf.ErrRegistering) {
			return false
		}
		op.err = err
		if err != nil && op.Opcode == transport.OpRecv {
			return true
		}
	}
	opcode, tags := libfabric.Recv, s.tags
	if op.Opcode == transport.OpSend {
		opcode, tags = libfabric.Send, m.theirs.Tags
	}
	tags += uint64(op.Epoch%(1<<roundBits)) * tagsPerRound
	for size := s.pieceSize(op.Len); op.cursor.Offset < op.Len; op.cursor.Advance(size) {
		piece := op.cursor.Offset / size
		r, mr := s.rails[piece%len(s.rails)], op.mrs[piece%len(s.rails)]
		what := libfabric.Request{Opcode: opcode, Tag: tags + uint64(piece)}
		if d := r.endpoint.domain; mr == nil {
			what.Local, what.Descriptor = mem.AddressOf(d.bounce), d.bounceMR.Descriptor
		} else {
			what.Local, what.Descriptor = addressOf(op.Local)+uintptr(op.cursor.Offset), libfabric.Descriptor(mr.Descriptor)
			what.Size = min(size, op.Len-op.cursor.Offset)
		}
		if !m.post(r, request{op: op}, &what) {
			return false
		}
	}
	return true
}

// postAccess posts an OpRead or an OpWrite.
func (m *mover) postAccess(op *operation) bool {
	s := &m.session
	for size := s.pieceSize(op.Local.Len()); op.cursor.Offset < op.Local.Len() && op.err == nil; {
		if op.onRail >= minPiece {
			op.turn, op.onRail = (op.turn+1)%len(s.rails), 0
		}
		if r := s.rails[op.turn]; r.accessBytes >= maxInFlight || r.accesses >= maxPending {
			return false
		}
		local, remote := op.cursor.Piece(&op.MoverOp, size)
		n, err := m.postPiece(op, local, remote)
		if n == 0 && (err == nil || errors.Is(err, localbuf.ErrRegistering)) {
			return false
		}
		op.err = err
		if n > 0 && op.Opcode == transport.OpWrite && len(op.Keys) > 0 && op.Keys[0]&onGPU != 0 {
			op.written[op.turn] = remote + uint64(n)
		}
		op.cursor.Advance(n)
		op.onRail += n
	}
	return true
}

// postPiece posts a request for the first n bytes of local. If n is 0 without an error, there was no room.
func (m *mover) postPiece(op *operation, local mem.Buffer, remote uint64) (n int, err error) {
	if local.Len() == 0 {
		return 0, localbuf.ErrShortened
	}
	if local.OnDevice() || local.Len() >= minLookup && !op.bounceRest {
		err := m.acquire(op, op.turn, local)
		if err != nil && (local.OnDevice() || errors.Is(err, localbuf.ErrRegistering)) {
			return 0, err
		}
		op.bounceRest = op.bounceRest || err != nil && !errors.Is(err, mrcache.ErrSmall)
	}
	r, mr := m.session.rails[op.turn], op.mrs[op.turn]
	what := op.accessTo(r, remote)
	if mr == nil {
		what.Size = min(local.Len(), bounceSize)
		if taken, err := m.postBounced(r, op, &what, local.Host()[:what.Size]); !taken {
			return 0, err
		}
		return what.Size, nil
	}
	what.Local, what.Size, what.Descriptor = addressOf(local), local.Len(), libfabric.Descriptor(mr.Descriptor)
	if !m.post(r, request{op: op, mr: mr}, &what) {
		return 0, nil
	}
	op.mrs[op.turn] = nil
	return what.Size, nil
}

// accessTo returns the start of a request for the bytes at an offset in the peer's region.
func (op *operation) accessTo(r *bulkRail, offset uint64) libfabric.Request {
	base, key := keyAt(op.Keys, r.index)
	what := libfabric.Request{Opcode: libfabric.Read, Remote: base + offset, Key: key}
	if op.Opcode == transport.OpWrite {
		what.Opcode = libfabric.Write
	}
	return what
}

var errNoBounce = errors.New("the transfers of other endpoints hold all the device's bounce buffers")

// postBounced posts a read into host, which may be nil, or a write from it, through a bounce buffer. It fails rather
// than wait for the buffers of other links, whose peers may be stopped.
func (m *mover) postBounced(r *bulkRail, op *operation, what *libfabric.Request, host []byte) (taken bool, _ error) {
	d := r.endpoint.domain
	record := request{op: op, bounce: d.takeBounce()}
	if record.bounce == nil && r.accesses == 0 {
		return false, errNoBounce
	}
	if record.bounce == nil {
		m.blockedOn = r
		return false, nil
	}
	defer func() { // The copy may fault.
		if !taken {
			d.returnBounce(record.bounce)
		}
	}()
	if what.Opcode == libfabric.Write {
		mem.Copy(record.bounce, host)
	} else {
		record.into = host
	}
	what.Local, what.Descriptor = mem.AddressOf(record.bounce), d.bounceMR.Descriptor
	return m.post(r, record, what), nil
}

// postFlushes follows the writes to a GPU on each rail with a read. A write may complete while its bytes are still
// on the peer's bus, and a read cannot pass them there.
func (m *mover) postFlushes(op *operation) bool {
	for i, r := range m.session.rails {
		if op.written[i] == 0 {
			continue
		}
		what := op.accessTo(r, op.written[i]-1)
		what.Opcode, what.Size = libfabric.Read, 1
		taken, err := m.postBounced(r, op, &what, nil)
		if !taken && err == nil {
			return false
		}
		op.err = cmp.Or(op.err, err)
		op.written[i] = 0
	}
	return true
}

var errNotSent = errors.New("the peer sent frames: its buffer is a Vector, or its own Stats say why")

// collect takes in the requests that have completed. With ending, it copies nothing to the program's memory.
func (m *mover) collect(ending bool) {
	for _, r := range m.session.rails {
		m.finishAll(r, ending) // A fault in a copy may have left some.
		if r.hasNews.Load() {
			var err error
			r.collected, err = r.collect()
			m.finishAll(r, ending)
			m.setFault(err)
		}
	}
}

func (m *mover) finishAll(r *bulkRail, ending bool) {
	for len(r.collected) > 0 {
		record := &r.collected[0]
		if record.into != nil && record.err == nil && !ending {
			mem.Copy(record.into, record.bounce[:record.size])
			record.into = nil
		}
		r.collected = r.collected[1:]
		m.finish(record)
	}
}

func (m *mover) finish(record *request) {
	r, op := record.rail, record.op
	record.mr.Release()
	r.endpoint.domain.returnBounce(record.bounce)
	r.count(record.opcode, -1, record.size)
	op.pending--
	m.completions, m.movedAt = m.completions+1, 0
	switch {
	case record.err != nil:
		op.err = cmp.Or(op.err, m.fault, record.err)
		m.setFault(record.err)
		if record.opcode == libfabric.Send && r.endpoint.endpoint.NumbersMessages() {
			r.peer.outOfStep.Store(true)
		}
		// A device that serves a read touches nothing that its owner must wait for.
		s := &m.session
		s.cutOff = s.cutOff || record.opcode == libfabric.Write || record.opcode == libfabric.Read && !m.rmaNeedsDevice
	case record.into != nil:
		op.err = cmp.Or(op.err, errStale)
	case record.opcode == libfabric.Recv && record.received != record.size:
		op.err = cmp.Or(op.err, errNotSent)
	case record.opcode == libfabric.Recv || record.opcode == libfabric.Read:
		m.arrived += uint64(record.size)
	}
	m.flushOrEnd(op)
}

// count adds n requests of that size to those that the mover has not collected.
func (r *bulkRail) count(opcode libfabric.Opcode, n, size int) {
	r.pending += n
	if opcode == libfabric.Read || opcode == libfabric.Write {
		r.accesses, r.accessBytes = r.accesses+n, r.accessBytes+n*size
	}
}
