package conformance

import (
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

func TestTargetCallsNothingAndItsKeysDieWithIt(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		mappings := len(rig.Segments())
		o := r.StartOwner("127.0.0.1:0")
		r.RoundTrips(o.Allocated, 1)
		r.RoundTrips(o.Registered, 2)

		o.Stop()
		var fetch weft.Request // which no device can do for the owner
		r.OK(o.Registered.StartAtomic(&fetch, 0, weft.Atomic{Op: weft.AtomicXor}, new(uint64)))
		o.Signal(syscall.SIGKILL)
		r.Fails(&fetch, weft.ErrPeerLost)
		r.Is(o.Allocated.Put(r.Ctx, 0, rig.Word(1)), weft.ErrPeerLost)
		o.Wait()
		r.Eventually("a dead peer's memory is unmapped", func() bool { return len(rig.Segments()) == mappings })

		again := r.StartOwner(o.Address)
		for _, key := range o.Keys {
			_, err := again.Endpoint.Attach(r.Ctx, key)
			r.Is(err, weft.ErrKeyRefused)
		}
	})
}

// Guarantee 8.
func TestWaitUntilSleeps(t *testing.T) {
	rig.Slow(t)
	rig.OnRealPathsAtOnce(t, func(r *rig.Rig) {
		o := r.StartOwner("127.0.0.1:0")
		o.Cue()
		for _, remote := range []*weft.Remote{o.Allocated, o.Registered} {
			awaitSleep(r, o.Child)
			r.OK(remote.Put(r.Ctx, 0, rig.Word(42)))
			if line := o.Line(); line != "42 <nil>" {
				r.Fatalf("the wait gave %s", line)
			}
		}
	})
}

func TestFrozenPeerHoldsUpNoConnClose(t *testing.T) {
	t.Parallel()
	rig.OnRealPathsAtOnce(t, func(r *rig.Rig) {
		node := r.Open(weft.Config{CloseTimeout: testproc.Patience})
		ep, child := r.SpawnOn(node, testproc.Spec{Role: readerRole})
		child.Stop()
		_, err := ep.Conn().Write([]byte("the last words"))
		r.OK(errors.Join(err, ep.Conn().Close()))
		child.Signal(syscall.SIGCONT)
		r.OK(node.Close())
		if child.Line() != "the last words <nil>" {
			r.Fatal("the bytes did not arrive")
		}

		// What it then cannot hand over is the node's to report.
		node = r.Open(weft.Config{CloseTimeout: time.Second})
		ep, child = r.SpawnOn(node, testproc.Spec{Role: readerRole})
		child.Stop()
		_, err = ep.Conn().Write([]byte("lost words"))
		r.OK(errors.Join(err, ep.Conn().Close()))
		r.Is(node.Close(), context.DeadlineExceeded, "CloseTimeout")
	})
}

var readerRole = rig.PeerRole("reader", func(_ context.Context, ep *weft.Endpoint) error {
	text, err := io.ReadAll(ep.Conn())
	fmt.Println(string(text), err)
	return ep.Close()
})
