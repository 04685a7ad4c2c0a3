package control

import (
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
// ends, or every target has refused this rank's credentials.
func (jn *joiner) search(ctx context.Context) (peer.Conn, record, error) {
	banners, ways := make([]record, len(jn.Targets)), make([]peer.Way, len(jn.Targets))
	for i, target := range jn.Targets {
		ways[i] = func(ctx context.Context, yield func()) (c peer.Conn, err error) {
			c, banners[i], err = jn.await(ctx, target, yield)
			return c, err
		}
	}
	c, winner, err := peer.Race(ctx, headStart+time.Duration(jn.Size)*headStartPerRank, ways)
	return c, banners[winner], err
}

// await dials a target until its name resolves and this job's coordinator listens there. It calls yield after
// each failure.
func (jn *joiner) await(ctx context.Context, target Target, yield func()) (peer.Conn, record, error) {
	var latest error
	for range retry.Attempts(ctx, firstPause, longestPause) {
		c, banner, err := jn.dial(ctx, target)
		if err == nil || errors.Is(err, weft.ErrCredentials) {
			return c, banner, err
		}
		if latest == nil || ctx.Err() == nil {
			latest = err
		}
		yield()
	}
	if latest == nil {
		latest = errs.Context(ctx)
	}
	return nil, record{}, latest
}

// dial connects to a target once, and checks the banner.
func (jn *joiner) dial(ctx context.Context, target Target) (peer.Conn, record, error) {
	c, err := jn.controlNode.Dial(ctx, target.Address)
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
