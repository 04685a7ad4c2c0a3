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
	for name, c := range map[string]struct {
		queued uint32
		change func(info *unix.TCPInfo, seconds uint32)
		fails  bool
	}{
		"a black hole":       {4096, func(*unix.TCPInfo, uint32) {}, true},
		"small frames":       {safeSegment, func(*unix.TCPInfo, uint32) {}, false},
		"a shut window":      {4096, func(i *unix.TCPInfo, _ uint32) { i.Snd_wnd = 100 }, false},
		"a long queue":       {4096, func(i *unix.TCPInfo, _ uint32) { i.Total_retrans = 0 }, false},
		"slow progress":      {4096, func(i *unix.TCPInfo, s uint32) { i.Bytes_acked = uint64(s / 3) }, false},
		"a host that is off": {4096, func(i *unix.TCPInfo, _ uint32) { i.Segs_in = 1 }, false},
	} {
		// This side is the more patient, so the limit on silence is not reached.
		p := newPulse(-1, newPatience(time.Hour, timeout))
		var err error
		now := time.Duration(0)
		for ; err == nil && now < 4*timeout; now += sweep {
			seconds := uint32(now / time.Second)
			info := unix.TCPInfo{Unacked: 3, Snd_wnd: 64 << 10, Snd_mss: 1448, Segs_in: seconds, Total_retrans: seconds}
			c.change(&info, seconds)
			err = p.judge(now, &info, c.queued)
		}
		if c.fails != (err != nil) || c.fails && (now >= timeout || !strings.Contains(err.Error(), "MTU")) {
			t.Errorf("%s: after %v, got %v", name, now, err)
		}
	}
}
