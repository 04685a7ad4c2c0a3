package rig

import (
	"bytes"
	"encoding/binary"

	"github.com/weftcomm/weft"
)

// AnyTag matches every message.
var AnyTag = weft.Match{Ignore: weft.AllBits}

// Payload returns bytes that differ for each id and at each place.
// It writes only memory of its own, and the race detector would make it the slowest part of most tests.
//
//go:norace
func Payload(id, size int) []byte {
	p := make([]byte, size+8)
	for i := 0; i < size; i += 8 {
		binary.LittleEndian.PutUint64(p[i:], (uint64(id)+1)*0x9e3779b97f4a7c15+uint64(i)*0xbf58476d1ce4e5b9>>3)
	}
	return p[:size:size]
}

// Send sends Payload(id, size).
func (r *Rig) Send(ep *weft.Endpoint, tag weft.Tag, id, size int) {
	r.Helper()
	r.OK(ep.Send(r.Ctx, tag, weft.Bytes(Payload(id, size))))
}

// StartSend starts a send of Payload(id, size).
func (r *Rig) StartSend(ep *weft.Endpoint, tag weft.Tag, id, size int) *weft.Request {
	r.Helper()
	req := new(weft.Request)
	r.OK(ep.StartSend(req, tag, weft.Bytes(Payload(id, size))))
	return req
}

// Receive is a receive that has been started.
type Receive struct {
	weft.Request
	Buf []byte
}

// Receiver is an endpoint, or a node that receives from any peer.
type Receiver interface {
	StartRecv(*weft.Request, weft.Match, weft.Buffer) error
}

// StartRecv starts a receive into a new buffer of that size.
func (r *Rig) StartRecv(from Receiver, m weft.Match, size int) *Receive {
	r.Helper()
	rx := &Receive{Buf: make([]byte, size)}
	r.OK(from.StartRecv(&rx.Request, m, weft.Bytes(rx.Buf)))
	return rx
}

// Got requires that a receive gets exactly this message.
func (r *Rig) Got(rx *Receive, id, size int) weft.Status {
	r.Helper()
	st, err := rx.Wait(r.Ctx)
	r.OK(err)
	r.Holds(st, rx.Buf, id, size)
	return st
}

// Recv requires that the next message with this tag is Payload(id, size).
func (r *Rig) Recv(ep *weft.Endpoint, tag weft.Tag, id, size int) {
	r.Helper()
	buf := make([]byte, size)
	st, err := ep.Recv(r.Ctx, tag, weft.Bytes(buf))
	r.OK(err)
	r.Holds(st, buf, id, size)
	if st.Tag != tag || st.Peer != ep {
		r.Fatalf("status %+v, want tag %d and peer %v", st, tag, ep)
	}
}

// Holds requires that a receive's status and buffer are those of Payload(id, size).
func (r *Rig) Holds(st weft.Status, buf []byte, id, size int) {
	r.Helper()
	if st.Len != size || !bytes.Equal(buf[:size], Payload(id, size)) {
		r.Fatalf("got a message of %d bytes that is not message %d of %d bytes", st.Len, id, size)
	}
}

// Wait requires that all the requests succeed.
func (r *Rig) Wait(requests ...*weft.Request) {
	r.Helper()
	r.OK(weft.WaitAll(r.Ctx, requests...))
}

// Fails requires that a request fails, with an error that Is accepts.
func (r *Rig) Fails(req *weft.Request, target error, words ...string) {
	r.Helper()
	_, err := req.Wait(r.Ctx)
	r.Is(err, target, words...)
}

// StillPending requires that a request does not complete within a Moment.
func (r *Rig) StillPending(req *weft.Request) {
	r.Helper()
	if _, err := req.Wait(r.Soon()); req.Done() {
		r.Fatalf("the request completed early, with %v", err)
	}
}

// Talks requires that a large message gets from a to b, and a small one back.
func (r *Rig) Talks(a, b *weft.Endpoint) {
	r.Helper()
	tx := r.StartSend(a, 1, 1, Large)
	r.Recv(b, 1, 1, Large)
	r.Wait(tx)
	r.Send(b, 2, 2, 8)
	r.Recv(a, 2, 2, 8)
}

// Pass sends out from a to in at b, and returns the receive's status when both sides have completed.
func (r *Rig) Pass(a, b *weft.Endpoint, out, in weft.Buffer) weft.Status {
	r.Helper()
	var send weft.Request
	r.OK(a.StartSend(&send, 1, out))
	st, err := b.Recv(r.Ctx, 1, in)
	r.OK(err)
	r.Wait(&send)
	return st
}

// Poison is the byte with which tests fill memory that must not be sent, or must not be changed.
const Poison = 0xee
