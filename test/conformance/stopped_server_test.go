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

// countingRole serves id 0, and replies with the number of calls that it had started before.
var countingRole = rig.Role("counting server", func([]string) error {
	node, _, err := rig.ListenAndAnnounce()
	if err != nil {
		return err
	}
	var started atomic.Int64
	err = node.Serve(0, 0, func(ctx context.Context, in *weft.Incoming) error {
		return in.Reply(ctx, weft.Bytes(fmt.Append(nil, started.Add(1)-1)))
	})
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

func hasStarted(r *rig.Rig, ep *weft.Endpoint, want string) {
	r.Helper()
	reply, err := ep.CallAlloc(r.Ctx, 0, nil, weft.Buffer{})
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
		hasStarted(r, ep, "0")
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
		hasStarted(r, ep, "1")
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
		hasStarted(r, ep, "0")
		server.Stop()
		r.Is(ask(r.Ctx, ep, 0), weft.ErrPeerLost, "ping")
		server.Signal(syscall.SIGCONT)
		hasStarted(r, r.Dial(node, address), "1")
	})
}
