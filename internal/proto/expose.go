package proto

import (
	"errors"
	"fmt"
	"slices"

	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// This file opens a region to the peer's RDMA mover, and tells the peer how to reach it.

const (
	// maxAttachedPayload bounds the payload of Attached.
	maxAttachedPayload = 1 << 10

	// deviceOnlyBit shares a byte with the rights in the payload of Attached.
	deviceOnlyBit = 0x80
)

// expose registers g's region for the peer's RDMA mover, and then sends the reply to its Attach. A large
// region takes long, so that happens outside the connection's lock.
func (t *target) expose(g *grant, reply wire.Header) {
	c := t.conn
	r := g.region
	t.answers++
	rights := r.Rights
	if r.CUDA.OnDevice() {
		rights &^= wire.CanAtomic
	}
	switch {
	case r.Extent == nil:
		t.exposed(g, reply, transport.RemoteAccess{}, errors.New("it is empty"))
		return
	case r.CUDA.OnDevice() && c.engine.StageAll:
		t.exposed(g, reply, transport.RemoteAccess{}, errStageAll)
		return
	case rights == 0:
		t.exposed(g, reply, transport.RemoteAccess{}, errors.New("a card's atomic operations are not atomic with a GPU's"))
		return
	}
	var access transport.RemoteAccess
	var err error
	register := c.rdma.Expose(r.Extent, rights)
	work := func() {
		r.exposing.Lock()
		defer r.exposing.Unlock()
		access, err = register()
	}
	c.guard.Offload(work, func() {
		t.exposed(g, reply, access, err)
		c.pumpSoon()
		c.announceChange() // A poller that found the lock taken has gone to sleep without arming the link.
	})
}

// exposed sends the reply to an Attach, which target.answers counts already. Its payload is a byte of rights
// and the keys, or a zero byte and the reason why there are none.
func (t *target) exposed(g *grant, reply wire.Header, access transport.RemoteAccess, err error) {
	switch {
	case t.grants[g.handle] != g: // The connection has ended, or the peer has not waited for the reply.
		t.answers--
		return
	case g.region == nil: // The peer took no notice of the Revoke frame, since that came before this reply.
		t.forgetGrant(g)
		reply.B = wire.Grant{Result: wire.UnknownKey}.Word()
	case access.Rights == 0:
		g.attachedPayload = fmt.Appendf([]byte{0}, "%.*s", maxAttachedPayload/4-1, err)
	default:
		g.attachedPayload = append([]byte{byte(access.Rights)}, access.Keys...)
		if access.DeviceOnlyAtomics {
			g.attachedPayload[0] |= deviceOnlyBit
		}
		if access.Rights&^wire.CanRead != 0 {
			g.noteWriter()
		}
	}
	t.conn.queueControl(reply)
}

// parseRemoteAccess reads the payload that exposed has made.
func (r *Remote) parseRemoteAccess(payload []byte) {
	if len(payload) == 0 {
		return
	}
	r.Native = wire.Rights(payload[0]) & r.Rights
	if r.Native == 0 {
		r.NotNative = errors.New("at the region's owner, " + wire.Printable(string(payload[1:])))
	} else {
		r.NotNative, r.keys, r.deviceOnlyAtomics = nil, slices.Clone(payload[1:]), payload[0]&deviceOnlyBit != 0
	}
}
