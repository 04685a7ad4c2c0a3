package cluster

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode"
)

// A record passes on the line between a rank and the hub, as a length of 4 bytes and then
// JSON. A reader passes over the kinds and fields that it does not know.
type record struct {
	Kind string `json:"kind"`

	Rank  int    `json:"rank,omitempty"`
	Size  int    `json:"size,omitempty"`
	Entry string `json:"entry,omitempty"`

	Job   string `json:"job,omitempty"`
	Table []byte `json:"table,omitempty"`

	// Entered counts the collective calls that the sender has begun. Call is the latest's tag,
	// and Inside says that it has not returned.
	Entered uint64 `json:"entered,omitempty"`
	Call    call   `json:"call,omitempty"`
	Inside  bool   `json:"inside,omitempty"`

	Ranks []int  `json:"ranks,omitempty"`
	Cause string `json:"cause,omitempty"`
	Why   string `json:"why,omitempty"`
}

// The kinds, and their fields.
const (
	// From a rank.
	kindHello     = "hello"     // Rank, Size, Entry
	kindComplaint = "complaint" // Entered, Call, Ranks, Cause, Why: it has given up a call, or its Join
	kindAnswer    = "answer"    // Entered, Call, Inside
	kindSuspect   = "suspect"   // Ranks: it has lost its links to those
	kindPong      = "pong"      // answers a ping
	kindClosing   = "closing"   // Entered, Call: it is about to close its links
	kindLeave     = "leave"     // Entered; for rank 0's, the hub sends one with the verdict on any later call

	// From the hub.
	kindSeat    = "seat"    // the hello is taken; a hub that hangs up before that is an earlier job's
	kindTable   = "table"   // Job, Table
	kindPoll    = "poll"    // asks for an answer
	kindPing    = "ping"    // asks a suspect for a pong
	kindCleared = "cleared" // Rank: that suspect is not lost, or the hub knows that this rank is closing
	kindExcuse  = "excuse"  // Ranks, Cause, Why: the verdict if rank 0 is now lost; no Ranks takes it back
	kindVerdict = "verdict" // Ranks, Cause, Why: the job has failed, or will not have this caller
)

// The causes.
const (
	causeLost   = "lost"
	causeLeft   = "left"
	causeWaited = "waited" // a deadline passed
)

// Limits on a record, in bytes.
const (
	maxFromRank = 16 << 10
	maxFromHub  = 8 << 20
	maxWhy      = 2 << 10
)

// what names the call that a record is about.
func (r record) what() string {
	return fmt.Sprintf("the job's collective call %d, %v", r.Entered, r.Call)
}

// inJob sorts the ranks that another process has named, and drops those that the job has not.
func inJob(ranks []int, size int) []int {
	ranks = slices.DeleteFunc(ranks, func(rank int) bool { return rank < 0 || rank >= size })
	slices.Sort(ranks)
	return ranks
}

func (r record) encode() []byte {
	r.Why = printable(r.Why, maxWhy)
	text, _ := json.Marshal(r) // none of its fields can fail
	return append(binary.LittleEndian.AppendUint32(nil, uint32(len(text))), text...)
}

func readRecord(from io.Reader, most int) (r record, err error) {
	var length [4]byte
	if _, err := io.ReadFull(from, length[:]); err != nil {
		return r, err
	}
	n := binary.LittleEndian.Uint32(length[:])
	if n > uint32(most) {
		return r, fmt.Errorf("it sent a record of %d bytes, and the limit is %d; is it a rank of a job?", n, most)
	}
	text := make([]byte, n)
	if _, err := io.ReadFull(from, text); err != nil {
		return r, err
	}
	if err := json.Unmarshal(text, &r); err != nil {
		return record{}, fmt.Errorf("it sent a bad record: %w", err)
	}
	r.Why = printable(r.Why, maxWhy)
	return r, nil
}

// printable makes another process's text fit for one line of an error.
func printable(s string, most int) string {
	return strings.Map(func(r rune) rune {
		if !unicode.IsPrint(r) {
			return '?'
		}
		return r
	}, strings.ToValidUTF8(s[:min(len(s), most)], "?"))
}
