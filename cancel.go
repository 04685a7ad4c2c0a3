package weft

import (
	"context"
	"errors"
	"time"

	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
)

// cancel completes a pending op whose caller has given up, with cause unless it succeeds
// meanwhile. It may release the endpoint's lock while it waits for a transfer that is worth finishing.
func (ep *Endpoint) cancel(op *proto.Op, cause error) {
	deadline := errors.Is(cause, context.DeadlineExceeded)
	// The grace period can grow during a wait, as when another receive takes a later message.
	for waited := time.Duration(0); ; {
		grace := op.Grace(deadline)
		if grace.Limit <= waited {
			break
		}
		grace.Limit -= waited
		waited += grace.Limit
		if ep.awaitWhileMoving(op, grace) {
			return
		}
	}
	ep.conn.Cancel(op, ep.explain(cause, op))
}

// checksPerGrace is how often awaitWhileMoving checks for progress within one Grace.Limit.
const checksPerGrace = 10

// awaitWhileMoving waits for a pending op until it has made no progress for grace.Limit.
// It reports whether op has completed. If so, another goroutine may have started it again.
func (ep *Endpoint) awaitWhileMoving(op *proto.Op, grace proto.Grace) (completed bool) {
	mark, movedAt := op.Mark(), sys.Now()
	for sys.Now()-movedAt < grace.Limit {
		ep.waitBriefly(op, grace.Limit/checksPerGrace)
		ep.member.Poll() // This process may be the one that has been held up.
		if op.Mark() != mark {
			return true
		}
		if grace.Moved() {
			movedAt = sys.Now()
		}
	}
	return false
}

// waitBriefly waits for op for at most limit, and leaves it as it is after that.
func (ep *Endpoint) waitBriefly(op *proto.Op, limit time.Duration) {
	ctx, stop := context.WithTimeout(context.Background(), limit)
	defer stop()
	_ = ep.member.Wait(ctx, op) // The caller looks at op.
}
