package shm

import (
	"errors"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/mem"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

type tokenPipe struct{ in, out chan []byte }

func (p tokenPipe) SendToken(token []byte) error  { p.out <- token; return nil }
func (p tokenPipe) ReceiveToken() ([]byte, error) { return <-p.in, nil }

// nodes is the ports of a dialler and a listener, and the links between them. The listener's are armed.
type nodes struct {
	*testing.T
	dialler, listener *port
	near, far         []*link
}

func newNodes(t *testing.T, links int) *nodes {
	n := &nodes{T: t, dialler: newPort(), listener: newPort()}
	t.Cleanup(func() {
		for _, l := range slices.Concat(n.near, n.far) {
			if !l.closed {
				l.Close()
			}
		}
		if left := len(n.dialler.dialled) + len(n.listener.accepted) + len(n.listener.awake); left != 0 {
			t.Errorf("%d doorbells are left", left)
		}
	})
	for range links {
		n.connect()
	}
	return n
}

func (n *nodes) connect() {
	there, back := make(chan []byte, 1), make(chan []byte, 1)
	var near transport.Link
	dialled := make(chan error)
	go func() {
		var err error
		near, err = n.dialler.dial(tokenPipe{back, there})
		dialled <- err
	}()
	far, err := n.listener.accept(tokenPipe{there, back})
	if err = errors.Join(err, <-dialled); err != nil {
		n.Fatal(err)
	}
	far.(*link).Join(len(n.far), func() {})
	far.Arm(false)
	n.near, n.far = append(n.near, near.(*link)), append(n.far, far.(*link))
}

func (n *nodes) post(links ...int) {
	for _, i := range links {
		n.near[i].Post(wire.Header{Kind: wire.Eager}, nil)
	}
}

// drain drains the listener's descriptors that are readable, and counts them.
func (n *nodes) drain() (readable int) {
	for _, l := range n.far {
		if l.closed {
			continue
		}
		if ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(l.Fd()), Events: unix.POLLIN}}, 0); ready > 0 {
			l.Drain()
			readable++
		}
	}
	return readable
}

func (n *nodes) reports(want ...int) {
	n.Helper()
	var got []int
	for range 1 + len(n.far)/readyBatch {
		got = n.listener.Ready(got)
	}
	slices.Sort(got)
	if !slices.Equal(got, want) {
		n.Fatalf("the port reports %v, want %v", got, want)
	}
}

func TestOneWakeUpServesEveryLinkOfANode(t *testing.T) {
	n := newNodes(t, 130)
	var most []int
	for i := range 128 {
		most = append(most, i+1)
	}
	n.post(most...)
	if readable := n.drain(); readable != 1 {
		t.Fatalf("%d descriptors are readable", readable)
	}
	n.reports(most...)

	n.post(0, 129)
	if n.drain() != 0 || n.listener.ArmAll() {
		t.Fatal("a node that was awake got a wake-up, or may sleep on a frame")
	}
	n.reports(0, 129)
	if !n.listener.ArmAll() || n.listener.Awake() {
		t.Fatal("a port with nothing to report cannot be armed")
	}
}

func TestWakeUpOutlivesTheLinkThatWasToCarryIt(t *testing.T) {
	for _, closesFirst := range []bool{true, false} {
		n := newNodes(t, 3)
		if closesFirst {
			n.far[0].Close()
			n.listener.ArmAll()
			n.post(0, 2)
			n.drain()
		} else {
			n.post(0, 2)
			n.far[0].Close()
		}
		n.reports(2)
	}
}

func TestLinkGetsItsOwnDoorbellIfTheListenerHasNoneToShare(t *testing.T) {
	n := newNodes(t, 1)
	n.far[0].Close()
	n.connect()
	n.connect()
	if n.near[1].doorbell == n.near[0].doorbell || n.near[2].doorbell != n.near[1].doorbell {
		t.Fatal("the links have the wrong doorbells")
	}
	n.post(1, 2)
	n.drain()
	n.reports(1, 2)
}

func TestRestingLinkKeepsToTheStartOfItsArea(t *testing.T) {
	a, b := pair(t)
	payload := make([]byte, 300)
	for range 1000 {
		b.Arm(false)
		if a.Post(wire.Header{Kind: wire.Eager}, payload) != transport.Sent || a.out.at.bytes%areaSize > restingSet {
			t.Fatalf("the writer has no room, or is at offset %d", a.out.at.bytes%areaSize)
		}
		if _, got := b.Peek(false); len(got) != len(payload) {
			t.Fatalf("%d bytes came", len(got))
		}
		b.Skip()
	}
}

// It takes a barrier on each side to hold this, and the race detector's atomic stores have none.
func TestFrameThatCrossesArmIsSeenOrRung(t *testing.T) {
	n := newNodes(t, 1)
	writer, reader := n.near[0], n.far[0]
	var asked, posted atomic.Int64
	await := func(count *atomic.Int64, round int64) bool {
		for spins := 1; count.Load() == round-1; spins++ {
			if spins%1000 == 0 {
				runtime.Gosched()
			}
		}
		return count.Load() == round
	}
	defer asked.Store(-1)
	go func() {
		for round := int64(1); await(&asked, round); round++ {
			writer.Post(wire.Header{Kind: wire.Eager}, nil)
			posted.Store(round)
		}
	}()
	delay := 0 // It follows the moment at which the two cross.
	for round, began := int64(1), time.Now(); time.Since(began) < 500*time.Millisecond; round++ {
		reader.setAsleep(0)
		reader.report()
		asked.Store(round)
		for range delay {
			mem.Pause()
		}
		sleeps := reader.Arm(false) != 0
		await(&posted, round)
		if rung := reader.doorbell.mine.rung[0].Swap(0) != 0; sleeps && !rung {
			t.Fatalf("the reader sleeps on frame %d", round)
		}
		reader.Peek(false)
		reader.Skip()
		if sleeps {
			delay = min(delay+1, 1000)
		} else {
			delay = max(delay-1, 0)
		}
	}
}
