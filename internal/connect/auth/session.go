package auth

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"fmt"
	"net"
)

// maxUnauthenticated is how many bytes of TLS are read from a peer before it is authenticated.
const maxUnauthenticated = 64 << 10

var errTooManyBytes = fmt.Errorf("the peer sent more than %d bytes before it was authenticated", maxUnauthenticated)

// HeaderSize is the size of a TLS record's header.
const HeaderSize = 5

// RecordSize returns the size of the TLS record that has this header, header included.
func RecordSize(header []byte) int { return HeaderSize + int(binary.BigEndian.Uint16(header[3:])) }

// Session is an authenticated connection. It takes from its socket no byte beyond the
// record that it is reading, so the two sides may leave TLS at any agreed point.
type Session struct {
	// Certificate is the peer's, verified. It is nil if there is only a secret.
	Certificate *x509.Certificate

	tls  *tls.Conn
	conn recordConn
}

func newSession(conn net.Conn) *Session {
	return &Session{conn: recordConn{Conn: conn, allowance: maxUnauthenticated}}
}

func (s *Session) Read(p []byte) (int, error) { return s.tls.Read(p) }

func (s *Session) Write(p []byte) (int, error) { return s.tls.Write(p) }

// recordConn is the socket as crypto/tls sees it. It ends each read at a record's boundary, since crypto/tls
// would otherwise read ahead.
type recordConn struct {
	net.Conn

	header [HeaderSize]byte
	at     int // The offset in the record that is being read.

	// allowance and fault are used only until the peer is trusted. Only then may a Read and a Write overlap.
	trusted   bool
	allowance int   // The bytes that may still be read.
	fault     error // The socket's error, or errTooManyBytes.
}

func (p *recordConn) Read(b []byte) (int, error) {
	end := HeaderSize
	if p.at >= HeaderSize {
		end = RecordSize(p.header[:])
	}
	b = b[:min(len(b), end-p.at)]
	if !p.trusted && len(b) > p.allowance {
		p.fault = errTooManyBytes
		return 0, p.fault
	}
	n, err := p.Conn.Read(b)
	if p.at < HeaderSize {
		copy(p.header[p.at:], b[:n])
	}
	p.at += n
	if p.at >= HeaderSize && p.at == RecordSize(p.header[:]) {
		p.at = 0
	}
	if !p.trusted {
		p.allowance, p.fault = p.allowance-n, err
	}
	return n, err
}

// Close is how crypto/tls ends a handshake whose context has ended. The socket is not its to close.
func (p *recordConn) Close() error {
	Interrupt(p.Conn)
	return nil
}

func (p *recordConn) Write(b []byte) (int, error) {
	n, err := p.Conn.Write(b)
	if err != nil && !p.trusted {
		p.fault = err
	}
	return n, err
}
