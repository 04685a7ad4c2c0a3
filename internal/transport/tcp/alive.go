package tcp

import (
	"errors"
	"fmt"
	"net"
	"time"
)

// Only the two kernels take part in finding a silent host, so a peer whose
// process is stopped stays alive. Keep-alive probes cover an idle connection,
// and pulse covers one with data outstanding, which the kernel does not probe.

var errSilent = errors.New("its host stopped answering")

// maxProbes is the kernel's limit on TCP_KEEPCNT.
const maxProbes = 127

// patience is how a connection judges silence, and data that makes no progress.
type patience struct {
	period time.Duration // between each side's keep-alive probes
	limit  time.Duration // of silence
	stall  time.Duration // of large data that a live host does not acknowledge
}

// newPatience probes often enough for the less patient side, since its pulse
// counts on hearing the other's probes. The limit leaves time for coarse timers,
// and for a pulse that begins to listen just before it is reached.
//
// Only the sender can see a stall, so it keeps to the receiver's timeout too. It
// uses nearly all of that, to give a lossy path every retransmission that fits.
func newPatience(mine, theirs time.Duration) patience {
	return patience{
		period: max(time.Second, (min(mine, theirs) / 10).Truncate(time.Second)),
		limit:  min(mine*3/4, mine-2*time.Second),
		stall:  min(mine, theirs) - time.Second,
	}
}

func keepAlive(c *net.TCPConn, p patience) error {
	err := c.SetKeepAliveConfig(net.KeepAliveConfig{
		Enable:   true,
		Idle:     p.period,
		Interval: p.period,
		Count:    min(int(p.limit/p.period)-1, maxProbes),
	})
	if err != nil {
		return fmt.Errorf("setting keep-alive probes: %w", err)
	}
	return nil
}
