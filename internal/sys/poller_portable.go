//go:build !linux || portable

package sys

import (
	"net"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// Poller reports which descriptors are ready. Each Watch fires once. This one
// blocks a thread in poll(2), and costs time for each descriptor.
//
// One goroutine calls Wait. The caller runs the other methods one at a time.
type Poller struct {
	mu       sync.Mutex
	watched  map[int]watch
	wakePipe [2]int // A write to this pipe interrupts Wait, which then reads watched again.
	closed   bool
	waiting  bool // Wait is using wakePipe, so after Close it is Wait that closes the pipe.

	waited, checked batch
}

type watch struct {
	id     int
	events int16
}

type batch struct {
	fds []unix.PollFd
	ids []int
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

// Add makes a descriptor known, which poll(2) does not need.
func (*Poller) Add(_, _ int) error { return nil }

// Watch asks for one report when fd is ready.
func (p *Poller) Watch(fd, id int, writable bool) error {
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

// Check returns the ids that are ready now, valid until the next Check.
func (p *Poller) Check() []int {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.list(&p.checked)
	_, _ = unix.Poll(p.checked.fds, 0) // After a failure, nothing is reported as ready.
	return p.take(&p.checked)
}

// Wait blocks until some ids are ready. It fails only after Close.
func (p *Poller) Wait() ([]int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for !p.closed {
		p.list(&p.waited)
		p.waiting = true
		p.mu.Unlock()
		_, _ = unix.Poll(p.waited.fds, -1) // After a failure, nothing is reported as ready.
		p.mu.Lock()
		p.waiting = false
		if p.closed {
			p.closeWakePipe()
			break
		}
		var drained [256]byte
		_, _ = unix.Read(p.wakePipe[0], drained[:])
		if ids := p.take(&p.waited); len(ids) > 0 {
			return ids, nil
		}
	}
	return nil, net.ErrClosed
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

func (p *Poller) list(b *batch) {
	b.fds = append(b.fds[:0], unix.PollFd{Fd: int32(p.wakePipe[0]), Events: unix.POLLIN})
	for fd, x := range p.watched {
		b.fds = append(b.fds, unix.PollFd{Fd: int32(fd), Events: x.events})
	}
}

func (p *Poller) take(b *batch) []int {
	b.ids = b.ids[:0]
	for _, polled := range b.fds[1:] {
		if x, ok := p.watched[int(polled.Fd)]; ok && polled.Revents != 0 {
			delete(p.watched, int(polled.Fd))
			b.ids = append(b.ids, x.id)
		}
	}
	return b.ids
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
