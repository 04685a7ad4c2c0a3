package weft_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/testing/sim"
)

// The conformance_*_test.go files are one suite, which runs on every transport.

func edgeSizes() []int {
	sizes := []int{large}
	for n := range 66 {
		sizes = append(sizes, n)
	}
	for _, edge := range []int{4 << 10, 8 << 10, 16 << 10, 32 << 10, eager, 256 << 10, 1 << 20} {
		sizes = append(sizes, edge-1, edge, edge+1)
	}
	return sizes
}

func TestEverySizeArrivesBeforeOrAfterItsReceive(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		for id, size := range edgeSizes() {
			rx := r.startRecv(b, weft.Match{Tag: 1}, size+9)
			r.send(a, 1, id, size)
			r.got(rx, id, size)
			if !bytes.Equal(rx.buf[size:], make([]byte, 9)) {
				r.Fatalf("a message of %d bytes wrote past its end", size)
			}

			tx := r.startSend(b, 2, id, size)
			_, err := a.Probe(r.ctx, weft.Match{Tag: 2})
			r.ok(err)
			r.recv(a, 2, id, size)
			r.wait(tx)

			tx = r.startSend(a, 3, id, size)
			r.recv(b, 3, id, size)
			r.wait(tx)
		}
	})
}

// Guarantee 1.
func TestOrderHoldsAcrossSizes(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		rng, choices := rand.New(rand.NewPCG(1, 2)), edgeSizes()
		var sizes []int
		var sends []*weft.Request
		var receives []*receive
		for range 600 {
			sizes = append(sizes, choices[rng.IntN(len(choices))])
		}
		for len(sends) < len(sizes) || len(receives) < len(sizes) {
			for range rng.IntN(80) {
				if i := len(sends); i < len(sizes) {
					sends = append(sends, r.startSend(a, 7, i, sizes[i]))
				}
			}
			for range rng.IntN(80) {
				if i := len(receives); i < len(sizes) {
					receives = append(receives, r.startRecv(b, weft.Match{Tag: 7}, sizes[i]))
				}
			}
		}
		for i, rx := range receives {
			r.got(rx, i, sizes[i])
		}
		r.wait(sends...)
	})
}

// Guarantee 1. On a fabric that reorders, a library that matches in order of
// arrival puts these into each other's receives, and truncates them.
func TestLargeMessagesInFlightTogetherMeetTheirOwnReceives(t *testing.T) {
	sizes := []int{1, 8344576, 8, 39426048, 0, 3, 44810240, 77922304, 40, 26071040, 2}
	var sent, received [][]byte
	for i, size := range sizes {
		sent, received = append(sent, payload(i, size)), append(received, make([]byte, size))
	}
	exchange := func(r *rig, a, b *weft.Endpoint, postedFirst int) {
		sends, receives := make([]weft.Request, len(sizes)), make([]weft.Request, len(sizes))
		post := func(from, to int) {
			for i := from; i < to; i++ {
				clear(received[i])
				r.ok(b.StartRecv(&receives[i], weft.Match{Tag: 5}, weft.Bytes(received[i])))
			}
		}
		post(0, postedFirst)
		for i := range sizes {
			r.ok(a.StartSend(&sends[i], 5, weft.Bytes(sent[i])))
		}
		post(postedFirst, len(sizes))
		for i := range sizes {
			st, err := receives[i].Wait(r.ctx)
			r.ok(err)
			if st.Len != sizes[i] || !bytes.Equal(received[i], sent[i]) {
				r.Fatalf("receive %d of %d bytes got another message, of %d", i, sizes[i], st.Len)
			}
			r.wait(&sends[i])
		}
	}
	onPaths(t, realPaths(), func(r *rig) {
		a, b := r.pair()
		exchange(r, a, b, 4)
	})
	seeds := len(sizes) + 1
	if sys.Race || testing.Short() {
		seeds = 2
	}
	for seed := range seeds {
		onPaths(t, []string{fmt.Sprint("sim-reordering-", seed)}, func(r *rig) {
			a, b, overtaken, err := weft.JoinSimulated(r.open(weft.Config{}), r.open(weft.Config{}),
				sim.Config{Seed: uint64(seed), MaxReorder: 60, MaxDelay: 20})
			r.ok(err)
			exchange(r, a, b, seed)
			if overtaken() < 100 {
				r.Fatalf("only %d frames were reordered", overtaken())
			}
		})
	}
}

func TestMasksTakeTheOldestThatMatches(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		for id, tag := range []weft.Tag{0x1a, 0x2a, 0x1b, weft.AllBits, 0x2b} {
			r.send(a, tag, id, 8)
		}
		for _, c := range []struct {
			match weft.Match
			id    int
			tag   weft.Tag
		}{
			{weft.Match{Tag: 0x2f, Ignore: 0x0f}, 1, 0x2a},
			{weft.Match{Tag: 0x0b, Ignore: 0xf0}, 2, 0x1b},
			{weft.Match{Tag: weft.AllBits}, 3, weft.AllBits},
			{anyTag, 0, 0x1a},
			{anyTag, 4, 0x2b},
		} {
			buf := make([]byte, 8)
			st, err := b.RecvMatch(r.ctx, c.match, weft.Bytes(buf))
			r.ok(err)
			r.holds(st, buf, c.id, 8)
			if st.Tag != c.tag {
				r.Fatalf("%+v got tag %#x, want %#x", c.match, st.Tag, c.tag)
			}
		}
		wide, exact := r.startRecv(b, anyTag, 8), r.startRecv(b, weft.Match{Tag: 9}, 8)
		r.send(a, 9, 10, 8)
		r.send(a, 9, 11, 8)
		r.got(exact, 11, 8)
		r.got(wide, 10, 8)
	})
}

func TestReceiveFromAnyPeer(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		server := r.open(weft.Config{})
		a1, b1 := r.join(r.open(weft.Config{}), server)
		a2, b2 := r.join(r.open(weft.Config{}), server)
		for id, c := range []struct {
			from, via *weft.Endpoint
			size      int
		}{{a1, b1, 8}, {a2, b2, large}, {a2, b2, 0}, {a1, b1, large}} {
			tx := r.startSend(c.from, 1, id, c.size)
			buf := make([]byte, c.size)
			st, err := server.Recv(r.ctx, weft.Match{Tag: 1}, weft.Bytes(buf))
			r.ok(err)
			r.holds(st, buf, id, c.size)
			if st.Peer != c.via {
				r.Fatalf("message %d came by %v, want %v", id, st.Peer, c.via)
			}
			r.wait(tx)
		}

		// The older receive wins, whether it is the node's or the endpoint's.
		first := r.startRecv(server, anyTag, 8)
		second := r.startRecv(b1, anyTag, 8)
		third := r.startRecv(server, anyTag, 8)
		for id := range 3 {
			r.send(a1, 1, id, 8)
		}
		r.got(second, 1, 8)
		r.got(first, 0, 8)
		r.got(third, 2, 8)

		// It outlives a peer, and does not meet what that one only announced.
		before := r.startRecv(server, weft.Match{Tag: 2}, 8)
		r.startSend(a1, 1, 0, large)
		_, err := b1.Probe(r.ctx, anyTag)
		r.ok(err)
		a1.Abort()
		r.fails(&r.startRecv(b1, weft.Match{Tag: 3}, 8).Request, weft.ErrPeerLost)
		after := r.startRecv(server, anyTag, large)
		r.send(a2, 2, 8, 8)
		r.send(a2, 1, 9, 8)
		r.got(before, 8, 8)
		r.got(after, 9, 8)
		r.fails(&r.startRecv(b1, anyTag, large).Request, weft.ErrPeerLost)

		// The end of one endpoint is not taken for the end of the node.
		r.startSend(a2, 1, 0, huge)
		_, err = b2.Probe(r.ctx, anyTag)
		r.ok(err)
		cut := r.startRecv(server, anyTag, huge)
		b2.Abort()
		if _, err := cut.Wait(r.ctx); err != nil && (!errors.Is(err, weft.ErrInterrupted) || errors.Is(err, net.ErrClosed)) {
			r.Fatal(err)
		}
	})
}

func TestProbeDescribesAndLeaves(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		node := r.open(weft.Config{})
		a, b := r.join(r.open(weft.Config{}), node)
		if _, found, err := b.TryProbe(anyTag); found || err != nil {
			r.Fatalf("TryProbe of nothing: %v, %v", found, err)
		}
		for id, size := range []int{5, large} {
			want := weft.Status{Tag: 4, Len: size, Peer: b}
			tx := r.startSend(a, 4, id, size)
			r.eventually("TryProbe finds the message", func() bool {
				st, found, err := node.TryProbe(anyTag)
				return found && err == nil && st == want
			})
			viaNode, err := node.Probe(r.ctx, weft.Match{Tag: 4})
			r.ok(err)
			viaEndpoint, err := b.Probe(r.ctx, anyTag)
			r.ok(err)
			if viaNode != want || viaEndpoint != want {
				r.Fatalf("probes gave %+v and %+v, want %+v", viaNode, viaEndpoint, want)
			}
			if _, found, _ := b.TryProbe(weft.Match{Tag: 5}); found {
				r.Fatal("a probe for another tag found it")
			}
			r.recv(b, 4, id, size)
			r.wait(tx)
		}
	})
}

// The receives come in the opposite order to the messages, so a search that
// walked the queue would take five billion steps.
func TestAHundredThousandWaitOnEitherSide(t *testing.T) {
	count := 100_000
	if sys.Race {
		count /= 10
	}
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		receives, bufs := make([]weft.Request, count), make([]byte, 8*count)
		post := func(ignore weft.Tag) {
			clear(bufs)
			for i := count - 1; i >= 0; i-- {
				r.ok(b.StartRecv(&receives[i], weft.Match{Tag: weft.Tag(i), Ignore: ignore}, weft.Bytes(bufs[8*i:][:8])))
			}
		}
		send := func() {
			for i := range count {
				r.ok(a.Send(r.ctx, weft.Tag(i), weft.Bytes(binary.LittleEndian.AppendUint64(nil, uint64(i)))))
			}
			r.ok(a.Flush(r.ctx))
		}
		check := func() {
			for i := range count {
				r.wait(&receives[i])
				if binary.LittleEndian.Uint64(bufs[8*i:]) != uint64(i) {
					r.Fatalf("receive %d got another message", i)
				}
			}
		}
		post(0)
		send()
		check()
		send()
		post(1 << 40)
		check()
	})
}

func TestVectorsAreCutFreely(t *testing.T) {
	cut := func(p []byte, rng *rand.Rand, most int) (pieces [][]byte) {
		for len(p) > 0 {
			n := min(rng.IntN(most), len(p))
			pieces, p = append(pieces, p[:n]), p[n:]
		}
		return append(pieces, nil)
	}
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		rng := rand.New(rand.NewPCG(3, 4))
		for id, size := range []int{0, 1, 30, 5000, eager, eager + 1, large} {
			for _, most := range [][2]int{{40, 100_000}, {100_000, 40}, {9000, 9000}} {
				var tx weft.Request
				r.ok(a.StartSend(&tx, 1, weft.Vector(cut(payload(id, size), rng, most[0])...)))
				buf := make([]byte, size+3)
				st, err := b.Recv(r.ctx, 1, weft.Vector(cut(buf, rng, most[1])...))
				r.ok(err)
				r.holds(st, buf, id, size)
				r.wait(&tx)
			}
		}
	})
}

// Guarantee 6.
func TestTruncationIsLocal(t *testing.T) {
	onEveryPath(t, func(r *rig) {
		a, b := r.pair()
		for id, c := range [][2]int{{1, 0}, {16, 8}, {eager, 100}, {large, 0}, {large, 10}, {large, large - 1}} {
			size, room := c[0], c[1]
			tx, next := r.startSend(a, 1, id, size), r.startSend(a, 1, 99, 12)
			buf := make([]byte, size)
			st, err := b.Recv(r.ctx, 1, weft.Bytes(buf[:room]))
			r.is(err, weft.ErrTruncated, fmt.Sprintf("has %d bytes", size), fmt.Sprintf("buffer %d", room))
			if st.Len != size || !bytes.Equal(buf, append(payload(id, size)[:room], make([]byte, size-room)...)) {
				r.Fatalf("%d bytes into %d: Len is %d, or the buffer is not the message's start alone", size, room, st.Len)
			}
			r.recv(b, 1, 99, 12)
			r.wait(tx, next)
		}
	})
}
