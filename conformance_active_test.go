package weft_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftcomm/weft"
)

// served is a rig whose second node has the handlers.
func served(t *testing.T, test func(x *access)) {
	t.Helper()
	onEveryPath(t, func(r *rig) { test(newAccess(r, true)) })
}

// mirror replies with the header and then the payload.
func mirror(ctx context.Context, m weft.Message) {
	buf := append(slices.Clone(m.Header()), make([]byte, m.Len())...)
	if m.Fetch(ctx, weft.Bytes(buf[len(m.Header()):])) == nil {
		_ = m.Reply(ctx, weft.Bytes(buf)) // the caller sees a failure
	}
}

func (r *rig) mirrors(ep *weft.Endpoint, handler, id, size int) {
	r.Helper()
	header, reply := payload(-id, id%40), make([]byte, size+50)
	n, err := ep.Call(r.ctx, handler, header, weft.Bytes(payload(id, size)), weft.Bytes(reply))
	r.ok(err)
	r.same("the reply", reply[:n], append(header, payload(id, size)...))
}

func TestHandlerGetsEachMessageInOrder(t *testing.T) {
	served(t, func(x *access) {
		type arrival struct {
			header, payload []byte
			err             error
		}
		sizes := append(edgeSizes(), large, 0, eager-4096, eager-4095)
		arrivals := make(chan arrival, 2*len(sizes))
		x.ok(x.owner.Handle(1023, func(ctx context.Context, m weft.Message) {
			a := arrival{header: slices.Clone(m.Header()), payload: make([]byte, m.Len())}
			a.err = m.Fetch(ctx, weft.Vector(a.payload[:m.Len()/2], a.payload[m.Len()/2:]))
			whole := len(m.Header())+m.Len() <= eager
			if whole && !bytes.Equal(m.Payload(), a.payload) || (m.Err() == nil) != whole || m.Peer != x.b || m.IsCall() {
				a.err = fmt.Errorf("a message of %d bytes is described wrongly", m.Len())
			}
			arrivals <- a
		}))
		for _, headerSize := range []int{0, 4096} {
			var requests []*weft.Request
			for id, size := range sizes {
				requests = append(requests, new(weft.Request))
				x.ok(x.a.StartSendActive(requests[id], 1023, payload(-id, headerSize), weft.Bytes(payload(id, size))))
			}
			for id, size := range sizes {
				a := <-arrivals
				x.ok(a.err)
				x.same("a header", a.header, payload(-id, headerSize))
				x.same("a payload", a.payload, payload(id, size))
			}
			x.wait(requests...)
		}
		if n := x.a.Stats().Active; n != uint64(2*len(sizes)) {
			x.Fatalf("%d active messages were counted", n)
		}
	})
}

func TestCallsMeetTheirOwnReplies(t *testing.T) {
	served(t, func(x *access) {
		x.ok(x.owner.Handle(0, mirror))
		for id, size := range append(edgeSizes(), large) {
			x.mirrors(x.a, 0, id, size)
		}
		n, err := x.a.Call(x.ctx, 0, nil, weft.Bytes(make([]byte, 100)), weft.Bytes(make([]byte, 10)))
		x.is(err, weft.ErrTruncated, "100", "10")
		if n != 100 {
			x.Fatalf("a truncated reply has the length %d", n)
		}

		// These are answered after the handler has returned, last first, and twice.
		const calls = 20
		held := make(chan weft.Message, calls)
		ids := make(chan int, calls)
		x.ok(x.owner.Handle(1, func(_ context.Context, m weft.Message) { ids <- int(m.Header()[0]); held <- m }))
		var wg sync.WaitGroup
		for id := range calls {
			wg.Go(func() {
				reply := make([]byte, id*10_000)
				if _, err := x.a.Call(x.ctx, 1, []byte{byte(id)}, weft.Buffer{}, weft.Bytes(reply)); err != nil || !bytes.Equal(reply, payload(id, len(reply))) {
					x.Errorf("call %d got another reply, or %v", id, err)
				}
			})
		}
		var answers []func()
		for range calls {
			m, id := <-held, <-ids
			answers = append(answers, func() {
				x.ok(m.Reply(x.ctx, weft.Bytes(payload(id, id*10_000))))
				x.ok(m.Reply(x.ctx, weft.Bytes(make([]byte, id*10_000))))
			})
		}
		for _, answer := range slices.Backward(answers) {
			answer()
		}
		wg.Wait()
	})
}

func TestCancelledCallLetsGoOfItsBuffers(t *testing.T) {
	served(t, func(x *access) {
		release, fetched := make(chan struct{}), make(chan error, 1)
		x.ok(x.owner.Handle(0, func(ctx context.Context, m weft.Message) {
			<-release
			fetched <- errors.Join(m.Fetch(ctx, weft.Bytes(make([]byte, m.Len()))), m.Reply(ctx, weft.Bytes(payload(1, large))))
		}))
		x.ok(x.owner.Handle(1, mirror))
		reply := make([]byte, large)
		for size, want := range map[int]error{8: nil, large: weft.ErrInterrupted} {
			_, err := x.a.Call(x.soon(), 0, nil, weft.Bytes(payload(1, size)), weft.Bytes(reply))
			x.is(err, context.DeadlineExceeded)
			x.mirrors(x.a, 1, 1, 8)
			select {
			case release <- struct{}{}:
				if err := <-fetched; !errors.Is(err, want) {
					x.Fatalf("the handler got %v, want %v", err, want)
				}
			case <-time.After(10 * moment): // the message was withdrawn before its handler ran
			}
			x.same("the buffer of a cancelled call", reply, make([]byte, large))
		}
		close(release)
	})
}

// Guarantee 7.
func TestSlowHandlerSlowsOnlyItsOwnSenders(t *testing.T) {
	for size, most := range map[int]int{8: 1024, 50_000: 1 << 20 / 50_000} {
		served(t, func(x *access) {
			release := make(chan struct{})
			var handled atomic.Int64
			x.ok(x.owner.Handle(0, func(_ context.Context, m weft.Message) {
				<-release
				if id := int(handled.Add(1)) - 1; !bytes.Equal(m.Payload(), payload(id, size)) {
					x.Errorf("message %d is another", id)
				}
			}))
			x.ok(x.owner.Handle(1, mirror))
			requests := make([]*weft.Request, 3*most)
			for id := range requests {
				requests[id] = new(weft.Request)
				x.ok(x.a.StartSendActive(requests[id], 0, nil, weft.Bytes(payload(id, size))))
			}
			x.wait(requests[:most]...)
			x.stillPending(requests[most])
			x.is(x.a.Flush(x.soon()), context.DeadlineExceeded)

			x.talks(x.a, x.b)
			x.mirrors(x.a, 1, 1, large)
			_, remote := x.share(8, allRights)
			x.ok(remote.Get(x.ctx, 0, word(0)))
			x.streams(x.a.Conn(), x.b.Conn(), 1, large)

			close(release)
			x.ok(x.a.Close()) // guarantee 5
			x.eventually("every message is handled", func() bool { return handled.Load() == int64(len(requests)) })
		})
	}
}

func TestPayloadsMoveAfterTheirHandlerHasReturned(t *testing.T) {
	served(t, func(x *access) {
		started, stale := make(chan *receive, 8), make(chan weft.Message, 8)
		x.ok(x.owner.Handle(0, func(_ context.Context, m weft.Message) {
			stale <- m
			if m.Header()[0] == 0 {
				return // and drops the payload
			}
			rx := &receive{buf: make([]byte, binary.LittleEndian.Uint32(m.Header()[1:]))}
			if err := m.StartFetch(&rx.Request, weft.Bytes(rx.buf)); err != nil {
				x.Error(err)
			}
			started <- rx
		}))
		wants := func(size int) []byte { return binary.LittleEndian.AppendUint32([]byte{1}, uint32(size)) }
		for id, header := range [][]byte{{0}, wants(large), wants(10), wants(large + 1)} {
			x.ok(x.a.SendActive(x.ctx, 0, header, weft.Bytes(payload(id, large))))
		}
		x.got(<-started, 1, large)
		x.fails(&(<-started).Request, weft.ErrTruncated)
		x.got(<-started, 3, large)
		m := <-stale
		x.is(m.Fetch(x.ctx, weft.Buffer{}), nil, "handler has returned")
		x.is(m.Reply(x.ctx, weft.Buffer{}), nil, "not a call")
	})
}

func TestMissingHandlerIsAnErrorAtTheSender(t *testing.T) {
	served(t, func(x *access) {
		x.ok(x.owner.Handle(5, mirror))
		x.is(x.owner.Handle(5, mirror), nil, "already")
		x.mirrors(x.a, 5, 1, 8)
		x.ok(x.owner.Handle(5, nil))
		for _, size := range []int{8, large} {
			_, err := x.a.Call(x.ctx, 5, nil, weft.Bytes(payload(1, size)), weft.Buffer{})
			x.is(err, weft.ErrNoHandler, "id 5")
		}
		x.is(x.a.SendActive(x.ctx, 6, nil, weft.Bytes(payload(1, large))), weft.ErrNoHandler, "id 6")
		for range 3000 { // more than its credit
			x.ok(x.a.SendActive(x.ctx, 7, nil, weft.Buffer{}))
		}
		x.is(x.a.Flush(x.ctx), weft.ErrNoHandler, "id 7")
		x.ok(x.a.Flush(x.ctx))
		x.ok(x.owner.Handle(5, mirror))
		x.mirrors(x.a, 5, 2, 8)

		x.is(x.owner.Handle(1024, mirror), weft.ErrLimit, "1023")
		x.is(x.a.SendActive(x.ctx, -1, nil, weft.Buffer{}), weft.ErrLimit, "-1")
		x.is(x.a.SendActive(x.ctx, 5, make([]byte, 4097), weft.Buffer{}), weft.ErrLimit, "4096")
		x.ok(x.a.SendActive(x.ctx, 8, nil, weft.Buffer{}))
		x.is(x.a.Close(), weft.ErrNoHandler, "id 8")
	})
}

// Guarantee 4.
func TestCallEndsWithItsPeer(t *testing.T) {
	served(t, func(x *access) {
		x.ok(x.owner.Handle(0, func(_ context.Context, m weft.Message) { _ = m.Peer.Close() }))
		x.ok(x.owner.Handle(1, func(_ context.Context, m weft.Message) { m.Peer.Abort() }))
		ended := make(chan struct{})
		x.ok(x.owner.Handle(2, func(ctx context.Context, _ weft.Message) { _ = x.owner.Close(); <-ctx.Done(); close(ended) }))
		for id, want := range []error{io.EOF, weft.ErrPeerLost, io.EOF} {
			a, _ := x.join(x.open(weft.Config{}), x.owner)
			for range 2 {
				_, err := a.Call(x.ctx, id, nil, weft.Buffer{}, weft.Buffer{})
				x.is(err, want, "call to")
			}
		}
		<-ended
		x.is(x.owner.Handle(3, mirror), net.ErrClosed)
	})
}

// Guarantees 5 and 7.
func TestClosingLosesNoMessageThatHasArrived(t *testing.T) {
	served(t, func(x *access) {
		const each, size = 16, 60_000
		release := make(chan struct{})
		var handled atomic.Int64
		x.ok(x.owner.Handle(0, func(context.Context, weft.Message) { <-release; handled.Add(1) }))
		visit := func(end func(*weft.Endpoint) error) error {
			node := x.open(weft.Config{})
			a, b := x.join(node, x.owner)
			for range each {
				x.ok(a.SendActive(x.ctx, 0, nil, weft.Bytes(make([]byte, size))))
			}
			x.ok(node.Close())
			x.fails(&x.startRecv(b, anyTag, 0).Request, io.EOF)
			return end(b)
		}
		x.ok(visit((*weft.Endpoint).Close))
		x.ok(visit(func(b *weft.Endpoint) error { b.Abort(); return nil }))
		// What closed endpoints leave behind is bounded, and the excess is an error.
		kept, lost := each, 0
		for ; lost == 0; kept += each - lost {
			if err := visit((*weft.Endpoint).Close); err != nil || kept*size > 64<<20 {
				x.is(err, weft.ErrLimit, "were dropped")
				_, count, _ := strings.Cut(err.Error(), "exceeded: ")
				_, err = fmt.Sscan(count, &lost)
				x.ok(err)
			}
		}
		// A handler that replaces this one starts when it has finished.
		after := make(chan int64, 1)
		x.ok(errors.Join(x.owner.Handle(0, nil), x.owner.Handle(0, func(context.Context, weft.Message) { after <- handled.Load() })))
		x.ok(errors.Join(x.a.SendActive(x.ctx, 0, nil, weft.Buffer{}), x.a.Flush(x.ctx)))
		close(release)
		if n := <-after; n != int64(kept) {
			x.Fatalf("%d messages were handled, not %d", n, kept)
		}
	})
}

func TestCancelledMessageHoldsUpNoOther(t *testing.T) {
	served(t, func(x *access) {
		x.ok(x.owner.Handle(9, func(ctx context.Context, _ weft.Message) { <-ctx.Done() }))
		var requests [19]weft.Request
		for i := range requests {
			x.ok(x.a.StartSendActive(&requests[i], 9, nil, weft.Bytes(make([]byte, []int{60_000, 8}[i/18]))))
		}
		x.stillPending(&requests[18])
		requests[17].Cancel()
		if st, err := requests[18].Wait(x.ctx); err != nil || st != (weft.Status{Len: 8, Peer: x.a}) {
			x.Fatalf("the message behind a cancelled one gave %+v, %v", st, err)
		}
	})
}

// Guarantee 5, for peers that were never accepted too.
func TestHandlerFinishesItsMessagesAfterTheNodeCloses(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		const peers, each, size = 40, 16, 60_000 // more than closed endpoints may leave to an open node
		server, client := r.open(weft.Config{}), r.open(weft.Config{})
		var handled atomic.Int64
		r.ok(server.Handle(0, func(ctx context.Context, m weft.Message) {
			<-ctx.Done()
			buf := make([]byte, size)
			if err := m.Fetch(ctx, weft.Bytes(buf)); err != nil || !bytes.Equal(buf, payload(1, size)) {
				r.Errorf("a payload is another, or %v", err)
			}
			handled.Add(1)
		}))
		l := r.listen(server)
		for range peers {
			ep := r.dial(client, l.Addr().String())
			for range each {
				r.ok(ep.SendActive(r.ctx, 0, nil, weft.Bytes(payload(1, size))))
			}
			r.ok(ep.Flush(r.ctx))
		}
		r.ok(server.Close())
		r.eventually("every message is handled", func() bool { return handled.Load() == peers*each })
	})
}
