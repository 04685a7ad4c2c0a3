package weft

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"

	"github.com/weftcomm/weft/internal/proto"
	"github.com/weftcomm/weft/internal/sys"
)

// This file is io.Copy to and from a Conn. The source and the sink are used with no lock held.
// copy_file.go has the shorter way that a file can take.

var (
	_ io.ReaderFrom = (*Conn)(nil)
	_ io.WriterTo   = (*Conn)(nil)
)

var errBadCount = errors.New("the reader or writer returned a count that is out of range")

// ReadFrom writes what it reads from r, until io.EOF, and returns the number of bytes written. Exactly those
// arrive, even after an error. It acts as a series of Writes, between which other goroutines' Writes may come.
// Deadlines and Close end its writes, but not a Read of r. Errors are *net.OpError, and wrap r's or Write's.
//
// If r is a regular file, or an io.LimitedReader of one, it advances by just the bytes written, so the copy can go on
// after a deadline. The file may be changed once the copy has succeeded. After one that has failed, a change may
// show in bytes that the peer has yet to read, as with sendfile.
func (c *Conn) ReadFrom(r io.Reader) (n int64, err error) {
	if source, ok := asSourceFile(r); ok {
		n, err = c.sendFile(source)
	} else {
		n, _, err = c.sendBuffered(r, copyBuffer{})
	}
	if err != nil {
		err = c.opError("readfrom", err)
	}
	return n, err
}

// WriteTo writes the stream to w, until io.EOF, and returns the number of bytes that w took. If w fails, the
// bytes that it did not take can still be read. Deadlines and Close end its reads, but not a Write to w.
// Errors are *net.OpError, and wrap w's or Read's.
func (c *Conn) WriteTo(w io.Writer) (n int64, err error) {
	n, err = c.receiveAll(w)
	if err != nil {
		err = c.opError("writeto", err)
	}
	return n, err
}

// sendBuffered copies r through buf, which has no memory yet. After an error, it has read unsent bytes more
// than it has sent.
func (c *Conn) sendBuffered(r io.Reader, buf copyBuffer) (sent int64, unsent int, err error) {
	defer buf.free()
	for {
		p := buf.bytes()
		n, readErr := r.Read(p)
		if n < 0 || n > len(p) {
			return sent, 0, errBadCount
		}
		if n > 0 {
			written, err := c.writeStep(p[:n], nil, buf.large)
			sent += int64(written)
			if err != nil {
				return sent, n - written, err
			}
		}
		if readErr == io.EOF { // As for io.Copy, only the bare value is the end.
			return sent, 0, nil
		}
		if readErr != nil {
			return sent, 0, readErr
		}
		if sent >= longCopy {
			buf.adapt(n)
		}
	}
}

// receiveAll is WriteTo.
func (c *Conn) receiveAll(w io.Writer) (total int64, err error) {
	var buf copyBuffer
	defer buf.free()
	sink := c.newSinkFile(w)
	defer sink.close()
	for {
		p := buf.bytes()
		n, err := c.readStep(p, sink.pipeFor(total), buf.large)
		if err == io.EOF { //nolint:errorlint // A read gives the bare value.
			return total, nil
		}
		if err != nil {
			return total, err
		}
		written, err := c.dispose(w, &sink, p, n)
		total += int64(written)
		if err != nil {
			return total, err
		}
		buf.adapt(n)
	}
}

// dispose writes the n bytes that a read has put in p, or else in the sink's pipe.
func (c *Conn) dispose(w io.Writer, sink *sinkFile, p []byte, n int) (int, error) {
	if !sink.holdsBytes() {
		return c.deliver(w, p[:n])
	}
	spliced, rest, err := sink.drain()
	if err != nil || len(rest) == 0 {
		return spliced, err
	}
	written, err := c.deliver(w, rest)
	return spliced + written, err
}

// deliver writes p to w, and gives back to the stream what w does not take.
func (c *Conn) deliver(w io.Writer, p []byte) (int, error) {
	n, err := w.Write(p)
	if n < 0 || n > len(p) {
		n, err = 0, errors.Join(err, errBadCount)
	}
	if n == len(p) {
		return n, err
	}
	c.ep.withLock(func() { c.ep.conn.Stream.Unread(p[n:]) })
	if err == nil {
		err = io.ErrShortWrite
	}
	return n, err
}

// writeStep writes all of pipe, or p if that is nil. Unless the copy is in bulk, it is a plain Write.
func (c *Conn) writeStep(p []byte, pipe *sys.Pipe, bulk bool) (int, error) {
	if !bulk {
		return c.Write(p)
	}
	var n int
	var err error
	c.ep.withLock(func() { n, err = c.step(&c.write, (*proto.Stream).WriteStep, p, pipe) })
	if err != nil {
		err = c.failure("write", err)
	}
	return n, err
}

// readStep reads into p, or into pipe if that is not nil and the link prefers it. Unless the copy is in bulk,
// it is a plain Read.
func (c *Conn) readStep(p []byte, pipe *sys.Pipe, bulk bool) (int, error) {
	if !bulk {
		return c.Read(p)
	}
	var n int
	var err error
	c.ep.withLock(func() {
		n, err = c.step(&c.read, (*proto.Stream).ReadStep, p, pipe)
		for more := n; more > 0 && n < len(p); n += more {
			more = c.ep.conn.TryRead(p[n:])
		}
		if err == nil {
			c.ep.member.ExpectReader()
		}
	})
	if err != nil && !errors.Is(err, io.EOF) {
		err = c.failure("read", err)
	}
	return n, err
}

// step is transferAndUnlock for a step of a copy, and leaves the lock held.
func (c *Conn) step(
	limit *deadline, begin func(*proto.Stream, *proto.Op, []byte, *sys.Pipe) error, p []byte, pipe *sys.Pipe,
) (size int, err error) {
	if limit.passed.Load() && !c.ep.conn.Closed() {
		return 0, os.ErrDeadlineExceeded
	}
	op := c.ep.getOp()
	defer c.ep.putOp(op)
	defer c.ep.conn.Stream.EndStep(op) // A panic must not leave the stream with the copy's buffer.
	err = begin(&c.ep.conn.Stream, op, p, pipe)
	if err == nil {
		err = c.ep.await(context.Background(), op)
		size = op.Len
	}
	return size, err
}

// A copy begins with the buffer that io.Copy has. While its source keeps that full, it has one that makes
// system calls and wake-ups rare, and still fits a core's cache.
const (
	smallCopy = 32 << 10
	largeCopy = 256 << 10
)

var (
	smallCopyBuffers = sync.Pool{New: func() any { return new(make([]byte, smallCopy)) }}
	largeCopyBuffers = sync.Pool{New: func() any { return new(make([]byte, largeCopy)) }}
)

// longCopy is how much ReadFrom sends through the small buffer in any case. Somebody waits for a short copy, such as
// the body of a request, and that arrives sooner in small steps.
const longCopy = 1 << 20

// copyBuffer is the memory of one copy. The zero value is small.
type copyBuffer struct {
	held  *[]byte
	large bool
	short int // This many reads in a row have been short.
}

func (b *copyBuffer) pool() *sync.Pool {
	if b.large {
		return &largeCopyBuffers
	}
	return &smallCopyBuffers
}

func (b *copyBuffer) bytes() []byte {
	if b.held == nil {
		b.held = b.pool().Get().(*[]byte)
	}
	return *b.held
}

// adapt chooses the next size, after a read of n bytes. One short read is no sign of a slow source, since it may
// be the start or the end of a frame.
func (b *copyBuffer) adapt(n int) {
	b.short++
	if n >= smallCopy/2 {
		b.short = 0
	}
	if large := n >= smallCopy || b.large && b.short < 2; large != b.large {
		b.free()
		b.large = large
	}
}

func (b *copyBuffer) free() {
	if b.held != nil {
		b.pool().Put(b.held)
		b.held = nil
	}
}
