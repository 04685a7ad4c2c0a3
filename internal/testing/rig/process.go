package rig

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/testproc"
)

// PeerRole declares a child that dials the address in its first argument, and
// then plays its part.
func PeerRole(name string, play func(context.Context, *weft.Endpoint) error) string {
	return Role(name, func(args []string) error {
		return DialAndPlay(args[0], func(ctx context.Context, _ *weft.Node, ep *weft.Endpoint) error { return play(ctx, ep) })
	})
}

// DialAndPlay opens a node in a child, dials the address, and calls play.
func DialAndPlay(address string, play func(context.Context, *weft.Node, *weft.Endpoint) error) error {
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

// Echo sends each message back with its tag, cut to Huge bytes.
func Echo(ctx context.Context, ep *weft.Endpoint) error {
	buf := make([]byte, Huge)
	for {
		st, err := ep.RecvMatch(ctx, AnyTag, weft.Bytes(buf))
		switch {
		case errors.Is(err, io.EOF):
			return ep.Close()
		case errors.Is(err, weft.ErrPeerLost):
			return nil // Tests end by aborting the endpoint.
		case errors.Is(err, weft.ErrInterrupted):
			continue
		case err != nil && !errors.Is(err, weft.ErrTruncated):
			return err
		}
		if err := ep.Send(ctx, st.Tag, weft.Bytes(buf[:min(st.Len, Huge)])); err != nil {
			return err
		}
	}
}

// EchoRole runs Echo.
var EchoRole = PeerRole("echo", Echo)

// SpawnOn starts a child that dials the node, and returns the node's endpoint to it.
func (r *Rig) SpawnOn(node *weft.Node, s testproc.Spec) (*weft.Endpoint, *testproc.Child) {
	r.Helper()
	l := r.Listen(node)
	defer l.Close()
	s.Args = append([]string{l.Addr().String()}, s.Args...)
	s.Env = append(r.Env(), s.Env...)
	child := testproc.Start(r, s)
	ep := r.Accept(l)
	if r.Path != "" && ep.Path().Transport != r.Path || ep.Path().Encrypted != r.Encrypted {
		r.Fatalf("the path is %v", ep.Path())
	}
	return ep, child
}

// Spawn is SpawnOn for a new node.
func (r *Rig) Spawn(role string, env ...string) (*weft.Endpoint, *testproc.Child) {
	r.Helper()
	return r.SpawnOn(r.Open(weft.Config{}), testproc.Spec{Role: role, Env: env})
}

// Echoes requires that a message to a child that runs Echo comes back.
func (r *Rig) Echoes(ep *weft.Endpoint, id, size int) {
	r.Helper()
	r.Send(ep, 3, id, size)
	r.Recv(ep, 3, id, size)
}

// roles are what a second process can be asked to do.
var roles = map[string]func(args []string) error{}

// Role declares what a child process does when it is started with that name, and returns the name. Call it to
// initialize a package's variable, so that it has run before Main.
func Role(name string, run func(args []string) error) string {
	roles[name] = run
	return name
}

// Play runs another role within a child.
func Play(role string, args []string) error { return roles[role](args) }

// ListenAndAnnounce has a child open a node with default settings, listen on loopback, and print the address.
func ListenAndAnnounce() (*weft.Node, *weft.Listener, error) {
	node, err := weft.Open(weft.Config{})
	if err != nil {
		return nil, nil, err
	}
	l, err := node.Listen("127.0.0.1:0")
	if err == nil {
		fmt.Println(l.Addr())
	}
	return node, l, err
}

// FewFilesRole is a listener that may have 128 descriptors. On its first cue it dials itself until that fails, and
// prints whether it met the limit and whether it can still open 32 files. On its second cue it exits.
var FewFilesRole = Role("few files", func([]string) error {
	err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: 128})
	if err != nil {
		return err
	}
	node, l, err := ListenAndAnnounce()
	if err != nil {
		return err
	}
	testproc.AwaitCue()
	for dials := 0; dials < 64 && err == nil; dials++ { // The peers' path may have left room for a cheaper one.
		_, err = node.Dial(context.Background(), l.Addr().String())
	}
	fmt.Println(errors.Is(err, weft.ErrLimit), spareFiles() >= 32)
	testproc.AwaitCue()
	return nil
})

// spareFiles counts how many more files the process can open, up to 100.
func spareFiles() int {
	var files []io.Closer
	for len(files) < 100 {
		file, err := os.Open(os.DevNull)
		if err != nil {
			break
		}
		files = append(files, file)
	}
	for _, file := range files {
		_ = file.Close()
	}
	return len(files)
}
