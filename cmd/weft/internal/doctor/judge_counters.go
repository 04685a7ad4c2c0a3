package doctor

import (
	"context"
	"fmt"

	"github.com/weftcomm/weft/cmd/weft/internal/counters"
)

// watchCounters runs the trials, and returns what the counters of the ports in use did meanwhile.
func (h *host) watchCounters(ctx context.Context, o Options, read func() counters.Snapshot, trials func()) []Finding {
	if len(h.cardsInUse()) == 0 {
		trials()
		return nil
	}
	before, err := withTimeout(ctx, o.Timeout, func() (counters.Snapshot, error) { return read(), nil })
	trials()
	var rises []counters.Rise
	if err == nil {
		rises, err = withTimeout(ctx, o.Timeout, func() ([]counters.Rise, error) { return before.Rises(), nil })
	}
	if err != nil {
		return []Finding{check{id: "counters"}.saw(Failure, "reading the ports' counters: %v", err).cure(hungDriver)}
	}
	var all []Finding
	for _, c := range h.cardsInUse() {
		for _, p := range c.ports {
			all = append(all, judgeCounters(c.name, p.number, before, rises))
		}
	}
	return all
}

// judgeCounters judges one port. Its counters count for every program of the host, so a rise is no failure. Pauses
// and congestion marks are how a busy fabric works, and get only a note.
func judgeCounters(device string, port int, before counters.Snapshot, rises []counters.Rise) Finding {
	c, status := check{"counters", fmt.Sprintf("%s:%d", device, port)}, Note
	var risen []string
	for _, r := range rises {
		if r.Device != device || r.Port != port {
			continue
		}
		risen = append(risen, fmt.Sprintf("%s by %d (%s)", r.Counter, r.By, r.Kind))
		if r.Kind == counters.Errors || r.Kind == counters.Retransmissions {
			status = Warning
		}
	}
	switch {
	case !before.Covers(device, port):
		return c.saw(Skipped, "it has no counters that can be read")
	case risen == nil:
		return c.saw(OK, "no errors, retransmissions, pauses or congestion marks during the trials")
	}
	f := c.saw(status, "these rose during the trials: %s", List(risen, ", "))
	if status == Warning {
		return f.cure("They count for every program of this host, so repeat this while it is idle. If errors still rise, " +
			"see the cable, its transceivers and the switch's port. For retransmissions, see the fabric's flow control.")
	}
	return f
}
