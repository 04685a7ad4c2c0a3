package cluster

import (
	"errors"

	"github.com/weftcomm/weft/cluster/internal/control"
	"github.com/weftcomm/weft/internal/diag/errs"
)

// RankError blames ranks: they were lost, have left, cannot be reached, have not arrived, or
// gave a collective call up. From a job that has failed, errors.Is finds weft.ErrPeerLost in it if
// they were lost, io.EOF if they have closed, and the error of the caller's context if that has
// ended. From a dial or an operation on one rank, it wraps the error of that.
type RankError struct {
	// Ranks is in ascending order.
	Ranks []int

	text   string
	causes []error
}

// Error names the ranks and their hosts, and says what they did.
func (e *RankError) Error() string { return e.text }

// Unwrap returns what errors.Is looks at.
func (e *RankError) Unwrap() []error { return e.causes }

// rankError returns the *RankError for an error of the control plane, and any other error unchanged.
func rankError(err error) error {
	if e, ok := errors.AsType[*control.Error](err); ok {
		return &RankError{Ranks: e.Ranks, text: e.Text, causes: e.Causes}
	}
	return err
}

// blame holds a rank responsible for an endpoint's error, whose text names the rank already.
func blame(rank int, err error) *control.Error {
	return &control.Error{Ranks: []int{rank}, Text: err.Error(), Causes: []error{err}}
}

// failed adds the name of the operation to an error that is not nil.
func failed(op string, err error) error {
	if err != nil {
		return errs.Wrap("cluster: "+op, err)
	}
	return nil
}
