package tcp

import (
	"fmt"
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// liveness finds a silent host or a black hole while data is outstanding.
//
// TCP_USER_TIMEOUT would be simpler, but it also ends a connection whose peer is stopped with a full window.
// Acknowledgements alone are not enough either, since probes of a full window grow minutes apart. So any
// segment counts as a sign of life, including the keep-alive probes of a stopped peer's kernel.
type liveness struct {
	timeouts
	watching  bool   // Data was outstanding at the last check.
	frames    uint32 // The count of posted frames when the output was last seen empty.
	segments  uint32 // The count of received segments at the last check.
	lastHeard time.Duration
	stalled   stall
}

// newLiveness makes the first check query the socket, since the handshake's last record may be outstanding.
func newLiveness(_ int, t timeouts) liveness { return liveness{timeouts: t, frames: math.MaxUint32} }

// check does the work of Sweep. frames counts those posted so far, and owing says that the writer holds bytes
// that the socket has not taken.
func (l *liveness) check(fd int, now time.Duration, frames uint32, owing bool) (again bool, err error) {
	if frames == l.frames && !l.watching {
		return false, nil
	}
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil || info.Segs_in == 0 || info.Unacked == 0 && info.Notsent_bytes == 0 && !owing {
		// Nothing is outstanding, or this kernel does not count segments.
		l.frames, l.watching, l.stalled = frames, false, stall{}
		return false, nil //nolint:nilerr // the kernel's own timeouts remain
	}
	queued, _ := unix.IoctlGetUint32(fd, unix.SIOCOUTQ) // If this fails, only silence is found.
	err = l.diagnose(now, info, queued)
	if err != nil {
		// A FIN would wait behind the data that does not pass, and the peer with it. A reset does not.
		_ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	}
	return err == nil, err
}

// diagnose says why a connection with queued bytes still unacknowledged has failed, or returns nil if it has not.
func (l *liveness) diagnose(now time.Duration, info *unix.TCPInfo, queued uint32) error {
	silent := l.silent(now, info)
	stalledFor := l.stalled.observe(now, l.probePeriod, info, queued)
	switch {
	case silent && l.stalled.begun:
		// If both sides have large data in a black hole, neither kernel sends anything small.
		return fmt.Errorf("%w, or the path drops large packets because its MTU is below %d", errSilent, info.Pmtu)
	case silent:
		return errSilent
	case stalledFor >= l.stall && now-l.lastHeard < l.stall:
		return fmt.Errorf("its host answers, but has acknowledged no data for %v: "+
			"the path probably drops large packets because its MTU is below %d; "+
			"compare the MTUs of both hosts and of the switches and tunnels between them",
			stalledFor.Round(time.Second), info.Pmtu)
	}
	return nil
}

// silent takes one sample of a connection that has data outstanding, and reports whether the peer's host has
// sent nothing for too long.
func (l *liveness) silent(now time.Duration, info *unix.TCPInfo) bool {
	switch {
	case !l.watching:
		l.watching = true
		// These times ignore the peer's probes, so however old they are, listen
		// for long enough to hear one.
		quiet := time.Duration(min(info.Last_ack_recv, info.Last_data_recv)) * time.Millisecond
		l.lastHeard = now - min(quiet, l.silence-l.probePeriod*3/2)
	case info.Segs_in != l.segments:
		l.lastHeard = now
	case now-l.lastHeard >= l.silence:
		return true
	}
	l.segments = info.Segs_in
	return false
}
