package launch

import (
	"context"
	"fmt"

	"github.com/weftcomm/weft/internal/sys/pmix"
)

func fromPMIx(ctx context.Context) (Place, error) {
	s := &pmixStore{busy: make(chan struct{}, 1)}
	var local int
	err := s.call(ctx, func() (err error) {
		s.client, err = pmix.Init()
		if err != nil {
			return withOpenMPICure(err)
		}
		s.rank = s.client.Rank()
		local, _ = s.client.LocalSize() // A launcher need not provide it.
		s.size, err = s.client.Size()
		if err != nil {
			return err
		}
		return checkPlace(s.rank, s.size)
	})
	if err != nil {
		_ = s.Close() // The first error is the one to return.
		return Place{}, err
	}
	return Place{Rank: s.rank, Size: s.size, Store: s, OneHost: local == s.size}, nil
}

// withOpenMPICure adds the way around libpmix to an error, if Open MPI has started this process.
func withOpenMPICure(err error) error {
	if !isSet(openMPISize) {
		return err
	}
	return fmt.Errorf("%w; an Open MPI with its own PMIx may have no libpmix, and a job can do without: "+
		"pass mpirun -x WEFT_RENDEZVOUS=HOST:PORT, with rank 0's host, and -x WEFT_SECRET_FILE", err)
}
