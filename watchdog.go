package weft

import (
	"context"
	"log/slog"
	"math/bits"
	"slices"
	"time"
)

const (
	// The watchdog checks the node this many times in each Config.Watchdog.
	watchdogChecks = 4

	// maxLogged bounds the operations that one check logs.
	maxLogged = 16
)

// watchdog logs each operation whose age passes Config.Watchdog, and again whenever that age doubles.
type watchdog struct {
	node  *Node
	log   *slog.Logger
	limit time.Duration

	last    time.Time // The previous snapshot was taken at this time.
	noted   []string  // These are the Notes of the last snapshot that was logged.
	blocked int       // This many checks in a row have got no snapshot.
}

func (n *Node) runWatchdog() {
	w := watchdog{node: n, limit: n.config.Watchdog, last: time.Now()}
	ticker := time.NewTicker(w.limit / watchdogChecks)
	defer ticker.Stop()
	for {
		select {
		case <-n.life.Done():
			return
		case <-ticker.C:
			w.log = n.logger()
			w.check()
		}
	}
}

// check takes a snapshot, and logs what is due. It asks the peers only if there is something to log.
func (w *watchdog) check() {
	ctx, cancel := context.WithTimeout(w.node.life, max(w.limit, 4*answerTime))
	defer cancel()
	s, err := w.node.snapshot(ctx, false)
	if err == nil && len(w.due(s)) > 0 {
		s, err = w.node.snapshot(ctx, true)
	}
	if err != nil {
		w.blocked++
		if w.node.life.Err() == nil && bits.OnesCount(uint(w.blocked)) == 1 {
			w.log.Warn("weft: the watchdog cannot look at the node", "error", err)
		}
		return
	}
	due := w.due(s)
	w.last, w.blocked = s.Taken, 0
	if len(due) == 0 {
		return
	}
	for _, o := range due[:min(len(due), maxLogged)] {
		w.log.Warn("weft: an operation is still pending",
			"what", o.What, "peer", o.Peer, "age", o.Age.Round(time.Millisecond), "why", o.Why)
	}
	if len(due) > maxLogged {
		w.log.Warn("weft: more operations are still pending", "count", len(due)-maxLogged)
	}
	for _, note := range s.Notes {
		if !slices.Contains(w.noted, note) {
			w.log.Warn("weft: " + note)
		}
	}
	w.noted = s.Notes
}

// due returns the operations whose age has passed the limit, or a doubling of it, since the last snapshot.
func (w *watchdog) due(s Snapshot) (due []Operation) {
	marks := func(age time.Duration) int { return bits.Len64(uint64(max(age, 0) / w.limit)) }
	for _, o := range s.Pending {
		if marks(o.Age) > marks(o.Age-s.Taken.Sub(w.last)) {
			due = append(due, o)
		}
	}
	return due
}
