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

// silenceLimit leaves a fifth of the timeout for coarse timers.
func silenceLimit(timeout time.Duration) time.Duration { return timeout * 4 / 5 }

// keepAlive probes often enough for the less patient side, since the peer's
// pulse counts on hearing these probes.
func keepAlive(c *net.TCPConn, mine, theirs time.Duration) error {
	period := max(time.Second, (min(mine, theirs) / 5).Truncate(time.Second))
	err := c.SetKeepAliveConfig(net.KeepAliveConfig{
		Enable:   true,
		Idle:     period,
		Interval: period,
		Count:    min(max(int(silenceLimit(mine)/period)-1, 1), maxProbes),
	})
	if err != nil {
		return fmt.Errorf("setting keep-alive probes: %w", err)
	}
	return nil
}
