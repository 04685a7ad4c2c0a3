package docs

import (
	"github.com/weftcomm/weft/cluster"
	"github.com/weftcomm/weft/cuda"
)

// openGPU gives the ranks of a host its GPUs in turn.
func openGPU(job *cluster.Job) (*cuda.Device, error) {
	gpus, err := cuda.Count()
	if err != nil {
		return nil, err
	}
	return cuda.Open(job.LocalRank() % gpus)
}

// It needs a GPU, so here it is only compiled. The tests of examples/halo run it.
var _ = openGPU
