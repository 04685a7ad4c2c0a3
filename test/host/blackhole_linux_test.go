package host

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold guarantee 4 on a path that drops large packets and passes small ones.

const cablePeerTimeout = 5 * time.Second

// A cableEnd is one of two network namespaces that a cable joins, and its endpoint to the other.
type cableEnd struct {
	*testproc.Host
	ep *weft.Endpoint
}

func layCable(t *testing.T) (near, far cableEnd) {
	near.Host, far.Host = testproc.NewHost(t), testproc.NewHost(t)
	near.Join(far.Host, "cable", "10.214.0.1", "10.214.0.2")
	for _, end := range []cableEnd{near, far} {
		end.Run("ip link set dev cable gso_max_segs 1") // The filters must see packets as a wire would.
	}
	return near, far
}

// listen opens a node at the near end.
func (e cableEnd) listen(r *rig.Rig, cfg weft.Config) (l *weft.Listener) {
	cfg.PeerTimeout = cablePeerTimeout
	node := r.Open(cfg)
	var err error
	e.Do(func() { l, err = node.Listen("10.214.0.1:0") })
	r.OK(err)
	return l
}

// connectByCable returns the two ends, connected over TCP.
func connectByCable(t *testing.T, cfg weft.Config) (near, far cableEnd) {
	near, far = layCable(t)
	return connectEnds(t, cfg, near, far)
}

func connectEnds(t *testing.T, cfg weft.Config, near, far cableEnd) (_, _ cableEnd) {
	r := rig.New(t, "tcp")
	cfg.PeerTimeout = cablePeerTimeout
	l, node := near.listen(r, cfg), r.Open(cfg)
	var err error
	far.Do(func() { far.ep, err = node.Dial(t.Context(), l.Addr().String()) })
	r.OK(err)
	near.ep, err = l.Accept(t.Context())
	r.OK(err)
	return near, far
}

// connectByRouter is connectByCable with a router between the ends, whose cable to the near one is "cable".
func connectByRouter(t *testing.T) (near, far cableEnd, router *testproc.Host) {
	near, middle := layCable(t)
	router, far.Host = middle.Host, testproc.NewHost(t)
	router.Join(far.Host, "uplink", "10.214.1.1", "10.214.1.2")
	var err error
	router.Do(func() { err = os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0o600) })
	if err != nil {
		t.Fatal(err)
	}
	near.Run("ip route add default via 10.214.0.2")
	far.Run("ip route add default via 10.214.1.1")
	far.Run("ip link set dev uplink gso_max_segs 1")
	near, far = connectEnds(t, weft.Config{Insecure: true}, near, far)
	return near, far, router
}

// drop discards the packets that match an nft expression at a hook.
func (e cableEnd) drop(hook, match string) {
	e.Run("nft add table inet t ; add chain inet t c { type filter hook " + hook + " priority 0 ; } ; " +
		"add rule inet t c " + match + " drop")
}

// together runs subtests that mostly wait, all at once. T.Parallel would run only one for each core.
func together(t *testing.T, subtests map[string]func(*testing.T)) {
	rig.Slow(t)
	var all sync.WaitGroup
	for name, subtest := range subtests {
		all.Go(func() { t.Run(name, subtest) })
	}
	all.Wait()
}

// chatter sends small messages until the endpoint fails or the test ends.
func chatter(t *testing.T, ep *weft.Endpoint) {
	var sender sync.WaitGroup
	t.Cleanup(sender.Wait)
	sender.Go(func() {
		for t.Context().Err() == nil && ep.Send(t.Context(), 9, weft.Buffer{}) == nil {
			time.Sleep(50 * time.Millisecond)
		}
	})
}

// loses waits for a message that never comes, and checks that the peer is lost in time.
func loses(t *testing.T, ep *weft.Endpoint, since time.Time, words string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 3*cablePeerTimeout)
	defer cancel()
	_, err := ep.Recv(ctx, 2, weft.Buffer{})
	took := time.Since(since)
	if !errors.Is(err, weft.ErrPeerLost) || !strings.Contains(err.Error(), words) || took > cablePeerTimeout {
		t.Errorf("after %v, with a timeout of %v: %v", took, cablePeerTimeout, err)
	}
}

func TestBlackHoleLosesThePeerAndNamesTheMTU(t *testing.T) {
	const tooLarge = "meta length > 1000"
	plain, encrypted := weft.Config{Insecure: true}, weft.Config{Secret: rig.Secret, Encrypt: true}
	send := func(t *testing.T, from cableEnd) time.Time {
		err := from.ep.Send(t.Context(), 1, weft.Bytes(make([]byte, 4096)))
		if err != nil {
			t.Fatal(err)
		}
		return time.Now()
	}
	bothFail := func(t *testing.T, from, to cableEnd) {
		sent := send(t, from)
		// The receiver is asked first, so the sender's node makes no call meanwhile.
		loses(t, to.ep, sent, "")
		loses(t, from.ep, sent, "MTU")
	}
	together(t, map[string]func(*testing.T){
		"from the listener": func(t *testing.T) {
			near, far := connectByCable(t, plain)
			far.drop("input", tooLarge)
			time.Sleep(time.Second) // The nodes fall asleep.
			bothFail(t, near, far)
		},
		"from the dialler, encrypted": func(t *testing.T) {
			near, far := connectByCable(t, encrypted)
			near.drop("input", tooLarge)
			bothFail(t, far, near)
		},
		"in the sender's own host": func(t *testing.T) {
			near, far := connectByCable(t, plain)
			near.drop("output", tooLarge)
			bothFail(t, near, far)
		},
		"with small messages coming back": func(t *testing.T) {
			near, far := connectByCable(t, plain)
			far.drop("input", tooLarge)
			chatter(t, far.ep)
			bothFail(t, near, far)
		},
		"with small messages both ways": func(t *testing.T) {
			near, far := connectByCable(t, encrypted)
			far.drop("input", tooLarge)
			chatter(t, near.ep)
			chatter(t, far.ep)
			bothFail(t, near, far)
		},
		"with large messages both ways": func(t *testing.T) {
			near, far := connectByCable(t, plain)
			near.drop("input", tooLarge)
			far.drop("input", tooLarge)
			send(t, far)
			sent := send(t, near)
			// Whichever gives up first resets the other.
			_, nearErr := near.ep.Recv(t.Context(), 2, weft.Buffer{})
			loses(t, far.ep, sent, map[bool]string{false: "MTU"}[strings.Contains(nearErr.Error(), "MTU")])
		},
	})
}

func TestSlowLossyAndStoppedPeersAreNoBlackHole(t *testing.T) {
	// streams keeps the sender's socket full for longer than the timeout.
	streams := func(t *testing.T, from, to cableEnd) {
		ctx, cancel := context.WithTimeout(t.Context(), cablePeerTimeout+time.Second)
		defer cancel()
		var sender sync.WaitGroup
		defer sender.Wait()
		defer to.ep.Abort()
		defer from.ep.Abort()
		sender.Go(func() {
			var err error
			for message := make([]byte, 16<<10); err == nil; {
				err = from.ep.Send(t.Context(), 1, weft.Bytes(message))
			}
		})
		var err error
		for message := make([]byte, 16<<10); err == nil && ctx.Err() == nil; {
			_, err = to.ep.Recv(ctx, 1, weft.Bytes(message))
		}
		if ctx.Err() == nil {
			t.Error(err)
		}
	}
	// arrives sends a large packet, and requires that the peer has it once meanwhile has returned.
	arrives := func(t *testing.T, from, to cableEnd, meanwhile func()) {
		defer to.ep.Abort()
		defer from.ep.Abort()
		err := from.ep.Send(t.Context(), 2, weft.Bytes(make([]byte, 4096)))
		meanwhile()
		err = errors.Join(err, from.ep.Flush(t.Context()))
		if err != nil {
			t.Error(err)
		}
	}
	together(t, map[string]func(*testing.T){
		"a few losses with a long round trip": func(t *testing.T) {
			near, far := layCable(t)
			near.Run("ip route add 10.214.0.2 dev cable rto_min 700ms")
			near, far = connectEnds(t, weft.Config{Insecure: true}, near, far)
			far.drop("input", "meta length > 1000")
			arrives(t, near, far, func() {
				time.Sleep(3500 * time.Millisecond)
				far.Run("nft flush ruleset")
			})
		},
		"acknowledgements behind the peer's data": func(t *testing.T) {
			near, far, router := connectByRouter(t)
			router.Run("tc qdisc add dev cable root tbf rate 20kbit burst 2kb limit 1mb")
			err := far.ep.Send(t.Context(), 1, weft.Bytes(make([]byte, 14<<10)))
			if err != nil {
				t.Fatal(err)
			}
			time.Sleep(100 * time.Millisecond) // The router's queue now takes over 5 s.
			arrives(t, near, far, func() {
				time.Sleep(cablePeerTimeout)
				router.Run("tc qdisc change dev cable root tbf rate 10mbit burst 16kb limit 1mb")
			})
		},
		"slow": func(t *testing.T) {
			near, far := connectByCable(t, weft.Config{Insecure: true})
			near.Run("tc qdisc add dev cable root tbf rate 64kbit burst 2kb latency 2s")
			streams(t, near, far)
		},
		"lossy": func(t *testing.T) {
			near, far := connectByCable(t, weft.Config{Insecure: true})
			near.Run("tc qdisc add dev cable root tbf rate 10mbit burst 16kb latency 100ms")
			far.drop("input", "numgen inc mod 5 == 0")
			streams(t, near, far)
		},
		"stopped": func(t *testing.T) {
			r := rig.New(t, "tcp")
			near, far := layCable(t)
			l := near.listen(r, weft.Config{Insecure: true})
			child := far.Start(t, testproc.Spec{Role: rig.EchoRole, Args: []string{l.Addr().String()}})
			ep, err := l.Accept(t.Context())
			r.OK(err)
			child.Stop()
			for range 120 {
				r.OK(ep.StartSend(new(weft.Request), 1, weft.Bytes(make([]byte, rig.Eager))))
			}
			time.Sleep(cablePeerTimeout + time.Second)
			child.Signal(syscall.SIGCONT)
			r.OK(ep.Flush(t.Context()))
		},
	})
}
