package faults

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft"
)

// killer is the state of TestKills.
type killer struct {
	*survivor

	// doomedListener takes the peers that dial and are killed in the handshake. Whether one
	// of those gets an endpoint cannot be known in advance.
	doomedListener *weft.Listener

	// handshakeTimes is, for each kind of handshake, about how long after its start a kill lands within it.
	handshakeTimes map[string]time.Duration

	landed map[string]int             // It counts the kills, by what they interrupted.
	delays map[string][]time.Duration // The times from a kill to the last error, by path.
}

const inHandshake = "in the handshake"

// Guarantees 1, 4 and 10.
func TestKills(t *testing.T) {
	// With this timeout, only the detection of a death can end an operation.
	survive(t, time.Hour, func(s *survivor) {
		k := &killer{
			survivor: s, handshakeTimes: map[string]time.Duration{}, landed: map[string]int{},
			delays: map[string][]time.Duration{},
		}
		defer k.acceptDoomed()()
		var deck []func()
		for _, on := range s.paths {
			for _, listens := range []bool{false, true} {
				ways := []func(path, script){k.inHandshake, k.atStart, k.inTraffic, k.whileStopped, k.inOurClose, k.inItsClose}
				for _, kill := range ways {
					deck = append(deck, func() { kill(on, script{Listens: listens}) })
				}
			}
		}
		for i := range rounds(*kills) {
			if i%len(deck) == 0 {
				s.rng.Shuffle(len(deck), func(i, j int) { deck[i], deck[j] = deck[j], deck[i] })
			}
			deck[i%len(deck)]()
			s.advance()
		}
		for tries := 0; k.landed[inHandshake] == 0; tries++ {
			k.inHandshake(s.paths[0], script{Listens: true})
			if tries == 500 {
				s.Fatal("no kill landed in a handshake")
			}
		}
		k.log()
	})
}

func (k *killer) log() {
	for _, when := range slices.Sorted(maps.Keys(k.landed)) {
		k.Logf("%4d kills %s", k.landed[when], when)
	}
	for _, name := range slices.Sorted(maps.Keys(k.delays)) {
		d := slices.Sorted(slices.Values(k.delays[name]))
		k.Logf("%s: from the kill to the last operation's error, median %v and at most %v, of %d",
			name, d[len(d)/2].Round(time.Microsecond), d[len(d)-1].Round(time.Microsecond), len(d))
	}
}

// between returns a random time, with every order of magnitude as likely as the others.
func (s *survivor) between(least, most time.Duration) time.Duration {
	return time.Duration(float64(least) * math.Pow(float64(most)/float64(least), s.rng.Float64()))
}

// shortSleep is a sleep that can be shorter than the runtime's millisecond.
func shortSleep(d time.Duration) {
	for left := unix.NsecToTimespec(int64(d)); errors.Is(unix.Nanosleep(&left, &left), unix.EINTR); {
		continue
	}
}

// killHealthy kills a peer that has come to no harm so far.
func (k *killer) killHealthy(p *peer, when string) {
	k.Helper()
	p.unharmed()
	at, _ := p.kill()
	k.delays[p.path.name] = append(k.delays[p.path.name], p.ended(weft.ErrPeerLost).Sub(at))
	k.landed[when]++
	p.release()
}

// atStart kills a peer during the exchange of keys, the passing of files, and the first use of each flow.
func (k *killer) atStart(on path, sc script) {
	p := k.connect(on, sc)
	shortSleep(k.between(10*time.Microsecond, 10*time.Millisecond))
	k.killHealthy(p, "as traffic starts")
}

func (k *killer) busy(on path, sc script) *peer {
	k.Helper()
	p := k.connect(on, sc)
	k.advance(p)
	shortSleep(k.between(100*time.Microsecond, 50*time.Millisecond))
	return p
}

func (k *killer) inTraffic(on path, sc script) { k.killHealthy(k.busy(on, sc), "in full traffic") }

// whileStopped stops a peer, lets the path fill, and then kills it.
func (k *killer) whileStopped(on path, sc script) {
	p := k.busy(on, sc)
	p.child.Stop()
	shortSleep(k.between(time.Millisecond, 30*time.Millisecond))
	k.killHealthy(p, "while stopped")
}

// closeErrors are what an operation may end with if the other side has begun to close.
var closeErrors = []error{
	weft.ErrPeerLost, io.EOF, io.ErrUnexpectedEOF, syscall.EPIPE, weft.ErrInterrupted, weft.ErrKeyRefused,
}

func (k *killer) inOurClose(on path, sc script) {
	p := k.busy(on, sc)
	p.unharmed()
	var err error
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		err = p.ep.Close()
	}()
	shortSleep(k.between(10*time.Microsecond, 3*time.Millisecond))
	p.kill()
	k.await("Close returns", closed)
	// A peer that has seen the end gives its regions up.
	p.ended(weft.ErrPeerLost, net.ErrClosed, weft.ErrInterrupted, weft.ErrKeyRefused)
	if err == nil {
		k.landed["once the survivor's Close had delivered"]++
	} else {
		k.ok(unexpected([]error{err}, weft.ErrPeerLost))
		k.landed["in the survivor's Close"]++
	}
	p.release()
}

func (k *killer) inItsClose(on path, sc script) {
	sc.Closes = true
	p := k.busy(on, sc)
	p.unharmed()
	p.child.Cue()
	p.expect(saidClosing)
	shortSleep(k.between(10*time.Microsecond, time.Millisecond))
	if _, lines := p.kill(); slices.Contains(lines, saidClosed) {
		k.landed["after the victim's Close"]++
	} else {
		k.landed["in the victim's Close"]++
	}
	p.ended(closeErrors...)
	p.release()
}

// inHandshake kills a peer in its handshake. It adjusts the delay after each miss, since a handshake is short and its
// length depends on the machine.
func (k *killer) inHandshake(on path, sc script) {
	kind := fmt.Sprint(on.name, sc.Listens)
	aim := max(k.handshakeTimes[kind], 200*time.Microsecond)
	try := k.killDialler
	if sc.Listens {
		try = k.killListener
	}
	switch begun, over := try(on, sc, k.between(aim/4, 2*aim)); {
	case !begun:
		k.handshakeTimes[kind] = min(aim*2, 50*time.Millisecond)
		k.landed["before the handshake"]++
	case over:
		k.handshakeTimes[kind] = aim / 2
		k.landed["just after the handshake"]++
	default:
		k.handshakeTimes[kind] = aim + aim/8
		k.landed[inHandshake]++
	}
}

func (k *killer) killListener(on path, sc script, after time.Duration) (begun, over bool) {
	p := k.start(on, sc)
	var ep *weft.Endpoint
	var err error
	dialled := make(chan struct{})
	go func() {
		defer close(dialled)
		ep, err = p.dial()
	}()
	shortSleep(after)
	p.kill()
	<-dialled
	if errors.Is(err, context.DeadlineExceeded) {
		k.stuck("the dial hung: %v", err)
	}
	if err == nil {
		p.begin(ep)
		p.ended(weft.ErrPeerLost)
		p.release()
	}
	return !errors.Is(err, syscall.ECONNREFUSED), err == nil
}

func (k *killer) killDialler(on path, sc script, after time.Duration) (begun, over bool) {
	sc.Address = on.reach(k.doomedListener)
	p := k.start(on, sc)
	before := k.connectionsTaken()
	p.child.Cue()
	shortSleep(after)
	_, lines := p.kill()
	return k.connectionsTaken() != before, slices.Contains(lines, saidConnected)
}

// connectionsTaken returns the kernel's count of this host's incoming connections.
func (k *killer) connectionsTaken() string {
	text, err := os.ReadFile("/proc/self/net/snmp")
	k.ok(err)
	_, rest, _ := strings.Cut(string(text), "\nTcp:")
	names, values, _ := strings.Cut(rest, "\nTcp:")
	return strings.Fields(values)[slices.Index(strings.Fields(names), "PassiveOpens")]
}

// acceptDoomed requires, until shut, that each endpoint from doomedListener is lost.
func (k *killer) acceptDoomed() (shut func()) {
	var err error
	k.doomedListener, err = k.Listen(":0")
	k.ok(err)
	var keeper sync.WaitGroup
	keeper.Go(func() {
		for ep, err := k.doomedListener.Accept(background); err == nil; ep, err = k.doomedListener.Accept(background) {
			ctx, cancel := patient()
			if _, err := ep.Recv(ctx, tagUnused, weft.Buffer{}); !errors.Is(err, weft.ErrPeerLost) {
				k.Errorf("a receive from a peer that was killed as it dialled gave %v", err)
			}
			cancel()
			ep.Abort()
		}
	})
	return func() {
		k.ok(k.doomedListener.Close())
		keeper.Wait()
	}
}
