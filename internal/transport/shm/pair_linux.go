package shm

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/connect/unixsock"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
)

// This file sets a link up when the handshake runs on a Unix socket. The two sides may then share no network
// namespace, and so no abstract socket. The listener makes a pair of sockets instead, and passes one with its token.

var errNoSocket = errors.New("the listener's descriptor did not arrive: " +
	"a relay lies between the two processes, or they may not pass descriptors")

// acceptOnPair is accept for a handshake on conn.
func (p *port) acceptOnPair(conn *unixsock.Conn, tokens transport.TokenExchange) (transport.Link, error) {
	pid, err := samePeerUser(conn)
	if err != nil {
		return nil, err
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("opening a pair of Unix sockets", err)
	}
	token := p.newToken()
	err = conn.Pass(pair[1], func() error { return tokens.SendToken(token) })
	sys.Close(pair[1])
	var proposal, segment []byte
	if err == nil {
		proposal, err = tokens.ReceiveToken()
	}
	if err == nil {
		segment, err = receiveSegmentInTurn(pair[0], secretOf(token))
	}
	if err != nil {
		sys.Close(pair[0])
		return nil, err
	}
	link := newLink(p, segment, pair[0], false)
	link.peerPid = pid
	return p.finishAccept(link, tokens, token, proposal)
}

func receiveSegmentInTurn(socket int, secret id) ([]byte, error) {
	segmentFileMu.Lock()
	defer segmentFileMu.Unlock()
	return receiveSegment(socket, secret[:])
}

// dialOnPair is dial for a handshake on conn.
func (p *port) dialOnPair(conn *unixsock.Conn, tokens transport.TokenExchange) (transport.Link, error) {
	// A listener of another user must not get to aim this side at a socket of its choice.
	if _, err := samePeerUser(conn); err != nil {
		return nil, err
	}
	var token []byte
	var err error
	socket := conn.Collect(func() { token, err = receiveToken(tokens) })
	switch {
	case err != nil && socket >= 0:
		sys.Close(socket)
		return nil, err
	case err != nil:
		return nil, err
	case socket < 0:
		return nil, errNoSocket
	}
	return p.finishDial(tokens, token, func() (int, error) { return socket, nil })
}

// samePeerUser is sameUser for a handshake's connection. It returns the peer's pid, or 0 if that is not known.
func samePeerUser(conn *unixsock.Conn) (pid int32, err error) {
	uid, peer, err := conn.Peer()
	if err != nil {
		return 0, err
	}
	return int32(peer), checkUser(uid)
}
