// Package testnet runs a server in a second process over TCP, a Unix socket or Weft, so that benchmarks can
// compare a Weft stream with plain sockets.
package testnet

import (
	"context"
	"fmt"
	"net"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// Dial connects to the server of Start.
type Dial func(context.Context) (net.Conn, error)

// Networks lists the kernel's sockets, and Weft on each path.
func Networks() []string {
	if runtime.GOOS != "linux" {
		return []string{"tcp", "unix", "weft-tcp"}
	}
	return []string{"tcp", "unix", "weft-shm", "weft-tcp"}
}

// Role makes serve a role for testproc.Serve, which Start can run.
func Role(serve func(net.Listener) error) func(args []string) error {
	return func(args []string) error {
		l, err := listen(args[0], args[1])
		if err != nil {
			return err
		}
		fmt.Println(l.Addr())
		return serve(l)
	}
}

func listen(network, address string) (net.Listener, error) {
	path, isWeft := strings.CutPrefix(network, "weft-")
	if !isWeft {
		return new(net.ListenConfig).Listen(context.Background(), network, address)
	}
	node, err := weft.Open(weft.Config{Transports: []string{path}})
	if err != nil {
		return nil, err
	}
	l, err := node.Listen(address)
	if err != nil {
		return nil, err
	}
	return l.Net(), nil
}

// Start runs a Role on a network until the test ends.
func Start(tb testing.TB, role, network string) Dial {
	tb.Helper()
	dial, _ := StartProcess(tb, role, network)
	return dial
}

// StartProcess is Start that also returns the server's process id.
func StartProcess(tb testing.TB, role, network string) (dial Dial, pid int) {
	tb.Helper()
	address := "127.0.0.1:0"
	if network == "unix" {
		address = filepath.Join(tb.TempDir(), "s")
	}
	server := testproc.Start(tb, testproc.Spec{Role: role, Args: []string{network, address}})
	address = server.Line()
	if !strings.HasPrefix(network, "weft-") {
		dial = func(ctx context.Context) (net.Conn, error) { return new(net.Dialer).DialContext(ctx, network, address) }
		return dial, server.Pid()
	}
	node, err := weft.Open(weft.Config{})
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = node.Close() })
	return func(ctx context.Context) (net.Conn, error) { return node.DialContext(ctx, "tcp", address) }, server.Pid()
}
