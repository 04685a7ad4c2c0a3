package tcp

import (
	"fmt"
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// pulse finds a silent host or a black hole while data is outstanding.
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
	stalled  stall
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
		p.frames, p.watching, p.stalled = frames, false, stall{}
		return false, nil //nolint:nilerr // the kernel's own timeouts remain
	}
	queued, _ := unix.IoctlGetUint32(fd, unix.SIOCOUTQ) // If this fails, only silence is found.
	err = p.judge(now, info, queued)
	if err != nil {
		// A FIN would wait behind the data that does not pass, and the peer with it. A reset does not.
		_ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	}
	return err == nil, err
}

// judge says why a connection with queued bytes still unacknowledged has failed, if it has.
func (p *pulse) judge(now time.Duration, info *unix.TCPInfo, queued uint32) error {
	silent := p.silent(now, info)
	stalledFor := p.stalled.observe(now, p.period, info, queued)
	switch {
	case silent && p.stalled.begun:
		// If both sides have large data in a black hole, neither kernel sends anything small.
		return fmt.Errorf("%w, or the path drops large packets because its MTU is below %d", errSilent, info.Pmtu)
	case silent:
		return errSilent
	case stalledFor >= p.stall && now-p.heard < p.stall:
		return fmt.Errorf("its host answers, but has acknowledged no data for %v: "+
			"the path probably drops large packets because its MTU is below %d; "+
			"compare the MTUs of both hosts and of the switches and tunnels between them",
			stalledFor.Round(time.Second), info.Pmtu)
	}
	return nil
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
