package packet

import (
	"cmp"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/tcp"
	"github.com/weftcomm/weft/internal/wire"
)

// Link is a transport.Link over Rails.
type Link struct {
	// Memory holds the packets that are sent. Each Rail must be able to read it.
	Memory []byte

	// Mover is the RDMA mover that Caps reports, or nil.
	Mover transport.Mover

	// Timeout is how long a Rail without Fds may hold a packet back. If it is 0, there is no limit.
	Timeout time.Duration

	// Mask is a secret that both sides have, for Rails that accept packets from anyone. Each header is XORed
	// with it, and a packet whose header then makes no sense is dropped as foreign.
	Mask uint64

	memoryRefs atomic.Int32 // The users of Memory other than the link itself.

	rails  []*railState
	live   []*railState     // The rails that have not failed.
	unused []transport.Rail // The devices that were passed over.
	fault  error

	onFailure func(transport.Rail) // It may be nil.

	side      transport.Link // The side channel: the handshake's TCP connection.
	sideFault error
	mayUseTCP bool
	sinceSide int // Polls since the side channel was last polled.

	sender
	receiver
	sleeper
	stall stallTimer
}

// railState is a Rail with its index in the link, which is the same on both sides.
type railState struct {
	Rail
	name   string
	index  int
	failed error
}

// New returns a Link to which Rails are yet to be added.
func New(s transport.Setup) (*Link, error) {
	// The link holds the connection, an epoll set and a timer.
	if err := headroom.Descriptors(3); err != nil {
		return nil, err
	}
	side, err := tcp.Provider().Connect(s)
	if err != nil {
		return nil, err
	}
	return newWithSide(side, s.MayUseTCP)
}

// newWithSide is New for a side channel that is already a link. It takes that link over.
func newWithSide(side transport.Link, mayUseTCP bool) (l *Link, err error) {
	l = &Link{side: side, mayUseTCP: mayUseTCP}
	if err = l.openSleep(side.Fd()); err == nil {
		l.Memory, err = headroom.MapPrivate(memorySize)
	}
	if err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// Add takes over a Rail that works. Both sides add theirs in the same order.
func (l *Link) Add(r Rail) error {
	m := &railState{Rail: r, name: r.Name(), index: len(l.rails)}
	l.rails, l.live = append(l.rails, m), append(l.live, m)
	l.polled = l.polled || len(r.Fds()) == 0
	return l.watch(r.Fds())
}

// PassOver records a device that is not added, and why, for Rails to report.
func (l *Link) PassOver(name string, why error) {
	l.unused = append(l.unused, transport.Rail{Name: name, Reason: why.Error()})
}

// Rails implements transport.MultiRail.
func (l *Link) Rails() (all []transport.Rail) {
	for _, m := range l.rails {
		all = append(all, transport.Rail{Name: m.name})
		if m.failed != nil {
			all[len(all)-1].Reason = m.failed.Error()
		}
	}
	if l.overTCP() {
		all = append(all, transport.Rail{Name: "tcp"})
	}
	return append(all, l.unused...)
}

// Failures implements transport.MultiRail.
func (l *Link) Failures() (n int) {
	for _, m := range l.rails {
		if m.failed != nil {
			n++
		}
	}
	return n
}

// OnFailure implements transport.MultiRail.
func (l *Link) OnFailure(f func(transport.Rail)) { l.onFailure = f }

func (l *Link) overTCP() bool { return len(l.live) == 0 && l.mayUseTCP }

// Caps implements transport.Link.
func (l *Link) Caps() transport.Caps {
	return transport.Caps{
		MaxEager: wire.MaxEager, MaxData: maxData, PollCost: 4 * len(l.rails), Mover: l.Mover, MaxRound: wire.MaxRound,
	}
}

// fail closes a Rail, tells the peer, and has the packets that it may have lost sent again.
func (l *Link) fail(m *railState, why error) {
	if m.failed != nil {
		return
	}
	m.failed = why
	if l.onFailure != nil {
		l.onFailure(transport.Rail{Name: m.name, Reason: why.Error()})
	}
	l.copyOut(m)
	l.unwatch(m.Fds(), l.rails)
	m.Close()
	l.live = l.live[:0]
	var reasons []string
	for _, m := range l.rails {
		if m.failed == nil {
			l.live = append(l.live, m)
		} else {
			reasons = append(reasons, m.name+": "+m.failed.Error())
		}
	}
	l.queueSide(wire.Header{Kind: railFailed, A: uint64(m.index)}, []byte(why.Error()))
	if len(l.live) == 0 && !l.mayUseTCP && !l.malformed {
		l.fault = fmt.Errorf("every device has failed, and TCP may not stand in (%s)", strings.Join(reasons, "; "))
	}
	l.markLost(m)
}

// pollRails takes in the packets that have arrived on every Rail.
func (l *Link) pollRails() (found bool) {
	for _, m := range l.rails {
		if m.failed != nil {
			continue
		}
		var err error
		l.packets, err = m.Poll(l.packets[:0])
		for _, p := range l.packets {
			l.receive(m, p)
		}
		found = found || len(l.packets) > 0 || err != nil
		if err != nil {
			l.fail(m, err)
		}
	}
	return found
}

// sideEvery is the number of polls after which a link that is busy or spinning polls the side channel.
const sideEvery = 256

// Poll implements transport.Link.
func (l *Link) Poll(s transport.Sink) (found bool, err error) {
	l.sinceSide++
	if l.armed || l.sinceSide >= sideEvery || len(l.live) == 0 {
		l.armed, found = false, l.pollSide()
	}
	if !l.ready() {
		found = l.pollRails() || found
	}
	if l.ready() {
		l.deliver(s)
		found = true
	}
	if l.unsent() {
		l.transmit()
	}
	if found && !l.malformed {
		l.pollDelay = 0
		return true, nil
	}
	return false, cmp.Or(l.fault, l.sideFault)
}

// Sweep implements transport.Link.
func (l *Link) Sweep(now time.Duration) (bool, error) { return l.side.Sweep(now) }

// Close implements transport.Link.
func (l *Link) Close() {
	for _, m := range l.live {
		m.Close()
	}
	l.live, l.mayUseTCP = nil, l.overTCP() // Rails must not begin to list TCP now.
	l.side.Close()
	l.closeSleep()
	if l.Memory != nil {
		l.unrefMemory(l.Memory)
		l.Memory = nil
	}
}

// KeepMemory keeps Memory mapped after Close, until release is called. That may be on any goroutine.
func (l *Link) KeepMemory() (release func()) {
	l.memoryRefs.Add(1)
	memory := l.Memory
	return func() { l.unrefMemory(memory) }
}

func (l *Link) unrefMemory(memory []byte) {
	if l.memoryRefs.Add(-1) < 0 {
		headroom.Unmap(memory)
	}
}
