package conformance

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// claimSource is an endpoint, or a node that receives from any peer.
type claimSource interface {
	rig.Receiver
	Claim(context.Context, weft.Match) (*weft.Claim, error)
	RecvAlloc(context.Context, weft.Match) ([]byte, weft.Status, error)
	RecvFunc(context.Context, weft.Match, weft.Allocator) (weft.Status, error)
	TryProbe(weft.Match) (weft.Status, bool, error)
}

// onClaimSources runs a test on every path, in which a sends to b, and from is b and then b's node.
func onClaimSources(t *testing.T, test func(r *rig.Rig, a, b *weft.Endpoint, from claimSource)) {
	t.Helper()
	rig.OnEveryPath(t, func(r *rig.Rig) {
		_, _, a, b := r.Nodes(weft.Config{})
		test(r, a, b, b)
		_, y, a, b := r.Nodes(weft.Config{})
		test(r, a, b, y)
	})
}

func claimOne(r *rig.Rig, from claimSource, size int) *weft.Claim {
	r.Helper()
	c, err := from.Claim(r.Ctx, rig.AnyTag)
	r.OK(err)
	if c.Len != size {
		r.Fatalf("claimed a message of %d bytes, want %d", c.Len, size)
	}
	return c
}

func recvClaimed(r *rig.Rig, c *weft.Claim, id int) {
	r.Helper()
	buf := make([]byte, c.Len)
	st, err := c.Recv(r.Ctx, weft.Bytes(buf))
	r.OK(err)
	r.Holds(st, buf, id, c.Len)
}

func recvAllocated(r *rig.Rig, from claimSource, id, size int) {
	r.Helper()
	data, st, err := from.RecvAlloc(r.Ctx, rig.AnyTag)
	r.OK(err)
	r.Holds(st, data, id, size)
}

func nothingWaits(r *rig.Rig, from claimSource) {
	r.Helper()
	if st, found, err := from.TryProbe(rig.AnyTag); found || err != nil {
		r.Fatalf("a probe gave %+v and %v, want no message", st, err)
	}
}

var waysToRecvUnknownSize = []func(context.Context, claimSource) ([]byte, weft.Status, error){
	func(ctx context.Context, from claimSource) ([]byte, weft.Status, error) {
		return from.RecvAlloc(ctx, rig.AnyTag)
	},
	func(ctx context.Context, from claimSource) (data []byte, st weft.Status, err error) {
		st, err = from.RecvFunc(ctx, rig.AnyTag, func(size int) (weft.Buffer, error) {
			data = make([]byte, size)
			return weft.Vector(data[:size/2], data[size/2:]), nil
		})
		return data, st, err
	},
	func(ctx context.Context, from claimSource) ([]byte, weft.Status, error) {
		c, err := from.Claim(ctx, rig.AnyTag)
		if err != nil {
			return nil, weft.Status{}, err
		}
		data := make([]byte, c.Len)
		st, err := c.Recv(ctx, weft.Bytes(data))
		return data, st, err
	},
}

func TestRacingReceivesOfUnknownSizesTruncateNothing(t *testing.T) {
	const goroutines, each = 8, 40
	size := func(id int) int { return [...]int{0, 9, 700, 5000, rig.Eager, rig.Eager + 1, 1, 100}[id%8] + id/8 }
	rig.OnEveryPath(t, func(r *rig.Rig) {
		_, y, a, b := r.Nodes(weft.Config{MaxUnmatched: 16})
		var seen [goroutines * each]atomic.Bool
		var results []<-chan error
		for g := range goroutines {
			from, recv := [...]claimSource{b, y}[g%2], waysToRecvUnknownSize[g%3]
			results = append(results, rig.Async(func() error {
				for last, left := -1, each; left > 0; left-- {
					data, st, err := recv(r.Ctx, from)
					id := int(st.Tag)
					if err != nil || id <= last || seen[id].Swap(true) || !bytes.Equal(data, rig.Payload(id, size(id))) {
						return fmt.Errorf("after message %d came %+v in %d bytes, with the error %w", last, st, len(data), err)
					}
					last = id
				}
				return nil
			}))
		}
		var sends []*weft.Request
		for id := range seen {
			sends = append(sends, r.StartSend(a, weft.Tag(id), id, size(id)))
		}
		for _, result := range results {
			r.OK(<-result)
		}
		r.Wait(sends...)
	})
}

func TestClaimTakesItsTurnAmongReceives(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		_, y, a, b := r.Nodes(weft.Config{})
		first := r.StartRecv(y, rig.AnyTag, 8)
		var c *weft.Claim
		claimed := rig.Async(func() (err error) { c, err = b.Claim(r.Ctx, rig.AnyTag); return err })
		r.Says(y, "claim for any tag")
		third := r.StartRecv(b, rig.AnyTag, 8)
		for id, size := range []int{8, 0, 8} {
			r.Send(a, weft.Tag(id), id, size)
		}
		r.OK(<-claimed)
		r.Got(first, 0, 8)
		r.Got(third, 2, 8)
		if want := (weft.Status{Tag: 1, Peer: b}); c.Status != want {
			r.Fatalf("claimed %+v, want %+v", c.Status, want)
		}
		nothingWaits(r, y)
		r.Says(y, "claimed message of 0 bytes with tag 1", "has not received, discarded or released it")
		recvClaimed(r, c, 1)
		if s := r.Snapshot(y); len(s.Pending) > 0 {
			r.Fatalf("something is left:\n%s", s)
		}
	})
}

func TestClaimedMessageKeepsItsSenderWaitingUntilItEnds(t *testing.T) {
	onClaimSources(t, func(r *rig.Rig, a, _ *weft.Endpoint, from claimSource) {
		var small, rx weft.Request
		r.OK(a.StartSendSync(&small, 1, weft.Bytes(rig.Payload(1, 8))))
		large := r.StartSend(a, 1, 2, rig.Large)
		first, second := claimOne(r, from, 8), claimOne(r, from, rig.Large)
		r.Is(a.Flush(r.Soon()), context.DeadlineExceeded)
		if small.Done() || large.Done() {
			r.Fatal("a send has completed whose message is only claimed")
		}
		second.Discard()
		buf := make([]byte, 8)
		r.OK(first.StartRecv(&rx, weft.Bytes(buf)))
		r.Wait(&rx, &small, large)
		r.Same("the claimed message", buf, rig.Payload(1, 8))
		r.OK(a.Flush(r.Ctx))
		for _, c := range []*weft.Claim{first, second} {
			c.Release()
			c.Discard()
			_, err := c.Recv(r.Ctx, weft.Bytes(buf))
			r.Is(err, nil, "has been received, discarded or released")
		}
		nothingWaits(r, from)
	})
}

func TestReleasedMessageGoesBackToItsPlace(t *testing.T) {
	onClaimSources(t, func(r *rig.Rig, a, _ *weft.Endpoint, from claimSource) {
		sizes := []int{8, rig.Large, 9}
		var sends []*weft.Request
		for id, size := range sizes {
			sends = append(sends, r.StartSend(a, 1, id, size))
		}
		claims := []*weft.Claim{claimOne(r, from, 8), claimOne(r, from, rig.Large), claimOne(r, from, 9)}
		for _, i := range []int{1, 2, 0} {
			claims[i].Release()
		}
		for id, size := range sizes {
			recvAllocated(r, from, id, size)
		}
		r.Wait(sends...)
	})
}

// An ordinary receive would move up to the earlier message, which this one's buffer is too small for.
func TestReceiveOfAClaimedMessageKeepsItWhenAnEarlierOneComesBack(t *testing.T) {
	onClaimSources(t, func(r *rig.Rig, a, _ *weft.Endpoint, from claimSource) {
		sends := []*weft.Request{r.StartSend(a, 1, 1, rig.Large+1), r.StartSend(a, 1, 2, rig.Large)}
		first, second := claimOne(r, from, rig.Large+1), claimOne(r, from, rig.Large)
		rx := &rig.Receive{Buf: make([]byte, rig.Large)}
		r.OK(second.StartRecv(&rx.Request, weft.Bytes(rx.Buf)))
		first.Release()
		r.Got(rx, 2, rig.Large)
		recvAllocated(r, from, 1, rig.Large+1)
		r.Wait(sends...)
	})
}

func TestCancelledReceiveLeavesItsMessageClaimed(t *testing.T) {
	onClaimSources(t, func(r *rig.Rig, a, _ *weft.Endpoint, from claimSource) {
		tx := r.StartSend(a, 1, 1, rig.Large)
		c := claimOne(r, from, rig.Large)
		var rx weft.Request
		buf := make([]byte, c.Len)
		r.OK(c.StartRecv(&rx, weft.Bytes(buf)))
		rx.Cancel()
		st, err := rx.Wait(r.Ctx)
		if err != nil {
			r.Is(err, context.Canceled)
			nothingWaits(r, from)
			st, err = c.Recv(r.Ctx, weft.Bytes(buf))
		}
		r.OK(err)
		r.Holds(st, buf, 1, rig.Large)
		r.Wait(tx)
	})
}

func TestClaimedMessagesCountAgainstTheLimit(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		const window = 3 // MaxUnmatched is rounded up by a batch of credit.
		_, y, a, b := r.Nodes(weft.Config{MaxUnmatched: window - 1})
		var claims []*weft.Claim
		for id := range window {
			r.Send(a, 1, id, 8)
			claims = append(claims, claimOne(r, b, 8))
		}
		tx := r.StartSend(a, 1, window, 8)
		_, err := b.Claim(r.Soon(), rig.AnyTag)
		r.Is(err, context.DeadlineExceeded, "claim of a message from", "3 claimed messages", "MaxUnmatched")
		if q := r.Snapshot(y).Endpoints[0].Queues; tx.Done() || q.Unmatched != window || q.UnmatchedBytes != window*8 {
			r.Fatalf("the queues are %+v, and the send's Done is %v", q, tx.Done())
		}
		claims[1].Discard()
		recvAllocated(r, b, window, 8)
		r.Wait(tx)
	})
}

func TestClaimedMessageMeetsTheEndOfItsSendOrEndpoint(t *testing.T) {
	for name, c := range map[string]struct {
		end          func(a, b *weft.Endpoint, send *weft.Request)
		small, large error
	}{
		"withdrawn": {func(_, _ *weft.Endpoint, send *weft.Request) { send.Cancel() }, nil, weft.ErrInterrupted},
		"peer lost": {func(a, _ *weft.Endpoint, _ *weft.Request) { a.Abort() }, nil, weft.ErrPeerLost},
		"closed":    {func(_, b *weft.Endpoint, _ *weft.Request) { _ = b.Close() }, net.ErrClosed, net.ErrClosed},
	} {
		t.Run(name, func(t *testing.T) {
			rig.OnEveryPath(t, func(r *rig.Rig) {
				a, b := r.Pair()
				r.Send(a, 1, 1, 8)
				tx := r.StartSend(a, 1, 2, rig.Large)
				small, large := claimOne(r, b, 8), claimOne(r, b, rig.Large)
				c.end(a, b, tx)
				if _, err := tx.Wait(r.Ctx); err == nil {
					r.Fatal("the send of a message that was never received has succeeded")
				}
				_, err := large.Recv(r.Ctx, weft.Bytes(make([]byte, rig.Large)))
				r.Is(err, c.large)
				if c.small == nil {
					recvClaimed(r, small, 1)
					return
				}
				_, err = small.Recv(r.Ctx, weft.Bytes(make([]byte, 8)))
				r.Is(err, c.small)
			})
		})
	}
}

func TestClaimedMessageOutlastsThePeersClose(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		r.Send(a, 1, 1, 8)
		c := claimOne(r, b, 8)
		r.OK(a.Close())
		if _, _, err := b.RecvAlloc(r.Ctx, rig.AnyTag); err != io.EOF { //nolint:errorlint // It must be bare.
			r.Fatalf("got %v, want io.EOF", err)
		}
		recvClaimed(r, c, 1)
	})
}

func TestNodeSeesNothingThatIsReleasedBehindALostMessage(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		_, y, a, b := r.Nodes(weft.Config{})
		r.StartSend(a, 1, 1, rig.Large)
		r.Send(a, 2, 2, 8)
		_, err := b.Probe(r.Ctx, weft.Match{Tag: 2})
		r.OK(err)
		large := claimOne(r, b, rig.Large)
		a.Abort()
		_, err = b.Probe(r.Ctx, weft.Match{Tag: 3})
		r.Is(err, weft.ErrPeerLost)
		large.Release()
		nothingWaits(r, y)
		_, _, err = b.RecvAlloc(r.Ctx, rig.AnyTag)
		r.Is(err, weft.ErrPeerLost)
		claimOne(r, b, 8).Release()
		nothingWaits(r, y)
		recvAllocated(r, b, 2, 8)
		nothingWaits(r, y)
	})
}

// A loop on the node must not take the close of one endpoint for that of the node.
func TestNodesRecvFuncIsInterruptedByTheCloseOfItsEndpoint(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		_, y, a, b := r.Nodes(weft.Config{})
		r.Send(a, 1, 1, 8)
		st, err := y.RecvFunc(r.Ctx, rig.AnyTag, func(size int) (weft.Buffer, error) {
			r.Says(y, "receive for tag 1", "8 bytes is being allocated")
			b.Abort()
			return weft.Bytes(make([]byte, size)), nil
		})
		r.Is(err, weft.ErrInterrupted)
		if errors.Is(err, net.ErrClosed) || st.Peer != b {
			r.Fatalf("got %+v and %v", st, err)
		}
	})
}

func refusedClaim(r *rig.Rig, st weft.Status, err error) *weft.Claim {
	r.Helper()
	var refused *weft.AllocError
	if !errors.As(err, &refused) || refused.Claim.Status != st {
		r.Fatalf("got %+v and %v, want an AllocError for that message", st, err)
	}
	return refused.Claim
}

func TestMessageWithoutMemoryStaysClaimedAndTheNextGoesOn(t *testing.T) {
	errFull := errors.New("the pool is empty")
	oversize := weft.Vector(slices.Repeat([][]byte{make([]byte, 1<<20)}, 1025)...)
	onClaimSources(t, func(r *rig.Rig, a, _ *weft.Endpoint, from claimSource) {
		var tx weft.Request
		r.OK(a.StartSend(&tx, 1, oversize))
		r.Send(a, 1, 2, 8)
		r.Send(a, 1, 3, 9)
		_, st, err := from.RecvAlloc(r.Ctx, rig.AnyTag)
		r.Is(err, weft.ErrLimit, "receive from", "at most 1 GiB", "stays claimed")
		first := refusedClaim(r, st, err)
		st, err = from.RecvFunc(r.Ctx, rig.AnyTag, func(int) (weft.Buffer, error) { return weft.Buffer{}, errFull })
		r.Is(err, errFull)
		second := refusedClaim(r, st, err)
		recvAllocated(r, from, 3, 9)
		recvClaimed(r, second, 2)
		first.Discard()
		r.Wait(&tx)
	})
}

func TestAllocatorThatPanicsOrGivesUpConsumesNothing(t *testing.T) {
	onClaimSources(t, func(r *rig.Rig, a, _ *weft.Endpoint, from claimSource) {
		r.Send(a, 1, 1, 8)
		r.Send(a, 1, 2, 9)
		func() {
			defer func() {
				if p := recover(); p != "out of order" {
					r.Fatalf("recovered %v", p)
				}
			}()
			_, _ = from.RecvFunc(r.Ctx, rig.AnyTag, func(int) (weft.Buffer, error) { panic("out of order") })
		}()
		ctx, cancel := context.WithCancel(r.Ctx)
		defer cancel()
		_, err := from.RecvFunc(ctx, rig.AnyTag, func(int) (weft.Buffer, error) {
			cancel()
			return weft.Buffer{}, ctx.Err()
		})
		r.Is(err, context.Canceled)
		_, err = from.RecvFunc(r.Ctx, rig.AnyTag, nil)
		r.Is(err, nil, "Allocator is nil")
		recvAllocated(r, from, 1, 8)
		_, err = from.RecvFunc(r.Ctx, rig.AnyTag, func(int) (weft.Buffer, error) { return weft.Buffer{}, nil })
		r.Is(err, weft.ErrTruncated)
		nothingWaits(r, from)
	})
}

func TestImpatientRecvAllocGetsEveryMessageOnceAndInOrder(t *testing.T) {
	onClaimSources(t, func(r *rig.Rig, a, _ *weft.Endpoint, from claimSource) {
		sizes := []int{rig.Large, 8, 200_000}
		var sends []*weft.Request
		for id, size := range sizes {
			sends = append(sends, r.StartSend(a, 1, id, size))
		}
		for id, size := range sizes {
			var data []byte
			st, err := r.Insist(nil, func(limit time.Duration) (st weft.Status, err error) {
				ctx, cancel := context.WithTimeout(r.Ctx, limit)
				defer cancel()
				data, st, err = from.RecvAlloc(ctx, rig.AnyTag)
				return st, err
			})
			r.OK(err)
			r.Holds(st, data, id, size)
		}
		r.Wait(sends...)
	})
}

func TestRecvFuncStaysOnceALaterMessageHasPassedItsOwn(t *testing.T) {
	onClaimSources(t, func(r *rig.Rig, a, b *weft.Endpoint, from claimSource) {
		tx := r.StartSend(a, 1, 1, rig.Large)
		ctx, cancel := context.WithCancel(r.Ctx)
		defer cancel()
		buf := make([]byte, rig.Large)
		st, err := from.RecvFunc(ctx, rig.AnyTag, func(int) (weft.Buffer, error) {
			later := r.StartRecv(b, rig.AnyTag, 8)
			r.Send(a, 1, 2, 8)
			r.Got(later, 2, 8)
			cancel()
			return weft.Bytes(buf), nil
		})
		r.OK(err)
		r.Holds(st, buf, 1, rig.Large)
		r.Wait(tx)
	})
}

func TestZeroClaimHoldsNothing(t *testing.T) {
	r := rig.New(t, "")
	for _, c := range []*weft.Claim{nil, {}} {
		c.Release()
		c.Discard()
		_, err := c.Recv(r.Ctx, weft.Buffer{})
		r.Is(err, nil, "holds no message")
		r.Is(c.StartRecv(new(weft.Request), weft.Buffer{}), nil, "holds no message")
	}
}

func TestRecvFuncDoesNotAllocate(t *testing.T) {
	if sys.Race {
		t.Skip("the race detector makes pools drop things")
	}
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		a, b := r.Pair()
		buf := weft.Bytes(make([]byte, 100))
		allocations := rig.Allocations(100, func() {
			sent := a.Send(r.Ctx, 1, buf)
			_, err := b.RecvFunc(r.Ctx, rig.AnyTag, func(int) (weft.Buffer, error) { return buf, nil })
			r.OK(cmp.Or(sent, err))
		})
		if allocations > 0 {
			r.Errorf("%v allocations for each message", allocations)
		}
	})
}
