package gpu

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/sys/libcuda"
	"github.com/weftcomm/weft/internal/topology"
)

// Device is one GPU, for the life of the process. It is safe for concurrent use.
type Device struct {
	Name    string
	Ordinal int

	address string // This is the PCI address.
	context libcuda.Context
	gather  libcuda.Kernel
	guarded libcuda.Kernel
	atomic  libcuda.Kernel
	ptxErr  error          // This says why Weft's kernels could not be loaded, if they could not.
	probe   libcuda.Stream // This stream has no work. Querying it shows whether the context has failed.
	rdma    libcuda.RDMA

	fault    atomic.Pointer[error] // This is the sticky error that has ended the context, if there is one.
	checking atomic.Bool           // A health check is under way.

	freeing atomic.Int32 // This counts the allocations that have had Free called, and that the driver still holds.

	bounceBytes atomic.Int64 // This is the size of all bounce buffers.

	streams int                  // This counts the open Streams. parking.mu guards it.
	parked  map[*Stream]struct{} // parking.mu guards this too.

	lanes     lanes
	relay     relay
	pool      pool
	peerTests peerTests
	ipc       ipcState
	parking   *parking // All Devices have the same.
	poller    poller
	watched   watched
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

// Open returns the GPU with that ordinal. Every call for one GPU returns the same Device.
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
	d.parking, d.parked = &processParking, map[*Stream]struct{}{}
	d.ipc.init()
	d.watched.calls.Store(new(atomic.Int32))
	d.context, err = libcuda.Open(handle)
	if err != nil {
		return nil, err
	}
	d.ipc.self.GPU, err = libcuda.Identify(handle)
	if err != nil {
		return nil, err
	}
	err = d.Do(d.prepare)
	if err != nil {
		return nil, err
	}
	err = d.checkMarks()
	if err != nil {
		return nil, err
	}
	d.peerTests.patternErr = d.writePattern()
	byOrigin.Store(d.ipc.self.Origin, d)
	if opened.devices == nil {
		opened.devices = map[int]*Device{}
	}
	opened.devices[ordinal] = d
	d.address = libcuda.PCIAddress(handle)
	topology.NoteGPU(d.address)
	return d, nil
}

// prepare makes the calls that wait for the whole GPU, before any stream can be parked.
func (d *Device) prepare() (err error) {
	err = syncContext()
	if err != nil {
		return err
	}
	d.ptxErr = d.loadKernels()
	d.probe, err = libcuda.NewStream()
	if err != nil {
		return err
	}
	return d.lanes.open()
}

// loadKernels loads Weft's kernels. Without them the driver makes each copy, puts are staged, and there are no
// atomic operations.
func (d *Device) loadKernels() (err error) {
	d.gather, err = libcuda.LoadKernel(gatherPTX, "gather")
	if err == nil {
		d.guarded, err = libcuda.LoadKernel(guardedPTX, "guarded")
	}
	if err == nil {
		d.atomic, err = libcuda.LoadKernel(atomicPTX, "atomic")
	}
	if err != nil {
		return fmt.Errorf("the driver cannot compile Weft's kernels: %w", err)
	}
	return nil
}

// checkMarks writes one mark. Every transfer needs that, and no attribute of a device promises it.
func (d *Device) checkMarks() error {
	words, err := d.newMarkWords()
	if err != nil {
		return err
	}
	defer d.freeMarkWords(words)
	return d.Do(func() error {
		err := d.probe.Write(words.address, words.issued.Load()+1)
		if err != nil {
			return fmt.Errorf("the GPU lacks 64-bit stream memory operations (%w): %w", err, errors.ErrUnsupported)
		}
		words.issued.Add(1)
		return d.probe.Synchronize()
	})
}

// Do runs f with the GPU's context current, in relaxed capture mode, so that f does not invalidate another
// thread's capture of a CUDA graph.
func (d *Device) Do(f func() error) error {
	return d.context.Do(func() error { return libcuda.WithRelaxedCapture(f) })
}

// DoUser runs a function of the program's with the GPU's context current, and leaves the capture mode as it is.
func (d *Device) DoUser(f func() error) error { return d.context.Do(f) }

// doWatched is Do for a call that a transfer waits for. The watchdog notices if it blocks.
func (d *Device) doWatched(f func() error) error {
	defer d.watched.enter().Add(-1)
	return d.Do(f)
}

// Enqueue is Give for calls that only add work to a stream. The watchdog notices if one blocks.
func (d *Device) Enqueue(f func() error) error {
	defer d.watched.enter().Add(-1)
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
	Sizes []int // These are the parameters' sizes in bytes.
	Known bool  // The driver is new enough to report Sizes.
}

// LoadKernel compiles PTX. That waits for the GPU, so it first waits until no stream is parked.
func (d *Device) LoadKernel(ctx context.Context, ptx, name string) (k Kernel, err error) {
	if err := d.parking.suspend(ctx); err != nil {
		return k, fmt.Errorf("a stream is parked, and loading would wait for it: %w", err)
	}
	defer d.parking.resume()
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

// checkHealth asks the driver whether the context has failed, after which no mark would ever be written. The
// call can block, so it runs on a goroutine of its own, and failure reports the result.
func (d *Device) checkHealth() {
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
