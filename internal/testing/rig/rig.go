package rig

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/wefttest"
)

// The sizes of messages.
const (
	Eager = 64 << 10   // It is the largest that is sent eagerly.
	Large = 3<<20 + 17 // It goes by rendezvous, in several pieces.
	Huge  = 48 << 20   // It is more than any path buffers.
)

// Moment is how long a test watches for something that must not happen.
const Moment = 30 * time.Millisecond

// ChosenPath is WEFT_TEST_PATH, which has the suite run on that path alone.
var ChosenPath = os.Getenv("WEFT_TEST_PATH")

// EncryptedTCP names a rig whose path is "tcp", and whose nodes have Secret and Encrypt.
const (
	EncryptedTCP = "tcp-encrypted"
	Secret       = "a secret of the tests, 0f3a9c71"
)

// RealPaths returns the paths on which a test runs if it needs a real transport, as one with a second process
// does.
func RealPaths() []string {
	if ChosenPath != "" {
		return []string{ChosenPath}
	}
	if runtime.GOOS != "linux" {
		return []string{"tcp", EncryptedTCP}
	}
	return []string{"shm", "tcp", EncryptedTCP}
}

// Rig is one test on one path.
type Rig struct {
	*testing.T
	Ctx  context.Context
	Path string
	seed uint64

	network *wefttest.Network // It has the nodes of the path "memory".

	Encrypted bool
}

// New returns a rig whose nodes use that path. With an empty path they choose one themselves.
func New(t *testing.T, path string) *Rig {
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	t.Cleanup(cancel)
	r := &Rig{T: t, Ctx: ctx, network: wefttest.NewNetwork(t)}
	r.Use(path)
	return r
}

// Use sets the path of the nodes that are opened from now on.
func (r *Rig) Use(path string) {
	r.Path, r.Encrypted = path, path == EncryptedTCP
	if r.Encrypted {
		r.Path = "tcp"
	}
}

// Env is what a second process needs to be a peer of the rig's nodes.
func (r *Rig) Env() []string {
	if r.Encrypted {
		return []string{"WEFT_SECRET=" + Secret}
	}
	return nil
}

// OnPaths runs a test on each of the paths, as a subtest.
func OnPaths(t *testing.T, paths []string, test func(*Rig)) {
	t.Helper()
	for _, path := range paths {
		t.Run(path, func(t *testing.T) { test(New(t, path)) })
	}
}

// OnRealPathsAtOnce runs a test that mostly sleeps on all the real paths in parallel.
func OnRealPathsAtOnce(t *testing.T, test func(*Rig)) {
	t.Helper()
	for _, path := range RealPaths() {
		t.Run(path, func(t *testing.T) {
			t.Parallel()
			test(New(t, path))
		})
	}
}

// OnEveryPath runs a test on the real paths, on the simulator, which delays frames and can reorder them, and on
// the network of package wefttest.
func OnEveryPath(t *testing.T, test func(*Rig)) {
	t.Helper()
	paths := RealPaths()
	if ChosenPath == "" {
		paths = append(paths, "sim", "memory")
	}
	OnPaths(t, paths, test)
}

func (r *Rig) simulated() bool { return r.Path == "sim" }

// Open opens a node that uses the rig's path.
func (r *Rig) Open(cfg weft.Config) *weft.Node {
	r.Helper()
	if r.Path == "memory" {
		return r.network.Open(cfg)
	}
	if r.simulated() {
		cfg.Transports = []string{"sim"}
	} else if r.Path != "" {
		cfg.Transports = []string{r.Path}
	}
	if r.Encrypted {
		cfg.Secret, cfg.Encrypt = Secret, true
	}
	n, err := weft.Open(cfg)
	r.OK(err)
	r.Cleanup(func() { _ = n.Close() })
	return n
}

// Listen listens on a free port of loopback.
func (r *Rig) Listen(n *weft.Node) *weft.Listener {
	r.Helper()
	l, err := n.Listen("127.0.0.1:0")
	r.OK(err)
	return l
}

// Dial dials an address. The endpoint is aborted when the test ends.
func (r *Rig) Dial(n *weft.Node, address string) *weft.Endpoint {
	r.Helper()
	ep, err := n.Dial(r.Ctx, address)
	r.OK(err)
	r.Cleanup(ep.Abort)
	return ep
}

// Accept accepts an endpoint, which is aborted when the test ends.
func (r *Rig) Accept(l *weft.Listener) *weft.Endpoint {
	r.Helper()
	ep, err := l.Accept(r.Ctx)
	r.OK(err)
	r.Cleanup(ep.Abort)
	return ep
}

// Join connects two nodes: a is x's endpoint, which dials, and b is y's.
func (r *Rig) Join(x, y *weft.Node) (a, b *weft.Endpoint) {
	r.Helper()
	if r.simulated() {
		r.seed++
		a, b, _ = r.JoinSimulated(x, y, sim.Config{Seed: r.seed, MaxDelay: 4})
		return a, b
	}
	l := r.Listen(y)
	defer l.Close()
	return r.Dial(x, l.Addr().String()), r.Accept(l)
}

// Pair returns connected endpoints of two nodes.
func (r *Rig) Pair() (a, b *weft.Endpoint) { return r.PairWith(weft.Config{}) }

// PairWith is Pair for nodes with this configuration.
func (r *Rig) PairWith(cfg weft.Config) (a, b *weft.Endpoint) {
	r.Helper()
	return r.Join(r.Open(cfg), r.Open(cfg))
}

// OK requires that there is no error.
func (r *Rig) OK(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// Is requires an error that matches target and mentions each of words.
func (r *Rig) Is(err, target error, words ...string) {
	r.Helper()
	if err == nil || target != nil && !errors.Is(err, target) {
		r.Fatalf("got error %v, want %v", err, target)
	}
	for _, w := range words {
		if !strings.Contains(err.Error(), w) {
			r.Fatalf("error %q does not mention %q", err, w)
		}
	}
}

// Soon returns a context that ends a moment after its first use. Making the call's other
// arguments can take longer than that, and the call would then never begin.
func (r *Rig) Soon() context.Context {
	return lazyContext(sync.OnceValue(func() context.Context {
		ctx, cancel := context.WithTimeout(r.Ctx, Moment)
		r.Cleanup(cancel)
		return ctx
	}))
}

type lazyContext func() context.Context

func (c lazyContext) Deadline() (time.Time, bool) { return c().Deadline() }
func (c lazyContext) Done() <-chan struct{}       { return c().Done() }
func (c lazyContext) Err() error                  { return c().Err() }
func (c lazyContext) Value(key any) any           { return c().Value(key) }

// Eventually waits for a condition without calling into Weft.
func (r *Rig) Eventually(what string, condition func() bool) {
	r.Helper()
	for !condition() {
		if r.Ctx.Err() != nil {
			r.Fatal("never happened: " + what)
		}
		time.Sleep(2 * time.Millisecond)
	}
}

// OpenFiles counts this process's descriptors.
func OpenFiles() int {
	names, _ := filepath.Glob("/dev/fd/*") // the pattern is good
	return len(names)
}

// Slow marks a test that mostly sleeps. A short run skips it, and any other runs it beside the others of its kind.
func Slow(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("it waits for timeouts")
	}
	t.Parallel()
}

// Async runs f on another goroutine.
func Async(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

// Nodes is PairWith that also returns the nodes.
func (r *Rig) Nodes(cfg weft.Config) (x, y *weft.Node, a, b *weft.Endpoint) {
	r.Helper()
	x, y = r.Open(cfg), r.Open(cfg)
	a, b = r.Join(x, y)
	return x, y, a, b
}

// RawDial opens a TCP connection to a listener, and does no handshake.
func (r *Rig) RawDial(l *weft.Listener) net.Conn {
	r.Helper()
	conn, err := new(net.Dialer).DialContext(r.Ctx, "tcp", l.Addr().String())
	r.OK(err)
	r.Cleanup(func() { _ = conn.Close() })
	return conn
}

// AdjustTLS returns cfg after a change.
func AdjustTLS(cfg *tls.Config, change func(*tls.Config)) *tls.Config {
	change(cfg)
	return cfg
}
