package packet

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

// A link sleeps on one epoll set, which holds its rails' descriptors and the side channel.
//
// A Rail without Fds cannot wake it. Then the link tells the peer that it sleeps, and the peer sends a wakeUp
// over the side channel with its next packet. While the link waits for packets that are known to be in
// flight, in either direction, a timer wakes it to poll, at delays that grow between these bounds.
const (
	minPollDelay = 100 * time.Microsecond
	maxPollDelay = 50 * time.Millisecond
)

// sleeper is the state with which a Link sleeps.
type sleeper struct {
	epoll, timer int    // These descriptors are 0 until they are opened.
	sideEvents   uint32 // The epoll events that are registered for the side channel.
	armed        bool
	needs        int // The number of packets that the latest frame needed.

	sideBuffered bool // The side channel holds frames that need a Push.
	sideQueue    []sideFrame

	polled         bool // Some Rail has no Fds.
	sleepAnnounced bool // The peer has been told that this side sleeps.
	peerAsleep     bool
	expected       uint32 // The packets that the peer has sealed, according to its last wakeUp.
	pollDelay      time.Duration
	timerSet       bool
}

func (s *sleeper) openSleep(side int) (err error) {
	s.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		s.epoll = 0
		return os.NewSyscallError("epoll_create1", err)
	}
	s.sideEvents = unix.EPOLLIN
	return s.watch([]int{side})
}

func (s *sleeper) watch(fds []int) error {
	for _, fd := range fds {
		// Two ports of one device share a descriptor.
		err := unix.EpollCtl(s.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN})
		if err != nil && !errors.Is(err, unix.EEXIST) {
			return os.NewSyscallError("epoll_ctl", err)
		}
	}
	return nil
}

func (s *sleeper) unwatch(fds []int, rails []*railState) {
	for _, fd := range fds {
		usesFd := func(m *railState) bool { return m.failed == nil && slices.Contains(m.Fds(), fd) }
		if !slices.ContainsFunc(rails, usesFd) {
			_ = unix.EpollCtl(s.epoll, unix.EPOLL_CTL_DEL, fd, nil) // It cannot fail, since fd is in the set.
		}
	}
}

func (s *sleeper) closeSleep() {
	for _, fd := range [...]int{s.epoll, s.timer} {
		if fd != 0 {
			sys.Close(fd)
		}
	}
}

// Fd implements transport.Link.
func (l *Link) Fd() int { return l.epoll }

func (l *Link) wakePeer() {
	l.peerAsleep = false
	l.queueSide(wire.Header{Kind: wakeUp, A: uint64(l.sealed)}, nil)
}

// expects reports whether the peer's last wakeUp announced packets that are yet to be consumed.
func (l *Link) expects() bool { return int32(l.expected-l.consumed) > 0 }

// announceSleep asks the peer for a wakeUp. It also acknowledges packets, in case an acknowledgement was lost.
func (l *Link) announceSleep() {
	l.sleepAnnounced = true
	l.repost()
	l.queueSide(wire.Header{Kind: asleep, A: uint64(l.consumed)}, nil)
}

// Arm implements transport.Link.
func (l *Link) Arm(room bool) transport.Interest {
	l.armed = true
	for _, m := range l.live {
		m.Arm()
	}
	drained := l.drained()
	l.pollRails()
	l.seal()
	l.transmit()
	if l.ready() || cmp.Or(l.fault, l.sideFault) != nil || room && l.hasRoom(l.needs) || l.drained() != drained {
		return 0
	}
	if l.overTCP() && !l.sideBuffered && (l.sent != l.sealed || l.unsent()) {
		return 0 // The side channel has found room since it refused these packets.
	}
	if l.polled {
		if l.stalled() {
			l.fail(l.live[0], fmt.Errorf("a packet or its acknowledgement has not come within %v: "+
				"the path is down, or drops large packets because its MTU is too small", l.Timeout))
			return 0
		}
		l.fault = l.armPolled(room)
		if l.fault != nil {
			return 0
		}
	}
	want := l.side.Arm(l.sideBuffered)
	events := uint32(unix.EPOLLIN)
	if want&transport.Writable != 0 {
		events |= unix.EPOLLOUT
	}
	if want != 0 && events != l.sideEvents {
		l.sideEvents = events
		err := unix.EpollCtl(l.epoll, unix.EPOLL_CTL_MOD, l.side.Fd(), &unix.EpollEvent{Events: events})
		l.fault = os.NewSyscallError("epoll_ctl", err)
	}
	if want == 0 || l.fault != nil {
		return 0
	}
	return transport.Readable
}

// armPolled arranges for a link whose rails have no Fds to be woken, by the peer or by the timer.
func (l *Link) armPolled(room bool) (err error) {
	// A bare acknowledgement, which is what makes room, brings no wakeUp. So a wait for room needs the timer.
	waits := len(l.live) > 0 && (l.sending() || l.sent != l.sealed || l.unsent() || l.expects() || room || l.final)
	if !l.sleepAnnounced && len(l.live) > 0 && !l.expects() {
		l.announceSleep()
	}
	if l.peerAsleep && l.pollDelay >= time.Millisecond && (l.sending() || l.sent != l.sealed) {
		l.wakePeer() // The libfabric provider may need the peer to poll.
	}
	if !waits && !l.timerSet {
		return nil
	}
	if l.timer == 0 {
		l.timer, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK)
		if err != nil {
			l.timer = 0
			return os.NewSyscallError("timerfd_create", err)
		}
		if err := l.watch([]int{l.timer}); err != nil {
			return err
		}
	}
	var when unix.ItimerSpec // Setting the timer also clears an expiry.
	l.timerSet = waits
	if waits {
		l.pollDelay = min(max(l.pollDelay+l.pollDelay/4, minPollDelay), maxPollDelay)
		when.Value = unix.NsecToTimespec(int64(l.pollDelay))
	}
	return os.NewSyscallError("timerfd_settime", unix.TimerfdSettime(l.timer, 0, &when, nil))
}
