package tcp

import (
	"errors"
	"fmt"
	"net"
	"time"
)

// Only the two kernels take part in finding a silent host, so a peer whose process is stopped counts as
// alive. Keep-alive probes cover an idle connection. The kernel does not probe one that has data outstanding,
// so the type liveness covers that.

var errSilent = errors.New("its host stopped answering")

// maxProbes is the kernel's limit on TCP_KEEPCNT.
const maxProbes = 127

// timeouts says when a connection is given up for silence, or for data that makes no progress.
type timeouts struct {
	probePeriod time.Duration // The time between each side's keep-alive probes.
	silence     time.Duration // How long the peer's host may send nothing.
	stall       time.Duration // How long a live host may leave large segments unacknowledged.
}

// newTimeouts derives the timeouts from the two sides' peer timeouts. It probes often enough for the side
// with the shorter one, whose liveness check counts on receiving the other's probes. The limit on silence
// leaves time for coarse timers, and for a check that begins to watch just before the limit is reached.
//
// Only the sender can see a stall, so it keeps to the receiver's timeout too. It uses nearly all of that, to
// give a lossy path every retransmission that fits.
func newTimeouts(mine, theirs time.Duration) timeouts {
	return timeouts{
		probePeriod: max(time.Second, (min(mine, theirs) / 10).Truncate(time.Second)),
		silence:     min(mine*3/4, mine-2*time.Second),
		stall:       min(mine, theirs) - time.Second,
	}
}

func keepAlive(c *net.TCPConn, p timeouts) error {
	err := c.SetKeepAliveConfig(net.KeepAliveConfig{
		Enable:   true,
		Idle:     p.probePeriod,
		Interval: p.probePeriod,
		Count:    min(int(p.silence/p.probePeriod)-1, maxProbes),
	})
	if err != nil {
		return fmt.Errorf("setting keep-alive probes: %w", err)
	}
	return nil
}
