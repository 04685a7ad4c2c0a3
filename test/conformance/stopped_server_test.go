package conformance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// The ids of a counting server.
const (
	countConcurrently = iota
	countInOrder
)

// countingRole replies with the number of calls that it had started before.
var countingRole = rig.Role("counting server", func([]string) error {
	node, _, err := rig.ListenAndAnnounce()
	if err != nil {
		return err
	}
	var started atomic.Int64
	count := func() weft.Buffer { return weft.Bytes(fmt.Append(nil, started.Add(1)-1)) }
	err = errors.Join(
		node.Serve(countConcurrently, 0, func(ctx context.Context, in *weft.Incoming) error {
			return in.Reply(ctx, count())
		}),
		node.Handle(countInOrder, func(ctx context.Context, m weft.Message) {
			_ = m.Reply(ctx, count()) // The test misses the reply if this fails.
		}),
	)
	fmt.Println(err)
	testproc.AwaitCue()
	return err
})

// countingProcess returns the address of a counting server that is ready.
func countingProcess(r *rig.Rig) (string, *testproc.Child) {
	child := testproc.Start(r.T, testproc.Spec{Role: countingRole, Env: r.Env()})
	address := child.Line()
	child.Line()
	return address, child
}

func hasStarted(r *rig.Rig, ep *weft.Endpoint, id int, want string) {
	r.Helper()
	reply, err := ep.CallAlloc(r.Ctx, id, nil, weft.Buffer{})
	r.OK(err)
	if string(reply.Payload) != want {
		r.Errorf("the server had started %s calls, want %s", reply.Payload, want)
	}
}

// sharedMemory lists that path, if it is among the suite's. What is sent on it can be read at once.
func sharedMemory() []string {
	return slices.DeleteFunc(rig.RealPaths(), func(path string) bool { return path != "shm" })
}

func TestServerThatWasStoppedStartsNoCallThatWasGivenUpMeanwhile(t *testing.T) {
	rig.OnPaths(t, sharedMemory(), func(r *rig.Rig) {
		address, server := countingProcess(r)
		ep := r.Dial(r.Open(weft.Config{}), address)
		hasStarted(r, ep, countConcurrently, "0")
		server.Stop()
		calls, payload := make([]weft.Request, 100), weft.Bytes(make([]byte, 8))
		for i := range calls {
			r.OK(ep.StartCallAlloc(r.Ctx, &calls[i], 0, nil, payload))
			r.OK(errors.Join(ep.Send(r.Ctx, 1, payload), ep.Send(r.Ctx, 1, payload)))
		}
		for i := range calls {
			calls[i].Cancel()
		}
		server.Signal(syscall.SIGCONT)
		r.OK(ep.Flush(r.Ctx))
		hasStarted(r, ep, countConcurrently, "1")
	})
}

func TestServerThatAPingHasGivenUpStartsNoneOfThatClientsCalls(t *testing.T) {
	rig.OnPaths(t, sharedMemory(), func(r *rig.Rig) {
		address, server := countingProcess(r)
		node := r.Open(weft.Config{})
		client, err := node.NewClient(weft.ClientConfig{Ping: time.Second}, address)
		r.OK(err)
		ep, err := client.Endpoint(r.Ctx)
		r.OK(err)
		hasStarted(r, ep, countConcurrently, "0")
		server.Stop()
		r.Is(ask(r.Ctx, ep, 0), weft.ErrPeerLost, "ping")
		server.Signal(syscall.SIGCONT)
		hasStarted(r, r.Dial(node, address), countConcurrently, "1")
	})
}

// The calls fill shared memory's ring and an RDMA path's window, so that their cancels stay with the caller.
func TestServerThatWasStoppedForLongStartsOnlyTheCallsThatAreStillWanted(t *testing.T) {
	for id, kind := range []string{countConcurrently: "Serve", countInOrder: "Handle"} {
		t.Run(kind, func(t *testing.T) {
			rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
				address, server := countingProcess(r)
				ep := r.Dial(r.Open(weft.Config{}), address)
				hasStarted(r, ep, id, "0")
				server.Stop()
				var wanted weft.Request
				r.OK(ep.StartCallAlloc(r.Ctx, &wanted, id, nil, weft.Buffer{}))
				calls := make([]weft.Request, 400)
				for i := range calls {
					r.OK(ep.StartCallAlloc(r.Ctx, &calls[i], id, nil, weft.Buffer{}))
				}
				time.Sleep(300 * time.Millisecond)
				for i := range calls {
					calls[i].Cancel()
				}
				server.Signal(syscall.SIGCONT)
				_, err := wanted.Wait(r.Ctx)
				r.OK(err)
				r.OK(ep.Flush(r.Ctx))
				hasStarted(r, ep, id, "2")
			})
		})
	}
}

func TestServerThatWasStoppedForLongStartsNoCallOfACallerThatHasDied(t *testing.T) {
	rig.OnPaths(t, sharedMemory(), func(r *rig.Rig) {
		address, server := countingProcess(r)
		node := r.Open(weft.Config{})
		ep, other := r.Dial(node, address), r.Dial(node, address)
		hasStarted(r, ep, countInOrder, "0")
		server.Stop()
		var call weft.Request
		r.OK(ep.StartCallAlloc(r.Ctx, &call, countInOrder, nil, weft.Buffer{}))
		ep.Abort()
		time.Sleep(300 * time.Millisecond)
		server.Signal(syscall.SIGCONT)
		r.OK(other.Flush(r.Ctx))
		hasStarted(r, other, countInOrder, "1")
	})
}
