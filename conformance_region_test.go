package weft_test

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
)

const allRights = weft.CanRead | weft.CanWrite | weft.CanAtomic

// access is a rig with two nodes, of which b's owns the regions.
type access struct {
	*rig
	allocated bool
	owner     *weft.Node
	a, b      *weft.Endpoint
}

func newAccess(r *rig, allocated bool) *access {
	x := &access{rig: r, allocated: allocated, owner: r.open(weft.Config{MaxUnmatched: 64})}
	x.a, x.b = r.join(r.open(weft.Config{}), x.owner)
	return x
}

// onEveryRegion runs a case on every path, with both kinds of region.
func onEveryRegion(t *testing.T, test func(*access)) {
	t.Helper()
	for name, allocated := range map[string]bool{"allocated": true, "registered": false} {
		t.Run(name, func(t *testing.T) { onEveryPath(t, func(r *rig) { test(newAccess(r, allocated)) }) })
	}
}

func (r *rig) region(n *weft.Node, allocated bool, size int, rights weft.Rights) (region *weft.Region) {
	r.Helper()
	var err error
	if allocated {
		region, err = n.Allocate(size, rights)
	} else {
		region, err = n.Register(weft.Bytes(make([]byte, size+16)[:size]), rights)
	}
	r.ok(err)
	r.Cleanup(func() { _ = region.Close() })
	return region
}

func (r *rig) attach(ep *weft.Endpoint, key []byte) *weft.Remote {
	r.Helper()
	remote, err := ep.Attach(r.ctx, key)
	r.ok(err)
	return remote
}

// share returns a new region, and a's side of it.
func (x *access) share(size int, rights weft.Rights) (*weft.Region, *weft.Remote) {
	x.Helper()
	region := x.region(x.owner, x.allocated, size, rights)
	return region, x.attach(x.a, region.Key())
}

func (x *access) mapped() bool { return x.allocated && x.path == "shm" }

func (r *rig) same(what string, got, want []byte) {
	r.Helper()
	if !bytes.Equal(got, want) {
		r.Fatalf("%s: %d bytes are not the %d expected", what, len(got), len(want))
	}
}

func TestPutAndGetMoveExactlyTheirBytes(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		region, remote := x.share(large+100, allRights)
		want := make([]byte, large+100)
		for id, size := range append(edgeSizes(), 4, large) {
			if size > large {
				continue
			}
			at, data := id%50*2, payload(id, size)
			copy(want[at:], data)
			out, got := weft.Bytes(data), make([]byte, size)
			in := weft.Bytes(got)
			if id%3 == 0 {
				out, in = weft.Vector(data[:size/3], nil, data[size/3:]), weft.Vector(got[:size/2], got[size/2:])
			}
			var req weft.Request
			if id%2 == 0 {
				x.ok(remote.Put(x.ctx, at, out))
			} else {
				x.ok(remote.StartPut(&req, at, out))
				st, err := req.Wait(x.ctx)
				x.ok(err)
				if st.Len != size || st.Peer != x.a {
					x.Fatalf("a put of %d bytes has the status %+v", size, st)
				}
			}
			clear(data) // guarantee 3: the buffer is free
			x.ok(x.a.Flush(x.ctx))
			x.same(fmt.Sprint("the region after a put of ", size), region.Bytes(), want)
			if id%2 == 0 {
				x.ok(remote.StartGet(&req, at, in))
				x.wait(&req)
			} else {
				x.ok(remote.Get(x.ctx, at, in))
			}
			x.same(fmt.Sprint("a get of ", size), got, payload(id, size))
		}
	})
}

// Guarantee 9.
func TestRemoteSaysWhetherItIsMapped(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		region, remote := x.share(10_000, weft.CanWrite)
		if x.allocated && !mem.Aligned(region.Bytes(), os.Getpagesize()) || len(region.Bytes()) != 10_000 {
			x.Fatal("the region is misaligned or has the wrong size")
		}
		x.ok(remote.Put(x.ctx, 0, weft.Bytes([]byte{1})))
		mapped, why := remote.Mapped()
		if served := x.a.Stats().Served + x.a.Stats().RDMA.Native; mapped != x.mapped() || mapped != (why == "") || mapped != (served == 0) {
			x.Fatalf("mapped is %v because of %q, and %d operations were served", mapped, why, served)
		}
		if remote.Len() != 10_000 || remote.Rights() != weft.CanWrite {
			x.Fatalf("the remote has %d bytes and the rights %v", remote.Len(), remote.Rights())
		}
	})
}

func TestBoundsAndRightsAreErrorsAtTheInitiator(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		const size = 4096
		var req weft.Request
		eight, add := weft.Bytes(payload(1, 8)), weft.Atomic{Op: weft.AtomicAdd, Value: 1}
		operations := func(m *weft.Remote, at int) map[weft.Rights][]error {
			blocks := []weft.Block{{Offset: 64, Buffer: eight}, {Offset: at, Buffer: eight}}
			_, fetch := m.FetchAtomic(x.ctx, at, add)
			return map[weft.Rights][]error{
				weft.CanWrite:  {m.Put(x.ctx, at, eight), m.PutBatch(x.ctx, blocks), m.StartPut(new(weft.Request), at, eight)},
				weft.CanRead:   {m.Get(x.ctx, at, weft.Bytes(make([]byte, 8))), m.GetBatch(x.ctx, []weft.Block{{Offset: at, Buffer: weft.Bytes(make([]byte, 8))}})},
				weft.CanAtomic: {fetch, m.Atomic(x.ctx, at, add)},
			}
		}
		region, remote := x.share(size, allRights)
		for _, at := range []int{size, size + 8, -8, math.MaxInt - 7, math.MinInt} {
			for _, errs := range operations(remote, at) {
				for _, err := range errs {
					x.is(err, weft.ErrAccess, "out of bounds", "4096", fmt.Sprint(at))
				}
			}
			x.is(remote.PutSignal(x.ctx, 0, eight, weft.Signal{Offset: at}), weft.ErrAccess)
			x.is(remote.PutSignal(x.ctx, at, eight, weft.Signal{Value: 1}), weft.ErrAccess)
		}
		x.is(remote.StartGet(&req, size-7, eight), weft.ErrAccess)
		x.ok(x.a.Flush(x.ctx))
		x.same("the region after refused writes", region.Bytes(), make([]byte, size))
		x.ok(remote.Put(x.ctx, size-8, eight))
		x.ok(remote.Put(x.ctx, size, weft.Buffer{}))

		for rights := weft.CanRead; rights <= allRights; rights++ {
			_, remote := x.share(size, rights)
			for need, errs := range operations(remote, 8) {
				for _, err := range errs {
					if rights&need != 0 {
						x.ok(err)
					} else {
						x.is(err, weft.ErrAccess, "needs the "+need.String(), "has "+rights.String())
					}
				}
			}
			x.ok(x.a.Flush(x.ctx))
		}
	})
}

func TestBadRegionsAreRefused(t *testing.T) {
	r := newRig(t, "")
	n := r.open(weft.Config{})
	refused := func(_ *weft.Region, err error) error { return err }
	r.is(refused(n.Allocate(-1, allRights)), nil, "-1")
	r.is(refused(n.Allocate(1<<41, allRights)), weft.ErrLimit, "1099511627776")
	r.is(refused(n.Allocate(8, 0)), nil, "CanRead")
	r.is(refused(n.Allocate(8, 9)), nil, "0x9")
	r.is(refused(n.Register(weft.Vector([]byte{1}, []byte{2}), weft.CanRead)), nil, "one slice")
	r.is(refused(n.Register(weft.Bytes(make([]byte, 64)[4:]), allRights)), weft.ErrAccess, "aligned")
	r.region(n, true, 0, allRights)

	// The memory outlives its node, so that deferred closes may run in any order.
	region := r.region(n, true, 8, allRights)
	r.ok(n.Close())
	region.Bytes()[0] = 1
	r.is(refused(n.Allocate(8, allRights)), net.ErrClosed)
	r.ok(region.Close())
	r.is(region.Close(), net.ErrClosed)
}

func TestOnlyTheKeyOpensARegion(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		region, _ := x.share(64, allRights)
		key := region.Key()
		wrong := [][]byte{nil, key[:len(key)-1], append(slices.Clone(key), 0), x.region(x.open(weft.Config{}), x.allocated, 64, allRights).Key()}
		for bit := range 8 * len(key) {
			near := slices.Clone(key)
			near[bit/8] ^= 1 << (bit % 8)
			wrong = append(wrong, near)
		}
		for _, k := range wrong {
			_, err := x.a.Attach(x.ctx, k)
			x.is(err, weft.ErrKeyRefused)
		}
		// The key is plain bytes, and serves any peer.
		other, _ := x.join(x.open(weft.Config{}), x.owner)
		x.ok(x.attach(other, []byte(string(key))).Put(x.ctx, 0, weft.Bytes([]byte{7})))
		x.ok(other.Flush(x.ctx))
		x.same("the region", region.Bytes()[:1], []byte{7})
	})
}

func TestKeysShareNoPattern(t *testing.T) {
	r := newRig(t, "")
	n := r.open(weft.Config{})
	const keys = 2000
	ones := make([]int, 8*len(r.region(n, false, 8, allRights).Key()))
	for range keys {
		key := r.region(n, false, 8, allRights).Key()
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
	onEveryRegion(t, func(x *access) {
		region, remote := x.share(4096, allRights)
		_, other := x.share(4096, allRights)
		key, eight := region.Key(), weft.Bytes(payload(1, 8))
		x.ok(region.Close())
		_, err := x.a.Attach(x.ctx, key)
		x.is(err, weft.ErrKeyRefused, "closed")
		_, err = remote.FetchAtomic(x.ctx, 0, weft.Atomic{Op: weft.AtomicAdd})
		for _, err := range []error{
			err, remote.Put(x.ctx, 0, eight), remote.Get(x.ctx, 0, eight), remote.PutBatch(x.ctx, []weft.Block{{Buffer: eight}}),
			remote.PutSignal(x.ctx, 8, eight, weft.Signal{In: other, Value: 1}), other.PutSignal(x.ctx, 8, eight, weft.Signal{In: remote}),
		} {
			x.is(err, weft.ErrKeyRefused, "closed")
		}
		signal, err := other.FetchAtomic(x.ctx, 0, weft.Atomic{Op: weft.AtomicOr})
		x.ok(err)
		if signal != 0 {
			x.Fatal("a put that failed gave its signal")
		}
		x.ok(x.a.Flush(x.ctx))

		x.ok(other.Close())
		x.is(other.Put(x.ctx, 0, eight), net.ErrClosed)
		x.is(other.Close(), net.ErrClosed)
		x.talks(x.a, x.b)
	})
}

// The owner closes in the middle of a stream of operations, and then uses the
// memory for something else. An allocated region's is unmapped, so a late
// access would crash the test.
func TestNothingLandsAfterClose(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		for round, size := range []int{8, 8, 3000, 70_000, large, large, large, 8, 70_000, large} {
			region, remote := x.share(large, allRights)
			data, got := bytes.Repeat([]byte{1}, size), make([]byte, size)
			ended := async(func() (err error) {
				for err == nil {
					err = remote.PutSignal(x.ctx, 0, weft.Bytes(data), weft.Signal{Offset: large &^ 63, Value: 1})
					if err == nil && round%2 == 0 {
						err = remote.Get(x.ctx, 0, weft.Bytes(got))
						if err == nil && bytes.IndexByte(got, poison) >= 0 {
							err = errors.New("a get read the memory after its region had closed")
						}
					}
				}
				return err
			})
			_, err := region.WaitUntil(x.ctx, large&^63, weft.Condition{Is: weft.NotEqual})
			x.ok(err)
			time.Sleep(rand.N(500 * time.Microsecond))
			x.ok(region.Close())
			if !x.allocated {
				copy(region.Bytes(), bytes.Repeat([]byte{poison}, large))
			}
			x.is(<-ended, weft.ErrKeyRefused)
			if err := x.a.Flush(x.ctx); err != nil {
				x.is(err, weft.ErrKeyRefused, "dropped")
			}
			if !x.allocated {
				x.same("the memory of a closed region", region.Bytes(), bytes.Repeat([]byte{poison}, large))
			}
		}
		x.talks(x.a, x.b)
	})
}

func TestBatchesScatterAndGather(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		for id, c := range []struct{ blocks, slot int }{{0, 8}, {1, 8}, {3, 100_000}, {5000, 4096}, {70_000, 24}} {
			region, remote := x.share(2*c.blocks*c.slot, allRights)
			rng := rand.New(rand.NewPCG(uint64(id), 0))
			data, back, want := payload(id, c.blocks*c.slot), make([]byte, c.blocks*c.slot), make([]byte, 2*c.blocks*c.slot)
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
			x.ok(remote.StartPutBatch(&req, puts))
			clear(puts) // the list is free at once
			x.ok(x.a.Flush(x.ctx))
			x.wait(&req)
			x.same(fmt.Sprint("the region after a batch of ", c.blocks), region.Bytes(), want)
			x.ok(remote.GetBatch(x.ctx, gets))
			x.same(fmt.Sprint("a get of a batch of ", c.blocks), back, data)
		}
		_, remote := x.share(8, allRights)
		x.is(remote.PutBatch(x.ctx, make([]weft.Block, 1<<18+1)), weft.ErrLimit, "262144")
	})
}

// More is outstanding here than the peer takes at once, in operations and in blocks.
func TestManyGetsWaitTheirTurn(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		const gets, blocks = 3000, 150_000
		region, remote := x.share(blocks, allRights)
		copy(region.Bytes(), payload(1, blocks))
		got := make([]byte, 4*blocks)
		var requests []*weft.Request
		for i := range gets {
			requests = append(requests, new(weft.Request))
			x.ok(remote.StartGet(requests[i], i*50, weft.Bytes(got[i*50:][:50])))
		}
		for batch := 1; batch < 4; batch++ {
			list := make([]weft.Block, blocks)
			for i := range list {
				list[i] = weft.Block{Offset: i, Buffer: weft.Bytes(got[batch*blocks+i:][:1])}
			}
			requests = append(requests, new(weft.Request))
			x.ok(remote.StartGetBatch(requests[len(requests)-1], list))
		}
		x.wait(requests...)
		x.same("the gets", got, bytes.Repeat(payload(1, blocks), 4))
	})
}

// Guarantee 7.
func TestOneSidedOperationsFlowWhileMessagesWait(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		var last *weft.Request
		for id := range 200 {
			last = x.startSend(x.a, 1, id, 8)
		}
		region, remote := x.share(large, allRights)
		got := make([]byte, large)
		x.ok(remote.Put(x.ctx, 0, weft.Bytes(payload(1, large))))
		x.ok(x.a.Fence(x.ctx))
		x.ok(remote.Get(x.ctx, 0, weft.Bytes(got)))
		x.same("the get", got, payload(1, large))
		x.same("the region", region.Bytes(), got)
		x.stillPending(last)
	})
}

// Guarantee 2.
func TestCancelledAccessLetsGoOfItsBuffer(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		const size = 4 * large
		region, remote := x.share(size, allRights)
		buf, poisoned := make([]byte, size), bytes.Repeat([]byte{poison}, size)
		for round := range 12 {
			clear(buf)
			ctx, cancel := context.WithTimeout(x.ctx, rand.N(time.Duration(round+1)*200*time.Microsecond))
			move := remote.Put
			if round%2 == 0 {
				move = remote.Get
			}
			if err := move(ctx, 0, weft.Bytes(buf)); err != nil {
				x.is(err, context.DeadlineExceeded)
			}
			cancel()
			copy(buf, poisoned)
			x.ok(x.a.Flush(x.ctx))
			x.ok(remote.Get(x.ctx, 0, weft.Bytes(make([]byte, 8))))
			x.same("a buffer after its operation", buf, poisoned)
			x.same("the region", region.Bytes(), make([]byte, size))
		}
	})
}

// Guarantees 4 and 5.
func TestTheEndOfAnEndpointEndsItsRemotes(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		region, remote := x.share(large, allRights)
		var put weft.Request
		x.ok(remote.StartPut(&put, 0, weft.Bytes(payload(1, large))))
		x.ok(x.a.Close())
		x.wait(&put)
		x.same("the region after a close", region.Bytes(), payload(1, large))
		x.is(remote.Get(x.ctx, 0, weft.Bytes(make([]byte, 8))), net.ErrClosed)

		for want, end := range map[error]func(*weft.Endpoint){
			io.EOF:           func(ep *weft.Endpoint) { x.ok(ep.Close()) },
			weft.ErrPeerLost: (*weft.Endpoint).Abort,
		} {
			a, b := x.join(x.open(weft.Config{}), x.owner)
			remote := x.attach(a, region.Key())
			end(b)
			x.fails(&x.startRecv(a, anyTag, 0).Request, want)
			x.is(remote.Put(x.ctx, 0, weft.Bytes(make([]byte, 8))), want)
			_, err := a.Attach(x.ctx, region.Key())
			x.is(err, want)
		}
	})
}

func TestCancelledPutIsNotReportedAsDropped(t *testing.T) {
	onEveryRegion(t, func(x *access) {
		_, remote := x.share(huge, allRights)
		var put weft.Request
		x.ok(errors.Join(remote.StartPut(&put, 0, weft.Bytes(make([]byte, huge))), remote.Close()))
		put.Cancel()
		x.ok(x.a.Flush(x.ctx))
		x.is(remote.Flush(x.ctx), net.ErrClosed)
	})
}
