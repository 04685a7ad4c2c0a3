//go:build !linux || portable

package sys

import (
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// Poller reports which descriptors are ready, for as long as they are. One goroutine calls Wait, and the
// other methods are safe for concurrent use. This one blocks a thread in poll(2), and costs time for each descriptor.
type Poller struct {
	mu          sync.Mutex
	watched     map[int]watch
	wakePipe    [2]int // A write to this pipe interrupts Wait, which then reads watched again.
	closed      bool
	interrupted bool
	waiting     bool // Wait is using wakePipe, so after Close it is Wait that closes the pipe.
}

type watch struct {
	id     int
	events int16
}

// Events is a batch of reports from a Poller.
type Events struct {
	IDs []int

	fds []unix.PollFd
}

// NewPoller returns an empty Poller.
func NewPoller() (*Poller, error) {
	p := &Poller{watched: map[int]watch{}}
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	if err := unix.Pipe(p.wakePipe[:]); err != nil {
		return nil, os.NewSyscallError("pipe", err)
	}
	for _, fd := range p.wakePipe {
		unix.CloseOnExec(fd)
		if err := unix.SetNonblock(fd, true); err != nil {
			p.closeWakePipe()
			return nil, os.NewSyscallError("fcntl", err)
		}
	}
	return p, nil
}

// Add has fd reported by id when it is readable, and also when it is writable if that is set.
func (p *Poller) Add(fd, id int, writable bool) error { return p.Change(fd, id, writable) }

// Change is Add for a descriptor that has been added.
func (p *Poller) Change(fd, id int, writable bool) error {
	events := int16(unix.POLLIN)
	if writable {
		events |= unix.POLLOUT
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.watched[fd] = watch{id, events}
	p.wake()
	return nil
}

// Remove forgets fd, which is still open. A report may already be on its way.
func (p *Poller) Remove(fd int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.watched, fd)
	p.wake()
}

// Check adds to e the descriptors that are ready now.
func (p *Poller) Check(e *Events) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.list(e)
	_, _ = unix.Poll(e.fds[1:], 0) // After a failure, nothing is reported as ready.
	p.take(e)
}

// Wait is Check that blocks until some are ready, or until Interrupt or Close.
func (p *Poller) Wait(e *Events) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for !p.closed && !p.interrupted && len(e.IDs) == 0 {
		p.list(e)
		p.waiting = true
		p.mu.Unlock()
		_, _ = unix.Poll(e.fds, -1) // After a failure, nothing is reported as ready.
		p.mu.Lock()
		p.waiting = false
		if p.closed {
			p.closeWakePipe()
			return
		}
		var drained [256]byte
		_, _ = unix.Read(p.wakePipe[0], drained[:])
		p.take(e)
	}
	p.interrupted = false
}

// Interrupt ends a Wait that has not yet returned, or else the next.
func (p *Poller) Interrupt() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.interrupted = true
	p.wake()
}

// Closed reports whether Close has been called.
func (p *Poller) Closed() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.closed
}

// Close ends Wait and frees the Poller.
func (p *Poller) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
	p.wake()
	if !p.waiting {
		p.closeWakePipe()
	}
}

func (p *Poller) list(e *Events) {
	e.fds = append(e.fds[:0], unix.PollFd{Fd: int32(p.wakePipe[0]), Events: unix.POLLIN})
	for fd, x := range p.watched {
		e.fds = append(e.fds, unix.PollFd{Fd: int32(fd), Events: x.events})
	}
}

func (p *Poller) take(e *Events) {
	for _, polled := range e.fds[1:] {
		if x, ok := p.watched[int(polled.Fd)]; ok && polled.Revents != 0 {
			e.IDs = append(e.IDs, x.id)
		}
	}
}

func (p *Poller) wake() {
	if p.waiting {
		_, _ = unix.Write(p.wakePipe[1], []byte{0}) // If the pipe is full, a wake-up is pending already.
	}
}

func (p *Poller) closeWakePipe() {
	Close(p.wakePipe[0])
	Close(p.wakePipe[1])
}
