// Package launch learns a process's place in a job from whatever started it.
//
// Find (find.go) recognizes the launcher. The place comes from environment variables (variables.go), from
// PMIx (pmix_find.go) or from PMI (pmi_find.go). The last two give no address to meet at, so rank 0 shares its
// own through the launcher's Store (pmix_store.go, pmi_store.go). If that times out under PMI, pmi_absent.go
// finds the ranks that are missing.
package launch

import (
	"context"
	"fmt"
)

// maxSize bounds the number of ranks that a launcher may announce.
const maxSize = 1 << 24

// Place is where a process stands in its job.
type Place struct {
	Launcher   string // "environment", "torchrun", "pmix", "pmi" or "none"
	Rank, Size int

	// Rendezvous is the "host:port" at which rank 0 is to listen. If it is empty, rank 0 chooses one, and
	// tells the others through Store. A job of one rank may have neither.
	Rendezvous string
	Store      Store

	// OneHost says that the launcher has put every rank on this host.
	OneHost bool

	// NamedByEachHost says that there may be several hosts, each with its own name for rank 0's in Rendezvous.
	NamedByEachHost bool

	// BorrowedPort says that nothing has set the port of Rendezvous aside for this job.
	BorrowedPort bool

	// Run tells this job from others that may use the same port. It is the same at all ranks, and may be empty.
	Run string
}

// Store is a launcher's key-value store, through which rank 0 passes one value to the other ranks. The
// launcher keeps the value from other users.
type Store interface {
	// Share returns rank 0's value, of up to 1,024 bytes, and ignores the others'. Every rank
	// calls it once. If the context ends first, the error is an *AbsentError where that is known.
	// Finding that out may take two seconds more.
	Share(ctx context.Context, value []byte) ([]byte, error)

	// Close ends the session with the launcher, within a few seconds.
	Close() error
}

// AbsentError names the ranks that a Share waited for in vain.
type AbsentError struct {
	Ranks []int // In ascending order. Under PMI, only the lowest 32 are listed.
	Err   error // The error of the context.
}

func (e *AbsentError) Error() string {
	return fmt.Sprintf("ranks %v have not arrived: %v", e.Ranks, e.Err)
}
func (e *AbsentError) Unwrap() error { return e.Err }
