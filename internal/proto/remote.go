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

	// Native is what the Card may do to it. If that is nothing, NotNative says why.
	Native           wire.Rights
	NotNative        error
	keys             []byte
	alone            bool // as in a transport.Window
	written, watched bool // by the Card since the last Nudge; by the owner

	handle    uint64
	key       wire.Key
	attaching *Op  // nil if it has been given up
	asked     bool // the Attach frame has no answer yet
	attached  bool // at the peer
	mapping   bool // it counts in Conn.mappings
	closed    bool
	revoked   bool
	dropped   bool   // the peer has dropped a write
	accessed  uint64 // Conn.accessed, at its last operation
	pending   int    // operations
}

// ErrRevoked is the error of an access to a region that has closed.
var ErrRevoked = fmt.Errorf("%w: the region has closed", ErrKeyRefused)

var (
	errDropped    = fmt.Errorf("%w, and a write to it was dropped", ErrRevoked)
	errUnknownKey = fmt.Errorf("%w: the peer has no region with it; the region has closed, or is another node's", ErrKeyRefused)

	errNoMapper   = errors.New("the path does not share memory")
	errNoCard     = errors.New("the path is not verbs")
	errRegistered = errors.New("it is memory that its owner registered; one from Allocate can be mapped")
	errUnshared   = errors.New("its owner could not share it")
)

// Attach begins op, on whose success the Remote may be used.
func (c *Conn) Attach(op *Op, key wire.Key) (*Remote, error) {
	if len(c.remotes) >= wire.MaxHandles {
		return nil, fmt.Errorf("%w: the endpoint has %d regions attached", ErrLimit, len(c.remotes))
	}
	if !c.engine.begin(op, Attach, c) {
		return nil, c.engine.refusal(op)
	}
	if c.remotes == nil {
		c.remotes = map[uint64]*Remote{}
	}
	c.lastHandle++
	r := &Remote{Conn: c, handle: c.lastHandle, key: key, attaching: op, pending: 1, NotNative: errNoCard}
	c.remotes[r.handle] = r
	op.access = Access{Remote: r}
	if c.card != nil && c.sendErr == nil {
		_, _ = c.cardReady(transport.OpRead) // so that it is by the time of the answer
	}
	c.enqueue(op, &c.accesses)
	c.pumpSoon()
	return r, nil
}

func (c *Conn) postAttach(op *Op) bool {
	r := op.access.Remote
	if !c.post(wire.Header{Kind: wire.Attach, A: r.handle}, r.key[:]) {
		return false
	}
	// What is mapped later must not pass what a fence lets by meanwhile.
	r.setMapping(c.mapper != nil)
	c.asked++
	op.leave()
	op.state, r.asked = asking, true
	c.passFences()
	return true
}

func (c *Conn) onAttached(h wire.Header, window []byte) bool {
	r, g := c.remotes[h.A], wire.ParseGrant(h.B)
	if r == nil || !r.asked {
		return c.violation("a grant that was not asked for", h)
	}
	// On a path that shares memory, the payload says why the owner could not.
	unshared := errUnshared
	if g.Result == wire.Unshared && c.card == nil && c.mapper != nil && len(window) > 0 {
		unshared = fmt.Errorf("%w: %s", errUnshared, wire.Printable(string(window)))
		window = nil
	}
	if g.Result > wire.Unshared || g.Size > wire.MaxMessage || g.Result == wire.Offered && c.mapper == nil ||
		len(window) > maxWindow || len(window) > 0 && c.card == nil {
		return c.violation("a grant that makes no sense", h)
	}
	c.answered()
	r.asked, r.attached, r.Size, r.Rights = false, g.Result != wire.UnknownKey, g.Size, g.Rights&wire.AllRights
	r.takeWindow(window)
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
	return c.engine.goOn()
}

func (c *Conn) onRevoke(h wire.Header) bool {
	if h.A > c.lastHandle {
		return c.violation("the end of a region that was never attached", h)
	}
	r := c.remotes[h.A]
	if h.B != 0 {
		last := c.accessed
		if r != nil {
			last = r.accessed
		} else if closed := c.flushedRemote(h.A); closed != nil {
			closed.dropped = true
		}
		c.noteDropped(errDropped, h.A)
		c.dropped.last = max(c.dropped.last, last)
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
		r.Conn.mappings--
	}
	r.mapping = on
	if on {
		r.Conn.mappings++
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
	if c := r.Conn; r.closed && r.pending == 0 && !r.asked {
		delete(c.remotes, r.handle)
		if r.attached {
			r.attached = false
			c.reply(wire.Header{Kind: wire.Detach, A: r.handle})
		}
	}
}

// Nudge tells the peer of a write through a View that it sleeps on.
func (c *Conn) Nudge() {
	c.nudge()
	c.pumpSoon()
}

func (c *Conn) nudge() {
	if !c.nudging {
		c.nudging = true
		c.reply(wire.Header{Kind: wire.WakeUp})
	}
}
