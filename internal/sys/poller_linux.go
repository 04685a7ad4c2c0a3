//go:build !portable

package sys

import (
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Poller reports which descriptors are ready. Each Watch fires once, so a
// descriptor that is being polled directly wakes nobody.
//
// One goroutine calls Wait. The caller runs the other methods one at a time.
type Poller struct {
	fd   int
	file *os.File // This wraps the same epoll descriptor, so that Wait can sleep in Go's netpoller.
	raw  syscall.RawConn

	collect func(uintptr) bool // This is made once, so that Wait does not allocate.
	waited  batch
	checked batch
}

type batch struct {
	events [64]unix.EpollEvent
	ids    [64]int
	n      int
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
	if err != nil {
		p.Close()
		return nil, err
	}
	p.collect = func(uintptr) bool { return len(p.waited.fill(fd)) > 0 }
	return p, nil
}

// Add registers fd under id, and does not arm it. Even so, it may be reported once if it has failed.
func (p *Poller) Add(fd, id int) error { return p.control(unix.EPOLL_CTL_ADD, fd, id, 0) }

// Watch asks for one report when fd is ready.
func (p *Poller) Watch(fd, id int, writable bool) error {
	events := uint32(unix.EPOLLIN)
	if writable {
		events |= unix.EPOLLOUT
	}
	return p.control(unix.EPOLL_CTL_MOD, fd, id, events)
}

// Remove forgets fd, which is still open. A report may already be on its way.
func (p *Poller) Remove(fd int) { _ = p.control(unix.EPOLL_CTL_DEL, fd, 0, 0) }

func (p *Poller) control(op, fd, id int, events uint32) error {
	ev := unix.EpollEvent{Events: events | unix.EPOLLONESHOT, Fd: int32(id)}
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(p.fd, op, fd, &ev))
}

// Check returns the ids that are ready now, valid until the next Check.
func (p *Poller) Check() []int { return p.checked.fill(p.fd) }

// Wait parks until some ids are ready. It fails only after Close.
func (p *Poller) Wait() ([]int, error) {
	if err := p.raw.Read(p.collect); err != nil {
		return nil, err
	}
	return p.waited.ids[:p.waited.n], nil
}

// Close ends Wait and frees the Poller.
func (p *Poller) Close() { _ = p.file.Close() }

func (b *batch) fill(fd int) []int {
	// With a zero timeout the call cannot be interrupted, and it cannot fail in any other way.
	b.n, _ = result(unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(fd),
		uintptr(unsafe.Pointer(&b.events[0])), uintptr(len(b.events)), 0, 0, 0))
	for i := range b.n {
		b.ids[i] = int(b.events[i].Fd)
	}
	return b.ids[:b.n]
}
