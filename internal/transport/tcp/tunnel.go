package tcp

import (
	"errors"
	"fmt"
	"io"

	"github.com/weftcomm/weft/internal/auth"
	"github.com/weftcomm/weft/internal/sys"
)

const (
	// The sizes of TLS 1.3's records (RFC 8446, section 5).
	maxPlain  = 16 << 10
	overhead  = auth.HeaderSize + 1 + 16 // the header, the type and the tag
	maxRecord = auth.HeaderSize + maxPlain + 256

	// recordsPerWrite leaves the end of a buffer free, to gather a record's pieces in.
	recordsPerWrite = 6
)

// tunnel stands in for the socket's calls on an encrypted link. It makes those calls
// itself, and gives crypto/tls only memory to read and write, so nothing blocks.
type tunnel struct {
	fd      int
	session *auth.Session
	begun   bool // the handshake has the session until the link's first use

	// in[used:] has been read from the socket. The session gets a record only when
	// it is whole, and one at a time, so what the session holds is known here.
	in     []byte
	used   int
	record int // bytes of a record that the session has yet to take
	plain  int // at most this much is decrypted and unread
	fault  error

	// out[sent:] is owed to the socket. It stands for the next sealed bytes that
	// the writer will offer, which count as taken only when all of it has gone.
	out     []byte
	sent    int
	sealed  int
	sealing bool
}

func (t *tunnel) begin() {
	if !t.begun {
		t.begun = true
		t.session.Divert((*records)(t))
	}
}

// ready reports whether recv has an answer without the socket.
func (t *tunnel) ready() bool { return t.plain > 0 || t.record > 0 || t.fault != nil || t.next() > 0 }

// next is the size of the next record if that is whole, or too long ever to be.
func (t *tunnel) next() int {
	if have := t.in[t.used:]; len(have) >= auth.HeaderSize {
		if n := auth.RecordSize(have); n <= len(have) || n > maxRecord {
			return n
		}
	}
	return 0
}

// recv is sys.RecvList.
func (t *tunnel) recv(pieces ...[]byte) (int, error) {
	if !t.ready() {
		if t.in == nil {
			t.in = getBuffer()
		}
		t.in, t.used = t.in[:copy(t.in, t.in[t.used:])], 0
		n, err := sys.Recv(t.fd, t.in[len(t.in):cap(t.in)])
		if t.in = t.in[:len(t.in)+n]; n == 0 {
			return 0, err
		}
	}
	t.begin()
	total := 0
	for _, p := range pieces {
		for len(p) > 0 && t.fault == nil && t.ready() {
			n := t.open(p)
			p, total = p[n:], total+n
		}
	}
	switch {
	case total > 0:
		return total, nil
	case t.fault != nil:
		return 0, t.fault
	}
	return 0, sys.ErrAgain
}

// open decrypts into p from one record.
func (t *tunnel) open(p []byte) int {
	if t.plain == 0 && t.record == 0 {
		if t.record = t.next(); t.record > maxRecord {
			t.fault = tampered(fmt.Errorf("a record has %d bytes", t.record))
			return 0
		}
		t.plain = t.record - overhead
	}
	n, err := t.session.Read(p)
	if t.plain = max(t.plain-n, 0); n < len(p) {
		t.plain = 0 // the record was padded, or held no data
	}
	if err != nil && !errors.Is(err, noRecordError{}) {
		t.fault = tampered(err)
	}
	return n
}

// tampered does not wrap the cause, which may be io.EOF.
func tampered(cause error) error {
	return errors.New("the encrypted stream is corrupt, or was altered on its way: " + cause.Error())
}

// send is sys.SendList. What it does not report as taken must be offered again.
func (t *tunnel) send(head []byte, pieces [][]byte) (taken int, err error) {
	t.begin()
	from := source{head, pieces}
	for skip := t.sealed; skip > 0; {
		skip -= len(from.take(skip))
	}
	for {
		if t.sent < len(t.out) {
			n, err := sys.Send(t.fd, t.out[t.sent:], nil)
			if t.sent += n; t.sent < len(t.out) {
				return taken, err
			}
		}
		taken += t.sealed
		if t.out, t.sent, t.sealed = t.out[:0], 0, 0; from.empty() {
			return taken, nil
		}
		if err := t.seal(&from); err != nil {
			return taken, err
		}
	}
}

// seal encrypts one write's worth into out.
func (t *tunnel) seal(from *source) (err error) {
	if t.out == nil {
		t.out = getBuffer()
	}
	t.sealing = true
	for i := 0; i < recordsPerWrite && !from.empty() && err == nil; i++ {
		p := from.take(maxPlain)
		if len(p) < maxPlain && !from.empty() {
			p = append(t.out[bufferSize-maxPlain:bufferSize-maxPlain:bufferSize], p...)
			for len(p) < maxPlain && !from.empty() {
				p = append(p, from.take(maxPlain-len(p))...)
			}
		}
		_, err = t.session.Write(p)
		t.sealed += len(p)
	}
	if t.sealing = false; t.fault != nil && err != nil {
		return t.fault // which is why the session writes no more
	}
	return err
}

// release gives up the buffers that hold nothing.
func (t *tunnel) release() {
	if t.used == len(t.in) {
		putBuffer(t.in)
		t.in, t.used = nil, 0
	}
	if len(t.out) == 0 {
		putBuffer(t.out)
		t.out = nil
	}
}

func (t *tunnel) close() {
	putBuffer(t.in)
	putBuffer(t.out)
	*t = tunnel{}
}

// source is the bytes of first, and then of rest, none of which is empty.
type source struct {
	first []byte
	rest  [][]byte
}

func (s *source) empty() bool { return len(s.first) == 0 && len(s.rest) == 0 }

func (s *source) take(most int) (p []byte) {
	if len(s.first) == 0 {
		s.first, s.rest = s.rest[0], s.rest[1:]
	}
	n := min(most, len(s.first))
	p, s.first = s.first[:n], s.first[n:]
	return p
}

// records is a tunnel as its session's connection.
type records tunnel

func (r *records) Read(p []byte) (int, error) {
	if r.record == 0 {
		return 0, noRecordError{}
	}
	n := copy(p, r.in[r.used:r.used+r.record])
	r.used, r.record = r.used+n, r.record-n
	return n, nil
}

// Write refuses what crypto/tls says unasked: an alert, or its answer to a request
// for new keys, which Weft never makes. So a peer cannot make out grow.
func (r *records) Write(p []byte) (int, error) {
	if !r.sealing {
		return 0, io.ErrClosedPipe
	}
	r.out = append(r.out, p...)
	return len(p), nil
}

// noRecordError is temporary, which is the one kind of error that crypto/tls reads on after.
type noRecordError struct{}

func (noRecordError) Error() string   { return "no whole record has arrived" }
func (noRecordError) Timeout() bool   { return false }
func (noRecordError) Temporary() bool { return true }
