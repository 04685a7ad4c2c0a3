// Package launch learns a process's place in a job from whatever started it.
package launch

import (
	"context"
	"fmt"
)

const maxSize = 1 << 24 // ranks

// Place is where a process stands in its job.
type Place struct {
	Launcher   string // "environment", "torchrun", "pmix", "pmi" or "none"
	Rank, Size int

	// Rendezvous is the "host:port" at which rank 0 is to listen. If it is empty, rank 0
	// chooses, and tells the others through Board. A job of one rank may have neither.
	Rendezvous string
	Board      Board

	// OneHost says that the launcher has put every rank on this host.
	OneHost bool
}

// Board is a launcher's means of passing a value among the ranks, which it keeps from
// other users.
type Board interface {
	// Share returns rank 0's value, of up to 1,024 bytes, and ignores the others'. Every rank
	// calls it once. If the context ends first, the error is an *AbsentError where that is known.
	// Finding that out may take two seconds more.
	Share(ctx context.Context, value []byte) ([]byte, error)

	// Close takes leave of the launcher, within a few seconds.
	Close() error
}

// AbsentError names the ranks that a Share waited for in vain.
type AbsentError struct {
	Ranks []int // ascending; under PMI, the lowest 32 at most
	Err   error // the context's
}

func (e *AbsentError) Error() string {
	return fmt.Sprintf("ranks %v have not arrived: %v", e.Ranks, e.Err)
}
func (e *AbsentError) Unwrap() error { return e.Err }
