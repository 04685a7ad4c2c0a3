package control

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/cluster/internal/peer"
	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/retry"
)

// A Target is an address at which a rank looks for its coordinator.
type Target struct {
	Address string
	Run     string // What the coordinator's banner must say. One that says anything else is another job's.
}

const (
	// The pauses between dials of one target double from firstPause to longestPause.
	firstPause   = 5 * time.Millisecond
	longestPause = time.Second / 2

	// A target that does not answer holds up the next for headStart, and for headStartPerRank more for each
	// rank. The wait lets a busy coordinator answer, so that all ranks come by the same network, and only once.
	headStart        = 2 * time.Second
	headStartPerRank = time.Millisecond

	maxRun = 256 // The longest id of a run, in bytes. The rest is ignored.
)

// search connects to this job's coordinator at one of the targets, and returns its banner. It goes on until ctx
// ends, unless a refusal of this rank's credentials ends it sooner.
//
// Guessed targets come from a rank 0 that is listening already, so a refusal is most likely its own. But one of
// them may lead to another process. So the rest are then all tried at once, for twice the head start.
func (jn *joiner) search(ctx context.Context) (peer.Conn, record, error) {
	wait := headStart + time.Duration(jn.Size)*headStartPerRank
	limited, giveUp := context.WithCancel(ctx)
	defer giveUp()
	refused, refuse := context.WithCancelCause(context.Background())
	defer refuse(nil)
	defer context.AfterFunc(refused, func() {
		select {
		case <-time.After(2 * wait):
			giveUp()
		case <-limited.Done():
		}
	})()

	banners, ways := make([]record, len(jn.Targets)), make([]peer.Way, len(jn.Targets))
	for i, target := range jn.Targets {
		ways[i] = func(ctx context.Context, yield func()) (c peer.Conn, err error) {
			defer context.AfterFunc(refused, yield)()
			c, banners[i], err = jn.await(ctx, target, yield)
			if errors.Is(err, weft.ErrCredentials) && ctx.Err() == nil {
				refuse(err)
			}
			return c, err
		}
	}
	c, winner, err := peer.Race(limited, wait, ways)
	if err != nil && refused.Err() != nil {
		err = context.Cause(refused)
	}
	return c, banners[winner], err
}

// await dials a target until its name resolves and this job's coordinator listens there. It calls yield after
// each failure.
//
// A refusal of credentials is final, unless rank 0 has several ports to choose from. It may then come from
// another job, whose port rank 0 takes later.
func (jn *joiner) await(ctx context.Context, target Target, yield func()) (peer.Conn, record, error) {
	var latest, refusal error
	for range retry.Attempts(ctx, firstPause, longestPause) {
		c, banner, err := dial(ctx, jn.controlNode, target)
		refused := errors.Is(err, weft.ErrCredentials)
		if err == nil || refused && (jn.Guessed || len(jn.Targets) == 1) {
			return c, banner, err
		}
		if latest == nil || ctx.Err() == nil {
			latest = err
		}
		yield()
		if refused {
			refusal = err
			select { // Each attempt costs the other job a handshake.
			case <-time.After(longestPause):
			case <-ctx.Done():
			}
		}
	}
	return nil, record{}, cmp.Or(refusal, latest, errs.Context(ctx))
}

// FindRival dials each target once, and returns one at which this job's ranks would take another coordinator for
// their own. It waits for at most headStart, or a quarter of the time that is left.
func FindRival(ctx context.Context, node peer.Node, targets []Target) (_ Target, found bool) {
	limit := headStart
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/4)
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	ways := make([]peer.Way, len(targets))
	for i, target := range targets {
		ways[i] = func(ctx context.Context, _ func()) (peer.Conn, error) {
			c, _, err := dial(ctx, node, target)
			return c, err
		}
	}
	c, winner, _ := peer.Race(ctx, 0, ways) // An error only says what else is there.
	if c == nil {
		return Target{}, false
	}
	c.Abort()
	return targets[winner], true
}

// dial connects to a target once, and checks the banner.
func dial(ctx context.Context, node peer.Node, target Target) (peer.Conn, record, error) {
	c, err := node.Dial(ctx, target.Address)
	if err != nil {
		return nil, record{}, err
	}
	keep := context.AfterFunc(ctx, c.Abort)
	banner, err := readRecord(c, maxFromRank)
	switch {
	case !keep():
		err = fmt.Errorf("what listens at %s says nothing, and may be stopped", target.Address)
	case err != nil || banner.Kind != kindBanner:
		err = fmt.Errorf("what listens at %s is no job's coordinator, or is ending", target.Address)
	case banner.Run != printable(target.Run, maxRun):
		err = fmt.Errorf("another job listens at %s", target.Address)
	default:
		return c, banner, nil
	}
	c.Abort()
	return nil, record{}, err
}
