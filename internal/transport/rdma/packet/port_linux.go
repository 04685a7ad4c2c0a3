package packet

import (
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys"
	"github.com/weftcomm/weft/internal/sys/headroom"
)

// Port is the transport.Port of one node's links over one transport. The zero value is ready for use.
type Port struct {
	devices atomic.Pointer[[]*Attachment] // The list is replaced, and never changed.
	woke    atomic.Pointer[func()]
	pending atomic.Bool // The list ready is not empty.

	mu    sync.Mutex
	ready []int
	slots [MaxDevices]bool // These are taken.
	epoll int              // It holds the devices' descriptors, and is 0 until there is one.

	memory blockPool
}

// Attachment is a Device's place in a Port.
type Attachment struct {
	// Slot is a small number that no other Device of the Port has.
	Slot int

	port   *Port
	device Device
	awake  atomic.Bool // The device is not armed.
}

func (p *Port) attached() []*Attachment {
	if list := p.devices.Load(); list != nil {
		return *list
	}
	return nil
}

// Attach has the port poll d, and register its memory with d on demand.
func (p *Port) Attach(d Device) (*Attachment, error) {
	a := &Attachment{port: p, device: d}
	if err := p.add(a); err != nil {
		return nil, err
	}
	a.arm()
	return a, nil
}

func (p *Port) add(a *Attachment) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	a.Slot = slices.Index(p.slots[:], false)
	if a.Slot < 0 {
		return fmt.Errorf("%w: a node uses at most %d devices", headroom.ErrLimit, MaxDevices)
	}
	if fd := a.device.Fd(); fd >= 0 {
		if err := p.watch(fd); err != nil {
			return err
		}
	}
	p.slots[a.Slot] = true
	p.devices.Store(new(append(slices.Clone(p.attached()), a)))
	return nil
}

func (p *Port) watch(fd int) error {
	if p.epoll == 0 {
		epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
		if err != nil {
			return os.NewSyscallError("epoll_create1", err)
		}
		p.epoll = epoll
	}
	err := unix.EpollCtl(p.epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{Events: unix.EPOLLIN})
	return os.NewSyscallError("epoll_ctl", err)
}

// Detach undoes Attach for a device that has no rails left, and ends its registrations.
func (a *Attachment) Detach() {
	p := a.port
	p.memory.forget(a.Slot)
	p.mu.Lock()
	defer p.mu.Unlock()
	if fd := a.device.Fd(); fd >= 0 && p.epoll != 0 {
		_ = unix.EpollCtl(p.epoll, unix.EPOLL_CTL_DEL, fd, nil) // It cannot fail, since fd is in the set.
	}
	p.slots[a.Slot] = false
	p.devices.Store(new(slices.DeleteFunc(slices.Clone(p.attached()), func(b *Attachment) bool { return a == b })))
}

// device returns the device that is attached in a slot.
func (p *Port) device(slot int) Device {
	list := p.attached()
	return list[slices.IndexFunc(list, func(a *Attachment) bool { return a.Slot == slot })].device
}

// Close frees the port, once its node has stopped polling. A link that is closed later still frees what it has.
func (p *Port) Close() {
	p.memory.close()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.epoll != 0 {
		sys.Close(p.epoll)
		p.epoll = 0
	}
}

// Fd implements transport.WakingPort.
func (p *Port) Fd() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.epoll == 0 {
		return -1
	}
	return p.epoll
}

// Drain implements transport.WakingPort.
func (p *Port) Drain() {
	for _, a := range p.attached() {
		if a.device.TakeEvents() && !a.awake.Swap(true) {
			p.notify()
		}
	}
}

func (p *Port) notify() {
	if woke := p.woke.Load(); woke != nil {
		(*woke)()
	}
}

// Ready implements transport.Port.
func (p *Port) Ready(ids []int) []int {
	for _, a := range p.attached() {
		if a.awake.Load() {
			a.device.Poll()
		}
	}
	if !p.pending.Load() {
		return ids
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	ids = append(ids, p.ready...)
	p.ready = p.ready[:0]
	p.pending.Store(false)
	return ids
}

// report has Ready return a link's id.
func (p *Port) report(id int) {
	p.mu.Lock()
	p.ready = append(p.ready, id)
	first := !p.pending.Swap(true)
	p.mu.Unlock()
	if first {
		p.notify()
	}
}

// Awake implements transport.Port.
func (p *Port) Awake() bool {
	return p.pending.Load() || slices.ContainsFunc(p.attached(), func(a *Attachment) bool { return a.awake.Load() })
}

func (a *Attachment) arm() {
	a.awake.Store(false)
	a.device.Arm()
}

// ArmAll implements transport.Port.
func (p *Port) ArmAll() bool {
	for _, a := range p.attached() {
		if a.awake.Load() {
			a.arm()
		}
	}
	return !p.pending.Load()
}

// ArmQuiet implements transport.Port.
func (p *Port) ArmQuiet() {
	for _, a := range p.attached() {
		if a.awake.Load() && !a.device.Active() {
			a.arm()
		}
	}
}

// Waker is how a Device says that a link has work. It is safe for concurrent use.
type Waker struct {
	port  *Port
	id    int
	armed atomic.Bool
}

// Wake has the port report the link, if that is armed. What the link is to find must be in place before.
func (w *Waker) Wake() {
	if w.armed.Load() && w.armed.Swap(false) {
		w.port.report(w.id)
	}
}
