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

// A link sleeps on one epoll set, of its Rails' descriptors and the TCP connection.
//
// A Rail that is only polled cannot wake it. Then the link tells the peer that it
// sleeps, and the peer rings over TCP with its next packet. While it waits for packets
// that are known to be on their way, in either direction, a timer wakes it.
const (
	firstNap = 100 * time.Microsecond
	maxNap   = 50 * time.Millisecond
)

type sleeper struct {
	set, timer int // 0 if there is none
	sideEvents uint32
	armed      bool
	needs      int // packets, for the latest frame

	sideHeld bool
	notices  []notice

	polled     bool // a Rail has no Fds
	told       bool // the peer, that this side sleeps
	peerAsleep bool
	expected   uint32 // packets that the peer has made, by its last bell
	nap        time.Duration
	napping    bool
}

func (s *sleeper) openSleep(side int) (err error) {
	s.set, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		s.set = 0
		return os.NewSyscallError("epoll_create1", err)
	}
	s.sideEvents = unix.EPOLLIN
	return s.watch([]int{side})
}

func (s *sleeper) watch(fds []int) error {
	for _, fd := range fds {
		// Two ports of one device share a descriptor.
		if err := unix.EpollCtl(s.set, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN}); err != nil && !errors.Is(err, unix.EEXIST) {
			return os.NewSyscallError("epoll_ctl", err)
		}
	}
	return nil
}

func (s *sleeper) unwatch(fds []int, rails []*member) {
	for _, fd := range fds {
		if !slices.ContainsFunc(rails, func(m *member) bool { return m.failed == nil && slices.Contains(m.Fds(), fd) }) {
			_ = unix.EpollCtl(s.set, unix.EPOLL_CTL_DEL, fd, nil) // it is in the set
		}
	}
}

func (s *sleeper) closeSleep() {
	for _, fd := range [...]int{s.set, s.timer} {
		if fd != 0 {
			sys.Close(fd)
		}
	}
}

// Fd implements transport.Link.
func (l *Link) Fd() int { return l.set }

func (l *Link) ring() {
	l.peerAsleep = false
	l.notify(wire.Header{Kind: bell, A: uint64(l.sealed)}, nil)
}

// expects reports whether the peer has rung for packets that are yet to be consumed.
func (l *Link) expects() bool { return int32(l.expected-l.consumed) > 0 }

// sayAsleep also gives the count, in case the packet that had it is lost.
func (l *Link) sayAsleep() {
	l.told = true
	l.repost()
	l.notify(wire.Header{Kind: asleep, A: uint64(l.consumed)}, nil)
}

// Arm implements transport.Link.
func (l *Link) Arm(room bool) transport.Interest {
	l.armed = true
	for _, m := range l.live {
		m.Arm()
	}
	drained := l.drained()
	l.gather()
	l.seal()
	l.transmit()
	if l.ready() || cmp.Or(l.fault, l.sideFault) != nil || room && l.hasRoom(l.needs) || l.drained() != drained {
		return 0
	}
	if l.overTCP() && !l.sideHeld && (l.sent != l.sealed || l.unsent()) {
		return 0 // the connection has found room since it refused them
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
	want := l.side.Arm(l.sideHeld)
	events := uint32(unix.EPOLLIN)
	if want&transport.Writable != 0 {
		events |= unix.EPOLLOUT
	}
	if want != 0 && events != l.sideEvents {
		l.sideEvents = events
		l.fault = os.NewSyscallError("epoll_ctl", unix.EpollCtl(l.set, unix.EPOLL_CTL_MOD, l.side.Fd(), &unix.EpollEvent{Events: events}))
	}
	if want == 0 || l.fault != nil {
		return 0
	}
	return transport.Readable
}

func (l *Link) armPolled(room bool) (err error) {
	// No bell is rung for a bare count, which is what brings room.
	waits := len(l.live) > 0 && (l.sending() || l.sent != l.sealed || l.unsent() || l.expects() || room || l.final)
	if !l.told && len(l.live) > 0 && !l.expects() {
		l.sayAsleep()
	}
	if l.peerAsleep && l.nap >= time.Millisecond && (l.sending() || l.sent != l.sealed) {
		l.ring() // the provider may need the peer to poll
	}
	if !waits && !l.napping {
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
	var when unix.ItimerSpec // setting it also clears an expiry
	l.napping = waits
	if waits {
		l.nap = min(max(l.nap+l.nap/4, firstNap), maxNap)
		when.Value = unix.NsecToTimespec(int64(l.nap))
	}
	return os.NewSyscallError("timerfd_settime", unix.TimerfdSettime(l.timer, 0, &when, nil))
}
