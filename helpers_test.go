package weft_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/gputest"
	"github.com/weftcomm/weft/internal/testing/sim"
	"github.com/weftcomm/weft/internal/testing/testproc"
	"github.com/weftcomm/weft/internal/transport/rdma/ofi"
	"github.com/weftcomm/weft/internal/transport/rdma/packet"
)

// roles are what a second process can be asked to do.
var roles = map[string]func(args []string) error{}

func TestMain(m *testing.M) {
	testproc.Serve(roles)
	for _, entry := range os.Environ() {
		if name, _, _ := strings.Cut(entry, "="); strings.HasPrefix(name, "WEFT_") && !strings.HasPrefix(name, "WEFT_TEST_") {
			_ = os.Unsetenv(name)
		}
	}
	if chosenPath != "verbs" {
		_ = os.Setenv("WEFT_DEVICES", "none") // the tests keep off a host's own cards
	}
	_ = os.Setenv("WEFT_LIBIBVERBS", os.Getenv("WEFT_TEST_LIBIBVERBS"))
	remove := gputest.Install()
	goleak.VerifyTestMain(m, goleak.Cleanup(func(status int) {
		remove()
		os.Exit(status)
	}))
}

const (
	eager = 64 << 10 // the largest eager message
	large = 3<<20 + 17
	huge  = 48 << 20 // more than any path buffers

	// moment is how long a test watches for something that must not happen.
	moment = 30 * time.Millisecond
)

var anyTag = weft.Match{Ignore: weft.AllBits}

// chosenPath is WEFT_TEST_PATH, which has the suite run on that path alone.
var chosenPath = os.Getenv("WEFT_TEST_PATH")

// encryptedTCP names a rig whose path is "tcp", and whose nodes have testSecret and Encrypt.
const (
	encryptedTCP = "tcp-encrypted"
	testSecret   = "a secret of the tests, 0f3a9c71"
)

func realPaths() []string {
	if chosenPath != "" {
		return []string{chosenPath}
	}
	if runtime.GOOS != "linux" {
		return []string{"tcp", encryptedTCP}
	}
	return []string{"shm", "tcp", encryptedTCP}
}

// rig is one test on one path.
type rig struct {
	*testing.T
	ctx  context.Context
	path string
	seed uint64

	encrypted bool
}

func newRig(t *testing.T, path string) *rig {
	ctx, cancel := context.WithTimeout(t.Context(), testproc.Patience)
	t.Cleanup(cancel)
	r := &rig{T: t, ctx: ctx}
	r.use(path)
	return r
}

// use sets the path of the nodes that are opened from now on.
func (r *rig) use(path string) {
	r.path, r.encrypted = path, path == encryptedTCP
	if r.encrypted {
		r.path = "tcp"
	}
}

// env is what a second process needs to be a peer of the rig's nodes.
func (r *rig) env() []string {
	if r.encrypted {
		return []string{"WEFT_SECRET=" + testSecret}
	}
	return nil
}

func onPaths(t *testing.T, paths []string, test func(*rig)) {
	t.Helper()
	for _, path := range paths {
		t.Run(path, func(t *testing.T) { test(newRig(t, path)) })
	}
}

// onEveryPath runs one case of the conformance suite.
func onEveryPath(t *testing.T, test func(*rig)) {
	t.Helper()
	paths := realPaths()
	if chosenPath == "" {
		paths = append(paths, "sim-ordered", "sim-reordering")
	}
	onPaths(t, paths, test)
}

func (r *rig) simulated() bool { return strings.HasPrefix(r.path, "sim") }

func (r *rig) open(cfg weft.Config) *weft.Node {
	r.Helper()
	if r.path != "" && !r.simulated() {
		cfg.Transports = []string{r.path}
	}
	if r.encrypted {
		cfg.Secret, cfg.Encrypt = testSecret, true
	}
	n, err := weft.Open(cfg)
	r.ok(err)
	r.Cleanup(func() { _ = n.Close() })
	if os.Getenv("WEFT_TEST_REORDER") != "" {
		n.Replace(ofi.Wrapped(2*time.Second, packet.Shuffled))
	}
	return n
}

func (r *rig) listen(n *weft.Node) *weft.Listener {
	r.Helper()
	l, err := n.Listen("127.0.0.1:0")
	r.ok(err)
	return l
}

func (r *rig) dial(n *weft.Node, address string) *weft.Endpoint {
	r.Helper()
	ep, err := n.Dial(r.ctx, address)
	r.ok(err)
	r.Cleanup(ep.Abort)
	return ep
}

func (r *rig) accept(l *weft.Listener) *weft.Endpoint {
	r.Helper()
	ep, err := l.Accept(r.ctx)
	r.ok(err)
	r.Cleanup(ep.Abort)
	return ep
}

func (r *rig) join(x, y *weft.Node) (a, b *weft.Endpoint) {
	r.Helper()
	if r.simulated() {
		r.seed++
		cfg := sim.Config{Seed: r.seed, MaxDelay: 4}
		if r.path == "sim-reordering" {
			cfg.MaxReorder = 40
		}
		a, b, _, err := weft.JoinSimulated(x, y, cfg)
		r.ok(err)
		r.Cleanup(a.Abort)
		r.Cleanup(b.Abort)
		return a, b
	}
	l := r.listen(y)
	defer l.Close()
	return r.dial(x, l.Addr().String()), r.accept(l)
}

// pair returns connected endpoints of two nodes.
func (r *rig) pair() (a, b *weft.Endpoint) { return r.pairWith(weft.Config{}) }

func (r *rig) pairWith(cfg weft.Config) (a, b *weft.Endpoint) {
	r.Helper()
	return r.join(r.open(cfg), r.open(cfg))
}

func (r *rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// is requires an error that matches target and mentions each of words.
func (r *rig) is(err, target error, words ...string) {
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

// soon returns a context that ends a moment after its first use. Making the call's other
// arguments can take longer than that, and the call would then never begin.
func (r *rig) soon() context.Context {
	return lazyContext(sync.OnceValue(func() context.Context {
		ctx, cancel := context.WithTimeout(r.ctx, moment)
		r.Cleanup(cancel)
		return ctx
	}))
}

type lazyContext func() context.Context

func (c lazyContext) Deadline() (time.Time, bool) { return c().Deadline() }
func (c lazyContext) Done() <-chan struct{}       { return c().Done() }
func (c lazyContext) Err() error                  { return c().Err() }
func (c lazyContext) Value(key any) any           { return c().Value(key) }

// payload returns bytes that differ for each id and at each place.
func payload(id, size int) []byte {
	p := make([]byte, size+8)
	for i := 0; i < size; i += 8 {
		binary.LittleEndian.PutUint64(p[i:], (uint64(id)+1)*0x9e3779b97f4a7c15+uint64(i)*0xbf58476d1ce4e5b9>>3)
	}
	return p[:size:size]
}

func (r *rig) send(ep *weft.Endpoint, tag weft.Tag, id, size int) {
	r.Helper()
	r.ok(ep.Send(r.ctx, tag, weft.Bytes(payload(id, size))))
}

func (r *rig) startSend(ep *weft.Endpoint, tag weft.Tag, id, size int) *weft.Request {
	r.Helper()
	req := new(weft.Request)
	r.ok(ep.StartSend(req, tag, weft.Bytes(payload(id, size))))
	return req
}

// receive is a receive that has been started.
type receive struct {
	weft.Request
	buf []byte
}

type receiver interface {
	StartRecv(*weft.Request, weft.Match, weft.Buffer) error
}

func (r *rig) startRecv(from receiver, m weft.Match, size int) *receive {
	r.Helper()
	rx := &receive{buf: make([]byte, size)}
	r.ok(from.StartRecv(&rx.Request, m, weft.Bytes(rx.buf)))
	return rx
}

// got requires that a receive gets exactly this message.
func (r *rig) got(rx *receive, id, size int) weft.Status {
	r.Helper()
	st, err := rx.Wait(r.ctx)
	r.ok(err)
	r.holds(st, rx.buf, id, size)
	return st
}

func (r *rig) recv(ep *weft.Endpoint, tag weft.Tag, id, size int) {
	r.Helper()
	buf := make([]byte, size)
	st, err := ep.Recv(r.ctx, tag, weft.Bytes(buf))
	r.ok(err)
	r.holds(st, buf, id, size)
	if st.Tag != tag || st.Peer != ep {
		r.Fatalf("status %+v, want tag %d and peer %v", st, tag, ep)
	}
}

func (r *rig) holds(st weft.Status, buf []byte, id, size int) {
	r.Helper()
	if st.Len != size || !bytes.Equal(buf[:size], payload(id, size)) {
		r.Fatalf("got a message of %d bytes that is not message %d of %d bytes", st.Len, id, size)
	}
}

func (r *rig) wait(requests ...*weft.Request) {
	r.Helper()
	r.ok(weft.WaitAll(r.ctx, requests...))
}

func (r *rig) fails(req *weft.Request, target error, words ...string) {
	r.Helper()
	_, err := req.Wait(r.ctx)
	r.is(err, target, words...)
}

func (r *rig) stillPending(req *weft.Request) {
	r.Helper()
	if _, err := req.Wait(r.soon()); req.Done() {
		r.Fatalf("the request completed early, with %v", err)
	}
}

// eventually waits for a condition without calling into Weft.
func (r *rig) eventually(what string, condition func() bool) {
	r.Helper()
	for !condition() {
		if r.ctx.Err() != nil {
			r.Fatal("never happened: " + what)
		}
		time.Sleep(2 * time.Millisecond)
	}
}

// openFiles counts this process's descriptors.
func openFiles() int {
	names, _ := filepath.Glob("/dev/fd/*") // the pattern is good
	return len(names)
}

// slow marks a test that mostly sleeps.
func slow(t *testing.T) {
	t.Helper()
	if testing.Short() {
		t.Skip("it waits for timeouts")
	}
	t.Parallel()
}

// async runs f on another goroutine.
func async(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}
