package weft_test

import (
	"context"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestStuckEndpointHoldsUpNoOther(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		x, y, stuck, peer := r.Nodes(weft.Config{})
		defer stuck.Seize()()
		r.Send(peer, 1, 0, 8) // Its pollers now find a link that is ready, and whose lock is taken.

		l := r.Listen(y)
		near, far := r.Dial(x, l.Addr().String()), r.Accept(l)
		for range 100 {
			received := rig.Async(func() error {
				_, err := near.Recv(r.Ctx, 2, weft.Bytes(make([]byte, rig.Large)))
				return err
			})
			r.OK(far.Send(r.Ctx, 2, weft.Bytes(make([]byte, rig.Large))))
			r.OK(<-received)
		}
	})
}

func TestManySnapshotsWaitOnceForASilentPeer(t *testing.T) {
	r := rig.New(t, rig.RealPaths()[0])
	x, _, _, peer := r.Nodes(weft.Config{})
	defer peer.Seize()()
	ctx, cancel := context.WithTimeout(r.Ctx, 20*time.Second)
	defer cancel()
	var all []<-chan error
	for range 100 { // at half a second each, most would be too late
		all = append(all, rig.Async(func() error { _, err := x.Snapshot(ctx); return err }))
	}
	for _, done := range all {
		r.OK(<-done)
	}
}

func TestSnapshotNamesAStuckLock(t *testing.T) {
	r := rig.New(t, rig.RealPaths()[0])
	node, _, ep, _ := r.Nodes(weft.Config{})
	release := ep.Seize()
	for range 2 {
		ctx, cancel := context.WithTimeout(r.Ctx, time.Second)
		_, err := node.Snapshot(ctx)
		cancel()
		r.Is(err, context.DeadlineExceeded, "lock has been held")
	}
	release()
	r.Snapshot(node)
}
