package verbs

import (
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/weftcomm/weft/internal/sys/headroom"
	"github.com/weftcomm/weft/internal/sys/ibverbs"
	"github.com/weftcomm/weft/internal/transport/rdma/mrcache"
)

// device is an open device. All of a process's nodes share it. It stays open while any node may use verbs, unless
// it is gone: the removal of a device may wait until it is closed.
type device struct {
	*ibverbs.Device
	name    string
	events  *os.File // This is a duplicate of the descriptor for asynchronous events.
	watcher sync.WaitGroup

	gone           atomic.Bool // The device has had a fatal event.
	hasLastReceive atomic.Bool // It has had an event of the kind ibverbs.LastReceive.

	awaitsUntil atomic.Int64 // The latest wait for an event ends at this time. See qpRail.awaitEvent.

	// The lock of opened guards these. A user may read mrCache without it.
	mrCache  *mrcache.Cache // It is nil while nothing needs it.
	users    int
	links    int // These have had a rail on the device. Their peers may have its keys, for when that is back.
	flushing int // This many caches are being closed.
	closed   bool

	mu        sync.Mutex // It guards the rest, and is held while events are taken.
	portsDown map[int]bool
	rails     map[*qpRail]struct{}
}

// opened lists the devices that this process has open.
var opened struct {
	sync.Mutex
	devices []*device
	nodes   int

	opening sync.Mutex // It is held while a device is opened, which is slow.
}

// openDevice returns a device for one more user, who calls release.
func openDevice(name string) (*device, error) {
	if d := findOpen(name); d != nil {
		return d, nil
	}
	opened.opening.Lock()
	defer opened.opening.Unlock()
	if d := findOpen(name); d != nil {
		return d, nil
	}
	inner, err := ibverbs.Open(name)
	if err != nil {
		return nil, err
	}
	fd, err := unix.FcntlInt(uintptr(inner.EventFd()), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		inner.Close()
		return nil, os.NewSyscallError("dup", err)
	}
	if inner.Vendor == pensando && inner.Atomics == ibverbs.GlobalAtomics {
		inner.Atomics = ibverbs.DeviceAtomics
	}
	d := &device{Device: inner, name: name, events: os.NewFile(uintptr(fd), name)}
	d.rails, d.portsDown = map[*qpRail]struct{}{}, map[int]bool{}
	opened.Lock()
	defer opened.Unlock()
	d.addUser()
	opened.devices = append(opened.devices, d)
	d.watcher.Add(1)
	go d.watchEvents()
	return d, nil
}

// pensando is a vendor whose driver says that atomic operations exclude the processor's, whatever the bus can do.
const pensando = 0x1dd8

func findOpen(name string) *device {
	opened.Lock()
	defer opened.Unlock()
	for _, d := range opened.devices {
		if d.name == name && !d.gone.Load() {
			d.addUser()
			return d
		}
	}
	return nil
}

func (d *device) addUser() {
	d.users++
	if d.mrCache == nil {
		d.mrCache = mrcache.NewCache(d.register)
	}
}

// retain adds a user to a device that has one.
func (d *device) retain() {
	opened.Lock()
	defer opened.Unlock()
	d.addUser()
}

// retainUnlessGone is retain for a device that a link keeps. It reports whether the device still works.
func (d *device) retainUnlessGone() bool {
	opened.Lock()
	defer opened.Unlock()
	if d.gone.Load() {
		return false
	}
	d.addUser()
	return true
}

func (d *device) release() { d.count(&d.users, -1) }

// count changes one of the device's counts, and frees what is then of no more use.
func (d *device) count(n *int, change int) {
	opened.Lock()
	*n += change
	if cache := d.mrCache; cache != nil && d.users == 0 && (d.links == 0 || d.gone.Load()) {
		d.mrCache = nil
		d.flushing++
		opened.Unlock()
		cache.Close()
		opened.Lock()
		d.flushing--
	}
	last := !d.closed && d.mrCache == nil && d.flushing == 0 && (opened.nodes == 0 || d.gone.Load())
	if last {
		d.closed = true
		opened.devices = slices.DeleteFunc(opened.devices, func(other *device) bool { return other == d })
	}
	opened.Unlock()
	if last {
		_ = d.events.Close() // It is open.
		d.watcher.Wait()
		d.Close()
	}
}

// countNodes changes the number of nodes that keep the devices open.
func countNodes(change int) {
	opened.Lock()
	opened.nodes += change
	devices := slices.Clone(opened.devices)
	opened.Unlock()
	for _, d := range devices {
		d.count(&d.users, 0)
	}
}

// watchEvents takes the device's events until it is gone or closed. It alone waits for their descriptor, since
// Linux lets only 100 nested epoll sets wait for one.
func (d *device) watchEvents() {
	raw, err := d.events.SyscallConn()
	for err == nil && !d.gone.Load() {
		err = raw.Read(func(uintptr) bool { return !d.takeEvents() })
		if errors.Is(err, os.ErrDeadlineExceeded) {
			d.checkRemoved()
			err = nil
		}
	}
	d.watcher.Done()
	d.count(&d.users, 0)
}

// removalCheck is when a device is looked for after its addresses have changed, and how often while a port is down.
const removalCheck = time.Second

// checkRemoved finds a device that is being removed. Some drivers, such as soft-RoCE's, report only that its
// addresses are gone, and then wait until it is closed.
func (d *device) checkRemoved() {
	infos, err := ibverbs.List()
	d.mu.Lock()
	defer d.mu.Unlock()
	if err == nil && headroom.Descriptors(libraryDescriptors) == nil && !slices.Contains(infos, d.Info) {
		d.handleEvent(ibverbs.Event{Kind: ibverbs.DeviceFatal})
	}
	d.setAlarm(len(d.portsDown) > 0)
}

// setAlarm sets the time at which watchEvents is to go on without an event. The caller holds d.mu.
func (d *device) setAlarm(check bool) {
	var at time.Time
	switch {
	case d.gone.Load():
		at = time.Now()
	case check:
		at = time.Now().Add(removalCheck)
	}
	_ = d.events.SetReadDeadline(at) // It fails only if the file is closed.
}

// takeEvents passes the device's asynchronous events to its rails, and reports whether it still works.
func (d *device) takeEvents() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	for !d.gone.Load() {
		switch e, err := d.NextEvent(); {
		case errors.Is(err, syscall.EAGAIN):
			return true
		case errors.Is(err, syscall.EINTR):
		case err != nil:
			d.handleEvent(ibverbs.Event{Kind: ibverbs.DeviceFatal})
		default:
			d.handleEvent(e)
		}
	}
	return false
}

func (d *device) handleEvent(e ibverbs.Event) {
	noteEvent(e.Kind)
	switch e.Kind {
	case ibverbs.DeviceFatal:
		d.gone.Store(true)
		d.setAlarm(false)
	case ibverbs.PortDown:
		d.portsDown[e.Port] = true
		d.setAlarm(true)
	case ibverbs.GIDChange:
		d.setAlarm(true)
	case ibverbs.PortUp:
		delete(d.portsDown, e.Port)
	case ibverbs.LastReceive:
		d.hasLastReceive.Store(true)
	default:
	}
	for r := range d.rails {
		r.handleEvent(e)
	}
}
