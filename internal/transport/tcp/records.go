package tcp

import (
	"errors"
	"fmt"

	"github.com/weftcomm/weft/internal/connect/auth"
	"github.com/weftcomm/weft/internal/sys"
)

// recordsPerWrite is how many of the largest records fit a buffer.
const recordsPerWrite = bufferSize / (auth.MaxPlaintext + auth.Overhead)

// recordLayer encrypts and decrypts a link's bytes. It takes the place of the system calls on the socket.
type recordLayer struct {
	fd      int
	ciphers *auth.Ciphers

	// in[used:] has been read from the socket, and is still sealed. A record is opened only when
	// it is whole, and where it lies, so that no byte reaches a program before it is authenticated.
	in    []byte
	used  int
	plain []byte // The decrypted bytes of the latest record that recv has not yet returned.
	fault error

	// out[sent:] has yet to be written to the socket. out is the encrypted form of the next bytes that the
	// writer will offer, and sealed counts those. They are reported as taken only when all of out has been
	// written.
	out    []byte
	sent   int
	sealed int
}

// ready reports whether recv has data or an error to return without reading the socket.
func (r *recordLayer) ready() bool { return len(r.plain) > 0 || r.fault != nil || r.canOpen() }

// canOpen reports whether the next record is whole, or has an invalid header.
func (r *recordLayer) canOpen() bool {
	have := r.in[r.used:]
	return len(have) >= auth.HeaderSize && (auth.RecordSize(have) <= len(have) || !auth.ValidHeader(have))
}

// recv works as sys.RecvList does, and returns decrypted bytes.
func (r *recordLayer) recv(pieces ...[]byte) (int, error) {
	if !r.ready() {
		n, err := r.fill()
		if n == 0 {
			return 0, err
		}
	}
	total := 0
	for _, p := range pieces {
		for len(p) > 0 && r.fault == nil && r.ready() {
			if len(r.plain) == 0 {
				r.plain, r.fault = r.open()
			}
			n := copy(p, r.plain)
			p, r.plain = p[n:], r.plain[n:]
			total += n
		}
	}
	switch {
	case total > 0:
		return total, nil
	case r.fault != nil:
		return 0, r.fault
	}
	return 0, sys.ErrAgain
}

// fill reads the socket once.
func (r *recordLayer) fill() (int, error) {
	if r.in == nil {
		r.in = getBuffer()
	}
	kept := copy(r.in, r.in[r.used:])
	n, err := sys.Recv(r.fd, r.in[kept:cap(r.in)])
	r.in, r.used = r.in[:kept+n], 0
	return n, err
}

// open returns the data of the next record.
func (r *recordLayer) open() ([]byte, error) {
	have := r.in[r.used:]
	if !auth.ValidHeader(have) {
		return nil, fmt.Errorf("%w: a record has the header %x", errTampered, have[:auth.HeaderSize])
	}
	record := have[:auth.RecordSize(have)]
	r.used += len(record)
	data, err := r.ciphers.In.Open(record)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", errTampered, err)
	}
	return data, nil
}

var errTampered = errors.New("the encrypted stream is corrupt, or was altered on its way")

// send works as sys.SendList does, and encrypts the bytes. What it does not report as taken must be offered again.
func (r *recordLayer) send(head []byte, pieces [][]byte) (taken int, err error) {
	from := source{head, pieces}
	for skip := r.sealed; skip > 0; {
		skip -= len(from.take(skip))
	}
	for {
		if r.sent < len(r.out) {
			n, err := sys.Send(r.fd, r.out[r.sent:], nil)
			r.sent += n
			if r.sent < len(r.out) {
				return taken, err
			}
		}
		taken += r.sealed
		r.out, r.sent, r.sealed = r.out[:0], 0, 0
		if from.empty() {
			return taken, nil
		}
		if err := r.seal(&from); err != nil {
			return taken, err
		}
	}
}

// seal encrypts one write's worth into out.
func (r *recordLayer) seal(from *source) (err error) {
	if r.out == nil {
		r.out = getBuffer()
	}
	for i := 0; i < recordsPerWrite && !from.empty(); i++ {
		data := from.take(auth.MaxPlaintext)
		if len(data) < auth.MaxPlaintext && !from.empty() {
			// Pieces are gathered where their record's data belongs, and sealed there.
			at := len(r.out) + auth.HeaderSize
			data = append(r.out[at:at], data...)
			for len(data) < auth.MaxPlaintext && !from.empty() {
				data = append(data, from.take(auth.MaxPlaintext-len(data))...)
			}
		}
		r.out, err = r.ciphers.Out.Seal(r.out, data)
		if err != nil {
			return err
		}
		r.sealed += len(data)
	}
	return nil
}

// release gives up the buffers that hold nothing.
func (r *recordLayer) release() {
	if r.used == len(r.in) && len(r.plain) == 0 {
		putBuffer(r.in)
		r.in, r.used, r.plain = nil, 0, nil
	}
	if len(r.out) == 0 {
		putBuffer(r.out)
		r.out = nil
	}
}

func (r *recordLayer) close() {
	putBuffer(r.in)
	putBuffer(r.out)
	*r = recordLayer{}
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
