package proto

import (
	"errors"
	"fmt"
	"net"

	"github.com/weftcomm/weft/internal/mem/mapped"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// Remote is a region of the peer's that this side has attached. The exported
// fields do not change once the Attach has completed, and need no lock.
type Remote struct {
	Conn   *Conn
	Size   int
	Rights wire.Rights

	// View is the region's memory, or nil if Unmapped says why not.
	View     *mapped.View
	Unmapped error

	// Native is what the RDMA mover may do to the region. If that is nothing, NotNative says why.
	Native            wire.Rights
	NotNative         error
	keys              []byte
	deviceOnlyAtomics bool   // This is transport.RemoteAccess.DeviceOnlyAtomics.
	written           bool   // The mover has written to the region since the last WakeUp.
	writtenAt         uint64 // This says where, as B of a WakeUp does.
	wantsWakeUp       bool   // The owner has sent WantWakeUp, and is owed a WakeUp.
	wakeUpQueued      bool   // A WakeUp for writes through View waits in Conn.control.

	handle        uint64
	key           wire.Key
	attaching     *Op  // It is nil once the Attach has completed or been given up.
	attachPending bool // The Attach frame has had no reply yet.
	attached      bool // The peer holds a grant for the handle.
	mapping       bool // It counts in initiator.mappings.
	closed        bool
	revoked       bool
	dropped       bool   // The peer has dropped a write.
	accessed      uint64 // This was flusher.accessed at its last operation.
	pending       int    // This many operations on it have not completed.
}

// ErrRevoked is the error of an access to a region that has closed.
var ErrRevoked = fmt.Errorf("%w: the region has closed", ErrKeyRefused)

var (
	errDropped    = fmt.Errorf("%w, and a write to it was dropped", ErrRevoked)
	errGPUFailed  = fmt.Errorf("%w, because its GPU has failed", ErrRevoked)
	errUnknownKey = fmt.Errorf("%w: the peer has no region with it; the region has closed, or is another node's",
		ErrKeyRefused)

	errNoMapper   = errors.New("the path does not share memory")
	errNoMover    = errors.New("the path is not verbs")
	errRegistered = errors.New("it is memory that its owner registered; one from Allocate can be mapped")
	errUnshared   = errors.New("its owner could not share it")
)

// Attach begins op, on whose success the Remote may be used.
func (c *Conn) Attach(op *Op, key wire.Key) (*Remote, error) {
	if len(c.initiator.remotes) >= wire.MaxHandles {
		return nil, fmt.Errorf("%w: the endpoint has %d regions attached", ErrLimit, len(c.initiator.remotes))
	}
	if !c.begin(op, Attach) {
		return nil, c.beginError(op)
	}
	r := c.initiator.newRemote(op, key)
	op.access = Access{Remote: r}
	if c.rdma != nil && c.sendErr == nil {
		_, _ = c.tasks.ready(transport.OpRead) // This starts the mover's set-up, so that it is ready when the reply comes.
	}
	c.enqueue(op, &c.initiator.queue)
	c.pumpSoon()
	return r, nil
}

// newRemote gives out the next handle, for the Attach op.
func (in *initiator) newRemote(op *Op, key wire.Key) *Remote {
	if in.remotes == nil {
		in.remotes = map[uint64]*Remote{}
	}
	in.lastHandle++
	r := &Remote{Conn: in.conn, handle: in.lastHandle, key: key, attaching: op, pending: 1, NotNative: errNoMover}
	in.remotes[r.handle] = r
	return r
}

func (in *initiator) postAttach(op *Op) bool {
	c := in.conn
	r := op.access.Remote
	if !c.post(wire.Header{Kind: wire.Attach, A: r.handle}, r.key[:]) {
		return false
	}
	// Accesses through a future mapping must not pass those that a fence lets through before the reply comes.
	r.setMapping(c.mapper != nil)
	in.openReads++
	op.leave()
	op.state, r.attachPending = awaitingReply, true
	c.flusher.passFences()
	return true
}

func (in *initiator) onAttached(h wire.Header, payload []byte) bool {
	c := in.conn
	r, g := in.remotes[h.A], wire.ParseGrant(h.B)
	if r == nil || !r.attachPending {
		return c.violation("a grant that was not asked for", h)
	}
	// On a path that shares memory, the payload says why the owner could not.
	unshared := errUnshared
	if g.Result == wire.Unshared && c.rdma == nil && c.mapper != nil && len(payload) > 0 {
		unshared = fmt.Errorf("%w: %s", errUnshared, wire.Printable(string(payload)))
		payload = nil
	}
	if g.Result > wire.Unshared || g.Size > wire.MaxMessage || g.Result == wire.Offered && c.mapper == nil ||
		len(payload) > maxAttachedPayload || len(payload) > 0 && c.rdma == nil {
		return c.violation("a grant that makes no sense", h)
	}
	in.readAnswered()
	r.attachPending, r.attached, r.Size, r.Rights = false, g.Result != wire.UnknownKey, g.Size, g.Rights&wire.AllRights
	r.parseRemoteAccess(payload)
	switch {
	case c.mapper == nil:
		r.Unmapped = errNoMapper
	case g.Result == wire.Offered:
		r.View, r.Unmapped = c.mapper.Map(g.Size, g.Rights&^wire.CanRead != 0)
		if r.View != nil {
			r.View.Moved = &c.Mapped
		}
	case g.Result == wire.Registered:
		r.Unmapped = errRegistered
	default:
		r.Unmapped = unshared
	}
	r.setMapping(r.View != nil)
	switch op := r.attaching; {
	case op == nil:
		r.unmap()
		r.detachIfUnused()
	case !r.attached:
		c.retire(op, errUnknownKey)
	default:
		r.attaching = nil
		c.retire(op, nil)
	}
	return c.keepPolling()
}

func (in *initiator) onRevoke(h wire.Header) bool {
	c := in.conn
	if h.A > in.lastHandle {
		return c.violation("the end of a region that was never attached", h)
	}
	r := in.remotes[h.A]
	if h.B != 0 {
		c.flusher.noteDroppedWrite(h.A, r)
	}
	if r != nil && r.attached {
		r.revoked, r.dropped = true, r.dropped || h.B != 0
		r.unmap()
		c.backlog = c.backlog || r.pending > 0
	}
	return true
}

// Close lets the operations that have begun finish, and refuses others. It
// reports whether r was open.
func (r *Remote) Close() bool {
	if r.closed {
		return false
	}
	r.closed = true
	r.unmap()
	r.detachIfUnused()
	r.Conn.pumpSoon()
	return true
}

// refusal says why no operation can begin on r.
func (r *Remote) refusal() error {
	switch {
	case r.closed:
		return net.ErrClosed
	case r.revoked:
		return ErrRevoked
	}
	return nil
}

func (r *Remote) setMapping(on bool) {
	if r.mapping {
		r.Conn.initiator.mappings--
	}
	r.mapping = on
	if on {
		r.Conn.initiator.mappings++
	}
}

func (in *initiator) unmapAll() {
	for _, r := range in.remotes {
		r.unmap()
	}
}

func (r *Remote) unmap() {
	if r.mapping && r.View != nil {
		r.View.Close()
		r.setMapping(false)
	}
}

// detachIfUnused frees the handle on both sides once nothing can name it.
func (r *Remote) detachIfUnused() {
	if c := r.Conn; r.closed && r.pending == 0 && !r.attachPending {
		delete(c.initiator.remotes, r.handle)
		if r.attached {
			r.attached = false
			c.queueControl(wire.Header{Kind: wire.Detach, A: r.handle})
		}
	}
}
