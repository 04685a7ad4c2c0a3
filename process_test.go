package weft_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold the guarantees between real processes.

// peerRole declares a child that dials the address in its first argument, and
// then plays its part.
func peerRole(name string, play func(context.Context, *weft.Endpoint) error) string {
	roles[name] = func(args []string) error {
		return dialAndPlay(args[0], func(ctx context.Context, _ *weft.Node, ep *weft.Endpoint) error { return play(ctx, ep) })
	}
	return name
}

func dialAndPlay(address string, play func(context.Context, *weft.Node, *weft.Endpoint) error) error {
	ctx := context.Background()
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return err
	}
	ep, err := node.Dial(ctx, address)
	if err != nil {
		return err
	}
	return play(ctx, node, ep)
}

// echo returns each message, cut to huge bytes, under its tag.
func echo(ctx context.Context, ep *weft.Endpoint) error {
	buf := make([]byte, huge)
	for {
		st, err := ep.RecvMatch(ctx, anyTag, weft.Bytes(buf))
		switch {
		case errors.Is(err, io.EOF):
			return ep.Close()
		case errors.Is(err, weft.ErrPeerLost):
			return nil // how tests end
		case errors.Is(err, weft.ErrInterrupted):
			continue
		case err != nil && !errors.Is(err, weft.ErrTruncated):
			return err
		}
		if err := ep.Send(ctx, st.Tag, weft.Bytes(buf[:min(st.Len, huge)])); err != nil {
			return err
		}
	}
}

var (
	echoRole = peerRole("echo", echo)

	// It stops itself as soon as its receive has matched, and then reports
	// whether that was interrupted and whether it saw any poison.
	victimRole = peerRole("victim", func(ctx context.Context, ep *weft.Endpoint) error {
		var r weft.Request
		buf := make([]byte, 4*huge)
		if _, err := ep.Probe(ctx, anyTag); err != nil {
			return err
		}
		if err := errors.Join(ep.StartRecv(&r, anyTag, weft.Bytes(buf)), syscall.Kill(os.Getpid(), syscall.SIGSTOP)); err != nil {
			return err
		}
		_, err := r.Wait(ctx)
		fmt.Println(errors.Is(err, weft.ErrInterrupted), bytes.IndexByte(buf, poison) >= 0)
		return echo(ctx, ep)
	})

	// It sends a burst and a large message, closes, and exits at once.
	burstRole = peerRole("burst", func(ctx context.Context, ep *weft.Endpoint) error {
		for id := range 2000 {
			if err := ep.Send(ctx, 1, weft.Bytes(payload(id, id))); err != nil {
				return err
			}
		}
		return errors.Join(ep.StartSend(new(weft.Request), 2, weft.Bytes(payload(0, huge))), ep.Close())
	})

	// It starts a receive and a send, and calls nothing more.
	passiveRole = peerRole("passive", func(_ context.Context, ep *weft.Endpoint) error {
		err := errors.Join(
			ep.StartRecv(new(weft.Request), anyTag, weft.Bytes(make([]byte, huge))),
			ep.StartSend(new(weft.Request), 1, weft.Bytes(payload(1, huge))))
		testproc.AwaitCue()
		return err
	})

	// It sends until it is stopped, and says when a send first has to wait.
	floodRole = peerRole("flood", func(ctx context.Context, ep *weft.Endpoint) error {
		for id := 0; ; id++ {
			short, cancel := context.WithTimeout(ctx, 10*moment)
			err := ep.Send(short, 1, weft.Bytes(payload(id, 50_000)))
			cancel()
			if err != nil {
				fmt.Println(id)
				return echo(ctx, ep)
			}
		}
	})

	giantRole = peerRole("giant", func(ctx context.Context, ep *weft.Endpoint) error {
		buf := make([]byte, giant)
		for at := 0; at < giant; at += giantStep {
			binary.LittleEndian.PutUint64(buf[at:], uint64(at)+1)
		}
		buf[giant-1] = 0x77
		return errors.Join(ep.Send(ctx, 1, weft.Bytes(buf)), ep.Close())
	})
)

const (
	giant, giantStep = 4<<30 + 12345, 1<<20 - 8
	poison           = 0xee
)

func (r *rig) spawnOn(node *weft.Node, s testproc.Spec) (*weft.Endpoint, *testproc.Child) {
	r.Helper()
	l := r.listen(node)
	defer l.Close()
	s.Args = append([]string{l.Addr().String()}, s.Args...)
	s.Env = append(r.env(), s.Env...)
	child := testproc.Start(r, s)
	ep := r.accept(l)
	if r.path != "" && ep.Path().Transport != r.path || ep.Path().Encrypted != r.encrypted {
		r.Fatalf("the path is %v", ep.Path())
	}
	return ep, child
}

func (r *rig) spawn(role string, env ...string) (*weft.Endpoint, *testproc.Child) {
	r.Helper()
	return r.spawnOn(r.open(weft.Config{}), testproc.Spec{Role: role, Env: env})
}

func (r *rig) echoes(ep *weft.Endpoint, id, size int) {
	r.Helper()
	r.send(ep, 3, id, size)
	r.recv(ep, 3, id, size)
}

// Guarantees 1, 6 and 8.
func TestOrderBetweenProcessesWithOneProc(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		ep, child := r.spawn(echoRole, "GOMAXPROCS=1")
		sizes := append(edgeSizes(), 8344576, 1, 39426048, 44810240, 2, 77922304, 26071040)
		var sends []*weft.Request
		for id, size := range sizes {
			sends = append(sends, r.startSend(ep, 3, id, size))
		}
		for id, size := range sizes {
			r.recv(ep, 3, id, min(size, huge))
		}
		r.wait(sends...)
		r.ok(ep.Close())
		if child.Wait() != 0 {
			r.Fatal("the child failed")
		}
	})
}

// Guarantees 2 and 4: a deadline needs no help from the peer, and what the
// buffer holds after it never reaches the peer.
func TestDeadlineFreesTheBufferFromAStoppedPeer(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		ep, child := r.spawn(victimRole)
		buf := make([]byte, 4*huge)
		ctx, cancel := context.WithCancel(r.ctx)
		sent := async(func() error { return ep.Send(ctx, 1, weft.Bytes(buf)) })
		child.AwaitStop()
		time.Sleep(moment) // for the path to fill
		cancel()
		r.is(<-sent, context.Canceled)
		for i := 0; i < len(buf); i += 512 {
			buf[i] = poison
		}
		child.Signal(syscall.SIGCONT)
		if got := child.Line(); got != "true false" {
			r.Fatalf("interrupted, poisoned: %s", got)
		}
		r.echoes(ep, 1, large)
	})
}

// Guarantee 3.
func TestFlushWaitsForAStoppedPeer(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		ep, child := r.spawn(echoRole)
		child.Stop()
		r.send(ep, 3, 1, 8)
		r.is(ep.Flush(r.soon()), context.DeadlineExceeded)
		child.Signal(syscall.SIGCONT)
		r.ok(ep.Flush(r.ctx))
		r.recv(ep, 3, 1, 8)
	})
}

// Guarantee 4.
func TestKilledPeerFailsOnlyItsOwnOperations(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		node := r.open(weft.Config{})
		other, _ := r.spawnOn(node, testproc.Spec{Role: echoRole})
		for _, state := range []string{"idle", "busy", "blocked"} {
			ep, child := r.spawnOn(node, testproc.Spec{Role: echoRole})
			bystanders := []*receive{r.startRecv(other, weft.Match{Tag: 8}, 8), r.startRecv(node, weft.Match{Tag: 9}, 8)}
			doomed := []*weft.Request{&r.startRecv(ep, weft.Match{Tag: 7}, 8).Request}
			busy := async(func() (err error) {
				for buf := weft.Bytes(make([]byte, 100_000)); state == "busy" && err == nil; {
					if err = ep.Send(r.ctx, 1, buf); err == nil {
						_, err = ep.Recv(r.ctx, 1, buf)
					}
				}
				return err
			})
			if state == "blocked" {
				child.Stop()
				for range 120 {
					r.startSend(ep, 1, 0, eager)
				}
				doomed = append(doomed, r.startSend(ep, 1, 0, large))
			}
			time.Sleep(moment)
			child.Signal(syscall.SIGKILL)
			child.Wait()
			second, cancel := context.WithTimeout(r.ctx, time.Second)
			for _, req := range doomed {
				_, err := req.Wait(second)
				r.is(err, weft.ErrPeerLost, ep.String(), "process ended")
			}
			cancel()
			if err := <-busy; state == "busy" {
				r.is(err, weft.ErrPeerLost)
			}
			r.is(ep.Send(r.ctx, 1, weft.Buffer{}), weft.ErrPeerLost)
			for i, rx := range bystanders {
				r.send(other, weft.Tag(8+i), i, 8)
				r.got(rx, i, 8)
			}
		}
	})
}

// Guarantee 4. The stop lasts well past the timeout for a silent host, once
// with nothing to send and once with every buffer full.
func TestStoppedPeerIsNotDead(t *testing.T) {
	slow(t)
	for _, path := range realPaths() {
		t.Run(path, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, path)
			node := r.open(weft.Config{PeerTimeout: 5 * time.Second})
			idle, idleChild := r.spawnOn(node, testproc.Spec{Role: echoRole})
			full, fullChild := r.spawnOn(node, testproc.Spec{Role: echoRole})
			// A child that was stopped before its Dial returned would run out of time there.
			r.echoes(idle, 0, 8)
			r.echoes(full, 0, 8)
			idleChild.Stop()
			fullChild.Stop()
			const count = 120
			for id := range count {
				r.startSend(full, 3, id, eager)
			}
			time.Sleep(11 * time.Second)
			idleChild.Signal(syscall.SIGCONT)
			fullChild.Signal(syscall.SIGCONT)
			r.echoes(idle, 1, 8)
			for id := range count {
				r.recv(full, 3, id, eager)
			}
		})
	}
}

// Guarantee 5.
func TestCloseDeliversThoughTheProcessExits(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		ep, child := r.spawn(burstRole)
		r.startSend(ep, 5, 0, eager) // left unread
		rx := r.startRecv(ep, weft.Match{Tag: 2}, huge)
		if child.Wait() != 0 {
			r.Fatal("the child failed")
		}
		r.got(rx, 0, huge)
		for id := range 2000 {
			r.recv(ep, 1, id, id)
		}
		_, err := ep.Recv(r.ctx, 1, weft.Buffer{})
		r.is(err, io.EOF)
	})
}

// Guarantee 7.
func TestFloodStopsAtTheReceiversLimit(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		ep, child := r.spawnOn(r.open(weft.Config{MaxUnmatchedBytes: 1_000_000}), testproc.Spec{Role: floodRole})
		// The limit, and the sixteenth that is granted beyond it, hold 21.
		if sent := child.Line(); sent != "21" {
			r.Fatalf("%s messages were sent before one had to wait", sent)
		}
		r.echoes(ep, 1, large)
		for id := range 21 {
			r.recv(ep, 1, id, 50_000)
		}
	})
}

// Guarantee 8.
func TestPeerThatCallsNothingStillMovesData(t *testing.T) {
	onPaths(t, realPaths(), func(r *rig) {
		ep, _ := r.spawn(passiveRole, "GOMAXPROCS=1")
		r.send(ep, 1, 2, huge)
		r.recv(ep, 1, 1, huge)
		r.ok(ep.Flush(r.ctx))
	})
}

func TestMessageBeyondFourGiB(t *testing.T) {
	if sys.Race || testing.Short() {
		t.Skip("it needs over 4 GiB of memory")
	}
	buf, err := syscall.Mmap(-1, 0, giant, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = syscall.Munmap(buf) }()
	onPaths(t, realPaths(), func(r *rig) {
		ep, _ := r.spawn(giantRole)
		st, err := ep.Recv(r.ctx, 1, weft.Bytes(buf))
		r.ok(err)
		if st.Len != giant || buf[giant-1] != 0x77 {
			r.Fatalf("got %d bytes, the last %#x", st.Len, buf[giant-1])
		}
		buf[giant-1] = 0
		for at := 0; at < giant; at += giantStep {
			if got := binary.LittleEndian.Uint64(buf[at:]); got != uint64(at)+1 {
				r.Fatalf("the mark at %d is %d", at, got)
			}
			clear(buf[at : at+8])
		}
	})
}
