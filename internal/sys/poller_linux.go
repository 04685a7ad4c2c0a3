//go:build !portable

package sys

import (
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Poller reports which descriptors are ready, for as long as they are. One goroutine calls Wait, and the
// other methods are safe for concurrent use.
type Poller struct {
	fd   int
	file *os.File // This wraps the same epoll descriptor, so that Wait can sleep in Go's netpoller.
	raw  syscall.RawConn

	open   sync.RWMutex // It is held for reading while fd is in use, since Close frees the number.
	closed atomic.Bool

	waiting *Events
	collect func(uintptr) bool // This is made once, so that Wait does not allocate.
}

// Events is a batch of reports from a Poller.
type Events struct {
	IDs []int

	raw [128]unix.EpollEvent
}

// NewPoller returns an empty Poller.
func NewPoller() (*Poller, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		Close(fd)
		return nil, os.NewSyscallError("fcntl", err)
	}
	p := &Poller{fd: fd, file: os.NewFile(uintptr(fd), "epoll")}
	p.raw, err = p.file.SyscallConn()
	if err == nil {
		err = p.file.SetReadDeadline(time.Time{}) // This fails if the netpoller has refused the descriptor.
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	p.collect = func(uintptr) bool { return p.waiting.fill(fd) }
	return p, nil
}

// Add has fd reported by id when it is readable, and also when it is writable if that is set.
func (p *Poller) Add(fd, id int, writable bool) error {
	return p.control(unix.EPOLL_CTL_ADD, fd, id, writable)
}

// Change is Add for a descriptor that has been added.
func (p *Poller) Change(fd, id int, writable bool) error {
	return p.control(unix.EPOLL_CTL_MOD, fd, id, writable)
}

// Remove forgets fd, which is still open. A report may already be on its way.
func (p *Poller) Remove(fd int) { _ = p.control(unix.EPOLL_CTL_DEL, fd, 0, false) }

func (p *Poller) control(op, fd, id int, writable bool) error {
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(id)}
	if writable {
		event.Events |= unix.EPOLLOUT
	}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.fd, op, fd, &event))
}

// Check adds to e some of the descriptors that are ready now.
func (p *Poller) Check(e *Events) {
	p.open.RLock()
	defer p.open.RUnlock()
	if !p.closed.Load() {
		e.fill(p.fd)
	}
}

// Wait is Check that parks until some are ready, or until Interrupt or Close.
func (p *Poller) Wait(e *Events) {
	p.waiting = e
	if p.raw.Read(p.collect) != nil {
		_ = p.file.SetReadDeadline(time.Time{}) // It fails only after Close.
	}
}

// Interrupt ends a Wait that has not yet returned, or else the next.
func (p *Poller) Interrupt() {
	_ = p.file.SetReadDeadline(time.Unix(1, 0)) // It fails only after Close.
}

// Close ends Wait and frees the Poller, which has no descriptors left.
func (p *Poller) Close() {
	p.open.Lock()
	defer p.open.Unlock()
	p.closed.Store(true)
	_ = p.file.Close()
}

// Closed reports whether Close has been called.
func (p *Poller) Closed() bool { return p.closed.Load() }

func (e *Events) fill(fd int) (found bool) {
	// With a zero timeout the call cannot be interrupted, and it cannot fail in any other way.
	n, _ := result(unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(fd),
		uintptr(unsafe.Pointer(&e.raw[0])), uintptr(len(e.raw)), 0, 0, 0))
	for _, event := range e.raw[:n] {
		e.IDs = append(e.IDs, int(event.Fd))
	}
	return n > 0
}
