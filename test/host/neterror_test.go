package host

import (
	"context"
	"errors"
	"net"
	"os"
	"syscall"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

// requireOpError requires that err is or wraps the OpError of this operation, and is a timeout only if it should be.
func requireOpError(r *rig.Rig, err error, op, address string, timeout bool) {
	r.Helper()
	e, found := errors.AsType[*net.OpError](err)
	if !found || e.Op != op || e.Addr.String() != address || e.Timeout() != timeout || os.IsTimeout(err) != timeout {
		r.Fatalf("the error is %q, with the OpError %#v", err, e)
	}
}

func requireBareOpError(r *rig.Rig, err error) {
	r.Helper()
	if _, bare := err.(*net.OpError); !bare { //nolint:errorlint // It is promised bare.
		r.Fatalf("the error is a %T: %v", err, err)
	}
}

func TestDialErrorsAreThoseOfPackageNet(t *testing.T) {
	r := rig.New(t, "")
	silent, err := new(net.ListenConfig).Listen(r.Ctx, "tcp", "127.0.0.1:0")
	r.OK(err)
	defer silent.Close()
	address, guarded := silent.Addr().String(), r.Listen(r.Open(weft.Config{Secret: rig.Secret})).Addr().String()
	node, hasty := r.Open(weft.Config{}), r.Open(weft.Config{HandshakeTimeout: rig.Moment})
	cause := errors.New("the user has given up")
	cancelled, cancel := context.WithCancelCause(r.Ctx)
	cancel(cause)
	late, stop := context.WithTimeoutCause(r.Ctx, 0, cause)
	defer stop()

	fails := func(ctx context.Context, n *weft.Node, address string, timeout bool, targets ...error) {
		t.Helper()
		_, err := n.Dial(ctx, address)
		_, streamErr := n.DialContext(ctx, "tcp", address)
		requireBareOpError(r, streamErr)
		requireOpError(r, err, "dial", address, timeout)
		requireOpError(r, streamErr, "dial", address, timeout)
		for _, target := range targets {
			r.Is(err, target, "weft: dial "+address+": ")
			r.Is(streamErr, target, "dial tcp "+address+": ")
		}
	}
	fails(r.Ctx, hasty, address, true, context.DeadlineExceeded)
	fails(late, node, address, true, context.DeadlineExceeded, cause)
	fails(cancelled, node, address, false, context.Canceled, cause)
	fails(r.Ctx, node, guarded, false, weft.ErrCredentials)
	r.OK(silent.Close())
	fails(r.Ctx, node, address, false, syscall.ECONNREFUSED)
	r.OK(node.Close())
	fails(r.Ctx, node, address, false, net.ErrClosed)
}

func TestListenerErrorsAreThoseOfPackageNet(t *testing.T) {
	r := rig.New(t, "")
	node := r.Open(weft.Config{})
	l := r.Listen(node)
	address := l.Addr().String()
	_, err := node.Listen(address)
	r.Is(err, syscall.EADDRINUSE, "weft: listen on "+address+": bind")
	requireOpError(r, err, "listen", address, false)

	cause := errors.New("nobody came")
	late, stop := context.WithTimeoutCause(r.Ctx, 0, cause)
	defer stop()
	_, err = l.Accept(late)
	r.Is(err, cause)
	r.Is(err, context.DeadlineExceeded)
	requireOpError(r, err, "accept", address, true)

	r.OK(l.Net().Close())
	_, err = l.Net().Accept()
	for op, err := range map[string]error{"accept": err, "close": l.Net().Close()} {
		r.Is(err, net.ErrClosed)
		requireBareOpError(r, err)
		requireOpError(r, err, op, address, false)
	}
}

func TestDialContextKeepsToItsNetwork(t *testing.T) {
	r := rig.New(t, "")
	node := r.Open(weft.Config{})
	address := r.Listen(node).Addr().String()
	_, err := node.DialContext(r.Ctx, "tcp4", address)
	r.OK(err)
	_, err = node.DialContext(r.Ctx, "tcp6", address)
	r.Is(err, nil, "dial tcp6", "no suitable address")
	_, err = node.DialContext(r.Ctx, "udp", address)
	r.Is(err, net.UnknownNetworkError("udp"))
	requireBareOpError(r, err)
}
