package host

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
	"github.com/weftcomm/weft/internal/testing/rig"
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
	*rig.Rig
	node             *weft.Node // It is the receiver's.
	sender, receiver *weft.Endpoint
	forth, back      gate
}

func newRelayed(t *testing.T) *relayed {
	var relays sync.WaitGroup
	t.Cleanup(relays.Wait)
	r := &relayed{Rig: rig.New(t, "tcp")}
	cfg := weft.Config{Insecure: true, CloseTimeout: time.Second}
	r.node = r.Open(cfg)
	target := r.Listen(r.node)
	front, err := net.Listen("tcp", "127.0.0.1:0")
	r.OK(err)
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
	r.sender = r.Dial(r.Open(cfg), front.Addr().String())
	r.receiver = r.Accept(target)
	return r
}

// announce starts a send of each size, and returns when the receiver's node knows of them all.
func announce(r *rig.Rig, from, to *weft.Endpoint, tag weft.Tag, sizes ...int) (sends []*weft.Request) {
	r.Helper()
	for id, size := range sizes {
		sends = append(sends, r.StartSend(from, tag, id, size))
	}
	const last = 99
	r.Send(from, last, 0, 0)
	r.Recv(to, last, 0, 0)
	return sends
}

// Guarantee 2: the sender hears of the match only after many receives have given up.
func TestRelayedMessageGetsThroughARoundTripLongerThanAnyPatience(t *testing.T) {
	rig.Slow(t)
	r := newRelayed(t)
	const size = 100_000
	sent := rig.Async(func() error { return r.sender.SendSync(r.Ctx, 1, weft.Bytes(rig.Payload(0, size))) })
	_, err := r.receiver.Probe(r.Ctx, rig.AnyTag)
	r.OK(err)
	r.back.delay.Store(int64(2 * time.Second))
	buf := make([]byte, size)
	st, err := r.Insist(buf, func(time.Duration) (weft.Status, error) {
		return rig.ImpatientReceives["deadline"](r.Rig, nil, r.receiver, buf, 300*time.Millisecond)
	})
	r.back.delay.Store(0)
	r.OK(errors.Join(err, <-sent))
	r.Holds(st, buf, 0, size)
}

// Guarantee 1.
func TestRelayedMessageIsNotPutBehindALaterOneByALongRoundTrip(t *testing.T) {
	r := newRelayed(t)
	announce(r.Rig, r.sender, r.receiver, 1, 100_000, 8)
	r.back.delay.Store(int64(200 * time.Millisecond))
	first := r.StartRecv(r.receiver, weft.Match{Tag: 1}, 100_000)
	second := r.StartRecv(r.receiver, weft.Match{Tag: 1}, 100_000)
	first.Cancel()
	r.Got(first, 0, 100_000)
	r.Got(second, 1, 8)
}

// Guarantee 2: a receive that moved up would be too small for the message that is given back.
func TestRelayedMessageIsNotTruncatedByTheReceiveBehind(t *testing.T) {
	r := newRelayed(t)
	announce(r.Rig, r.sender, r.receiver, 1, 1<<20, 100_000)
	r.back.delay.Store(int64(rig.Moment))
	first := r.StartRecv(r.receiver, weft.Match{Tag: 1}, 1<<20)
	second := r.StartRecv(r.receiver, weft.Match{Tag: 1}, 100_000)
	first.Cancel()
	r.Got(first, 0, 1<<20)
	r.Got(second, 1, 100_000)
}

// Guarantee 1: the second receive would move up, and its own message has been passed.
func TestRelayedMessageOfADisplacedReceiveKeepsItsOrder(t *testing.T) {
	r := newRelayed(t)
	r.StartSend(r.sender, 1, 7, 200_000)
	announce(r.Rig, r.sender, r.receiver, 2, 200_001, 8)
	r.back.delay.Store(int64(rig.Moment))
	first := r.StartRecv(r.receiver, weft.Match{Tag: 1}, rig.Large)
	second := r.StartRecv(r.receiver, rig.AnyTag, rig.Large)
	third := r.StartRecv(r.receiver, weft.Match{Tag: 2}, rig.Large)
	first.Cancel()
	r.Got(first, 7, 200_000)
	r.Got(second, 0, 200_001)
	r.Got(third, 1, 8)
}

// Guarantee 2: only a message that the receive matches can make it stay.
func TestRelayedReceiveIsNotHeldByMessagesOfOtherTags(t *testing.T) {
	r := newRelayed(t)
	sends := announce(r.Rig, r.sender, r.receiver, 1, rig.Large)
	r.back.delay.Store(int64(300 * time.Millisecond))
	for tag := range weft.Tag(20) {
		r.Send(r.sender, 2+tag, 0, 8)
	}
	cancelled := r.StartRecv(r.receiver, weft.Match{Tag: 1}, rig.Large)
	for tag := range weft.Tag(20) {
		r.Recv(r.receiver, 2+tag, 0, 8)
	}
	cancelled.Cancel()
	r.Fails(&cancelled.Request, context.Canceled)
	r.back.delay.Store(0)
	r.Recv(r.receiver, 1, 0, rig.Large)
	r.Wait(sends...)
}

// Guarantee 4: a cancelled receive reads back the bytes that it has been given so far.
func TestRelayedReceiveWhoseBufferFaultsAsItIsCancelledLeavesNoLock(t *testing.T) {
	r := newRelayed(t)
	buf, err := syscall.Mmap(-1, 0, 1<<20, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	r.OK(err)
	defer func() { _ = syscall.Munmap(buf) }()
	r.forth.limit.Store(600_000)
	announce(r.Rig, r.sender, r.receiver, 1, len(buf))
	var req weft.Request
	r.OK(r.node.StartRecv(&req, rig.AnyTag, weft.Bytes(buf)))
	r.Eventually("the relay has paused", func() bool {
		before := r.receiver.Stats().BytesReceived
		time.Sleep(10 * rig.Moment)
		return before > 0 && r.receiver.Stats().BytesReceived == before
	})
	r.OK(syscall.Mprotect(buf, syscall.PROT_NONE))
	var fault interface{ Addr() uintptr }
	err = rig.OutcomeOrFault(func() error {
		req.Cancel()
		return nil
	})
	if !errors.As(err, &fault) {
		r.Fatalf("Cancel gave %v, and no fault", err)
	}
	a, b := r.Join(r.Open(weft.Config{Insecure: true}), r.node)
	r.Talks(a, b)
}

// Guarantee 2: a receive that has not matched yet would be too small for the message that is given back.
func TestRelayedMessageIsNotTruncatedByAPostedReceive(t *testing.T) {
	r := newRelayed(t)
	announce(r.Rig, r.sender, r.receiver, 1, 1<<20)
	r.back.delay.Store(int64(rig.Moment))
	first := r.StartRecv(r.receiver, weft.Match{Tag: 1}, 1<<20)
	second := r.StartRecv(r.receiver, weft.Match{Tag: 1}, 8)
	first.Cancel()
	r.Send(r.sender, 1, 1, 8)
	r.Got(first, 0, 1<<20)
	r.Got(second, 1, 8)
}

// Guarantee 1: the later message is taken while the first receive already stays past its deadline.
func TestRelayedMessageThatIsPassedLateKeepsItsOrder(t *testing.T) {
	const size, deadline = 1 << 20, 200 * time.Millisecond
	// The second receive has 100 ms in which to run, so a busy machine needs a few tries.
	for range 5 {
		r := newRelayed(t)
		r.OK(r.sender.StartSendSync(new(weft.Request), 1, weft.Bytes(rig.Payload(0, size))))
		announce(r.Rig, r.sender, r.receiver, 1, 8)
		r.forth.limit.Store(300_000)
		buf := make([]byte, size)
		first := rig.Async(func() error {
			_, err := rig.ImpatientReceives["deadline"](r.Rig, nil, r.receiver, buf, deadline)
			return err
		})
		time.Sleep(deadline + rig.Moment)
		second := r.StartRecv(r.receiver, weft.Match{Tag: 1}, size)
		time.Sleep(10 * rig.Moment)
		r.forth.limit.Store(0)
		err := <-first
		st, secondErr := second.Wait(r.Ctx)
		r.OK(secondErr)
		if st.Len == size {
			continue // The first receive was over by then.
		}
		r.OK(err)
		r.Same("the first message", buf, rig.Payload(0, size))
		return
	}
	t.Fatal("the first receive never stayed until the second")
}

// Guarantee 4: no answer can come once the stream's tail has been left to the kernel.
func TestRelayedFlushEndsWithItsStreamsClose(t *testing.T) {
	r := newRelayed(t)
	r.forth.limit.Store(1)
	_, err := r.sender.Conn().Write(rig.Payload(1, 300_000))
	r.OK(err)
	flushed := rig.Async(func() error { return r.sender.Flush(r.Ctx) })
	time.Sleep(rig.Moment)
	_ = r.sender.Conn().Close() // It fails if the kernel's buffers are small.
	r.Is(<-flushed, net.ErrClosed)
}
