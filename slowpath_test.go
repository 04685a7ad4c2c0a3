package weft_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
)

// These tests cancel receives on a TCP connection whose delay they control.

// gate holds up one direction of a relayed connection.
type gate struct {
	delay atomic.Int64 // It is a time.Duration that is added to each piece.
	limit atomic.Int64 // If it is above 0, the relay pauses once it has passed so many bytes.
}

func (g *gate) relay(ctx context.Context, from, to net.Conn) {
	defer to.Close()
	piece := make([]byte, 64<<10)
	for passed := int64(0); ; {
		n, err := from.Read(piece)
		if err != nil {
			return
		}
		time.Sleep(time.Duration(g.delay.Load()))
		for ctx.Err() == nil && g.holds(passed) {
			time.Sleep(time.Millisecond)
		}
		_, err = to.Write(piece[:n])
		if err != nil {
			return
		}
		passed += int64(n)
	}
}

func (g *gate) holds(passed int64) bool {
	limit := g.limit.Load()
	return limit > 0 && passed >= limit
}

// relayed is a pair of endpoints with a gate in each direction. The sender has dialled.
type relayed struct {
	*rig
	node             *weft.Node // It is the receiver's.
	sender, receiver *weft.Endpoint
	forth, back      gate
}

func newRelayed(t *testing.T) *relayed {
	var relays sync.WaitGroup
	t.Cleanup(relays.Wait)
	r := &relayed{rig: newRig(t, "tcp")}
	cfg := weft.Config{Insecure: true, CloseTimeout: time.Second}
	r.node = r.open(cfg)
	target := r.listen(r.node)
	front, err := net.Listen("tcp", "127.0.0.1:0")
	r.ok(err)
	defer front.Close()
	relays.Go(func() {
		near, err := front.Accept()
		if err != nil {
			return
		}
		far, err := net.Dial("tcp", target.Addr().String())
		if err != nil {
			_ = near.Close() // The dial then fails the test.
			return
		}
		relays.Go(func() { r.forth.relay(t.Context(), near, far) })
		r.back.relay(t.Context(), far, near)
	})
	r.sender = r.dial(r.open(cfg), front.Addr().String())
	r.receiver = r.accept(target)
	return r
}

// announce starts a send of each size, and returns when the receiver's node knows of them all.
func (r *rig) announce(from, to *weft.Endpoint, tag weft.Tag, sizes ...int) (sends []*weft.Request) {
	r.Helper()
	for id, size := range sizes {
		sends = append(sends, r.startSend(from, tag, id, size))
	}
	const last = 99
	r.send(from, last, 0, 0)
	r.recv(to, last, 0, 0)
	return sends
}

// Guarantee 2: the sender hears of the match only after many receives have given up.
func TestRelayedMessageGetsThroughARoundTripLongerThanAnyPatience(t *testing.T) {
	slow(t)
	r := newRelayed(t)
	const size = 100_000
	sent := async(func() error { return r.sender.SendSync(r.ctx, 1, weft.Bytes(payload(0, size))) })
	_, err := r.receiver.Probe(r.ctx, anyTag)
	r.ok(err)
	r.back.delay.Store(int64(2 * time.Second))
	buf := make([]byte, size)
	st, err := r.insist(buf, func(time.Duration) (weft.Status, error) {
		return impatientReceives["deadline"](r.rig, nil, r.receiver, buf, 300*time.Millisecond)
	})
	r.back.delay.Store(0)
	r.ok(errors.Join(err, <-sent))
	r.holds(st, buf, 0, size)
}

// Guarantee 1.
func TestRelayedMessageIsNotPutBehindALaterOneByALongRoundTrip(t *testing.T) {
	r := newRelayed(t)
	r.announce(r.sender, r.receiver, 1, 100_000, 8)
	r.back.delay.Store(int64(200 * time.Millisecond))
	first := r.startRecv(r.receiver, weft.Match{Tag: 1}, 100_000)
	second := r.startRecv(r.receiver, weft.Match{Tag: 1}, 100_000)
	first.Cancel()
	r.got(first, 0, 100_000)
	r.got(second, 1, 8)
}

// Guarantee 2: a receive that moved up would be too small for the message that is given back.
func TestRelayedMessageIsNotTruncatedByTheReceiveBehind(t *testing.T) {
	r := newRelayed(t)
	r.announce(r.sender, r.receiver, 1, 1<<20, 100_000)
	r.back.delay.Store(int64(moment))
	first := r.startRecv(r.receiver, weft.Match{Tag: 1}, 1<<20)
	second := r.startRecv(r.receiver, weft.Match{Tag: 1}, 100_000)
	first.Cancel()
	r.got(first, 0, 1<<20)
	r.got(second, 1, 100_000)
}

// Guarantee 1: the second receive would move up, and its own message has been passed.
func TestRelayedMessageOfADisplacedReceiveKeepsItsOrder(t *testing.T) {
	r := newRelayed(t)
	r.startSend(r.sender, 1, 7, 200_000)
	r.announce(r.sender, r.receiver, 2, 200_001, 8)
	r.back.delay.Store(int64(moment))
	first := r.startRecv(r.receiver, weft.Match{Tag: 1}, large)
	second := r.startRecv(r.receiver, anyTag, large)
	third := r.startRecv(r.receiver, weft.Match{Tag: 2}, large)
	first.Cancel()
	r.got(first, 7, 200_000)
	r.got(second, 0, 200_001)
	r.got(third, 1, 8)
}

// Guarantee 2: only a message that the receive matches can make it stay.
func TestRelayedReceiveIsNotHeldByMessagesOfOtherTags(t *testing.T) {
	r := newRelayed(t)
	sends := r.announce(r.sender, r.receiver, 1, large)
	r.back.delay.Store(int64(300 * time.Millisecond))
	for tag := range weft.Tag(20) {
		r.send(r.sender, 2+tag, 0, 8)
	}
	cancelled := r.startRecv(r.receiver, weft.Match{Tag: 1}, large)
	for tag := range weft.Tag(20) {
		r.recv(r.receiver, 2+tag, 0, 8)
	}
	cancelled.Cancel()
	r.fails(&cancelled.Request, context.Canceled)
	r.back.delay.Store(0)
	r.recv(r.receiver, 1, 0, large)
	r.wait(sends...)
}

// Guarantee 4: a cancelled receive reads back the bytes that it has been given so far.
func TestRelayedReceiveWhoseBufferFaultsAsItIsCancelledLeavesNoLock(t *testing.T) {
	r := newRelayed(t)
	buf, err := syscall.Mmap(-1, 0, 1<<20, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	r.ok(err)
	defer func() { _ = syscall.Munmap(buf) }()
	r.forth.limit.Store(600_000)
	r.announce(r.sender, r.receiver, 1, len(buf))
	var req weft.Request
	r.ok(r.node.StartRecv(&req, anyTag, weft.Bytes(buf)))
	r.eventually("the relay has paused", func() bool {
		before := r.receiver.Stats().BytesReceived
		time.Sleep(10 * moment)
		return before > 0 && r.receiver.Stats().BytesReceived == before
	})
	r.ok(syscall.Mprotect(buf, syscall.PROT_NONE))
	var fault interface{ Addr() uintptr }
	err = outcomeOrFault(func() error {
		req.Cancel()
		return nil
	})
	if !errors.As(err, &fault) {
		r.Fatalf("Cancel gave %v, and no fault", err)
	}
	a, b := r.join(r.open(weft.Config{Insecure: true}), r.node)
	r.talks(a, b)
}

// Guarantee 2: a receive that has not matched yet would be too small for the message that is given back.
func TestRelayedMessageIsNotTruncatedByAPostedReceive(t *testing.T) {
	r := newRelayed(t)
	r.announce(r.sender, r.receiver, 1, 1<<20)
	r.back.delay.Store(int64(moment))
	first := r.startRecv(r.receiver, weft.Match{Tag: 1}, 1<<20)
	second := r.startRecv(r.receiver, weft.Match{Tag: 1}, 8)
	first.Cancel()
	r.send(r.sender, 1, 1, 8)
	r.got(first, 0, 1<<20)
	r.got(second, 1, 8)
}

// Guarantee 1: the later message is taken while the first receive already stays past its deadline.
func TestRelayedMessageThatIsPassedLateKeepsItsOrder(t *testing.T) {
	const size, deadline = 1 << 20, 200 * time.Millisecond
	// The second receive has 100 ms in which to run, so a busy machine needs a few tries.
	for range 5 {
		r := newRelayed(t)
		r.ok(r.sender.StartSendSync(new(weft.Request), 1, weft.Bytes(payload(0, size))))
		r.announce(r.sender, r.receiver, 1, 8)
		r.forth.limit.Store(300_000)
		buf := make([]byte, size)
		first := async(func() error {
			_, err := impatientReceives["deadline"](r.rig, nil, r.receiver, buf, deadline)
			return err
		})
		time.Sleep(deadline + moment)
		second := r.startRecv(r.receiver, weft.Match{Tag: 1}, size)
		time.Sleep(10 * moment)
		r.forth.limit.Store(0)
		err := <-first
		st, secondErr := second.Wait(r.ctx)
		r.ok(secondErr)
		if st.Len == size {
			continue // The first receive was over by then.
		}
		r.ok(err)
		r.same("the first message", buf, payload(0, size))
		return
	}
	t.Fatal("the first receive never stayed until the second")
}

// Guarantee 4: no answer can come once the stream's tail has been left to the kernel.
func TestRelayedFlushEndsWithItsStreamsClose(t *testing.T) {
	r := newRelayed(t)
	r.forth.limit.Store(1)
	_, err := r.sender.Conn().Write(payload(1, 300_000))
	r.ok(err)
	flushed := async(func() error { return r.sender.Flush(r.ctx) })
	time.Sleep(moment)
	_ = r.sender.Conn().Close() // It fails if the kernel's buffers are small.
	r.is(<-flushed, net.ErrClosed)
}
