package ibverbs

import (
	"errors"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/sys/interpose"
)

// This file has the settings that rdma-core takes only from the environment.

const scatterVariable = "MLX5_SCATTER_TO_CQE"

var (
	// Without this, the objects of a device that has been removed could not be destroyed. The library reads it as
	// it first lists the devices.
	destroyRemoved = interpose.NewVariable("RDMAV_ALLOW_DISASSOC_DESTROY", "1")

	// mlx5 reads this as it creates each QP.
	noScatter = interpose.NewVariable(scatterVariable, "0")
	scatter   atomic.Pointer[interpose.Variable] // It is noScatter after AllowGPUReceives.
)

// showSettings lets the library, and the drivers that it has loaded so far, see these.
func showSettings() error { return interpose.Getenv("libibverbs.so*", "libmlx5*.so*") }

// AllowGPUReceives turns off mlx5's scatter to CQE for the QPs that this package creates afterwards, unless the user
// has set it. That slows the smallest messages to host memory.
func AllowGPUReceives() { scatter.Store(noScatter) }

// CheckGPUReceives fails if mlx5's scatter to CQE is on. The library then copies small messages to their buffers
// with the CPU, which would crash on a GPU's address.
func CheckGPUReceives() error {
	if v := scatter.Load(); v == nil || v.Value() != "0" {
		return errors.New("a device can receive into a GPU's memory only with " + scatterVariable + "=0")
	}
	return nil
}
