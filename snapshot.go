package weft

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/weftcomm/weft/internal/config/env"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/diag/waits"
	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
)

// Snapshot says what a node is waiting for. Its sentences are for people, and may change.
type Snapshot struct {
	Taken time.Time `json:"taken"`

	// Pending is oldest first. Of each queue of an endpoint it has up to 256 operations,
	// and Unlisted counts the rest. It also has handlers that are running, endpoints that
	// are closing, and the streams of package cuda that are busy, whichever node they use.
	Pending  []Operation `json:"pending"`
	Unlisted int         `json:"unlisted"`

	Endpoints []EndpointState `json:"endpoints"`

	// Notes has what else may bear on a hang: endpoints that wait for Accept, the latest
	// connections that were refused, and mistyped WEFT_ variables.
	Notes []string `json:"notes"`
}

// Operation is something that has begun and is not over.
type Operation struct {
	// What it is, such as "receive for tag 7".
	What string `json:"what"`

	// Peer is its endpoint's String, or empty if it has none.
	Peer string `json:"peer"`

	// Age may be too high by a quarter of a second, since no operation reads a clock.
	Age time.Duration `json:"age_ns"`

	// Why it is not over, such as "the peer's 3 unmatched messages carry tag 8".
	Why string `json:"why"`
}

// String gives the operation on one line.
func (o Operation) String() string {
	line := fmt.Sprintf("%s has waited %s; %s", o.What, proto.Span(o.Age), o.Why)
	if o.Peer != "" {
		return o.Peer + ": " + line
	}
	return line
}

// EndpointState is an endpoint that the program has not closed.
type EndpointState struct {
	Peer   string `json:"peer"` // its String
	Path   string `json:"path"` // that of its Path
	Queues Queues `json:"queues"`

	// Trouble says that the peer is stopped, silent, lost or closed. It is empty otherwise.
	Trouble string `json:"trouble"`
}

// String gives the snapshot as text, with a line for each thing in it.
func (s Snapshot) String() string {
	var b strings.Builder
	fmt.Fprintf(&b, "Pending at %s: %d\n", s.Taken.Format(time.RFC3339), len(s.Pending)+s.Unlisted)
	for _, o := range s.Pending {
		fmt.Fprintf(&b, "  %s\n", o)
	}
	if s.Unlisted > 0 {
		fmt.Fprintf(&b, "  and %d more\n", s.Unlisted)
	}
	fmt.Fprintf(&b, "Endpoints: %d\n", len(s.Endpoints))
	for _, e := range s.Endpoints {
		q := e.Queues
		fmt.Fprintf(&b, "  %s: receives %d, sends %d, unmatched %d (%d bytes), unread %d bytes\n",
			e.Peer, q.Receives, q.Sends, q.Unmatched, q.UnmatchedBytes, q.Unread)
		if e.Trouble != "" {
			fmt.Fprintf(&b, "    trouble: %s\n", e.Trouble)
		}
		fmt.Fprintf(&b, "    path: %s\n", e.Path)
	}
	for _, note := range s.Notes {
		fmt.Fprintf(&b, "Note: %s\n", note)
	}
	return b.String()
}

// answerTime is how long a snapshot waits for peers.
const answerTime = proto.AnswerTime

// Snapshot says what is pending on the node, and why. Traffic goes on meanwhile: it looks at
// one endpoint at a time, so the parts may be from slightly different moments. It asks each
// peer's node what that waits for, and gives them half a second to answer, or half of the
// time that the context has left.
//
// It fails only with the context's error, and then says so if an endpoint's lock is stuck, as it
// can be in a call of a driver.
func (n *Node) Snapshot(ctx context.Context) (Snapshot, error) {
	return n.snapshot(ctx, true)
}

// snapshot takes a Snapshot, and asks the peers for their status if ask is set. Another goroutine does the
// work, since a lock takes no context. Only one such goroutine at a time may be left waiting for one.
func (n *Node) snapshot(ctx context.Context, ask bool) (Snapshot, error) {
	if ctx.Err() == nil {
		select {
		case n.snapshotBusy <- struct{}{}:
			done := make(chan Snapshot, 1)
			go func() {
				defer func() { <-n.snapshotBusy }()
				done <- n.collectSnapshot(ctx, ask)
			}()
			select {
			case s := <-done:
				if ctx.Err() == nil {
					return s, nil
				}
			case <-ctx.Done():
			}
		case <-ctx.Done():
		}
	}
	if since := time.Duration(n.lockWaitSince.Load()); since != 0 && sys.Now()-since >= answerTime {
		return Snapshot{}, errs.Wrap("weft: snapshot", fmt.Errorf("an endpoint's lock has been held for %s or more, "+
			"and a dump of the goroutines shows where: %w",
			proto.Span(sys.Now()-since), errs.Context(ctx)))
	}
	return Snapshot{}, errs.Wrap("weft: snapshot", errs.Context(ctx))
}

// inspect runs f under ep's lock, with the engine's clock set to now.
func (n *Node) inspect(ep *Endpoint, f func(now time.Duration)) {
	n.lockWaitSince.Store(int64(sys.Now()))
	ep.member.Lock()
	defer ep.unlock()
	n.lockWaitSince.Store(0)
	f(n.driver.SetClock())
}

// listenerNotes says how many endpoints wait for Accept.
func (n *Node) listenerNotes() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	notes := []string{}
	for l := range n.listeners {
		if waiting := l.backlog.overdue(); waiting > 0 {
			notes = append(notes, fmt.Sprintf("endpoints that wait for Accept on %s: %d", l.Addr(), waiting))
		}
	}
	return notes
}

func (n *Node) collectSnapshot(ctx context.Context, ask bool) Snapshot {
	s := Snapshot{Pending: []Operation{}, Endpoints: []EndpointState{}, Notes: n.listenerNotes()}
	endpoints := n.listEndpoints()
	if ask {
		n.requestStatus(ctx, slices.Clone(endpoints))
	}
	s.Taken = time.Now()
	for _, ep := range endpoints {
		n.inspect(ep, func(now time.Duration) {
			if c := ep.conn; ep.final == nil {
				state := EndpointState{Peer: ep.String(), Path: ep.currentPath().String()}
				state.Queues, state.Trouble = Queues(c.Depths()), c.Trouble(ask)
				s.Endpoints = append(s.Endpoints, state)
				list, unlisted := c.Waits(ask)
				s.add(now, list, unlisted, "")
			}
		})
	}
	slices.SortFunc(s.Endpoints, func(a, b EndpointState) int { return cmp.Compare(a.Peer, b.Peer) })
	list, unlisted := n.engine.Waits()
	s.add(n.driver.SetClock(), list, unlisted, s.troubled())
	for _, w := range waits.All() {
		s.Pending = append(s.Pending, Operation{What: w.What, Age: sys.Now() - w.Since, Why: w.Why})
	}
	slices.SortStableFunc(s.Pending, func(a, b Operation) int { return cmp.Compare(b.Age, a.Age) })
	s.Notes = append(s.Notes, n.refusals.notes()...)
	for _, typo := range env.Unknown(os.Environ()) {
		s.Notes = append(s.Notes, typo.String())
	}
	return s
}

// requestStatus asks each peer for its status. It returns when every peer has replied or has had
// answerTime, which may have begun with an earlier snapshot.
func (n *Node) requestStatus(ctx context.Context, endpoints []*Endpoint) {
	limit := answerTime
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/2)
	}
	for _, ep := range endpoints {
		n.inspect(ep, func(time.Duration) { ep.conn.Status.Request() })
	}
	end := time.Now().Add(limit)
	pause := 200 * time.Microsecond
	for len(endpoints) > 0 && time.Now().Before(end) && ctx.Err() == nil {
		time.Sleep(min(pause, time.Until(end)))
		pause = min(2*pause, 20*time.Millisecond)
		endpoints = slices.DeleteFunc(endpoints, func(ep *Endpoint) (over bool) {
			n.inspect(ep, func(now time.Duration) {
				since, open := ep.conn.Status.Unanswered()
				over = !open || now-since >= answerTime
			})
			return over
		})
	}
}

// add appends the waits in list to Pending. It appends more to the Why of those that name no peer.
func (s *Snapshot) add(now time.Duration, list []proto.Wait, unlisted int, more string) {
	s.Unlisted += unlisted
	for _, w := range list {
		o := Operation{What: w.What, Age: now - w.Since, Why: w.Why}
		if w.Conn != nil {
			o.Peer = w.Conn.Owner.String()
		} else {
			o.Why += more
		}
		s.Pending = append(s.Pending, o)
	}
}

// troubled returns a clause about the peers that are in trouble, for which an operation that names no peer
// may be waiting in vain.
func (s *Snapshot) troubled() string {
	all := slices.DeleteFunc(slices.Clone(s.Endpoints), func(e EndpointState) bool { return e.Trouble == "" })
	switch len(all) {
	case 0:
		return ""
	case 1:
		return fmt.Sprintf("; on %s, %s", all[0].Peer, all[0].Trouble)
	}
	return fmt.Sprintf("; %d endpoints have trouble, such as %s, where %s", len(all), all[0].Peer, all[0].Trouble)
}
