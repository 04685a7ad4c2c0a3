package conformance

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"runtime"
	"testing"
	"time"
	"weak"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// Guarantee 3. The data and the flag are in regions of either kind, so on shared
// memory one may be mapped and the other not.
func TestNoFlagIsSeenBeforeItsData(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		data, remote := x.Share(300_000, weft.CanWrite)
		for _, allocated := range []bool{true, false} {
			flags := x.Region(x.Owner, allocated, 8, rig.AllRights)
			flag := x.Attach(x.A, flags.Key())
			for round := 1; round <= 200; round++ {
				size, n := []int{8, 100, 40_000, 300_000, 1}[round%5], uint64(round)
				buf := weft.Bytes(rig.Payload(round, size))
				sent := rig.Async(func() error {
					if round%4 == 0 {
						return remote.PutSignal(x.Ctx, 0, buf, weft.Signal{In: flag, Value: n})
					}
					if err := remote.StartPut(new(weft.Request), 0, buf); err != nil {
						return err
					}
					switch err := x.A.Fence(x.Ctx); {
					case err != nil:
						return err
					case round%4 == 1:
						return flag.Put(x.Ctx, 0, rig.Word(n))
					case round%4 == 2:
						return flag.Atomic(x.Ctx, 0, weft.Atomic{Op: weft.AtomicSwap, Value: n})
					}
					return x.A.Send(x.Ctx, 1, weft.Buffer{})
				})
				if round%4 == 3 {
					x.Recv(x.B, 1, 0, 0)
				} else {
					_, err := flags.WaitUntil(x.Ctx, 0, weft.Condition{Is: weft.Equal, Value: n})
					x.OK(err)
				}
				x.Same(fmt.Sprint("the data of round ", round), data.Bytes()[:size], rig.Payload(round, size))
				x.OK(<-sent)
			}
		}
	})
}

func TestFenceKeepsAPutBehindAGet(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, remote := x.Share(rig.Large, rig.AllRights)
		copy(region.Bytes(), rig.Payload(1, rig.Large))
		var get weft.Request
		got := make([]byte, rig.Large)
		x.OK(remote.StartGet(&get, 0, weft.Bytes(got)))
		x.OK(x.A.Fence(x.Ctx))
		x.OK(remote.Put(x.Ctx, rig.Large-8, rig.Word(0)))
		x.Wait(&get)
		x.Same("the get", got, rig.Payload(1, rig.Large))
	})
}

func TestWaitUntilCompares(t *testing.T) {
	r := rig.New(t, "")
	region := r.Region(r.Open(weft.Config{}), true, 16, rig.AllRights)
	const high = 1 << 31 // a signed comparison would get it wrong
	binary.LittleEndian.PutUint64(region.Bytes()[8:], 1<<63|high)
	for is, want := range map[weft.Comparison][3]bool{ // against a lower, an equal and a higher value
		weft.Equal: {false, true, false}, weft.NotEqual: {true, false, true},
		weft.Less: {false, false, true}, weft.LessOrEqual: {false, true, true},
		weft.Greater: {true, false, false}, weft.GreaterOrEqual: {true, true, false},
	} {
		for size, value := range map[int]uint64{4: high, 8: 1<<63 | high} {
			for i, against := range []uint64{1, value, value + 1} {
				ctx, cancel := context.WithTimeout(r.Ctx, time.Millisecond)
				got, err := region.WaitUntil(ctx, 8, weft.Condition{Is: is, Value: against, Size: size})
				cancel()
				if !want[i] {
					r.Is(err, context.DeadlineExceeded)
				} else {
					r.OK(err)
					if got != value {
						t.Fatalf("the word is %#x, not %#x", got, value)
					}
				}
			}
		}
	}
	stranger, _ := r.Pair()
	for words, c := range map[string]struct {
		at int
		weft.Condition
	}{
		"not aligned": {4, weft.Condition{Is: weft.Equal}}, "out of bounds": {16, weft.Condition{Is: weft.Equal}},
		"comparison is 0": {}, "4 or 8": {0, weft.Condition{Is: weft.Equal, Size: 3}},
		"does not fit": {0, weft.Condition{Is: weft.Equal, Size: 4, Value: 1 << 32}},
		"another node": {0, weft.Condition{Is: weft.Equal, From: stranger}},
	} {
		_, err := region.WaitUntil(r.Ctx, c.at, c.Condition)
		r.Is(err, nil, words)
	}
}

func TestEveryWriteWakesItsSleeper(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, remote := x.Share(rig.Large, rig.AllRights)
		one, add := rig.Word(1), weft.Atomic{Op: weft.AtomicAdd, Value: 1}
		writes := []func(at int) error{
			func(at int) error { return remote.Put(x.Ctx, at, one) },
			func(at int) error { return remote.Put(x.Ctx, at-100_000, weft.Bytes(rig.Payload(1, 100_008))) },
			func(at int) error { return remote.PutBatch(x.Ctx, []weft.Block{{Offset: at, Buffer: one}}) },
			func(at int) error {
				return remote.PutSignal(x.Ctx, 0, one, weft.Signal{Offset: at, Value: 1, Add: true})
			},
			func(at int) error { return remote.Atomic(x.Ctx, at, add) },
			func(at int) error { _, err := remote.FetchAtomic(x.Ctx, at, add); return err },
			func(at int) error { _, err := region.Atomic(at, add); return err },
		}
		var sleepers []<-chan error
		for i := range writes {
			sleepers = append(sleepers, x.Await(region, (i+1)*200_000, weft.Condition{Is: weft.NotEqual}))
		}
		for i, write := range writes {
			time.Sleep(rig.Moment / 6)
			if len(sleepers[i]) > 0 {
				x.Fatalf("wait %d ended before its write", i)
			}
			x.OK(write((i + 1) * 200_000))
			x.OK(<-sleepers[i])
		}
	})
}

func TestWriteToTheEndOfAWordWakesItsSleeperInAnUnalignedRegion(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		_, owner, a, _ := r.Nodes(weft.Config{})
		region, err := owner.Register(weft.Bytes(make([]byte, 64)[4:]), weft.CanWrite)
		r.OK(err)
		woken := rig.Async(func() error {
			_, err := region.WaitUntil(r.Ctx, 4, weft.Condition{Is: weft.NotEqual})
			return cmp.Or(err, r.Ctx.Err())
		})
		remote := r.Attach(a, region.Key())
		time.Sleep(rig.Moment)
		r.OK(remote.Put(r.Ctx, 8, weft.Bytes([]byte{1, 1, 1, 1})))
		r.OK(<-woken)
	})
}

// Each write comes at about the moment when its waiter stops spinning.
func TestNoWakeUpIsLost(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, remote := x.Share(8, rig.AllRights)
		for round := uint64(1); round <= 300; round++ {
			woken := x.Await(region, 0, weft.Condition{Is: weft.Equal, Value: round})
			for began := time.Now(); time.Since(began) < time.Duration(round*round*4); {
				continue
			}
			x.OK(remote.Put(x.Ctx, 0, rig.Word(round)))
			x.OK(<-woken)
		}
	})
}

// Writers race each other and the owner's look at what they have written, in two regions at once.
func TestEachOfManySleepersIsWokenByItsOwnWord(t *testing.T) {
	const words, writers, rounds = 64, 4, 5
	onEveryRegion(t, func(x *rig.Access) {
		var tasks errgroup.Group
		for range 2 {
			region, remote := x.Share(8*words, rig.AllRights)
			seen := make([]chan struct{}, words)
			for word := range seen {
				seen[word] = make(chan struct{}, 1)
				tasks.Go(func() (err error) {
					defer close(seen[word])
					for round := uint64(1); round <= rounds && err == nil; round++ {
						_, err = region.WaitUntil(x.Ctx, 8*word, weft.Condition{Is: weft.Equal, Value: round})
						err = cmp.Or(err, x.Ctx.Err()) // A wait that the context ends succeeds if its word is right.
						seen[word] <- struct{}{}
					}
					return err
				})
			}
			for writer := range writers {
				tasks.Go(func() (err error) {
					for i := writer; i < rounds*words && err == nil; i += writers {
						err = remote.Atomic(x.Ctx, 8*(i%words), weft.Atomic{Op: weft.AtomicAdd, Value: 1})
						<-seen[i%words]
					}
					return err
				})
			}
		}
		x.OK(tasks.Wait())
	})
}

// Guarantee 4.
func TestWaitUntilEndsWithWhatItWaitsOn(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, remote := x.Share(16, rig.AllRights)
		a2, b2 := x.Join(x.Open(weft.Config{}), x.Owner)
		never := func(from *weft.Endpoint) <-chan error {
			return x.Await(region, 0, weft.Condition{Is: weft.NotEqual, From: from})
		}
		closed, lost, anyone := never(x.B), never(b2), never(nil)
		time.Sleep(rig.Moment)
		x.OK(remote.Put(x.Ctx, 8, rig.Word(1)))
		x.OK(x.A.Close())
		x.Is(<-closed, io.EOF)
		x.Is(<-never(x.B), io.EOF)
		x.OK(<-x.Await(region, 8, weft.Condition{Is: weft.NotEqual, From: x.B})) // what it wrote still counts
		a2.Abort()
		x.Is(<-lost, weft.ErrPeerLost)
		if len(anyone) > 0 {
			x.Fatal("a wait for any peer ended with one")
		}
		x.OK(region.Close())
		x.Is(<-anyone, net.ErrClosed)
		x.Is(<-never(nil), net.ErrClosed)
	})
}

func TestFlushWaitsForACancelledFetch(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, remote := x.Share(8, rig.AllRights)
		for round := uint64(1); round <= 50; round++ {
			var req weft.Request
			x.OK(remote.StartAtomic(&req, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1}, new(uint64)))
			req.Cancel()
			x.OK(x.A.Flush(x.Ctx))
			if now, err := region.Atomic(0, weft.Atomic{Op: weft.AtomicOr}); err != nil || now != round {
				x.Fatalf("after %d adds and a flush the word is %d, %v", round, now, err)
			}
		}
	})
}

func TestWordFromAVectorLandsInOnePiece(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, remote := x.Share(8, rig.AllRights)
		puts := 500
		if isMapped(x) {
			puts = 50_000 // they take next to no time
		}
		written := rig.Async(func() (err error) {
			for i := 0; i < puts && err == nil; i++ {
				half := []byte{byte(i), byte(i), byte(i), byte(i)}
				err = remote.Put(x.Ctx, 0, weft.Vector(half, half))
			}
			return err
		})
		for looks := 1; len(written) == 0; looks++ {
			if looks%64 == 0 {
				runtime.Gosched()
			}
			if w, err := region.Atomic(0, weft.Atomic{Op: weft.AtomicAdd}); err != nil || w>>32 != w<<32>>32 {
				x.Fatalf("the word is %#x, %v", w, err)
			}
		}
		x.OK(<-written)
	})
}

// Guarantee 2: the node does not keep a buffer from the collector.
func TestSentBufferCanBeCollected(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		a, b := r.Pair()
		rx := r.StartRecv(b, rig.AnyTag, rig.Large)
		buf := rig.Payload(1, rig.Large)
		sent := weak.Make(&buf[0])
		r.OK(a.Send(r.Ctx, 1, weft.Vector(buf[:rig.Large/2], buf[rig.Large/2:])))
		r.Got(rx, 1, rig.Large)
		r.Eventually("the buffer is collected", func() bool {
			runtime.GC()
			return sent.Value() == nil
		})
	})
}
