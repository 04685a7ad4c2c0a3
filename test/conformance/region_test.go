package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// onEveryRegion runs a case on every path, with both kinds of region.
func onEveryRegion(t *testing.T, test func(*rig.Access)) {
	t.Helper()
	for name, allocated := range map[string]bool{"allocated": true, "registered": false} {
		t.Run(name, func(t *testing.T) { rig.OnEveryPath(t, func(r *rig.Rig) { test(rig.NewAccess(r, allocated)) }) })
	}
}

func isMapped(x *rig.Access) bool { return x.Allocated && x.Path == "shm" }

func TestPutAndGetMoveExactlyTheirBytes(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, remote := x.Share(rig.Large+100, rig.AllRights)
		want := make([]byte, rig.Large+100)
		for id, size := range append(edgeSizes(), 4, rig.Large) {
			if size > rig.Large {
				continue
			}
			at, data := id%50*2, rig.Payload(id, size)
			copy(want[at:], data)
			out, got := weft.Bytes(data), make([]byte, size)
			in := weft.Bytes(got)
			if id%3 == 0 {
				out, in = weft.Vector(data[:size/3], nil, data[size/3:]), weft.Vector(got[:size/2], got[size/2:])
			}
			var req weft.Request
			if id%2 == 0 {
				x.OK(remote.Put(x.Ctx, at, out))
			} else {
				x.OK(remote.StartPut(&req, at, out))
				st, err := req.Wait(x.Ctx)
				x.OK(err)
				if st.Len != size || st.Peer != x.A {
					x.Fatalf("a put of %d bytes has the status %+v", size, st)
				}
			}
			clear(data) // guarantee 3: the buffer is free
			x.OK(x.A.Flush(x.Ctx))
			x.Same(fmt.Sprint("the region after a put of ", size), region.Bytes(), want)
			if id%2 == 0 {
				x.OK(remote.StartGet(&req, at, in))
				x.Wait(&req)
			} else {
				x.OK(remote.Get(x.Ctx, at, in))
			}
			x.Same(fmt.Sprint("a get of ", size), got, rig.Payload(id, size))
		}
	})
}

// Guarantee 9.
func TestRemoteSaysWhetherItIsMapped(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, remote := x.Share(10_000, weft.CanWrite)
		if x.Allocated && !mem.Aligned(region.Bytes(), os.Getpagesize()) || len(region.Bytes()) != 10_000 {
			x.Fatal("the region is misaligned or has the wrong size")
		}
		x.OK(remote.Put(x.Ctx, 0, weft.Bytes([]byte{1})))
		mapped, why := remote.Mapped()
		served := x.A.Stats().Served + x.A.Stats().RDMA.Native
		if mapped != isMapped(x) || mapped != (why == "") || mapped != (served == 0) {
			x.Fatalf("mapped is %v because of %q, and %d operations were served", mapped, why, served)
		}
		if remote.Len() != 10_000 || remote.Rights() != weft.CanWrite {
			x.Fatalf("the remote has %d bytes and the rights %v", remote.Len(), remote.Rights())
		}
	})
}

func TestBoundsAndRightsAreErrorsAtTheInitiator(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		const size = 4096
		var req weft.Request
		eight, add := weft.Bytes(rig.Payload(1, 8)), weft.Atomic{Op: weft.AtomicAdd, Value: 1}
		operations := func(m *weft.Remote, at int) map[weft.Rights][]error {
			blocks := []weft.Block{{Offset: 64, Buffer: eight}, {Offset: at, Buffer: eight}}
			_, fetch := m.FetchAtomic(x.Ctx, at, add)
			return map[weft.Rights][]error{
				weft.CanWrite: {m.Put(x.Ctx, at, eight), m.PutBatch(x.Ctx, blocks), m.StartPut(new(weft.Request), at, eight)},
				weft.CanRead: {
					m.Get(x.Ctx, at, weft.Bytes(make([]byte, 8))),
					m.GetBatch(x.Ctx, []weft.Block{{Offset: at, Buffer: weft.Bytes(make([]byte, 8))}}),
				},
				weft.CanAtomic: {fetch, m.Atomic(x.Ctx, at, add)},
			}
		}
		region, remote := x.Share(size, rig.AllRights)
		for _, at := range []int{size, size + 8, -8, math.MaxInt - 7, math.MinInt} {
			for _, errs := range operations(remote, at) {
				for _, err := range errs {
					x.Is(err, weft.ErrAccess, "out of bounds", "4096", fmt.Sprint(at))
				}
			}
			x.Is(remote.PutSignal(x.Ctx, 0, eight, weft.Signal{Offset: at}), weft.ErrAccess)
			x.Is(remote.PutSignal(x.Ctx, at, eight, weft.Signal{Value: 1}), weft.ErrAccess)
		}
		x.Is(remote.StartGet(&req, size-7, eight), weft.ErrAccess)
		x.OK(x.A.Flush(x.Ctx))
		x.Same("the region after refused writes", region.Bytes(), make([]byte, size))
		x.OK(remote.Put(x.Ctx, size-8, eight))
		x.OK(remote.Put(x.Ctx, size, weft.Buffer{}))

		for rights := weft.CanRead; rights <= rig.AllRights; rights++ {
			_, remote := x.Share(size, rights)
			for need, errs := range operations(remote, 8) {
				for _, err := range errs {
					if rights&need != 0 {
						x.OK(err)
					} else {
						x.Is(err, weft.ErrAccess, "needs the "+need.String(), "has "+rights.String())
					}
				}
			}
			x.OK(x.A.Flush(x.Ctx))
		}
	})
}

func TestBadRegionsAreRefused(t *testing.T) {
	r := rig.New(t, "")
	n := r.Open(weft.Config{})
	refused := func(_ *weft.Region, err error) error { return err }
	r.Is(refused(n.Allocate(-1, rig.AllRights)), nil, "-1")
	r.Is(refused(n.Allocate(1<<41, rig.AllRights)), weft.ErrLimit, "1099511627776")
	r.Is(refused(n.Allocate(8, 0)), nil, "CanRead")
	r.Is(refused(n.Allocate(8, 9)), nil, "0x9")
	r.Is(refused(n.Register(weft.Vector([]byte{1}, []byte{2}), weft.CanRead)), nil, "one slice")
	r.Is(refused(n.Register(weft.Bytes(make([]byte, 64)[4:]), rig.AllRights)), weft.ErrAccess, "aligned")
	r.Region(n, true, 0, rig.AllRights)

	// The memory outlives its node, so that deferred closes may run in any order.
	region := r.Region(n, true, 8, rig.AllRights)
	r.OK(n.Close())
	region.Bytes()[0] = 1
	r.Is(refused(n.Allocate(8, rig.AllRights)), net.ErrClosed)
	r.OK(region.Close())
	r.Is(region.Close(), net.ErrClosed)
}

func TestOnlyTheKeyOpensARegion(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, _ := x.Share(64, rig.AllRights)
		key := region.Key()
		otherNodesKey := x.Region(x.Open(weft.Config{}), x.Allocated, 64, rig.AllRights).Key()
		wrong := [][]byte{nil, key[:len(key)-1], append(slices.Clone(key), 0), otherNodesKey}
		for bit := range 8 * len(key) {
			near := slices.Clone(key)
			near[bit/8] ^= 1 << (bit % 8)
			wrong = append(wrong, near)
		}
		for _, k := range wrong {
			_, err := x.A.Attach(x.Ctx, k)
			x.Is(err, weft.ErrKeyRefused)
		}
		// The key is plain bytes, and serves any peer.
		other, _ := x.Join(x.Open(weft.Config{}), x.Owner)
		x.OK(x.Attach(other, []byte(string(key))).Put(x.Ctx, 0, weft.Bytes([]byte{7})))
		x.OK(other.Flush(x.Ctx))
		x.Same("the region", region.Bytes()[:1], []byte{7})
	})
}

func TestKeysShareNoPattern(t *testing.T) {
	r := rig.New(t, "")
	n := r.Open(weft.Config{})
	const keys = 2000
	ones := make([]int, 8*len(r.Region(n, false, 8, rig.AllRights).Key()))
	for range keys {
		key := r.Region(n, false, 8, rig.AllRights).Key()
		for bit := range ones {
			ones[bit] += int(key[bit/8] >> (bit % 8) & 1)
		}
	}
	// A fair bit is outside these bounds less than once in 10^18 runs.
	if fair := len(slices.DeleteFunc(ones, func(n int) bool { return n < keys*4/10 || n > keys*6/10 })); fair != 184 {
		t.Fatalf("%d bits of a key are fair", fair)
	}
}

func TestClosedRegionRefusesItsKey(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, remote := x.Share(4096, rig.AllRights)
		_, other := x.Share(4096, rig.AllRights)
		key, eight := region.Key(), weft.Bytes(rig.Payload(1, 8))
		x.OK(region.Close())
		_, err := x.A.Attach(x.Ctx, key)
		x.Is(err, weft.ErrKeyRefused, "closed")
		_, err = remote.FetchAtomic(x.Ctx, 0, weft.Atomic{Op: weft.AtomicAdd})
		for _, err := range []error{
			err, remote.Put(x.Ctx, 0, eight), remote.Get(x.Ctx, 0, eight), remote.PutBatch(x.Ctx, []weft.Block{{Buffer: eight}}),
			remote.PutSignal(x.Ctx, 8, eight, weft.Signal{In: other, Value: 1}),
			other.PutSignal(x.Ctx, 8, eight, weft.Signal{In: remote}),
		} {
			x.Is(err, weft.ErrKeyRefused, "closed")
		}
		signal, err := other.FetchAtomic(x.Ctx, 0, weft.Atomic{Op: weft.AtomicOr})
		x.OK(err)
		if signal != 0 {
			x.Fatal("a put that failed gave its signal")
		}
		x.OK(x.A.Flush(x.Ctx))

		x.OK(other.Close())
		x.Is(other.Put(x.Ctx, 0, eight), net.ErrClosed)
		x.Is(other.Close(), net.ErrClosed)
		x.Talks(x.A, x.B)
	})
}

// The owner closes in the middle of a stream of operations, and then uses the
// memory for something else. An allocated region's is unmapped, so a late
// access would crash the test.
func TestNothingLandsAfterClose(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		for round, size := range []int{8, 8, 3000, 70_000, rig.Large, rig.Large, rig.Large, 8, 70_000, rig.Large} {
			region, remote := x.Share(rig.Large, rig.AllRights)
			data, got := bytes.Repeat([]byte{1}, size), make([]byte, size)
			ended := rig.Async(func() (err error) {
				for err == nil {
					err = remote.PutSignal(x.Ctx, 0, weft.Bytes(data), weft.Signal{Offset: rig.Large &^ 63, Value: 1})
					if err == nil && round%2 == 0 {
						err = remote.Get(x.Ctx, 0, weft.Bytes(got))
						if err == nil && bytes.IndexByte(got, rig.Poison) >= 0 {
							err = errors.New("a get read the memory after its region had closed")
						}
					}
				}
				return err
			})
			_, err := region.WaitUntil(x.Ctx, rig.Large&^63, weft.Condition{Is: weft.NotEqual})
			x.OK(err)
			time.Sleep(rand.N(500 * time.Microsecond))
			x.OK(region.Close())
			if !x.Allocated {
				copy(region.Bytes(), bytes.Repeat([]byte{rig.Poison}, rig.Large))
			}
			x.Is(<-ended, weft.ErrKeyRefused)
			if err := x.A.Flush(x.Ctx); err != nil {
				x.Is(err, weft.ErrKeyRefused, "dropped")
			}
			if !x.Allocated {
				x.Same("the memory of a closed region", region.Bytes(), bytes.Repeat([]byte{rig.Poison}, rig.Large))
			}
		}
		x.Talks(x.A, x.B)
	})
}

func TestBatchesScatterAndGather(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		for id, c := range []struct{ blocks, slot int }{{0, 8}, {1, 8}, {3, 100_000}, {5000, 4096}, {70_000, 24}} {
			region, remote := x.Share(2*c.blocks*c.slot, rig.AllRights)
			rng := rand.New(rand.NewPCG(uint64(id), 0))
			data, back, want := rig.Payload(id, c.blocks*c.slot), make([]byte, c.blocks*c.slot), make([]byte, 2*c.blocks*c.slot)
			var puts, gets []weft.Block
			for i, place := range rng.Perm(2 * c.blocks)[:c.blocks] {
				size := c.slot
				if i%4 == 1 {
					size = rng.IntN(c.slot)
					clear(data[i*c.slot+size : (i+1)*c.slot])
				}
				from, to := data[i*c.slot:][:size], back[i*c.slot:][:size]
				copy(want[place*c.slot:], from)
				puts = append(puts, weft.Block{Offset: place * c.slot, Buffer: weft.Bytes(from)})
				gets = append(gets, weft.Block{Offset: place * c.slot, Buffer: weft.Vector(to[:size/4], to[size/4:])})
			}
			var req weft.Request
			x.OK(remote.StartPutBatch(&req, puts))
			clear(puts) // the list is free at once
			x.OK(x.A.Flush(x.Ctx))
			x.Wait(&req)
			x.Same(fmt.Sprint("the region after a batch of ", c.blocks), region.Bytes(), want)
			x.OK(remote.GetBatch(x.Ctx, gets))
			x.Same(fmt.Sprint("a get of a batch of ", c.blocks), back, data)
		}
		_, remote := x.Share(8, rig.AllRights)
		x.Is(remote.PutBatch(x.Ctx, make([]weft.Block, 1<<18+1)), weft.ErrLimit, "262144")
	})
}

// More is outstanding here than the peer takes at once, in operations and in blocks.
func TestManyGetsWaitTheirTurn(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		const gets, blocks = 3000, 150_000
		region, remote := x.Share(blocks, rig.AllRights)
		copy(region.Bytes(), rig.Payload(1, blocks))
		got := make([]byte, 4*blocks)
		var requests []*weft.Request
		for i := range gets {
			requests = append(requests, new(weft.Request))
			x.OK(remote.StartGet(requests[i], i*50, weft.Bytes(got[i*50:][:50])))
		}
		for batch := 1; batch < 4; batch++ {
			list := make([]weft.Block, blocks)
			for i := range list {
				list[i] = weft.Block{Offset: i, Buffer: weft.Bytes(got[batch*blocks+i:][:1])}
			}
			requests = append(requests, new(weft.Request))
			x.OK(remote.StartGetBatch(requests[len(requests)-1], list))
		}
		x.Wait(requests...)
		x.Same("the gets", got, bytes.Repeat(rig.Payload(1, blocks), 4))
	})
}

// Guarantee 7.
func TestOneSidedOperationsFlowWhileMessagesWait(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		var last *weft.Request
		for id := range 200 {
			last = x.StartSend(x.A, 1, id, 8)
		}
		region, remote := x.Share(rig.Large, rig.AllRights)
		got := make([]byte, rig.Large)
		x.OK(remote.Put(x.Ctx, 0, weft.Bytes(rig.Payload(1, rig.Large))))
		x.OK(x.A.Fence(x.Ctx))
		x.OK(remote.Get(x.Ctx, 0, weft.Bytes(got)))
		x.Same("the get", got, rig.Payload(1, rig.Large))
		x.Same("the region", region.Bytes(), got)
		x.StillPending(last)
	})
}

// Guarantee 2.
func TestCancelledAccessLetsGoOfItsBuffer(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		const size = 4 * rig.Large
		region, remote := x.Share(size, rig.AllRights)
		buf, poisoned := make([]byte, size), bytes.Repeat([]byte{rig.Poison}, size)
		for round := range 12 {
			clear(buf)
			ctx, cancel := context.WithTimeout(x.Ctx, rand.N(time.Duration(round+1)*200*time.Microsecond))
			move := remote.Put
			if round%2 == 0 {
				move = remote.Get
			}
			if err := move(ctx, 0, weft.Bytes(buf)); err != nil {
				x.Is(err, context.DeadlineExceeded)
			}
			cancel()
			copy(buf, poisoned)
			x.OK(x.A.Flush(x.Ctx))
			x.OK(remote.Get(x.Ctx, 0, weft.Bytes(make([]byte, 8))))
			x.Same("a buffer after its operation", buf, poisoned)
			x.Same("the region", region.Bytes(), make([]byte, size))
		}
	})
}

// Guarantees 4 and 5.
func TestTheEndOfAnEndpointEndsItsRemotes(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		region, remote := x.Share(rig.Large, rig.AllRights)
		var put weft.Request
		x.OK(remote.StartPut(&put, 0, weft.Bytes(rig.Payload(1, rig.Large))))
		x.OK(x.A.Close())
		x.Wait(&put)
		x.Same("the region after a close", region.Bytes(), rig.Payload(1, rig.Large))
		x.Is(remote.Get(x.Ctx, 0, weft.Bytes(make([]byte, 8))), net.ErrClosed)

		for want, end := range map[error]func(*weft.Endpoint){
			io.EOF:           func(ep *weft.Endpoint) { x.OK(ep.Close()) },
			weft.ErrPeerLost: (*weft.Endpoint).Abort,
		} {
			a, b := x.Join(x.Open(weft.Config{}), x.Owner)
			remote := x.Attach(a, region.Key())
			end(b)
			x.Fails(&x.StartRecv(a, rig.AnyTag, 0).Request, want)
			x.Is(remote.Put(x.Ctx, 0, weft.Bytes(make([]byte, 8))), want)
			_, err := a.Attach(x.Ctx, region.Key())
			x.Is(err, want)
		}
	})
}

func TestCancelledPutIsNotReportedAsDropped(t *testing.T) {
	onEveryRegion(t, func(x *rig.Access) {
		_, remote := x.Share(rig.Huge, rig.AllRights)
		var put weft.Request
		x.OK(errors.Join(remote.StartPut(&put, 0, weft.Bytes(make([]byte, rig.Huge))), remote.Close()))
		put.Cancel()
		x.OK(x.A.Flush(x.Ctx))
		x.Is(remote.Flush(x.Ctx), net.ErrClosed)
	})
}
