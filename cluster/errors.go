package cluster

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft"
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

// blame makes a RankError of an endpoint's error, whose text names the rank already.
func blame(rank int, err error) *RankError {
	return &RankError{Ranks: []int{rank}, text: err.Error(), causes: []error{err}}
}

// with returns a copy of e that also wraps err, if that is not nil. err is usually that of a caller's context.
func (e *RankError) with(err error) *RankError {
	c := &RankError{Ranks: slices.Clone(e.Ranks), text: e.text, causes: slices.Clone(e.causes)}
	if err != nil && !errors.Is(e, err) {
		c.text += ": " + err.Error()
		c.causes = append(c.causes, err)
	}
	return c
}

// asError converts a failure report to an error.
func (r record) asError() *RankError {
	e := &RankError{Ranks: r.Ranks, text: r.Why}
	switch r.Cause {
	case causeLost:
		e.causes = []error{weft.ErrPeerLost}
	case causeLeft:
		e.causes = []error{io.EOF}
	}
	return e
}

// asReport is the reverse of record.asError.
func (e *RankError) asReport() record {
	r := record{Kind: kindReport, Ranks: e.Ranks, Why: e.text}
	switch {
	case errors.Is(e, weft.ErrPeerLost):
		r.Cause = causeLost
	case errors.Is(e, io.EOF):
		r.Cause = causeLeft
	}
	return r
}

// maxNamed is how many things an error lists.
const maxNamed = 8

// nameRanks gives "rank 3 (its host)" or "ranks 3, 5-9". The ranks ascend, and host may be nil.
func nameRanks(ranks []int, host func(int) string) string {
	var names []string
	rest := ranks
	for len(rest) > 0 && len(names) < maxNamed {
		name, run := strconv.Itoa(rest[0]), 1
		for run < len(rest) && rest[run] == rest[0]+run {
			run++
		}
		if run > 2 {
			name += "-" + strconv.Itoa(rest[run-1])
		} else {
			run = 1
			if host != nil && host(rest[0]) != "" {
				name += " (" + host(rest[0]) + ")"
			}
		}
		names, rest = append(names, name), rest[run:]
	}
	list := strings.Join(names, ", ")
	switch {
	case len(ranks) == 1:
		return "rank " + list
	case len(rest) > 0:
		return fmt.Sprintf("ranks %s and %d more", list, len(rest))
	}
	return "ranks " + list
}

// ranksHave is nameRanks with "has" or "have".
func ranksHave(ranks []int, host func(int) string) string {
	if len(ranks) == 1 {
		return nameRanks(ranks, host) + " has"
	}
	return nameRanks(ranks, host) + " have"
}
