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
	mu      sync.Mutex
	watched map[int]watch
	bell    [2]int // a pipe that makes Wait read watched again
	closed  bool
	waiting bool // Wait is using bell, and closes it if need be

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
	w := &Poller{watched: map[int]watch{}}
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	if err := unix.Pipe(w.bell[:]); err != nil {
		return nil, os.NewSyscallError("pipe", err)
	}
	for _, fd := range w.bell {
		unix.CloseOnExec(fd)
		if err := unix.SetNonblock(fd, true); err != nil {
			w.closeBell()
			return nil, os.NewSyscallError("fcntl", err)
		}
	}
	return w, nil
}

// Add makes a descriptor known, which poll(2) does not need.
func (*Poller) Add(_, _ int) error { return nil }

// Watch asks for one report when fd is ready.
func (w *Poller) Watch(fd, id int, writable bool) error {
	events := int16(unix.POLLIN)
	if writable {
		events |= unix.POLLOUT
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.watched[fd] = watch{id, events}
	w.ring()
	return nil
}

// Remove forgets fd, which is still open. A report may already be on its way.
func (w *Poller) Remove(fd int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.watched, fd)
	w.ring()
}

// Check returns the ids that are ready now, valid until the next Check.
func (w *Poller) Check() []int {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.list(&w.checked)
	_, _ = unix.Poll(w.checked.fds, 0) // a failure reports nothing ready
	return w.take(&w.checked)
}

// Wait blocks until some ids are ready. It fails only after Close.
func (w *Poller) Wait() ([]int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for !w.closed {
		w.list(&w.waited)
		w.waiting = true
		w.mu.Unlock()
		_, _ = unix.Poll(w.waited.fds, -1) // a failure reports nothing ready
		w.mu.Lock()
		w.waiting = false
		if w.closed {
			w.closeBell()
			break
		}
		var rings [256]byte
		_, _ = unix.Read(w.bell[0], rings[:])
		if ids := w.take(&w.waited); len(ids) > 0 {
			return ids, nil
		}
	}
	return nil, net.ErrClosed
}

// Close ends Wait and frees the Poller.
func (w *Poller) Close() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.closed = true
	w.ring()
	if !w.waiting {
		w.closeBell()
	}
}

func (w *Poller) list(b *batch) {
	b.fds = append(b.fds[:0], unix.PollFd{Fd: int32(w.bell[0]), Events: unix.POLLIN})
	for fd, x := range w.watched {
		b.fds = append(b.fds, unix.PollFd{Fd: int32(fd), Events: x.events})
	}
}

func (w *Poller) take(b *batch) []int {
	b.ids = b.ids[:0]
	for _, p := range b.fds[1:] {
		if x, ok := w.watched[int(p.Fd)]; ok && p.Revents != 0 {
			delete(w.watched, int(p.Fd))
			b.ids = append(b.ids, x.id)
		}
	}
	return b.ids
}

func (w *Poller) ring() {
	if w.waiting {
		_, _ = unix.Write(w.bell[1], []byte{0}) // a full pipe has rung already
	}
}

func (w *Poller) closeBell() {
	Close(w.bell[0])
	Close(w.bell[1])
}
