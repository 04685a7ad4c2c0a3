package gpu

import (
	"testing"

	"github.com/weftcomm/weft"
	"github.com/weftcomm/weft/internal/testing/rig"
)

func TestGPUTransferThatCouldHaveBeenDirectIsLoggedOnce(t *testing.T) {
	for path, want := range map[string]int{"shm": 1, "tcp": 0} {
		rig.OnPaths(t, []string{path}, rig.WithGPU(func(r *rig.GPU) {
			log := new(rig.Log)
			sender := r.Open(weft.Config{Logger: log.Logger()})
			a, b := r.Join(sender, r.Open(weft.Config{}))
			for range 2 {
				r.Pass(a, b, r.Block("managed", rig.Large).Buffer, r.Block("device", rig.Large).Buffer)
			}
			r.OK(sender.Close())
			r.Logged(log, want, "INFO", "staged through host memory")
		}))
	}
}
