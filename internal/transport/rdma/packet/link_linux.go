package packet

import (
	"cmp"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/transport/tcp"
	"github.com/weftcomm/weft/internal/wire"
)

// Link is a transport.Link over Rails.
type Link struct {
	// Waker is for the Devices of its Rails to call.
	Waker Waker

	// Mover is the RDMA mover that Caps reports, or nil.
	Mover transport.Mover

	// PolledMover is the same mover if the Rails are Polled, and else nil.
	PolledMover PolledMover

	// OnClose, unless it is nil, is called when the link has closed its Rails.
	OnClose func()

	// Timeout is how long a Rail that is Polled may hold a packet back. If it is 0, there is no limit.
	Timeout time.Duration

	port       *Port
	dialled    bool
	peerWindow int // See LimitWindow.

	rails     []*railState
	live      []*railState     // The rails that have not failed.
	unused    []transport.Rail // The devices that were passed over.
	failures  int
	revivals  int // This many of rails have a revival.
	lingering int // This many of rails linger.
	fault     error

	onChange func(transport.Rail) // It may be nil.

	side      transport.Link // The side channel: the handshake's TCP connection.
	sideFault error
	mayUseTCP bool
	sinceSide int         // Polls since the side channel was last polled.
	sideDue   atomic.Bool // Its descriptor has been reported.

	sender
	window
	receiver
	sleeper
	stall stallTimer
}

// railState is a Rail with its index in the link, which is the same on both sides.
type railState struct {
	Rail
	name        string
	index, slot int
	failed      error
	since       time.Duration // The rail was set up at this time.

	unfenced bool // It has been given a packet in a slab since its last fence.
	fence    Ticket

	// A rail lingers if it has failed with sends under way, in failedEpoch, and the peer may still have its end open.
	// Such a send could carry whatever its buffer holds by then, so the link refills none meanwhile.
	lingers     bool
	failedEpoch uint64

	// See revive_linux.go for these.
	epoch          uint64
	revival        *revival
	retryAt, pause time.Duration
	offeredAt      time.Duration
}

func newRailState(r Rail, index int) *railState {
	return &railState{Rail: r, name: r.Name(), index: index, slot: r.Slot(), since: sys.Now()}
}

// New returns a Link to which Rails are yet to be added.
func (p *Port) New(s transport.Setup) (*Link, error) {
	side, err := tcp.Provider().Connect(s)
	if err != nil {
		return nil, err
	}
	return p.newWithSide(side, s)
}

// newWithSide is New for a side channel that is already a link. It takes that link over.
func (p *Port) newWithSide(side transport.Link, s transport.Setup) (*Link, error) {
	own, err := p.newBlock(OwnSize)
	if err != nil {
		side.Close()
		return nil, err
	}
	l := &Link{port: p, side: side, mayUseTCP: s.MayUseTCP, dialled: s.Dialled, peerWindow: MaxWindow}
	l.Waker.port, l.own = p, own
	l.arrived = make([]receivedPacket, MinWindow)
	for i := range l.acks {
		l.acks[i] = slot{buffer: buffer{own.Bytes[i*headerSize:][:headerSize], own}, size: headerSize}
	}
	l.useOwnBlock()
	return l, nil
}

// Add takes over a Rail that works, even if it fails. Both sides add theirs in the same order.
func (l *Link) Add(r Rail) error {
	m := newRailState(r, len(l.rails))
	l.rails, l.live = append(l.rails, m), append(l.live, m)
	if r.Polled() && !l.polled {
		l.polled = true
		if err := l.openTimer(); err != nil {
			return err
		}
	}
	return l.register(r)
}

// register lets a Rail read all the memory that the link sends from.
func (l *Link) register(r Rail) error {
	for _, b := range l.blocks() {
		if err := b.Register(r.Slot()); err != nil {
			return err
		}
	}
	return nil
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
func (l *Link) Failures() int { return l.failures }

// OnChange implements transport.MultiRail.
func (l *Link) OnChange(f func(transport.Rail)) { l.onChange = f }

func (l *Link) announce(r transport.Rail) {
	if l.onChange != nil {
		l.onChange(r)
	}
}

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
	l.failures++
	if sys.Now()-m.since >= steadyTime {
		m.pause = 0
	}
	l.announce(transport.Rail{Name: m.name, Reason: why.Error()})
	if l.polled && m.Sending() {
		m.lingers, m.failedEpoch = true, m.epoch
		l.lingering++
	}
	l.copyOut(m)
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
	l.reportFailure(m, why)
	if len(l.live) == 0 && !l.mayUseTCP && !l.malformed {
		l.fault = fmt.Errorf("every device has failed, and TCP may not stand in (%s)", strings.Join(reasons, "; "))
	}
	l.markLost(m)
}

// peerHasClosed follows the peer's railFailed, with which it also answers this side's.
func (l *Link) peerHasClosed(m *railState, epoch uint64) {
	if m.lingers && epoch >= m.failedEpoch {
		m.lingers = false
		l.lingering--
	}
}

func (l *Link) reportFailure(m *railState, why error) {
	text := why.Error()
	l.queueSide(m.header(railFailed), []byte(text[:min(len(text), maxReason)]))
}

// pollRails takes in the packets that have arrived on every Rail.
func (l *Link) pollRails() (found bool) {
	for _, m := range l.rails {
		if m.failed != nil {
			continue
		}
		got, err := l.pollRail(m)
		found = found || got || err != nil
		if err != nil {
			l.fail(m, err)
		}
	}
	return l.revivals > 0 && l.pollRevivals() || found
}

func (l *Link) pollRail(m *railState) (found bool, err error) {
	l.packets, err = m.Poll(l.packets[:0])
	for _, p := range l.packets {
		l.receive(m, p)
	}
	found = len(l.packets) > 0
	clear(l.packets)
	return found, err
}

// sideEvery is the number of polls after which a link that is busy or spinning polls the side channel.
const sideEvery = 256

// Poll implements transport.Link. It also reports work while the mover is Moving, so that the caller does not sleep.
func (l *Link) Poll(s transport.Sink) (found bool, err error) {
	l.sinceSide++
	if l.armed {
		l.disarm()
	}
	if l.sinceSide >= sideEvery || l.sideDue.Load() || len(l.live) == 0 {
		found = l.pollSide()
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
	if l.PolledMover != nil {
		l.pollMover()
	}
	if found && !l.malformed {
		l.pollDelay = 0
		return true, nil
	}
	err = cmp.Or(l.fault, l.sideFault)
	return err == nil && l.PolledMover != nil && l.PolledMover.Moving(), err
}

// Sweep implements transport.Link. It acknowledges the last packets, so that the peer can give its slabs back.
func (l *Link) Sweep(now time.Duration) (again bool, err error) {
	again = l.sweepWindow(now)
	again = l.sweepRails(now) || again
	l.mustAck = l.mustAck || l.reported != l.consumed
	if l.unsent() {
		l.Waker.Wake()
	}
	sideAgain, err := l.side.Sweep(now)
	return again || sideAgain, err
}

// PeerFinished reports whether the peer's Fin has been delivered.
func (l *Link) PeerFinished() bool { return l.finCame }

// Close implements transport.Link.
func (l *Link) Close() {
	l.Waker.armed.Store(false)
	for _, m := range l.rails {
		l.dropRevival(m)
	}
	for _, m := range l.live {
		l.copyOut(m)
		m.Close()
	}
	l.live, l.mayUseTCP = nil, l.overTCP() // Rails must not begin to list TCP now.
	l.side.Close()
	l.closeTimer()
	l.releaseSlabs()
	l.own.Release()
	l.own = nil
	if l.OnClose != nil {
		l.OnClose()
	}
}
