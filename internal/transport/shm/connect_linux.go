package shm

import (
	"crypto/rand"
	"crypto/subtle"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/connect/unixsock"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/transport"
)

// The listener's token is the name of an abstract socket, which leaves no
// file, a secret, and the id of its port. Anyone on the host can see the name; the secret shows
// that the caller is the peer of this handshake. It is also the id of the doorbell in the link's segment.
//
// The dialler's token is empty, or proposes a doorbell that the two nodes have already: its id, and two
// bytes for the link's bit. The listener answers a proposal with one byte if it agrees, and else with none.
const (
	nameSize     = 16
	secretSize   = len(id{})
	tokenSize    = nameSize + secretSize + len(id{})
	proposalSize = len(id{}) + 2

	// backlog is how many connections may wait on the socket.
	backlog = 64
)

// segmentFileMu is held while a handshake has a segment's file open, which involves no wait for the peer.
// Otherwise a burst of handshakes would hold one file each, and use up the process's reserve of descriptors.
var segmentFileMu sync.Mutex

// Provider returns the transport, for one node.
func Provider() transport.Provider {
	return transport.Provider{
		Name:     "shm",
		Private:  true, // Its data stays with one user on one host.
		OverUnix: true,
		Probe:    func() error { return headroom.Probe(probe) },
		Connect:  newPort().connect,
	}
}

func probe() error {
	file, segment, err := headroom.CreateShared(segmentSize, false)
	if err != nil {
		return err
	}
	sys.Close(file)
	headroom.Unmap(segment)
	socket, err := newSocket()
	if err != nil {
		return err
	}
	sys.Close(socket)
	return nil
}

func (p *port) connect(s transport.Setup) (transport.Link, error) {
	// Each side opens a socket, and for a moment the segment's file.
	if err := headroom.Descriptors(2); err != nil {
		return nil, err
	}
	conn, overUnix := s.Conn.(*unixsock.Conn)
	switch {
	case overUnix && s.Dialled:
		return p.dialOnPair(conn, s.Tokens)
	case overUnix:
		return p.acceptOnPair(conn, s.Tokens)
	case s.Dialled:
		return p.dial(s.Tokens)
	}
	return p.accept(s.Tokens)
}

// dial is the dialler's half of connect. It creates the segment.
func (p *port) dial(tokens transport.TokenExchange) (transport.Link, error) {
	token, err := receiveToken(tokens)
	if err != nil {
		return nil, err
	}
	return p.finishDial(tokens, token, func() (int, error) { return reach(token) })
}

// receiveToken returns the listener's token.
func receiveToken(tokens transport.TokenExchange) ([]byte, error) {
	token, err := tokens.ReceiveToken()
	if err == nil && len(token) != tokenSize {
		return nil, fmt.Errorf("the peer's token has %d bytes, not %d", len(token), tokenSize)
	}
	return token, err
}

// finishDial follows the listener's token. It takes over the socket that open returns, which leads to the listener.
func (p *port) finishDial(
	tokens transport.TokenExchange, token []byte, open func() (int, error),
) (transport.Link, error) {
	link, err := p.passSegment(token, open)
	if err != nil {
		return nil, err
	}
	err = p.proposeDoorbell(link, tokens, secretOf(token), id(token[nameSize+secretSize:]))
	if err != nil {
		link.Close()
		return nil, err
	}
	return link, nil
}

func secretOf(token []byte) id { return id(token[nameSize:]) }

// proposeDoorbell sends the dialler's token, and gives l the doorbell on which the two sides agree.
func (p *port) proposeDoorbell(l *link, tokens transport.TokenExchange, secret, listener id) error {
	if !p.reserve(l, listener) {
		p.host(l, secret, p.dialled, listener)
		return tokens.SendToken(nil)
	}
	name := l.doorbell.id
	if err := tokens.SendToken(binary.LittleEndian.AppendUint16(name[:], uint16(l.bit))); err != nil {
		return err
	}
	agreed, err := tokens.ReceiveToken()
	if err == nil && len(agreed) == 0 {
		p.leave(l)
		p.host(l, secret, p.dialled, listener)
	}
	return err
}

// answerProposal is the listener's half of proposeDoorbell.
func (p *port) answerProposal(l *link, tokens transport.TokenExchange, secret id, proposal []byte) error {
	if len(proposal) == proposalSize && p.admit(l, id(proposal), int(binary.LittleEndian.Uint16(proposal[len(id{}):]))) {
		return tokens.SendToken([]byte{1})
	}
	p.host(l, secret, p.accepted, secret)
	if len(proposal) == 0 {
		return nil
	}
	return tokens.SendToken(nil)
}

// reach connects to the abstract socket that the listener's token names.
func reach(token []byte) (_ int, err error) {
	// Other handshakes may have taken the descriptors that were free when this one began.
	err = headroom.Descriptors(2)
	if err != nil {
		return -1, err
	}
	socket, err := newSocket()
	if err != nil {
		return -1, err
	}
	defer closeOnError(socket, &err)
	switch err := unix.Connect(socket, address(token)); {
	case errors.Is(err, unix.ECONNREFUSED):
		return -1, errors.New("the two processes are on different hosts or in different network namespaces")
	case errors.Is(err, unix.EAGAIN):
		return -1, fmt.Errorf("%w: the peer's Unix socket has %d callers waiting", headroom.ErrLimit, backlog)
	case err != nil:
		return -1, os.NewSyscallError("connecting to a Unix socket", err)
	}
	return socket, nil
}

// passSegment makes the segment and passes it to the listener, on the socket that open returns.
func (p *port) passSegment(token []byte, open func() (int, error)) (_ *link, err error) {
	segmentFileMu.Lock()
	defer segmentFileMu.Unlock()
	socket, err := open()
	if err != nil {
		return nil, err
	}
	defer closeOnError(socket, &err)
	if err := sameUser(socket); err != nil {
		return nil, err
	}
	file, segment, err := headroom.CreateShared(segmentSize, false)
	if err != nil {
		return nil, err
	}
	defer sys.Close(file)
	err = sys.SendFile(socket, token[nameSize:][:secretSize], file)
	if err != nil {
		headroom.Unmap(segment)
		return nil, err
	}
	return newLink(p, segment, socket, true), nil
}

// accept is the listener's half of connect. It waits only on the handshake: once the peer's token has come,
// its descriptor is already queued on the Unix socket, so no other process that connects there can delay
// this.
func (p *port) accept(tokens transport.TokenExchange) (transport.Link, error) {
	token := p.newToken()
	listener, err := newSocket()
	if err != nil {
		return nil, err
	}
	defer sys.Close(listener)
	if err := unix.Bind(listener, address(token)); err != nil {
		return nil, os.NewSyscallError("binding a Unix socket", err)
	}
	if err := unix.Listen(listener, backlog); err != nil {
		return nil, os.NewSyscallError("listening on a Unix socket", err)
	}
	if err := tokens.SendToken(token); err != nil {
		return nil, err
	}
	proposal, err := tokens.ReceiveToken()
	if err != nil {
		return nil, err
	}
	link, err := p.acceptSegment(listener, secretOf(token))
	if err != nil {
		return nil, err
	}
	return p.finishAccept(link, tokens, token, proposal)
}

// newToken returns a listener's token.
func (p *port) newToken() []byte {
	token := make([]byte, nameSize+secretSize)
	_, _ = rand.Read(token) // It never fails.
	return append(token, p.id[:]...)
}

// finishAccept gives the listener's new link its doorbell, or closes it.
func (p *port) finishAccept(l *link, tokens transport.TokenExchange, token, proposal []byte) (transport.Link, error) {
	if err := p.answerProposal(l, tokens, secretOf(token), proposal); err != nil {
		l.Close()
		return nil, err
	}
	return l, nil
}

// acceptSegment takes the peer's connection and segment from the listener's socket.
func (p *port) acceptSegment(listener int, secret id) (*link, error) {
	// Another process can queue a descriptor whose last close blocks, so its socket is closed without the lock.
	var rejected []int
	defer func() {
		for _, socket := range rejected {
			sys.Close(socket)
		}
	}()
	segmentFileMu.Lock()
	defer segmentFileMu.Unlock()
	reason := errors.New("the peer never reached this side's Unix socket")
	for range backlog + 1 {
		socket, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
		if errors.Is(err, unix.EAGAIN) {
			break
		}
		if err != nil {
			return nil, os.NewSyscallError("accepting on a Unix socket", err)
		}
		var segment []byte
		segment, reason = receiveSegment(socket, secret[:])
		if reason == nil {
			return newLink(p, segment, socket, false), nil
		}
		rejected = append(rejected, socket)
		if headroom.IsShortage(reason) {
			break
		}
	}
	return nil, reason
}

func receiveSegment(socket int, secret []byte) ([]byte, error) {
	if err := sameUser(socket); err != nil {
		return nil, err
	}
	got := make([]byte, secretSize)
	n, file, err := sys.RecvFile(socket, got)
	if err != nil {
		return nil, os.NewSyscallError("receiving a descriptor", err)
	}
	if file >= 0 {
		defer sys.Close(file)
	}
	switch {
	case subtle.ConstantTimeCompare(got[:n], secret) != 1:
		return nil, errors.New("the caller on the Unix socket is not the peer")
	case file < 0:
		return nil, fmt.Errorf("the segment's descriptor did not arrive: %w", unix.EMFILE)
	}
	return headroom.MapShared(headroom.Required, file, segmentSize, true)
}

func sameUser(socket int) error {
	peer, err := unix.GetsockoptUcred(socket, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return os.NewSyscallError("reading the peer's credentials", err)
	}
	return checkUser(int(peer.Uid))
}

func checkUser(uid int) error {
	if me := os.Geteuid(); uid != me {
		return fmt.Errorf("the two processes run as different users (%d and %d)", me, uid)
	}
	return nil
}

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	return fd, os.NewSyscallError("opening a Unix socket", err)
}

// address has a fixed prefix, so that a peer cannot aim this side at some
// other program's socket.
func address(token []byte) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: "@weft-" + hex.EncodeToString(token[:nameSize])}
}

func closeOnError(fd int, err *error) {
	if *err != nil {
		sys.Close(fd)
	}
}
