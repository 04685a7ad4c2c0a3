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

	// Mover goes into the Caps.
	Mover transport.RDMAMover

	// Timeout is how long a Rail without Fds may hold a packet back. If it is 0, for ever.
	Timeout time.Duration

	// Mask is the same secret on both sides, for Rails that take packets from anyone. The
	// headers are sent under it, and one that then makes no sense is a stranger's.
	Mask uint64

	keepers atomic.Int32 // of Memory, beside the link

	rails  []*member
	live   []*member
	unused []transport.Rail
	fault  error

	side      transport.Link // the TCP connection
	sideFault error
	mayUseTCP bool
	sinceSide int // polls

	sender
	receiver
	sleeper
	stall stall
}

// member is a Rail and its place in the link, which is the same on both sides.
type member struct {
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
	return newBeside(side, s.MayUseTCP)
}

// newBeside is New for a connection that is a link already, and takes that over.
func newBeside(side transport.Link, mayCarry bool) (l *Link, err error) {
	l = &Link{side: side, mayUseTCP: mayCarry}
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
	m := &member{Rail: r, name: r.Name(), index: len(l.rails)}
	l.rails, l.live = append(l.rails, m), append(l.live, m)
	l.polled = l.polled || len(r.Fds()) == 0
	return l.watch(r.Fds())
}

// PassOver notes a device that is not added.
func (l *Link) PassOver(name string, why error) {
	l.unused = append(l.unused, transport.Rail{Name: name, Reason: why.Error()})
}

// Rails implements transport.Railed.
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

// Failures implements transport.Railed.
func (l *Link) Failures() (n int) {
	for _, m := range l.rails {
		if m.failed != nil {
			n++
		}
	}
	return n
}

func (l *Link) overTCP() bool { return len(l.live) == 0 && l.mayUseTCP }

// Caps implements transport.Link.
func (l *Link) Caps() transport.Caps {
	return transport.Caps{MaxEager: wire.MaxEager, MaxData: maxData, PollCost: 4 * len(l.rails), Mover: l.Mover, MaxRound: wire.MaxRound}
}

// fail gives a Rail up, and has what it may have lost sent again.
func (l *Link) fail(m *member, why error) {
	if m.failed != nil {
		return
	}
	m.failed = why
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
	l.notify(wire.Header{Kind: railFailed, A: uint64(m.index)}, []byte(why.Error()))
	if len(l.live) == 0 && !l.mayUseTCP && !l.garbled {
		l.fault = fmt.Errorf("every device has failed, and TCP may not stand in (%s)", strings.Join(reasons, "; "))
	}
	l.lose(m)
}

// gather takes in what has arrived on every Rail.
func (l *Link) gather() (found bool) {
	for _, m := range l.rails {
		if m.failed != nil {
			continue
		}
		var err error
		l.packets, err = m.Poll(l.packets[:0])
		for _, p := range l.packets {
			l.arrive(m, p)
		}
		found = found || len(l.packets) > 0 || err != nil
		if err != nil {
			l.fail(m, err)
		}
	}
	return found
}

// sideEvery is how often a link that is busy or spinning looks at the TCP connection.
const sideEvery = 256

// Poll implements transport.Link.
func (l *Link) Poll(s transport.Sink) (found bool, err error) {
	l.sinceSide++
	if l.armed || l.sinceSide >= sideEvery || len(l.live) == 0 {
		l.armed, found = false, l.pollSide()
	}
	if !l.ready() {
		found = l.gather() || found
	}
	if l.ready() {
		l.deliver(s)
		found = true
	}
	if l.unsent() {
		l.transmit()
	}
	if found && !l.garbled {
		l.nap = 0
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
	l.live, l.mayUseTCP = nil, l.overTCP() // for Rails
	l.side.Close()
	l.closeSleep()
	if l.Memory != nil {
		l.letGo(l.Memory)
		l.Memory = nil
	}
}

// KeepMemory has Memory outlast Close until release is called, on any goroutine.
func (l *Link) KeepMemory() (release func()) {
	l.keepers.Add(1)
	memory := l.Memory
	return func() { l.letGo(memory) }
}

func (l *Link) letGo(memory []byte) {
	if l.keepers.Add(-1) < 0 {
		headroom.Unmap(memory)
	}
}
