package doctor

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft/cmd/weft/internal/results"
	"github.com/weftcomm/weft/internal/sys/libcuda"
)

func (h *host) judgeGPUs() []Finding {
	all := []Finding{h.judgeLibcuda()}
	if len(h.gpus) == 0 {
		return all
	}
	for i, g := range h.gpus {
		c := check{"compute-mode", gpuName(i)}
		cure := "Run nvidia-smi -i " + g.Address + " -c DEFAULT."
		switch g.Mode {
		case libcuda.Prohibited:
			all = append(all, c.saw(Failure, "no process may use it").cure("%s", cure))
		case libcuda.Exclusive:
			all = append(all, c.saw(Note, "one process at a time may use it, unless MPS runs").
				cure("If processes are to share it: %s", cure))
		}
	}
	return slices.Concat(all, []Finding{h.judgeGPUDirect()}, h.judgeTopology())
}

func gpuName(ordinal int) string { return "GPU " + strconv.Itoa(ordinal) }

func (h *host) judgeLibcuda() Finding {
	c, named := check{id: "libcuda"}, h.getenv("WEFT_LIBCUDA") != ""
	const stub, noDevice, notReady, mismatch, noCompat = 34, 100, 802, 803, 804
	limitsGPUs := func(entry string) bool { return strings.HasPrefix(entry, "CUDA_VISIBLE_DEVICES=") }
	code := 0
	if e, ok := errors.AsType[*libcuda.Error](h.cudaErr); ok {
		code = e.Code
	}
	switch {
	case len(h.gpus) > 0:
		var models []string
		for _, g := range h.gpus {
			models = append(models, g.Name)
		}
		return c.saw(OK, "%s: %s", results.Count(len(h.gpus), "GPU"), strings.Join(slices.Compact(models), ", "))
	case errors.As(h.cudaErr, new(hungError)):
		return c.saw(Failure, "starting the driver: %v", h.cudaErr).
			cure("%s If it is only slow, run nvidia-persistenced, or give a longer --timeout.", hungDriver)
	case !h.nvidia && !named:
		return c.saw(Skipped, "this host has no NVIDIA GPU")
	case (h.cudaErr == nil || code == noDevice) && slices.ContainsFunc(h.environ, limitsGPUs):
		return c.saw(Note, "CUDA_VISIBLE_DEVICES leaves this process no GPU").
			cure("To use one, correct or unset that variable.")
	}
	// The host's GPU may not be meant for this program, so this is only a warning unless WEFT_LIBCUDA is set.
	f := c.saw(Warning, "%v", h.cudaErr)
	if h.cudaErr == nil {
		f.Seen = "the driver finds no GPU"
	}
	if named {
		f.Status = Failure
	}
	switch {
	case code == stub:
		return f.cure("That is the toolkit's stub. Take its stubs folder out of LD_LIBRARY_PATH.")
	case code == notReady:
		return f.cure("Start nvidia-fabricmanager, of the same version as the driver.")
	case code == mismatch || code == noCompat:
		return f.cure("The library and the kernel module are of different versions. " +
			"Restart the host after an upgrade, and take any cuda/compat folder off the library path.")
	case code == 0 && named:
		return f.cure("Point WEFT_LIBCUDA at the driver's libcuda.so.1, of CUDA 12 or later, or unset it.")
	case h.process.container == kubernetes:
		return f.cure("Request the resource nvidia.com/gpu, on a node with NVIDIA's device plugin.")
	case h.process.container != "":
		return f.cure("Start the container with its GPUs: --gpus all for Docker, with NVIDIA's container toolkit.")
	case code == 0:
		return f.cure("Install NVIDIA's driver, 525 or later, and use a build of Weft without the noffi tag.")
	}
	return f.cure("See whether nvidia-smi works, " +
		"and whether the module nvidia-uvm is loaded and /dev/nvidia-uvm can be opened.")
}

// lacksForDMABuf lists the reasons why GPU memory cannot be registered as a dma-buf.
func (h *host) lacksForDMABuf() (lacks []string) {
	if slices.ContainsFunc(h.gpus, func(g libcuda.GPU) bool { return !g.DMABuf }) {
		lacks = append(lacks, "the GPU's driver exports none")
	}
	if h.kernel[0] != 0 && slices.Compare(h.kernel[:], []int{5, 12}) < 0 {
		lacks = append(lacks, fmt.Sprintf("Linux %d.%d is older than 5.12", h.kernel[0], h.kernel[1]))
	}
	if h.verbs != nil && !h.verbsDMABuf {
		lacks = append(lacks, "libibverbs is older than rdma-core 34")
	}
	return lacks
}

func (h *host) judgeGPUDirect() Finding {
	c, lacks := check{id: "gpudirect"}, h.lacksForDMABuf()
	ways := "dma-buf is available"
	if len(lacks) > 0 {
		ways = "no dma-buf (" + strings.Join(lacks, "; ") + ")"
	}
	if h.peerMemory {
		ways += ", and nvidia-peermem is loaded"
	} else {
		ways += ", and nvidia-peermem is not loaded"
	}
	scatter := h.getenv("MLX5_SCATTER_TO_CQE")
	switch {
	case len(h.activeCards()) == 0:
		return c.saw(Skipped, "no InfiniBand or RoCE port can be used; %s", ways)
	case h.isOn("WEFT_STAGE_GPU"):
		return c.saw(Note, "WEFT_STAGE_GPU turns it off; %s", ways)
	case len(lacks) > 0 && !h.peerMemory:
		return c.saw(Warning, "%s; GPU memory will be staged through the host", ways).
			cure("For dma-buf, use NVIDIA's open kernel modules, Linux 5.12 and rdma-core 34 or later. " +
				"Or, with NVIDIA's OFED drivers, run modprobe nvidia-peermem.")
	case scatter != "" && scatter != "0":
		return c.saw(Warning, "MLX5_SCATTER_TO_CQE is not 0, so what a GPU receives is staged").
			cure("Unset it, and Weft takes it as 0.")
	case slices.ContainsFunc(h.gpus, func(g libcuda.GPU) bool { return !g.Ordered && !g.CanFlush }):
		return c.saw(Note, "%s; but a GPU can neither order nor flush a card's writes, so what it receives is staged", ways)
	}
	return c.saw(OK, "%s", ways)
}
