package faults

import (
	"bytes"
	"context"
	"errors"
	"net"
	"sync"
	"time"
	"weak"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/connect/handshake"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/shm"
	"github.com/weftcomm/weft/internal/transport/tcp"
	"github.com/weftcomm/weft/internal/wire"
)

// offender is a peer with the real handshake and a real link, and no protocol
// above them. It reads only when told to. The survivor gives it things to aim at:
// regions, a posted receive, a large send and a read of the stream.
type offender struct {
	s    *survivor
	link transport.Link
	next uint32 // The sequence number of its next frame.

	ep                 *weft.Endpoint // The survivor's endpoint to the offender.
	regions            []*weft.Region
	writable, readOnly guarded
	received, streamed guarded
	receive, send      weft.Request
	watch              weft.Request // a receive that nothing matches
	read               chan struct{}
}

// What an offender has attached, by handle, and may send to.
const (
	writableHandle = 1 + iota
	readOnlyHandle
	allocatedHandle

	targetSize = 256 << 10
	targetTag  = 1
)

type frame struct {
	kind    wire.Kind
	a, b    uint64
	payload []byte
}

func (s *survivor) offend(on path) *offender {
	s.Helper()
	o := &offender{s: s, link: s.rawLink(on), ep: s.accept(), read: make(chan struct{})}
	s.endpoints = append(s.endpoints, weak.Make(o.ep))
	copy(o.readOnly.lend(targetSize), noise())
	add := func(r *weft.Region, err error) {
		s.ok(err)
		o.regions = append(o.regions, r)
		o.post(frame{kind: wire.Attach, a: uint64(len(o.regions)), payload: r.Key()})
	}
	add(s.Register(weft.Bytes(o.writable.lend(targetSize)), allRights))
	add(s.Register(weft.Bytes(o.readOnly.lent), weft.CanRead))
	add(s.Allocate(targetSize, allRights))
	s.ok(errors.Join(
		o.ep.StartRecv(&o.watch, weft.Match{Tag: tagUnused}, weft.Buffer{}),
		o.ep.StartRecv(&o.receive, weft.Match{Tag: targetTag}, weft.Bytes(o.received.lend(targetSize))),
		o.ep.StartSend(&o.send, targetTag, weft.Bytes(noise()[:targetSize]))))
	o.streamed.lend(1000)
	go func() {
		defer close(o.read)
		_, _ = o.ep.Conn().Read(o.streamed.lent) // any outcome will do, if there is one
	}()
	return o
}

// offenderCredentials are made once, since to stretch the secret is slow on purpose.
var offenderCredentials = sync.OnceValues(func() (*auth.Credentials, error) { return auth.New(secret, nil) })

// rawLink dials the survivor from the path's host.
func (s *survivor) rawLink(on path) transport.Link {
	s.Helper()
	var conn net.Conn
	var err error
	on.host.Do(func() { conn, err = net.Dial("tcp", on.reach(s.listener)) })
	s.ok(err)
	defer conn.Close()
	s.ok(conn.SetDeadline(time.Now().Add(testproc.Patience)))
	credentials, err := offenderCredentials()
	s.ok(err)
	providers := map[string]transport.Provider{"shm": shm.Provider(), "tcp": tcp.Provider()}
	side := handshake.Side{
		Choices:     []handshake.Choice{{Provider: providers[on.transport]}},
		Window:      wire.Credits{Messages: 1 << 10, Bytes: 1 << 20},
		PeerTimeout: s.peerTimeout,
		Credentials: credentials,
		Cleartext:   !on.encrypted,
	}
	result, err := side.Dial(context.Background(), conn.(*net.TCPConn), on.survivor)
	s.ok(err)
	return result.Link
}

// persist calls try until it succeeds, and reports false if the endpoint ends first.
func (o *offender) persist(try func() bool) bool {
	for start := time.Now(); !try(); shortSleep(100 * time.Microsecond) {
		if o.watch.Done() {
			return false
		}
		if time.Since(start) > testproc.Patience {
			panic("the node has neither read on nor ended the endpoint")
		}
	}
	return true
}

// queue gives the link a frame, which it may hold back. Like post, it reports
// whether the node still listens.
func (o *offender) queue(f frame) bool {
	h := wire.Header{Kind: f.kind, A: f.a, B: f.b}
	posted := o.link.Post(h, f.payload)
	if posted == transport.NoRoom && !o.persist(func() bool {
		o.link.Push()
		posted = o.link.Post(h, f.payload)
		return posted != transport.NoRoom
	}) {
		return false
	}
	o.next++
	if posted == transport.InPlace {
		o.link.Reclaim()
	}
	return true
}

// post sends frames at once.
func (o *offender) post(frames ...frame) bool {
	for _, f := range frames {
		if !o.queue(f) {
			return false
		}
	}
	return o.persist(func() bool { return o.link.Push().Drained })
}

// listener is a Sink that looks for one kind of frame, and drops the rest.
type listener struct {
	kind  wire.Kind
	heard bool
}

func (l *listener) Frame(h wire.Header, _ []byte) bool {
	l.heard = h.Kind == l.kind
	return !l.heard
}

func (*listener) Room(_, _ uint64, _ int) [][]byte { return nil }

func (*listener) Filled(uint64, int) bool { return true }

// readUntil reads up to a frame of this kind, and reports false if the endpoint ends first.
func (o *offender) readUntil(kind wire.Kind) bool {
	l := listener{kind: kind}
	return o.persist(func() bool {
		for found := true; found && !l.heard; {
			found, _ = o.link.Poll(&l) // persist sees the end
		}
		return l.heard
	})
}

// served requires that the endpoint is alive, and has taken every frame so far.
func (o *offender) served() {
	o.s.Helper()
	if !o.post(frame{kind: wire.Flush, a: uint64(o.next)}) || !o.readUntil(wire.FlushAck) {
		o.s.Fatalf("an endpoint that broke no rule has ended: %v", o.awaitEnd())
	}
}

// hangUp closes the link, as the death of a process would.
func (o *offender) hangUp() {
	if o.link != nil {
		o.link.Close()
		o.link = nil
	}
}

// awaitEnd waits for the endpoint's end, and returns why it came. It requires that
// every operation ends, and that nothing was written which was not granted.
func (o *offender) awaitEnd() error {
	s := o.s
	s.Helper()
	ctx, cancel := patient()
	defer cancel()
	_, why := o.watch.Wait(ctx)
	_ = weft.WaitAll(ctx, &o.receive, &o.send)
	if ctx.Err() != nil {
		s.stuck("the endpoint %v has not ended, or its operations have not", o.ep)
	}
	s.await("the stream's read ends", o.read)
	o.hangUp()
	o.ep.Abort()
	for _, r := range o.regions {
		s.ok(r.Close())
	}
	for _, g := range []*guarded{&o.writable, &o.readOnly, &o.received, &o.streamed} {
		g.check()
	}
	if !bytes.HasPrefix(noise(), o.readOnly.lent) {
		s.Fatal("a region was written that may only be read")
	}
	return why
}

// lost requires that the endpoint is lost for this reason, and that the bystanders go on.
func (o *offender) lost(reason string) {
	o.s.Helper()
	o.s.is(o.awaitEnd(), weft.ErrPeerLost, reason)
	o.s.advance()
}

// hungUp is the reason for the loss of a peer that broke no rule.
const hungUp = "its process ended"
