// Package gpu is a CUDA GPU as the rest of Weft uses it: memory, queues of copies,
// allocations shared between processes, and streams whose progress the host can see.
package gpu

import (
	"context"
	_ "embed"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// Device is one GPU, for the life of the process. It is safe for concurrent use.
type Device struct {
	Name    string
	Ordinal int

	context libcuda.Context
	gather  libcuda.Kernel
	guarded libcuda.Kernel
	probe   libcuda.Stream // is given no work
	rdma    libcuda.RDMA

	fault    atomic.Pointer[error] // has ended the context
	checking atomic.Bool

	freeing atomic.Int32 // This counts the allocations between their Free and the driver's.

	pool     pool
	proofs   proofs
	sharing  sharing
	parking  parking
	poller   poller
	watchdog watchdog
}

//go:embed gather.ptx
var gatherPTX string

//go:embed guarded.ptx
var guardedPTX string

var opened struct {
	sync.Mutex
	devices map[int]*Device
}

// Probe returns the name of a GPU, or why it cannot be used. It takes none of its memory.
func Probe(ordinal int) (name string, err error) {
	if err = libcuda.Load(); err == nil {
		_, name, err = libcuda.Find(ordinal)
	}
	return name, err
}

// Open returns the GPU with that number.
func Open(ordinal int) (*Device, error) {
	if err := libcuda.Load(); err != nil {
		return nil, err
	}
	opened.Lock()
	defer opened.Unlock()
	if d := opened.devices[ordinal]; d != nil {
		return d, nil
	}
	handle, name, err := libcuda.Find(ordinal)
	if err != nil {
		return nil, err
	}
	d := &Device{Name: name, Ordinal: ordinal, rdma: libcuda.DescribeRDMA(handle)}
	d.sharing.init()
	d.watchdog.limit = stallLimit
	d.watchdog.calls.Store(new(atomic.Int32))
	d.context, err = libcuda.Open(handle)
	if err != nil {
		return nil, err
	}
	d.sharing.self.GPU, err = libcuda.Identify(handle)
	if err != nil {
		return nil, err
	}
	err = d.Do(d.prepare)
	if err != nil {
		return nil, err
	}
	d.proofs.unready = d.writePattern()
	if opened.devices == nil {
		opened.devices = map[int]*Device{}
	}
	opened.devices[ordinal] = d
	return d, nil
}

// prepare makes the calls that wait for the whole GPU, before any stream can be parked.
func (d *Device) prepare() (err error) {
	err = syncContext()
	if err != nil {
		return err
	}
	d.gather, err = libcuda.LoadKernel(gatherPTX, "gather")
	if err != nil {
		return err
	}
	d.guarded, err = libcuda.LoadKernel(guardedPTX, "guarded")
	if err != nil {
		return err
	}
	d.probe, err = libcuda.NewStream()
	return err
}

// Do runs f with the GPU's context current, and disturbs no capture of a graph.
func (d *Device) Do(f func() error) error {
	return d.context.Do(func() error { return libcuda.Aside(f) })
}

// Give runs the caller's f with the GPU's context current.
func (d *Device) Give(f func() error) error { return d.context.Do(f) }

// serve is Do for a call that a transfer waits for, so the watchdog sees it.
func (d *Device) serve(f func() error) error {
	defer d.watchdog.enter().Add(-1)
	return d.Do(f)
}

// Enqueue is Give for calls that only add work to a stream. The watchdog sees it too.
func (d *Device) Enqueue(f func() error) error {
	defer d.watchdog.enter().Add(-1)
	return d.context.Do(f)
}

// Memory returns how many of the GPU's bytes are free, and how many it has.
func (d *Device) Memory() (free, total int, err error) {
	err = d.Do(func() (err error) {
		free, total, err = libcuda.Memory()
		return err
	})
	return free, total, err
}

// Kernel is a kernel, and what is known of its parameters.
type Kernel struct {
	libcuda.Kernel
	Sizes []int
	Known bool
}

// LoadKernel compiles PTX. That waits for the GPU, so it first waits until no stream is parked.
func (d *Device) LoadKernel(ctx context.Context, ptx, name string) (k Kernel, err error) {
	if err := d.parking.exclude(ctx); err != nil {
		return k, fmt.Errorf("a stream is parked, and loading would wait for it: %w", err)
	}
	defer d.parking.readmit()
	err = d.Do(func() (err error) {
		k.Kernel, err = libcuda.LoadKernel(ptx, name)
		if err == nil {
			k.Sizes, k.Known = k.Params()
		}
		return err
	})
	return k, err
}

// failure returns the error that has ended the GPU's work, if one is known.
func (d *Device) failure() error {
	if err := d.fault.Load(); err != nil {
		return *err
	}
	return nil
}

// suspect has the driver asked for such an error, after which no mark is ever
// written. The call can block, so it is made on a goroutine of its own.
func (d *Device) suspect() {
	if d.checking.Swap(true) {
		return
	}
	go func() {
		defer d.checking.Store(false)
		if err := d.Do(d.probe.Fault); err != nil {
			err = fmt.Errorf("GPU %d has failed, as it does when a kernel faults: %w", d.Ordinal, err)
			d.fault.Store(&err)
		}
	}()
}
