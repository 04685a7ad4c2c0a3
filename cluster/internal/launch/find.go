package launch

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/weftcomm/weft/internal/diag/errs"
)

// Find returns this process's place. With no sign of a launcher, that is rank 0 of 1.
// The caller closes the Store, if there is one. Under PMI and PMIx only a process's first
// call can succeed. The context bounds only the call.
func Find(ctx context.Context) (Place, error) {
	for _, l := range []struct {
		name    string
		present bool
		find    func(context.Context) (Place, error)
	}{
		{"environment", isSet("WEFT_RENDEZVOUS") || isSet("WEFT_SIZE") || isSet("WEFT_RANK"), fromEnvironment},
		// Batch scripts often export some of these for all their steps, whatever starts those.
		{"torchrun", isSet("RANK") && isSet("WORLD_SIZE"), fromTorchrun},
		{"pmix", isSet("PMIX_NAMESPACE"), once(fromPMIx)},
		{"pmi", isSet("PMI_FD") || isSet("PMI_PORT"), once(fromPMI)},
	} {
		if !l.present {
			continue
		}
		place, err := l.find(ctx)
		if err != nil {
			return Place{}, fmt.Errorf("%s: %w", l.name, err)
		}
		place.Launcher = l.name
		return place, nil
	}
	return alone()
}

// sessionUsed says that the process has used its one session with the launcher.
var sessionUsed atomic.Bool

// once makes every call of find after the process's first fail.
func once(find func(context.Context) (Place, error)) func(context.Context) (Place, error) {
	return func(ctx context.Context) (Place, error) {
		if err := errs.Context(ctx); err != nil {
			return Place{}, err
		}
		if sessionUsed.Swap(true) {
			const why = "this process has joined its job before, or tried to, and the launcher allows that once"
			return Place{}, errors.New(why)
		}
		return find(ctx)
	}
}

// alone returns the place in a job of one. It fails if the environment shows a larger job whose ranks have no
// way to meet, since each process would otherwise take itself for the whole job.
func alone() (Place, error) {
	for _, sign := range []struct{ size, cure string }{
		{"SLURM_STEP_NUM_TASKS", "srun gives them no way to meet: run it with --mpi=pmix or --mpi=pmi2"},
		{"PMI_SIZE", "neither PMI_FD nor PMI_PORT is set: set WEFT_RENDEZVOUS, WEFT_SIZE and WEFT_RANK"},
		{"WORLD_SIZE", "RANK is not set: set it, with MASTER_ADDR and MASTER_PORT"},
	} {
		if !isSet(sign.size) {
			continue
		}
		size, err := number(sign.size, 1, maxSize)
		if err != nil {
			return Place{}, err
		}
		if size > 1 {
			return Place{}, fmt.Errorf("%s says that the job has %d ranks, but %s", sign.size, size, sign.cure)
		}
	}
	return Place{Launcher: "none", Size: 1, OneHost: true}, nil
}

func isSet(variable string) bool { return os.Getenv(variable) != "" }
