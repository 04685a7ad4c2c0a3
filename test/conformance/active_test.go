package conformance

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
	"github.com/weftcomm/weft/internal/testing/rig"
)

// served is a rig whose second node has the handlers.
func served(t *testing.T, test func(x *rig.Access)) {
	t.Helper()
	rig.OnEveryPath(t, func(r *rig.Rig) { test(rig.NewAccess(r, true)) })
}

// mirror replies with the header and then the payload.
func mirror(ctx context.Context, m weft.Message) {
	buf := append(slices.Clone(m.Header()), make([]byte, m.Len())...)
	if m.Fetch(ctx, weft.Bytes(buf[len(m.Header()):])) == nil {
		_ = m.Reply(ctx, weft.Bytes(buf)) // the caller sees a failure
	}
}

func mirrors(r *rig.Rig, ep *weft.Endpoint, handler, id, size int) {
	r.Helper()
	header, reply := rig.Payload(-id, id%40), make([]byte, size+50)
	n, err := ep.Call(r.Ctx, handler, header, weft.Bytes(rig.Payload(id, size)), weft.Bytes(reply))
	r.OK(err)
	r.Same("the reply", reply[:n], append(header, rig.Payload(id, size)...))
}

func TestHandlerGetsEachMessageInOrder(t *testing.T) {
	served(t, func(x *rig.Access) {
		type arrival struct {
			header, payload []byte
			err             error
		}
		sizes := append(edgeSizes(), rig.Large, 0, rig.Eager-4096, rig.Eager-4095)
		arrivals := make(chan arrival, 2*len(sizes))
		x.OK(x.Owner.Handle(1023, func(ctx context.Context, m weft.Message) {
			a := arrival{header: slices.Clone(m.Header()), payload: make([]byte, m.Len())}
			a.err = m.Fetch(ctx, weft.Vector(a.payload[:m.Len()/2], a.payload[m.Len()/2:]))
			whole := len(m.Header())+m.Len() <= rig.Eager
			if whole && !bytes.Equal(m.Payload(), a.payload) || (m.Err() == nil) != whole || m.Peer != x.B || m.IsCall() {
				a.err = fmt.Errorf("a message of %d bytes is described wrongly", m.Len())
			}
			arrivals <- a
		}))
		for _, headerSize := range []int{0, 4096} {
			var requests []*weft.Request
			for id, size := range sizes {
				requests = append(requests, new(weft.Request))
				x.OK(x.A.StartSendActive(requests[id], 1023, rig.Payload(-id, headerSize), weft.Bytes(rig.Payload(id, size))))
			}
			for id, size := range sizes {
				a := <-arrivals
				x.OK(a.err)
				x.Same("a header", a.header, rig.Payload(-id, headerSize))
				x.Same("a payload", a.payload, rig.Payload(id, size))
			}
			x.Wait(requests...)
		}
		if n := x.A.Stats().Active; n != uint64(2*len(sizes)) {
			x.Fatalf("%d active messages were counted", n)
		}
	})
}

func TestCallsMeetTheirOwnReplies(t *testing.T) {
	served(t, func(x *rig.Access) {
		x.OK(x.Owner.Handle(0, mirror))
		for id, size := range append(edgeSizes(), rig.Large) {
			mirrors(x.Rig, x.A, 0, id, size)
		}
		n, err := x.A.Call(x.Ctx, 0, nil, weft.Bytes(make([]byte, 100)), weft.Bytes(make([]byte, 10)))
		x.Is(err, weft.ErrTruncated, "100", "10")
		if n != 100 {
			x.Fatalf("a truncated reply has the length %d", n)
		}

		// These are answered after the handler has returned, last first, and twice.
		const calls = 20
		held := make(chan weft.Message, calls)
		ids := make(chan int, calls)
		x.OK(x.Owner.Handle(1, func(_ context.Context, m weft.Message) { ids <- int(m.Header()[0]); held <- m }))
		var wg sync.WaitGroup
		for id := range calls {
			wg.Go(func() {
				reply := make([]byte, id*10_000)
				_, err := x.A.Call(x.Ctx, 1, []byte{byte(id)}, weft.Buffer{}, weft.Bytes(reply))
				if err != nil || !bytes.Equal(reply, rig.Payload(id, len(reply))) {
					x.Errorf("call %d got another reply, or %v", id, err)
				}
			})
		}
		var answers []func()
		for range calls {
			m, id := <-held, <-ids
			answers = append(answers, func() {
				x.OK(m.Reply(x.Ctx, weft.Bytes(rig.Payload(id, id*10_000))))
				x.OK(m.Reply(x.Ctx, weft.Bytes(make([]byte, id*10_000))))
			})
		}
		for _, answer := range slices.Backward(answers) {
			answer()
		}
		wg.Wait()
	})
}

func TestCancelledCallLetsGoOfItsBuffers(t *testing.T) {
	served(t, func(x *rig.Access) {
		release, fetched := make(chan struct{}), make(chan error, 1)
		x.OK(x.Owner.Handle(0, func(ctx context.Context, m weft.Message) {
			<-release
			err := m.Fetch(ctx, weft.Bytes(make([]byte, m.Len())))
			if replied := m.Reply(ctx, weft.Bytes(rig.Payload(1, rig.Large))); !errors.Is(replied, weft.ErrAbandoned) {
				err = fmt.Errorf("the reply gave %v", replied) //nolint:errorlint // It must match nothing.
			}
			fetched <- err
		}))
		x.OK(x.Owner.Handle(1, mirror))
		reply := make([]byte, rig.Large)
		for size, want := range map[int]error{8: nil, rig.Large: weft.ErrInterrupted} {
			_, err := x.A.Call(x.Soon(), 0, nil, weft.Bytes(rig.Payload(1, size)), weft.Bytes(reply))
			x.Is(err, context.DeadlineExceeded)
			mirrors(x.Rig, x.A, 1, 1, 8)
			select {
			case release <- struct{}{}:
				if err := <-fetched; !errors.Is(err, want) {
					x.Fatalf("the handler got %v, want %v", err, want)
				}
			case <-time.After(10 * rig.Moment): // the message was withdrawn before its handler ran
			}
			x.Same("the buffer of a cancelled call", reply, make([]byte, rig.Large))
		}
		close(release)
	})
}

// Guarantee 7.
func TestSlowHandlerSlowsOnlyItsOwnSenders(t *testing.T) {
	for size, most := range map[int]int{8: 1024, 50_000: 1 << 20 / 50_000} {
		served(t, func(x *rig.Access) {
			release := make(chan struct{})
			var handled atomic.Int64
			x.OK(x.Owner.Handle(0, func(_ context.Context, m weft.Message) {
				<-release
				if id := int(handled.Add(1)) - 1; !bytes.Equal(m.Payload(), rig.Payload(id, size)) {
					x.Errorf("message %d is another", id)
				}
			}))
			x.OK(x.Owner.Handle(1, mirror))
			requests := make([]*weft.Request, 3*most)
			for id := range requests {
				requests[id] = new(weft.Request)
				x.OK(x.A.StartSendActive(requests[id], 0, nil, weft.Bytes(rig.Payload(id, size))))
			}
			x.Wait(requests[:most]...)
			x.StillPending(requests[most])
			x.Is(x.A.Flush(x.Soon()), context.DeadlineExceeded)

			x.Talks(x.A, x.B)
			mirrors(x.Rig, x.A, 1, 1, rig.Large)
			_, remote := x.Share(8, rig.AllRights)
			x.OK(remote.Get(x.Ctx, 0, rig.Word(0)))
			streams(x.Rig, x.A.Conn(), x.B.Conn(), 1, rig.Large)

			close(release)
			x.OK(x.A.Close()) // guarantee 5
			x.Eventually("every message is handled", func() bool { return handled.Load() == int64(len(requests)) })
		})
	}
}

func TestPayloadsMoveAfterTheirHandlerHasReturned(t *testing.T) {
	served(t, func(x *rig.Access) {
		started, stale := make(chan *rig.Receive, 8), make(chan weft.Message, 8)
		x.OK(x.Owner.Handle(0, func(_ context.Context, m weft.Message) {
			stale <- m
			if m.Header()[0] == 0 {
				return // and drops the payload
			}
			rx := &rig.Receive{Buf: make([]byte, binary.LittleEndian.Uint32(m.Header()[1:]))}
			if err := m.StartFetch(&rx.Request, weft.Bytes(rx.Buf)); err != nil {
				x.Error(err)
			}
			started <- rx
		}))
		wants := func(size int) []byte { return binary.LittleEndian.AppendUint32([]byte{1}, uint32(size)) }
		for id, header := range [][]byte{{0}, wants(rig.Large), wants(10), wants(rig.Large + 1)} {
			x.OK(x.A.SendActive(x.Ctx, 0, header, weft.Bytes(rig.Payload(id, rig.Large))))
		}
		x.Got(<-started, 1, rig.Large)
		x.Fails(&(<-started).Request, weft.ErrTruncated)
		x.Got(<-started, 3, rig.Large)
		m := <-stale
		x.Is(m.Fetch(x.Ctx, weft.Buffer{}), nil, "handler has returned")
		x.Is(m.Reply(x.Ctx, weft.Buffer{}), nil, "not a call")
	})
}

func TestMissingHandlerIsAnErrorAtTheSender(t *testing.T) {
	served(t, func(x *rig.Access) {
		x.OK(x.Owner.Handle(5, mirror))
		x.Is(x.Owner.Handle(5, mirror), nil, "already")
		mirrors(x.Rig, x.A, 5, 1, 8)
		x.OK(x.Owner.Handle(5, nil))
		for _, size := range []int{8, rig.Large} {
			_, err := x.A.Call(x.Ctx, 5, nil, weft.Bytes(rig.Payload(1, size)), weft.Buffer{})
			x.Is(err, weft.ErrNoHandler, "id 5")
		}
		x.Is(x.A.SendActive(x.Ctx, 6, nil, weft.Bytes(rig.Payload(1, rig.Large))), weft.ErrNoHandler, "id 6")
		for range 3000 { // more than its credit
			x.OK(x.A.SendActive(x.Ctx, 7, nil, weft.Buffer{}))
		}
		x.Is(x.A.Flush(x.Ctx), weft.ErrNoHandler, "id 7")
		x.OK(x.A.Flush(x.Ctx))
		x.OK(x.Owner.Handle(5, mirror))
		mirrors(x.Rig, x.A, 5, 2, 8)

		x.Is(x.Owner.Handle(1024, mirror), weft.ErrLimit, "1023")
		x.Is(x.A.SendActive(x.Ctx, -1, nil, weft.Buffer{}), weft.ErrLimit, "-1")
		x.Is(x.A.SendActive(x.Ctx, 5, make([]byte, 4097), weft.Buffer{}), weft.ErrLimit, "4096")
		x.OK(x.A.SendActive(x.Ctx, 8, nil, weft.Buffer{}))
		x.Is(x.A.Close(), weft.ErrNoHandler, "id 8")
	})
}

// Guarantee 4.
func TestCallEndsWithItsPeer(t *testing.T) {
	served(t, func(x *rig.Access) {
		x.OK(x.Owner.Handle(0, func(_ context.Context, m weft.Message) { _ = m.Peer.Close() }))
		x.OK(x.Owner.Handle(1, func(_ context.Context, m weft.Message) { m.Peer.Abort() }))
		ended := make(chan struct{})
		x.OK(x.Owner.Handle(2, func(ctx context.Context, _ weft.Message) { _ = x.Owner.Close(); <-ctx.Done(); close(ended) }))
		for id, want := range []error{io.EOF, weft.ErrPeerLost, io.EOF} {
			a, _ := x.Join(x.Open(weft.Config{}), x.Owner)
			for range 2 {
				_, err := a.Call(x.Ctx, id, nil, weft.Buffer{}, weft.Buffer{})
				x.Is(err, want, "call to")
			}
		}
		<-ended
		x.Is(x.Owner.Handle(3, mirror), net.ErrClosed)
	})
}

// Guarantees 5 and 7.
func TestClosingLosesNoMessageThatHasArrived(t *testing.T) {
	served(t, func(x *rig.Access) {
		const each, size = 16, 60_000
		release := make(chan struct{})
		var handled atomic.Int64
		x.OK(x.Owner.Handle(0, func(context.Context, weft.Message) { <-release; handled.Add(1) }))
		visit := func(end func(*weft.Endpoint) error) error {
			node := x.Open(weft.Config{})
			a, b := x.Join(node, x.Owner)
			for range each {
				x.OK(a.SendActive(x.Ctx, 0, nil, weft.Bytes(make([]byte, size))))
			}
			x.OK(node.Close())
			x.Fails(&x.StartRecv(b, rig.AnyTag, 0).Request, io.EOF)
			return end(b)
		}
		x.OK(visit((*weft.Endpoint).Close))
		x.OK(visit(func(b *weft.Endpoint) error { b.Abort(); return nil }))
		// What closed endpoints leave behind is bounded, and the excess is an error.
		kept, lost := each, 0
		for ; lost == 0; kept += each - lost {
			if err := visit((*weft.Endpoint).Close); err != nil || kept*size > 64<<20 {
				x.Is(err, weft.ErrLimit, "were dropped")
				_, count, _ := strings.Cut(err.Error(), "exceeded: ")
				_, err = fmt.Sscan(count, &lost)
				x.OK(err)
			}
		}
		// A handler that replaces this one starts when it has finished.
		after := make(chan int64, 1)
		x.OK(x.Owner.Handle(0, nil))
		x.OK(x.Owner.Handle(0, func(context.Context, weft.Message) { after <- handled.Load() }))
		x.OK(errors.Join(x.A.SendActive(x.Ctx, 0, nil, weft.Buffer{}), x.A.Flush(x.Ctx)))
		close(release)
		if n := <-after; n != int64(kept) {
			x.Fatalf("%d messages were handled, not %d", n, kept)
		}
	})
}

func TestCancelledMessageHoldsUpNoOther(t *testing.T) {
	served(t, func(x *rig.Access) {
		x.OK(x.Owner.Handle(9, func(ctx context.Context, _ weft.Message) { <-ctx.Done() }))
		var requests [19]weft.Request
		for i := range requests {
			x.OK(x.A.StartSendActive(&requests[i], 9, nil, weft.Bytes(make([]byte, []int{60_000, 8}[i/18]))))
		}
		x.StillPending(&requests[18])
		requests[17].Cancel()
		if st, err := requests[18].Wait(x.Ctx); err != nil || st != (weft.Status{Len: 8, Peer: x.A}) {
			x.Fatalf("the message behind a cancelled one gave %+v, %v", st, err)
		}
	})
}

// Guarantee 5, for peers that were never accepted too.
func TestHandlerFinishesItsMessagesAfterTheNodeCloses(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		const peers, each, size = 40, 16, 60_000 // more than closed endpoints may leave to an open node
		server, client := r.Open(weft.Config{}), r.Open(weft.Config{})
		var handled atomic.Int64
		r.OK(server.Handle(0, func(ctx context.Context, m weft.Message) {
			<-ctx.Done()
			buf := make([]byte, size)
			if err := m.Fetch(ctx, weft.Bytes(buf)); err != nil || !bytes.Equal(buf, rig.Payload(1, size)) {
				r.Errorf("a payload is another, or %v", err)
			}
			handled.Add(1)
		}))
		l := r.Listen(server)
		for range peers {
			ep := r.Dial(client, l.Addr().String())
			for range each {
				r.OK(ep.SendActive(r.Ctx, 0, nil, weft.Bytes(rig.Payload(1, size))))
			}
			r.OK(ep.Flush(r.Ctx))
		}
		r.OK(server.Close())
		r.Eventually("every message is handled", func() bool { return handled.Load() == peers*each })
	})
}
