package weft_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestDialEndsWithItsContextWhileTheNodeIsStuck(t *testing.T) {
	r := rig.New(t, "tcp")
	client, l := r.Open(weft.Config{}), r.Listen(r.Open(weft.Config{}))
	release := sync.OnceFunc(client.Seize())
	defer release()
	ctx, cancel := context.WithCancel(r.Ctx)
	defer cancel()
	dialled := rig.Async(func() error {
		_, err := client.Dial(ctx, l.Addr().String())
		return err
	})
	accepted := r.Accept(l)
	cancel()
	r.Is(<-dialled, context.Canceled)
	release()
	r.Fails(&r.StartRecv(accepted, rig.AnyTag, 0).Request, weft.ErrPeerLost)
}

func TestManySnapshotsWaitOnceForASilentPeer(t *testing.T) {
	r := rig.New(t, rig.RealPaths()[0])
	x, y, _, _ := r.Nodes(weft.Config{})
	defer y.Seize()()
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
	node := r.Open(weft.Config{})
	release := node.Seize()
	for range 2 {
		ctx, cancel := context.WithTimeout(r.Ctx, time.Second)
		_, err := node.Snapshot(ctx)
		cancel()
		r.Is(err, context.DeadlineExceeded, "lock has been held")
	}
	release()
	r.Snapshot(node)
}
