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
	// The patience can grow during a wait, as when another receive takes a later message.
	for waited := time.Duration(0); ; {
		patience := op.Patience(deadline)
		if patience.Limit <= waited {
			break
		}
		patience.Limit -= waited
		waited += patience.Limit
		if n.awaitWhileMoving(op, patience) {
			return
		}
	}
	n.driver.Cancel(op, n.explain(cause, op))
}

// looksPerPatience is how often awaitWhileMoving looks for progress, within its patience.
const looksPerPatience = 10

// awaitWhileMoving waits for a pending op until it has made no progress for patience.Limit.
// It reports whether op has completed. If so, another goroutine may have started it again.
func (n *Node) awaitWhileMoving(op *proto.Op, patience proto.Patience) (completed bool) {
	c := op.Conn
	follower := n.borrow()
	follower.Follow(op)
	defer n.giveBack(follower)
	defer follower.Unfollow(op)

	movedAt := sys.Now()
	for sys.Now()-movedAt < patience.Limit {
		n.driver.Expect(c)
		n.waitBriefly(follower, patience.Limit/looksPerPatience)
		n.driver.Poll(c) // This process may be the one that has been held up.
		if !follower.Pending() {
			return true
		}
		if patience.Moved() {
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
