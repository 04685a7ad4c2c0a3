package packet

import (
	"cmp"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// A link sleeps on its side channel's descriptor, and its Port reports the work of its rails.
//
// A Rail that is Polled cannot wake it. Then the link tells the peer that it sleeps, and the peer sends a wakeUp
// over the side channel with its next packet. While the link waits for packets that are known to be in
// flight, in either direction, a timer wakes it to poll, at delays that grow between these bounds.
const (
	minPollDelay = 100 * time.Microsecond
	maxPollDelay = 50 * time.Millisecond
)

// PolledMover is a mover whose devices move its bytes only while the link's Rails are polled.
type PolledMover interface {
	// Busy reports whether it has operations under way, and NeedsPeer whether those may wait for the peer to poll.
	Busy() bool
	NeedsPeer() bool

	// Moving reports whether a poll is likely to have moved bytes, though nothing has completed.
	Moving() bool
}

// sleeper is the state with which a Link sleeps.
type sleeper struct {
	epoll, timer int    // These descriptors are 0 unless a Rail is Polled.
	sideEvents   uint32 // The epoll events that are registered for the side channel.
	armed        bool
	needs        int // The size of the latest frame that found no room.

	sideBuffered bool // The side channel holds frames that need a Push.
	sideQueue    []sideFrame

	polled         bool // Some Rail is Polled.
	sleepAnnounced bool // The peer has been told that this side sleeps.
	peerAsleep     bool
	expected       uint32 // The packets that the peer has sealed, according to its last wakeUp.
	pollDelay      time.Duration
	timerSet       bool
}

// openTimer gives a link whose rails are Polled its timer, and an epoll set for that and the side channel.
func (l *Link) openTimer() error {
	if err := headroom.Descriptors(2); err != nil {
		return err
	}
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	l.epoll, l.sideEvents = epoll, unix.EPOLLIN
	timer, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
	if err != nil {
		return os.NewSyscallError("timerfd_create", err)
	}
	l.timer = timer
	readable := &unix.EpollEvent{Events: unix.EPOLLIN}
	return os.NewSyscallError("epoll_ctl", errors.Join(
		unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, l.side.Fd(), readable),
		unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, timer, readable)))
}

func (s *sleeper) closeTimer() {
	for _, fd := range [...]int{s.epoll, s.timer} {
		if fd != 0 {
			sys.Close(fd)
		}
	}
}

// Fd implements transport.Link.
func (l *Link) Fd() int {
	if l.polled {
		return l.epoll
	}
	return l.side.Fd()
}

// Join implements transport.PortLink.
func (l *Link) Join(id int, woke func()) transport.Port {
	l.Waker.id = id
	l.port.woke.Store(&woke)
	return l.port
}

// Drain implements transport.PortLink. Only a poll reads the side channel.
func (l *Link) Drain() bool {
	l.sideDue.Store(true)
	return false
}

// Prefetch implements transport.PortLink. There is nothing to prepare.
func (*Link) Prefetch() {}

func (l *Link) disarm() {
	l.armed = false
	l.Waker.armed.Store(false)
}

func (l *Link) wakePeer() {
	l.peerAsleep = false
	l.queueSide(wire.Header{Kind: wakeUp, A: uint64(l.sealed), B: l.railOfOldest()}, nil)
}

// expects reports whether the peer's last wakeUp announced packets that are yet to be consumed.
func (l *Link) expects() bool { return int32(l.expected-l.consumed) > 0 }

// announceSleep asks the peer for a wakeUp. It also acknowledges packets, in case an acknowledgement was lost.
func (l *Link) announceSleep() {
	l.sleepAnnounced = true
	l.queueSide(wire.Header{Kind: asleep, A: uint64(l.consumed)}, nil)
}

// Arm implements transport.Link.
func (l *Link) Arm(room bool) transport.Interest {
	l.armed = true
	l.Waker.armed.Store(true)
	drained := l.drained()
	l.pollRails()
	l.seal()
	l.transmit()
	for _, m := range l.live {
		m.Rest()
	}
	if l.ready() || cmp.Or(l.fault, l.sideFault) != nil || room && l.hasRoom(l.needs) || l.drained() != drained {
		return 0
	}
	if l.overTCP() && !l.sideBuffered && (l.sent != l.sealed || l.unsent()) {
		return 0 // The side channel has found room since it refused these packets.
	}
	if l.polled {
		return l.armPolled(room)
	}
	return l.armSide()
}

func (l *Link) armSide() transport.Interest {
	want := l.side.Arm(l.sideBuffered)
	if want == 0 {
		l.sinceSide = sideEvery
	}
	return want
}

// armPolled is the end of Arm for a link whose rails are Polled.
func (l *Link) armPolled(room bool) transport.Interest {
	if l.stalled() {
		l.failStalled()
		return 0
	}
	l.fault = l.setTimer(room)
	want := l.armSide()
	events := uint32(unix.EPOLLIN)
	if want&transport.Writable != 0 {
		events |= unix.EPOLLOUT
	}
	if want != 0 && events != l.sideEvents && l.fault == nil {
		l.sideEvents = events
		err := unix.EpollCtl(l.epoll, unix.EPOLL_CTL_MOD, l.side.Fd(), &unix.EpollEvent{Events: events})
		l.fault = os.NewSyscallError("epoll_ctl", err)
	}
	if want == 0 || l.fault != nil {
		return 0
	}
	return transport.Readable
}

// mustPoll reports whether the link waits for something that brings no wakeUp.
func (l *Link) mustPoll(room bool) bool {
	if l.revivals > 0 || l.PolledMover != nil && l.PolledMover.Busy() {
		return true
	}
	// A bare acknowledgement, which is what makes room, is such a thing.
	needsAck := room || l.final || len(l.rest) > 0
	return len(l.live) > 0 && (needsAck || l.sending() || l.sent != l.sealed || l.unsent() || l.expects())
}

// pollMover keeps both sides polling while the mover needs that. The peer says when it sleeps again.
func (l *Link) pollMover() {
	if l.Mover.HasCompletions() {
		l.pollDelay = 0
	}
	if l.peerAsleep && l.PolledMover.NeedsPeer() {
		l.wakePeer()
	}
}

// setTimer arranges for a link whose rails are Polled to be woken, by the peer or by the timer.
func (l *Link) setTimer(room bool) error {
	waits := l.mustPoll(room)
	if !l.sleepAnnounced && len(l.live) > 0 && !l.expects() {
		l.announceSleep()
	}
	if l.peerAsleep && l.pollDelay >= time.Millisecond && (l.sending() || l.sent != l.sealed) {
		l.wakePeer() // The libfabric provider may need the peer to poll.
	}
	if l.PolledMover != nil {
		l.pollMover()
	}
	if !waits && !l.timerSet {
		return nil
	}
	var when unix.ItimerSpec // Setting the timer also clears an expiry.
	l.timerSet = waits
	if waits {
		l.pollDelay = min(max(l.pollDelay+l.pollDelay/4, minPollDelay), maxPollDelay)
		when.Value = unix.NsecToTimespec(int64(l.pollDelay))
	}
	return os.NewSyscallError("timerfd_settime", unix.TimerfdSettime(l.timer, 0, &when, nil))
}
