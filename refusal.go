package weft

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
)

// refusal is why a listener turned a connection away.
type refusal uint8

const (
	refusedCredentials refusal = iota // The credentials were wrong or missing, on either side.
	refusedProtocol                   // The caller spoke another protocol, or hung up.
	refusedTimeout                    // The handshake took longer than Config.HandshakeTimeout.
	refusedCrowded                    // The caller stalled while too many others were unauthenticated.
	refusedBacklog                    // Too many endpoints wait for Accept, or hold data of peers that have left.
	refusedNoPath                     // The two sides share no transport.
	refusedResources                  // This side could not serve one more endpoint.
	refusalKinds
)

func (r refusal) String() string {
	return [refusalKinds]string{"credentials", "protocol", "timeout", "crowded", "backlog", "no path", "resources"}[r]
}

// refusalFor classifies the error of a handshake.
func refusalFor(err error) refusal {
	switch {
	case errors.Is(err, ErrCredentials):
		return refusedCredentials
	case errors.Is(err, auth.ErrCrowded):
		return refusedCrowded
	case errors.As(err, new(backlogError)):
		return refusedBacklog
	case errors.Is(err, ErrLimit):
		return refusedResources
	case errors.Is(err, os.ErrDeadlineExceeded):
		return refusedTimeout
	case errors.Is(err, errors.ErrUnsupported):
		return refusedNoPath
	}
	return refusedProtocol
}

// maxRecentRefusals is how many refused callers a node remembers.
const maxRecentRefusals = 16

// refusals is a node's record of the callers that it has refused. It has its own lock, so that
// unauthenticated callers never contend for the driver's.
type refusals struct {
	mu     sync.Mutex
	counts [refusalKinds]uint64
	recent []refusedCaller // The oldest is first.

	// events is read by an Accept whose context has a handshake.Trace. Refusals are dropped while it is full.
	events chan refusedCaller
}

// refusedCaller is one refusal. The text of its error is safe to print.
type refusedCaller struct {
	at     time.Time
	reason refusal
	from   net.Addr
	err    error
}

// noteRefusal logs and counts a caller that l has turned away.
func (l *Listener) noteRefusal(from net.Addr, err error) {
	refused := refusedCaller{time.Now(), refusalFor(err), from, err}
	l.node.logRefusal(l, refused)
	l.node.refusals.add(refused)
}

func (r *refusals) add(c refusedCaller) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.counts[c.reason]++
	if len(r.recent) == maxRecentRefusals {
		r.recent = r.recent[:copy(r.recent, r.recent[1:])]
	}
	r.recent = append(r.recent, c)
	select {
	case r.events <- c:
	default:
	}
}

func (r *refusals) totals() map[string]uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	totals := map[string]uint64{}
	for reason, count := range r.counts {
		totals[refusal(reason).String()] = count
	}
	return totals
}

// notes describes the recent refusals, for a Snapshot.
func (r *refusals) notes() (notes []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.recent {
		notes = append(notes, fmt.Sprintf("at %s, %s was refused: %v", c.at.Format(time.RFC3339), c.from, c.err))
	}
	return notes
}
