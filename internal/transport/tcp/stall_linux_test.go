package tcp

import (
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// Each case changes one thing about a socket that retransmits into a black hole once a second.
func TestOnlyABlackHoleIsTakenForOne(t *testing.T) {
	const timeout = 5 * time.Second
	receives := func(perSecond, size uint32) func(*unix.TCPInfo, uint32) {
		return func(i *unix.TCPInfo, seconds uint32) {
			i.Data_segs_in = seconds * perSecond
			i.Bytes_received = uint64(i.Data_segs_in * size)
		}
	}
	for name, c := range map[string]struct {
		queued uint32
		change func(info *unix.TCPInfo, seconds uint32)
		fails  bool
	}{
		"a black hole":       {4096, func(*unix.TCPInfo, uint32) {}, true},
		"small frames":       {safeSegment, func(*unix.TCPInfo, uint32) {}, false},
		"a shut window":      {4096, func(i *unix.TCPInfo, _ uint32) { i.Snd_wnd = 100 }, false},
		"a long round trip":  {4096, func(i *unix.TCPInfo, _ uint32) { i.Retransmits = minTimeouts - 1 }, false},
		"slow progress":      {4096, func(i *unix.TCPInfo, s uint32) { i.Bytes_acked = uint64(s / 3) }, false},
		"a host that is off": {4096, func(i *unix.TCPInfo, _ uint32) { i.Segs_in = 1 }, false},
		"an outage that heals just before the next retransmission": {4096, func(i *unix.TCPInfo, s uint32) {
			i.Bytes_acked = uint64(s / 6)
			if s%6 < 3 {
				i.Segs_in = s - s%6
			}
		}, false},
		"a slow queue of the peer's data": {4096, receives(1, 1448), false},
		"small messages coming back":      {4096, receives(20, 32), true},
		"heartbeats coming back":          {4096, receives(1, 700), true},
		"a fast stream coming back":       {4096, receives(1000, 1448), true},
	} {
		// This side has the longer timeout, so the limit on silence is not reached.
		p := newLiveness(-1, newTimeouts(time.Hour, timeout))
		var err error
		now := time.Duration(0)
		for ; err == nil && now < 4*timeout; now += sweep {
			seconds := uint32(now / time.Second)
			info := unix.TCPInfo{
				Unacked: 3, Snd_wnd: 64 << 10, Snd_mss: 1448, Rcv_ssthresh: 64 << 10,
				Segs_in: seconds, Retransmits: uint8(seconds),
			}
			c.change(&info, seconds)
			err = p.diagnose(now, &info, c.queued)
		}
		if c.fails != (err != nil) || c.fails && (now >= timeout || !strings.Contains(err.Error(), "MTU")) {
			t.Errorf("%s: after %v, got %v", name, now, err)
		}
	}
}
