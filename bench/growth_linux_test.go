package bench

import (
	"context"
	"fmt"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/weftcomm/weft"
)

// BenchmarkGrowth times the wake-up of one goroutine among many that sleep. That should not depend on their number.
func BenchmarkGrowth(b *testing.B) {
	for _, sleepers := range []int{100, 1000, 10_000} {
		b.Run(fmt.Sprint("words=", sleepers), func(b *testing.B) {
			onPaths(b, func(b *testing.B, node *weft.Node) { wakeByWord(b, node, sleepers) })
		})
		b.Run(fmt.Sprint("requests=", sleepers), func(b *testing.B) {
			onPaths(b, func(b *testing.B, node *weft.Node) { wakeByMessage(b, node, sleepers) })
		})
	}
}

// wakeByWord has each goroutine wait on its own word of one region, to which a peer adds.
func wakeByWord(b *testing.B, node *weft.Node, sleepers int) {
	region, err := node.Allocate(8*sleepers, weft.CanAtomic)
	ok(b, err)
	remote, err := loop(b, node)[0].Attach(b.Context(), region.Key())
	ok(b, err)
	sleep := func(ctx context.Context, i int, wakeUps uint64) error {
		_, err := region.WaitUntil(ctx, 8*i, weft.Condition{Is: weft.Greater, Value: wakeUps})
		return err
	}
	wakeInTurn(b, sleepers, sleep, func(i int) error {
		return remote.Atomic(b.Context(), 8*i, weft.Atomic{Op: weft.AtomicAdd, Value: 1})
	})
}

// wakeByMessage has each goroutine wait for a request with its own tag, all on one endpoint.
func wakeByMessage(b *testing.B, node *weft.Node, sleepers int) {
	pair, requests := loop(b, node), make([]weft.Request, sleepers)
	sleep := func(ctx context.Context, i int, _ uint64) error {
		err := pair[1].StartRecv(&requests[i], weft.Match{Tag: weft.Tag(i)}, weft.Buffer{})
		if err == nil {
			_, err = requests[i].Wait(ctx)
		}
		return err
	}
	wakeInTurn(b, sleepers, sleep, func(i int) error { return pair[0].Send(b.Context(), weft.Tag(i), weft.Buffer{}) })
}

// wakeInTurn times wake, and the wait for its goroutine to run. The first round is not timed.
func wakeInTurn(b *testing.B, sleepers int, sleep func(context.Context, int, uint64) error, wake func(int) error) {
	ctx, stop := context.WithCancel(b.Context())
	defer stop()
	woken := make(chan error, sleepers)
	var tasks errgroup.Group
	for i := range sleepers {
		tasks.Go(func() error {
			for wakeUps := uint64(0); ctx.Err() == nil; wakeUps++ {
				woken <- sleep(ctx, i, wakeUps)
			}
			return nil
		})
	}
	const stride = 7919 // This prime takes the goroutines in no order that a queue has.
	turn := 0
	wakeNext := func() {
		turn = (turn + stride) % sleepers
		ok(b, wake(turn))
		ok(b, <-woken)
	}
	for range sleepers {
		wakeNext()
	}
	for b.Loop() {
		wakeNext()
	}
	stop()
	ok(b, tasks.Wait())
}
