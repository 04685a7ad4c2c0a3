package wefttest_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
	"github.com/weftcomm/weft/wefttest"
)

func TestMain(m *testing.M) { rig.Main(m) }

const delay = 7 * time.Millisecond

// fixture is a client and a server, whose endpoints are a and b. The server's handler 1 echoes.
type fixture struct {
	*rig.Rig
	*wefttest.Network
	client, server *weft.Node
	a, b           *weft.Endpoint
}

func newFixture(t *testing.T) *fixture {
	// The context has no deadline, so that a bubble reports a hang as a deadlock.
	f := &fixture{Rig: &rig.Rig{T: t, Ctx: t.Context()}, Network: wefttest.NewNetwork(t)}
	f.client, f.server = f.open(), f.open()
	f.OK(f.server.Handle(1, echo))
	f.a, f.b = f.Connect(f.client, f.server)
	return f
}

// inBubble runs a test in a bubble, beside the others.
func inBubble(t *testing.T, test func(*fixture)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { test(newFixture(t)) })
}

func echo(ctx context.Context, m weft.Message) {
	_ = m.Reply(ctx, weft.Bytes(m.Payload())) // The caller sees a failure too.
}

func (f *fixture) open() *weft.Node { return f.Network.Open(weft.Config{}) }

func (f *fixture) listen(n *weft.Node, address string) *weft.Listener {
	f.Helper()
	l, err := n.Listen(address)
	f.OK(err)
	return l
}

func (f *fixture) within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(f.Ctx, d)
	f.Cleanup(cancel)
	return ctx
}

// takes requires that an action takes exactly that long.
func (f *fixture) takes(want time.Duration, what string, action func()) {
	f.Helper()
	began := time.Now()
	action()
	if got := time.Since(began); got != want {
		f.Fatalf("%s took %v, want %v", what, got, want)
	}
}

func (f *fixture) call(ctx context.Context, ep *weft.Endpoint, size int) error {
	_, err := ep.Call(ctx, 1, nil, weft.Bytes(make([]byte, size)), weft.Bytes(make([]byte, size)))
	return err
}

func (f *fixture) lost(ep *weft.Endpoint, words ...string) {
	f.Helper()
	f.Fails(&f.StartRecv(ep, rig.AnyTag, 8).Request, weft.ErrPeerLost, words...)
}
