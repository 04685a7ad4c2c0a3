package sys

import (
	"errors"

	"golang.org/x/sys/unix"
)

// Pipe is a queue of bytes in the kernel. It holds references to pages, so bytes pass through it between a file
// and a socket without being copied. Only FromFile and ToFile can block. It is not safe for concurrent use.
type Pipe struct {
	r, w int
	held int
}

// NewPipe returns a Pipe with room for size bytes in whole pages. The caller must Close it.
func NewPipe(size int) (*Pipe, error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return nil, err
	}
	p := &Pipe{r: fds[0], w: fds[1]}
	if _, err := unix.FcntlInt(uintptr(p.w), unix.F_SETPIPE_SZ, size); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

// Len returns the number of bytes in the pipe.
func (p *Pipe) Len() int { return p.held }

// Close frees the pipe and what it holds.
func (p *Pipe) Close() {
	Close(p.r)
	Close(p.w)
}

// FromFile adds up to most bytes from a file's offset, which it advances. It returns 0 at the file's end.
func (p *Pipe) FromFile(fd, most int) (int, error) {
	n, err := spliceFile(fd, p.w, most)
	p.held += n
	return n, err
}

// ToFile writes some of the bytes at a file's offset, which it advances.
func (p *Pipe) ToFile(fd int) (int, error) {
	n, err := spliceFile(p.r, fd, p.held)
	p.held -= n
	return n, err
}

// FromSocket adds up to most bytes from a non-blocking socket. Its results are those of Recv.
func (p *Pipe) FromSocket(fd, most int) (int, error) {
	n, err := spliceSocket(fd, p.w, most)
	p.held += n
	return n, err
}

// ToSocket writes head and then up to most of the bytes to a non-blocking socket. Its results are those of Send.
// Go's runtime ignores the SIGPIPE that it may raise.
func (p *Pipe) ToSocket(fd int, head []byte, most int) (sent int, err error) {
	if len(head) > 0 {
		sent, err = unix.SendmsgN(fd, head, nil, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL|unix.MSG_MORE)
		if err != nil || sent < len(head) {
			return max(sent, 0), transient(err)
		}
	}
	n, err := spliceSocket(p.r, fd, most)
	p.held -= n
	return sent + n, err
}

// Take moves the next bytes to dst. The pipe holds enough to fill it.
func (p *Pipe) Take(dst []byte) error {
	for len(dst) > 0 {
		n, err := unix.Read(p.r, dst)
		if err != nil {
			return err
		}
		dst, p.held = dst[n:], p.held-n
	}
	return nil
}

func spliceFile(from, to, most int) (int, error) {
	n, err := unix.Splice(from, nil, to, nil, most, unix.SPLICE_F_NONBLOCK)
	return max(int(n), 0), err
}

// spliceSocket never blocks, so it skips the Go scheduler as Send and Recv do.
func spliceSocket(from, to, most int) (int, error) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(from), 0, uintptr(to), 0, uintptr(most),
		unix.SPLICE_F_NONBLOCK)
	if errno != 0 {
		return 0, transient(errno)
	}
	return int(n), nil
}

// transient turns the errors that ask for another try into ErrAgain.
func transient(err error) error {
	switch {
	case errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EINTR),
		errors.Is(err, unix.ENOBUFS), errors.Is(err, unix.ENOMEM):
		return ErrAgain
	}
	return err
}
