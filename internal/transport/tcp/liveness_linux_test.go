package tcp

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

const sweep = 250 * time.Millisecond

// A process that was itself stopped begins to listen with a very old last
// acknowledgement. It must wait for the probe of a stopped peer's kernel.
func TestLivenessWaitsForAProbeHoweverLateItBegins(t *testing.T) {
	for _, timeout := range []time.Duration{5 * time.Second, 10 * time.Second, time.Hour} {
		p := newLiveness(-1, newTimeouts(timeout, timeout))
		for now := time.Duration(0); now < 3*timeout; now += sweep {
			info := unix.TCPInfo{Last_ack_recv: 1e9, Last_data_recv: 1e9, Segs_in: uint32(now / (p.probePeriod * 9 / 8))}
			if p.silent(now, &info) {
				t.Fatalf("with a timeout of %v, a peer that probes was given up after %v", timeout, now)
			}
		}
	}
}

// Keep-alive probes end an idle connection at the limit on silence. A send before that stops them, and the
// liveness check must still finish within the timeout.
func TestLivenessEndsWithinTheTimeoutWheneverTheSendComes(t *testing.T) {
	for _, timeout := range []time.Duration{5 * time.Second, 10 * time.Second, 25 * time.Second, 100 * time.Second} {
		limits := newTimeouts(timeout, time.Hour)
		for sent := time.Duration(0); sent <= limits.silence.Truncate(limits.probePeriod); sent += sweep {
			p, now := newLiveness(-1, limits), sent+sweep
			for ; !p.silent(now, &unix.TCPInfo{Last_ack_recv: uint32(now.Milliseconds()), Last_data_recv: 1e9}); now += sweep {
				if now >= timeout {
					t.Fatalf("with a timeout of %v and a send at %v, silence went unnoticed", timeout, sent)
				}
			}
			if now < timeout/2 {
				t.Fatalf("with a timeout of %v, the peer was given up after %v", timeout, now)
			}
		}
	}
}
