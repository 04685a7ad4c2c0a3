package conformance

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

var (
	// It stops itself as soon as its receive has matched, and then reports
	// whether that was interrupted and whether it saw any poison.
	victimRole = rig.PeerRole("victim", func(ctx context.Context, ep *weft.Endpoint) error {
		var r weft.Request
		buf := make([]byte, 4*rig.Huge)
		if _, err := ep.Probe(ctx, rig.AnyTag); err != nil {
			return err
		}
		startErr := ep.StartRecv(&r, rig.AnyTag, weft.Bytes(buf))
		if err := errors.Join(startErr, syscall.Kill(os.Getpid(), syscall.SIGSTOP)); err != nil {
			return err
		}
		_, err := r.Wait(ctx)
		fmt.Println(errors.Is(err, weft.ErrInterrupted), bytes.IndexByte(buf, rig.Poison) >= 0)
		return rig.Echo(ctx, ep)
	})

	// It sends a burst and a large message, closes, and exits at once.
	burstRole = rig.PeerRole("burst", func(ctx context.Context, ep *weft.Endpoint) error {
		for id := range 2000 {
			if err := ep.Send(ctx, 1, weft.Bytes(rig.Payload(id, id))); err != nil {
				return err
			}
		}
		return errors.Join(ep.StartSend(new(weft.Request), 2, weft.Bytes(rig.Payload(0, rig.Huge))), ep.Close())
	})

	// It starts a receive and a send, and calls nothing more.
	passiveRole = rig.PeerRole("passive", func(_ context.Context, ep *weft.Endpoint) error {
		err := errors.Join(
			ep.StartRecv(new(weft.Request), rig.AnyTag, weft.Bytes(make([]byte, rig.Huge))),
			ep.StartSend(new(weft.Request), 1, weft.Bytes(rig.Payload(1, rig.Huge))))
		testproc.AwaitCue()
		return err
	})

	// It sends until it is stopped, and says when a send first has to wait.
	floodRole = rig.PeerRole("flood", func(ctx context.Context, ep *weft.Endpoint) error {
		for id := 0; ; id++ {
			short, cancel := context.WithTimeout(ctx, 10*rig.Moment)
			err := ep.Send(short, 1, weft.Bytes(rig.Payload(id, 50_000)))
			cancel()
			if err != nil {
				fmt.Println(id)
				return rig.Echo(ctx, ep)
			}
		}
	})
)

// Guarantees 1, 6 and 8.
func TestOrderBetweenProcessesWithOneProc(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		ep, child := r.Spawn(rig.EchoRole, "GOMAXPROCS=1")
		sizes := append(edgeSizes(), 8344576, 1, 39426048, 44810240, 2, 77922304, 26071040)
		var sends []*weft.Request
		for id, size := range sizes {
			sends = append(sends, r.StartSend(ep, 3, id, size))
		}
		for id, size := range sizes {
			r.Recv(ep, 3, id, min(size, rig.Huge))
		}
		r.Wait(sends...)
		r.OK(ep.Close())
		if child.Wait() != 0 {
			r.Fatal("the child failed")
		}
	})
}

// Guarantees 2 and 4: a deadline needs no help from the peer, and what the
// buffer holds after it never reaches the peer.
func TestDeadlineFreesTheBufferFromAStoppedPeer(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		ep, child := r.Spawn(victimRole)
		buf := make([]byte, 4*rig.Huge)
		ctx, cancel := context.WithCancel(r.Ctx)
		sent := rig.Async(func() error { return ep.Send(ctx, 1, weft.Bytes(buf)) })
		child.AwaitStop()
		time.Sleep(rig.Moment) // for the path to fill
		cancel()
		r.Is(<-sent, context.Canceled)
		for i := 0; i < len(buf); i += 512 {
			buf[i] = rig.Poison
		}
		child.Signal(syscall.SIGCONT)
		if got := child.Line(); got != "true false" {
			r.Fatalf("interrupted, poisoned: %s", got)
		}
		r.Echoes(ep, 1, rig.Large)
	})
}

// Guarantee 3.
func TestFlushWaitsForAStoppedPeer(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		ep, child := r.Spawn(rig.EchoRole)
		child.Stop()
		r.Send(ep, 3, 1, 8)
		r.Is(ep.Flush(r.Soon()), context.DeadlineExceeded)
		child.Signal(syscall.SIGCONT)
		r.OK(ep.Flush(r.Ctx))
		r.Recv(ep, 3, 1, 8)
	})
}

// Guarantee 4.
func TestKilledPeerFailsOnlyItsOwnOperations(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		node := r.Open(weft.Config{})
		other, _ := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole})
		for _, state := range []string{"idle", "busy", "blocked"} {
			ep, child := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole})
			bystanders := []*rig.Receive{r.StartRecv(other, weft.Match{Tag: 8}, 8), r.StartRecv(node, weft.Match{Tag: 9}, 8)}
			doomed := []*weft.Request{&r.StartRecv(ep, weft.Match{Tag: 7}, 8).Request}
			busy := rig.Async(func() (err error) {
				for buf := weft.Bytes(make([]byte, 100_000)); state == "busy" && err == nil; {
					if err = ep.Send(r.Ctx, 1, buf); err == nil {
						_, err = ep.Recv(r.Ctx, 1, buf)
					}
				}
				return err
			})
			if state == "blocked" {
				child.Stop()
				for range 120 {
					r.StartSend(ep, 1, 0, rig.Eager)
				}
				doomed = append(doomed, r.StartSend(ep, 1, 0, rig.Large))
			}
			time.Sleep(rig.Moment)
			child.Signal(syscall.SIGKILL)
			child.Wait()
			second, cancel := context.WithTimeout(r.Ctx, time.Second)
			for _, req := range doomed {
				_, err := req.Wait(second)
				r.Is(err, weft.ErrPeerLost, ep.String(), "process ended")
			}
			cancel()
			if err := <-busy; state == "busy" {
				r.Is(err, weft.ErrPeerLost)
			}
			r.Is(ep.Send(r.Ctx, 1, weft.Buffer{}), weft.ErrPeerLost)
			for i, rx := range bystanders {
				r.Send(other, weft.Tag(8+i), i, 8)
				r.Got(rx, i, 8)
			}
		}
	})
}

// Guarantee 4. The stop lasts well past the timeout for a silent host, once
// with nothing to send and once with every buffer full.
func TestStoppedPeerIsNotDead(t *testing.T) {
	rig.Slow(t)
	rig.OnRealPathsAtOnce(t, func(r *rig.Rig) {
		node := r.Open(weft.Config{PeerTimeout: 5 * time.Second})
		idle, idleChild := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole})
		full, fullChild := r.SpawnOn(node, testproc.Spec{Role: rig.EchoRole})
		// A child that was stopped before its Dial returned would run out of time there.
		r.Echoes(idle, 0, 8)
		r.Echoes(full, 0, 8)
		idleChild.Stop()
		fullChild.Stop()
		const count = 120
		for id := range count {
			r.StartSend(full, 3, id, rig.Eager)
		}
		time.Sleep(11 * time.Second)
		idleChild.Signal(syscall.SIGCONT)
		fullChild.Signal(syscall.SIGCONT)
		r.Echoes(idle, 1, 8)
		for id := range count {
			r.Recv(full, 3, id, rig.Eager)
		}
	})
}

// Guarantee 5.
func TestCloseDeliversThoughTheProcessExits(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		ep, child := r.Spawn(burstRole)
		r.StartSend(ep, 5, 0, rig.Eager) // left unread
		rx := r.StartRecv(ep, weft.Match{Tag: 2}, rig.Huge)
		if child.Wait() != 0 {
			r.Fatal("the child failed")
		}
		r.Got(rx, 0, rig.Huge)
		for id := range 2000 {
			r.Recv(ep, 1, id, id)
		}
		_, err := ep.Recv(r.Ctx, 1, weft.Buffer{})
		r.Is(err, io.EOF)
	})
}

// Guarantee 7.
func TestFloodStopsAtTheReceiversLimit(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		ep, child := r.SpawnOn(r.Open(weft.Config{MaxUnmatchedBytes: 1_000_000}), testproc.Spec{Role: floodRole})
		// The limit, and the sixteenth that is granted beyond it, hold 21.
		if sent := child.Line(); sent != "21" {
			r.Fatalf("%s messages were sent before one had to wait", sent)
		}
		r.Echoes(ep, 1, rig.Large)
		for id := range 21 {
			r.Recv(ep, 1, id, 50_000)
		}
	})
}

// Guarantee 8.
func TestPeerThatCallsNothingStillMovesData(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		ep, _ := r.Spawn(passiveRole, "GOMAXPROCS=1")
		r.Send(ep, 1, 2, rig.Huge)
		r.Recv(ep, 1, 1, rig.Huge)
		r.OK(ep.Flush(r.Ctx))
	})
}
