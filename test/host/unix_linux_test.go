package host

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

var (
	// It mounts the folder in its first argument on the second, and dials the socket there. It sends the key of a
	// region, and then echoes.
	containedRole = rig.Role("contained", func(args []string) error {
		if err := syscall.Mount(args[0], args[1], "", syscall.MS_BIND, ""); err != nil {
			return err
		}
		return rig.DialAndPlay("unix:"+args[1]+"/s", func(ctx context.Context, n *weft.Node, ep *weft.Endpoint) error {
			region, err := n.Allocate(rig.OwnedSize, rig.AllRights)
			if err != nil {
				return err
			}
			return errors.Join(ep.Send(ctx, 1, weft.Bytes(region.Key())), rig.Echo(ctx, ep))
		})
	})

	// It writes to its stream, closes that, and exits.
	lastWordsRole = rig.PeerRole("last words", func(_ context.Context, ep *weft.Endpoint) error {
		testproc.AwaitCue()
		_, err := ep.Conn().Write(rig.Payload(1, rig.Large))
		return errors.Join(err, ep.Conn().Close())
	})
)

func TestContainersThatShareOnlyAFolderGetSharedMemory(t *testing.T) {
	rig.NeedRoot(t)
	r := rig.New(t, "")
	path := socketPath(r)
	l := listenAt(r, r.Open(weft.Config{}), "unix:"+path)
	child := testproc.Start(t, testproc.Spec{
		Role: containedRole, Args: []string{filepath.Dir(path), filepath.Dir(socketPath(r))},
		Wrapper: strings.Fields("unshare --net --pid --ipc --mount --uts --kill-child"),
	})
	ep := r.Accept(l)
	key := make([]byte, 64)
	st, err := ep.Recv(r.Ctx, 1, weft.Bytes(key))
	r.OK(err)
	remote := r.Attach(ep, key[:st.Len])
	if mapped, why := remote.Mapped(); ep.Path().Transport != "shm" || !mapped {
		t.Fatalf("the path is %v, and of the region: %v", ep.Path(), why)
	}
	r.RoundTrips(remote, 1)
	r.Echoes(ep, 2, rig.Large)

	child.Signal(syscall.SIGKILL)
	r.Eventually("the peer is lost", func() bool { return ep.Err() != nil })
	r.Is(ep.Err(), weft.ErrPeerLost)
}

// spawnAt listens on a socket that every user may dial, and starts a child that does.
func spawnAt(r *rig.Rig, n *weft.Node, role string) (*weft.Listener, *testproc.Child) {
	r.Helper()
	path := socketPath(r)
	l := listenAt(r, n, "unix:"+path)
	r.OK(os.Chmod(path, 0o777))
	return l, testproc.Start(r, testproc.Spec{Role: role, Args: []string{l.Addr().String()}, Env: r.Env()})
}

func TestUnixSocketAdmitsOnlyItsOwnUser(t *testing.T) {
	rig.NeedRoot(t)
	r, log := rig.New(t, ""), new(rig.Log)
	_, child := spawnAt(r, r.Open(weft.Config{Logger: log.Logger()}), otherUserRole)
	r.Eventually("the refusal", func() bool { return len(log.Lines("WARN", "the caller is user 12345")) == 1 })
	if child.Wait() == 0 {
		t.Fatal("the other user's dial succeeded")
	}
}

func TestUnixSocketCarriesTheDataIfMemoryCannotBeShared(t *testing.T) {
	for role, reason := range map[string]string{
		otherUserRole: "different users",
		noMemfdRole:   "memfd_create: operation not permitted",
		noPassingRole: "passing a descriptor: operation not permitted",
	} {
		t.Run(role, func(t *testing.T) {
			if role == otherUserRole {
				rig.NeedRoot(t)
			}
			r, log := rig.New(t, ""), new(rig.Log)
			node := r.Open(weft.Config{Insecure: true, Logger: log.Logger()})
			l, child := spawnAt(r, node, role)
			ep := r.Accept(l)
			requireFallback(r, ep, reason)
			child.Signal(syscall.SIGKILL)
			_, err := ep.Recv(r.Ctx, 1, weft.Buffer{})
			r.Is(err, weft.ErrPeerLost)
			r.OK(node.Close())
			r.Logged(log, 1, "WARN", "passed over", "path=shm", reason)
		})
	}
}

// Guarantee 5.
func TestUnixSocketDeliversAStreamsTailThoughTheWriterExits(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		l, child := spawnAt(r, r.Open(weft.Config{}), lastWordsRole)
		ep := r.Accept(l)
		child.Cue()
		if child.Wait() != 0 {
			r.Fatal("the writer failed")
		}
		got, err := io.ReadAll(ep.Conn())
		r.OK(err)
		r.Same("the stream", got, rig.Payload(1, rig.Large))
	})
}

func TestPeerOnAUnixSocketIsSeenToBeStopped(t *testing.T) {
	r := rig.New(t, "shm")
	node := r.Open(weft.Config{})
	l, child := spawnAt(r, node, rig.EchoRole)
	r.Echoes(r.Accept(l), 1, 8)
	child.Stop()
	s, err := node.Snapshot(r.Ctx)
	r.OK(err)
	if !strings.Contains(s.Endpoints[0].Trouble, "process is stopped") {
		t.Fatalf("the snapshot is %v", s)
	}
}

func TestPeerOnAnotherHostIsNoFallbackToWarnOf(t *testing.T) {
	here, there := testproc.NewHost(t), testproc.NewHost(t)
	here.Join(there, "cable", "10.0.0.1", "10.0.0.2")
	r, log := rig.New(t, ""), new(rig.Log)
	node := r.Open(weft.Config{Insecure: true, Logger: log.Logger()})
	var l *weft.Listener
	here.Do(func() { l = listenAt(r, node, "10.0.0.1:0") })
	there.Start(t, testproc.Spec{Role: rig.EchoRole, Args: []string{l.Addr().String()}})
	r.Echoes(r.Accept(l), 1, 8)
	r.OK(node.Close())
	r.Logged(log, 1, "DEBUG", "path=shm", "different hosts")
	r.Logged(log, 0, "WARN")
}
