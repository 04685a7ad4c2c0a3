package faults

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"runtime/pprof"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
	"weak"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// The survivor's host has a cable to each of two others. Faults hit the far one.
const (
	farCable, hereForFar, farAddress       = "far", "10.213.1.1", "10.213.1.2"
	asideCable, hereForAside, asideAddress = "aside", "10.213.2.1", "10.213.2.2"
)

// path is where a peer is, and so how it is reached.
type path struct {
	name, transport string
	encrypted       bool
	host            *testproc.Host
	address         string // The peer's address.
	survivor        string // The survivor's address, as the peer dials it.
}

// survivor is the node under test, which is this process's only one.
type survivor struct {
	*testing.T
	*trafficNode
	peerTimeout time.Duration
	listener    *weft.Listener
	rng         *rand.Rand
	here, far   *testproc.Host
	paths       []path // Shared memory is the first.
	bystanders  []*peer

	// endpoints lists every endpoint that the node has had. A leaked one is too small to show in the heap's size.
	endpoints []weak.Pointer[weft.Endpoint]
}

// keptEndpoints allows for the node's hints, such as where a handler's last message came from.
const keptEndpoints = 4

// survive runs a test in a process of its own. It requires that the bystanders lose
// nothing meanwhile, and that afterwards the node, still open, rests and holds no more than before.
func survive(t *testing.T, peerTimeout time.Duration, test func(*survivor)) {
	t.Helper()
	t.Parallel()
	testproc.Isolate(t, func(here *testproc.Host) {
		s := newSurvivor(t, here, peerTimeout)
		aside := path{"tcp", "tcp", false, testproc.NewHost(t), asideAddress, hereForAside}
		here.Join(aside.host, asideCable, hereForAside, asideAddress)

		// What is made once, at its first use, belongs to the base.
		first := s.connect(s.paths[len(s.paths)-1], script{trafficMode: trafficMode{Pause: lightLoad}})
		s.advance(first)
		first.finish()
		s.rest()
		base := held()

		for _, on := range []path{s.paths[0], aside} {
			s.bystanders = append(s.bystanders, s.connect(on, script{trafficMode: trafficMode{Pause: lightLoad}}))
		}
		s.advance()
		test(s)
		s.advance()
		for _, p := range s.bystanders {
			p.finish()
			t.Logf("the bystander over %s: %v steps sent, %v arrived", p.path.name, counts(&p.sent), counts(&p.arrived))
		}
		s.bystanders = nil
		s.rest()
		var now resources
		if !eventually(func() bool { now = held(); return now.beyond(base) == "" }) {
			s.stuck("before: %v\nafter: %v\n%s", base, now, now.beyond(base))
		}
		t.Logf("before: %v; after: %v", base, now)
		collected := func(ep weak.Pointer[weft.Endpoint]) bool { return ep.Value() == nil }
		if kept := slices.DeleteFunc(s.endpoints, collected); len(kept) > keptEndpoints {
			t.Fatalf("%d endpoints have leaked", len(kept))
		}
		s.ok(s.Close())
	})
}

func newSurvivor(t *testing.T, here *testproc.Host, peerTimeout time.Duration) *survivor {
	t.Helper()
	rng := rand.New(rand.NewPCG(*seed, 0))
	s := &survivor{T: t, peerTimeout: peerTimeout, here: here, far: testproc.NewHost(t), rng: rng}
	t.Logf("the seed is %d", *seed)
	here.Join(s.far, farCable, hereForFar, farAddress)
	s.paths = []path{
		{"shm", "shm", false, here, "127.0.0.1", "127.0.0.1"},
		{"tcp", "tcp", false, s.far, farAddress, hereForFar},
		{"encrypted tcp", "tcp", true, s.far, farAddress, hereForFar},
	}
	var err error
	s.trafficNode, err = openTrafficNode(peerTimeout, false)
	s.ok(err)
	s.listener, err = s.Listen(":0")
	s.ok(err)
	return s
}

func (s *survivor) ok(err error) {
	s.Helper()
	if err != nil {
		s.Fatal(err)
	}
}

// is requires that err is target, and has these words.
func (s *survivor) is(err, target error, words ...string) {
	s.Helper()
	missing := func(w string) bool { return !strings.Contains(err.Error(), w) }
	if !errors.Is(err, target) || slices.ContainsFunc(words, missing) {
		s.Fatalf("got %v, want %v with %q", err, target, words)
	}
}

// stuck fails the test, and shows what every goroutine is doing.
func (s *survivor) stuck(format string, args ...any) {
	s.Helper()
	_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 1) // The test fails whether or not this works.
	s.Fatalf(format, args...)
}

func (s *survivor) await(what string, done <-chan struct{}) {
	s.Helper()
	select {
	case <-done:
	case <-time.After(testproc.Patience):
		s.stuck("it waited in vain until %s", what)
	}
}

func patient() (context.Context, context.CancelFunc) {
	return context.WithTimeout(background, testproc.Patience)
}

func (s *survivor) accept() *weft.Endpoint {
	s.Helper()
	ctx, cancel := patient()
	defer cancel()
	ep, err := s.listener.Accept(ctx)
	s.ok(err)
	return ep
}

// advance returns when every flow of these peers and of the bystanders has made
// a whole step since the call. None may have failed.
func (s *survivor) advance(peers ...*peer) {
	s.Helper()
	peers = append(peers[:len(peers):len(peers)], s.bystanders...)
	marks := make([][2][flows]uint64, len(peers))
	for i, p := range peers {
		marks[i] = p.steps()
	}
	for i, p := range peers {
		if !eventually(func() bool { return isClosed(p.broken) || p.hasPassed(marks[i]) }) {
			s.stuck("the traffic with %v has stalled: it went from %v to %v", p.ep, marks[i], p.steps())
		}
		p.unharmed()
	}
}

// rest requires that the node does not spin when it has nothing to do. The bystanders pause for it.
func (s *survivor) rest() {
	s.Helper()
	s.gate.Lock()
	defer s.gate.Unlock()
	for _, p := range s.bystanders {
		p.child.Stop()
		defer p.child.Signal(syscall.SIGCONT)
	}
	if !eventually(isResting) {
		s.stuck("the node does not come to rest")
	}
}
