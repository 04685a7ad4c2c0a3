package weft

import (
	"context"
	"errors"
	"time"

	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
)

// cancel completes a pending op whose caller has given up, with cause unless it succeeds
// meanwhile. It may release the node's lock while it waits for a transfer that is worth finishing.
func (n *Node) cancel(op *proto.Op, cause error) {
	deadline := errors.Is(cause, context.DeadlineExceeded)
	// The grace period can grow during a wait, as when another receive takes a later message.
	for waited := time.Duration(0); ; {
		grace := op.Grace(deadline)
		if grace.Limit <= waited {
			break
		}
		grace.Limit -= waited
		waited += grace.Limit
		if n.awaitWhileMoving(op, grace) {
			return
		}
	}
	n.driver.Cancel(op, n.explain(cause, op))
}

// checksPerGrace is how often awaitWhileMoving checks for progress within one Grace.Limit.
const checksPerGrace = 10

// awaitWhileMoving waits for a pending op until it has made no progress for grace.Limit.
// It reports whether op has completed. If so, another goroutine may have started it again.
func (n *Node) awaitWhileMoving(op *proto.Op, grace proto.Grace) (completed bool) {
	c := op.Conn
	follower := n.getOp()
	follower.Follow(op)
	defer n.putOp(follower)
	defer follower.Unfollow(op)

	movedAt := sys.Now()
	for sys.Now()-movedAt < grace.Limit {
		n.driver.PrepareWait(c)
		n.waitBriefly(follower, grace.Limit/checksPerGrace)
		n.driver.Poll(c) // This process may be the one that has been held up.
		if !follower.Pending() {
			return true
		}
		if grace.Moved() {
			movedAt = sys.Now()
		}
	}
	return false
}

// waitBriefly waits for op for at most limit, and leaves it as it is after that.
func (n *Node) waitBriefly(op *proto.Op, limit time.Duration) {
	ctx, stop := context.WithTimeout(context.Background(), limit)
	defer stop()
	_ = n.driver.Wait(ctx, op) // The caller looks at op.
}
