// Package tcp carries frames over the handshake's own connection, which may also be a Unix socket. It makes
// non-blocking system calls on the caller's goroutine.
//
// writer.go coalesces and sends frames, and reader.go parses them. On an encrypted link both go through
// records.go, and on another they can use a pipe, by splice.go. keepalive.go, liveness_linux.go and
// stall_linux.go find a dead host or a path that drops packets.
package tcp

import (
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/transport"
	"github.com/weftcomm/weft/internal/wire"
)

const (
	// dataChunk bounds how long one system call holds the node, and how much
	// of a large message a small one waits behind.
	dataChunk = 1 << 20

	// filler is the kind of a frame that the link itself adds and drops. It takes
	// no sequence number.
	filler wire.Kind = 0

	// bufferSize is enough for the largest eager frame beside a full batch.
	bufferSize = 128 << 10
)

// Buffers go back here when a link sleeps, so an idle link holds none.
var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

type pieceList [transport.MaxPieces][]byte

var lists = sync.Pool{New: func() any { return new(pieceList) }}

func getBuffer() []byte { return buffers.Get().(*[bufferSize]byte)[:0] }

func putBuffer(p []byte) {
	if p != nil {
		buffers.Put((*[bufferSize]byte)(p[:bufferSize]))
	}
}

// Provider returns the transport.
func Provider() transport.Provider {
	return transport.Provider{
		Name: "tcp", Private: true, Striped: true, OverUnix: true,
		Probe: func() error { return nil }, Connect: connect,
	}
}

func connect(s transport.Setup) (transport.Link, error) {
	fd, err := sys.Dup(s.Conn)
	if err != nil {
		return nil, err
	}
	l, err := open(s, fd)
	if err != nil {
		sys.Close(fd)
		return nil, err
	}
	return l, nil
}

// Borrow returns a link on s.Conn itself, so that the caller can wait for the socket through Go's netpoller.
// The caller closes s.Conn after the link.
func Borrow(s transport.Setup) (transport.Link, error) {
	raw, err := s.Conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	var fd int
	if err := raw.Control(func(own uintptr) { fd = int(own) }); err != nil {
		return nil, err
	}
	l, err := open(s, fd)
	if err != nil {
		return nil, err
	}
	l.borrowed = true
	return l, nil
}

// open makes a link on fd, which is a descriptor of s.Conn's socket.
func open(s transport.Setup, fd int) (*link, error) {
	p := newTimeouts(s.PeerTimeout, s.RemotePeerTimeout)
	conn, overTCP := s.Conn.(*net.TCPConn)
	if overTCP {
		if err := keepAlive(conn, p); err != nil {
			return nil, err
		}
	}
	if WithinHost(s.Conn.LocalAddr(), s.Conn.RemoteAddr()) {
		disablePacing(fd)
	}
	l := newLink(fd, p)
	l.overUnix = !overTCP
	if s.Encrypt != nil {
		l.encrypt(s.Encrypt)
	}
	return l, nil
}

// Prepare sets up a socket that is about to dial a resolved address, or listen on it.
//
// On loopback it disables pacing now. A link within a host does that in any case, but once BBR has had a
// connection, Linux goes on pacing it, and a message of two packets then costs a timer's interrupt.
func Prepare(socket syscall.RawConn, address string) error {
	at, _ := netip.ParseAddrPort(address) // An empty host does not parse, and so does not count as loopback.
	if !at.Addr().Unmap().IsLoopback() {
		return nil
	}
	return socket.Control(func(fd uintptr) { disablePacing(int(fd)) })
}

// WithinHost reports whether packets between two addresses never reach a network.
func WithinHost(from, to net.Addr) bool {
	local, _ := from.(*net.TCPAddr)
	remote, _ := to.(*net.TCPAddr)
	return local != nil && remote != nil && (remote.IP.IsLoopback() || remote.IP.Equal(local.IP))
}

// link is a transport.Link on a duplicate of the handshake's socket.
type link struct {
	fd       int
	out      writer
	in       reader
	liveness liveness
	borrowed bool // The descriptor is not the link's to close.
	overUnix bool // What the socket has taken is already in the peer's queue.
	armed    bool // Arm has been called since the last Poll.

	records *recordLayer // It is nil unless the link is encrypted. The fields out and in share it.
}

func newLink(fd int, p timeouts) *link {
	return &link{fd: fd, out: writer{fd: fd}, in: reader{fd: fd}, liveness: newLiveness(fd, p)}
}

func (l *link) encrypt(c *auth.Ciphers) {
	l.records = &recordLayer{fd: l.fd, ciphers: c}
	l.out.records, l.in.records = l.records, l.records
}

func (*link) Caps() transport.Caps {
	return transport.Caps{MaxEager: wire.MaxEager, MaxData: dataChunk, PollCost: 24, MaxRound: wire.MaxRound}
}

func (l *link) Post(h wire.Header, payload []byte) transport.PostResult {
	result := l.out.post(h, payload)
	if l.armed {
		l.out.release() // The many links of a busy node then share a few buffers, which stay in the caches.
	}
	return result
}

func (l *link) PostList(h wire.Header, pieces [][]byte) transport.PostResult {
	return l.out.postList(h, pieces)
}

func (l *link) Push() transport.PushResult { return l.out.push() }

func (l *link) Reclaim() { l.out.reclaim() }

func (l *link) Poll(s transport.Sink) (bool, error) {
	l.armed = false
	l.out.run = 0 // A caller that polls is not sending back to back.
	found, err := l.in.poll(s)
	if !found && l.out.fault != nil {
		// The socket reports its error only once, and may even stay open.
		err = l.out.fault
	}
	return found, err
}

func (l *link) Arm(room bool) transport.Interest {
	if l.in.ready() || l.out.fault != nil {
		return 0
	}
	if l.records != nil {
		if l.records.ready() {
			return 0
		}
		l.records.release()
	}
	l.armed = true
	l.in.release()
	l.out.release()
	if room || !l.out.empty() {
		return transport.Readable | transport.Writable
	}
	return transport.Readable
}

func (l *link) Fd() int { return l.fd }

func (l *link) Sweep(now time.Duration) (bool, error) {
	l.out.release()
	return l.liveness.check(l.fd, now, l.out.seq, !l.out.empty())
}

func (l *link) Close() {
	if !l.borrowed {
		sys.Close(l.fd)
	}
	putBuffer(l.in.buf)
	putBuffer(l.out.buf)
	if l.records != nil {
		l.records.close()
	}
	l.in, l.out = reader{}, writer{}
}
