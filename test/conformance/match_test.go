package conformance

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
	"github.com/weftcomm/weft/internal/testing/rig"
)

// The conformance_*_test.go files are one suite, which runs on every transport.

func edgeSizes() []int {
	sizes := []int{rig.Large}
	for n := range 66 {
		sizes = append(sizes, n)
	}
	for _, edge := range []int{4 << 10, 8 << 10, 16 << 10, 32 << 10, rig.Eager, 256 << 10, 1 << 20} {
		sizes = append(sizes, edge-1, edge, edge+1)
	}
	return sizes
}

func TestEverySizeArrivesBeforeOrAfterItsReceive(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		for id, size := range edgeSizes() {
			rx := r.StartRecv(b, weft.Match{Tag: 1}, size+9)
			r.Send(a, 1, id, size)
			r.Got(rx, id, size)
			if !bytes.Equal(rx.Buf[size:], make([]byte, 9)) {
				r.Fatalf("a message of %d bytes wrote past its end", size)
			}

			tx := r.StartSend(b, 2, id, size)
			_, err := a.Probe(r.Ctx, weft.Match{Tag: 2})
			r.OK(err)
			r.Recv(a, 2, id, size)
			r.Wait(tx)

			tx = r.StartSend(a, 3, id, size)
			r.Recv(b, 3, id, size)
			r.Wait(tx)
		}
	})
}

// Guarantee 1.
func TestOrderHoldsAcrossSizes(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		rng, choices := rand.New(rand.NewPCG(1, 2)), edgeSizes()
		var sizes []int
		var sends []*weft.Request
		var receives []*rig.Receive
		for range 600 {
			sizes = append(sizes, choices[rng.IntN(len(choices))])
		}
		for len(sends) < len(sizes) || len(receives) < len(sizes) {
			for range rng.IntN(80) {
				if i := len(sends); i < len(sizes) {
					sends = append(sends, r.StartSend(a, 7, i, sizes[i]))
				}
			}
			for range rng.IntN(80) {
				if i := len(receives); i < len(sizes) {
					receives = append(receives, r.StartRecv(b, weft.Match{Tag: 7}, sizes[i]))
				}
			}
		}
		for i, rx := range receives {
			r.Got(rx, i, sizes[i])
		}
		r.Wait(sends...)
	})
}

// Guarantee 1. On a fabric that reorders, a library that matches in order of
// arrival puts these into each other's receives, and truncates them.
func TestLargeMessagesInFlightTogetherMeetTheirOwnReceives(t *testing.T) {
	sizes := []int{1, 8344576, 8, 39426048, 0, 3, 44810240, 77922304, 40, 26071040, 2}
	var sent, received [][]byte
	for i, size := range sizes {
		sent, received = append(sent, rig.Payload(i, size)), append(received, make([]byte, size))
	}
	const postedFirst = 4
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		a, b := r.Pair()
		sends, receives := make([]weft.Request, len(sizes)), make([]weft.Request, len(sizes))
		post := func(from, to int) {
			for i := from; i < to; i++ {
				clear(received[i])
				r.OK(b.StartRecv(&receives[i], weft.Match{Tag: 5}, weft.Bytes(received[i])))
			}
		}
		post(0, postedFirst)
		for i := range sizes {
			r.OK(a.StartSend(&sends[i], 5, weft.Bytes(sent[i])))
		}
		post(postedFirst, len(sizes))
		for i := range sizes {
			st, err := receives[i].Wait(r.Ctx)
			r.OK(err)
			if st.Len != sizes[i] || !bytes.Equal(received[i], sent[i]) {
				r.Fatalf("receive %d of %d bytes got another message, of %d", i, sizes[i], st.Len)
			}
			r.Wait(&sends[i])
		}
	})
}

func TestMasksTakeTheOldestThatMatches(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		for id, tag := range []weft.Tag{0x1a, 0x2a, 0x1b, weft.AllBits, 0x2b} {
			r.Send(a, tag, id, 8)
		}
		for _, c := range []struct {
			match weft.Match
			id    int
			tag   weft.Tag
		}{
			{weft.Match{Tag: 0x2f, Ignore: 0x0f}, 1, 0x2a},
			{weft.Match{Tag: 0x0b, Ignore: 0xf0}, 2, 0x1b},
			{weft.Match{Tag: weft.AllBits}, 3, weft.AllBits},
			{rig.AnyTag, 0, 0x1a},
			{rig.AnyTag, 4, 0x2b},
		} {
			buf := make([]byte, 8)
			st, err := b.RecvMatch(r.Ctx, c.match, weft.Bytes(buf))
			r.OK(err)
			r.Holds(st, buf, c.id, 8)
			if st.Tag != c.tag {
				r.Fatalf("%+v got tag %#x, want %#x", c.match, st.Tag, c.tag)
			}
		}
		wide, exact := r.StartRecv(b, rig.AnyTag, 8), r.StartRecv(b, weft.Match{Tag: 9}, 8)
		r.Send(a, 9, 10, 8)
		r.Send(a, 9, 11, 8)
		r.Got(exact, 11, 8)
		r.Got(wide, 10, 8)
	})
}

func TestReceiveFromAnyPeer(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		server := r.Open(weft.Config{})
		a1, b1 := r.Join(r.Open(weft.Config{}), server)
		a2, b2 := r.Join(r.Open(weft.Config{}), server)
		for id, c := range []struct {
			from, via *weft.Endpoint
			size      int
		}{{a1, b1, 8}, {a2, b2, rig.Large}, {a2, b2, 0}, {a1, b1, rig.Large}} {
			tx := r.StartSend(c.from, 1, id, c.size)
			buf := make([]byte, c.size)
			st, err := server.Recv(r.Ctx, weft.Match{Tag: 1}, weft.Bytes(buf))
			r.OK(err)
			r.Holds(st, buf, id, c.size)
			if st.Peer != c.via {
				r.Fatalf("message %d came by %v, want %v", id, st.Peer, c.via)
			}
			r.Wait(tx)
		}

		// The older receive wins, whether it is the node's or the endpoint's.
		first := r.StartRecv(server, rig.AnyTag, 8)
		second := r.StartRecv(b1, rig.AnyTag, 8)
		third := r.StartRecv(server, rig.AnyTag, 8)
		for id := range 3 {
			r.Send(a1, 1, id, 8)
		}
		r.Got(second, 1, 8)
		r.Got(first, 0, 8)
		r.Got(third, 2, 8)

		// It outlives a peer, and does not meet what that one only announced.
		before := r.StartRecv(server, weft.Match{Tag: 2}, 8)
		r.StartSend(a1, 1, 0, rig.Large)
		_, err := b1.Probe(r.Ctx, rig.AnyTag)
		r.OK(err)
		a1.Abort()
		r.Fails(&r.StartRecv(b1, weft.Match{Tag: 3}, 8).Request, weft.ErrPeerLost)
		after := r.StartRecv(server, rig.AnyTag, rig.Large)
		r.Send(a2, 2, 8, 8)
		r.Send(a2, 1, 9, 8)
		r.Got(before, 8, 8)
		r.Got(after, 9, 8)
		r.Fails(&r.StartRecv(b1, rig.AnyTag, rig.Large).Request, weft.ErrPeerLost)

		// The end of one endpoint is not taken for the end of the node.
		r.StartSend(a2, 1, 0, rig.Huge)
		_, err = b2.Probe(r.Ctx, rig.AnyTag)
		r.OK(err)
		cut := r.StartRecv(server, rig.AnyTag, rig.Huge)
		b2.Abort()
		if _, err := cut.Wait(r.Ctx); err != nil && (!errors.Is(err, weft.ErrInterrupted) || errors.Is(err, net.ErrClosed)) {
			r.Fatal(err)
		}
	})
}

func TestProbeDescribesAndLeaves(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		node := r.Open(weft.Config{})
		a, b := r.Join(r.Open(weft.Config{}), node)
		if _, found, err := b.TryProbe(rig.AnyTag); found || err != nil {
			r.Fatalf("TryProbe of nothing: %v, %v", found, err)
		}
		for id, size := range []int{5, rig.Large} {
			want := weft.Status{Tag: 4, Len: size, Peer: b}
			tx := r.StartSend(a, 4, id, size)
			r.Eventually("TryProbe finds the message", func() bool {
				st, found, err := node.TryProbe(rig.AnyTag)
				return found && err == nil && st == want
			})
			viaNode, err := node.Probe(r.Ctx, weft.Match{Tag: 4})
			r.OK(err)
			viaEndpoint, err := b.Probe(r.Ctx, rig.AnyTag)
			r.OK(err)
			if viaNode != want || viaEndpoint != want {
				r.Fatalf("probes gave %+v and %+v, want %+v", viaNode, viaEndpoint, want)
			}
			if _, found, _ := b.TryProbe(weft.Match{Tag: 5}); found {
				r.Fatal("a probe for another tag found it")
			}
			r.Recv(b, 4, id, size)
			r.Wait(tx)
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
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		receives, bufs := make([]weft.Request, count), make([]byte, 8*count)
		post := func(ignore weft.Tag) {
			clear(bufs)
			for i := count - 1; i >= 0; i-- {
				r.OK(b.StartRecv(&receives[i], weft.Match{Tag: weft.Tag(i), Ignore: ignore}, weft.Bytes(bufs[8*i:][:8])))
			}
		}
		send := func() {
			for i := range count {
				r.OK(a.Send(r.Ctx, weft.Tag(i), weft.Bytes(binary.LittleEndian.AppendUint64(nil, uint64(i)))))
			}
			r.OK(a.Flush(r.Ctx))
		}
		check := func() {
			for i := range count {
				r.Wait(&receives[i])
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
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		rng := rand.New(rand.NewPCG(3, 4))
		for id, size := range []int{0, 1, 30, 5000, rig.Eager, rig.Eager + 1, rig.Large} {
			for _, most := range [][2]int{{40, 100_000}, {100_000, 40}, {9000, 9000}} {
				var tx weft.Request
				r.OK(a.StartSend(&tx, 1, weft.Vector(cut(rig.Payload(id, size), rng, most[0])...)))
				buf := make([]byte, size+3)
				st, err := b.Recv(r.Ctx, 1, weft.Vector(cut(buf, rng, most[1])...))
				r.OK(err)
				r.Holds(st, buf, id, size)
				r.Wait(&tx)
			}
		}
	})
}

// Guarantee 6.
func TestTruncationIsLocal(t *testing.T) {
	rig.OnEveryPath(t, func(r *rig.Rig) {
		a, b := r.Pair()
		cases := [][2]int{{1, 0}, {16, 8}, {rig.Eager, 100}, {rig.Large, 0}, {rig.Large, 10}, {rig.Large, rig.Large - 1}}
		for id, c := range cases {
			size, room := c[0], c[1]
			tx, next := r.StartSend(a, 1, id, size), r.StartSend(a, 1, 99, 12)
			buf := make([]byte, size)
			st, err := b.Recv(r.Ctx, 1, weft.Bytes(buf[:room]))
			r.Is(err, weft.ErrTruncated, fmt.Sprintf("has %d bytes", size), fmt.Sprintf("buffer %d", room))
			if st.Len != size || !bytes.Equal(buf, append(rig.Payload(id, size)[:room], make([]byte, size-room)...)) {
				r.Fatalf("%d bytes into %d: Len is %d, or the buffer is not the message's start alone", size, room, st.Len)
			}
			r.Recv(b, 1, 99, 12)
			r.Wait(tx, next)
		}
	})
}
