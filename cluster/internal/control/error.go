package control

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/weftcomm/weft"
)

// An Error blames ranks. It holds what a cluster.RankError shows to the program.
type Error struct {
	Ranks  []int // In ascending order.
	Text   string
	Causes []error
}

func (e *Error) Error() string   { return e.Text }
func (e *Error) Unwrap() []error { return e.Causes }

// With returns a copy of e that also wraps err, if that is not nil. err is usually that of a caller's context.
func (e *Error) With(err error) *Error {
	c := &Error{Ranks: slices.Clone(e.Ranks), Text: e.Text, Causes: slices.Clone(e.Causes)}
	if err != nil && !errors.Is(e, err) {
		c.Text += ": " + err.Error()
		c.Causes = append(c.Causes, err)
	}
	return c
}

// asError converts a failure report to an error.
func (r record) asError() *Error {
	e := &Error{Ranks: r.Ranks, Text: r.Why}
	switch r.Cause {
	case causeLost:
		e.Causes = []error{weft.ErrPeerLost}
	case causeLeft:
		e.Causes = []error{io.EOF}
	}
	return e
}

// asReport is the reverse of record.asError.
func (e *Error) asReport() record {
	r := record{Kind: kindReport, Ranks: e.Ranks, Why: e.Text}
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

// NameRanks gives "rank 3 (its host)" or "ranks 3, 5-9". The ranks ascend, and host may be nil.
func NameRanks(ranks []int, host func(int) string) string {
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

// RanksHave is NameRanks with "has" or "have".
func RanksHave(ranks []int, host func(int) string) string {
	if len(ranks) == 1 {
		return NameRanks(ranks, host) + " has"
	}
	return NameRanks(ranks, host) + " have"
}
