package session

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"
)

// Weft does not give up a peer whose process is stopped, since its host still answers. A benchmark must, so each
// side sends heartbeats on the control endpoint, and fails a wait in which none comes.
const (
	heartbeatPeriod    = 2 * time.Second // This is well below the least WEFT_PEER_TIMEOUT.
	defaultPeerTimeout = 10 * time.Second
)

// PeerTimeout returns the user's bound on a peer's silence. Opening a node reports a variable that is bad.
func PeerTimeout() time.Duration {
	if timeout, err := time.ParseDuration(strings.TrimSpace(os.Getenv("WEFT_PEER_TIMEOUT"))); err == nil && timeout > 0 {
		return timeout
	}
	return defaultPeerTimeout
}

// silenceError is why a side has given up its peer.
type silenceError struct{ error }

// startHeartbeat sends heartbeats until stopHeartbeat is called, and sets how long a wait bears the peer's silence.
func (c *control) startHeartbeat(peer role, patience time.Duration) {
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	c.peer, c.patience = peer, patience
	c.stopHeartbeat = func() {
		cancel()
		<-stopped
	}
	go func() {
		defer close(stopped)
		for sleep(ctx, heartbeatPeriod) {
			if c.send(ctx, message{Alive: true}) != nil {
				return // The endpoint has failed, which the next receive reports.
			}
		}
	}()
}

// untilSilence returns a context for the wait for one message. It ends with a silenceError when the control's
// patience has run out.
func (c *control) untilSilence(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := func() { cancel(nil) }
	if c.patience == 0 {
		return ctx, stop
	}
	// The time passes in two parts. If this process was itself stopped, as when a whole job is suspended, the first
	// is over as soon as it runs again, and the peer has the second in which to speak.
	second := c.patience / 4
	timer := time.AfterFunc(c.patience-second, func() {
		if sleep(ctx, second) {
			const format = "gave up on the %s at %s, which has sent nothing for %v: its process is stopped or has hung; " +
				"WEFT_PEER_TIMEOUT sets that time"
			cancel(silenceError{fmt.Errorf(format, c.peer, c.ep.RemoteAddr(), c.patience)})
		}
	})
	return ctx, func() { timer.Stop(); stop() }
}

// sleep reports whether the time passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
