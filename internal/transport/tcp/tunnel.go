package tcp

import (
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/sys"
)

// recordsPerWrite is how many of the largest records fit a buffer.
const recordsPerWrite = bufferSize / (auth.MaxPlaintext + auth.Overhead)

// tunnel stands in for the socket's calls on an encrypted link.
type tunnel struct {
	fd      int
	ciphers *auth.Ciphers

	// in[used:] has been read from the socket, and is still sealed. A record is opened only when
	// it is whole, and where it lies, so that no byte reaches a program before it is authenticated.
	in    []byte
	used  int
	plain []byte // It is what recv has yet to give of the record before in[used:].
	fault error

	// out[sent:] is owed to the socket. It stands for the next sealed bytes that
	// the writer will offer, which count as taken only when all of it has gone.
	out    []byte
	sent   int
	sealed int
}

// ready reports whether recv has an answer without the socket.
func (t *tunnel) ready() bool { return len(t.plain) > 0 || t.fault != nil || t.canOpen() }

// canOpen reports whether the next record is whole, or has a header that none can have.
func (t *tunnel) canOpen() bool {
	have := t.in[t.used:]
	return len(have) >= auth.HeaderSize && (auth.RecordSize(have) <= len(have) || !auth.SoundHeader(have))
}

// recv is sys.RecvList.
func (t *tunnel) recv(pieces ...[]byte) (int, error) {
	if !t.ready() {
		n, err := t.fill()
		if n == 0 {
			return 0, err
		}
	}
	total := 0
	for _, p := range pieces {
		for len(p) > 0 && t.fault == nil && t.ready() {
			if len(t.plain) == 0 {
				t.plain, t.fault = t.open()
			}
			n := copy(p, t.plain)
			p, t.plain = p[n:], t.plain[n:]
			total += n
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

// fill reads the socket once.
func (t *tunnel) fill() (int, error) {
	if t.in == nil {
		t.in = getBuffer()
	}
	kept := copy(t.in, t.in[t.used:])
	n, err := sys.Recv(t.fd, t.in[kept:cap(t.in)])
	t.in, t.used = t.in[:kept+n], 0
	return n, err
}

// open returns the data of the next record.
func (t *tunnel) open() ([]byte, error) {
	have := t.in[t.used:]
	if !auth.SoundHeader(have) {
		return nil, fmt.Errorf("%w: a record has the header %x", errTampered, have[:auth.HeaderSize])
	}
	record := have[:auth.RecordSize(have)]
	t.used += len(record)
	data, err := t.ciphers.In.Open(record)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errTampered, err)
	}
	return data, nil
}

var errTampered = errors.New("the encrypted stream is corrupt, or was altered on its way")

// send is sys.SendList. What it does not report as taken must be offered again.
func (t *tunnel) send(head []byte, pieces [][]byte) (taken int, err error) {
	from := source{head, pieces}
	for skip := t.sealed; skip > 0; {
		skip -= len(from.take(skip))
	}
	for {
		if t.sent < len(t.out) {
			n, err := sys.Send(t.fd, t.out[t.sent:], nil)
			t.sent += n
			if t.sent < len(t.out) {
				return taken, err
			}
		}
		taken += t.sealed
		t.out, t.sent, t.sealed = t.out[:0], 0, 0
		if from.empty() {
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
	for i := 0; i < recordsPerWrite && !from.empty(); i++ {
		data := from.take(auth.MaxPlaintext)
		if len(data) < auth.MaxPlaintext && !from.empty() {
			// Pieces are gathered where their record's data belongs, and sealed there.
			at := len(t.out) + auth.HeaderSize
			data = append(t.out[at:at], data...)
			for len(data) < auth.MaxPlaintext && !from.empty() {
				data = append(data, from.take(auth.MaxPlaintext-len(data))...)
			}
		}
		t.out, err = t.ciphers.Out.Seal(t.out, data)
		if err != nil {
			return err
		}
		t.sealed += len(data)
	}
	return nil
}

// release gives up the buffers that hold nothing.
func (t *tunnel) release() {
	if t.used == len(t.in) && len(t.plain) == 0 {
		putBuffer(t.in)
		t.in, t.used, t.plain = nil, 0, nil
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
