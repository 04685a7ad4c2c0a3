package host

import (
	"context"
	"errors"
	"io"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"weak"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// These tests hold what becomes of the clients of a server that has a handler and does not call Accept.

const (
	backlog  = 4096
	departed = 256 // This many endpoints that have ended are kept for a late Accept.
)

// unattended is such a server, with a node for its clients.
type unattended struct {
	*rig.Rig
	server, clients *weft.Node
	listener        *weft.Listener
}

func newUnattended(r *rig.Rig, h weft.Handler) *unattended {
	u := &unattended{Rig: r, server: r.Open(weft.Config{Insecure: true}), clients: r.Open(weft.Config{})}
	r.OK(u.server.Handle(0, h))
	u.listener = r.Listen(u.server)
	return u
}

func ignore(context.Context, weft.Message) {}

func (u *unattended) dial() *weft.Endpoint {
	u.Helper()
	ep, err := u.clients.Dial(u.Ctx, u.listener.Addr().String())
	u.OK(err)
	return ep
}

// awaitEndpoints waits until the server has had opened endpoints, and still has open of them.
func (u *unattended) awaitEndpoints(opened, open int) {
	u.Helper()
	u.Eventually("the server forgets its clients", func() bool {
		p := u.server.Stats().Paths[0]
		return p.Opened == uint64(opened) && p.Endpoints == open
	})
}

func TestServerWithOnlyHandlersForgetsClientsThatLeave(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		const clients = 2 * departed
		seen := make(chan weak.Pointer[weft.Endpoint], clients)
		u := newUnattended(r, func(_ context.Context, m weft.Message) { seen <- weak.Make(m.Peer) })
		files := rig.OpenFiles()
		var peers []weak.Pointer[weft.Endpoint]
		for i := range clients {
			ep := u.dial()
			r.OK(ep.SendActive(r.Ctx, 0, nil, weft.Buffer{}))
			peers = append(peers, <-seen)
			if i%2 == 0 {
				r.OK(ep.Close())
				continue
			}
			r.StartSend(ep, 1, i, rig.Large) // It is only announced, so it can never be received.
			ep.Abort()
		}
		u.awaitEndpoints(clients, 0)
		s, err := u.server.Snapshot(r.Ctx)
		r.OK(err)
		if len(s.Endpoints)+len(s.Notes) != 0 {
			r.Fatalf("the snapshot is %v", s)
		}
		r.Eventually("their descriptors close", func() bool { return rig.OpenFiles() <= files })
		r.Eventually("their memory is freed", func() bool {
			runtime.GC()
			kept := 0
			for _, p := range peers {
				if p.Value() != nil {
					kept++
				}
			}
			return kept <= departed
		})
	})
}

func TestServerWithOnlyHandlersTakesMoreClientsThanTheBacklog(t *testing.T) {
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err != nil || files.Cur < 10_000 {
		testproc.Skip(t, "it needs 10,000 open files")
	}
	u := newUnattended(rig.New(t, "tcp"), ignore)
	for range backlog + 2 {
		u.dial()
	}
	u.awaitEndpoints(backlog+2, backlog+2)

	// A program that accepts is held to the backlog.
	u.Accept(u.listener)
	_, err := u.clients.Dial(u.Ctx, u.listener.Addr().String())
	u.Is(err, weft.ErrLimit, "waiting for Accept")
}

func TestWhatDepartedClientsLeaveIsKeptAndBounded(t *testing.T) {
	var handled atomic.Int32
	resume := make(chan struct{})
	u := newUnattended(rig.New(t, "tcp"), func(ctx context.Context, _ weft.Message) {
		select {
		case <-resume:
		case <-ctx.Done():
		}
		handled.Add(1)
	})
	first := u.dial() // The handler takes this one's message, and waits.
	u.OK(errors.Join(first.SendActive(u.Ctx, 0, nil, weft.Buffer{}), first.Flush(u.Ctx)))
	for id := range backlog {
		ep := u.dial()
		if id%2 == 0 {
			u.Send(ep, 1, id, 8)
		} else {
			u.OK(ep.SendActive(u.Ctx, 0, nil, weft.Buffer{}))
		}
		u.OK(ep.Close())
	}
	u.awaitEndpoints(1+backlog, 1+backlog/2)
	_, err := u.clients.Dial(u.Ctx, u.listener.Addr().String())
	u.Is(err, weft.ErrLimit, "4096 peers have left messages")

	close(resume)
	u.Eventually("every active message is handled", func() bool { return handled.Load() == 1+backlog/2 })
	got := make([]byte, 8)
	for id := 0; id < backlog; id += 2 {
		_, err := u.server.Recv(u.Ctx, weft.Match{Tag: 1}, weft.Bytes(got))
		u.OK(err)
		u.Same("a message of a client that has left", got, rig.Payload(id, 8))
	}
	u.dial()
	u.awaitEndpoints(2+backlog, 2)
}

func TestLateAcceptGetsWhatMatters(t *testing.T) {
	u := newUnattended(rig.New(t, "tcp"), ignore)
	live, writer := u.dial(), u.dial()
	_, err := writer.Conn().Write([]byte("left behind"))
	u.OK(errors.Join(err, writer.Close()))
	var last []string
	for i := range 2 * departed {
		ep := u.dial()
		last = append(last, ep.LocalAddr().String())
		u.OK(ep.Close())
		u.awaitEndpoints(3+i, 2)
	}

	accepted := make(map[string]*weft.Endpoint)
	for range 2 + departed {
		ep := u.Accept(u.listener)
		accepted[ep.RemoteAddr().String()] = ep
	}
	u.Talks(live, accepted[live.LocalAddr().String()])
	text, err := io.ReadAll(accepted[writer.LocalAddr().String()].Conn())
	u.OK(err)
	u.Same("the stream", text, []byte("left behind"))
	ep := accepted[last[len(last)-departed/2]]
	if ep == nil {
		t.Fatal("a client that has just left was not accepted")
	}
	_, err = ep.Recv(u.Ctx, 1, weft.Buffer{})
	u.Is(err, io.EOF)
	u.OK(ep.Close())
}
