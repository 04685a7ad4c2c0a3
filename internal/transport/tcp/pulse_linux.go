package tcp

import (
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// pulse finds a silent host while data is outstanding.
//
// TCP_USER_TIMEOUT would be simpler, but it also ends a connection whose peer
// is stopped with a full window. Nor do acknowledgements do, since probes of a
// full window grow minutes apart. So any segment counts as life, including the
// keep-alive probes of the stopped peer's kernel.
type pulse struct {
	patience
	watching bool
	frames   uint32 // frames posted when the output was last seen empty
	segments uint32
	heard    time.Duration
}

// newPulse makes the first check look, since the handshake's last record may
// be outstanding.
func newPulse(_ int, p patience) pulse { return pulse{patience: p, frames: math.MaxUint32} }

func (p *pulse) check(fd int, now time.Duration, frames uint32, owing bool) (again bool, err error) {
	if frames == p.frames && !p.watching {
		return false, nil
	}
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil || info.Segs_in == 0 || info.Unacked == 0 && info.Notsent_bytes == 0 && !owing {
		// Nothing is outstanding, or this kernel does not count segments.
		p.frames, p.watching = frames, false
		return false, nil //nolint:nilerr // the kernel's own timeouts remain
	}
	if p.silent(now, info) {
		return false, errSilent
	}
	return true, nil
}

// silent takes one look at a connection that has data outstanding.
func (p *pulse) silent(now time.Duration, info *unix.TCPInfo) bool {
	switch {
	case !p.watching:
		p.watching = true
		// These times ignore the peer's probes, so however old they are, listen
		// for long enough to hear one.
		quiet := time.Duration(min(info.Last_ack_recv, info.Last_data_recv)) * time.Millisecond
		p.heard = now - min(quiet, p.limit-p.period*3/2)
	case info.Segs_in != p.segments:
		p.heard = now
	case now-p.heard >= p.limit:
		return true
	}
	p.segments = info.Segs_in
	return false
}
