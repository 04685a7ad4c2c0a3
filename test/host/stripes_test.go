package host

import (
	"bytes"
	"context"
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
	"github.com/weftcomm/weft/internal/testing/relaytest"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/wire"
)

// striped is a pair of endpoints with default settings and a relay between them. The relay's
// connection 0 is the endpoint's own.
type striped struct {
	*rig.Rig
	owner             *weft.Node // This node listens.
	listener          *weft.Listener
	relay             *relaytest.Relay
	dialled, accepted *weft.Endpoint
}

var tcpPaths = []string{"tcp", rig.EncryptedTCP}

func newStriped(r *rig.Rig, rate float64) *striped {
	s := &striped{Rig: r, owner: r.Open(weft.Config{})}
	s.listener = r.Listen(s.owner)
	s.relay = relaytest.Start(r.T, s.listener.Addr().String(), rate)
	s.dialled = r.Dial(r.Open(weft.Config{}), s.relay.Address)
	s.accepted = r.Accept(s.listener)
	return s
}

// carry sends one message, and reports whether both ends say that it went in stripes.
func carry(r *rig.Rig, from, to *weft.Endpoint, size int) bool {
	r.Helper()
	sent, received := from.Stats().Stripes.Transfers, to.Stats().Stripes.Transfers
	send := r.StartSend(from, 1, size, size)
	r.Recv(to, 1, size, size)
	r.Wait(send)
	return from.Stats().Stripes.Transfers == sent+1 && to.Stats().Stripes.Transfers == received+1
}

// awaitStripes sends messages until one goes in stripes. A stalled machine can make a set miss its limit.
func awaitStripes(r *rig.Rig, from, to *weft.Endpoint) {
	r.Helper()
	r.Eventually("a message goes in stripes", func() bool { return carry(r, from, to, rig.Large) })
}

func (s *striped) meddle(f func(connection int, piece []byte) (pass bool)) {
	s.relay.Meddle.Store(new(func(connection int, _ bool, piece []byte) bool { return f(connection, piece) }))
}

// fellBack requires that a large message arrives, though not in stripes, and that its receiver knows why.
func (s *striped) fellBack(words ...string) {
	s.Helper()
	if carry(s.Rig, s.dialled, s.accepted, rig.Large) {
		s.Fatal("the message went in stripes")
	}
	got := s.accepted.Stats().Stripes
	if got.Fallbacks == 0 || !slices.ContainsFunc(words, func(w string) bool { return strings.Contains(got.Reason, w) }) {
		s.Fatalf("the receiver counts %+v, want a reason with one of %q", got, words)
	}
}

func TestStripesAreAgreedFromBothSettingsAndTheRoute(t *testing.T) {
	t.Setenv("WEFT_STRIPES", "")
	r := rig.New(t, "tcp")
	for _, c := range []struct {
		dialler, listener int
		relayed           bool
		want              int
	}{
		{0, 0, false, 0}, {0, 0, true, 4}, {1, 0, true, 0}, {8, 1, true, 0},
		{0, 3, false, 3}, {16, 0, false, 16}, {5, 2, true, 2},
	} {
		l := r.Listen(r.Open(weft.Config{Stripes: c.listener}))
		address := l.Addr().String()
		if c.relayed {
			address = relaytest.Start(t, address, 0).Address
		}
		a, b := r.Dial(r.Open(weft.Config{Stripes: c.dialler}), address), r.Accept(l)
		if a.Path().Stripes != c.want || b.Path().Stripes != c.want {
			t.Fatalf("%+v: the paths are %v and %v", c, a.Path(), b.Path())
		}
		if c.want > 0 {
			awaitStripes(r, a, b)
		} else if carry(r, a, b, rig.Large) {
			t.Fatalf("%+v: a message went in stripes", c)
		}
	}
}

func TestStripesShareALargeMessageEvenlyInEitherDirection(t *testing.T) {
	rig.OnPaths(t, tcpPaths, func(r *rig.Rig) {
		s := newStriped(r, 0)
		if carry(r, s.dialled, s.accepted, 1<<20-1) || s.relay.Accepted.Load() != 1 {
			r.Fatal("a message below the threshold opened stripes")
		}
		awaitStripes(r, s.accepted, s.dialled)
		var mu sync.Mutex
		carried, inClear := map[int]int{}, false
		const size = 8 << 20
		sample := rig.Payload(size, size)[1<<20:][:64]
		s.meddle(func(connection int, piece []byte) bool {
			mu.Lock()
			defer mu.Unlock()
			carried[connection] += len(piece)
			inClear = inClear || bytes.Contains(piece, sample) || bytes.Contains(piece, rig.Payload(size, 1024)[512:][:64])
			return true
		})
		if !carry(r, s.dialled, s.accepted, size) {
			r.Fatalf("the message took no stripes: %+v", s.accepted.Stats().Stripes)
		}
		s.relay.Meddle.Store(nil)
		mu.Lock()
		defer mu.Unlock()
		for connection, n := range carried {
			if connection == 0 && n > 1000 || connection > 0 && (n < size/4 || n > size/4*101/100) {
				r.Errorf("the connections carried %v", carried)
			}
		}
		if len(carried) != 5 || inClear == r.Encrypted {
			r.Errorf("the connections carried %v, and whether that was in the clear is %t", carried, inClear)
		}
		// These end in a round so short that most stripes have no part of it.
		for _, size := range []int{1 << 20, wire.MaxRound + 1, wire.MaxRound + 4097} {
			if !carry(r, s.accepted, s.dialled, size) {
				r.Errorf("%d bytes took no stripes: %+v", size, s.dialled.Stats().Stripes)
			}
		}
		s.dialled.Abort()
		r.Eventually("the stripes close with their endpoint", func() bool { return s.relay.Open.Load() == 0 })
	})
}

func TestMoreStripedMessagesThanTheMoverTakesGoBothWaysAtOnce(t *testing.T) {
	s := newStriped(rig.New(t, "tcp"), 0)
	awaitStripes(s.Rig, s.dialled, s.accepted)
	const count, size = 70, 1 << 20
	before := s.dialled.Stats().Stripes.Transfers
	var sends []*weft.Request
	var receives []*rig.Receive
	for id := range count {
		for _, ends := range [][2]*weft.Endpoint{{s.dialled, s.accepted}, {s.accepted, s.dialled}} {
			receives = append(receives, s.StartRecv(ends[1], rig.AnyTag, size))
			sends = append(sends, s.StartSend(ends[0], 1, id, size))
		}
	}
	for i, receive := range receives {
		s.Got(receive, i/2, size)
	}
	s.Wait(sends...)
	if got := s.dialled.Stats().Stripes; got.Transfers != before+2*count {
		t.Fatalf("the dialler counts %+v after %d", got, before)
	}
}

func TestStripeThatBreaksLosesNothingAndIsReplaced(t *testing.T) {
	for name, c := range map[string]struct {
		path   string
		meddle func(piece []byte) bool
	}{
		"cut":     {"tcp", func([]byte) bool { return false }},
		"altered": {rig.EncryptedTCP, func(piece []byte) bool { piece[len(piece)/2] ^= 1; return true }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newStriped(rig.New(t, c.path), 0)
			awaitStripes(s.Rig, s.dialled, s.accepted)
			var passed atomic.Int64
			s.meddle(func(connection int, piece []byte) bool {
				return connection == 0 || passed.Add(int64(len(piece))) < rig.Large/2 || c.meddle(piece)
			})
			s.fellBack("a stripe failed")
			s.relay.Meddle.Store(nil)
			awaitStripes(s.Rig, s.dialled, s.accepted)
		})
	}
}

// onceInThree requires that one of three attempts succeeds. It is for what the product promises only while
// bytes come in time, which they do not when the whole machine stalls.
func onceInThree(t *testing.T, attempt func() error) {
	t.Helper()
	var errs []error
	for range 3 {
		err := attempt()
		if err == nil {
			return
		}
		errs = append(errs, err)
	}
	t.Fatal(errors.Join(errs...))
}

func TestStripesThatCannotConnectHoldUpOnlyTheFirstMessage(t *testing.T) {
	rig.Slow(t)
	onceInThree(t, func() error {
		s := newStriped(rig.New(t, "tcp"), 0)
		passable, pass := context.WithCancel(s.Ctx)
		defer pass()
		s.meddle(func(connection int, _ []byte) bool {
			if connection > 0 {
				<-passable.Done()
			}
			return true
		})
		s.Eventually("stripes are tried again", func() bool {
			s.fellBack("0 of 4 stripes connected")
			return s.relay.Accepted.Load() > 5
		})
		// If a message had waited for the second set, that would have ended by now.
		pass()
		awaitStripes(s.Rig, s.dialled, s.accepted)
		if n := s.relay.Accepted.Load(); n != 9 {
			return fmt.Errorf("the stripes took %d connections to work", n)
		}
		return nil
	})
}

// A load balancer may lead a stripe anywhere.
func TestStripeThatReachesAnotherListenerGivesItNoData(t *testing.T) {
	t.Run("of Weft", func(t *testing.T) {
		s := newStriped(rig.New(t, "tcp"), 0)
		s.relay.Target.Store(new(s.Listen(s.Open(weft.Config{})).Addr().String()))
		s.fellBack("no endpoint of this listener expects", "stripes connected")
	})
	t.Run("that takes anything", func(t *testing.T) {
		s := newStriped(rig.New(t, "tcp"), 0)
		stranger, err := new(net.ListenConfig).Listen(s.Ctx, "tcp", "127.0.0.1:0")
		s.OK(err)
		defer stranger.Close()
		s.relay.Target.Store(new(stranger.Addr().String()))
		heard := rig.Async(func() error {
			conn, err := stranger.Accept()
			if err != nil {
				return err
			}
			defer conn.Close()
			_, err = wire.ReadRecord(conn)
			_ = wire.WriteRecord(conn, wire.Record{Stripe: &wire.Stripe{Proof: make([]byte, 32)}})
			if n, _ := io.Copy(io.Discard, conn); n > 0 {
				return errors.New("the stranger was sent data")
			}
			return err
		})
		s.fellBack("is not the endpoint's peer", "stripes connected")
		s.OK(<-heard)
	})
}

func TestGreetingOfAStripeCannotBeUsedAgainOrForged(t *testing.T) {
	s := newStriped(rig.New(t, rig.EncryptedTCP), 0)
	var seen atomic.Pointer[wire.Stripe]
	s.meddle(func(_ int, piece []byte) bool {
		if record, _ := wire.ReadRecord(bytes.NewReader(piece)); record.Stripe != nil && record.Stripe.ID != nil {
			seen.Store(record.Stripe)
		}
		return true
	})
	awaitStripes(s.Rig, s.dialled, s.accepted)
	replayed := *seen.Load()
	later, outside := replayed, replayed
	later.Generation++
	outside.Index = -1
	for _, g := range []wire.Stripe{replayed, later, outside, {}} {
		conn := s.RawDial(s.listener)
		s.OK(wire.WriteRecord(conn, wire.Record{Stripe: &g}))
		answer, err := wire.ReadRecord(conn)
		if err != nil || !strings.Contains(answer.Failure, "no endpoint of this listener expects") {
			t.Fatalf("the answer to %+v is %+v, %v", g, answer, err)
		}
	}
	if !carry(s.Rig, s.dialled, s.accepted, rig.Large) {
		t.Fatal("the stripes no longer work")
	}
}

func TestStripesOutliveTheListenerOnlyOnADirectRoute(t *testing.T) {
	r := rig.New(t, "tcp")
	a, b := r.PairWith(weft.Config{Stripes: 2}) // Its listener has closed.
	awaitStripes(r, a, b)

	s := newStriped(r, 0)
	r.OK(s.listener.Close())
	s.fellBack("the listener has closed")
	if carry(r, s.accepted, s.dialled, rig.Large) || s.relay.Accepted.Load() != 1 {
		t.Fatal("the dialler tried an address that is no longer its peer's")
	}
}

func TestVectorGoesPastTheStripes(t *testing.T) {
	s := newStriped(rig.New(t, "tcp"), 0)
	awaitStripes(s.Rig, s.dialled, s.accepted)
	p := rig.Payload(7, rig.Large)
	receive := s.StartRecv(s.accepted, rig.AnyTag, rig.Large)
	s.OK(s.dialled.Send(s.Ctx, 1, weft.Vector(p[:5], p[5:])))
	s.Got(receive, 7, rig.Large)
	if got := s.accepted.Stats().Stripes; !strings.Contains(got.Reason, "Vector") {
		t.Fatalf("the receiver counts %+v", got)
	}
	if !carry(s.Rig, s.dialled, s.accepted, rig.Large) {
		t.Fatal("the stripes no longer work")
	}
}

// Guarantee 2: the stripes are full, and each has begun a frame.
func TestCancelFreesABufferFromStripesThatAreStuck(t *testing.T) {
	rig.OnPaths(t, tcpPaths, func(r *rig.Rig) {
		s := newStriped(r, 0)
		awaitStripes(r, s.dialled, s.accepted)
		stuck, release := make(chan struct{}, 1), make(chan struct{})
		s.meddle(func(_ int, piece []byte) bool {
			if len(piece) > 1000 {
				select {
				case stuck <- struct{}{}:
				default:
				}
				<-release
			}
			return true
		})
		unstick := sync.OnceFunc(func() { close(release) })
		defer unstick()
		out := rig.Payload(1, rig.Huge)
		receive := r.StartRecv(s.accepted, rig.AnyTag, rig.Huge)
		ctx, cancel := context.WithCancel(r.Ctx)
		sent := rig.Async(func() error { return s.dialled.Send(ctx, 1, weft.Bytes(out)) })
		<-stuck
		time.Sleep(rig.Moment)
		cancel()
		r.Is(<-sent, context.Canceled)
		clear(out)
		unstick()
		r.Fails(&receive.Request, weft.ErrInterrupted)
		clear(receive.Buf)
		awaitStripes(r, s.dialled, s.accepted)
		if slices.Max(receive.Buf) != 0 {
			r.Fatal("bytes landed after their receive had failed")
		}
	})
}

// A round takes longer here than Message.Payload waits for bytes.
func TestPayloadWaitsForStripesThatAreSlow(t *testing.T) {
	rig.Slow(t)
	r := rig.New(t, "tcp")
	node := r.Open(weft.Config{PeerTimeout: 5 * time.Second})
	l := r.Listen(node)
	ep := r.Dial(r.Open(weft.Config{}), relaytest.Start(t, l.Addr().String(), 40e3).Address)
	got := make(chan []byte, 1)
	r.OK(node.Handle(0, func(_ context.Context, m weft.Message) { got <- bytes.Clone(m.Payload()) }))
	want := rig.Payload(1, 1<<20)
	r.OK(ep.SendActive(r.Ctx, 0, nil, weft.Bytes(want)))
	if !bytes.Equal(<-got, want) || ep.Stats().Stripes.Transfers != 1 {
		t.Fatalf("the handler has other bytes, or they took no stripes: %+v", ep.Stats().Stripes)
	}
}

// Guarantee 2: the sender is alive, and only its stripes are silent.
func TestStripesThatGoSilentPutNoMessageBehindALaterOne(t *testing.T) {
	rig.Slow(t)
	onceInThree(t, func() error {
		s := newStriped(rig.New(t, "tcp"), 0)
		awaitStripes(s.Rig, s.dialled, s.accepted)
		s.meddle(func(connection int, _ []byte) bool {
			if connection > 0 {
				<-t.Context().Done()
			}
			return connection == 0
		})
		first := s.StartRecv(s.accepted, rig.AnyTag, rig.Large)
		send := s.StartSend(s.dialled, 1, 1, rig.Large)
		s.Send(s.dialled, 1, 2, 8)
		s.Recv(s.accepted, 1, 2, 8)
		first.Cancel()
		if _, err := first.Wait(s.Ctx); err != nil {
			return fmt.Errorf("the receive gave its message up: %w", err)
		}
		s.Got(first, 1, rig.Large)
		s.Wait(send)
		if got := s.accepted.Stats().Stripes; !strings.Contains(got.Reason, "brought no byte") {
			t.Fatalf("the receiver counts %+v", got)
		}
		return nil
	})
}

// Guarantee 2: the deadline falls in the first round, and the message is too large to be set aside.
func TestReceiveStaysPastItsDeadlineWhileStripesBringBytes(t *testing.T) {
	rig.Slow(t)
	onceInThree(t, func() error {
		s := newStriped(rig.New(t, "tcp"), 10e6)
		awaitStripes(s.Rig, s.dialled, s.accepted)
		const size = 16 << 20
		sent := rig.Async(func() error { return s.dialled.SendSync(s.Ctx, 1, weft.Bytes(rig.Payload(1, size))) })
		_, err := s.accepted.Probe(s.Ctx, rig.AnyTag)
		s.OK(err)
		buf := make([]byte, size)
		status, err := s.accepted.Recv(s.Soon(), 1, weft.Bytes(buf))
		if err != nil {
			return err
		}
		s.OK(<-sent)
		s.Holds(status, buf, 1, size)
		return nil
	})
}

// Later messages keep the other stripes busy, and must not hide the one that is silent.
func TestOneSilentStripeIsFoundWhileTheOthersCarryBytes(t *testing.T) {
	rig.Slow(t)
	s := newStriped(rig.New(t, "tcp"), 0)
	awaitStripes(s.Rig, s.dialled, s.accepted)
	last := int(s.relay.Accepted.Load() - 1)
	s.meddle(func(connection int, _ []byte) bool {
		if connection == last {
			<-t.Context().Done()
		}
		return connection != last
	})
	const most, size = 60, 1 << 20 // The mover has room for all of them.
	var receives []*rig.Receive
	for id := 0; s.accepted.Stats().Stripes.Fallbacks == 0; id++ {
		if id == most {
			t.Fatalf("%d messages wait for the silent stripe", most)
		}
		receives = append(receives, s.StartRecv(s.accepted, rig.AnyTag, size))
		s.StartSend(s.dialled, 1, id, size)
		time.Sleep(200 * time.Millisecond)
	}
	for id, receive := range receives {
		s.Got(receive, id, size)
	}
}
