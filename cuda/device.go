package cuda

import (
	"context"
	"fmt"
	"slices"

	"github.com/weftcomm/weft/internal/diag/errs"
	"github.com/weftcomm/weft/internal/gpu"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

// Device is one GPU. It stays open for the life of the process.
type Device struct {
	_ [0]func() // This keeps Device from being comparable, so that it may gain fields of any type.

	gpu *gpu.Device
}

// Open returns the GPU with that ordinal, counted from 0 among those that CUDA_VISIBLE_DEVICES allows. Without a
// working driver, the error matches errors.ErrUnsupported.
//
// It sets CU_CTX_SYNC_MEMOPS on the GPU's primary context. From then on cudaMemcpy and
// cudaMemset return only when they are done, for every library in the process, so their
// buffers may be sent at once.
func Open(ordinal int) (*Device, error) {
	d, err := gpu.Open(ordinal)
	if err != nil {
		return nil, fmt.Errorf("cuda: open GPU %d: %w", ordinal, err)
	}
	return &Device{gpu: d}, nil
}

// Name returns the GPU's model.
func (d *Device) Name() string { return d.gpu.Name }

// Capacity returns the GPU's free memory, which no process has allocated, and its total memory, in bytes.
func (d *Device) Capacity() (free, total int, err error) {
	free, total, err = d.gpu.Memory()
	if err != nil {
		return 0, 0, fmt.Errorf("cuda: capacity of GPU %d: %w", d.gpu.Ordinal, err)
	}
	return free, total, nil
}

// Kernel is a function that runs on a GPU.
type Kernel struct {
	device *gpu.Device
	name   string
	gpu    gpu.Kernel
}

// LoadKernel compiles PTX, and returns its kernel of that name. The module stays loaded. Loading waits for all
// of the GPU's work, so load kernels before that work begins. The context bounds only the wait for parked
// streams (see WrapStream).
//
// Stream.Launch supports one-dimensional kernels with up to 32 parameters of up to 8 bytes each. Launch other
// kernels through Stream.Do.
func (d *Device) LoadKernel(ctx context.Context, ptx, name string) (*Kernel, error) {
	k, err := d.gpu.LoadKernel(ctx, ptx, name)
	tooWide := func(size int) bool { return size > 8 }
	if err == nil && (len(k.Sizes) > libcuda.MaxArgs || slices.ContainsFunc(k.Sizes, tooWide)) {
		err = fmt.Errorf("its parameters have the sizes %v, and Launch takes up to %d of up to 8 bytes",
			k.Sizes, libcuda.MaxArgs)
	}
	if err != nil {
		return nil, errs.Wrap(fmt.Sprintf("cuda: load kernel %q", name), err)
	}
	return &Kernel{d.gpu, name, k}, nil
}
