package weft_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"runtime"
	"testing"
	"time"
	"weak"

	"github.com/weftcomm/weft"
)

func word(v uint64) weft.Buffer { return weft.Bytes(binary.LittleEndian.AppendUint64(nil, v)) }

// Guarantee 3. The data and the flag are in regions of either kind, so on shared
// memory one may be mapped and the other not.
func TestNoFlagIsSeenBeforeItsData(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		data, remote := x.share(300_000, weft.CanWrite)
		for _, allocated := range []bool{true, false} {
			flags := x.region(x.owner, allocated, 8, allRights)
			flag := x.attach(x.a, flags.Key())
			for round := 1; round <= 200; round++ {
				size, n := []int{8, 100, 40_000, 300_000, 1}[round%5], uint64(round)
				buf := weft.Bytes(payload(round, size))
				sent := async(func() error {
					if round%4 == 0 {
						return remote.PutSignal(x.ctx, 0, buf, weft.Signal{In: flag, Value: n})
					}
					if err := remote.StartPut(new(weft.Request), 0, buf); err != nil {
						return err
					}
					switch err := x.a.Fence(x.ctx); {
					case err != nil:
						return err
					case round%4 == 1:
						return flag.Put(x.ctx, 0, word(n))
					case round%4 == 2:
						return flag.Atomic(x.ctx, 0, weft.Atomic{Op: weft.AtomicSwap, Value: n})
					}
					return x.a.Send(x.ctx, 1, weft.Buffer{})
				})
				if round%4 == 3 {
					x.recv(x.b, 1, 0, 0)
				} else {
					_, err := flags.WaitUntil(x.ctx, 0, weft.Condition{Is: weft.Equal, Value: n})
					x.ok(err)
				}
				x.same(fmt.Sprint("the data of round ", round), data.Bytes()[:size], payload(round, size))
				x.ok(<-sent)
			}
		}
	})
}

func TestFenceKeepsAPutBehindAGet(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		region, remote := x.share(large, allRights)
		copy(region.Bytes(), payload(1, large))
		var get weft.Request
		got := make([]byte, large)
		x.ok(remote.StartGet(&get, 0, weft.Bytes(got)))
		x.ok(x.a.Fence(x.ctx))
		x.ok(remote.Put(x.ctx, large-8, word(0)))
		x.wait(&get)
		x.same("the get", got, payload(1, large))
	})
}

func TestWaitUntilCompares(t *testing.T) {
	r := newRig(t, "")
	region := r.region(r.open(weft.Config{}), true, 16, allRights)
	const high = 1 << 31 // a signed comparison would get it wrong
	binary.LittleEndian.PutUint64(region.Bytes()[8:], 1<<63|high)
	for is, want := range map[weft.Comparison][3]bool{ // against a lower, an equal and a higher value
		weft.Equal: {false, true, false}, weft.NotEqual: {true, false, true},
		weft.Less: {false, false, true}, weft.LessOrEqual: {false, true, true},
		weft.Greater: {true, false, false}, weft.GreaterOrEqual: {true, true, false},
	} {
		for size, value := range map[int]uint64{4: high, 8: 1<<63 | high} {
			for i, against := range []uint64{1, value, value + 1} {
				ctx, cancel := context.WithTimeout(r.ctx, time.Millisecond)
				got, err := region.WaitUntil(ctx, 8, weft.Condition{Is: is, Value: against, Size: size})
				cancel()
				if !want[i] {
					r.is(err, context.DeadlineExceeded)
				} else {
					r.ok(err)
					if got != value {
						t.Fatalf("the word is %#x, not %#x", got, value)
					}
				}
			}
		}
	}
	stranger, _ := r.pair()
	for words, c := range map[string]struct {
		at int
		weft.Condition
	}{
		"not aligned": {4, weft.Condition{Is: weft.Equal}}, "out of bounds": {16, weft.Condition{Is: weft.Equal}},
		"comparison is 0": {}, "4 or 8": {0, weft.Condition{Is: weft.Equal, Size: 3}},
		"does not fit": {0, weft.Condition{Is: weft.Equal, Size: 4, Value: 1 << 32}},
		"another node": {0, weft.Condition{Is: weft.Equal, From: stranger}},
	} {
		_, err := region.WaitUntil(r.ctx, c.at, c.Condition)
		r.is(err, nil, words)
	}
}

func (r *rig) await(region *weft.Region, at int, c weft.Condition) <-chan error {
	return async(func() error {
		_, err := region.WaitUntil(r.ctx, at, c)
		return err
	})
}

func TestEveryWriteWakesItsSleeper(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		region, remote := x.share(large, allRights)
		one, add := word(1), weft.Atomic{Op: weft.AtomicAdd, Value: 1}
		writes := []func(at int) error{
			func(at int) error { return remote.Put(x.ctx, at, one) },
			func(at int) error { return remote.Put(x.ctx, at-100_000, weft.Bytes(payload(1, 100_008))) },
			func(at int) error { return remote.PutBatch(x.ctx, []weft.Block{{Offset: at, Buffer: one}}) },
			func(at int) error {
				return remote.PutSignal(x.ctx, 0, one, weft.Signal{Offset: at, Value: 1, Add: true})
			},
			func(at int) error { return remote.Atomic(x.ctx, at, add) },
			func(at int) error { _, err := remote.FetchAtomic(x.ctx, at, add); return err },
			func(at int) error { _, err := region.Atomic(at, add); return err },
		}
		var sleepers []<-chan error
		for i := range writes {
			sleepers = append(sleepers, x.await(region, (i+1)*200_000, weft.Condition{Is: weft.NotEqual}))
		}
		for i, write := range writes {
			time.Sleep(moment / 6)
			if len(sleepers[i]) > 0 {
				x.Fatalf("wait %d ended before its write", i)
			}
			x.ok(write((i + 1) * 200_000))
			x.ok(<-sleepers[i])
		}
	})
}

// Each write comes at about the moment when its waiter stops spinning.
func TestNoWakeUpIsLost(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		region, remote := x.share(8, allRights)
		for round := uint64(1); round <= 300; round++ {
			woken := x.await(region, 0, weft.Condition{Is: weft.Equal, Value: round})
			for began := time.Now(); time.Since(began) < time.Duration(round*round*4); {
				continue
			}
			x.ok(remote.Put(x.ctx, 0, word(round)))
			x.ok(<-woken)
		}
	})
}

// Guarantee 4.
func TestWaitUntilEndsWithWhatItWaitsOn(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		region, remote := x.share(16, allRights)
		a2, b2 := x.join(x.open(weft.Config{}), x.owner)
		never := func(from *weft.Endpoint) <-chan error {
			return x.await(region, 0, weft.Condition{Is: weft.NotEqual, From: from})
		}
		closed, lost, anyone := never(x.b), never(b2), never(nil)
		time.Sleep(moment)
		x.ok(remote.Put(x.ctx, 8, word(1)))
		x.ok(x.a.Close())
		x.is(<-closed, io.EOF)
		x.is(<-never(x.b), io.EOF)
		x.ok(<-x.await(region, 8, weft.Condition{Is: weft.NotEqual, From: x.b})) // what it wrote still counts
		a2.Abort()
		x.is(<-lost, weft.ErrPeerLost)
		if len(anyone) > 0 {
			x.Fatal("a wait for any peer ended with one")
		}
		x.ok(region.Close())
		x.is(<-anyone, net.ErrClosed)
		x.is(<-never(nil), net.ErrClosed)
	})
}

func TestFlushWaitsForACancelledFetch(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		region, remote := x.share(8, allRights)
		for round := uint64(1); round <= 50; round++ {
			var req weft.Request
			x.ok(remote.StartAtomic(&req, 0, weft.Atomic{Op: weft.AtomicAdd, Value: 1}, new(uint64)))
			req.Cancel()
			x.ok(x.a.Flush(x.ctx))
			if now, err := region.Atomic(0, weft.Atomic{Op: weft.AtomicOr}); err != nil || now != round {
				x.Fatalf("after %d adds and a flush the word is %d, %v", round, now, err)
			}
		}
	})
}

func TestWordFromAVectorLandsInOnePiece(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		region, remote := x.share(8, allRights)
		puts := 500
		if x.mapped() {
			puts = 50_000 // they take next to no time
		}
		written := async(func() (err error) {
			for i := 0; i < puts && err == nil; i++ {
				half := []byte{byte(i), byte(i), byte(i), byte(i)}
				err = remote.Put(x.ctx, 0, weft.Vector(half, half))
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
		x.ok(<-written)
	})
}

// Guarantee 2: the node does not keep a buffer from the collector.
func TestSentBufferCanBeCollected(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		a, b := r.pair()
		rx := r.startRecv(b, anyTag, large)
		buf := payload(1, large)
		sent := weak.Make(&buf[0])
		r.ok(a.Send(r.ctx, 1, weft.Vector(buf[:large/2], buf[large/2:])))
		r.got(rx, 1, large)
		r.eventually("the buffer is collected", func() bool {
			runtime.GC()
			return sent.Value() == nil
		})
	})
}
