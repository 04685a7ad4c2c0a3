package weft

import (
	"io"
	"math"
	"os"
	"reflect"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/wire"
)

// This file copies between a Conn and a regular file through a pipe, which passes references to pages and not
// their bytes. The file's side of the pipe may wait for a disk, and has no lock. The link's side never waits.
// Whatever cannot be spliced goes through memory, which also finds the error to report.

const (
	// pipeSize is the largest pipe that Linux gives any process by default.
	pipeSize = 1 << 20

	// minSpliced is the least that is worth a pipe.
	minSpliced = 256 << 10

	// maxPipes keeps a process to a quarter of the 64 MiB of pipes that Linux gives a user by default.
	// Past that allowance, the user's other programs would get tiny pipes.
	maxPipes = 16

	// unsplicedTail is the end of a file that TCP takes through memory. A socket holds spliced pages and not
	// a copy, and the program may change the file once ReadFrom has returned. The credit for this much shows that
	// all before it has left the stream's window, and the pipe of the peer's WriteTo.
	unsplicedTail = wire.StreamWindow + pipeSize
)

// pipeSlots is a semaphore of maxPipes.
var pipeSlots = make(chan struct{}, maxPipes)

// openPipe returns a pipe for closePipe to free, or nil if the copy is to do without.
func (c *Conn) openPipe() *sys.Pipe {
	if !c.ep.conn.Stream.Splices() || headroom.DescriptorsFor(headroom.Optional, 2) != nil {
		return nil
	}
	select {
	case pipeSlots <- struct{}{}:
	default:
		return nil
	}
	pipe, err := sys.NewPipe(pipeSize)
	if err != nil {
		<-pipeSlots
	}
	return pipe
}

func closePipe(pipe *sys.Pipe) {
	pipe.Close()
	<-pipeSlots
}

// regularFile returns the descriptor of v and the file's size, if v is a regular file. A program's type that
// embeds one may have its own Read, so only the types of package os count. That passes a wrapper to io.Copy.
func regularFile(v any) (raw syscall.RawConn, size int64, ok bool) {
	file, ok := v.(interface {
		syscall.Conn
		Stat() (os.FileInfo, error)
	})
	if _, plain := v.(*os.File); !ok || !plain && reflect.TypeOf(v).PkgPath() != "os" {
		return nil, 0, false
	}
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil, 0, false
	}
	raw, err = file.SyscallConn()
	return raw, info.Size(), err == nil
}

// sourceFile is a regular file that ReadFrom sends.
type sourceFile struct {
	*io.LimitedReader
	raw  syscall.RawConn
	size int64
}

func asSourceFile(r io.Reader) (f sourceFile, ok bool) {
	f.LimitedReader, ok = r.(*io.LimitedReader)
	if !ok {
		f.LimitedReader = &io.LimitedReader{R: r, N: math.MaxInt64}
	}
	f.raw, f.size, ok = regularFile(f.R)
	return f, ok
}

// fill splices the file's next bytes into an empty pipe, up to most, and reports whether there were any.
func (f sourceFile) fill(pipe *sys.Pipe, most int64) bool {
	_ = f.raw.Read(func(fd uintptr) bool {
		n, _ := pipe.FromFile(int(fd), int(min(most, pipeSize)))
		f.N -= int64(n)
		return true
	})
	return pipe.Len() > 0
}

// left returns how many bytes there are to send.
func (f sourceFile) left() (n int64) {
	_ = f.raw.Control(func(fd uintptr) { // A file that has been closed has none.
		if offset, err := unix.Seek(int(fd), 0, io.SeekCurrent); err == nil {
			n = max(min(f.size-offset, f.N), 0)
		}
	})
	return n
}

// rewind moves the file back by n bytes that were read and not sent.
func (f sourceFile) rewind(n int) {
	_ = f.raw.Control(func(fd uintptr) { // A file that has been closed has no offset to keep.
		if _, err := unix.Seek(int(fd), -int64(n), io.SeekCurrent); err == nil {
			f.N += int64(n)
		}
	})
}

// sendFile is ReadFrom for a regular file.
func (c *Conn) sendFile(f sourceFile) (int64, error) {
	size := f.left()
	spliced, unsent, err := c.sendSpliced(f, size)
	var buffered int64
	if err == nil {
		buffered, unsent, err = c.sendBuffered(f.LimitedReader, copyBuffer{large: size-spliced > smallCopy})
	}
	if unsent > 0 {
		f.rewind(unsent)
	}
	return spliced + buffered, err
}

// sendSpliced is sendBuffered for as much of the file's next size bytes as can be spliced.
func (c *Conn) sendSpliced(f sourceFile, size int64) (sent int64, unsent int, err error) {
	if c.ep.conn.Stream.PassesPages() {
		size -= unsplicedTail
	}
	if size < minSpliced {
		return 0, 0, nil
	}
	pipe := c.openPipe()
	if pipe == nil {
		return 0, 0, nil
	}
	defer closePipe(pipe)
	for sent < size && f.fill(pipe, size-sent) {
		n := pipe.Len()
		written, err := c.writeStep(nil, pipe, true)
		sent += int64(written)
		if err != nil {
			return sent, n - written, err
		}
	}
	return sent, 0, nil
}

// sinkFile is the way by which WriteTo splices into its writer.
type sinkFile struct {
	conn *Conn
	file *os.File // It is nil if the writer is no file, or once a pipe has been tried.
	raw  syscall.RawConn
	pipe *sys.Pipe // It is nil unless bytes are being spliced.
}

func (c *Conn) newSinkFile(w io.Writer) sinkFile {
	file, _ := w.(*os.File)
	if !c.ep.conn.Stream.PassesPages() {
		file = nil // No other link can put bytes in a pipe.
	}
	return sinkFile{conn: c, file: file}
}

// pipeFor returns the pipe for the next read of a copy that has moved total bytes, or nil.
func (s *sinkFile) pipeFor(total int64) *sys.Pipe {
	if s.file != nil && total >= minSpliced {
		if raw, _, ok := regularFile(s.file); ok {
			s.raw, s.pipe = raw, s.conn.openPipe()
		}
		s.file = nil
	}
	return s.pipe
}

// holdsBytes reports whether the last read has put its bytes in the pipe.
func (s *sinkFile) holdsBytes() bool { return s.pipe != nil && s.pipe.Len() > 0 }

// drain splices the pipe's bytes into the file, and returns how many the file took. If that is not all, it
// returns the rest, and gives the pipe up.
func (s *sinkFile) drain() (spliced int, rest []byte, err error) {
	_ = s.raw.Write(func(fd uintptr) bool { // A Write of the rest meets any error again.
		for n := 1; n > 0 && s.pipe.Len() > 0; spliced += n {
			n, _ = s.pipe.ToFile(int(fd))
		}
		return true
	})
	if s.pipe.Len() > 0 {
		rest = make([]byte, s.pipe.Len())
		err = s.pipe.Take(rest)
		s.close()
	}
	return spliced, rest, err
}

func (s *sinkFile) close() {
	if s.pipe != nil {
		closePipe(s.pipe)
		s.pipe = nil
	}
}
