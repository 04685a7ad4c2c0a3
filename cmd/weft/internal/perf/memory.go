package perf

import (
	"fmt"
	"strings"

	"github.com/weftcomm/weft/cuda"
	"github.com/weftcomm/weft/internal/gpu"
)

// Memory is a kind of memory that a test's buffers can be in.
type Memory struct {
	Name    string
	Summary string
	CUDA    cuda.Kind // This is 0 for plain memory.
}

// Host is the name of plain memory.
const Host = "host"

// Memories lists every kind. The flag, its help and weft info all read it.
func Memories() []Memory {
	ofGPU := func(kind cuda.Kind, summary string) Memory { return Memory{kind.String(), summary, kind} }
	return []Memory{
		{Name: Host, Summary: "Go slices"},
		ofGPU(cuda.Pinned, "host memory that a GPU can reach"),
		ofGPU(cuda.OnDevice, "an NVIDIA GPU's own memory"),
		ofGPU(cuda.Managed, "CUDA's managed memory"),
	}
}

// FindMemory looks a kind up by name.
func FindMemory(name string) (Memory, error) {
	var names []string
	for _, m := range Memories() {
		if m.Name == name {
			return m, nil
		}
		names = append(names, m.Name)
	}
	return Memory{}, fmt.Errorf("there is no memory kind %q; the kinds are %s", name, strings.Join(names, ", "))
}

// Probe returns an error if the kind cannot be used here. For a CUDA kind it returns the GPU's name.
func (m Memory) Probe() (device string, err error) {
	if m.CUDA == 0 {
		return "", nil
	}
	return gpu.Probe(0)
}

// Opposite returns the kind that is allocated for m when the other side's kind is other. Host memory
// is pinned if the other side has a GPU's own memory.
func (m Memory) Opposite(other Memory) Memory {
	if m.CUDA == 0 && other.OnDevice() {
		m.CUDA = cuda.Pinned
	}
	return m
}

// OnDevice reports whether the kind is a GPU's own memory or managed memory.
func (m Memory) OnDevice() bool { return m.CUDA != 0 && m.CUDA != cuda.Pinned }
