package session

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
	"github.com/weftcomm/weft/cmd/weft/internal/perf"
	"github.com/weftcomm/weft/internal/wire"
)

// maxRises is the most counters that are reported for one host. It keeps the last message eager, which it must
// be, since both sides send theirs before they receive.
const maxRises = 400

// readCounters is a variable so that a test can give the host counters.
var readCounters = counters.Read

// portReport says which of a host's port counters rose during a run.
type portReport struct {
	Host   string          `json:"host"`
	Kernel string          `json:"kernel"` // It tells hosts apart, which their names may not.
	Rises  []counters.Rise `json:"rises"`
}

func newPortReport(before counters.Snapshot) portReport {
	host, _ := os.Hostname()                                  // The counters are of use without it.
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // A system without one has no counters either.
	rises := before.Rises()
	return portReport{host, fmt.Sprintf("%x", sha256.Sum256(boot)), rises[:min(len(rises), maxRises)]}
}

// conclude ends a run. It sends this side's last message, with the run's outcome and the counters that have risen,
// waits for the peer's, and closes the endpoint. It returns the counters of both hosts, or of
// this one alone and why. No other goroutine may be receiving.
func (c *control) conclude(ctx context.Context, outcome error, before counters.Snapshot) ([]counters.Rise, error) {
	ours, last := newPortReport(before), outcomeMessage(outcome)
	last.Ports = &ours
	defer c.finish(nil)
	c.stopHeartbeat()
	wait := stopTimeout
	if outcome == nil {
		wait = setupTimeout // The server may first have to free a large case's memory.
	}
	timed, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	_ = c.send(timed, last) // If this fails, so does the receive, which may first bring the peer's reason.
	var err error
	for c.last == nil && err == nil {
		_, err = c.recv(timed)
	}
	switch {
	case c.last != nil && c.last.Failure != "":
		err = peerError(wire.Printable(c.last.Failure))
	case c.last != nil:
	case ctx.Err() != nil:
		return ours.named(""), perf.ErrInterrupted
	default:
		return ours.named(""), fmt.Errorf("after the last case: %w", err)
	}
	return joinReports(ours, *c.last.Ports, c.peer), err
}

// joinReports lists the counters of both sides. One that both have read on one host is listed once.
func joinReports(ours, theirs portReport, peer role) []counters.Rise {
	theirs.Rises = theirs.Rises[:min(len(theirs.Rises), maxRises)]
	ourRole, theirRole := "", ""
	if ours.Kernel == theirs.Kernel {
		theirs.Rises = slices.DeleteFunc(theirs.Rises, func(a counters.Rise) bool {
			return slices.ContainsFunc(ours.Rises, func(b counters.Rise) bool {
				return a.Device == b.Device && a.Port == b.Port && a.Counter == b.Counter
			})
		})
	} else if ours.Host == theirs.Host {
		ourRole, theirRole = " ("+string(peer.other())+")", " ("+string(peer)+")"
	}
	return append(ours.named(ourRole), theirs.named(theirRole)...)
}

// named returns the counters as text that is safe to show, with the host's name and a suffix to it.
func (p portReport) named(suffix string) (rises []counters.Rise) {
	for _, r := range p.Rises {
		r.Host, r.Device, r.Counter = wire.Printable(p.Host)+suffix, wire.Printable(r.Device), wire.Printable(r.Counter)
		r.Kind = counters.Kind(wire.Printable(string(r.Kind)))
		rises = append(rises, r)
	}
	return rises
}
