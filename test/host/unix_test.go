package host

import (
	"crypto/tls"
	"errors"
	"io"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/authtest"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// socketPath returns a path for a socket that any user can reach. That of t.TempDir may be too long.
func socketPath(r *rig.Rig) string {
	r.Helper()
	folder, err := os.MkdirTemp("", "weft")
	r.OK(errors.Join(err, os.Chmod(folder, 0o755)))
	r.Cleanup(func() { _ = os.RemoveAll(folder) })
	return filepath.Join(folder, "s")
}

func listenAt(r *rig.Rig, n *weft.Node, address string) *weft.Listener {
	r.Helper()
	l, err := n.Listen(address)
	r.OK(err)
	return l
}

func TestUnixSocketCarriesEachLocalPath(t *testing.T) {
	rig.OnPaths(t, rig.RealPaths(), func(r *rig.Rig) {
		client, server := r.Open(weft.Config{Stripes: 2}), r.Open(weft.Config{Stripes: 2})
		l := listenAt(r, server, "unix:"+socketPath(r))
		files := rig.OpenFiles()
		names := map[string]bool{}
		var open []*weft.Endpoint
		for range 3 {
			a, b := r.Dial(client, l.Addr().String()), r.Accept(l)
			if p := a.Path(); p.Transport != r.Path || p.Encrypted != r.Encrypted || p.Stripes != 0 {
				r.Fatalf("the path is %v", p)
			}
			r.Talks(a, b)
			names[b.String()], open = true, append(open, a, b)
		}
		if len(names) != 3 {
			r.Fatalf("three callers have the names %v", names)
		}
		for _, ep := range open {
			r.OK(ep.Close())
		}
		r.Eventually("the descriptors close", func() bool { return rig.OpenFiles() <= files })
	})
}

func TestFormsOfAUnixAddress(t *testing.T) {
	r := rig.New(t, "")
	node, path := r.Open(weft.Config{}), socketPath(r)
	t.Chdir(filepath.Dir(path))
	forms := [][]string{
		{"unix:" + path, "unix://" + path, "unix:s"}, {"unix:./7400", "unix:" + filepath.Dir(path) + "/7400"},
	}
	if runtime.GOOS == "linux" {
		forms = append(forms, []string{"unix:@" + path, "unix-abstract:" + path})
	}
	for _, same := range forms {
		for _, form := range same {
			l := listenAt(r, node, form)
			for _, address := range append(same, l.Addr().String()) {
				r.Dial(node, address)
				for _, network := range []string{"tcp", l.Addr().Network()} {
					_, err := node.DialContext(r.Ctx, network, address)
					r.OK(err)
				}
			}
			_, err := node.DialContext(r.Ctx, "unix", strings.TrimPrefix(same[0], "unix:"))
			r.OK(errors.Join(err, l.Close()))
		}
	}
	for address, want := range map[string]string{
		"unix:":                            "names no socket",
		"unix://host/s":                    "has no host",
		"unix:a\x00b":                      "NUL",
		"unix:" + strings.Repeat("a", 200): "the path has 200 bytes",
		"unix:absent/s":                    "no such file",
	} {
		_, err := node.Listen(address)
		r.Is(err, nil, want)
		_, err = node.Dial(r.Ctx, address)
		r.Is(err, nil, want)
	}
}

func TestListenReplacesOnlyAStaleSocketAndRemovesOnlyItsOwn(t *testing.T) {
	r := rig.New(t, "")
	node, path := r.Open(weft.Config{}), socketPath(r)
	address := "unix:" + path
	r.OK(os.WriteFile(path, []byte("precious"), 0o600))
	_, err := node.Listen(address)
	r.Is(err, syscall.EADDRINUSE, "not a socket")
	r.OK(os.Remove(path))

	stale, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	r.OK(err)
	stale.SetUnlinkOnClose(false)
	r.OK(stale.Close())
	var racers sync.WaitGroup
	winners := make(chan *weft.Listener, 4)
	for range cap(winners) {
		racers.Go(func() {
			if l, err := node.Listen(address); err == nil {
				winners <- l
			}
		})
	}
	racers.Wait()
	if len(winners) != 1 {
		t.Fatalf("%d listeners took the place of a stale one", len(winners))
	}
	_, err = node.Listen(address)
	r.Is(err, syscall.EADDRINUSE, "another listener is there")

	r.OK(os.Remove(path))
	successor := listenAt(r, node, address)
	r.OK((<-winners).Close())
	r.Talks(r.Dial(node, address), r.Accept(successor))
	r.OK(node.Close())
	_, err = os.Lstat(path)
	r.Is(err, fs.ErrNotExist)
}

func TestUnixSocketChecksCredentials(t *testing.T) {
	r, ca := rig.New(t, ""), authtest.NewAuthority(t)
	server := r.Open(weft.Config{TLS: ca.Config("localhost")})
	l := listenAt(r, server, "unix:"+socketPath(r))
	address := l.Addr().String()
	_, err := r.Open(weft.Config{}).Dial(r.Ctx, address)
	r.Is(err, weft.ErrCredentials)

	var asked string
	watchful := rig.AdjustTLS(ca.Config("b"), func(c *tls.Config) {
		c.VerifyConnection = func(s tls.ConnectionState) error {
			asked = s.ServerName
			return nil
		}
	})
	a, b := r.Dial(r.Open(weft.Config{TLS: watchful}), address), r.Accept(l)
	r.Talks(a, b)
	if p := a.Path(); asked != "localhost" || runtime.GOOS == "linux" && p.Transport != "shm" {
		t.Fatalf("the certificate had to name %q, and the path is %v", asked, p)
	}
}

// A relay passes bytes on, and no descriptors.
func TestRelayedUnixSocketFallsBackToItsOwnConnection(t *testing.T) {
	for _, networks := range [][2]string{{"unix", "unix"}, {"unix", "tcp"}, {"tcp", "unix"}} {
		r := rig.New(t, "")
		at := func(network string) (plain, prefix string) {
			if network == "tcp" {
				return "127.0.0.1:0", ""
			}
			return socketPath(r), "unix:"
		}
		front, frontPrefix := at(networks[0])
		back, backPrefix := at(networks[1])
		l := listenAt(r, r.Open(weft.Config{}), backPrefix+back)
		relay, err := new(net.ListenConfig).Listen(r.Ctx, networks[0], front)
		r.OK(err)
		relayed := rig.Async(func() error { return relayOne(relay, networks[1], l.Addr().String()[len(backPrefix):]) })
		a, b := r.Dial(r.Open(weft.Config{}), frontPrefix+relay.Addr().String()), r.Accept(l)
		if p := a.Path(); p.Transport != "tcp" || p.Stripes+b.Path().Stripes != 0 {
			t.Fatalf("from %s to %s, the path is %v", networks[0], networks[1], p)
		}
		r.Talks(a, b)
		r.OK(errors.Join(a.Close(), b.Close(), <-relayed))
	}
}

// relayOne joins the first caller of l to an address, until both have hung up.
func relayOne(l net.Listener, network, address string) error {
	defer l.Close()
	near, err := l.Accept()
	if err != nil {
		return err
	}
	defer near.Close()
	far, err := net.Dial(network, address)
	if err != nil {
		return err
	}
	defer far.Close()
	var ways sync.WaitGroup
	ways.Go(func() { _, _ = io.Copy(far, near) })
	ways.Go(func() { _, _ = io.Copy(near, far) })
	ways.Wait()
	return nil
}

func TestRelativeUnixPathFollowsLinksAsTheKernelDoes(t *testing.T) {
	r, dir := rig.New(t, "tcp"), t.TempDir()
	r.OK(os.MkdirAll(dir+"/releases/1", 0o700))
	r.OK(errors.Join(os.Symlink(dir+"/releases/1", dir+"/current"), os.WriteFile(dir+"/s", nil, 0o600)))
	t.Chdir(dir + "/current")
	r.OK(listenAt(r, r.Open(weft.Config{}), "unix:../s").Close())
	_, err := os.Lstat(dir + "/s")
	r.OK(err)
	_, err = os.Lstat(dir + "/releases/s")
	r.Is(err, os.ErrNotExist)
}

func TestClientDoesNotWaitForAMalformedUnixAddress(t *testing.T) {
	r := rig.New(t, "tcp")
	for _, address := range []string{"unix:", "unix://host/s", "unix:" + strings.Repeat("s", 200)} {
		client, err := r.Open(weft.Config{Logger: slog.New(slog.DiscardHandler)}).NewClient(weft.ClientConfig{}, address)
		r.OK(err)
		_, err = client.Endpoint(r.Ctx)
		r.Is(err, syscall.EINVAL)
		r.OK(r.Ctx.Err())
	}
}
